import asyncio
import json
import re

import httpx
import pytest

from gateway.admin.app import admin_app
from gateway.config.load import settings_from_text
from tests.harness import ROOT, chat, wait_until

TOKEN = "a-long-enough-admin-token"
TRACEPARENT = "00-0af7651916cd43dd8448eb211c80319c-b7ad6b7169203331-01"


@pytest.fixture
async def replica(start_replica):
    return await start_replica(max_num_seqs=1)


def config(replica, more=""):
    return f"pools: {{main: {{backends: [{replica.url}], max_num_seqs: 1}}}}\n{more}"


async def drain(http, gateway, replica, headers=None):
    url = f"{gateway.admin_url}/api/drain"
    return await http.post(url, json={"backend": replica.url}, headers=headers)


async def test_a_drain_cuts_nothing_admits_nothing_and_can_be_undone(start_gateway, replica, http):
    gateway = await start_gateway(config(replica))
    completions = f"{gateway.url}/v1/chat/completions"
    replica.freeze()
    held = asyncio.create_task(http.post(completions, json=chat(stream=True)))
    await wait_until(lambda: replica.sequences)

    reply = await drain(http, gateway, replica)

    assert reply.json() == {"backend": replica.url, "drained": True, "running": 1}
    replica.thaw()
    assert (await held).text.endswith("data: [DONE]\n\n")
    assert (await http.post(completions, json=chat())).status_code == 503
    await http.post(f"{gateway.admin_url}/api/undrain", json={"backend": replica.url})
    assert (await http.post(completions, json=chat())).status_code == 200


async def test_one_call_switches_to_observe_mode_and_releases_the_queue(
    start_gateway, replica, http
):
    gateway = await start_gateway(config(replica))
    replica.freeze()
    url = f"{gateway.url}/v1/chat/completions"
    requests = asyncio.gather(*(http.post(url, json=chat()) for _ in range(3)))

    async def route():
        return (await http.get(f"{gateway.admin_url}/api/status")).json()["routes"][0]

    async def two_wait():
        return (await route())["waiting"] == 2

    await wait_until(two_wait)

    await http.post(f"{gateway.admin_url}/api/mode", json={"mode": "observe"})

    await wait_until(lambda: replica.sequences == 3)
    assert (await route())["mode"] == "observe"
    await http.post(f"{gateway.admin_url}/api/mode", json={"mode": None})
    assert (await route())["mode"] == "enforce"
    replica.thaw()
    await requests


async def test_the_status_has_every_field_that_the_docs_call_stable(start_gateway, replica, http):
    gateway = await start_gateway(config(replica, "tenants: [{name: app, default: true}]"))
    status = (await http.get(f"{gateway.admin_url}/api/status")).json()
    lists = ("diagnosis", "routes", "pools", "backends", "tenants")
    objects = {"The status": status, "`traffic`": status["traffic"]}
    objects |= {f"`{name}`": status[name][0] for name in lists}
    section = (ROOT / "docs/admin.md").read_text().partition("### What is stable")[2]

    for name, found in objects.items():
        (row,) = re.findall(rf"^\| {name} \| (.+) \|$", section, re.MULTILINE)
        assert set(re.findall(r"`(\w+)`", row)) <= found.keys(), name


async def test_a_page_on_another_origin_changes_nothing(start_gateway, replica, http):
    gateway = await start_gateway(config(replica))
    port = gateway.admin_url.rpartition(":")[2]
    rebound = {
        "host": f"other.example:{port}",
        "origin": f"http://other.example:{port}",
        "sec-fetch-site": "same-origin",
    }
    for headers, status in [
        ({"origin": "https://other.example"}, 403),
        ({"origin": "null"}, 403),
        ({"origin": "http://127.0.0.1:1"}, 403),
        ({"sec-fetch-site": "same-site"}, 403),
        ({"content-type": "text/plain"}, 415),
        (rebound, 403),
        (rebound | {"host": f"127.0.0.1.other.example:{port}"}, 403),
    ]:
        assert (await drain(http, gateway, replica, headers)).status_code == status, headers
    assert (await http.get(f"{gateway.admin_url}/api/status", headers=rebound)).status_code == 403
    preflight = await http.options(f"{gateway.admin_url}/api/drain")
    assert "access-control-allow-origin" not in preflight.headers
    assert not gateway.fleet.drained

    own = {"host": f"localhost:{port}", "origin": f"http://localhost:{port}"}
    assert (await drain(http, gateway, replica, own)).status_code == 200


async def test_with_no_token_a_proxy_gets_only_the_metrics(start_gateway, replica, http):
    gateway = await start_gateway(config(replica))
    for name in ("forwarded", "x-forwarded-for", "x-forwarded-host", "x-real-ip", "via"):
        headers = {name: "192.0.2.1"}
        assert (await drain(http, gateway, replica, headers)).status_code == 403
        for path, status in {"/api/decisions": 403, "/metrics": 200}.items():
            assert (await http.get(gateway.admin_url + path, headers=headers)).status_code == status


async def statuses(client, gateway, host, authorization=None):
    """What the open pages, the records and the changes get. It tries every route that there is."""
    headers = {"host": host} | ({"authorization": authorization} if authorization else {})
    found = set(), set(), set()
    for route in admin_app(gateway).routes:
        url = gateway.admin_url + route.path.format(name="main.js")
        if "POST" in route.methods:  # a body that passes the guard is a 400, and changes nothing
            found[2].add((await client.post(url, json={}, headers=headers)).status_code)
        else:
            kind = found[route.path not in ("/", "/assets/{name}", "/metrics")]
            kind.add((await client.get(url, headers=headers)).status_code)
            kind.add((await client.head(url, headers=headers)).status_code)
    return tuple(status for kind in found for status in kind)


