"""Tells whether vLLM has just aborted its work, which /v1/responses reports as "completed".

`/health_generate` is answered by the engine's own loop, in order with its outputs, and only until
it starts to shut down. So a 200 shows that what ended before it ended by itself. A release without
that path is asked for one token, which an engine that is shutting down aborts too. The answer that
has just ended still holds its lease, so there is a slot for that.

The check delays a response's last event by up to a step. The last response to end in a graceful
shutdown looks like an aborted one, as no tokens follow it.
"""

import asyncio

from backends.failure import Failure
from backends.health.state import ProbeResult
from backends.http.upstream import Upstream, UpstreamError
from backends.vllm.metrics import read_metrics
from backends.vllm.probe import probe

_ENGINE_TIMEOUT_S = 5.0  # several of the slowest steps
_FETCH_TIMEOUT_S = 2.0
_WATCH_S = 0.5  # a few steps
# In a 503. Any other failure of the check says nothing of an answer.
_STOPPING = (b"engine_dead", b"shutting down", b"probe_timeout", b"sleeping")


async def may_have_aborted(upstream: Upstream) -> bool:
    try:
        if not await _may_be_stopping(upstream):
            return False
        # With --shutdown-timeout it refuses the check, but aborts nothing and goes on generating.
        before = await _generated_tokens(upstream)
        await asyncio.sleep(_WATCH_S)
        return await _generated_tokens(upstream) == before
    except UpstreamError as error:
        return error.failure is not Failure.LOCAL


async def _may_be_stopping(upstream: Upstream) -> bool:
    path = f"/health_generate?timeout_s={_ENGINE_TIMEOUT_S:g}"
    reply = await upstream.fetch("GET", path, timeout_s=_ENGINE_TIMEOUT_S + _FETCH_TIMEOUT_S)
    if reply.status == 404:
        result = await probe(upstream, None, _ENGINE_TIMEOUT_S)
        return result in (ProbeResult.FAILED, ProbeResult.UNANSWERED)
    return reply.status == 503 and any(words in reply.body for words in _STOPPING)


async def _generated_tokens(upstream: Upstream) -> float | None:
    reply = await upstream.fetch("GET", "/metrics", timeout_s=_FETCH_TIMEOUT_S)
    load = read_metrics(reply.body).load
    return load.generated_tokens_total if load else None
