"""Turns an arrival into a request with the right number of tokens and the right shared prefix."""

import random
from dataclasses import dataclass, replace
from enum import StrEnum
from typing import Any

import msgspec

from backends.protocol.apis import Dialect
from capacity.prompts import chat_body, filler
from capacity.workloads import Arrival


class Endpoint(StrEnum):
    CHAT = "chat"
    COMPLETIONS = "completions"

    @property
    def path(self) -> str:
        return "/v1/chat/completions" if self is Endpoint.CHAT else "/v1/completions"

    @property
    def dialect(self) -> Dialect:
        return Dialect(self.value)


class OutputLength(StrEnum):
    """How an answer is made to end where the schedule says."""

    EXACT = "exact"  # max_tokens with ignore_eos
    CAPPED = "capped"  # max_tokens alone, for a server that refuses ignore_eos
    HIDDEN = "hidden"  # in the seed, which only a modelled GPU reads; a gateway cannot see it


@dataclass(frozen=True, slots=True)
class Wording:
    """What one server needs, and how its tokenizer counts our text."""

    model: str
    endpoint: Endpoint = Endpoint.CHAT
    output_length: OutputLength = OutputLength.EXACT
    template_tokens: int = 0
    tokens_per_word: float = 1.0

    def suited_to(self, arrival: Arrival) -> "Wording":
        """Only completions take a list of prompts, and they have no template."""
        if arrival.prompts > 1 and self.endpoint is Endpoint.CHAT:
            return replace(self, endpoint=Endpoint.COMPLETIONS, template_tokens=0)
        return self

    def text(self, arrival: Arrival, hash_tokens: int, salt: str, number: int) -> str:
        """Prompts with one salt share the blocks that their hashes share, and nothing else."""
        words = max(1, self._words_in(arrival.prompt_tokens // arrival.prompts))
        parts = []
        written = 0
        for blocks, block in enumerate(arrival.prefix, start=1):
            until = min(words, self._words_in(blocks * hash_tokens))
            parts.append(filler(until - written, random.Random(f"{salt} block {block}")))
            written = until
        parts.append(filler(words - written, random.Random(f"{salt} request {number}")))
        return "".join(parts)

    def body(self, arrival: Arrival, text: str, *more_texts: str) -> bytes:
        output_tokens = max(1, arrival.output_tokens)
        fields: dict[str, Any] = chat_body(self.model, text, output_tokens, arrival.max_tokens)
        if self.output_length is not OutputLength.HIDDEN:
            del fields["seed"]
            fields["max_tokens"] = output_tokens
        if self.output_length is OutputLength.EXACT:
            fields["ignore_eos"] = True
        if self.endpoint is Endpoint.COMPLETIONS:
            del fields["messages"]
            fields["prompt"] = [text, *more_texts] if more_texts else text
            fields["max_tokens"] = fields["max_tokens"] or output_tokens  # null would mean 16
        if (choices := arrival.sequences // (1 + len(more_texts))) > 1:
            fields["n"] = choices
        fields["stream"] = arrival.streaming
        if arrival.streaming:
            fields["stream_options"] = {"include_usage": True}
        return msgspec.json.encode(fields)

    def _words_in(self, tokens: int) -> int:
        return max(0, round((tokens - self.template_tokens) / self.tokens_per_word))