@pytest.mark.parametrize("host", ["localhost", "weir.example"])
async def test_with_a_token_set_records_and_changes_need_it(start_gateway, replica, http, host):
    more = f"admin_token: {TOKEN}\nadmin_published_on_loopback: true"
    gateway = await start_gateway(config(replica, more))

    for wrong in [None, f"Bearer {TOKEN}x", f"Basic {TOKEN}", b"Bearer \xff"]:
        assert await statuses(http, gateway, host, wrong) == (200, 401, 401)
    assert await statuses(http, gateway, host, f"Bearer {TOKEN}") == (200, 200, 400)


@pytest.mark.parametrize(
    ("more", "as_localhost", "as_another"),
    [
        ("admin_listen: 127.0.0.1:0", (200, 200, 400), (403, 403, 403)),
        ("admin_listen: 0.0.0.0:0", (200, 403, 403), (200, 403, 403)),
        (
            "admin_listen: 0.0.0.0:0\nadmin_published_on_loopback: true",
            (200, 200, 403),
            (200, 403, 403),
        ),
    ],
)
async def test_without_a_token_records_need_loopback(
    start_gateway, replica, more, as_localhost, as_another
):
    gateway = await start_gateway(config(replica))
    # The routes are built as for that address, and called with no socket on it.
    gateway.settings = settings_from_text(config(replica, more))
    async with httpx.AsyncClient(transport=httpx.ASGITransport(admin_app(gateway))) as client:
        assert await statuses(client, gateway, "localhost:8081") == as_localhost
        assert await statuses(client, gateway, "gateway:8081") == as_another


async def test_a_bad_call_gets_a_json_error_that_names_the_cause(start_gateway, replica, http):
    gateway = await start_gateway(config(replica))
    for path, body, status, cause in [
        ("drain", b'{"backend": "http://nobody"}', 404, "http://nobody"),
        ("drain", b'{"backnd": "x"}', 400, "backnd"),
        ("drain", b'{"backend": "\xff"}', 400, "not valid"),
        ("drain", b"", 400, "not valid"),
        ("drain", b" " * 10_000, 413, "bytes"),
        ("mode", b'{"mode": "off"}', 400, "off"),
        ("mode", b"{}", 400, "mode"),
    ]:
        headers = {"content-type": "application/json"}
        reply = await http.post(f"{gateway.admin_url}/api/{path}", content=body, headers=headers)
        assert (reply.status_code, cause in reply.json()["error"]) == (status, True), body
    for path, status in [
        ("/api/decisions?limit=-1", 400),
        ("/api/decisions?problems=yes", 400),
        ("/dashboard/history?after=1e30", 400),
        ("/api/drain", 405),
        ("/assets/..%2Fapp.py", 404),
    ]:
        reply = await http.get(gateway.admin_url + path)
        assert (reply.status_code, list(reply.json())) == (status, ["error"]), path
    misdirected = await http.post(f"{gateway.admin_url}/v1/chat/completions", json=chat())
    assert "admin port" in misdirected.json()["error"]


async def test_each_request_is_logged_once_and_no_secret_is_logged_or_shown(
    serve_gateway, replica, http
):
    gateway = await serve_gateway(f"""
        admin_token: SECRET-of-the-admin-port
        pools: {{main: {{backends: [{replica.url}], api_key: SECRET-of-the-pool}}}}
        routes:
          - {{name: canary, pool: main, match: {{headers: {{x-canary: SECRET-header}}}}}}
          - {{name: rest, pool: main}}
        tenants: [{{name: search, keys: [SECRET-of-the-tenant]}}]
    """)
    url = f"{gateway.url}/v1/chat/completions?key=SECRET-query"
    headers = {"authorization": "Bearer SECRET-of-the-tenant", "traceparent": TRACEPARENT}
    body = chat("A SECRET prompt.", stream=True)
    replies = [
        await http.post(url, json=body, headers=headers | {"x-canary": "SECRET-header"}),
        await http.post(url, json=body, headers=headers | {"authorization": "Bearer SECRET-wrong"}),
        await http.post(url, content=b'{"prompt": SECRET', headers=headers),
    ]

    def access_lines():
        lines = [json.loads(line) for line in gateway.output().split("\n")[:-1]]
        lines = [line for line in lines if "request_id" in line]
        return lines if len(lines) >= len(replies) else None

    lines = await wait_until(access_lines)
    assert [(line["request_id"], line["status"], line["traceparent"]) for line in lines] == [
        (reply.headers["x-request-id"], reply.status_code, TRACEPARENT) for reply in replies
    ]
    assert [line["outcome"] for line in lines] == ["completed", "unauthorized", "bad_request"]
    served = lines[0]
    assert (served["route"], served["tenant"], served["backend"]) == (
        "canary",
        "search",
        replica.url,
    )
    assert min(served["ttft_ms"], served["predicted_ttft_ms"]) > 0
    http.headers["authorization"] = "Bearer SECRET-of-the-admin-port"
    found = await http.get(f"{gateway.admin_url}/api/decisions", params={"q": served["request_id"]})
    assert found.json()["decisions"] == [served]
    paths = ["/api/policy", "/api/status", "/api/decisions", "/metrics"]
    pages = [(await http.get(gateway.admin_url + path)).text for path in paths]
    assert "x-canary" in pages[0]
    assert "SECRET" not in "".join([*pages, gateway.output()])
