"""One round of the scheduler: waiting requests take their turns, until nothing more can start."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from random import Random

from admission.denial import (
    FOR_LARGE_REQUEST,
    KEPT_FOR_OTHERS,
    ROUTE_CONCURRENCY,
    ROUTE_LIMIT,
    YIELDED,
    Denial,
    Gate,
)
from admission.job import Job, Urgency
from admission.ledger.ledger import Ledger
from admission.ledger.reservation import Reservation
from admission.loop_lag import OverloadLimiter
from admission.placement import gates, placer
from admission.placement.backfill import Backfill
from admission.policy import Order
from admission.pools.candidates import FEW, including
from admission.pools.pool import PoolState
from admission.queueing.fair_queue import RouteQueue, Turn
from admission.scheduling.turns import Turns

# After this many turns that could not start, a subqueue gets one try, so no round walks it all.
_MOST_SKIPPED = 24
# A lower limit for those that a gate denied, since each costs a KV forecast.
_MOST_DENIED = 6
# A request that needs this part of a backend's slots or KV cache waits for many answers to end.
_BULKY = 0.25
_FOR_ROOM = (gates.SLOTS, gates.KV)


@dataclass(frozen=True, slots=True)
class Scheduler:
    """The scheduling loop. The controller supplies `grant` and `demote`."""

    random: Random
    limiter: OverloadLimiter
    grant: Callable[[Turn, Ledger, Reservation, float], None]
    demote: Callable[[Job, float], None]

    def start_at_once(self, turn: Turn, pool: PoolState, now: float) -> bool:
        """The fast path, for an arrival with nobody ahead of it."""
        job = turn.job
        backends = pool.candidates(job.constraints).some(self.random) if job.any_backend else []
        if job.preferred is not None and job.preferred.pool == pool.name and job.preferred.usable:
            backends = including(backends, job.preferred)
        denial = self.limit(job)
        if job.ticket.late and denial is None and pool.must_yield(job, now):
            denial = KEPT_FOR_OTHERS
        if denial is None and backends:
            placed = placer.place(job, backends, pool, self.random, now)
            if not isinstance(placed, Denial):
                self.grant(turn, placed[0], placed[1], now)
                return True
            denial = placed
        job.ticket.held_by(job.ticket.denial or denial or pool.denial)
        return False

    def limit(self, job: Job) -> Denial | None:
        """What holds back its whole route, on any backend."""
        limit = job.route.max_concurrency
        if limit is not None and job.route_state.running >= limit:
            offered = job.route_state.running + job.route_state.waiting
            return Denial(ROUTE_LIMIT, offered, limit, ROUTE_CONCURRENCY)
        return self.limiter.try_start()

    def run(self, pools: Mapping[str, PoolState], now: float, *, queue_changed: bool) -> float:
        """Serve every queue. Returns when a gate might open with no event to say so.

        A pool's own routes go first, then those that borrow, then background work. The later ones
        get only the backends that nobody before them wanted.
        """
        busy = [pool for pool in pools.values() if pool.queue.waiting]
        if denial := self.limiter.try_start():
            for pool in busy:
                pool.stopped_by(denial)
            return math.inf
        seen: dict[PoolState, list[Ledger]] = {}
        spare: dict[PoolState, list[Ledger]] = {}

        def serve(waiting: PoolState, serving: PoolState, queues: list[RouteQueue]) -> None:
            if serving not in seen:
                seen[serving] = serving.for_round(now, queue_changed=queue_changed)
                spare[serving] = _open(serving, seen[serving], now)
            if spare[serving]:
                spare[serving] = _Round(self, waiting, serving, spare[serving], queues, now).run()

        for background in (False, True):
            kinds = [(pool, pool.queue.of_kind(background=background)) for pool in busy]
            for pool, queues in kinds:
                if queues:
                    serve(pool, pool, queues)
            for pool, queues in kinds:
                for name in dict.fromkeys([name for q in queues for name in q.route.borrow]):
                    if name in pools and name != pool.name:
                        serve(pool, pools[name], [q for q in queues if name in q.route.borrow])
        return min([_recheck_at(pool, seen[pool], now) for pool in seen], default=math.inf)


class _Hold:
    """A backend kept clear for a request that is next in line and too large to start yet."""

    def __init__(self, backend: Ledger, turn: Turn, gate: Gate, over_share: bool) -> None:
        self.backend = backend
        self._over_share = over_share  # so it can keep the backend only from its own tenant
        self._turn, self._gate = turn, gate
        self._backfill: Backfill | None = None

    def backfill(self, now: float) -> Backfill:
        if self._backfill is None:
            self._backfill = Backfill(self._turn.job, self.backend, self._gate, now)
        return self._backfill

    def keep_from(self, other: Turn, now: float) -> bool:
        """Keep the backend from this turn, if it may. Its route pays for that from now on."""
        job, flow = self._turn.job, self._turn.flow
        if other.job is job or (self._over_share and other.job.quota is not job.quota):
            return False
        outranks = job.route.priority > other.job.route.priority and not other.owed
        outranks = outranks or (job.ticket.interrupted and not other.job.ticket.interrupted)
        is_due = self._turn.earned or job.under_way
        on_credit = not outranks and is_due and job.may_use_credit(now)
        behind = other.flow.virtual_time_s - flow.virtual_time_s > job.cost_s / flow.weight
        if not (outranks or on_credit or behind) or not self.backfill(now).delayed_by(other.job):
            return False
        if on_credit:
            job.start_holding(now)
        return True


class _Round:
    """Starts requests that wait in one pool on open backends, its own or a lender's."""

    def __init__(
        self,
        scheduler: Scheduler,
        waiting: PoolState,
        serving: PoolState,
        backends: list[Ledger],
        queues: list[RouteQueue],
        now: float,
    ) -> None:
        self._scheduler = scheduler
        self._waiting = waiting
        self._serving = serving
        self._backends = backends
        self._now = now
        self._turns = Turns(waiting.queue, queues, backends)
        self._wanted: set[Ledger] = set()
        self._awaited: set[Ledger] = set()  # by requests that are still on time
        self._holds: list[_Hold] = []
        self._kept_for = KEPT_FOR_OTHERS  # what those who are kept from a backend are told
        self._skips = self._denials = 0

    def run(self) -> list[Ledger]:
        """Returns the backends that are still open and that nobody wanted."""
        while self._backends and (turn := self._turns.next(self._now)):
            self._offer(turn)
        self._turns.end()
        return [backend for backend in self._backends if backend not in self._wanted]

    def _offer(self, turn: Turn) -> None:
        job = turn.job
        if limit := self._scheduler.limit(job):
            job.held_by(limit)
            self._turns.skip_route(turn)
            return
        eligible = self._eligible(turn)
        backends = self._not_held(turn, eligible)
        if not backends:
            if eligible:
                job.held_by(self._kept_for)
            self._skip(turn, self._turns.skip_flow)
            return
        placed = placer.place(job, backends, self._serving, self._scheduler.random, self._now)
        if not isinstance(placed, Denial):
            self._start(turn, *placed)
        elif placed.gate is gates.TTFT:
            self._too_slow(turn, backends, placed)
        else:
            self._denied(turn, backends, placed)

    def _eligible(self, turn: Turn) -> list[Ledger]:
        job = turn.job
        if turn.flow_queue is not None and isinstance(
            preferred := turn.flow_queue.subqueue.to, Ledger
        ):
            return [preferred] if preferred in self._backends else []
        constraints = job.constraints
        if self._waiting is not self._serving and not constraints.avoid:
            tokens = job.ticket.request.context_tokens
            constraints = constraints._replace(
                min_context=min(constraints.min_context or tokens, tokens)
            )
        elif len(self._serving.candidates(constraints).all) == len(self._serving.usable):
            return self._backends
        return [backend for backend in self._backends if constraints.met_by(backend)]

    def _not_held(self, turn: Turn, backends: list[Ledger]) -> list[Ledger]:
        job = turn.job
        if job.ticket.late and not turn.oldest and self._waiting.must_yield(job, self._now):
            return []
        if not (self._holds or self._awaited):
            return backends
        held = {hold.backend for hold in self._holds if hold.keep_from(turn, self._now)}
        if (
            job.urgency is Urgency.LATE
            and not turn.earned
            and self._serving.demand.fills_pool(self._now)
        ):
            held |= self._awaited
        return [backend for backend in backends if backend not in held]

    def _start(self, turn: Turn, backend: Ledger, reservation: Reservation) -> None:
        self._scheduler.grant(turn, backend, reservation, self._now)
        if denial := placer.closed(backend, self._now):
            self._backends.remove(backend)
            if not self._backends:
                self._serving.stopped_by(denial)

    def _denied(self, turn: Turn, backends: list[Ledger], denial: Denial) -> None:
        job = turn.job
        if self._waiting is self._serving:
            job.held_by(denial)
        self._denials += 1
        emptiest = min(backends, key=_fullness)
        quota, tenants = job.quota, self._serving.tenants
        over_share = quota is not None and emptiest.holdings.is_over_share(quota, tenants)
        hold = _Hold(emptiest, turn, denial.gate, over_share)
        # Those behind it in its flow cost no less, but may need far less room.
        bulky = denial.gate in _FOR_ROOM and _is_bulky(job, denial)
        # Hold no backend for a job at its route's limit, or one that cannot fit in time.
        if denial.gate is not ROUTE_LIMIT and not (bulky and hold.backfill(self._now).in_vain):
            self._wanted.update(backends)
            if job.urgency is not Urgency.LATE:
                self._awaited.update(backends)
            if denial.gate is not YIELDED:
                self._holds.append(hold)
            if bulky:
                tokens = job.ticket.request.prompt_tokens
                self._kept_for = Denial(YIELDED, tokens, 0, FOR_LARGE_REQUEST)
        self._skip(turn, self._turns.skip_job if bulky else self._turns.skip_flow)

    def _too_slow(self, turn: Turn, backends: list[Ledger], denial: Denial) -> None:
        """None of the open backends would be in time, but a closed one may yet open in time."""
        job, random = turn.job, self._scheduler.random
        everywhere = self._waiting.candidates(job.constraints).some(random)
        if self._waiting is not self._serving:
            everywhere = everywhere + self._serving.candidates(job.constraints).some(random)
        if not placer.could_be_on_time(job, everywhere, self._now):
            job.ticket.held_by(job.ticket.denial or self._waiting.denial or denial)
            self._scheduler.demote(job, self._now)
            return
        self._wanted.update(backends)
        in_order = job.route.order is Order.FIFO
        self._skip(turn, self._turns.skip_flow if in_order else self._turns.skip_job)

    def _skip(self, turn: Turn, skip: Callable[[Turn], None]) -> None:
        self._skips += 1
        if self._skips < _MOST_SKIPPED and self._denials < _MOST_DENIED:
            skip(turn)
        else:
            self._turns.skip_subqueue(turn)


def _open(pool: PoolState, backends: list[Ledger], now: float) -> list[Ledger]:
    found = [backend for backend in backends if placer.closed(backend, now) is None]
    if backends and not found and (denial := backends[0].denials.closed):
        pool.stopped_by(denial)
    return found


def _recheck_at(pool: PoolState, seen: list[Ledger], now: float) -> float:
    at = min(
        [b.denials.recheck_at for b in seen if b.denials.closed or not b.idle], default=math.inf
    )
    if not pool.whole.many:
        return at
    if len(seen) < FEW:
        return pool.sweep_at
    # The rounds must get through the whole pool in the time that one would otherwise wait.
    at = now + min(at - now, placer.SLOWEST_RECHECK_S) * FEW / len(pool.usable)
    return max(at, pool.sweep_at)


def _is_bulky(job: Job, denial: Denial) -> bool:
    request = job.ticket.request
    size = request.sequences if denial.gate is gates.SLOTS else request.prompt_tokens
    return size > 1 and size > _BULKY * denial.limit


def _fullness(backend: Ledger) -> tuple[float, str]:
    return backend.reserved_tokens / (backend.spec.kv_capacity or 1), backend.name
