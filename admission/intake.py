"""Turns a ticket into a job: its route, targets, pool, eligible backends and cost."""

from collections.abc import Iterable, Iterator
from random import Random

from admission import placement
from admission.backend import Backend
from admission.claim import Job, Needs
from admission.policy import Match, Policy
from admission.pool import PoolState
from admission.request import Outcome, Request, Ticket
from admission.roster import Roster
from admission.route import RouteState
from admission.routing import Way


def make_job(
    ticket: Ticket,
    policy: Policy,
    roster: Roster,
    routes: dict[str, RouteState],
    random: Random,
    now: float,
) -> Job | Outcome:
    request = ticket.request
    ticket.model = model = policy.served_model(request.model)
    way = _find_way(request, model, roster)
    if not isinstance(way, Way):
        return way
    ticket.route = route = way.route
    ticket.slo = route.slo if request.slo is None else route.slo.overridden(request.slo)
    ticket.deadline = ticket.arrived_at + route.wait_limit_s(request.max_wait_s)

    if len(way.pools) == 1:
        (ticket.pool,) = way.pools
    else:
        ticket.pool = _choose_pool(way, request, model, roster, random)
    pool, state = roster.pools[ticket.pool], routes[route.name]
    needs = pool.needs(model, request.context_tokens)
    payer = request.fairness_id or request.tenant
    job = Job(ticket, route, pool.name, needs, state, state.lengths, payer)

    backends = placement.shortlist(request, pool.candidates(needs), random)
    if way.borrow:
        lenders = [roster.pools[name] for name in way.borrow]
        backends = backends + _lent(request, needs, lenders, random)
        backends = backends or _lent(request, Needs(model), lenders, random)
    placement.appraise(job, backends, pool, random, now)
    return job


def _find_way(request: Request, model: str | None, roster: Roster) -> Way | Outcome:
    way = roster.router.find(request, model)
    if not isinstance(way, Way):
        return way
    for name in way.pools:
        if not roster.pools[name].blank:
            return way
    # Its pools might have any model, but must not take those that a later route exists to serve.
    other = roster.strict_router.find(request, model)
    if isinstance(other, Way) and way.route.match in (Match(), other.route.match):
        return other
    return way


def _choose_pool(
    way: Way, request: Request, model: str | None, roster: Roster, random: Random
) -> str:
    up = [name for name in way.pools if roster.pools[name].candidates(Needs(model)).all]
    # A pool with a weight of zero is out of the split, and stands by for when the others are down.
    names = [name for name in up if way.pools[name] > 0] or up or list(way.pools)
    if len(names) == 1:
        return names[0]
    names = [name for name in names if _holds(roster.pools[name], request, model)] or names
    return random.choices(names, [way.pools[name] or 1.0 for name in names])[0]


def _holds(pool: PoolState, request: Request, model: str | None) -> bool:
    needs = pool.needs(model, request.context_tokens)
    if needs.min_context >= request.context_tokens:
        return True
    return any(backend.max_model_len is None for backend in pool.candidates(needs).all)


def _lent(request: Request, needs: Needs, pools: list[PoolState], random: Random) -> list[Backend]:
    shortlists = (placement.shortlist(request, pool.candidates(needs), random) for pool in pools)
    return [backend for shortlist in shortlists for backend in shortlist]


def has_backend(job: Job, roster: Roster) -> bool:
    for name in job.pool, *job.route.borrow:
        if name in roster.pools and roster.pools[name].candidates(job.needs).all:
            return True
    return False


def has_prospects(job: Job, roster: Roster) -> bool:
    """Whether waiting could help. A backend that a reload has just added is read in a moment."""
    if job.route.background or has_backend(job, roster):
        return True
    return any(roster.pools[name].unread for name in (job.pool, *job.route.borrow))


def stranded(jobs: Iterable[Job], roster: Roster) -> Iterator[tuple[Job, str, Needs]]:
    """The jobs that wait for backends now lost and have others to go to, each with where."""
    refuges: dict[tuple[str, str, Needs], tuple[str, Needs] | None] = {}
    for job in jobs:
        key = job.route.name, job.pool, job.needs
        if key not in refuges:
            refuges[key] = None if has_backend(job, roster) else _refuge(job, roster)
        if refuge := refuges[key]:
            yield job, *refuge
        elif job.home is not None and not job.home.usable:
            yield job, job.pool, job.needs


def _refuge(job: Job, roster: Roster) -> tuple[str, Needs] | None:
    """The first of its route's pools that has a backend, with a shorter context if need be."""
    weights = job.route.pools
    needs = job.needs._replace(min_context=0)
    for name in job.pool, *sorted(weights, key=lambda name: -weights[name]):
        if name in roster.pools and (backends := roster.pools[name].candidates(needs).all):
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
            backends = pool.candidates(relaxed).all if pool else []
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
