"""Learns how fast one replica is.

The time that some work takes is linear in the parts of `Work`. An extended Kalman filter follows
the logarithms of the coefficients, which keeps them positive and makes "three times slower" the
same size of change as "three times faster". The prior says that they mostly move together, so the
first measurement sets the scale and later ones sort out the proportions.
"""

import math
from collections import deque
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np


class Work(NamedTuple):
    steps: float = 0.0
    prompt_tokens: float = 0.0
    sequence_steps: float = 0.0  # one for each token generated
    kv_reads: float = 0.0  # the context tokens that generating them read
    attention_pairs: float = 0.0  # each prompt token times the tokens before it
    round_trips: float = 0.0  # the time outside the engine: network, template, tokenizer


# Seconds for each part of Work on Llama-3.1-8B and one H100.
_PRIOR = np.array([6.65e-3, 2.22e-5, 2.9e-5, 4.11e-8, 7.04e-10, 8e-3])
# How the logarithms vary: all of the GPU's terms together, and each on its own.
_TOGETHER = np.outer([1, 1, 1, 1, 1, 0], [1, 1, 1, 1, 1, 0]).astype(float)
_APART = np.diag([0.5, 0.5, 0.4, 0.4, 0.4, 1.0]) ** 2
_DRIFT_PER_S = 1e-4 * _TOGETHER + 3e-4 * _APART
_LOG_LIMIT = math.log(1000)

# A surprise is this many standard deviations. So many in one direction mean that speed changed.
_SURPRISE = 3.0
_SURPRISES_FOR_CHANGE = 2
_SETTLED_SAMPLES = 8

# The TPOT target in force is at least this many single-sequence steps, so a backend still batches.
_LEAST_TPOT_STEPS = 1.5

# The TTFT margin covers this part of recent errors.
_MARGIN_QUANTILE = 0.98
_MARGIN_SAMPLES = 150


class Speed:
    def __init__(self) -> None:
        self.samples = 0
        self.ttft_margin_s = 0.0
        self._logs = np.zeros(len(_PRIOR))
        self._covariance = 2.0 * _TOGETHER + _APART
        self._learned_at: float | None = None
        self._surprises = 0
        self._errors: deque[float] = deque(maxlen=_MARGIN_SAMPLES)
        self._errors_seen = 0
        self._publish()

    def _publish(self) -> None:
        self._values = _PRIOR * np.exp(self._logs)
        values: list[float] = self._values.tolist()
        self.base_s, self.token_s, self.sequence_s, self.read_s, self.pair_s, self.trip_s = values
        self.lone_step_s = self.step_s(1, 1000)
        self.least_tpot_s = _LEAST_TPOT_STEPS * self.lone_step_s
        self.settled = self.samples >= _SETTLED_SAMPLES

    @property
    def coefficients_s(self) -> tuple[float, float, float, float, float]:
        return self.base_s, self.token_s, self.sequence_s, self.read_s, self.pair_s

    def step_s(self, sequences: float, kv_tokens: float) -> float:
        """One step that only decodes."""
        return self.base_s + self.sequence_s * sequences + self.read_s * kv_tokens

    def prefill_s(self, tokens: float, context_tokens: float) -> float:
        """What computing the last `tokens` of a prompt adds to the steps that carry them."""
        return tokens * (self.token_s + self.pair_s * (context_tokens - tokens / 2))

    def decode_s(self, output_tokens: float, context_tokens: float) -> float:
        """What one sequence adds to the steps that it runs in."""
        mean_context = context_tokens + output_tokens / 2
        return output_tokens * (self.sequence_s + self.read_s * mean_context)

    def learn(self, work: Work, took_s: float, noise_s: float, now: float) -> None:
        """Take one measurement, whose own error is about `noise_s`."""
        parts = self._values * work
        predicted_s = float(parts.sum())
        if predicted_s <= 0 or took_s <= 0:
            return
        if self._learned_at is not None:
            self._covariance += _DRIFT_PER_S * min(now - self._learned_at, 60.0)
        self._learned_at = now

        slope = parts / predicted_s
        error = math.log(took_s / predicted_s)
        noise = (noise_s / max(predicted_s, took_s)) ** 2 + 0.02**2
        variance = float(slope @ self._covariance @ slope) + noise
        if error**2 <= _SURPRISE**2 * variance:
            self._surprises = 0
        else:
            direction = 1 if error > 0 else -1
            same_way = self._surprises * direction > 0
            self._surprises = self._surprises + direction if same_way else direction
            if abs(self._surprises) > _SURPRISES_FOR_CHANGE:
                self._covariance += min(error**2, 4.0) * (_TOGETHER + _APART / 4)
                self._surprises = 0
            else:  # a lone outlier counts for no more than a surprise
                noise += error**2 / _SURPRISE**2 - variance

        spread = self._covariance @ slope
        gain = spread / (float(slope @ spread) + noise)
        self._logs = (self._logs + gain * error).clip(-_LOG_LIMIT, _LOG_LIMIT)
        self._covariance -= np.outer(gain, spread)
        # Drift must not pile up in proportions that the traffic never reveals.
        if (widest := float(self._covariance.diagonal().max())) > 8.0:
            self._covariance *= 8.0 / widest
        self.samples += 1
        self._publish()

    def note_ttft_error(self, error_s: float) -> None:
        """The margin is added, not multiplied: a starved server's delays ignore prompt size."""
        self._errors.append(error_s)
        self._errors_seen += 1
        if self._errors_seen % 10 == 0:
            ordered = sorted(self._errors)
            self.ttft_margin_s = max(0.0, ordered[int(_MARGIN_QUANTILE * (len(ordered) - 1))])

    def export(self) -> list[float]:
        return [*self.coefficients_s, self.trip_s]

    def adopt(self, coefficients_s: Sequence[float]) -> None:
        """Start from what was learned elsewhere, staying open to correction. Ignores nonsense."""
        if len(coefficients_s) == len(_PRIOR) and all(0 < c < math.inf for c in coefficients_s):
            self._logs = np.log(np.array(coefficients_s) / _PRIOR).clip(-_LOG_LIMIT, _LOG_LIMIT)
            self._publish()
