"""The official SDKs work unchanged, and raise when an answer is not whole."""

import anthropic
import openai
import pytest

from tests.harness import chat
from tests.scripted import event, token

RESPONSE = {"model": "sim", "input": "Hi", "max_output_tokens": 4}


def sdks(url):
    options = {"api_key": "-", "max_retries": 0}
    return (
        openai.AsyncOpenAI(base_url=f"{url}/v1", **options),
        anthropic.AsyncAnthropic(base_url=url, **options),
    )


async def test_every_dialect_works_streaming_or_not(start_replica, start_gateway):
    replica = await start_replica()
    gateway = await start_gateway(f"pools: {{main: {replica.url}}}")
    gpt, claude = sdks(gateway.url)
    async with gpt, claude:
        assert [model.id async for model in gpt.models.list()] == ["sim"]
        text = (await gpt.chat.completions.create(**chat())).choices[0].message.content
        chunks = await gpt.chat.completions.create(**chat(stream=True))
        assert text and "".join([c.choices[0].delta.content async for c in chunks]) == text
        assert (await gpt.completions.create(model="sim", prompt="Hi")).choices[0].text
        assert (await gpt.responses.create(**RESPONSE)).output_text == text
        events = await gpt.responses.create(**RESPONSE, stream=True)
        assert "".join([e.delta async for e in events if e.type.endswith("text.delta")]) == text
        assert (await claude.messages.create(**chat())).content[0].text == text
        async with claude.messages.stream(**chat()) as stream:
            assert await stream.get_final_text() == text
        with pytest.raises(anthropic.NotFoundError, match="nope"):
            await claude.messages.create(**chat(model="nope"))
    counts = gateway.telemetry.tally.total.outcomes
    assert counts["completed"] == 7


async def test_a_cut_stream_raises_in_every_dialect(stage):
    s = await stage()
    delta = {"type": "content_block_delta", "index": 0, "delta": {"type": "text_delta", "text": ""}}
    first_events = {
        "/v1/chat/completions": token(),
        "/v1/responses": event({"type": "response.output_text.delta", "delta": "hi"}),
        "/v1/messages": event(delta, "content_block_delta"),
    }
    s.script(lambda call: call.stream(first_events[call.target]))
    gpt, claude = sdks(s.url)
    async with gpt, claude:
        for create, fields, raised in (
            (gpt.chat.completions.create, chat(), openai.APIError),
            (gpt.responses.create, RESPONSE, openai.APIError),
            (claude.messages.create, chat(), anthropic.APIError),
        ):
            stream = await create(**fields, stream=True)
            await anext(stream)
            with pytest.raises(raised, match="stopped before it had answered"):
                await anext(stream)
