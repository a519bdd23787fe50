"""Traces as CSV and JSON: refused by line, or fit to replay and the same however they are saved."""

import gzip
import json
import math
import random
import tempfile
from pathlib import Path

from capacity.traces import TraceError, load_trace

SEEDS = [
    b"timestamp,prompt_tokens,output_tokens\n10,4808,10\n10.5,374,44\n12.25,1200,1\n",
    b"TIMESTAMP,ContextTokens,GeneratedTokens\n2023-11-16 18:17:03.97,48,10\n"
    b"2023-11-16T19:17:05.25+01:00,3,8\n",
    b"A title\n\nDate;Time;isl;osl\n31/05/24;23:59:59;4.808;10\n01/06/24;00:00:01,25;1 200;1\n",
    b'time\tprompt\toutput\tgroup\tstream\tmax_tokens\n11:59:59 PM\t5\t6\t"a b"\tyes\t9\n'
    b"12:00:01 AM\t7\t8\tc\tno\t\n",
    b'{"timestamp":0,"input_length":1100,"output_length":5,"hash_ids":[0,1]}\n'
    b'{"timestamp":3000,"input_length":600,"output_length":5,"hash_ids":[0]}\n',
    b'[{"time_ms":1700000000000,"isl":1,"osl":2,"tenant":"a"},\n{"time_ms":5,"isl":3,"osl":4}]',
    b"prompt output\n10 20\n30 40\n",
]
WORDS = [
    *(b",", b";", b"\t", b" ", b'"', b"\n", b"\r", b"#", b".", b":", b"/", b"-", b"\0", b"\xff"),
    *(b"\xef\xbb\xbf", b"\xff\xfe", b"\x1f\x8b", "²".encode(), "٣".encode(), b"UTC", b"PM"),
    *b"time date time_ns group tenant stream hash_ids max_tokens prompt output 0001-01-01 "
    b"9999-12-31 23:59:60".split(),
]


def parse(data):
    """The trace, or None if it is refused in the proper way."""
    with tempfile.NamedTemporaryFile() as file:
        Path(file.name).write_bytes(data)
        try:
            return load_trace(Path(file.name))
        except TraceError as error:
            assert str(error).startswith(file.name) and len(str(error)) < 2000
            return None


def check(data):
    trace = parse(data)
    if data.isascii() and b"\0" not in data and not data.startswith((b"PK", b"PAR1")):
        assert parse(saved_otherwise(data, random.Random(data))) == trace
    if trace is None:
        return
    check_fit_to_replay(trace)
    written = sizes(trace)
    assert sizes(parse(json.dumps(written).encode())) == written


def check_fit_to_replay(trace):
    arrivals = trace.schedule.arrivals
    times = [arrival.at_s for arrival in arrivals]
    assert times[0] == 0 and times == sorted(times) and all(map(math.isfinite, times))
    for arrival in arrivals:
        assert 1 <= arrival.prompt_tokens <= 2**53 and 1 <= arrival.output_tokens <= 2**53
        assert arrival.max_tokens is None or arrival.max_tokens >= 0
        f"{arrival.group} {arrival.tenant}".encode()  # they are printed
    if trace.timed:
        assert 0 < trace.rate_rps < math.inf
        assert trace.replay(1).arrivals[-1].at_s <= len(arrivals)


def sizes(trace):
    return [
        {"prompt": each.prompt_tokens, "output": each.output_tokens, "stream": each.streaming}
        for each in trace.schedule.arrivals
    ]


def saved_otherwise(data, rng):
    unix = data.replace(b"\r\n", b"\n").replace(b"\r", b"\n")
    return rng.choice(
        [
            gzip.compress(data, 1),
            unix.replace(b"\n", b"\r\n"),
            data.decode().encode("utf-16"),
            data.decode().encode("utf-8-sig"),
        ]
    )
