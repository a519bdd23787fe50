"""Weir's effect on an engine, judged by vLLM's own metrics."""

import asyncio
import random
import time
from statistics import mean

import pytest

from capacity.prompts import filler
from tests.contract.load import SHED, WHOLE, all_at_once, ask, open_loop
from tests.contract.real_vllm import MAX_NUM_SEQS, contract, gateway_config

pytestmark = contract


@pytest.mark.parametrize(
    ("requests", "output_tokens", "max_tokens"),
    [
        pytest.param(30, (250, 250), 250, id="answers run to max_tokens"),
        pytest.param(70, (120, 280), 1000, id="answers end early"),
    ],
)
async def test_a_burst_that_preempts_directly_does_not_through_weir(
    vllms, serve_gateway, report, requests, output_tokens, max_tokens
):
    direct, guarded = vllms
    weir = await serve_gateway(gateway_config([guarded], route="queue_timeout: 5m"))

    async def burst(url, server):
        rng = random.Random(f"burst {max_tokens}")
        calls = [
            ask(url, filler(250, rng), rng.randint(*output_tokens), max_tokens)
            for _ in range(requests)
        ]
        before = await server.read("num_preemptions_total")
        outcomes, kv_usage = await server.sample_during(all_at_once(calls), "kv_cache_usage_perc")
        assert outcomes == {WHOLE: requests}
        return await server.read("num_preemptions_total") - before, max(kv_usage)

    (direct_preemptions, _), (preemptions, peak_kv_usage) = await asyncio.gather(
        burst(direct.url, direct), burst(weir.url, guarded)
    )
    report(
        f"{direct_preemptions:.0f} preemptions directly, {preemptions:.0f} through Weir, "
        f"with KV use reaching {peak_kv_usage:.0%}"
    )
    assert direct_preemptions > 0
    assert preemptions == 0
    assert peak_kv_usage >= 0.75


async def test_the_queue_stays_in_weir_at_three_times_capacity(vllms, serve_gateway, report):
    server, rng = vllms[0], random.Random("overload")
    weir = await serve_gateway(gateway_config([server], route="queue_timeout: 2s"))

    def call(url):
        return ask(url, filler(100, rng), rng.randint(40, 80), max_tokens=100)

    backlog = 5 * MAX_NUM_SEQS
    started_at = time.monotonic()
    _, waiting_directly = await server.sample_during(
        all_at_once([call(server.url) for _ in range(backlog)]), "num_requests_waiting"
    )
    capacity_rps = backlog / (time.monotonic() - started_at)

    outcomes, waiting = await server.sample_during(
        open_loop(lambda: call(weir.url), 3 * capacity_rps, 15, rng), "num_requests_waiting"
    )
    report(
        f"at 3 x {capacity_rps:.1f} req/s, vLLM had {mean(waiting):.2f} waiting on average and "
        f"{max(waiting):.0f} at most; {outcomes[WHOLE]} served, {outcomes[SHED]} shed"
    )
    assert max(waiting_directly) > MAX_NUM_SEQS  # so the gauge does show a queue
    assert outcomes.keys() == {WHOLE, SHED}
    assert outcomes[WHOLE] > outcomes.total() / 10  # an empty queue proves nothing if all is shed
    assert mean(waiting) < 1


async def test_affinity_raises_the_hit_rate_of_two_caches(vllms, serve_gateway, report):
    """The conversations fit the two caches together, but not either one alone."""

    async def counters():
        hits = [await server.read("prefix_cache_hits_total") for server in vllms]
        queries = [await server.read("prefix_cache_queries_total") for server in vllms]
        return sum(hits), sum(queries)

    async def hit_rate(setting):
        weir = await serve_gateway(gateway_config(vllms, pool=setting))
        rng = random.Random(setting)
        conversations = [filler(600, rng) for _ in range(16)]
        hits_before, queries_before = await counters()
        for _ in range(8):
            rng.shuffle(conversations)
            conversations = [text + filler(20, rng) for text in conversations]
            for start in range(0, len(conversations), 4):
                calls = [ask(weir.url, text, 8, 32) for text in conversations[start : start + 4]]
                assert await all_at_once(calls) == {WHOLE: 4}
        hits, queries = await counters()
        await weir.kill()
        return (hits - hits_before) / (queries - queries_before)

    without = await hit_rate("prefix_affinity: false")
    with_affinity = await hit_rate("prefix_affinity: true")
    report(f"{with_affinity:.0%} of prompt tokens were cached with affinity, {without:.0%} without")
    assert with_affinity > without + 0.1
