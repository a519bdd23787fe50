"""A gateway that is short of CPU asks for several tokens in each event, and still counts right."""

import json

import pytest

from gateway.telemetry.snapshot import take_snapshot
from tests.harness import chat, metric, wait_until
from tests.pressure import press, takes_interval

CHAT = "/v1/chat/completions"
INTERVAL = 4
TOKENS = 23  # one, five full events, and two


def last_sent(replica):
    return json.loads(
        next(each for each in replica.requests[::-1] if "completions" in each.path).body
    )


@pytest.fixture
async def weir(fleet):
    gateway = await fleet(replicas=1, slowdown=0.3)
    press(gateway, INTERVAL)
    await wait_until(lambda: takes_interval(gateway))
    return gateway


@pytest.mark.parametrize("api", ["chat", "completions"])
async def test_the_answer_is_the_same_in_fewer_events_and_each_token_is_counted(weir, api, http):
    (backend,) = weir.controller.backends.values()
    batched = await weir.readers.read(api, TOKENS)
    await wait_until(lambda: weir.ended)
    assert last_sent(weir.replicas[0])["stream_interval"] == INTERVAL
    assert backend.events == TOKENS - 1 and weir.ended[0].output_tokens == TOKENS
    assert weir.controller.limiter.intervals.events_saved_total == TOKENS - 7

    plain = await weir.readers.read(api, TOKENS, extra_body={"stream_interval": 1})
    assert batched == plain and plain.events - batched.events == TOKENS - 7

    page = (await http.get(f"{weir.admin_url}/metrics")).text
    assert metric(page, "weir_stream_interval_tokens") == INTERVAL
    summaries = [finding.summary for finding in (await take_snapshot(weir)).diagnosis]
    assert "To spare its own CPU, the gateway asks for 4 tokens in each event." in summaries


async def test_a_client_that_asked_for_no_usage_sees_none_and_is_charged_exactly(weir, http):
    body = chat(stream=True, max_tokens=TOKENS, stream_interval=None)
    assert "usage" not in (await http.post(weir.url + CHAT, json=body)).text
    await wait_until(lambda: weir.ended)
    assert last_sent(weir.replicas[0])["stream_interval"] == INTERVAL
    assert weir.ended[0].charge.output_tokens == TOKENS and not weir.ended[0].charge.estimated


async def test_requests_that_it_could_harm_or_that_would_ignore_it_go_as_they_came(weir, http):
    tools = [{"type": "function", "function": {"name": "look"}}]
    for path, body in [
        (CHAT, chat()),
        (CHAT, chat(stream=True, stream_interval=2)),
        (CHAT, chat(stream=True, stream_interval=50)),
        (CHAT, chat(stream=True, tools=tools)),
        (CHAT, chat(stream=True, n=2)),
        ("/v1/messages", chat(stream=True)),
        ("/v1/responses", {"input": "Hi", "stream": True, "max_output_tokens": 4, "store": False}),
    ]:
        assert (await http.post(weir.url + path, json=body)).status_code == 200
        sent = next(each for each in weir.replicas[0].requests[::-1] if each.path == path)
        assert json.loads(sent.body) == body


@pytest.mark.parametrize("engine", ["vllm", "sglang", "llamacpp"])
async def test_an_engine_that_does_not_know_the_field_is_not_sent_it(
    start_replica, start_gateway, http, engine
):
    replica = await start_replica()
    models = {"data": [{"id": "sim", "owned_by": engine}]}
    replica.override("/v1/models", body=json.dumps(models).encode())
    weir = await start_gateway(f"pools: {{main: {{backends: [{replica.url}]}}}}")
    press(weir, INTERVAL)
    replica.override(CHAT, body=b'{"choices":[]}')  # as an old release answers whatever is added
    for _ in range(3):
        await http.post(weir.url + CHAT, json=chat(stream=True))
    bodies = [json.loads(each.body) for each in replica.requests if each.path == CHAT]
    asked = [body["stream_interval"] for body in bodies if "stream_interval" in body]
    assert asked == ([0] if engine == "vllm" else [])
