"""`weir plan`: the GPUs and replicas that a workload needs."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated

from admission.policy import Slo
from capacity.bench.targets import Targets
from capacity.headroom import Headroom
from capacity.plan.check import check_pool, checked_pool
from capacity.plan.deployment import (
    DEFAULT_GPU_MEMORY_UTILIZATION,
    Deployment,
    EngineOptions,
    Layout,
)
from capacity.plan.errors import PlanError
from capacity.plan.gpus import Gpu, find_gpu
from capacity.plan.load import DEFAULT_TOKEN_S, OfferedLoad, fixed_load, trace_load, workload_load
from capacity.plan.model_sources import load_model
from capacity.plan.pools import LongPoolOptions, recommend_pools, shared_pool
from capacity.plan.presentation import catalogue_blocks, estimated_blocks, measured_blocks
from capacity.plan.replay import default_lane, replay, replayed_pool, typical_lane
from capacity.plan.result import EstimatedPlan, MeasuredPlan, catalogue
from capacity.plan.search import Question, search
from capacity.simulation.setting import DEFAULT_TPOT_S, DEFAULT_TTFT_S
from capacity.traces import Trace, load_trace
from capacity.tune.reference import slowdown_for
from capacity.tune.simulated import SimulatedEngine
from capacity.units import parse_count, parse_share, parse_tpot, parse_ttft
from gateway.cli.commands.capacity_flags import (
    TraceFlags,
    first_given,
    note_trace,
    with_flag_groups,
)
from gateway.cli.commands.errors import fail
from gateway.cli.commands.experiment import OUTPUT, OutputFlags, check_new, progress, write
from gateway.cli.commands.options import number, option, switch, text_option

_HARDWARE, _LOAD, _TARGETS = "Model and GPU", "Load", "Targets and margins"
_ENGINE = "vLLM's settings"
_CONFIG_HEADER = "# A starting point from `weir plan`. Put in your own backends' addresses.\n"


@dataclass(frozen=True)
class _EstimateFlags:
    model: Annotated[
        str | None, text_option(_HARDWARE, "NAME", "A preset, a Hugging Face id or a config.json.")
    ] = None
    gpu: Annotated[str | None, text_option(_HARDWARE, "NAME", "Such as h100. See --list.")] = None
    weight_dtype: Annotated[
        str, text_option(_HARDWARE, "NAME", "bf16, fp8, int4 ...; auto is the checkpoint's.")
    ] = "auto"
    kv_cache_dtype: Annotated[str, text_option(_HARDWARE, "NAME", "auto, bf16 or fp8.")] = "auto"
    gpu_memory_gib: Annotated[float | None, option(_HARDWARE, "Usable memory.", number)] = None
    gpu_bandwidth_gb_s: Annotated[float | None, option(_HARDWARE, "Memory bandwidth.", number)] = (
        None
    )
    gpu_tflops: Annotated[float | None, option(_HARDWARE, "Dense 16-bit tensor rate.", number)] = (
        None
    )
    gpu_link_gb_s: Annotated[float | None, option(_HARDWARE, "Between GPUs, one way.", number)] = (
        None
    )

    def card(self) -> Gpu:
        figures = self.gpu_memory_gib, self.gpu_bandwidth_gb_s, self.gpu_tflops, self.gpu_link_gb_s
        return find_gpu(self.gpu, *figures)


@dataclass(frozen=True)
class _LoadFlags(TraceFlags):
    rate: Annotated[float | None, option(_LOAD, "Requests a second.", number)] = None
    prompt_tokens: Annotated[int | None, option(_LOAD, "Mean length.", parse_count)] = None
    output_tokens: Annotated[int | None, option(_LOAD, "Mean length.", parse_count)] = None
    prefix_tokens: Annotated[
        int | None, option(_LOAD, "The part that all prompts share.", parse_count, least=0)
    ] = None
    trace: Annotated[Path | None, text_option(_LOAD, "PATH", "Size for this trace's peak.")] = None
    workload: Annotated[
        str | None, text_option(_LOAD, "NAME", "As for `weir simulate`, such as mixed.")
    ] = None
    agents: Annotated[
        int | None, option(_LOAD, "At work at once, in place of --rate.", parse_count)
    ] = None

    def read_trace(self) -> Trace | None:
        options = self.trace_options(self.trace)
        if self.trace is None:
            return None
        trace = load_trace(self.trace, options)
        note_trace(trace.notes)
        return trace

    def load(self, trace: Trace | None, tpot_s: float | None) -> OfferedLoad:
        token_s = tpot_s or DEFAULT_TOKEN_S
        has_lengths = self.prompt_tokens or self.output_tokens or self.prefix_tokens
        if sum(map(bool, (self.workload, self.trace, has_lengths))) > 1:
            raise PlanError("give only one of --workload, --trace and --prompt-tokens")
        if trace:
            return trace_load(trace, self.rate, self.agents, token_s)
        if self.agents and has_lengths:
            raise PlanError("--agents needs the sessions of a --workload or a --trace")
        if self.agents or (self.rate and self.workload):
            return workload_load(self.workload or "sessions", self.rate, self.agents, token_s)
        if self.rate and self.prompt_tokens and self.output_tokens:
            prefix_tokens = self.prefix_tokens or 0
            return fixed_load(self.rate, self.prompt_tokens, self.output_tokens, prefix_tokens)
        raise PlanError(
            "give the load: --rate with --prompt-tokens and --output-tokens, "
            "--rate with --workload, --agents, or --trace"
        )


@dataclass(frozen=True)
class _LongPoolFlags:
    long_threshold: Annotated[
        int | None, option(_TARGETS, "The shortest long prompt.", parse_count)
    ] = None
    long_ttft: Annotated[float | None, option(_TARGETS, "For long prompts.", parse_ttft)] = None
    long_tpot: Annotated[float | None, option(_TARGETS, "For long prompts.", parse_tpot)] = None

    def options(self) -> LongPoolOptions:
        return LongPoolOptions(self.long_threshold, self.long_ttft, self.long_tpot)


@dataclass(frozen=True)
class _LayoutFlags:
    tp: Annotated[int | None, option(_ENGINE, "Only this tensor split.", parse_count)] = None
    pp: Annotated[int | None, option(_ENGINE, "Only this many stages.", parse_count)] = None
    ep: Annotated[int | None, option(_ENGINE, "Only this expert split.", parse_count)] = None
    max_num_seqs: Annotated[
        int | None, option(_ENGINE, "Default: vLLM's for the GPU.", parse_count)
    ] = None
    max_num_batched_tokens: Annotated[
        int | None, option(_ENGINE, "Default: vLLM's for the GPU.", parse_count)
    ] = None
    max_model_len: Annotated[
        int | None, option(_ENGINE, "Default: the longest request.", parse_count)
    ] = None
    gpu_memory_utilization: Annotated[
        float, option(_ENGINE, "The part of a GPU that vLLM takes.", parse_share)
    ] = DEFAULT_GPU_MEMORY_UTILIZATION

    def layout(self) -> Layout | None:
        if self.tp or self.pp or self.ep:
            return Layout(self.tp or 1, self.pp or 1, self.ep or 1)
        return None

    def options(self) -> EngineOptions:
        limits = self.max_num_seqs, self.max_num_batched_tokens, self.max_model_len
        return EngineOptions(*limits, self.gpu_memory_utilization)


@dataclass(frozen=True, kw_only=True)
class _PlanFlags:
    estimate: _EstimateFlags
    capacity: Annotated[
        float | None,
        option(_HARDWARE, "A replica's measured req/s, in place of an estimate.", number),
    ] = None
    load: _LoadFlags
    ttft: Annotated[float | None, option(_TARGETS, "Such as 400ms.", parse_ttft)] = None
    tpot: Annotated[float | None, option(_TARGETS, "Such as 40ms.", parse_tpot)] = None
    long_pool: _LongPoolFlags
    split: Annotated[
        bool, switch("--split", _TARGETS, "For a trace or agents, try a long pool too.")
    ] = False
    burst_margin: Annotated[
        float, option(_TARGETS, "Capacity kept free for bursts.", parse_share, least=0)
    ] = Headroom().burst_margin
    spare: Annotated[int, option(_TARGETS, "Replicas that may be down.", parse_count, least=0)] = (
        Headroom().spare
    )
    engine: _LayoutFlags
    simulate: Annotated[
        bool | None,
        switch("--simulate/--no-simulate", OUTPUT, "Size by simulation. Default: for a trace."),
    ] = None
    write_config: Annotated[
        Path | None, text_option(OUTPUT, "FILE", "Write a configuration to start from.")
    ] = None
    output: OutputFlags
    list_known: Annotated[bool, switch("--list", OUTPUT, "Show the presets and GPUs.")] = False

    @property
    def slo(self) -> Slo:
        return Slo(self.ttft, self.tpot)

    @property
    def headroom(self) -> Headroom:
        return Headroom(self.burst_margin, self.spare)

    def replays(self, load: OfferedLoad) -> bool:
        return load.timed and not self.load.rate and self.simulate is not False


@with_flag_groups
def plan(flags: _PlanFlags) -> None:
    """Work out the GPUs and replicas that a workload needs.

    weir plan --model llama-3.1-8b --gpu h100 --rate 15 --prompt-tokens 2048 --output-tokens 256
    """
    try:
        flags.output.check()
        if flags.list_known:
            flags.output.deliver("Weir's presets and GPUs", list(catalogue_blocks()), catalogue())
            return
        check_new("--write-config", flags.write_config)
        _deliver(_measured(flags.capacity, flags) if flags.capacity else _estimated(flags), flags)
    except ValueError as error:
        fail(error)


def _measured(capacity_rps: float, flags: _PlanFlags) -> MeasuredPlan:
    given = flags.load
    if given.agents or flags.split:
        flag = "--split" if flags.split else "--agents"
        raise PlanError(f"{flag} needs an estimate from --model, not --capacity")
    layout, options = flags.engine.layout() or Layout(), flags.engine.options()
    rate_rps, origin = given.rate, "as given"
    trace = None if rate_rps else given.read_trace()
    load = given.load(trace, flags.tpot) if trace else None
    if load:
        rate_rps, origin = load.rate_rps, load.origin
    if rate_rps is None:
        raise PlanError("give the load: --rate or --trace")
    plan = MeasuredPlan(capacity_rps, rate_rps, origin, flags.slo, flags.headroom, layout, options)
    if trace and load and flags.replays(load):
        return _replayed(plan, trace, load, flags)
    if unused := "--simulate" if flags.simulate else first_given(flags.long_pool):
        raise PlanError(f"with --capacity, {unused} needs a --trace at its own rate")
    return plan


def _replayed(
    plan: MeasuredPlan, trace: Trace, load: OfferedLoad, flags: _PlanFlags
) -> MeasuredPlan:
    """A capacity holds only for the targets that it was measured with: by default, `tune`'s."""
    slo = Slo(flags.ttft or DEFAULT_TTFT_S, flags.tpot or DEFAULT_TPOT_S)
    long = flags.long_pool.options().route(slo)
    plan = replace(plan, slo=slo, long_route=long)
    given, lanes = flags.estimate, plan.layout.lanes
    if given.model:
        model = load_model(given.model, given.weight_dtype, given.kv_cache_dtype, given.card())
        deployment = Deployment(model, given.card(), plan.layout, plan.options)
        if not deployment.holds(round(load.shape.context_tokens)):
            raise PlanError(
                f"{model.name} does not fit {plan.layout}; give the --tp that you measured"
            )
        settings, speed = typical_lane(deployment, load.sample.arrivals)
    else:
        settings, speed = default_lane(plan.options)
    engine = SimulatedEngine(settings, speed, Targets(slo, long.slo, long.min_prompt_tokens))
    with progress() as show:
        slowdown = slowdown_for(engine, trace, plan.capacity_rps / lanes, show)
        if slowdown is None:
            raise PlanError(
                f"no simulated replica keeps {plan.capacity_rps:g} req/s of this trace in target; "
                "give the --model, --gpu and limits that you measured, or --no-simulate"
            )
        lane = settings, speed.scaled(slowdown)
        return replace(plan, replay=replay(load, plan.outline, lane, lanes, plan.headroom, show))


