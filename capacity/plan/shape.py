"""The averages of a set of requests that decide what serving them costs."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True, slots=True)
class Shape:
    """Of one sequence. A request with a list of prompts, or with `n`, has several."""

    prompt_tokens: float
    output_tokens: float
    cached_tokens: float  # of the prompt, found in the prefix cache
    attention_pairs: float  # in one prefill
    context_tokens: float  # of a decoding sequence; long answers weigh more, as they stay longer
    long_prompt_tokens: float  # uncached, at the 90th percentile: the prompt that TTFT is judged on
    longest_tokens: int  # prompt and output together
    shared_tokens: float = 0  # a prefix that all requests have, and the cache holds once
    sequences: float = 1  # in a request

    @property
    def uncached_tokens(self) -> float:
        return self.prompt_tokens - self.cached_tokens

    @classmethod
    def of(
        cls,
        prompts: Sequence[float],
        outputs: Sequence[float],
        cached: Sequence[float],
        shared_tokens: float = 0,
        prompt_counts: Sequence[int] = (1,),
        sequence_counts: Sequence[int] = (1,),
    ) -> "Shape":
        prompt = np.asarray(prompts, dtype=float)
        output = np.maximum(np.asarray(outputs, dtype=float), 1)
        uncached = np.maximum(prompt - np.asarray(cached, dtype=float), 1)
        sequences = np.broadcast_to(sequence_counts, prompt.shape)
        computed = uncached * np.asarray(prompt_counts) / sequences  # `n` sequences share a prompt
        return cls(
            prompt_tokens=float(np.average(prompt, weights=sequences)),
            output_tokens=float(np.average(output, weights=sequences)),
            cached_tokens=float(np.average(prompt - computed, weights=sequences)),
            attention_pairs=float(
                np.average(computed * (prompt - uncached / 2), weights=sequences)
            ),
            context_tokens=float(np.average(prompt + output / 2, weights=output * sequences)),
            long_prompt_tokens=float(np.percentile(uncached, 90)),
            longest_tokens=int((prompt + output).max()),
            shared_tokens=shared_tokens,
            sequences=float(sequences.mean()),
        )

    @classmethod
    def fixed(cls, prompt_tokens: float, output_tokens: float, prefix_tokens: float = 0) -> "Shape":
        return cls.of([prompt_tokens], [output_tokens], [prefix_tokens], prefix_tokens)
