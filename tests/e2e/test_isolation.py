"""What one tenant, or one crowd of clients, can take from the others before admission."""

import asyncio
import json
import ssl
from collections import Counter
from random import Random

import pytest
import trustme

from admission.request import Event
from gateway.config.load import settings_from_text
from gateway.http.listener import raise_open_file_limit
from gateway.proxy.loop_share import QUANTUM
from tests.harness import GatewayProcess, chat, wait_until, with_addresses
from tests.scripted import ANSWER, RawClient, request_bytes

KIB, MIB = 2**10, 2**20
LOUD, QUIET = b"authorization: Bearer loud\r\n", b"authorization: Bearer quiet\r\n"
CHAT = "/v1/chat/completions"


def tenants(loud_limits=""):
    return f"tenants: [{{name: quiet, keys: [quiet]}}, {{name: loud, keys: [loud], {loud_limits}}}]"


def request(sender, size=0, path=CHAT, **fields):
    return request_bytes(chat(padding="x" * size, stream=True, **fields), path, sender)


class Crowd:
    """Raw clients of `weir serve`, which has Linux's usual 1,024 open files."""

    def __init__(self, cleanup, directory):
        self._cleanup, self._directory = cleanup, directory

    async def serve(self, config):
        raise_open_file_limit()  # for our own end of each connection
        self.gateway = GatewayProcess(config, self._directory)
        self.gateway._command[:0] = ["sh", "-c", 'ulimit -n 1024 && exec "$@"', "sh"]
        self._cleanup.push_async_callback(self.gateway.kill)
        await self.gateway.start()

    async def connect(self, data=b"", count=1, url=None):
        """A few at a time, so that none is silent for long enough to be evicted as idle."""
        clients = []
        while left := min(count - len(clients), 100):
            opening = (RawClient.open(url or self.gateway.url, data) for _ in range(left))
            clients += await asyncio.gather(*opening)
        for client in clients:
            self._cleanup.callback(client.leave)
        return clients

    async def ask(self, data, count=1):
        """How many got each status. None stands for a connection that was closed with no reply."""
        clients = await self.connect(data, count)
        await wait_until(lambda: all(client.replies or client.closed for client in clients))
        return Counter(client.statuses[-1] if client.replies else None for client in clients)

    def access_log(self, tenant):
        lines = map(json.loads, self.gateway.output().split("\n")[:-1])
        return [line for line in lines if line.get("tenant") == tenant]


@pytest.fixture
def crowd(cleanup, tmp_path):
    return Crowd(cleanup, tmp_path)


def answer_soon(call):
    """The loud tenant's answers take a while, and its /tokenize calls never end."""
    if call.headers.get("authorization") != "Bearer loud":
        call.reply() if call.target == "/tokenize" else call.stream()
    elif call.target == CHAT:
        asyncio.get_running_loop().call_later(0.02, call.stream, ANSWER)


async def be_loud(crowd, random):
    """Each costly thing that a client can do, in a random order."""

    async def never_read():
        for client in await crowd.connect(count=10):
            client.transport.pause_reading()
            client.transport.write(request(LOUD) * 30)

    deeds = [
        lambda: crowd.connect(request(LOUD, MIB)[:-1], 24),  # uploads that never end
        lambda: crowd.connect(request(LOUD, 60 * KIB)[:-1], 500),
        lambda: crowd.connect(request(LOUD, MIB), 24),  # bodies for the parsing workers
        lambda: crowd.connect(request(LOUD, tiny=[[]] * 12_000), 60),
        lambda: crowd.connect(request(LOUD, 200 * KIB), 60),  # and for the event loop
        lambda: crowd.connect(request(LOUD, 3 * MIB), 8),  # too large
        lambda: crowd.connect(request_bytes(b"{" * 100 * KIB, headers=LOUD), 20),
        lambda: crowd.connect(request(LOUD), 300),  # more than the slots and the queue hold
        lambda: crowd.connect(request(LOUD, path="/tokenize"), 260),
        lambda: crowd.connect(b"GET /v1/models HTTP/1.1\r\n%b\r\n" % LOUD, 500),  # left idle
        lambda: crowd.connect(b"", 500),
        lambda: crowd.connect(b"POST /v1/chat", 200),
        never_read,
    ]
    random.shuffle(deeds)
    for deed in deeds:
        await deed()
        yield


