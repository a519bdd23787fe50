"""More sessions than two real caches hold, judged by the engines' own counters."""

import asyncio
import itertools
import random

import openai
import pytest

from capacity.prompts import filler
from tests.contract.real_vllm import KV_TOKENS, MODEL, contract, gateway_config
from tests.harness import wait_until

pytestmark = [*contract, pytest.mark.slow]

AGENTS = 24
SYSTEM_TOKENS, TASK_TOKENS, INPUT_TOKENS, OUTPUT_TOKENS = 200, 1200, 80, 12
TURNS = (10, 16)
PAUSE_S = 0.3


class Agents:
    """They name no session. Their SDK retries a shed twice, and then the session is over."""

    def __init__(self, cleanup, urls):
        self.turns = self.lost = 0
        self._clients = [openai.AsyncOpenAI(base_url=f"{url}/v1", api_key="-") for url in urls]
        for client in self._clients:
            cleanup.push_async_callback(client.close)

    async def cached_share(self, vllms, warm_up_turns, turns):
        """The run is counted in turns, so that a slow machine only makes it longer."""

        async def counters_after(turns):
            await wait_until(lambda: self.turns >= turns, timeout_s=300, interval_s=0.05)
            names = ("prompt_tokens_cached_total", "prompt_tokens_total")
            return [sum([await server.read(name) for server in vllms]) for name in names]

        async with asyncio.TaskGroup() as group:
            clients = zip(range(AGENTS), itertools.cycle(self._clients))
            agents = [group.create_task(self._work(*each)) for each in clients]
            before = await counters_after(warm_up_turns)
            after = await counters_after(warm_up_turns + turns)
            for agent in agents:
                agent.cancel()
        return (after[0] - before[0]) / (after[1] - before[1])

    async def _work(self, number, client):
        rng = random.Random(f"{number} of {len(self._clients)}")
        await asyncio.sleep(number * PAUSE_S)
        while True:
            await self._session(client, rng)

    async def _session(self, client, rng):
        messages = [
            {"role": "system", "content": filler(SYSTEM_TOKENS, random.Random(0))},
            {"role": "user", "content": filler(TASK_TOKENS, rng)},
        ]
        for turn in range(rng.randint(*TURNS)):
            try:
                chunks = await client.chat.completions.create(
                    model=MODEL, messages=messages, max_tokens=OUTPUT_TOKENS, stream=True
                )
            except openai.RateLimitError:
                self.lost += turn > 0
                return
            async with chunks:
                answer = "".join([chunk.choices[0].delta.content or "" async for chunk in chunks])
            self.turns += 1
            messages.append({"role": "assistant", "content": answer})
            messages.append({"role": "user", "content": filler(INPUT_TOKENS, rng)})
            await asyncio.sleep(PAUSE_S * rng.uniform(0.5, 1.5))


async def test_sessions_stay_cached_where_sticky_routing_thrashes(
    vllms, serve_gateway, cleanup, report
):
    mean_tokens = TASK_TOKENS + (INPUT_TOKENS + OUTPUT_TOKENS) * sum(TURNS) / 4
    assert AGENTS * mean_tokens / (len(vllms) * KV_TOKENS) == pytest.approx(3, abs=1)

    pinned = Agents(cleanup, [server.url for server in vllms])
    sticky_share = await pinned.cached_share(vllms, warm_up_turns=70, turns=70)
    for server in vllms:
        await server.wait_idle()

    agents = Agents(cleanup, [(await serve_gateway(gateway_config(vllms))).url])
    share = await agents.cached_share(vllms, warm_up_turns=150, turns=300)
    report(f"{share:.0%} of prompt tokens cached through Weir, and {sticky_share:.0%} when pinned")
    assert share >= 0.8 and sticky_share < 0.4
    assert agents.lost == 0
