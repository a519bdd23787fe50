"""Takes one request off its backend, after a fault, for a drain or for a pause, and carries it on.

The relay owns the request's task. This is what admission and the fleet call from outside it.
"""

import asyncio
import contextlib
import time
from collections.abc import Callable
from typing import Protocol

from admission.backend import Backend
from admission.request import Outcome, Ticket
from backends.failure import Failure
from backends.http.upstream import Headers
from backends.retries import RetryPolicy
from gateway.http.headers import as_text
from gateway.proxy.attempt_result import INTERRUPTED, SILENT, AttemptResult
from gateway.proxy.keeping import KeptAnswer
from gateway.proxy.preparation import SideCalls
from gateway.proxy.services import Services
from gateway.resume.events import NotResumable, OutputKind
from gateway.resume.planning import Calls, Continuation, overlaps, plan, started_stop
from gateway.resume.request import RESUMABLE_DIALECTS, SentRequest
from gateway.resume.splice import Splice
from gateway.sizing.body import Body

_OTHER_WEIGHTS = AttemptResult(Outcome.BACKEND_FAILED, cause="it has other weights for the model.")


class Leg(Protocol):
    """What runs on a request's lease."""

    @property
    def over(self) -> bool: ...

    def interrupt(self) -> None: ...


class Resumer:
    """Admission's `Pausable`."""

    __deletable__ = ("ticket", "_headers_for", "_body")

    def __init__(
        self, services: Services, body: Body, headers_for: Callable[[Ticket], Headers]
    ) -> None:
        self.ticket: Ticket  # set as soon as there is one
        self.leg: Leg | None = None
        self.kept: KeptAnswer | None = None
        self.begun = False  # the client has part of the answer
        self._services = services
        self._body = body
        self._headers_for = headers_for
        self._not_kept = "its kind of answer cannot be resumed"
        self._fits = True  # until the request or its answer is found not to allow it
        self._pausable: bool | None = None  # at any point of its answer, once that was asked
        self._weights: str | None = None
        self._failed: frozenset[str] = frozenset()  # since the answer last got on
        self._stream_interval = 1  # on its first lease
        self._batched_tokens = 0  # that the client got there, beyond one for each event

    def keep(self, backend: Backend, forwarded: bytes, stream_interval: int) -> None:
        """The request is being sent from its start."""
        self._drop()
        self._stream_interval = stream_interval
        body, kept = self._body, self._services.kept
        if not self._may_keep() or self._services.fleet.is_hosted(backend):
            return
        if refusal := kept.refusal(body.request.tenant, len(forwarded)):
            self._not_kept = refusal
        else:
            tenant, dialect = body.request.tenant, body.api.dialect
            self.kept = KeptAnswer(kept, tenant, dialect, forwarded, body.wants_usage)

    def begin(self, backend: Backend, streams: bool) -> None:
        self.begun = True
        if self.kept is not None and not streams:
            self._drop()
        if self.ticket.route is not None and self.ticket.route.background:
            self._rehearse(backend)

    def close(self) -> None:
        self._drop()
        self.leg = None
        if hasattr(self, "ticket"):
            del self.ticket  # which refers to this, and lives on
        del self._headers_for, self._body

    def _drop(self) -> None:
        if self.kept is not None:
            self.kept.close()
            self.kept = None

    def _may_keep(self) -> bool:
        request = self._body.request
        single = request.sequences == 1 and request.backend is None
        return request.streaming and single and self._body.api.dialect in RESUMABLE_DIALECTS

    # Leaving a backend.

    def stays_pausable(self, backend: Backend) -> bool:
        body = self._body
        if not body.stream:
            return True  # it is sent again
        if self._may_be_stored or not self._services.rehearsals.passed(self._key(backend)):
            return False
        if self.begun:
            return self._pausable is not False
        if not self._may_keep() or self._services.kept.refusal(body.request.tenant, len(body.raw)):
            return False
        if self._pausable is None:
            self._pausable = False
            with contextlib.suppress(NotResumable):
                request = SentRequest(body.api.dialect, body.raw)
                self._pausable = request.goes_on_alike(reasoning=True)
        return self._pausable

    @property
    def _may_be_stored(self) -> bool:
        """A resumed response is not. That is worth it for a replica that goes, not for a pause."""
        return self._body.response_id_on is not None

    def pause(self) -> int | None:
        if self.begun and self._may_be_stored:
            return None
        if (tokens := self._safely_movable()) is not None and self.leg is not None:
            self.leg.interrupt()
        return tokens

    def move_off(self, backend: Backend) -> None:
        """Its backend is to be empty by now. What cannot move stays, and is asked again."""
        if self.begun:
            self._rehearse(backend)
        leg, controller = self.leg, self._services.controller
        if leg is None or (tokens := self._safely_movable()) is None:
            return
        if controller.move(self.ticket, time.monotonic(), tokens, self._other_weights()):
            leg.interrupt()

    def after_fault(self, result: AttemptResult, retries: RetryPolicy) -> None:
        """Wait for another backend to go on with the answer. Raises NotResumable."""
        if result.unresumable:
            raise NotResumable(str(result.unresumable))
        if result.outcome not in (Outcome.BACKEND_FAILED, Outcome.BACKEND_TIMEOUT):
            raise NotResumable("the backend refused it")
        self._sent_request()  # which raises if the client has had the backend's error
        tokens = self._delivered()
        if tokens > self.ticket.carried_tokens:
            self._failed = frozenset()
        self._failed |= {self._backend.name}
        harmed = result is SILENT or result.failure not in (None, Failure.CONNECT)
        avoid = self._failed | self._other_weights()
        if obstacle := retries.resume(tokens, avoid, time.monotonic(), harmed=harmed):
            raise NotResumable(obstacle)

    def _safely_movable(self) -> int | None:
        """The tokens that the client has, if cutting the request off now is sure to lose none."""
        if self.leg is None or self.leg.over:
            return None
        if not self.begun:
            return 0
        if not self._fits or not self._services.rehearsals.passed(self._key(self._backend)):
            return None
        try:
            request = self._sent_request()
        except NotResumable:
            self._fits = False
            return None
        assert self.kept is not None
        transcript, stops = self.kept.transcript, request.stops
        in_text = any(part.kind is OutputKind.TEXT for part in transcript.parts)
        if not request.goes_on_alike(reasoning=not in_text):
            self._fits = request.goes_on_alike(reasoning=False)
            return None
        in_stop = stops and transcript.parts and started_stop(stops, transcript.parts[-1].text)
        return None if transcript.finished or in_stop else self._delivered()

    def _delivered(self) -> int:
        assert self.kept is not None
        self._weights = self._weights or self._weights_of(self._backend)
        outputs = max(self.kept.transcript.outputs, 1)
        if not self.ticket.carried_tokens:
            self._batched_tokens = (outputs - 1) * (self._stream_interval - 1)
        return outputs + self._batched_tokens

    def _sent_request(self) -> SentRequest:
        if self.kept is None:
            raise NotResumable(self._not_kept)
        return self.kept.request()

    def _rehearse(self, backend: Backend) -> None:
        services, key = self._services, self._key(backend)
        if self.kept is None or not self._fits or not services.rehearsals.is_due(key):
            return
        if not backend.usable and (pool := services.controller.pools.get(backend.pool)):
            others = pool.able_to_serve(self.ticket.model, 0)  # it has no lease, so the least busy
            backend = min(others, key=lambda each: each.requests, default=backend)
        try:
            request = self._sent_request()
        except NotResumable:
            self._fits = False
            return
        side, transcript = self._side_calls(backend), self.kept.transcript
        services.rehearsals.start(key, side, self._body.api, request, transcript)

    def _key(self, backend: Backend) -> tuple[str, str, str | None]:
        return backend.pool, self._body.api.path, self._body.served_model

    # Going on.

    @property
    def _backend(self) -> Backend:
        assert self.ticket.lease is not None
        return self.ticket.lease.backend

    def _weights_of(self, backend: Backend) -> str | None:
        return self._services.fleet.weights(backend, self.ticket.model)

    def _other_weights(self) -> frozenset[str]:
        """The backends that give the model's name to other weights, as a canary may."""
        backends = self._services.controller.backends.values() if self._weights else ()
        same = None, self._weights
        return frozenset(each.name for each in backends if self._weights_of(each) not in same)

    def _side_calls(self, backend: Backend) -> SideCalls:
        headers = as_text(self._headers_for(self.ticket))
        del headers["x-request-id"]  # vLLM would take it for the id of the request itself
        services = self._services
        timeout_s = services.settings.timeouts.first_token_s
        return SideCalls(services.fleet.upstream(backend), headers, timeout_s)

    def overlaps(self) -> list[str]:
        """One for each try on the present lease."""
        assert self.kept is not None
        return overlaps(self._sent_request(), self.kept.transcript)

    async def prepare(self, overlap: str) -> tuple[bytes, Splice] | AttemptResult:
        """The request that continues the answer on the present lease, and what reads its reply."""
        assert self.kept is not None
        backend, body, transcript = self._backend, self._body, self.kept.transcript
        if self._weights and self._weights_of(backend) not in (None, self._weights):
            return _OTHER_WEIGHTS
        request = self._sent_request()
        calls = plan(request, transcript, body.request.max_tokens, overlap)
        self.leg = planning = _Planning(self, backend, self._side_calls(backend), calls)
        self._services.attempts.add(planning)
        try:
            planned = await planning.ended
        finally:
            self._services.attempts.discard(planning)
            planning.close()
        if isinstance(planned, AttemptResult):
            return planned
        return planned.body, Splice(request, transcript, planned, body.wants_usage)


