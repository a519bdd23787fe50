"""Chooses the backend for one job."""

import math
from random import Random

from admission import gates
from admission.backend import Backend
from admission.claim import Claim, Job
from admission.pacing import AIM
from admission.pool import PoolState
from admission.request import Bound, Gate

# No more backends than this are tried for one job at one moment.
_MOST_TRIED = 16
# On an H100, reading this many KV tokens costs a step as much as one more sequence does.
_KV_TOKENS_PER_SEQUENCE = 700
# Learned speeds within this ratio count as equal, so that noise does not skew the spread.
_SAME_SPEED = 1.4
# A job waits for its warm backend up to this many times the prefill that it saves there.
_WAIT_PER_SAVING = 4.0
# In a full pool that prefill is also taken from some other request, so it waits longer.
_WAIT_PER_SAVING_WHEN_FULL = 20.0
# A route that has been quiet for this long has no backend kept clear for it.
_QUIET_S = 30.0
_UNKNOWN_CONTEXT = 131_072


def ranked(job: Job, backends: list[Backend], random: Random) -> list[Backend]:
    """Best first: the wait for its own prefill and that before it, times the backend's load.

    As a product it needs no weights, and a cached prefix gives way once its backend is loaded in
    the same proportion. The fraction added to the load breaks ties.
    """
    if len(backends) == 1:
        return backends
    request = job.ticket.request
    speed = backends[0].speed
    fastest_s = min(backend.speed.base_s for backend in backends)

    def score(backend: Backend) -> float:
        tokens = request.prompt_tokens + backend.prefill.owed_tokens
        if backend.affinity:
            tokens -= backend.cache.cached_tokens(request)
        foreign_sequences, foreign_tokens = backend.foreign
        load = backend.sequences + foreign_sequences
        load += (backend.kv_tokens + foreign_tokens) / _KV_TOKENS_PER_SEQUENCE
        if backend.speed.base_s > _SAME_SPEED * fastest_s:
            load *= backend.speed.base_s / fastest_s
        return (tokens * speed.token_s + 2 * speed.base_s) * (load + 4 + random.random())

    return sorted(backends, key=score)


def appraise(
    job: Job, backends: list[Backend], pool: PoolState, random: Random, now: float
) -> None:
    """Set the job's cost, home and times from the backends that it may use."""
    ticket = job.ticket
    job.home, job.spilled, job.spill_at = None, True, math.inf
    if not backends:
        job.prefill_tokens = ticket.request.prompt_tokens - job.cached_tokens
        return
    hits = [(0, backends[0])]
    if ticket.request.prefix:
        hits = [(b.cache.cached_tokens(ticket.request) if b.affinity else 0, b) for b in backends]
        hits.sort(key=lambda hit: hit[0], reverse=True)
    warmest = hits[0][1]
    speed = warmest.speed
    claim = price(job, warmest)
    job.cost_s, job.cached_tokens = cost_s(claim, warmest), claim.cached_tokens
    job.prefill_tokens = claim.prefill_tokens
    due_at = ticket.arrived_at + (ticket.slo.ttft_s or math.inf)
    fastest = min(backends, key=lambda backend: backend.speed.token_s).speed
    job.late_at = due_at - claim.prefill_s * fastest.token_s / speed.token_s - fastest.base_s

    saving_s = speed.prefill_s(hits[0][0] - hits[1][0], hits[0][0]) if len(hits) > 1 else 0.0
    if saving_s <= speed.base_s:
        return
    job.home, job.home_cost_s = warmest, job.cost_s
    job.cost_s += saving_s
    # While others wait, no backend has time to spare for work that another has already done.
    if pool.queue.waiting or ranked(job, backends, random)[0] is warmest:
        step_s = warmest.full_step_s()
        job.spilled = False
        wait_s = saving_s * (_WAIT_PER_SAVING_WHEN_FULL if pool.full(now) else _WAIT_PER_SAVING)
        job.spill_at = min(now + wait_s + 2 * step_s, ticket.deadline)
        last_cold_start = due_at - 1.3 * (claim.prefill_s + saving_s) - 4 * step_s
        if last_cold_start > now:
            job.spill_at = min(job.spill_at, last_cold_start)


def price(job: Job, backend: Backend) -> Claim:
    """What the job would take from this backend."""
    request = job.ticket.request
    prompts = max(request.prompts, 1)
    prompt_tokens = max(backend.believable(request.prompt_tokens, prompts), 1)
    context_tokens = prompt_tokens / prompts
    cacheable = backend.affinity and bool(request.prefix) and prompt_tokens == request.prompt_tokens
    cached_tokens = backend.cache.cached_tokens(request) if cacheable else 0
    tokens = prompt_tokens - cached_tokens
    pairs = tokens * (context_tokens - tokens / prompts / 2)
    room = max((backend.max_model_len or _UNKNOWN_CONTEXT) - context_tokens, 1.0)
    max_tokens = room if request.max_tokens is None else min(request.max_tokens, room)
    repeats = max(request.sequences - prompts, 0) if backend.prefix_caching else 0
    stored_tokens = context_tokens + backend.block_tokens / 2  # the last block is half empty
    return Claim(
        job,
        request.sequences,
        stored_tokens,
        max_tokens,
        repeats * max(context_tokens - backend.block_tokens / 2, 0.0),
        cached_tokens,
        tokens,
        pairs,
        tokens * backend.speed.token_s + pairs * backend.speed.pair_s,
        job.ticket.slo.tpot_s if max_tokens > 1 else None,
        request.sequences * (stored_tokens + min(max_tokens, job.lengths.long_tokens)),
        cacheable,
    )


