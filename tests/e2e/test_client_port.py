"""The routes, headers and limits of the client port."""

import asyncio
import collections
import json
import ssl
import statistics

import httpx
import pytest
import trustme

from backends.protocol.apis import APIS
from gateway.http.connection import ClientConnection
from gateway.http.server import RESUMED_PER_TURN
from tests.harness import chat, wait_until
from tests.scripted import request_bytes, token

POST = b"POST /v1/chat/completions HTTP/1.1\r\nhost: weir\r\n"
MIB = 2**20


def padded(size):
    body = json.dumps(chat(padding="")).encode()
    return body[:-2] + b"x" * (size - len(body)) + body[-2:]


async def refusal(client):
    status = await client.reply()
    assert json.loads(client.body)["error"]["message"] and client.headers["x-request-id"]
    return status, client.headers["x-weir-reason"]


async def test_only_listed_paths_reach_a_backend(stage, http):
    s = await stage("extra_paths: [/listed]")
    s.script(lambda call: call.reply())
    listed = [*APIS, "/listed"]
    for path in listed:
        assert (await http.post(s.url + path, json=chat())).status_code == 200, path
    for path in ("/invocations", "/metrics", "/v1/decisions", "/v1/completions/", "/"):
        assert (await http.post(s.url + path, json=chat())).status_code == 404, path
    wrong_method = await http.get(s.chat_url)
    assert (wrong_method.status_code, wrong_method.headers["allow"]) == (405, "POST")
    assert [call.target for call in s.calls] == listed


async def test_models_is_the_union_of_the_pools_with_aliases(start_scripted, start_gateway, http):
    one, two = await start_scripted(model="a"), await start_scripted(model="b", max_model_len=99)
    two.script = lambda call: call.reply()
    gateway = await start_gateway(f"""
        pools: {{one: {one.url}, two: {two.url}}}
        routes: [{{name: one, pool: one}}, {{name: two, pool: two}}]
        models: {{b: {{aliases: [big]}}}}
    """)
    cards = {
        card["id"]: card for card in (await http.get(f"{gateway.url}/v1/models")).json()["data"]
    }
    assert (list(cards), cards["big"]["max_model_len"]) == (["a", "b", "big"], 99)
    for path in ("/v1/chat/completions", "/tokenize"):
        await http.post(gateway.url + path, json=chat(model="big"))
        unknown = await http.post(gateway.url + path, json=chat(model="c"))
        assert (unknown.status_code, unknown.headers["x-weir-reason"]) == (404, "unknown_model")
    assert [call.json()["model"] for call in two.calls] == ["b", "b"]


async def test_models_behind_a_key_that_only_clients_hold_are_listed_for_those_clients(
    start_replica, start_gateway, http, caplog
):
    replica = await start_replica(api_key="secret")
    gateway = await start_gateway(
        f"pools: {{main: {replica.url}}}\nmodels: {{sim: {{aliases: s}}}}"
    )
    assert "/v1/models answers 401" in caplog.text
    for key, names in [("secret", ["s", "sim"]), ("wrong", [])]:
        headers = {"authorization": f"Bearer {key}"}
        listing = (await http.get(f"{gateway.url}/v1/models", headers=headers)).json()
        assert [card["id"] for card in listing["data"]] == names


async def test_a_url_in_a_request_is_never_fetched(stage, start_scripted, http):
    s, media = await stage(), await start_scripted()
    s.script(lambda call: call.reply())
    url = f"{media.url}/a"
    parts = [{"type": kind, kind: {"url": url}} for kind in ("image_url", "audio_url", "video_url")]
    parts += [{"type": "image", "source": {"type": "url", "url": url}}]
    parts += [{"type": "input_file", "file_url": url}]
    body = chat(parts, input=[{"role": "user", "content": parts}])
    for path in APIS:
        assert (await http.post(s.url + path, json=body)).status_code == 200
    await s.outcomes(len(APIS))
    assert not media.transports


