"""How long streams are held up while a large configuration is reloaded.

python -m benchmarks.reload_stall [--tenants 1000] [--streams 100] [--rounds 5]

A real `weir serve` relays streams from a simulated replica. The figure is the longest gap that any
stream sees: with no reload, with the file read in a child process, and with it read in a thread.
"""

import argparse
import asyncio
import contextlib
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

import httpx
import uvloop

from benchmarks.markdown import print_table
from capacity.replica.process import ReplicaProcess
from capacity.replica.settings import ReplicaSettings

REPLICA = ReplicaSettings(model="sim", slowdown=3)
GATEWAY = "import gateway.cli, gateway.reload; {}; gateway.cli.main()"
WAYS = {"a child process": "pass", "a thread": "gateway.reload.THREAD_BYTES = 2**40"}


def configuration(backend: str, tenants: int) -> str:
    entries = (f"- {{name: t{n}, keys: [sk-{n}, sk-{n}b], weight: 2}}\n" for n in range(tenants))
    return (
        "listen: 0\nadmin_listen: 0\nlogging: {access: false}\n"
        f"pools: {{p: {backend}}}\ntenants:\n{''.join(entries)}"
    )


async def stream(client: httpx.AsyncClient, gaps_s: list[float], flowing: set[object]) -> None:
    body = {"model": "sim", "prompt": "Hello", "max_tokens": 2000, "ignore_eos": True}
    while True:
        async with client.stream("POST", "/v1/completions", json=body | {"stream": True}) as reply:
            last_at = None
            async for _ in reply.raise_for_status().aiter_raw():
                now = time.monotonic()
                gaps_s.append(now - (last_at or now))
                last_at = now
                flowing.add(asyncio.current_task())


async def logged(log: asyncio.StreamReader, text: str) -> str:
    async for line in log:
        if text in line.decode():
            return line.decode()
    raise SystemExit(f"the gateway ended before it logged {text!r}")


async def measure(way: str, options: argparse.Namespace) -> dict[str, str]:
    async with contextlib.AsyncExitStack() as stack:
        replica = ReplicaProcess(REPLICA)
        stack.push_async_callback(replica.kill)
        await replica.start()
        path = Path(stack.enter_context(tempfile.TemporaryDirectory())) / "weir.yaml"
        path.write_text(configuration(replica.url, options.tenants))
        command = [sys.executable, "-c", GATEWAY.format(WAYS[way]), "serve", "--config", str(path)]
        gateway = await asyncio.create_subprocess_exec(*command, stderr=subprocess.PIPE)
        stack.push_async_callback(gateway.wait)
        stack.callback(gateway.kill)
        assert gateway.stderr is not None
        started = await logged(gateway.stderr, "serving clients on")
        url = started.partition("serving clients on ")[2].partition(",")[0]
        client = httpx.AsyncClient(
            base_url=url,
            headers={"x-api-key": "sk-0"},
            limits=httpx.Limits(max_connections=None),
            timeout=60,
            trust_env=False,
        )
        await stack.enter_async_context(client)
        while not (await client.get("/ready")).is_success:
            await asyncio.sleep(0.1)

        gaps_s: list[float] = []
        flowing: set[object] = set()
        for _ in range(options.streams):
            stack.callback(asyncio.create_task(stream(client, gaps_s, flowing)).cancel)
        while len(flowing) < options.streams:
            await asyncio.sleep(0.1)

        quiet_s, reloading_s = [], []
        for _ in range(options.rounds):
            gaps_s.clear()
            await asyncio.sleep(1)
            quiet_s.append(max(gaps_s))
            gateway.send_signal(signal.SIGHUP)
            gaps_s.clear()
            await logged(gateway.stderr, "configuration reloaded")
            await asyncio.sleep(0.3)
            reloading_s.append(max(gaps_s))
    return {
        "Read in": way,
        "Quiet": f"{median(quiet_s) * 1000:.0f} ms",
        "Reloading": f"{median(reloading_s) * 1000:.0f} ms",
        "Ratio": f"{median(reloading_s) / median(quiet_s):.1f}",
    }


async def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tenants", type=int, default=1000)
    parser.add_argument("--streams", type=int, default=100)
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    async with asyncio.timeout(600):
        rows = [await measure(way, options) for way in WAYS]
    print_table(f"Longest gap in {options.streams} streams, {options.tenants} tenants", rows)


if __name__ == "__main__":
    uvloop.run(main())
