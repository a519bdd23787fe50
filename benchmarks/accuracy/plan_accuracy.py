"""How close `weir plan` comes to vLLM measured on real GPUs.

    python -m benchmarks plan-accuracy gpu-latency.csv kv-cache-sizes.csv [--fit]

docs/models.md describes the two files. `--fit` derives the constants of capacity/plan/speed.py
afresh, from the groups marked "fitted" alone, and reports with those.

Capacity is estimated at each run's measured TPOT, for runs above half of their sweep's top rate.
TPOT is estimated at the measured batch, for every run.

The runs of the two small FP8 models state neither KV precision nor cache hits. With 16-bit KV and
no cached prompt, some would need more than the GPU's data sheet allows. `--quantised-kv fp8` and
`--quantised-cached 0.75` try that other reading.
"""

import argparse
import csv
import re
import statistics
import sys
from collections import defaultdict
from dataclasses import astuple, dataclass
from pathlib import Path

import numpy as np

from admission.policy import Slo
from capacity.plan.deployment import Deployment, EngineOptions, Layout
from capacity.plan.gpus import GIB, find_gpu
from capacity.plan.model import Model
from capacity.plan.model_sources import load_model, presets
from capacity.plan.shape import Shape
from capacity.plan.speed import CALIBRATION, SpeedCalibration, kv_bytes_read
from capacity.plan.steady_state import SteadyState

Row = dict[str, str]

FITTED_SWEEPS = ("sweep-i1024-o64", "sweep-i256-o256", "sweep-i4096-o256", "sweep-i64-o1024")
# The fit starts from these round figures and is drawn gently towards them.
PRIOR = SpeedCalibration(0.7, 0.9, 0.7, 1e-3, 50e-6, 5e-6, 5e-6, 10e-6)
PRIOR_WEIGHT = 0.1
# Kimi-Dev-72B is a fine-tune of Qwen2.5-72B.
PRESET_OF = {"kimi-dev-72b": "qwen2.5-72b"}


@dataclass(frozen=True)
class Run:
    group: str
    fitted: bool
    deployment: Deployment
    shape: Shape
    rate_rps: float
    tpot_s: float
    loaded: bool  # above half of the highest rate in its sweep

    def capacity_error(self, calibration: SpeedCalibration) -> float:
        state = SteadyState(self.deployment, self.shape, calibration)
        return state.capacity(Slo(tpot_s=self.tpot_s)).rate_rps / self.rate_rps - 1

    def tpot_error(self, calibration: SpeedCalibration) -> float:
        """At the measured number of decoding sequences."""
        state = SteadyState(self.deployment, self.shape, calibration)
        sequences = self.rate_rps * self.shape.output_tokens * self.tpot_s
        return state.at_sequences(sequences).tpot_s / self.tpot_s - 1

    def data_sheet_share(self) -> float:
        """The least part of a perfect GPU's time that this run would take. Over 1 cannot be.

        Attention reads the KV cache, and in between the layers read weights or multiply.
        """
        deployment, shape = self.deployment, self.shape
        model, gpu, tp = deployment.model, deployment.gpu, deployment.layout.tp
        bytes_per_s = gpu.bandwidth_gb_s * 1e9
        tokens_per_s = self.rate_rps * shape.output_tokens
        kv = tokens_per_s * kv_bytes_read(deployment, shape.context_tokens) / bytes_per_s
        read = [*model.layer_weights.items(), (model.head.storage, model.head.weights)]
        read_bytes = sum(count * kept.precision.stored_bytes for kept, count in read)
        weights = read_bytes / tp / self.tpot_s / bytes_per_s
        flops = self.rate_rps * shape.uncached_tokens * 2 * model.layer_weights.total() / tp
        prefill = flops / (gpu.tflops * 1e12 * 16 / model.precision.math_bits)
        return kv + max(weights, prefill)


def preset_for(hub_id: str) -> str | None:
    name = hub_id.lower()
    known = [preset for preset in (*presets(), *PRESET_OF) if preset in name]
    return PRESET_OF.get(known[0], known[0]) if known else None


