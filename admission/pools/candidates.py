"""The backends that some requests may go to, and which of them to look at.

Events come in proportion to the size of a fleet. So if each event looks at a fixed number of
backends, each backend is looked at as often as in a small fleet, and a request costs the same.
"""

from operator import attrgetter
from random import Random

from admission.estimators.prefix_directory import PrefixDirectory
from admission.estimators.prefix_index import PrefixIndex
from admission.ledger.ledger import Ledger
from admission.request import Request

# So many backends are taken at a time from a longer list. The best of so many is as good as any.
FEW = 16


class Candidates:
    __slots__ = ("_by_index", "_directory", "_next", "_random", "_ring", "all", "many")

    def __init__(self, backends: list[Ledger], directory: PrefixDirectory[PrefixIndex]) -> None:
        """`directory` is their pool's. Only where there are many are they listed in it."""
        self.all = backends
        self.many = len(backends) > FEW
        self._next = 0
        self._ring: list[Ledger] = []
        self._directory = directory
        if self.many:
            self._random = Random(0)
            self._by_index = {backend.prefixes: backend for backend in backends}
            for backend in backends:
                backend.prefixes.list_in(directory)
            # Like replicas are listed together, and a stretch of the ring should hold all kinds.
            self._ring = self._random.sample(backends, len(backends))
            self._ring += self._ring[:FEW]

    def some(self, random: Random) -> list[Ledger]:
        """A few at random. Like `all`, the list is not the caller's to change."""
        if not self.many:
            return self.all
        start = int(random.random() * len(self.all))
        return self._ring[start : start + FEW]

    def in_turn(self) -> list[Ledger]:
        """The next few, so that all come up before any does again."""
        if not self.many:
            return self.all
        start, self._next = self._next, (self._next + FEW) % len(self.all)
        return self._ring[start : start + FEW]

    def warmest(self, request: Request) -> Ledger | None:
        """The least loaded of those that have most of its prefix, or of a few if many have."""
        prefix, holders = request.prefix, self.all
        known, most, blocks = 0, len(prefix), 1  # most prompts are new, so the first block is first
        while known < most:
            if found := self._having(prefix[blocks - 1], holders):
                known, holders = blocks, found
            else:
                most = blocks - 1
            blocks = (known + most + 1) // 2
        return min(holders, key=attrgetter("sequences")) if known else None

    def _having(self, block: int, having_earlier: list[Ledger]) -> list[Ledger]:
        if not self.many:
            return [backend for backend in having_earlier if block in backend.prefixes.blocks]
        holders = self._directory.holders.get(block, ())
        start = self._random.randrange(len(holders)) if len(holders) > FEW else 0
        found: list[Ledger] = []
        for at in range(start - len(holders), start):
            if backend := self._by_index.get(holders[at]):
                found.append(backend)
                if len(found) == FEW:
                    break
        return found


def including(backends: list[Ledger], backend: Ledger | None) -> list[Ledger]:
    return backends if backend is None or backend in backends else [backend, *backends]
