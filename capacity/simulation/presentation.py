"""A contest's results, as tables and as JSON."""

from collections.abc import Iterator, Sequence
from dataclasses import asdict
from typing import Any

from admission.policy import Slo
from capacity.report import Block, Heading, Table, Text
from capacity.scoring import Percentiles, Scorecard, SizeBand
from capacity.simulation.contest import Entrant, Finisher
from capacity.simulation.search import FIXED_RIVALS, describe
from capacity.units import format_duration

JSON_VERSION = 1
_NONE = "-"


def to_json(finishers: Sequence[Finisher], setting: dict[str, Any]) -> dict[str, Any]:
    results = [asdict(finisher) for finisher in finishers]
    return {"version": JSON_VERSION, "simulated": True, "setting": setting, "results": results}


def blocks(entrants: Sequence[Entrant], finishers: Sequence[Finisher]) -> Iterator[Block]:
    yield Heading("All routes")
    yield _overview(finishers)
    yield Text(
        "Goodput is answers within target, a second; work is the GPU seconds a second that they "
        "took.\nIn target is their share of all requests, and kept their share of those served."
    )
    yield from _verdict(finishers)
    for route in sorted({name for finisher in finishers for name in finisher.routes}):
        slos = {each.slo: None for e in entrants for each in e.policy.routes if each.name == route}
        yield Heading(f"Route {route}: {' / '.join(map(_targets, slos)) or 'no targets'}")
        yield _route_table(route, finishers)
    yield Heading("Shed, by prompt tokens")
    yield _shed_table(finishers)
    settings = [(each.name, describe(each.rival)) for each in finishers if each.rival]
    if any(text for _, text in settings):
        yield Heading("Rivals' settings")
        yield Table(["Rival", "Settings"], [row for row in settings if row[1]])


def _overview(finishers: Sequence[Finisher]) -> Table:
    columns = ["", "Goodput", "Work", "In target", "Kept", "Shed", "Preemptions", "Cache hits"]
    rows = [
        [
            each.name,
            _figure(each.total.goodput_rps),
            _figure(each.total.work),
            *_shares(each.total),
            f"{each.preemptions:,}",
            _percent(each.cache_hit_rate),
        ]
        for each in finishers
    ]
    best = max(finishers, key=lambda each: each.total.in_target)
    return Table(columns, rows, finishers.index(best) if len(finishers) > 1 else None)


def _verdict(finishers: Sequence[Finisher]) -> Iterator[Text]:
    """A ratio to an untuned rival would only say that it collapsed, so none is given."""
    policies = [each for each in finishers if each.rival is None]
    rivals = [each for each in finishers if each.rival and each.name not in FIXED_RIVALS]
    pairs = [(policies[1], policies[0])] if len(policies) > 1 else []
    if policies and rivals:
        pairs.append((policies[0], max(rivals, key=lambda each: each.total.in_target)))
    for one, other in pairs:
        if other.total.in_target:
            goodput = one.total.goodput_rps / other.total.goodput_rps
            work = one.total.work / other.total.work
            gain = f"{goodput:.2f}x the goodput and {work:.2f}x the work"
            yield Text(f"{one.name} has {gain} of {other.name}.", strong=True)
    for each in finishers:
        if each.total.failed:
            ends = ", ".join(f"{count:,} {name}" for name, count in each.total.outcomes.items())
            yield Text(f"Under {each.name}, some requests were neither served nor shed: {ends}.")


def _route_table(route: str, finishers: Sequence[Finisher]) -> Table:
    columns = ["", "Offered", "Goodput", "In target", "Kept", "Shed"]
    columns += ["TTFT p50", "TTFT p99", "TPOT p50", "TPOT p99"]
    rows = [
        [
            each.name,
            _figure(card.offered_rps),
            _figure(card.goodput_rps),
            *_shares(card),
            *_latencies(card.ttft_s),
            *_latencies(card.tpot_s),
        ]
        for each in finishers
        if (card := each.routes.get(route))
    ]
    return Table(columns, rows)


def _shed_table(finishers: Sequence[Finisher]) -> Table:
    columns = ["", *map(_band_name, finishers[0].sheds_by_prompt_size)]
    rows = [
        [each.name, *(_percent(band.shed / band.offered) for band in each.sheds_by_prompt_size)]
        for each in finishers
    ]
    return Table(columns, rows)


def _band_name(band: SizeBand) -> str:
    return f"to {band.most_tokens:,}" if band.most_tokens else f"over {band.least_tokens - 1:,}"


def _targets(slo: Slo) -> str:
    named = {"TTFT": slo.ttft_s, "TPOT": slo.tpot_s}
    targets = [f"{name} {format_duration(value)}" for name, value in named.items() if value]
    return ", ".join(targets) or "no targets, so every answer counts"


def _shares(card: Scorecard) -> list[str]:
    return [_percent(card.attainment), _percent(card.kept), _percent(card.shed / card.offered)]


def _latencies(spread: Percentiles | None) -> list[str]:
    if spread is None:
        return [_NONE, _NONE]
    return [f"{s * 1000:.0f} ms" if s < 1 else f"{s:.1f} s" for s in (spread.p50, spread.p99)]


def _figure(value: float) -> str:
    return f"{value:.1f}" if value >= 10 else f"{value:.2f}"


def _percent(share: float | None) -> str:
    return _NONE if share is None else f"{share:.1%}"
