"""A benchmark's record as a report."""

import math
from collections.abc import Iterator, Sequence

from admission.request import Outcome
from capacity.bench.bodies import OutputLength
from capacity.bench.measurement import (
    E2E,
    FAILED,
    ITL,
    SHED,
    TPOT,
    TTFT,
    Check,
    EngineFigures,
    GroupCard,
    Measurement,
)
from capacity.bench.result import Record
from capacity.bench.sweep import bracket, capacity_of
from capacity.bench.targets import Targets, within
from capacity.figures import count, describe_slo, ms, p90, share
from capacity.report import Block, Heading, LineChart, Series, Table, Text
from capacity.scoring import Percentiles
from capacity.session_report import session_blocks
from capacity.units import format_duration

TARGET_NAMES = {
    TTFT: "TTFT",
    TPOT: "TPOT",
    ITL: "max ITL",
    E2E: "end to end",
    SHED: "sheds",
    FAILED: "failures",
}
_REMEDIES = {
    TTFT: "Prompts waited for a slot or for prefill. Try a larger max_num_seqs or token budget, "
    "a pool for long prompts, or more replicas.",
    TPOT: "Answers decoded too slowly. Add replicas, or loosen the target.",
    ITL: "The longest gap is one full engine step. Lower max_num_batched_tokens.",
}
_LOAD_REMEDY = "The gateway shed what it could not serve in time. Add replicas."
_QUOTA_REMEDY = (
    "A tenant's quota refused {:,}, which no replica cures. Raise it, or use another key."
)
_BUSY_REMEDY = "The server answered 429 or 503. Unless a rate limit is the cause, add replicas."
_KV_REMEDY = "The KV cache ran out. Try fewer sequences, shorter contexts or a smaller KV dtype."
_ALL = "all"


def name_check(check: Check | None) -> str:
    return f"{TARGET_NAMES.get(check.target, check.target)} of {check.group}" if check else ""


def describe_targets(targets: Targets) -> str:
    text = f"Targets at P{targets.percentile:g}: {describe_slo(targets.short, targets.e2e_s)}."
    if targets.long_threshold and targets.long != targets.short:
        long = describe_slo(targets.long, targets.e2e_s)
        text += f" From {targets.long_threshold:,} prompt tokens: {long}."
    return text


def verdict(measurement: Measurement) -> str:
    if measurement.interrupted:
        return "interrupted"
    if not measurement.checks:
        return "no requests"
    return "holds" if measurement.holds else f"broken by {name_check(measurement.broken[0])}"


def blocks(record: Record) -> Iterator[Block]:
    server, measurements = record.server, record.measurements
    yield from _answer(record)
    version = f", version {server.engine_version}" if server.engine_version else ""
    labels = "".join(f" {name}: {value}." for name, value in record.labels.items())
    yield Text(f"{server.wording.model} at {server.url}{version}, {record.started_at}.{labels}")
    yield Text(f"Traffic: {record.source}{', from a cold cache' if record.cold else ''}.")
    yield Text(describe_targets(record.targets))
    if server.wording.output_length is OutputLength.CAPPED:
        yield Text("ignore_eos was not sent, so answers may end before the schedule says.")
    if server.wording.output_length is OutputLength.EXACT and server.is_weir:
        yield Text("Weir was told each answer's length, which helps it where the KV cache binds.")
    if len(measurements) > 1:
        yield from _sweep(record)
    held, broke = bracket(measurements)
    yield from _scorecard(held or broke or measurements[0], record)
    yield from _charts(record)
    if any(each.warnings for each in measurements):
        yield Heading("Warnings")
    for each in measurements:
        for warning in each.warnings:
            yield Text(f"At {record.load(each.rate_rps)}: {warning}")


def _answer(record: Record) -> Iterator[Text]:
    measurements = record.measurements
    held, broke = bracket(measurements)
    if len(measurements) == 1:
        yield Text(f"Targets: {verdict(measurements[0])}.", strong=True)
    elif held and broke:
        yield Text(f"SLO capacity: {held.rate_rps:.4g} req/s.", strong=True)
    elif held:
        yield Text(f"SLO capacity: at least {held.rate_rps:.4g} req/s; no rate broke.", strong=True)
    else:
        yield Text("The lowest rate tried did not keep the targets.", strong=True)
    if broke and broke.broken:
        first = broke.broken[0]
        how = "served" if first.target in (SHED, FAILED) else "within it"
        cause = f"{name_check(first)}, with {first.met:.1%} of its requests {how}"
        remedy = _remedy(broke, first, record.server.is_weir)
        yield Text(f"Broke first, at {record.load(broke.rate_rps)}: {cause}. {remedy}".rstrip())


