"""`weir bench`: load a real server, and score what it answers."""

import asyncio
import importlib.metadata
import itertools
import os
import re
import sys
from dataclasses import dataclass, replace
from datetime import datetime
from pathlib import Path
from typing import Annotated

import typer
import uvloop

from capacity import stored
from capacity.bench import presentation, runs
from capacity.bench.result import BenchRun, Record, load_record
from capacity.bench.server import DEFAULT_TIMEOUT_S, BenchClient, base_url, meet
from capacity.traffic import Source
from capacity.units import parse_count, parse_duration
from gateway.cli.commands.capacity_flags import (
    SERVER,
    TRAFFIC,
    AgentTrafficFlags,
    RequestFlags,
    SweepFlags,
    TargetFlags,
    first_given,
    with_flag_groups,
)
from gateway.cli.commands.errors import fail
from gateway.cli.commands.experiment import (
    INTERRUPTED,
    OUTPUT,
    OutputFlags,
    check_new,
    note,
    on_stop_signals,
    progress,
)
from gateway.cli.commands.options import number, option, switch, text_option
from gateway.http.listener import raise_open_file_limit

_RECORDS = "Records"
_SECRET_FLAGS = ("--api-key", "--header", "-H")
_HEADER = re.compile(r"([\w-]+): *([ -~]*)", re.ASCII)
_OWN_HEADERS = ("host", "content-length", "transfer-encoding")


@dataclass(frozen=True)
class _ServerFlags(RequestFlags):
    model: Annotated[
        str | None, text_option(SERVER, "NAME", "Default: the first that it lists.")
    ] = None
    header: Annotated[
        list[str] | None,
        text_option(SERVER, "'NAME: VALUE'", "Sent with each request.", "--header", "-H"),
    ] = None
    session_header: Annotated[
        str | None, text_option(SERVER, "NAME", "Names each session, such as x-session-id.")
    ] = None
    metrics: Annotated[
        list[str] | None, text_option(SERVER, "URL", "Each replica, when loading a gateway.")
    ] = None
    timeout: Annotated[
        float | None, option(SERVER, "For one request. Default: 10m.", parse_duration)
    ] = None

    def client(self, url: str, replayed: Record | None) -> BenchClient:
        replicas = [each for listed in self.metrics or [] for each in listed.split(",")]
        client = BenchClient(
            base_url(url),
            self.model,
            output_length=None,
            headers=dict(map(_header, self.header or [])),
            session_header=self.session_header and _header(f"{self.session_header}:")[0],
            timeout_s=self.timeout or DEFAULT_TIMEOUT_S,
            metrics_urls=tuple(map(base_url, replicas)),
        )
        if replayed:
            before = replayed.server.wording
            client = replace(client, endpoint=before.endpoint, output_length=before.output_length)
        return self.applied_to(client)


@dataclass(frozen=True)
class _RateFlags(SweepFlags):
    sweep: Annotated[bool, switch("--sweep", TRAFFIC, "Search for the SLO capacity.")] = False
    rates: Annotated[str | None, text_option(TRAFFIC, "N,N", "One run at each.")] = None

    def plan(self, source: Source, rate_rps: float | None, done: list[BenchRun]) -> runs.Plan:
        if self.rates and (rate_rps or self.sweep):
            raise ValueError("--rates goes with neither --rate nor --sweep")
        if source.agents and (self.rates or self.sweep):
            raise ValueError("--agents sets the load, so it goes with neither --rates nor --sweep")
        if self.sweep:
            return runs.sweeping(source, self.ladder(source, rate_rps), done)
        if self.max_rate or self.precision:
            raise ValueError("--max-rate and --precision need --sweep")
        if self.rates:
            return runs.at_rates(source, _rates(self.rates))
        if rate_rps or source.agents:
            return runs.at_rates(source, [rate_rps or 1.0])
        if source.trace:
            return runs.at_own_times(source)
        raise ValueError("give --rate, --rates or --sweep")


@dataclass(frozen=True)
class _RunFlags:
    cold: Annotated[bool, switch("--cold", TRAFFIC, "The warm-up caches no prefix.")] = False
    save: Annotated[
        Path | None, text_option(_RECORDS, "FILE", "Default: weir-bench-DATE-TIME.json.")
    ] = None
    label: Annotated[
        list[str] | None, text_option(_RECORDS, "NAME=VALUE", "To record, such as gpu=H100.")
    ] = None
    replay: Annotated[Path | None, text_option(_RECORDS, "FILE", "Play this record again.")] = None


@dataclass(frozen=True, kw_only=True)
class _BenchFlags:
    url: Annotated[
        str | None, typer.Argument(help="Any OpenAI-compatible server.", metavar="URL")
    ] = None
    server: _ServerFlags
    traffic: AgentTrafficFlags
    rates: _RateFlags
    targets: TargetFlags
    run: _RunFlags
    show: Annotated[
        Path | None, text_option(_RECORDS, "FILE", "Report on this record; send nothing.")
    ] = None
    compare: Annotated[
        Path | None, text_option(_RECORDS, "FILE", "An earlier record to compare with.")
    ] = None
    gpu_hour_price: Annotated[float | None, option(OUTPUT, "To cost an answer.", number)] = None
    gpus: Annotated[int, option(OUTPUT, "GPUs under test, at that price.", parse_count)] = 1
    output: OutputFlags

    @property
    def price_per_hour(self) -> float | None:
        return self.gpu_hour_price * self.gpus if self.gpu_hour_price else None


