"""Several gateways on one fleet, through a real redis-server."""

import asyncio
import contextlib
import itertools
import random
import signal

import pytest
import redis.asyncio as redis
import trustme

from admission.policy import Mode
from admission.request import Event
from capacity.prompts import filler
from capacity.traces import load_trace
from tests.harness import WEIR, Program, chat, metric, wait_until
from tests.redis_server import RedisServer

CHAT = "/v1/chat/completions"
STATUS = "/api/status"
TENANT = "tenants: [{name: app, default: true, %s}]"


@pytest.fixture(autouse=True)
def quick_rounds(monkeypatch):
    monkeypatch.setattr("gateway.cluster.member.ROUND_S", 0.02)
    monkeypatch.setattr("gateway.cluster.member.LEARNED_ROUNDS", 5)
    monkeypatch.setattr("admission.cluster.allotment.SETTLE_S", 0.2)


@pytest.fixture
def start_redis(cleanup, tmp_path):
    async def start(*options, **flags):
        server = RedisServer(tmp_path, *options, **flags)
        cleanup.push_async_callback(server.kill)
        await server.start()
        return server

    return start


@pytest.fixture
def join(start_gateway):
    async def start(redis_setting, *replicas, slots=6, more=""):
        urls = ", ".join(replica.url for replica in replicas)
        gateway = await start_gateway(
            f"""
            redis: {redis_setting}
            pools:
              main: {{backends: [{urls}], max_num_seqs: {slots}}}
            {more}
            """
        )
        await gateway.services.started.wait()
        return gateway

    return start


def shares(*gateways):
    return [sum(b.cluster.slots for b in g.controller.backends.values()) for g in gateways]


def connected(*gateways):
    return [gateway.cluster.status().connected for gateway in gateways]


def send(http, gateway, count, **fields):
    posts = (http.post(gateway.url + CHAT, json=chat(**fields)) for _ in range(count))
    return asyncio.gather(*posts)


def statuses(replies):
    return sorted(reply.status_code for reply in replies)


@pytest.mark.parametrize("split", [(12, 12, 12), (30, 3, 3), (36, 0, 0)])
async def test_the_slot_limit_holds_across_gateways_whatever_the_split(
    start_redis, start_replica, join, http, split
):
    server, replica = await start_redis(), await start_replica()
    gateways = await asyncio.gather(*(join(server.url, replica, slots=12) for _ in split))
    replica.freeze()
    bursts = [send(http, gateway, count) for gateway, count in zip(gateways, split, strict=True)]
    await wait_until(lambda: replica.sequences >= 12 - split.count(0))
    replica.thaw()
    for replies in await asyncio.gather(*bursts):
        assert set(statuses(replies)) <= {200}
    assert replica.peak_sequences <= 12


async def test_a_newcomer_gets_slots_only_as_their_requests_end(
    start_redis, start_replica, start_gateway, join, http
):
    server, replica = await start_redis(), await start_replica()
    first = await join(server.url, replica)
    replica.freeze()
    held = send(http, first, 6)
    await wait_until(lambda: replica.sequences == 6)
    joining = asyncio.ensure_future(join(server.url, replica))
    await wait_until(lambda: shares(first) < [6])
    assert not joining.done()

    replica.thaw()
    second = await joining
    assert statuses(await held + await send(http, second, 6)) == [200] * 12
    assert replica.peak_sequences == 6


async def test_a_share_returns_when_its_gateway_leaves_or_crashes(
    start_redis, start_replica, join, monkeypatch
):
    server, replica = await start_redis(), await start_replica()
    staying, leaving, crashing = await asyncio.gather(*(join(server.url, replica) for _ in "abc"))
    monkeypatch.setattr("admission.cluster.allotment.PEER_LIFE_S", 3600)
    await wait_until(lambda: shares(staying, leaving, crashing) == [2, 2, 2])
    await leaving.stop()
    await wait_until(lambda: shares(staying, crashing) == [3, 3])

    monkeypatch.setattr("admission.cluster.allotment.PEER_LIFE_S", 0.3)
    crashing.cluster._leaving = True  # its rounds stop. redis-py may swallow a cancellation
    await wait_until(lambda: shares(staying) == [6])
    assert [gateway.own for gateway in staying.cluster.status().gateways] == [True]


