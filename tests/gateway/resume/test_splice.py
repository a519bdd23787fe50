"""Wherever a stream is cut, its client gets the whole answer or an error, and nothing else."""

import json
import random
from collections import Counter
from dataclasses import replace

import pytest

from backends.protocol.apis import Dialect
from backends.protocol.sse import StreamReader
from gateway.resume.events import DONE, NotResumable, split_events
from gateway.resume.join import Diverged
from gateway.resume.planning import overlaps, plan
from gateway.resume.request import SentRequest
from gateway.resume.splice import Splice
from gateway.resume.transcript import UNREAD_BYTES, Transcript
from tests.gateway.resume.engine import CALL, END, HEADER, THOUGHTS, WORDS, Engine

DIALECTS = [Dialect.CHAT, Dialect.COMPLETIONS, Dialect.MESSAGES, Dialect.RESPONSES]
USAGE = {"stream_options": {"include_usage": True}}
CASES = {
    "to its end": ([*WORDS, END], USAGE),
    "to its limit": (WORDS, {"max_tokens": 6}),
    "to a stop string": (WORDS, {"stop": ["e four"], **USAGE}),
    "with reasoning": ([*THOUGHTS, *WORDS[:2], END], USAGE),
    "to a limit in its reasoning": (THOUGHTS, {"max_tokens": 3, **USAGE}),
    "with a tool call": ([*WORDS[:2], *CALL, END], {}),
}


def request(dialect, fields):
    names = {
        Dialect.MESSAGES: {"stop": "stop_sequences"},
        Dialect.RESPONSES: {"max_tokens": "max_output_tokens"},
    }.get(dialect, {})
    body = {"model": "m", "stream": True, "messages": [{"role": "user", "content": "Hi"}]}
    return json.dumps(body | {names.get(name, name): value for name, value in fields.items()})


class Client:
    """Feeds the core as the relay does, and collects what a client would be sent."""

    def __init__(self, dialect, fields, rng):
        self.received = b""
        self._dialect, self._fields, self._rng = dialect, fields, rng
        self._wants_usage = "stream_options" in fields
        self._transcript = Transcript(dialect, self._wants_usage, lambda size: True)

    def take(self, stream, splice=None):
        """Returns whether the answer is whole."""
        reader, transcript = StreamReader(self._dialect), self._transcript
        parsed, start, unsent = -1, 0, b""
        while start < len(stream):
            size = self._rng.choice([self._rng.randint(1, 400), 4000])
            before = reader.output_events
            unsent += reader.feed(stream[start : start + size])
            start += size
            if reader.output_events or reader.done:  # the commit
                only_output, parsed = reader.parsed_events == parsed, reader.parsed_events
                outputs = reader.output_events - before
                if splice:
                    unsent = transcript.pass_on(splice.feed(unsent), bool(reader.error))
                elif not (only_output and transcript.note_tokens(unsent, outputs)):
                    unsent = transcript.pass_on(unsent, bool(reader.error))
                self.received += unsent
                unsent = b""
        held = transcript.release()
        if reader.done and not reader.error:
            self.received += held
        elif transcript.finished:
            self.received += DONE
        else:
            return False
        return True

    def resume(self, engine, cut_at=None):
        """Returns whether the answer is whole. Raises NotResumable."""
        transcript = self._transcript
        transcript.check()
        question = SentRequest(self._dialect, request(self._dialect, self._fields).encode())
        for overlap in overlaps(question, transcript):
            calls = plan(question, transcript, self._fields.get("max_tokens"), overlap)
            try:
                call = next(calls)
                while True:
                    call = calls.send(engine.call(*call))
            except StopIteration as finished:
                continuation = finished.value
            splice = Splice(question, transcript, continuation, self._wants_usage)
            before = self.received
            try:
                return self.take(engine.stream(continuation.body)[:cut_at], splice)
            except Diverged:
                assert self.received == before
        raise NotResumable("it diverged each time")


