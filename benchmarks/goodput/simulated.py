"""Goodput against every rival at its best, in the simulator. docs/simulate.md has the method.

python -m benchmarks goodput --traces DIR --cache DIR [--sections table] [--cases mixed]

--traces holds AzureLLMInferenceTrace_conv.csv and AzureLLMInferenceTrace_code.csv, from
Azure/AzurePublicDataset, and mooncake_conversation_trace.jsonl, the conversation trace of
kvcache-ai/Mooncake. Without it their rows are skipped.

Each seed is compared with the rival that did best on that seed. --cache keeps those searches, and
redoes one whose winner no longer gives the same figures. With it, later seeds start from the best
settings of seed 1, and a rival more than 10% behind there is not searched again.
"""

import argparse
import os
import time
from collections.abc import Callable, Iterable
from concurrent.futures import Executor, Future, ProcessPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import median

from benchmarks.goodput.cases import (
    CASES,
    ENGINE,
    REPLICAS,
    Case,
    Figures,
    Standing,
    Told,
    named,
    standings,
)
from benchmarks.goodput.chart import chart_svg
from capacity.simulation.rivals import Rival, run_rival
from capacity.simulation.search import describe
from capacity.simulation.weir import PROMPT_ERROR, run_weir
from testbed.markdown import print_table

IN_TARGET = 0.9  # of each route, for a rate to count as sustained
BISECTIONS = 7  # leaves the rate within 1.5%
COLD_START_S = 20.0
COLD_WINDOW_S = 40.0
CHART_RATES_RPS = (8, 16, 24, 32, 40, 56, 72, 108, 144)
ENGINE_LIMITS = (64, 512), (256, 2048), (1024, 8192)
# Small chats with loose targets run out of slots, and documents of the token budget.
LIMIT_CASES = (
    Case("small chats", "small-chats", 85, 1.0, tpot_s=0.1, replicas=1, warm_up_s=60),
    replace(named("mixed").on(1), warm_up_s=60, window_s=180),
)


def weir(case: Case, seed: int, prompt_error: float, told: Told = Told.TARGETS) -> Figures:
    return Figures.of(run_weir(case.scenario(seed), case.policy(told), prompt_error))


def highest_rate(case: Case, seed: int, prompt_error: float | None) -> float:
    """For Weir, or with no `prompt_error` for least connections."""
    low, high = case.rate_rps / 6.5, case.rate_rps
    sustained = 0.0
    for _ in range(BISECTIONS):
        rate_rps = (low * high) ** 0.5
        trial = replace(case, rate_rps=rate_rps)
        if prompt_error is None:
            figures = Figures.of(run_rival(trial.scenario(seed), Rival()))
        else:
            figures = weir(trial, seed, prompt_error)
        if figures.worst_attainment >= IN_TARGET:
            low = sustained = rate_rps
        else:
            high = rate_rps
        if not sustained and high < low * 1.2:
            low /= 4
    return sustained


