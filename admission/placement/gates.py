"""The gates that a request must pass to start on a backend.

To add one, define its `Gate`, write its check, and give the check a row in a table at the end.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from random import Random

from admission.denial import (
    FOR_FASTER_ROUTES,
    LENDER_ITL,
    ROUTE_LIMIT,
    ROUTE_SHARE,
    YIELDED,
    Denial,
    Gate,
)
from admission.job import Job
from admission.ledger import kv_use
from admission.ledger.holdings import ROOM_OVER_SHARE
from admission.ledger.kv_forecast import Burden, outlook_of
from admission.ledger.ledger import Ledger
from admission.ledger.pacing import AIM
from admission.ledger.reservation import Reservation
from admission.placement.cost import ttft_margin_s
from admission.pools.pool import PoolState

# A prompt may be expected to make this many running answers miss their TPOT. Most cost far fewer,
# so 2% or less miss in all. Past half of its wait, in a pool that is not full, it may cost one.
_MOST_MISSES = 0.07
_MOST_MISSES_AT_LAST = 1.0
# Best-effort work may fill this part of the slots, KV and TPOT. The rest is for the pool's own.
_BEST_EFFORT_ROOM = 0.8
_SMALL_BUDGET = 0.7  # of the one assumed; a budget is found to within less than that
# A route that has been quiet for this long has no backend kept clear for it.
_QUIET_S = 30.0

_EASE_PREFILL = "ease prefill: a larger max_num_batched_tokens, a pool for long prompts"
_PACED, _LOOSEN_TPOT = "prefill, which is paced to keep TPOT", "loosen the TPOT target"
SLOTS: Gate = Gate(
    "slots",
    "it needed {needed:,.0f} sequence slots of {limit:,.0f}",
    "sequence slots",
    "raise max_num_seqs, wherever it is set",
    opens_as_answers_end=True,
)
TOKEN_BUDGET: Gate = Gate(
    "token_budget",
    "{needed:,.0f} prompt tokens awaited prefill, of at most {limit:,.0f}",
    "prefill",
    _EASE_PREFILL,
)
KV: Gate = Gate(
    "kv",
    "KV use would have peaked at {needed:,.0f} tokens, against a limit of {limit:,.0f}",
    "KV cache",
    "make room: shorter contexts, more memory, an fp8 cache",
    reused_for_steps=4,  # a projected peak moves slowly until an answer ends
    opens_as_answers_end=True,
)
ADAPTERS: Gate = Gate(
    "adapters",
    "the batch would have had {needed:,.0f} LoRA adapters, of at most {limit:,.0f}",
    "the adapters that a batch may mix",
    "raise vLLM's --max-loras",
)
DECODE_STEP: Gate = Gate(
    "decode_step",
    "a step would have taken {needed}, against a limit of {limit}",
    "decode speed",
    _LOOSEN_TPOT,
    in_seconds=True,
    reused_for_steps=4,
    opens_as_answers_end=True,
)
PACING: Gate = Gate(
    "pacing",
    "prefill was {over} ahead of what running answers' TPOT allows",
    _PACED,
    _LOOSEN_TPOT,
    in_seconds=True,
)
TPOT: Gate = Gate(
    "tpot",
    "its prefill would have spoiled {needed:.2f} answers' TPOT, of at most {limit:.2f}",
    _PACED,
    _LOOSEN_TPOT,
    cleared_by_release=False,
)
TTFT: Gate = Gate(
    "ttft",
    "its first token was predicted at {needed}, against a target of {limit}",
    "prefill",
    _EASE_PREFILL,
    in_seconds=True,
)


@dataclass(slots=True)
class Proposal:
    """That one job should start on one backend now."""

    job: Job
    reservation: Reservation
    backend: Ledger
    pool: PoolState  # the backend's, which is not the job's if it borrows
    random: Random
    now: float
    best_effort: bool  # it borrows, or is on a background route
    impatient: bool  # half of its time is gone
    last_chance: bool  # and its pool is not full, so no other request will use the room
    fills: bool = False  # background work that can be paused, on a backend that is otherwise idle

    @property
    def owner_tpot_s(self) -> float | None:
        """The target that best-effort work must keep, even while the pool's own routes are idle."""
        return self.pool.strictest_tpot_s if self.best_effort else None

    @property
    def tpot_s(self) -> float | None:
        own_s, owner_s = self.reservation.tpot_s, self.owner_tpot_s
        return self.backend.tpot_in_force_s(
            min(own_s, owner_s) if own_s and owner_s else own_s or owner_s
        )


def check_capacity(backend: Ledger, now: float) -> Denial | None:
    """Why this backend takes no request now, if so."""
    if backend.idle:
        return None if backend.slots_limit(now) else Denial(SLOTS, 1, 0)
    for check in CAPACITY_CHECKS:
        if denial := check(backend, now):
            return denial
    return None


