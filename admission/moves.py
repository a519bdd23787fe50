"""Puts a running request back in a queue: for a retry, to go on elsewhere, or for a pause."""

from collections.abc import Callable
from dataclasses import dataclass

from admission.job import Job
from admission.leases import Leases, held
from admission.ledger.ledger import Ledger
from admission.ledger.reservation import Reservation
from admission.placement import cost
from admission.pools.registry import BackendRegistry
from admission.request import Ticket
from admission.routing.fallback import Fallbacks
from admission.routing.intake import Intake
from admission.routing.reroute import Destination, Rerouter


@dataclass(frozen=True, slots=True)
class Moves:
    """Each returns False and changes nothing if the request has nowhere to go."""

    _registry: BackendRegistry
    _intake: Intake
    _rerouter: Rerouter
    _fallbacks: Fallbacks
    _leases: Leases
    _announce: Callable[[Ticket], None]  # that it waits again

    def retry(self, ticket: Ticket, now: float, longer_context: bool) -> bool:
        if not ticket.running:
            return False
        job, (backend, reservation) = self._intake.jobs[ticket], held(ticket, now)
        if (destination := self._next_try(job, backend, longer_context)) is None:
            return False
        self._leases.release(job, backend, reservation, 0.0, 0)
        ticket.retry(now)
        self._announce(ticket)
        self._rerouter.send(job, destination, now)
        return True

    def _next_try(self, job: Job, failed: Ledger, longer_context: bool) -> Destination | None:
        destination = self._rerouter.next_try(job, failed, longer_context)
        if destination is not None or longer_context or job.pool not in self._registry.pools:
            return destination
        avoid = job.constraints.avoid | {failed.name}
        if not self._fallbacks.has_backend(job, avoid):
            return None
        return job.pool, job.constraints._replace(avoid=avoid)

    def move(
        self, ticket: Ticket, now: float, delivered_tokens: int, avoid: frozenset[str]
    ) -> bool:
        if not ticket.running or ticket.request.backend is not None:
            return False
        job, (backend, _) = self._intake.jobs[ticket], held(ticket, now)
        if delivered_tokens:
            pools = self._fallbacks.with_same_model(job)
            destination = self._rerouter.next_leg(job, backend, avoid, pools)
        else:
            destination = self._next_try(job, backend, False)
        if destination is not None:
            self._interrupt(job, destination, delivered_tokens, now, paused=False)
        return destination is not None

    def pause_for_others(self, reservation: Reservation, now: float) -> bool:
        ticket = reservation.ticket
        job, (backend, _) = self._intake.jobs[ticket], held(ticket, now)
        if job.pool not in self._registry.pools or ticket.work is None:
            return False
        if (delivered_tokens := ticket.work.pause()) is None:
            return False
        destination = job.pool, job.constraints
        if delivered_tokens:
            avoid = job.constraints.avoid
            destination = self._rerouter.next_leg(job, backend, avoid, []) or destination
        self._interrupt(job, destination, delivered_tokens, now, paused=True)
        return True

    def _interrupt(
        self, job: Job, to: Destination, delivered_tokens: int, now: float, *, paused: bool
    ) -> None:
        ticket = job.ticket
        backend, reservation = held(ticket, now)
        tokens = max(delivered_tokens - ticket.carried_tokens, 0)
        spent_s = cost.gpu_seconds(reservation, backend, tokens) if tokens else 0.0
        charged_s = cost.charged_gpu_seconds(reservation, backend, tokens) if tokens else 0.0
        job.interrupt(charged_s, reservation)
        self._leases.release(job, backend, reservation, spent_s, tokens)
        ticket.interrupt(delivered_tokens, now, paused=paused)
        self._announce(ticket)
        self._rerouter.send(job, to, now)
