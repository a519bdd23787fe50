"""All waiting requests together: their timers, and the bounds on how many there may be."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import islice

from admission.denial import ALL_QUEUED, ALL_QUEUED_BYTES, QUEUE, Denial
from admission.job import Job
from admission.policy import Policy
from admission.pools.pool import PoolState
from admission.queueing.fair_queue import Flow
from admission.queueing.heap import Heap
from admission.quota import Quota

# The search for who fills the queue is repeated after this many sheds.
_LARGEST_REUSED = 32
_MOST_SEARCHED = 256  # for a request to shed in place of a session's turn


class WaitingRoom:
    def __init__(self, pools: dict[str, PoolState]) -> None:
        self.jobs: dict[Job, None] = {}
        self.body_bytes = 0
        self._pools = pools
        self._tenants: dict[Quota, int] = {}  # how many each has here
        self._tenant_bytes: dict[Quota, int] = {}
        self._timers: Heap[Job] = Heap()
        self._awaiting_room: dict[str | None, Flow] = {}  # jobs that are in no pool's queue yet
        self._largest: Flow | None = None
        self._largest_uses = 0
        self._changed = False

    def take_changed(self) -> bool:
        """Whether a job has joined a queue, or changed its place there, since the last call."""
        changed, self._changed = self._changed, False
        return changed

    def enter(self, job: Job, weight: float, now: float) -> None:
        pool = self._pools[job.pool]
        if job.awaits_room:
            self._awaiting_room.setdefault(job.flow_id, Flow(weight)).add(job)
        else:
            self._enqueue(job, pool, weight, now)
        self.jobs[job] = None
        self.body_bytes += job.ticket.request.body_bytes
        if job.quota is not None:
            self._tenants[job.quota] = self._tenants.get(job.quota, 0) + 1
            held_bytes = self._tenant_bytes.get(job.quota, 0)
            self._tenant_bytes[job.quota] = held_bytes + job.ticket.request.body_bytes
        self._set_timer(job)

    def _enqueue(self, job: Job, pool: PoolState, weight: float, now: float) -> None:
        # Background work may wait all day, and its pace says nothing of the others'.
        first = not (job.route.background or pool.queue.of_kind(background=False))
        if first or not pool.queue.waiting:
            pool.drain.start_busy_period(now)
        pool.queue.add(job, weight)
        self._changed = True
        if job.preferred is None:
            pool.expect(job.constraints)
        else:
            self._pools[job.preferred.pool].look_first_at(job.preferred)  # which may be a lender's

    def leave(self, job: Job, now: float) -> None:
        if job in self.jobs:
            del self.jobs[job]
            self.body_bytes -= job.ticket.request.body_bytes
            if job.awaits_room:
                flow = self._awaiting_room[job.flow_id]
                flow.remove(job)
                if not flow.jobs:
                    del self._awaiting_room[job.flow_id]
            else:
                self._pools[job.pool].queue.remove(job, now)
            self._clear_timer(job)
            if job.quota is not None:
                self._tenants[job.quota] -= 1
                self._tenant_bytes[job.quota] -= job.ticket.request.body_bytes
                if not self._tenants[job.quota]:
                    del self._tenants[job.quota], self._tenant_bytes[job.quota]

    def clear(self) -> list[Job]:
        """Take out everyone at once, for good. Returns them in the order they entered."""
        jobs = list(self.jobs)
        self.jobs, self.body_bytes, self._tenants, self._timers = {}, 0, {}, Heap()
        self._tenant_bytes, self._awaiting_room, self._largest = {}, {}, None
        for pool in self._pools.values():
            pool.queue.clear()
        return jobs

    def refile(self, job: Job) -> None:
        self._pools[job.pool].queue.refile(job)
        self._changed = True
        self._set_timer(job)

    @property
    def next_timer_at(self) -> float | None:
        top = self._timers.top()
        return None if top is None else float(top[0])

    def due(self, now: float, *, inclusive: bool) -> Iterator[Job]:
        """The caller must refile each one or take it out."""
        while (top := self._timers.top()) and (top[0] < now or (inclusive and top[0] == now)):
            yield top[-1]

    def fullness(self, policy: Policy, more_jobs: int = 0, more_bytes: int = 0) -> Denial | None:
        jobs, body_bytes = len(self.jobs) + more_jobs, self.body_bytes + more_bytes
        if jobs > policy.max_queued:
            return Denial(QUEUE, jobs, policy.max_queued, ALL_QUEUED)
        if body_bytes > policy.max_queued_bytes:
            return Denial(QUEUE, body_bytes, policy.max_queued_bytes, ALL_QUEUED_BYTES)
        return None

    def limits_before(self, newcomers: list[Job], policy: Policy) -> Policy:
        """The policy, with any limit that the queue was already over raised to what it held."""
        if self.fullness(policy) is None:
            return policy
        sizes = [job.ticket.request.body_bytes for job in newcomers if job in self.jobs]
        return replace(
            policy,
            max_queued=max(policy.max_queued, len(self.jobs) - len(sizes)),
            max_queued_bytes=max(policy.max_queued_bytes, self.body_bytes - sum(sizes)),
        )

    def has_room(self, policy: Policy, body_bytes: int, quota: Quota | None) -> bool:
        """Whether one more could start at once, or could wait if others made way."""
        if (
            len(self.jobs) < policy.max_queued
            and self.body_bytes + body_bytes <= policy.max_queued_bytes
        ):
            return True
        # A full queue makes room for a tenant that has less than its part of it.
        if len(self.jobs) < policy.max_queued:
            held, more, total = self._tenant_bytes, body_bytes, self.body_bytes
        else:
            held, more, total = self._tenants, 1, len(self.jobs)
        if quota and (held.get(quota, 0) + more) * len(held) < total:
            return True
        jobs = 1
        for pool in self._pools.values():
            queues = pool.queue.in_the_way(background=False)
            if pool.usable and not queues:
                return True
            jobs += sum(len(queue.jobs) for queue in queues)
            body_bytes += sum(queue.waiting_bytes for queue in queues)
        return jobs <= policy.max_queued and body_bytes <= policy.max_queued_bytes

    def victim(self, newcomer: Job, policy: Policy) -> Job:
        """Whom a full queue sheds: one tenant or one batch job must not lock the others out."""
        if newcomer.ticket.request.body_bytes > policy.max_queued_bytes:
            return newcomer
        by_bytes = len(self.jobs) <= policy.max_queued

        def size(flow: Flow) -> int:
            return flow.waiting_bytes if by_bytes else len(flow.jobs)

        self._largest_uses += 1
        if self._largest is None or not self._largest.jobs or self._largest_uses > _LARGEST_REUSED:
            flows = [a for pool in self._pools.values() for a in pool.queue.flows.values()]
            flows += self._awaiting_room.values()
            self._largest, self._largest_uses = max(flows, key=size), 0
        suspects = [newcomer]
        for pool in self._pools.values():
            for queue in pool.queue.routes.values():
                if queue.jobs:
                    suspects += next(iter(queue.jobs)), next(reversed(queue.jobs))
        if self._largest.jobs:
            suspects.append(next(reversed(self._largest.jobs)))

        def rank_to_stay(job: Job) -> tuple[bool, bool, int, int, int, float]:
            ticket = job.ticket
            flows = self._awaiting_room if job.awaits_room else self._pools[job.pool].queue.flows
            route = job.route
            return (
                ticket.interrupted,
                not route.background,
                route.priority,
                -size(flows[job.flow_id]),
                -job.urgency,
                -ticket.arrived_at,
            )

        return self.sparing_sessions(min(suspects, key=rank_to_stay))

    def sparing_sessions(self, victim: Job) -> Job:
        """In place of a turn under way, its tenant's newest request on that route that is not."""
        for job in islice(reversed(self.jobs), _MOST_SEARCHED if victim.under_way else 0):
            is_alike = job.flow_id == victim.flow_id and job.route is victim.route
            if is_alike and not (job.under_way or job.ticket.interrupted):
                return job
        return victim

    def _set_timer(self, job: Job) -> None:
        self._clear_timer(job)
        at = job.ticket.deadline
        if not (job.ticket.late or job.awaits_room):
            at = min(at, job.late_at)
        if not (job.any_backend or job.awaits_room):
            at = min(at, job.preference_ends_at)
        job.timer = self._timers.push(at, job)

    def _clear_timer(self, job: Job) -> None:
        if job.timer is not None:
            self._timers.withdraw(job.timer)
            job.timer = None
