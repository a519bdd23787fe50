"""Decides how many tokens a new stream's engine is asked to put in each event.

The gateway's cost is for each event, so a busy loop asks for fewer and larger ones before it holds
any request back. A stream keeps its interval to its end, so a change takes a whole answer's time to
show. An integrating control would overshoot for that long. This one is proportional: the interval
follows from how busy the loop is now. It rises at once, and falls slowly.
"""

from typing import NamedTuple

# The interval grows from 1 at the first to its most at the second, which is just under where the
# gateway gate begins. The room between is for the streams that were started before the load rose.
_FROM_BUSY, _FULL_BUSY = 0.5, 0.75
_MOST_TOKENS = 32  # by then the events of a usual answer cost less than its request
_RELEASE_S = 5.0  # from the most to 1: about one short answer
# For a route with no `itl`, at the engine's present pace. Text in such bursts beats a refusal.
_USUAL_GAP_S = 0.5
_SHOWN_S = 15.0  # a usual scrape interval


class Pace(NamedTuple):
    """Of one backend."""

    step_s: float  # with no prompt in it
    full_step_s: float  # the longest
    streams: int
    tokens_per_event: float  # unasked, by its own `--stream-interval` or by speculative decoding


class StreamInterval(NamedTuple):
    tokens: int
    weight: int  # one such event stands for so many of the backend's ordinary ones


class IntervalControl:
    def __init__(self) -> None:
        self.wanted = 1  # tokens in an event, by the loop's load alone
        self.events_saved_total = 0  # written by the relay
        self._pressure = 0.0  # 0 to 1
        self._asked, self._asked_at = 1, 0.0

    def note_load(self, busy: float, took_s: float) -> None:
        pressure = min((busy - _FROM_BUSY) / (_FULL_BUSY - _FROM_BUSY), 1.0)
        self._pressure = max(pressure, self._pressure - took_s / _RELEASE_S, 0.0)
        self.wanted = round(_MOST_TOKENS**self._pressure)

    def choose(
        self, pace: Pace, itl_s: float | None, timeout_s: float, now: float
    ) -> StreamInterval | None:
        """None leaves the stream as it is. After `timeout_s`, silence is taken for a fault."""
        # A stated gap holds even if every step in it is full of prompts.
        in_gap = _USUAL_GAP_S / pace.step_s if itl_s is None else itl_s / pace.full_step_s
        ordinary = max(round(pace.tokens_per_event), 1)
        tokens = min(self.wanted, in_gap, timeout_s / 2 / pace.full_step_s)
        # The ledger counts steps by all streams' events, and no event may move it by over one.
        weight = min(int(tokens / ordinary), pace.streams)
        if weight < 2:
            return None
        self._asked, self._asked_at = weight * ordinary, now
        return StreamInterval(self._asked, weight)

    def last_asked(self, now: float) -> int:
        """For the operator. It is 1 if no stream was lately asked for more."""
        return self._asked if now - self._asked_at < _SHOWN_S else 1
