"""The record of one ended request: a line of the access log, and a row of recent decisions."""

import math
from datetime import UTC, datetime
from typing import Annotated

import msgspec

from admission.denial import Denial
from admission.request import Outcome, Ticket
from gateway.telemetry.logs import encodable
from gateway.telemetry.sentences import describe, shortened_wait_s

FAILURES = frozenset({Outcome.BACKEND_FAILED, Outcome.BACKEND_TIMEOUT, Outcome.NO_BACKEND})
MAX_CLIENT_TEXT = 200  # characters of an id, path or model name; a traceparent has 55
MAX_EXPLANATION = 600


class Decision(msgspec.Struct, omit_defaults=True, gc=False):
    """Holds copies of plain values, so that keeping it keeps no prompt, key or connection."""

    time: Annotated[datetime, msgspec.Meta(tz=True)]
    request_id: str
    status: int
    outcome: Outcome
    path: str
    explanation: str
    client: str | None = None
    traceparent: str | None = None
    tenant: str | None = None
    model: str | None = None
    route: str | None = None
    pool: str | None = None
    backend: str | None = None
    served_pool: str | None = None  # the backend's, which a borrower does not wait in
    served_model: str | None = None  # with any alias resolved
    in_target: bool | None = None  # for completed requests
    abandoned: bool = False
    late: bool = False
    borrowed: bool = False
    fallback: bool = False
    attempts: int = 0
    resumes: int = 0
    pauses: int = 0
    prompt_tokens: int | None = None
    cached_tokens: int | None = None
    output_tokens: int | None = None
    estimated: bool = False  # the backend did not count the prompt, or the output
    estimated_prompt_tokens: int | None = None  # what it was routed by, if the backend counted
    gpu_seconds: float | None = None  # only of a request that is charged for
    queue_ms: float | None = None
    ttft_ms: float | None = None
    predicted_ttft_ms: float | None = None
    tpot_ms: float | None = None
    duration_ms: float | None = None
    retry_after_ms: float | None = None
    max_wait_ms: float | None = None  # if the client shortened it
    gate: str | None = None
    setting: str | None = None  # whose value `gate_limit` is
    gate_needed: float | None = None
    gate_limit: float | None = None
    would: str | None = None
    merged_requests: int = 0  # on a line that totals those whose own lines were dropped
    log_id: str | None = None  # new at each start
    log_line: int | None = None

    def note_denial(self, denial: Denial | None) -> None:
        if denial is not None:
            self.gate = denial.gate.name
            self.setting = denial.reason.name if denial.reason.is_setting else None
            self.gate_needed, self.gate_limit = float(denial.needed), float(denial.limit)

    def note_refusal(self, denial: Denial | None, retry_after_s: float | None) -> None:
        self.note_denial(denial)
        self.retry_after_ms = _ms(retry_after_s)

    @property
    def is_in_target(self) -> bool:
        """A call that needs no GPU has no target to miss."""
        return self.outcome is Outcome.COMPLETED and self.in_target is not False

    @property
    def is_problem(self) -> bool:
        return self.would is not None or not self.is_in_target


def new_decision(
    outcome: Outcome,
    request_id: str,
    status: int,
    client: str | None,
    traceparent: str | None,
    path: str,
    tenant: str | None,
    explanation: str,
) -> Decision:
    return Decision(
        datetime.now(UTC),
        _clip(request_id),
        status,
        outcome,
        _clip(path),
        encodable(explanation[:MAX_EXPLANATION]),
        client,
        traceparent and _clip(traceparent),
        tenant and _clip(tenant),
    )


def decision_for(
    ticket: Ticket,
    request_id: str,
    status: int,
    client: str | None,
    traceparent: str | None,
    detail: str = "",
) -> Decision:
    request = ticket.request
    outcome = ticket.outcome
    assert outcome is not None and ticket.ended_at is not None, "the ticket has not ended"
    sentence = f"{describe(ticket)} {detail}".rstrip()
    decision = new_decision(
        outcome, request_id, status, client, traceparent, request.path, request.tenant, sentence
    )
    decision.model = request.model and _clip(request.model)
    decision.route = ticket.route.name if ticket.route else None
    decision.pool = ticket.pool
    decision.prompt_tokens, decision.estimated = request.prompt_tokens, True
    decision.abandoned = outcome is Outcome.CANCELLED and _was_kept_waiting(ticket)
    decision.max_wait_ms = _ms(shortened_wait_s(ticket))
    decision.queue_ms = _ms(ticket.queue_s)
    decision.duration_ms = _ms(ticket.ended_at - ticket.arrived_at)
    decision.would = ticket.would
    if outcome is Outcome.COMPLETED:
        decision.in_target = ticket.in_target
    decision.note_denial(ticket.denial)
    decision.resumes, decision.pauses = ticket.resumes, ticket.pauses
    decision.ttft_ms = _ms(ticket.ttft_s)
    if ticket.model and (ticket.lease or ticket.charge.prompt_tokens):
        decision.served_model = _clip(ticket.model)
    if (lease := ticket.lease) is not None:
        decision.backend, decision.served_pool = lease.backend.name, lease.backend.pool
        decision.late = bool(ticket.late)
        decision.borrowed, decision.fallback = lease.borrowed, lease.fallback
        decision.attempts = ticket.attempts
        decision.output_tokens = ticket.output_tokens
        decision.predicted_ttft_ms = _ms(lease.predicted_ttft_s)
        decision.tpot_ms = _ms(ticket.tpot_s)
    if (charge := ticket.charge).prompt_tokens:
        decision.prompt_tokens, decision.output_tokens = charge.prompt_tokens, charge.output_tokens
        decision.cached_tokens, decision.estimated = charge.cached_tokens, charge.estimated
        decision.gpu_seconds = (float(charge.gpu_s) * 1e6 + 0.5) // 1 / 1e6
        if charge.prompt_tokens != request.prompt_tokens:
            decision.estimated_prompt_tokens = request.prompt_tokens
    return decision


def _was_kept_waiting(ticket: Ticket) -> bool:
    """It had no output, had it too late, or spent most of its time in the queue.

    A client that leaves an answer which began in good time has only read enough.
    """
    assert ticket.ended_at is not None
    if ticket.ttft_s is None or ticket.ttft_s > (ticket.slo.ttft_s or math.inf):
        return True
    return ticket.queue_s > (ticket.ended_at - ticket.arrived_at) / 2


def _clip(text: str) -> str:
    return encodable(text[:MAX_CLIENT_TEXT])


def _ms(seconds: float | None) -> float | None:
    """To a tenth. `round` with digits costs several times as much."""
    return None if seconds is None else (seconds * 10_000 + 0.5) // 1 / 10
