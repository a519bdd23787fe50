"""Offers a waiting request to its route's fallbacks, when its own pools are full or down.

A request never waits in a fallback's queue. It keeps its place in its own, and goes only to a
backend that can start it now.
"""

import math
from collections import OrderedDict
from collections.abc import Callable, Iterator
from itertools import islice
from random import Random

from admission.denial import Denial
from admission.job import Constraints, Job
from admission.ledger.ledger import Ledger
from admission.ledger.reservation import Reservation
from admission.placement import cost, placer
from admission.policy import Fallback, Policy
from admission.pools.pool import PoolState
from admission.pools.registry import BackendRegistry
from admission.scheduling.waiting import WaitingRoom

# Only for these may another model answer: its embeddings or scores would not be comparable.
_OPENAI_PATHS = ("/v1/chat/completions", "/v1/completions", "/v1/responses")
_GENERATING_PATHS = (*_OPENAI_PATHS, "/v1/messages")
_HOSTED_PATHS = (*_OPENAI_PATHS, "/v1/embeddings")
# With no `fallback_after`: this part of the TTFT target, which leaves the fallback the rest.
_AFTER_SHARE = 0.5
_AFTER_S = 1.0  # and with no target
_RECHECK_S = 0.02
_MOST_DENIED = 4  # of one route's requests in a round, so that one large one blocks nobody

Offer = tuple[PoolState, Constraints]


class Fallbacks:
    """The controller supplies `start`, which says whether the job's route let it start."""

    def __init__(
        self,
        registry: BackendRegistry,
        waiting: WaitingRoom,
        random: Random,
        start: Callable[[Job, Ledger, Reservation, str | None, float], bool],
    ) -> None:
        self._registry = registry
        self._waiting = waiting
        self._random = random
        self._start = start
        self._watched: dict[str, OrderedDict[Job, None]] = {}  # by route, oldest first

    def configure(self, policy: Policy) -> None:
        self._policy = policy

    def has_backend(self, job: Job, avoid: frozenset[str] = frozenset()) -> bool:
        return any(pool.candidates(wanted).all for pool, wanted in self._offers(job, avoid))

    def with_same_model(self, job: Job) -> list[str]:
        """The pools in which an answer that has begun may go on."""
        pools = (self._registry.pools.get(each.pool) for each in self._allowed(job))
        return [pool.name for pool in pools if pool and not pool.pool.hosted]

    def watch(self, job: Job) -> None:
        """It has joined a queue."""
        if self._allowed(job) and not job.ticket.carried_tokens:
            self._watched.setdefault(job.route.name, OrderedDict())[job] = None

    def forget(self, job: Job) -> None:
        if job.route.fallback and (watched := self._watched.get(job.route.name)):
            watched.pop(job, None)

    def run(self, now: float) -> float:
        """Start those that have waited long enough. Returns when to run again."""
        again_at = math.inf
        for name, watched in list(self._watched.items()):
            denied = 0
            while denied < _MOST_DENIED and (job := next(islice(watched, denied, None), None)):
                if job not in self._waiting.jobs:
                    del watched[job]
                elif (due_at := self._due_at(job)) > now:
                    again_at = min(again_at, due_at)
                    break
                elif not self.try_start(job, now):
                    denied += 1
                    again_at = min(again_at, now + _RECHECK_S)
            if not watched:
                del self._watched[name]
        return again_at

    def try_start(self, job: Job, now: float) -> bool:
        for pool, wanted in self._offers(job, frozenset()):
            backends = pool.candidates(wanted).some(self._random)
            if not backends or pool.queue.of_kind(background=False):
                continue
            placed: tuple[Ledger, Reservation] | Denial | None
            if pool.pool.hosted:
                placed = _place_hosted(job, backends, now)
            else:
                placed = placer.place(job, backends, pool, self._random, now)
            if placed is not None and not isinstance(placed, Denial):
                return self._start(job, *placed, wanted.model, now)
        return False

    def _due_at(self, job: Job) -> float:
        ticket, after_s = job.ticket, job.route.fallback_after_s
        if not self._registry.has_backend(job, job.constraints):
            return -math.inf
        if after_s is None:
            after_s = _AFTER_SHARE * ticket.slo.ttft_s if ticket.slo.ttft_s else _AFTER_S
        return ticket.arrived_at + after_s

    def _allowed(self, job: Job) -> tuple[Fallback, ...]:
        request = job.ticket.request
        if not job.route.fallback or request.backend is not None:
            return ()
        tenant = self._policy.tenants.get(request.tenant or "")
        # A tenant that a reload has removed may have been barred.
        allowed = tenant.fallback if tenant else not self._policy.tenants
        return job.route.fallback if allowed else ()

    def _offers(self, job: Job, avoid: frozenset[str]) -> Iterator[Offer]:
        request = job.ticket.request
        for fallback in () if job.ticket.carried_tokens else self._allowed(job):
            if (pool := self._registry.pools.get(fallback.pool)) is None:
                continue
            asked = job.constraints.model
            model = fallback_model(self._policy, fallback, pool, asked)
            if pool.pool.hosted and request.path not in _HOSTED_PATHS:
                continue
            if model != asked and not (
                request.path in _GENERATING_PATHS and self._may_use(request.tenant, model)
            ):
                continue
            yield pool, Constraints(model, request.context_tokens, job.constraints.avoid | avoid)

    def _may_use(self, tenant: str | None, model: str | None) -> bool:
        aliases = (alias for alias, each in self._policy.aliases.items() if each == model)
        return any(self._policy.allows_model(tenant, name) for name in (model, *aliases))


def fallback_model(
    policy: Policy, fallback: Fallback, pool: PoolState, asked: str | None
) -> str | None:
    """The one it names, the one asked for if its pool has that, or its first that is no adapter."""
    if fallback.model:
        return policy.served_model(fallback.model)
    if asked in pool.models or not pool.usable:
        return asked
    info = pool.usable[0].spec.info
    return next(iter(pool.pool.models or sorted(info.models - info.adapters)), asked)


def _place_hosted(
    job: Job, backends: list[Ledger], now: float
) -> tuple[Ledger, Reservation] | None:
    """Nothing is known of its engines, so only the operator's limit applies."""
    backend = min(backends, key=lambda each: each.sequences)
    limit = backend.spec.given_slots or 0
    if backend.cluster is not None:
        limit = min(limit, backend.cluster.slots)
    if backend.sequences + job.ticket.request.sequences > limit:
        return None
    return backend, cost.estimate_now(job, backend, now)
