"""The figures behind the data path's promises, for one `weir serve` with everything switched on.

    python -m benchmarks.data_path [--streams 5000]

The backend is a script in this process that answers in vLLM's format, with no engine behind it.
Linux only: CPU time and memory are read from /proc.
"""

import argparse
import asyncio
import contextlib
import itertools
import json
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import AsyncIterator
from pathlib import Path

import uvloop

from backends.upstream import Headers, Upstream, UpstreamError
from benchmarks.dashboard_cost import cpu_s, free_address
from benchmarks.markdown import print_table
from gateway.listener import raise_open_file_limit
from tests.harness import chat, wait_until
from tests.scripted import DONE, ROLE, Call, ScriptedBackend, event

TOKENS_PER_S = 40
BUSY_STREAMS = 200
SHORT_ANSWER_TOKENS = 4
MEMORY_READINGS = 5
FATES = ("completed",) * 4 + ("abandoned", "cut", "busy", "rejected", "unknown", "malformed")
JSON: Headers = [(b"content-type", b"application/json")]
PATH = b"/v1/chat/completions"
BODY = json.dumps(chat("Tell me about weirs. " * 20, stream=True, max_tokens=4096)).encode()


def chunk(finish_reason: str | None) -> bytes:
    choice = {"index": 0, "delta": {"content": " one"}, "logprobs": None}
    return event(
        {
            "id": "chatcmpl-85be5674d9a54df0",
            "object": "chat.completion.chunk",
            "created": 1798189459,
            "model": "sim",
            "choices": [choice | {"finish_reason": finish_reason, "token_ids": None}],
            "kv_transfer_params": None,
        }
    )


TOKEN, LAST_TOKEN = chunk(None), chunk("stop")


class Reader:
    """A client that only notes when bytes come."""

    def __init__(self, gateway: Upstream, body: bytes = BODY) -> None:
        self.status = 0
        self.heard_at = 0.0
        self.longest_gap_s = 0.0
        self.began = asyncio.Event()
        self.ended = asyncio.Event()
        self.call = gateway.send(b"POST", PATH, JSON, body, self)

    def on_head(self, status: int, headers: Headers) -> None:
        self.status = status
        self.heard_at = time.monotonic()
        self.began.set()

    def on_data(self, data: bytes) -> None:
        now = time.monotonic()
        self.longest_gap_s = max(self.longest_gap_s, now - self.heard_at)
        self.heard_at = now

    def on_end(self, data: bytes) -> None:
        self.ended.set()

    def on_failure(self, error: UpstreamError) -> None:
        self.began.set()
        self.ended.set()


