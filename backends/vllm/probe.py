"""Asks a backend for one token, to learn whether its engine works."""

import contextlib
from typing import Any

import msgspec

from backends.failure import BUSY_STATUSES, Failure
from backends.health.state import ProbeResult
from backends.http.upstream import Upstream, UpstreamError

# The least work that each kind of server will do, tried in turn until one is accepted.
_REQUESTS: dict[str, dict[str, Any]] = {
    "/v1/completions": {"prompt": "Hi", "max_tokens": 1},
    "/v1/chat/completions": {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 1},
    "/v1/embeddings": {"input": "Hi"},
    "/v1/rerank": {"query": "Hi", "documents": ["Hi"]},
}
_NOT_IMPLEMENTED = 501  # how some versions of vLLM refuse an API that the model does not serve
_NO_SUCH_RANK = 1_000_000
_REFUSAL_TIMEOUT_S = 1.0  # a refusal does not wait for an engine


async def probe(upstream: Upstream, model: str | None, timeout_s: float) -> ProbeResult:
    named = {} if model is None else {"model": model}
    try:
        for path, fields in _REQUESTS.items():
            body = msgspec.json.encode(named | fields)
            reply = await upstream.fetch("POST", path, body, timeout_s=timeout_s)
            if result := _judge(reply.status, reply.body):
                return result
            if reply.status in (401, 403):
                break
        # vLLM's own one-token check. It needs no key, but only recent versions have it.
        reply = await upstream.fetch("GET", "/health_generate", timeout_s=timeout_s)
    except UpstreamError as error:
        if error.failure is Failure.LOCAL:
            return ProbeResult.UNSENT
        return ProbeResult.UNANSWERED if error.failure is Failure.TIMEOUT else ProbeResult.FAILED
    return _judge(reply.status, b"") or ProbeResult.IMPOSSIBLE


async def obeys_rank_header(upstream: Upstream, model: str | None) -> bool | None:
    """Whether it refuses a rank that it does not have. None if it does not answer.

    Pooling models and older releases ignore the header, and a proxy may drop it.
    """
    named = {} if model is None else {"model": model}
    with (
        contextlib.closing(upstream.for_rank(_NO_SUCH_RANK)) as asked,
        contextlib.suppress(UpstreamError),
    ):
        for path, fields in _REQUESTS.items():
            body = msgspec.json.encode(named | fields)
            reply = await asked.fetch("POST", path, body, timeout_s=_REFUSAL_TIMEOUT_S)
            if reply.status in (401, 403) or (reply.status == 400 and b"rank" in reply.body):
                return True  # without its key there is no telling, and most servers do
            if result := _judge(reply.status, reply.body):
                return False if result is ProbeResult.PASSED else None
        return False
    return None


async def knows_stream_interval(upstream: Upstream, model: str | None) -> bool | None:
    """Whether it refuses a `stream_interval` of 0. None if it does not answer.

    A release from before that field ignores it, and generates one token.
    """
    path = "/v1/chat/completions"
    body = msgspec.json.encode({"model": model, "stream_interval": 0} | _REQUESTS[path])
    try:
        reply = await upstream.fetch("POST", path, body, timeout_s=_REFUSAL_TIMEOUT_S)
    except UpstreamError:
        return None
    return reply.status == 400 and b"stream_interval" in reply.body


def _judge(status: int, body: bytes) -> ProbeResult | None:
    """None when the server does not take this kind of request from us."""
    if status == 200:
        # A server that is shutting down answers 200, with the work aborted.
        return ProbeResult.FAILED if b'"abort"' in body else ProbeResult.PASSED
    if status in BUSY_STATUSES:
        return ProbeResult.UNANSWERED
    return ProbeResult.FAILED if status >= 500 and status != _NOT_IMPLEMENTED else None
