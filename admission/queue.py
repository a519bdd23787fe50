"""The order in which one pool's waiting requests get their turn.

From first to last: a route that is owed its `min_share`; higher priority; the tenant that has had
the least GPU time for its weight; on time before late; cheapest. Requests that differ only in the
last of these stand in one line, so finding the next never looks at more than the heads of lines.
"""

import math
from collections import OrderedDict
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from admission.backend import Backend
from admission.claim import Job, Needs
from admission.heap import Entry, Heap
from admission.policy import Order, Route

# The part of a route's GPU time that goes to its oldest request, so that large ones start too.
_OLDEST_SHARE = 0.05
_LARGE = 1.5  # times the cost of the next in line; estimates of equal prompts differ by less
_MOST_CREDIT_S = 5.0
# A tenant below its share saves up no more than this much GPU time, so its bursts go first.
_BURST_S = 1.0
# Costs within 9% of each other count as equal, so that like requests keep their order.
_COST_CLASSES_PER_DOUBLING = 8
_IDLE_ACCOUNTS = 4096


@dataclass(slots=True, eq=False)
class Account:
    """One tenant's GPU time in this pool, divided by its weight."""

    weight: float
    served_s: float = 0.0  # only a refund lowers it, so the ranking of lines is mended lazily
    unsettled_s: float = 0.0  # errors in past charges, made good in the next ones
    jobs: dict[Job, None] = field(default_factory=dict)  # waiting, oldest first
    waiting_bytes: int = 0


class LineKey(NamedTuple):
    account: Account
    needs: Needs
    home: Backend | None  # when set, the line is for that backend alone
    late: bool


@dataclass(slots=True, eq=False)
class Line:
    key: LineKey
    jobs: Heap[Job] = field(default_factory=Heap)
    work_s: dict[int, float] = field(default_factory=dict)  # by cost class
    ranking: Entry | None = None


@dataclass(slots=True, eq=False)
class Place:
    line: Line
    entry: Entry
    cost_class: int
    cost_s: float


@dataclass(slots=True, eq=False)
class RouteQueue:
    route: Route
    jobs: OrderedDict[Job, list[Place]] = field(default_factory=OrderedDict)  # oldest first
    lines: dict[LineKey, Line] = field(default_factory=dict)
    ranked: Heap[Line] = field(default_factory=Heap)
    credit_s: float = 0.0
    oldest_credit_s: float = 0.0
    waiting_bytes: int = 0
    work_s: float = 0.0
    late: int = 0


class Turn(NamedTuple):
    job: Job
    account: Account
    line: Line | None = None
    owed: bool = False  # its route has had less than its share
    oldest: bool = False  # it is the turn of its route's oldest request, wherever that stands

    @property
    def earned(self) -> bool:
        return self.owed or self.oldest


