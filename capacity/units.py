"""Durations, counts, sizes and shares as people write them: `400ms`, `8k`, `32MiB`, `20%`.

Each parser takes text or a number, and raises ValueError with a sentence that shows the fix.
The sentence never repeats the value, which may have come from a secret.
"""

import math
import re
from decimal import Decimal

_NUMBER = r"(?:\d+(?:\.\d*)?|\.\d+)(?:[eE][+-]?\d{1,2})?"
_QUANTITY = re.compile(rf"({_NUMBER})\s*([^\d\s.]*)\s*", re.ASCII)
_GROUPED = re.compile(r"[1-9]\d{0,2}(?:[,_ ]\d{3})+(?![\d,])", re.ASCII)
_MAX_TEXT_CHARS = 64

_SECONDS = {
    name: Decimal(seconds)
    for names, seconds in [
        ("ns", "0.000000001"),
        ("us µs μs", "0.000001"),
        ("ms msec msecs millisecond milliseconds", "0.001"),
        ("s sec secs second seconds", "1"),
        ("m min mins minute minutes", "60"),
        ("h hr hrs hour hours", "3600"),
        ("d day days", "86400"),
    ]
    for name in names.split()
}
# As in vLLM's own flags, so that a limit can be copied from there: 8k is 8,000 and 8K is 8,192.
_COUNTS = {"": 1, "k": 10**3, "m": 10**6, "g": 10**9, "K": 2**10, "M": 2**20, "G": 2**30}
_BYTES = {
    **dict.fromkeys(["", "b", "byte", "bytes"], 1),
    **{f"{letter}b": 1000**power for power, letter in enumerate("kmgt", 1)},
    # A letter alone is binary, as in nginx and Docker.
    **{
        letter + ending: 1024**power
        for power, letter in enumerate("kmgt", 1)
        for ending in ("", "i", "ib")
    },
}
_MAX_COUNT = 2**53  # past this a float no longer holds every whole number
_MAX_SECONDS = 10**9  # 31 years: "never", in a form that any timer can take


def parse_duration(value: str | float, ambiguous_from: float = math.inf) -> float:
    """Seconds. So is a bare number, unless it is so large that it could well be milliseconds."""
    hint = "a duration such as 400ms, 1.5s, 2m or 1h"
    parts = _quantities(value, hint)
    if len(parts) == 1 and not parts[0][1]:
        seconds = float(parts[0][0])
        if seconds >= ambiguous_from:
            raise ValueError(f"needs a unit: write {seconds:g}ms or {seconds:g}s")
    elif all(unit.lower() in _SECONDS for _, unit in parts):
        seconds = float(sum(number * _SECONDS[unit.lower()] for number, unit in parts))
    else:
        raise ValueError(f"must be {hint}")
    if seconds > _MAX_SECONDS:
        raise ValueError("is too large")
    return seconds if seconds >= _SECONDS["ns"] else 0.0


def parse_ttft(value: str | float) -> float:
    return parse_duration(value, ambiguous_from=50)


def parse_tpot(value: str | float) -> float:
    return parse_duration(value, ambiguous_from=1)


def parse_count(value: str | float, decimal: bool = False) -> int:
    """A whole number. With `decimal`, as for a quota, 2M is 2,000,000 just as 2m is."""
    hint = "a whole number such as 128, 8k (8,000) or 2,000,000"
    number, unit = _quantity(value, hint)
    if not unit and 1 <= number < 1000 and number.as_tuple().exponent == -3:
        raise ValueError("has a dot that could mark thousands; write it without the dot")
    scale = _COUNTS.get(unit.lower() if decimal else unit)
    if scale is None or number * scale != int(number * scale):
        raise ValueError(f"must be {hint}")
    return _bounded(number * scale)


def parse_bytes(value: str | float) -> int:
    hint = "a size such as 64KiB, 32MiB or 1GB"
    number, unit = _quantity(value, hint)
    if unit.lower() not in _BYTES:
        raise ValueError(f"must be {hint}")
    return _bounded(number * _BYTES[unit.lower()])


def parse_share(value: str | float) -> float:
    """A part of a whole, from 0 to 1."""
    hint = "a share from 0 to 1, such as 0.2 or 20%"
    number, unit = _quantity(value, hint)
    if not unit and 1 < number <= 100:
        raise ValueError(f"must be from 0 to 1: write {number / 100} or {number}%")
    share = number / 100 if unit == "%" else number
    if unit not in ("", "%") or share > 1:
        raise ValueError(f"must be {hint}")
    return float(share)


def format_duration(seconds: float) -> str:
    """A short form that `parse_duration` reads back, to six digits."""
    if 0 < abs(seconds) < 1:
        return f"{seconds * 1000:g}ms"
    if seconds and seconds % 3600 == 0:
        return f"{seconds / 3600:g}h"
    if seconds > 60 and seconds % 60 == 0:
        return f"{seconds / 60:g}m"
    return f"{seconds:g}s"


def format_bytes(size: int) -> str:
    """An exact form that `parse_bytes` reads back."""
    for unit, scale in [("GiB", 2**30), ("MiB", 2**20), ("KiB", 2**10)]:
        if size and size % scale == 0:
            return f"{size // scale}{unit}"
    return f"{size}B"


def _quantities(value: str | float, hint: str) -> list[tuple[Decimal, str]]:
    """Split `1m 30s` into numbers and units. Decimal keeps 1.1k and 400ms exact."""
    is_number = isinstance(value, int | float) and not isinstance(value, bool)
    if not is_number and not isinstance(value, str):
        raise ValueError(f"must be {hint}")
    text = " ".join(str(value).split()).removeprefix("+")
    if text.startswith("-"):
        raise ValueError("cannot be negative")
    if grouped := _GROUPED.match(text):
        text = re.sub(r"\D", "", grouped[0]) + text[grouped.end() :]
    if not text or len(text) > _MAX_TEXT_CHARS:
        raise ValueError(f"must be {hint}")
    parts = []
    while text:
        match = _QUANTITY.match(text)
        if match is None:
            raise ValueError(f"must be {hint}")
        parts.append((Decimal(match[1]), match[2]))
        text = text[match.end() :]
    return parts


def _quantity(value: str | float, hint: str) -> tuple[Decimal, str]:
    parts = _quantities(value, hint)
    if len(parts) > 1:
        raise ValueError(f"must be {hint}")
    return parts[0]


def _bounded(number: Decimal) -> int:
    if number > _MAX_COUNT:
        raise ValueError("is too large")
    return int(number)
