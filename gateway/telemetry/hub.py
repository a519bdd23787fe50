"""Where the rest of the gateway reports what happened.

These calls are on the request path, so they only count and append. Metrics, percentiles and the
diagnosis are worked out when somebody asks, or once a step.
"""

import asyncio
import logging
import time
from collections.abc import Sequence
from dataclasses import replace
from datetime import UTC, datetime
from typing import Literal

from admission import reporting
from admission.controller import Controller
from admission.denial import QUOTA
from admission.request import Outcome, Ticket
from admission.status import NoticeKind
from backends.protocol.errors import Refusal
from gateway.telemetry.access_log import AccessLog
from gateway.telemetry.decisions import Decision, decision_for, new_decision
from gateway.telemetry.history import STEP_S, History, RouteNow
from gateway.telemetry.logs import EXIT_FLUSH_S, STDOUT, encodable, writer_for
from gateway.telemetry.recent import Decisions
from gateway.telemetry.status import Reloads
from gateway.telemetry.tally import NO_ROUTE, Counts, Tally
from gateway.telemetry.trace_writer import Recorder

log = logging.getLogger(__name__)

# Timing every gap would add a clock read and a bucket search to each token. Two streams a second
# of each route, with 200 tokens each, still put thousands of gaps into a window.
GAP_SAMPLE_INTERVAL_S = 0.5

RetryReason = Literal["backend_failed", "longer_context"]


class Telemetry:
    def __init__(self, controller: Controller, access_log: bool = True) -> None:
        self.access_log = access_log
        self.recorder: Recorder | None = None
        self.demo_phase: str | None = None  # set by `weir demo`, whose replicas are simulated
        self.started_at = datetime.now(UTC)
        self.tally = Tally()
        self.history = History(self.tally, time.monotonic())
        self.decisions = Decisions()
        self.retries: dict[RetryReason, int] = {"backend_failed": 0, "longer_context": 0}
        self.retries_denied = 0
        self.reloads = Reloads(loaded_at=self.started_at)
        self._controller = controller
        self._notices_logged: set[tuple[NoticeKind, str]] = set()
        self._access_writer = writer_for(STDOUT)
        self._access = AccessLog(self._access_writer)
        self._timer: asyncio.TimerHandle | None = None

    def start(self) -> None:
        self._timer = asyncio.get_running_loop().call_later(STEP_S, self._on_timer)

    async def close(self) -> None:
        if self._timer is not None:
            self._timer.cancel()
        self._access.end()
        await asyncio.to_thread(self._access_writer.flush, EXIT_FLUSH_S)

    def record(
        self,
        ticket: Ticket,
        request_id: str,
        status: int,
        client: str | None = None,
        traceparent: str | None = None,
        detail: str = "",
        refusal: Refusal | None = None,
    ) -> None:
        """Report a request whose ticket has ended. `detail` follows admission's explanation."""
        decision = decision_for(ticket, request_id, status, client, traceparent, detail)
        self.tally.routes[decision.route or NO_ROUTE].add_details(ticket)
        if decision.served_pool is not None:
            self.tally.pools[decision.served_pool].add_timings(ticket)
        self._publish(decision, ticket, refusal, detail)
        if self.recorder is not None:
            self.recorder.record(ticket)

    def record_unadmitted(
        self,
        outcome: Outcome,
        request_id: str,
        status: int,
        client: str | None,
        traceparent: str | None,
        path: str,
        tenant: str | None = None,
        detail: str = "",
        refusal: Refusal | None = None,
    ) -> None:
        """Report a request that had no ticket: it was refused first, or it needs no GPU."""
        explanation = detail or f"Answered {status} without going through admission."
        decision = new_decision(
            outcome, request_id, status, client, traceparent, path, tenant, explanation
        )
        self._publish(decision, None, refusal, detail)

    def samples_gaps(self, ticket: Ticket) -> bool:
        """Whether the stream that is starting should report its token gaps."""
        now = time.monotonic()
        route = self.tally.routes[ticket.route.name if ticket.route else NO_ROUTE]
        if now < route.next_gap_sample_at:
            return False
        route.next_gap_sample_at = now + GAP_SAMPLE_INTERVAL_S
        return True

    def token_gap(self, ticket: Ticket, gap_s: float) -> None:
        if ticket.route is not None:
            self.tally.routes[ticket.route.name].token_gap.add(gap_s)

    def try_failed(self, pool: str) -> None:
        self.tally.pools[pool].failed_tries += 1
        self.history.gathering.failed_tries[pool] += 1

    def retried(self, reason: RetryReason) -> None:
        self.retries[reason] += 1

    def retry_denied(self) -> None:
        self.retries_denied += 1

    def reloaded(self, error: str | None, needs_restart: Sequence[str] = ()) -> None:
        now = datetime.now(UTC)
        before = self.reloads
        if error is None:
            applied = before.applied_total + 1
            self.reloads = Reloads(now, applied, before.refused_total, now, None, (*needs_restart,))
        else:
            refused = before.refused_total + 1
            self.reloads = replace(
                before, refused_total=refused, attempted_at=now, error=encodable(error)
            )

    def step(self, now: float) -> None:
        """Add a point to the history, and log the notices that have appeared."""
        self._access.write_totals()
        self.tally.follow(self._controller.policy)
        targets = {route.name: route.slo for route in self._controller.policy.routes}
        routes = {
            each.name: RouteNow(each.waiting + each.running, each.oldest_wait_s, targets[each.name])
            for each in reporting.route_statuses(self._controller, now)
        }
        tenants = reporting.tenant_statuses(self._controller)
        unfinished = {tenant.name: tenant.waiting + tenant.running for tenant in tenants}
        self.history.step(now, time.time(), routes, unfinished)
        notices = reporting.notices(self._controller, now)
        for notice in notices:
            if (notice.kind, notice.subject) not in self._notices_logged:
                log.warning(notice.message, extra={"notice": notice.kind, "about": notice.subject})
        self._notices_logged = {(notice.kind, notice.subject) for notice in notices}

    def _on_timer(self) -> None:
        self.start()
        self.step(time.monotonic())

    def _publish(
        self, decision: Decision, ticket: Ticket | None, refusal: Refusal | None, detail: str
    ) -> None:
        denial = ticket.denial if ticket is not None else None
        if refusal is not None:
            denial = denial or refusal.denial
            decision.note_refusal(denial, refusal.retry_after_s)
        tally = self.tally
        groups: list[Counts] = [tally.total, tally.routes[decision.route or NO_ROUTE]]
        if pool := decision.served_pool or decision.pool:
            groups.append(tally.pools[pool])
        # Behind a trusted edge a header names the tenant, and no label may come from a header.
        if decision.tenant is not None and decision.tenant in self._controller.policy.tenants:
            groups.append(tenant := tally.tenants[decision.tenant])
            tenant.over_quota += decision.gate == QUOTA.name
            if ticket is not None:
                tenant.add_charge(ticket)
        in_target = decision.is_in_target
        for counts in groups:
            counts.outcomes[decision.outcome] += 1
            counts.in_target += in_target
            counts.abandoned += decision.abandoned
        self.history.gathering.add(decision, denial, ticket, detail)
        self.decisions.add(decision)
        if self.access_log:
            self._access.write(decision)
