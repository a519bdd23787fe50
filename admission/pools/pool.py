"""One pool: its backends, its queue, and what has lately held that queue back."""

import math
from collections import deque

from admission.denial import GATES, QUOTA, Denial
from admission.estimators.ewma import Rate
from admission.estimators.prefix_directory import PrefixDirectory
from admission.estimators.prefix_index import PrefixIndex
from admission.estimators.route_demand import RouteDemand
from admission.job import Constraints, Job
from admission.ledger.ledger import Ledger
from admission.policy import Policy, Pool, Route
from admission.pools.candidates import FEW, Candidates
from admission.pools.demand import PoolDemand, PoolMembers
from admission.queueing.drain_rate import DrainRate
from admission.queueing.fair_queue import PoolQueue
from admission.queueing.overload import OverloadDetector
from admission.request import Outcome

# Clients name the models, so what is worked out for each is kept for no more than this many.
MOST_REMEMBERED = 1024
_HELD_WINDOW_S = 10.0  # over which the gate that binds is judged
# With no news in the queue, a large pool is gone through no faster than this: about half a step.
_FASTEST_SWEEP_S = 0.01


class PoolState:
    def __init__(self, pool: Pool, now: float) -> None:
        self.name = pool.name
        self.pool = pool
        self.backends: list[Ledger] = []
        self.owner_routes: list[Route] = []  # its own, which best-effort work must not harm
        self.shortest_ttft_s = math.inf  # among them
        self.strictest_tpot_s: float | None = None
        self.ranks = 1.0  # backends in each replica, on average, when it last had any
        self.tenants = 0  # that those routes are open to
        self.queue = PoolQueue()
        self.demand = PoolDemand(self.queue)
        self.drain = DrainRate(self.queue, now)
        self.overload = OverloadDetector()
        self.denial: Denial | None = None  # what last stopped the whole queue
        self.held_back = {gate: Rate(_HELD_WINDOW_S, now) for gate in GATES.values()}
        # Where a round cannot look at all backends, the next one looks at these.
        self._changed: deque[Ledger] = deque(maxlen=FEW)
        self._expected: list[Ledger] = []
        self.sweep_at = now  # when the next few in turn are due
        self._directory: PrefixDirectory[PrefixIndex] = PrefixDirectory()
        self.refresh()

    def refresh(self) -> None:
        """Call when a backend comes, goes, or changes in health or description."""
        self.usable = [backend for backend in self.backends if backend.usable]
        self.whole = Candidates(self.usable, self._directory)
        servers: dict[str, list[Ledger]] = {}
        for backend in self.backends:
            if (server := backend.spec.info.server) is not None:
                backend.set_ranks(servers.setdefault(server, []))
                backend.ranks.append(backend)
        if known := [backend for backend in self.backends if backend.info is not None]:
            self.ranks = len(known) / math.fsum(1 / backend.spec.info.ranks for backend in known)
        self.demand.set_members(
            PoolMembers(
                self.name, self.backends, self.usable, self.owner_routes, self.pool.scale_to_zero
            )
        )
        self.drain.set_replicas(len(self.usable))
        self._candidates: dict[Constraints, Candidates] = {}
        self._context_classes: dict[str | None, list[Constraints]] = {}
        described = [b.spec.models for b in self.backends if b.info is not None and not b.leaving]
        self._models: frozenset[str] | None = None
        if self.pool.models:
            self._models = self.pool.with_aliases(self.pool.models)
        elif described and all(described):
            self._models = frozenset().union(*described)
        self.models = self._models or frozenset().union(*(b.spec.models for b in self.backends))
        # A backend has just been added, and will be described in a moment.
        self.unread = any(b.info is None and b.available and not b.draining for b in self.backends)
        # Nothing in it answers, or ever said which models it has.
        self.blank = not (self.usable or self.models or self.unread)

    def configure(self, policy: Policy) -> None:
        """Nothing is waiting when this is called."""
        pool = policy.pools[self.name]
        for backend in self.backends:
            if pool.max_num_seqs != self.pool.max_num_seqs:
                backend.slots.forget()
            backend.configure(pool)
        self.pool = pool
        self.owner_routes = [r for r in policy.routes if self.name in r.pools and not r.background]
        self.shortest_ttft_s = min(
            (r.slo.ttft_s or math.inf for r in self.owner_routes), default=math.inf
        )
        targets_s = (route.slo.tpot_s for route in self.owner_routes if route.slo.tpot_s)
        self.strictest_tpot_s = min(targets_s, default=None)
        self.tenants = policy.count_tenants(self.owner_routes)
        names = {route.name for route in policy.routes}
        for part in self.demand, self.queue, self.overload:
            part.keep_routes(names)
        self.refresh()

    def count_replicas(self, backends: list[Ledger]) -> int:
        """What an autoscaler adds is a server, with all its ranks."""
        return math.ceil(round(len(backends) / self.ranks, 6))

    @property
    def waiting(self) -> int:
        return self.queue.waiting

    def serves(self, model: str | None) -> bool:
        return model is None or self._models is None or model in self._models

    def candidates(self, constraints: Constraints) -> Candidates:
        found = self._candidates.get(constraints)
        if found is None:
            if len(self._candidates) >= MOST_REMEMBERED:
                self._candidates.clear()
            backends = [backend for backend in self.usable if constraints.met_by(backend)]
            found = self._candidates[constraints] = Candidates(backends, self._directory)
        return found

    def constraints(self, model: str | None, context_tokens: int) -> Constraints:
        """The shortest context here that holds so many tokens, or failing that the longest."""
        classes = self._context_classes.get(model)
        if classes is None:
            if len(self._context_classes) >= MOST_REMEMBERED:
                self._context_classes.clear()
            backends = self.candidates(Constraints(model)).all
            contexts = sorted({b.spec.max_model_len for b in backends if b.spec.max_model_len}) or [
                0
            ]
            classes = self._context_classes[model] = [Constraints(model, each) for each in contexts]
        for constraints in classes:
            if constraints.min_context >= context_tokens:
                return constraints
        return classes[-1]

    def context_for(self, model: str | None, context_tokens: int) -> int:
        return self.constraints(model, context_tokens).min_context

    def able_to_serve(self, model: str | None, min_context: int) -> list[Ledger]:
        return self.candidates(Constraints(model, min_context)).all

    def look_first_at(self, backend: Ledger) -> None:
        if self.whole.many:
            self._changed.append(backend)

    def expect(self, constraints: Constraints) -> None:
        """If only some backends will do for a waiting request, the next round looks at those."""
        if self.whole.many and len((candidates := self.candidates(constraints)).all) < len(
            self.usable
        ):
            self._expected = candidates.in_turn()

    def for_round(self, now: float, *, queue_changed: bool) -> list[Ledger]:
        """The backends that one round of the scheduler looks at.

        Of many, those that have changed, and a few more if the queue has or their time is due.
        """
        if not self.whole.many:
            return self.usable
        backends: list[Ledger] = []
        if queue_changed or now >= self.sweep_at:
            if not self._expected and (queues := self.queue.in_the_way(background=True)):
                self.expect(next(iter(queues[0].jobs)).constraints)
            backends = self.whole.in_turn()
            self.sweep_at = now + _FASTEST_SWEEP_S * FEW / len(self.usable)
        first = dict.fromkeys([*self._changed, *self._expected])
        self._changed.clear()
        self._expected = []
        return [
            b for b in first if b.usable and b.pool == self.name and b not in backends
        ] + backends

    def note_arrival(self, job: Job, now: float) -> RouteDemand:
        """Returns where it was counted."""
        demand = self.demand.arrived(job, now)
        self.overload.arrived(job, now)
        self._recount_overload(now)
        return demand

    def _recount_overload(self, now: float) -> None:
        if self.overload.is_due(now):
            self.overload.recount(self.demand.fleet_replicas(now) / max(len(self.usable), 1), now)

    def must_yield(self, job: Job, now: float) -> bool:
        """Whether a late job must leave the room to timely requests that are yet to come."""
        self._recount_overload(now)
        if job.under_way:
            return False
        return self.overload.wanted_by_others(job) and not self.queue.is_under_share(job)

    def note_end(self, job: Job, outcome: Outcome, output_tokens: float, now: float) -> None:
        """Of a request that ran."""
        self.drain.finished.add(job.cost_s, now)
        demand = self.demand.routes.get(job.route.name)
        if outcome is Outcome.COMPLETED and demand:
            demand.completed(output_tokens)
        elif outcome is Outcome.CANCELLED and demand and job.waited:
            # Its client may have given up. If all do, no answer ends to show how long they are.
            most = job.ticket.request.max_tokens
            demand.completed(
                max(output_tokens, job.lengths.mean(math.inf if most is None else most))
            )
        elif outcome is Outcome.REJECTED and job.demand is not None:
            tokens = job.prefill_tokens, job.cached_tokens
            job.demand.rejected(job.ticket.request, *tokens, job.ticket.arrived_at, now)

    def stopped_by(self, denial: Denial) -> None:
        """Nobody can start, so this is what holds every route back."""
        self.denial = denial
        for queue in self.queue.routes.values():
            if queue.jobs:
                next(iter(queue.jobs)).route_state.held_by(denial)

    def note_held_back(self, job: Job, now: float) -> None:
        """A job that was never tried is put down to whatever held back its route, or its pool."""
        denial = job.ticket.denial or job.route_state.denial or self.denial
        job.ticket.held_by(denial)
        if denial is not None and denial.gate is not QUOTA:
            self.held_back[denial.gate].add(1, now)
