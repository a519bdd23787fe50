"""Turns the gateway's own recordings into a schedule again."""

import io
import itertools
import statistics
from collections.abc import Iterable, Iterator
from pathlib import Path

import msgspec
import numpy as np

from admission.request import Outcome
from capacity.readers.part import TraceOptions, chosen_part
from capacity.readers.reading import Reading, answer_lengths
from capacity.readers.sessions import SeenRequest, sessions_by_prefix
from capacity.readers.text import TraceError
from capacity.readers.times import TimeKind
from capacity.trace_format import (
    FORMAT,
    MAX_COUNT,
    VERSION,
    Header,
    Line,
    RecordedBackend,
    RecordedFleet,
    RecordedRequest,
)
from capacity.workloads import HASH_TOKENS, MAX_ARRIVALS, MAX_TOKENS, Arrival

# A replayed prefix hash covers a whole number of KV blocks of this size.
_BLOCK_TOKENS = 16


def is_recording(text: str) -> bool:
    return f'"{FORMAT}"' in text.lstrip().partition("\n")[0]


def read_recording(
    files: Iterable[tuple[Path, Iterator[str]]], options: TraceOptions, notes: list[str]
) -> Reading:
    """The requests in these files' chunks, and the fleet as it was last recorded."""
    if options.time_unit or options.block_tokens:
        raise ValueError("a recording states its units, so drop --time-unit and --block-tokens")
    requests = []
    backends: tuple[RecordedBackend, ...] = ()
    for path, chunks in files:
        for line in _decoded(path, chunks):
            if isinstance(line, RecordedFleet):
                backends = line.backends or backends
            # One that the replica rejected cost it nothing.
            elif isinstance(line, RecordedRequest) and line.outcome is not Outcome.REJECTED:
                requests.append(line)
            if len(requests) > MAX_ARRIVALS:
                raise TraceError(
                    f"{path}: takes it over {MAX_ARRIVALS:,} requests; give fewer files"
                )
    possible = list(filter(_is_possible, requests))
    if left_out := len(requests) - len(possible):
        notes.append(f"Left out {left_out:,} requests of a size that no model takes.")
    if not (requests := possible):
        return Reading([])
    times_s = np.array([request.at_s for request in requests])
    start_s, end_s = chosen_part([times_s], TimeKind.DATE, options, notes)
    seen = _seen([request for request in requests if start_s <= request.at_s < end_s])
    block_sizes = [each.prefix_tokens / len(each.prefix) for each in requests if each.prefix]
    blocks = max(1, round(statistics.median(block_sizes or [HASH_TOKENS]) / _BLOCK_TOKENS))
    arrivals = [each.arrival for each in seen]
    return Reading(arrivals, blocks * _BLOCK_TOKENS, sessions_by_prefix(seen), backends=backends)


def _decoded(path: Path, chunks: Iterator[str]) -> Iterator[Line]:
    decoder = msgspec.json.Decoder(Line)
    for number, text in enumerate(itertools.chain.from_iterable(map(io.StringIO, chunks)), 1):
        if not text.strip():
            continue
        try:
            line = decoder.decode(text)
        except (ValueError, RecursionError) as error:
            if not text.endswith("\n") and not isinstance(error, msgspec.ValidationError):
                return  # a line with no ending was still being written
            raise TraceError(f"{path}:{number}: {str(error)[:200]}") from error
        if isinstance(line, Header) and line.version != VERSION:
            raise TraceError(
                f"{path}:{number}: has version {line.version}, "
                f"and this Weir reads version {VERSION}"
            )
        if isinstance(line, RecordedFleet) and not all(map(_has_usable_sizes, line.backends)):
            raise TraceError(f"{path}:{number}: a backend has a size that is out of range")
        yield line


def _is_possible(request: RecordedRequest) -> bool:
    """One that is shed never meets the replica that would have rejected it."""
    return max(request.prompt_tokens, request.min_tokens, request.sequences) <= MAX_TOKENS


def _has_usable_sizes(backend: RecordedBackend) -> bool:
    info = backend.info
    sizes = (info.max_model_len, info.kv_cache_tokens, info.block_tokens, info.engines)
    return all(size is None or 1 <= size <= MAX_COUNT for size in sizes)


def _seen(requests: list[RecordedRequest]) -> list[SeenRequest]:
    draw = answer_lengths(
        (request.route, request.output_tokens // request.sequences)
        for request in requests
        if request.outcome is Outcome.COMPLETED
    )
    seen = []
    for request in requests:
        tokens = request.output_tokens // request.sequences
        if request.outcome is not Outcome.COMPLETED:
            tokens = max(tokens, draw(request.route))
        tokens = max(tokens, request.min_tokens)
        if request.max_tokens is not None:
            tokens = min(tokens, request.max_tokens)
        arrival = _arrival(request, max(1, tokens))
        seen.append(SeenRequest(arrival, request.duration_s, request.outcome))
    return seen


def _arrival(request: RecordedRequest, output_tokens: int) -> Arrival:
    return Arrival(
        request.at_s,
        max(1, request.prompt_tokens),
        output_tokens,
        group=request.route,
        max_tokens=request.max_tokens,
        min_tokens=request.min_tokens,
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
