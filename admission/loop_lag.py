"""Protects running streams when the gateway's own event loop is the bottleneck.

A timer ticks on the loop, and each tick brings two signs. *Lag* is how late it came. *Busy* is the
part of the time given to the loop that the loop worked. Time for which the machine kept the process
waiting counts as lag, but not as work.

Neither sign is enough alone. Lag without work comes from a neighbour or a pause, and shedding would
not cure it. Work without lag harms nobody, because a full loop relays several tokens in each read
and so gets cheaper as it falls behind. So a busy loop lets the number of running requests grow only
slowly, and lag then steers that number to where streams are delayed by about `_LAG_LIMIT_S`.

When most of the work is a flood of refusals, admitting less would only feed it, so nobody is held.

Before any of that, `stream_interval` makes new streams cheaper.
"""

import math
from collections import deque
from statistics import median
from typing import NamedTuple

from admission.denial import GATEWAY, Denial
from admission.stream_interval import IntervalControl

# A request takes about five turns of the loop to its first token, so this adds about 100 ms to it.
_LAG_LIMIT_S = 0.015
# Lag is small below this, and past it a loop has no room for a burst.
_BUSY_LIMIT = 0.8
# So few requests cannot be the cause: at 200 tokens a second each, they take a quarter of a core.
_HARMLESS_REQUESTS = 64
# What they cost the loop, in relayed tokens: about the ratios in benchmarks/cost/.
_LEASE_TOKENS = 30
_REFUSAL_TOKENS = 15

# Ticks must be short beside a container's throttling period of 100 ms, or they would miss it.
_TICK_S = 0.01
_RESTING_TICK_S = 0.05  # waking a loop a hundred times a second costs 1% of a core
# A pause of any length falls in one window, so the median of several ignores it.
_WINDOW_S = 0.1
_WINDOWS_JUDGED = 5
# The part of the error that a window corrects, and its bounds. The median trails by three windows.
_GAIN = 0.1
_MOST_GROWTH = 1.05
_MOST_SHRINKAGE = 0.9
_REOPENING = 1.25  # while the loop has room for twice as much, which takes three windows
# Starting a request costs the loop at once, so thousands of cheap streams leave room for a burst of
# starts that would stall them all. A tick may have so many times its usual share, or the least.
_BURST, _LEAST_STARTS = 2.0, 10
# The operator is told when requests were held in this part of recent windows, until it is far less.
_WINDOWS_REPORTED = 50
_REPORT_FROM = 0.3
_REPORT_UNTIL = 0.05

_DISTORTING_LAG_S = 0.005  # about one step of the fastest engines
_DISTORTING_PART = 0.1  # less than the learner allows for noise in a first token
_STALL_S = 0.1  # a pause that a reader notices
_STANDSTILL_S = 1.0  # half of the shortest timeout on a backend
_LAGS_KEPT_S = 60.0  # longer than any span that is timed


class _Work(NamedTuple):
    """Running totals, in relayed tokens but for the last."""

    admitted: int
    refused: int
    leases: int


class _Window(NamedTuple):
    busy: float
    lag_s: float  # the worst
    flooded: bool  # whether refusals were most of the work
    held: bool  # whether a request was kept waiting
    leases_per_s: float


_IDLE = _Window(busy=0.0, lag_s=0.0, flooded=False, held=False, leases_per_s=0.0)


class _Tally:
    """The ticks of the window that is open."""

    def __init__(self, now: float, work: _Work) -> None:
        self.since = now
        self.work_before = work
        self.worked_s = 0.0
        self.idle_s = 0.0
        self.lag_s = 0.0
        self.most_running = 0
        self.held = False

    def window(self, work: _Work, now: float) -> _Window:
        busy = self.worked_s / (self.worked_s + self.idle_s)
        admitted = work.admitted - self.work_before.admitted
        refused = work.refused - self.work_before.refused
        leases_per_s = (work.leases - self.work_before.leases) / (now - self.since)
        return _Window(busy, self.lag_s, refused > admitted, self.held, leases_per_s)


class LoopMonitor:
    """Says whether a delay was the gateway's own, and so tells nothing of a backend."""

    def __init__(self) -> None:
        self.busy = self.lag_s = 0.0  # both are typical of the last half second
        self.due_at = math.inf  # the next tick; never in a simulation, which has no loop to watch
        # When each lag ended, and its length. One that a later one exceeds is dropped.
        self._lags: deque[tuple[float, float]] = deque()

    def expect_tick(self, at: float) -> None:
        self.due_at = at

    def note_tick(self, now: float) -> float:
        """Returns how late it came."""
        lags, lag_s = self._lags, max(0.0, now - self.due_at)
        while lags and lags[-1][1] <= lag_s:
            lags.pop()
        lags.append((now, lag_s))
        while lags[0][0] < now - _LAGS_KEPT_S:
            lags.popleft()
        return lag_s

    def note_windows(self, recent: list[_Window]) -> None:
        self.busy = median(window.busy for window in recent)
        self.lag_s = median(window.lag_s for window in recent)

    def worst_s(self, since: float, now: float) -> float:
        """A tick that is overdue counts, for what a pause held up may be read before the timer."""
        worst_s = 0.0
        for at, lag_s in reversed(self._lags):
            if at < since:
                break
            worst_s = lag_s
        return max(worst_s, now - self.due_at)

    def distorted(self, since: float, now: float) -> bool:
        """Whether a time taken over this span may be as much the loop's as the backend's."""
        tolerated_s = max(_DISTORTING_LAG_S, _DISTORTING_PART * (now - since))
        return self.busy >= _BUSY_LIMIT or self.worst_s(since, now) > tolerated_s

    def stalled(self, since: float, now: float) -> bool:
        """What is read just after a pause may be as old as the pause."""
        return self.worst_s(since - _WINDOW_S, now) > _STALL_S

    def stood_still(self, now: float) -> bool:
        """Whether a timeout may have run out on the loop: in one long pause, or in many stalls."""
        crawling = self.busy >= _BUSY_LIMIT and self.lag_s > _STALL_S
        return crawling or self.worst_s(now - _STANDSTILL_S, now) > _STANDSTILL_S


