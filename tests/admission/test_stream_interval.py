"""More tokens in each event: the control on a modelled loop, and its bounds for one stream."""

from random import Random

import pytest

from admission.loop_lag import OverloadLimiter
from admission.policy import Mode, Slo
from admission.stream_interval import IntervalControl, Pace
from tests.admission.driver import Driver, policy, route

STEP_S = 0.025
EVENT_S, REQUEST_S = 25e-6, 600e-6
PACE = Pace(STEP_S, full_step_s=0.07, streams=100, tokens_per_event=1.0)
TIMEOUT_S = 10.0


class Loop:
    """Each stream keeps the interval that it began with."""

    def __init__(self, answer_tokens):
        self.limiter = OverloadLimiter()
        self.answer_tokens = answer_tokens
        self.now = self.events_per_s = self.due = 0.0
        self.ending = {}
        self.tick_s = self.limiter.tick(0.0, 0, 0, self.now)
        self.random = Random(1)

    def offer(self, tokens_per_s, seconds):
        """Returns, for each tick, the part of a core that was needed and the interval."""
        limiter, seen, until = self.limiter, [], self.now + seconds
        while self.now < until:
            self.due += self.tick_s * tokens_per_s / self.answer_tokens
            begun, self.due = divmod(self.due, 1)
            asked = limiter.intervals.choose(PACE, None, TIMEOUT_S, self.now)
            tokens = asked.tokens if asked else 1
            for _ in range(int(begun)):
                limiter.started()
                self.events_per_s += 1 / STEP_S / tokens
                ends_at = self.now + self.random.uniform(0.5, 1.5) * self.answer_tokens * STEP_S
                self.ending.setdefault(round(ends_at * 20), []).append(tokens)
            for each in self.ending.pop(round(self.now * 20), ()):
                limiter.stopped()
                self.events_per_s -= 1 / STEP_S / each
            needed = self.events_per_s * EVENT_S + tokens_per_s / self.answer_tokens * REQUEST_S
            seen.append((needed, tokens))
            self.now += self.tick_s
            self.tick_s = limiter.tick(min(needed, 1) * self.tick_s, 0, 0, self.now)
        return tuple(zip(*seen, strict=True))


@pytest.mark.parametrize("answer_tokens", [200, 1000])
@pytest.mark.parametrize("tokens_per_s", [40_000, 120_000])
def test_a_load_beyond_a_core_settles_under_the_gate_and_does_not_swing(
    tokens_per_s, answer_tokens
):
    loop, answer_s = Loop(answer_tokens), answer_tokens * STEP_S
    loop.offer(tokens_per_s, 3 * answer_s)
    needed, intervals = loop.offer(tokens_per_s, answer_s)
    assert 0.5 < min(needed) <= max(needed) < 0.75
    assert max(needed) - min(needed) < 0.08
    assert 2 <= max(intervals) <= min(intervals) + 2


def test_it_acts_early_enough_that_a_load_which_triples_at_once_never_fills_the_core():
    loop = Loop(200)
    _, intervals = loop.offer(15_000, 10)
    assert set(intervals) == {1}
    needed, _ = loop.offer(45_000, 10)
    assert max(needed) < 0.8


def test_it_stops_when_the_pressure_ends():
    loop = Loop(200)
    assert loop.offer(120_000, 8)[1][-1] > 4
    loop.offer(10_000, 8)
    assert set(loop.offer(10_000, 15)[1]) == {1}
    assert loop.limiter.intervals.last_asked(loop.now) == 1


def test_a_full_loop_with_thousands_of_streams_lets_its_queue_in_a_few_at_each_tick():
    limiter, now, starts = OverloadLimiter(), 0.0, []
    for _ in range(3000):
        limiter.started()
    for _ in range(400):
        now += limiter.tick(0.05, 0, 0, now)
        for _ in range(6):
            limiter.stopped()
        before = limiter.leases_total
        # A queue forms only once the gate has been watching for a while.
        while limiter.leases_total - before < (6 if now < 3 else 300) and not limiter.try_start():
            limiter.started()
        if 3 <= now < 3.1:
            starts.append(limiter.leases_total - before)
            assert limiter.closed
    assert starts and all(6 < count < 20 for count in starts)


def test_a_few_streams_are_not_what_keeps_a_loop_busy():
    limiter = OverloadLimiter()
    for _ in range(64):
        limiter.started()
    for tick in range(100):
        limiter.tick(0.05, 0, 0, tick * 0.05)
    assert limiter.loop.busy > 0.9 and limiter.intervals.wanted == 1


@pytest.mark.parametrize(
    ("pace", "itl_s", "timeout_s", "expected"),
    [
        (PACE._replace(step_s=0.024), None, TIMEOUT_S, (20, 20)),
        (PACE._replace(step_s=0.005), None, TIMEOUT_S, (32, 32)),
        (PACE._replace(step_s=0.3, full_step_s=0.4), None, TIMEOUT_S, None),
        (PACE, 0.3, TIMEOUT_S, (4, 4)),
        (PACE, 0.1, TIMEOUT_S, None),
        (PACE, 1.0, TIMEOUT_S, (14, 14)),
        (PACE, None, 0.5, (3, 3)),
        (PACE._replace(streams=3), None, TIMEOUT_S, (3, 3)),
        (PACE._replace(tokens_per_event=4.1), None, TIMEOUT_S, (20, 5)),
        (PACE._replace(tokens_per_event=16), None, TIMEOUT_S, None),
    ],
)
def test_a_streams_interval_keeps_within_its_gap(pace, itl_s, timeout_s, expected):
    control = IntervalControl()
    control.note_load(1.0, 0.1)
    assert control.choose(pace, itl_s, timeout_s, 100.0) == expected
    assert control.last_asked(101.0) == (expected[0] if expected else 1)


@pytest.mark.parametrize(
    ("settings", "asked"),
    [({}, True), ({"slo": Slo(itl_s=0.001)}, False), ({"mode": Mode.OBSERVE}, False)],
)
def test_a_route_forbids_it_by_its_itl_or_by_observing(settings, asked):
    driver = Driver(policy(routes=[route(**settings)]))
    *_, ticket = [driver.run() for _ in range(8)]
    driver.controller.limiter.intervals.note_load(1.0, 0.1)
    assert bool(driver.controller.stream_interval(ticket, TIMEOUT_S, driver.now)) is asked
