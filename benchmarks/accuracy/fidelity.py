"""Checks `weir bench` and `weir tune` on real vLLM with a modelled GPU, in dilated time.

    python -m benchmarks fidelity [--sections bench tune] [--slowdown 4]

bench: `vllm bench serve` runs first, and `weir bench` then replays the times and lengths that it
sent. tune: one small grid is searched for real and in the simulator. Both use the same step times,
so that checks the scheduler and the search, not a GPU. The machine must be idle.
"""

import argparse
import asyncio
import json
import os
import shlex
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import uvloop

from testbed import rig
from testbed.markdown import print_table

TOLERANCE = 0.05
# Times and rates are those of the GPU at full speed. The bench's targets are tight enough that a
# part of the requests miss them, or goodput would agree whatever was measured.
BENCH_RATE_RPS = 16
BENCH_TTFT_S, BENCH_TPOT_S = 0.09, 0.016
BENCH_PROMPT_TOKENS, BENCH_OUTPUT_TOKENS = 1024, 64
# Short answers settle quickly. Each limit binds in a part of this grid.
TUNE_GRID = ["--max-num-seqs", "8,64", "--max-num-batched-tokens", "512,4096"]
TUNE_LENGTHS = ["--prompt-tokens", "1024", "--output-tokens", "24"]
TUNE_TIMES_S = {"--ttft": 0.3, "--tpot": 0.025, "--warm-up": 1.0}
TUNE_START_RPS = 20


def weir(*arguments: object) -> dict[str, Any]:
    command = [sys.executable, "-m", "gateway", *map(str, arguments), "--json"]
    return dict(json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout))


def vllm_bench(url: str, slowdown: float, requests: int, directory: Path) -> dict[str, Any]:
    flags = {
        "--base-url": url,
        "--model": "smol",
        "--tokenizer": "model",
        "--dataset-name": "random",
        "--random-input-len": BENCH_PROMPT_TOKENS,
        "--random-output-len": BENCH_OUTPUT_TOKENS,
        "--random-range-ratio": 0.5,
        "--num-prompts": requests,
        "--request-rate": BENCH_RATE_RPS / slowdown,
        "--result-filename": directory / "vllm.json",
    }
    targets = [f"ttft:{BENCH_TTFT_S * slowdown * 1000}", f"tpot:{BENCH_TPOT_S * slowdown * 1000}"]
    command = [str(rig.RIG / "vllm.sh"), "bench", "serve", "--goodput", *targets]
    command += [str(word) for pair in flags.items() for word in pair]
    command += ["--ignore-eos", "--disable-tqdm", "--save-result", "--save-detailed"]
    subprocess.run(command, check=True, stdout=sys.stderr)
    return dict(json.loads((directory / "vllm.json").read_text()))


def compare_benches(url: str, slowdown: float, requests: int, directory: Path) -> None:
    theirs = vllm_bench(url, slowdown, requests, directory)
    sent = zip(theirs["start_times"], theirs["input_lens"], theirs["output_lens"], strict=True)
    lines = ["timestamp,prompt_tokens,output_tokens", *("{:.6f},{},{}".format(*r) for r in sent)]
    trace = directory / "trace.csv"
    trace.write_text("\n".join(lines))
    run = weir(
        *("bench", url, "--trace", trace, "--endpoint", "completions"),
        *("--ttft", f"{BENCH_TTFT_S * slowdown}s", "--tpot", f"{BENCH_TPOT_S * slowdown}s"),
        *("--save", directory / "weir.json"),
    )["runs"][0]
    ours = run["total"]
    figures = {
        "Median TTFT, ms": (theirs["median_ttft_ms"], ours["ttft_s"]["p50"] * 1000),
        "Median TPOT, ms": (theirs["median_tpot_ms"], ours["tpot_s"]["p50"] * 1000),
        # vLLM divides by the time to the last answer's end, and Weir by the time of sending.
        "Goodput as each prints it, req/s": (theirs["request_goodput"], ours["goodput_rps"]),
        f"In target, of {requests}": (
            theirs["request_goodput"] * theirs["duration"],
            ours["in_target"],
        ),
    }
    rows = [
        {
            "Measure": name,
            "vllm bench serve": f"{expected:.4g}",
            "weir bench": f"{found:.4g}",
            "Difference": f"{found / expected - 1:+.1%}" if expected else "-",
            "Within 5%": "yes" if abs(found - expected) <= TOLERANCE * expected else "NO",
        }
        for name, (expected, found) in figures.items()
    ]
    print_table(f"One load under both tools ({conditions(slowdown)})", rows)
    for warning in run["warnings"]:
        print(warning)


