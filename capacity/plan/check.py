"""Tries a sized pool in the simulator, behind Weir, under arrivals rougher than it was sized for.

The simulator runs the same step model, so this tests queueing, bursts and the spread of lengths.
It says nothing more about the GPU.
"""

import itertools
import math
import random
from collections.abc import Callable
from dataclasses import dataclass, replace

from capacity.plan.load import OfferedLoad
from capacity.plan.outline import starting_policy
from capacity.plan.pools import SizedPool
from capacity.plan.simulated import simulated_lane
from capacity.plan.steady_state import SteadyState
from capacity.simulation.fleet import ReplicaSpec
from capacity.simulation.holding import REQUIRED_ATTAINMENT, smallest
from capacity.simulation.run import Scenario, Target
from capacity.simulation.weir import run_weir
from capacity.workloads import Arrival, Schedule

_LEAST_BURSTINESS = 2.0  # gaps that vary twice as much as Poisson's
_MOST_GROWTH = 3  # on the pick, if it falls short
# A fleet too large for these bounds is simulated in part, at the same load on each replica.
# That errs on the safe side, as a smaller fleet absorbs bursts less well.
_MAX_LANES = 16
_MAX_REQUESTS = 12_000
_LEAST_SCORED_REQUESTS = 1000
_WINDOW_S = 60.0
_LONGEST_WINDOW_S = 1800.0
_SETTLING_S = 10.0  # for the gateway to learn the replicas' speed


@dataclass(frozen=True, slots=True)
class BurstTrial:
    burstiness: float
    replicas_up: int
    attainment: float
    shed_share: float
    ttft_p90_s: float | None
    tpot_p90_s: float | None


@dataclass(frozen=True, slots=True)
class BurstCheck:
    trials: list[BurstTrial]
    passed: bool  # under bursts, with the spares down
    replicas_needed: int | None  # the smallest fleet from the pick up that passed, spares included


def check_pool(pool: SizedPool, on_trial: Callable[[str], object] = lambda _: None) -> BurstCheck:
    question = pool.answer.question
    spare = question.headroom.spare
    serving = pool.fleet.replicas - spare
    bursty = max(question.load.burstiness, _LEAST_BURSTINESS)
    trials: dict[tuple[float, int], BurstTrial] = {}

    def passes(burstiness: float, replicas_up: int) -> bool:
        if (burstiness, replicas_up) not in trials:
            on_trial(f"Simulating pool {pool.name} with {replicas_up:,} up")
            trials[burstiness, replicas_up] = _trial(pool, burstiness, replicas_up)
        return trials[burstiness, replicas_up].attainment >= REQUIRED_ATTAINMENT

    passes(1.0, serving)
    passes(bursty, serving + spare)
    enough = smallest(lambda size: passes(bursty, size), serving, serving, _MOST_GROWTH * serving)
    ordered = [trials[key] for key in sorted(trials)]
    return BurstCheck(ordered, enough == serving, enough + spare if enough else None)


def checked_pool(pool: SizedPool, check: BurstCheck) -> SizedPool:
    """At the size that passed."""
    if check.passed or check.replicas_needed is None:
        return pool
    serving = check.replicas_needed - pool.answer.question.headroom.spare
    return pool.resized(check.replicas_needed, serving)


def _trial(pool: SizedPool, burstiness: float, replicas_up: int) -> BurstTrial:
    question, deployment = pool.answer.question, pool.fleet.deployment
    load, shape = question.load, question.load.shape
    point = SteadyState(deployment, shape).at_rate(load.rate_rps / replicas_up)
    settings, speed = simulated_lane(deployment, point.sequences, shape.context_tokens)

    all_lanes = replicas_up * deployment.layout.lanes
    lane_rps = load.rate_rps / all_lanes
    answer_s = point.ttft_s + shape.output_tokens * point.tpot_s
    start_s = _SETTLING_S + 2 * answer_s
    affordable = int(_MAX_REQUESTS / (lane_rps * (start_s + _WINDOW_S + answer_s)))
    lanes = max(min(all_lanes, _MAX_LANES, affordable), 1)
    rate_rps = lane_rps * lanes
    window_s = max(min(_WINDOW_S, _MAX_REQUESTS / rate_rps), _LEAST_SCORED_REQUESTS / rate_rps)
    end_s = start_s + min(window_s, _LONGEST_WINDOW_S)

    outline = replace(
        pool.outline, replicas=lanes, max_num_seqs=settings.max_num_seqs, min_prompt_tokens=0
    )
    scenario = Scenario(
        replicas=(ReplicaSpec(pool.name, settings, speed),) * lanes,
        schedule=_schedule(load, rate_rps, burstiness, end_s + answer_s),
        judge=lambda _: Target(pool.name, question.slo),
        start_s=start_s,
        end_s=end_s,
    )
    card = run_weir(scenario, starting_policy([outline])).total
    return BurstTrial(
        burstiness=burstiness,
        replicas_up=replicas_up,
        attainment=1.0 if card.attainment is None else card.attainment,
        shed_share=card.shed / max(card.offered, 1),
        ttft_p90_s=card.ttft_s.p90 if card.ttft_s else None,
        tpot_p90_s=card.tpot_s.p90 if card.tpot_s else None,
    )


def _schedule(load: OfferedLoad, rate_rps: float, burstiness: float, duration_s: float) -> Schedule:
    """The load's requests in their own order, with gamma-distributed gaps between them."""
    rng = random.Random(0)
    count = math.ceil(rate_rps * duration_s)
    gaps = [rng.gammavariate(burstiness**-2, 1) for _ in range(count)]
    scale_s = duration_s / sum(gaps)  # so that every trial offers exactly the planned rate
    sample = load.sample.arrivals
    arrivals = []
    for number, elapsed in enumerate(itertools.accumulate(gaps)):
        lap, index = divmod(number, len(sample))
        request = sample[index]
        prefix = request.prefix
        if not load.shared_tokens:  # a second lap of a short trace must not find itself cached
            prefix = tuple(hash((block, lap)) for block in prefix)
        arrivals.append(
            Arrival(
                elapsed * scale_s,
                request.prompt_tokens,
                request.output_tokens,
                max_tokens=request.max_tokens,
                prefix=prefix,
                prompts=request.prompts,
                sequences=request.sequences,
            )
        )
    return replace(load.sample, arrivals=arrivals)
