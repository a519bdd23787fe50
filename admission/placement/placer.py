"""Finds the best backend whose gates let a job start, and caches what the gates said."""

from random import Random

from admission.denial import KEPT_FOR_OTHERS, Denial
from admission.job import Job
from admission.ledger.ledger import Ledger
from admission.ledger.reservation import Reservation
from admission.placement import gates
from admission.placement.cost import estimate_now
from admission.placement.scoring import ranked
from admission.pools.pool import PoolState

# Gates open as time passes, with no event to say so. They are checked again within these times.
FASTEST_RECHECK_S = 0.002
SLOWEST_RECHECK_S = 0.25
# With only background work for this long, a backend keeps no room and no TPOT for other routes.
# Sooner, a trickle of their requests would pause the same work again and again.
_IDLE_AFTER_S = 10.0
# With one replica there is no other to keep clear, so a long background prompt must run some time.
_LONGEST_BLOCKED_S = 60.0


def closed(backend: Ledger, now: float) -> Denial | None:
    """`gates.check_capacity`, made cheap to ask again."""
    if now < backend.denials.recheck_at:
        return backend.denials.closed
    backend.advance(now)
    denial = gates.check_capacity(backend, now)
    wait_s = backend.decode_step_s() / 2
    if denial is not None and denial.gate is gates.SLOTS:
        wait_s = SLOWEST_RECHECK_S  # a release clears the cache, and slow start can wait
    wait_s = wait_s if wait_s > FASTEST_RECHECK_S else FASTEST_RECHECK_S
    backend.denials.set_closed(denial, now + wait_s)
    return denial


class _Asker:
    """Under which name the backends keep their denials of a job.

    In a large pool the heads of the queue change with every event, so a backend seldom meets the
    same request twice. There a denial stands for all that are alike and of no smaller a size,
    and a backend is asked a few times for each change in its load, however many requests pass by.
    """

    __slots__ = ("_job", "_kind", "_size", "_tenants", "is_kind")

    def __init__(self, job: Job, pool: PoolState, now: float) -> None:
        self._job, self._tenants = job, pool.tenants
        self._kind: object = None
        self._size = 0
        ticket = job.ticket
        self.is_kind = pool.whole.many and not (ticket.interrupted or job.route.background)
        if self.is_kind:
            # All that the gates ask of a request, but for its size. `lengths` is of one route.
            self._kind = (
                job.lengths,
                job.pool,
                ticket.model,
                ticket.request.sequences,
                ticket.slo.ttft_s,
                ticket.slo.tpot_s,
                ticket.slo.itl_s,
                ticket.late,
                job.past_halfway(now),
            )
            self._size = job.size

    def denied_by(self, backend: Ledger, now: float) -> Denial | None:
        return backend.denials.get(self._name_at(backend), self._size, now)

    def remember(
        self, denial: Denial, reservation: Reservation, backend: Ledger, now: float
    ) -> None:
        if denial.gate is gates.TTFT:
            return  # it no longer applies once the job is late
        wait_s = denial.gate.reused_for_steps * backend.decode_step_s()
        if denial.gate is gates.TPOT:  # the slack that a large prompt lacks takes time to build
            wait_s += reservation.prefill_s / 3
        backend.denials.put(self._name_at(backend), self._size, denial, now + wait_s)

    def _name_at(self, backend: Ledger) -> object:
        job = self._job
        if not self.is_kind or backend is job.preferred or backend is job.session_home:
            return job.ticket
        if job.quota is not None and backend.holdings.is_over_share(job.quota, self._tenants):
            return self._kind, job.quota
        return self._kind


def place(
    job: Job, backends: list[Ledger], pool: PoolState, random: Random, now: float
) -> tuple[Ledger, Reservation] | Denial:
    """The best of these backends that can take the job, or what denied it on the best one."""
    ticket = job.ticket
    asker = _Asker(job, pool, now)
    if (denial := asker.denied_by(backends[0], now)) and all(
        asker.denied_by(backend, now) for backend in backends
    ):
        return denial

    background = job.route.background
    # A pool that is only a fallback has no requests of its own to keep room for.
    guest = pool.name != job.pool and bool(pool.owner_routes or pool.name in job.route.borrow)
    impatient = not (background or guest) and (ticket.interrupted or job.past_halfway(now))
    last_chance = impatient and not pool.demand.fills_pool(now)
    first: Denial | None = None
    of_kind: Denial | None = None
    for backend in ranked(job, backends, random, now):
        denial = closed(backend, now)
        if denial is None and (denial := asker.denied_by(backend, now)) and asker.is_kind:
            of_kind = of_kind or denial  # which must not hide that this one is out of time
            continue
        if denial is None:
            reservation = estimate_now(job, backend, now)
            best_effort, may_block, fills = background or guest, impatient, False
            if background:
                may_block, fills = _as_background(job, backend, pool, now)
                best_effort = not fills or now - backend.foreground_at(now) < _IDLE_AFTER_S
            denial = gates.check_request(
                gates.Proposal(
                    job,
                    reservation,
                    backend,
                    pool,
                    random,
                    now,
                    best_effort,
                    may_block,
                    last_chance,
                    fills,
                )
            )
            if denial is None:
                return backend, reservation
            asker.remember(denial, reservation, backend, now)
        if first is None or first.gate is gates.TTFT:
            first = denial
    return first or of_kind or KEPT_FOR_OTHERS


def _as_background(job: Job, backend: Ledger, pool: PoolState, now: float) -> tuple[bool, bool]:
    """Whether its prefill may block the backend, and whether it may fill it.

    It may do either if it can be paused, which another gateway's requests could not ask for.
    """
    work = job.ticket.work
    if work is None or (backend.cluster is not None and backend.cluster.fraction < 1):
        return len(pool.usable) == 1 and now - job.ticket.arrived_at > _LONGEST_BLOCKED_S, False
    return True, job.route.fills_idle and work.stays_pausable(backend)


def could_be_on_time(job: Job, backends: list[Ledger], now: float) -> bool:
    """Whether any could meet the TTFT target, capacity aside. Waiting cannot make a False True."""
    nearest = sorted(backends, key=lambda backend: backend.prefill.owed_s)
    if job.preferred is not None and job.preferred.usable:
        nearest.append(job.preferred)
    return any(gates.ttft_overrun(b, estimate_now(job, b, now), now) is None for b in nearest)
