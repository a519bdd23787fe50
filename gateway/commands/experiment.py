"""What `weir bench` and `weir tune` share: flags for traffic and targets, progress and output."""

import asyncio
import contextlib
import os
import signal
import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

import msgspec
import typer
from rich.console import Console
from rich.markup import escape

from admission.policy import Slo
from capacity.bench import source as sources
from capacity.bench.source import Source
from capacity.bench.sweep import DEFAULT_MAX_RATE_RPS, DEFAULT_PRECISION, LEAST_REQUESTS, Ladder
from capacity.bench.targets import Targets
from capacity.report import Block, html_report, print_report
from capacity.simulation import setting
from capacity.units import parse_count, parse_duration, parse_share, parse_tpot, parse_ttft
from capacity.workloads import WORKLOADS
from gateway.commands.options import number, option

TRAFFIC, TARGETS, OUTPUT = "Traffic", "Targets", "Output"
INTERRUPTED = 130
_LOG_INTERVAL_S = 10.0  # between lines of progress, when they do not go to a terminal
_START_RPS = 2.0
_PRECISIONS = (0.005, 1.0)


def switch(name: str, panel: str, text: str) -> Any:
    return typer.Option(name, help=text, rich_help_panel=panel)


WorkloadFlag = Annotated[
    str | None,
    option(TRAFFIC, f"{', '.join(WORKLOADS)}, or a mix: chat=7,agents=3. Default: mixed."),
]
TraceFlag = Annotated[
    Path | None, option(TRAFFIC, "A CSV or JSON-lines trace, or the gateway's recordings.")
]
SampleFlag = Annotated[
    bool, switch("--sample", TRAFFIC, "Draw the trace's lengths at Poisson times.")
]
LengthFlag = Annotated[int | None, option(TRAFFIC, "One length for every request.", parse_count)]
PrefixFlag = Annotated[
    int | None, option(TRAFFIC, "The part that all prompts share.", parse_count, least=0)
]
WarmUpFlag = Annotated[
    float | None, option(TRAFFIC, "Played first, unscored. Default: 15s.", parse_duration, least=0)
]
SeedFlag = Annotated[int, option(TRAFFIC, "The same seed gives the same schedule.")]
MaxRateFlag = Annotated[float | None, option(TRAFFIC, "A sweep's limit. Default: 1000.", number)]
PrecisionFlag = Annotated[float | None, option(TRAFFIC, "Of a sweep. Default: 5%.", parse_share)]
TtftFlag = Annotated[float | None, option(TARGETS, "Default: 400ms.", parse_ttft)]
TpotFlag = Annotated[float | None, option(TARGETS, "Default: 40ms.", parse_tpot)]
ItlFlag = Annotated[float | None, option(TARGETS, "An answer's longest token gap.", parse_ttft)]
E2eFlag = Annotated[float | None, option(TARGETS, "An answer's whole time.", parse_duration)]
ThresholdFlag = Annotated[
    int | None, option(TARGETS, "The shortest long prompt. Default: 4096.", parse_count)
]
LongTtftFlag = Annotated[float | None, option(TARGETS, "Default: 5s.", parse_ttft)]
LongTpotFlag = Annotated[float | None, option(TARGETS, "Default: --tpot.", parse_tpot)]
PercentileFlag = Annotated[
    float | None, option(TARGETS, "At which each target must hold. Default: 90.", number)
]
HtmlFlag = Annotated[Path | None, option(OUTPUT, "Write a report with charts.")]
JsonFlag = Annotated[bool, switch("--json", OUTPUT, "Print JSON.")]


def source_from(flags: dict[str, Any]) -> Source:
    """`flags` is a command's arguments, by name."""
    lengths = [flags[f"{name}_tokens"] for name in ("prompt", "output", "prefix")]
    if sum(map(bool, (flags["workload"], flags["trace"], any(lengths)))) > 1:
        raise ValueError("give only one of --workload, --trace and --prompt-tokens")
    if flags["sample"] and not flags["trace"]:
        raise ValueError("--sample needs a --trace to draw from")
    if any(lengths):
        if not all(lengths[:2]):
            raise ValueError("fixed lengths need both --prompt-tokens and --output-tokens")
        source = sources.from_lengths(lengths[0], lengths[1], lengths[2] or 0)
    elif flags["trace"]:
        source = sources.from_trace(flags["trace"], flags["sample"])
    else:
        source = sources.from_workloads(flags["workload"] or "mixed")
    return replace(
        source, duration_s=flags["duration"], warm_up_s=flags["warm_up"], seed=flags["seed"]
    )