async def test_ready_waits_for_the_first_probe_and_so_do_requests(
    start_scripted, start_gateway, http
):
    backend = await start_scripted()
    backend.script = lambda call: call.reply()
    held, handle = [], backend.handle
    backend.handle = held.append
    gateway = await start_gateway(f"pools: {{main: {backend.url}}}", wait_probed=False)
    early = asyncio.create_task(http.post(f"{gateway.url}/v1/chat/completions", json=chat()))
    listing = asyncio.create_task(http.get(f"{gateway.url}/v1/models"))
    assert (await http.get(f"{gateway.url}/health")).status_code == 200
    ready = await http.get(f"{gateway.url}/ready")
    assert ready.status_code == 503 or gateway.fleet.probed
    backend.handle = handle
    for call in held:
        handle(call)
    assert (await early).status_code == 200
    assert (await listing).json()["data"][0]["id"] == "sim"
    assert (await http.head(f"{gateway.url}/ready")).status_code == 200


async def test_hop_by_hop_and_queue_jumping_inputs_are_removed(stage):
    s = await stage()
    leaks = b"location: http://10.0.0.1/\r\naccess-control-allow-origin: *\r\nx-weir-route: x\r\n"
    s.script(lambda call: call.reply(200, b"{}", leaks + b"connection: x-hop\r\nx-hop: 1\r\n"))
    removed = {
        "connection": "x-private",
        "x-private": "1",
        "te": "trailers",
        "proxy-authorization": "Basic x",
        "accept-encoding": "gzip",
        "X-Vllm-Priority": "-9",
        "X-data-parallel-rank": "0",
    }
    kept = {"authorization": "Bearer mine", "traceparent": "00-a-b-01", "x-request-id": "mine-1"}
    headers = "".join(f"{name}: {value}\r\n" for name, value in (removed | kept).items())
    client = await s.ask(headers=headers.encode(), priority=-9)
    await client.reply()
    (call,) = s.calls
    assert not call.headers.keys() & {name.lower() for name in removed}
    assert kept.items() <= call.headers.items() and "priority" not in call.json()
    assert not client.headers.keys() & {"location", "access-control-allow-origin", "x-hop"}
    assert client.headers["x-request-id"] == "mine-1" and client.headers["x-weir-route"] != "x"


async def test_a_pools_key_replaces_the_tenants_and_a_key_is_checked_first(stage, http):
    s = await stage("tenants: [{name: team, keys: [team-key]}]", pool="api_key: pool-key")
    s.script(lambda call: call.reply())
    assert await refusal(await s.connect(POST + b"content-length: 999\r\n\r\n")) == (
        401,
        "unauthorized",
    )
    assert (await http.get(f"{s.url}/v1/models")).status_code == 401
    assert (await http.get(f"{s.url}/health")).status_code == 200
    for header in ({"authorization": "Bearer team-key"}, {"x-api-key": "team-key"}):
        assert (await http.post(s.chat_url, json=chat(), headers=header)).status_code == 200
        assert s.calls[-1].headers["authorization"] == "Bearer pool-key"
        assert "team-key" not in str(s.calls[-1].headers)


