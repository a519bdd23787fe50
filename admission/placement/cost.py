"""What a job would take of a backend, and from that its place in the queue."""

import math
from random import Random

from admission.job import Job
from admission.ledger.ledger import Ledger
from admission.ledger.reservation import Reservation
from admission.ledger.sampler import SIZE_MARGIN
from admission.placement.scoring import ranked
from admission.pools.pool import PoolState
from admission.request import Request

# A job waits for the backend with its prefix up to this many times the prefill that it saves there.
_WAIT_PER_SAVING = 4.0
# In a full pool that prefill is also taken from some other request, so it waits longer.
_WAIT_PER_SAVING_WHEN_FULL = 20.0
# The learned TTFT margin may take no more than this part of a target.
_MOST_MARGIN = 0.35
_UNKNOWN_CONTEXT = 131_072


def estimate(job: Job, backend: Ledger) -> Reservation:
    request, latency, spec = job.ticket.request, backend.latency, backend.spec
    prompts, sequences = request.prompts or 1, request.sequences
    prompt_tokens = spec.plausible_tokens(request.prompt_tokens, prompts) or 1
    context_tokens = prompt_tokens / prompts
    cacheable = bool(request.prefix) and spec.affinity and prompt_tokens == request.prompt_tokens
    cached_tokens = backend.prefixes.cached_tokens(request) if cacheable else 0
    max_tokens: float | None = request.max_tokens
    if job.ticket.interrupted:
        carried_tokens = job.ticket.carried_tokens
        prompt_tokens += carried_tokens
        context_tokens += carried_tokens
        cached_tokens = int(min(cached_tokens, job.most_cached_tokens))
        max_tokens = max_tokens and max(max_tokens - carried_tokens, 1)
    tokens = max(prompt_tokens - cached_tokens, 1)
    pairs = tokens * (context_tokens - tokens / prompts / 2)
    room = (spec.max_model_len or _UNKNOWN_CONTEXT) - context_tokens
    if max_tokens is None or max_tokens > room:
        max_tokens = 0 if max_tokens == 0 else max(room, 1.0)
    long_tokens = job.lengths.long_tokens
    half_block = spec.info.block_tokens / 2  # the last block is half empty
    stored_tokens = context_tokens + half_block
    repeated_tokens = 0.0
    if sequences > prompts and spec.info.prefix_caching:
        repeated_tokens = (sequences - prompts) * max(context_tokens - half_block, 0.0)
    return Reservation(
        job.ticket,
        job.route,
        job.quota,
        job.lengths,
        sequences,
        stored_tokens,
        max_tokens,
        repeated_tokens,
        cached_tokens,
        tokens,
        pairs,
        tokens * latency.token_s + pairs * latency.pair_s,
        job.ticket.slo.tpot_s if max_tokens > 1 else None,
        cacheable,
        job.session_home is backend,
        sequences * (stored_tokens + (max_tokens if max_tokens < long_tokens else long_tokens)),
    )


def estimate_now(job: Job, backend: Ledger, now: float) -> Reservation:
    """With the time of its first token, if it starts now."""
    backend.advance(now)
    reservation = estimate(job, backend)
    backend.predict_ttft(reservation)
    return reservation


def gpu_seconds(
    reservation: Reservation, backend: Ledger, output_tokens: float | None = None
) -> float:
    """The GPU time that it adds, with the usual output of its kind unless one is given."""
    if output_tokens is None:
        output_tokens = reservation.lengths.mean(reservation.max_tokens)
    decode_s = backend.latency.decode_s(output_tokens, reservation.context_tokens)
    return reservation.prefill_s + reservation.sequences * decode_s


def charged_gpu_seconds(reservation: Reservation, backend: Ledger, output_tokens: float) -> float:
    """What it added, and its part of each step's fixed cost: charges add up to the busy time.

    That part is at most what it would have cost alone, however long it stood still.
    """
    if backend.hosted:
        return 0.0
    steps = math.ceil(reservation.prefill_tokens / backend.chunk_tokens) + output_tokens
    shared_s = reservation.sequences * (backend.fixed_s - reservation.granted_fixed_s)
    fixed_s = min(shared_s, steps * backend.latency.base_s)
    return gpu_seconds(reservation, backend, output_tokens) + fixed_s


def ttft_margin_s(backend: Ledger, prefill_s: float, target_s: float) -> float:
    margin_s = backend.latency.ttft_margin_s + SIZE_MARGIN * prefill_s
    return margin_s if margin_s < _MOST_MARGIN * target_s else _MOST_MARGIN * target_s


def prepare_for_queue(
    job: Job, backends: list[Ledger], pool: PoolState, random: Random, now: float
) -> None:
    """Set its cost, when it turns late, and its preferred backend, from those that it may use."""
    ticket = job.ticket
    job.prefer(None)
    if not backends:
        job.prefill_tokens = float(ticket.request.prompt_tokens - job.cached_tokens)
        return
    warmest, saving_s = backends[0], 0.0
    if ticket.request.prefix and len(backends) > 1:
        warmest, saving_s = _warmest(ticket.request, backends)
    reservation = estimate(job, warmest)
    job.cost_s, job.cached_tokens = gpu_seconds(reservation, warmest), reservation.cached_tokens
    job.prefill_tokens = reservation.prefill_tokens
    latency = fastest = warmest.latency
    for backend in backends:
        if backend.latency.token_s < fastest.token_s:
            fastest = backend.latency
    due_at = ticket.arrived_at + (ticket.slo.ttft_s or math.inf)
    prefill_s = reservation.prefill_s * fastest.token_s / latency.token_s
    job.late_at = due_at - prefill_s - fastest.base_s
    if ttft_s := ticket.slo.ttft_s:
        steps = 2 + reservation.prefill_tokens / warmest.chunk_tokens
        alone_s = fastest.trip_s + prefill_s + steps * fastest.base_s
        job.unreachable = alone_s + ttft_margin_s(warmest, prefill_s, ttft_s) > ttft_s

    if saving_s <= latency.base_s:
        return
    job.preferred_cost_s = job.cost_s
    job.cost_s += saving_s
    until = math.inf
    # While others wait, no backend has time to spare for work that another has already done.
    if pool.queue.waiting or ranked(job, backends, random, now)[0] is warmest:
        step_s = warmest.full_step_s()
        full = pool.demand.fills_pool(now)
        wait_s = saving_s * (_WAIT_PER_SAVING_WHEN_FULL if full else _WAIT_PER_SAVING)
        until = min(now + wait_s + 2 * step_s, ticket.deadline)
        last_cold_start = due_at - 1.3 * (reservation.prefill_s + saving_s) - 4 * step_s
        if last_cold_start > now:
            until = min(until, last_cold_start)
    job.prefer(warmest, until)


def wait_for(job: Job, backend: Ledger, until: float) -> None:
    """It takes no other backend until then."""
    job.preferred_cost_s = gpu_seconds(estimate(job, backend), backend)
    job.prefer(backend, until)


def _warmest(request: Request, backends: list[Ledger]) -> tuple[Ledger, float]:
    """The backend with most of the prefix, and the prefill that it saves over the next best."""
    hits = [b.prefixes.cached_tokens(request) if b.spec.affinity else 0 for b in backends]
    next_most, most = sorted(hits)[-2:]
    warmest = backends[hits.index(most)]
    return warmest, warmest.latency.prefill_s(most - next_most, most)
