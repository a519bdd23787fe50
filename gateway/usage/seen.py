"""Which lines of each gateway's log have been read, at a bit for each line."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Protocol, TypeVar

_PAGE_LINES = 2**15
_FULL = bytearray(b"\xff" * (_PAGE_LINES // 8))  # stands for every page that has filled
MOST_PAGES = 100_000  # that have not filled; 400 MB


class Numbered(Protocol):
    log_id: str | None
    log_line: int | None


Line = TypeVar("Line", bound=Numbered)


class SeenLines:
    def __init__(self) -> None:
        self.repeats = 0
        self.open_pages = 0
        self._logs: dict[str, dict[int, bytearray]] = defaultdict(dict)

    def new_among(self, lines: Sequence[Line]) -> list[Line]:
        """A line with no number, as version 0.1 wrote them, is always new."""
        new = []
        page_of, first, page = None, 0, _FULL
        for line in lines:
            if (log_id := line.log_id) is not None and (number := line.log_line) is not None:
                if log_id != page_of or not 0 <= (place := number - first) < _PAGE_LINES:
                    index, place = divmod(number, _PAGE_LINES)
                    page_of, first, page = log_id, number - place, self._page(log_id, index)
                byte, bit = place >> 3, 1 << (place & 7)
                if page[byte] & bit:
                    continue
                page[byte] |= bit
            new.append(line)
        self.repeats += len(lines) - len(new)
        return new

    def missing(self) -> int:
        """Between the first line that was read of each log and its last."""
        missing = 0
        for pages in self._logs.values():
            low, high = min(pages), max(pages)
            first = low * _PAGE_LINES + ((bits := _bits(pages[low])) & -bits).bit_length()
            last = high * _PAGE_LINES + _bits(pages[high]).bit_length()
            missing += last - first + 1 - sum(_bits(page).bit_count() for page in pages.values())
        return missing

    def _page(self, log_id: str, index: int) -> bytearray:
        pages = self._logs[log_id]
        if index not in pages:
            if (before := pages.get(index - 1)) is not _FULL and before == _FULL:
                pages[index - 1] = _FULL
                self.open_pages -= 1
            pages[index] = bytearray(len(_FULL))
            self.open_pages += 1
        return pages[index]


def _bits(page: bytearray) -> int:
    return int.from_bytes(page, "little")
