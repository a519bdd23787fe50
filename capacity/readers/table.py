"""A trace that is a table. All of it is held as compact columns, and only a part as arrivals."""

import itertools
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import numpy as np
import polars as pl

from admission.request import SHEDS, Outcome
from capacity.readers import blocks, cells
from capacity.readers.cells import CellError, refuse
from capacity.readers.columns import Columns, listed
from capacity.readers.part import TraceOptions, chosen_part
from capacity.readers.reading import Reading, answer_lengths
from capacity.readers.rows import Batch
from capacity.readers.sessions import session_of
from capacity.readers.text import TraceError, shown
from capacity.readers.times import Seconds, TimeKind, Times, unit_s
from capacity.workloads import HASH_TOKENS, MAX_TOKENS, UNGROUPED, Arrival

MAX_ROWS = 200_000_000  # 3 GiB, for a time and two lengths each
MAX_HELD_BYTES = 4 * 2**30
_PARSERS = {
    "prompt": (cells.counts, "the prompt length"),
    "output": (cells.counts, "the output length"),
    "max_tokens": (cells.counts, "max_tokens"),
    "block_tokens": (cells.counts, "block_size"),
    "reused_blocks": (cells.counts, "reused_blocks"),
    "streaming": (cells.flags, "stream"),
    "group": (cells.names, "the group"),
    "tenant": (cells.names, "the tenant"),
    "model": (cells.names, "the model"),
    "outcome": (cells.names, "the outcome"),
    "pause": (cells.amounts, "think_time"),
    "answer_time": (cells.amounts, "api_time"),
    "duration_ms": (cells.amounts, "duration_ms"),
}
# Any other request in a log was at fault itself, and cost a replica nothing.
_LOAD = {*SHEDS, Outcome.COMPLETED, Outcome.CANCELLED, Outcome.CLIENT_STALLED, Outcome.NO_BACKEND}
_LOAD |= {Outcome.BACKEND_FAILED, Outcome.BACKEND_TIMEOUT, Outcome.SHUTTING_DOWN}
_NO_HEADERS: dict[str, str] = {}  # one for all, as a trace may have millions of requests


def read_table(batches: Iterable[Batch], options: TraceOptions, notes: list[str]) -> Reading:
    """Raises TraceError for a fault in a row, and ValueError for one in the whole."""
    times, columns = Times(), None
    frames: list[pl.DataFrame] = []
    at_s: list[Seconds] = []
    rows = left_out = held_bytes = 0
    for batch in batches:
        columns = columns or batch.columns
        frame, seconds = _parsed(batch, times)
        left_out += batch.cells.height - len(seconds)
        if len(seconds):
            frames.append(frame)
            at_s.append(seconds)
        rows, held_bytes = rows + len(seconds), held_bytes + int(frame.estimated_size())
        if rows > MAX_ROWS or held_bytes > MAX_HELD_BYTES:
            raise ValueError(f"is too large to hold after {rows:,} rows; cut it down")
    if columns is None or not frames:
        return Reading([])
    if left_out:
        notes.append(f"Left out {left_out:,} calls that were bad, too large or had no prompt.")
    _refuse_totals(frames)
    _to_seconds(frames, at_s, times.kind, columns, options, notes)
    start_s, end_s = chosen_part(at_s, times.kind, options, notes)
    parts = []
    while frames:
        frame, seconds = frames.pop(), at_s.pop()
        parts.append(
            frame.with_columns(at_s=seconds).filter((start_s <= seconds) & (seconds < end_s))
        )
    return _reading(pl.concat(reversed(parts), how="diagonal"), options, notes)