@pytest.mark.parametrize("fault", ["comes back empty", "freezes"])
async def test_without_redis_each_keeps_its_share_says_so_and_rejoins(
    start_redis, start_replica, join, http, fault
):
    server, replica = await start_redis(), await start_replica()
    pair = await asyncio.gather(join(server.url, replica), join(server.url, replica))
    await wait_until(lambda: shares(*pair) == [3, 3])
    if fault == "freezes":
        server.send_signal(signal.SIGSTOP)
    else:
        await server.kill()
    await wait_until(lambda: connected(*pair) == [False, False])

    page = (await http.get(pair[0].admin_url + "/metrics")).text
    assert (metric(page, "weir_redis_connected"), metric(page, "weir_gateways")) == (0, 2)
    replica.freeze()
    bursts = [send(http, gateway, 8) for gateway in pair]
    await wait_until(lambda: replica.sequences == 6)
    pair[0].fleet.drain(replica.url, True)
    pair[0].fleet.drain(replica.url, False)
    pair[0].controller.set_mode(Mode.ENFORCE)

    if fault == "freezes":
        server.send_signal(signal.SIGCONT)
    else:
        await server.start()
    await wait_until(lambda: pair[1].controller.mode_override is Mode.ENFORCE)
    replica.thaw()
    assert [statuses(await burst) for burst in bursts] == [[200] * 8] * 2
    assert replica.peak_sequences == 6
    await wait_until(lambda: all(connected(*pair)))


async def test_a_gateway_that_starts_without_redis_serves_and_joins_later(
    start_redis, start_replica, join, http
):
    server, replica = await start_redis(), await start_replica()
    await server.kill()
    gateway = await join(server.url, replica)
    assert statuses(await send(http, gateway, 1)) == [200]
    assert gateway.cluster.status().error
    await server.start()
    await wait_until(lambda: connected(gateway) == [True])


async def test_a_failover_is_followed_although_the_old_primary_stays_up_as_a_replica(
    start_redis, start_replica, join, http, cleanup
):
    old, new, replica = await start_redis(), await start_redis(), await start_replica()
    primary = old

    async def pipe(reader, writer):
        with contextlib.suppress(OSError), contextlib.closing(writer):
            while data := await reader.read(65536):
                writer.write(data)

    async def forward(reader, writer):
        """As a Kubernetes Service does: a connection stays with the server that it first got."""
        back_reader, back_writer = await asyncio.open_connection("127.0.0.1", primary.port)
        await asyncio.gather(pipe(reader, back_writer), pipe(back_reader, writer))

    service = await asyncio.start_server(forward, "127.0.0.1", 0)
    cleanup.callback(service.close)
    url = f"redis://127.0.0.1:{service.sockets[0].getsockname()[1]}/0"
    first, second = await asyncio.gather(join(url, replica), join(url, replica))
    await send(http, first, 4, text=" word" * 500)

    primary = new
    async with redis.Redis.from_url(old.url) as former, redis.Redis.from_url(new.url) as client:
        await former.replicaof("127.0.0.1", new.port)

        async def both_have_moved():
            ((_, listeners),) = await client.pubsub_numsub("weir:v1:sent:0")
            return await client.hlen("weir:v1:gateways") == listeners == 2

        await wait_until(both_have_moved)
    await wait_until(lambda: all(connected(first, second)))


async def test_drains_and_the_mode_hold_everywhere_and_outlast_an_empty_redis(
    start_redis, start_replica, join, http
):
    server, drained, other = await start_redis(), await start_replica(), await start_replica()
    first = await join(server.url, drained, other)
    await http.post(first.admin_url + "/api/drain", json={"backend": drained.url})
    await http.post(first.admin_url + "/api/mode", json={"mode": "observe"})
    async with redis.Redis.from_url(server.url) as client:
        await wait_until(lambda: client.hexists("weir:v1:orders", "mode"))
        await client.flushall()
        second = await join(server.url, drained, other)
        await wait_until(lambda: second.controller.mode_override is Mode.OBSERVE)
        assert statuses(await send(http, second, 4, text="word " * 600)) == [200] * 4
        assert drained.count(CHAT) == 0

        await http.post(second.admin_url + "/api/undrain", json={"backend": drained.url})
        await wait_until(lambda: not first.fleet.drained)
        await wait_until(lambda: client.exists("weir:v1:hints"))
        keys = await client.keys()
        assert all(key.startswith(b"weir:v1:") for key in keys)
        assert min([await client.ttl(key) for key in keys]) > 0


