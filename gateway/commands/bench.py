"""`weir bench`: load a real server, and score what it answers."""

import asyncio
import importlib.metadata
import itertools
import os
import re
import sys
from collections.abc import Callable
from dataclasses import replace
from datetime import datetime
from pathlib import Path
from typing import Annotated, Any

import typer
import uvloop

from capacity.bench import presentation, runs
from capacity.bench.bodies import Endpoint, OutputLength
from capacity.bench.record import Record, load_record
from capacity.bench.record import save as save_record
from capacity.bench.server import DEFAULT_TIMEOUT_S, Client, Server, base_url, meet
from capacity.units import parse_count, parse_duration
from gateway.commands import experiment as shared
from gateway.commands.errors import fail
from gateway.commands.experiment import OUTPUT, TRAFFIC, switch
from gateway.commands.options import number, option
from gateway.listener import raise_open_file_limit

_SERVER, _RECORDS = "Server", "Records"
_SECRET_FLAGS = ("--api-key", "--header")
_HEADER = re.compile(r"([\w-]+): *([ -~]*)", re.ASCII)
_OWN_HEADERS = ("host", "content-length", "transfer-encoding")
_SCHEDULE_FLAGS = (
    "workload trace sample prompt_tokens output_tokens prefix_tokens rate rates sweep duration "
    "warm_up non_streaming"
)


def bench(
    url: Annotated[
        str | None, typer.Argument(help="Any OpenAI-compatible server.", metavar="URL")
    ] = None,
    model: Annotated[str | None, option(_SERVER, "Default: the first that it lists.")] = None,
    api_key: Annotated[
        str | None,
        typer.Option(envvar="WEIR_API_KEY", help="A bearer token.", rich_help_panel=_SERVER),
    ] = None,
    header: Annotated[list[str] | None, option(_SERVER, "'Name: value', on each request.")] = None,
    endpoint: Annotated[Endpoint | None, option(_SERVER, "Default: chat.")] = None,
    output_length: Annotated[
        OutputLength | None, option(_SERVER, "How answers are sized. Default: exact.")
    ] = None,
    metrics: Annotated[
        list[str] | None, option(_SERVER, "Each replica's URL, when URL is a gateway.")
    ] = None,
    timeout: Annotated[
        float | None, option(_SERVER, "For one request. Default: 10m.", parse_duration)
    ] = None,
    workload: shared.WorkloadFlag = None,
    trace: shared.TraceFlag = None,
    sample: shared.SampleFlag = False,
    prompt_tokens: shared.LengthFlag = None,
    output_tokens: shared.LengthFlag = None,
    prefix_tokens: shared.PrefixFlag = None,
    rate: Annotated[
        float | None,
        option(TRAFFIC, "Requests a second, or a sweep's start. Default: a trace's own.", number),
    ] = None,
    rates: Annotated[str | None, option(TRAFFIC, "Several, such as 4,8,12.")] = None,
    sweep: Annotated[bool, switch("--sweep", TRAFFIC, "Search for the SLO capacity.")] = False,
    max_rate: shared.MaxRateFlag = None,
    precision: shared.PrecisionFlag = None,
    duration: Annotated[
        float | None, option(TRAFFIC, "Scored. Default: 60s, or a whole trace.", parse_duration)
    ] = None,
    warm_up: shared.WarmUpFlag = None,
    cold: Annotated[bool, switch("--cold", TRAFFIC, "The warm-up caches no prefix.")] = False,
    non_streaming: Annotated[
        bool, switch("--non-streaming", TRAFFIC, "No request streams.")
    ] = False,
    seed: shared.SeedFlag = 1,
    ttft: shared.TtftFlag = None,
    tpot: shared.TpotFlag = None,
    itl: shared.ItlFlag = None,
    e2e: shared.E2eFlag = None,
    long_threshold: shared.ThresholdFlag = None,
    long_ttft: shared.LongTtftFlag = None,
    long_tpot: shared.LongTpotFlag = None,
    percentile: shared.PercentileFlag = None,
    save: Annotated[
        Path | None, option(_RECORDS, "A new file. Default: weir-bench-DATE-TIME.json.")
    ] = None,
    label: Annotated[
        list[str] | None, option(_RECORDS, "NAME=VALUE to record, such as gpu=H100.")
    ] = None,
    replay: Annotated[Path | None, option(_RECORDS, "Play this record again.")] = None,
    show: Annotated[Path | None, option(_RECORDS, "Report on this record; send nothing.")] = None,
    compare: Annotated[Path | None, option(_RECORDS, "An earlier record to compare with.")] = None,
    gpu_hour_price: Annotated[float | None, option(OUTPUT, "To cost an answer.", number)] = None,
    gpus: Annotated[int, option(OUTPUT, "GPUs under test, at that price.", parse_count)] = 1,
    html: shared.HtmlFlag = None,
    as_json: shared.JsonFlag = False,
) -> None:
    """Measure the rate that a server sustains within latency targets.

    weir bench http://127.0.0.1:8000 --workload chat --sweep --ttft 400ms --tpot 40ms
    """
    flags = dict(locals())
    stop = asyncio.Event()
    try:
        if bool(url) == bool(show):
            raise ValueError("give either a server's URL, or --show and a saved record")
        shared.check_writable("--html", html)
        earlier = load_record(path) if (path := compare or replay) else None
        record = load_record(show) if show else _measure(flags, stop)
        if record:
            blocks = list(presentation.blocks(record))
            summary = record.summary()
            if earlier:
                blocks += presentation.comparison(earlier, record)
                summary["compared_with"] = earlier.summary()
            shared.deliver("Weir benchmark", blocks, summary, flags)
    except ValueError as error:
        fail(error)
    if stop.is_set() or not record:
        shared.note("Interrupted." if record else "Interrupted before anything was measured.")
        raise typer.Exit(shared.INTERRUPTED)
    if not show and record.runs[-1].measurement.server_is_down:
        fail("Every request of the last run failed.")


