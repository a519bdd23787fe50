"""Flags that several capacity commands take, in groups. Each group knows what its flags mean."""

import functools
import inspect
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, fields, is_dataclass, replace
from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any

from admission.policy import LONG_PROMPT_TOKENS, Slo
from capacity.bench.bodies import Endpoint, OutputLength
from capacity.bench.server import BenchClient
from capacity.bench.sweep import DEFAULT_MAX_RATE_RPS, DEFAULT_PRECISION, LEAST_REQUESTS, Ladder
from capacity.bench.targets import Targets
from capacity.engine import EngineSettings
from capacity.plan.deployment import Deployment, EngineOptions, Layout
from capacity.plan.replay import typical_lane
from capacity.plan.simulated import simulated_deployment
from capacity.simulation import setting
from capacity.step_model import DEFAULT_HARDWARE, StepModel
from capacity.traces import TraceOptions
from capacity.traffic import DEFAULT_SEED, Source, from_lengths, from_trace, from_workloads
from capacity.units import (
    format_duration,
    parse_count,
    parse_duration,
    parse_share,
    parse_tpot,
    parse_ttft,
)
from capacity.workloads import DEFAULT_WORKLOAD, WORKLOADS
from gateway.cli.commands.experiment import note
from gateway.cli.commands.options import number, option, switch, text_option

SERVER, TRAFFIC, TARGETS, HARDWARE = "Server", "Traffic", "Targets", "Simulated hardware"
TRACE = "Reading a trace"
_START_RPS = 2.0
_LEAST_STRETCHED_RPS = 0.01
_LEAST_PRECISION = 0.005  # rates are rounded to four digits, and the rungs must stay apart
_WORKLOADS = f"{', '.join(WORKLOADS)}, or a mix: chat=7,agents=3. Default: {DEFAULT_WORKLOAD}."


def with_flag_groups(command: Callable[..., None]) -> Callable[..., None]:
    """Typer takes only flat parameters. This lets a command take a dataclass of them as one."""

    @functools.wraps(command)
    def flat_command(**values: object) -> None:
        _assembled(command, values)

    flags = list(_flattened(command))
    flat_command.__signature__ = inspect.Signature(flags)  # type: ignore[attr-defined]
    flat_command.__annotations__ = {flag.name: flag.annotation for flag in flags}
    return flat_command


def _flattened(owner: Any) -> Iterator[inspect.Parameter]:
    for parameter in inspect.signature(owner).parameters.values():
        if is_dataclass(parameter.annotation):
            yield from _flattened(parameter.annotation)
        else:
            yield parameter.replace(kind=parameter.KEYWORD_ONLY)


def _assembled(owner: Any, values: Mapping[str, object]) -> object:
    arguments = {}
    for name, parameter in inspect.signature(owner).parameters.items():
        is_group = is_dataclass(parameter.annotation)
        arguments[name] = _assembled(parameter.annotation, values) if is_group else values[name]
    return owner(**arguments)


def first_given(*groups: Any) -> str | None:
    """A flag of these groups that is not at its default, so that a mode can refuse it."""
    for group in groups:
        for field in fields(group):
            # The key may come from the environment, and then is there in every mode.
            if getattr(group, field.name) != field.default and field.name != "api_key":
                return "--" + field.name.rstrip("_").replace("_", "-")
    return None


def as_words(group: Any, names: Iterable[str]) -> list[str]:
    """These flags of a group, if they were given, as they would be typed."""
    words = []
    for name in names:
        flag, value = "--" + name.rstrip("_").replace("_", "-"), getattr(group, name)
        if value is True:
            words.append(flag)
        elif value is not None and value is not False:
            is_time = name.endswith(("ttft", "tpot", "busiest", "pause"))
            words += [flag, format_duration(value) if is_time else str(value)]
    return words


@dataclass(frozen=True)
class HardwareFlags:
    model: Annotated[
        str | None, text_option(HARDWARE, "NAME", "As for `weir plan`, with --gpu.")
    ] = None
    gpu: Annotated[str | None, text_option(HARDWARE, "NAME", f"Default: {DEFAULT_HARDWARE}.")] = (
        None
    )
    tp: Annotated[int | None, option(HARDWARE, "GPUs in each replica.", parse_count)] = None

    @property
    def name(self) -> str:
        if not self.model:
            return DEFAULT_HARDWARE
        tp = self.layout().tp
        return f"{self.model} on {tp} x {self.gpu}" if tp > 1 else f"{self.model} on {self.gpu}"

    def layout(self) -> Layout:
        deployment = self._deployment
        return deployment.layout if deployment else Layout()

    def replica(
        self, source: Source, options: EngineOptions | None = None
    ) -> tuple[EngineSettings, StepModel] | None:
        if self._deployment is None:
            return None
        sample = source.trace.schedule if source.trace else source.workload(10, 100, 0)
        turns = [turn for arrival in sample.arrivals for turn in arrival.every_turn()]
        return typical_lane(replace(self._deployment, options=options or EngineOptions()), turns)

    @functools.cached_property
    def _deployment(self) -> Deployment | None:
        if self.model and self.gpu:
            return simulated_deployment(self.model, self.gpu, self.tp)
        if first_given(self):
            raise ValueError("--model and --gpu go together, and --tp needs both")
        return None


