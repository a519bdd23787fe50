"""The averages of a set of requests that decide what serving them costs."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True, slots=True)
class Shape:
    prompt_tokens: float
    output_tokens: float
    cached_tokens: float  # of the prompt, found in the prefix cache
    attention_pairs: float  # in one prefill
    context_tokens: float  # of a decoding sequence; long answers weigh more, as they stay longer
    long_prompt_tokens: float  # uncached, at the 90th percentile: the prompt that TTFT is judged on
    longest_tokens: int  # prompt and output together
    shared_tokens: float = 0  # a prefix that all requests have, and the cache holds once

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
    ) -> "Shape":
        prompt = np.asarray(prompts, dtype=float)
        output = np.maximum(np.asarray(outputs, dtype=float), 1)
        uncached = np.maximum(prompt - np.asarray(cached, dtype=float), 1)
        return cls(
            prompt_tokens=float(prompt.mean()),
            output_tokens=float(output.mean()),
            cached_tokens=float((prompt - uncached).mean()),
            attention_pairs=float((uncached * (prompt - uncached / 2)).mean()),
            context_tokens=float(np.average(prompt + output / 2, weights=output)),
            long_prompt_tokens=float(np.percentile(uncached, 90)),
            longest_tokens=int((prompt + output).max()),
            shared_tokens=shared_tokens,
        )

    @classmethod
    def fixed(cls, prompt_tokens: float, output_tokens: float, prefix_tokens: float = 0) -> "Shape":
        return cls.of([prompt_tokens], [output_tokens], [prefix_tokens], prefix_tokens)
