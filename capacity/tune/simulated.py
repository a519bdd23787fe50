"""One bare replica in virtual time, measured as `weir bench` measures a real one."""

import asyncio
import bisect
import contextlib
from collections import defaultdict
from collections.abc import AsyncIterator, Callable
from dataclasses import dataclass, fields, replace

import numpy as np

from admission.request import Outcome
from capacity.bench.engines import SCRAPE_INTERVAL_S, EngineTally
from capacity.bench.measurement import Gaps, Measurement, measure
from capacity.bench.targets import Targets, TimedResult
from capacity.engine import Engine, EngineSettings, Step
from capacity.simulation.clock import Clock
from capacity.simulation.fleet import ReplicaSpec
from capacity.simulation.rivals import Balancer, Rival
from capacity.simulation.run import Scenario, Simulation
from capacity.step_model import StepModel
from capacity.traffic import Traffic
from capacity.tune.search import EngineError, EngineLimits, Play

_ROUNDING_S = 1e-7  # a result's times have been through a subtraction


class _TimedEngine(Engine):
    """A running answer gains a token each step, so the steps' ends give its token gaps."""

    def __init__(self, settings: EngineSettings, model: StepModel, clock: Clock) -> None:
        super().__init__(settings, model)
        self.step_ends_s: list[float] = []
        self._timer = clock

    def finish_step(self) -> Step:
        self.step_ends_s.append(self._timer.now)
        return super().finish_step()


@dataclass(frozen=True)
class SimulatedEngine:
    settings: EngineSettings
    speed: StepModel
    targets: Targets
    # Larger limits take more memory for activations, and leave less for the cache.
    settings_at: Callable[[EngineLimits], EngineSettings] | None = None

    @contextlib.asynccontextmanager
    async def start(self, limits: EngineLimits) -> AsyncIterator[Play]:
        async def play(rate_rps: float, traffic: Traffic) -> tuple[Measurement, list[TimedResult]]:
            await asyncio.sleep(0)  # where Ctrl-C takes effect
            return self.play(limits, rate_rps, traffic)

        try:
            self._settings(limits)
        except ValueError as error:
            raise EngineError(str(error)) from None
        yield play

    def _settings(self, limits: EngineLimits) -> EngineSettings:
        settings = self.settings_at(limits) if self.settings_at else self.settings
        return replace(settings, **limits._asdict())

    def play(
        self, limits: EngineLimits, rate_rps: float, traffic: Traffic
    ) -> tuple[Measurement, list[TimedResult]]:
        spec = ReplicaSpec("tuned", self._settings(limits), self.speed)
        schedule = traffic.schedule
        if any(arrival.model for arrival in schedule.arrivals):
            schedule = schedule.with_all(model=None)
        scenario = Scenario((spec,), schedule, self.targets.judge, traffic.start_s, traffic.end_s)
        simulation = Simulation(scenario)
        clock, replica = simulation.clock, simulation.replicas[0]
        engine = replica.engine = _TimedEngine(replica.spec.settings, self.speed, clock)
        tally = EngineTally()

        def scrape() -> None:
            if traffic.start_s <= clock.now <= traffic.end_s:
                tally.add(replica.name, engine.load())

        clock.every(SCRAPE_INTERVAL_S, scrape)
        results = simulation.run(Balancer(simulation, Rival())).results

        ends_s = engine.step_ends_s
        steps_s = np.diff(ends_s)
        answers, gaps_s = [], defaultdict(list)
        for result in results:
            answer = TimedResult(*(getattr(result, each.name) for each in fields(result)))
            answer.e2e_target_s, answer.queue_s = self.targets.e2e_s, None
            if answer.outcome is Outcome.COMPLETED and answer.ttft_s is not None:
                first, last = (
                    bisect.bisect_left(ends_s, answer.arrival.at_s + after_s - _ROUNDING_S)
                    for after_s in (answer.ttft_s, answer.total_s)
                )
                if last > first:
                    answer.max_itl_s = float(steps_s[first:last].max())
                    gaps_s[answer.group].append(steps_s[first:last])
            answers.append(answer)
        gaps: dict[str, Gaps] = defaultdict(Gaps)
        for group, arrays in gaps_s.items():
            gaps[group].add(np.concatenate(arrays))
        duration_s, percent = traffic.duration_s, self.targets.percentile
        return measure(answers, gaps, rate_rps, duration_s, percent, tally.figures()), answers
