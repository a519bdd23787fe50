"""Health and signals, as clients of a real gateway meet them."""

import asyncio
import errno
import os
import socket
from dataclasses import replace

import pytest

from backends.failure import Failure
from backends.health.state import HealthSettings, HealthState
from tests.harness import chat, wait_until

CHAT = "/v1/chat/completions"
PROBE = "/v1/completions"


@pytest.fixture(autouse=True)
def quick_checks(monkeypatch):
    monkeypatch.setattr("backends.manager.TICK_S", 0.02)
    monkeypatch.setattr("backends.health.state.PROBE_GAP_S", 0.05)
    for name in ("LIVENESS_INTERVAL_S", "EJECTED_LIVENESS_INTERVAL_S", "MODELS_INTERVAL_S"):
        monkeypatch.setattr(f"backends.monitor.{name}", 0.1)


def config(*replicas, stall_timeout="12s", max_num_seqs=16, pool=""):
    urls = ", ".join(getattr(replica, "url", replica) for replica in replicas)
    return f"""
        pools:
          main: {{backends: [{urls}], max_num_seqs: {max_num_seqs}, {pool}}}
        health: {{stall_timeout: {stall_timeout}}}
    """


def health(gateway, replica):
    return gateway.fleet.health(gateway.controller.backends[replica.url])


async def until(gateway, replica, state):
    await wait_until(lambda: health(gateway, replica).state is state)


async def statuses(http, gateway, count, path=CHAT, body=None, headers=None):
    posts = (
        http.post(gateway.url + path, json=body or chat(), headers=headers) for _ in range(count)
    )
    return {reply.status_code for reply in await asyncio.gather(*posts)}


async def test_a_dead_replica_is_out_and_returns_by_a_probe_with_its_new_capacity(
    start_replica, start_gateway, http
):
    dying, steady = await start_replica(kv_cache_tokens=64_000), await start_replica()
    gateway = await start_gateway(config(dying, steady))
    backend = gateway.controller.backends[dying.url]
    assert backend.info.kv_cache_tokens == 64_000

    await dying.kill()
    assert await statuses(http, gateway, 8) == {200}
    await until(gateway, dying, HealthState.EJECTED)

    await dying.restart(kv_cache_tokens=32_000, model="other")
    await until(gateway, dying, HealthState.HEALTHY)
    assert (backend.info.kv_cache_tokens, backend.info.models) == (32_000, {"other"})
    assert dying.count(PROBE) >= 1
    assert steady.count(PROBE) == 0
    assert await statuses(http, gateway, 1, body=chat(model="other")) == {200}


@pytest.mark.parametrize("stream", [True, False])
async def test_a_frozen_engine_is_out_although_health_passes_and_its_requests_move(
    start_replica, start_gateway, http, stream
):
    frozen, spare = await start_replica(), await start_replica()
    gateway = await start_gateway(config(frozen, spare, stall_timeout="1s"))
    gateway.fleet.drain(spare.url, True)
    frozen.freeze()
    replies = asyncio.ensure_future(statuses(http, gateway, 3, body=chat(stream=stream)))
    await wait_until(lambda: frozen.count(CHAT) == 3)
    gateway.fleet.drain(spare.url, False)

    assert await replies == {200}
    assert spare.count(CHAT) >= 3
    assert health(gateway, frozen).state is HealthState.EJECTED
    frozen.thaw()
    await until(gateway, frozen, HealthState.HEALTHY)


async def test_a_hanging_health_route_neither_ejects_a_backend_that_serves_nor_keeps_it_out(
    start_replica, start_gateway, http, monkeypatch
):
    replica = await start_replica()
    gateway = await start_gateway(config(replica, stall_timeout="1.5s"))
    monkeypatch.setattr("backends.monitor.FETCH_TIMEOUT_S", 0.5)
    replica.hang("/health")
    asked = replica.count("/health")
    while replica.count("/health") < asked + 5:
        assert await statuses(http, gateway, 1, body=chat(stream=True, max_tokens=50)) == {200}
    assert health(gateway, replica).ejections_total == 0

    await replica.kill()
    await until(gateway, replica, HealthState.EJECTED)
    await replica.start()
    await wait_until(lambda: gateway.controller.backends[replica.url].available)


@pytest.mark.parametrize("status", [400, 500, 503])
async def test_errors_that_requests_cause_or_a_busy_engine_gives_eject_nothing(
    start_replica, start_gateway, http, status
):
    replica = await start_replica()
    gateway = await start_gateway(config(replica))
    replica.override(CHAT, status, b'{"error": {"message": "no"}}')
    if status == 503:
        replica.override(PROBE, status)
    assert 200 not in await statuses(http, gateway, 100)
    await until(gateway, replica, HealthState.HEALTHY)
    assert health(gateway, replica).ejections_total == 0
    assert (replica.count(PROBE) > 0) == (status == 500)


async def test_a_backend_that_accepts_and_never_replies_delays_nobody(
    start_replica, start_gateway, http, monkeypatch
):
    monkeypatch.setattr("backends.monitor.FETCH_TIMEOUT_S", 0.5)
    replica = await start_replica()
    with socket.create_server(("127.0.0.1", 0)) as mute:
        url = f"http://127.0.0.1:{mute.getsockname()[1]}"
        gateway = await start_gateway(config(replica, url))
        await until(gateway, replica, HealthState.HEALTHY)
        assert await statuses(http, gateway, 10) == {200}
        assert gateway.fleet.health(gateway.controller.backends[url]).state is HealthState.EJECTED


