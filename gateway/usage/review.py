"""What happened in a past hour, and to one request."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from datetime import datetime, timedelta

import msgspec

from gateway.telemetry.decisions import Decision
from gateway.telemetry.rows import label_of
from gateway.usage.period import Period
from gateway.usage.reader import Entry, LogReader
from gateway.usage.totals import UsageTotals

STRETCH = timedelta(minutes=5)
MOST_KINDS = 10_000  # of problem; tenants that a trusted edge names have no other bound
MOST_MATCHES = 1000  # a client may send one id with every request


@dataclass(slots=True)
class ProblemKind:
    """Requests that ended badly in the same way."""

    label: str
    route: str | None
    tenant: str | None  # if its quota was the cause
    cause: str | None  # the setting, gate or backend
    requests: int
    first_at: datetime
    latest: Decision


@dataclass(slots=True)
class HourReview:
    since: datetime
    until: datetime
    total: UsageTotals = field(default_factory=UsageTotals)
    stretches: dict[datetime, UsageTotals] = field(default_factory=dict)  # those with a request
    problems: list[ProblemKind] = field(default_factory=list)  # the commonest first


def review_hour(blocks: Iterable[list[Decision]], period: Period, tenant: str | None) -> HourReview:
    review = HourReview(*period)
    kinds: dict[tuple[str, str | None, str | None, str | None], ProblemKind] = {}
    for each in (decision for block in blocks for decision in block):
        if not period.since <= each.time < period.until or tenant not in (None, each.tenant):
            continue
        begins = period.since + (each.time - period.since) // STRETCH * STRETCH
        review.stretches.setdefault(begins, UsageTotals()).add(_entry(each))
        if not each.is_problem:
            continue
        label = f"would be {each.would}".replace("_", " ") if each.is_in_target else label_of(each)
        whose = each.tenant if each.gate == "quota" else None
        key = (label, each.route, whose, each.setting or each.gate or each.backend)
        count = each.merged_requests or 1
        if (kind := kinds.get(key)) is not None:
            kind.requests, kind.first_at = kind.requests + count, min(kind.first_at, each.time)
            kind.latest = each if each.time >= kind.latest.time else kind.latest
        elif len(kinds) < MOST_KINDS:
            kinds[key] = ProblemKind(*key, count, each.time, each)
    review.stretches = dict(sorted(review.stretches.items()))
    review.total = UsageTotals.of(list(review.stretches.values()))
    review.problems = sorted(kinds.values(), key=lambda kind: -kind.requests)
    return review


def _entry(decision: Decision) -> Entry:
    return msgspec.convert(msgspec.to_builtins(decision), Entry)


def find_request(reader: LogReader[Decision], request_id: str) -> tuple[list[Decision], int]:
    """Those with this id or trace id, oldest first, and how many there are in all."""
    found, total = [], 0
    for block in reader.blocks(containing=msgspec.json.encode(request_id)[1:-1]):
        for each in block:
            if request_id in (each.request_id, each.traceparent, *_trace_id(each)):
                total += 1
                found += [each] * (total <= MOST_MATCHES)
    return sorted(found, key=lambda decision: decision.time), total


def _trace_id(decision: Decision) -> list[str]:
    return (decision.traceparent or "").split("-")[1:2]