async def test_a_prompt_sent_through_one_gateway_is_in_the_others_backlog_after_a_redis_restart(
    start_redis, start_replica, join, http
):
    server, replica = await start_redis(), await start_replica()
    first, second = await asyncio.gather(join(server.url, replica), join(server.url, replica))
    await server.kill()
    await server.start()
    prefill = second.controller.backends[replica.url].prefill

    async def heard():
        await send(http, first, 1, text=" word" * 500)
        return prefill.owed_tokens + prefill.done_tokens

    await wait_until(heard)


async def test_a_tenants_rate_is_spent_once_and_a_newcomer_knows_it(
    start_redis, start_replica, join, http
):
    server, replica = await start_redis(), await start_replica()
    quota = TENANT % "requests_per_minute: 2"
    first, second = await asyncio.gather(*(join(server.url, replica, more=quota) for _ in "ab"))
    assert statuses(await send(http, first, 2)) == [200, 200]
    third = await join(server.url, replica, more=quota)
    for gateway in (second, third):
        await wait_until(lambda g=gateway: g.controller.quotas["app"].requests._used > 1)
        assert statuses(await send(http, gateway, 1)) == [429]


async def test_a_tenants_concurrency_counts_on_every_gateway(
    start_redis, start_replica, join, http
):
    server, replica = await start_redis(), await start_replica()
    quota = TENANT % "max_concurrency: 2"
    first, second = await asyncio.gather(*(join(server.url, replica, more=quota) for _ in "ab"))
    replica.freeze()
    held = send(http, first, 2)
    await wait_until(lambda: second.controller.quotas["app"].elsewhere == 2)
    assert statuses(await send(http, second, 1)) == [429]
    replica.thaw()
    await held
    await wait_until(lambda: second.controller.quotas["app"].elsewhere == 0)
    assert statuses(await send(http, second, 1)) == [200]


async def test_a_conversation_finds_its_cache_through_a_gateway_that_started_later(
    start_redis, start_replica, join, http
):
    server = await start_redis()
    replicas = [await start_replica() for _ in range(4)]
    openings = [f"Topic {number}." + " word" * 3000 for number in range(4)]
    first = await join(server.url, *replicas)
    await asyncio.gather(*(send(http, first, 1, text=text) for text in openings))
    await first.stop()

    second = await join(server.url, *replicas)
    for text in openings:
        await send(http, second, 1, text=text + " And then?")
        start = text[:10].encode()
        served = [[r for r in replica.requests if r.path == CHAT] for replica in replicas]
        assert max(sum(start in r.body for r in requests) for requests in served) == 2


async def test_a_session_is_under_way_at_a_gateway_that_saw_none_of_its_turns(
    start_redis, start_replica, join, http
):
    server, replica = await start_redis(), await start_replica()
    first, second = await asyncio.gather(join(server.url, replica), join(server.url, replica))
    requests, rng, messages = [], random.Random(1), []
    first.controller.subscribe(Event.END, lambda ticket: requests.append(ticket.request))

    def answered():
        session, _ = second.controller.sessions.tracker.table.find(requests[-1])
        return session and session.answered

    for turn in range(1, 4):
        messages.append({"role": "user", "content": filler(1000, rng)})
        await http.post(first.url + CHAT, json=chat() | {"messages": messages})
        await wait_until(lambda turn=turn: len(requests) == turn and answered() == turn)
        messages.append({"role": "assistant", "content": "done"})


async def test_a_new_gateway_inherits_speeds_lengths_and_calibration(
    start_redis, start_replica, join, http
):
    server, replica = await start_redis(), await start_replica()
    first = await join(server.url, replica)
    taught = first.controller.backends[replica.url].latency
    (route,) = first.controller.route_states
    while not (taught.settled and first.controller.route_states[route].export()):
        await send(http, first, 2, stream=True, max_tokens=10, text=" word" * 100)
    await wait_until(first.sizer.export)
    await first.stop()

    second = await join(server.url, replica)
    assert second.controller.backends[replica.url].latency.export() == pytest.approx(
        taught.export()
    )
    assert second.controller.route_states[route].export()
    assert second.sizer.export().keys() == {"sim"}


