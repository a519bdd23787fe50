"""Logs, other tools' reports, and agents' sessions."""

import json
from datetime import UTC, datetime

import msgspec
import pytest

from admission.request import Outcome
from capacity.trace_format import Header, RecordedRequest
from capacity.traces import TraceOptions, load_trace
from capacity.traffic import from_trace
from gateway.telemetry.decisions import Decision


def saved(tmp_path, *objects, name="trace.json"):
    path = tmp_path / name
    path.write_bytes(b"".join(msgspec.json.encode(each) + b"\n" for each in objects))
    return path


def sizes(trace):
    return [(round(a.at_s, 3), a.prompt_tokens, a.output_tokens) for a in trace.schedule.arrivals]


def test_the_access_log_is_played_from_when_each_request_came(tmp_path):
    def line(ended_s, outcome, **fields):
        ended = datetime.fromtimestamp(1_800_000_000 + ended_s, UTC)
        return Decision(ended, "id", 200, outcome, "/v1/completions", "", route="chat", **fields)

    path = saved(
        tmp_path,
        {"time": "2027-01-15T08:00:00Z", "level": "info", "logger": "weir", "message": "ready"},
        line(0, Outcome.UNAUTHORIZED),
        line(2, Outcome.QUEUE_FULL, prompt_tokens=30, duration_ms=0),
        line(3, Outcome.REJECTED, prompt_tokens=999_999, duration_ms=5),
        line(4.5, Outcome.CANCELLED, prompt_tokens=40, output_tokens=2, duration_ms=1500),
        line(
            9, Outcome.COMPLETED, prompt_tokens=20, output_tokens=70, duration_ms=8000, tenant="a"
        ),
    )
    path.write_text(path.read_text() + '{"time":"2027-')
    trace = load_trace(path)
    assert sizes(trace) == [(0, 20, 70), (1, 30, 70), (2, 40, 70)]
    first, _, cancelled = trace.schedule.arrivals
    assert (first.group, first.tenant, cancelled.cancel_after_s) == ("chat", "a", 1.5)
    assert "cut short" in trace.notes[0] and "Left out 2" in trace.notes[1]


def test_nothing_that_one_client_sends_makes_the_access_log_unreadable(tmp_path):
    def line(**fields):
        ended = datetime.fromtimestamp(1_800_000_000, UTC)
        return Decision(ended, "id", 429, Outcome.QUEUE_FULL, "/v1/completions", "", **fields)

    path = saved(
        tmp_path,
        line(prompt_tokens=2**31 - 1),
        line(prompt_tokens=20, output_tokens=16_000_000),
        line(prompt_tokens=30, model="llama\ufffd", tenant="\ufffd"),
    )
    trace = load_trace(path)
    assert [each.prompt_tokens for each in trace.schedule.arrivals] == [30]
    assert "Left out 2" in trace.notes[0]


def test_a_detailed_result_of_vllm_bench_serve(tmp_path):
    result = {"date": "20270115-080000", "input_lens": [10, 20, 30], "output_lens": [7, 0, 7]}
    result |= {"start_times": [5000.5, 5001, 5003], "errors": ["", "refused", ""]}
    assert sizes(load_trace(saved(tmp_path, result))) == [(0, 10, 7), (0.5, 20, 7), (2.5, 30, 7)]
    del result["start_times"]  # as in older releases
    assert not load_trace(saved(tmp_path, result)).timed


def test_a_guidellm_report_has_times_unless_it_kept_only_a_sample(tmp_path):
    def request(at_s, prompt, output):
        return {"request_start_time": at_s, "prompt_tokens": prompt, "output_tokens": output}

    requests = {
        "successful": [request(1.8e9, 10, 7), request(1.8e9 + 2, 30, 7)],
        "errored": [request(None, None, None)],
        "incomplete": [request(1.8e9 + 1, 20, 3)],
        "total": None,
    }
    benchmark = {"requests": requests, "metrics": {"request_totals": {"successful": 2}}}
    path = tmp_path / "benchmarks.json"
    path.write_text(json.dumps({"benchmarks": [benchmark]}, indent=2))
    assert sizes(load_trace(path)) == [(0, 10, 7), (1, 20, 7), (2, 30, 7)]
    benchmark["metrics"]["request_totals"]["successful"] = 500
    sampled = load_trace(saved(tmp_path, {"benchmarks": [benchmark]}))
    assert not sampled.timed and "only a sample" in sampled.notes[0]


