"""A replica under steady arrivals, and the highest rate at which it keeps its targets.

With B sequences decoding at r requests a second, prompts take a share f = r x prefill of the time:

    TPOT = step(B) / (1 - f)        B = r x output tokens x TPOT

Solved for r, that is r = B / (output tokens x step(B) + B x prefill). So B fixes everything else,
and the search for capacity is over B.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from enum import StrEnum
from functools import cached_property

from admission.policy import Slo
from capacity.plan.deployment import Deployment
from capacity.plan.shape import Shape
from capacity.plan.speed import CALIBRATION, SpeedCalibration, step_model

_FEWEST_SEQUENCES = 1e-6
_NUDGE = 1.001
_BISECTIONS = 32  # of the logarithm of the batch: far finer than the model is accurate


class Limit(StrEnum):
    TPOT = "tpot"
    TTFT = "ttft"
    KV = "kv"
    SLOTS = "slots"
    TOKEN_BUDGET = "token_budget"
    THROUGHPUT = "throughput"  # a larger batch would complete no more requests


@dataclass(frozen=True, slots=True)
class OperatingPoint:
    rate_rps: float
    sequences: float  # decoding, in the whole replica
    ttft_s: float
    tpot_s: float
    prefill_share: float
    kv_share: float
    step_tokens: float


@dataclass(frozen=True, slots=True)
class EstimatedCapacity:
    rate_rps: float  # 0 when even an idle replica misses a target
    limited_by: Limit
    point: OperatingPoint


@dataclass(frozen=True)
class SteadyState:
    deployment: Deployment
    shape: Shape
    calibration: SpeedCalibration = CALIBRATION

    def at_sequences(self, sequences: float) -> OperatingPoint:
        deployment, shape = self.deployment, self._served_shape
        lanes = deployment.layout.lanes
        batch = sequences / lanes
        speed = step_model(deployment, batch, shape.context_tokens, self.calibration)
        kv_tokens = batch * shape.context_tokens
        step_s = speed.step_s(0, batch, kv_tokens, 0)

        # What a prompt adds depends on how full its steps are. Several may arrive in one step.
        budget = max(deployment.max_num_batched_tokens - batch, 1)
        in_step = min(shape.uncached_tokens * max(batch / shape.output_tokens, 1), budget)
        steps = shape.uncached_tokens / in_step
        mixed_s = speed.step_s(in_step, batch, kv_tokens, shape.attention_pairs / steps)
        prefill_s = steps * (mixed_s - step_s)
        lane_rps = batch / (shape.output_tokens * step_s + batch * prefill_s)
        share = lane_rps * prefill_s
        tpot_s = step_s / (1 - share)

        # A first token waits for the prompts ahead of it, then for the steps that hold its own.
        judged = shape.long_prompt_tokens
        pairs = judged * (shape.cached_tokens + judged / 2)
        chunks = math.ceil(judged / budget)
        own_s = chunks * speed.step_s(judged / chunks, batch, kv_tokens, pairs / chunks)
        queue_s = prefill_s * share / (1 - share)

        return OperatingPoint(
            rate_rps=lane_rps * lanes / shape.sequences,
            sequences=sequences,
            ttft_s=speed.front_end_s + queue_s + own_s,
            tpot_s=tpot_s,
            prefill_share=share,
            kv_share=deployment.kv_share(sequences, shape.context_tokens, shape.shared_tokens),
            step_tokens=batch + lane_rps * tpot_s * shape.uncached_tokens,
        )

    def at_rate(self, rate_rps: float) -> OperatingPoint:
        """The point at this rate, or at the highest rate that the engine's limits allow."""
        return self._highest(
            lambda point: point.rate_rps <= rate_rps and self._broken(point, Slo()) is None
        )

    def capacity(self, slo: Slo) -> EstimatedCapacity:
        idle = self.at_sequences(_FEWEST_SEQUENCES)
        if limit := self._broken(idle, slo):
            return EstimatedCapacity(0.0, limit, idle)
        point = self._highest(lambda point: self._broken(point, slo) is None)
        beyond = self.at_sequences(point.sequences * _NUDGE)
        return EstimatedCapacity(point.rate_rps, self._broken(beyond, slo) or Limit.SLOTS, point)

    @cached_property
    def _served_shape(self) -> Shape:
        """A recurrent model resumes a prefix only at the end of one of its long blocks."""
        shape, block = self.shape, self.deployment.block_tokens
        if not self.deployment.model.states:
            return shape
        shared = shape.shared_tokens // block * block
        cached = shared if shape.shared_tokens else max(shape.cached_tokens - block / 2, 0)
        lost = max(shape.cached_tokens - cached, 0)
        return replace(
            shape,
            cached_tokens=shape.cached_tokens - lost,
            shared_tokens=shared,
            long_prompt_tokens=shape.long_prompt_tokens + lost,
            attention_pairs=shape.attention_pairs + lost * (cached + lost / 2),
        )

    def _highest(self, holds: Callable[[OperatingPoint], bool]) -> OperatingPoint:
        """The busiest point at which a condition holds, given that load only ever breaks it."""
        low, high = _FEWEST_SEQUENCES, float(self.deployment.slots)
        for _ in range(_BISECTIONS):
            middle = math.sqrt(low * high)
            if holds(self.at_sequences(middle)):
                low = middle
            else:
                high = middle
        return self.at_sequences(low)

    def _broken(self, point: OperatingPoint, slo: Slo) -> Limit | None:
        # An answer of one token has no gaps to judge.
        if slo.tpot_s is not None and self.shape.output_tokens > 1 and point.tpot_s > slo.tpot_s:
            return Limit.TPOT
        if slo.ttft_s is not None and point.ttft_s > slo.ttft_s:
            return Limit.TTFT
        if point.kv_share > 1:
            return Limit.KV
        if point.sequences > self.deployment.slots:
            return Limit.SLOTS
        if point.step_tokens > self.deployment.max_num_batched_tokens:
            return Limit.TOKEN_BUDGET
        if self.at_sequences(point.sequences * _NUDGE).rate_rps < point.rate_rps:
            return Limit.THROUGHPUT
        return None
