"""Tenants, quotas, aliases, canaries and observe mode, as the OpenAI SDK meets them."""

import asyncio
import json

import openai
import pytest

from tests.harness import PATIENCE_S, chat, metric, wait_until

CHAT = "/v1/chat/completions"


@pytest.fixture
def sdk(cleanup):
    def connect(gateway, key="EMPTY", **options):
        options = {"timeout": PATIENCE_S, "max_retries": 0} | options
        client = openai.AsyncOpenAI(base_url=f"{gateway.url}/v1", api_key=key, **options)
        cleanup.push_async_callback(client.close)
        return client

    return connect


@pytest.fixture
def start(start_replica, start_gateway):
    """One replica with one slot, behind a gateway with these further settings."""

    async def start(rest=""):
        replica = await start_replica()
        pools = f"pools: {{p: {{backends: {replica.url}, max_num_seqs: 1, pass_priority: true}}}}\n"
        return replica, await start_gateway(pools + rest)

    return start


def ask(client, text="Say hello.", **fields):
    return client.chat.completions.with_raw_response.create(**chat(text, **fields))


def bodies(replica):
    return [json.loads(request.body) for request in replica.requests if request.path == CHAT]


async def hold_the_slot(replica, client):
    replica.freeze()
    held = asyncio.create_task(ask(client))
    await wait_until(lambda: replica.sequences == 1)
    return held


async def count(http, gateway, name, **labels):
    return metric((await http.get(f"{gateway.admin_url}/metrics")).text, name, **labels)


async def test_a_key_picks_the_route_and_a_wrong_one_reaches_no_backend(start, sdk):
    replica, gateway = await start(
        "routes: [{name: vip, match: {tenants: a}, priority: 5}, {name: rest}]\n"
        "tenants: [{name: a, keys: sk-a}, {name: b, keys: sk-b}]"
    )
    assert (await ask(sdk(gateway, "sk-a"))).headers["x-weir-route"] == "vip"
    assert (await ask(sdk(gateway, "sk-b"))).headers["x-weir-route"] == "rest"
    with pytest.raises(openai.AuthenticationError):
        await ask(sdk(gateway, "sk-c"))
    vip, rest = bodies(replica)
    assert vip["priority"] < rest.get("priority", 0)  # to vLLM, lower means sooner


async def test_a_request_quota_limits_its_tenant_alone(start, sdk):
    replica, gateway = await start(
        "tenants: [{name: a, keys: sk-a, requests_per_minute: 1}, {name: guest, default: true}]"
    )
    limited = sdk(gateway, "sk-a")
    assert (await ask(limited)).headers["x-ratelimit-limit-requests"] == "1"
    with pytest.raises(openai.RateLimitError) as raised:
        await ask(limited)
    assert raised.value.response.headers["x-weir-reason"] == "rate_limited"
    assert int(raised.value.response.headers["retry-after"]) > 0
    await ask(sdk(gateway))
    assert replica.count(CHAT) == 2


async def test_a_token_quota_is_settled_from_usage_that_the_client_never_sees(start, sdk):
    _, gateway = await start("tenants: [{name: a, keys: sk-a, tokens_per_minute: 100}]")
    client = sdk(gateway, "sk-a")
    stream = await client.chat.completions.create(**chat(stream=True, max_tokens=300))
    assert all([chunk.usage is None and chunk.choices async for chunk in stream])
    with pytest.raises(openai.RateLimitError) as raised:
        await ask(client)
    assert raised.value.response.headers["x-ratelimit-remaining-tokens"] == "0"


async def test_a_tenants_concurrency_is_limited_and_comes_back(start, sdk):
    replica, gateway = await start("tenants: [{name: a, keys: sk-a, max_concurrency: 1}]")
    client = sdk(gateway, "sk-a")
    held = await hold_the_slot(replica, client)
    with pytest.raises(openai.RateLimitError):
        await ask(client)
    replica.thaw()
    await held
    assert (await ask(client)).status_code == 200