@dataclass
class Benchmark:
    cases: list[Case]
    seeds: list[int]
    cache: Path | None
    prompt_error: float
    chart_path: Path | None
    executor: Executor

    def __post_init__(self) -> None:
        self._weir: dict[tuple[Case, Told], list[Future[Figures]]] = {}
        self._rivals: dict[Case, list[list[Standing]]] = {}

    def start(self, case: Case, told: Told = Told.TARGETS) -> list[Future[Figures]]:
        if (case, told) not in self._weir:
            self._weir[case, told] = [
                self.executor.submit(weir, case, seed, self.prompt_error, told)
                for seed in self.seeds
            ]
        return self._weir[case, told]

    def weir(self, case: Case, told: Told = Told.TARGETS) -> list[Figures]:
        return [future.result() for future in self.start(case, told)]

    def goodput_rps(self, case: Case) -> float:
        return median(figures.goodput_rps for figures in self.weir(case))

    def search(self, cases: Iterable[Case]) -> None:
        """A seed at a time, since the first one's results are where the others start."""
        cases = [case for case in cases if case not in self._rivals]
        for seed in self.seeds:
            futures = [self.executor.submit(standings, case, seed, self.cache) for case in cases]
            for case, future in zip(cases, futures, strict=True):
                self._rivals.setdefault(case, []).append(future.result())

    def table(self) -> None:
        for replicas in REPLICAS, 1:
            cases = [case.on(replicas) for case in self.cases]
            for case in cases:
                self.start(case), self.start(case, Told.TUNED)
            self.search(cases)
            title = f"Told only its targets, against the best rival. Replicas: {replicas}"
            print_table(title, [self._row(case) for case in cases])

    def _row(self, case: Case) -> dict[str, str]:
        ours, tuned = self.weir(case), self.weir(case, Told.TUNED)
        best = [found[0].figures for found in self._rivals[case]]
        return {
            "Workload": case.name,
            "Offered req/s": f"{case.rate_rps:g}",
            "Rival": f"{median(each.goodput_rps for each in best):.1f}",
            "Weir": f"{median(each.goodput_rps for each in ours):.1f}",
            "Goodput": _ratio("goodput_rps", ours, best),
            "Work": _ratio("work", ours, best),
            "Kept": f"{median(each.kept for each in ours):.1%}",
            "Rival kept": f"{median(each.kept for each in best):.1%}",
            "Of Weir tuned": _ratio("goodput_rps", ours, tuned),
        }

    def limits(self) -> None:
        cases = [
            replace(case, engine=replace(ENGINE, max_num_seqs=slots, max_num_batched_tokens=budget))
            for case in LIMIT_CASES
            for slots, budget in ENGINE_LIMITS
        ]
        for case in cases:
            self.start(case), self.start(case, Told.LIMITS)
        rows = [
            {
                "Workload": case.name,
                "Engine": f"{case.engine.max_num_seqs}/{case.engine.max_num_batched_tokens}",
                "Goodput": _ratio("goodput_rps", self.weir(case), self.weir(case, Told.LIMITS)),
                "Kept": f"{median(each.kept for each in self.weir(case)):.1%}",
            }
            for case in cases
        ]
        print_table("With the engine's limits untold, over told, after the first minute", rows)

    def rivals(self) -> None:
        self.search(self.cases)
        rows = [
            {
                "Workload": case.name,
                "Rival": name,
                "Settings": describe(rival),
                "Goodput": f"{figures.goodput_rps:.1f}",
                "Work": f"{figures.work:.2f}",
                "Kept": f"{figures.kept:.1%}",
            }
            for case in self.cases
            for name, rival, figures in self._rivals[case][0]
        ]
        print_table(f"Every rival on seed {self.seeds[0]}", rows)

    def rates(self) -> None:
        futures = {
            (case, error): [self.executor.submit(highest_rate, case, s, error) for s in self.seeds]
            for case in self.cases
            for error in (self.prompt_error, None)
        }
        rows = []
        for case in self.cases:
            ours = median(future.result() for future in futures[case, self.prompt_error])
            theirs = median(future.result() for future in futures[case, None])
            half = self.weir(replace(case, rate_rps=ours / 2)) if ours else []
            rows.append(
                {
                    "Workload": case.name,
                    "Least connections": f"{theirs:.1f}",
                    "Weir": f"{ours:.1f}",
                    "Ratio": f"{ours / theirs:.2f}x" if theirs else "",
                    "Shed at half of it, by seed": ", ".join(str(each.shed) for each in half),
                }
            )
        print_table("Highest req/s with 90% of each route in target", rows)

    def overload(self) -> None:
        floods = {case: replace(case, rate_rps=case.rate_rps * 5) for case in self.cases}
        for case in (*floods, *floods.values()):
            self.start(case)
        rows = [
            {
                "Workload": case.name,
                "At 2x": f"{self.goodput_rps(case):.1f}",
                "At 10x": f"{self.goodput_rps(flood):.1f}",
                "Ratio": f"{self.goodput_rps(flood) / self.goodput_rps(case):.2f}x",
                "Kept at 10x": f"{median(each.kept for each in self.weir(flood)):.1%}",
            }
            for case, flood in floods.items()
        ]
        print_table("Goodput at two and at ten times capacity", rows)

    def speeds(self) -> None:
        trials = {
            (case, label): replace(
                case, warm_up_s=COLD_START_S, window_s=COLD_WINDOW_S, slowdown=slowdown
            )
            for case in self.cases
            for label, slowdown in (("As the prior", 1), ("3x faster", 1 / 3), ("3x slower", 3))
        }
        for case in (*self.cases, *trials.values()):
            self.start(case)
        rows = {case: {"Workload": case.name} for case in self.cases}
        for (case, label), trial in trials.items():
            ratio = self.goodput_rps(trial) * trial.slowdown / self.goodput_rps(case)
            rows[case][label] = f"{ratio:.2f}x"
        title = "Goodput from 20 to 60 scaled seconds after a cold start, over its steady figure"
        print_table(title, list(rows.values()))

    def wall(self) -> None:
        case = replace(named("mixed"), warm_up_s=0, window_s=600)
        started, cpu_started = time.perf_counter(), time.process_time()
        weir(case, self.seeds[0], self.prompt_error)
        row = {
            "Wall seconds": f"{time.perf_counter() - started:.1f}",
            "CPU seconds": f"{time.process_time() - cpu_started:.1f}",
        }
        print_table(f"Ten minutes of mixed at {case.rate_rps:g} req/s on four replicas", [row])

    def chart(self) -> None:
        cases = [replace(named("mixed"), rate_rps=rate_rps) for rate_rps in CHART_RATES_RPS]
        for case in cases:
            self.start(case)
        self.search(cases)
        lines: dict[str, list[float]] = {"Weir": [], "Best tuned rival": [], "No admission": []}
        for case in cases:
            by_seed = self._rivals[case]
            plain = [each for found in by_seed for each in found if each.rival == Rival()]
            best = [found[0] for found in by_seed]
            lines["Weir"].append(self.goodput_rps(case))
            lines["Best tuned rival"].append(median(each.figures.goodput_rps for each in best))
            lines["No admission"].append(median(each.figures.goodput_rps for each in plain))
        rows = [
            {"Offered req/s": str(rate)} | {name: f"{line[i]:.1f}" for name, line in lines.items()}
            for i, rate in enumerate(CHART_RATES_RPS)
        ]
        print_table("Goodput against load on mixed", rows)
        if self.chart_path:
            self.chart_path.write_text(chart_svg(CHART_RATES_RPS, lines))


