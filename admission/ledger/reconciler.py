"""Reconciles one backend's ledger with what its engine reports.

Scrapes lag, freeze and fail, so they only correct the ledger, and a correction must show in two
scrapes running. Without them, the events of streams alone keep the estimators going.
"""

import math

from admission.estimators.ewma import Ratio
from admission.ledger.ledger import Ledger, Totals
from admission.ledger.observed import NO_CORRECTION, Correction
from admission.ledger.reservation import Reservation
from admission.ledger.sampler import MIN_WINDOW_STEPS, SIZE_MARGIN, LatencySampler
from admission.loop_lag import LoopMonitor
from admission.request import Usage
from admission.signals import EngineLoad, change

# An ended request stays in the engine's gauges for up to about this long.
_GAUGE_LAG_S = 0.1
# No engine gives a sequence tokens this fast: counters that do are junk, or another server's.
_MOST_STEPS_PER_S = 10_000
# A first token is overdue this many full steps after the model had its prompt read.
_OVERDUE_STEPS = 3
_NEARLY_ALL = 0.7  # a gauge that shows fewer of the streams that are running is wrong
_FULL_USAGE = 0.9  # with more of the KV cache in use, that is what requests wait for
_OFFLOAD_SAVING = 0.8  # of its prefill, for a token that is loaded from the offload tier
# With no gauges to ask, a stream that is overdue by this long is taken to be hiding its tokens.
_HIDDEN_AFTER_S = 2.0