def check_request(proposal: Proposal) -> Denial | None:
    """Why a backend that has capacity cannot take this request, if so."""
    for check in ALWAYS_CHECKS if proposal.backend.idle else REQUEST_CHECKS:
        if denial := check(proposal):
            return denial
    return None


def ttft_overrun(backend: Ledger, reservation: Reservation, now: float) -> Denial | None:
    ticket = reservation.ticket
    target_s = ticket.slo.ttft_s
    if target_s is None:
        return None
    margin_s = ttft_margin_s(backend, reservation.prefill_s + backend.prefill.owed_s, target_s)
    ttft_s = now - ticket.arrived_at + reservation.predicted_s + margin_s
    return Denial(TTFT, ttft_s, target_s) if ttft_s > target_s else None


def _one_slot(backend: Ledger, now: float) -> Denial | None:
    needed, slots = backend.slots_taken + 1, backend.slots_limit(now)
    return Denial(SLOTS, needed, slots) if needed > slots else None


def _backlog(backend: Ledger, now: float) -> Denial | None:
    """Judged without the newcomer, so a prompt larger than the budget still runs."""
    tokens, limit = backend.prefill.backlog_tokens, backend.backlog_limit_tokens
    return Denial(TOKEN_BUDGET, tokens, limit) if tokens >= limit else None


def _pacing(backend: Ledger, now: float) -> Denial | None:
    if (tpot_s := backend.tpot_in_force_s()) is None:
        return None
    owed_s, credit_s = backend.prefill.owed_s, backend.pacer.credit_s(tpot_s) + backend.pacer.loan_s
    return Denial(PACING, owed_s, credit_s) if owed_s >= credit_s else None


def _ttft(proposal: Proposal) -> Denial | None:
    if proposal.job.ticket.late:
        return None
    return ttft_overrun(proposal.backend, proposal.reservation, proposal.now)


def _itl(proposal: Proposal) -> Denial | None:
    """A route does not borrow a backend whose steps are longer than its ITL target."""
    itl_s, backend = proposal.job.ticket.slo.itl_s, proposal.backend
    if (
        itl_s is not None
        and proposal.pool.name != proposal.job.pool
        and backend.full_step_s() > itl_s
    ):
        return Denial(ROUTE_LIMIT, backend.full_step_s(), itl_s, LENDER_ITL)
    return None


def _head_of_line(proposal: Proposal) -> Denial | None:
    """A long prefill blocks its backend, so others must stay clear for routes with a short TTFT."""
    backend, pool, now, ttft_s = (
        proposal.backend,
        proposal.pool,
        proposal.now,
        proposal.pool.shortest_ttft_s,
    )
    own_ttft_s = math.inf if proposal.best_effort else proposal.job.ticket.slo.ttft_s or math.inf
    if proposal.impatient or ttft_s >= own_ttft_s / 2:
        return None
    tpot_s = backend.tpot_in_force_s(proposal.owner_tpot_s)
    if _blocked_s(backend, proposal.reservation.prefill_s, tpot_s) < ttft_s / 2:
        return None
    urgent = (r.name for r in pool.owner_routes if r.slo.ttft_s and r.slo.ttft_s < own_ttft_s / 2)
    demands = (pool.demand.routes.get(name) for name in urgent)
    active = any(demand and now - demand.last_at < _QUIET_S for demand in demands)
    others = pool.whole.some(proposal.random)
    if proposal.best_effort and active:
        wanted = math.ceil(pool.demand.fleet_replicas(now) * len(others) / len(pool.usable))
    else:
        wanted = int(len(others) > 1 and (proposal.best_effort or active))
    clear = 0
    for other in others:
        if clear >= wanted:
            break
        if other is not backend:
            owed_s = other.prefill_owed_s(now)
            if tpot_s is not None:
                owed_s -= min(other.pacer.credit_s(tpot_s), 0.0)
            clear += _blocked_s(other, owed_s, tpot_s) < ttft_s / 2
    return Denial(YIELDED, 0, 0, FOR_FASTER_ROUTES) if clear < wanted else None


def _blocked_s(backend: Ledger, prefill_s: float, tpot_s: float | None) -> float:
    """How long this much prefill keeps a backend from starting anything else."""
    step_s = backend.decode_step_s()
    if tpot_s is None:
        return prefill_s * backend.full_step_s() / (backend.full_step_s() - step_s)
    return prefill_s / max(1 - step_s / (AIM * tpot_s), 0.05)


