"""One controller among several: what it tells the others, and what it makes of their reports.

`allotment` decides who may use how much of each backend. This feeds it, and applies its answer.
"""

from collections import deque
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from admission.cluster.allotment import NOTHING, Allotment, AllotmentRequests, LocalUse, Rebalancer
from admission.cluster.quotas import SharedQuotas, Spendings, spendings
from admission.cluster.turns import SharedTurns, TurnNews
from admission.controller import Controller
from admission.ledger import kv_use
from admission.ledger.ledger import ClusterShare, Ledger
from admission.request import Event, Ticket

# Prompts are announced at once, but no oftener than this, which is under an engine step.
ANNOUNCE_GAP_S = 0.005
# A backlog counts as the demand that would clear it in this long.
_BACKLOG_HORIZON_S = 2.0
_MAX_HINTS = 1024  # kept between two rounds; some thousands of requests a second


class Load(NamedTuple):
    """What one gateway runs on one backend."""

    sequences: int
    kv_tokens: float
    tpot_s: float | None  # the strictest target among them


_NO_LOAD = Load(0, 0.0, None)


class Sent(NamedTuple):
    """Prompts that have just gone to one backend, less their cached parts."""

    tokens: float
    attention_pairs: float


class Hint(NamedTuple):
    """A prompt that went to a backend, and so will be in its cache."""

    backend: str
    prefix: tuple[int, ...]
    prefix_tokens: int


@dataclass(frozen=True, slots=True)
class Report:
    claims: AllotmentRequests
    loads: Mapping[str, Load] = field(default_factory=dict)  # by backend
    tenants: Spendings = field(default_factory=dict)
    running: int = 0
    waiting: int = 0
    demand_replicas: Mapping[str, float] = field(default_factory=dict)  # by pool, for autoscaling
    left: bool = False  # it has shut down. This last report claims nothing, and lapses as any does
    waiting_tokens: Mapping[str, float] = field(default_factory=dict)  # see `SharedTurns`
    owes_room: frozenset[str] = frozenset()  # pools in which a session under way waits for it


@dataclass(frozen=True, slots=True)
class Learned:
    speeds: dict[str, list[float]]  # by backend
    lengths: dict[str, list[float]]  # by route