@dataclass(frozen=True)
class RequestFlags:
    api_key: Annotated[
        str | None, text_option(SERVER, "KEY", "A bearer token.", envvar="WEIR_API_KEY")
    ] = None
    endpoint: Annotated[Endpoint | None, text_option(SERVER, None, "Default: chat.")] = None
    output_length: Annotated[
        OutputLength | None,
        text_option(
            SERVER, None, "How answers are sized. Default: exact, but bench hides it if it can."
        ),
    ] = None

    def applied_to(self, client: BenchClient) -> BenchClient:
        key = (self.api_key or "").strip()
        if not key.isascii() or not key.isprintable():
            raise ValueError("--api-key must be ASCII on one line")
        return replace(
            client,
            api_key=key or None,
            endpoint=self.endpoint or client.endpoint,
            output_length=self.output_length or client.output_length,
        )


def note_trace(notes: Iterable[str]) -> None:
    for text in notes:
        note(f"Trace: {text}")


class _TimeUnit(StrEnum):
    NS, US, MS, S, MIN, H, D = "ns", "us", "ms", "s", "min", "h", "d"


@dataclass(frozen=True)
class TraceFlags:
    from_: Annotated[
        str | None, text_option(TRACE, "TIME", "Such as 90m, or 2024-05-14T10:00.", "--from")
    ] = None
    to: Annotated[str | None, text_option(TRACE, "TIME", "The end of the part taken.")] = None
    busiest: Annotated[
        float | None, option(TRACE, "Take the busiest part of this length.", parse_duration)
    ] = None
    time_unit: Annotated[
        _TimeUnit | None, text_option(TRACE, None, "Of times that are bare numbers.")
    ] = None
    block_tokens: Annotated[
        int | None, option(TRACE, "Under each of hash_ids. Default: inferred.", parse_count)
    ] = None
    scale_prompts: Annotated[
        float | None, option(TRACE, "Shrink them to this, for a small cache.", parse_share)
    ] = None
    max_pause: Annotated[
        float | None, option(TRACE, "Between a session's turns.", parse_duration, least=0)
    ] = None
    open_loop: Annotated[
        bool, switch("--open-loop", TRACE, "Send each turn at its recorded time.")
    ] = False

    def trace_options(self, trace: Path | None) -> TraceOptions:
        own = TraceFlags(**{field.name: getattr(self, field.name) for field in fields(TraceFlags)})
        if trace is None and (flag := first_given(own)):
            raise ValueError(f"{flag} needs a --trace")
        return TraceOptions(
            time_unit=self.time_unit,
            block_tokens=self.block_tokens,
            start=self.from_,
            end=self.to,
            busiest_s=self.busiest,
            open_loop=self.open_loop,
            max_pause_s=self.max_pause,
            prompt_scale=self.scale_prompts,
        )


@dataclass(frozen=True)
class TrafficFlags(TraceFlags):
    """A command whose defaults differ declares those flags again, with its own help."""

    workload: Annotated[str | None, text_option(TRAFFIC, "NAME", _WORKLOADS)] = None
    trace: Annotated[
        Path | None, text_option(TRAFFIC, "PATH", "A trace, log, report or recordings.")
    ] = None
    sample: Annotated[
        bool, switch("--sample", TRAFFIC, "Draw the trace's lengths at Poisson times.")
    ] = False
    prompt_tokens: Annotated[
        int | None, option(TRAFFIC, "One length for every prompt.", parse_count)
    ] = None
    output_tokens: Annotated[
        int | None, option(TRAFFIC, "One length for every answer.", parse_count)
    ] = None
    prefix_tokens: Annotated[
        int | None, option(TRAFFIC, "The part that all prompts share.", parse_count, least=0)
    ] = None
    non_streaming: Annotated[bool, switch("--non-streaming", TRAFFIC, "No request streams.")] = (
        False
    )
    rate: Annotated[
        float | None,
        option(TRAFFIC, "Requests a second, or a sweep's start. Default: a trace's own.", number),
    ] = None
    duration: Annotated[
        float | None, option(TRAFFIC, "Scored. Default: 60s, or a whole trace.", parse_duration)
    ] = None
    warm_up: Annotated[
        float | None,
        option(TRAFFIC, "Played first, unscored. Default: 15s.", parse_duration, least=0),
    ] = None
    seed: Annotated[int, text_option(TRAFFIC, "N", "The same seed gives the same traffic.")] = (
        DEFAULT_SEED
    )

    def source(self) -> Source:
        return replace(
            self._origin(),
            duration_s=self.duration,
            warm_up_s=self.warm_up,
            seed=self.seed,
            streaming=not self.non_streaming,
        )

    @property
    def _default_workload(self) -> str:
        return DEFAULT_WORKLOAD

    def _origin(self) -> Source:
        has_lengths = self.prompt_tokens or self.output_tokens or self.prefix_tokens
        if sum(map(bool, (self.workload, self.trace, has_lengths))) > 1:
            raise ValueError("give only one of --workload, --trace and --prompt-tokens")
        options = self.trace_options(self.trace)
        if self.trace:
            source = from_trace(self.trace, self.sample, options)
            note_trace(source.notes)
            return source
        if self.sample:
            raise ValueError("--sample needs a --trace to draw from")
        if not has_lengths:
            return from_workloads(self.workload or self._default_workload)
        if not (self.prompt_tokens and self.output_tokens):
            raise ValueError("fixed lengths need both --prompt-tokens and --output-tokens")
        return from_lengths(self.prompt_tokens, self.output_tokens, self.prefix_tokens or 0)