def _tenant_reserve(proposal: Proposal) -> Denial | None:
    """A tenant that is over its share of a backend must leave the last part to the others."""
    backend, quota, room = proposal.backend, proposal.job.quota, ROOM_OVER_SHARE
    if quota is None or not backend.holdings.is_over_share(quota, proposal.pool.tenants):
        return None
    if (tpot_s := backend.tpot_in_force_s(proposal.reservation.tpot_s)) is not None:
        tpot_s += backend.latency.base_s * (1 - room) / (room * AIM)  # limit only the rest
    return _slots_within(proposal, room) or _peak_within(proposal, room, tpot_s)


def _slots(proposal: Proposal) -> Denial | None:
    if proposal.best_effort:
        return _slots_within(proposal, _BEST_EFFORT_ROOM)
    # `check_capacity` has already found one slot.
    return _slots_within(proposal, 1.0) if proposal.reservation.sequences > 1 else None


def _slots_within(proposal: Proposal, room: float) -> Denial | None:
    backend = proposal.backend
    limit = math.ceil(room * backend.slots_limit(proposal.now))
    if backend.cluster and not backend.reservations:  # for one larger than our whole allotment
        limit = max(limit, backend.whole_slots - backend.cluster.peer_sequences)
    needed = backend.slots_taken + proposal.reservation.sequences
    return Denial(SLOTS, needed, limit) if needed > limit else None


def _adapters(proposal: Proposal) -> Denial | None:
    running, spec = proposal.backend.adapters, proposal.backend.spec
    if not running:
        return None
    adapter, most = spec.adapter_for(proposal.job.ticket.model), spec.info.max_adapters or 0
    if adapter is None or adapter in running or len(running) < most:
        return None
    return Denial(ADAPTERS, len(running) + 1, most)


def _route_share(proposal: Proposal) -> Denial | None:
    """A route's `max_backend_share`, of the slots and of the KV cache."""
    backend, route = proposal.backend, proposal.job.route
    if (share := route.max_backend_share) >= 1 or (proposal.fills and route.fills_idle):
        return None
    cohorts = [c for c in backend.forecast.cohorts.values() if c.sample.route.name == route.name]
    if not cohorts:
        return None
    sequences = proposal.reservation.sequences + sum(cohort.sequences for cohort in cohorts)
    used = sequences / max(backend.slots_limit(proposal.now), 1)
    if used <= share and (capacity := backend.spec.kv_capacity):
        total = outlook_of(proposal.reservation)
        for cohort in cohorts:
            total = total.plus(cohort.outlook(backend.steps))
        peak_tokens = backend.calibration.engine_tokens(total.kv_tokens.max(), sequences)
        fraction = backend.cluster.fraction if backend.cluster else 1.0
        used = float(peak_tokens) / max(fraction * capacity, 1.0)
    if used <= share:
        return None
    state = proposal.job.route_state  # what is offered includes all that wait, on every backend
    crowding = max((state.running + state.waiting) / (state.running + 1), 1.0)
    return Denial(ROUTE_LIMIT, used * crowding, share, ROUTE_SHARE)


def _best_effort_prefill(proposal: Proposal) -> Denial | None:
    """Best-effort work starts only with a backlog under one step, and pacing credit to spare."""
    if not proposal.best_effort:
        return None
    backend, prefill = proposal.backend, proposal.backend.prefill
    if prefill.backlog_tokens >= backend.budget_tokens:
        return Denial(TOKEN_BUDGET, prefill.backlog_tokens, backend.budget_tokens)
    if (tpot_s := proposal.tpot_s) is not None:
        spare_s = backend.pacer.spare_s(tpot_s)
        if prefill.owed_s >= spare_s:
            return Denial(PACING, prefill.owed_s, spare_s)
    return None


def _patient_backlog(proposal: Proposal) -> Denial | None:
    """Where the budget that was found is small, the backlog limit is many steps long.

    A route with a loose TTFT would keep it that long, and routes with a tight one would be late.
    """
    backend, own_ttft_s = proposal.backend, proposal.job.ticket.slo.ttft_s or math.inf
    if own_ttft_s <= 2 * proposal.pool.shortest_ttft_s or backend.spec.given_backlog_tokens:
        return None
    tokens, limit = backend.prefill.backlog_tokens, 2 * backend.budget_tokens * backend.spec.engines
    small = limit < _SMALL_BUDGET * backend.backlog_limit_tokens
    return Denial(TOKEN_BUDGET, tokens, limit) if small and tokens >= limit else None


def _pacing_debt(proposal: Proposal) -> Denial | None:
    """Only a short prompt that is still in time may start before a long one's debt is repaid."""
    backend, pacer, ticket = proposal.backend, proposal.backend.pacer, proposal.job.ticket
    if not pacer.loan_s or (tpot_s := backend.tpot_in_force_s()) is None:
        return None
    urgent = ticket.slo.ttft_s is not None and not ticket.late
    if urgent and proposal.reservation.prefill_s <= pacer.short_prefill_s:
        return None
    owed_s, credit_s = backend.prefill.owed_s, pacer.credit_s(tpot_s)
    return Denial(PACING, owed_s, credit_s) if owed_s >= credit_s else None


