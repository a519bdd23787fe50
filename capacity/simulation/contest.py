"""Plays the same traffic under each policy and each rival, on as many cores as there are."""

import multiprocessing
import signal
from collections.abc import Callable, Generator, MutableSequence, Sequence
from dataclasses import dataclass
from functools import partial

from admission.policy import Policy
from capacity.scoring import Scorecard, SizeBand, sheds_by_prompt_size
from capacity.simulation.fleet import ReplicaSpec
from capacity.simulation.rivals import Rival
from capacity.simulation.run import Scenario, Simulation
from capacity.simulation.search import best_run
from capacity.simulation.weir import Weir, judge_by_route
from capacity.traffic import Traffic

PROGRESS_INTERVAL_S = 0.2


@dataclass(frozen=True)
class Entrant:
    """Weir under a policy, or the rival of that name, judged by the policy's targets."""

    name: str
    policy: Policy
    replicas: tuple[ReplicaSpec, ...]
    is_rival: bool = False


@dataclass(frozen=True)
class Finisher:
    name: str
    rival: Rival | None  # its settings; None for Weir
    total: Scorecard
    routes: dict[str, Scorecard]
    sheds_by_prompt_size: list[SizeBand]
    preemptions: int
    cache_hit_rate: float | None


# Shared between processes: each entrant's virtual seconds played, or a rival's settings tried.
_progress: MutableSequence[float] = []


def contest(
    entrants: Sequence[Entrant],
    traffic: Traffic,
    seed: int,
    jobs: int,
    on_progress: Callable[[str], object],
) -> Generator[Finisher, None, None]:
    """Yields each entrant as it finishes. Closing the iterator ends the rest."""
    progress = multiprocessing.RawArray("d", len(entrants))
    with multiprocessing.Pool(min(jobs, len(entrants)), _start_worker, [progress]) as pool:
        finishers = pool.imap_unordered(partial(_play, traffic, seed), enumerate(entrants))
        left = {entrant.name: number for number, entrant in enumerate(entrants)}
        while left:
            try:
                finisher = finishers.next(PROGRESS_INTERVAL_S)
            except multiprocessing.TimeoutError:
                doing = [_doing(entrants[i], progress[i], traffic) for i in left.values()]
                done = f"{len(entrants) - len(left)} of {len(entrants)} done"
                on_progress("; ".join([done, *filter(None, doing)]))
            else:
                del left[finisher.name]
                yield finisher


def _doing(entrant: Entrant, progress: float, traffic: Traffic) -> str:
    if not progress:
        return ""
    if entrant.is_rival:
        return f"{entrant.name}: {progress:.0f} settings tried"
    return f"{entrant.name}: {min(1, progress / traffic.end_s):.0%}"


def _start_worker(progress: MutableSequence[float]) -> None:
    global _progress
    _progress = progress
    # The parent ends the pool, and does so with SIGTERM.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)


def _play(traffic: Traffic, seed: int, numbered: tuple[int, Entrant]) -> Finisher:
    number, entrant = numbered
    judge = judge_by_route(entrant.policy, entrant.replicas)
    scenario = Scenario(
        entrant.replicas,
        traffic.schedule,
        judge,
        traffic.start_s,
        traffic.end_s,
        seed,
        aliases=entrant.policy.aliases,
    )

    def advance(by: float) -> None:
        _progress[number] += by

    rival = None
    if entrant.is_rival:
        rival, run = best_run(scenario, entrant.name, on_trial=lambda: advance(1))
    else:
        simulation = Simulation(scenario)
        tick_s = traffic.end_s / 100
        simulation.clock.every(tick_s, lambda: advance(tick_s))
        run = simulation.run(Weir(simulation, entrant.policy))
    sheds = sheds_by_prompt_size(run.results)
    return Finisher(
        entrant.name, rival, run.total, run.groups, sheds, run.preemptions, run.cache_hit_rate
    )