SECTIONS: dict[str, Callable[[Benchmark], None]] = {
    "table": Benchmark.table,
    "limits": Benchmark.limits,
    "rivals": Benchmark.rivals,
    "rates": Benchmark.rates,
    "overload": Benchmark.overload,
    "speeds": Benchmark.speeds,
    "wall": Benchmark.wall,
    "chart": Benchmark.chart,
}


def _ratio(figure: str, ours: list[Figures], theirs: list[Figures]) -> str:
    """The median over seeds."""
    pairs = zip(ours, theirs, strict=True)
    return f"{median(getattr(a, figure) / getattr(b, figure) for a, b in pairs):.2f}x"


def main() -> None:
    names = [case.name for case in CASES]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sections", nargs="+", choices=SECTIONS, default=list(SECTIONS))
    parser.add_argument("--cases", nargs="+", choices=names, default=names)
    parser.add_argument("--seeds", nargs="+", type=int, default=[1, 2, 3])
    parser.add_argument("--traces", type=Path, help="the directory of Azure and Mooncake traces")
    parser.add_argument("--cache", type=Path, help="a directory to keep the rivals' searches in")
    parser.add_argument("--chart", type=Path, help="the SVG file to write")
    parser.add_argument("--prompt-error", type=float, default=PROMPT_ERROR)
    parser.add_argument("--jobs", type=int, default=os.cpu_count())
    options = parser.parse_args()
    cases = []
    for case in map(named, options.cases):
        if not case.is_trace:
            cases.append(case)
        elif options.traces and (options.traces / case.source).exists():
            cases.append(replace(case, traces=options.traces))
        else:
            print(f"Skipping {case.name}: it needs {case.source} in the --traces directory.")
    with ProcessPoolExecutor(options.jobs) as executor:
        benchmark = Benchmark(
            cases, options.seeds, options.cache, options.prompt_error, options.chart, executor
        )
        for section in options.sections:
            SECTIONS[section](benchmark)
