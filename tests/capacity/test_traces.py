import gzip
import json

import pytest

from capacity.traces import TraceError, load_trace

EXPECTED = [(0, 4808, 10), (0.5, 374, 44), (2.25, 1200, 1)]
PLAIN = "timestamp,prompt_tokens,output_tokens\n10,4808,10\n10.5,374,44\n12.25,1200,1\n"


def load(tmp_path, content):
    path = tmp_path / "trace"
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return load_trace(path)


def rows(trace):
    return [(round(a.at_s, 3), a.prompt_tokens, a.output_tokens) for a in trace.schedule.arrivals]


def timed(*times, header="time"):
    lines = (f'"{at}",{p},{o}\n' for at, (_, p, o) in zip(times, EXPECTED, strict=True))
    return f"{header},ContextTokens,GeneratedTokens\n" + "".join(lines)


@pytest.mark.parametrize(
    "content",
    [
        PLAIN,
        "\ufeff" + PLAIN.replace("\n", "\r\n"),
        PLAIN.replace(",", "\t").encode("utf-16"),
        gzip.compress(PLAIN.encode(), mtime=0),
        "Prompt and output sizes, May\n\n" + PLAIN.replace("\n", "\n,,\n"),
        "sep=;\nTime;Input Tokens;Output Tokens\n10;4.808;10\n10,5;374;44\n12,25;1 200;1\n",
        'Output,Prompt,Time (ms)\n10.0,"4,808",0\n1,1200,2250\n44,374,500\n',
        "Date,Time,isl,osl\n31/05/24,23:59:59,4808,10\n31/05/24,23:59:59.5,374,44\n"
        "01/06/24,00:00:01.25,1200,1\n",
        timed("2023-11-16 18:17:03.0000000", "2023-11-16T18:17:03.5Z", "2023-11-16T19:17:05.25+01"),
        timed("1/2/2024 12:59:59 PM", "1/2/2024 12:59:59.5 PM", "1/2/2024 1:00:01.25 PM"),
        timed("23:59:59", "23:59:59.5", "00:00:01.25"),
        timed("999", "999.5", "1,001.25"),
        timed(1700000000, 1700000000.5, 1700000002.25),
        timed(1700000000000, 1700000000500, 1700000002250),
        json.dumps([{"ts": t, "isl": p, "osl": o} for t, p, o in EXPECTED], indent=1),
    ],
)
def test_a_trace_reads_the_same_however_it_was_saved(tmp_path, content):
    assert rows(load(tmp_path, content)) == EXPECTED


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (PLAIN.replace("374", "many"), r"trace:3: the prompt length .* not 'many'"),
        (PLAIN.replace("44", "-44"), r"trace:3: the output length"),
        (PLAIN.replace(",44", ""), r"trace:3: the output length is missing"),
        (PLAIN.replace("4808", "4,808"), r"trace:2: 4 values under 3 columns"),
        (PLAIN.replace("374", "374.000"), r"trace:3: .* is ambiguous"),
        (PLAIN.replace("10.5", "noon"), r"trace:3: cannot read the time 'noon'"),
        (PLAIN.replace("10.5", "#DIV/0!"), r"trace:3: cannot read the time '#DIV/0!'"),
        (PLAIN.replace("output_tokens", "size"), r"trace:1: no output length among"),
        (timed("1/2/2024 9:00:00", "1/3/2024 9:00:00", 0), r"trace:3: .* day or month first"),
        (timed("17:03.9", "17:04.0", "17:04.1"), r"trace:2: cannot read the time"),
        (timed(1, "2024-01-01", 2), r"trace:3: .* is a date, but the first was an offset"),
        ('{"isl": 1, "osl": 1}\n\n{"isl": 1, "osl"\n', r"trace:3: not valid JSON"),
        ("[" * 9 + '{"a":' * 100_000, r"trace:1: not valid JSON"),
        (gzip.compress(PLAIN.encode(), mtime=0)[:-9], "damaged or cut short"),
        # A pattern that backtracked took minutes over each of these.
        (PLAIN.replace("10.5", "3" * 100_000 + "x"), r"trace:3: cannot read the time"),
        (PLAIN.replace("374", "3" * 100_000 + "x"), r"trace:3: the prompt length"),
        (timed(0, 1700000000, 1700000001), "from 0 to 1700000001 s, which is over a year"),
        (timed("-1e308", 0, "1e308"), "over a year"),
        (b"PK\x03\x04", "save it as CSV"),
        ("prompt_tokens,output_tokens\n", "holds no requests"),
        ("", "holds no requests"),
    ],
    ids=lambda value: repr(value[:30]),
)
def test_a_bad_trace_is_refused_with_its_line_and_cause(tmp_path, content, message):
    with pytest.raises(TraceError, match=message):
        load(tmp_path, content)


def test_mooncake_clumps_are_spread_and_its_blocks_are_shared(tmp_path):
    lines = [
        json.dumps({"timestamp": at, "input_length": 1100, "output_length": 5, "hash_ids": ids})
        for at, ids in [(0, [0, 1]), (0, [0, 2]), (3000, [7, 1]), (3000, [0, 1])]
    ]
    schedule = load(tmp_path, "\n".join(lines)).schedule
    assert [arrival.at_s for arrival in schedule.arrivals] == [0, 1.5, 3, 4.5]
    first, second, other, again = (arrival.prefix for arrival in schedule.arrivals)
    assert schedule.hash_tokens == 512 and first == again
    assert first[0] == second[0] and first[1] not in (*second, *other)


def test_a_json_field_counts_although_the_first_row_lacks_it(tmp_path):
    later = '{"isl":5,"osl":1,"tenant":"a\\ud800","max_tokens":9,"hash_ids":[4]}'
    trace = load(tmp_path, '{"isl":5,"osl":1}\n' + later + '\n{"isl":5,"osl":1,"max_tokens":0}')
    assert [(a.tenant, a.max_tokens, len(a.prefix)) for a in trace.schedule.arrivals] == [
        (None, None, 0),
        ("a?", 9, 1),
        (None, None, 0),
    ]


def test_times_too_close_to_give_a_rate_count_as_none(tmp_path):
    assert not load(tmp_path, timed(0, 0, "1e-320")).timed


def test_bursts_far_apart_stay_bursts(tmp_path):
    trace = load(tmp_path, "t,isl,osl\n0,1,1\n0,1,1\n60,1,1\n60,1,1\n")
    assert [at_s for at_s, _, _ in rows(trace)] == [0, 0, 60, 60]


def test_a_trace_can_be_stretched_to_a_rate(tmp_path):
    trace = load(tmp_path, PLAIN)
    assert trace.replay(trace.rate_rps * 2).arrivals[-1].at_s == pytest.approx(1.125)


def test_lengths_without_times_can_only_be_sampled(tmp_path):
    trace = load(tmp_path, "prompt,output\n10,20\n30,40\n")
    sampled = trace.sample(100, 10, 1).arrivals
    assert {(a.prompt_tokens, a.output_tokens) for a in sampled} == {(10, 20), (30, 40)}
    with pytest.raises(TraceError, match="needs a rate"):
        trace.replay()
