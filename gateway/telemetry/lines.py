"""Writes lines to a file descriptor from a thread, so that a blocked reader stalls no stream."""

import errno
import os
import select
import threading
import time

# About 15,000 access-log lines: several seconds of the most traffic that one process carries.
MAX_PENDING_BYTES = 8 * 2**20
# Waking a thread costs as much as encoding many lines, so they are gathered for this long.
GATHER_S = 0.2


class LineWriter:
    """Keeps a bounded backlog. When that is full, new lines are dropped and counted."""

    def __init__(self, fd: int, max_pending_bytes: int = MAX_PENDING_BYTES) -> None:
        self.dropped_total = 0
        self._fd = fd
        self._max_pending_bytes = max_pending_bytes
        self._pending: list[bytes] = []
        self._pending_bytes = 0  # includes the batch that is being written
        self._lock = threading.RLock()  # a signal handler may log in the middle of a write
        self._changed = threading.Condition(self._lock)
        threading.Thread(target=self._run, name="weir-log", daemon=True).start()

    @property
    def is_full(self) -> bool:
        return self._pending_bytes >= self._max_pending_bytes

    def write(self, line: bytes, even_if_full: bool = False) -> bool:
        """Queue one line, given without its line ending. False if it was dropped."""
        with self._lock:
            if self.is_full and not even_if_full:
                self.dropped_total += 1
                return False
            self._pending.append(line)
            self._pending_bytes += len(line) + 1
            if len(self._pending) == 1:
                self._changed.notify_all()
            return True

    def flush(self, timeout_s: float) -> bool:
        """Wait for the backlog to be written. False if the reader is still blocked."""
        with self._changed:
            return self._changed.wait_for(lambda: not self._pending_bytes, timeout_s)

    def _run(self) -> None:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._pending)
            time.sleep(GATHER_S)
            with self._changed:
                batch, self._pending = self._pending, []
            data = b"\n".join(batch) + b"\n"
            lost = self._write_all(data)
            with self._changed:
                self._pending_bytes -= len(data)
                self.dropped_total += lost
                self._changed.notify_all()

    def _write_all(self, data: bytes) -> int:
        """Returns the number of lines lost to a closed pipe. A full disk only blocks the log."""
        rest = memoryview(data)
        while rest:
            try:
                rest = rest[os.write(self._fd, rest) :]
            except BlockingIOError:
                select.select([], [self._fd], [])
            except OSError as error:
                if error.errno not in (errno.ENOSPC, errno.EDQUOT):
                    return bytes(rest).count(b"\n")
                time.sleep(GATHER_S)
        return 0
