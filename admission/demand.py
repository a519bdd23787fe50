"""What one route asks of one pool, shed requests included, and how many replicas that takes."""

from collections.abc import Iterable

from admission.backend import Backend
from admission.claim import Job
from admission.decay import Rate, Ratio
from admission.pacing import AIM

_WINDOW_S = 20.0


class Demand:
    def __init__(self, now: float) -> None:
        self.tpot_s: float | None = None
        self.last_at = now
        self._sequences = Rate(_WINDOW_S, now)
        self._context_tokens = Rate(_WINDOW_S, now)
        self._prefill_tokens = Rate(_WINDOW_S, now)
        self._attention_pairs = Rate(_WINDOW_S, now)
        self._output = Ratio(0.995, initial=0.0)
        self._output_squared = Ratio(0.995, initial=0.0)

    def arrived(self, job: Job, now: float) -> None:
        request, tokens = job.ticket.request, job.prefill_tokens
        self.last_at = now
        prompts = max(request.prompts, 1)
        context_tokens = (tokens + job.cached_tokens) / prompts
        self._sequences.add(request.sequences, now)
        self._context_tokens.add(request.sequences * context_tokens, now)
        self._prefill_tokens.add(tokens, now)
        self._attention_pairs.add(tokens * (context_tokens - tokens / prompts / 2), now)

    def completed(self, output_tokens: float) -> None:
        self._output.add(output_tokens)
        self._output_squared.add(output_tokens**2)

    def per_second(self, now: float) -> tuple[float, float, float, float]:
        """Prompt tokens, output tokens, KV tokens read and attention pairs."""
        sequences = self._sequences.per_second(now)
        kv_reads = self._context_tokens.per_second(now) * self._output.value
        kv_reads += sequences * self._output_squared.value / 2
        return (
            self._prefill_tokens.per_second(now),
            sequences * self._output.value,
            kv_reads,
            self._attention_pairs.per_second(now),
        )


def replicas_needed(demands: Iterable[Demand], backend: Backend, now: float) -> float:
    """How many replicas like this one the demands would fill to the limit.

    Apart from the work that requests bring, a replica pays a base cost for every step. How often it
    must step is set by whichever is tightest: the TPOT target, its slots or its KV cache.
    """
    speed = backend.speed
    work_s = output_tokens = kv_reads = 0.0
    targets_s = []
    for demand in demands:
        prompt, output, reads, pairs = demand.per_second(now)
        work_s += prompt * speed.token_s + pairs * speed.pair_s
        work_s += output * speed.sequence_s + reads * speed.read_s
        output_tokens += output
        kv_reads += reads
        if demand.tpot_s is not None and now - demand.last_at < 3 * _WINDOW_S:
            targets_s.append(max(demand.tpot_s, backend.least_tpot_s))
    steps = output_tokens / (backend.evidence.engine_slots or backend.configured_slots)
    if backend.kv_capacity:
        steps = max(steps, kv_reads / (0.9 * backend.kv_capacity))
    replicas = work_s + steps * speed.base_s
    if targets_s:
        replicas = max(replicas, work_s / (1 - speed.base_s / (AIM * min(targets_s))))
    return replicas