def _remedy(measurement: Measurement, check: Check, is_weir: bool) -> str:
    group = measurement.groups[check.group]
    # Sheds miss every target, so they can break one that the answers served all kept.
    if check.target == SHED or (
        group.shed and check.limit_s and within(check.value_s, check.limit_s)
    ):
        by_quota = group.outcomes.get(Outcome.RATE_LIMITED, 0)
        remedies = [_QUOTA_REMEDY.format(by_quota)] if by_quota else []
        if group.shed > 2 * by_quota:
            remedies.append(_LOAD_REMEDY if is_weir else _BUSY_REMEDY)
        return " ".join(remedies)
    return _KV_REMEDY if measurement.engine.preemptions else _REMEDIES.get(check.target, "")


def _sweep(record: Record) -> Iterator[Block]:
    measurements = record.measurements
    held, _ = bracket(measurements)
    yield Heading("Each rate")
    rows = [
        [
            f"{each.rate_rps:.4g}",
            f"{each.total.offered_rps:.2f}",
            f"{each.total.goodput_rps:.2f}",
            ms(p90(each.total.ttft_s)),
            ms(p90(each.total.tpot_s)),
            count(each.total.shed),
            count(each.total.failed),
            share(each.engine.peak_kv_usage),
            verdict(each),
        ]
        for each in measurements
    ]
    columns = ("Rate", "Offered", "Goodput", "P90 TTFT ms", "P90 TPOT ms", "Shed", "Failed")
    marked = measurements.index(held) if held else None
    yield Table((*columns, "Peak KV", "Targets"), rows, marked)


def _groups(measurement: Measurement) -> list[tuple[str, GroupCard]]:
    groups = list(measurement.groups.items())
    return groups if len(groups) == 1 else [*groups, (_ALL, measurement.total)]


def _scorecard(measurement: Measurement, record: Record) -> Iterator[Block]:
    yield Heading(f"At {record.load(measurement.rate_rps)}, for {measurement.duration_s:.4g} s")
    if len(record.runs) > 1:
        yield Text(f"Targets: {verdict(measurement)}.")
    rows = []
    for name, card in _groups(measurement):
        rates = (f"{rps:.2f}" for rps in (card.offered_rps, card.served_rps, card.goodput_rps))
        counts = (card.output_tokens_per_s, card.offered, card.shed, card.failed, card.cancelled)
        rows.append([name, *rates, share(card.attainment), *map(count, counts)])
    columns = ("Group", "Offered /s", "Served /s", "Goodput /s", "In target", "Output tok/s")
    yield Table((*columns, "Requests", "Shed", "Failed", "Cancelled"), rows)
    yield Text(_engine_figures(measurement.engine))
    if cost := record.cost_per_answer(measurement.total.goodput_rps):
        yield Text(f"1,000 answers in target cost {cost * 1000:.3g}, at that GPU-hour price.")
    yield from session_blocks([("", measurement.total, measurement.engine.cache_hit_rate)])
    if measurement.total.served:
        yield Heading("Latency of the answers served, in ms")
        columns = ("Group", "Measure", "P50", "P90", "P95", "P99")
        yield Table((*columns, "Target", "Met by", ""), list(_latency_rows(measurement)))
        if unserved := measurement.total.shed + measurement.total.failed:
            yield Text(f'"Met by" counts the {unserved:,} that were shed or failed as misses.')


def _latencies(group: GroupCard) -> dict[str, Percentiles | None]:
    return {
        TARGET_NAMES[TTFT]: group.ttft_s,
        TARGET_NAMES[TPOT]: group.tpot_s,
        "ITL": group.itl_s,
        TARGET_NAMES[ITL]: group.max_itl_s,
        TARGET_NAMES[E2E]: group.total_s,
        "gateway queue": group.queue_s,
    }


def _latency_rows(measurement: Measurement) -> Iterator[list[str]]:
    checks = {(each.group, TARGET_NAMES.get(each.target)): each for each in measurement.checks}
    for name, group in _groups(measurement):
        label = name
        for measure, values in _latencies(group).items():
            if values is None:
                continue
            judged = ["", "", ""]
            if check := checks.get((name, measure)):
                judged = [ms(check.limit_s), share(check.met), _broken_by(check, group)]
            figures = (values.p50, values.p90, values.p95, values.p99)
            yield [label, measure, *map(ms, figures), *judged]
            label = ""


def _broken_by(check: Check, group: GroupCard) -> str:
    if check.holds:
        return ""
    if check.limit_s is None or not within(check.value_s, check.limit_s):
        return "broken"
    return f"broken by {TARGET_NAMES[SHED if group.shed >= group.failed else FAILED]}"


def _engine_figures(engine: EngineFigures) -> str:
    if engine == EngineFigures():
        return "No vLLM metrics were read. Behind a gateway, give --metrics for each replica."
    return (
        f"Engines: {count(engine.preemptions)} preemptions, peak KV use "
        f"{share(engine.peak_kv_usage)}, at most {count(engine.peak_running)} running and "
        f"{count(engine.peak_waiting)} waiting, prefix cache hits {share(engine.cache_hit_rate)}."
    )