def cost_s(claim: Claim, backend: Backend, output_tokens: float | None = None) -> float:
    """The GPU time that a claim adds, with its route's usual output unless one is given."""
    if output_tokens is None:
        output_tokens = claim.job.lengths.mean(claim.max_tokens)
    decode_s = backend.speed.decode_s(output_tokens, claim.context_tokens)
    return claim.prefill_s + claim.sequences * decode_s


def place(
    job: Job, backends: list[Backend], pool: PoolState, random: Random, now: float
) -> tuple[Backend, Claim] | Bound:
    """The best of these open backends that can take the job, or what stopped it on the best one."""
    standing = [backend.refusals.get(job) for backend in backends]
    if standing[0] and all(refusal and now < refusal[1] for refusal in standing):
        return standing[0][0]

    ticket = job.ticket
    guest = job.route.background or pool.pool.name != job.pool
    host_tpot_s = None
    if guest:
        host_tpot_s = min((r.slo.tpot_s for r in pool.hosts if r.slo.tpot_s), default=None)
    impatient = not guest and job.past_halfway(now)
    terms = gates.Terms(guest, host_tpot_s, impatient, impatient and not pool.full(now))

    stopped: Bound | None = None
    for backend in ranked(job, backends, random)[:_MOST_TRIED]:
        bound, until = backend.refusals.get(job, (None, now))
        if bound is None or now >= until:
            backend.advance(now)
            claim = price(job, backend)
            bound = None if ticket.late else gates.lateness(backend, claim, now)
            bound = (
                bound
                or _gap_too_long(job, backend, pool)
                or _in_the_way(claim, backend, pool, terms, now)
                or gates.refusal(backend, claim, terms, now)
            )
            if bound is None:
                return backend, claim
            _remember_refusal(claim, backend, bound, now)
        if stopped is None or stopped.gate is Gate.TTFT:
            stopped = bound
    return stopped or Bound(Gate.YIELDED, 0, 0)


def could_be_on_time(job: Job, backends: list[Backend], now: float) -> bool:
    """Gates aside. Backlogs drain no faster than time passes, so a no is final."""
    nearest = sorted(backends, key=lambda backend: backend.prefill.owed_s)[:_MOST_TRIED]
    if job.home is not None and job.home.usable:
        nearest.append(job.home)
    return any(gates.lateness(backend, price(job, backend), now) is None for backend in nearest)


def _remember_refusal(claim: Claim, backend: Backend, bound: Bound, now: float) -> None:
    if bound.gate is Gate.TTFT:
        return  # it no longer applies once the job is late
    if len(backend.refusals) > 4 * _MOST_TRIED:
        backend.refusals.clear()
    # A projected peak moves slowly until something ends, and that clears this memory.
    steps = 4.0 if bound.gate in (Gate.KV, Gate.DECODE_STEP, Gate.ROUTE_LIMIT) else 0.5
    wait_s = steps * backend.decode_step_s()
    if bound.gate is Gate.TPOT:  # the slack that a large prompt lacks takes time to build
        wait_s += claim.prefill_s / 3
    backend.refusals[claim.job] = bound, now + wait_s


def _gap_too_long(job: Job, backend: Backend, pool: PoolState) -> Bound | None:
    itl_s = job.ticket.slo.itl_s
    if itl_s is not None and pool.pool.name != job.pool and backend.full_step_s() > itl_s:
        return Bound(Gate.DECODE_STEP, backend.full_step_s(), itl_s)
    return None


def _shut_s(backend: Backend, prefill_s: float, tpot_s: float | None) -> float:
    """How long this much prefill keeps a backend from starting anything else."""
    step_s = backend.decode_step_s()
    if tpot_s is None:
        return prefill_s * backend.full_step_s() / (backend.full_step_s() - step_s)
    return prefill_s / max(1 - step_s / (AIM * tpot_s), 0.05)


def _in_the_way(
    claim: Claim, backend: Backend, pool: PoolState, terms: gates.Terms, now: float
) -> Bound | None:
    """A long prefill shuts its backend for a while. Routes in a hurry need others left clear."""
    job = claim.job
    if terms.impatient:
        return None
    own_ttft_s = math.inf if terms.guest else job.ticket.slo.ttft_s or math.inf
    hurried = [r for r in pool.hosts if r.slo.ttft_s and r.slo.ttft_s < own_ttft_s / 2]
    if not hurried:
        return None
    ttft_s = min(route.slo.ttft_s or math.inf for route in hurried)
    tpot_s = backend.tpot_in_force_s(terms.host_tpot_s)
    if _shut_s(backend, claim.prefill_s, tpot_s) < ttft_s / 2:
        return None
    demands = [pool.demands[route.name] for route in hurried if route.name in pool.demands]
    active = any(now - demand.last_at < _QUIET_S for demand in demands)
    if terms.guest:
        wanted = math.ceil(pool.fleet_replicas(now)) if active else int(len(pool.usable) > 1)
    else:
        wanted = int(active and len(pool.usable) > 1)
    clear = 0
    for other in pool.usable:
        if clear >= wanted:
            break
        if other is not backend:
            owed_s = other.prefill_owed_s(now)
            if tpot_s is not None:
                owed_s -= min(other.pacer.credit_s(tpot_s), 0.0)
            clear += _shut_s(other, owed_s, tpot_s) < ttft_s / 2
    return Bound(Gate.YIELDED, 0, 0) if clear < wanted else None
