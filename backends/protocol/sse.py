"""Follows a stream of server-sent events, to learn how far an answer is and how it ended.

Nothing here changes a byte, but for leaving out a usage chunk that the client did not ask for.
"""

import re
from typing import Any

from admission.request import Usage
from backends.protocol.answers import (
    CUT_SHORT,
    CUT_SHORT_REASONS,
    FINISH_REASON,
    UNFINISHED_STATUSES,
    AnswerError,
    Envelope,
    Payload,
    WireUsage,
    error_in,
    parse_payload,
    token_count,
    tokens_in,
)
from backends.protocol.apis import Dialect
from backends.protocol.json_end import is_whole_json

MAX_EVENT_BYTES = 32 * 2**20  # the last event of /v1/responses repeats the whole answer
_CARRIAGE_RETURN = ord("\r")
_EVENT_END = re.compile(rb"\n\r?\n")
_INDEX = re.compile(rb'"index": ?(\d{1,9})')
_RESPONSE_ENDS = ("response.completed", "response.incomplete", "response.failed")

# Bytes that mark an ordinary token event as vLLM writes it, so that it need not be parsed. None
# can occur inside a JSON string. An event spelled in another way is parsed, to the same effect.
_NEVER = b"\n\n\n\n"  # no single event holds this
_TOKEN_MARKS = {
    Dialect.CHAT: b'"finish_reason":null',
    Dialect.COMPLETIONS: b'"finish_reason":null',
    Dialect.MESSAGES: b"event: content_block_delta\n",
    Dialect.RESPONSES: b".delta\ndata:",
    Dialect.OTHER: _NEVER,
}
_FINISH_MARK = b'"finish_reason":"'  # of another choice in the same event


