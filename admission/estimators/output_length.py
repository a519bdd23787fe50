"""Learns how long a route's answers are.

Short answers finish first, so the finished ones alone are biased low. This is a life table, the
Kaplan-Meier estimate in buckets. An answer that is still running, was cancelled or reached its
`max_tokens` is censored: it counts only as having survived that far.

A table with a long memory would follow a sudden change too slowly. So Page's CUSUM test watches for
answers that outlive it, and the table starts again when they do.
"""

import math
from bisect import bisect_left
from collections.abc import Sequence
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

Floats: TypeAlias = NDArray[np.float64]

# Lengths are counted in these buckets: single tokens at first, then 12% wide, up to a million.
_EDGES = np.concatenate([np.arange(8.0), 8 * 1.12 ** np.arange(105)])
_EDGE_LIST: list[float] = _EDGES.tolist()
_BUCKETS = len(_EDGES) - 1
# Projections look this many tokens ahead. Each stretch runs from one horizon to the next.
_HORIZONS = np.concatenate([np.arange(0.0, 96, 16), 96 * 1.15 ** np.arange(54)])
STRETCH_STARTS, STRETCH_ENDS = _HORIZONS[:-1], _HORIZONS[1:]

# Until this many lengths are known, a prior stands in: answers that run to 2,048 tokens, of which
# three in ten then end in each bucket. One of them is always kept, for lengths not yet seen.
_ENOUGH = 20
_PRIOR_TOKENS = 2048
_PRIOR_HAZARD = 0.3
# The gates must be safe, but a charge should be likely: it takes answers to be this long at first.
_FIRST_GUESS_TOKENS = 256
_MOST_GUESS_TOKENS = 32_768  # for one that demands to run to the end of the context
# About this many answers are remembered, so that a change in traffic is followed.
_MEMORY = 1000
# The test asks whether answers end only this part as often as the table says.
_CHANGED_HAZARD = 1 / 3
# Its log-likelihood ratio must reach this, which chance does about once in a million tries. One
# answer adds at most so much in a bucket, so it takes six where all used to be of one length.
_ALARM, _MOST_SURPRISE = 14.0, 2.5
# A running answer's tokens are estimated, so it is only sure to have this part of them.
_SURE_PART = 0.8


class OutputLengthModel:
    def __init__(self, least_tokens: float = 0.0, feared_tokens: float = 0.0) -> None:
        """`least_tokens` is about what these requests demand, by `min_tokens` or `ignore_eos`.

        Until their lengths are known, room is kept for at least `feared_tokens`.
        """
        self._first_guess_tokens = min(max(_FIRST_GUESS_TOKENS, least_tokens), _MOST_GUESS_TOKENS)
        ends = _EDGES[:-1] >= max(_PRIOR_TOKENS, least_tokens, feared_tokens)
        self._prior_hazard = np.where(ends, _PRIOR_HAZARD, 0.0)
        self._forget()
        self.fit(())

    def _forget(self) -> None:
        self.known = 0
        self._ended = [0.0] * _BUCKETS
        self._cut_short = [0.0] * _BUCKETS
        self._cusum = self._running_surprise = 0.0

    def record(self, tokens: float, *, ended: bool, completed: bool) -> None:
        """`ended`: the model ended it. `completed`: it counts towards the least sample size."""
        bucket = bisect_left(_EDGE_LIST, tokens, 1, _BUCKETS) - 1
        (self._ended if ended else self._cut_short)[bucket] += 1
        self.known += completed
        self._cusum += self._surprise[bucket] + ended * math.log(_CHANGED_HAZARD)

    def outlived(self, running: Sequence[Floats]) -> bool:
        """Whether answers have grown longer, given the tokens so far of those still running.

        If so, all is forgotten and the table must be fitted again.
        """
        surprise = self._surprise_of(running)
        self._cusum = max(self._cusum + surprise - self._running_surprise, 0.0)
        self._running_surprise = surprise
        if self._cusum < _ALARM:
            return False
        self._forget()
        return True

    def _surprise_of(self, running: Sequence[Floats]) -> float:
        buckets = (self._buckets(_SURE_PART * tokens) for tokens in running)
        return float(sum(self._surprise[each].sum() for each in buckets))

    def fit(self, running: Sequence[Floats]) -> None:
        """Rebuild the table, given the tokens so far of every answer still running."""
        self.settled = self.known >= _ENOUGH
        self.stale_after = self.known + self.known // 4  # so many known would change it much
        counts = np.array([self._ended, self._cut_short])
        if (remembered := float(counts.sum())) > _MEMORY:
            counts *= _MEMORY / remembered
            self._ended, self._cut_short = counts.tolist()
        ended, survived = counts
        for tokens in running:
            survived += np.bincount(self._buckets(tokens), minlength=_BUCKETS)

        prior_answers = max(1.0, _ENOUGH - self.known)
        at_risk = np.cumsum((ended + survived)[::-1])[::-1] - survived / 2
        hazard = (ended + prior_answers * self._prior_hazard) / (at_risk + prior_answers)
        # The log-likelihood ratio, for a change, of having reached each bucket.
        ratios = np.minimum(np.log1p(-_CHANGED_HAZARD * hazard) - np.log1p(-hazard), _MOST_SURPRISE)
        self._surprise: Floats = np.cumsum(ratios) - ratios
        self._running_surprise = self._surprise_of(running)
        self._log_survival = np.concatenate([[0.0], np.cumsum(np.log1p(-hazard))])

        ahead = np.interp(_EDGES[:-1, None] + STRETCH_STARTS, _EDGES, self._log_survival)
        self._outlook: Floats = np.exp(ahead - self._log_survival[:-1, None])
        survival = np.exp(self._log_survival)
        areas = np.diff(_EDGES) * (survival[:-1] + survival[1:]) / 2
        self._means: list[float] = [0.0, *np.cumsum(areas).tolist()]
        self.long_tokens = _EDGE_LIST[np.count_nonzero(survival[:-1] >= 0.02)]

    @staticmethod
    def _buckets(tokens: Floats) -> NDArray[np.intp]:
        return _EDGES[1:-1].searchsorted(tokens, side="right")

    def mean(self, max_tokens: float) -> float:
        tokens = self._first_guess_tokens
        if self.settled:
            tokens = self._means[bisect_left(_EDGE_LIST, max_tokens, 0, _BUCKETS)]
        return tokens if tokens < max_tokens else max_tokens

    def outlook(self, tokens: Floats) -> Floats:
        """For answers this far along, the chance of still running as each stretch begins."""
        outlook: Floats = self._outlook[self._buckets(tokens)]
        return outlook

    @property
    def first_outlook(self) -> Floats:
        outlook: Floats = self._outlook[0]
        return outlook

    def log_survival(self, tokens: Floats) -> Floats:
        logs: Floats = np.interp(tokens, _EDGES, self._log_survival)
        return logs

    def export(self) -> list[float]:
        return self._ended + self._cut_short

    def adopt(self, counts: Sequence[float]) -> None:
        """Start from what was learned elsewhere. Ignores nonsense."""
        if len(counts) == 2 * _BUCKETS and all(0 <= c <= 1e6 for c in counts):
            self._ended, self._cut_short = np.array(counts, float).reshape(2, -1).tolist()
            self.known = round(sum(counts))
            self.fit(())