def turn(t, prompt, think_time):
    ids = list(range(1, prompt // 64 + 1))
    return {"t": t, "in": prompt, "out": 9, "hash_ids": ids, "think_time": think_time}


def session_file(tmp_path, name):
    child = {"type": "subagent", "t": 5, "requests": [turn(0, 512, 0), turn(2, 600, 1)]}
    requests = [turn(0, 1024, 0), child, turn(9, 2048, 3), turn(30, 2100, None)]
    session = {"id": name, "block_size": 64, "hash_id_scope": "local", "requests": requests}
    return saved(tmp_path, session, name=name)


def test_a_folder_of_agent_sessions_keeps_their_pauses_and_their_hashes_apart(tmp_path):
    session_file(tmp_path, "a.json"), session_file(tmp_path, "b.json")
    trace = load_trace(tmp_path)
    one, other = (each for each in trace.sessions.arrivals if each.prompt_tokens == 1024)
    assert (len(trace.sessions.arrivals), trace.timed) == (4, False)
    assert [later.pause_s for later in one.later_turns] == [3, 21]
    assert [len(each.prefix) for each in one.every_turn()] == [4, 8, 8]
    assert one.every_turn()[1].prefix[:4] == one.prefix and not {*one.prefix} & {*other.prefix}


def test_a_table_of_turns_shares_the_blocks_that_it_says_were_reused(tmp_path):
    path = tmp_path / "turns.csv"
    path.write_text(
        "session,turn,t,input,output,reused_blocks,think_time,api_time\n"
        "a,0,0,4100,5,0,0,1\nb,0,0,4100,5,0,0,1\na,1,9,4200,5,64,3,2\na,2,20,5200,5,16,,\n"
    )
    session, _ = load_trace(path).sessions.arrivals
    first, second, third = (each.prefix for each in session.every_turn())
    assert (first == second, len({*second} & {*third}), len(third)) == (True, 4, 20)
    assert [later.pause_s for later in session.later_turns] == [3, 9]

    small, _ = load_trace(path, TraceOptions(prompt_scale=0.25, max_pause_s=4)).sessions.arrivals
    assert [(each.prompt_tokens, len(each.prefix)) for each in small.every_turn()] == [
        (1025, 4),
        (1050, 4),
        (1300, 5),
    ]
    assert [later.pause_s for later in small.later_turns] == [3, 4]


@pytest.mark.parametrize(("pause", "cell"), [("", ""), (",think_time", ",")])
def test_a_table_of_turns_without_pauses_has_them_from_its_times(tmp_path, pause, cell):
    rows = [f"{name},{at_ms},4100,5,64{cell}" for name in "ab" for at_ms in (0, 3000)]
    path = tmp_path / "turns.csv"
    path.write_text("\n".join([f"session,t_ms,input,output,reused_blocks{pause}", *rows]))
    trace = load_trace(path)
    assert [each.later_turns[0].pause_s for each in trace.sessions.arrivals] == [3, 3]
    assert not trace.timed


@pytest.mark.parametrize(("name", "pause"), [("think_time", 2), ("think_time_ms", 2000)])
def test_a_pause_has_its_own_unit(tmp_path, name, pause):
    rows = [{"session": "a", "time_ms": at, "isl": 9, "osl": 9, name: pause} for at in (0, 5000)]
    (session,) = load_trace(saved(tmp_path, *rows)).sessions.arrivals
    assert session.later_turns[0].pause_s == 2


def test_sessions_are_played_at_a_rate_of_turns_that_is_level_from_the_start(tmp_path):
    source = from_trace(session_file(tmp_path, "a.json"), sample=False)
    turns = 0
    for session in source.workload(100, 10, 1).arrivals:
        at_s = session.at_s
        for pause_s in [0, *(later.pause_s + 0.18 for later in session.later_turns or ())]:
            at_s += pause_s
            turns += at_s < 10
    assert turns == pytest.approx(1000, rel=0.25)


def recorded(at_s, prefix, outcome=Outcome.COMPLETED, extra_tokens=0):
    tokens = 256 * len(prefix)
    request = RecordedRequest(at_s, "r", outcome, 1.0, tokens + extra_tokens, 5)
    return msgspec.structs.replace(request, prefix=tuple(prefix), prefix_tokens=tokens)


def test_a_recordings_sessions_are_told_by_their_prefixes(tmp_path):
    requests = [
        recorded(0, [1, 2]),
        recorded(0.5, [1, 7]),
        recorded(3, [1, 2, 3], Outcome.QUEUE_FULL),
        recorded(5, [1, 2, 3]),  # its retry
        recorded(6, [1, 7], extra_tokens=50),
        recorded(7, [1], extra_tokens=9),  # only the system prompt is the same
        recorded(9, [1], extra_tokens=99),
        recorded(10, [1, 2, 3, 4]),
    ]
    path = saved(tmp_path, Header(1), *requests)
    played = load_trace(path).replay().arrivals
    assert [(a.at_s, [turn.pause_s for turn in a.later_turns or ()]) for a in played] == [
        (0, [2, 4]),
        (0.5, [4.5]),
        (7, []),
        (9, []),
    ]
    assert from_trace(path, sample=False).whole_trace().end_s > 10
    assert len(load_trace(path, TraceOptions(open_loop=True)).replay().arrivals) == 8