def targets_from(flags: dict[str, Any], base: Targets | None = None) -> Targets:
    """A flag that was not given leaves what `base` has, or else the default."""
    if base is None:
        ttft_s = flags["ttft"] or setting.DEFAULT_TTFT_S
        short = Slo(ttft_s, setting.DEFAULT_TPOT_S)
        long = replace(short, ttft_s=max(ttft_s, setting.LONG_TTFT_S))
        # Prompts of one length are held to --ttft, however long they are.
        one_class = flags["prompt_tokens"] and not (flags["long_ttft"] or flags["long_tpot"])
        base = Targets(short, long, None if one_class else setting.LONG_PROMPT_TOKENS)
    if (flags["percentile"] or 100) > 100 or (flags["percentile"] or 100) < 1:
        raise ValueError("--percentile must be from 1 to 100, such as 90 or 99.9")
    itl_s = flags["itl"] or base.short.itl_s
    long_tpot_s = flags["long_tpot"] or flags["tpot"] or base.long.tpot_s
    return Targets(
        Slo(flags["ttft"] or base.short.ttft_s, flags["tpot"] or base.short.tpot_s, itl_s),
        Slo(flags["long_ttft"] or base.long.ttft_s, long_tpot_s, itl_s),
        flags["long_threshold"] or base.long_threshold,
        flags["e2e"] or base.e2e_s,
        flags["percentile"] or base.percentile,
    )


def ladder_from(flags: dict[str, Any], source: Source) -> Ladder:
    precision = flags["precision"] or DEFAULT_PRECISION
    if not _PRECISIONS[0] <= precision <= _PRECISIONS[1]:
        raise ValueError("--precision must be from 0.5% to 100%")
    most_rps = flags["max_rate"] or DEFAULT_MAX_RATE_RPS
    least_rps = float(f"{LEAST_REQUESTS / source.window_s:.2g}")
    start_rps = flags["rate"] or min(max(_START_RPS, least_rps), most_rps)
    if start_rps > most_rps:
        raise ValueError(f"--rate is above --max-rate, which is {most_rps:g}")
    return Ladder(start_rps, least_rps, most_rps, precision)


def api_key_from(flags: dict[str, Any]) -> str | None:
    key = (flags["api_key"] or "").strip()
    if not key.isascii() or not key.isprintable():
        raise ValueError("--api-key must be ASCII on one line")
    return key or None


def check_writable(flag: str, path: Path | None) -> None:
    """Before the run, so that a mistyped path does not cost its results."""
    if path is None:
        return
    if os.path.isdir(path):
        raise ValueError(f"{flag}: {path} is a directory")
    if not os.path.isdir(path.parent) or not os.access(path.parent, os.W_OK):
        raise ValueError(f"{flag}: cannot write in {path.parent}")


def on_stop_signals(call: Callable[[], object]) -> None:
    for signal_number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        # A run under nohup must outlive its terminal.
        if signal_number != signal.SIGHUP or signal.getsignal(signal_number) != signal.SIG_IGN:
            asyncio.get_running_loop().add_signal_handler(signal_number, call)


@contextlib.contextmanager
def progress() -> Iterator[Callable[[str], None]]:
    """A live line on a terminal, and otherwise a line now and then. Both go to stderr."""
    console = Console(stderr=True)
    next_line_at = time.monotonic() + _LOG_INTERVAL_S

    def show(text: str) -> None:
        nonlocal next_line_at
        status.update(escape(text))
        if not console.is_terminal and time.monotonic() >= next_line_at:
            next_line_at = time.monotonic() + _LOG_INTERVAL_S
            note(text)

    with console.status("Starting", refresh_per_second=4) as status:
        yield show


def note(text: str) -> None:
    typer.echo(text, err=True)


def deliver(title: str, blocks: list[Block], summary: object, flags: dict[str, Any]) -> None:
    """A file that cannot be written does not lose the printout, nor a closed pipe the file."""
    try:
        if flags["as_json"]:
            print(msgspec.json.format(msgspec.json.encode(summary)).decode())
        else:
            print_report(blocks)
    finally:
        if html := flags["html"]:
            try:
                html.write_text(html_report(title, blocks), "utf-8")
            except OSError as error:
                raise ValueError(f"--html: {html}: {error.strerror}") from None