class ClusterSync:
    """A round is `report`, the exchange, then `hear` or `lose_contact`. Dispatch after it."""

    def __init__(self, controller: Controller, name: str, on_sent: Callable[[], None]) -> None:
        """`on_sent` is called in the middle of a dispatch, once `take_sent` has something."""
        self.rebalancer = Rebalancer(name)
        self.peers: dict[str, Report] = {}
        self._peer_loads: dict[str, Load] = {}  # by backend, of all peers together
        self._controller = controller
        self._hints: deque[Hint] = deque(maxlen=_MAX_HINTS)
        self._sent: dict[str, Sent] = {}
        self._on_sent = on_sent
        self._in_contact = False
        self._quotas = SharedQuotas()
        self.turns = SharedTurns(controller)
        self._inherited_speeds: set[str] = set()
        controller.registry.start_backends_with(ClusterShare(NOTHING.fraction, NOTHING.slots))
        controller.subscribe(Event.GRANT, self._note_lease)
        self._enforce()

    @property
    def live_peers(self) -> dict[str, Report]:
        return {name: report for name, report in self.peers.items() if not report.left}

    def report(self, now: float) -> Report:
        controller = self._controller
        backends = controller.registry.backends.values()
        demands = self._pool_demands(now)
        positions = {b.name: _position(b, demands.get(b.pool, 0.0), now) for b in backends}
        claims = self.rebalancer.propose(positions)
        self._enforce()
        return Report(
            claims,
            {
                b.name: Load(b.sequences, b.kv_tokens, b.own_tpot_s)
                for b in backends
                if b.reservations
            },
            spendings(controller.quotas, now),
            sum(route.running for route in controller.route_states.values()),
            sum(route.waiting for route in controller.route_states.values()),
            {
                name: pool.demand.at_slo_capacity(now)
                for name, pool in controller.registry.pools.items()
            },
            waiting_tokens=self.turns.waiting_tokens(now),
            owes_room=controller.sessions.pools_that_owe_room(),
        )

    def hear(
        self, reports: Mapping[str, Report], remembered: bool, now: float, unreadable: int = 0
    ) -> list[str]:
        """Take in the others' reports. Returns the peers that are gone, to be struck out.

        For `unreadable` of the peers, the reports are stand-ins that say nothing of tenants.
        """
        heard = {name: report.claims for name, report in reports.items()}
        gone = self.rebalancer.settle(heard, remembered, now)
        for name, report in reports.items():
            known = self.peers.get(name)
            if known is None or report.claims.round > known.claims.round:
                self.peers[name] = report
        tenants = {name: report.tenants for name, report in self.peers.items()}
        self._quotas.apply(self._controller.quotas, tenants, gone, self.rebalancer.settled, now)
        for name in gone:
            self.peers.pop(name, None)
        self._quotas.allow_for(self._controller.quotas, unreadable, 1 + len(self.live_peers), now)
        self._peer_loads = _summed_loads(self.peers.values())
        self._in_contact = True
        self._enforce()
        return gone

    def lose_contact(self, now: float) -> None:
        self.rebalancer.lose_contact(now)
        self._in_contact = False
        self._quotas.carry_on(self._controller.quotas, 1 + len(self.live_peers), now)
        self._enforce()

    def take_sent(self) -> dict[str, Sent]:
        """By backend. Pass it on at once: a prefill is over within a round."""
        sent, self._sent = self._sent, {}
        return sent

    def apply_sent(self, sent: Mapping[str, Sent], now: float) -> None:
        for name, (tokens, attention_pairs) in sent.items():
            backend = self._controller.registry.backends.get(name)
            if backend is not None and tokens > 0:
                backend.advance(now)
                backend.take_peer_prompts(tokens, attention_pairs, now)

    def take_hints(self) -> list[Hint]:
        hints = list(self._hints)
        self._hints.clear()
        return hints

    def apply_hints(self, hints: Iterable[Hint], turns: Iterable[TurnNews], now: float) -> None:
        """One gateway's batch."""
        by_last_block = {hint.prefix[-1]: hint for hint in hints if hint.prefix}
        for news in turns:
            if news.has_ended:
                self.turns.ended(news, now)
            elif hint := by_last_block.pop(news.last_block, None):
                self.turns.started(news, *hint, now)
                self._remember(hint)
        for hint in by_last_block.values():
            self._remember(hint)

    def _remember(self, hint: Hint) -> None:
        backend = self._controller.registry.backends.get(hint.backend)
        if backend is not None and backend.spec.affinity:
            backend.prefixes.note_foreign(hint.prefix, hint.prefix_tokens)

    def learned(self) -> Learned:
        """What this gateway has learned, and for the rest what it was told, so none is lost."""
        speeds, lengths = {}, {}
        for name, backend in self._controller.registry.backends.items():
            if backend.latency.settled or name in self._inherited_speeds:
                speeds[name] = backend.latency.export()
        for name, route in self._controller.route_states.items():
            if counts := route.export():
                lengths[name] = counts
        return Learned(speeds, lengths)

    def adopt(self, learned: Learned) -> None:
        """Only where this gateway has not yet learned enough itself."""
        self._inherited_speeds = set(learned.speeds)
        for name, backend in self._controller.registry.backends.items():
            if name in learned.speeds and not backend.latency.settled:
                backend.latency.adopt(learned.speeds[name])
        for name, route in self._controller.route_states.items():
            if name in learned.lengths:
                route.adopt(learned.lengths[name])

    def _note_lease(self, ticket: Ticket) -> None:
        request, lease = ticket.request, ticket.lease
        assert lease is not None
        backend = self._controller.registry.backends[lease.backend.name]
        if request.prefix and backend.spec.affinity:
            self._hints.append(Hint(backend.name, request.prefix, request.prefix_tokens))
        if self._in_contact and self.peers:
            reservation = backend.reservations[ticket]
            tokens, pairs = self._sent.get(backend.name, (0.0, 0.0))
            self._sent[backend.name] = Sent(
                tokens + reservation.prefill_tokens, pairs + reservation.attention_pairs
            )
            self._on_sent()

    def _pool_demands(self, now: float) -> dict[str, float]:
        """For each pool, what this gateway's arrivals and its queue ask of each backend."""
        demands = {}
        for name, pool in self._controller.registry.pools.items():
            if usable := pool.usable:
                slots = sum(backend.whole_slots for backend in usable)
                replicas = pool.demand.replicas(now) + pool.queue.work_s / _BACKLOG_HORIZON_S
                demands[name] = replicas / len(usable) + pool.queue.waiting / slots
        return demands

    def _enforce(self) -> None:
        demands = [peer.demand_replicas for peer in self.live_peers.values()]
        heard = list(self.live_peers.values()) if self._in_contact else []
        self._controller.sessions.hear_room_owed(
            {name for peer in heard for name in peer.owes_room}
        )
        for name, pool in self._controller.registry.pools.items():
            pool.demand.hear_peers(sum(demand.get(name, 0.0) for demand in demands))
        for name, backend in self._controller.registry.backends.items():
            slots, fraction = self.rebalancer.parts.get(name, NOTHING)
            sequences, kv_tokens, tpot_s = self._peer_loads.get(name, _NO_LOAD)
            if not self._in_contact and self.peers:
                # Their reports are stale, but the engine's gauges show what they run.
                seen_sequences, kv_tokens, _ = backend.observed.correction
                sequences = min(round(seen_sequences), backend.whole_slots - slots)
            turns = (min(tokens, kv_tokens) for tokens in self.turns.running_elsewhere(backend))
            share = ClusterShare(fraction, slots, sequences, kv_tokens, tpot_s, *turns)
            if waiting_tokens := sum(peer.waiting_tokens.get(name, 0.0) for peer in heard):
                share = share._replace(peer_waiting_tokens=waiting_tokens)
            backend.set_cluster(share)