class Reconciler:
    def __init__(self, backend: Ledger, loop: LoopMonitor) -> None:
        self.sampler = LatencySampler(backend, loop)
        self._backend = backend
        self._observed = backend.observed
        self._loop = loop
        self._last_reading = NO_CORRECTION
        self._tokens_per_event = Ratio(0.7, initial=1.0)
        self._last_scrape: Totals | None = None
        self._held_tokens = self._decoding_tokens = 0.0  # at the last scrape
        self._released_sequences = self._tick_events = 0
        self._started_grant_at = -math.inf  # the latest grant whose first token has come

    def scraped(self, load: EngineLoad, now: float) -> None:
        backend, observed = self._backend, self._observed
        before, observed.load = observed.load, load
        if load == before and (load.running or backend.decoding):
            return  # frozen: a working engine's figures move
        observed.speculates = bool(load.accepted_tokens_total)
        totals = backend.totals()
        interval_s = now - (observed.believed_at or now)
        observed.believed_at = now
        if before is not None and self._last_scrape is not None:
            counted = change(before.steps_total, load.steps_total) or 0
            steps = None
            if counted < 0:  # the engine restarted
                backend.prefixes.forget()
                backend.forget_limits()
                self.sampler.drop_window()
            elif counted > _MOST_STEPS_PER_S * (interval_s + 1):
                self.sampler.drop_window()
            else:
                steps = self.sampler.engine_steps(self._last_scrape, totals, before, load)
                self._correct_steps(self._last_scrape, totals, steps)
                self._correct_prefixes(before, load)
            self._correct_load(before, load, interval_s, steps, now)
            self._follow_queue(before, load, now)
            self._follow_preemptions(before, load, now)
        self._last_scrape = backend.totals()
        if load.steps_total is not None:
            self.sampler.close_window(self._last_scrape, load)

    def tick(self, now: float) -> None:
        """Carry on when scrapes do not come, or come without counters."""
        backend, observed = self._backend, self._observed
        load = observed.load if observed.is_fresh(now) else None
        if load is None:
            observed.correction = self._last_reading = NO_CORRECTION
            backend.apply_correction(0.0)
        if load is None or load.steps_total is None:
            self.sampler.close_window(backend.totals(), None)
        backend.calibration.tick(backend.spec.kv_capacity, now)
        overdue = self._overdue(now)
        if load is None or load.waiting is None:
            self._follow_streams(overdue, now)
        elif overdue:
            observed.in_doubt = True

    def first_token(self, reservation: Reservation, now: float) -> None:
        """Call before the ledger hears of it."""
        if reservation.first_step is None:
            self._started_grant_at = max(self._started_grant_at, reservation.granted_at)
            if not reservation.ticket.interrupted:  # whose wait had other calls in it
                self.sampler.first_token(reservation, now)

    def ended(self, reservation: Reservation, usage: Usage, now: float) -> int:
        """Returns the answer's tokens: the backend's own count, or else the best estimate."""
        backend, first_step = self._backend, reservation.first_step
        if usage.output_tokens is not None:
            counted = backend.spec.plausible_tokens(usage.output_tokens, reservation.sequences)
            if usage.events >= MIN_WINDOW_STEPS:
                self.sampler.steps.tokens_per_event.add(max(counted, usage.events), usage.events)
                if not self._observed.is_fresh(now):
                    self._count_events(max(counted, usage.events), usage.events)
            elif first_step is not None and counted >= MIN_WINDOW_STEPS:
                steps = reservation.sequences * (backend.steps - first_step)
                self.sampler.steps.tokens_per_modelled_step.add(counted, steps)
            return counted
        tokens = usage.events * self._observed.tokens_per_event
        unseen = reservation.hidden or not reservation.ticket.request.streaming
        if unseen and first_step is not None:
            tokens = reservation.sequences * max(backend.steps - first_step, 0.0)
        return round(min(tokens, reservation.sequences * reservation.max_tokens))

    def _count_events(self, tokens: float, events: float) -> None:
        self._tokens_per_event.add(tokens, events)
        value = self._tokens_per_event.value
        # Within the error of timing a scrape, one event is one token.
        self._observed.tokens_per_event = value if abs(value - 1) > 0.06 else 1.0

    def _correct_steps(self, start: Totals, end: Totals, steps: float | None) -> None:
        if not steps or end.quiet_s > start.quiet_s or self._loop.stalled(start.at, end.at):
            return
        modelled = end.modelled_s > start.modelled_s
        if not modelled:
            self._count_events(steps, end.event_steps - start.event_steps)
        drift = steps - (end.steps - start.steps)
        if modelled or abs(drift) > 2 + 0.05 * steps:
            self._backend.shift_steps(drift)

    def _correct_prefixes(self, before: EngineLoad, load: EngineLoad) -> None:
        queried = change(before.prefix_queries_total, load.prefix_queries_total)
        hits = change(before.prefix_hits_total, load.prefix_hits_total)
        if queried is not None and hits is not None:
            loaded = change(before.offload_hits_total, load.offload_hits_total) or 0
            self._backend.prefixes.correct(queried, hits + _OFFLOAD_SAVING * loaded)

    def _correct_load(
        self,
        before: EngineLoad,
        load: EngineLoad,
        interval_s: float,
        steps: float | None,
        now: float,
    ) -> None:
        """Find what the engine holds that the ledger does not, and the reverse."""
        backend, calibration = self._backend, self._backend.calibration
        released = backend.released_sequences_total - self._released_sequences
        self._released_sequences = backend.released_sequences_total
        lingering = released * min(1.0, _GAUGE_LAG_S / max(interval_s, 1e-3))
        sequences = (load.running or 0) + (load.waiting or 0) - backend.sequences - lingering
        tokens = change(before.generated_tokens_total, load.generated_tokens_total)
        if steps and tokens and backend.decoding:  # sequences that others run make tokens too
            sequences = min(sequences, 1.25 * tokens / steps - backend.decoding)
        sequences = float(max(0, round(sequences)))
        excess_tokens = surcharge_tokens = discount = 0.0
        decoding_tokens = backend.decoding_kv_tokens - backend.shared_kv_tokens
        if load.kv_usage is not None and (capacity := backend.spec.kv_capacity) and load != before:
            engine_tokens = load.kv_usage * capacity
            own_tokens = backend.kv_tokens - backend.shared_kv_tokens
            # Others' sequences may be of any size, so they hide a surcharge that is not expected.
            alone = min(sequences, self._last_reading.foreign_sequences) <= 0.1 * backend.sequences
            # Other gateways' requests are seldom gone for long enough to measure one.
            alone = alone and not (backend.cluster and backend.cluster.fraction < 1)
            if backend.decoding and (alone or calibration.hybrid):
                held_tokens = decoding_tokens if load.waiting else own_tokens
                held_tokens = (held_tokens + own_tokens - backend.prefill.owed_tokens) / 2
                times = 1 + (sequences + lingering) / backend.sequences
                held = times * held_tokens, times * backend.sequences
                calibration.measure(load.kv_usage, capacity, *held)
            excess_tokens = engine_tokens - own_tokens
            surcharge_tokens = calibration.engine_tokens(own_tokens, backend.sequences) - own_tokens
            roomy = load.running and not load.waiting and calibration.may_discount(now)
            if roomy and 0 < engine_tokens < decoding_tokens:
                discount = 1 - engine_tokens / decoding_tokens
        reading = Correction(sequences, excess_tokens, discount)
        sequences, excess_tokens, discount = map(min, reading, self._last_reading)
        self._last_reading = reading
        if load.kv_usage is not None:  # a correction takes two readings
            self._observed.gauged_tokens = min(backend.decoding_kv_tokens, self._decoding_tokens)
            self._decoding_tokens = backend.decoding_kv_tokens
        # Taken off last, so that the excess is still covered at the moment that a surcharge ends.
        foreign_tokens = max(0.0, excess_tokens - surcharge_tokens)
        self._observed.correction = Correction(sequences, foreign_tokens, discount)
        backend.apply_correction(discount * max(0.0, decoding_tokens))

    def _overdue(self, now: float) -> list[Reservation]:
        backend = self._backend
        grace_s = _OVERDUE_STEPS * backend.full_step_s() + backend.latency.trip_s
        return backend.prefill.overdue(now - grace_s)

    def _follow_queue(self, before: EngineLoad, load: EngineLoad, now: float) -> None:
        """Find out why first tokens are overdue: the engine holds them up, or they are hidden."""
        backend = self._backend
        if load.running is None or load.waiting is None:
            return
        working = bool(
            change(before.generated_tokens_total, load.generated_tokens_total)
            or change(before.steps_total, load.steps_total)
            or (load.steps_total is None and load.running and load.kv_usage != before.kv_usage)
        )
        if backend.cluster and not load.waiting:
            backend.prefill.drop_peer_prompts(now - _GAUGE_LAG_S - backend.full_step_s())
        overdue = self._overdue(now)
        if working and not load.waiting:
            for reservation in overdue:
                backend.start_hidden(reservation, now)
            overdue = []
        # Requests, since some of a request's sequences may have ended. So may one that is paused.
        sent = sum(not each.paused for each in backend.reservations.values())
        sent += backend.cluster.peer_sequences if backend.cluster else 0
        if working and load.running + load.waiting >= sent:
            self._observed.advancing_at = now
        waiting = load.waiting - (load.deferred or 0)
        queueing = waiting > 0 and bool(overdue)
        # With no stream to show it, or too few over the limit to be overdue, go by those that no
        # unread prompt accounts for.
        if not backend.watched or backend.slots.is_exceeded_by(backend.sequences):
            queueing = queueing or waiting > len(backend.prefill.queue)
        # The engine starts nothing behind a prompt that does not fit.
        unread = overdue or backend.prefill.queue
        next_tokens = (1 + 2 * SIZE_MARGIN) * next((each.prefill_tokens for each in unread), 0)
        usage = (load.kv_usage or 0) + next_tokens / (backend.spec.kv_capacity or math.inf)
        queueing = queueing and working and usage < _FULL_USAGE
        # The streams that are seen running bound what a wrong gauge can make of the batch.
        running = min(load.running, backend.decoding + backend.foreign_sequences)
        if running < _NEARLY_ALL * backend.watched and (load.kv_usage or 0) < _FULL_USAGE:
            running = float(backend.watched)
        backend.slots.observe(round(running), now, queueing=queueing)
        self._observed.in_doubt = queueing or bool(overdue)

    def _follow_streams(self, overdue: list[Reservation], now: float) -> None:
        """The same with no gauges. An engine starts requests in order, unless it hides some."""
        backend = self._backend
        working, self._tick_events = backend.events > self._tick_events, backend.events
        passed = [each for each in overdue if each.granted_at < self._started_grant_at]
        for reservation in passed:
            if now - reservation.prefilled_at > _HIDDEN_AFTER_S:
                backend.start_hidden(reservation, now)
        queueing = working and backend.watched > 0 and len(overdue) > len(passed)
        self._observed.in_doubt = queueing
        if backend.watched:
            backend.slots.observe(backend.decoding, now, queueing=queueing)

    def _follow_preemptions(self, before: EngineLoad, load: EngineLoad, now: float) -> None:
        backend = self._backend
        held_tokens = backend.decoding_kv_tokens - backend.shared_kv_tokens
        if load.waiting and load.running:  # the preempted hold nothing
            held_tokens *= min(max(load.running / max(backend.decoding, 1), 0.5), 1.0)
        if (change(before.preemptions_total, load.preemptions_total) or 0) > 0:
            most_tokens = max(held_tokens, self._held_tokens)
            usages = [each.kv_usage for each in (before, load) if each.kv_usage is not None]
            if most_tokens > 0:
                backend.calibration.preempted(most_tokens, max(usages, default=None), now)
            self._observed.in_doubt = True
        self._held_tokens = held_tokens
