"""What a client has been sent of an answer, and the events that are kept from it for a moment.

A client's stream always rests just after some output. An event that opens or closes a part of the
answer is held until more output or the last event follows, which a backend sends with it. So a
client never has half an ending, not even from a vLLM that closes each part as it aborts.

The token path parses nothing: a pattern finds each event's text, which is kept as it was escaped.
"""

import re
from collections.abc import Callable
from dataclasses import dataclass, field

import msgspec

from backends.protocol.answers import CUT_SHORT_REASONS
from backends.protocol.apis import Dialect
from backends.protocol.sse import data_of
from gateway.resume.events import (
    MISSHAPEN,
    Json,
    NotResumable,
    OutputKind,
    outputs_in,
    parse,
    split_events,
)

UNREAD_BYTES = 1024  # of text, which is paid for in advance
MAX_HELD_BYTES = 4 * 2**20  # closing a part of /v1/responses repeats its text three times

_REASONING, _TEXT, _OTHER = OutputKind
_STRING = rb'"([^"\\]*+(?:\\.[^"\\]*+)*+)"'
# How vLLM spells an event that only adds to the open part. None of these can match inside a string.
_PLAIN = {
    key: re.compile(pattern % _STRING)
    for key, pattern in {
        (Dialect.CHAT, _TEXT): rb'\{"content":%b\}',
        (Dialect.CHAT, _REASONING): rb'\{"reasoning":%b\}',
        (Dialect.COMPLETIONS, _TEXT): rb'\{"index":0,"text":%b',
        (Dialect.MESSAGES, _TEXT): rb'"text_delta","text":%b\}',
        (Dialect.MESSAGES, _REASONING): rb'"thinking_delta","thinking":%b\}',
        (Dialect.RESPONSES, _TEXT): rb'"delta":%b',
        (Dialect.RESPONSES, _REASONING): rb'"delta":%b',
    }.items()
}
_SIGNATURE = b'"signature_delta"'  # spelled as output, but it closes a part
# By the type of a block, an item or a delta: the kind of output, and the field that has its text.
PART_KINDS = {"text": _TEXT, "thinking": _REASONING, "message": _TEXT, "reasoning": _REASONING}
DELTAS = {
    "text_delta": (_TEXT, "text"),
    "thinking_delta": (_REASONING, "thinking"),
    "response.output_text.delta": (_TEXT, "delta"),
    "response.reasoning_text.delta": (_REASONING, "delta"),
}
LAST_EVENTS = ("message_stop", "response.completed", "response.incomplete")


@dataclass(slots=True)
class AnswerPart:
    kind: OutputKind
    item_id: str | None = None  # on /v1/responses
    item: Json | None = None  # as it was closed there, less its text
    escaped: bytearray = field(default_factory=bytearray)  # the inside of a JSON string

    @property
    def text(self) -> str:
        return msgspec.json.decode(b'"' + self.escaped + b'"', type=str)


def _parsed(payload: bytes) -> Json | None:
    try:
        return None if payload == b"[DONE]" else parse(payload)
    except MISSHAPEN:
        return None


def _no_room(size: int) -> bool:
    return False


