"""What is kept for one route across pools and reloads."""

from admission.decay import Ratio
from admission.lengths import OutputLengths
from admission.request import Bound


class RouteState:
    def __init__(self) -> None:
        self.lengths = OutputLengths()
        self.fitted_at = 0.0
        self.waiting = 0
        self.running = 0
        self.bound: Bound | None = None  # what last held one of its requests back
        # The part of its requests that would miss their TTFT target even on an idle replica.
        self.born_late = Ratio(0.98, initial=0.0, weight=10)