class OverloadLimiter:
    """An adaptive concurrency limit, steered by the loop's lag."""

    def __init__(self) -> None:
        self.running = 0
        self.leases_total = 0
        self.loop = LoopMonitor()
        self.intervals = IntervalControl()
        self.limiting = False  # it has been holding requests back for a while
        self._ceiling = math.inf
        self._starts_per_tick = math.inf
        self._last_lease = math.inf  # the `leases_total` at which this tick's starts are used up
        self._tick_s = _RESTING_TICK_S
        self._tally = _Tally(0.0, _Work(0, 0, 0))
        self._windows = deque([_IDLE] * _WINDOWS_REPORTED, _WINDOWS_REPORTED)

    def started(self) -> None:
        self.running += 1
        self.leases_total += 1

    def stopped(self) -> None:
        self.running -= 1

    @property
    def closed(self) -> bool:
        return self.running >= self._ceiling or self.leases_total >= self._last_lease

    def try_start(self) -> Denial | None:
        """Call only for a request that wants to start, since a denial is counted."""
        if not self.closed:
            return None
        self._tally.held = True
        return Denial(GATEWAY, self.running + 1, min(self._ceiling, self.running))

    # The loop's timer.

    def tick(self, worked_s: float, events_total: int, ended_total: int, now: float) -> float:
        """Returns how soon the next tick is due.

        `worked_s` is the loop's CPU time since the last. The totals are of the backends' `events`,
        and of the requests that ended in any way.
        """
        events_total -= self.intervals.events_saved_total
        refusals = ended_total - (self.leases_total - self.running)
        admitted = events_total + _LEASE_TOKENS * self.leases_total
        work = _Work(admitted, _REFUSAL_TOKENS * refusals, self.leases_total)
        if self.loop.due_at == math.inf:
            self._tally = _Tally(now, work)
        else:
            self._count(worked_s, self.loop.note_tick(now))
        if now - self._tally.since >= _WINDOW_S:
            self._windows.append(self._tally.window(work, now))
            self._judge(self._tally.most_running)
            busy = self.loop.busy if self.running > _HARMLESS_REQUESTS else 0.0
            self.intervals.note_load(busy, now - self._tally.since)
            self._tally = _Tally(now, work)
        last = self._windows[-1]
        strained = last.busy >= _BUSY_LIMIT / 2 or last.lag_s > _LAG_LIMIT_S
        watchful = strained and self.running > _HARMLESS_REQUESTS
        self._tick_s = _TICK_S if watchful else _RESTING_TICK_S
        self._last_lease = self.leases_total + self._starts_per_tick if watchful else math.inf
        self.loop.expect_tick(now + self._tick_s)
        return self._tick_s

    def _count(self, worked_s: float, lag_s: float) -> None:
        tally = self._tally
        tally.worked_s += worked_s
        tally.idle_s += max(0.0, self._tick_s - worked_s)  # a loop never sleeps past its timer
        tally.lag_s = max(tally.lag_s, lag_s)
        tally.most_running = max(tally.most_running, self.running)

    def _judge(self, running: int) -> None:
        recent = list(self._windows)[-_WINDOWS_JUDGED:]
        self.loop.note_windows(recent)
        self._ceiling = self._starts_per_tick = math.inf
        if (change := self._change(recent)) is not None:
            self._ceiling = max(math.ceil(change * running), _HARMLESS_REQUESTS)
            usual = _TICK_S * sum(window.leases_per_s for window in recent) / len(recent)
            self._starts_per_tick = max(_BURST * usual, _LEAST_STARTS)
        held = sum(window.held for window in self._windows) / _WINDOWS_REPORTED
        self.limiting = held >= (_REPORT_UNTIL if self.limiting else _REPORT_FROM)

    def _change(self, recent: list[_Window]) -> float | None:
        """How many requests may run in the next window, over those of the last. None is any."""
        flooded = median(window.flooded for window in recent)
        if self.loop.busy >= _BUSY_LIMIT and not flooded:
            change: float = (_LAG_LIMIT_S / max(self.loop.lag_s, 1e-6)) ** _GAIN
            return min(max(change, _MOST_SHRINKAGE), _MOST_GROWTH)
        if any(window.held for window in recent):  # a queue must not be let in all at once
            return _REOPENING if recent[-1].busy < _BUSY_LIMIT / 2 else _MOST_GROWTH
        return None
