"""`weir plan`: the GPUs and replicas that a workload needs."""

import json
from pathlib import Path
from typing import Annotated

import typer
from rich.console import Console

from admission.policy import Slo
from capacity.headroom import Headroom
from capacity.plan.check import check_pool
from capacity.plan.deployment import DEFAULT_GPU_MEMORY_UTILIZATION, EngineOptions, Layout
from capacity.plan.errors import PlanError
from capacity.plan.gpus import find_gpu
from capacity.plan.load import Load, fixed_load, trace_load, workload_load
from capacity.plan.model_sources import load_model
from capacity.plan.pools import LongPoolOptions, recommend_pools
from capacity.plan.presentation import catalogue_blocks, estimated_blocks, measured_blocks
from capacity.plan.result import EstimatedPlan, MeasuredPlan
from capacity.plan.search import Question, search
from capacity.report import html_report, print_report
from capacity.traces import load_trace
from capacity.units import parse_count, parse_share, parse_tpot, parse_ttft
from gateway.commands.errors import fail
from gateway.commands.options import number, option

_CONFIG_HEADER = "# A starting point from `weir plan`. Put in your own backends' addresses.\n"


_HARDWARE, _LOAD, _TARGETS = "Model and GPU", "Load", "Targets and margins"
_ENGINE, _OUTPUT = "vLLM's settings", "Output"


def plan(
    model: Annotated[
        str | None, option(_HARDWARE, "A preset, a Hugging Face id or a config.json.")
    ] = None,
    gpu: Annotated[str | None, option(_HARDWARE, "Such as h100. See --list.")] = None,
    weight_dtype: Annotated[
        str, option(_HARDWARE, "bf16, fp8, int8, int4, fp4 ...; auto is the checkpoint's.")
    ] = "auto",
    kv_cache_dtype: Annotated[str, option(_HARDWARE, "auto, bf16 or fp8.")] = "auto",
    gpu_memory_gib: Annotated[float | None, option(_HARDWARE, "Usable memory.", number)] = None,
    gpu_bandwidth_gb_s: Annotated[
        float | None, option(_HARDWARE, "Memory bandwidth.", number)
    ] = None,
    gpu_tflops: Annotated[
        float | None, option(_HARDWARE, "Dense 16-bit tensor rate.", number)
    ] = None,
    gpu_link_gb_s: Annotated[
        float | None, option(_HARDWARE, "Between GPUs, one way.", number)
    ] = None,
    capacity: Annotated[
        float | None,
        option(_HARDWARE, "A replica's measured req/s, in place of an estimate.", number),
    ] = None,
    rate: Annotated[float | None, option(_LOAD, "Requests a second.", number)] = None,
    prompt_tokens: Annotated[int | None, option(_LOAD, "Mean length.", parse_count)] = None,
    output_tokens: Annotated[int | None, option(_LOAD, "Mean length.", parse_count)] = None,
    prefix_tokens: Annotated[
        int | None, option(_LOAD, "The part that all prompts share.", parse_count, least=0)
    ] = None,
    trace: Annotated[Path | None, option(_LOAD, "Size for this trace's busiest minute.")] = None,
    workload: Annotated[str | None, option(_LOAD, "A built-in one, such as mixed.")] = None,
    ttft: Annotated[float | None, option(_TARGETS, "Such as 400ms.", parse_ttft)] = None,
    tpot: Annotated[float | None, option(_TARGETS, "Such as 40ms.", parse_tpot)] = None,
    long_threshold: Annotated[
        int | None, option(_TARGETS, "The shortest prompt of the long pool.", parse_count)
    ] = None,
    long_ttft: Annotated[float | None, option(_TARGETS, "For the long pool.", parse_ttft)] = None,
    long_tpot: Annotated[float | None, option(_TARGETS, "For the long pool.", parse_tpot)] = None,
    burst_margin: Annotated[
        float, option(_TARGETS, "Capacity kept free for bursts.", parse_share, least=0)
    ] = Headroom().burst_margin,
    spare: Annotated[
        int, option(_TARGETS, "Replicas that may be down.", parse_count, least=0)
    ] = Headroom().spare,
    tp: Annotated[int | None, option(_ENGINE, "Only this tensor split.", parse_count)] = None,
    pp: Annotated[int | None, option(_ENGINE, "Only this many stages.", parse_count)] = None,
    ep: Annotated[int | None, option(_ENGINE, "Only this expert split.", parse_count)] = None,
    max_num_seqs: Annotated[
        int | None, option(_ENGINE, "Default: vLLM's for the GPU.", parse_count)
    ] = None,
    max_num_batched_tokens: Annotated[
        int | None, option(_ENGINE, "Default: vLLM's for the GPU.", parse_count)
    ] = None,
    max_model_len: Annotated[
        int | None, option(_ENGINE, "Default: the longest request.", parse_count)
    ] = None,
    gpu_memory_utilization: Annotated[
        float, option(_ENGINE, "The part of a GPU that vLLM takes.", parse_share)
    ] = DEFAULT_GPU_MEMORY_UTILIZATION,
    simulate: Annotated[
        bool,
        typer.Option("--simulate", help="Check the pick under bursts.", rich_help_panel=_OUTPUT),
    ] = False,
    write_config: Annotated[
        Path | None, option(_OUTPUT, "Write a starting configuration to this new file.")
    ] = None,
    html: Annotated[Path | None, option(_OUTPUT, "Write a report with charts.")] = None,
    as_json: Annotated[
        bool, typer.Option("--json", help="Print JSON.", rich_help_panel=_OUTPUT)
    ] = False,
    list_known: Annotated[
        bool, typer.Option("--list", help="Show the presets and GPUs.", rich_help_panel=_OUTPUT)
    ] = False,
) -> None:
    """Work out the GPUs and replicas that a workload needs.

    weir plan --model llama-3.1-8b --gpu h100 --rate 15 --prompt-tokens 2048 --output-tokens 256
    """
    if list_known:
        print_report(catalogue_blocks())
        return
    if write_config and write_config.exists():
        fail(f"{write_config} already exists; --write-config does not replace a file")
    slo = Slo(ttft, tpot)
    layout = Layout(tp or 1, pp or 1, ep or 1)
    engine = EngineOptions(
        max_num_seqs, max_num_batched_tokens, max_model_len, gpu_memory_utilization
    )
    lengths = prompt_tokens, output_tokens, prefix_tokens
    result: EstimatedPlan | MeasuredPlan
    try:
        headroom = Headroom(burst_margin, spare)
        if capacity is not None:
            if simulate:
                raise PlanError("--simulate needs an estimate from --model, not --capacity")
            rate_rps, origin = _rate_alone(rate, trace)
            result = MeasuredPlan(capacity, rate_rps, origin, slo, headroom, layout, engine)
        elif model is None:
            raise PlanError("give --model and --gpu, or a replica's measured --capacity")
        else:
            question = Question(
                gpu=find_gpu(gpu, gpu_memory_gib, gpu_bandwidth_gb_s, gpu_tflops, gpu_link_gb_s),
                load=_load(rate, trace, workload, *lengths),
                model=load_model(model, weight_dtype, kv_cache_dtype),
                slo=slo,
                headroom=headroom,
                options=engine,
                only=layout if tp or pp or ep else None,
            )
            long_pool = LongPoolOptions(long_threshold, long_ttft, long_tpot)
            result = _estimate(question, long_pool, simulate)
        _deliver(result, as_json, html, write_config)
    except ValueError as error:
        fail(error)


