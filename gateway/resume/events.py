"""What this folder shares: server-sent events as JSON, the kinds of output, and the one error."""

import re
from enum import Enum, auto
from typing import Any

import msgspec

Json = dict[str, Any]
DONE = b"data: [DONE]\n\n"
_EVENT = re.compile(rb".*?\n\r?\n|.+", re.DOTALL)
_OBJECT = msgspec.json.Decoder(dict)
# What a server's JSON raises when it is not of the shape that vLLM's has.
MISSHAPEN = (ValueError, LookupError, TypeError, AttributeError, RecursionError)


class NotResumable(Exception):
    """The message says why, for the access log. It never quotes a prompt or an answer."""


class OutputKind(Enum):
    REASONING = auto()
    TEXT = auto()
    OTHER = auto()  # such as a tool call, which no other backend could take up halfway


def split_events(data: bytes) -> list[bytes]:
    if b"\r" not in data and data.endswith(b"\n\n"):
        return [event + b"\n\n" for event in data[:-2].split(b"\n\n")]
    return _EVENT.findall(data)


def parse(data: bytes) -> Json:
    parsed: Json = _OBJECT.decode(data)
    return parsed


def encode_chunk(chunk: Json) -> bytes:
    return b"data: %b\n\n" % msgspec.json.encode(chunk)


def encode_named(event: Json) -> bytes:
    return b"event: %b\n%b" % (event["type"].encode(), encode_chunk(event))


def outputs_in(choice: Json) -> list[tuple[OutputKind, str]]:
    """Of a chat or completion chunk's choice, in the order in which they were generated."""
    delta = choice.get("delta") or {"content": choice.get("text")}
    found = [(OutputKind.REASONING, "reasoning"), (OutputKind.TEXT, "content")]
    found += [(OutputKind.OTHER, name) for name in delta.keys() - {"role", "reasoning", "content"}]
    return [(kind, name) for kind, name in found if delta.get(name)]
