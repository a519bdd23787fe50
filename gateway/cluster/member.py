"""This gateway as one of several: the background round with Redis. No request waits on it."""

import asyncio
import contextlib
import logging
import os
import re
import secrets
import socket
import time
from collections.abc import Callable

from admission.cluster.allotment import ROUND_S, SETTLE_S, AllotmentRequests
from admission.cluster.sync import ClusterSync, Report
from admission.controller import Controller
from admission.policy import Mode
from backends.manager import BackendManager
from gateway.cluster.announcer import Announcer
from gateway.cluster.orders import Orders
from gateway.cluster.peers import PeerReader
from gateway.cluster.records import HintBatch, Knowledge, decode, encode
from gateway.cluster.settings import RedisSettings
from gateway.cluster.status import ClusterStatus, GatewaySummary
from gateway.cluster.store import Reads, Store, StoreError, Writes
from gateway.sizing.sizer import Sizer

LEARNED_ROUNDS = 25  # learning is slow, so it is exchanged about every 5 s
# With full peers, a share only comes free as their requests end. Readiness does not wait for that.
JOIN_LIMIT_S = 4 * SETTLE_S
MAX_BATCH_HASHES = 4096  # 37 KB, which bounds the stream of hints at 75 MB

_MODE = "mode"
_DRAIN = "drain "
_EMPTY_BY = "drained, and empty by "  # a Unix time

log = logging.getLogger(__name__)


