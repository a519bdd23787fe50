import errno
import json
import os
import subprocess
import sys
import textwrap
import threading

import pytest

from gateway.telemetry.lines import LineWriter
from tests.harness import PATIENCE_S, ROOT


@pytest.mark.parametrize("blocking", [True, False])
def test_a_blocked_reader_costs_counted_lines_and_never_blocks_the_caller(blocking):
    read_end, write_end = os.pipe()
    os.set_blocking(write_end, blocking)
    writer = LineWriter(write_end, max_pending_bytes=200_000)
    lines = [b"%06d" % number + b"x" * 93 for number in range(20_000)]

    for line in lines:  # 2 MB, while nothing reads
        writer.write(line)

    assert not writer.flush(timeout_s=0.1)
    received = []
    with open(read_end, "rb") as pipe:
        reader = threading.Thread(target=lambda: received.extend(pipe.read().splitlines()))
        reader.start()
        assert writer.flush(PATIENCE_S)
        writer.write(b"after")
        assert writer.flush(PATIENCE_S)
        os.close(write_end)
        reader.join()
    assert received.pop() == b"after"
    assert received == lines[: len(received)]
    assert writer.dropped_total == len(lines) - len(received) > 0


def test_a_reader_that_has_gone_costs_only_the_lines():
    read_end, write_end = os.pipe()
    os.close(read_end)
    writer = LineWriter(write_end)

    writer.write(b"one")
    writer.write(b"two")

    assert writer.flush(PATIENCE_S)
    assert writer.dropped_total == 2
    os.close(write_end)


def test_lines_wait_for_room_on_a_full_disk(tmp_path, monkeypatch):
    real_write, errors = os.write, [OSError(errno.ENOSPC, "No space left on device")]
    with (tmp_path / "log").open("wb") as file:

        def write(fd, data):
            if fd == file.fileno() and errors:
                raise errors.pop()
            return real_write(fd, data)

        monkeypatch.setattr(os, "write", write)
        writer = LineWriter(file.fileno())
        writer.write(b"one")
        assert writer.flush(PATIENCE_S)
    assert (tmp_path / "log").read_bytes() == b"one\n"


def logged(format, statements):
    program = textwrap.dedent(f"""
        import logging
        from gateway.telemetry.logs import configure_logging
        configure_logging("info", {format!r})
        log = logging.getLogger("test")
    """) + textwrap.dedent(statements)
    done = subprocess.run(
        [sys.executable, "-c", program], capture_output=True, cwd=ROOT, check=True
    )
    return done.stderr.decode()


def test_each_event_is_one_json_line_and_is_written_before_exit():
    output = logged(
        "auto",
        r"""
        log.debug("not wanted")
        log.warning("two\nlines %s", "\ud800", extra={"backend": "b", "odd": object, "n": 3})
        log.error("failed", exc_info=ValueError("why"))
        """,
    )

    first, second = map(json.loads, output.splitlines())
    assert first["message"] == "two\nlines ?"
    assert (first["level"], first["backend"], first["n"]) == ("warning", "b", 3)
    assert "ValueError: why" in second["exception"]


def test_text_logs_spell_out_control_characters():
    output = logged("text", r'log.info("a\x1b[2Jb\nc", extra={"id": "\x9b1m"})')

    assert output.endswith(r"a\x1b[2Jb\nc id=\x9b1m" + "\n")
