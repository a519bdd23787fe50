"""`weir tune`: search for the engine limits with the highest SLO capacity."""

import asyncio
import contextlib
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

import typer
import uvloop

from admission.policy import Policy, Pool
from capacity.bench.bodies import Endpoint, OutputLength
from capacity.bench.runs import at_rates
from capacity.bench.server import Client
from capacity.bench.targets import Targets
from capacity.engine import EngineSettings
from capacity.plan.simulated import simulated_replica
from capacity.step_model import StepModel
from capacity.tune import presentation, real
from capacity.tune.search import Findings, Limits, Search, burst_for, grid
from capacity.tune.simulated import SimulatedEngine
from capacity.units import parse_count, parse_duration
from gateway.commands import experiment as shared
from gateway.commands.errors import fail
from gateway.commands.experiment import OUTPUT, TRAFFIC
from gateway.commands.options import number, option
from gateway.config.writer import policy_to_yaml
from gateway.listener import raise_open_file_limit

_GRID, _SIMULATED, _REAL = "Grid", "In the simulator", "For real"
# A real pair costs an engine start and several minutes of load, so that grid is coarser.
_SIMULATED_GRID = ("32,64,128,256,512", "512,1024,2048,4096,8192")
_REAL_GRID = ("64,128,256", "1024,2048,8192")
_SIMULATED_DURATION_S = 180.0  # virtual time is cheap, and a longer run is less noisy
_MAX_GRID_VALUES = 32
_MAX_LIMIT = 10_000_000
_STAND_IN_BACKEND = "http://127.0.0.1:8000"
_REAL_FLAGS = ("state", "start_timeout", "endpoint", "output_length")
_SIMULATED_FLAGS = ("model", "gpu", "tp")


def tune(
    max_num_seqs: Annotated[str | None, option(_GRID, "Values, such as 64,128,256.")] = None,
    max_num_batched_tokens: Annotated[str | None, option(_GRID, "Such as 1024,2048.")] = None,
    raw: Annotated[bool, option(_GRID, "Measure raw throughput too, with one burst.")] = True,
    model: Annotated[str | None, option(_SIMULATED, "As for `weir plan`, with --gpu.")] = None,
    gpu: Annotated[str | None, option(_SIMULATED, "Default: Llama-3.1-8B on an H100.")] = None,
    tp: Annotated[int | None, option(_SIMULATED, "GPUs in the replica.", parse_count)] = None,
    command: Annotated[
        str | None,
        option(_REAL, "Starts vLLM; holds {max_num_seqs}, {max_num_batched_tokens} and {port}."),
    ] = None,
    state: Annotated[
        Path | None, option(_REAL, "For logs, and to resume from. Default: weir-tune.")
    ] = None,
    start_timeout: Annotated[
        float | None, option(_REAL, "For the engine. Default: 15m.", parse_duration)
    ] = None,
    api_key: Annotated[
        str | None,
        typer.Option(envvar="WEIR_API_KEY", help="The engine's key.", rich_help_panel=_REAL),
    ] = None,
    endpoint: Annotated[Endpoint | None, option(_REAL, "Default: chat.")] = None,
    output_length: Annotated[
        OutputLength | None, option(_REAL, "How answers are sized. Default: exact.")
    ] = None,
    workload: shared.WorkloadFlag = None,
    trace: shared.TraceFlag = None,
    sample: shared.SampleFlag = False,
    prompt_tokens: shared.LengthFlag = None,
    output_tokens: shared.LengthFlag = None,
    prefix_tokens: shared.PrefixFlag = None,
    rate: Annotated[float | None, option(TRAFFIC, "Where the first sweep starts.", number)] = None,
    max_rate: shared.MaxRateFlag = None,
    precision: shared.PrecisionFlag = None,
    duration: Annotated[
        float | None,
        option(TRAFFIC, "Scored at each rate. Default: 3m, or 60s for real.", parse_duration),
    ] = None,
    warm_up: shared.WarmUpFlag = None,
    seed: shared.SeedFlag = 1,
    ttft: shared.TtftFlag = None,
    tpot: shared.TpotFlag = None,
    itl: shared.ItlFlag = None,
    e2e: shared.E2eFlag = None,
    long_threshold: shared.ThresholdFlag = None,
    long_ttft: shared.LongTtftFlag = None,
    long_tpot: shared.LongTpotFlag = None,
    percentile: shared.PercentileFlag = None,
    pool: Annotated[str, option(OUTPUT, "The pool's name in the configuration.")] = "default",
    html: shared.HtmlFlag = None,
    as_json: shared.JsonFlag = False,
) -> None:
    """Search for the max_num_seqs and max_num_batched_tokens with the highest SLO capacity.

    weir tune --model llama-3.1-8b --gpu h100 --workload mixed --ttft 400ms --tpot 40ms
    """
    flags = dict(locals())
    try:
        _check_mode(flags)
        shared.check_writable("--html", html)
        seqs, budgets = _SIMULATED_GRID if command is None else _REAL_GRID
        pairs = grid(
            _values("--max-num-seqs", max_num_seqs or seqs),
            _values("--max-num-batched-tokens", max_num_batched_tokens or budgets),
        )
        source, targets = shared.source_from(flags), shared.targets_from(flags)
        if command is None:
            source = replace(source, duration_s=duration or _SIMULATED_DURATION_S)
        ladder = shared.ladder_from(flags, source)
        at_rates(source, [ladder.start_rps])
        burst = burst_for(pairs) if raw else 0
        with contextlib.ExitStack() as stack:
            show = stack.enter_context(shared.progress())
            if command is None:
                search = Search(source, ladder, _simulated(flags, targets).start, Findings(), burst)
            else:
                engine = _real(flags, targets, show)
                findings, save = stack.enter_context(engine.resumed(source, ladder))
                search = Search(source, ladder, engine.start, findings, burst, save)
            finished = uvloop.run(_search_all(search, pairs, show, command is not None))
        hardware = f"{model} on {gpu}" if model else "Llama-3.1-8B on an H100"
        tuning = presentation.Tuning(
            "Measured on a real engine" if command else f"Simulated: {hardware}",
            command is None,
            source.name,
            targets,
            ladder.precision,
            [search.findings.trial(limits) for limits in sorted(pairs)],
            search.findings.reference_rps,
        )
        config = _pool_yaml(pool, tuning.winner.limits) if tuning.winner else None
        blocks = list(presentation.blocks(tuning, config))
        shared.deliver("Weir tuning", blocks, presentation.summary(tuning, config), flags)
    except ValueError as error:
        fail(error)
    except (FileExistsError, NotADirectoryError, PermissionError) as error:
        fail(f"--state: {error.filename}: {error.strerror}")
    if not finished:
        shared.note("Interrupted. The same command resumes it." if command else "Interrupted.")
        raise typer.Exit(shared.INTERRUPTED)
    if tuning.winner is None:
        fail("No setting kept the targets.")


