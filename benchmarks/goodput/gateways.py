"""What sharing a fleet costs: three gateways against one, on the same traffic, in virtual time.

    python -m benchmarks gateways [--seeds 3] [--cases mixed agents]

Each gateway is the real admission code, and exchanges the real reports at their real period. A
dictionary stands in for Redis. The exit status is 1 if a ratio is under its goal.
"""

import argparse
import math
import random
import statistics
from dataclasses import replace
from typing import NamedTuple

from admission.cluster.allotment import ROUND_S
from admission.cluster.sync import ANNOUNCE_GAP_S, ClusterSync, Hint, Report, Sent
from admission.cluster.turns import TurnNews
from admission.policy import Policy
from benchmarks.goodput.cases import Case, Told, named
from capacity.simulation.run import Run, Scenario, Simulation
from capacity.simulation.weir import Weir, run_weir
from testbed.markdown import print_table

GOAL = 0.9
ROUND_TRIP_S = 0.002  # to Redis and back or onward, with both event loops' delays
SPLITS = {"even": [1.0, 1.0, 1.0], "80/10/10": [8.0, 1.0, 1.0]}
MIXED = named("mixed")
AGENTS = Case("agents", "agents", 40)


Batch = tuple[list[Hint], list[TurnNews]]


class Store(NamedTuple):
    reports: dict[str, Report]
    hints: list[tuple[str, Batch]]
    members: list["Member"]


class Member:
    """What `gateway.cluster.member` does, on the virtual clock."""

    def __init__(self, simulation: Simulation, policy: Policy, number: int, store: Store) -> None:
        self.weir = Weir(simulation, policy, number=number)
        self._name = f"gateway-{number}"
        self._sharing = ClusterSync(self.weir.controller, self._name, self._on_sent)
        self._clock = simulation.clock
        self._store = store
        self._hints_read = 0
        self._announcing = False
        self._announced_at = -math.inf
        self._rng = random.Random(f"{self._name} {simulation.scenario.seed}")
        self._clock.at(self._rng.uniform(0, ROUND_S), self._exchange)

    def _on_sent(self) -> None:
        if not self._announcing:
            self._announcing = True
            self._clock.at(
                max(self._clock.now, self._announced_at + ANNOUNCE_GAP_S), self._announce
            )

    def _announce(self) -> None:
        self._announcing, self._announced_at = False, self._clock.now
        sent = self._sharing.take_sent()
        for member in self._store.members:
            if member is not self:
                self._clock.at(self._clock.now + ROUND_TRIP_S, member.hear_sent, sent)

    def hear_sent(self, sent: dict[str, Sent]) -> None:
        self._sharing.apply_sent(sent, self._clock.now)

    def _exchange(self) -> None:
        reports, hints, _ = self._store
        remembered = self._name in reports
        reports[self._name] = self._sharing.report(self._clock.now)
        turns = self._sharing.turns.take_news(self._clock.now)
        hints.append((self._name, (self._sharing.take_hints(), turns)))
        others = {name: report for name, report in reports.items() if name != self._name}
        news = [batch for by, batch in hints[self._hints_read :] if by != self._name]
        self._hints_read = len(hints)
        self._clock.at(self._clock.now + ROUND_TRIP_S, self._hear, others, remembered, news)

    def _hear(self, reports: dict[str, Report], remembered: bool, news: list[Batch]) -> None:
        self._sharing.hear(reports, remembered, self._clock.now)
        for hints, turns in news:
            self._sharing.apply_hints(hints, turns, self._clock.now)
        self.weir.dispatch()
        self._clock.at(self._clock.now + ROUND_S * self._rng.uniform(1, 1.02), self._exchange)


def run_shared(scenario: Scenario, policy: Policy, weights: list[float]) -> Run:
    simulation = Simulation(scenario)
    store = Store({}, [], [])
    store.members.extend(Member(simulation, policy, n, store) for n in range(len(weights)))
    return simulation.run(*(member.weir for member in store.members), weights=weights)


def scenario_of(case: Case, seed: int) -> Scenario:
    scenario = case.scenario(seed)
    if case.source != "agents":
        return scenario
    replicas = [
        replace(r, settings=replace(r.settings, prefix_caching=True)) for r in scenario.replicas
    ]
    return replace(scenario, replicas=tuple(replicas))


class Figures(NamedTuple):
    goodput_rps: float
    work: float
    kept: float
    hit_rate: float
    preemptions: float


def mean_figures(runs: list[Run]) -> Figures:
    rows = [
        (r.total.goodput_rps, r.total.work, r.total.kept or 0, r.cache_hit_rate or 0, r.preemptions)
        for r in runs
    ]
    return Figures(*map(statistics.fmean, zip(*rows, strict=True)))


def compare(case: Case, seeds: range) -> bool:
    """Print a row for one gateway and for each split. Returns whether the goal was met."""
    policy = case.policy(Told.TUNED)
    scenarios = [scenario_of(case, seed) for seed in seeds]
    alone = mean_figures([run_weir(scenario, policy) for scenario in scenarios])
    found = {"one": alone}
    for split, weights in SPLITS.items():
        runs = [run_shared(scenario, policy, weights) for scenario in scenarios]
        found[f"three, {split}"] = mean_figures(runs)

    rows, judged = [], []
    for name, figures in found.items():
        ratio = figures.goodput_rps / alone.goodput_rps
        row = {
            "Gateways": name,
            "Goodput, req/s": f"{figures.goodput_rps:.1f} ({ratio:.2f})",
            "Work": f"{figures.work / alone.work:.2f}",
            "Kept": f"{figures.kept:.0%}",
            "Preemptions": f"{figures.preemptions:.0f}",
        }
        if case.source == "agents":
            ratio = figures.hit_rate / alone.hit_rate
            row["Cache hits"] = f"{figures.hit_rate:.1%} ({ratio:.2f})"
        rows.append(row)
        judged.append(ratio)
    print_table(f"{case.name} at {case.rate_rps:g} req/s; the goal is {GOAL:.2f}", rows)
    return min(judged) >= GOAL


def main() -> int:
    cases = {
        "mixed": MIXED,
        "mixed-light": replace(
            MIXED, rate_rps=MIXED.rate_rps * 3 / 8
        ),  # which fits with room to spare
        "agents": AGENTS,
    }
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--cases", nargs="+", choices=cases, default=list(cases))
    parser.add_argument("--window", type=float, default=MIXED.window_s, help="seconds scored")
    arguments = parser.parse_args()
    seeds = range(1, arguments.seeds + 1)
    chosen = [replace(cases[name], window_s=arguments.window) for name in arguments.cases]
    met = [compare(case, seeds) for case in chosen]
    return 0 if all(met) else 1