def _summed_loads(reports: Iterable[Report]) -> dict[str, Load]:
    totals: dict[str, Load] = {}
    for report in reports:
        for backend, load in report.loads.items():
            total = totals.get(backend, _NO_LOAD)
            tpot_s = min(filter(None, (total.tpot_s, load.tpot_s)), default=None)
            sequences = total.sequences + load.sequences
            totals[backend] = Load(sequences, total.kv_tokens + load.kv_tokens, tpot_s)
    return totals


def _position(backend: Ledger, pool_demand: float, now: float) -> LocalUse:
    slots = backend.whole_slots
    kv_used = 0.0
    if backend.reservations and backend.spec.kv_capacity:
        backend.advance(now)
        # What sessions run is not divided.
        peer_tokens = backend.cluster.peer_session_tokens if backend.cluster else 0.0
        divided_tokens = max(backend.spec.kv_capacity - backend.session_tokens - peer_tokens, 1.0)
        kv_used = (kv_use.upper_bound_tokens(backend) - backend.session_tokens) / divided_tokens
        # So far under our allotment, the exact figure changes neither our claim nor our demand.
        if kv_used > min(pool_demand, backend.cluster.fraction / 2 if backend.cluster else 1.0):
            own_tokens = max(kv_use.peak_tokens(backend) - backend.session_tokens, 0.0)
            kv_used = min(1.0, own_tokens / divided_tokens)
    demand = max(pool_demand, kv_used, backend.sequences / slots) if backend.usable else 0.0
    return LocalUse(slots, Allotment(backend.sequences, kv_used), demand)
