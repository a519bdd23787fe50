"""Outlier detection over real admission, on a virtual clock."""

import gc
import heapq
import itertools
import random
from collections import Counter
from typing import NamedTuple

import pytest

from admission.request import Outcome
from backends.health import blame
from backends.health.outliers import Outliers
from backends.health.state import HealthState, HealthStatus
from tests.admission.driver import Driver, info, policy
from tests.admission.routing.test_routing import conversation

ANSWER_S = 1.0
PROBED_WELL = HealthStatus(HealthState.HEALTHY, "", 0, False)
SICK = "main/0"


class Fails(NamedTuple):
    after_s: float = 0.001
    retriable: bool = True
    busy: bool = False


FAST, SLOW, BUSY = Fails(), Fails(8.0), Fails(busy=True)
CUT, CUT_AT_ONCE = Fails(ANSWER_S, retriable=False), Fails(0.02, retriable=False)


class Pool(Driver):
    """`fault(backend name, body)` says how a try fails, or None. A request gets three tries."""

    def __init__(self, size=4, backends=None):
        super().__init__(policy(), backends or {f"main/{n}": info() for n in range(size)})
        self.outliers = Outliers(self.controller, lambda: None)
        for backend in self.controller.backends.values():
            self.outliers.watch(backend)
        self.fault = lambda name, body: None
        self.random = random.Random(1)
        self.tries, self.ends = Counter(), Counter()
        self._bodies, self._due, self._order = {}, [], itertools.count()

    def ask(self, body=None, **fields):
        self._bodies[self.send(**fields)] = body or b"%d" % next(self._order)

    def traffic(self, seconds, rate=20, ask=None):
        for _ in range(round(seconds * rate)):
            (ask or self.ask)()
            self.advance(self.random.expovariate(rate))

    def advance(self, seconds):
        until = self.now + seconds
        while True:
            self._start_tries()
            if not self._due or self._due[0][0] > until:
                break
            at, _, attempt, fails = heapq.heappop(self._due)
            self.now = at
            self._end_try(attempt, fails)
        self.now = until
        self.outliers.review(self.now)
        self.dispatch()

    def _start_tries(self):
        while self.started:
            ticket = self.started.pop()
            backend, body = ticket.lease.backend, self._bodies[ticket]
            self.tries[backend.name] += 1
            attempt = self.outliers.begin(
                backend, ticket, blame.fingerprint(ticket, body), self.now
            )
            self.controller.first_token(ticket, self.now)
            fails = self.fault(backend.name, body)
            at = self.now + (fails.after_s if fails else ANSWER_S)
            heapq.heappush(self._due, (at, next(self._order), attempt, fails))

    def _end_try(self, attempt, fails):
        ticket = attempt.ticket
        self.outliers.end(attempt)
        if fails is None:
            self.outliers.completed(attempt, self.now)
        else:
            self.outliers.failed(attempt, self.now, retriable=fails.retriable, busy=fails.busy)
            if fails.retriable and ticket.attempts < 3 and self.controller.retry(ticket, self.now):
                self.dispatch()
                return
        self.ends["failed" if fails else "completed"] += 1
        self.finish(ticket, Outcome.BACKEND_FAILED if fails else Outcome.COMPLETED)

    def status(self, name):
        return self.outliers.status(self.backend(name), PROBED_WELL)

    @property
    def ejections(self):
        totals = {name: self.status(name).ejections_total for name in self.controller.backends}
        return {name: total for name, total in totals.items() if total}

    @property
    def out(self):
        names = self.controller.backends
        return {name for name in names if self.status(name).state is not HealthState.HEALTHY}


def sick(fails, every=1, names=(SICK,)):
    turns = {name: itertools.count() for name in names}
    return lambda name, body: fails if name in names and next(turns[name]) % every == 0 else None