@pytest.mark.parametrize(
    ("sent", "passed"),
    [
        ({"authorization": "Bearer team-key"}, {}),
        ({"authorization": "bearer  team-key", "x-api-key": "other-key"}, {}),
        ({"x-team": "other", "x-api-key": "team-key"}, {}),
        ({"authorization": "Bearer vllm", "x-api-key": "team-key"}, {"Bearer vllm"}),
    ],
)
async def test_a_tenants_key_reaches_no_backend(start_replica, start_gateway, http, sent, passed):
    replica = await start_replica()
    gateway = await start_gateway(f"""
        pools: {{main: {{backends: [{replica.url}]}}}}
        tenants: [{{name: team, keys: team-key}}, {{name: other, keys: other-key}}]
        trusted_edge: true
        tenant_header: x-team
    """)
    http.headers.update(sent)
    for path in "/v1/chat/completions", "/tokenize":
        assert (await http.post(gateway.url + path, json=chat())).is_success
    assert (await http.get(f"{gateway.url}/v1/models")).is_success
    url, turn = f"{gateway.url}/v1/responses", {"input": "Hi", "max_output_tokens": 2}
    await http.post(url, json=turn)
    (first,) = [
        json.loads(call.body)["request_id"] for call in replica.requests if b"_id" in call.body
    ]
    await http.get(f"{url}/{first}")
    await http.post(url, json=turn | {"previous_response_id": first})
    assert replica.count(f"/v1/responses/{first}") == 2
    names = "authorization", "x-api-key"
    seen = {call.headers.get(name) for call in replica.requests for name in names}
    assert seen - {None} == set(passed)


async def test_a_backend_that_wants_the_tenants_key_is_explained(stage, http):
    s = await stage("tenants: [{name: team, keys: [team-key]}]")
    s.script(lambda call: call.reply(401))
    reply = await http.post(s.chat_url, json=chat(), headers={"authorization": "Bearer team-key"})
    assert reply.status_code == 502 and "the pool's api_key" in reply.text
    own = {"authorization": "Bearer wrong", "x-api-key": "team-key"}
    assert (await http.post(s.chat_url, json=chat(), headers=own)).status_code == 401


async def test_a_pool_passes_priority_on_with_lower_meaning_sooner(stage, http):
    routes = """
        routes:
          - {name: urgent, pool: main, priority: 5, match: {headers: {x-kind: urgent}}}
          - {name: batch, pool: main, background: true, match: {headers: {x-kind: batch}}}
          - {name: usual, pool: main}
    """
    s = await stage(routes, pool="pass_priority: true")
    s.script(lambda call: call.reply())
    for kind in ("urgent", "usual", "batch"):
        await http.post(s.chat_url, json=chat(priority=-99), headers={"x-kind": kind})
    urgent, usual, batch = (call.json()["priority"] for call in s.calls)
    assert -99 < urgent < usual < batch
    for kind in ("urgent", "usual", "batch"):
        headers = {"x-kind": kind, "x-vllm-priority": "-99"}
        await http.post(f"{s.url}/v1/messages", json=chat(), headers=headers)
    assert [int(call.headers["x-vllm-priority"]) for call in s.calls[3:]] == [urgent, usual, batch]


async def test_junk_numbers_cause_no_500(stage, http):
    s = await stage("trusted_edge: true")
    s.script(lambda call: call.reply())
    names = ("x-llm-d-inference-ttl", "x-stainless-read-timeout", "x-llm-d-slo-ttft-ms")
    for junk in ("1e30", "-1", "NaN", ""):
        for field in ("max_tokens", "n", "priority"):
            for value in {json.dumps(junk), junk or "null"}:
                body = b'{"model":"sim","messages":[],"%b":%b}' % (field.encode(), value.encode())
                reply = await http.post(
                    s.chat_url, content=body, headers=dict.fromkeys(names, junk)
                )
                assert reply.status_code in (200, 400), body


async def test_cors_covers_answers_and_refusals_for_listed_origins_only(stage, http):
    s = await stage("cors_origins: [https://app.example]")
    s.script(lambda call: call.reply())
    asking = {"access-control-request-method": "POST", "access-control-request-headers": "x-a"}
    for origin, allowed in (("https://app.example", True), ("https://other.example", False)):
        preflight = await http.options(s.chat_url, headers=asking | {"origin": origin})
        answer = await http.post(s.chat_url, json=chat(), headers={"origin": origin})
        refused = await http.post(s.chat_url, content=b"{", headers={"origin": origin})
        assert preflight.status_code == (204 if allowed else 403)
        assert preflight.headers.get("access-control-allow-headers") == ("x-a" if allowed else None)
        for reply in (preflight, answer, refused):
            assert reply.headers.get("access-control-allow-origin") == (origin if allowed else None)
        assert (
            "x-weir-reason" in refused.headers.get("access-control-expose-headers", "")
        ) == allowed


