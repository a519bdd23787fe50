"""The ledger of one backend: what was sent to it and has not ended, and how far along that is."""

import math
from collections import Counter
from typing import NamedTuple

from admission.affinity import PrefixCache
from admission.claim import Ahead, Claim, Job
from admission.evidence import Evidence, Totals
from admission.lengths import OutputLengths
from admission.pacing import AIM, AIM_WHEN_BYPASSED, BYPASSED_SHARE, Pacer
from admission.policy import ASSUMED_MAX_NUM_BATCHED_TOKENS, ASSUMED_MAX_NUM_SEQS, Pool
from admission.prefill import PeerPrompts, PrefillBacklog
from admission.projection import KV_SIGMAS, NOTHING, Cohort, Outlook
from admission.request import Bound, Gate, Ticket
from admission.signals import BackendInfo, EngineLoad
from admission.speed import Speed

# The TPOT target in force is at least this many single-sequence steps, so a backend still batches.
LEAST_TPOT_STEPS = 1.5
# With async scheduling, a newcomer sits out the rest of one step and all of the next.
PIPELINE_STEPS = 1.5
_RAMP_UP_S = 5.0
_PEAK_KEPT_STEPS = 64
# Estimates err by less than this, so a prompt of more contexts is sure to be refused or truncated.
_MOST_CONTEXTS = 1.5


class Share(NamedTuple):
    """This gateway's part of a backend that several gateways use."""

    fraction: float  # of its KV cache
    slots: int
    peer_sequences: int = 0  # what the other gateways run there, which is not bypass traffic
    peer_kv_tokens: float = 0.0
    peer_tpot_s: float | None = None  # the strictest target among their requests