def _measure(flags: dict[str, Any], stop: asyncio.Event) -> Record | None:
    replayed = load_record(flags["replay"]) if flags["replay"] else None
    client = _client(flags, replayed)
    started_at = datetime.now().astimezone()
    path = flags["save"] or _new_path(started_at)
    shared.check_writable("--save", path)
    if os.path.lexists(path):
        raise ValueError(f"{path} already exists; --save does not replace a file")
    price = flags["gpu_hour_price"]
    fields: dict[str, Any] = {
        "weir_version": importlib.metadata.version("weir-gateway"),
        "started_at": started_at.isoformat(timespec="seconds"),
        "command": ["weir", *without_secrets(sys.argv[1:])],
        "labels": _labels(flags["label"] or []),
        "cold": flags["cold"] or bool(replayed and replayed.cold),
        "targets": shared.targets_from(flags, replayed.targets if replayed else None),
        "price_per_hour": price * flags["gpus"] if price else None,
    }
    fields["source"], fields["seed"], plan_for = _planner(flags, replayed)

    async def play(server: Server) -> Record:
        shared.on_stop_signals(stop.set)
        record = Record(server=server, **fields)
        saved = False
        with shared.progress() as show:
            async for run in runs.play_all(client, record, plan_for(record), stop, show):
                done = run.measurement
                shared.note(f"{done.rate_rps:.4g} req/s: {presentation.verdict(done)}")
                saved = _try_to_save(record, path)
        if saved:
            shared.note(f"Saved in {path}")
        return record

    raise_open_file_limit()
    record = uvloop.run(play(uvloop.run(meet(client))))
    return record if record.runs else None


def _new_path(started_at: datetime) -> Path:
    suffixes = itertools.chain([""], (f"-{number}" for number in itertools.count(2)))
    paths = (Path(f"weir-bench-{started_at:%Y%m%d-%H%M%S}{suffix}.json") for suffix in suffixes)
    return next(path for path in paths if not os.path.lexists(path))


def _try_to_save(record: Record, path: Path) -> bool:
    try:
        save_record(record, path)
    except OSError as error:
        shared.note(f"Cannot save {path}: {error.strerror}")
        return False
    return True


def _planner(
    flags: dict[str, Any], replayed: Record | None
) -> tuple[str, int, Callable[[Record], runs.Plan]]:
    """The traffic's name and seed, and the runs to make."""
    if replayed:
        for name in _SCHEDULE_FLAGS.split():
            if flags[name] is not None and flags[name] is not False:
                flag = "--" + name.replace("_", "-")
                raise ValueError(f"--replay plays the record's own schedules, so drop {flag}")
        return replayed.source, replayed.seed, lambda _: runs.replaying(replayed)
    if flags["rates"] and (flags["rate"] or flags["sweep"]):
        raise ValueError("--rates goes with neither --rate nor --sweep")
    source = replace(shared.source_from(flags), streaming=not flags["non_streaming"])
    if flags["sweep"]:
        ladder = shared.ladder_from(flags, source)
        runs.at_rates(source, [ladder.start_rps])
        return source.name, source.seed, lambda record: runs.sweeping(source, ladder, record)
    if flags["max_rate"] or flags["precision"]:
        raise ValueError("--max-rate and --precision need --sweep")
    rates = [flags["rate"]] if flags["rate"] else _rates(flags["rates"])
    plan = runs.at_rates(source, rates)
    return source.name, source.seed, lambda _: plan


def _rates(text: str | None) -> list[float]:
    try:
        rates = sorted({float(part) for part in text.split(",")}) if text else []
    except ValueError:
        rates = [0]
    if not all(rate > 0 for rate in rates):
        raise ValueError("--rates must be numbers above zero, such as 4,8,12")
    return rates


def _client(flags: dict[str, Any], replayed: Record | None) -> Client:
    headers = {}
    for text in flags["header"] or []:
        found = _HEADER.fullmatch(text)
        if not found:
            raise ValueError("--header must look like 'Name: value', in ASCII on one line")
        if found[1].lower() in _OWN_HEADERS:
            raise ValueError(f"--header cannot set {found[1]}")
        headers[found[1].lower()] = found[2]
    before = replayed.server.wording if replayed else Client("")
    return Client(
        base_url(flags["url"]),
        flags["model"],
        flags["endpoint"] or before.endpoint,
        flags["output_length"] or before.output_length,
        shared.api_key_from(flags),
        headers,
        flags["timeout"] or DEFAULT_TIMEOUT_S,
        tuple(base_url(url) for each in flags["metrics"] or [] for url in each.split(",")),
    )


def _labels(given: list[str]) -> dict[str, str]:
    if not all("=" in text for text in given):
        raise ValueError("--label must look like gpu=H100")
    return dict(text.split("=", 1) for text in given)


def without_secrets(words: list[str]) -> list[str]:
    shown = []
    for before, word in itertools.pairwise(["", *words]):
        flag, equals, _ = word.partition("=")
        if before in _SECRET_FLAGS:
            word = "***"
        elif equals and flag in _SECRET_FLAGS:
            word = f"{flag}=***"
        shown.append(word.encode(errors="replace").decode())
    return shown
