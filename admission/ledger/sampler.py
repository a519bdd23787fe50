"""Trains one backend's latency model, token budget and pacer on what its requests really took.

A sample that the gateway's own delay may have distorted trains nothing.
"""

import math

from admission.estimators.latency import Work
from admission.estimators.steps import StepCounter, Window
from admission.ledger.ledger import Ledger, Totals
from admission.ledger.reservation import Reservation
from admission.loop_lag import LoopMonitor
from admission.signals import EngineLoad, change

# Prompt sizes are estimates, so a first token may be late by this part of the prefill before it.
SIZE_MARGIN = 0.12
# Learning from a first token costs as much as the rest of a request's admission, so it is rationed.
_SAMPLE_GAP_S = 0.05
# A window is timed to within about a step, so it needs this many. Events alone need more.
MIN_WINDOW_STEPS = 8
_UNSCRAPED_WINDOW_STEPS = 30
# It is the model that says when each prompt was read. If it is far too hopeful, samples built on
# that would confirm it, so for this many they are doubted wherever first tokens do not bear it out.
_EARLY_SAMPLES = 16
_FAR_LATER = 2.0  # than predicted
# In a small batch few answers end, so each counts for more, or the pacer would need minutes.
_FULL_BATCH, _LEAST_BATCH = 24, 4
_LONE_BATCH = 1.05  # a window's mean, if it ran one request at a time


