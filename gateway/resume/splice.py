"""Rewrites a continuation's events into the rest of the answer that the client already has."""

import os
from typing import Protocol

from admission.request import Usage
from backends.protocol.answers import CUT_SHORT_REASONS, usage_from
from backends.protocol.apis import Dialect
from backends.protocol.sse import data_of
from gateway.resume.events import (
    DONE,
    MISSHAPEN,
    Json,
    NotResumable,
    OutputKind,
    encode_chunk,
    encode_named,
    outputs_in,
    parse,
    split_events,
)
from gateway.resume.join import Join
from gateway.resume.planning import Continuation
from gateway.resume.request import SentRequest
from gateway.resume.responses import ResponseRewriter
from gateway.resume.transcript import DELTAS, PART_KINDS, Transcript


class Rewriter(Protocol):
    def rewrite(self, event: Json) -> bytes: ...


class Splice:
    def __init__(
        self,
        request: SentRequest,
        transcript: Transcript,
        continuation: Continuation,
        wants_usage: bool,
    ) -> None:
        parts = transcript.parts
        self.join = join = Join(continuation, parts[-1].kind if parts else None)
        self._continuation = continuation
        self._rewriter: Rewriter
        if request.dialect is Dialect.MESSAGES:
            self._rewriter = _MessageRewriter(transcript, continuation, join)
        elif request.dialect is Dialect.RESPONSES:
            self._rewriter = ResponseRewriter(transcript, continuation, join)
        else:
            in_every = wants_usage and request.usage_in_every_chunk
            self._rewriter = _ChunkRewriter(transcript, continuation, join, wants_usage, in_every)

    def feed(self, data: bytes) -> bytes:
        """Take whole events. Raises NotResumable, after which none may be given."""
        rewritten = []
        try:
            for event in split_events(data) if data else ():
                if (payload := data_of(event)) == b"[DONE]":
                    rewritten.append(DONE)
                elif not payload or (parsed := parse(payload)).get("error"):
                    rewritten.append(event)
                else:
                    rewritten.append(self._rewriter.rewrite(parsed))
        except MISSHAPEN:
            raise NotResumable("the continuation's events were not as vLLM writes them") from None
        return b"".join(rewritten)

    def usage(self, counted: Usage) -> Usage:
        """The whole answer's, from what the backend counted of the continuation."""
        sent, tokens = self._continuation, counted.output_tokens
        tokens = None if tokens is None else tokens + sent.replayed_tokens
        return sent.prompt._replace(events=counted.events, output_tokens=tokens)


class _ChunkRewriter:
    """For chat and completions."""

    def __init__(
        self,
        transcript: Transcript,
        continuation: Continuation,
        join: Join,
        wants_usage: bool,
        in_every_chunk: bool,
    ) -> None:
        self._head, self._continuation, self._join = transcript.head, continuation, join
        self._wants_usage, self._in_every_chunk = wants_usage, in_every_chunk

    def rewrite(self, chunk: Json) -> bytes:
        usage = chunk.pop("usage", None)
        if not self._join.made:
            self._join.check_prompt(usage and usage["prompt_tokens"])
            if chunk["model"] != self._head.get("model", chunk["model"]):
                raise NotResumable("the backend answered as another model")
        for choice in chunk["choices"]:
            if choice.get("finish_reason") in CUT_SHORT_REASONS:
                return b""
            self._trim(choice)
            if choice.get("finish_reason"):
                self._join.end(usage and usage["completion_tokens"])
        if not self._join.made or not (chunk["choices"] or self._wants_usage):
            return b""
        if usage and (self._in_every_chunk or not chunk["choices"]):
            chunk["usage"] = self._continuation.corrected(usage, "prompt", "completion")
        return encode_chunk(chunk | self._head)

    def _trim(self, choice: Json) -> None:
        if self._head:
            choice.get("delta", {}).pop("role", None)
        for kind, name in () if self._join.made else outputs_in(choice):
            if kind is OutputKind.OTHER:
                if not self._join.new_text(kind, name):
                    del choice["delta"][name]
            elif "delta" in choice:
                choice["delta"][name] = self._join.new_text(kind, choice["delta"][name])
            else:
                choice["text"] = self._join.new_text(kind, choice["text"])


class _MessageRewriter:
    """The client's last block is open. The continuation's first goes on in it, if of its kind."""

    def __init__(self, transcript: Transcript, continuation: Continuation, join: Join) -> None:
        self._head, self._continuation, self._join = transcript.head, continuation, join
        self._index = len(transcript.parts) - 1  # the client's, of the block that is open
        self._inherited: OutputKind | None = transcript.parts[-1].kind  # until it is taken up
        self._early: list[Json] = []  # events that wait for the join

    def rewrite(self, event: Json) -> bytes:
        name, join = event["type"], self._join
        if name == "message_start":
            join.check_prompt(usage_from(event["message"]["usage"]).prompt_tokens)
            if event["message"]["model"] != self._head["model"]:
                raise NotResumable("the backend answered as another model")
            return b""
        if name == "content_block_start":
            kind = PART_KINDS.get(event["content_block"]["type"], OutputKind.OTHER)
            if kind is OutputKind.OTHER:
                join.new_text(kind, name)
            if self._continuation.at_limit:
                return b""
            if kind is self._inherited:
                self._inherited = None
                return b""
            self._close_inherited()
            self._index += 1
        elif name == "content_block_delta" and event["delta"]["type"] in DELTAS:
            kind, field = DELTAS[event["delta"]["type"]]
            event["delta"][field] = join.new_text(kind, event["delta"][field])
            if not event["delta"][field]:
                return b""
        elif name == "message_delta":
            tokens = event["usage"]["output_tokens"]
            join.end(tokens)
            self._close_inherited()
            tokens += self._continuation.replayed_tokens
            event["usage"] = self._head["usage"] | {"output_tokens": tokens}
        elif name.startswith("content_block") and self._continuation.at_limit:
            return b""
        if "index" in event:
            event["index"] = self._index
        self._early.append(event)
        if not join.made:
            return b""
        events, self._early = self._early, []
        return b"".join(map(encode_named, events))

    def _close_inherited(self) -> None:
        if self._inherited is OutputKind.REASONING:  # vLLM's signature is random too
            delta = {"type": "signature_delta", "signature": os.urandom(16).hex()}
            self._early.append(
                {"type": "content_block_delta", "delta": delta, "index": self._index}
            )
        if self._inherited is not None:
            self._early.append({"type": "content_block_stop", "index": self._index})
        self._inherited = None