def _tpot(proposal: Proposal) -> Denial | None:
    """Pacing keeps the average. This protects answers that would end before it averages out."""
    backend, reservation = proposal.backend, proposal.reservation
    tpot_s = backend.tpot_in_force_s()
    if tpot_s is None or (proposal.last_chance and proposal.job.ticket.late):
        return None  # a pool with room does not shed a request for its size
    step_s, chunk, prefill = backend.decode_step_s(), backend.chunk_tokens, backend.prefill
    owed = Burden(prefill.owed_s, prefill.owed_tokens / chunk)
    added = Burden(reservation.prefill_s, reservation.prefill_tokens / chunk)
    if owed.seconds + added.seconds <= max(owed.steps + added.steps, 1.0) * (tpot_s - step_s):
        return None  # even the steps that carry it keep the target
    least_s = backend.latency.least_tpot_s
    misses = sum(
        cohort.added_misses(
            backend.steps, proposal.now, step_s, least_s, prefill.sent_s, owed, added
        )
        for cohort in backend.forecast.cohorts.values()
    )
    if backend.cluster and backend.sequences:  # the other gateways' answers fare as ours do
        misses *= 1 + backend.cluster.peer_sequences / backend.sequences
    allowed = _MOST_MISSES_AT_LAST if proposal.last_chance else _MOST_MISSES
    return Denial(TPOT, misses, allowed) if misses > allowed else None


def _peak(proposal: Proposal) -> Denial | None:
    return _peak_within(
        proposal, _BEST_EFFORT_ROOM if proposal.best_effort else 1.0, proposal.tpot_s
    )


def _peak_within(proposal: Proposal, room: float, tpot_s: float | None) -> Denial | None:
    """KV use and the decode step must both hold at their projected peaks."""
    backend, reservation, latency = proposal.backend, proposal.reservation, proposal.backend.latency
    foreign_sequences, foreign_tokens = backend.foreign_sequences, backend.foreign_kv_tokens
    kv_limit = room * kv_use.limit_tokens(backend, reservation)
    step_limit_s = math.inf if tpot_s is None else room * backend.pacer.peak_aim * tpot_s

    # Skip the forecast if the worst case fits.
    most_tokens = kv_use.upper_bound_tokens(backend, reservation.reserved_tokens)
    sequences = backend.sequences + reservation.sequences + foreign_sequences
    longest_step_s = latency.step_s(sequences, most_tokens + foreign_tokens)
    ceiling_tokens = room * backend.calibration.ceiling_tokens
    if most_tokens <= kv_limit and most_tokens <= ceiling_tokens and longest_step_s <= step_limit_s:
        return None

    newcomer = outlook_of(reservation)
    shared_tokens = reservation.repeated_tokens
    if backend.spec.affinity:
        prefixes = backend.prefixes
        shared_tokens += prefixes.held_tokens(reservation.ticket.request) * prefixes.trust
    peak_tokens = kv_use.peak_tokens(backend, newcomer, shared_tokens)
    if peak_tokens > kv_limit:
        return Denial(KV, peak_tokens, kv_limit)
    if most_tokens > ceiling_tokens:
        peak_tokens = kv_use.uncorrected_peak_tokens(backend, newcomer, shared_tokens)
        if peak_tokens > ceiling_tokens:
            return Denial(KV, peak_tokens, ceiling_tokens)
    if longest_step_s > step_limit_s:
        total = backend.forecast.outlook(backend.steps).plus(newcomer)
        steps_s = latency.sequence_s * total.sequences + latency.read_s * total.kv_tokens
        peak_s = latency.step_s(foreign_sequences, foreign_tokens) + float(steps_s.max())
        if peak_s > step_limit_s:
            return Denial(DECODE_STEP, peak_s, step_limit_s)
    return None


# In the order that they are applied. The first to deny a request is the gate that its record names.

# These give the same answer for every request.
CAPACITY_CHECKS: tuple[Callable[[Ledger, float], Denial | None], ...] = (
    _one_slot,
    _backlog,
    _pacing,
)
# An idle backend applies only these, so a request that is too big for any other gate runs alone.
ALWAYS_CHECKS: tuple[Callable[[Proposal], Denial | None], ...] = (
    _ttft,
    _itl,
    _head_of_line,
)
REQUEST_CHECKS = (
    *ALWAYS_CHECKS,
    _tenant_reserve,
    _slots,
    _adapters,
    _route_share,
    _best_effort_prefill,
    _patient_backlog,
    _pacing_debt,
    _tpot,
    _peak,
)
