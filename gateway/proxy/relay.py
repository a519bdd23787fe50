"""A request's way through the gateway: read, size, wait, lease, relay, release.

It is one task. When the client leaves, or the gateway's time to shut down runs out, the task is
cancelled wherever it stands. Every way out leads through `run`, which releases the lease.
"""

import asyncio
import logging
import math
import time

from admission.backend import Backend
from admission.request import Outcome, Ticket, Usage
from backends.http.upstream import CREDENTIAL_HEADERS, Headers
from backends.protocol.apis import Api, Dialect
from backends.protocol.errors import Refusal
from backends.protocol.sse import StreamReader
from backends.retries import RetryCause, RetryDecision, RetryPolicy
from gateway.http.exchange import CLIENT_LEFT
from gateway.http.headers import VLLM_PRIORITY, for_backend, rate_limit_headers
from gateway.proxy.attempt import Attempt
from gateway.proxy.attempt_result import CUT, INTERRUPTED, AttemptResult
from gateway.proxy.batching import BatchedEvents, interval_for
from gateway.proxy.hosted import for_hosted, hosted_path, judge_hosted
from gateway.proxy.models import load_if_unlisted
from gateway.proxy.refusals import refusal_for
from gateway.proxy.responder import Responder
from gateway.proxy.resumer import Resumer
from gateway.proxy.services import Services
from gateway.proxy.unleased import call_unleased
from gateway.proxy.uploads import SMALL_BODY_BYTES
from gateway.resume.events import NotResumable
from gateway.resume.join import Diverged
from gateway.sizing.body import Body
from gateway.sizing.errors import BadBody
from gateway.sizing.workers import is_heavy

log = logging.getLogger(__name__)

BACKGROUND_PRIORITY = 10_000_000  # for vLLM, where lower is sooner: behind every other route
_NEEDS_POOL_KEY = (
    "The backend answered 401. A tenant's key is not passed on, so the gateway's operator must "
    "set the pool's api_key to the backend's key."
)