def understood(stream):
    """All that a stream says, apart from its random ids and from how its text is divided."""
    names, events = {}, []

    def plain(value, key=None):
        if key in ("id", "item_id", "created", "created_at"):
            return names.setdefault(value, len(names))
        if isinstance(value, list):
            return [plain(each) for each in value]
        if isinstance(value, dict):
            unsaid = ("signature", "role", "summary", "annotations", "logprobs", "content_index")
            return {k: plain(v, k) for k, v in sorted(value.items()) if k not in unsaid}
        return value

    lines = [line[6:] for line in stream.split(b"\n") if line.startswith(b"data: ")]
    for number, line in enumerate(lines):
        event = "[DONE]" if line == b"[DONE]" else json.loads(line)
        if event == "[DONE]":
            events.append((event, ""))
            continue
        assert event.pop("sequence_number", number) == number
        for meaning, text in _meanings(event):
            meaning = plain(meaning)
            if text is not None and events and events[-1][0] == meaning:
                events[-1] = meaning, events[-1][1] + text
            elif text != "":
                events.append((meaning, text))
    return events


def _meanings(event):
    if event.get("choices"):
        (choice,) = event.pop("choices")
        for name, value in (choice.get("delta") or {"content": choice.get("text")}).items():
            if name == "role":
                yield event | {"says": "role"}, None
            else:
                text = value[0]["function"]["arguments"] if name == "tool_calls" else value
                yield event | {"says": name}, text or ""
        if choice["finish_reason"]:
            yield event | {"ends": choice["finish_reason"]}, None
    elif isinstance(delta := event.get("delta"), str):
        yield event | {"delta": None}, delta
    elif delta and (field := next(iter(delta.keys() & {"text", "thinking", "partial_json"}), None)):
        yield event | {"delta": delta["type"]}, delta[field]
    else:
        yield event, None


def fate(client, engine, whole, expected):
    if not client.received:
        return "not committed"
    try:
        while not whole:
            whole = client.resume(engine)
    except NotResumable:
        return "error"
    assert understood(client.received) == expected
    return "whole"


def cut_everywhere(dialect, answer, fields, **second):
    """How many cuts end in each way. Cuts that leave the client the same bytes are resumed once."""
    rng, engine = random.Random(f"{dialect} {fields}"), Engine(dialect, answer)
    stream = engine.stream(request(dialect, fields))
    expected, fates = understood(stream), {}
    counts = Counter()
    for cut in range(len(stream) + 1):
        client = Client(dialect, fields, rng)
        whole = client.take(stream[:cut])
        sent = client.received
        assert stream.startswith(sent.removesuffix(DONE))
        if sent not in fates:
            fates[sent] = fate(client, replace(engine, **second), whole, expected)
        counts[fates[sent]] += 1
    return counts


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize("dialect", DIALECTS)
def test_a_stream_cut_at_any_byte_is_resumed_unless_inside_a_tool_call(dialect, case):
    counts = cut_everywhere(dialect, *CASES[case])
    in_call = case == "with a tool call" and dialect is not Dialect.COMPLETIONS
    assert counts["whole"] > 100
    assert bool(counts["error"]) == in_call


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize("dialect", DIALECTS)
def test_an_answer_that_is_aborted_and_then_cut_again_and_again_is_still_one(dialect, case):
    answer, fields = CASES[case]
    engine, body = Engine(dialect, answer), request(dialect, fields)
    expected, rng = understood(engine.stream(body)), random.Random(case)
    fates = Counter()
    # As they abort, these send the text that they held back, which may be a stop string's start.
    flushes = case == "to a stop string" and dialect in (Dialect.MESSAGES, Dialect.RESPONSES)
    for _ in range(30):
        client = Client(dialect, fields, rng)
        whole = client.take(engine.stream(body, abort_after=rng.randint(1, len(answer))))
        try:
            for _ in range(3):
                whole = whole or not client.received or client.resume(engine, rng.randint(0, 1500))
        except NotResumable:
            fates["error"] += 1
            continue
        fates[fate(client, engine, whole, expected)] += 1
    assert fates["whole"]
    assert not fates["error"] or case == "with a tool call" or flushes