async def test_a_refusal_has_the_shape_of_the_api_that_was_called(stage, http):
    s = await stage()
    openai_style = (await http.post(s.chat_url, content=b"{")).json()
    anthropic_style = (await http.post(f"{s.url}/v1/messages", content=b"{")).json()
    assert openai_style["error"].keys() == {"message", "type", "param", "code"}
    assert (anthropic_style["type"], anthropic_style["error"]["type"]) == (
        "error",
        "invalid_request_error",
    )
    background = await http.post(f"{s.url}/v1/responses", json={"input": "", "background": True})
    assert background.status_code == 400 and not s.calls


async def test_large_bodies_pass_on_defaults(stage):
    s = await stage()
    s.script(lambda call: call.reply())
    for size in (MIB, 20 * MIB):
        body = padded(size)
        assert await (await s.connect(request_bytes(body))).reply() == 200
        assert s.calls[-1].body == body


@pytest.mark.parametrize("chunked", [False, True])
async def test_one_byte_over_the_limit_gets_a_json_413(stage, http, chunked):
    s = await stage("limits: {max_body_bytes: 1MiB}")
    s.script(lambda call: call.reply())

    async def pieces(body):
        for at in range(0, len(body), 100_000):
            yield body[at : at + 100_000]

    for size, status in ((MIB, 200), (MIB + 1, 413), (20 * MIB, 413)):
        reply = await http.post(
            s.chat_url, content=pieces(padded(size)) if chunked else padded(size)
        )
        assert reply.status_code == status
    assert (reply.headers["x-weir-reason"], reply.json()["error"]["code"]) == ("too_large",) * 2
    assert await s.outcomes(3) == {"completed": 1, "too_large": 2}


async def test_large_uploads_share_a_bound_that_small_requests_do_not_feel(stage):
    s = await stage("limits: {max_body_bytes: 1MiB, max_upload_bytes: 1MiB}")
    s.script(lambda call: call.reply())
    request = request_bytes(padded(MIB))
    first = await s.connect(request[:-1])
    await wait_until(lambda: s.gateway.services.uploads.held_bytes == MIB - 1)
    second = await s.connect(request[:500])
    assert await refusal(second) == (429, "overloaded") and "retry-after" in second.headers
    assert await (await s.ask()).reply() == 200
    first.transport.write(request[-1:])
    assert await first.reply() == 200


async def test_a_started_request_holds_its_room_for_uploads_until_its_answer_commits(stage):
    s = await stage("limits: {max_body_bytes: 200KiB, max_upload_bytes: 200KiB}")
    request = request_bytes(chat("x" * 150_000, stream=True))
    first = await s.connect(request)
    call = await s.next()
    assert await refusal(await s.connect(request)) == (429, "overloaded")
    call.begin(token())
    await wait_until(lambda: first.body)
    await s.connect(request)
    assert (await s.next()).body == call.body


async def test_a_full_gateway_refuses_large_bodies_before_it_reads_them(stage):
    s = await stage("limits: {max_queued: 1}", pool="max_num_seqs: 1")
    await s.ask()
    await s.next()
    await s.ask()
    await wait_until(lambda: not s.gateway.controller.queue_has_room(0))
    for _ in range(20):
        client = await s.connect(POST + b"content-length: %d\r\n\r\n" % (20 * MIB))
        assert await refusal(client) == (429, "queue_full")
        assert int(client.headers["retry-after-ms"]) > 0