class LatencySampler:
    def __init__(self, backend: Ledger, loop: LoopMonitor) -> None:
        self.steps = StepCounter()
        self._backend = backend
        self._loop = loop
        self._window: tuple[Totals, EngineLoad | None] | None = None
        self._streams_seen = False
        self._next_sample_at = -math.inf
        self._ranks_prefill_s: float | None = None
        self._lone_step_timed = False
        self._first_token_at = -math.inf
        self._misplaced_s = 0.0  # of prefill, in the open window

    def first_token(self, reservation: Reservation, now: float) -> None:
        backend = self._backend
        self._streams_seen = True
        if not (
            self._loop.stalled(reservation.granted_at, now)
            or backend.slots.is_exceeded_by(backend.sequences)
        ):
            self._learn_ttft(reservation, now)
        self._first_token_at = now
        if backend.watched and not backend.observed.in_doubt:
            tokens = reservation.prefill_tokens
            backend.budget.observe(tokens, reservation.granted_step, backend.steps)

    def _learn_ttft(self, reservation: Reservation, now: float) -> None:
        backend, latency = self._backend, self._backend.latency
        took_s, ahead = now - reservation.granted_at, reservation.ahead
        early = latency.samples < _EARLY_SAMPLES
        if early and took_s > _FAR_LATER * reservation.predicted_s:
            self._misplaced_s = max(self._misplaced_s, took_s - reservation.predicted_s)
        if latency.samples:
            allowed_s = SIZE_MARGIN * (reservation.prefill_s + ahead.prefill_s)
            latency.note_ttft_error(took_s - reservation.predicted_s - allowed_s)
        if now < self._next_sample_at or self._loop.distorted(reservation.granted_at, now):
            return
        cached_s = latency.token_s * reservation.cached_tokens
        if cached_s > reservation.prefill_s and took_s > reservation.predicted_s + cached_s / 4:
            return  # its prefix had most likely been evicted, which says nothing of speed
        step_s = backend.decode_step_s()
        # Only a first token that mostly waited for its own prompt says how fast prompts go.
        behind_s = backend.prefill.sent_behind_s(reservation, before=now - 2 * step_s)
        others_s = ahead.prefill_s + min(behind_s, latency.token_s * backend.chunk_tokens)
        if others_s > reservation.prefill_s / 2 + step_s:
            return
        sequences = backend.decoding + backend.foreign_sequences
        kv_tokens = backend.decoding_kv_tokens + backend.foreign_kv_tokens
        steps, tokens = ahead.steps, reservation.prefill_tokens + ahead.prefill_tokens
        pairs = reservation.attention_pairs
        work = Work(steps, tokens, steps * sequences, steps * kv_tokens, pairs, 1)
        doubt_s = cached_s * (1.1 - backend.prefixes.trust)
        if backend.observed.correction.foreign_sequences:
            doubt_s += backend.full_step_s()
        others_wait = backend.sequences - backend.decoding > reservation.sequences
        if early and (others_wait or self._first_token_at > reservation.granted_at):
            doubt_s += max(took_s - reservation.predicted_s, 0.0)  # other prompts may explain it
        latency.learn(work, took_s, 0.15 * took_s + 0.5 * (step_s + others_s) + doubt_s, now)
        if latency.settled:
            self._next_sample_at = now + max(4 * step_s, _SAMPLE_GAP_S)

    def completed(self, reservation: Reservation, tokens: float, now: float) -> None:
        """Tell the pacer whether a stream kept its TPOT."""
        backend, first_token_at = self._backend, reservation.ticket.first_token_at
        target_s, first_step = reservation.tpot_s, reservation.first_step
        if target_s is None or first_token_at is None or first_step is None or tokens < 2:
            return
        took_s = now - first_token_at
        missed = took_s > target_s * (tokens - 1)
        if missed:
            # A slow reader, or a parser that hides tokens, makes an answer slow that steps did not.
            tpot_s = max(target_s, backend.latency.least_tpot_s)
            if took_s <= tpot_s * max(tokens - 1, backend.steps - first_step - 1):
                return
            if self._loop.distorted(first_token_at, now):
                return
        weight = _FULL_BATCH / max(backend.decoding + backend.foreign_sequences, _LEAST_BATCH)
        backend.pacer.note_answer(missed=missed, weight=max(weight, 1.0))

    def engine_steps(
        self, start: Totals, end: Totals, before: EngineLoad, load: EngineLoad
    ) -> float | None:
        """The tokens that each sequence gained between two scrapes. None with no counters."""
        window = Window(
            end.event_steps - start.event_steps,
            end.modelled_steps - start.modelled_steps,
            _mean_batch(start, end) or load.running or 0,
            end.started_sequences - start.started_sequences,
        )
        return self.steps.count(before, load, window, self._backend.spec.engines)

    def drop_window(self) -> None:
        self._window = None

    def close_window(self, end: Totals, load: EngineLoad | None) -> None:
        """Learn from the work since the window opened, once there is enough to time."""
        if self._window is None or (self._window[1] is None) != (load is None):
            self._window = end, load
            return
        start, before = self._window
        quiet_s = end.quiet_s - start.quiet_s
        took_s = end.at - start.at - quiet_s
        counted = end.steps - start.steps
        prompt_tokens = end.prompt_tokens - start.prompt_tokens
        pairs = end.attention_pairs - start.attention_pairs
        foreign = self._backend.observed.correction.foreign_sequences > 0

        if before is None or load is None:
            steps = counted
            usable, enough = end.modelled_s == start.modelled_s, _UNSCRAPED_WINDOW_STEPS
        else:
            steps = self.engine_steps(start, end, before, load) or 0.0
            usable = not (quiet_s and (foreign or not self._streams_seen))
            enough = MIN_WINDOW_STEPS
            if foreign or self._backend.session_tokens:  # whose histories may have been evicted
                booked = change(before.prompt_tokens_total, load.prompt_tokens_total) or 0.0
                hits = change(before.prefix_hits_total, load.prefix_hits_total) or 0.0
                hits += change(before.offload_hits_total, load.offload_hits_total) or 0.0
                prompt_tokens = max(prompt_tokens, booked - hits)
        if usable and (steps < enough or counted <= 0):
            return
        self._window = end, load
        misplaced_s, self._misplaced_s = self._misplaced_s, 0.0
        if usable and not self._loop.stalled(start.at, end.at):
            scale = steps / counted
            sequence_steps = scale * (end.sequence_steps - start.sequence_steps)
            kv_reads = scale * (end.kv_reads - start.kv_reads)
            # Either end of the window may cut a step, and a prompt whose progress is a guess.
            cut_s = 0.25 * (start.owed_s + end.owed_s)
            noise_s = 0.7 * took_s / steps + cut_s + 0.03 * took_s + 0.1 * min(quiet_s, took_s)
            noise_s += self._loop.worst_s(start.at, end.at) + misplaced_s
            work = Work(steps, prompt_tokens, sequence_steps, kv_reads, pairs)
            self._judge_steadiness(work, took_s)
            self._backend.latency.learn(work, took_s, noise_s, end.at)
            if self._backend.ranks:
                self._time_ranks_step(took_s / steps)
        if counted > 0 and not self._backend.ranks:
            decode_s = max(took_s - self._backend.latency.token_s * prompt_tokens, 0.0)
            self._time_lone_step(decode_s / (steps or counted), _mean_batch(start, end))

    def _judge_steadiness(self, work: Work, took_s: float) -> None:
        """Misjudged or evicted prompts, others' traffic and waits for ranks are no new speed."""
        backend, latency = self._backend, self._backend.latency
        unknown_work = backend.ranks or backend.foreign_sequences or backend.session_tokens
        if latency.settled and took_s > 0 and not unknown_work:
            doubt_s = SIZE_MARGIN * latency.token_s * work.prompt_tokens
            predicted_s = latency.time_s(work)
            nearest_s = min(max(took_s, predicted_s - doubt_s), predicted_s + doubt_s)
            latency.steadiness.observe(took_s, nearest_s)

    def _time_lone_step(self, step_s: float, batch: float) -> None:
        """Pacing shrinks the batch in a slow spell, so the model sees batching as cheap.

        Raising the target for that would never be undone. So once the speed has wandered, only a
        window that ran one request at a time may raise it.
        """
        latency = self._backend.latency
        if batch - self._backend.foreign_sequences <= _LONE_BATCH:
            self._lone_step_timed = True
            latency.limit_lone_step(step_s)
        elif latency.steadiness.wander_per_s and not self._lone_step_timed:
            latency.limit_lone_step(0.0)

    def _time_ranks_step(self, step_s: float) -> None:
        """Ranks that share experts wait for each other, which to each looks like a slow GPU.

        Raising its target for that would slow the others in turn, without end. So only a window
        in which no rank had a prompt or a batch may raise it.
        """
        ranks = self._backend.ranks
        quiet = all(r.requests + r.foreign_sequences <= 1 and not r.prefill.queue for r in ranks)
        before_s = self._ranks_prefill_s
        self._ranks_prefill_s = sum(rank.prefill.sent_s for rank in ranks) if quiet else None
        if quiet and before_s == self._ranks_prefill_s:
            for rank in ranks:
                rank.latency.limit_lone_step(step_s)


def _mean_batch(start: Totals, end: Totals) -> float:
    steps = end.steps - start.steps
    return (end.sequence_steps - start.sequence_steps) / steps if steps > 0 else 0.0