class Cluster:
    def __init__(
        self,
        settings: RedisSettings,
        controller: Controller,
        fleet: BackendManager,
        sizer: Sizer,
        on_change: Callable[[], None],
    ) -> None:
        # Never reused, so that a restarted gateway is not taken for the one that crashed.
        self.name = f"{socket.gethostname()}-{os.getpid()}-{secrets.token_hex(3)}"
        self.recording_salt = secrets.token_bytes()  # the fleet's, once Redis has answered
        self._controller = controller
        self._fleet = fleet
        self._sizer = sizer
        self._on_change = on_change
        sent = asyncio.Event()
        self._sharing = ClusterSync(controller, self.name, on_sent=sent.set)
        self._store = Store(settings, self.name)
        self._announcer = Announcer(self.name, self._store, self._sharing, sent)
        self._peers = PeerReader(controller.backends)
        self._orders = Orders()
        self._mode: Mode | None = None  # the override, as last seen or set from here
        self._report = Report(AllotmentRequests(0, {}))
        self._gone: list[str] = []
        self._connected = False
        self._leaving = False
        self._error: str | None = None
        self._joined = asyncio.Event()
        self._task: asyncio.Task[None] | None = None
        fleet.on_drain = self._order_drain

    async def join(self) -> None:
        """Return when this gateway has a share to serve from, or has waited long enough."""
        self._task = asyncio.create_task(self._run())
        self._announcer.start()
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(self._joined.wait(), JOIN_LIMIT_S)

    async def leave(self) -> None:
        """Hand our shares back at once. Call it after the last lease has ended."""
        self._leaving = True  # not a cancellation, which redis-py may swallow
        await self._announcer.close()
        if self._task is not None:
            await asyncio.wait([self._task])
        if self._connected:
            self._order_mode()
            last = self._sharing.report(time.monotonic())
            report = Report(
                AllotmentRequests(last.claims.round, {}), tenants=last.tenants, left=True
            )
            writes = Writes(
                encode(report),
                orders=self._orders.unwritten,
                hints=self._hints(),
                learned=self._knowledge(),
            )
            with contextlib.suppress(StoreError):  # then the others wait for our shares to lapse
                await self._store.exchange(writes)
        await self._store.close()

    def status(self) -> ClusterStatus:
        reports = {self.name: self._report} | self._sharing.live_peers
        gateways = [_summary(name, report, name == self.name) for name, report in reports.items()]
        unreadable = tuple(sorted(self._peers.unreadable & reports.keys()))
        return ClusterStatus(self._connected, self._error, gateways, unreadable)

    async def _run(self) -> None:
        while not self._leaving:
            try:
                await self._round()
            except StoreError as error:
                await self._lose_contact(str(error))
            except Exception:  # without rounds, this gateway's share would never change again
                log.exception("a round of sharing failed")
                await self._lose_contact("an internal error")
            if any(part.slots for part in self._sharing.rebalancer.parts.values()):
                self._joined.set()
            self._on_change()
            await asyncio.sleep(ROUND_S)

    async def _round(self) -> None:
        learning = self._report.claims.round % LEARNED_ROUNDS == 0 or not self._connected
        self._order_mode()
        self._report = self._sharing.report(time.monotonic())
        if learning:
            self._adopt(await self._store.read_learned())
            self.recording_salt = await self._store.agree_salt(self.recording_salt)
        writes = Writes(
            encode(self._report),
            forget_gateways=self._gone,
            orders=self._orders.unwritten,
            forget_orders=self._orders.forget_lifted(time.time()) if learning else (),
            hints=self._hints(),
            learned=self._knowledge() if learning else None,
        )
        self._take_in(await self._store.exchange(writes))

    def _take_in(self, reads: Reads) -> None:
        if not self._connected:
            log.info("sharing the fleet through Redis", extra={"gateway": self.name})
        self._connected, self._error = True, None

        reads.reports.pop(self.name, None)
        reports = self._peers.read(reads.reports, self._sharing.peers, self._report.claims)
        known = set(self._sharing.live_peers)
        unreadable = len(self._peers.unreadable)
        self._gone = self._sharing.hear(reports, reads.remembered, time.monotonic(), unreadable)
        for name in sorted(known ^ self._sharing.live_peers.keys()):
            log.info("gateway left" if name in known else "gateway joined", extra={"gateway": name})

        for data in reads.hints:
            batch = decode(data, HintBatch)
            if batch is not None and batch.gateway != self.name:
                self._sharing.apply_hints(batch.hints, batch.turns, time.monotonic())
        self._order_mode()
        for subject in self._orders.merge(reads.orders):
            self._follow(subject, self._orders.value(subject))

    async def _lose_contact(self, error: str) -> None:
        if self._error is None:
            details = {"reason": error, "gateways": 1 + len(self._sharing.live_peers)}
            log.warning("Redis is lost; carrying on with this gateway's last share", extra=details)
        self._connected, self._error = False, error
        self._sharing.lose_contact(time.monotonic())
        await self._store.reconnect()

    def _hints(self) -> bytes | None:
        """The latest prefix hashes that fit in a batch. Dropping one only costs a cache hit."""
        hints = []
        hashes = 0
        for hint in reversed(self._sharing.take_hints()):
            hashes += len(hint.prefix)
            if hashes > MAX_BATCH_HASHES:
                break
            hints.append(hint)
        turns = self._sharing.turns.take_news(time.monotonic())
        return encode(HintBatch(self.name, hints[::-1], turns)) if hints or turns else None

    def _knowledge(self) -> bytes:
        return encode(Knowledge(self._sharing.learned(), self._sizer.export()))

    def _adopt(self, data: bytes | None) -> None:
        if data is not None and (knowledge := decode(data, Knowledge)):
            self._sharing.adopt(knowledge.admission)
            self._sizer.adopt(knowledge.calibrations)

    def _order_drain(self, backend: str, draining: bool, within_s: float | None) -> None:
        value = "drained" if within_s is None else f"{_EMPTY_BY}{time.time() + within_s:.3f}"
        self._orders.give(_DRAIN + backend, value if draining else "", time.time())

    def _order_mode(self) -> None:
        if (mode := self._controller.mode_override) != self._mode:
            self._mode = mode
            self._orders.give(_MODE, mode or "", time.time())

    def _follow(self, subject: str, value: str) -> None:
        if subject.startswith(_DRAIN):
            by = re.fullmatch(rf"{_EMPTY_BY}(\d+\.\d+)", value)
            within_s = float(by[1]) - time.time() if by else None
            self._fleet.follow_drain(subject.removeprefix(_DRAIN), bool(value), within_s)
        elif subject == _MODE and value in ("", *Mode):
            self._mode = Mode(value) if value else None
            log.info("the mode override was changed elsewhere", extra={"mode": value or None})
            self._controller.set_mode(self._mode)


def _summary(name: str, report: Report, own: bool) -> GatewaySummary:
    fractions = [stake.claim.fraction for stake in report.claims.stakes.values()]
    share = sum(fractions) / max(len(fractions), 1)
    return GatewaySummary(name, own, report.running, report.waiting, share)