@pytest.mark.parametrize(
    ("seed", "limits"), [(1, ""), (2, "requests_per_minute: 50, max_concurrency: 8")]
)
async def test_a_quiet_tenant_is_never_refused_whatever_a_loud_one_does(
    seed, limits, crowd, start_scripted, http
):
    backend = await start_scripted()
    backend.script = answer_soon
    await crowd.serve(f"""
        pools: {{main: {{backends: [{backend.url}], max_num_seqs: 16}}}}
        routes: [{{name: all, slo: {{ttft: 20s, tpot: 900ms}}, queue_timeout: 40s}}]
        limits: {{max_body_bytes: 2MiB, max_upload_bytes: 16MiB, max_queued: 100}}
        timeouts: {{header: 10m, upload: 10m}}
        {tenants(limits)}
    """)
    random, sent = Random(seed), 0
    (kept,) = await crowd.connect()
    kept.transport.write(request(QUIET))
    async for _ in be_loud(crowd, random):
        for size in random.sample([0, 100 * KIB, 400 * KIB] * 3, 9):
            assert await kept.reply(1 + sent) == 200
            kept.transport.write(request(QUIET, size))
            sent += 1
        assert await crowd.ask(request(QUIET, MIB, "/tokenize")) == {200: 1}
    assert await kept.reply(1 + sent) == 200

    def answers():
        lines = [line for line in crowd.access_log("quiet") if line["path"] == CHAT]
        return len(lines) > sent and lines

    assert sum(line["in_target"] for line in await wait_until(answers)) >= 0.99 * (1 + sent)
    assert any(line["status"] == 429 for line in crowd.access_log("loud"))
    assert (await http.get(f"{crowd.gateway.url}/health")).status_code == 200
    assert "Traceback" not in crowd.gateway.output()


async def test_more_clients_than_open_files_all_get_a_reply_and_leave_the_fleet_usable(
    crowd, start_scripted, http
):
    backend = await start_scripted()
    backend.script = answer_soon
    await crowd.serve(f"pools: {{main: {backend.url}}}")
    await crowd.connect(count=200, url=crowd.gateway.admin_url)

    statuses = await crowd.ask(request(LOUD), 1100)

    assert statuses.keys() <= {200, 429} and statuses[200] >= 256
    assert await crowd.ask(request(LOUD), 64) == {200: 64}
    status = (await http.get(f"{crowd.gateway.admin_url}/api/status")).json()
    assert status["backends"][0]["available"]


async def test_tls_handshakes_that_never_end_give_way_too(stage, tmp_path):
    authority, pem = trustme.CA(), tmp_path / "pair.pem"
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(pem)
    s = await stage(f"tls: {{cert_file: {pem}, key_file: {pem}}}\ntimeouts: {{header: 10m}}")
    limit = s.gateway.services.connections
    limit._most = lambda: 16
    limit.refresh()
    silent = [await s.connect() for _ in range(16)]
    trusting = ssl.create_default_context(cadata=authority.cert_pem.bytes().decode())
    port = int(s.url.rpartition(":")[2])

    _, writer = await asyncio.open_connection("127.0.0.1", port, ssl=trusting)

    await wait_until(lambda: silent[0].closed)
    assert not any(client.closed for client in silent[1:])
    writer.transport.abort()
    s.close()
    await wait_until(lambda: limit.open == 0)


@pytest.mark.parametrize("chunked", [False, True])
async def test_a_tenant_over_its_quota_is_refused_before_its_body_is_read(stage, chunked):
    s = await stage(tenants("requests_per_minute: 1"))
    s.script(lambda call: call.stream())
    assert await (await s.connect(request(LOUD))).reply() == 200
    start = b"content-length: %d\r\n\r\n" % (32 * MIB)
    if chunked:
        start = b"transfer-encoding: chunked\r\n\r\n%x\r\n%b" % (32 * MIB, b" " * 65 * KIB)

    client = await s.connect(b"POST %b HTTP/1.1\r\n%b%b" % (CHAT.encode(), LOUD, start))

    assert (await client.reply(), client.headers["x-weir-reason"]) == (429, "rate_limited")
    assert int(client.headers["retry-after"]) > 1
    assert client.headers["x-ratelimit-remaining-requests"] == "0"
    assert await s.outcomes(2) == {"completed": 1, "rate_limited": 1}