@pytest.mark.parametrize(
    ("sent", "status", "reason"),
    [
        (POST + b"x-slow: ", 408, "bad_request"),
        (POST + b"content-length: 99\r\n\r\n{", 408, "bad_request"),
        (b"\x16\x03\x01\x02\x00\x01\x00", 400, "bad_request"),
        (POST + b"content-length: -1\r\n\r\n", 400, "bad_request"),
        (POST + b"content-length: 2\r\ntransfer-encoding: chunked\r\n\r\n", 400, "bad_request"),
        (POST + b"transfer-encoding: chunked\r\n\r\nzz\r\n", 400, "bad_request"),
        (b"CONNECT weir:80 HTTP/1.1\r\n\r\n", 400, "bad_request"),
        (request_bytes(b"[" * 50_000), 400, "bad_request"),
    ],
    ids=range(8),
)
async def test_slow_or_malformed_requests_get_a_json_error(stage, sent, status, reason):
    slow_part = "upload: 20ms" if b"\r\n\r\n" in sent else "header: 1s"
    s = await stage(f"timeouts: {{{slow_part}}}" if status == 408 else "")
    assert await refusal(await s.connect(sent)) == (status, reason)
    assert not s.calls


@pytest.mark.parametrize("ending", [b"", b"\r\n\r\n"])
async def test_oversized_headers_get_a_json_error_even_if_they_never_end(stage, ending):
    s = await stage()
    client = await s.connect(POST + b"x-big: " + b"y" * 70_000 + ending)
    assert await refusal(client) == (431, "too_large")


async def test_silent_and_idle_connections_are_closed(stage):
    s = await stage("timeouts: {header: 1s, idle: 50ms}")
    silent, idle = await s.connect(), await s.connect(b"GET /health HTTP/1.1\r\n\r\n")
    await wait_until(lambda: silent.closed and idle.closed)
    assert (silent.statuses, idle.statuses) == ([], [200])


async def test_a_later_request_has_the_header_timeout_and_not_the_idle_one(stage):
    s = await stage("timeouts: {header: 1s, idle: 1h}")
    client = await s.connect(b"GET http://weir/health?probe HTTP/1.1\r\n\r\n")
    assert await client.reply() == 200
    client.transport.write(POST)
    assert await client.reply(2) == 408


async def test_only_a_few_large_bodies_are_read_in_one_turn_of_the_loop(stage, monkeypatch):
    s = await stage()
    reads = collections.Counter()
    turn = 0
    data_received = ClientConnection.data_received

    def count_turns():
        nonlocal turn, counter
        turn += 1
        counter = asyncio.get_running_loop().call_soon(count_turns)

    def count_read(connection, data):
        reads[turn] += 1
        data_received(connection, data)

    monkeypatch.setattr(ClientConnection, "data_received", count_read)
    clients = [await s.connect(POST + b"content-length: %d\r\n\r\n" % (9 * MIB)) for _ in range(24)]
    await wait_until(lambda: len(s.gateway._server.tasks) == len(clients))
    counter = asyncio.get_running_loop().call_soon(count_turns)
    for client in clients:
        client.transport.write(b"x" * 8 * MIB)
    await wait_until(lambda: s.gateway.services.uploads.held_bytes == len(clients) * 8 * MIB)
    counter.cancel()
    assert statistics.median(reads.values()) <= RESUMED_PER_TURN


async def test_a_client_that_expects_100_continue_gets_it(stage):
    s = await stage()
    s.script(lambda call: call.reply())
    head, _, body = request_bytes(chat(), headers=b"expect: 100-continue\r\n").partition(
        b"\r\n\r\n"
    )
    client = await s.connect(head + b"\r\n\r\n")
    assert await client.reply() == 100
    client.transport.write(body)
    assert await client.reply(2) == 200


async def test_an_offer_of_http_2_is_declined_and_the_body_is_kept(stage):
    s = await stage()
    s.script(lambda call: call.reply())
    offer = b"connection: Upgrade, HTTP2-Settings\r\nupgrade: h2c\r\nhttp2-settings: AAEAAEAA\r\n"
    assert await (await s.ask(headers=offer)).reply() == 200
    assert s.calls[0].json() == chat()


