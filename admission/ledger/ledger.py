"""The ledger of one backend: what was sent to it and has not ended, and how far along that is.

It reads the estimators and never trains them. That is the job of `reconciler` and `sampler`.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

from admission.backend import BackendSpec, ProgressOwed
from admission.estimators.budget import FIRST_BUDGET_TOKENS, BudgetFinder
from admission.estimators.kv_calibration import KvCalibration
from admission.estimators.latency import LatencyModel
from admission.estimators.output_length import OutputLengthModel
from admission.estimators.prefix_index import PrefixIndex
from admission.estimators.slots import SlotFinder
from admission.ledger.denial_cache import DenialCache
from admission.ledger.holdings import Holdings
from admission.ledger.kv_forecast import KvForecast
from admission.ledger.observed import Observed
from admission.ledger.pacing import BYPASSED_SHARE, Pacer
from admission.ledger.prefill import PeerPrompts, PrefillBacklog
from admission.ledger.reservation import Ahead, Reservation
from admission.policy import Pool
from admission.request import Ticket
from admission.signals import BackendInfo

# With async scheduling, a newcomer sits out the rest of one step and all of the next.
_PIPELINE_STEPS = 1.5
# Under speculative decoding, answers in one batch differ in pace by the drafts that each accepts.
# This is two standard deviations under the target for an answer of 100 tokens.
_SPECULATIVE_TPOT = 0.85
_RAMP_UP_S = 5.0  # slow start, for a backend that has just recovered with a cold cache
_TICK_S = 0.25  # as often as the fastest scrapes


class ClusterShare(NamedTuple):
    """This gateway's allotment of a backend that several gateways use, and what they run there."""

    fraction: float  # of its KV cache
    slots: int
    peer_sequences: int = 0  # which are not bypass traffic
    peer_kv_tokens: float = 0.0
    peer_tpot_s: float | None = None  # the strictest target among their requests
    peer_session_tokens: float = 0.0  # of `peer_kv_tokens`, in turns whose sessions have room
    peer_shared_tokens: float = 0.0  # and of those, in prefixes that sessions share
    peer_waiting_tokens: float = 0.0  # of sessions with room, whose turns wait at other gateways


class Totals(NamedTuple):
    """The ledger's running totals at one moment. The time between two of them is a window."""

    at: float
    quiet_s: float  # with nothing decoding
    modelled_s: float  # decoding with no stream to show it
    steps: float
    event_steps: float
    modelled_steps: float
    started_sequences: int
    sequence_steps: float
    kv_reads: float
    prompt_tokens: float
    attention_pairs: float
    owed_s: float


_NO_PEERS = ClusterShare(1.0, 0)
_NO_PREFILL: tuple[float, list[tuple[Reservation, float]]] = 0.0, []


