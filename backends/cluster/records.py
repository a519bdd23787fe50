"""What is stored in Redis, as MessagePack. A change that older gateways would misread needs a new
`store.FORMAT`; a field with a default may be added to a dataclass without one.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple, TypeVar

import msgspec

from admission.sharing import Hint, Learned, Report, Sent

_LARGEST = 2.0**53  # past this a float no longer counts in ones


class Order(NamedTuple):
    given_at: float  # wall time, and later than that of the order it replaces
    value: str  # empty when lifted


@dataclass(frozen=True, slots=True)
class HintBatch:
    gateway: str
    hints: list[Hint]


@dataclass(frozen=True, slots=True)
class Announcement:
    gateway: str
    sent: dict[str, Sent]  # by backend


@dataclass(frozen=True, slots=True)
class Knowledge:
    admission: Learned
    calibrations: dict[str, list[float]]  # of prompt sizes, by model


Record = TypeVar("Record", Order, Report, HintBatch, Announcement, Knowledge)


def encode(record: Record) -> bytes:
    return msgspec.msgpack.encode(record, enc_hook=float)  # the hook is for numpy's scalars


def decode(data: bytes, kind: type[Record]) -> Record | None:
    """None for anything that no gateway would have written."""
    try:
        record = msgspec.msgpack.decode(data, type=kind)
    except (ValueError, RecursionError):
        return None
    return record if all(0 <= amount < _LARGEST for amount in _amounts(record)) else None


def _amounts(record: object) -> Iterator[float]:
    """The numbers that would go into the ledger unchecked."""
    if isinstance(record, Order):
        yield record.given_at
    elif isinstance(record, HintBatch):
        yield from (hint.prefix_tokens for hint in record.hints)
    elif isinstance(record, Announcement):
        for sent in record.sent.values():
            yield from sent
    elif isinstance(record, Report):
        for (slots, fraction), demand in record.claims.stakes.values():
            yield from (slots, fraction, demand)
        yield from record.demand_replicas.values()
        for load in record.loads.values():
            yield from (amount or 0 for amount in load)
        for open_requests, requests, tokens in record.tenants.values():
            yield from (open_requests, requests.used, tokens.used)
            yield from (abs(requests.total), abs(tokens.total))
