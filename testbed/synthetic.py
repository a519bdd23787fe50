"""A backend and a client that cost less than the gateway between them, so that they can load it.

The backend answers in vLLM's format with no engine behind it: a step takes a fixed time, whatever
the batch, and prompts are free.
"""

import asyncio
import contextlib
import math
import random
import time
from collections.abc import AsyncIterator, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import msgspec

from backends.http.upstream import Headers, Upstream, UpstreamError
from capacity.replica.http import ReplicaConnection, ReplicaExchange

MODEL = "sim"
CHAT = "/v1/chat/completions"
JSON: Headers = [(b"content-type", b"application/json")]
MAX_MODEL_LEN = 1_000_000
BYTES_PER_TOKEN = 4
STOPPED_POLL_S = 0.05
WORD = " one"  # each token
METRICS_PAGE_BYTES = 53_000  # of an idle vLLM 0.35


def _event(**fields: object) -> bytes:
    head = {"id": "chatcmpl-85be5674d9a54df0", "object": "chat.completion.chunk"}
    return b"data: %b\n\n" % msgspec.json.encode(
        {**head, "created": 1798189459, "model": MODEL, **fields}
    )


@lru_cache(64)
def _token(finish_reason: str | None, tokens: int = 1) -> bytes:
    choice = {"index": 0, "delta": {"content": WORD * tokens}, "logprobs": None}
    choices = [{**choice, "finish_reason": finish_reason, "token_ids": None}]
    return _event(choices=choices, kv_transfer_params=None)


