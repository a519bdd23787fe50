"""The simulated replica says what real vLLM says, so tests against it mean something."""

import itertools
import json
import re

import pytest

from capacity.replica.lengths import seed_for
from tests.contract.real_vllm import KV_TOKENS, MAX_MODEL_LEN, MODEL, contract
from tests.harness import chat

pytestmark = contract

CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"
MESSAGES, RESPONSES = "/v1/messages", "/v1/responses"
HELLO = chat(model=MODEL, max_tokens=12)
PROMPT = {"model": MODEL, "prompt": "Say hello.", "max_tokens": 12}
INPUT = {"model": MODEL, "input": "Say hello.", "max_output_tokens": 12}
STREAM = {"stream": True}
USAGE = STREAM | {"stream_options": {"include_usage": True}}
CONTINUOUS = STREAM | {"stream_options": {"include_usage": True, "continuous_usage_stats": True}}
ENDS_EARLY = {"seed": seed_for(9)}

CASES = {
    "chat": (CHAT, HELLO),
    "chat n": (CHAT, HELLO | {"n": 2} | ENDS_EARLY),
    "chat coerced types": (CHAT, HELLO | {"max_tokens": "12", "stream": "true", "unknown": {}}),
    "chat usage": (CHAT, HELLO | USAGE),
    "chat ends early": (CHAT, HELLO | USAGE | ENDS_EARLY),
    "chat continuous usage": (CHAT, HELLO | CONTINUOUS),
    "chat stream interval": (CHAT, HELLO | USAGE | {"stream_interval": 4}),
    "chat ignores eos": (CHAT, HELLO | ENDS_EARLY | {"ignore_eos": True}),
    "completions": (COMPLETIONS, PROMPT | ENDS_EARLY),
    "completions default length": (COMPLETIONS, PROMPT | {"max_tokens": None}),
    "completions lists": (COMPLETIONS, PROMPT | {"prompt": [[5, 6], [7]], "n": 2}),
    "completions stream": (COMPLETIONS, PROMPT | STREAM),
    "completions continuous usage": (COMPLETIONS, PROMPT | CONTINUOUS),
    "completions clamped": (COMPLETIONS, PROMPT | {"prompt": [5] * (MAX_MODEL_LEN - 3)}),
    "messages": (MESSAGES, HELLO),
    "messages stream": (MESSAGES, HELLO | STREAM),
    "messages count": (f"{MESSAGES}/count_tokens", HELLO),
    "responses": (RESPONSES, INPUT),
    "responses stream": (RESPONSES, INPUT | STREAM),
    "responses ends early": (RESPONSES, INPUT | STREAM | ENDS_EARLY),
    "tokenize": ("/tokenize", {"messages": HELLO["messages"]}),
    "unknown model": (CHAT, HELLO | STREAM | {"model": "nope"}),
    "unknown model in messages": (MESSAGES, HELLO | {"model": "nope"}),
    "unknown path": ("/v1/nope", HELLO),
    "too long": (COMPLETIONS, PROMPT | {"prompt": [5] * (MAX_MODEL_LEN + 1)}),
    "usage without a stream": (CHAT, HELLO | USAGE | {"stream": False}),
    "error inside a 200": (COMPLETIONS, PROMPT | STREAM | {"prompt": [10_000_000]}),
}
# These differ between two runs of vLLM itself, or depend on its vocabulary or its cache.
VARYING = {"id", "item_id", "created", "created_at", "system_fingerprint", "sequence_number"}
VARYING |= {"tokens", "cached_tokens", "cache_write_tokens"}


def comparable(value, text=None):
    """Masks what varies. Given a list, moves the answer's text and running counts out to it."""
    if isinstance(value, list):
        return [comparable(item, text) for item in value]
    if not isinstance(value, dict):
        return value
    result = {}
    for key, item in value.items():
        if key in VARYING:
            result[key] = type(item).__name__
        elif text is not None and key in ("content", "text", "delta") and isinstance(item, str):
            text.append(item)
            result[key] = "text"
        elif text is not None and key == "usage" and value.get("choices"):
            result[key] = sorted(item)
        else:
            result[key] = comparable(item, text)
    return result


def summary(reply):
    head = reply.status_code, reply.headers["content-type"]
    if "event-stream" not in reply.headers["content-type"]:
        return head, comparable(reply.json())
    events, text = [], []
    for block in reply.text.removesuffix("\n\n").split("\n\n"):
        name, data = re.fullmatch(r"(?:event: (.*)\n)?data: (.*)", block).groups()
        events.append((name, data if data == "[DONE]" else comparable(json.loads(data), text)))
    # vLLM merges tokens when it is busy, so a run of like events counts as one.
    return head, [event for event, _ in itertools.groupby(events)], "".join(text)


@pytest.fixture
async def simulated(start_replica):
    return await start_replica(model=MODEL, max_model_len=MAX_MODEL_LEN, kv_cache_tokens=KV_TOKENS)


@pytest.mark.parametrize("case", CASES)
async def test_the_simulated_replica_replies_as_vllm_does(vllms, simulated, http, case):
    path, body = CASES[case]
    real = await http.post(vllms[0].url + path, json=body)
    ours = await http.post(simulated.url + path, json=body)
    assert summary(ours) == summary(real)


async def test_every_simulated_series_is_one_that_vllm_has(vllms, simulated, http):
    async def series(server):
        page = (await http.get(f"{server.url}/metrics")).text
        found = re.findall(r"^(vllm:\w+)\{(.*)\}", page, re.MULTILINE)
        return {(name, label) for name, labels in found for label in labels.split(",")}

    ours = await series(simulated)
    assert ours
    assert ours <= await series(vllms[0])
