"""Adds up requests and what they are charged, by any of their names and by time."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta, tzinfo
from operator import attrgetter
from typing import Any

from admission.request import SHEDS, Outcome
from gateway.telemetry.decisions import FAILURES
from gateway.usage.period import EARLIEST, LATEST, Period
from gateway.usage.reader import Entry, LogError

NAMES = ("tenant", "model", "route", "pool", "backend", "outcome")
TIMES = {
    "month": "%Y-%m",
    "day": "%Y-%m-%d",
    "hour": "%Y-%m-%dT%H:00%z",
    "minute": "%Y-%m-%dT%H:%M%z",
}
MOST_ROWS = 1_000_000  # about 400 MB; a thousand tenants on thirty models for a month

_FIELDS = {"model": "served_model", "pool": "served_pool"}
# Plain strings, which are several times as quick to compare as members of an enum.
_COMPLETED = Outcome.COMPLETED.value
_SHEDS, _FAILURES = ({each.value for each in group} for group in (SHEDS, FAILURES))
_WORKED = {_COMPLETED, Outcome.CANCELLED.value, Outcome.CLIENT_STALLED.value}

Key = tuple[str | None, ...]


@dataclass(slots=True)
class UsageTotals:
    requests: int = 0
    completed: int = 0
    in_target: int = 0
    shed: int = 0
    abandoned: int = 0
    failed: int = 0
    input_tokens: int = 0  # cached ones included
    cached_tokens: int | None = None  # None if no engine said
    output_tokens: int = 0
    gpu_seconds: float = 0.0
    estimated_requests: int = 0  # charged by Weir's counts, and not the engine's

    def add(self, entry: Entry) -> None:
        count = entry.merged_requests or 1
        self.requests += count
        outcome = entry.outcome
        if outcome == _COMPLETED:
            self.completed += count
            self.in_target += 0 if entry.in_target is False else count
        elif outcome in _SHEDS:
            self.shed += count
        elif outcome in _FAILURES:
            self.failed += count
        elif entry.abandoned:
            self.abandoned += count
        if entry.gpu_seconds is not None:
            self.gpu_seconds += entry.gpu_seconds
            self.estimated_requests += count if entry.estimated else 0
        elif entry.backend is not None and (outcome in _WORKED or entry.output_tokens):
            self.estimated_requests += count  # version 0.1 logged no charge, and only estimates
        else:
            return
        self.input_tokens += entry.prompt_tokens
        self.output_tokens += entry.output_tokens
        if entry.cached_tokens is not None:
            self.cached_tokens = (self.cached_tokens or 0) + entry.cached_tokens

    @classmethod
    def of(cls, parts: Sequence["UsageTotals"]) -> "UsageTotals":
        total = cls()
        for name in FIGURES:
            if known := [value for part in parts if (value := getattr(part, name)) is not None]:
                setattr(total, name, sum(known))
        return total


FIGURES = tuple(UsageTotals.__dataclass_fields__)


class Grouping:
    """`by` has any of NAMES, and at most one of TIMES."""

    def __init__(self, by: Sequence[str], zone: tzinfo, period: Period, tenant: str | None) -> None:
        self._by, self._zone, self._period, self._tenant = by, zone, period, tenant
        self._names = [name for name in by if name in NAMES]
        self._format = next((TIMES[name] for name in by if name in TIMES), "")
        # By the label of their time, and then by their names.
        self._totals: dict[str, dict[Any, UsageTotals]] = {}
        self._rows = 0

    def add(self, entries: Iterable[Entry]) -> None:
        """The loop that every line goes through."""
        (since, until), tenant = self._period, self._tenant
        fields = [_FIELDS.get(name, name) for name in self._names]
        names_of: Callable[[Entry], Any] = attrgetter(*fields) if fields else _no_names
        begins, ends, groups = LATEST, EARLIEST, dict[Any, UsageTotals]()
        for entry in entries:
            if tenant is not None and entry.tenant != tenant:
                continue
            if not begins <= (time := entry.time) < ends:
                if not since <= time < until:
                    continue
                begins, ends, groups = self._minute_of(time)
            if entry.served_pool is None or entry.served_model is None:
                entry.served_pool = entry.served_pool or entry.pool
                # A request that no pool could take may name any model, and is charged nothing.
                was_routed = entry.served_pool or entry.backend
                entry.served_model = entry.served_model or (was_routed and entry.model)
            if (totals := groups.get(names := names_of(entry))) is None:
                totals = groups[names] = self._new_row()
            totals.add(entry)

    def rows(self) -> list[tuple[Key, UsageTotals]]:
        rows = []
        for label, groups in self._totals.items():
            for names, totals in groups.items():
                values = dict(
                    zip(self._names, names if isinstance(names, tuple) else [names], strict=True)
                )
                rows.append((tuple(values.get(name, label) for name in self._by), totals))
        return sorted(rows, key=lambda row: [value or "" for value in row[0]])

    def _minute_of(self, time: datetime) -> tuple[datetime, datetime, dict[Any, UsageTotals]]:
        """Neighbouring lines share a minute, so its label is worked out once for all of them."""
        if not self._format:
            return *self._period, self._totals.setdefault("", {})
        minute = time.astimezone(UTC).replace(second=0, microsecond=0)
        label = minute.astimezone(self._zone).strftime(self._format)
        since, until = self._period
        ends = min(minute + timedelta(minutes=1), until)
        return max(minute, since), ends, self._totals.setdefault(label, {})

    def _new_row(self) -> UsageTotals:
        self._rows += 1
        if self._rows > MOST_ROWS:
            raise LogError(f"That makes over {MOST_ROWS:,} rows. Use fewer of --by, or less time.")
        return UsageTotals()


def _no_names(entry: Entry) -> tuple[()]:
    return ()
