"""What routes ask of one pool, shed requests included, and how many replicas that takes."""

import math
from collections.abc import Callable, Iterable
from typing import NamedTuple

from admission.estimators.route_demand import WINDOW_S, RouteDemand
from admission.job import Job
from admission.ledger.ledger import Ledger
from admission.ledger.pacing import AIM
from admission.policy import Route
from admission.queueing.fair_queue import PoolQueue

_RECOUNT_S = 0.5
# After an outage, the rates take this long to regain 95% of the traffic that they did not see.
_HOLD_S = 3 * WINDOW_S
# With demand above this part of capacity, a queue is seldom empty.
_FULL = 0.9
# SLO capacity is the rate at which nine requests in ten are in target, as `weir bench` measures it.
_SERVED_AT_SLO_CAPACITY = 0.9
# A pool that scales to zero is in use for this long after a request, so that several scrapes see
# even a short one. Its demand is then at least the trace that calls for one replica.
_IN_USE_S = 60.0
_TRACE_REPLICAS = 0.01


class PoolMembers(NamedTuple):
    """What a pool consists of now."""

    name: str
    backends: list[Ledger]
    usable: list[Ledger]
    owner_routes: list[Route]
    scales_to_zero: bool = False


class PoolDemand:
    """In replicas filled to the limit. Background and borrowed work are not counted."""

    def __init__(self, queue: PoolQueue) -> None:
        self.routes: dict[str, RouteDemand] = {}
        self._pool = PoolMembers("", [], [], [])
        self._queue = queue
        self._wanted_at = -math.inf
        self._former: list[Ledger] = []  # one that it had, whose speed an empty pool is judged by
        self._replicas = self._peer_replicas = 0.0
        self._counted_at = -math.inf
        self._before_outage = 0.0
        self._hold_until = -math.inf
        self._now = 0.0  # of the pool's latest event
        self._session_replicas: Callable[[list[Ledger], float], float] = lambda usable, now: 0.0

    def count_sessions_with(self, replicas: Callable[[list[Ledger], float], float]) -> None:
        self._session_replicas = replicas

    def note_time(self, now: float) -> None:
        self._now = now

    def note_wanted(self, now: float) -> None:
        self._wanted_at = now

    def set_members(self, members: PoolMembers) -> None:
        """A pool with no usable backend cannot see its demand, which is refused or sent elsewhere.

        It holds the last figure, or an autoscaler would shrink it during its outage.
        """
        if self._pool.usable and not members.usable:
            sessions = self._session_replicas(self._pool.usable, self._now)
            self._before_outage, self._hold_until = (
                max(self._recount(self._now), sessions),
                math.inf,
            )
        elif members.usable and self._hold_until == math.inf:
            self._hold_until = self._now + _HOLD_S
        self._pool = members
        self._former = (members.usable[:1] or self._former) if members.scales_to_zero else []

    def keep_routes(self, names: set[str]) -> None:
        self.routes = {name: kept for name, kept in self.routes.items() if name in names}

    def arrived(self, job: Job, now: float) -> RouteDemand:
        self._now = self._wanted_at = now
        demand = self.routes.get(job.route.name)
        if demand is None:
            demand = self.routes[job.route.name] = RouteDemand(now)
        request, tpot_s = job.ticket.request, job.route.slo.tpot_s
        demand.arrived(request, job.prefill_tokens, job.cached_tokens, tpot_s, now)
        return demand

    def replicas(self, now: float) -> float:
        """Of this gateway's own traffic."""
        if now - self._counted_at > _RECOUNT_S:
            self._counted_at, self._replicas = now, self._recount(now)
        return self._replicas

    def fleet_replicas(self, now: float) -> float:
        """Of all the gateways that share the pool."""
        return self.replicas(now) + self._peer_replicas

    def fills_pool(self, now: float) -> bool:
        return self.fleet_replicas(now) > _FULL * len(self._pool.usable)

    def at_slo_capacity(self, now: float) -> float:
        """`replicas` as operators and other gateways are told it: margins are taken from this.

        It is at least what sessions fill, by the room that they hold or wait for.
        """
        # Reading must not fill the cache: that would make decisions depend on who is watching.
        is_fresh = now - self._counted_at <= _RECOUNT_S
        replicas = self._replicas if is_fresh else self._recount(now)
        return _SERVED_AT_SLO_CAPACITY * max(
            replicas, self._session_replicas(self._pool.usable, now)
        )

    def fleet_at_slo_capacity(self, now: float) -> float:
        return self.at_slo_capacity(now) + _SERVED_AT_SLO_CAPACITY * self._peer_replicas

    def best_effort_replicas(self) -> float:
        """What borrowed and background requests hold of it now."""
        return sum(self._held(backend, own=False) for backend in self._pool.backends)

    def hear_peers(self, at_slo_capacity: float) -> None:
        self._peer_replicas = at_slo_capacity / _SERVED_AT_SLO_CAPACITY

    def _recount(self, now: float) -> float:
        if self._pool.scales_to_zero:
            return max(self._count(now), _TRACE_REPLICAS) if self._is_in_use(now) else 0.0
        return max(self._count(now), self._before_outage if now < self._hold_until else 0.0)

    def _is_in_use(self, now: float) -> bool:
        """By any kind of work, since even background work needs one replica."""
        runs = any(backend.requests for backend in self._pool.backends)
        return runs or self._queue.waiting > 0 or now - self._wanted_at < _IN_USE_S

    def _count(self, now: float) -> float:
        pool = self._pool
        demands = [
            self.routes[route.name] for route in pool.owner_routes if route.name in self.routes
        ]
        backends = (pool.usable or self._former or pool.backends)[:8]
        # Replicas of different speeds add up by what each can carry.
        needs = [_replicas_needed(demands, backend, now) for backend in backends]
        replicas = (
            len(needs) / math.fsum(1 / need for need in needs) if needs and all(needs) else 0.0
        )
        # Until answers have ended their length is unknown, but what they hold is not.
        return max(replicas, sum(self._held(backend, own=True) for backend in pool.backends))

    def _held(self, backend: Ledger, *, own: bool) -> float:
        """The part of a backend that this pool's own foreground requests hold, or the others.

        It is at most the whole. What observe mode sends beyond that only waits in the engine, and
        grows for as long as an overload lasts.
        """
        sequences = 0
        for cohort in backend.forecast.cohorts.values():
            sample = cohort.sample
            if own == (sample.ticket.pool == self._pool.name and not sample.route.background):
                sequences += cohort.sequences
        if not sequences:
            return 0.0
        full = backend.sequences / backend.whole_slots
        if kv_capacity := backend.spec.kv_capacity:
            full = max(full, (backend.kv_tokens - backend.shared_kv_tokens) / kv_capacity)
        return min(full, 1.0) * sequences / backend.sequences


def _replicas_needed(demands: Iterable[RouteDemand], backend: Ledger, now: float) -> float:
    """How many replicas like this one the demands would fill to the limit.

    Apart from the work that requests bring, a replica pays a base cost for every step. How often it
    must step is set by whichever is tightest: the TPOT target, its slots or its KV cache.
    """
    latency = backend.latency
    work_s = output_tokens = kv_reads = 0.0
    targets_s = []
    for demand in demands:
        prompt, output, reads, pairs = demand.per_second(now)
        work_s += prompt * latency.token_s + pairs * latency.pair_s
        work_s += output * latency.sequence_s + reads * latency.read_s
        output_tokens += output
        kv_reads += reads
        if demand.tpot_s is not None and now - demand.last_at < 3 * WINDOW_S:
            targets_s.append(max(demand.tpot_s, latency.least_tpot_s))
    steps = output_tokens / (backend.slots.found or backend.spec.given_slots or math.inf)
    if backend.spec.kv_capacity:
        steps = max(steps, kv_reads / (0.9 * backend.spec.kv_capacity))
    replicas = work_s + steps * latency.base_s
    if targets_s:
        replicas = max(replicas, work_s / (1 - latency.base_s / (AIM * min(targets_s))))
    return replicas
