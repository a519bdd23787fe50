"""Which runs a benchmark is made of, and playing them one after another."""

import asyncio
from collections.abc import AsyncIterator, Callable, Iterable, Iterator, Sequence

from capacity.bench.player import Player
from capacity.bench.record import Record, Run
from capacity.bench.server import Client
from capacity.bench.source import Source
from capacity.bench.sweep import Ladder
from capacity.simulation.setting import Traffic

SETTLE_S = 0.5  # vLLM drops the requests of a closed connection within about 50 ms

Plan = Iterable[tuple[float, Traffic]]  # each run's rate and schedule


def at_rates(source: Source, rates_rps: Sequence[float | None]) -> Plan:
    """With no rates, a trace at its own. Made up front, so that a mistake costs no run."""
    plan = []
    for rate_rps in rates_rps or [None]:
        traffic = source.at(rate_rps)
        scored = len(traffic.schedule.between(traffic.start_s, traffic.end_s).arrivals)
        if not scored:
            raise ValueError("no request arrives in the time scored; raise --rate or --duration")
        own_rps = float(f"{scored / (traffic.end_s - traffic.start_s):.4g}")
        plan.append((rate_rps or own_rps, traffic))
    return plan


def sweeping(source: Source, ladder: Ladder, record: Record) -> Iterator[tuple[float, Traffic]]:
    """Each rate is chosen once the run before it is in the record."""
    while rate_rps := ladder.next_rate([run.measurement for run in record.runs]):
        yield rate_rps, source.at(rate_rps)


def replaying(record: Record) -> Plan:
    return [(run.measurement.rate_rps, run.traffic) for run in record.runs]


async def play_all(
    client: Client,
    record: Record,
    plan: Plan,
    stop: asyncio.Event,
    on_progress: Callable[[str], object],
) -> AsyncIterator[Run]:
    """Adds each run to the record before yielding it."""
    for rate_rps, traffic in plan:
        if record.runs:
            await asyncio.sleep(SETTLE_S)
        player = Player(client, record.server, traffic, record.targets, record.cold)
        measurement = await player.play(rate_rps, stop, on_progress)
        if player.answers or not measurement.interrupted:
            record.runs.append(Run.of(measurement, traffic, player.answers))
            yield record.runs[-1]
        if stop.is_set():
            return
