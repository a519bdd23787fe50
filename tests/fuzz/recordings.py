"""The gateway's own recordings: refused by line, or fit to replay on the fleet that they name."""

import math
from pathlib import Path

from msgspec.structs import astuple

from tests.fuzz.traces import check_fit_to_replay, parse

SEEDS = [(Path(__file__).parents[1] / "released" / "recording-v1.jsonl").read_bytes()]
WORDS = (
    b"version request fleet completed cancelled rejected queue_full prompts sequences max_tokens "
    b"prefix prefix_tokens max_wait_s duration_s kv_cache_tokens block_tokens engines headers"
).split()


def check(data):
    trace = parse(data)
    if trace is None:
        return
    check_fit_to_replay(trace)
    assert 1 <= trace.schedule.hash_tokens < 2**54
    for arrival in trace.schedule.arrivals:
        assert 1 <= arrival.prompts < 2**54 and 1 <= arrival.sequences < 2**54
        assert (arrival.cancel_after_s or 0) >= 0 and (arrival.max_wait_s or 0) >= 0
    for backend in trace.backends:
        assert all(0 < cost_s < math.inf for cost_s in astuple(backend.speed))
        assert backend.info.block_tokens >= 1 and backend.info.engines >= 1
        assert backend.info.kv_cache_tokens is None or backend.info.kv_cache_tokens >= 1
    if data.endswith(b"\n") and b"weir-recording" in data.splitlines()[0]:
        assert parse(data + b'{"type":"request","at_s":17') == trace  # as while it is written
