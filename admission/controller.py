"""Admission's interface. Events go in with the time; leases and sheds come out of `dispatch`.

Every change in a ticket's state is made here or in `moves`, and passed on to the subscribers.
"""

from collections.abc import Callable, Mapping
from functools import partial
from random import Random
from typing import cast

from admission.backend import Backend, ServingPool
from admission.denial import Denial
from admission.job import Constraints, Job
from admission.leases import Leases, held
from admission.ledger.ledger import Ledger
from admission.ledger.reservation import Reservation
from admission.loop_lag import OverloadLimiter
from admission.moves import Moves
from admission.placement import cost, placer, scoring
from admission.policy import Mode, Policy, Route
from admission.pools.registry import BackendRegistry
from admission.queueing.fair_queue import Turn
from admission.quota import Quota, expected_tokens
from admission.request import (
    SHEDS,
    Charge,
    Event,
    Lease,
    Outcome,
    Pausable,
    Request,
    State,
    Ticket,
    Usage,
)
from admission.routing.fallback import Fallbacks
from admission.routing.intake import Intake
from admission.routing.reroute import Rerouter
from admission.routing.router import model_refusal
from admission.scheduling.pausing import Pausing
from admission.scheduling.scheduler import Scheduler
from admission.scheduling.shedding import Shedding
from admission.scheduling.waiting import WaitingRoom
from admission.sessions.room import RECHECK_S, SessionRoom
from admission.signals import BackendInfo, EngineLoad
from admission.status import RateLimit
from admission.stream_interval import Pace, StreamInterval

# The OpenAI SDK ignores a Retry-After above a minute.
_LONGEST_RETRY_S = 45.0
_NO_USAGE = Usage()


