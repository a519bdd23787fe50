"""Numbers the access log's lines, and keeps the charges of those that a blocked log drops."""

import secrets
from operator import attrgetter

from gateway.telemetry.decisions import Decision
from gateway.telemetry.lines import LineWriter
from gateway.telemetry.logs import encode_json

# Past this many totals, they are no longer kept by the minute. Twice as many take about 12 MB.
MOST_TOTALS = 10_000
_EXPLANATION = "The total of requests whose own lines were dropped while the log was blocked."
# What `weir usage` tells requests apart by.
_KEPT = (
    *("status", "outcome", "tenant", "route", "pool", "backend", "served_pool", "served_model"),
    *("in_target", "abandoned", "estimated", "gate", "setting", "would"),
)
_SUMMED = ("prompt_tokens", "cached_tokens", "output_tokens", "gpu_seconds")
_kept_of = attrgetter(*_KEPT)


class AccessLog:
    def __init__(self, writer: LineWriter, most_totals: int = MOST_TOTALS) -> None:
        self._writer = writer
        self._most_totals = most_totals
        self._id = secrets.token_hex(8)
        self._lines = 0
        self._totals: list[Decision] = []
        self._latest: dict[tuple[object, ...], Decision] = {}  # of each kind of request

    def write(self, decision: Decision) -> None:
        if not self._writer.write(self._numbered(decision)) and self._merge(decision):
            self._lines -= 1  # so that a gap in the numbers always means a loss
            decision.log_id = decision.log_line = None

    def write_totals(self) -> None:
        """Call it now and then. It does nothing while the log is blocked."""
        if not self._writer.is_full:
            self._queue_totals()

    def end(self) -> None:
        self._queue_totals()

    def _queue_totals(self) -> None:
        for total in self._totals:
            self._writer.write(self._numbered(total), even_if_full=True)
        self._totals, self._latest = [], {}

    def _numbered(self, decision: Decision) -> bytes:
        self._lines += 1
        decision.log_id, decision.log_line = self._id, self._lines
        return encode_json(decision)

    def _merge(self, decision: Decision) -> bool:
        """False if there is no room for one more kind. Half the room is for those with a charge."""
        is_charged = decision.gpu_seconds is not None
        model = decision.model if decision.pool and not decision.served_model else None
        kind = (_kept_of(decision), model, is_charged, not decision.output_tokens)
        total = self._latest.get(kind)
        if total is None and len(self._latest) >= self._most_totals // (1 if is_charged else 2):
            return False
        if total is None or (
            len(self._totals) < self._most_totals and _minute(total) != _minute(decision)
        ):
            kept = {name: getattr(decision, name) for name in _KEPT}
            total = self._latest[kind] = Decision(
                decision.time, "", path="", explanation=_EXPLANATION, model=model, **kept
            )
            self._totals.append(total)
        total.merged_requests += 1
        for name in _SUMMED:
            if (amount := getattr(decision, name)) is not None:
                setattr(total, name, (getattr(total, name) or 0) + amount)
        return True


def _minute(decision: Decision) -> float:
    return decision.time.timestamp() // 60
