"""The workloads of the goodput benchmark, the fleet that they run on, and the rivals' best."""

import json
from dataclasses import asdict, dataclass, replace
from functools import cache
from pathlib import Path
from typing import NamedTuple

from admission.policy import Bounds, Match, Policy, Pool, Route, Slo
from capacity.engine import EngineSettings
from capacity.simulation.fleet import ReplicaSpec
from capacity.simulation.rivals import Rival, run_rival
from capacity.simulation.run import Run, Scenario, Target
from capacity.simulation.search import RIVALS, best_run
from capacity.step_model import StepModel
from capacity.traces import load_trace
from capacity.workloads import WORKLOADS, Arrival, Workload

REPLICAS = 4
SHORT_PROMPT_TOKENS = 4096
SHORT_TTFT_S = 0.4
LONG_TTFT_S = 5.0
ENGINE = EngineSettings(prefix_caching=False)
# A rival below this part of the best on seed 1 keeps its settings on the others, unsearched.
CONTENDS = 0.9


@dataclass(frozen=True)
class Case:
    name: str
    source: str  # a built-in workload, or a trace's file name
    rate_rps: float  # about twice what the fleet can serve in target
    goodput_goal: float  # both as ratios to the best rival
    work_goal: float
    tpot_s: float = 0.04
    streaming: bool = True
    kv_cache_tokens: int = ENGINE.kv_cache_tokens
    warm_up_s: float = 30.0  # and the load stays on for as long again after the window
    window_s: float = 90.0
    slowdown: float = 1.0  # of the GPUs; targets, rates and times are scaled to match
    traces: Path | None = None

    @property
    def is_trace(self) -> bool:
        return self.source not in WORKLOADS

    def target(self, arrival: Arrival) -> Target:
        """By the prompt's true size, whichever route the gateway's estimate gave it."""
        return _target(arrival.prompt_tokens <= SHORT_PROMPT_TOKENS, self.tpot_s, self.slowdown)

    def scenario(self, seed: int) -> Scenario:
        start_s = self.warm_up_s * self.slowdown
        end_s = start_s + self.window_s * self.slowdown
        workload = _workload(self.source, self.traces)
        schedule = workload(self.rate_rps / self.slowdown, end_s + start_s, seed)
        if not self.streaming:
            schedule = schedule.with_all(streaming=False)
        engine = replace(ENGINE, kv_cache_tokens=self.kv_cache_tokens)
        replica = ReplicaSpec("main", engine, StepModel().scaled(self.slowdown))
        return Scenario((replica,) * REPLICAS, schedule, self.target, start_s, end_s, seed)

    def policy(self, default_shares: bool = False, default_timeouts: bool = False) -> Policy:
        routes = []
        for short in True, False:
            name, slo = _target(short, self.tpot_s, self.slowdown)
            match = Match(prompt_tokens=Bounds(most=SHORT_PROMPT_TOKENS)) if short else Match()
            route = Route(name, {"main": 1}, match, slo=slo)
            if not default_shares:
                route = replace(route, min_share=0)
            if not default_timeouts and slo.ttft_s:
                route = replace(route, queue_timeout_s=slo.ttft_s)
            routes.append(route)
        pool = Pool("main", (), ENGINE.max_num_seqs, ENGINE.max_num_batched_tokens)
        return Policy({"main": pool}, tuple(routes))


CASES = (
    Case("uniform", "uniform", 84, 0.97, 0.97),
    Case("azure-conv", "AzureLLMInferenceTrace_conv.csv", 160, 1.4, 0.98),
    Case("azure-code", "AzureLLMInferenceTrace_code.csv", 140, 1.8, 1.2),
    Case("mixed", "mixed", 72, 1.9, 1.1),
    Case("mooncake", "mooncake_conversation_trace.jsonl", 14, 2.2, 1.25, window_s=300),
    # An answer takes about a minute, so the batch needs several to settle.
    Case(
        "reasoning",
        "reasoning",
        18,
        0.95,
        0.95,
        tpot_s=0.02,
        kv_cache_tokens=2_000_000,
        warm_up_s=150,
        window_s=300,
    ),
    Case("non-streaming", "mixed", 72, 1.3, 1.0, streaming=False),
)


class Figures(NamedTuple):
    goodput_rps: float
    work: float
    kept: float
    shed: int
    worst_attainment: float  # of any route

    @classmethod
    def of(cls, run: Run) -> "Figures":
        total = run.total
        worst = min(group.attainment or 0 for group in run.groups.values())
        return cls(total.goodput_rps, total.work, total.kept or 0, total.shed, worst)


class Standing(NamedTuple):
    name: str
    rival: Rival
    figures: Figures


def standings(case: Case, seed: int, cache_directory: Path | None) -> list[Standing]:
    """Every rival at its best on this seed, best first."""
    scenario = case.scenario(seed)
    found = _cached(cache_directory, case, seed)
    # A change to the engine, the workload or the scoring shows in the winner's figures.
    if found and Figures.of(run_rival(scenario, found[0].rival)) == found[0].figures:
        return found
    first = _cached(cache_directory, case, 1) if seed != 1 else []
    near = {standing.name: standing for standing in first}
    found = []
    for name in RIVALS:
        known = near.get(name)
        if known and known.figures.goodput_rps < CONTENDS * first[0].figures.goodput_rps:
            rival, run = known.rival, run_rival(scenario, known.rival)
        else:
            rival, run = best_run(scenario, name, known.rival if known else None)
        found.append(Standing(name, rival, Figures.of(run)))
    found.sort(key=lambda standing: standing.figures, reverse=True)
    if cache_directory:
        cache_directory.mkdir(parents=True, exist_ok=True)
        rows = [(name, asdict(rival), figures) for name, rival, figures in found]
        _cache_file(cache_directory, case, seed).write_text(json.dumps(rows))
    return found


def _cached(directory: Path | None, case: Case, seed: int) -> list[Standing]:
    if directory is None or not (file := _cache_file(directory, case, seed)).exists():
        return []
    rows = json.loads(file.read_text())
    return [Standing(name, Rival(**rival), Figures(*figures)) for name, rival, figures in rows]


def _cache_file(directory: Path, case: Case, seed: int) -> Path:
    return directory / f"{case.name}-{case.rate_rps:g}rps-seed{seed}.json"


@cache
def _target(short: bool, tpot_s: float, slowdown: float) -> Target:
    ttft_s = SHORT_TTFT_S if short else LONG_TTFT_S
    return Target("short" if short else "long", Slo(ttft_s * slowdown, tpot_s * slowdown))


@cache
def _workload(source: str, traces: Path | None) -> Workload:
    if source in WORKLOADS:
        return WORKLOADS[source]
    assert traces is not None
    return load_trace(traces / source).sample