def _check_mode(flags: dict[str, Any]) -> None:
    is_real = flags["command"] is not None
    for name in _SIMULATED_FLAGS if is_real else _REAL_FLAGS:
        if flags[name]:
            flag = "--" + name.replace("_", "-")
            raise ValueError(f"{flag} {'does not go with' if is_real else 'needs'} --command")
    if bool(flags["model"]) != bool(flags["gpu"]) or (flags["tp"] and not flags["gpu"]):
        raise ValueError("--model and --gpu go together, and --tp needs both")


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


def _simulated(flags: dict[str, Any], targets: Targets) -> SimulatedEngine:
    hardware = EngineSettings(), StepModel()
    if flags["model"]:
        hardware = simulated_replica(flags["model"], flags["gpu"], flags["tp"])
    return SimulatedEngine(*hardware, targets)


def _real(
    flags: dict[str, Any], targets: Targets, show: Callable[[str], object]
) -> real.RealEngine:
    raise_open_file_limit()
    client = Client(
        "",
        endpoint=flags["endpoint"] or Endpoint.CHAT,
        output_length=flags["output_length"] or OutputLength.EXACT,
        api_key=shared.api_key_from(flags),
    )
    return real.RealEngine(
        real.split_template(flags["command"]),
        client,
        targets,
        flags["state"] or Path("weir-tune"),
        flags["start_timeout"] or real.DEFAULT_START_TIMEOUT_S,
        show,
    )


async def _search_all(
    search: Search, pairs: list[Limits], show: Callable[[str], object], log_each: bool
) -> bool:
    """Returns whether it got to the end."""
    task = asyncio.current_task()
    assert task
    shared.on_stop_signals(task.cancel)
    try:
        for done, limits in enumerate(pairs):
            show(f"{done} of {len(pairs)} done; trying {limits}")
            trial = await search.run(limits)
            if log_each:
                found = trial.error or f"{trial.capacity.rate_rps or 0:.4g} req/s"
                shared.note(f"{done + 1} of {len(pairs)}, {limits}: {found}")
    except asyncio.CancelledError:
        return False
    return True


def _pool_yaml(name: str, limits: Limits) -> str:
    return policy_to_yaml(Policy({name: Pool(name, (_STAND_IN_BACKEND,), *limits)}, ()))
