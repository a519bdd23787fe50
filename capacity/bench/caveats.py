"""Reasons to doubt a run's figures."""

import re
import statistics
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from admission.request import Outcome
from capacity.bench.server import Server
from capacity.bench.sweep import LEAST_REQUESTS
from capacity.bench.targets import Targets, TimedResult
from capacity.scoring import percentile

# Lateness counts towards TTFT, so past this share of the target it could decide a verdict.
LATE_SHARE_OF_TTFT = 0.05
LEAST_LATE_S = 0.01  # timers alone are late by a millisecond or two
BUSY_CPU_SHARE = 0.8
LENGTH_TOLERANCE = 0.03
MAX_ERROR_KINDS = 5
GROWING_QUEUE_RATIO = 2.0  # of the median TTFT in a run's last third to that in its first


@dataclass
class Observations:
    """What the client noticed besides the answers."""

    lateness_s: list[float] = field(default_factory=list)
    cpu_share: float = 0.0
    without_usage: int = 0
    unfinished: int = 0
    unread_metrics: list[str] = field(default_factory=list)
    errors: Counter[str] = field(default_factory=Counter)
    _examples: dict[str, str] = field(default_factory=dict)

    def note_error(self, message: str) -> None:
        """Messages that differ only in their numbers are one kind, shown by its first."""
        kind = re.sub(r"(?<!HTTP )\b\d+", "", message)
        if kind in self._examples or len(self._examples) < MAX_ERROR_KINDS:
            self.errors[self._examples.setdefault(kind, message)] += 1
        else:
            self.errors["other errors"] += 1


def caveats(
    evidence: Observations, answers: Sequence[TimedResult], server: Server, targets: Targets
) -> Iterator[str]:
    yield from _of_client(evidence, targets)
    for message, count in evidence.errors.most_common():
        yield f"{count:,} failed: {message}"
    if evidence.unfinished:
        yield (
            f"Interrupted with {evidence.unfinished:,} requests in flight. They are left out, "
            "which favours short and fast answers."
        )
    for url in evidence.unread_metrics:
        yield f"No vLLM metrics could be read at {url}/metrics."
    if evidence.without_usage:
        yield (
            f"{evidence.without_usage:,} answers had no usage, so their events were counted as "
            "tokens, which can overstate TPOT."
        )
    yield from _of_backlog(answers)
    yield from _of_lengths(answers, server)
    for group, count in sorted(Counter(answer.group for answer in answers).items()):
        if count < LEAST_REQUESTS:
            yield f"The group {group} had too few requests to judge ({count}); raise --duration."


def _of_client(evidence: Observations, targets: Targets) -> Iterator[str]:
    late_s = percentile(sorted(evidence.lateness_s), 99) if evidence.lateness_s else 0.0
    if late_s > max(LEAST_LATE_S, LATE_SHARE_OF_TTFT * (targets.short.ttft_s or 0)):
        yield (
            f"The client fell behind: 1% of requests left {late_s * 1000:,.0f} ms late or more, "
            "and that is counted in their latency. Give it an idle core."
        )
    if evidence.cpu_share > BUSY_CPU_SHARE:
        yield (
            f"The client used {evidence.cpu_share:.0%} of a core, so it may have been slow to "
            "read. These figures may be its limit and not the server's."
        )


def _of_backlog(answers: Sequence[TimedResult]) -> Iterator[str]:
    """`answers` are in the order of their arrival."""
    ttfts = [(each.ttft_s, each.slo.ttft_s) for each in answers if each.ttft_s is not None]
    ratios = [ttft_s / target_s for ttft_s, target_s in ttfts if target_s]
    third = len(ratios) // 3
    if third >= LEAST_REQUESTS:
        early, late = statistics.median(ratios[:third]), statistics.median(ratios[-third:])
        if late > max(1, GROWING_QUEUE_RATIO * early):
            yield (
                "TTFT grew through the run, so the server was not keeping up. Its served and "
                "output rates count answers that ended later, and are more than it can sustain."
            )


def _of_lengths(answers: Sequence[TimedResult], server: Server) -> Iterator[str]:
    if limit := server.max_model_len:
        sizes = (answer.arrival.prompt_tokens // answer.arrival.prompts for answer in answers)
        if too_long := sum(size >= limit for size in sizes):
            yield f"{too_long:,} prompts do not fit the model's context of {limit:,} tokens."
    served = [answer for answer in answers if answer.outcome is Outcome.COMPLETED]
    counted = [answer for answer in served if answer.prompt_tokens]
    lengths = {
        "Prompts": (
            sum(answer.prompt_tokens or 0 for answer in counted),
            sum(answer.arrival.prompt_tokens for answer in counted),
        ),
        "Answers": (
            sum(answer.output_tokens for answer in counted),
            sum(max(1, answer.arrival.output_tokens) for answer in counted),
        ),
    }
    for name, (actual, intended) in lengths.items():
        if intended and abs(actual / intended - 1) > LENGTH_TOLERANCE:
            yield f"{name} had {actual / intended:.0%} of the tokens that the schedule asked for."