async def test_an_alias_is_listed_and_a_restricted_tenant_sees_only_its_models(start, sdk):
    replica, gateway = await start(
        "models: {sim: {aliases: [assistant]}}\n"
        "tenants: [{name: a, keys: sk-a}, {name: b, keys: sk-b, models: assistant}]"
    )
    free, restricted = sdk(gateway, "sk-a"), sdk(gateway, "sk-b")
    assert {model.id async for model in free.models.list()} == {"sim", "assistant"}
    assert {model.id async for model in restricted.models.list()} == {"assistant"}
    await ask(restricted, model="assistant")
    with pytest.raises(openai.NotFoundError):
        await ask(restricted, model="sim")
    assert [body["model"] for body in bodies(replica)] == ["sim"]


async def test_a_client_cannot_enter_a_salted_tenants_cache(start, sdk):
    replica, gateway = await start(
        "tenants: [{name: a, keys: sk-a, cache_salt: true}, {name: b, keys: sk-b}]"
    )
    await ask(sdk(gateway, "sk-a"))
    await ask(sdk(gateway, "sk-a"))
    salt = bodies(replica)[0]["cache_salt"]
    for guess in (salt, "tenant:a"):
        await ask(sdk(gateway, "sk-b"), extra_body={"cache_salt": guess})
    assert [body.get("cache_salt") == salt for body in bodies(replica)] == [1, 1, 0, 0]


async def test_a_canary_gets_its_weight(start_replica, start_gateway, sdk):
    stable, canary = await start_replica(), await start_replica()
    gateway = await start_gateway(f"""
        pools: {{stable: {stable.url}, canary: {canary.url}}}
        routes: [{{split: {{stable: 75, canary: 25}}}}]
        """)
    client = sdk(gateway)
    for number in range(120):
        await ask(client, f"Question {number}", max_tokens=1)
    assert 7 <= canary.count(CHAT) <= 56  # five standard deviations around 30
    assert stable.count(CHAT) + canary.count(CHAT) == 120


async def test_observe_mode_forwards_what_it_would_have_held_back(start, sdk, http):
    replica, gateway = await start("tenants: [{name: a, keys: sk-a, max_concurrency: 2}]")
    client = sdk(gateway, "sk-a")
    await http.post(f"{gateway.admin_url}/api/mode", json={"mode": "observe"})
    requests = [await hold_the_slot(replica, client)]
    requests += [asyncio.create_task(ask(client)) for _ in range(2)]
    await wait_until(lambda: replica.sequences == 3)
    replica.thaw()
    await asyncio.gather(*requests)
    for would in ("queued", "rate_limited"):
        assert await count(http, gateway, "weir_requests_observed_total", would=would) == 1


@pytest.mark.parametrize("header", ["x-llm-d-inference-ttl", "x-stainless-read-timeout"])
async def test_a_client_can_shorten_its_wait(start, sdk, header):
    replica, gateway = await start("routes: [{queue_timeout: 1h}]")
    client = sdk(gateway)
    held = await hold_the_slot(replica, client)
    with pytest.raises(openai.RateLimitError):
        await ask(client, extra_headers={header: "0.05"})
    replica.thaw()
    await held
    assert replica.count(CHAT) == 1


async def test_junk_in_numeric_headers_breaks_nothing_behind_a_trusted_edge(start, sdk):
    _, gateway = await start(
        "trusted_edge: true\nroutes: [{name: gold, match: {objectives: gold}}, {name: rest}]"
    )
    client = sdk(gateway)
    names = ["inference-ttl", "slo-ttft-ms", "slo-tpot-ms"]
    for junk in ("1e30", "-1", "NaN", "", "1e-30"):
        headers = {f"x-llm-d-{name}": junk for name in names}
        reply = await ask(client, extra_headers=headers | {"x-llm-d-inference-objective": "gold"})
        assert reply.headers["x-weir-route"] == "gold"