class Backend:
    def __init__(self, name: str, pool: Pool, now: float) -> None:
        self.name = name
        self.events = 0  # the relay counts output events here, and nothing else on the token path
        self.info: BackendInfo | None = None
        self.available = True
        self.draining = False
        self.leaving = False
        self.recovered_at = -math.inf
        self.share: Share | None = None

        self.speed = Speed()
        self.cache = PrefixCache()
        self.prefill = PrefillBacklog()
        self.pacer = Pacer()
        self.evidence = Evidence(self)

        self.claims: dict[Ticket, Claim] = {}
        self.cohorts: dict[OutputLengths, Cohort] = {}
        self.sequences = 0
        self.most_sequences = 0
        self.decoding = 0
        self.reserved_tokens = 0.0
        self.steps = 0.0  # tokens that a sequence decoding all along would have by now
        self.served = False
        self._context_tokens = 0.0
        self._decoding_context_tokens = self._decoding_max_tokens = 0.0
        self._first_steps = 0.0  # summed over decoding sequences
        self._repeated_tokens = 0.0
        self.watched = 0  # decoding sequences whose events reach us as they happen
        self._targets: Counter[float] = Counter()

        self._at = self._ticked_at = self._event_at = now
        self._events_seen = 0
        self._quiet_s = self._modelled_s = self._event_steps = 0.0
        self._sequence_steps = self._kv_reads = 0.0
        self._outlook: tuple[float, Outlook] | None = None
        self._last_peak = -math.inf, 0.0
        # What the gates last said, which stands until `recheck_at` or until the ledger changes.
        self.closed: Bound | None = None
        self.refusals: dict[Job, tuple[Bound, float]] = {}
        self.recheck_at = now
        self.configure(pool)

    def configure(self, pool: Pool) -> None:
        info = self.info or BackendInfo()
        self.pool = pool.name
        self.engines = max(info.engines, 1)
        self.models = frozenset(pool.models) or info.models  # empty when unknown
        self.max_model_len = pool.max_model_len or info.max_model_len
        self.kv_capacity = self.cache.capacity_tokens = pool.kv_cache_tokens or info.kv_cache_tokens
        self.block_tokens = info.block_tokens
        self.prefix_caching = info.prefix_caching
        self.affinity = pool.prefix_affinity and info.prefix_caching
        self.configured_slots = (pool.max_num_seqs or ASSUMED_MAX_NUM_SEQS) * self.engines
        self.budget_tokens = pool.max_num_batched_tokens or ASSUMED_MAX_NUM_BATCHED_TOKENS
        two_steps = 2 * self.budget_tokens
        self.backlog_limit_tokens = (pool.max_prefill_backlog_tokens or two_steps) * self.engines
        self.recheck()

    def recheck(self) -> None:
        self.recheck_at = -math.inf
        self.refusals.clear()
        self._outlook = None

    def _changed(self, *, freed: bool) -> None:
        """A new claim overturns no refusal, and a release only those for lack of room."""
        self.recheck_at = -math.inf
        self._outlook = None
        if freed and self.refusals:
            refusals = self.refusals.items() if self.claims else ()
            self.refusals = {job: kept for job, kept in refusals if kept[0].gate is Gate.TPOT}

    # What the ledger holds.

    @property
    def usable(self) -> bool:
        return self.info is not None and self.available and not (self.draining or self.leaving)

    def serves(self, model: str | None) -> bool:
        return model is None or not self.models or model in self.models

    @property
    def idle(self) -> bool:
        """Whether it runs nothing of ours, nor of another gateway's."""
        if self.claims or self.share is None:
            return not self.claims
        return not (self.share.peer_sequences or self.prefill.owed_s)

    @property
    def foreign(self) -> tuple[float, float]:
        """The sequences and KV tokens that are not in this ledger: peers', and bypass traffic."""
        sequences, tokens, _ = self.evidence.correction
        if self.share is None:
            return sequences, tokens
        return max(sequences, self.share.peer_sequences), max(tokens, self.share.peer_kv_tokens)

    @property
    def requests(self) -> int:
        return len(self.claims)

    @property
    def engine(self) -> EngineLoad | None:
        return self.evidence.load

    @property
    def decoding_kv_tokens(self) -> float:
        generated = max(0.0, self.decoding * self.steps - self._first_steps)
        return self._decoding_context_tokens + min(generated, self._decoding_max_tokens)

    @property
    def kv_tokens(self) -> float:
        return self.decoding_kv_tokens + self._context_tokens - self._decoding_context_tokens

    @property
    def shared_kv_tokens(self) -> float:
        return self.cache.shared_tokens * self.cache.trust + self._repeated_tokens

    @property
    def bypass_sequences(self) -> float:
        peers = self.share.peer_sequences if self.share else 0
        return max(0.0, self.evidence.correction.foreign_sequences - peers)

    @property
    def whole_slots(self) -> int:
        """For all gateways together."""
        return min(self.configured_slots, self.evidence.engine_slots or self.configured_slots)

    def slots_limit(self, now: float) -> int:
        limit = self.whole_slots
        if self.share:
            limit = min(limit, self.share.slots)
        ramp = (now - self.recovered_at) / _RAMP_UP_S
        return limit if ramp >= 1 else math.ceil(limit * max(ramp, 0.1))

    def outlook(self) -> Outlook:
        if self._outlook is None or abs(self.steps - self._outlook[0]) > 4:
            total = NOTHING
            for cohort in self.cohorts.values():
                total = total.plus(cohort.outlook(self.steps))
            self._outlook = self.steps, total
            high_tokens = total.kv_tokens + KV_SIGMAS * total.kv_variance**0.5
            self._last_peak = self.steps, float(high_tokens.max())
        return self._outlook[1]

    def kv_ceiling_tokens(self) -> float:
        """A cheap figure that the projected peak is under: the last one, with all added since."""
        ceiling = self.reserved_tokens
        steps, peak_tokens = self._last_peak
        if 0 <= self.steps - steps < _PEAK_KEPT_STEPS:
            ceiling = min(ceiling, peak_tokens + self.sequences * (self.steps - steps))
        return max(ceiling, self.kv_tokens)

    def totals(self) -> Totals:
        return Totals(
            self._at,
            self._quiet_s,
            self._modelled_s,
            self.steps,
            self._event_steps,
            self._sequence_steps,
            self._kv_reads,
            self.prefill.done_tokens,
            self.prefill.done_pairs,
            self.prefill.owed_s,
        )

    # What the learned speed makes of it.

    def batch(self) -> tuple[float, float]:
        """The sequences that decode in a step, and the KV tokens they read."""
        foreign_sequences, foreign_tokens = self.foreign
        return self.decoding + foreign_sequences, self.decoding_kv_tokens + foreign_tokens

    def decode_step_s(self) -> float:
        return self.speed.step_s(*self.batch())

    @property
    def chunk_tokens(self) -> float:
        return max(self.budget_tokens - self.decoding / self.engines, self.budget_tokens / 8)

    def full_step_s(self) -> float:
        """The longest gap between two tokens."""
        return self.decode_step_s() + self.speed.token_s * self.chunk_tokens

    @property
    def least_tpot_s(self) -> float:
        return LEAST_TPOT_STEPS * self.speed.step_s(1, 1000)

    @property
    def own_tpot_s(self) -> float | None:
        return min(self._targets, default=None)

    def tpot_in_force_s(self, newcomer_s: float | None = None) -> float | None:
        strictest_s = min(self._targets) if self._targets else newcomer_s
        if self.share and self.share.peer_tpot_s:
            strictest_s = min(self.share.peer_tpot_s, strictest_s or math.inf)
        if strictest_s is None:
            return None
        return max(min(strictest_s, newcomer_s or strictest_s), self.least_tpot_s)

    def prefill_owed_s(self, now: float) -> float:
        self.advance(now)
        return self.prefill.owed_s

    @property
    def scrape_interval_s(self) -> float:
        """A scrape costs vLLM about 14 ms, so it is hurried only when nothing else shows pace."""
        if not self.claims:
            return 2.0
        unwatched = self._targets and not self.watched
        return 0.25 if unwatched or not self.speed.settled else 1.0

    def believable(self, tokens: int, sequences: int = 1) -> int:
        """No more tokens than so many sequences could have here."""
        if self.max_model_len is None:
            return tokens
        return min(tokens, int(_MOST_CONTEXTS * self.max_model_len * sequences))

    def ahead_of(self, prefill_tokens: float) -> Ahead:
        chunk = self.chunk_tokens
        owed_tokens = self.prefill.owed_tokens / self.engines
        steps: float = math.ceil(prefill_tokens / chunk)
        if not self.idle or self.evidence.correction.foreign_sequences:
            steps = max(PIPELINE_STEPS + steps, 0.5 + (owed_tokens + prefill_tokens) / chunk)
        return Ahead(steps, owed_tokens, self.prefill.owed_s / self.engines)

    def first_token_s(self, ahead: Ahead, prefill_s: float) -> float:
        """From now to the first token of such a prompt, with no margin."""
        return self.speed.trip_s + ahead.steps * self.decode_step_s() + ahead.prefill_s + prefill_s

    # Events. The caller advances the ledger to `now` before any of them.

    def advance(self, now: float) -> None:
        took_s = max(now - self._at, 0.0)
        events = self.events - self._events_seen
        if not took_s and not events:
            return
        self._events_seen = self.events
        batch = self.batch()
        step_s = self.speed.step_s(*batch)
        prefill_s, prefilled = self.prefill.advance(self._at, now)
        self._at += took_s

        steps = 0.0
        if not self.decoding:
            self._quiet_s += took_s - prefill_s
        elif events and self.watched:
            self._event_at = now
            self._event_steps += events / self.watched
            steps = events / self.watched * self.evidence.tokens_per_event
        elif not self.watched or self._silent(now - self._event_at):
            self._modelled_s += took_s
            steps = (took_s - prefill_s) / step_s
        self.steps += steps
        self._sequence_steps += steps * batch[0]
        self._kv_reads += steps * (batch[1] + self.decoding * steps / 2)

        tpot_s = self.tpot_in_force_s()
        if tpot_s is not None and self.decoding:
            bypassed = self.bypass_sequences > BYPASSED_SHARE * batch[0]
            self.pacer.run(steps, took_s, tpot_s, AIM_WHEN_BYPASSED if bypassed else AIM)
        elif tpot_s is not None and self.share and self.share.peer_tpot_s:
            self.pacer.run((took_s - prefill_s) / step_s, took_s, tpot_s)
        else:
            self.pacer.rest()

        for claim, at in prefilled:
            if not claim.job.ticket.request.streaming:
                self._start_decoding(claim, at, self.steps - (now - at) / step_s)
        if now - self._ticked_at > 0.25:
            self._ticked_at = now
            self.evidence.tick(now)

    def _silent(self, quiet_s: float) -> bool:
        """Streams quiet for long enough say nothing of the pace: a parser may hold tokens."""
        return quiet_s > 1.0 and quiet_s > 8 * self.full_step_s() * self.evidence.tokens_per_event

    def shift_steps(self, steps: float) -> None:
        self.steps += steps
        if (tpot_s := self.tpot_in_force_s()) is not None:
            self.pacer.run(steps, 0.0, tpot_s)

    def take(self, claim: Claim, now: float) -> None:
        request = claim.job.ticket.request
        claim.granted_at = now
        claim.ahead = self.ahead_of(claim.prefill_tokens)
        claim.predicted_s = self.first_token_s(claim.ahead, claim.prefill_s)
        self._owe_prefill(claim, now)

        self.served = True
        self._last_peak = self._last_peak[0], self._last_peak[1] + claim.reserved_tokens
        self.claims[claim.job.ticket] = claim
        lengths = claim.job.lengths
        if lengths not in self.cohorts:
            self.cohorts[lengths] = Cohort(lengths)
        self.cohorts[lengths].add(claim)
        self._count(claim, 1)
        self.most_sequences = max(self.most_sequences, self.sequences)
        if claim.cached_prefix:
            self.cache.hold(request)
        self._changed(freed=False)

    def take_peer_prompts(self, tokens: float, attention_pairs: float, now: float) -> None:
        prefill_s = tokens * self.speed.token_s + attention_pairs * self.speed.pair_s
        self._owe_prefill(PeerPrompts(tokens, attention_pairs, prefill_s), now)
        self._changed(freed=False)

    def _owe_prefill(self, prompts: Claim | PeerPrompts, now: float) -> None:
        step_s = self.decode_step_s()
        prompts.prefill_from = now + (0.0 if self.idle else PIPELINE_STEPS * step_s)
        carried_s = step_s * prompts.prefill_tokens / self.chunk_tokens
        prompts.prefill_takes_s = (prompts.prefill_s + carried_s) / self.engines
        self.prefill.add(prompts, self.budget_tokens)
        self.pacer.charge(prompts.prefill_s)

    def _count(self, claim: Claim, sign: int) -> None:
        self.sequences += sign * claim.sequences
        self.reserved_tokens += sign * claim.reserved_tokens
        self._context_tokens += sign * claim.sequences * claim.context_tokens
        self._repeated_tokens += sign * claim.repeated_tokens
        if claim.tpot_s is not None:
            self._targets[claim.tpot_s] += sign
            if not self._targets[claim.tpot_s]:
                del self._targets[claim.tpot_s]

    def _count_decoding(self, claim: Claim, first_step: float, sign: int) -> None:
        self.decoding += sign * claim.sequences
        self._decoding_context_tokens += sign * claim.sequences * claim.context_tokens
        self._decoding_max_tokens += sign * claim.sequences * claim.max_tokens
        self._first_steps += sign * claim.sequences * first_step
        if claim.job.ticket.request.streaming and not claim.paused:
            self.watched += sign * claim.sequences

    def _start_decoding(self, claim: Claim, at: float, step: float) -> None:
        ticket = claim.job.ticket
        if not ticket.request.streaming and ticket.slo.ttft_s is not None:
            at = ticket.arrived_at + ticket.slo.ttft_s  # it is judged end to end
        claim.first_step = step
        self._count_decoding(claim, step, 1)
        self.cohorts[claim.job.lengths].start_decoding(claim, step, at)
        self.recheck_at = -math.inf

    def first_token(self, claim: Claim, now: float) -> None:
        if claim.first_step is not None:
            return
        self.evidence.observe_first_token(claim, now)
        if not self.watched:
            self._event_at = now
        self.prefill.remove(claim, prefilled=True)
        self._start_decoding(claim, now, self.steps)

    def set_paused(self, claim: Claim, paused: bool) -> None:
        if claim.paused != paused and claim.first_step is not None:
            self._count_decoding(claim, claim.first_step, -1)
            claim.paused = paused
            self._count_decoding(claim, claim.first_step, 1)
        claim.paused = paused

    def release(self, claim: Claim, output_tokens: int) -> None:
        kv_before = self.kv_tokens
        del self.claims[claim.job.ticket]
        cohort = self.cohorts[claim.job.lengths]
        cohort.remove(claim)
        if not cohort.claims:
            del self.cohorts[claim.job.lengths]
        self._count(claim, -1)
        if claim.first_step is None:
            self.prefill.remove(claim, prefilled=output_tokens > 0)
        else:
            self._count_decoding(claim, claim.first_step, -1)
        if claim.cached_prefix:
            self.cache.release(claim.job.ticket.request, output_tokens)
        if not self.claims:  # rounding must not leave a remainder in an empty ledger
            self.reserved_tokens = self._context_tokens = self._repeated_tokens = 0.0
            self._decoding_context_tokens = self._decoding_max_tokens = self._first_steps = 0.0
        self.evidence.released_sequences += claim.sequences
        self.evidence.discounted_tokens *= self.kv_tokens / max(kv_before, 1.0)
        self._changed(freed=True)
