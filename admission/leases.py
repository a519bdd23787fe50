"""Gives a lease back: what its ledger frees, what is learned from it, and what it is charged."""

from typing import cast

from admission.job import Job
from admission.ledger.ledger import Ledger
from admission.ledger.reservation import Reservation
from admission.loop_lag import OverloadLimiter
from admission.placement import cost
from admission.pools.registry import BackendRegistry
from admission.request import Charge, Outcome, Ticket, Usage


class Leases:
    def __init__(self, registry: BackendRegistry, limiter: OverloadLimiter) -> None:
        self._registry = registry
        self._limiter = limiter

    def settle(self, job: Job, outcome: Outcome, usage: Usage, now: float) -> Charge:
        """Release a lease and learn from it."""
        ticket = job.ticket
        backend, reservation = held(ticket, now)
        reconciler = self._registry.reconcilers[backend]
        carried_tokens, own_usage = ticket.carried_tokens, usage
        if usage.output_tokens is not None:
            carried_tokens = min(carried_tokens, usage.output_tokens)
            own_usage = usage._replace(output_tokens=usage.output_tokens - carried_tokens)
        own_tokens = reconciler.ended(reservation, own_usage, now)
        ticket.output_tokens = carried_tokens + own_tokens
        tokens = ticket.output_tokens / reservation.sequences
        if ticket.request.max_tokens and tokens > ticket.request.max_tokens:
            tokens = float(ticket.request.max_tokens)
        completed = outcome is Outcome.COMPLETED
        worked = completed or outcome in (Outcome.CANCELLED, Outcome.CLIENT_STALLED)
        if worked and reservation.max_tokens > 1 and tokens > 0:
            capped = tokens >= 0.95 * (carried_tokens + reservation.max_tokens)
            job.lengths.record(tokens, ended=completed and not capped, completed=completed)
            job.route_state.refit(job.lengths, self._registry.backends.values(), now)
        if completed and not ticket.interrupted:
            reconciler.sampler.completed(reservation, tokens, now)
        if pool := self._registry.pools.get(job.pool):
            pool.note_end(job, outcome, tokens, now)
        cost_s = cost.gpu_seconds(reservation, backend, tokens - carried_tokens) if worked else 0.0
        gpu_s = job.spent_s
        if worked or own_tokens:
            gpu_s += cost.charged_gpu_seconds(reservation, backend, tokens - carried_tokens)
        self.release(job, backend, reservation, cost_s, own_tokens)
        if not worked and not ticket.output_tokens:
            return Charge()
        prompt_tokens = usage.prompt_tokens or ticket.request.prompt_tokens
        cached_tokens = usage.cached_tokens and min(usage.cached_tokens, prompt_tokens)
        generates = ticket.request.max_tokens != 0
        estimated = not usage.prompt_tokens or (generates and usage.output_tokens is None)
        return Charge(prompt_tokens, cached_tokens, ticket.output_tokens, gpu_s, estimated)

    def release(
        self, job: Job, backend: Ledger, reservation: Reservation, cost_s: float, tokens: int
    ) -> None:
        ticket, pools = job.ticket, self._registry.pools
        backend.release(reservation, tokens)
        job.count(waiting=1, running=-1)
        self._limiter.stopped()
        if ticket.lease is not None and (pool := pools.get(job.pool)):
            pool.queue.settle(job, cost_s - ticket.lease.cost_s)
        if backend.leaving:
            self._registry.drop_if_gone(backend)
        else:
            self._registry.look_first_at(backend)


def held(ticket: Ticket, now: float) -> tuple[Ledger, Reservation]:
    """A running ticket's ledger, brought up to date, and its entry there."""
    assert ticket.lease is not None
    backend = cast(Ledger, ticket.lease.backend)
    backend.advance(now)
    return backend, backend.reservations[ticket]