class PoolQueue:
    def __init__(self) -> None:
        self.routes: dict[str, RouteQueue] = {}
        self.accounts: dict[str | None, Account] = {}
        self.waiting = 0
        self._served_s = 0.0  # the account last served stood here
        self._passed_lines: list[tuple[RouteQueue, Line]] = []
        self._passed_jobs: list[tuple[Job, Line]] = []
        self._passed_routes: set[RouteQueue] = set()
        self._passed_oldest: set[RouteQueue] = set()

    @property
    def work_s(self) -> float:
        return sum(queue.work_s for queue in self.routes.values())

    def account(self, job: Job, weight: float) -> Account:
        account = self.accounts.get(job.payer)
        if account is None:
            if len(self.accounts) > _IDLE_ACCOUNTS + 2 * self.waiting:
                self.accounts = {name: kept for name, kept in self.accounts.items() if kept.jobs}
            account = self.accounts[job.payer] = Account(weight)
        account.weight = weight
        if not account.jobs:
            account.served_s = max(account.served_s, self._served_s - _BURST_S / weight)
        return account

    def add(self, job: Job, weight: float) -> None:
        queue = self.routes.get(job.route.name)
        if queue is None:
            queue = self.routes[job.route.name] = RouteQueue(job.route)
        queue.route = job.route
        account = self.account(job, weight)
        account.jobs[job] = None
        queue.jobs[job] = []
        self._count(queue, account, job, 1)
        self._file(queue, job)

    def remove(self, job: Job, now: float) -> None:
        queue, account = self.routes[job.route.name], self.accounts[job.payer]
        self._unfile(queue, job)
        del queue.jobs[job], account.jobs[job]
        self._count(queue, account, job, -1)
        if not queue.jobs:
            queue.work_s = 0.0
        if job.holding_since is not None:
            # Keeping a backend clear is paid for, or one giant after another would shut it.
            held_s = (now - job.holding_since) / 2
            queue.credit_s -= held_s * queue.route.min_share
            queue.oldest_credit_s -= held_s * _OLDEST_SHARE
            job.holding_since = None

    def refile(self, job: Job) -> None:
        """Move a job that has become late, or has stopped waiting for its home."""
        queue = self.routes[job.route.name]
        self._unfile(queue, job)
        self._file(queue, job)

    def _count(self, queue: RouteQueue, account: Account, job: Job, sign: int) -> None:
        self.waiting += sign
        queue.work_s += sign * job.cost_s
        queue.waiting_bytes += sign * job.ticket.request.body_bytes
        account.waiting_bytes += sign * job.ticket.request.body_bytes

    def _file(self, queue: RouteQueue, job: Job) -> None:
        account, late = self.accounts[job.payer], job.ticket.late
        queue.late += late
        if job.home is not None:
            self._join(queue, job, LineKey(account, job.needs, job.home, late), job.home_cost_s)
        if job.spilled:
            self._join(queue, job, LineKey(account, job.needs, None, late), job.cost_s)

    def _join(self, queue: RouteQueue, job: Job, key: LineKey, cost_s: float) -> None:
        line = queue.lines.get(key)
        if line is None:
            line = queue.lines[key] = Line(key)
        cost_class = _cost_class(cost_s) if queue.route.order is Order.CHEAPEST else 0
        entry = line.jobs.push((cost_class, job.ticket.arrived_at), job)
        line.work_s[cost_class] = line.work_s.get(cost_class, 0.0) + cost_s
        queue.jobs[job].append(Place(line, entry, cost_class, cost_s))
        if line.jobs.top() is entry:
            _rank(queue, line)

    def _unfile(self, queue: RouteQueue, job: Job) -> None:
        places = queue.jobs[job]
        queue.late -= places[0].line.key.late
        for place in places:
            line = place.line
            line.jobs.withdraw(place.entry)
            line.work_s[place.cost_class] -= place.cost_s
            if not line.jobs and not any(line is passed for _, passed in self._passed_jobs):
                _rank(queue, line)
                del queue.lines[line.key]
        places.clear()

    def in_the_way(self, *, background: bool) -> list[RouteQueue]:
        """The queues that a new request could wait behind: background work yields to the rest."""
        return [
            q for q in self.routes.values() if q.jobs and (background or not q.route.background)
        ]

    def waiting_routes(self, *, background: bool) -> list[Route]:
        routes = (queue.route for queue in self.routes.values() if queue.jobs)
        return [route for route in routes if route.background == background]

    def work_ahead_s(self, job: Job) -> float:
        """The work that is sure to start before this job, unless it gives up first."""
        place = self.routes[job.route.name].jobs[job][-1]
        classes = place.line.work_s.items()
        return sum(work_s for rank, work_s in classes if rank <= place.cost_class) - place.cost_s

    # One round of dispatch: ask for turns, pass over those that cannot start, then end the round.

    def next_turn(self, route_names: set[str], now: float) -> Turn | None:
        best: tuple[tuple[Any, ...], Turn] | None = None
        for name, queue in self.routes.items():
            if not queue.jobs or queue in self._passed_routes or name not in route_names:
                continue
            line = _first_line(queue)
            head = line.jobs.top() if line else None
            if line is None or head is None:
                continue
            job: Job = head[-1]
            cost_s = job.cost_s if line.key.home is None else job.home_cost_s
            oldest = next(iter(queue.jobs))
            impatient = oldest.may_insist(now)
            owed = queue.credit_s > 0 and (impatient or queue.credit_s >= cost_s)
            account = line.key.account
            rank = (not owed, -queue.route.priority, account.served_s, line.key.late, cost_s)
            if best is not None and rank >= best[0]:
                continue
            turn = Turn(job, account, line, owed)
            # A late request of ordinary size is losing to overload, and not to the ordering.
            starving = impatient and (not oldest.ticket.late or oldest.cost_s > _LARGE * cost_s)
            if queue.oldest_credit_s > 0 and starving and queue not in self._passed_oldest:
                turn = Turn(oldest, self.accounts[oldest.payer], None, owed, oldest=True)
            best = rank, turn
        return best[1] if best else None

    def pass_line(self, turn: Turn) -> None:
        """Pass over this job and those behind it, which are no smaller."""
        queue = self.routes[turn.job.route.name]
        if turn.line is None:
            self._passed_oldest.add(queue)
        elif turn.line.ranking is not None:
            queue.ranked.withdraw(turn.line.ranking)
            self._passed_lines.append((queue, turn.line))

    def pass_job(self, turn: Turn) -> None:
        if turn.line is None:
            self.pass_line(turn)
        elif head := turn.line.jobs.top():
            turn.line.jobs.withdraw(head)
            self._passed_jobs.append((turn.job, turn.line))

    def pass_route(self, turn: Turn) -> None:
        self._passed_routes.add(self.routes[turn.job.route.name])

    def end_round(self) -> None:
        passed_jobs, self._passed_jobs = self._passed_jobs, []
        for job, line in passed_jobs:
            queue = self.routes[job.route.name]
            for place in queue.jobs.get(job, ()):
                if place.line is line and place.entry[-1] is None:
                    place.entry = line.jobs.push(place.entry[0], job)
            self._passed_lines.append((queue, line))
        for queue, line in self._passed_lines:
            _rank(queue, line)
            if not line.jobs and queue.lines.get(line.key) is line:
                del queue.lines[line.key]
        self._passed_lines.clear()
        self._passed_routes.clear()
        self._passed_oldest.clear()

    def charge(self, turn: Turn, cost_s: float, *, borrowed: bool) -> None:
        """Book a grant against its tenant and its route. Every waiting route earns its share."""
        if not turn.earned:
            self._served_s = max(self._served_s, turn.account.served_s)
        account = turn.account
        charged_s = max(cost_s + account.unsettled_s, cost_s / 10)
        account.unsettled_s += cost_s - charged_s
        account.served_s += charged_s / account.weight
        if borrowed:
            return
        own = self.routes.get(turn.job.route.name)
        for queue in self.routes.values():
            if queue.jobs:
                earned_s = queue.route.min_share * cost_s
                queue.credit_s = min(queue.credit_s + earned_s, _MOST_CREDIT_S)
        if own is None:
            return
        # Time had while others did not want it is not held against a route later.
        own.credit_s = max(own.credit_s - cost_s, min(own.credit_s, -cost_s))
        if turn.oldest:
            own.oldest_credit_s -= cost_s
        if own.route.min_share > 0 and own.jobs:
            own.oldest_credit_s = min(own.oldest_credit_s + _OLDEST_SHARE * cost_s, cost_s)

    def settle(self, job: Job, difference_s: float) -> None:
        """Correct the guess that was charged, now that the answer's length is known."""
        if difference_s < -_MOST_CREDIT_S:
            self._refund(job, -difference_s)
        elif account := self.accounts.get(job.payer):
            account.unsettled_s = max(account.unsettled_s + difference_s, -_MOST_CREDIT_S)

    def _refund(self, job: Job, refund_s: float) -> None:
        """A huge request that never ran must not leave its tenant and its route in debt."""
        if own := self.routes.get(job.route.name):
            own.credit_s += min(refund_s, max(-own.credit_s, 0.0))
            own.oldest_credit_s += min(refund_s, max(-own.oldest_credit_s, 0.0))
        if account := self.accounts.get(job.payer):
            lead_s = max(account.served_s - self._served_s, 0.0)
            account.served_s -= min(refund_s / account.weight, lead_s)
            for queue in self.routes.values():
                for line in queue.lines.values():
                    if line.key.account is account:
                        _rank(queue, line)


def _cost_class(cost_s: float) -> int:
    return round(_COST_CLASSES_PER_DOUBLING * math.log2(max(cost_s, 1e-6)))


def _standing(line: Line) -> tuple[float, bool, Any] | None:
    head = line.jobs.top()
    return None if head is None else (line.key.account.served_s, line.key.late, head[0])


def _rank(queue: RouteQueue, line: Line) -> None:
    if line.ranking is not None:
        queue.ranked.withdraw(line.ranking)
    standing = _standing(line)
    line.ranking = None if standing is None else queue.ranked.push(standing, line)


def _first_line(queue: RouteQueue) -> Line | None:
    while ranking := queue.ranked.top():
        line: Line = ranking[-1]
        if _standing(line) == ranking[0]:
            return line
        _rank(queue, line)
    return None