def _estimated(flags: _PlanFlags) -> EstimatedPlan:
    given = flags.estimate
    if given.model is None:
        raise PlanError("give --model and --gpu, or a replica's measured --capacity")
    question = Question(
        gpu=given.card(),
        load=flags.load.load(flags.load.read_trace(), flags.tpot),
        headroom=flags.headroom,
        model=load_model(given.model, given.weight_dtype, given.kv_cache_dtype, given.card()),
        slo=flags.slo,
        options=flags.engine.options(),
        only=flags.engine.layout(),
    )
    load, long = question.load, flags.long_pool.options()
    if flags.simulate and load.closed_loop:
        raise PlanError("--simulate plays no sessions; try the pick with weir simulate --agents")
    if (flags.replays(load) or load.closed_loop) and not flags.split:
        answer, pools = shared_pool(question, long)
    else:
        answer = search(question)
        pools = recommend_pools(answer, long)
    if flags.replays(load):
        with progress() as show:
            sized = [replayed_pool(pool, show) for pool in pools]
        replays = {pool.name: found for pool, found in sized}
        return EstimatedPlan(answer, [pool for pool, _ in sized], replays=replays)
    if not flags.simulate:
        return EstimatedPlan(answer, pools)
    with progress() as show:
        checks = {pool.name: check_pool(pool, show) for pool in pools}
    return EstimatedPlan(answer, [checked_pool(pool, checks[pool.name]) for pool in pools], checks)


def _deliver(result: EstimatedPlan | MeasuredPlan, flags: _PlanFlags) -> None:
    blocks = (
        measured_blocks(result) if isinstance(result, MeasuredPlan) else estimated_blocks(result)
    )
    try:
        flags.output.deliver("Weir capacity plan", list(blocks), result.to_json())
    finally:
        if flags.write_config and result.holds:
            from gateway.config.writer import policy_to_yaml  # slow to import

            write(flags.write_config, _CONFIG_HEADER + policy_to_yaml(result.policy()))
    if not result.holds:
        fail("No layout meets the targets.")