def _parsed(batch: Batch, times: Times) -> tuple[pl.DataFrame, Seconds]:
    frame = batch.cells
    try:
        if "outcome" in frame.columns:
            frame = _load_in_log(frame)
        if not frame.height:
            return frame, np.zeros(0)
        seconds = np.zeros(frame.height)
        if "time" in frame.columns:
            texts = frame["time"]
            seconds = times.read(frame["date"] + " " + texts if "date" in frame.columns else texts)
        parsed = {
            field: parse(frame[field], name)
            for field, (parse, name) in _PARSERS.items()
            if field in frame.columns
        }
        for field in ("prompt", "output"):
            refuse(parsed[field].is_null(), f"the {field} length is missing".format)
    except CellError as error:
        raise TraceError(f"{batch.path}:{frame['line'][error.row]}: {error}") from None
    return frame.with_columns(**parsed).drop("line", "date", "time", strict=False), seconds


def _load_in_log(frame: pl.DataFrame) -> pl.DataFrame:
    """A call that was never sized, such as one for the list of models, has no prompt.

    Its sizes and names are the clients' doing, so none of them may get the whole log refused.
    """
    if "prompt" not in frame.columns:
        return frame.clear()
    outcome = frame["outcome"].fill_null("").str.to_lowercase()
    refuse(
        ~outcome.is_in(list(map(str, Outcome))), lambda row: f"no outcome is {shown(outcome[row])}"
    )
    output = pl.col("output").fill_null("0") if "output" in frame.columns else pl.lit("0")
    is_load = frame["prompt"].is_not_null() & outcome.is_in(list(map(str, _LOAD)))
    names = pl.col("^(model|tenant)$").str.replace_all("\ufffd", "?", literal=True)
    sizes = pl.col("prompt", "output").cast(pl.Float64, strict=False).fill_null(0)
    frame = frame.with_columns(outcome, names, output=output).filter(is_load)
    return frame.filter(pl.all_horizontal(sizes <= MAX_TOKENS))


def _refuse_totals(frames: list[pl.DataFrame]) -> None:
    """A spreadsheet's row of totals would pass for one huge request."""
    last = frames[-1].row(-1, named=True)
    if sum(frame.height for frame in frames) > 3 and all(
        sum(frame[field].sum() for frame in frames) == 2 * last[field] > 0
        for field in ("prompt", "output")
    ):
        raise ValueError("its last row is the total of the others; remove it")


def _to_seconds(
    frames: list[pl.DataFrame],
    at_s: list[Seconds],
    kind: TimeKind | None,
    columns: Columns,
    options: TraceOptions,
    notes: list[str],
) -> None:
    if columns.unread_times:
        notes.append(
            f"No column was read as the time. If {listed(columns.unread_times)} is that, "
            "name it timestamp."
        )
    scale_s = 1.0
    if kind is TimeKind.NUMBER:
        # A table of turns has seconds, and its times only stand in for a missing pause.
        usual = "s" if {"reused_blocks", "pause"} <= columns.places.keys() else None
        scale_s = unit_s(at_s, columns, options.time_unit or columns.time_unit or usual, notes)
    elif options.time_unit:
        raise ValueError("its times are not numbers, so drop --time-unit")
    for number, frame in enumerate(frames):
        with np.errstate(over="ignore"):
            at_s[number] *= scale_s
        if "duration_ms" in frame.columns:  # the access log's time is that of a request's end
            at_s[number] -= frame["duration_ms"].fill_null(0).to_numpy() / 1000
        frames[number] = frame.with_columns(pl.col("^pause$") * columns.pause_unit_s)


def _reading(frame: pl.DataFrame, options: TraceOptions, notes: list[str]) -> Reading:
    chains = blocks.PrefixNumbers()
    frame = frame.with_columns(pl.col("at_s") - pl.col("at_s").min())  # cheaper here than later
    arrivals = [_arrival(row, chains) for row in frame.iter_rows(named=True)]
    if "outcome" in frame.columns:
        arrivals = _with_whole_answers(arrivals, frame)
    size = options.block_tokens or _stated_block_tokens(frame)
    hash_tokens = HASH_TOKENS
    if any(arrival.prefix for arrival in arrivals):
        counts = [len(arrival.prefix) for arrival in arrivals]
        hash_tokens = size or blocks.block_tokens(frame["prompt"].to_list(), counts, notes)
    if "session" not in frame.columns:
        return Reading(arrivals, hash_tokens)
    if "reused_blocks" in frame.columns and "hashes" not in frame.columns:
        reused = frame["reused_blocks"].fill_null(0).to_list()
        size = size or blocks.reused_block_tokens(frame["prompt"].to_list(), reused, notes)
        frame = frame.with_columns(reused_tokens=pl.col("reused_blocks").fill_null(0) * size)
    elif hash_tokens < HASH_TOKENS:  # long histories are mostly hashes, so keep as few as Weir does
        each, hash_tokens = HASH_TOKENS / hash_tokens, HASH_TOKENS
        arrivals = [replace(one, prefix=blocks.regrouped(one.prefix, each)) for one in arrivals]
    return _with_sessions(arrivals, frame, hash_tokens)


