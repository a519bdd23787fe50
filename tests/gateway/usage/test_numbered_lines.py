"""Each request is charged once, whether its line is given twice or a blocked log dropped it."""

import gzip
import json
import os
import random
import threading
from datetime import UTC, datetime, timedelta

import msgspec
import pytest
from typer.testing import CliRunner

from admission.request import Outcome
from capacity.traces import load_trace
from gateway.cli import build_app
from gateway.telemetry.access_log import AccessLog
from gateway.telemetry.decisions import Decision
from gateway.telemetry.lines import LineWriter
from gateway.usage.reader import Entry
from gateway.usage.seen import SeenLines
from tests.harness import PATIENCE_S

START = datetime(2026, 3, 14, 15, tzinfo=UTC)


def requests(count):
    rng = random.Random(1)
    for number in range(count):
        outcome = rng.choice([Outcome.COMPLETED, Outcome.CANCELLED, Outcome.QUEUE_FULL])
        each = Decision(START + timedelta(seconds=number), "id", 200, outcome, "/", "Why.")
        each.tenant, each.model, each.route, each.pool = rng.choice("ab"), "m", "chat", "p"
        each.prompt_tokens, each.estimated = rng.randrange(1, 999), outcome != Outcome.COMPLETED
        if outcome is not Outcome.QUEUE_FULL:
            each.backend, each.served_model, each.gpu_seconds = "b", "m", rng.randrange(9) / 4
            each.output_tokens, each.cached_tokens = rng.randrange(9), rng.choice([None, 1])
        yield each


def logged(count, backlog_bytes=10**9, **options):
    """Nothing reads the log until every request has ended."""
    read_end, write_end = os.pipe()
    writer = LineWriter(write_end, backlog_bytes)
    log, received = AccessLog(writer, **options), []
    for each in requests(count):
        log.write(each)
    with open(read_end, "rb") as pipe:
        reader = threading.Thread(target=lambda: received.extend(pipe))
        reader.start()
        assert writer.flush(PATIENCE_S)
        log.write_totals()
        assert writer.flush(PATIENCE_S)
        os.close(write_end)
        reader.join()
    return received


@pytest.fixture
def usage(tmp_path):
    def run(flags, *logs):
        paths = [tmp_path / f"{number}.log" for number in range(len(logs))]
        for path, lines in zip(paths, logs, strict=True):
            path.write_bytes(b"".join(lines))
        arguments = ["usage", "--json", *flags.split(), *map(str, paths)]
        result = CliRunner().invoke(build_app(["usage"]), arguments)
        return json.loads(result.stdout), result.stderr

    return run


@pytest.mark.parametrize("flags", ["", "--hour 2026-03-14T15", "--request-id id"])
def test_logs_that_overlap_count_each_line_once(usage, flags):
    lines = logged(50)
    found, warning = usage(flags, lines[20:], [gzip.compress(b"".join(lines[:30]))])
    assert (found, "") == usage(flags, lines)
    assert warning == "10 repeated lines are counted once.\n"


def test_gateways_do_not_hide_each_others_lines_and_a_gap_is_reported(usage):
    one, other = logged(50), logged(50)
    found, warning = usage("--by route", one[5:20], other, one[23:])
    assert found["usage"][0]["requests"] == 92
    assert warning.startswith("3 lines are missing")


def test_a_whole_log_takes_no_more_memory_as_it_grows():
    seen = SeenLines()
    lines = [Entry(START, 200, "", log_id="a", log_line=n) for n in range(1, 140_000)]
    assert len(seen.new_among(lines)) == len(lines)
    assert seen.new_among(lines[::-7]) == []
    assert (seen.missing(), seen.open_pages) == (0, 2)


@pytest.mark.parametrize(("most_totals", "by"), [(1000, "minute,"), (20, "")])
def test_lines_that_a_blocked_log_drops_are_charged(usage, most_totals, by):
    lines = logged(2000, backlog_bytes=5000, most_totals=most_totals)
    whole = [msgspec.json.encode(each) + b"\n" for each in requests(2000)]
    assert len(lines) < min(2 * most_totals + 50, 1000)
    flags = f"--by {by}tenant,model,route,pool,backend,outcome"
    assert usage(flags, lines) == usage(flags, whole)
    review, expected = (usage("--hour 2026-03-14T15", log)[0] for log in (lines, whole))
    assert review["total"] == expected["total"]
    assert review["problems"][0]["requests"] == expected["problems"][0]["requests"]


def test_a_total_is_not_replayed_as_one_huge_request(tmp_path):
    lines = logged(500, backlog_bytes=5000)
    (path := tmp_path / "access.log").write_bytes(b"".join(lines))
    trace = load_trace(path)
    assert len(trace.schedule.arrivals) == sum(b"merged" not in line for line in lines)