ROLE = _event(choices=[{"index": 0, "delta": {"role": "assistant", "content": ""}}])
TOKEN = _token(None)
LAST_TOKEN = _token("length")
DONE = b"data: [DONE]\n\n"
_TOKEN_CHUNK = b"%x\r\n%b\r\n" % (len(TOKEN), TOKEN)
_BUCKET = b'vllm:request_prompt_tokens_bucket{engine="0",le="100.0",model_name="sim"} 0.0\n'
_HISTOGRAMS = _BUCKET * (METRICS_PAGE_BYTES // len(_BUCKET))


def chat_body(prompt: str, max_tokens: int, **fields: object) -> bytes:
    messages = [{"role": "user", "content": prompt}]
    body = {"model": MODEL, "messages": messages, "max_tokens": max_tokens, "stream": True}
    return msgspec.json.encode(body | fields)


class Asked(msgspec.Struct):
    """The fields of a request that the backend looks at."""

    max_tokens: int = 1
    stream: bool = False
    stream_options: dict[str, bool] = {}
    stream_interval: int = 1
    user: str = ""


@dataclass(slots=True)
class _Answer:
    asked: Asked
    prompt_tokens: int
    interval: int
    tokens: int = 0

    @property
    def usage(self) -> dict[str, int]:
        return {"prompt_tokens": self.prompt_tokens, "completion_tokens": self.tokens}


class Backend:
    """Each step writes one token to each stream. With `step_s=0`, it steps as fast as it can.

    With `batches`, it calls itself vLLM and obeys a request's `stream_interval` as that does.
    """

    def __init__(self, step_s: float, batches: bool = False) -> None:
        self.step_s = step_s
        self.batches = batches
        self.url = ""
        self.stepping = True
        self.tokens_total = 0
        self.steps_total = 0
        self._answers: dict[ReplicaExchange, _Answer] = {}
        self._connections: set[ReplicaConnection] = set()
        self._timer: asyncio.TimerHandle | None = None
        self._step_at = 0.0

    @property
    def running(self) -> int:
        return len(self._answers)

    async def start(self) -> None:
        self._server = await asyncio.get_running_loop().create_server(
            lambda: ReplicaConnection(self._handle, self._connections), "127.0.0.1", 0, backlog=4096
        )
        self.url = f"http://127.0.0.1:{self._server.sockets[0].getsockname()[1]}"

    def close(self) -> None:
        self._server.close()
        for connection in list(self._connections):
            connection.transport.abort()

    def answer(self, exchange: ReplicaExchange, asked: Asked) -> None:
        def abort() -> None:
            self._answers.pop(exchange, None)

        interval = asked.stream_interval if self.batches else 1
        if interval < 1:
            exchange.reply_json({"error": {"message": "stream_interval is under 1"}}, 400)
            return
        self._answers[exchange] = _Answer(asked, len(exchange.body) // BYTES_PER_TOKEN, interval)
        exchange.on_disconnect = abort
        exchange.body = b""
        if asked.stream:
            exchange.start_stream()
        if self._timer is None:
            # Engines do not step in time with each other.
            self._step_at = time.monotonic() - random.random() * self.step_s
            self._schedule_step()

    def _handle(self, exchange: ReplicaExchange) -> None:
        if exchange.path == CHAT:
            self.answer(exchange, msgspec.json.decode(exchange.body, type=Asked))
        elif exchange.path == "/metrics":
            exchange.reply(200, self._metrics(), "text/plain")
        elif exchange.path == "/v1/models":
            owner = {"owned_by": "vllm"} if self.batches else {}
            exchange.reply_json({"data": [{"id": MODEL, "max_model_len": MAX_MODEL_LEN, **owner}]})
        elif exchange.path == "/tokenize":
            exchange.reply_json({"count": len(exchange.body) // BYTES_PER_TOKEN})
        else:
            exchange.reply_json({})

    def _metrics(self) -> bytes:
        values = {
            b"num_requests_running": self.running,
            b"num_requests_waiting": 0,
            b"generation_tokens_total": self.tokens_total,
            b"iteration_tokens_total_count": self.steps_total,
        }
        lines = [b'vllm:%b{engine="0"} %d\n' % pair for pair in values.items()]
        return b"".join(lines) + _HISTOGRAMS

    def _schedule_step(self) -> None:
        """A step that is late is made up for, since a GPU would not have waited for this loop."""
        self._step_at += self.step_s
        delay_s = max(0.0, self._step_at - time.monotonic())
        self._timer = asyncio.get_running_loop().call_later(delay_s, self._step)

    def _step(self) -> None:
        if not self.stepping:
            self._step_at = time.monotonic() + STOPPED_POLL_S
            self._schedule_step()
            return
        self.steps_total += 1
        self.tokens_total += len(self._answers)
        for exchange, answer in list(self._answers.items()):
            answer.tokens += 1
            if answer.tokens >= answer.asked.max_tokens:
                del self._answers[exchange]
                _finish(exchange, answer)
            elif answer.asked.stream and answer.tokens == 1:
                exchange.send(ROLE + TOKEN)
            elif answer.asked.stream and answer.interval == 1:
                exchange.connection.write(_TOKEN_CHUNK)
            elif answer.tokens % answer.interval == 1 and answer.asked.stream:
                exchange.send(_token(None, answer.interval))
        self._timer = None
        if self._answers:
            self._schedule_step()


def _finish(exchange: ReplicaExchange, answer: _Answer) -> None:
    if not answer.asked.stream:
        message = {"role": "assistant", "content": WORD * answer.tokens}
        choice = {"index": 0, "message": message, "finish_reason": "length"}
        exchange.reply_json({"choices": [choice], "usage": answer.usage})
        return
    wants_usage = answer.asked.stream_options.get("include_usage")
    usage = _event(choices=[], usage=answer.usage) if wants_usage else b""
    unsent = (answer.tokens - 2) % answer.interval + 1 if answer.tokens > 1 else 1
    exchange.send(_token("length", unsent) + usage + DONE)
    exchange.end_stream()


@contextlib.asynccontextmanager
async def fleet(size: int, step_s: float, batches: bool = False) -> AsyncIterator[list[Backend]]:
    backends = [Backend(step_s, batches) for _ in range(size)]
    with contextlib.ExitStack() as started:
        for backend in backends:
            await backend.start()
            started.callback(backend.close)
        yield backends


def pool_of(backends: Sequence[Backend], slots: int = 1024) -> dict[str, Any]:
    """A pool's settings, in which slots are the only limit of the engines that can bind."""
    return {
        "backends": [backend.url for backend in backends],
        "max_num_seqs": slots,
        "max_num_batched_tokens": 8192,
    }


class Stream:
    """One request, by a client that only notes when bytes come."""

    def __init__(self, gateway: Upstream, body: bytes, headers: Headers = JSON) -> None:
        self.status = 0
        self.reason = ""  # of a refusal
        self.whole = False  # the reply ended as HTTP says that it should
        self.sent_at = time.monotonic()
        self.began_at = self.heard_at = math.inf
        self.longest_gap_s = 0.0
        self.began = asyncio.Event()
        self.ended = asyncio.Event()
        self.call = gateway.send(b"POST", CHAT.encode(), headers, body, self)

    @property
    def ttft_s(self) -> float:
        """Weir sends the head of a stream with its first token."""
        return self.began_at - self.sent_at

    def tpot_s(self, tokens: int) -> float:
        return (self.heard_at - self.began_at) / (tokens - 1)

    def meets(self, ttft_s: float, tpot_s: float, tokens: int) -> bool:
        served = self.status == 200 and self.whole
        return served and self.ttft_s <= ttft_s and self.tpot_s(tokens) <= tpot_s

    def leave(self) -> None:
        self.call.cancel()
        self.began.set()
        self.ended.set()

    def on_head(self, status: int, headers: Headers) -> None:
        self.status = status
        if status != 200:
            self.reason = dict(headers).get(b"x-weir-reason", b"").decode()
        self.began_at = self.heard_at = time.monotonic()
        self.began.set()

    def on_data(self, data: bytes) -> None:
        now = time.monotonic()
        if now - self.heard_at > self.longest_gap_s:
            self.longest_gap_s = now - self.heard_at
        self.heard_at = now

    def on_end(self, data: bytes) -> None:
        self.on_data(data)
        self.whole = True
        self.ended.set()

    def on_failure(self, error: UpstreamError) -> None:
        self.leave()