@pytest.mark.parametrize("body", [None, b"always the same"])
@pytest.mark.parametrize("every", [1, 2])
@pytest.mark.parametrize("fails", [FAST, SLOW, BUSY, CUT, CUT_AT_ONCE])
def test_a_sick_backend_fails_under_1_percent_and_has_traffic_within_30_s_of_being_well(
    fails, every, body
):
    pool = Pool()
    pool.traffic(5, ask=lambda: pool.ask(body))
    pool.fault = sick(fails, every)
    pool.tries.clear()
    pool.traffic(120, ask=lambda: pool.ask(body))
    assert set(pool.ejections) == {SICK}
    assert pool.ends["failed"] <= 0.01 * pool.ends.total()
    assert pool.tries[SICK] <= 0.05 * pool.tries.total()

    pool.fault = lambda name, body: None
    pool.traffic(30)
    pool.tries.clear()
    pool.traffic(15)
    assert not pool.out and pool.tries[SICK] >= 0.15 * pool.tries.total()


def test_each_ejection_in_a_row_lasts_longer_up_to_a_limit_and_a_good_minute_forgives():
    pool = Pool()

    def seconds_out():
        while pool.status(SICK).state is not HealthState.EJECTED:
            pool.traffic(0.05)
        began = pool.now
        while pool.status(SICK).state is HealthState.EJECTED:
            pool.advance(0.1)
        return round(pool.now - began)

    pool.fault = sick(FAST)
    assert [seconds_out() for _ in range(4)] == [5, 10, 20, 20]
    pool.fault = lambda name, body: None
    pool.traffic(90)
    pool.fault = sick(FAST)
    assert seconds_out() == 5


@pytest.mark.parametrize(("fails", "back_off_s"), [(FAST, 5), (CUT, 20)])
def test_a_queue_cuts_the_back_off_short_if_no_client_would_see_the_trial_fail(fails, back_off_s):
    pool = Pool()
    pool.fault = sick(fails)
    while pool.status(SICK).ejections_total < 3:
        pool.traffic(0.05)
    began, pool.fault = pool.now, lambda name, body: Fails(3600)
    while pool.status(SICK).state is HealthState.EJECTED:
        while pool.controller.pools["main"].queue.waiting < 5:
            pool.ask(sequences=8)
        pool.advance(0.1)
    assert round(pool.now - began) == back_off_s


def test_poisonous_requests_do_not_keep_a_backend_on_trial():
    pool = Pool()
    pool.fault = sick(FAST)
    pool.traffic(3)
    turns = itertools.count()

    def fault(name, body):
        if name == SICK and next(turns) % 3 == 0:
            poisonous.add(body)
        return FAST if body in poisonous else None

    poisonous, pool.fault = set(), fault
    pool.traffic(25)
    assert not pool.out and pool.ejections == {SICK: 1}


def test_a_trial_is_one_request_at_a_time_but_a_long_answer_does_not_prolong_it():
    pool = Pool()
    pool.fault = sick(FAST)
    pool.traffic(3)
    pool.fault = sick(Fails(3600))
    pool.tries.clear()
    pool.traffic(12)
    assert (pool.tries[SICK], pool.status(SICK).state) == (1, HealthState.SUSPECT)
    pool.advance(15)
    assert not pool.out


@pytest.mark.parametrize("fails", [FAST, SLOW, BUSY, CUT, CUT_AT_ONCE])
@pytest.mark.parametrize("size", [2, 4])
@pytest.mark.parametrize("others_rate", [0, 10])
def test_a_poisonous_request_ejects_nobody_however_often_it_is_sent(fails, size, others_rate):
    pool = Pool(size)
    pool.fault = lambda name, body: fails if body == b"poison" else None
    for _ in range(100):
        pool.ask(b"poison", **conversation(1000))  # which affinity sends to one backend
        pool.advance(0.1)
        pool.traffic(0.2, others_rate)
    pool.advance(3 * fails.after_s)
    assert pool.ends["failed"] > 50 and not pool.ejections


def test_a_trial_is_not_passed_by_failing_while_the_proof_is_slow_to_come(monkeypatch):
    pool = Pool()
    pool.fault = sick(FAST)
    pool.traffic(3)
    monkeypatch.setattr(f"{__name__}.ANSWER_S", 60.0)
    pool.tries.clear()
    pool.traffic(40, 5)
    assert pool.out == {SICK} and 0 < pool.tries[SICK] <= 20