class Transcript:
    __slots__ = (
        "_dialect",
        "_ends_with_usage",
        "_held",
        "_plain",
        "_take_room",
        "_text_at",
        "_unread",
        "_unread_events",
        "events",
        "finished",
        "head",
        "outputs",
        "parts",
        "spoiled",
    )

    def __init__(
        self, dialect: Dialect, ends_with_usage: bool, take_room: Callable[[int], bool]
    ) -> None:
        """`take_room` is asked for each byte that is kept."""
        # These are up to date after `catch_up`.
        self.head: Json = {}  # what names the answer, from its first event
        self.parts: list[AnswerPart] = []
        self.events = 0
        self.outputs = 0  # events with text, each of at least one token
        self.finished = False  # it lacks only `[DONE]`
        self.spoiled: str | None = None  # why it cannot be resumed. Nothing is then kept or held
        self._dialect = dialect
        self._ends_with_usage = ends_with_usage
        self._take_room = take_room
        self._unread = bytearray()  # the text of so many events, which the open part lacks
        self._unread_events = 0
        self._held = b""
        self._plain: re.Pattern[bytes] | None = None  # while output may pass unparsed
        self._text_at = 0  # where that last matched, as the start of an event seldom changes

    def note_tokens(self, data: bytes, events: int) -> bool:
        """Take so many events, each spelled as a token's. If False, they need `pass_on`."""
        if (plain := self._plain) is None:
            return False
        if events == 1 and (found := plain.match(data, self._text_at)):
            self._unread += found[1]
        elif len(texts := plain.findall(data)) == events and (found := plain.search(data)):
            self._text_at = found.start()
            self._unread += b"".join(texts)
        else:
            return False
        self._unread_events += events
        if len(self._unread) > UNREAD_BYTES:
            self.catch_up()
        return True

    def pass_on(self, data: bytes, failed: bool = False) -> bytes:
        """Take whole events, and return those for the client.

        With `failed`, they end with the backend's error, which is held too.
        """
        self.catch_up()
        if self.spoiled:
            self.events += data.count(b"\n\n")
            return self.release() + data
        passed = []
        for event in split_events(data) if data else ():
            if not (payload := data_of(event)):
                passed.append(event)
                continue
            parsed = _parsed(payload)
            if self._is_due(payload, parsed, failed) or len(self._held) > MAX_HELD_BYTES:
                held = self.release()
                for earlier in map(data_of, split_events(held) if held else []):
                    self._note(earlier, _parsed(earlier))
                self._note(payload, parsed)
                passed.append(held + event)
            else:
                self._held += event
        if len(self._held) > MAX_HELD_BYTES:
            self._spoil("its closing events were too large to hold")
        is_open = self.parts and not self._held
        self._plain = _PLAIN.get((self._dialect, self.parts[-1].kind)) if is_open else None
        return b"".join(passed)

    def release(self) -> bytes:
        """The events that are held: to be sent after all, or dropped."""
        held, self._held = self._held, b""
        return held

    def close(self) -> None:
        self._spoil("it had ended")
        self._take_room = _no_room  # which referred to its owner

    def opening(self, chars: int) -> "Transcript":
        """A copy, as if the answer had got no further than this."""
        self.catch_up()
        copy = Transcript(self._dialect, self._ends_with_usage, _no_room)
        copy.head = self.head
        for part in self.parts[:1]:
            escaped = bytearray(msgspec.json.encode(part.text[:chars])[1:-1])
            copy.parts.append(AnswerPart(part.kind, part.item_id, escaped=escaped))
        return copy

    def check(self) -> None:
        """Raises NotResumable unless the answer so far is reasoning, text, or one and the other."""
        self.catch_up()
        if self.spoiled:
            raise NotResumable(self.spoiled)

    def catch_up(self) -> None:
        if events := self._unread_events:
            unread, self._unread, self._unread_events = self._unread, bytearray(), 0
            self.events += events
            self.outputs += events
            self._add(unread)

    def _note(self, payload: bytes, event: Json | None) -> None:
        """The client gets this event."""
        self.events += 1
        if self.spoiled or payload == b"[DONE]":
            return
        try:
            if event is None:
                raise ValueError
            self._read(event)
        except MISSHAPEN:
            self._spoil("its events were not as vLLM writes them")

    def _is_due(self, payload: bytes, event: Json | None, failed: bool) -> bool:
        """Whether the client gets this event now, and with it those that are held."""
        if event is None:
            return not (failed and payload == b"[DONE]")
        try:
            if event.get("error") or event.get("type") in ("error", "response.failed"):
                return False
            if "choices" in event:
                if not event["choices"]:
                    return not self._held
                reason = event["choices"][0].get("finish_reason")
                return not (reason in CUT_SHORT_REASONS or (reason and self._ends_with_usage))
            name = event["type"]
            if name in LAST_EVENTS:
                return not failed
            if opened := event.get("content_block") or event.get("item"):
                return opened["type"] not in PART_KINDS
            return name.endswith(("block_delta", ".delta")) and _SIGNATURE not in payload
        except MISSHAPEN:
            return True

    def _read(self, event: Json) -> None:
        if self._dialect is Dialect.MESSAGES:
            self._read_message_event(event)
        elif self._dialect is Dialect.RESPONSES:
            self._read_response_event(event)
        else:
            self._read_chunk(event)

    def _read_chunk(self, chunk: Json) -> None:
        self.head = self.head or {name: chunk[name] for name in ("id", "created", "model")}
        for choice in chunk["choices"]:
            self.finished = self.finished or bool(choice.get("finish_reason"))
            for kind, name in outputs_in(choice):
                if not self.parts or self.parts[-1].kind is not kind:
                    self._open(kind)
                if kind is not _OTHER:
                    text = choice["delta"][name] if "delta" in choice else choice["text"]
                    self._write(kind, text)

    def _read_message_event(self, event: Json) -> None:
        if event["type"] == "message_start":
            self.head = {name: event["message"][name] for name in ("model", "usage")}
        elif event["type"] == "content_block_start":
            kind = PART_KINDS.get(event["content_block"]["type"], _OTHER)
            self._open(kind)
        elif event["type"] == "content_block_delta" and event["delta"]["type"] != "signature_delta":
            kind, name = DELTAS[event["delta"]["type"]]
            self._write(kind, event["delta"][name])

    def _read_response_event(self, event: Json) -> None:
        if event["type"] == "response.created":
            names = "id", "created_at", "model", "max_output_tokens"
            self.head = {name: event["response"][name] for name in names}
        elif event["type"] == "response.output_item.added":
            self._open(PART_KINDS.get(event["item"]["type"], _OTHER), event["item"]["id"])
        elif event["type"] == "response.output_item.done":
            self.parts[-1].item = event["item"] | {"content": None}
        elif event["type"].endswith(".delta"):
            kind, name = DELTAS[event["type"]]
            self._write(kind, event[name])

    def _open(self, kind: OutputKind, item_id: str | None = None) -> None:
        if kind is _OTHER:
            self._spoil("a tool call had begun")
        elif self.parts and (self.parts[-1].kind, kind) != (_REASONING, _TEXT):
            self._spoil("it had more parts than reasoning and text")
        else:
            self.parts.append(AnswerPart(kind, item_id))

    def _write(self, kind: OutputKind, text: str) -> None:
        if self.spoiled:
            return
        if self.parts[-1].kind is not kind or not isinstance(text, str):
            raise TypeError
        self.outputs += 1
        self._add(msgspec.json.encode(text)[1:-1])

    def _add(self, escaped: bytes | bytearray) -> None:
        if self._take_room(len(escaped)):
            self.parts[-1].escaped += escaped
        else:
            self._spoil("limits.max_resume_bytes left no room to keep it")

    def _spoil(self, reason: str) -> None:
        self.spoiled = self.spoiled or reason
        self.parts = []
        self._plain = None
        self.events += self._unread_events
        self._unread, self._unread_events = bytearray(), 0
