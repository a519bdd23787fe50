"""How much of a replica's measured capacity may be planned for.

    planned rate per replica = capacity x (1 - burst margin) x (replicas - spare) / replicas

Rates may be in any unit, such as requests or GPU seconds a second, if all use the same one.
"""

import math
from dataclasses import dataclass

# Keeps a load that exactly fills its replicas from being rounded up by floating-point noise.
_ROUNDING_SLACK = 1e-9


@dataclass(frozen=True, slots=True)
class Headroom:
    burst_margin: float = 0.2  # the share of capacity kept free for bursts
    spare: int = 1  # replicas that may be down while the targets still hold

    def __post_init__(self) -> None:
        if not 0 <= self.burst_margin < 1:
            raise ValueError(
                f"the burst margin must be at least 0 and below 1, not {self.burst_margin:g}"
            )
        if self.spare < 0:
            raise ValueError(f"the number of spare replicas cannot be negative: {self.spare}")

    def after_burst_margin(self, capacity: float) -> float:
        return capacity * (1 - self.burst_margin)

    def planned_rate(self, capacity: float, replicas: int) -> float:
        """What each replica of a fleet this size may carry while all of them are up."""
        if replicas <= self.spare:
            return 0.0
        return self.after_burst_margin(capacity) * (replicas - self.spare) / replicas

    def replicas_for(self, rate: float, capacity: float = 1.0) -> int:
        """The smallest fleet that carries `rate`. Even with no load, one replica serves."""
        serving = math.ceil(rate / self.after_burst_margin(capacity) - _ROUNDING_SLACK)
        return max(serving, 1) + self.spare


NO_HEADROOM = Headroom(burst_margin=0.0, spare=0)
