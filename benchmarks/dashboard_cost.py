"""What an open dashboard and a Prometheus scrape cost the gateway.

python -m benchmarks.dashboard_cost [--backends 100] [--seconds 10] [--rounds 7]

A real `weir serve` fronts simulated replicas that each hold some long requests. Its CPU time is
read from /proc, with the page closed and open in turn, in the Chromium on PATH.
"""

import argparse
import asyncio
import contextlib
import json
import random
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

import httpx
import uvloop
from playwright.async_api import async_playwright

from backends.upstream import Upstream, UpstreamError
from benchmarks.markdown import print_table
from capacity.prompts import chat_body, filler
from capacity.replica.server import Replica
from capacity.replica.settings import ReplicaSettings
from gateway.listener import raise_open_file_limit

REQUESTS_A_BACKEND = 20
# Slow engines and answers that do not stream keep the ledgers full while the gateway is nearly
# idle, so the relay's noise does not drown the figure.
REPLICA = ReplicaSettings(model="sim", slowdown=50)
OUTPUT_TOKENS = 4000
SCRAPES = 20
GOAL = 0.03


def cpu_s(pid: int) -> float:
    threads = Path(f"/proc/{pid}/task").glob("*/schedstat")
    return sum(int(thread.read_text().split()[0]) for thread in threads) / 1e9


async def core_share(pid: int, seconds: float) -> float:
    started_at, before_s = time.monotonic(), cpu_s(pid)
    await asyncio.sleep(seconds)
    return (cpu_s(pid) - before_s) / (time.monotonic() - started_at)


def free_address() -> str:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return f"127.0.0.1:{listener.getsockname()[1]}"


async def hold_request(gateway: Upstream, rng: random.Random) -> None:
    body = chat_body(REPLICA.model, filler(100, rng), OUTPUT_TOKENS, OUTPUT_TOKENS)
    encoded = json.dumps(body | {"stream": False}).encode()
    while True:  # it may be shed while the gateway is busy taking in the others
        with contextlib.suppress(UpstreamError):
            await gateway.fetch("POST", "/v1/chat/completions", encoded, timeout_s=3600)
        await asyncio.sleep(1)


async def wait_for_running(admin: httpx.AsyncClient, backends: int, requests: int) -> None:
    async with asyncio.timeout(120):
        while True:
            with contextlib.suppress(httpx.TransportError):
                status = (await admin.get("/api/status")).json()
                running = sum(route["running"] for route in status["routes"])
                if status["pools"][0]["available"] == backends and running >= requests:
                    return
            await asyncio.sleep(0.5)


async def measure(stack: contextlib.AsyncExitStack, options: argparse.Namespace) -> None:
    replicas = [Replica(REPLICA) for _ in range(options.backends)]
    for replica in replicas:
        await replica.start()
        stack.push_async_callback(replica.kill)
    config = {
        "listen": free_address(),
        "admin_listen": free_address(),
        "pools": {"main": {"backends": [replica.url for replica in replicas]}},
    }
    path = Path(stack.enter_context(tempfile.TemporaryDirectory())) / "weir.yaml"
    path.write_text(json.dumps(config) + "\n")
    command = [sys.executable, "-m", "gateway", "serve", "--config", str(path)]
    process = subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    stack.enter_context(process)
    stack.callback(process.kill)
    admin_url = f"http://{config['admin_listen']}"
    admin = await stack.enter_async_context(httpx.AsyncClient(base_url=admin_url, trust_env=False))
    await wait_for_running(admin, options.backends, 0)

    gateway = Upstream(f"http://{config['listen']}")
    rng = random.Random(0)
    requests = REQUESTS_A_BACKEND * options.backends
    for _ in range(requests):
        stack.callback(asyncio.create_task(hold_request(gateway, rng)).cancel)
        await asyncio.sleep(0.005)
    await wait_for_running(admin, options.backends, requests)

    playwright = await stack.enter_async_context(async_playwright())
    browser = await playwright.chromium.launch(executable_path=shutil.which("chromium"))
    stack.push_async_callback(browser.close)
    closed, opened = [], []
    for _ in range(options.rounds):
        closed.append(await core_share(process.pid, options.seconds))
        page = await browser.new_page()
        await page.goto(admin_url)
        await page.get_by_role("table", name="Backends of main").wait_for()
        opened.append(await core_share(process.pid, options.seconds))
        await page.close()

    started_at, before_s = time.monotonic(), cpu_s(process.pid)
    for _ in range(SCRAPES):
        (await admin.get("/metrics")).raise_for_status()
    background_s = median(closed) * (time.monotonic() - started_at)
    scrape_s = (cpu_s(process.pid) - before_s - background_s) / SCRAPES

    row = {
        "Closed": f"{median(closed):.2%}",
        "Open": f"{median(opened):.2%}",
        "Dashboard": f"{median(opened) - median(closed):.2%}",
        "Goal": f"under {GOAL:.0%}",
        "A scrape": f"{scrape_s * 1000:.0f} ms",
    }
    title = f"The gateway's share of a core: {options.backends} backends, {requests} requests held"
    print_table(title, [row])


async def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--backends", type=int, default=100)
    parser.add_argument("--seconds", type=float, default=10)
    parser.add_argument("--rounds", type=int, default=7)
    options = parser.parse_args()
    raise_open_file_limit()
    async with contextlib.AsyncExitStack() as stack:
        await measure(stack, options)


if __name__ == "__main__":
    uvloop.run(main())