def _rate_alone(rate: float | None, trace: Path | None) -> tuple[float, str]:
    if rate is not None:
        return rate, "as given"
    if trace is None:
        raise PlanError("give the load: --rate or --trace")
    load = trace_load(load_trace(trace))
    return load.rate_rps, load.origin


def _load(
    rate: float | None,
    trace: Path | None,
    workload: str | None,
    prompt_tokens: int | None,
    output_tokens: int | None,
    prefix_tokens: int | None,
) -> Load:
    if sum(map(bool, (trace, workload, prompt_tokens or output_tokens or prefix_tokens))) > 1:
        raise PlanError("lengths come from one of --trace, --workload and the --*-tokens flags")
    if trace:
        return trace_load(load_trace(trace), rate)
    if rate and workload:
        return workload_load(workload, rate)
    if rate and prompt_tokens and output_tokens:
        return fixed_load(rate, prompt_tokens, output_tokens, prefix_tokens or 0)
    raise PlanError(
        "give the load: --rate with --prompt-tokens and --output-tokens, "
        "--rate with --workload, or --trace"
    )


def _estimate(question: Question, long_pool: LongPoolOptions, simulate: bool) -> EstimatedPlan:
    answer = search(question)
    pools = recommend_pools(answer, long_pool)
    if not simulate:
        return EstimatedPlan(answer, pools)
    with Console(stderr=True).status("Simulating") as status:
        checks = {pool.name: check_pool(pool, status.update) for pool in pools}
    return EstimatedPlan(answer, pools, checks)


def _deliver(
    result: EstimatedPlan | MeasuredPlan, as_json: bool, html: Path | None, config: Path | None
) -> None:
    if isinstance(result, MeasuredPlan):
        blocks, solved = list(measured_blocks(result)), True
    else:
        blocks, solved = list(estimated_blocks(result)), bool(result.pools)
    # A file that cannot be written does not lose the printed answer, nor a closed pipe the files.
    try:
        if as_json:
            print(json.dumps(result.to_json(), indent=2))
        else:
            print_report(blocks)
    finally:
        if html:
            _write(html, html_report("Weir capacity plan", blocks))
        if config and solved:
            from gateway.config.writer import policy_to_yaml  # slow to import

            _write(config, _CONFIG_HEADER + policy_to_yaml(result.policy()))
    if not solved:
        fail("No layout meets the targets.")


def _write(path: Path, text: str) -> None:
    try:
        path.write_text(text, encoding="utf-8")
    except OSError as error:
        fail(f"cannot write {path}: {error.strerror}")
    typer.echo(f"Wrote {path}", err=True)