class StreamReader:
    """Follows one stream of server-sent events, however its bytes are split."""

    __slots__ = (
        "_cached_tokens",
        "_dialect",
        "_finished",
        "_hide_usage",
        "_output_tokens",
        "_partial",
        "_prompt_tokens",
        "_sequences",
        "_started",
        "_token_mark",
        "done",
        "doubts_ending",
        "error",
        "other_events",
        "output_events",
        "parsed_events",
        "prefilled",
        "withheld",
    )

    def __init__(self, dialect: Dialect, sequences: int = 1, hide_usage: bool = False) -> None:
        self.prefilled = False  # vLLM opens an answer only once its prompt has been read
        self.output_events = 0  # an event may carry several tokens
        self.other_events = 0
        self.parsed_events = 0  # of both kinds: those that were not spelled as a plain token's
        self.done = False  # the answer has said that it is whole
        self.error: AnswerError | None = None
        self.doubts_ending = False  # then a response's word that it is completed is withheld
        self.withheld = b""
        self._dialect = dialect
        self._sequences = sequences
        self._hide_usage = hide_usage
        self._started: set[int] = set()  # sequences that have had output
        self._finished: set[int] = set()  # those that have said why they ended
        self._token_mark = _NEVER  # until every sequence has started
        self._partial: bytearray | None = None
        self._prompt_tokens: int | None = None
        self._output_tokens: int | None = None
        self._cached_tokens: int | None = None

    @property
    def started_sequences(self) -> int:
        return len(self._started)

    @property
    def finished(self) -> bool:
        """Whether every sequence has said why it ended. Usage may still follow."""
        return len(self._finished) >= self._sequences

    @property
    def usage(self) -> Usage:
        return Usage(
            self.output_events, self._prompt_tokens, self._output_tokens, self._cached_tokens
        )

    def feed(self, data: bytes) -> bytes:
        """Return the events that these bytes complete, to be passed on.

        Half an event is kept back, so that an error event can always follow what was passed on.
        Nothing is passed on once an answer has been cut short.
        """
        if (  # `in` would be slower: it first tries to read the bytes as a number
            data.rfind(self._token_mark) >= 0
            and data.find(b"\n\n") == len(data) - 2
            and self._partial is None
            and data.find(b'"usage":{') < 0
            and (self._sequences == 1 or _FINISH_MARK not in data)
            and _CARRIAGE_RETURN not in data  # which could end another event within it
        ):
            self.output_events += 1
            return data
        return self._feed_events(data)

    def believe_ending(self) -> bytes:
        """Return what was withheld."""
        withheld, self.withheld, self.doubts_ending = self.withheld, b"", False
        partial, self._partial = bytes(self._partial or b""), None
        return self._feed_events(withheld + partial)

    def close(self) -> bytes:
        """Note that the reply ended in good order. Return what was kept back, if it is wanted."""
        rest, self._partial = bytes(self._partial or b""), None
        data = data_of(rest + b"\n\n")
        if data.startswith(b"{") and not is_whole_json(data) and not self.done:
            self._fail(CUT_SHORT)
            return b""
        passed_on = self._feed_events(rest + b"\n\n") if rest else b""
        # Only /v1/messages must send a closing event. Other streams may end at the finish reasons.
        ended = self.finished and self._dialect is not Dialect.MESSAGES
        if ended or self._dialect is Dialect.OTHER:
            self.done = True
        if self.error is None and not self.done:
            self.error = CUT_SHORT
        return rest if passed_on and self.error is not CUT_SHORT else b""

    def _feed_events(self, data: bytes) -> bytes:
        if self._partial is not None:
            searched = max(0, len(self._partial) - 2)
            self._partial += data
            if not _EVENT_END.search(self._partial, searched):
                if len(self._partial) > MAX_EVENT_BYTES:
                    self._partial = None
                    self._fail(CUT_SHORT)
                return b""
            data, self._partial = bytes(self._partial), None

        events = []
        start = 0
        for end in _EVENT_END.finditer(data):
            if self.error is CUT_SHORT:
                break
            event = data[start : end.end()]
            start = end.end()
            if (
                self._token_mark in event
                and b'"usage":{' not in event
                and (self._sequences == 1 or _FINISH_MARK not in event)
            ):
                self.output_events += 1
                events.append(event)
            elif self._read_event(event):
                events.append(event)
        if start < len(data) and self.error is not CUT_SHORT:
            self._partial = bytearray(data[start:])
        return b"".join(events)

    def _read_event(self, event: bytes) -> bool:
        """Take note of one event, and return whether to pass it on."""
        self.parsed_events += 1
        data = data_of(event)
        if not data:
            return True  # a comment, such as a keep-alive
        if self.doubts_ending and (self.withheld or _says_completed(data)):
            self.withheld += event if len(self.withheld) < MAX_EVENT_BYTES else b""
            return False
        outputs_before = self.output_events
        wanted = True
        if data == b"[DONE]":
            wanted = self._read_last_event()
        elif (payload := parse_payload(data)) is None:
            self._read_unparsed(data)
        else:
            wanted = self._read_payload(payload, data)
        if wanted and self.output_events == outputs_before:
            self.other_events += 1
        return wanted

    def _read_last_event(self) -> bool:
        """Believe `[DONE]` only once every sequence has ended: a proxy may add it to a cut one."""
        sequences = 1 if self._dialect is Dialect.MESSAGES else max(len(self._started), 1)
        ended = len(self._finished) >= sequences
        if not (ended or self.done or self.error or self._dialect is Dialect.OTHER):
            self._fail(CUT_SHORT)
            return False
        self.done = True
        return True

    def _read_unparsed(self, data: bytes) -> None:
        """Count an event that does not parse, such as one with `-Infinity`, as output."""
        index = int(found[1]) if (found := _INDEX.search(data)) else 0
        if self._dialect is not Dialect.OTHER and (reason := FINISH_REASON.search(data)):
            self._note_finish(index, reason[1].decode())
        else:
            self._note_output(index)

    def _read_payload(self, payload: Payload, data: bytes) -> bool:
        if error := error_in(payload, data):
            self._fail(error)
            return True
        if self._dialect is Dialect.MESSAGES:
            return self._read_message_event(payload)
        if self._dialect is Dialect.RESPONSES:
            return self._read_response_event(payload, data)
        if self._dialect is Dialect.OTHER:
            # A transcription has a finish reason for each clip, so only a bad one tells anything.
            if any(choice.finish_reason in CUT_SHORT_REASONS for choice in payload.choices or ()):
                self._fail(CUT_SHORT)
                return False
            self._note_usage(payload.usage)
            self._note_output()
            return True
        return self._read_chunk(payload)

    def _read_chunk(self, chunk: Payload) -> bool:
        if not chunk.choices:
            self._note_usage(chunk.usage)
            return not (self._hide_usage and chunk.usage is not None)
        if self._sequences == 1:
            self._note_usage(chunk.usage)  # with n > 1, it is one choice's usage, not the total
        self.prefilled = True
        for choice in chunk.choices:
            if choice.finish_reason:  # some servers write "" for none
                # At the limit llama.cpp and SGLang add an empty chunk, which is no token.
                empty = choice.delta is not None and not any(choice.delta.values())
                bare = empty and choice.finish_reason == "length" and choice.index in self._started
                self._note_finish(choice.index, choice.finish_reason, bare)
            elif choice.index in self._started or not _only_names_role(choice.delta):
                self._note_output(choice.index)
        return True

    def _read_message_event(self, event: Payload) -> bool:
        if event.type == "content_block_delta":
            self._note_output()
        elif event.type == "message_start":
            self.prefilled = True
            if isinstance(event.message, Envelope) and event.message.usage:
                self._prompt_tokens, _, self._cached_tokens = tokens_in(event.message.usage)
        elif event.type == "message_delta":
            self._note_usage(event.usage)
            if isinstance(event.delta, dict) and event.delta.get("stop_reason") is None:
                self._fail(CUT_SHORT)  # vLLM has no Anthropic word for "abort"
                return False
            self._finished.add(0)
        elif event.type == "message_stop":
            return self._read_last_event()
        return True

    def _read_response_event(self, event: Payload, data: bytes) -> bool:
        if event.type in _RESPONSE_ENDS:
            response = event.response or Envelope()
            self._note_usage(response.usage)
            if event.type == "response.failed":
                self._fail(AnswerError(500, data))
            elif response.status in UNFINISHED_STATUSES:
                self._fail(CUT_SHORT)  # vLLM calls this event "completed" all the same
                return False
            self.done = True
        elif event.type and event.type.endswith(".delta"):
            self._note_output()
        return True

    def _note_output(self, index: int = 0) -> None:
        self.prefilled = True
        self.output_events += 1
        if len(self._started) < self._sequences:
            self._started.add(index)
            if len(self._started) == self._sequences and self.error is None:
                self._token_mark = _TOKEN_MARKS[self._dialect]

    def _note_finish(self, index: int, reason: str, bare: bool = False) -> None:
        if reason in CUT_SHORT_REASONS:
            self._fail(CUT_SHORT)
            return
        if not bare:
            self._note_output(index)
        if len(self._finished) < self._sequences:
            self._finished.add(index)

    def _note_usage(self, usage: WireUsage | None) -> None:
        if usage is not None:
            prompt_tokens, output_tokens, cached_tokens = tokens_in(usage)
            self._cached_tokens = token_count(cached_tokens, self._cached_tokens)
            self._prompt_tokens = prompt_tokens or self._prompt_tokens
            self._output_tokens = token_count(output_tokens, self._output_tokens)

    def _fail(self, error: AnswerError) -> None:
        self.error = self.error or error
        self._token_mark = _NEVER


def _says_completed(data: bytes) -> bool:
    event = parse_payload(data) if b'"response.completed"' in data else None
    return bool(event and event.response and event.response.status == "completed")


def _only_names_role(delta: dict[str, Any] | None) -> bool:
    """An empty delta with no role is a token, whose text is being held back for a stop string."""
    return [name for name, value in (delta or {}).items() if value] == ["role"]


def data_of(event: bytes) -> bytes:
    """Empty for a comment."""
    if event.startswith(b"data:") and event.find(b"\n") == len(event) - 2:
        return event[5:].strip()
    return b"\n".join(line[5:].strip() for line in event.split(b"\n") if line.startswith(b"data:"))
