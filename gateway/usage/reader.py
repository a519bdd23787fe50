"""Streams the access-log lines out of files that may hold other lines too."""

import contextlib
import gzip
import io
import re
import sys
import zlib
from collections.abc import Iterator, Sequence
from datetime import datetime
from pathlib import Path
from typing import Annotated, Generic

import msgspec

from gateway.telemetry.logs import printable
from gateway.usage.seen import MOST_PAGES, Line, SeenLines

STDIN = "-"
_BLOCK_BYTES = 2**16  # with what is decoded from it, it stays in the processor's cache
_LONGEST_LINE_BYTES = 2**20  # Weir's own are under 20 kB
_OPENING_BRACE = ord("{")
_GZIP_MAGIC = b"\x1f"  # a pipe may have only one byte to peek at, and no text begins with this one
# What kubectl, Compose or journald puts before a line. After a quote, it could be a client's text.
_PREFIX = re.compile(rb"""[^{"']{1,512}(?=\{)""")
_ACCESS_LINE = re.compile(rb'\{"time": ?"[^"]*", ?"request_id"')

Count = Annotated[int, msgspec.Meta(ge=0)]


class LogError(Exception):
    """The message is for the user."""

    def __init__(self, message: str) -> None:
        super().__init__(printable(message))


class Entry(msgspec.Struct, gc=False):
    """The fields of `Decision` that are added up. Decoding the others would double the time."""

    time: Annotated[datetime, msgspec.Meta(tz=True)]
    status: int
    outcome: str
    tenant: str | None = None
    model: str | None = None
    served_model: str | None = None
    route: str | None = None
    pool: str | None = None
    served_pool: str | None = None
    backend: str | None = None
    in_target: bool | None = None
    abandoned: bool = False
    prompt_tokens: Count = 0
    cached_tokens: Count | None = None
    output_tokens: Count = 0
    estimated: bool = False
    gpu_seconds: float | None = None
    merged_requests: Count = 0
    log_id: str | None = None
    log_line: int | None = None


class LogReader(Generic[Line]):
    """Gives the lines that decode as one type, each once, and a block at a time to spare memory."""

    def __init__(self, sources: Sequence[str], kind: type[Line]) -> None:
        self.warnings: list[str] = []
        # A file named twice, as by two patterns, must not be charged for twice.
        unique = {name if name == STDIN else Path(name).resolve(): name for name in sources}
        self._sources = list(unique.values())
        self._decode = msgspec.json.Decoder(kind).decode

    def blocks(self, containing: bytes = b"") -> Iterator[list[Line]]:
        """With `containing`, lines that lack those bytes are not decoded."""
        empty, seen = [], SeenLines()
        for source in self._sources:
            name = "standard input" if source == STDIN else source
            found = damaged = 0
            for lines in _blocks_of_lines(source, name):
                found = found or any(map(_ACCESS_LINE.search, lines))
                if containing:
                    lines = [line for line in lines if containing in line]
                decoded, failures = self._decode_all(lines)
                found, damaged = found or len(decoded), damaged + failures
                yield seen.new_among(decoded)
                if seen.open_pages > MOST_PAGES:
                    raise LogError("These logs have too many gaps to check. Give fewer at a time.")
            if damaged:
                self.warnings.append(f"{name}: {damaged:,} damaged access-log lines are left out.")
            if not found:
                empty.append(name)
        if len(empty) == len(self._sources):
            raise LogError(
                f"There is no access-log line in {', '.join(empty)}. Weir writes them to its"
                " standard output, as JSON in UTF-8, unless logging.access is off."
            )
        self.warnings += [f"{name} has no access-log line." for name in empty]
        if seen.repeats:
            self.warnings.append(f"{seen.repeats:,} repeated lines are counted once.")
        if not containing and (missing := seen.missing()):
            self.warnings.append(
                f"{missing:,} lines are missing, by their numbers. Is a file left out?"
            )

    def _decode_all(self, lines: list[bytes]) -> tuple[list[Line], int]:
        decode, decoded, damaged = self._decode, [], 0
        for line in lines:
            if line[0] != _OPENING_BRACE:
                if not (prefix := _PREFIX.match(line)):
                    continue
                line = line[prefix.end() :]
            try:
                decoded.append(decode(line))
            except (msgspec.DecodeError, UnicodeError, RecursionError):
                damaged += bool(_ACCESS_LINE.search(line))
        return decoded, damaged


def _blocks_of_lines(source: str, name: str) -> Iterator[list[bytes]]:
    try:
        with contextlib.ExitStack() as stack:
            path = sys.stdin.fileno() if source == STDIN else source
            file = stack.enter_context(open(path, "rb", closefd=source != STDIN))
            is_gzip = file.peek(1).startswith(_GZIP_MAGIC)
            stream = stack.enter_context(gzip.open(file)) if is_gzip else file
            rest = b""
            while block := stream.read(_BLOCK_BYTES):
                lines = io.BytesIO(rest + block).readlines()  # three times as fast as `split`
                rest = b"" if block.endswith(b"\n") else lines.pop()[:_LONGEST_LINE_BYTES]
                yield lines
            yield [rest] if rest else []
    except (OSError, EOFError, zlib.error) as error:
        raise LogError(
            f"Cannot read {name}: {getattr(error, 'strerror', None) or error}."
        ) from None
