"""Turns a ticket into a job: its route, targets, pool, eligible backends and cost."""

import math
from collections.abc import Iterable
from functools import partial
from random import Random

from admission import placement
from admission.backend import Backend
from admission.claim import Job, Needs
from admission.policy import Match, Policy, Slo
from admission.pool import PoolState
from admission.request import Outcome, Request, Ticket
from admission.roster import Roster
from admission.route import RouteState
from admission.routing import Explanation, find_route


def explain(policy: Policy, roster: Roster, request: Request) -> Explanation:
    cached = partial(roster.cached_tokens, request)
    found = find_route(policy, request, roster.serves, cached)
    if found.route is not None and all(roster.pools[name].blank for name in found.pools):
        # It might have any model, but must not take those that a later route exists to serve.
        other = find_route(policy, request, roster.known_to_serve, cached)
        if other.route is not None and found.route.match in (Match(), other.route.match):
            return other
    return found


def make_job(
    ticket: Ticket,
    policy: Policy,
    roster: Roster,
    routes: dict[str, RouteState],
    random: Random,
    now: float,
) -> Job | Outcome:
    request = ticket.request
    found = explain(policy, roster, request)
    ticket.model = model = found.model
    if found.route is None:
        return found.outcome or Outcome.NO_ROUTE
    ticket.route = route = found.route
    ticket.slo = _overridden(route.slo, request.slo)
    timeout_s = route.queue_timeout_s
    if request.max_wait_s is not None and 0 <= request.max_wait_s < timeout_s:
        timeout_s = request.max_wait_s
    ticket.deadline = ticket.arrived_at + timeout_s

    usable = roster.with_model(found.pools, model)
    # A pool with a weight of zero is out of the split, and stands by for when the others are down.
    names = [name for name in usable if found.pools[name] > 0] or list(usable or found.pools)
    if len(names) > 1:
        names = [n for n in names if _any_holds(usable.get(n, ()), request)] or names
        names = random.choices(names, [found.pools[name] or 1.0 for name in names])
    ticket.pool = names[0]
    own = usable.get(ticket.pool, [])
    lent = [b for backends in roster.with_model(found.borrow, model).values() for b in backends]

    needs = Needs(model, _context_class(own, request))
    job = Job(ticket, route, ticket.pool, needs, routes[route.name])
    backends = [backend for backend in own + lent if needs.met_by(backend)] or lent
    placement.appraise(job, backends, roster.pools[job.pool], random, now)
    return job


def has_backend(job: Job, roster: Roster) -> bool:
    for pool in _pools_for(job, roster):
        for backend in pool.usable:
            if job.needs.met_by(backend):
                return True
    return False


def has_prospects(job: Job, roster: Roster) -> bool:
    """Whether waiting could help. A backend that a reload has just added is read in a moment."""
    if job.route.background or has_backend(job, roster):
        return True
    return any(pool.unread for pool in _pools_for(job, roster))


def _pools_for(job: Job, roster: Roster) -> list[PoolState]:
    return [roster.pools[name] for name in (job.pool, *job.route.borrow) if name in roster.pools]


def stranded(jobs: Iterable[Job], roster: Roster) -> list[tuple[Job, str, Needs]]:
    """The jobs that wait for backends now lost and have others to go to, each with where."""
    found = []
    refuges: dict[tuple[str, str, Needs], tuple[str, Needs] | None] = {}
    for job in jobs:
        key = job.route.name, job.pool, job.needs
        if key not in refuges:
            refuges[key] = None if has_backend(job, roster) else _refuge(job, roster)
        if refuge := refuges[key]:
            found.append((job, *refuge))
        elif job.home is not None and not job.home.usable:
            found.append((job, job.pool, job.needs))
    return found


def _refuge(job: Job, roster: Roster) -> tuple[str, Needs] | None:
    """The first of its route's pools that has a backend, with a shorter context if need be."""
    weights = job.route.pools
    needs = job.needs._replace(min_context=0)
    for name in job.pool, *sorted(weights, key=lambda name: -weights[name]):
        if name in roster.pools and (backends := roster.pools[name].candidates(needs)):
            longest = max(backend.max_model_len or 0 for backend in backends)
            return name, needs._replace(min_context=min(longest, job.needs.min_context))
    return None


def reassign(job: Job, failed: Backend, policy: Policy, roster: Roster, *, longer: bool) -> bool:
    """Point a job away from the backend that failed it, if there is anywhere else to go."""
    route = job.route
    needs = job.needs._replace(avoid=job.needs.avoid | {failed.name})
    names = [job.pool, *route.pools]
    if longer:
        needs = needs._replace(min_context=(failed.max_model_len or 0) + 1)
        names += [*route.borrow, *policy.pools_open_to(job.ticket.request.tenant)]
    for relaxed in (needs, needs if longer else needs._replace(min_context=0)):
        for name in names:
            pool = roster.pools.get(name)
            backends = pool.candidates(relaxed) if pool else []
            if longer:
                backends = [backend for backend in backends if backend.max_model_len]
            if backends:
                if longer:  # the estimate may be what fell short, so take the longest
                    longest = max(backend.max_model_len or 0 for backend in backends)
                    relaxed = relaxed._replace(min_context=longest)
                job.pool = job.ticket.pool = name
                job.needs = relaxed
                return True
    job.needs = needs._replace(min_context=0)
    return not longer and job.pool in roster.pools and has_backend(job, roster)


def _overridden(slo: Slo, override: Slo | None) -> Slo:
    if override is None:
        return slo
    return Slo(
        override.ttft_s or slo.ttft_s, override.tpot_s or slo.tpot_s, override.itl_s or slo.itl_s
    )


def _any_holds(backends: Iterable[Backend], request: Request) -> bool:
    return any((b.max_model_len or math.inf) >= request.context_tokens for b in backends)


def _context_class(backends: list[Backend], request: Request) -> int:
    """The shortest context here that holds the request, or failing that the longest."""
    contexts = {backend.max_model_len for backend in backends if backend.max_model_len}
    enough = [context for context in contexts if context >= request.context_tokens]
    return min(enough) if enough else max(contexts, default=0)