def _charts(record: Record) -> Iterator[Block]:
    measurements = record.measurements
    if len(measurements) == 1:
        yield from _timeline(record)
        return
    yield _goodput_chart({"goodput": record})
    for target in (TTFT, TPOT, ITL, E2E):
        points: dict[str, list[tuple[float, float]]] = {}
        limits = {}
        for each in measurements:
            for check in each.checks:
                if check.target == target and check.value_s:
                    points.setdefault(check.group, []).append((each.rate_rps, check.value_s * 1000))
                    if check.limit_s:
                        limits[f"target {format_duration(check.limit_s)}"] = check.limit_s * 1000
        if points:
            title = f"P{record.targets.percentile:g} {TARGET_NAMES[target]} against rate"
            series = [Series(name, line) for name, line in points.items()]
            yield LineChart(title, "req/s", "ms", series, limits, log_y=target == TTFT)


def _timeline(record: Record) -> Iterator[Block]:
    """One run has no curve against rate, but a TTFT that climbs shows a queue that grows."""
    points: dict[str, list[tuple[float, float]]] = {}
    rows = record.runs[0].requests
    for row in rows[:: math.ceil(len(rows) / 2000) or 1]:  # more dots than that show no more
        if row.ttft_s is not None:
            points.setdefault(row.group, []).append((row.at_s, row.ttft_s * 1000))
    checks = [check for check in record.measurements[0].checks if check.target == TTFT]
    limits = {f"target {format_duration(c.limit_s)}": c.limit_s * 1000 for c in checks if c.limit_s}
    if points:
        series = [Series(name, dots, joined=False) for name, dots in sorted(points.items())]
        yield LineChart("TTFT through the run", "sent at, s", "ms", series, limits, log_y=True)


def _goodput_chart(records: dict[str, Record]) -> LineChart:
    series = []
    for name, record in records.items():
        cards = [(each.rate_rps, each.total) for each in record.measurements]
        series.append(Series(name, [(rate, card.goodput_rps) for rate, card in cards]))
    series.append(Series("offered", [(rate, card.offered_rps) for rate, card in cards]))
    return LineChart("Goodput against load", "req/s", "req/s", series)


def comparison(before: Record, after: Record) -> Iterator[Block]:
    yield Heading("Compared")
    yield Text(f"Before: {before.server.url}, {before.started_at}. After: the record above.")
    if before.targets != after.targets:
        yield Text(f"The targets differ. Before: {describe_targets(before.targets)}")
    if before.cold != after.cold:
        yield Text("One started from a cold cache and the other did not.")
    if len(before.runs) > 1 and len(after.runs) > 1:
        capacities = [capacity_of(each.measurements).rate_rps for each in (before, after)]
        yield Table(("", "Before", "After", "Change"), [_change("SLO capacity", *capacities)])
        yield _goodput_chart({"before": before, "after": after})
    earlier = {run.measurement.rate_rps: run for run in before.runs}
    pairs = [
        (earlier[run.measurement.rate_rps], run)
        for run in sorted(after.runs, key=lambda run: run.measurement.rate_rps)
        if run.measurement.rate_rps in earlier
    ]
    if len(before.runs) == len(after.runs) == 1:
        pairs = [(before.runs[0], after.runs[0])]
    if not pairs:
        yield Text("The two have no rate in common. --replay plays a record's own schedules.")
        return
    if any(old.schedule_sha256 != new.schedule_sha256 for old, new in pairs):
        yield Text("The schedules differ, so the traffic may explain a part of any change.")
    rows = [row for old, new in pairs for row in _changes(old.measurement, new.measurement)]
    yield Table(("Rate", "Group", "Measure", "Before", "After", "Change"), rows)


def _changes(before: Measurement, after: Measurement) -> Iterator[Sequence[str]]:
    for name, new in after.groups.items():
        if (old := before.groups.get(name)) is None:
            continue
        place = [f"{after.rate_rps:.4g}", name]
        yield [*place, *_change("goodput /s", old.goodput_rps, new.goodput_rps)]
        for measure in (TARGET_NAMES[TTFT], TARGET_NAMES[TPOT]):
            values_s = [p90(_latencies(group)[measure]) for group in (old, new)]
            values = [value_s and value_s * 1000 for value_s in values_s]
            yield ["", "", *_change(f"P90 {measure} ms", *values)]


def _change(name: str, *values: float | None) -> list[str]:
    before, after = values
    change = f"{after / before - 1:+.1%}" if before and after is not None else "-"
    return [name, *("-" if value is None else f"{value:,.2f}" for value in values), change]