class _Planning:
    """Like an attempt, it can be interrupted, and ends if its backend is ejected."""

    committed = False
    streams = True

    def __init__(
        self, resumer: Resumer, backend: Backend, side: SideCalls, calls: Calls[Continuation]
    ) -> None:
        self.backend = backend
        self.move_off = resumer.move_off
        self._loop = asyncio.get_running_loop()
        self.ended: asyncio.Future[Continuation | AttemptResult] = self._loop.create_future()
        self._timer: asyncio.TimerHandle | None = None
        self._task = asyncio.create_task(side.run(calls))
        self._task.add_done_callback(self._on_done)

    @property
    def over(self) -> bool:
        return self.ended.done()

    def interrupt(self) -> None:
        self._end(INTERRUPTED)

    def expect_output(self, within_s: float) -> None:
        self._timer = self._loop.call_later(within_s, self._end, SILENT)

    def close(self) -> None:
        self._task.cancel()
        if self._timer is not None:
            self._timer.cancel()

    def _on_done(self, task: asyncio.Task[Continuation | AttemptResult]) -> None:
        if task.cancelled() or self.over:
            return
        if error := task.exception():
            self.ended.set_exception(error)
        else:
            self._end(task.result())

    def _end(self, result: Continuation | AttemptResult) -> None:
        if not self.over:
            self.ended.set_result(result)
        self.close()