def _arrival(row: dict[str, Any], chains: blocks.PrefixNumbers) -> Arrival:
    return Arrival(
        row["at_s"],
        # Logs write 0 for a request that failed. It still took a step.
        row["prompt"] or 1,
        row["output"] or 1,
        group=row.get("group") or UNGROUPED,
        max_tokens=row.get("max_tokens") or None,  # 0 is unset
        streaming=row.get("streaming") is not False,
        prefix=chains.prefix(row["hashes"], row.get("hash_scope")) if "hashes" in row else (),
        tenant=row.get("tenant"),
        model=row.get("model"),
        headers=_NO_HEADERS,
    )


def _stated_block_tokens(frame: pl.DataFrame) -> int | None:
    sizes = frame["block_tokens"].drop_nulls().unique() if "block_tokens" in frame.columns else ()
    if len(sizes) > 1:
        raise ValueError("its rows differ in block_size; give the files one at a time")
    return next(iter(sizes), None)


def _with_whole_answers(arrivals: list[Arrival], frame: pl.DataFrame) -> list[Arrival]:
    outcomes = frame["outcome"].to_list()
    pairs = list(zip(arrivals, outcomes, strict=True))
    draw = answer_lengths(
        (a.group, a.output_tokens) for a, end in pairs if end == Outcome.COMPLETED
    )
    durations_ms = frame.get_column("duration_ms", default=pl.Series([None] * frame.height))
    whole = []
    for (arrival, outcome), duration_ms in zip(pairs, durations_ms, strict=True):
        if outcome != Outcome.COMPLETED:
            arrival = replace(
                arrival, output_tokens=max(arrival.output_tokens, draw(arrival.group))
            )
        if outcome == Outcome.CANCELLED and duration_ms is not None:
            arrival = replace(arrival, cancel_after_s=duration_ms / 1000)
        whole.append(arrival)
    return whole


def _with_sessions(arrivals: list[Arrival], frame: pl.DataFrame, hash_tokens: int) -> Reading:
    frame = frame.with_row_index().sort("at_s", maintain_order=True)
    fresh = itertools.count(1)
    sessions = []
    for _, part in frame.group_by("session", maintain_order=True):
        rows = part.to_dicts()
        if "reused_tokens" in frame.columns:
            prefix: tuple[int, ...] = ()
            for row in rows:
                count = row["prompt"] // hash_tokens
                prefix = prefix[: min(count, row["reused_tokens"] // hash_tokens)]
                prefix += tuple(itertools.islice(fresh, count - len(prefix)))
                arrivals[row["index"]] = replace(arrivals[row["index"]], prefix=prefix)
        pauses_s = itertools.starmap(_pause_s, itertools.pairwise(rows))
        sessions.append(session_of([arrivals[row["index"]] for row in rows], pauses_s))
    # Where many sessions start at one time, each has a clock of its own.
    at_first = sum(session.at_s == sessions[0].at_s for session in sessions)
    timed = "hash_scope" not in frame.columns and 2 * at_first <= len(sessions)
    return Reading(arrivals, hash_tokens, sessions, timed)


def _pause_s(before: dict[str, Any], turn: dict[str, Any]) -> float:
    if turn.get("pause") is not None:
        return float(turn["pause"])
    return max(0.0, float(turn["at_s"] - before["at_s"] - (before.get("answer_time") or 0)))
