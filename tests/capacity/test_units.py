import pytest

from capacity import units


@pytest.mark.parametrize(
    ("parse", "text", "value"),
    [
        (units.parse_duration, "400ms", 0.4),
        (units.parse_duration, " 1.5 s ", 1.5),
        (units.parse_duration, "1h30m", 5400),
        (units.parse_duration, "1,500 ms", 1.5),
        (units.parse_duration, 2, 2),
        (units.parse_count, "8k", 8000),
        (units.parse_count, "8K", 8192),
        (units.parse_count, "1.1k", 1100),
        (units.parse_count, "2 000 000", 2_000_000),
        (units.parse_bytes, "32MiB", 32 * 2**20),
        (units.parse_bytes, "32m", 32 * 2**20),
        (units.parse_bytes, "1 GB", 10**9),
        (units.parse_share, "20 %", 0.2),
    ],
)
def test_quantities_are_read_as_people_write_them(parse, text, value):
    assert parse(text) == value


@pytest.mark.parametrize(
    "parse", [units.parse_duration, units.parse_count, units.parse_bytes, units.parse_share]
)
@pytest.mark.parametrize(
    "junk", ["", "nan", "inf", "-1", "1,5", "0,500", "1.2.3", "1e999", "9" * 99, "3 apples", True]
)
def test_junk_is_refused(parse, junk):
    with pytest.raises(ValueError, match=r"must be|negative"):
        parse(junk)


def test_a_duration_stays_within_what_a_timer_and_its_formatter_can_take():
    assert units.parse_duration("1e-99ns") == 0
    for text in "1e43", "1e99d":
        with pytest.raises(ValueError, match="too large"):
            units.parse_duration(text)


@pytest.mark.parametrize("seconds", [0, 0.0005, 0.04, 1.5, 90, 120, 21600])
def test_a_formatted_duration_reads_back(seconds):
    assert units.parse_duration(units.format_duration(seconds)) == seconds