async def test_in_observe_mode_a_tenant_over_its_quota_is_still_served(stage):
    s = await stage(f"mode: observe\n{tenants('requests_per_minute: 1')}")
    s.script(lambda call: call.stream())
    for _ in range(2):
        assert await (await s.connect(request(LOUD, 100 * KIB))).reply() == 200


async def test_bodies_that_come_back_from_the_queue_take_only_their_own_tenants_room(stage):
    limits = "limits: {max_body_bytes: 1MiB, max_upload_bytes: 1MiB}"
    s = await stage(f"{limits}\n{tenants()}")
    controller, uploads = s.gateway.controller, s.gateway.services.uploads
    first = await s.connect(request(QUIET, n=256))  # it fills the backend
    running = await s.next()
    for count in range(1, 9):
        await s.connect(request(LOUD, 200 * KIB))
        await wait_until(lambda: controller.quotas["loud"].waiting == count)  # noqa: B023
    first.leave()
    await running.wait_closed()
    await wait_until(lambda: uploads.held_bytes > 1.5 * MIB)

    s.script(lambda call: call.stream())
    assert await (await s.connect(request(LOUD, 100 * KIB))).reply() == 429
    assert await (await s.connect(request(QUIET, 100 * KIB))).reply() == 200


async def test_a_reload_during_an_upload_cuts_nothing_but_a_removed_tenants(stage):
    s = await stage(tenants())
    s.script(lambda call: call.stream())
    clients = [await s.connect(request(sender, 200 * KIB)[:-1]) for sender in (QUIET, LOUD)]
    await wait_until(lambda: s.gateway.services.uploads.held_bytes > 400 * KIB)
    config = f"""
        pools: {{main: {s.backends[0].url}}}
        limits: {{max_body_bytes: 100KiB, max_upload_bytes: 100KiB}}
        tenants: [{{name: quiet, keys: [quiet]}}]
    """
    await s.gateway.apply(settings_from_text(with_addresses(config)))
    for client in clients:
        client.transport.write(b"}")
    assert [await client.reply() for client in clients] == [200, 401]


async def test_a_pool_for_one_tenant_is_closed_to_the_others(start_scripted, start_gateway, http):
    common = await start_scripted(max_model_len=100)
    gold = await start_scripted(max_model_len=9999)
    other = await start_scripted(model="secret")
    too_long = b'{"error": {"message": "This model\'s maximum context length is 100 tokens."}}'
    common.script = lambda call: call.reply(400, too_long)
    gold.script = other.script = lambda call: call.reply()
    gateway = await start_gateway(f"""
        pools: {{gold: [{gold.url}, {other.url}], common: {common.url}}}
        routes:
          - {{name: gold, pool: gold, match: {{tenants: [quiet]}}}}
          - {{name: rest, pool: common}}
        {tenants()}
    """)
    for path in [CHAT, "/tokenize"] * 10:
        reply = await http.post(gateway.url + path, json=chat(), headers={"x-api-key": "loud"})
        assert reply.status_code == 400
    for key, models in [("loud", {"sim": 100}), ("quiet", {"sim": 9999, "secret": 100_000})]:
        listing = await http.get(f"{gateway.url}/v1/models", headers={"x-api-key": key})
        assert {card["id"]: card["max_model_len"] for card in listing.json()["data"]} == models
    assert not gold.calls and not other.calls


async def test_a_flood_that_arrives_in_one_turn_of_the_loop_does_not_go_ahead_of_another_tenant(
    stage,
):
    s = await stage(tenants())
    s.script(lambda call: call.stream())
    started = []
    s.gateway.controller.subscribe(
        Event.GRANT, lambda ticket: started.append(ticket.request.tenant)
    )
    clients = [await s.connect() for _ in range(101)]
    connections = s.gateway._server.connections
    await wait_until(lambda: len(connections) == len(clients))

    for connection, sender in zip(connections, [LOUD] * 100 + [QUIET], strict=True):
        connection.data_received(request(sender))

    assert await s.outcomes(101) == {"completed": 101}
    assert started.index("quiet") <= QUANTUM