class Bench:
    def __init__(self, backend: ScriptedBackend, gateway: Upstream, pid: int) -> None:
        self.backend = backend
        self.gateway = gateway
        self.pid = pid
        self.streams: list[tuple[Reader, Call]] = []

    def resident_mb(self) -> float:
        lines = Path(f"/proc/{self.pid}/status").read_text().splitlines()
        return next(int(line.split()[1]) for line in lines if line.startswith("VmRSS")) / 1000

    async def open_streams(self, total: int) -> None:
        self.backend.script = None
        while len(self.streams) < total:
            reader = Reader(self.gateway)
            call = await self.backend.next()
            call.begin(ROLE + TOKEN)
            self.streams.append((reader, call))
        await wait_until(lambda: all(reader.status == 200 for reader, _ in self.streams))

    async def send_tokens(self, seconds: float) -> int:
        """An engine step gives each of the busy streams a token."""
        steps = round(seconds * TOKENS_PER_S)
        started_at = time.monotonic()
        for step in range(1, steps + 1):
            for _, call in self.streams[:BUSY_STREAMS]:
                call.send(TOKEN)
            await asyncio.sleep(started_at + step / TOKENS_PER_S - time.monotonic())
        return steps * BUSY_STREAMS

    async def cpu_per_request_s(self, requests: int, at_once: int = 16) -> float:
        answer = ROLE + TOKEN * (SHORT_ANSWER_TOKENS - 1) + LAST_TOKEN + DONE
        self.backend.script = lambda call: call.stream(answer)

        async def ask_in_turn() -> None:
            for _ in range(requests // at_once):
                reader = Reader(self.gateway)
                await reader.ended.wait()
                assert reader.status == 200, reader.status

        before_s = cpu_s(self.pid)
        await asyncio.gather(*(ask_in_turn() for _ in range(at_once)))
        return (cpu_s(self.pid) - before_s) / (requests // at_once * at_once)

    async def cpu_per_token_s(self, seconds: float) -> float:
        before_s = cpu_s(self.pid)
        tokens = await self.send_tokens(seconds)
        return (cpu_s(self.pid) - before_s) / tokens

    async def health_times_s(self, seconds: float) -> list[float]:
        """Each on a new connection, as a probe would be."""
        times_s = []
        sending = asyncio.create_task(self.send_tokens(seconds))
        while not sending.done():
            prober, started_at = Upstream(self.gateway.url), time.monotonic()
            await prober.fetch("GET", "/health")
            times_s.append(time.monotonic() - started_at)
            prober.close()
            await asyncio.sleep(0.02)
        return times_s

    async def burst(self, bodies: int, body_bytes: int) -> tuple[list[float], float]:
        """With every slot taken: the time to each refusal, and the longest gap in a live stream."""
        body = json.dumps(chat("x" * body_bytes)).encode()
        for reader, _ in self.streams:
            reader.heard_at, reader.longest_gap_s = time.monotonic(), 0.0
        sending = asyncio.create_task(self.send_tokens(2.0))
        started_at = time.monotonic()
        readers = [Reader(self.gateway, body) for _ in range(bodies)]
        await asyncio.gather(sending, *(reader.ended.wait() for reader in readers))
        assert {reader.status for reader in readers} == {429}
        gap_s = max(reader.longest_gap_s for reader, _ in self.streams)
        return [reader.heard_at - started_at for reader in readers], gap_s

    async def close_times_s(self, count: int) -> list[float]:
        times_s = []
        for _ in range(count):
            reader, call = self.streams.pop()
            left_at = time.monotonic()
            reader.call.cancel()
            await call.closed.wait()
            times_s.append(time.monotonic() - left_at)
        return times_s

    async def memory_under_mixed_outcomes(self, requests: int, at_once: int = 16) -> list[float]:
        """After each fifth of the requests. Every prompt is new, so that tables by prefix fill."""
        numbers = itertools.count()

        async def ask_in_turn() -> None:
            for _ in range(requests // MEMORY_READINGS // at_once):
                number = next(numbers)
                fate = FATES[number % len(FATES)]
                model = f"unknown-{number}" if fate == "unknown" else "sim"
                fields = chat(f"{number}. " + "Tell me about weirs. " * 200, stream=True)
                body = json.dumps(fields | {"model": model, "user": fate}).encode()
                reader = Reader(self.gateway, body[:-1] if fate == "malformed" else body)
                if fate == "abandoned":
                    await reader.began.wait()
                    reader.call.cancel()
                else:
                    await reader.ended.wait()

        self.backend.script = meet_fate
        readings_mb = []
        for _ in range(MEMORY_READINGS):
            await asyncio.gather(*(ask_in_turn() for _ in range(at_once)))
            self.backend.calls.clear()
            readings_mb.append(self.resident_mb())
        return readings_mb


def meet_fate(call: Call) -> None:
    fate = call.json()["user"]
    if fate == "rejected":
        call.reply(400)
    elif fate == "busy":
        call.reply(503)
    elif fate == "abandoned":
        call.begin(ROLE + TOKEN)
    else:
        call.stream(ROLE + TOKEN + (b"" if fate == "cut" else LAST_TOKEN + DONE))


@contextlib.asynccontextmanager
async def running(slots: int) -> AsyncIterator[Bench]:
    backend = await ScriptedBackend().start()
    address = free_address()
    pool = {"backends": [backend.url], "max_num_seqs": slots, "max_num_batched_tokens": 8 * slots}
    config = {
        "listen": address,
        "admin_listen": "127.0.0.1:0",
        "pools": {"main": pool},
        "limits": {"max_queued": 1},
        "timeouts": {"token_gap": "1h"},
    }
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, "weir.yaml")
        path.write_text(json.dumps(config))
        with Path(directory, "access.log").open("wb") as access_log:
            command = [sys.executable, "-m", "gateway", "serve", "--config", str(path)]
            process = subprocess.Popen(command, stdout=access_log)
        gateway = Upstream(f"http://{address}")

        async def is_ready() -> bool:
            with contextlib.suppress(UpstreamError):
                return (await gateway.fetch("GET", "/ready")).status == 200
            return False

        try:
            await wait_until(is_ready, interval_s=0.1)
            yield Bench(backend, gateway, process.pid)
        finally:
            process.kill()
            process.wait()
            backend.close()


def spread(times_s: list[float]) -> str:
    return f"median {statistics.median(times_s) * 1000:.1f} ms, worst {max(times_s) * 1000:.1f} ms"


async def measure(options: argparse.Namespace) -> dict[str, str]:
    figures = {}
    async with running(options.streams) as bench:
        await bench.cpu_per_request_s(500)  # warms up
        figures["Memory at rest"] = f"{bench.resident_mb():.0f} MB"
        request_s = await bench.cpu_per_request_s(options.requests)
        figures["CPU per short streamed request"] = f"{request_s * 1e6:.0f} us"

        await bench.open_streams(BUSY_STREAMS)
        token_s = await bench.cpu_per_token_s(options.seconds)
        figures[f"CPU per token, {BUSY_STREAMS} streams"] = f"{token_s * 1e6:.1f} us"

        await bench.open_streams(options.streams)
        figures[f"Memory with {options.streams} streams"] = f"{bench.resident_mb():.0f} MB"
        figures["/health among them"] = spread(await bench.health_times_s(options.seconds))

        queued = Reader(bench.gateway)  # fills the queue
        await bench.send_tokens(0.5)
        refusals_s, gap_s = await bench.burst(bodies=50, body_bytes=20 * 2**20)
        figures["Refusing 50 bodies of 20 MiB"] = spread(refusals_s)
        figures[f"Longest token gap meanwhile ({1000 / TOKENS_PER_S:.0f} ms is sent)"] = (
            f"{gap_s * 1000:.0f} ms"
        )
        queued.call.cancel()
        figures["From a client leaving to its upstream closing"] = spread(
            await bench.close_times_s(100)
        )
    async with running(options.streams) as bench:
        readings_mb = await bench.memory_under_mixed_outcomes(options.mixed)
        figures[f"Memory at each fifth of {options.mixed:,} requests with mixed outcomes"] = (
            ", ".join(f"{reading:.0f}" for reading in readings_mb) + " MB"
        )
    return figures


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--streams", type=int, default=5000, help=f"at least {BUSY_STREAMS}")
    parser.add_argument("--requests", type=int, default=20_000)
    parser.add_argument("--mixed", type=int, default=100_000, help="requests, to watch memory")
    parser.add_argument("--seconds", type=float, default=10.0)
    raise_open_file_limit()
    figures = uvloop.run(measure(parser.parse_args()))
    print_table("The data path", [{"What": name, "Figure": text} for name, text in figures.items()])


if __name__ == "__main__":
    main()
