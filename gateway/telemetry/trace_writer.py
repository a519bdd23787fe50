"""Records traffic for `weir simulate`: times, sizes, routes and salted hashes, never text.

The event loop only copies a ticket's numbers. A thread salts, encodes and writes them, and when the
disk cannot keep up, requests go unrecorded rather than wait.
"""

import contextlib
import hashlib
import logging
import os
import secrets
import threading
import time
from collections import deque
from collections.abc import Callable, Mapping
from datetime import UTC, datetime
from io import FileIO
from pathlib import Path

import msgspec

from admission.backend import Backend
from admission.request import Ticket
from capacity.trace_format import (
    FILE_PATTERN,
    VERSION,
    Header,
    RecordedBackend,
    RecordedFleet,
    RecordedRequest,
    RecordedSpeed,
)
from gateway.config.settings import Recording

log = logging.getLogger(__name__)

MAX_PENDING = 2048  # requests; 80 MB if every one has the longest prefix
WRITE_INTERVAL_S = 0.2
FLEET_INTERVAL_S = 10.0
CLOSE_TIMEOUT_S = 5.0
HASH_BYTES = 6  # exact as a JSON number anywhere, and a chance collision costs only one block
DIGITS = 4  # times are kept to a tenth of a millisecond


class Recorder:
    def __init__(
        self,
        settings: Recording,
        backends: Mapping[str, Backend],
        fleet_salt: Callable[[], bytes | None] = lambda: None,
    ) -> None:
        """`backends` is the controller's own, live table. Raises OSError if it cannot write."""
        self.dropped_total = 0
        self._settings = settings
        self._backends = backends
        self._fleet_salt = fleet_salt
        self._own_salt = secrets.token_bytes()
        self._epoch_s = time.time() - time.monotonic()
        self._pending: deque[RecordedRequest] = deque()
        self._fleet = RecordedFleet(())
        self._fleet_due = 0.0
        self._models: frozenset[str] = frozenset()
        self._written_fleet: RecordedFleet | None = None
        self._file: FileIO | None = None
        self._file_bytes = 0
        self._failing = False
        self._start_file()
        self._closed = threading.Event()
        self._thread = threading.Thread(target=self._run, name="weir-recorder", daemon=True)
        self._thread.start()

    def record(self, ticket: Ticket) -> None:
        route, request = ticket.route, ticket.request
        if route is None or ticket.outcome is None or ticket.ended_at is None:
            return
        if len(self._pending) >= MAX_PENDING:
            self.dropped_total += 1
            return
        known = ticket.model in self._models
        if ticket.ended_at >= self._fleet_due or (ticket.lease and request.model and not known):
            self._note_fleet()
            self._fleet_due = ticket.ended_at + FLEET_INTERVAL_S
        ttft_s = ticket.ttft_s
        self._pending.append(
            RecordedRequest(
                at_s=round(self._epoch_s + ticket.arrived_at, DIGITS),
                route=route.name,
                outcome=ticket.outcome,
                duration_s=round(ticket.ended_at - ticket.arrived_at, DIGITS),
                prompt_tokens=request.prompt_tokens,
                output_tokens=ticket.output_tokens,
                max_tokens=request.max_tokens,
                min_tokens=(request.ignore_eos and request.max_tokens) or request.min_tokens,
                prompts=request.prompts,
                sequences=request.sequences,
                streaming=request.streaming,
                model=request.model if ticket.model in self._models else None,
                path=request.path,
                tenant=request.tenant,
                headers={
                    name: value if (value := request.headers.get(name, "")) in values else ""
                    for name, values in route.match.headers.items()
                },
                objective=request.objective if route.match.objectives else None,
                max_wait_s=request.max_wait_s,
                prefix=request.prefix,
                prefix_tokens=request.prefix_tokens,
                ttft_s=None if ttft_s is None else round(ttft_s, DIGITS),
            )
        )

    def close(self) -> None:
        """Write what is pending. It blocks, so call it from a thread."""
        self._closed.set()
        self._thread.join(CLOSE_TIMEOUT_S)
        if self.dropped_total:
            log.warning("some requests were not recorded", extra={"requests": self.dropped_total})

    def _note_fleet(self) -> None:
        self._fleet = RecordedFleet(
            tuple(
                RecordedBackend(
                    backend.pool, backend.info, RecordedSpeed(*backend.step_coefficients_s)
                )
                for backend in self._backends.values()
                if backend.info is not None and not backend.leaving
            )
        )
        self._models = frozenset().union(*(each.spec.models for each in self._backends.values()))

    def _run(self) -> None:
        closing = False
        while not closing:
            closing = self._closed.wait(WRITE_INTERVAL_S)
            while self._pending:
                self._write(self._pending.popleft())
        self._close_file()

    def _write(self, request: RecordedRequest) -> None:
        prefix = self._salted(request.prefix)
        try:
            line = _line(msgspec.structs.replace(request, prefix=prefix))
            fleet = self._fleet
            news = b"" if fleet is self._written_fleet else _line(fleet)
            size = self._file_bytes + len(news) + len(line)
            if self._file is None or size > self._settings.max_file_bytes:
                self._start_file()
                news = _line(fleet)
            self._append(news + line)
            self._written_fleet = fleet
            self._failing = False
        except (OSError, OverflowError) as error:
            self.dropped_total += 1
            if not self._failing:
                log.warning("cannot record traffic", extra={"error": str(error)})
            self._failing = True

    def _salted(self, prefix: tuple[int, ...]) -> tuple[int, ...]:
        """Without the salt, nobody can test a recording for a prompt that they have guessed."""
        salt = (self._settings.salt or "").encode() or self._fleet_salt() or self._own_salt
        keyed = hashlib.blake2b(key=hashlib.sha256(salt).digest(), digest_size=HASH_BYTES)
        hashes = []
        for block_hash in prefix:
            salted = keyed.copy()
            salted.update(block_hash.to_bytes(8))
            hashes.append(int.from_bytes(salted.digest()))
        return tuple(hashes)

    def _append(self, data: bytes) -> None:
        assert self._file is not None
        if self._file.write(data) < len(data):
            # The same file is tried again, so a full disk does not rotate the good ones away.
            self._file.truncate(self._file_bytes)
            raise OSError("the disk is full")
        self._file_bytes += len(data)

    def _start_file(self) -> None:
        self._close_file()
        directory = Path(self._settings.directory)
        directory.mkdir(parents=True, exist_ok=True)
        stamp = f"{datetime.now(UTC):%Y%m%dT%H%M%S.%f}Z-{secrets.token_hex(2)}"
        path = directory / FILE_PATTERN.replace("*", stamp)
        flags = os.O_WRONLY | os.O_CREAT | os.O_EXCL | os.O_APPEND
        self._file = FileIO(os.open(path, flags, 0o640), "w")
        self._file_bytes = 0
        self._append(_line(Header(VERSION)))
        # Only names of our own making are ever removed.
        ours = directory.glob(FILE_PATTERN.replace("*", "????????T??????.??????Z-????"))
        older = sorted((other for other in ours if other != path), reverse=True)
        for other in older[self._settings.max_files - 1 :]:
            other.unlink(missing_ok=True)

    def _close_file(self) -> None:
        if self._file is not None:
            with contextlib.suppress(OSError):
                self._file.close()
            self._file = None


def _line(value: msgspec.Struct) -> bytes:
    return msgspec.json.encode(value) + b"\n"
