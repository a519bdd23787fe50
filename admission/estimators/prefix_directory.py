"""Which replicas have each block, so that finding a prefix does not mean asking them all."""

from typing import Generic, TypeVar

Holder = TypeVar("Holder")


class PrefixDirectory(Generic[Holder]):
    """The inverse of one pool's prefix indexes, which keep it up to date and so bound it.

    A holder names itself by a tuple of one. Most blocks have one holder, and share that tuple.
    """

    def __init__(self) -> None:
        self.holders: dict[object, tuple[Holder, ...]] = {}

    def add(self, block: object, holder: tuple[Holder]) -> None:
        others = self.holders.get(block)
        self.holders[block] = others + holder if others else holder

    def remove(self, block: object, holder: tuple[Holder]) -> None:
        holders = self.holders.pop(block, ())
        if len(holders) > 1:
            at = holders.index(holder[0])
            self.holders[block] = holders[:at] + holders[at + 1 :]
