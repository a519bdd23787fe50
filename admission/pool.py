"""One pool's backends and queue, and the recent history that shedding is judged by."""

import math

from admission.backend import Backend
from admission.claim import Job, Needs
from admission.decay import Rate
from admission.demand import Demand, replicas_needed
from admission.policy import Pool, Route
from admission.queue import PoolQueue
from admission.request import Bound, Gate, Outcome

# How fast the queue moves is unknown until this many requests have left it.
_GRANTS_TO_JUDGE = 20
# A request is refused early only if the queue would fail it even at this multiple of its pace.
_BENEFIT_OF_DOUBT = 2.0
# With demand above this part of capacity, a queue is seldom empty.
_FULL = 0.9
# SLO capacity is the rate at which nine requests in ten are in target, as `weir bench` measures it.
_SERVED_AT_SLO_CAPACITY = 0.9


class Backlog:
    """How the queue has moved since it was last empty."""

    def __init__(self, now: float) -> None:
        self.since = now
        self.grants = 0
        self.granted = Rate(10.0, now)
        self.granted_on_time = Rate(10.0, now)


class PoolState:
    def __init__(self, pool: Pool, now: float) -> None:
        self.pool = pool
        self.backends: list[Backend] = []
        self.usable: list[Backend] = []
        self.hosts: list[Route] = []  # the routes that guests must not harm
        self.queue = PoolQueue()
        self.demands: dict[str, Demand] = {}
        self.peer_demand_replicas = 0.0  # what the other gateways last reported
        self.bound: Bound | None = None  # what last stopped the whole queue
        self.held_back = {gate: Rate(10.0, now) for gate in Gate}
        self._models: frozenset[str] | None = None
        self._granted = Rate(10.0, now)
        self._finished = Rate(10.0, now)
        self._backlog = Backlog(now)
        self._shadow_s, self._shadow_at = 0.0, now
        self._replicas: tuple[float, float] = (-math.inf, 0.0)

    def refresh(self) -> None:
        """Call when a backend comes, goes, or changes in health or description."""
        self.usable = [backend for backend in self.backends if backend.usable]
        described = [b.models for b in self.backends if b.info is not None and not b.leaving]
        if self.pool.models:
            self._models = frozenset(self.pool.models)
        elif described and all(described):
            self._models = frozenset().union(*described)
        else:
            self._models = None

    def keep_routes(self, names: set[str]) -> None:
        """Forget the routes that a reload took away. Nothing is waiting when this is called."""
        self.demands = {name: kept for name, kept in self.demands.items() if name in names}
        self.queue.routes = {
            name: kept for name, kept in self.queue.routes.items() if name in names
        }

    @property
    def models(self) -> frozenset[str]:
        return self._models or frozenset().union(*(b.models for b in self.backends))

    def serves(self, model: str | None) -> bool:
        return model is None or self._models is None or model in self._models

    @property
    def unread(self) -> bool:
        """Whether a backend has just been added, and will be described in a moment."""
        return any(b.info is None and b.available and not b.draining for b in self.backends)

    @property
    def blank(self) -> bool:
        """Whether nothing in it answers, or ever said which models it has."""
        return not (self.usable or self.models or self.unread)

    def candidates(self, needs: Needs) -> list[Backend]:
        return [backend for backend in self.usable if needs.met_by(backend)]

    def demand(self, route: Route, now: float) -> Demand:
        demand = self.demands.get(route.name)
        if demand is None:
            demand = self.demands[route.name] = Demand(now)
        demand.tpot_s = route.slo.tpot_s
        return demand

    def demand_replicas(self, now: float) -> float:
        """For autoscaling: in replicas at their SLO capacity, which the margins are taken from."""
        return _SERVED_AT_SLO_CAPACITY * self.saturated_replicas(now)

    def saturated_replicas(self, now: float) -> float:
        """How many replicas its own routes would fill to the limit, background work aside."""
        if now - self._replicas[0] > 0.5:
            demands = [self.demands[r.name] for r in self.hosts if r.name in self.demands]
            backends = (self.usable or self.backends)[:8]
            # Replicas of different speeds add up by what each can carry.
            needs = [replicas_needed(demands, backend, now) for backend in backends]
            replicas = len(needs) / sum(1 / need for need in needs) if needs and all(needs) else 0.0
            # Until answers have ended their length is unknown, but what they hold is not.
            held = sum(self._held_by_hosts(backend) for backend in self.backends)
            self._replicas = now, max(replicas, held)
        return self._replicas[1]

    def fleet_replicas(self, now: float) -> float:
        """`saturated_replicas` for all the gateways that share the pool."""
        return self.saturated_replicas(now) + self.peer_demand_replicas / _SERVED_AT_SLO_CAPACITY

    def full(self, now: float) -> bool:
        return self.fleet_replicas(now) > _FULL * len(self.usable)

    def _held_by_hosts(self, backend: Backend) -> float:
        """The part of a backend that this pool's own foreground requests hold."""
        own = sum(
            cohort.sequences
            for cohort in backend.cohorts.values()
            if not (job := cohort.claims[0].job).route.background and job.pool == self.pool.name
        )
        slots = own / backend.configured_slots
        if not own or not backend.kv_capacity:
            return slots
        kv_tokens = backend.kv_tokens - backend.shared_kv_tokens
        return max(slots, kv_tokens / backend.kv_capacity * own / backend.sequences)

    def stopped_by(self, bound: Bound) -> None:
        """Nobody can start, so this is what holds every route back."""
        self.bound = bound
        for queue in self.queue.routes.values():
            if queue.jobs:
                next(iter(queue.jobs)).state.bound = bound

    def note_held_back(self, job: Job, now: float) -> None:
        """A job that never reached the head of its line was held by whatever held that line."""
        bound = job.ticket.bound = job.ticket.bound or job.state.bound or self.bound
        if bound is not None:
            self.held_back[bound.gate].add(1, now)

    def note_backlog_start(self, now: float) -> None:
        self._backlog = Backlog(now)

    def note_grant(self, job: Job, now: float) -> None:
        self._granted.add(job.cost_s, now)
        self._backlog.grants += 1
        self._backlog.granted.add(job.cost_s, now)
        if job.ticket.slo.ttft_s is not None and not job.ticket.late:
            self._backlog.granted_on_time.add(job.cost_s, now)

    def note_finish(self, job: Job, output_tokens: float | None, now: float) -> None:
        self._finished.add(job.cost_s, now)
        if output_tokens is not None and (demand := self.demands.get(job.route.name)):
            demand.completed(output_tokens)

    def _pace(self, rate: Rate, now: float) -> float:
        """GPU seconds a second. The floor keeps a pool that was idle from looking stuck."""
        return max(rate.per_second(now), 0.05 * max(len(self.usable), 1))

    def drain_s(self, now: float, *, background: bool) -> float:
        """About how long the present queue would take to start."""
        work_s = sum(queue.work_s for queue in self.queue.in_the_way(background=background))
        return work_s / self._pace(self._granted, now)

    def hopeless(self, job: Job, now: float) -> bool:
        """Whether a waiting job clearly cannot start before its deadline."""
        ticket = job.ticket
        backlog, backlog_s = self._backlog, now - self._backlog.since
        if backlog.grants < _GRANTS_TO_JUDGE or backlog_s < 1.0 or not job.lengths.settled:
            return False
        pace = self._pace(backlog.granted, now)
        # Arrivals that are on time go first. That is likely to last about as long as it has lasted.
        lasting = min(1.0, backlog_s / max(ticket.deadline - ticket.arrived_at, 1e-3))
        taken = backlog.granted_on_time.per_second(now) * lasting if ticket.late else 0.0
        left = max(pace - taken, 0.05 * pace)
        return self.queue.work_ahead_s(job) > _BENEFIT_OF_DOUBT * left * (ticket.deadline - now)

    def would_have(self, job: Job, now: float) -> str:
        """In observe mode: the fate of a job that does not fit, by a queue kept only on paper."""
        pace = self._pace(self._finished, now)
        self._shadow_s = max(0.0, self._shadow_s - (now - self._shadow_at) * pace)
        self._shadow_at = now
        if self._shadow_s / pace >= job.ticket.deadline - now:
            return Outcome.QUEUE_TIMEOUT.value
        self._shadow_s += job.cost_s
        return "queued"