async def test_tls_a_password_and_the_valkey_scheme_work(
    start_redis, start_replica, join, tmp_path, caplog
):
    authority = trustme.CA()
    ca_file, key_file = tmp_path / "ca.pem", tmp_path / "server.pem"
    authority.cert_pem.write_to_path(ca_file)
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(key_file)
    server = await start_redis(
        *("--requirepass", "sesame", "--tls-auth-clients", "no"),
        *("--tls-cert-file", key_file, "--tls-key-file", key_file),
        tls=True,
    )
    replica = await start_replica()
    address = f"127.0.0.1:{server.port}"
    settings = [
        f"{{url: 'valkeys://{address}', password: sesame, ca_file: {ca_file}}}",
        f"{{url: 'rediss://:hunter2@{address}', ca_file: {ca_file}}}",
        f"rediss://:sesame@{address}",
    ]
    gateways = await asyncio.gather(*(join(setting, replica) for setting in settings))
    await wait_until(lambda: connected(*gateways) == [True, False, False])
    await wait_until(lambda: "password" in gateways[1].cluster.status().error)
    await wait_until(lambda: "certificate" in gateways[2].cluster.status().error)
    logged = str([vars(record) for record in caplog.records])
    assert "sesame" not in logged and "hunter2" not in logged


async def test_recordings_share_prefixes_across_gateways_and_restarts(
    start_redis, start_replica, join, http, tmp_path
):
    server, replica = await start_redis(), await start_replica()
    messages = [{"role": "user", "content": filler(600, random.Random(1))}]
    prefixes = []
    for directory in (tmp_path / "one", tmp_path / "other"):
        gateway = await join(server.url, replica, more=f"recording: {directory}")
        assert statuses(await send(http, gateway, 1, messages=messages)) == [200]
        await gateway.stop()
        prefixes.append(load_trace(directory).schedule.arrivals[0].prefix)
    assert prefixes[0] == prefixes[1] != ()


async def test_junk_in_redis_and_other_namespaces_are_ignored(start_redis, start_replica, join):
    server, replica = await start_redis(), await start_replica()
    async with redis.Redis.from_url(server.url) as client:
        await client.hset("weir:v1:gateways", b"\xff", b"junk")
        await client.hset("weir:v1:orders", "mode", b"\x92")
        await client.xadd("weir:v1:hints", {"other": "junk"})
        await client.set("weir:v1:learned", b"\x90")
    ours = await join(server.url, replica)
    theirs = await join(f"{{url: '{server.url}', namespace: staging}}", replica)
    await wait_until(lambda: connected(ours, theirs) == [True, True])
    assert shares(ours, theirs) == [6, 6]


async def test_a_live_gateway_of_a_later_format_is_left_an_equal_share_until_it_stops(
    start_redis, start_replica, join, http, monkeypatch
):
    server, replica = await start_redis(), await start_replica()
    ours = await join(server.url, replica)
    rounds = itertools.count()
    async with redis.Redis.from_url(server.url) as client:

        async def makes_room():
            await client.hset("weir:v1:gateways", "later", f"format 2, round {next(rounds)}")
            return shares(ours) == [3]

        monkeypatch.setattr("admission.cluster.allotment.PEER_LIFE_S", 3600)
        await wait_until(makes_room)
        assert "gateway later cannot be read" in (await http.get(ours.admin_url + STATUS)).text

        monkeypatch.setattr("admission.cluster.allotment.PEER_LIFE_S", 0.3)
        await wait_until(lambda: shares(ours) == [6])
        assert ours.cluster.status().unreadable == ()


async def test_a_drain_does_not_call_a_backend_empty_while_the_others_cannot_hear_of_it(
    start_redis, start_replica, join, cleanup, tmp_path
):
    server, replica = await start_redis(), await start_replica()
    first, second = await asyncio.gather(join(server.url, replica), join(server.url, replica))
    await wait_until(lambda: shares(first, second) == [3, 3])
    await server.kill()
    await wait_until(lambda: connected(first) == [False])

    flags = ["--wait", "--admin-url", first.admin_url]
    command = Program([WEIR, "drain", replica.url, *flags], tmp_path / "drain.log")
    cleanup.push_async_callback(command.kill)
    await command.spawn()

    await wait_until(lambda: "Waiting for Redis" in command.output())
    await server.start()
    assert await command.wait() == 0
    assert second.fleet.drained == {replica.url}
