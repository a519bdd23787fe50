"""The traffic to size for: a rate, and requests that show what it is made of."""

import statistics
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import pairwise

from admission.request import Outcome
from capacity.plan.errors import PlanError
from capacity.plan.shape import Shape
from capacity.readers.sessions import SeenRequest, sessions_by_prefix
from capacity.traces import Trace
from capacity.workloads import Arrival, Schedule, workload_named

_MINUTE_S = 60.0
_WORKLOAD_SAMPLE = 5000
_PREFIX_BLOCK_TOKENS = 16
# A prefix in a trace counts as cached only until this many new tokens have followed it: about the
# cache of one H100 serving an 8B model. A fleet that routes by prefix does better.
REUSE_HORIZON_TOKENS = 400_000
_LONGEST_PAUSE_S = 300.0  # an agent that is silent for longer is not at work
_TURN_TTFT_S = 0.3  # a turn that finds its history cached
DEFAULT_TOKEN_S = 0.03  # on a full replica, if there is no TPOT target


@dataclass(frozen=True, slots=True)
class SessionLoad:
    """Sessions keep their context in the KV cache through their pauses, whatever their rate."""

    agents: float  # at work at once
    tokens: float  # of all their contexts, less any prefix that they share


@dataclass(frozen=True)
class OfferedLoad:
    rate_rps: float
    sample: Schedule
    origin: str  # where the rate and lengths came from, in words
    shared_tokens: int = 0
    timed: bool = False  # the sample's times are real
    sessions: SessionLoad | None = None
    closed_loop: bool = False  # the sample has one session's turns after another's

    @cached_property
    def shape(self) -> Shape:
        arrivals = self.sample.arrivals
        return Shape.of(
            [arrival.prompt_tokens // arrival.prompts for arrival in arrivals],
            [arrival.output_tokens for arrival in arrivals],
            [self.shared_tokens] if self.shared_tokens else _cached_tokens(self.sample),
            self.shared_tokens,
            [arrival.prompts for arrival in arrivals],
            [arrival.sequences for arrival in arrivals],
        )

    @property
    def burstiness(self) -> float:
        """The deviation of the gaps between arrivals over their mean. Poisson arrivals have 1."""
        if not self.timed:
            return 1.0
        minute = _busiest_minute(self.sample.arrivals)
        gaps = [later.at_s - earlier.at_s for earlier, later in pairwise(minute)]
        return statistics.pstdev(gaps) / statistics.fmean(gaps) if any(gaps) else 1.0

    def part(self, wanted: Callable[[Arrival], bool]) -> "OfferedLoad":
        """Some of the requests. In a trace, they have a busiest minute of their own."""
        everything = self.sample.arrivals
        arrivals = [arrival for arrival in everything if wanted(arrival)]
        share = len(arrivals) / len(everything)
        if self.timed:
            share = len(_busiest_minute(arrivals)) / len(_busiest_minute(everything))
        sample = replace(self.sample, arrivals=arrivals)
        held = self.sessions
        if held:
            tokens = [sum(each.prompt_tokens for each in part) for part in (arrivals, everything)]
            held = SessionLoad(held.agents * share, held.tokens * tokens[0] / tokens[1])
        return replace(self, rate_rps=self.rate_rps * share, sample=sample, sessions=held)


def fixed_load(
    rate_rps: float, prompt_tokens: int, output_tokens: int, prefix_tokens: int = 0
) -> OfferedLoad:
    if prefix_tokens > prompt_tokens:
        raise PlanError(
            f"the shared prefix ({prefix_tokens:,} tokens) is part of the prompt, "
            f"so it cannot be longer than it ({prompt_tokens:,})"
        )
    prefix = tuple(range(prefix_tokens // _PREFIX_BLOCK_TOKENS))
    request = Arrival(0.0, prompt_tokens, output_tokens, prefix=prefix)
    return OfferedLoad(
        rate_rps, Schedule([request], _PREFIX_BLOCK_TOKENS), "as given", prefix_tokens
    )


def workload_load(
    name: str, rate_rps: float | None, agents: int | None = None, token_s: float = DEFAULT_TOKEN_S
) -> OfferedLoad:
    sample = workload_named(name)(_WORKLOAD_SAMPLE / 600, 600, 0)
    origin = f"the built-in workload {name}"
    if sample.has_sessions or agents or rate_rps is None:
        return session_load(sample, origin, rate_rps, agents, token_s)
    load = OfferedLoad(rate_rps, sample, origin)
    seen = [SeenRequest(each, 0.0, Outcome.COMPLETED) for each in sample.arrivals]
    if found := sessions_by_prefix(seen):  # sent on a schedule, but they hold their contexts too
        held = session_load(
            replace(sample, arrivals=found), origin, rate_rps, None, token_s
        ).sessions
        return replace(load, sessions=held)
    return load


def session_load(
    sample: Schedule, origin: str, rate_rps: float | None, agents: int | None, token_s: float
) -> OfferedLoad:
    """So many agents, or as many as bring this rate of turns. The rest keep their share of it."""
    sessions = [arrival for arrival in sample.arrivals if arrival.later_turns]
    if not sessions:
        raise PlanError("--agents needs traffic with sessions, such as --workload sessions")
    if bool(rate_rps) == bool(agents):
        raise PlanError("give one of --agents and --rate for sessions")
    senders = Counter(block for session in sessions for block in session.prefix)
    busy_s = token_seconds = 0.0
    for session in sessions:
        shared_tokens = sample.hash_tokens * sum(
            1 < senders[block] >= len(sessions) / 2 for block in session.prefix
        )
        pauses_s = [*(turn.pause_s for turn in session.later_turns or ()), 0.0]
        for turn, pause_s in zip(session.every_turn(), pauses_s, strict=True):
            held_s = _TURN_TTFT_S + turn.output_tokens * token_s
            held_s += min(pause_s, _LONGEST_PAUSE_S)
            busy_s += held_s
            token_seconds += held_s * max(
                1, turn.prompt_tokens + turn.output_tokens - shared_tokens
            )
    turns = [turn.without_later_turns() for each in sample.arrivals for turn in each.every_turn()]
    rate_rps = rate_rps or (agents or 0) * len(turns) / busy_s
    held = SessionLoad(rate_rps * busy_s / len(turns), rate_rps * token_seconds / len(turns))
    return OfferedLoad(
        rate_rps, replace(sample, arrivals=turns), origin, sessions=held, closed_loop=True
    )


def trace_load(
    trace: Trace,
    rate_rps: float | None = None,
    agents: int | None = None,
    token_s: float = DEFAULT_TOKEN_S,
) -> OfferedLoad:
    """Lengths from the whole trace, at the rate of its busiest minute unless one is given."""
    arrivals = trace.schedule.arrivals
    if agents or (trace.sessions and (rate_rps or not trace.timed)):
        origin = f"the sessions of a trace of {len(arrivals):,} turns"
        return session_load(trace.sessions or trace.schedule, origin, rate_rps, agents, token_s)
    origin = f"lengths from a trace of {len(arrivals):,} requests"
    if rate_rps is None:
        if not trace.timed:
            raise PlanError("the trace has no arrival times that differ; give --rate")
        rate_rps = len(_busiest_minute(arrivals)) / min(trace.duration_s, _MINUTE_S)
        origin = (
            f"the busiest minute of a trace of {len(arrivals):,} requests, "
            f"whose mean is {trace.rate_rps:.3g} req/s"
        )
    return OfferedLoad(rate_rps, trace.schedule, origin, timed=trace.timed)


def _busiest_minute(arrivals: list[Arrival]) -> list[Arrival]:
    """Any 60 seconds, not only those that start on the minute."""
    best = (0, 0)
    first = 0
    for last, arrival in enumerate(arrivals):
        while arrival.at_s - arrivals[first].at_s >= _MINUTE_S:
            first += 1
        if last + 1 - first > best[1] - best[0]:
            best = (first, last + 1)
    return arrivals[best[0] : best[1]]


def _cached_tokens(schedule: Schedule) -> list[int]:
    written = 0
    written_when_used: dict[int, int] = {}
    cached = []
    for arrival in schedule.arrivals:
        hit_tokens = 0
        for block in arrival.prefix:
            used = written_when_used.get(block)
            if used is None or written - used > REUSE_HORIZON_TOKENS:
                break
            hit_tokens += schedule.hash_tokens
        hit_tokens = min(hit_tokens, arrival.prompt_tokens)
        written += arrival.prompt_tokens - hit_tokens + arrival.output_tokens
        written_when_used.update(dict.fromkeys(arrival.prefix, written))
        cached.append(hit_tokens)
    return cached