@with_flag_groups
def bench(flags: _BenchFlags) -> None:
    """Measure the rate that a server sustains within latency targets.

    weir bench http://127.0.0.1:8000 --workload chat --sweep --ttft 400ms --tpot 40ms
    """
    stop = asyncio.Event()
    try:
        flags.output.check()
        replayed = load_record(flags.run.replay) if flags.run.replay else None
        earlier = load_record(flags.compare) if flags.compare else replayed
        if flags.url and not flags.show:
            record = _measure(flags.url, flags, replayed, stop)
        elif flags.show and not flags.url:
            record = _saved(flags.show, flags)
        else:
            raise ValueError("give either a server's URL, or --show and a saved record")
        if record.runs:
            _report(record, earlier, flags.output)
    except ValueError as error:
        fail(error)
    if stop.is_set():
        note("Interrupted." if record.runs else "Interrupted before anything was measured.")
        raise typer.Exit(INTERRUPTED)
    if flags.url and record.runs[-1].measurement.server_is_down:
        fail("Every request of the last run failed.")


def _saved(path: Path, flags: _BenchFlags) -> Record:
    if flag := first_given(flags.server, flags.traffic, flags.rates, flags.targets, flags.run):
        raise ValueError(f"--show reports a record as it was measured, so drop {flag}")
    record = load_record(path)
    return replace(record, price_per_hour=flags.price_per_hour or record.price_per_hour)


def _measure(url: str, flags: _BenchFlags, replayed: Record | None, stop: asyncio.Event) -> Record:
    """Check every flag, then probe the server and run the benchmark."""
    client = flags.server.client(url, replayed)
    started_at = datetime.now().astimezone()
    path = flags.run.save or _new_path(started_at)
    check_new("--save", path)
    labels = _labels(flags.run.label or [])
    done: list[BenchRun] = []
    if replayed:
        if flag := first_given(flags.traffic, flags.rates):
            raise ValueError(f"--replay plays the record's own schedules, so drop {flag}")
        source_name, seed = replayed.source, replayed.seed
        targets = flags.targets.applied_to(replayed.targets)
        plan = runs.replaying(replayed)
    else:
        source = flags.traffic.source()
        if flags.rates.sweep:
            source = source.steady()
        source_name, seed = source.title, source.seed
        targets = flags.targets.targets(flags.traffic)
        plan = flags.rates.plan(source, flags.traffic.rate, done)

    raise_open_file_limit()
    record = Record(
        weir_version=importlib.metadata.version("weir-gateway"),
        started_at=started_at.isoformat(timespec="seconds"),
        command=["weir", *without_secrets(sys.argv[1:])],
        labels=labels,
        server=uvloop.run(meet(client)),
        source=source_name,
        seed=seed,
        cold=flags.run.cold or bool(replayed and replayed.cold),
        agents=replayed.agents if replayed else flags.traffic.agents,
        targets=targets,
        price_per_hour=flags.price_per_hour,
        runs=done,
    )
    uvloop.run(_play(client, record, plan, path, stop))
    return record


async def _play(
    client: BenchClient, record: Record, plan: runs.Plan, path: Path, stop: asyncio.Event
) -> None:
    on_stop_signals(stop.set)
    saved = False
    with progress() as show:
        async for run in runs.play_all(client, record, plan, stop, show):
            note(
                f"{record.load(run.measurement.rate_rps)}: {presentation.verdict(run.measurement)}"
            )
            saved = _try_to_save(record, path)
    if saved:
        note(f"Saved in {path}")


def _report(record: Record, earlier: Record | None, output: OutputFlags) -> None:
    blocks, summary = list(presentation.blocks(record)), record.to_json()
    if earlier:
        blocks += presentation.comparison(earlier, record)
        summary["compared_with"] = earlier.to_json()
    output.deliver("Weir benchmark", blocks, summary)


def _new_path(started_at: datetime) -> Path:
    suffixes = itertools.chain([""], (f"-{number}" for number in itertools.count(2)))
    paths = (Path(f"weir-bench-{started_at:%Y%m%d-%H%M%S}{suffix}.json") for suffix in suffixes)
    return next(path for path in paths if not os.path.lexists(path))


def _try_to_save(record: Record, path: Path) -> bool:
    try:
        stored.save(record, path)
    except OSError as error:
        note(f"Cannot save {path}: {error.strerror}")
        return False
    return True


def _rates(text: str) -> list[float]:
    try:
        rates = sorted({float(part) for part in text.split(",")})
    except ValueError:
        rates = [0]
    if not all(rate > 0 for rate in rates):
        raise ValueError("--rates must be numbers above zero, such as 4,8,12")
    return rates


def _header(text: str) -> tuple[str, str]:
    found = _HEADER.fullmatch(text)
    if not found:
        raise ValueError("--header must look like 'Name: value', in ASCII on one line")
    if found[1].lower() in _OWN_HEADERS:
        raise ValueError(f"--header cannot set {found[1]}")
    return found[1].lower(), found[2]


def _labels(given: list[str]) -> dict[str, str]:
    if not all("=" in text and text.isprintable() for text in given):
        raise ValueError("--label must look like gpu=H100")
    return dict(text.split("=", 1) for text in given)


def without_secrets(words: list[str]) -> list[str]:
    shown = []
    for before, word in itertools.pairwise(["", *words]):
        if before in _SECRET_FLAGS:
            word = "***"
        for joined in ("--api-key=", "--header=", "-H"):
            if word.startswith(joined) and word != joined:
                word = f"{joined}***"
        shown.append(word.encode(errors="replace").decode())
    return shown