class Relay:
    def __init__(
        self,
        services: Services,
        responder: Responder,
        api: Api,
        request_id: str,
        headers: dict[str, str],
    ) -> None:
        self._services = services
        self._responder = responder
        self._exchange = responder.exchange
        self._api = api
        self._request_id = request_id
        self._headers = headers
        self._tenant: str | None = None
        self._ticket: Ticket | None = None
        self._attempt: Attempt | None = None  # on the lease that is held now
        self._resumer: Resumer | None = None  # with the ticket
        self._fault = CUT  # what last cut an answer that had begun
        self._retries: RetryPolicy | None = None  # from the first attempt on
        self._refusal: Refusal | None = None  # what the client was told instead of an answer
        self._spans = services.tracing and services.tracing.begin(api, headers)
        self._last_failure = ""  # for the access log, also when a retry has hidden it

    async def run(self) -> None:
        outcome, detail = Outcome.BACKEND_FAILED, ""
        try:
            outcome = await self._serve()
        except Refusal as refusal:
            outcome, detail = refusal.outcome, refusal.message
            self._refuse(refusal)
        except asyncio.CancelledError:
            outcome = self._interrupted()
            raise
        except Exception:
            log.exception("a request failed in the gateway", extra={"id": self._request_id})
            self._refuse(Refusal(outcome, "The gateway met an internal error.", 500))
        finally:
            self._release(outcome, detail)

    async def _serve(self) -> Outcome:
        services = self._services
        if not services.accepting:
            raise refusal_for(Outcome.SHUTTING_DOWN)
        self._tenant = await services.identify(self._exchange, self._headers)
        services.open_request(self._exchange, self._tenant)
        began_at = time.monotonic()
        body = await self._read_body()
        if not self._api.leased:
            result = await call_unleased(
                services, self._tenant, self._target, self._passed_on(), body, self._note_failure
            )
            return self._conclude(result)

        self._resumer = resumer = Resumer(services, body, self._headers_for)
        ticket = resumer.ticket = self._submit(body, began_at)
        spans = self._spans
        while True:
            if spans:
                spans.wait()
            if ticket.outcome is None:
                await services.driver.wait(ticket)
            self._note_quota()
            if ticket.outcome is not None:
                raise refusal_for(ticket.outcome, ticket)
            assert ticket.lease is not None
            backend = ticket.lease.backend
            if spans:
                spans.begin_attempt(ticket)
            result = await (self._continue(resumer) if resumer.begun else self._send(body).ended)
            if spans:
                spans.end_attempt(result.outcome, self._usage, result.cause or result.message)
            if result.outcome is Outcome.COMPLETED:
                services.fleet.report_success(backend)
                if self._attempt is not None and not ticket.lease.fallback:
                    services.sizer.learn(body, self._attempt.usage.prompt_tokens, self._sender)
                return self._conclude(result)
            if result is not INTERRUPTED:
                if services.fleet.is_hosted(backend):
                    result, rest_s = judge_hosted(result)
                    services.fleet.rest(backend, rest_s)
                self._note_failure(backend, result)
                if not self._try_again(resumer, result):
                    return self._break_off(result) if resumer.begun else self._conclude(result)
            self._attempt = resumer.leg = None

    async def _read_body(self) -> Body:
        services = self._services
        tenants = services.tenants
        # The parser has checked the number, but allows it more leading zeros than int() does.
        announced_bytes = int(self._headers.get("content-length", "").lstrip("0") or 0)
        raw = await services.uploads.read(self._exchange, self._tenant, announced_bytes, self._vet)
        await services.take_turn(self._tenant, len(raw))
        if len(raw) > SMALL_BODY_BYTES or (self._tenant is not None and is_heavy(raw)):
            self._vet(len(raw))
        while True:
            salt = tenants.cache_salt(self._tenant)
            try:
                body = await services.sizer.read(self._api, raw, salt, self._tenant, self._headers)
            except BadBody as error:
                raise refusal_for(error.outcome, message=str(error)) from None
            if not services.started.is_set():
                await services.started.wait()
            await load_if_unlisted(services, self._tenant, body.model)
            await services.stored.prepare(body, self._tenant, self._exchange.headers)
            if tenants is services.tenants:
                return body
            # The configuration was reloaded meanwhile. Identify again: a removed tenant has no
            # limits.
            tenants, former = services.tenants, self._tenant
            self._tenant = await services.identify(self._exchange, self._headers)
            if (self._tenant, tenants.cache_salt(self._tenant)) == (former, salt):
                return body

    def _vet(self, body_bytes: int) -> None:
        """Spend no time on reading or parsing a costly body that admission is sure to refuse."""
        if not self._api.leased:
            return
        controller, now = self._services.controller, time.monotonic()
        if shortage := controller.refuse_unread(self._tenant, now):
            self._note_quota()
            raise refusal_for(Outcome.RATE_LIMITED, denial=shortage[0], retry_after_s=shortage[1])
        if body_bytes > SMALL_BODY_BYTES and not controller.queue_has_room(
            body_bytes, self._tenant
        ):
            denial, wait_s = controller.queue_fullness(body_bytes), controller.retry_after_s(now)
            raise refusal_for(Outcome.QUEUE_FULL, denial=denial, retry_after_s=wait_s)

    def _submit(self, body: Body, began_at: float) -> Ticket:
        services, now = self._services, time.monotonic()
        services.tenants.annotate(body.request, self._tenant, self._headers, now - began_at)
        ticket = services.controller.submit(body.request, now, work=self._resumer)
        self._ticket = self._responder.ticket = ticket
        services.uploads.release(self._exchange)  # while it waits, the queue's bound covers it
        keep_alive_s = services.settings.sse_keep_alive_s
        if keep_alive_s and body.stream and ticket.outcome is None:
            self._responder.keep_alive(keep_alive_s, self._output_at)
        return ticket

    def _output_at(self) -> float:
        attempt = self._attempt
        return attempt.heard_at if attempt is not None and attempt.committed else -math.inf

    def _note_quota(self) -> None:
        if self._tenant is not None:
            limits = self._services.controller.rate_limits(self._tenant, time.monotonic())
            self._responder.quota_headers = rate_limit_headers(limits)

    def _send(self, body: Body) -> Attempt:
        services, resumer, ticket = self._services, self._resumer, self._ticket
        assert resumer is not None and ticket is not None and ticket.lease is not None
        backend, fallback = ticket.lease.backend, ticket.lease.fallback
        hosted = services.fleet.is_hosted(backend)
        intervals = services.controller.limiter.intervals
        interval = interval_for(services, ticket, body) if intervals.wanted > 1 else None
        metered = self._tenant is not None or interval is not None

        def on_commit() -> None:
            if not fallback:  # whose model may count tokens in another way
                upstream = services.fleet.upstream(backend)
                services.sizer.sample(body, upstream, self._exchange.headers, self._sender)
            resumer.begin(backend, attempt.is_stream)
            body.release()
            services.uploads.release(self._exchange)
            if not (metered or body.wants_usage):
                body.features = None  # kilobytes of text, kept only to be compared with usage

        dialect = self._api.dialect
        priority = None if dialect is Dialect.MESSAGES else self._priority(ticket)
        stored_on = None if hosted else backend.name
        forwarded = body.forward(ticket.model, priority, metered, stored_on, salted=not hosted)
        resumer.keep(backend, forwarded, interval.tokens if interval else 1)
        reader = StreamReader(dialect, ticket.request.sequences, metered and not body.wants_usage)
        attempt = Attempt(services, self._responder, resumer, reader, dialect, on_commit)
        if interval is not None:  # what is kept lacks it, as another backend may not take it
            forwarded = body.forward(ticket.model, priority, True, stored_on, True, interval.tokens)
            attempt.batched = BatchedEvents(interval, reader, intervals)
        self._attempt = resumer.leg = attempt
        # It is kept until the commit, for a retry.
        services.uploads.hold(self._exchange, self._tenant, len(body.raw))
        attempt.start(self._target_for(ticket), self._headers_for(ticket), forwarded, body.raw)
        if self._retries is None:
            budget, now = services.retry_budget, time.monotonic()
            self._retries = RetryPolicy(services.controller, budget, ticket, now)
        return attempt

    async def _continue(self, resumer: Resumer) -> AttemptResult:
        """Go on with an answer that has begun, on the lease that is held now."""
        services, ticket, dialect = self._services, resumer.ticket, self._api.dialect
        for overlap in resumer.overlaps():
            self._attempt = None
            if isinstance(prepared := await resumer.prepare(overlap), AttemptResult):
                return prepared
            body, splice = prepared
            reader = StreamReader(dialect)
            attempt = Attempt(services, self._responder, resumer, reader, dialect, None, splice)
            self._attempt = resumer.leg = attempt
            attempt.start(self._target_for(ticket), self._headers_for(ticket), body, body)
            del prepared, body  # a long prompt's ids, which nothing needs again
            result = await attempt.ended
            if not isinstance(result.unresumable, Diverged):
                break
        return result

    def _priority(self, ticket: Ticket) -> int | None:
        assert ticket.lease is not None and ticket.route is not None
        if ticket.lease.backend.pool not in self._services.settings.priority_pools:
            return None
        return BACKGROUND_PRIORITY * ticket.route.background - ticket.route.priority

    def _target_for(self, ticket: Ticket) -> str:
        """A query may hold the client's key, which no fallback gets."""
        assert ticket.lease is not None
        if self._services.fleet.is_hosted(backend := ticket.lease.backend):
            return hosted_path(backend.name, self._api.path)
        return self._api.path if ticket.lease.fallback else self._target

    def _passed_on(self) -> Headers:
        headers = for_backend(self._exchange.headers, self._request_id)
        return self._spans.pass_on(headers) if self._spans else headers

    def _headers_for(self, ticket: Ticket) -> Headers:
        assert ticket.lease is not None
        headers = self._passed_on()
        if ticket.lease.fallback:
            if self._services.fleet.is_hosted(ticket.lease.backend):
                return for_hosted(headers)
            headers = [field for field in headers if field[0] not in CREDENTIAL_HEADERS]
        # The body of /v1/messages has no field for it.
        if self._api.dialect is Dialect.MESSAGES and (rank := self._priority(ticket)) is not None:
            headers.append((VLLM_PRIORITY, b"%d" % rank))
        return headers

    def _try_again(self, resumer: Resumer, result: AttemptResult) -> bool:
        assert self._retries is not None
        if not resumer.begun:
            committed = self._attempt is not None and self._attempt.committed
            return not committed and self._retry(resumer.ticket, result)
        self._fault = result if result.message else self._fault
        try:
            resumer.after_fault(result, self._retries)
        except NotResumable as error:
            if resumer.ticket.request.streaming:
                self._last_failure += f" It was not resumed, as {error}."
            return False
        return True

    def _break_off(self, result: AttemptResult) -> Outcome:
        """An answer that has begun cannot go on, so its client is told what cut it."""
        if self._attempt is not None and self._attempt.untold_error:
            self._exchange.end(self._attempt.untold_error)
        if self._exchange.replied:
            return result.outcome
        raise refusal_for(self._fault.outcome, message=self._fault.message)

    def _note_failure(self, backend: Backend, result: AttemptResult) -> None:
        if result.unresumable:
            return
        self._last_failure = f"A try on {backend.name} failed: {result.cause or result.message}"
        if result.failure is not None:
            self._services.fleet.report_failure(backend, result.failure)

    def _retry(self, ticket: Ticket, result: AttemptResult) -> bool:
        """Give the lease back and wait for another, if that may help and is allowed."""
        assert self._retries is not None
        cause = result.retry_cause(ticket.request.streaming)
        if cause is None:
            return False
        decision = self._retries.retry(cause, time.monotonic())
        if decision is RetryDecision.QUEUED:
            too_long = cause is RetryCause.TOO_LONG
            self._services.telemetry.retried("longer_context" if too_long else "backend_failed")
        elif decision is RetryDecision.OVER_BUDGET:
            self._services.telemetry.retry_denied()
        return decision is RetryDecision.QUEUED

    def _conclude(self, result: AttemptResult) -> Outcome:
        """Tell the client how its last attempt ended, unless the attempt has done so."""
        if result.reply is not None:
            if result.reply.status == 401 and self._withheld_key:
                raise refusal_for(Outcome.BACKEND_FAILED, message=_NEEDS_POOL_KEY)
            self._responder.whole(*result.reply)
        elif not self._exchange.replied:
            raise refusal_for(result.outcome, message=result.message)
        return result.outcome

    def _interrupted(self) -> Outcome:
        attempt = self._attempt
        if attempt is not None and self._exchange.replied and attempt.result is not None:
            return attempt.result.outcome
        if attempt is not None and attempt.told_everything:
            return Outcome.COMPLETED
        if self._exchange.gone:
            return Outcome.CLIENT_STALLED if self._exchange.stalled else Outcome.CANCELLED
        self._refuse(refusal_for(Outcome.SHUTTING_DOWN))
        return Outcome.SHUTTING_DOWN

    def _refuse(self, refusal: Refusal) -> None:
        if self._exchange.replied:
            return
        self._refusal = refusal.with_traceback(None)  # which would refer to this
        resumer = self._resumer
        if resumer is not None and resumer.begun and resumer.kept is not None:
            resumer.kept.transcript.catch_up()
            self._responder.refuse(refusal, resumer.kept.transcript.events)
        elif self._attempt is not None and self._attempt.committed:
            self._attempt.break_off(refusal)
        else:
            self._responder.refuse(refusal)

    def _release(self, outcome: Outcome, detail: str) -> None:
        services = self._services
        ticket, attempt = self._ticket, self._attempt
        if attempt is not None:
            attempt.close()
        if self._resumer is not None:
            self._resumer.close()
        self._responder.stop_keep_alive()
        services.uploads.release(self._exchange)
        services.close_request(self._exchange)
        status, spans = self._exchange.status or CLIENT_LEFT, self._spans
        traceparent = spans.traceparent if spans else self._headers.get("traceparent")
        request = self._request_id, status, self._exchange.address, traceparent
        if ticket is None:
            path, detail = self._api.path, self._last_failure or detail
            services.telemetry.record_unadmitted(
                outcome, *request, path, self._tenant, detail, self._refusal
            )
        else:
            if ticket.outcome is None:
                services.controller.finish(ticket, outcome, time.monotonic(), self._usage)
                services.driver.wake()
            services.telemetry.record(ticket, *request, self._last_failure, self._refusal)
        if spans:
            spans.end(outcome, status, self._request_id, self._tenant, ticket, self._usage)

    @property
    def _withheld_key(self) -> bool:
        passed = dict(self._exchange.headers)
        return "authorization" in self._headers and b"authorization" not in passed

    @property
    def _usage(self) -> Usage:
        return self._attempt.usage if self._attempt is not None else Usage()

    @property
    def _target(self) -> str:
        query = self._exchange.query
        return f"{self._api.path}?{query.decode('latin-1')}" if query else self._api.path

    @property
    def _sender(self) -> str | None:
        return self._tenant or self._exchange.address
