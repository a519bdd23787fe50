"""Measures how far a backend's speed wanders, as on a shared CPU or a GPU that throttles.

The latency model's errors over successive windows show it. Errors of timing are independent, and
drop out of their lag-one autocovariance, while a spell at another speed stays in.
"""

import math

from admission.estimators.ewma import Ratio

_KEEP = 0.98  # so about fifty windows are remembered
_FIRST_WINDOWS = 5  # that are taken to have been steady
_MOST_ERROR = 0.4  # so that one change of speed is soon forgotten
_STEADY = 0.03  # a standard deviation that the margin of pacing covers
_SPELL_S = 5.0  # about how long it takes to wander by one
# Pacing answers a slowdown too late for what is running, so a target gets this many of margin.
# The errors are what is left after the model has followed, so they understate a slow spell.
_DEVIATIONS = 5.0
_LEAST_AIM = 0.7


class Steadiness:
    def __init__(self) -> None:
        self.aim = 1.0  # the part of a TPOT target to keep to
        self.wander_per_s = 0.0  # the variance that the logarithm of its speed gains
        self._covariance = Ratio(_KEEP, 0.0, _FIRST_WINDOWS)
        self._mean = Ratio(_KEEP, 0.0)
        self._last_error = 0.0

    def observe(self, took_s: float, predicted_s: float) -> None:
        error = min(max(math.log(took_s / predicted_s), -_MOST_ERROR), _MOST_ERROR)
        self._covariance.add(error * self._last_error)
        self._last_error = error
        self._mean.add(error)
        # A model that is steadily too slow, as it is meant to be while in doubt, needs no margin.
        caution = min(self._mean.value, 0.0)
        variance = max(self._covariance.value - caution**2, _STEADY**2)
        self.wander_per_s = (variance - _STEADY**2) / _SPELL_S
        self.aim = max(math.exp(_DEVIATIONS * (_STEADY - math.sqrt(variance))), _LEAST_AIM)