async def check_bench(slowdown: float, requests: int, directory: Path) -> None:
    async with rig.real_vllm(slowdown, directory) as server:
        await server.wait_ready(rig.START_TIMEOUT_S)
        await asyncio.to_thread(compare_benches, server.url, slowdown, requests, directory)


def tune(slowdown: float, duration_s: float, *flags: object) -> dict[str, Any]:
    times_s = TUNE_TIMES_S | {"--duration": duration_s}
    times = [word for flag, time_s in times_s.items() for word in (flag, f"{time_s * slowdown}s")]
    rate_rps = TUNE_START_RPS / slowdown
    return weir("tune", *TUNE_GRID, *TUNE_LENGTHS, *times, "--rate", rate_rps, "--no-raw", *flags)


def check_tune(slowdown: float, duration_s: float, directory: Path) -> None:
    limits = "--max-num-seqs {max_num_seqs} --max-num-batched-tokens {max_num_batched_tokens}"
    command = f"{shlex.join(rig.start_command(slowdown, '{port}'))} {limits}"
    simulated = tune(1, duration_s)
    real = tune(slowdown, duration_s, "--command", command, "--state", directory / "tune")

    def pair(trial: dict[str, Any]) -> str:
        return f"{trial['max_num_seqs']}, {trial['max_num_batched_tokens']}"

    def found(trial: dict[str, Any], scale: float) -> str:
        broke = trial["broke_first"]["target"] if trial["broke_first"] else trial["why_not"]
        return f"{(trial['capacity_rps'] or 0) * scale:.3g} ({broke})"

    rows = [
        {"Limits": pair(ours), "Simulated": found(ours, 1), "Real": found(theirs, slowdown)}
        for ours, theirs in zip(simulated["trials"], real["trials"], strict=True)
    ]
    print_table(f"SLO capacity at full speed, and what broke first ({conditions(slowdown)})", rows)
    measured = {pair(trial): trial["capacity_rps"] or 0 for trial in real["trials"]}
    picked, best = pair(simulated["winner"]), pair(real["winner"])
    loss = 1 - measured[picked] / measured[best]
    print(f"\nSimulated winner: {picked}. Real winner: {best}.")
    print(f"On real vLLM the simulated pick has {loss:.1%} less capacity (goal: 5% at most).")


def conditions(slowdown: float) -> str:
    return f"real vLLM, modelled GPU slowed {slowdown:g}x, load average {os.getloadavg()[1]:.1f}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    sections = ["bench", "tune"]
    parser.add_argument("--sections", nargs="+", choices=sections, default=sections)
    parser.add_argument("--slowdown", type=float, default=4)
    parser.add_argument("--requests", type=int, default=500, help="for each bench tool")
    parser.add_argument("--duration", type=float, default=6, help="undilated seconds a tuning run")
    arguments = parser.parse_args()
    rig.install()
    with tempfile.TemporaryDirectory() as directory:
        if "bench" in arguments.sections:
            uvloop.run(check_bench(arguments.slowdown, arguments.requests, Path(directory)))
        if "tune" in arguments.sections:
            check_tune(arguments.slowdown, arguments.duration, Path(directory))
