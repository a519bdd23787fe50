"""Durations, counts, sizes and shares, against exact arithmetic and their own formatters."""

import math
import re
from fractions import Fraction

from capacity import units

SCALES = {
    units.parse_duration: {"": 1, "ms": Fraction(1, 1000), "s": 1, "m": 60, "h": 3600},
    units.parse_count: {"": 1, "k": 1000, "K": 1024, "m": 10**6, "M": 2**20},
    units.parse_bytes: {"": 1, "k": 1024, "kB": 1000, "MiB": 2**20, "GB": 10**9},
    units.parse_share: {"": 1, "%": Fraction(1, 100)},
}
LIMITS = {units.parse_duration: 10**9, units.parse_share: 1}
SEEDS = [b"400ms", b"1h 30m", b"1,500 ms", b"1.1k", b"2 000 000", b"32MiB", b"20%", b"0.2", b"1e3"]
WORDS = [
    *(b" ", b",", b".", b"_", b"+", b"-", b"e", b"e99", b"e-99", b"000", "µs".encode()),
    *("٣".encode(), "\N{NO-BREAK SPACE}".encode(), b"ns", b"d", b"TiB"),
    *(unit.encode() for scales in SCALES.values() for unit in scales if unit),
]
_SIMPLE = re.compile(r"([0-9]{1,12}(?:\.[0-9]{1,2})?) ?([a-zA-Z%]*)")


def parse(data):
    return {parser: attempt(parser, data.decode(errors="replace")) for parser in SCALES}


def check(data):
    results = parse(data)
    assert all(value is None or 0 <= value <= 2**53 for value in results.values())
    assert (results[units.parse_share] or 0) <= 1
    if (seconds := results[units.parse_duration]) is not None:
        again = units.parse_duration(units.format_duration(seconds))
        assert math.isclose(again, seconds, rel_tol=1e-5)
    if (size := results[units.parse_bytes]) is not None:
        assert units.parse_bytes(units.format_bytes(size)) == size
    if simple := _SIMPLE.fullmatch(data.decode(errors="replace")):
        check_against_reference(Fraction(simple[1]), simple[2], results)


def check_against_reference(number, unit, results):
    for parser, scales in SCALES.items():
        if unit not in scales:
            continue
        exact = number * scales[unit]
        if exact > LIMITS.get(parser, 2**53):
            expected = None
        elif parser is units.parse_count:
            expected = exact if exact.denominator == 1 else None
        else:
            expected = int(exact) if parser is units.parse_bytes else float(exact)
        assert results[parser] == expected


def attempt(parser, text):
    try:
        return parser(text)
    except ValueError as error:
        assert re.match("must be|cannot be|needs a|has a|is too", str(error))  # one of our own
        return None
