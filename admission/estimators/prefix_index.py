"""Remembers which prompt prefixes one replica probably has in its cache."""

import bisect
from collections import OrderedDict

from admission.estimators.ewma import Ratio
from admission.estimators.prefix_directory import PrefixDirectory
from admission.request import Request

# An entry is a block of about 256 tokens, or the unhashed end of a context, which may be tiny. So
# their number is bounded too: by the cache's size, and within these limits whatever that is.
_TOKENS_PER_ENTRY = 64
_LEAST_ENTRIES, _MOST_ENTRIES = 4096, 262_144
_UNKNOWN_CACHE_TOKENS = 500_000


class PrefixIndex:
    """An approximate index of the engine's cache: the same size, LRU, and tails out first."""

    def __init__(self) -> None:
        self.set_capacity(None)
        self._directory: PrefixDirectory[PrefixIndex] | None = None
        self._as_holder: tuple[PrefixIndex] = (self,)
        self.shared_tokens = 0.0  # counted more than once in the running requests' contexts
        self.hit_rate: float | None = None
        self.blocks: OrderedDict[object, float] = OrderedDict()
        self._tokens = 0.0
        self._holders: dict[int, int] = {}
        self._expected_hits = 0.0
        self._trust = Ratio(0.9, initial=1.0, weight=10_000)
        self._hits = Ratio(0.9, initial=0.0)

    def set_capacity(self, tokens: int | None) -> None:
        self._capacity_tokens = tokens or _UNKNOWN_CACHE_TOKENS
        entries = self._capacity_tokens // _TOKENS_PER_ENTRY
        self._most_entries = min(max(entries, _LEAST_ENTRIES), _MOST_ENTRIES)

    def list_in(self, directory: "PrefixDirectory[PrefixIndex] | None") -> None:
        """From now on its blocks are in this directory, and in no other."""
        if directory is self._directory:
            return
        for block in self.blocks:
            if self._directory is not None:
                self._directory.remove(block, self._as_holder)
            if directory is not None:
                directory.add(block, self._as_holder)
        self._directory = directory

    @property
    def trust(self) -> float:
        """The part of the hits expected here that the engine's counters confirm."""
        return min(1.0, self._trust.value)

    def cached_tokens(self, request: Request) -> int:
        return int(self._remembered_tokens(request) * self.trust)

    def cached_blocks(self, prefix: tuple[int, ...]) -> int:
        blocks = self.blocks
        if not prefix or prefix[0] not in blocks:
            return 0
        return bisect.bisect(prefix, 0, 1, key=lambda block: block not in blocks)

    def _remembered_tokens(self, request: Request) -> float:
        if not (blocks := self.cached_blocks(request.prefix)):
            return 0.0
        return min(request.prefix_tokens * blocks / len(request.prefix), request.prompt_tokens - 1)

    def held_tokens(self, request: Request) -> float:
        """The part of this prompt that running requests hold, and that needs no new memory."""
        held = 0
        for block in request.prefix:
            if block not in self._holders:
                break
            held += 1
        return request.prefix_tokens * held / len(request.prefix) if held else 0.0

    def hold(self, request: Request) -> None:
        self._expected_hits += self._remembered_tokens(request)
        self.shared_tokens += self.held_tokens(request)
        for block in request.prefix:
            self._holders[block] = self._holders.get(block, 0) + 1
        self.remember(request.prefix, request.prefix_tokens)

    def note_foreign(self, prefix: tuple[int, ...], prefix_tokens: int) -> None:
        """Another gateway's prompt, whose hits the engine counts with ours."""
        self._expected_hits += prefix_tokens * self.cached_blocks(prefix) / len(prefix)
        self.remember(prefix, prefix_tokens)

    def release(self, request: Request, output_tokens: int) -> None:
        for block in request.prefix:
            self._holders[block] -= 1
            if not self._holders[block]:
                del self._holders[block]
        still_held = self.held_tokens(request)
        self.shared_tokens = max(0.0, self.shared_tokens - still_held) if self._holders else 0.0
        # The rest of the context has no hash here, but it pushes older blocks out all the same.
        unhashed = max(0, request.prompt_tokens - request.prefix_tokens) + output_tokens
        self.blocks[object()] = unhashed
        self._tokens += unhashed
        self.remember(request.prefix, request.prefix_tokens)

    def remember(self, prefix: tuple[int, ...], prefix_tokens: int) -> None:
        blocks, directory = self.blocks, self._directory
        block_tokens = prefix_tokens / max(len(prefix), 1)
        for block in reversed(prefix):
            if block in blocks:
                blocks.move_to_end(block)
            else:
                blocks[block] = block_tokens
                self._tokens += block_tokens
                if directory is not None:
                    directory.add(block, self._as_holder)
        while blocks and (self._tokens > self._capacity_tokens or len(blocks) > self._most_entries):
            oldest, tokens = blocks.popitem(last=False)
            self._tokens -= tokens
            if directory is not None:
                directory.remove(oldest, self._as_holder)

    def forget(self) -> None:
        if self._directory is not None:
            for block in self.blocks:
                self._directory.remove(block, self._as_holder)
        self.blocks.clear()
        self._tokens = 0.0

    def correct(self, queried_tokens: float, hit_tokens: float) -> None:
        """Compare with what the engine counted since the last call."""
        if queried_tokens > 0 and hit_tokens >= 0:
            self._hits.add(hit_tokens, queried_tokens)
            self.hit_rate = self._hits.value
            self._trust.add(min(hit_tokens, 1.5 * self._expected_hits), self._expected_hits)
            self._expected_hits = 0.0