def measured_rate_rps(row: Row) -> float:
    if row["achieved_rps"]:
        return float(row["achieved_rps"])
    answer_ms = float(row["tpot_mean_ms"]) * (float(row["out_mean"]) - 1)
    return 1000 * int(row["concurrency_limit"]) / (float(row["ttft_mean_ms"]) + answer_ms)


def group_of(row: Row, model: Model) -> tuple[str, bool]:
    parallel = "one GPU" if row["tp"] == "1" else "TP 2-8"
    group = f"{model.name} {model.precision.name} {row['gpu']} {parallel}"
    if row["source"] == "inferno_llama8b":
        return group, row["run"] in FITTED_SWEEPS
    return group, model.name == "qwen3-32b" and not row["precision"] and row["out_mean"] != "512"


def read_runs(path: Path, quantised_kv: str, quantised_cached: float) -> list[Run]:
    sweeps: dict[tuple[str, ...], list[Row]] = defaultdict(list)
    for row in read_rows(path):
        if row["source"] != "inferno_llama8b":
            columns = ("model", "gpu", "tp", "precision", "in_mean", "out_mean")
            sweeps[tuple(row[column] for column in columns)].append(row)
        elif row["load"] != "closed_loop":
            sweeps[(row["run"],)].append(row)
    runs = []
    for rows in sweeps.values():
        highest_rps = max(measured_rate_rps(row) for row in rows)
        # A saturation run's queue grows without end, so it has a rate but no steady TPOT.
        runs += [
            to_run(row, highest_rps, quantised_kv, quantised_cached)
            for row in rows
            if row["load"] != "saturation"
        ]
    return runs


def to_run(row: Row, highest_rps: float, quantised_kv: str, quantised_cached: float) -> Run:
    """With the planner's defaults: the rows state neither engine flags nor KV precision."""
    dtypes = (row["precision"], quantised_kv) if row["precision"] else ()
    model = load_model(preset_for(row["model"]) or row["model"], *dtypes)
    group, fitted = group_of(row, model)
    rate_rps, prompt_tokens = measured_rate_rps(row), float(row["in_mean"])
    cached_tokens = quantised_cached * prompt_tokens if row["precision"] else 0
    return Run(
        group=group,
        fitted=fitted,
        deployment=Deployment(model, find_gpu(row["gpu"]), Layout(tp=int(row["tp"]))),
        shape=Shape.fixed(prompt_tokens, float(row["out_mean"]), cached_tokens),
        rate_rps=rate_rps,
        tpot_s=float(row["tpot_mean_ms"]) / 1000,
        loaded=rate_rps > highest_rps / 2,
    )


def read_rows(path: Path) -> list[Row]:
    with path.open(newline="") as file:
        return list(csv.DictReader(file))


def fit(runs: list[Run]) -> SpeedCalibration:
    """Gauss-Newton on the constants' logarithms, for the least squared error in log TPOT."""
    prior = np.log(astuple(PRIOR))

    def residuals(logs: np.ndarray) -> np.ndarray:
        calibration = SpeedCalibration(*np.exp(logs).tolist())
        errors = np.log1p([run.tpot_error(calibration) for run in runs])
        return np.concatenate([errors, PRIOR_WEIGHT * (logs - prior)])

    logs, nudge = prior, 1e-4
    for _ in range(12):
        here = residuals(logs)
        slopes = [(residuals(logs + nudge * axis) - here) / nudge for axis in np.eye(len(logs))]
        logs = logs - np.linalg.lstsq(np.array(slopes).T, here, rcond=None)[0]
    return SpeedCalibration(*(float(f"{value:.3g}") for value in np.exp(logs)))


def mean_size(errors: list[float]) -> float:
    return statistics.fmean(abs(error) for error in errors)


