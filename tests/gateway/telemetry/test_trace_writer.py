import json

import pytest

from admission.controller import Controller
from admission.policy import Match, Policy, Pool, Route
from admission.request import Outcome, Request, Ticket
from admission.signals import BackendInfo
from capacity.trace_format import RecordedSpeed
from capacity.traces import TraceError, load_trace
from gateway.config.settings import Recording
from gateway.telemetry import trace_writer
from gateway.telemetry.trace_writer import Recorder

ROUTE = Route("chat", {"main": 1}, Match(headers={"x-team": frozenset(), "x-tier": {"gold"}}))


def ticket(at_s=0.0, outcome=Outcome.COMPLETED, output_tokens=20, **fields):
    request = Request(**{"prompt_tokens": 600, "model": "llama"} | fields)
    return Ticket(
        request,
        at_s,
        model=request.model,
        route=ROUTE,
        outcome=outcome,
        ended_at=at_s + 2,
        output_tokens=output_tokens,
    )


def record(directory, tickets, **settings):
    controller = Controller(Policy({"main": Pool("main", ())}, (ROUTE,)))
    backend = controller.add_backend("http://replica", "main", 0)
    controller.describe(backend, BackendInfo(frozenset({"llama"}), 8192, 50_000))
    backend.latency.adopt([2 * value for value in backend.latency.export()])
    recorder = Recorder(Recording(str(directory), **settings), controller.backends)
    for each in tickets:
        recorder.record(each)
    recorder.close()
    return recorder, backend


def test_a_recording_replays_its_requests_and_the_learned_speeds(tmp_path):
    tickets = [
        ticket(11, prefix=(1, 2), prefix_tokens=512),
        ticket(10, prefix=(1, 2**64 - 1), prefix_tokens=512, streaming=False),
        ticket(12, Outcome.QUEUE_TIMEOUT, output_tokens=0),
        ticket(13, Outcome.CANCELLED, output_tokens=3),
    ]
    _, backend = record(tmp_path, tickets)
    trace = load_trace(tmp_path)
    first, second, shed, cancelled = trace.schedule.arrivals
    assert (second.at_s, first.streaming, first.model) == (pytest.approx(1), False, "llama")
    assert first.prefix[0] == second.prefix[0] and first.prefix[1] != second.prefix[1]
    assert (shed.output_tokens, shed.cancel_after_s) == (20, None)
    assert (cancelled.output_tokens, cancelled.cancel_after_s) == (20, 2)
    assert [(each.pool, each.info, each.speed) for each in trace.backends] == [
        ("main", backend.info, RecordedSpeed(*backend.latency.coefficients_s))
    ]


def test_nothing_that_a_client_wrote_is_recorded(tmp_path):
    headers = {"x-team": "secret", "x-tier": "gold", "authorization": "secret"}
    record(tmp_path, [ticket(model="secret", headers=headers, objective="secret")])
    (file,) = tmp_path.iterdir()
    assert "secret" not in file.read_text()
    assert load_trace(file).schedule.arrivals[0].headers == {"x-team": "", "x-tier": "gold"}


def test_a_request_of_a_size_that_no_model_takes_is_left_out_of_the_replay(tmp_path):
    absurd = [{"prompt_tokens": 2**31 - 1}, {"max_tokens": 10**9, "ignore_eos": True}]
    record(tmp_path, [ticket(), *(ticket(1, Outcome.QUEUE_FULL, 0, **each) for each in absurd)])
    trace = load_trace(tmp_path)
    assert [each.prompt_tokens for each in trace.schedule.arrivals] == [600]
    assert "Left out 2" in trace.notes[0]


def test_hashes_match_only_under_the_same_salt(tmp_path):
    hashes = []
    for number, salt in enumerate(["a", "a", "b", None, None]):
        record(tmp_path / str(number), [ticket(prefix=(7,), prefix_tokens=256)], salt=salt)
        hashes.append(load_trace(tmp_path / str(number)).schedule.arrivals[0].prefix)
    assert hashes[0] == hashes[1] and len({*hashes, (7,)}) == 5


def test_files_are_bounded_and_each_stands_alone(tmp_path):
    keep = tmp_path / "weir-0-saved.jsonl"
    keep.write_text("")
    record(
        tmp_path, [ticket(i, prompt_tokens=i) for i in range(200)], max_file_bytes=2000, max_files=3
    )
    files = set(tmp_path.iterdir()) - {keep}
    assert keep.exists() and len(files) == 3
    assert all(file.stat().st_size <= 2000 and load_trace(file).backends for file in files)
    assert load_trace(tmp_path).schedule.arrivals[-1].prompt_tokens == 199


def test_a_writer_that_falls_behind_drops_requests_and_counts_them(tmp_path, monkeypatch):
    monkeypatch.setattr(trace_writer, "WRITE_INTERVAL_S", 3600)
    recorder, _ = record(tmp_path, [ticket(i) for i in range(trace_writer.MAX_PENDING + 5)])
    assert recorder.dropped_total == 5
    assert len(load_trace(tmp_path).schedule.arrivals) == trace_writer.MAX_PENDING


def test_a_file_still_being_written_can_be_read(tmp_path):
    record(tmp_path, [ticket(1), ticket(2)])
    (file,) = tmp_path.iterdir()
    file.write_bytes(file.read_bytes()[:-20])
    assert len(load_trace(file).schedule.arrivals) == 1


def test_a_recording_from_a_later_release_is_refused(tmp_path):
    file = tmp_path / "later.jsonl"
    file.write_text(json.dumps({"type": "weir-recording", "version": 2}) + "\n")
    with pytest.raises(TraceError, match="has version 2, and this Weir reads version 1"):
        load_trace(file)


@pytest.mark.parametrize(
    ("good", "bad"),
    [
        ('"prompt_tokens":600', '"prompt_tokens":' + "9" * 400),
        ('"output_tokens":20', '"output_tokens":20,"sequences":0'),
        ('"duration_s":2', '"duration_s":-2'),
        ('"base_s":', '"base_s":-'),
        ('"engines":1', '"engines":0'),
        ('"outcome"', '"unknown":' + "[" * 100_000 + '"outcome"'),
    ],
    ids=lambda text: text[:20],
)
def test_a_damaged_recording_is_refused_with_its_line(tmp_path, good, bad):
    record(tmp_path, [ticket()])
    (file,) = tmp_path.iterdir()
    file.write_text(file.read_text().replace(good, bad))
    with pytest.raises(TraceError, match=r"jsonl:[23]: "):
        load_trace(file)


def test_a_directory_that_cannot_be_written_fails_at_once(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(OSError):
        Recorder(Recording(str(tmp_path / "file" / "traces")), {})