@pytest.mark.parametrize("fails", [FAST, CUT])
def test_many_poisonous_requests_that_share_a_prefix_eject_nobody(fails):
    pool = Pool()
    pool.fault = lambda name, body: fails if body.startswith(b"poison") else None
    for number in range(60):
        pool.ask(b"poison %d" % number, **conversation(4000))
        pool.traffic(1, 2)
    assert pool.ends["failed"] > 50 and not pool.ejections


def test_a_flood_of_poison_does_not_shield_a_sick_backend():
    pool, fault = Pool(), sick(FAST, every=2)
    pool.fault = lambda name, body: FAST if body.startswith(b"poison") else fault(name, body)
    pool.traffic(10, ask=lambda: (pool.ask(), pool.ask(b"poison %f" % pool.now)))
    assert set(pool.ejections) == {SICK}


@pytest.mark.parametrize("fails", [FAST, BUSY, CUT])
@pytest.mark.parametrize("share", [0.02, 0.5, 1.0])
def test_failures_that_the_whole_pool_shares_eject_nobody(fails, share):
    pool = Pool()
    pool.fault = lambda name, body: fails if pool.random.random() < share else None
    pool.traffic(60)
    pool.fault = lambda name, body: None
    pool.traffic(5)
    assert not pool.ejections


@pytest.mark.parametrize("size", [2, 4])
def test_the_end_of_an_outage_ejects_nobody(size):
    pool = Pool(size)
    pool.fault = lambda name, body: FAST
    pool.traffic(10, ask=lambda: pool.ask(b"always the same"))
    pool.fault = lambda name, body: None
    pool.traffic(10, ask=lambda: pool.ask(b"always the same"))
    assert not pool.ejections


@pytest.mark.parametrize(("size", "most_out"), [(1, 0), (2, 1), (4, 2), (5, 2)])
def test_at_most_half_of_a_pool_is_out(size, most_out):
    pool, names, seen = Pool(size), [], 0
    for name in pool.controller.backends:
        names.append(name)
        pool.fault = sick(FAST, names=names)
        for _ in range(30):
            pool.traffic(0.1)
            seen = max(seen, len(pool.out))
    assert seen == most_out


def test_an_outlier_is_put_back_when_its_last_peer_is_lost():
    pool = Pool(2)
    pool.fault = sick(FAST, every=2)
    while not pool.out:
        pool.traffic(0.1)
    pool.controller.set_available(pool.backend("main/1"), False, pool.now)
    pool.outliers.review(pool.now)
    assert pool.backend(SICK).usable


def test_failures_of_a_model_that_no_peer_has_are_not_compared():
    pool = Pool(backends={SICK: info(models=("m", "rare")), "main/1": info(), "main/2": info()})
    pool.fault = lambda name, body: CUT if body.startswith(b"rare") else None
    ask = pool.ask
    pool.traffic(20, ask=lambda: (ask(model="m"), ask(b"rare %f" % pool.now, model="rare")))
    assert pool.ends["failed"] > 100 and not pool.ejections


def test_what_is_remembered_of_requests_is_bounded(monkeypatch):
    monkeypatch.setattr(blame, "MOST_REMEMBERED", 10)
    pool = Pool()
    pool.fault = lambda name, body: FAST if int(body) % 3 else None
    pool.traffic(10)
    assert len(pool.outliers._blame._unproven) == len(pool.outliers._blame._completed) == 10


def test_past_failures_do_not_keep_a_backend_that_has_left_in_memory():
    pool = Pool()
    pool.fault = lambda name, body: FAST if int(body) % 3 else None
    pool.traffic(2)
    gone = pool.backend(SICK)
    pool.outliers.forget(gone)
    held, seen = [pool.outliers._blame], set()
    while held:
        each = held.pop()
        assert each is not gone
        if id(each) not in seen and not isinstance(each, type):
            seen.add(id(each))
            held += gc.get_referents(each)
    assert len(seen) > 40