class Controller:
    def __init__(self, policy: Policy, seed: int | None = None) -> None:
        self.policy = policy
        self.mode_override: Mode | None = None
        self.wake_at: float | None = None
        self.limiter = OverloadLimiter()
        self.loop = self.limiter.loop
        self._random = Random(seed)
        # For `reporting` and `cluster`. The gateway reads `pools` and `backends`.
        self.registry = BackendRegistry(self.loop, self._fleet_changed)
        self.quotas: dict[str, Quota] = {}
        self._intake = Intake(self.registry, self._random)
        self.route_states = self._intake.route_states
        self.pools: Mapping[str, ServingPool] = self.registry.pools
        self.backends: Mapping[str, Backend] = self.registry.backends

        self.sessions = SessionRoom(self.registry, self.quotas, self._random)
        self._subscribers: dict[Event, list[Callable[[Ticket], None]]] = {e: [] for e in Event}
        self._decided: list[Ticket] = []
        self._waiting = WaitingRoom(self.registry.pools)
        self._rerouter = Rerouter(
            self._intake, self.registry, self._waiting, self._random, self._shed
        )
        self._shedding = Shedding(self._waiting, self.registry, self._shed)
        self._scheduler = Scheduler(self._random, self.limiter, self._grant, self._demote)
        self._fallbacks = Fallbacks(self.registry, self._waiting, self._random, self._fall_back)
        self._leases = Leases(self.registry, self.limiter)
        announce = partial(self._publish, Event.RETRY)
        self._moves = Moves(
            self.registry, self._intake, self._rerouter, self._fallbacks, self._leases, announce
        )
        self._pausing = Pausing(self._random, self._scheduler.limit, self._moves.pause_for_others)
        self._configure(policy, 0.0)

    def subscribe(self, event: Event, listener: Callable[[Ticket], None]) -> None:
        """It is called just after each such change, and must not call the controller."""
        self._subscribers[event].append(listener)

    def _publish(self, event: Event, ticket: Ticket) -> None:
        for listener in self._subscribers[event]:
            listener(ticket)

    # The policy and the fleet.

    def set_policy(self, policy: Policy, now: float) -> None:
        """Running requests keep their leases. Waiting ones are routed again, and keep their age."""
        if policy != self.policy:
            self._empty_queues()
            self._configure(policy, now)

    def _configure(self, policy: Policy, now: float) -> None:
        self.policy = policy
        self._has_background = any(route.background for route in policy.routes)
        quotas = {n: self.quotas.get(n) or Quota(t) for n, t in policy.tenants.items()}
        self.quotas.clear()
        self.quotas.update(quotas)
        for name, quota in self.quotas.items():
            quota.configure(policy.tenants[name])
        self._intake.configure(policy, self.quotas)
        self._fallbacks.configure(policy)
        self.registry.configure(policy, now)
        for name, pool in self.registry.pools.items():
            pool.demand.count_sessions_with(partial(self.sessions.replicas, name))

    def _empty_queues(self) -> None:
        self._rerouter.empty_queues()
        self.sessions.empty_lines()

    def _fleet_changed(self) -> None:
        self.sessions.tracker.forget_lost_backends()
        self.sessions.tracker.table.size_for(len(self.registry.backends))
        self._intake.table.forget()
        self._rerouter.fleet_changed()

    def set_mode(self, mode: Mode | None) -> None:
        if mode != self.mode_override:
            self.mode_override = mode
            self._empty_queues()

    def mode(self, route: Route) -> Mode:
        return self.mode_override or route.mode or self.policy.mode

    def add_backend(self, name: str, pool: str, now: float) -> Backend:
        return self.registry.add(name, pool, now)

    def remove_backend(self, backend: Backend) -> None:
        self.registry.remove(cast(Ledger, backend))

    def describe(self, backend: Backend, info: BackendInfo) -> None:
        self.registry.describe(cast(Ledger, backend), info)

    def observe_load(self, backend: Backend, load: EngineLoad, now: float) -> None:
        self.registry.observe_load(cast(Ledger, backend), load, now)

    def set_available(self, backend: Backend, available: bool, now: float) -> None:
        self.registry.set_available(cast(Ledger, backend), available, now)

    def set_draining(self, backend: Backend, draining: bool) -> None:
        self.registry.set_draining(cast(Ledger, backend), draining)

    # Queries. They change no ticket, though some draw random numbers.

    def pools_open_to(self, tenant: str | None, model: str | None) -> list[str]:
        """Those that the tenant's routes lead to, for a model as the client names it."""
        return self._intake.table.reach.pools(tenant, model)

    def models(self, tenant: str | None) -> dict[str, str]:
        """The names that this tenant may ask for, each with the model that it stands for."""
        served = {model for pool in self.pools.values() for model in pool.models}
        names = {model: model for model in sorted(served)} | dict(self.policy.aliases)
        return {
            name: model
            for name, model in names.items()
            if any(model in self.pools[pool].models for pool in self.pools_open_to(tenant, name))
        }

    def pick(self, model: str | None, tenant: str | None) -> Backend | Outcome:
        """A backend for a call that needs no GPU."""
        if not self.policy.allows_model(tenant, model):
            return model_refusal(model)
        constraints = Constraints(self.policy.served_model(model))
        names = self.pools_open_to(tenant, model)
        backends = [b for name in names for b in self.registry.candidates(name, constraints)]
        if not backends:
            return Outcome.NO_BACKEND if names else Outcome.UNKNOWN_MODEL
        return self._random.choice(backends)

    def model_on(self, backend: Backend, name: str | None) -> str | None:
        """The model that a name stands for on one backend, as an alias may be shared."""
        return cast(Ledger, backend).model_for(name or None)

    def rate_limits(self, tenant: str | None, now: float) -> dict[str, RateLimit]:
        quota = self.quotas.get(tenant or "")
        return quota.rate_limits(now) if quota else {}

    def refuse_unread(self, tenant: str | None, now: float) -> tuple[Denial, float] | None:
        """If the tenant's request is over quota whatever it holds: why, and for how long."""
        quota = self.quotas.get(tenant or "")
        if quota is None or (shortage := quota.shortage(1, now)) is None:
            return None
        if any(self.mode(route) is Mode.OBSERVE for route in self.policy.routes_of(tenant)):
            return None
        quota.note_refusal(None, now)
        return shortage[0], shortage[1] * self._random.uniform(1.0, 1.1)

    def queue_has_room(self, body_bytes: int, tenant: str | None = None) -> bool:
        """Whether a body this large is worth reading: it may start at once, or it can wait."""
        return self._waiting.has_room(self.policy, body_bytes, self.quotas.get(tenant or ""))

    def queue_fullness(self, body_bytes: int) -> Denial | None:
        """The limit of the queue that one more request of this size would break."""
        return self._waiting.fullness(self.policy, 1, body_bytes)

    def retry_after_s(self, now: float, job: Job | None = None) -> float:
        """When to come back, with jitter so that those shed together do not return together."""
        every = self.registry.pools
        pools = [every[job.pool]] if job and job.pool in every else every.values()
        background = job is not None and job.route.background
        drain_s = max((p.drain.drain_s(now, background=background) for p in pools), default=0.0)
        return min(0.5 + drain_s, _LONGEST_RETRY_S) * self._random.uniform(1.0, 1.3)

    # A request's life, until it has a lease.

    def submit(
        self, request: Request, now: float, owner: object = None, work: Pausable | None = None
    ) -> Ticket:
        """The ticket has an outcome if it was refused. Otherwise `dispatch` will decide."""
        ticket = Ticket(request, now, owner, work)
        job = self._intake.make_job(ticket, now)
        if not isinstance(job, Job):
            self._end(ticket, job, now)
            return ticket
        if not (self.registry.is_worth_waiting(job) or self._fallbacks.has_backend(job)):
            self._end(ticket, Outcome.NO_BACKEND, now)
            return ticket

        charged_tokens = None
        if quota := self.quotas.get(request.tenant or ""):
            tokens = expected_tokens(request, job.lengths)
            if shortage := quota.shortage(request.prompt_tokens, now):
                quota.note_refusal(tokens, now)
                ticket.held_by(shortage[0])
                if self.mode(job.route) is Mode.ENFORCE:
                    ticket.retry_after_s = shortage[1] * self._random.uniform(1.0, 1.1)
                    self._end(ticket, Outcome.RATE_LIMITED, now)
                    return ticket
                ticket.would = Outcome.RATE_LIMITED.value
            else:
                quota.charge(tokens, now)
                charged_tokens = tokens

        job.route_state.refit(job.lengths, self.registry.backends.values(), now)
        job.admit(quota, charged_tokens, self.registry.pools[job.pool].note_arrival(job, now))
        ticket.set_out_of_reach(job.unreachable)
        job.route_state.note_arrival(job.route, job.unreachable, now)
        self._intake.accept(job)
        return ticket

    def dispatch(self, now: float) -> list[Ticket]:
        """Start and shed what is due. Call after any other event, and at `wake_at`."""
        if self._intake.arrivals or self._waiting.jobs or self._rerouter.unrouted:
            self._run_round(now)
        else:
            self.wake_at = None
        decided, self._decided = self._decided, []
        return decided

    def _run_round(self, now: float) -> None:
        waiting, shedding, rerouter = self._waiting, self._shedding, self._rerouter
        if rerouter.has_work:
            rerouter.move_some(now)
        arrivals = self._intake.take_arrivals()
        for job in arrivals:
            if job.ticket.waiting:
                self._arrive(job, now)
        for job in self.sessions.let_in(now):
            waiting.leave(job, now)
            job.await_room(False)
            self._offer(job, now)
        self.wake_at = None
        if waiting.jobs:
            shedding.run_timers(now, inclusive=False)
            pools = self.registry.pools
            recheck_at = self._scheduler.run(pools, now, queue_changed=waiting.take_changed())
            while self._has_background and self._pausing.make_room_in(pools, now):
                recheck_at = self._scheduler.run(pools, now, queue_changed=True)
            recheck_at = min(recheck_at, self._fallbacks.run(now))
            if self.sessions.lines:
                recheck_at = min(recheck_at, now + RECHECK_S)
            shedding.run_timers(now, inclusive=True)
            shedding.judge_arrivals(arrivals, self.policy, now)
            if (timer_at := waiting.next_timer_at) is not None:
                self.wake_at = min(timer_at, max(recheck_at, now + placer.FASTEST_RECHECK_S))
        if rerouter.has_work or self._intake.arrivals:
            self.wake_at = now

    def _demote(self, job: Job, now: float) -> None:
        pool = self.registry.pools[job.pool]
        if not (self._has_background and self._pausing.make_room(job, pool, now)):
            self._shedding.demote(job, now)

    def _fall_back(
        self, job: Job, backend: Ledger, reservation: Reservation, model: str | None, now: float
    ) -> bool:
        if self._scheduler.limit(job):
            return False
        flow = self.registry.pools[job.pool].queue.flow(job, job.weight)
        self._grant(Turn(job, flow), backend, reservation, now, model)
        return True

    def _arrive(self, job: Job, now: float) -> None:
        if job.ticket.request.prefix:
            self.sessions.arrive(job, now, may_wait=self.mode(job.route) is Mode.ENFORCE)
        self._offer(job, now)

    def _offer(self, job: Job, now: float) -> None:
        pool = self.registry.pools[job.pool]
        job.ticket.set_late(job.late_at <= now)
        observing = self.mode(job.route) is Mode.OBSERVE
        if observing or not (pool.queue.waiting or job.waited or job.awaits_room):
            turn = Turn(job, pool.queue.flow(job, job.weight))
            if self._scheduler.start_at_once(turn, pool, now):
                return
            if observing and (candidates := pool.candidates(job.constraints)).all:
                job.ticket.would = job.ticket.would or pool.drain.would_have(job, now)
                backends = scoring.shortlist(job.ticket.request, candidates, self._random)
                backend = scoring.ranked(job, backends, self._random, now)[0]
                self._grant(turn, backend, cost.estimate_now(job, backend, now), now)
                return
        self._waiting.enter(job, job.weight, now)
        self._fallbacks.watch(job)

    def _shed(self, job: Job, outcome: Outcome, now: float, denial: Denial | None = None) -> None:
        unserved = outcome in SHEDS or outcome is Outcome.NO_BACKEND
        if unserved and job in self._waiting.jobs and self._fallbacks.try_start(job, now):
            return
        if outcome not in SHEDS:
            job.ticket.held_by(None)  # whichever gate once held it is not the reason
        elif pool := self.registry.pools.get(job.pool):
            pool.note_held_back(job, now)
            if not job.ticket.late:
                pool.overload.lost(job, now)
        if denial is not None:
            job.ticket.held_by(denial)
        self.finish(job.ticket, outcome, now)
        self._decided.append(job.ticket)

    def _grant(
        self,
        turn: Turn,
        backend: Ledger,
        reservation: Reservation,
        now: float,
        model: str | None = None,
    ) -> None:
        job, ticket = turn.job, turn.job.ticket
        pool = self.registry.pools[job.pool]
        if job.waited or ticket.would:
            pool.note_held_back(job, now)
        else:
            ticket.held_by(None)
        self._waiting.leave(job, now)
        self._fallbacks.forget(job)
        self.sessions.granted(ticket, backend, now)
        elsewhere = backend.pool != job.pool
        fallback = any(each.pool == backend.pool for each in job.route.fallback)
        cost_s = cost.gpu_seconds(reservation, backend)
        pool.queue.charge(turn, cost_s, now, borrowed=elsewhere)
        pool.drain.granted(job, now)
        job.count(waiting=-1, running=1)
        self.limiter.started()
        predicted_s = now - ticket.arrived_at + reservation.predicted_s
        borrowed, cached_tokens = elsewhere and not fallback, reservation.cached_tokens
        lease = Lease(backend, now, borrowed, cached_tokens, cost_s, predicted_s, fallback)
        ticket.grant(lease, backend.model_for(model or job.constraints.model))
        backend.take(reservation, now)
        self._decided.append(ticket)
        self._publish(Event.GRANT, ticket)

    # And from then on.

    def stream_interval(
        self, ticket: Ticket, timeout_s: float, now: float
    ) -> StreamInterval | None:
        """What to ask of its backend, to spare the gateway's own CPU."""
        if ticket.route is None or self.mode(ticket.route) is Mode.OBSERVE:
            return None
        backend, _ = held(ticket, now)
        steps_s = backend.decode_step_s(), backend.full_step_s()
        pace = Pace(*steps_s, backend.watched + 1, backend.observed.tokens_per_event)
        return self.limiter.intervals.choose(pace, ticket.slo.itl_s, timeout_s, now)

    def first_token(self, ticket: Ticket, now: float) -> None:
        if ticket.state is State.LEASED:
            backend, reservation = held(ticket, now)
            ticket.see_first_token(now)
            self.registry.reconcilers[backend].first_token(reservation, now)
            backend.first_token(reservation, now)
            self.registry.look_first_at(backend)
            self._publish(Event.FIRST_TOKEN, ticket)

    def pause(self, ticket: Ticket, now: float) -> None:
        """Its client is slow to read, so its events no longer show the engine's pace."""
        if ticket.running:
            backend, reservation = held(ticket, now)
            backend.set_paused(reservation, True)

    def resume(self, ticket: Ticket, now: float) -> None:
        if ticket.running:
            backend, reservation = held(ticket, now)
            backend.set_paused(reservation, False)

    def retry(self, ticket: Ticket, now: float, longer_context: bool = False) -> bool:
        """Give the lease back and wait for another backend. With none, False and no change."""
        return self._moves.retry(ticket, now, longer_context)

    def move(
        self, ticket: Ticket, now: float, delivered_tokens: int, avoid: frozenset[str]
    ) -> bool:
        """As `retry`, but to go on ahead of new requests, on a backend that is not in `avoid`."""
        return self._moves.move(ticket, now, delivered_tokens, avoid)

    def finish(
        self, ticket: Ticket, outcome: Outcome, now: float, usage: Usage = _NO_USAGE
    ) -> None:
        """End a waiting or running request. One that has ended already is left as it is."""
        job = self._intake.jobs.get(ticket)
        if job is None:
            return
        if ticket.running:
            ticket.charge = self._leases.settle(job, outcome, usage, now)
        elif ticket.carried_tokens:
            tokens = ticket.request.prompt_tokens, None, ticket.carried_tokens
            ticket.charge = Charge(*tokens, job.spent_s, estimated=True)
        elif outcome is Outcome.CANCELLED and (pool := self.registry.pools.get(job.pool)):
            pool.note_held_back(job, now)
        self._waiting.leave(job, now)
        self._fallbacks.forget(job)
        job.count(waiting=-1)
        if job.quota is not None:
            job.quota.add_gpu_seconds(ticket.charge.gpu_s)
            used_tokens = ticket.charge.prompt_tokens + ticket.charge.output_tokens
            job.quota.settle(job.charged_tokens, used_tokens, now)
        if outcome in SHEDS:
            ticket.retry_after_s = self.retry_after_s(now, job)
        if ticket.request.prefix:
            self.sessions.leave_line(ticket)
            backend = cast(Ledger, ticket.lease.backend) if ticket.lease else None
            self.sessions.tracker.ended(ticket, outcome, backend, now)
        self._intake.forget(ticket)
        self._end(ticket, outcome, now)

    def _end(self, ticket: Ticket, outcome: Outcome, now: float) -> None:
        ticket.end(outcome, now)
        self._publish(Event.END, ticket)
