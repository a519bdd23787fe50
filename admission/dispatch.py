"""One round of dispatch: whose turn it is, until nothing more can start."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from random import Random
from typing import NamedTuple

from admission import gates, placement
from admission.backend import Backend
from admission.claim import Claim, Job
from admission.lag import LagGate
from admission.policy import Order
from admission.pool import PoolState
from admission.queue import Turn
from admission.request import Bound, Gate

# A round gives up after this many blocked turns, so that it never walks the whole queue.
_MOST_BLOCKED = 24


class Hold(NamedTuple):
    """A backend kept clear for a request that is next in line and too large to start yet."""

    backend: Backend
    turn: Turn

    def bars(self, other: Turn, now: float) -> bool:
        job = self.turn.job
        if other.job is job:
            return False
        if job.route.priority > other.job.route.priority and not other.owed:
            return True
        if self.turn.earned and job.may_insist(now):
            if job.holding_since is None:
                job.holding_since = now
            return True
        account = self.turn.account
        return other.account.served_s - account.served_s > job.cost_s / account.weight


@dataclass(frozen=True, slots=True)
class Dispatch:
    """The loop, with the controller's hands passed in."""

    random: Random
    grant: Callable[[Turn, Backend, Claim, float], None]
    demote: Callable[[Job, float], None]
    lag: LagGate = field(default_factory=LagGate)

    def start_at_once(self, turn: Turn, pool: PoolState, now: float) -> bool:
        """The short way, for an arrival with nobody ahead of it."""
        job = turn.job
        backends = [b for b in pool.candidates(job.needs) if job.spilled or b is job.home]
        bound = self.lag.bound() or _route_limit(job)
        if bound is None and (backends := _open(pool, backends, now)):
            placed = placement.place(job, backends, pool, self.random, now)
            if not isinstance(placed, Bound):
                self.grant(turn, *placed, now)
                return True
            bound = placed
        job.ticket.bound = job.ticket.bound or bound or pool.bound
        return False

    def run(self, pools: Mapping[str, PoolState], now: float) -> float:
        """Serve every queue. Returns when a gate might open with no event to say so.

        A pool's own routes go first, then those that borrow, then background work. The later ones
        get only the backends that nobody before them wanted.
        """
        busy = [pool for pool in pools.values() if pool.queue.waiting]
        if bound := self.lag.bound():
            for pool in busy:
                pool.stopped_by(bound)
            return math.inf
        spare: dict[str, list[Backend]] = {}

        def serve(waiting: PoolState, name: str, route_names: set[str]) -> None:
            serving = pools[name]
            if name not in spare:
                spare[name] = _open(serving, serving.usable, now)
            spare[name] = self._serve(waiting, serving, spare[name], route_names, now)

        for background in (False, True):
            queued = [
                (pool, routes)
                for pool in busy
                if (routes := pool.queue.waiting_routes(background=background))
            ]
            for pool, routes in queued:
                serve(pool, pool.pool.name, {route.name for route in routes})
            for pool, routes in queued:
                for name in dict.fromkeys([n for route in routes for n in route.borrow]):
                    if name in pools and name != pool.pool.name:
                        serve(pool, name, {route.name for route in routes if name in route.borrow})
        rechecks = (
            b.recheck_at for name in spare for b in pools[name].usable if b.closed or not b.idle
        )
        return min(rechecks, default=math.inf)

    def _serve(
        self,
        waiting: PoolState,
        serving: PoolState,
        backends: list[Backend],
        route_names: set[str],
        now: float,
    ) -> list[Backend]:
        """Start jobs of one pool on these open backends. Returns those that nobody wanted."""
        queue = waiting.queue
        backends = list(backends)
        wanted: set[Backend] = set()
        holds: list[Hold] = []
        awaited: set[Backend] = set()  # by requests that are still on time
        blocked = 0
        while backends and blocked < _MOST_BLOCKED and (turn := queue.next_turn(route_names, now)):
            job = turn.job
            if limit := self.lag.bound() or _route_limit(job):
                job.held_by(limit)
                queue.pass_route(turn)
                continue
            eligible = _eligible(turn, backends, borrowing=waiting is not serving)
            barred = {hold.backend for hold in holds if hold.bars(turn, now)}
            if job.ticket.late and not turn.earned and serving.full(now):
                barred |= awaited
            candidates = [backend for backend in eligible if backend not in barred]
            if not candidates:
                if eligible:
                    job.held_by(Bound(Gate.YIELDED, 0, 0))
                queue.pass_line(turn)
                continue

            placed = placement.place(job, candidates, serving, self.random, now)
            if not isinstance(placed, Bound):
                backend, claim = placed
                self.grant(turn, backend, claim, now)
                if bound := gates.closed(backend, now):
                    backends.remove(backend)
                    if not backends:
                        serving.stopped_by(bound)
                continue

            if placed.gate is not Gate.TTFT:
                blocked += 1
                if waiting is serving:
                    job.held_by(placed)
                wanted.update(candidates)
                if not job.ticket.late and placed.gate is not Gate.ROUTE_LIMIT:
                    awaited.update(candidates)
                if placed.gate not in (Gate.YIELDED, Gate.ROUTE_LIMIT):
                    holds.append(Hold(min(candidates, key=_fullness), turn))
                queue.pass_line(turn)
            elif not placement.could_be_on_time(job, _all_for(job, waiting, serving), now):
                job.ticket.bound = job.ticket.bound or waiting.bound or placed
                self.demote(job, now)
            else:  # a backend that is closed now may yet open in time
                blocked += 1
                wanted.update(candidates)
                if job.route.order is Order.FIFO:
                    queue.pass_line(turn)
                else:
                    queue.pass_job(turn)
        queue.end_round()
        return [backend for backend in backends if backend not in wanted]


def _route_limit(job: Job) -> Bound | None:
    limit = job.route.max_concurrency
    if limit is not None and job.state.running >= limit:
        return Bound(Gate.ROUTE_LIMIT, (job.state.running + 1) / max(limit, 1), 1.0)
    return None


def _open(pool: PoolState, backends: list[Backend], now: float) -> list[Backend]:
    found = [backend for backend in backends if gates.closed(backend, now) is None]
    if backends and not found and (bound := backends[0].closed):
        pool.stopped_by(bound)
    return found


def _eligible(turn: Turn, backends: list[Backend], *, borrowing: bool) -> list[Backend]:
    job = turn.job
    if turn.line is not None and (home := turn.line.key.home) is not None:
        return [home] if home in backends else []
    needs = job.needs
    if borrowing and not needs.avoid:
        tokens = job.ticket.request.context_tokens
        needs = needs._replace(min_context=min(needs.min_context or tokens, tokens))
    return [backend for backend in backends if needs.met_by(backend)]


def _all_for(job: Job, waiting: PoolState, serving: PoolState) -> list[Backend]:
    own = waiting.candidates(job.needs)
    return own if waiting is serving else own + serving.candidates(job.needs)


def _fullness(backend: Backend) -> tuple[float, str]:
    return backend.reserved_tokens / (backend.kv_capacity or 1), backend.name
