"""Protects running streams when the gateway's own event loop is the bottleneck."""

from admission.request import Bound, Gate

# Sustained lag above this shows in every stream's token gaps, whatever its target.
LAG_LIMIT_S = 0.1
# So few streams cannot be the cause: the machine is busy with something else.
_HARMLESS_REQUESTS = 64


class LagGate:
    def __init__(self) -> None:
        self.lag_s = 0.0
        self.running = 0
        self._ceiling: float | None = None

    def note(self, lag_s: float) -> None:
        # One long pause, such as a reload or a collection, is not overload.
        self.lag_s += 0.25 * (min(lag_s, 2.5 * LAG_LIMIT_S) - self.lag_s)
        if self.lag_s <= LAG_LIMIT_S:
            self._ceiling = None
        else:
            self._ceiling = max(0.98 * self.running, _HARMLESS_REQUESTS)

    def bound(self) -> Bound | None:
        if self._ceiling is None or self.running < self._ceiling:
            return None
        return Bound(Gate.GATEWAY, self.lag_s, LAG_LIMIT_S)