def report_speed(runs: list[Run], calibration: SpeedCalibration) -> bool:
    groups: dict[str, list[Run]] = defaultdict(list)
    for run in runs:
        groups[f"{run.group}, {'fitted' if run.fitted else 'held out'}"].append(run)
    groups = dict(sorted(groups.items()))
    small = [run for run in runs if run.group == "llama-3.1-8b bf16 H100 one GPU"]
    parallel = [run for run in runs if run.deployment.layout.tp > 1]
    groups["ALL llama-3.1-8b bf16 (target 12%)"] = small
    groups["ALL tensor-parallel (aim 20%)"] = parallel
    groups["ALL tensor-parallel, held out"] = [run for run in parallel if not run.fitted]

    print("Capacity at the measured TPOT, above half of a sweep's top rate; TPOT on every row")
    print(
        f"{'':46}{'rows':>6}{'capacity':>10}{'bias':>7}{'worst':>7}{'rows':>8}{'TPOT':>7}", end=""
    )
    print("  most of the data sheet, and rows over it")
    for name, members in groups.items():
        capacity = [run.capacity_error(calibration) for run in members if run.loaded]
        tpot = [run.tpot_error(calibration) for run in members]
        shares = [run.data_sheet_share() for run in members]
        print(
            f"{name:46}{len(capacity):6}{mean_size(capacity):10.1%}"
            f"{statistics.fmean(capacity):+7.0%}{max(capacity, key=abs):+7.0%}"
            f"{len(tpot):8}{mean_size(tpot):7.1%}"
            f"{max(shares):8.0%}{sum(share > 1 for share in shares):4}"
        )
    return mean_size([run.capacity_error(calibration) for run in small if run.loaded]) <= 0.12


def weight_dtype(row: Row) -> str:
    if named := re.search(r"fp8|w8a8|w4a16", row["model"] + row["quantization"]):
        return named[0]
    return row["dtype"].removeprefix("torch.")


def report_memory(rows: list[Row]) -> bool:
    print("\nKV cache size (target for dense models: within 5%, or 1 GiB on each GPU)")
    verdicts = []
    for row in rows:
        preset = preset_for(row["model"])
        if preset is None:
            print(f"{row['model']:62} skipped: no preset")
            continue
        deployment = Deployment(
            load_model(preset, weight_dtype(row), row["kv_cache_dtype"]),
            find_gpu(row["gpu"]),
            Layout(tp=int(row["tp"]), pp=int(row["pp"])),
            EngineOptions(gpu_memory_utilization=float(row["gpu_memory_utilization"])),
        )
        error = deployment.kv_tokens(1) / int(row["kv_cache_tokens"]) - 1
        error_gib = deployment.kv_bytes / GIB * error / (1 + error)
        within = abs(error) <= 0.05 or abs(error_gib) <= 1
        if deployment.model.experts is None:
            verdicts.append(within)
        print(
            f"{row['model']:62}{deployment.layout!s:>6}{error:+8.1%}{error_gib:+7.2f} GiB"
            f"{'' if within else '  MISSED'}"
        )
    print(f"Dense models: {sum(verdicts)} of {len(verdicts)} within the target")
    return all(verdicts)


def main() -> None:
    parser = argparse.ArgumentParser(description="Compare `weir plan` with real GPUs.")
    parser.add_argument("latency", type=Path)
    parser.add_argument("kv_sizes", type=Path)
    parser.add_argument("--fit", action="store_true")
    parser.add_argument("--quantised-kv", default="auto", help="the KV dtype of quantised models")
    parser.add_argument("--quantised-cached", type=float, default=0, help="their prompts' share")
    arguments = parser.parse_args()
    runs = read_runs(arguments.latency, arguments.quantised_kv, arguments.quantised_cached)
    calibration = CALIBRATION
    if arguments.fit:
        calibration = fit([run for run in runs if run.fitted])
        print(calibration, end="\n\n")
    speed_met = report_speed(runs, calibration)
    memory_met = report_memory(read_rows(arguments.kv_sizes))
    sys.exit(0 if speed_met and memory_met else 1)
