"""Sizes a fleet by playing a trace's peak against it, behind Weir, in the simulator.

The trace's bursts are counted here and nowhere else. The burst margin is for traffic that it does
not show: the same peak is played faster, with the spares down.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

from admission.policy import Slo
from admission.request import Outcome
from capacity.engine import EngineSettings
from capacity.headroom import Headroom
from capacity.plan.deployment import Deployment, EngineOptions
from capacity.plan.errors import PlanError
from capacity.plan.load import OfferedLoad
from capacity.plan.outline import PoolOutline, starting_policy
from capacity.plan.pools import SizedPool
from capacity.plan.shape import Shape
from capacity.plan.simulated import simulated_deployment, simulated_lane
from capacity.scoring import Result
from capacity.simulation.fleet import ReplicaSpec
from capacity.simulation.holding import (
    REQUIRED_ATTAINMENT,
    least_attainment,
    peak_window,
    smallest,
)
from capacity.simulation.run import Scenario, Simulation
from capacity.simulation.setting import MAX_REPLICAS
from capacity.simulation.weir import Weir, judge_by_route
from capacity.step_model import StepModel
from capacity.traces import Trace
from capacity.traffic import DEFAULT_SEED, TAIL_S
from capacity.workloads import Arrival

_WARM_UP_S = 60.0  # of the traffic before the peak, to fill the caches and teach the gateway
_GUESSED_LOAD = 0.6  # GPU seconds a second on each replica, where the search starts
_MOST_GROWTH = 8  # on that guess
_TYPICAL_SEQUENCES = 64  # where the step model is linearised
_MOST_LAYOUTS = 3

_Show = Callable[[str], object]


@dataclass(frozen=True, slots=True)
class ReplayTrial:
    replicas_up: int
    speed_up: float  # of the trace
    attainment: float | None  # on the worst route; None if it was stopped, having missed too many

    @property
    def holds(self) -> bool:
        return (self.attainment or 0) >= REQUIRED_ATTAINMENT


@dataclass(frozen=True, slots=True)
class Replay:
    start_s: float
    end_s: float
    requests: int
    trials: list[ReplayTrial]  # none if too many requests miss even on an idle replica
    replicas_before_margins: int | None = None
    replicas: int | None = None  # None if no fleet holds


def typical_lane(
    deployment: Deployment, requests: list[Arrival]
) -> tuple[EngineSettings, StepModel]:
    """The one replica that `weir plan`, `tune` and `simulate` all play for this traffic."""
    prompts = [each.prompt_tokens // each.prompts for each in requests]
    shape = Shape.of(prompts, [each.output_tokens for each in requests], [0])
    return simulated_lane(deployment, _TYPICAL_SEQUENCES, shape.context_tokens)


def default_lane(options: EngineOptions) -> tuple[EngineSettings, StepModel]:
    """The simulator's own replica, with any limits that were given."""
    usual = EngineSettings()
    budget = options.max_num_batched_tokens or max(
        usual.max_num_batched_tokens, options.max_num_seqs or 0
    )
    seqs = options.max_num_seqs or min(usual.max_num_seqs, budget)
    model_len = options.max_model_len or usual.max_model_len
    deployment = simulated_deployment("llama-3.1-8b", "h100", tp=1)
    kept, usually = (
        replace(deployment, options=EngineOptions(*limits)).kv_tokens()
        for limits in [(seqs, budget), (usual.max_num_seqs, usual.max_num_batched_tokens)]
    )
    kv_tokens = usual.kv_cache_tokens - (usually - kept)
    if min(kept, kv_tokens) <= 0:
        raise PlanError("these limits leave no memory for the KV cache")
    return EngineSettings(
        seqs, budget, kv_cache_tokens=kv_tokens, max_model_len=model_len
    ), StepModel()