async def test_pipelined_requests_are_answered_in_order(stage):
    s = await stage()
    s.script(lambda call: call.reply(200, b"[%d]" % call.json()["seed"]))
    client = await s.connect(b"".join(request_bytes(chat(seed=seed)) for seed in range(5)))
    await client.reply(5)
    assert client.body == b"[0][1][2][3][4]"


async def test_a_client_that_leaves_with_a_request_pipelined_is_noticed_at_once(stage):
    s = await stage()
    client = await s.connect(request_bytes(chat()) * 2)
    call = await s.next()
    client.transport.write(request_bytes(chat()))
    client.transport.close()
    await call.wait_closed()
    assert await s.outcomes() == {"cancelled": 1}


@pytest.mark.parametrize("words", [1, 30_000])
async def test_what_is_sent_behind_a_pipelined_request_is_answered_too(stage, words):
    s = await stage()
    client = await s.connect(request_bytes(chat(seed=0)) + request_bytes(chat(seed=1)))
    first = await s.next()
    for seed in 2, 3, 4:
        client.transport.write(request_bytes(chat("word " * words, seed=seed)))
        await asyncio.sleep(0.01)
    s.script(lambda call: call.reply(200, b"[%d]" % call.json()["seed"]))
    first.reply(200, b"[0]")
    await client.reply(5)
    assert client.body == b"[0][1][2][3][4]"


async def test_both_sides_can_use_tls_and_a_reload_renews_ours(
    start_scripted, start_gateway, tmp_path
):
    authority = trustme.CA()
    certificate = authority.issue_cert("127.0.0.1")
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    certificate.cert_chain_pems[0].write_to_path(tmp_path / "cert.pem")
    certificate.private_key_pem.write_to_path(tmp_path / "key.pem")
    server_context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    certificate.configure_cert(server_context)
    backend = await start_scripted(ssl=server_context)
    gateway = await start_gateway(f"""
        pools: {{main: {{backends: [{backend.url}], ca_file: {tmp_path}/ca.pem}}}}
        tls: {{cert_file: {tmp_path}/cert.pem, key_file: {tmp_path}/key.pem}}
    """)
    url = f"{gateway.url}/v1/chat/completions"
    trusting = ssl.create_default_context(cafile=tmp_path / "ca.pem")
    async with httpx.AsyncClient(verify=trusting, trust_env=False, timeout=60) as https:
        asking = asyncio.create_task(https.post(url, json=chat(stream=True)))
        (await backend.next()).stream()
        assert url.startswith("https:") and (await asking).text.endswith("[DONE]\n\n")
        asking = asyncio.create_task(https.post(url, json=chat()))
        call = await backend.next()
        asking.cancel()
        await call.wait_closed()

    renewed_by = trustme.CA()
    renewed = renewed_by.issue_cert("127.0.0.1")
    renewed.cert_chain_pems[0].write_to_path(tmp_path / "cert.pem")
    renewed.private_key_pem.write_to_path(tmp_path / "key.pem")
    await gateway.apply(gateway.settings)
    trusting = ssl.create_default_context()
    renewed_by.configure_trust(trusting)
    async with httpx.AsyncClient(verify=trusting, trust_env=False, timeout=60) as https:
        assert (await https.get(f"{gateway.url}/health")).status_code == 200


async def test_replies_do_not_pile_up_for_a_client_that_asks_and_never_reads(stage):
    s = await stage()
    s.script(lambda call: call.reply(200, b'["%b"]' % (b"x" * 3 * MIB)))
    client = await s.connect()
    client.transport.pause_reading()
    client.transport.write(request_bytes(chat()) * 30)
    (connection,) = await wait_until(lambda: s.gateway._server.connections)
    await wait_until(connection.transport.is_closing)
    client.transport.resume_reading()
    await wait_until(lambda: client.closed)
    assert client.replies == len(s.calls) < 30
