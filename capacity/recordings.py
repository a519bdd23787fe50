"""The format of the gateway's own recordings, and how one becomes a schedule again.

A file is JSON lines: a `Header`, then a `RecordedRequest` as each request ends, with a
`RecordedFleet` now and then. It holds sizes, times, names from the configuration and salted hashes.
"""

import random
import statistics
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

import msgspec

from admission.request import Outcome
from admission.signals import BackendInfo
from capacity.trace_rows import TraceError, read_lines
from capacity.workloads import HASH_TOKENS, Arrival, Schedule

VERSION = 1
FILE_PATTERN = "weir-*.jsonl"
# A replayed prefix hash covers a whole number of KV blocks of this size.
_BLOCK_TOKENS = 16
_UNKNOWN_OUTPUT_TOKENS = 256  # for a recording in which nothing completed


class Header(msgspec.Struct, frozen=True, tag="weir-recording"):
    version: int


class RecordedBackend(msgspec.Struct, frozen=True):
    pool: str
    info: BackendInfo
    # Seconds for a step, a prompt token, a sequence, a KV token read and an attention pair.
    speed_s: tuple[float, float, float, float, float]


class RecordedFleet(msgspec.Struct, frozen=True, tag="fleet"):
    backends: tuple[RecordedBackend, ...]


class RecordedRequest(msgspec.Struct, frozen=True, tag="request", omit_defaults=True):
    at_s: float  # since the epoch
    route: str
    outcome: Outcome
    duration_s: float
    prompt_tokens: int
    output_tokens: int  # over all its sequences
    max_tokens: int | None = None
    prompts: int = 1
    sequences: int = 1
    streaming: bool = True
    model: str | None = None
    path: str = "/v1/chat/completions"
    tenant: str | None = None
    # Only values that its route matched on, which therefore stand in the configuration.
    headers: dict[str, str] = {}
    objective: str | None = None
    max_wait_s: float | None = None
    prefix: tuple[int, ...] = ()
    prefix_tokens: int = 0
    ttft_s: float | None = None


Line = Header | RecordedFleet | RecordedRequest


def is_recording(lines: list[str]) -> bool:
    return '"weir-recording"' in lines[0]


def read_recording(path: Path) -> tuple[Schedule, tuple[RecordedBackend, ...]]:
    """The requests of one file or a directory of them, and the fleet as it was last recorded."""
    files = sorted(path.glob(FILE_PATTERN + "*")) if path.is_dir() else [path]
    if not files:
        raise TraceError(f"{path}: is a directory with no recordings ({FILE_PATTERN}) in it")
    requests = []
    backends: tuple[RecordedBackend, ...] = ()
    for file in files:
        for line in _read_file(file):
            if isinstance(line, RecordedRequest):
                requests.append(line)
            elif isinstance(line, RecordedFleet):
                backends = line.backends or backends
    return _schedule(requests), backends


def _read_file(path: Path) -> Iterator[Line]:
    decoder = msgspec.json.Decoder(Line)
    lines = read_lines(path)
    for number, text in enumerate(lines, 1):
        if not text.strip():
            continue
        try:
            line = decoder.decode(text)
        except msgspec.DecodeError as error:
            if number == len(lines):
                return  # a line with no ending was still being written
            raise TraceError(f"{path}:{number}: {error}") from error
        if isinstance(line, Header) and line.version != VERSION:
            raise TraceError(
                f"{path}:{number}: is a version {line.version} recording, "
                f"and this release reads version {VERSION}"
            )
        if isinstance(line, RecordedRequest) and min(line.prompts, line.sequences) < 1:
            raise TraceError(f"{path}:{number}: a request needs a prompt and a sequence")
        yield line


def _schedule(requests: list[RecordedRequest]) -> Schedule:
    """An answer that did not complete gets its length from one on its route that did."""
    rng = random.Random(0)
    lengths = defaultdict(list)
    for request in requests:
        if request.outcome is Outcome.COMPLETED:
            lengths[request.route].append(request.output_tokens // request.sequences)
    any_length = [tokens for route in lengths.values() for tokens in route]
    arrivals = []
    for request in requests:
        if request.outcome is Outcome.REJECTED:
            continue  # it cost the replica nothing
        tokens = request.output_tokens // request.sequences
        if request.outcome is not Outcome.COMPLETED:
            known = lengths.get(request.route) or any_length or [_UNKNOWN_OUTPUT_TOKENS]
            tokens = max(tokens, rng.choice(known))
        if request.max_tokens is not None:
            tokens = min(tokens, request.max_tokens)
        arrivals.append(_arrival(request, max(1, tokens)))
    block_sizes = [each.prefix_tokens / len(each.prefix) for each in requests if each.prefix]
    hash_tokens = statistics.median(block_sizes or [HASH_TOKENS])
    return Schedule(arrivals, max(1, round(hash_tokens / _BLOCK_TOKENS)) * _BLOCK_TOKENS)


def _arrival(request: RecordedRequest, output_tokens: int) -> Arrival:
    return Arrival(
        request.at_s,
        max(1, request.prompt_tokens),
        output_tokens,
        group=request.route,
        max_tokens=request.max_tokens,
        streaming=request.streaming,
        prefix=request.prefix,
        cancel_after_s=request.duration_s if request.outcome is Outcome.CANCELLED else None,
        tenant=request.tenant,
        model=request.model,
        path=request.path,
        prompts=request.prompts,
        sequences=request.sequences,
        headers=request.headers,
        objective=request.objective,
        max_wait_s=request.max_wait_s,
    )