def replay(
    load: OfferedLoad,
    outline: PoolOutline,
    lane: tuple[EngineSettings, StepModel],
    lanes: int,
    headroom: Headroom,
    show: _Show,
) -> Replay:
    """`lanes` is the number of engines in one replica."""
    everything = load.sample.arrivals
    start_s, end_s = peak_window(everything, 0, Trace(load.sample, timed=True).duration_s)
    played = load.sample.between(start_s - _WARM_UP_S, end_s + TAIL_S)
    scored = played.between(start_s, end_s).arrivals
    spec = ReplicaSpec(outline.name, *lane)
    outline = replace(outline, replicas=1, max_num_seqs=lane[0].max_num_seqs, min_prompt_tokens=0)
    policy = starting_policy([outline])
    judge = judge_by_route(policy, [spec])
    trials: list[ReplayTrial] = []

    def holds(replicas: int, speed_up: float) -> bool:
        margin = "" if speed_up == 1 else ", with the burst margin"
        show(f"Simulating pool {outline.name} with {replicas:,} up{margin}")
        zero_s = played.arrivals[0].at_s
        arrivals = [
            replace(each, at_s=(each.at_s - zero_s) / speed_up, model=None)
            for each in played.arrivals
        ]
        first_s, last_s = ((at_s - zero_s) / speed_up for at_s in (max(start_s, zero_s), end_s))
        schedule = replace(played, arrivals=arrivals)
        simulation = Simulation(
            Scenario((spec,) * replicas * lanes, schedule, judge, first_s, last_s, DEFAULT_SEED)
        )
        cancelled = sum(each.cancel_after_s is not None for each in scored)
        most_misses = (1 - REQUIRED_ATTAINMENT) * len(scored) + cancelled + 1
        results = simulation.run(Weir(simulation, policy), max_misses=most_misses).results
        is_whole = len(results) == len(simulation.scenario.window)
        trials.append(
            ReplayTrial(replicas, speed_up, least_attainment(results) if is_whole else None)
        )
        return trials[-1].holds

    found = Replay(start_s, end_s, len(scored), trials)
    if not any(each.prefix for each in scored) and not _fits_when_idle(scored, spec, judge):
        return found
    shape = load.shape
    work_s = sum(
        each.sequences
        * spec.speed.gpu_time_s(each.prompt_tokens // each.prompts, each.output_tokens)
        for each in scored
    )
    work_s *= 1 - shape.cached_tokens / shape.prompt_tokens
    guess = math.ceil(work_s / max(end_s - start_s, 1) / _GUESSED_LOAD / lanes)
    most = max(1, min(_MOST_GROWTH * (guess + 1), MAX_REPLICAS // lanes))
    bare = serving = smallest(lambda count: holds(count, 1.0), guess, 1, most)
    if bare and headroom.burst_margin:
        speed_up = 1 / headroom.after_burst_margin(1)
        guess, most = round((bare - 0.5) * speed_up), math.ceil(most * speed_up)
        serving = smallest(lambda count: holds(count, speed_up), guess, bare, most)
    trials.sort(key=lambda trial: (trial.speed_up, trial.replicas_up))
    return replace(
        found, replicas_before_margins=bare, replicas=serving and serving + headroom.spare
    )


def _fits_when_idle(
    arrivals: list[Arrival], spec: ReplicaSpec, judge: Callable[[Arrival], tuple[str, Slo]]
) -> bool:
    """If not, no number of replicas can help, and there is no need to try any."""
    results = []
    for each in arrivals:
        prompt, output = each.prompt_tokens // each.prompts, each.output_tokens
        ttft_s = spec.speed.step_s(prompt, 0, 0, prompt**2 / 2)
        total_s = ttft_s + (output - 1) * spec.speed.step_s(0, 1, prompt, 0)
        end = Outcome.COMPLETED if prompt < spec.settings.max_model_len else Outcome.REJECTED
        first_s = ttft_s if each.streaming else None
        results.append(Result(each, *judge(each), end, total_s, first_s, output))
    return least_attainment(results) >= REQUIRED_ATTAINMENT


def replayed_pool(pool: SizedPool, show: _Show) -> tuple[SizedPool, Replay]:
    """The cheapest layout by the estimate, or the next if no fleet of that one holds."""
    answer = pool.answer
    load = answer.question.load
    for fleet in answer.fleets[:_MOST_LAYOUTS]:
        tried, deployment = replace(pool, fleet=fleet), fleet.deployment
        lane = typical_lane(deployment, load.sample.arrivals)
        lanes = deployment.layout.lanes
        found = replay(load, tried.outline, lane, lanes, answer.question.headroom, show)
        if found.replicas:
            return tried.resized(found.replicas, found.replicas_before_margins), found
    return tried, found