@pytest.mark.parametrize("fault", [{"ignores_ids": True}, {"model": "other"}])
@pytest.mark.parametrize("dialect", DIALECTS)
def test_a_server_that_starts_afresh_or_has_another_model_gives_an_error(dialect, fault):
    counts = cut_everywhere(dialect, [*WORDS[:3], END], USAGE, **fault)
    assert counts["error"] > 100
    assert counts["whole"] == 1  # the stream that was not cut


@pytest.mark.parametrize("dialect", [Dialect.CHAT, Dialect.MESSAGES, Dialect.RESPONSES])
def test_reasoning_never_goes_on_as_text(dialect):
    counts = cut_everywhere(dialect, *CASES["with reasoning"], forgets_reasoning=True)
    assert counts["error"] and counts["whole"] > 100


def test_text_does_not_go_on_without_the_marks_that_a_parser_took_out():
    client = Client(Dialect.CHAT, {}, random.Random(1))
    client.take(Engine(Dialect.CHAT, WORDS).stream(request(Dialect.CHAT, {}), abort_after=2))
    with pytest.raises(NotResumable, match="marks"):
        client.resume(Engine(Dialect.CHAT, [HEADER, *WORDS]))


@pytest.mark.parametrize(
    "fields",
    [
        {"response_format": {"type": "json_object"}},
        {"text": {"format": {"type": "json_schema"}}},
        {"output_config": {"format": {"type": "json_schema"}}},
        {"structured_outputs": {"regex": "a+"}},
        {"tool_choice": "required"},
        {"tool_choice": {"type": "function", "function": {"name": "f"}}},
        {"tool_choice": {"type": "any"}},
        {"tools": [{"function": {"strict": True}}]},
        {"echo": True},
        {"logprobs": 0},
        {"include_reasoning": "false"},
        {"messages": [{"content": [{"type": "tool_result", "content": [{"type": "image"}]}]}]},
        {"tools": 7},
    ],
)
def test_a_request_whose_answer_depends_on_more_than_its_text_is_not_resumed(fields):
    usual = {"logprobs": False, "response_format": {"type": "text"}, "tool_choice": "auto"}
    assert SentRequest(Dialect.CHAT, json.dumps(usual).encode())
    with pytest.raises(NotResumable):
        SentRequest(Dialect.CHAT, json.dumps(usual | fields).encode())


def test_a_long_answer_is_kept_as_its_text_alone():
    taken = []
    transcript = Transcript(Dialect.CHAT, False, lambda size: taken.append(size) or True)
    stream = Engine(Dialect.CHAT, WORDS * 100).stream(request(Dialect.CHAT, {"max_tokens": 800}))
    role, first, *rest = split_events(stream)[:-2]
    transcript.pass_on(role + first)
    assert all(transcript.note_tokens(event, 1) for event in rest)
    assert sum(taken) > len(b"".join(WORDS * 100)) - UNREAD_BYTES
    transcript.check()
    assert transcript.parts[0].text == b"".join((WORDS * 100)[:-1]).decode()


@pytest.mark.parametrize("fields", [{}, {"max_tokens": 500}])
def test_the_servers_own_limit_holds_across_the_join_of_a_response(fields):
    dialect = Dialect.RESPONSES
    engine, body = Engine(dialect, WORDS, most_tokens=4), request(dialect, fields)
    whole, client = engine.stream(body), Client(dialect, fields, random.Random(0))
    assert not client.take(whole[: whole.index(b"event: response.output_text.delta") + 400])
    assert client.resume(engine)
    assert understood(client.received) == understood(whole)


@pytest.mark.parametrize(
    ("fields", "in_reasoning", "in_text"),
    [
        ({"presence_penalty": 0, "thinking": {"type": "adaptive"}}, True, True),
        ({"frequency_penalty": -1}, False, False),
        ({"thinking": {"type": "enabled", "budget_tokens": 2000}}, False, True),
        ({"thinking_token_budget": 50}, False, True),
    ],
)
def test_what_a_continuation_would_change_is_known(fields, in_reasoning, in_text):
    sent = SentRequest(Dialect.CHAT, request(Dialect.CHAT, fields).encode())
    assert (sent.goes_on_alike(True), sent.goes_on_alike(False)) == (in_reasoning, in_text)
