"""What the manual promises holds on every API, through the official SDKs for Python and Node."""

import asyncio

import anthropic
import openai
import pytest

from admission.request import Event
from tests.harness import chat, metric, wait_until
from tests.scripted import event, outcomes, request_bytes, token
from tests.sdks import LANGUAGES, PATHS, bodies, call_each

ANSWER = " one two three four"
FIRST_EVENTS = {
    PATHS["chat"]: token(),
    PATHS["completions"]: event({"choices": [{"index": 0, "text": "hi", "finish_reason": None}]}),
    PATHS["responses"]: event({"type": "response.output_text.delta", "delta": "hi"}),
    PATHS["messages"]: event(
        {"type": "content_block_delta", "index": 0, "delta": {"type": "text_delta", "text": "hi"}},
        "content_block_delta",
    ),
}

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # /v1/completions


@pytest.fixture(params=LANGUAGES)
def ask(request):
    """`await ask(url, bodies())` gives a result for each API."""

    async def call(url, asked, **options):
        return list((await call_each(request.param, url, asked, **options)).values())

    return call


async def full_stage(stage, config):
    """Its one slot is taken, so that every request has to wait."""
    s = await stage(f"health: {{stall_timeout: 10m}}\n{config}", pool="max_num_seqs: 1")
    await s.ask(stream=True)
    (await s.next()).begin(token())
    return s


@pytest.mark.parametrize("stream", [False, True])
async def test_keys_aliases_salts_and_quotas_work(ask, stream, start_replica, start_gateway, http):
    replica = await start_replica()
    gateway = await start_gateway(f"""
        pools: {{main: {{backends: {replica.url}, api_key: pool-key}}}}
        routes: [{{name: all}}]
        models: {{sim: {{aliases: fast}}}}
        tenants:
          - {{name: a, keys: sk-a, cache_salt: true, tokens_per_minute: 1M}}
    """)
    asked = bodies("Hi " * 50, "fast", stream)

    for result in await ask(gateway.url, asked, key="sk-a"):
        assert (result.text, result.error) == (ANSWER, None)
        assert result.headers["x-weir-route"] == "all"
        assert result.headers["x-ratelimit-limit-tokens"] == "1000000"

    sent = [each for each in replica.requests if each.path in PATHS.values()]
    assert sum(b'"cache_salt":"weir:' in each.body for each in sent) == 4
    assert await outcomes(gateway, 4) == {"completed": 4}
    page = (await http.get(f"{replica.url}/metrics")).text
    used = sum(metric(page, f"vllm:{kind}_tokens_total") for kind in ("prompt", "generation"))
    assert gateway.controller.quotas["a"].tokens_total == used


async def test_the_python_sdks_list_models_and_their_stream_helpers_work(
    start_replica, start_gateway
):
    replica = await start_replica()
    gateway = await start_gateway(f"pools: {{main: {replica.url}}}")
    async with (
        openai.AsyncOpenAI(base_url=f"{gateway.url}/v1", api_key="-") as gpt,
        anthropic.AsyncAnthropic(base_url=gateway.url, api_key="-") as claude,
    ):
        for sdk in gpt, claude:
            assert [model.id async for model in sdk.models.list()] == ["sim"]
        async with claude.messages.stream(**chat()) as stream:
            assert await stream.get_final_text() == ANSWER


@pytest.mark.parametrize(
    ("asked", "key", "status", "reason", "words"),
    [
        (bodies("x" * 3_000_000), "sk-wrong", 401, "unauthorized", "key is not valid"),
        (bodies("x" * 3_000_000), "sk-a", 413, "too_large", "over the limit"),
        (bodies(model="nope"), "sk-a", 404, "unknown_model", "nope"),
        (bodies(stream=True), "sk-spent", 429, "rate_limited", "limit has been reached"),
    ],
    ids=["key", "size", "model", "quota"],
)
async def test_a_refusal_is_raised_with_its_status_and_cause(
    ask, stage, asked, key, status, reason, words
):
    s = await stage("""
        limits: {max_body_bytes: 1MiB}
        tenants: [{name: a, keys: sk-a}, {name: b, keys: sk-spent, max_concurrency: 1}]
    """)
    await s.ask(headers=b"x-api-key: sk-spent\r\n")
    await s.next()

    for result in await ask(s.url, asked, key=key):
        assert (result.status, result.headers.get("x-weir-reason")) == (status, reason)
        assert words in result.error


@pytest.mark.parametrize("timeout_s", [0.3, 1.0])
async def test_a_request_is_shed_before_its_sdks_timeout(ask, stage, timeout_s):
    s = await full_stage(stage, "routes: [{queue_timeout: 1h}]")
    waits_s = []
    s.gateway.controller.subscribe(
        Event.END, lambda ticket: waits_s.append(ticket.request.max_wait_s)
    )

    for result in await ask(s.url, bodies(), timeout_s=timeout_s):
        assert result.status == 429 and int(result.headers["retry-after-ms"]) > 0
    assert len(waits_s) == len(PATHS) and max(waits_s) <= 0.9 * timeout_s


async def test_the_time_that_an_upload_took_counts_against_the_timeout(stage):
    s = await stage("health: {stall_timeout: 10m}", pool="max_num_seqs: 1")

    async def upload_slowly():
        data = request_bytes(chat(stream=True), headers=b"x-stainless-timeout: 0\r\n")
        held_bytes = s.gateway.services.uploads.held_bytes
        client = await s.connect(data[:-1])
        await wait_until(lambda: s.gateway.services.uploads.held_bytes > held_bytes)
        await asyncio.sleep(0.3)
        client.transport.write(data[-1:])
        return client

    leases = []
    s.gateway.controller.subscribe(Event.GRANT, leases.append)
    await upload_slowly()
    await s.next()  # with no time left to wait, it still starts where there is room
    assert leases[0].request.max_wait_s == 0
    assert await (await upload_slowly()).reply() == 429


async def test_a_cut_stream_raises(ask, stage):
    s = await stage()
    s.script(lambda call: call.stream(FIRST_EVENTS[call.target]))
    for result in await ask(s.url, bodies(stream=True)):
        assert result.text == "hi" and "stopped before it had answered" in result.error


async def test_a_shed_after_a_keep_alive_raises(ask, stage):
    s = await full_stage(stage, "sse_keep_alive: 10ms\nroutes: [{queue_timeout: 200ms}]")
    for result in await ask(s.url, bodies(stream=True)):
        assert result.text == "" and "Try again later" in result.error


async def test_a_failed_backend_and_a_short_context_are_hidden_by_retries(
    ask, start_scripted, start_replica, start_gateway
):
    broken = await start_scripted()
    broken.script = lambda call: call.reply(503)
    short, long = await start_replica(max_model_len=64), await start_replica()
    gateway = await start_gateway(f"""
        pools: {{main: [{broken.url}, {short.url}], long: {long.url}}}
        routes: [{{match: {{min_prompt_tokens: 4096}}, pool: long}}, {{pool: main}}]
    """)
    for stream in False, True:
        for result in await ask(gateway.url, bodies("Hi " * 100, stream=stream)):
            assert (result.text, result.error) == (ANSWER, None)
    assert broken.calls and gateway.telemetry.retries["longer_context"] == 8
