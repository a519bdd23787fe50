"""`weir tune`: search for the engine limits with the highest SLO capacity."""

import asyncio
import contextlib
import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Annotated

import typer
import uvloop

from admission.policy import Policy, Pool
from capacity.bench.server import BenchClient
from capacity.bench.sweep import Ladder
from capacity.bench.targets import Targets
from capacity.engine import EngineSettings
from capacity.plan.deployment import EngineOptions, Layout
from capacity.plan.replay import default_lane
from capacity.step_model import StepModel
from capacity.traffic import Source
from capacity.tune import presentation, real
from capacity.tune.reference import reference_capacity_rps
from capacity.tune.search import EngineLimits, Findings, Search, burst_for, grid
from capacity.tune.simulated import SimulatedEngine
from capacity.units import parse_count, parse_duration
from gateway.cli.commands.capacity_flags import (
    SERVER,
    TRAFFIC,
    HardwareFlags,
    RequestFlags,
    SweepFlags,
    TargetFlags,
    TraceFlags,
    TrafficFlags,
    as_words,
    first_given,
    with_flag_groups,
)
from gateway.cli.commands.errors import fail
from gateway.cli.commands.experiment import (
    INTERRUPTED,
    OUTPUT,
    OutputFlags,
    note,
    on_stop_signals,
    progress,
)
from gateway.cli.commands.options import number, option, switch, text_option
from gateway.config.writer import policy_to_yaml
from gateway.http.listener import raise_open_file_limit

_GRID = "Grid"
# A real pair costs an engine start and several minutes of load, so that grid is coarser.
_SIMULATED_GRID = ("32,64,128,256,512", "512,1024,2048,4096,8192")
_REAL_GRID = ("64,128,256", "1024,2048,8192")
_SIMULATED_DURATION_S = 180.0  # virtual time is cheap, and a longer run is less noisy
_LEAST_TRACE_REQUESTS = 200  # at each simulated rate, since real lengths vary widely
_MAX_GRID_VALUES = 32
_MAX_LIMIT = 10_000_000
_STAND_IN_BACKEND = "http://127.0.0.1:8000"
_COMMAND_HELP = (
    "Measure a real engine, started by this. "
    "It holds {max_num_seqs}, {max_num_batched_tokens} and {port}."
)

_Show = Callable[[str], object]


@dataclass(frozen=True)
class _EngineFlags(RequestFlags):
    state: Annotated[
        Path | None, text_option(SERVER, "DIR", "For logs, and to resume. Default: weir-tune.")
    ] = None
    start_timeout: Annotated[
        float | None, option(SERVER, "For the engine. Default: 15m.", parse_duration)
    ] = None

    def real_engine(self, command: str, targets: Targets, show: _Show) -> real.RealEngine:
        return real.RealEngine(
            real.split_template(command),
            self.applied_to(BenchClient("")),
            targets,
            self.state or Path("weir-tune"),
            self.start_timeout or real.DEFAULT_START_TIMEOUT_S,
            show,
        )


@dataclass(frozen=True)
class _SweepTrafficFlags(TrafficFlags):
    rate: Annotated[float | None, option(TRAFFIC, "Where the first sweep starts.", number)] = None
    duration: Annotated[
        float | None,
        option(TRAFFIC, "Scored at each rate. Default: 3m, or 60s for real.", parse_duration),
    ] = None


@dataclass(frozen=True, kw_only=True)
class _TuneFlags:
    max_num_seqs: Annotated[str | None, text_option(_GRID, "N,N", "Such as 64,128,256.")] = None
    max_num_batched_tokens: Annotated[
        str | None, text_option(_GRID, "N,N", "Such as 1024,2048.")
    ] = None
    no_raw: Annotated[bool, switch("--no-raw", _GRID, "Do not measure raw throughput.")] = False
    hardware: HardwareFlags
    command: Annotated[str | None, text_option(SERVER, "TEXT", _COMMAND_HELP)] = None
    engine: _EngineFlags
    traffic: _SweepTrafficFlags
    sweep: SweepFlags
    targets: TargetFlags
    pool: Annotated[str, text_option(OUTPUT, "NAME", "In the configuration shown.")] = "default"
    output: OutputFlags

    @property
    def is_real(self) -> bool:
        return self.command is not None

    def check(self) -> None:
        if self.is_real and (flag := first_given(self.hardware)):
            raise ValueError(f"{flag} does not go with --command")
        if not self.is_real and (flag := first_given(self.engine)):
            raise ValueError(f"{flag} needs --command")
        self.output.check()

    def pairs(self) -> list[EngineLimits]:
        seqs, budgets = _REAL_GRID if self.is_real else _SIMULATED_GRID
        return grid(
            _values("--max-num-seqs", self.max_num_seqs or seqs),
            _values("--max-num-batched-tokens", self.max_num_batched_tokens or budgets),
        )

    def source(self) -> Source:
        source = self.traffic.source().steady()
        if self.is_real:
            return source
        duration_s = source.duration_s or _SIMULATED_DURATION_S
        least_requests = _LEAST_TRACE_REQUESTS if source.trace else 0
        return replace(source, duration_s=duration_s, least_requests=least_requests)

    def split(self) -> Layout:
        return self.hardware.layout() if self.command is None else real.split_in(self.command)

    def plan_flags(self, source: Source) -> list[str]:
        """A trace with times is planned by simulation, which needs all that this search had."""
        if source.trace is None:
            return ["--rate", "YOUR_PEAK_RATE"]
        return [
            *as_words(self.hardware, ["model", "gpu"]),
            *as_words(self.traffic, ["trace", *(each.name for each in fields(TraceFlags))]),
            *as_words(self.targets, ["ttft", "tpot", "long_threshold", "long_ttft", "long_tpot"]),
        ]


