"""Outlier detection: ejects a backend that passes its probes, yet fails far more than its peers.

As in Envoy, an ejection lasts longer each time, and a cap keeps part of the pool in. Each backend
has a moving average of the failures that were its own fault, which is compared with the median of
its peers'. No probe can clear it, so it returns as a half-open circuit breaker does: on trial, with
one real request at a time. No I/O and no clock.
"""

import functools
import logging
import math
import statistics
import weakref
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from random import Random
from typing import NamedTuple

from admission.backend import Backend
from admission.controller import Controller
from admission.request import Ticket
from backends.health.blame import Blame, Fingerprint
from backends.health.state import HealthState, HealthStatus

KEEP = 0.95  # the moving averages' decay at each try; they cover about the last twenty
# An outlier's average is this far above twice its peers'. From nothing, that takes five failures in
# a row, which is Envoy's default, or about ten if every other request fails.
MARGIN = 0.2
PEER_FACTOR = 2.0
MOST_PEERS = 9  # a sample, so that a failure costs the same in a pool of any size
# A peer with a failure rate under this is healthy. It is half of the default retry budget.
WELL_BELOW = 0.1
MOST_TENANTS = 256  # with their own failure rate on a backend; the rest use the overall one
# The last one leaves time for a slow failure to show, in a return that takes at most 30 s.
BACK_OFFS_S = (5.0, 10.0, 20.0)
FORGIVEN_AFTER_S = 60.0  # in good standing for this long, it starts from the first back-off again
TRIAL_SUCCESSES = 5  # a backend that fails half its requests passes 3% of trials
TRIAL_LIMIT_S = 15.0  # so that long answers do not hold a sound backend to one request
TRIAL_PAUSE_S = 2.0  # after a failure on trial, while the retry shows whose fault it was

_REASON = "it fails requests that its peers serve"
_ON_TRIAL = "it is on trial, after failing requests"

_Needs = tuple[str | None, int]  # a model, and the least context

log = logging.getLogger(__name__)


@dataclass(slots=True, weakref_slot=True, eq=False)
class _Record:
    """A backend's failure rates since its last ejection. Tries begun before that are ignored."""

    backend: Backend
    failed: float = 0.0  # moving averages, of all failures,
    busy: float = 0.0  # of the 503s and 429s among them,
    blamed: float = 0.0  # and of those that were not the request's fault
    hidden: bool = True  # its last failure could be retried, so no client saw it
    ejections: int = 0  # in a row
    cleared_at: float = -math.inf
    # So that one tenant's poisonous requests do not make the backend look unwell to the others.
    failed_by_tenant: dict[str | None, float] = field(default_factory=dict)

    def failed_for(self, tenant: str | None) -> float:
        full = len(self.failed_by_tenant) >= MOST_TENANTS
        return self.failed_by_tenant.get(tenant, self.failed if full else 0.0)

    def note_try(self, tenant: str | None, *, failed: bool, busy: bool = False) -> None:
        self.failed = self.failed * KEEP + failed * (1 - KEEP)
        self.busy = self.busy * KEEP + busy * (1 - KEEP)
        own = self.failed_by_tenant.pop(tenant, 0.0) * KEEP + failed * (1 - KEEP)
        if own > WELL_BELOW / 10 and len(self.failed_by_tenant) < MOST_TENANTS:
            self.failed_by_tenant[tenant] = own


@dataclass(slots=True)
class _Ejection:
    needs: _Needs  # of the request that it last failed
    until: float
    until_if_needed: float  # while requests wait for room
    on_trial: bool = False
    trial_ends_at: float = math.inf
    successes: int = 0
    running: int = 0


class Try(NamedTuple):
    record: _Record
    ticket: Ticket
    what: Fingerprint


