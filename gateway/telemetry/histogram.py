"""Durations counted in fixed buckets: fine ones for percentiles, a subset for Prometheus."""

from bisect import bisect_left
from collections.abc import Sequence
from itertools import accumulate

# Steps of at most 12%, which bounds a percentile's error. The exported steps are the round
# figures that operators choose as targets, so that a target usually falls on a bucket's edge.
_EXPORTED_STEPS = (1, 1.5, 2, 3, 4, 5, 6, 8)
_STEPS_BETWEEN = (1.1, 1.2, 1.35, 1.65, 1.8, 2.2, 2.45, 2.7, 3.3, 3.6, 4.5, 5.5, 6.6, 7.3, 8.95)
_DECADES = range(-3, 4)  # a millisecond to over two hours


def _ladder(steps: Sequence[float]) -> list[float]:
    return sorted(float(f"{step}e{decade}") for decade in _DECADES for step in steps)


BOUNDS_S = _ladder(_EXPORTED_STEPS + _STEPS_BETWEEN)
_EXPORTED_BOUNDS_S = frozenset(_ladder(_EXPORTED_STEPS))


class Histogram:
    __slots__ = ("counts", "sum_s")

    def __init__(self) -> None:
        self.counts = [0] * (len(BOUNDS_S) + 1)  # the last bucket has no upper bound
        self.sum_s = 0.0

    def add(self, value_s: float) -> None:
        self.counts[bisect_left(BOUNDS_S, value_s)] += 1
        self.sum_s += value_s

    def buckets(self, least_s: float, most_s: float) -> list[tuple[str, float]]:
        """Cumulative counts at the exported bounds within a range, as Prometheus wants them."""
        totals = list(accumulate(self.counts))
        buckets: list[tuple[str, float]] = [
            (str(bound_s), total)
            for bound_s, total in zip(BOUNDS_S, totals, strict=False)
            if least_s <= bound_s <= most_s and bound_s in _EXPORTED_BOUNDS_S
        ]
        return [*buckets, ("+Inf", totals[-1])]


def quantiles_s(counts: Sequence[int], shares: Sequence[float]) -> list[float] | None:
    """Interpolates within a bucket. None if nothing was counted."""
    totals = list(accumulate(counts))
    if not totals[-1]:
        return None
    values_s = []
    for share in shares:
        rank = share * totals[-1]
        index = bisect_left(totals, rank)
        lower_s = BOUNDS_S[index - 1] if index else 0.0
        upper_s = BOUNDS_S[min(index, len(BOUNDS_S) - 1)]
        part_above = (totals[index] - rank) / counts[index]
        values_s.append(upper_s - (upper_s - lower_s) * part_above)
    return values_s