@with_flag_groups
def tune(flags: _TuneFlags) -> None:
    """Search for the max_num_seqs and max_num_batched_tokens with the highest SLO capacity.

    weir tune --model llama-3.1-8b --gpu h100 --workload mixed --ttft 400ms --tpot 40ms
    """
    try:
        flags.check()
        pairs, source, targets = flags.pairs(), flags.source(), flags.targets.targets(flags.traffic)
        ladder = flags.sweep.ladder(source, flags.traffic.rate)
        simulated = None
        if not flags.is_real:
            simulated = simulated_engine(flags.hardware, source, targets)
        with progress() as show, _search(flags, source, ladder, simulated, show) as search:
            finished = uvloop.run(_search_all(search, pairs, show, log_each=flags.is_real))
        tuning = presentation.Tuning(
            None if flags.is_real else flags.hardware.name,
            source.name,
            targets,
            ladder.precision,
            [search.findings.trial(limits) for limits in sorted(pairs)],
            search.findings.reference_rps,
            flags.split(),
            flags.plan_flags(source),
        )
        if finished and simulated and source.trace and tuning.winner and tuning.capacity_rps:
            limits, near_rps = tuning.winner.limits, tuning.capacity_rps
            confirmed_rps = reference_capacity_rps(
                simulated, limits, source.trace, ladder, near_rps
            )
            tuning = replace(tuning, confirmed_rps=confirmed_rps)
        config = _pool_yaml(flags.pool, tuning.winner.limits) if tuning.winner else None
        blocks = list(presentation.blocks(tuning, config))
        flags.output.deliver("Weir tuning", blocks, presentation.to_json(tuning, config))
    except ValueError as error:
        fail(error)
    if not finished:
        note("Interrupted. The same command resumes it." if flags.is_real else "Interrupted.")
        raise typer.Exit(INTERRUPTED)
    if tuning.winner is None:
        fail("No setting kept the targets.")


def simulated_engine(hardware: HardwareFlags, source: Source, targets: Targets) -> SimulatedEngine:
    @functools.cache
    def settings_at(limits: EngineLimits) -> EngineSettings:
        options = EngineOptions(*limits)
        return (hardware.replica(source, options) or default_lane(options))[0]

    settings, speed = hardware.replica(source) or (EngineSettings(), StepModel())
    return SimulatedEngine(settings, speed, targets, settings_at)


@contextlib.contextmanager
def _search(
    flags: _TuneFlags,
    source: Source,
    ladder: Ladder,
    simulated: SimulatedEngine | None,
    show: _Show,
) -> Iterator[Search]:
    burst = 0 if flags.no_raw else burst_for(flags.pairs())
    if simulated:
        yield Search(source, ladder, simulated.start, Findings(), burst)
        return
    raise_open_file_limit()
    engine = flags.engine.real_engine(
        flags.command or "", flags.targets.targets(flags.traffic), show
    )
    try:
        with engine.resumed(source, ladder) as (findings, save):
            yield Search(source, ladder, engine.start, findings, burst, save)
    except OSError as error:
        raise ValueError(
            f"--state: {error.filename or engine.directory}: {error.strerror}"
        ) from None


async def _search_all(
    search: Search, pairs: list[EngineLimits], show: _Show, log_each: bool
) -> bool:
    """Returns whether it got to the end."""
    task = asyncio.current_task()
    assert task
    on_stop_signals(task.cancel)
    try:
        for done, limits in enumerate(pairs):
            show(f"{done} of {len(pairs)} done; trying {limits}")
            trial = await search.run(limits)
            if log_each:
                found = trial.error or f"{trial.capacity.rate_rps or 0:.4g} req/s"
                note(f"{done + 1} of {len(pairs)}, {limits}: {found}")
    except asyncio.CancelledError:
        return False
    return True


def _values(flag: str, text: str) -> list[int]:
    try:
        values = sorted({parse_count(part) for part in text.split(",")})
    except ValueError:
        values = [0]
    if values[0] < 1 or values[-1] > _MAX_LIMIT or len(values) > _MAX_GRID_VALUES:
        raise ValueError(
            f"{flag} must be up to {_MAX_GRID_VALUES} counts from 1 to {_MAX_LIMIT:,}, "
            "such as 128,256"
        )
    return values


def _pool_yaml(name: str, limits: EngineLimits) -> str:
    return policy_to_yaml(Policy({name: Pool(name, (_STAND_IN_BACKEND,), *limits)}, ()))
