"""Virtual time: a heap of calls, made in order."""

import gc
import heapq
import itertools
from collections.abc import Callable
from typing import Any

# At Python's default of 700, collections take about a seventh of a run.
_GC_ALLOCATIONS = 100_000


class Clock:
    def __init__(self) -> None:
        self.now = 0.0
        self.stopped = False
        self._order = itertools.count()  # calls due at the same time run as they were scheduled
        self._calls: list[tuple[float, int, Callable[..., object], tuple[Any, ...]]] = []

    def at(self, time_s: float, call: Callable[..., object], *arguments: Any) -> None:
        heapq.heappush(self._calls, (time_s, next(self._order), call, arguments))

    def every(self, interval_s: float, call: Callable[[], object]) -> None:
        """Call now, and then at each interval for as long as the run lasts."""
        call()
        self.at(self.now + interval_s, self.every, interval_s, call)

    def run(self) -> None:
        calls = self._calls
        thresholds = gc.get_threshold()
        gc.set_threshold(_GC_ALLOCATIONS)
        try:
            while calls and not self.stopped:
                self.now, _, call, arguments = heapq.heappop(calls)
                call(*arguments)
        finally:
            gc.set_threshold(*thresholds)