async def test_an_embedding_server_is_probed_with_an_embedding(start_replica, start_gateway, http):
    replica = await start_replica(generates=False)
    gateway = await start_gateway(config(replica))
    await replica.kill()
    await until(gateway, replica, HealthState.EJECTED)
    await replica.start()
    await until(gateway, replica, HealthState.HEALTHY)
    assert replica.count("/v1/embeddings") >= 1
    assert await statuses(http, gateway, 1, "/v1/embeddings", {"model": "sim", "input": "a"}) == {
        200
    }


@pytest.mark.parametrize("has_health_generate", [True, False])
async def test_a_backend_whose_key_only_clients_hold_serves_and_returns(
    start_replica, start_gateway, http, has_health_generate
):
    replica = await start_replica(api_key="secret")
    if not has_health_generate:
        replica.override("/health_generate", 404)
    gateway = await start_gateway(config(replica))
    key = {"authorization": "Bearer secret"}
    assert await statuses(http, gateway, 1, headers=key) == {200}
    assert await statuses(http, gateway, 1) == {401}

    await replica.kill()
    await until(gateway, replica, HealthState.EJECTED)
    await replica.start()
    await until(gateway, replica, HealthState.HEALTHY)
    assert await statuses(http, gateway, 1, headers=key) == {200}


@pytest.mark.parametrize("fault", ["frozen", "slow", "hanging", "401", "junk"])
async def test_without_usable_metrics_traffic_flows_and_spreads_evenly(
    start_replica, start_gateway, http, fault
):
    broken, sound = await start_replica(), await start_replica()
    page = (await http.get(broken.url + "/metrics")).content
    faults = {
        "frozen": {"body": page},
        "slow": {"body": page, "delay_s": 3},
        "hanging": {"delay_s": 3600},
        "401": {"status": 401},
        "junk": {"body": b"vllm:num_requests_running NaN\n\xff<html>"},
    }
    broken.override("/metrics", **faults[fault])
    gateway = await start_gateway(config(broken, sound, max_num_seqs=8))
    broken.freeze()
    sound.freeze()
    replies = asyncio.ensure_future(statuses(http, gateway, 8, body=chat(stream=True)))
    await wait_until(lambda: broken.sequences + sound.sequences == 8)
    assert 3 <= broken.sequences <= 5
    broken.thaw()
    sound.thaw()
    assert await replies == {200}

    backends = (await http.get(gateway.admin_url + "/api/status")).json()["backends"]
    ages = {backend["name"]: backend["load_age_s"] for backend in backends}
    assert ages[sound.url] is not None
    assert fault == "frozen" or ages[broken.url] is None


async def test_the_log_says_why_a_backend_cannot_be_reached(start_replica, start_gateway, caplog):
    replica = await start_replica()
    await replica.kill()
    await start_gateway(config(replica))
    [ejected] = [record for record in caplog.records if record.msg == "backend ejected"]
    assert "refused" in ejected.error


@pytest.mark.parametrize("shortage", [errno.EADDRNOTAVAIL, errno.EMFILE])
async def test_a_lack_of_local_ports_or_files_ejects_nothing(
    start_replica, start_gateway, http, monkeypatch, shortage
):
    replica = await start_replica()
    gateway = await start_gateway(config(replica, stall_timeout="0.3s"))
    backend = gateway.controller.backends[replica.url]
    upstream, refused = gateway.fleet.upstream(backend), []

    async def lacking():
        refused.append(shortage)
        raise OSError(shortage, os.strerror(shortage))

    with monkeypatch.context() as patch:
        patch.setattr(upstream._addresses, "get", lacking)
        upstream.close()
        gateway.fleet.report_failure(backend, Failure.SERVER_ERROR)  # so that it is probed
        assert await statuses(http, gateway, 3) == {429}
        await wait_until(lambda: len(refused) > 20)
    assert health(gateway, replica).ejections_total == 0
    assert await statuses(http, gateway, 3) == {200}


async def test_a_full_engine_whose_metrics_are_stuck_keeps_its_long_answers(
    start_replica, start_gateway, http, monkeypatch
):
    monkeypatch.setattr("backends.monitor.IDLE_SCRAPE_INTERVAL_S", 0.1)
    replica = await start_replica()
    replica.override("/metrics", body=(await http.get(replica.url + "/metrics")).content)
    gateway = await start_gateway(config(replica, max_num_seqs=1))
    assert await statuses(http, gateway, 1) == {200}
    scrapes = replica.count("/metrics")  # silence counts until one has shown the page to be stuck
    await wait_until(lambda: replica.count("/metrics") > scrapes + 2)
    replica.freeze()  # to the gateway, the same as a long answer that does not stream
    reply = asyncio.ensure_future(statuses(http, gateway, 1))
    await wait_until(lambda: gateway.controller.backends[replica.url].requests)
    await gateway.apply(replace(gateway.settings, health=HealthSettings(stall_timeout_s=0.2)))
    checks = replica.count("/health")
    await wait_until(lambda: replica.count("/health") > checks + 8)
    replica.thaw()
    assert await reply == {200} and health(gateway, replica).ejections_total == 0
