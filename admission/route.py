"""What is kept for one route across pools and reloads."""

from collections.abc import Iterable
from typing import TYPE_CHECKING

from admission.decay import Ratio
from admission.lengths import OutputLengths
from admission.request import Bound

if TYPE_CHECKING:
    from admission.backend import Backend

_REFIT_S = 1.0


class RouteState:
    def __init__(self) -> None:
        self.lengths = OutputLengths()
        self._fitted_at = 0.0
        self.waiting = 0
        self.running = 0
        self.bound: Bound | None = None  # what last held one of its requests back
        # The part of its requests that would miss their TTFT target even on an idle replica.
        self.born_late = Ratio(0.98, initial=0.0, weight=10)

    def refit(self, backends: Iterable["Backend"], now: float) -> None:
        """Bring the life table up to date, if it is due, with the answers still running."""
        lengths = self.lengths
        if lengths.known > lengths.stale_after or now - self._fitted_at > _REFIT_S:
            cohorts = ((b.projection.cohorts.get(lengths), b.steps) for b in backends)
            lengths.fit(cohort.tokens_so_far(steps) for cohort, steps in cohorts if cohort)
            self._fitted_at = now
