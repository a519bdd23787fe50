"""Where a benchmark's traffic comes from, at whatever rate is asked for."""

import hashlib
import itertools
import math
import random
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import msgspec

from capacity.simulation import setting
from capacity.simulation.setting import Traffic
from capacity.traces import Trace, load_trace
from capacity.workloads import (
    HASH_TOKENS,
    MAX_ARRIVALS,
    WORKLOADS,
    Arrival,
    Schedule,
    Workload,
    poisson_times,
)

DEFAULT_DURATION_S = 60.0
DEFAULT_WARM_UP_S = 15.0
MAX_TOKENS = 10_000_000  # in one prompt or answer: the longest context on offer


@dataclass(frozen=True)
class Source:
    name: str
    workload: Workload
    trace: Trace | None = None  # only if it can be played at its own times
    duration_s: float | None = None
    warm_up_s: float | None = None
    seed: int = 1
    streaming: bool = True

    @property
    def window_s(self) -> float:
        return self.duration_s or DEFAULT_DURATION_S

    def at(self, rate_rps: float | None) -> Traffic:
        """With no rate, the trace at its own times."""
        if rate_rps is not None:
            warm_up_s = DEFAULT_WARM_UP_S if self.warm_up_s is None else self.warm_up_s
            traffic = setting.generated(
                self.workload, rate_rps, self.window_s, warm_up_s, self.seed
            )
        elif self.trace:
            traffic = setting.replayed(self.trace, None, self.duration_s, self.warm_up_s)
            tail_s = traffic.end_s + setting.DEFAULT_WARM_UP_S
            traffic = replace(traffic, schedule=traffic.schedule.between(0, tail_s))
        else:
            raise ValueError("give --rate, --rates or --sweep")
        if not self.streaming:
            traffic = replace(traffic, schedule=traffic.schedule.with_all(streaming=False))
        check_schedule(traffic.schedule)
        return traffic


def check_schedule(schedule: Schedule) -> None:
    if not 0 < schedule.hash_tokens <= MAX_TOKENS:
        raise ValueError("the schedule's prefix blocks have no usable size")
    for each in schedule.arrivals:
        sizes = (each.prompt_tokens, each.output_tokens, each.sequences - 1, each.prompts - 1)
        if not 0 <= min(sizes) <= max(sizes) <= MAX_TOKENS:
            raise ValueError(f"the request at {each.at_s:g}s has a size that no model takes")


def digest(schedule: Schedule) -> str:
    return hashlib.sha256(msgspec.json.encode(schedule)).hexdigest()


def from_trace(path: Path, sample: bool) -> Source:
    trace = load_trace(path)
    name = f"{path.name} (sha256 {digest(trace.schedule)[:12]})"
    if sample or not trace.timed:
        return Source(f"lengths drawn from {name}", trace.sample)
    return Source(name, partial(_in_order, trace), trace)


def from_lengths(prompt_tokens: int, output_tokens: int, prefix_tokens: int) -> Source:
    if prefix_tokens > prompt_tokens:
        raise ValueError("--prefix-tokens is a part of --prompt-tokens, so it cannot be more")
    if 0 < prefix_tokens < HASH_TOKENS:
        raise ValueError(f"--prefix-tokens counts in whole blocks of {HASH_TOKENS}")
    prefix = tuple(range(prefix_tokens // HASH_TOKENS))

    def workload(rate_rps: float, duration_s: float, seed: int) -> Schedule:
        times = poisson_times(rate_rps, duration_s, random.Random(seed))
        request = Arrival(0, prompt_tokens, output_tokens, "uniform", output_tokens, prefix=prefix)
        return Schedule([replace(request, at_s=at_s) for at_s in times])

    shared = f" ({len(prefix) * HASH_TOKENS:,} shared)" if prefix else ""
    return Source(f"{prompt_tokens:,} tokens in{shared}, {output_tokens:,} out", workload)


def from_workloads(text: str) -> Source:
    """One name, or a mix such as `chat=7,documents=1,agents=2`."""
    weights = {}
    for part in text.split(","):
        name, _, weight = (word.strip() for word in part.partition("="))
        if name not in WORKLOADS:
            raise ValueError(f"there is no workload {name!r}; choose from {', '.join(WORKLOADS)}")
        try:
            weights[name] = float(weight or 1)
        except ValueError:
            weights[name] = math.nan
        if not 0 < weights[name] < math.inf:
            raise ValueError(f"the weight of {name} must be a number above zero, as in {name}=2")

    def workload(rate_rps: float, duration_s: float, seed: int) -> Schedule:
        schedule = Schedule([])
        for number, (name, weight) in enumerate(weights.items()):
            own_rps = rate_rps * weight / sum(weights.values())
            # Parts with one seed would arrive in step with each other.
            own_seed = seed + (number << 32)
            schedule = schedule.merged(WORKLOADS[name](own_rps, duration_s, own_seed))
        return schedule

    return Source(text, workload)


def _in_order(trace: Trace, rate_rps: float, duration_s: float, _seed: int) -> Schedule:
    """As much of the trace as that takes, in its order and with its bursts. A short one laps."""
    count = math.ceil(rate_rps * duration_s)
    if count > MAX_ARRIVALS:
        raise ValueError(f"{rate_rps:g} a second is over {MAX_ARRIVALS:,} requests in one run")
    laps = ((lap, each) for lap in itertools.count() for each in trace.schedule.arrivals)
    taken = list(itertools.islice(laps, count + 1))
    last_lap, last = taken.pop()
    stretch = duration_s / (last_lap * trace.duration_s + last.at_s or 1)
    arrivals = []
    for lap, each in taken:
        prefix = tuple(hash((block, lap)) for block in each.prefix)  # a new lap is not cached
        at_s = (lap * trace.duration_s + each.at_s) * stretch
        arrivals.append(replace(each, at_s=at_s, prefix=prefix))
    return replace(trace.schedule, arrivals=arrivals)
