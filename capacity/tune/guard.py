"""Runs a command, and ends it and its children once this process's standard input closes.

The input is a pipe from `weir tune`, so it closes however that ends, SIGKILL included. Standard
output and error are the command's. This file runs as a script and imports nothing of Weir's.
"""

import contextlib
import os
import select
import signal
import subprocess
import sys
import time

GRACE_S = 30.0  # between SIGTERM and SIGKILL; a container needs that to pass the first one on
_ORPHAN_GRACE_S = 3.0  # for what is left once the command itself has ended
_POLL_S = 0.05


def _signal_group(group: int, number: int) -> bool:
    try:
        os.killpg(group, number)
    except (ProcessLookupError, PermissionError):
        return False
    return True


def main(command: list[str]) -> int:
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
        signal.signal(number, lambda *_: sys.exit(1))
    try:
        child = subprocess.Popen(command, stdin=subprocess.DEVNULL, start_new_session=True)
    except OSError as error:
        print(f"{command[0]}: {error.strerror}", file=sys.stderr)
        return 127
    try:
        while child.poll() is None and not select.select([sys.stdin], [], [], _POLL_S)[0]:
            pass
    finally:
        for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
            signal.signal(number, signal.SIG_IGN)
        _signal_group(child.pid, signal.SIGTERM)
        with contextlib.suppress(subprocess.TimeoutExpired):
            child.wait(GRACE_S)
        deadline = time.monotonic() + _ORPHAN_GRACE_S
        while _signal_group(child.pid, 0) and time.monotonic() < deadline:
            time.sleep(_POLL_S)
        _signal_group(child.pid, signal.SIGKILL)
    status = child.wait()
    return status if status >= 0 else 128 - status  # as a shell reports a signal


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
