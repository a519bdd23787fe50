"""Replicas that die or are replaced under load."""

import asyncio
import random

import pytest

from capacity.prompts import filler
from tests.contract.load import WHOLE, ask, closed_loop
from tests.contract.real_vllm import contract, gateway_config
from tests.harness import WEIR, Program, metric, wait_until

pytestmark = [*contract, pytest.mark.slow]

CLIENTS = 8


@pytest.fixture
async def weir(vllms, serve_gateway):
    return await serve_gateway(gateway_config(vllms))


def clients_of(weir):
    rng = random.Random("restarts")
    return closed_loop(lambda: ask(weir.url, filler(100, rng), rng.randint(30, 90), 100), CLIENTS)


async def wait_for_traffic(server):
    """A probe asks for one token, so this many must be for clients."""
    before = await server.read("generation_tokens_total")

    async def serves():
        return await server.read("generation_tokens_total") > before + 100

    await wait_until(serves, interval_s=0.2)


async def test_killing_a_replica_under_load_fails_nothing(vllms, weir, report):
    victim = vllms[0]

    async def is_streaming():
        return await victim.read("num_requests_running") >= CLIENTS / 2 - 1

    async with clients_of(weir) as outcomes:
        await wait_for_traffic(victim)
        await wait_until(is_streaming, interval_s=0.1)
        await victim.kill()
        served = outcomes[WHOLE]
        await wait_until(lambda: outcomes[WHOLE] > served + 2 * CLIENTS)
        await victim.start()
        await wait_for_traffic(victim)

    report(f"a kill and restart under {CLIENTS} clients: {dict(outcomes)}")
    assert outcomes.keys() == {WHOLE}


async def test_a_rolling_restart_with_drains_fails_nothing(
    vllms, weir, http, cleanup, tmp_path, report
):
    async def drain(*arguments):
        command = Program(
            [WEIR, "drain", *arguments, "--admin-url", weir.admin_url], tmp_path / "log"
        )
        cleanup.push_async_callback(command.kill)
        await command.spawn()
        assert await command.wait() == 0, command.output()

    async with clients_of(weir) as outcomes:
        await asyncio.gather(*map(wait_for_traffic, vllms))
        for server in vllms:
            await drain(server.url, "--within", "200ms")
            await server.stop()
            await server.start()
            await drain(server.url, "--undo")
            await wait_for_traffic(server)

    report(f"a rolling restart under {CLIENTS} clients: {dict(outcomes)}")
    assert outcomes.keys() == {WHOLE}

    async def ledger_is_empty():
        page = (await http.get(f"{weir.admin_url}/metrics")).text
        return "weir_backend_slots_used{" in page and metric(page, "weir_backend_slots_used") == 0

    await wait_until(ledger_is_empty)
