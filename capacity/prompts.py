"""Requests of a chosen size, for a simulated or a real server."""

import random
from typing import Any

from capacity.replica.lengths import seed_for

# Common enough to be one token each, with the space before them, in any English vocabulary.
_WORDS = (
    "the and for that with this from have will your about which their there would other after "
    "first water river house light small large world place point group night story paper music"
)
_TOKENS = [f" {word}" for word in _WORDS.split()]


def filler(tokens: int, rng: random.Random) -> str:
    """Text of that many tokens, which shares no cached prefix with any other."""
    return "".join(rng.choices(_TOKENS, k=tokens))


def chat_body(model: str, text: str, output_tokens: int, max_tokens: int | None) -> dict[str, Any]:
    """A streaming request whose answer a modelled GPU ends after `output_tokens`."""
    return {
        "model": model,
        "messages": [{"role": "user", "content": text}],
        "max_tokens": max_tokens,
        "seed": seed_for(output_tokens),
        "stream": True,
    }
