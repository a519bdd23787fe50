"""`weir simulate`: a policy against a simulated fleet, beside its rivals."""

import contextlib
import json
import math
import os
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer
from rich.console import Console
from rich.markup import escape

from admission.policy import Mode, Policy
from capacity.plan.simulated import simulated_replica
from capacity.report import Text, print_report
from capacity.simulation import presentation, setting
from capacity.simulation.contest import Entrant, Finisher, contest
from capacity.simulation.search import FIXED_RIVALS, RIVALS
from capacity.traces import Trace, load_trace
from capacity.units import parse_count, parse_duration, parse_tpot, parse_ttft
from capacity.workloads import WORKLOADS, Workload
from gateway.commands.errors import fail, load_or_fail
from gateway.commands.options import number, option

_POLICY, _TRAFFIC, _FLEET, _OUTPUT = "Policy", "Traffic", "Fleet", "Output"
_INTERRUPTED = 130


class Rivals(StrEnum):
    ALL = "all"
    UNTUNED = "untuned"
    NONE = "none"


_RIVAL_NAMES = {Rivals.ALL: RIVALS, Rivals.UNTUNED: tuple(FIXED_RIVALS), Rivals.NONE: ()}


def simulate(
    config: Annotated[Path | None, option(_POLICY, "The gateway's configuration file.")] = None,
    compare: Annotated[Path | None, option(_POLICY, "A second file, shown beside it.")] = None,
    ttft: Annotated[float | None, option(_POLICY, "With no file: 400ms.", parse_ttft)] = None,
    tpot: Annotated[float | None, option(_POLICY, "With no file: 40ms.", parse_tpot)] = None,
    workload: Annotated[
        str | None, option(_TRAFFIC, f"One of {', '.join(WORKLOADS)}. Default: mixed.")
    ] = None,
    trace: Annotated[
        Path | None, option(_TRAFFIC, "A CSV or JSON-lines trace, or the gateway's recordings.")
    ] = None,
    sample: Annotated[
        bool,
        typer.Option(
            "--sample", help="Draw the trace's lengths at Poisson times.", rich_help_panel=_TRAFFIC
        ),
    ] = False,
    rate: Annotated[
        float | None,
        option(_TRAFFIC, "Requests a second. Default: a trace's own, or an overload.", number),
    ] = None,
    duration: Annotated[
        float | None, option(_TRAFFIC, "Scored. Default: 90s, or a whole trace.", parse_duration)
    ] = None,
    warm_up: Annotated[
        float | None,
        option(_TRAFFIC, "Played first. Default: 30s; 0 for a trace.", parse_duration, least=0),
    ] = None,
    non_streaming: Annotated[
        bool,
        typer.Option("--non-streaming", help="No request streams.", rich_help_panel=_TRAFFIC),
    ] = False,
    seed: Annotated[int, option(_TRAFFIC, "The same seed gives the same result.")] = 1,
    replicas: Annotated[
        list[str] | None, option(_FLEET, "N for every pool, or POOL=N. Default: as configured.")
    ] = None,
    model: Annotated[str | None, option(_FLEET, "As for `weir plan`, with --gpu.")] = None,
    gpu: Annotated[str | None, option(_FLEET, "Default: as recorded, or an H100.")] = None,
    tp: Annotated[int | None, option(_FLEET, "GPUs in each replica.", parse_count)] = None,
    rivals: Annotated[
        Rivals | None, option(_OUTPUT, "Tuning is slow. Default: all; none with --compare.")
    ] = None,
    jobs: Annotated[
        int | None, option(_OUTPUT, "Processes. Default: one a core.", parse_count)
    ] = None,
    as_json: Annotated[
        bool, typer.Option("--json", help="Print JSON.", rich_help_panel=_OUTPUT)
    ] = False,
) -> None:
    """Replay traffic under a policy, in virtual time.

    weir simulate --config weir.yaml --workload mixed --rate 60
    """
    try:
        policies = _policies(config, compare, ttft, tpot)
        if bool(model) != bool(gpu) or (tp and not gpu):
            raise ValueError("--model and --gpu go together, and --tp needs both")
        if trace and workload:
            raise ValueError("give --workload or --trace, not both")
        if sample and not trace:
            raise ValueError("--sample needs a --trace to draw from")
        loaded = load_trace(trace) if trace else None
        recorded = loaded.backends if loaded else ()
        hardware = simulated_replica(model, gpu, tp) if model and gpu else None
        counts = _replica_counts(replicas or [], list(policies.values()))
        entrants = [
            Entrant(name, policy, setting.fleet_for(policy, counts, hardware, recorded))
            for name, policy in policies.items()
        ]
        if loaded and loaded.timed and not sample:
            traffic = setting.replayed(loaded, rate, duration, warm_up)
        else:
            source = loaded.sample if loaded else _workload(workload or "mixed")
            rate = rate or setting.overloading_rate_rps(source, entrants[0].replicas)
            traffic = setting.generated(source, rate, duration, warm_up, seed)
        if non_streaming:
            traffic = replace(traffic, schedule=traffic.schedule.with_all(streaming=False))
        scored = len(traffic.schedule.between(traffic.start_s, traffic.end_s).arrivals)
        if not scored:
            raise ValueError("no request arrives in the time scored; raise --rate or --duration")
    except ValueError as error:
        fail(error)

    speeds = "as the gateway learned them" if recorded else "of Llama-3.1-8B on an H100"
    facts = {
        "traffic": str(trace or workload or "mixed"),
        "requests": scored,
        "duration_s": traffic.end_s - traffic.start_s,
        "warm_up_s": traffic.start_s,
        "seed": seed,
        "speeds": f"of {model} on {gpu}" if hardware else speeds,
        "replicas": {each.name: Counter(r.pool for r in each.replicas) for each in entrants},
    }
    notes = list(_notes(entrants, traffic, facts["traffic"], scored, facts["speeds"], loaded))
    names = _RIVAL_NAMES[rivals or (Rivals.NONE if compare else Rivals.ALL)]
    entrants += [replace(entrants[0], name=name, is_rival=True) for name in names]
    finishers = _play(entrants, traffic, seed, jobs or os.cpu_count() or 1)
    if as_json:
        print(json.dumps(presentation.to_json(finishers, facts), indent=2))
    elif finishers:
        print_report([*map(Text, notes), *presentation.blocks(entrants, finishers)])
    if len(finishers) < len(entrants):
        typer.echo(f"Interrupted after {len(finishers)} of {len(entrants)} runs.", err=True)
        raise typer.Exit(_INTERRUPTED)