@dataclass(frozen=True)
class AgentTrafficFlags(TrafficFlags):
    """For the commands that can play a load which is not a rate."""

    agents: Annotated[
        int | None, option(TRAFFIC, "So many play sessions, one after another.", parse_count)
    ] = None

    def source(self) -> Source:
        return replace(super().source(), agents=self.agents)

    @property
    def _default_workload(self) -> str:
        return "sessions" if self.agents else DEFAULT_WORKLOAD


@dataclass(frozen=True)
class SweepFlags:
    max_rate: Annotated[
        float | None, option(TRAFFIC, "A sweep's limit. Default: 1000.", number)
    ] = None
    precision: Annotated[float | None, option(TRAFFIC, "Of a sweep. Default: 5%.", parse_share)] = (
        None
    )

    def ladder(self, source: Source, start_rps: float | None) -> Ladder:
        precision = self.precision or DEFAULT_PRECISION
        if precision < _LEAST_PRECISION:
            raise ValueError("--precision must be from 0.5% to 100%")
        most_rps = self.max_rate or DEFAULT_MAX_RATE_RPS
        least_rps = float(f"{LEAST_REQUESTS / source.window_s:.2g}")
        if source.least_requests:
            least_rps = min(least_rps, _LEAST_STRETCHED_RPS)
        start_rps = start_rps or min(max(_START_RPS, least_rps), most_rps)
        if start_rps > most_rps:
            raise ValueError(f"--rate is above --max-rate, which is {most_rps:g}")
        source.at(start_rps).check_not_empty()
        return Ladder(start_rps, least_rps, most_rps, precision)


@dataclass(frozen=True)
class TargetFlags:
    ttft: Annotated[float | None, option(TARGETS, "Default: 400ms.", parse_ttft)] = None
    tpot: Annotated[float | None, option(TARGETS, "Default: 40ms.", parse_tpot)] = None
    itl: Annotated[float | None, option(TARGETS, "An answer's longest token gap.", parse_tpot)] = (
        None
    )
    e2e: Annotated[float | None, option(TARGETS, "An answer's whole time.", parse_duration)] = None
    long_threshold: Annotated[
        int | None, option(TARGETS, "The shortest long prompt. Default: 4096.", parse_count)
    ] = None
    long_ttft: Annotated[float | None, option(TARGETS, "Default: 5s.", parse_ttft)] = None
    long_tpot: Annotated[float | None, option(TARGETS, "Default: --tpot.", parse_tpot)] = None
    percentile: Annotated[
        float | None, option(TARGETS, "At which each target must hold. Default: 90.", number)
    ] = None

    def targets(self, traffic: TrafficFlags) -> Targets:
        ttft_s = self.ttft or setting.DEFAULT_TTFT_S
        short = Slo(ttft_s, setting.DEFAULT_TPOT_S)
        long = replace(short, ttft_s=max(ttft_s, setting.LONG_TTFT_S))
        # Prompts of one length are held to --ttft, however long they are.
        one_class = traffic.prompt_tokens and not (self.long_ttft or self.long_tpot)
        threshold = None if one_class else LONG_PROMPT_TOKENS
        return self.applied_to(Targets(short, long, threshold))

    def applied_to(self, base: Targets) -> Targets:
        percentile = self.percentile or base.percentile
        if not 1 <= percentile <= 100:
            raise ValueError("--percentile must be from 1 to 100, such as 90 or 99.9")
        itl_s = self.itl or base.short.itl_s
        long_tpot_s = self.long_tpot or self.tpot or base.long.tpot_s
        return Targets(
            Slo(self.ttft or base.short.ttft_s, self.tpot or base.short.tpot_s, itl_s),
            Slo(self.long_ttft or base.long.ttft_s, long_tpot_s, itl_s),
            self.long_threshold or base.long_threshold,
            self.e2e or base.e2e_s,
            percentile,
        )