class Outliers:
    """Every `begin` is followed by one `end`, and then by `completed`, `failed` or neither."""

    def __init__(self, controller: Controller, on_change: Callable[[], None]) -> None:
        self._controller = controller
        self._on_change = on_change
        # It may remember a failure for months, which must not keep a lost backend's ledger alive.
        self._blame: Blame[weakref.ref[_Record]] = Blame()
        self._records: dict[Backend, _Record] = {}
        self._ejected: dict[_Record, _Ejection] = {}
        self._ejections_total: dict[Backend, int] = {}
        self._random = Random(0)

    def watch(self, backend: Backend) -> None:
        """Start afresh, as for a new backend or one that its probes have ejected."""
        former = self._records.get(backend)
        if former and (ejection := self._ejected.pop(former, None)) and not ejection.on_trial:
            self._ejections_total[backend] -= 1  # it is one outage, which its health counts too
        self._records[backend] = _Record(backend)

    def forget(self, backend: Backend) -> None:
        if record := self._records.pop(backend, None):
            self._ejected.pop(record, None)
        self._ejections_total.pop(backend, None)

    def status(self, backend: Backend, probed: HealthStatus) -> HealthStatus:
        if backend not in self._ejections_total:
            return probed
        total = probed.ejections_total + self._ejections_total[backend]
        ejection = self._ejected.get(self._records[backend])
        if ejection is None:
            return replace(probed, ejections_total=total)
        if ejection.on_trial:
            return HealthStatus(HealthState.SUSPECT, _ON_TRIAL, total, probed.frozen)
        return HealthStatus(HealthState.EJECTED, _REASON, total, probed.frozen)

    def begin(self, backend: Backend, ticket: Ticket, what: Fingerprint, now: float) -> Try:
        record = self._records.get(backend) or _Record(backend)
        ejection = self._ejected.get(record)
        if ejection and ejection.on_trial:
            ejection.running += 1
            ejection.trial_ends_at = min(ejection.trial_ends_at, now + TRIAL_LIMIT_S)
            self._controller.set_available(backend, False, now)
        elif ejection:  # its lease came just before the ejection, so it is no part of the trial
            record = _Record(backend)
        return Try(record, ticket, what)

    def completed(self, attempt: Try, now: float) -> None:
        record = attempt.record
        record.note_try(attempt.ticket.request.tenant, failed=False)
        record.blamed *= KEEP
        if ejection := self._ejected.get(record):
            ejection.successes += 1
        if proven := self._blame.completed(attempt.what, weakref.ref(record)):
            failures = {each: count for held, count in proven.items() if (each := held())}
            self._count(failures, self._needs(attempt), now)

    def failed(self, attempt: Try, now: float, *, retriable: bool, busy: bool) -> bool:
        """Returns whether the trouble is this backend's alone: most peers serve the tenant well."""
        record, needs, tenant = attempt.record, self._needs(attempt), attempt.ticket.request.tenant
        record.note_try(tenant, failed=True, busy=busy)
        record.hidden = retriable
        if (ejection := self._ejected.get(record)) and not retriable:  # else the retry will tell
            ejection.successes = 0
        peers = self._peers(record.backend, needs)
        if not peers:
            return False
        if self._blame.failed(attempt.what, weakref.ref(record), retriable):
            self._count({record: 1}, needs, now)
        alone = statistics.median_low(peer.failed_for(tenant) for peer in peers) < WELL_BELOW
        if ejection and alone:
            ejection.until = ejection.until_if_needed = now + TRIAL_PAUSE_S
            ejection.trial_ends_at = math.inf
        return alone

    def end(self, attempt: Try) -> None:
        if ejection := self._ejected.get(attempt.record):
            ejection.running -= 1

    def review(self, now: float) -> None:
        """Call often, and whenever a backend is lost or drained."""
        if not self._ejected:
            return
        room = functools.cache(self._room)
        for record, ejection in list(self._ejected.items()):
            backend = record.backend
            passed = ejection.successes >= TRIAL_SUCCESSES or now >= ejection.trial_ends_at
            if passed or room(backend.pool) < 0 or not self._has_stand_in(backend, ejection.needs):
                del self._ejected[record]
                room.cache_clear()
                record.cleared_at = now
                log.info("backend is back", extra={"backend": backend.name})
            elif not (ejection.running or backend.available) and self._is_due(
                backend, ejection, now
            ):
                ejection.on_trial = True
            else:
                continue
            self._controller.set_available(backend, True, now)
            self._on_change()

    def _is_due(self, backend: Backend, ejection: _Ejection, now: float) -> bool:
        pool = self._controller.pools.get(backend.pool)
        return now >= (ejection.until_if_needed if pool and pool.waiting else ejection.until)

    def _count(self, failures: dict[_Record, int], needs: _Needs, now: float) -> None:
        """Update every rate before comparing any, or after an outage the first would be ejected."""
        for record, count in failures.items():
            record.blamed = min(1 - (1 - record.blamed) * KEEP**count, record.failed)
        for record in failures:
            if self._records.get(record.backend) is record and self._stands_out(record, needs):
                self._eject(record, needs, now)

    def _stands_out(self, record: _Record, needs: _Needs) -> bool:
        if record in self._ejected:
            return True
        backend = record.backend
        peers = self._peers(backend, needs)
        if not (peers and backend.usable and record.blamed >= MARGIN):
            return False
        # Peers' 429s and 503s count too: in a saturated fleet, an ejection would only cause more.
        usual = statistics.median_low(max(p.blamed, p.busy) for p in peers)
        # Ejecting it makes one backend fewer and one outlier more.
        return record.blamed >= MARGIN + PEER_FACTOR * usual and self._room(backend.pool) >= 2

    def _eject(self, former: _Record, needs: _Needs, now: float) -> None:
        backend = former.backend
        again = self._ejected.pop(former, None) or now - former.cleared_at < FORGIVEN_AFTER_S
        ejections = min(former.ejections + 1, len(BACK_OFFS_S)) if again else 1
        back_off_s = BACK_OFFS_S[ejections - 1]
        self._records[backend] = record = _Record(backend, ejections=ejections)
        # A trial whose failure a retry hides costs less than an idle backend beside a queue.
        if_needed_s = BACK_OFFS_S[0] if former.hidden else back_off_s
        self._ejected[record] = _Ejection(needs, now + back_off_s, now + if_needed_s)
        self._ejections_total[backend] = self._ejections_total.get(backend, 0) + 1
        facts = {"backend": backend.name, "reason": _REASON, "for_s": back_off_s}
        log.warning("backend ejected", extra=facts)
        self._controller.set_available(backend, False, now)
        self._on_change()

    def _room(self, pool_name: str) -> int:
        """Serving backends minus ejected ones. The ejection cap keeps this from going below 0."""
        pool = self._controller.pools.get(pool_name)
        outliers = [r.backend for r in self._ejected if r.backend.pool == pool_name]
        kept = len(pool.usable) - sum(each.usable for each in outliers) if pool else 0
        return kept - len(outliers)

    def _has_stand_in(self, backend: Backend, needs: _Needs) -> bool:
        pool = self._controller.pools.get(backend.pool)
        return pool is not None and any(b is not backend for b in pool.able_to_serve(*needs))

    def _needs(self, attempt: Try) -> _Needs:
        ticket, pool = attempt.ticket, self._controller.pools.get(attempt.record.backend.pool)
        if pool is None:
            return ticket.model, 0
        return ticket.model, pool.context_for(ticket.model, ticket.request.context_tokens)

    def _peers(self, backend: Backend, needs: _Needs) -> list[_Record]:
        """Others of its pool, in good standing, that could have taken the request."""
        pool = self._controller.pools.get(backend.pool)
        others = pool.able_to_serve(*needs) if pool else []
        if len(others) > MOST_PEERS:
            others = self._random.sample(others, MOST_PEERS)
        records = (self._records.get(other) for other in others if other is not backend)
        return [record for record in records if record and record not in self._ejected]
