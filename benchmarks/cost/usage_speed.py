"""How fast `weir usage` reads an access log, and in how much memory, beside a loop of json.loads.

    python -m benchmarks usage-speed [--lines 10000000]

The log is made up: thirty days, a hundred tenants, and an event among every hundred lines.
A tenth of it is read from the page cache and the whole from a pipe, so no disk is measured.
"""

import argparse
import gzip
import json
import os
import random
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from datetime import UTC, datetime, timedelta

import msgspec

from admission.request import Outcome
from gateway.telemetry.decisions import Decision
from testbed.markdown import print_table

BLOCK_LINES = 1000
START = datetime(2026, 3, 1, tzinfo=UTC)
EVENT = b'{"time":"2026-03-01T00:00:00Z","level":"info","logger":"gateway","message":"reloaded"}'
RIVAL = """
import collections, json, sys
tokens = collections.Counter()
for line in open(sys.argv[1], "rb"):
    if "outcome" in (each := json.loads(line)):
        key = each["tenant"], each["model"], each["route"], each["time"][:10]
        tokens[key] += each["output_tokens"]
print(json.dumps({"usage": [{"output_tokens": count} for count in tokens.values()]}))
"""


def request(rng: random.Random) -> Decision:
    backend, model = f"http://10.0.0.{rng.randrange(16)}:8000", f"model-{rng.randrange(3)}"
    explanation = (
        f"Started on {backend} at once; first token at 153 ms, predicted 163 ms; completed."
    )
    line = Decision(
        START, rng.randbytes(16).hex(), 200, Outcome.COMPLETED, "/v1/chat/completions", explanation
    )
    line.client, line.tenant = "10.0.1.7", f"tenant-{rng.randrange(100)}"
    line.model = line.served_model = model
    line.route, line.pool, line.served_pool, line.backend = "chat", "main", "main", backend
    line.in_target, line.attempts, line.gpu_seconds = True, 1, round(rng.random(), 6)
    line.prompt_tokens, line.estimated_prompt_tokens = rng.randrange(9000), rng.randrange(9000)
    line.cached_tokens, line.output_tokens = line.prompt_tokens // 2, rng.randrange(900)
    for name in ("queue_ms", "ttft_ms", "predicted_ttft_ms", "tpot_ms", "duration_ms"):
        setattr(line, name, round(rng.uniform(0, 999), 1))
    return line


def blocks(lines: int) -> Iterator[bytes]:
    """One block of requests, again and again at a later time."""
    rng = random.Random(1)
    texts = [
        EVENT if n % 100 == 99 else msgspec.json.encode(request(rng)) for n in range(BLOCK_LINES)
    ]
    ending = b',"log_id":"0123456789abcdef","log_line":%d}'
    texts = [text if text is EVENT else text[:-1] + ending for text in texts]
    block, count = b"\n".join([*texts, b""]), lines // BLOCK_LINES
    numbered = BLOCK_LINES - texts.count(EVENT)
    for number in range(count):
        at = START + timedelta(days=30) * number / count
        text = block % tuple(range(number * numbered + 1, (number + 1) * numbered + 1))
        yield text.replace(b"2026-03-01T00:00:00Z", f"{at:%FT%T.%fZ}".encode())


def measure(name: str, lines: int, command: list[str], piped: bool = False) -> dict[str, str]:
    began = time.monotonic()
    with subprocess.Popen(
        [sys.executable, *command], stdin=subprocess.PIPE, stdout=subprocess.PIPE
    ) as process:
        assert process.stdin is not None and process.stdout is not None
        process.stdin.writelines(blocks(lines) if piped else ())
        process.stdin.close()
        output = process.stdout.read()
        _, _, used = os.wait4(process.pid, 0)
    seconds = time.monotonic() - began
    return {
        "Reader": name,
        "Lines": f"{lines:,}",
        "CPU s": f"{used.ru_utime + used.ru_stime:.1f}",
        "Elapsed s": f"{seconds:.1f}",
        "Peak MB": f"{used.ru_maxrss / 1024:.0f}",
        "Output tokens": f"{sum(row['output_tokens'] for row in json.loads(output)['usage']):,}",
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--lines", type=int, default=10_000_000)
    tenth = parser.parse_args().lines // 10
    weir = ["-m", "gateway", "usage", "--json", "--by", "tenant,model,route,day"]
    with tempfile.TemporaryDirectory() as directory:
        log, packed = f"{directory}/access.log", f"{directory}/access.gz"
        with open(log, "wb") as plain, gzip.open(packed, "wb", 1) as compressed:
            for block in blocks(tenth):
                plain.write(block)
                compressed.write(block)
        rows = [
            measure("json.loads, one sum", tenth, ["-c", RIVAL, log]),
            measure("weir usage", tenth, [*weir, log]),
            measure("weir usage, gzip", tenth, [*weir, packed]),
            measure("weir usage, a pipe", 10 * tenth, weir, piped=True),
        ]
    print_table("Reading an access log, by tenant, model, route and day", rows)