def _policies(
    config: Path | None, compare: Path | None, ttft_s: float | None, tpot_s: float | None
) -> dict[str, Policy]:
    if config is None:
        if compare:
            raise ValueError("--compare needs a --config to compare with")
        return {"Weir": setting.default_policy(ttft_s, tpot_s)}
    if ttft_s or tpot_s:
        raise ValueError("with --config, the targets come from its routes, not --ttft or --tpot")
    if compare is None:
        return {"Weir": load_or_fail(config, offline=True).policy}
    if compare == config:
        raise ValueError("--compare names the same file as --config")
    return {
        f"Weir ({path if config.name == compare.name else path.name})": (
            load_or_fail(path, offline=True).policy
        )
        for path in (config, compare)
    }


def _workload(name: str) -> Workload:
    if name not in WORKLOADS:
        raise ValueError(f"there is no workload {name!r}; choose from {', '.join(WORKLOADS)}")
    return WORKLOADS[name]


def _replica_counts(given: list[str], policies: list[Policy]) -> dict[str | None, int]:
    pools = sorted({name for policy in policies for name in policy.pools})
    counts = {}
    for text in (part for each in given for part in each.split(",")):
        pool, _, count = text.strip().rpartition("=")
        if pool and pool not in pools:
            raise ValueError(f"--replicas: there is no pool {pool!r}, only {', '.join(pools)}")
        if not count.isdecimal() or not int(count):
            raise ValueError("--replicas must be a count above zero, as in 4 or chat=4")
        counts[pool or None] = int(count)
    return counts


def _notes(
    entrants: Sequence[Entrant],
    traffic: setting.Traffic,
    source: object,
    scored: int,
    speeds: object,
    trace: Trace | None,
) -> Iterator[str]:
    duration_s = traffic.end_s - traffic.start_s
    yield (
        f"Simulated: {scored:,} requests of {source} over {math.ceil(duration_s):,} s "
        f"({scored / duration_s:.3g} a second), with the speeds {speeds}."
    )
    if trace and not trace.timed:
        yield "The trace has no arrival times, so its lengths were drawn at Poisson times."
    for entrant in entrants:
        pools = Counter(replica.pool for replica in entrant.replicas)
        sizes = ", ".join(f"{count} in {pool}" for pool, count in pools.items())
        yield f"Replicas for {entrant.name}: {sizes}."
        policy = entrant.policy
        if any((route.mode or policy.mode) is Mode.OBSERVE for route in policy.routes):
            yield f"{entrant.name} has routes in observe mode, which hold nothing back."


def _play(
    entrants: list[Entrant], traffic: setting.Traffic, seed: int, jobs: int
) -> list[Finisher]:
    """Ctrl-C keeps the runs that have finished."""
    finished = {}
    console = Console(stderr=True)
    with console.status("Simulating") as status, contextlib.suppress(KeyboardInterrupt):
        runs = contest(entrants, traffic, seed, jobs, lambda text: status.update(escape(text)))
        with contextlib.closing(runs):
            for finisher in runs:
                finished[finisher.name] = finisher
                if not console.is_terminal and len(entrants) > 1:
                    typer.echo(f"{len(finished)} of {len(entrants)}: {finisher.name}", err=True)
    return [finished[entrant.name] for entrant in entrants if entrant.name in finished]
