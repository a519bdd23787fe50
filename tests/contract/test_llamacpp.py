"""Real computation: llama.cpp with real weights, at speeds that nobody modelled.

The target and the rate come from what is measured here, so any machine will do. A shared host's
speed can halve within a minute, so rivals run at the same time, on two servers that share one core.
"""

import asyncio
import contextlib
import math
import statistics
import time

import httpx
import pytest

from testbed.processes import cpu_s
from tests.contract.real_vllm import contract
from tests.harness import WEIR, Program, free_port, wait_until
from tests.llamacpp.load import Load
from tests.llamacpp.server import MODEL, SLOT_TOKENS, SLOTS, RealLlamaCpp

pytestmark = [*contract, pytest.mark.slow]

TARGET_STEPS = 4  # of one request alone
WARM_UP, CAP_WINDOW, WEIR_WINDOW = 1.5, 7, 50  # in the times that one request takes alone
CLEAR_WIN = 1.05
GOAL = 0.9
FLOOR = 0.6  # fifty answers on a shared host can miss the goal by chance. A lost target scores 0


@pytest.fixture
async def client():
    """llama.cpp offers to keep a connection, and then closes it after a stream."""
    limits = httpx.Limits(max_connections=None, max_keepalive_connections=0)
    async with httpx.AsyncClient(timeout=300, limits=limits, trust_env=False) as http:
        yield http


@pytest.fixture
def start_llamacpp(cleanup, tmp_path):
    async def start(*flags):
        server = RealLlamaCpp(tmp_path, *flags)
        cleanup.push_async_callback(server.kill)
        await server.start()
        return server

    return start


@pytest.mark.parametrize("flags", [[], ["--metrics", "--no-slots"]], ids=["slots", "metrics"])
async def test_it_is_recognised_and_its_progress_is_read(
    start_llamacpp, start_gateway, client, flags
):
    server = await start_llamacpp(*flags)
    gateway = await start_gateway(f"pools: {{main: {{backends: [{server.url}]}}}}")
    (backend,) = gateway.controller.backends.values()
    await wait_until(lambda: backend.observed.load)
    if not flags:
        assert (backend.whole_slots, backend.spec.max_model_len) == (SLOTS, SLOT_TOKENS)
    question = {"role": "user", "content": "What is the capital of France?"}
    body = {"model": MODEL, "messages": [question], "max_tokens": 8, "temperature": 0}
    reply = await client.post(f"{gateway.url}/v1/chat/completions", json=body)
    assert "Paris" in reply.json()["choices"][0]["message"]["content"]
    await wait_until(lambda: backend.observed.load.steps_total == 8)


async def side_by_side(loads, runs):
    """A server whose run ends first is kept busy, or the other would get the whole core."""
    results = {}

    async def side(load, run):
        results[load] = await run
        while len(results) < len(loads):
            await load.ask()

    await asyncio.gather(*map(side, loads, runs))
    return [results[load] for load in loads]


async def time_alone(load):
    began = time.monotonic()
    answers = [await load.ask() for _ in range(3)]
    return (time.monotonic() - began) / 3, statistics.median(each.tpot_s for each in answers)


async def best_cap(loads, tpot_s, alone_s):
    """Each cap meets the best so far, until one misses the target.

    A larger one must clearly win. One that only ties in a short run loses in the next slow spell.
    """
    best, times_s = 1, (WARM_UP * alone_s, CAP_WINDOW * alone_s)
    for cap in range(2, SLOTS + 1):
        runs = loads[0].capped(best, *times_s), loads[1].capped(cap, *times_s)
        holder, challenger = await side_by_side(loads, runs)
        best_rps = max(holder.goodput_rps(tpot_s), challenger.goodput_rps(tpot_s))
        if challenger.goodput_rps(tpot_s) > CLEAR_WIN * holder.goodput_rps(tpot_s):
            best = cap
        if challenger.in_target(tpot_s) < GOAL:
            break
    return best, best_rps


@contextlib.asynccontextmanager
async def weir_before(server, directory, tpot_s):
    port = free_port()
    command = [WEIR, "serve", "--backend", server.url, "--tpot", f"{tpot_s * 1000:.1f}ms"]
    command += ["--listen", f"127.0.0.1:{port}", "--admin-listen", f"127.0.0.1:{free_port()}"]
    weir, url = Program(command, directory / "weir.log"), f"http://127.0.0.1:{port}"
    await weir.spawn()
    try:
        await weir.wait_for_http(f"{url}/ready")
        yield url
    finally:
        await weir.kill()


async def test_llamacpp_overload_from_a_cold_start(start_llamacpp, client, tmp_path, capsys):
    servers = [await start_llamacpp() for _ in range(2)]
    for server in servers:
        server.share_a_core()
    loads = [Load(client, server.url, seed) for seed, server in enumerate(servers)]
    (alone_s, step_s), _ = await side_by_side(loads, map(time_alone, loads))
    tpot_s, window_s = TARGET_STEPS * step_s, WEIR_WINDOW * alone_s
    cap, cap_rps = await best_cap(loads, tpot_s, alone_s)

    before_s = [cpu_s(server.process.pid) for server in servers]
    async with weir_before(servers[0], tmp_path, tpot_s) as url:
        through_weir = Load(client, url, seed=2).open_loop(2 * cap_rps, window_s)
        capped = Load(client, servers[1].url, seed=2).open_loop(2 * cap_rps, window_s, cap)
        weir, rival = await side_by_side(loads, (through_weir, capped))
    after_s = [cpu_s(server.process.pid) for server in servers]
    weirs_s, rivals_s = after_s[0] - before_s[0], after_s[1] - before_s[1]

    # All the cap's answers count, or one that was picked in a fast spell would flatter Weir.
    kept, ratio = weir.in_target(tpot_s), weir.goodput_rps(tpot_s) / rival.goodput_rps(math.inf)
    with capsys.disabled():
        print(
            f"\n    llama.cpp, real weights: with a TPOT target of {tpot_s * 1000:.0f} ms and "
            f"{2 * cap_rps:.2f} req/s, {kept:.1%} of {len(weir.answers)} answers were in target. "
            f"Goodput was {ratio:.2f}x the throughput of the best cap, {cap}, which kept "
            f"{rival.in_target(tpot_s):.1%}. Weir's server had {weirs_s / rivals_s:.2f}x its CPU"
        )
    assert min(kept, ratio) >= FLOOR
    if min(kept, ratio) < GOAL:
        pytest.xfail("under the goal: docs/engines.md has the usual figures")
