"""The retry budget, which keeps a failing fleet from being sent every request several times."""

import math

from gateway.config.settings import Retries

MEMORY_S = 10.0  # how long a request counts as recent, as in Finagle's budget


class RetryBudget:
    """Allows the larger of a share of recent requests and a fixed rate. It has no clock."""

    def __init__(self, settings: Retries, now: float) -> None:
        self.settings = settings
        self._earned = 0.0  # by requests, and fading with their age
        self._floor = float(settings.min_per_second)  # a bucket that holds one second's worth
        self._updated_at = now

    def note_request(self, now: float) -> None:
        self._advance(now)
        self._earned += self.settings.budget

    def allows(self, now: float) -> bool:
        self._advance(now)
        return self._earned >= 1 or self._floor >= 1

    def spend(self) -> None:
        self._earned = max(0.0, self._earned - 1)
        self._floor = max(0.0, self._floor - 1)

    def _advance(self, now: float) -> None:
        elapsed_s = now - self._updated_at
        self._updated_at = now
        self._earned *= math.exp(-elapsed_s / MEMORY_S)
        rate = self.settings.min_per_second
        self._floor = min(rate, self._floor + rate * elapsed_s)
