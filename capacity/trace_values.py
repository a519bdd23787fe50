"""One cell of a trace. Each parser raises ValueError with the value and the fix."""

import math
import re
from datetime import UTC, datetime
from typing import Any

from capacity.workloads import MAX_TOKENS

_DAY_S = 86_400
_UNIT_S = {"ms": 1e-3, "millis": 1e-3, "us": 1e-6, "ns": 1e-9}
# An epoch time's size gives its unit: each of these is 1973 in one unit and 5138 in the next.
_EPOCH_UNIT_S = ((1e17, 1e-9), (1e14, 1e-6), (1e11, 1e-3), (1e8, 1.0))
_GROUPED = re.compile(r"[1-9]\d{0,2}([,.'’_\s])\d{3}(?:\1\d{3})*")
_DECIMAL = re.compile(r"[+-]?(?:\d+(?:[.,]\d*)?|[.,]\d+)(?:[eE][+-]?\d+)?")
_GROUPED_DECIMAL = re.compile(_GROUPED.pattern + r"(?!\1)[.,]\d+")
_YEAR_FIRST = re.compile(r"(\d{4})[/.](\d\d?)[/.](\d\d?)")
_YEAR_LAST = re.compile(r"(\d\d?)([/.-])(\d\d?)\2(\d{4}|\d\d)\b")
_TIME_OF_DAY = re.compile(r"(\d\d?):(\d\d)(?::(\d\d(?:[.,]\d+)?))?\s*([AP]M)?$")
_FLAGS = {
    **dict.fromkeys(["true", "yes", "y", "t", "1"], True),
    **dict.fromkeys(["false", "no", "n", "f", "0"], False),
}


def parse_tokens(value: Any, name: str) -> int:
    if value is None:
        raise ValueError(f"{name} is missing")
    text = str(value).strip()
    # A count has no thousandths, so 4.808 can only be 4,808; but 512.000 could be either.
    if isinstance(value, str) and _GROUPED.fullmatch(text):
        if text[-4:] == ".000" and len(text) > 6:
            raise ValueError(f"{name} {_shown(value)} is ambiguous; write it in digits alone")
        text = re.sub(r"\D", "", text)
    number = float(text.replace(",", ".")) if _DECIMAL.fullmatch(text) else math.nan
    if not 0 <= number <= MAX_TOKENS or number != int(number):
        raise ValueError(f"{name} must be a whole number of tokens, not {_shown(value)}")
    return int(number)


def parse_flag(value: Any, name: str) -> bool:
    flag = _FLAGS.get(str(value).lower())
    if flag is None:
        raise ValueError(f"{name} must be true or false, not {_shown(value)}")
    return flag


def parse_name(value: Any) -> str:
    return str(value).encode(errors="replace").decode()  # JSON can hold half a character


def parse_hashes(value: Any) -> list[str]:
    if isinstance(value, str):
        return re.findall(r"[\w-]+", value)
    if not isinstance(value, list):
        raise ValueError(f"hash_ids must be a list, not {_shown(value)}")
    return [str(block) for block in value]


class Times:
    """Reads a column of times as seconds, and insists that they are all of one kind."""

    def __init__(self, unit: str | None, offsets_in_ms: bool) -> None:
        self._unit_s = _UNIT_S.get(unit, 1.0) if unit else None
        self._offset_unit_s = 1e-3 if offsets_in_ms else 1.0
        self._kind: str | None = None
        self._first_day: tuple[str, ...] | None = None
        self._last_s = 0.0

    def parse(self, value: str) -> float:
        text = value.strip()
        if not text:
            raise ValueError("the time is missing")
        if grouped := _GROUPED_DECIMAL.fullmatch(text):
            text = text.replace(grouped[1], "")
        if _DECIMAL.fullmatch(text):
            kind, seconds = self._number(text)
        elif clock := _TIME_OF_DAY.match(text.upper()):
            kind, seconds = "a time of day", self._time_of_day(clock)
        else:
            kind, seconds = "a date", self._date(text)
        self._kind = self._kind or kind
        if kind != self._kind:
            raise ValueError(f"the time {_shown(text)} is {kind}, but the first was {self._kind}")
        return seconds

    def _number(self, text: str) -> tuple[str, float]:
        number = float(text.replace(",", "."))
        if not math.isfinite(number):
            raise ValueError(f"the time {_shown(text)} is out of range")
        if self._unit_s is not None:
            return "a number", number * self._unit_s
        if self._kind != "an offset":
            for least, unit_s in _EPOCH_UNIT_S:
                if number >= least:
                    return "an epoch time", number * unit_s
        return "an offset", number * self._offset_unit_s

    def _time_of_day(self, clock: re.Match[str]) -> float:
        if clock[3] is None:
            raise ValueError(f"the time {_shown(clock[0])} could be hours or minutes; add seconds")
        seconds = _clock_s(clock)
        while seconds < self._last_s - _DAY_S / 2:
            seconds += _DAY_S
        self._last_s = seconds
        return seconds

    def _date(self, text: str) -> float:
        iso = re.sub(r"\s*(UTC|GMT|Z)$", "+00:00", " ".join(text.upper().split()))
        iso = re.sub(r" (?=[+-]\d\d:?\d\d$)", "", iso)
        if date := _YEAR_FIRST.match(iso):
            iso = f"{date[1]}-{date[2]:0>2}-{date[3]:0>2}{iso[date.end() :]}"
        elif date := _YEAR_LAST.match(iso):
            iso = self._year_first(date) + iso[date.end() :]
        try:
            day, _, rest = iso.partition(" ")
            if clock := _TIME_OF_DAY.match(rest):
                return _epoch_s(day.rstrip(",")) + _clock_s(clock)
            return _epoch_s(iso)
        except (ValueError, OverflowError):
            raise ValueError(
                f"cannot read the time {_shown(text)}; write it as 2024-05-31 18:15:46.5, "
                "or in seconds"
            ) from None

    def _year_first(self, date: re.Match[str]) -> str:
        first, separator, second, year = date.groups()
        if self._first_day is None:
            self._first_day = date.groups()
        # Only differences matter, so day and month may be mistaken while the date stays the same.
        known = separator == "." or any(int(part) > 12 for part in self._first_day[0:3:2])
        if not known and date.groups() != self._first_day:
            raise ValueError(
                f"the date {_shown(date[0])} could be day or month first; write it as 2024-05-31"
            )
        day_first = separator == "." or int(self._first_day[0]) > 12
        day, month = (first, second) if day_first else (second, first)
        return f"20{year[-2:]}-{month:0>2}-{day:0>2}"


def _epoch_s(iso: str) -> float:
    moment = datetime.fromisoformat(iso)
    return moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()


def _clock_s(clock: re.Match[str]) -> float:
    hours, minutes = int(clock[1]), int(clock[2])
    seconds = float((clock[3] or "0").replace(",", "."))
    if hours > 23 or minutes > 59 or seconds >= 61:
        raise ValueError(f"{_shown(clock[0])} is not a time of day")
    if clock[4]:
        hours = hours % 12 + (12 if clock[4] == "PM" else 0)
    return hours * 3600 + minutes * 60 + seconds


def _shown(value: Any) -> str:
    return repr(str(value)[:40])
