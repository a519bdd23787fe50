"""What one backend's gates last said, so that a waiting request is not judged at every event."""

import math
from typing import NamedTuple

from admission.denial import Denial

_MOST_KEPT = 64  # more than one round of the scheduler tries


class _Kept(NamedTuple):
    denial: Denial
    size: int
    until: float


class DenialCache:
    """A denial is kept for an asker, which is one request or a kind of request."""

    def __init__(self, now: float) -> None:
        self.closed: Denial | None = None  # why it takes no request at all
        self.recheck_at = now  # until when that answer stands
        self._kept: dict[object, _Kept] = {}

    def set_closed(self, denial: Denial | None, until: float) -> None:
        self.closed, self.recheck_at = denial, until

    def get(self, asker: object, size: int, now: float) -> Denial | None:
        """What was denied at one size is denied at any larger."""
        kept = self._kept.get(asker)
        return kept.denial if kept and now < kept.until and size >= kept.size else None

    def put(self, asker: object, size: int, denial: Denial, until: float) -> None:
        if len(self._kept) > _MOST_KEPT:
            self._kept.clear()
        self._kept[asker] = _Kept(denial, size, until)

    def load_rose(self) -> None:
        """Added load cannot make a denied request pass, so those denials are kept."""
        self.recheck_at = -math.inf

    def load_fell(self, *, to_nothing: bool) -> None:
        self.recheck_at = -math.inf
        if self._kept:
            kept = () if to_nothing else self._kept.items()
            self._kept = {asker: k for asker, k in kept if not k.denial.gate.cleared_by_release}

    def clear(self) -> None:
        self.recheck_at = -math.inf
        self._kept.clear()