class Ledger:
    def __init__(self, name: str, pool: Pool, now: float) -> None:
        self.name = name
        self.events = 0  # written by the relay
        # Written by the registry.
        self.info: BackendInfo | None = None
        self.available = True
        self.draining = False
        self.leaving = False
        self.recovered_at = -math.inf
        self.on_tick: Callable[[float], None] | None = None

        self.latency = LatencyModel()
        self.prefixes = PrefixIndex()
        self.slots = SlotFinder()
        self.budget = BudgetFinder()
        self.calibration = KvCalibration()
        self.observed = Observed()

        self.prefill = PrefillBacklog()
        self.pacer = Pacer()
        self.forecast = KvForecast()
        self.holdings = Holdings()
        self.denials = DenialCache(now)
        self.cluster: ClusterShare | None = None
        self.ranks: list[Ledger] = []  # all those of its server, if it is a data-parallel rank

        self.reservations: dict[Ticket, Reservation] = {}
        self.background: dict[Reservation, None] = {}  # those on background routes
        self._foreground_left_at = -math.inf
        self.adapters: dict[str, int] = {}  # the requests on each
        self.sequences = self.decoding = 0
        self.watched = 0  # decoding sequences whose events reach us as they happen
        self.steps = 0.0  # tokens that a sequence decoding all along would have by now
        self.fixed_s = 0.0  # its equal part of the fixed cost of all steps, had it been here too
        self.kv_tokens = self.decoding_kv_tokens = self.reserved_tokens = 0.0
        self.session_tokens = 0  # the prompts of turns whose sessions have room here
        self.discounted_tokens = 0.0  # of `kv_tokens`, that the usage gauge says are not held
        self.own_tpot_s: float | None = None  # the strictest target among its reservations
        self.has_served = False
        self.released_sequences_total = 0
        # What runs there and is not in this ledger: peers' requests, and traffic that bypasses all.
        self.foreign_sequences = self.foreign_kv_tokens = self.bypass_sequences = 0.0

        self._context_tokens = self._repeated_tokens = 0.0
        self._decoding_context_tokens = self._decoding_max_tokens = 0.0
        self._first_steps = 0.0  # summed over decoding sequences
        self._targets: dict[float, int] = {}
        self._at = self._ticked_at = self._event_at = now
        self._events_seen = self._started_sequences = 0
        self._quiet_s = self._modelled_s = self._event_steps = 0.0
        self._sequence_steps = self._kv_reads = self._modelled_steps = 0.0
        self.configure(pool)

    # Its limits.

    def configure(self, pool: Pool) -> None:
        self.pool, self._shared_aliases = pool.name, pool.shared_aliases
        self.hosted = pool.hosted
        self.spec = spec = BackendSpec.of(self.info or BackendInfo(), pool)
        self.prefixes.set_capacity(spec.cache_tokens)
        self.calibration.set_hybrid(spec.info.hybrid)
        self._count_budget()
        self.recheck()

    def forget_limits(self) -> None:
        """Its engine may have been restarted with others."""
        for finder in self.slots, self.budget, self.calibration:
            finder.forget()
        self._count_budget()

    def set_ranks(self, ranks: list["Ledger"]) -> None:
        if not self.ranks:
            self.latency.limit_lone_step(0.0)  # until the sampler has timed one
        self.ranks = ranks

    def set_cluster(self, cluster: ClusterShare | None) -> None:
        if cluster != self.cluster:
            self.cluster = cluster
            self._count_foreign()
            self.recheck()

    def apply_correction(self, discounted_tokens: float) -> None:
        """Call when `observed.correction` has changed."""
        self.discounted_tokens = discounted_tokens
        self._count_foreign()

    def recheck(self) -> None:
        self.denials.clear()
        self.forecast.forget()

    @property
    def whole_slots(self) -> int:
        """For all gateways together."""
        return self.slots.limit(self.spec.given_slots, self.watched)

    def slots_limit(self, now: float) -> int:
        limit = self.whole_slots
        if self.cluster:
            limit = min(limit, self.cluster.slots)
        ramp = (now - self.recovered_at) / _RAMP_UP_S
        return limit if ramp >= 1 else math.ceil(limit * max(ramp, 0.1))

    # What it holds.

    @property
    def usable(self) -> bool:
        return self.info is not None and self.available and not (self.draining or self.leaving)

    @property
    def idle(self) -> bool:
        """Whether it runs nothing of ours, nor of another gateway's."""
        if self.reservations or self.cluster is None:
            return not self.reservations
        return not (self.cluster.peer_sequences or self.prefill.owed_s)

    @property
    def requests(self) -> int:
        return len(self.reservations)

    def foreground_at(self, now: float) -> float:
        """When it last ran anything but background work."""
        return now if len(self.reservations) > len(self.background) else self._foreground_left_at

    def model_for(self, name: str | None) -> str | None:
        """The model that a name stands for here."""
        shared = self._shared_aliases.get(name or "", ())
        return next((model for model in shared if self.spec.serves(model)), name)

    @property
    def slots_taken(self) -> int:
        """Our sequences, and our part of those that bypass every gateway."""
        if not self.bypass_sequences:
            return self.sequences
        return self.sequences + int((self.cluster or _NO_PEERS).fraction * self.bypass_sequences)

    @property
    def shared_kv_tokens(self) -> float:
        return self.prefixes.shared_tokens * self.prefixes.trust + self._repeated_tokens

    @property
    def advancing_at(self) -> float:
        return self.observed.advancing_at

    @property
    def scrape_interval_s(self) -> float:
        """A scrape costs vLLM about 14 ms, so it is hurried only when nothing else shows pace."""
        if not self.reservations:
            return 2.0
        unwatched = self._targets and not self.watched
        return 0.25 if unwatched or self.observed.in_doubt or not self.latency.settled else 1.0

    def progress_owed(self, now: float) -> ProgressOwed:
        unpaused = [each for each in self.reservations.values() if not each.paused]
        return ProgressOwed(
            bool(unpaused),
            any(each.ticket.request.streaming for each in unpaused),
            self.sequences >= self.slots_limit(now),
            self.prefill_owed_s(now),
        )

    def totals(self) -> Totals:
        return Totals(
            self._at,
            self._quiet_s,
            self._modelled_s,
            self.steps,
            self._event_steps,
            self._modelled_steps,
            self._started_sequences,
            self._sequence_steps,
            self._kv_reads,
            self.prefill.done_tokens,
            self.prefill.done_pairs,
            self.prefill.owed_s,
        )

    # Times, by the latency model.

    @property
    def step_coefficients_s(self) -> tuple[float, float, float, float, float]:
        return self.latency.coefficients_s

    def decode_step_s(self) -> float:
        latency = self.latency
        sequences_s = latency.sequence_s * (self.decoding + self.foreign_sequences)
        reads_s = latency.read_s * (self.decoding_kv_tokens + self.foreign_kv_tokens)
        return latency.base_s + sequences_s + reads_s

    def full_step_s(self) -> float:
        """The longest gap between two tokens."""
        return self.decode_step_s() + self.latency.token_s * self.chunk_tokens

    def tpot_in_force_s(self, newcomer_s: float | None = None) -> float | None:
        tpot_s = self.own_tpot_s
        if newcomer_s and (tpot_s is None or newcomer_s < tpot_s):
            tpot_s = newcomer_s
        if self.cluster and self.cluster.peer_tpot_s:
            tpot_s = min(self.cluster.peer_tpot_s, tpot_s or math.inf)
        if tpot_s:
            aim = self.latency.steadiness.aim
            tpot_s *= min(aim, _SPECULATIVE_TPOT) if self.observed.speculates else aim
        if tpot_s is None or tpot_s > self.latency.least_tpot_s:
            return tpot_s
        return self.latency.least_tpot_s

    def prefill_owed_s(self, now: float) -> float:
        self.advance(now)
        return self.prefill.owed_s

    def predict_ttft(self, reservation: Reservation) -> None:
        """Note in it how long its first token would take from now, with no margin."""
        chunk, tokens = self.chunk_tokens, reservation.prefill_tokens
        owed_tokens = self.prefill.owed_tokens / self.spec.engines
        owed_s = self.prefill.owed_s / self.spec.engines
        steps = float(math.ceil(tokens / chunk))
        if self.reservations or not self.idle or self.observed.correction.foreign_sequences:
            steps = max(_PIPELINE_STEPS + steps, 0.5 + (owed_tokens + tokens) / chunk)
        reservation.ahead = Ahead(steps, owed_tokens, owed_s)
        steps_s = steps * self.decode_step_s()
        reservation.predicted_s = self.latency.trip_s + steps_s + owed_s + reservation.prefill_s

    # The passing of time.

    def advance(self, now: float) -> None:
        took_s = now - self._at if now > self._at else 0.0
        events = self.events - self._events_seen
        if not took_s and not events:
            return
        self._events_seen = self.events
        step_s = self.decode_step_s()
        prefill = self.prefill
        prefill_s, prefilled = prefill.advance(self._at, now) if prefill.queue else _NO_PREFILL
        self._at += took_s
        if self.sequences and took_s > prefill_s:
            fixed_s = (took_s - prefill_s) / step_s * self.latency.base_s
            self.fixed_s += fixed_s / (self.sequences + self.foreign_sequences)

        if self.decoding:
            self._decode(events, took_s, (took_s - prefill_s) / step_s)
        else:
            self._quiet_s += took_s - prefill_s
            if self.cluster and self.cluster.peer_tpot_s and (tpot_s := self.tpot_in_force_s()):
                self.pacer.run((took_s - prefill_s) / step_s, took_s, tpot_s, prefill.owed_s)
            else:
                self.pacer.rest()

        for reservation, at in prefilled:
            if not reservation.ticket.request.streaming:
                self._start_decoding(reservation, at, self.steps - (now - at) / step_s)
        if now - self._ticked_at > _TICK_S:
            self._ticked_at = now
            if self.on_tick is not None:
                self.on_tick(now)
            self._count_budget()
            if answer_tokens := self.forecast.shortest_mean_tokens():
                self.pacer.expect(answer_tokens)

    def _decode(self, events: int, took_s: float, modelled_steps: float) -> None:
        """Count the steps that events show, or with no stream to watch those that time allowed."""
        steps = 0.0
        if events and self.watched:
            self._event_at = self._at
            self._event_steps += events / self.watched
            steps = events / self.watched * self.observed.tokens_per_event
        elif not self.watched or self._is_silent(self._at - self._event_at):
            self._modelled_s += took_s
            self._modelled_steps += modelled_steps
            steps = modelled_steps
        sequences = self.decoding + self.foreign_sequences
        if steps:
            kv_tokens = self.decoding_kv_tokens + self.foreign_kv_tokens
            self._sequence_steps += steps * sequences
            self._kv_reads += steps * (kv_tokens + self.decoding * steps / 2)
            self.steps += steps
            self._count_kv()
        if tpot_s := self.tpot_in_force_s():
            bypassed = self.bypass_sequences > BYPASSED_SHARE * sequences
            self.pacer.run(steps, took_s, tpot_s, self.prefill.owed_s, bypassed)
        else:
            self.pacer.rest()

    def _is_silent(self, quiet_s: float) -> bool:
        """Streams this quiet say nothing of the pace: a parser may hold tokens."""
        return quiet_s > 1.0 and quiet_s > 8 * self.full_step_s() * self.observed.tokens_per_event

    def shift_steps(self, steps: float) -> None:
        """The engine's counters show so many steps more than were counted."""
        self.steps += steps
        self._count_kv()
        if tpot_s := self.tpot_in_force_s():
            self.pacer.run(steps, 0.0, tpot_s, self.prefill.owed_s)

    # A reservation's life. The caller advances the ledger to `now` first.

    def take(self, reservation: Reservation, now: float) -> None:
        """It must have been through `predict_ttft` at this moment."""
        ticket = reservation.ticket
        reservation.granted_at, reservation.granted_step = now, self.steps
        reservation.granted_fixed_s = self.fixed_s
        self._owe_prefill(reservation, now)
        self.has_served = True
        self.reservations[ticket] = reservation
        if reservation.route.background:
            self.background[reservation] = None
        self.forecast.add(reservation, self.prefill.sent_s)
        self._count(reservation, 1)
        if self.spec.info.max_adapters and (adapter := self.spec.adapter_for(ticket.model)):
            reservation.adapter = adapter
            self.adapters[adapter] = self.adapters.get(adapter, 0) + 1
        if reservation.cached_prefix:
            self.prefixes.hold(ticket.request)

    def take_peer_prompts(self, tokens: float, attention_pairs: float, now: float) -> None:
        prefill_s = tokens * self.latency.token_s + attention_pairs * self.latency.pair_s
        self._owe_prefill(PeerPrompts(tokens, attention_pairs, prefill_s), now)

    def _owe_prefill(self, prompts: Reservation | PeerPrompts, now: float) -> None:
        step_s = self.decode_step_s()
        prompts.prefill_from = now + (0.0 if self.idle else _PIPELINE_STEPS * step_s)
        carried_s = step_s * prompts.prefill_tokens / self.chunk_tokens
        prompts.prefill_takes_s = (prompts.prefill_s + carried_s) / self.spec.engines
        self.prefill.add(prompts, self._backlog_step_tokens)
        self.pacer.charge(prompts.prefill_s, self.tpot_in_force_s())
        self.denials.load_rose()

    def first_token(self, reservation: Reservation, now: float) -> None:
        if not self.watched:
            self._event_at = now
        if reservation.first_step is None:
            self.prefill.remove(reservation, prefilled=True)
            self._start_decoding(reservation, now, self.steps)
        else:
            self._count_decoding(reservation, reservation.first_step, -1)
            reservation.hidden = False
            self._count_decoding(reservation, reservation.first_step, 1)

    def start_hidden(self, reservation: Reservation, now: float) -> None:
        """A stream that is running though it shows nothing, as while its thinking is hidden.

        Its tokens count from now. It may only be slow, and would then be expected to end too soon.
        """
        reservation.hidden = True
        self.prefill.remove(reservation, prefilled=True)
        self._start_decoding(reservation, now, self.steps)

    def _start_decoding(self, reservation: Reservation, at: float, step: float) -> None:
        ticket = reservation.ticket
        if not ticket.request.streaming and ticket.slo.ttft_s is not None:
            at = ticket.arrived_at + ticket.slo.ttft_s  # it is judged end to end
        reservation.first_step = step
        self._started_sequences += reservation.sequences
        self._count_decoding(reservation, step, 1)
        self._count_kv()
        self.forecast.cohorts[reservation.lengths].start_decoding(reservation, step, at)
        self.denials.load_rose()

    def set_paused(self, reservation: Reservation, paused: bool) -> None:
        if reservation.paused != paused and reservation.first_step is not None:
            self._count_decoding(reservation, reservation.first_step, -1)
            reservation.paused = paused
            self._count_decoding(reservation, reservation.first_step, 1)
        reservation.paused = paused

    def reserve_again(self, lengths: OutputLengthModel) -> None:
        """The longest answers of this kind have turned out longer."""
        for each in self.forecast.cohorts[lengths].reservations:
            tokens = each.context_tokens + min(each.max_tokens, lengths.long_tokens)
            self.reserved_tokens += each.sequences * tokens - each.reserved_tokens
            each.reserved_tokens = each.sequences * tokens
        self.forecast.forget_peak()
        self.recheck()

    def release(self, reservation: Reservation, output_tokens: int) -> None:
        kv_before = self.kv_tokens
        del self.reservations[reservation.ticket]
        if reservation.route.background:
            del self.background[reservation]
        else:
            self._foreground_left_at = self._at
        self.forecast.remove(reservation)
        if reservation.first_step is None:
            self.prefill.remove(reservation, prefilled=output_tokens > 0)
        else:
            self._count_decoding(reservation, reservation.first_step, -1)
        self._count(reservation, -1)
        if (adapter := reservation.adapter) is not None:
            self.adapters[adapter] -= 1
            if not self.adapters[adapter]:
                del self.adapters[adapter]
        if reservation.cached_prefix:
            self.prefixes.release(reservation.ticket.request, output_tokens)
        self.released_sequences_total += reservation.sequences
        if self.discounted_tokens:
            self.discounted_tokens *= self.kv_tokens / max(kv_before, 1.0)
        self.denials.load_fell(to_nothing=not self.reservations)

    # The sums, which are kept up to date so that no question walks the reservations.

    def _count(self, reservation: Reservation, sign: int) -> None:
        self.sequences += sign * reservation.sequences
        self.reserved_tokens += sign * reservation.reserved_tokens
        self._context_tokens += sign * reservation.sequences * reservation.context_tokens
        if reservation.has_session_room:
            self.session_tokens += sign * round(reservation.context_tokens)
        self._repeated_tokens += sign * reservation.repeated_tokens
        if not self.reservations:  # rounding must not leave a remainder in an empty ledger
            self.reserved_tokens = self._context_tokens = self._repeated_tokens = 0.0
            self._decoding_context_tokens = self._decoding_max_tokens = self._first_steps = 0.0
        self._count_kv()
        if reservation.quota is not None:
            self.holdings.count(reservation, reservation.quota, sign)
        if tpot_s := reservation.tpot_s:
            targets = self._targets
            count = targets[tpot_s] = targets.get(tpot_s, 0) + sign
            if not count:
                del targets[tpot_s]
            if count <= 1:
                self.own_tpot_s = min(targets) if targets else None

    def _count_decoding(self, reservation: Reservation, first_step: float, sign: int) -> None:
        sequences = sign * reservation.sequences
        self.decoding += sequences
        self._decoding_context_tokens += sequences * reservation.context_tokens
        self._decoding_max_tokens += sequences * reservation.max_tokens
        self._first_steps += sequences * first_step
        if reservation.ticket.request.streaming and not (reservation.paused or reservation.hidden):
            self.watched += sequences
        self._count_chunk()

    def _count_kv(self) -> None:
        generated = self.decoding * self.steps - self._first_steps
        if generated > self._decoding_max_tokens:
            generated = self._decoding_max_tokens
        elif generated < 0:
            generated = 0.0
        self.decoding_kv_tokens = self._decoding_context_tokens + generated
        self.kv_tokens = self._context_tokens + generated

    def _count_foreign(self) -> None:
        sequences, tokens, _ = self.observed.correction
        peers = self.cluster or _NO_PEERS
        self.foreign_sequences = max(sequences, peers.peer_sequences)
        self.foreign_kv_tokens = max(tokens, peers.peer_kv_tokens)
        self.bypass_sequences = max(0.0, sequences - peers.peer_sequences)

    def _count_budget(self) -> None:
        spec, given = self.spec, self.spec.given_budget_tokens
        self.budget_tokens = self.budget.tokens(given, self.decoding / spec.engines)
        # A delay outside the engine looks like a small budget, and must not shorten the backlog.
        self._backlog_step_tokens = given or max(self.budget_tokens, FIRST_BUDGET_TOKENS)
        two_steps = 2 * self._backlog_step_tokens
        self.backlog_limit_tokens = (spec.given_backlog_tokens or two_steps) * spec.engines
        self._count_chunk()

    def _count_chunk(self) -> None:
        """The prompt tokens that one step can carry."""
        left = self.budget_tokens - self.decoding / self.spec.engines
        least = self.budget_tokens / 8
        self.chunk_tokens = left if left > least else least
