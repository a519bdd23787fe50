"""The saved form of a benchmark: enough to show it, compare it and play it again."""

import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar

import msgspec

from admission.request import Outcome
from capacity.bench.measurement import Measurement
from capacity.bench.server import BenchError, Server
from capacity.bench.source import check_schedule, digest
from capacity.bench.sweep import capacity_of
from capacity.bench.targets import Answer, Targets
from capacity.simulation.setting import Traffic

FORMAT = "weir-bench"
VERSION = 1

_Stored = TypeVar("_Stored")


@dataclass(frozen=True, slots=True)
class Row:
    """One scored request."""

    at_s: float
    group: str
    outcome: Outcome
    in_target: bool
    ttft_s: float | None
    total_s: float
    longest_gap_s: float | None
    queue_s: float | None
    prompt_tokens: int | None
    output_tokens: int


@dataclass(frozen=True, slots=True)
class Run:
    measurement: Measurement
    schedule_sha256: str
    traffic: Traffic
    requests: list[Row]

    @classmethod
    def of(cls, measurement: Measurement, traffic: Traffic, answers: list[Answer]) -> "Run":
        rows = [
            Row(
                each.arrival.at_s,
                each.group,
                each.outcome,
                each.in_target,
                each.ttft_s,
                each.total_s,
                each.longest_gap_s,
                each.queue_s,
                each.prompt_tokens,
                each.output_tokens,
            )
            for each in answers
        ]
        return cls(measurement, digest(traffic.schedule), traffic, rows)


@dataclass(kw_only=True)
class Record:
    format: str = FORMAT
    version: int = VERSION
    weir_version: str
    started_at: str
    command: list[str]  # without secrets
    labels: dict[str, str]  # what a server does not tell: its GPU, revision and settings
    server: Server
    source: str
    seed: int
    cold: bool
    targets: Targets
    price_per_hour: float | None  # of all the GPUs under test
    runs: list[Run] = field(default_factory=list)

    @property
    def measurements(self) -> list[Measurement]:
        return sorted((run.measurement for run in self.runs), key=lambda each: each.rate_rps)

    def cost_per_answer(self, goodput_rps: float) -> float | None:
        if not self.price_per_hour or not goodput_rps:
            return None
        return self.price_per_hour / 3600 / goodput_rps

    def summary(self) -> dict[str, Any]:
        """The record without its schedules and requests, and with what follows from it."""
        fields = {name: value for name, value in vars(self).items() if name != "runs"}
        fields["capacity"] = capacity_of(self.measurements)
        fields["runs"] = [
            msgspec.to_builtins(each)
            | {
                "holds": each.holds,
                "cost_per_answer": self.cost_per_answer(each.total.card.goodput_rps),
            }
            for each in self.measurements
        ]
        return dict(msgspec.to_builtins(fields))


def save(value: object, path: Path) -> None:
    """Whole or not at all, so that an interruption cannot spoil what was saved before."""
    draft = path.with_name(f".{path.name}.{os.getpid()}")
    try:
        draft.write_bytes(msgspec.json.encode(value))
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


class _Stamp(msgspec.Struct):
    format: str = ""
    version: int = 0


def load(path: Path, kind: type[_Stored], name: str, version: int) -> _Stored:
    try:
        data = path.read_bytes().removeprefix(b"\xef\xbb\xbf")
        stamp = msgspec.json.decode(data, type=_Stamp)
        if (stamp.format, stamp.version) == (name, version):
            return msgspec.json.decode(data, type=kind)
    except OSError as error:
        raise BenchError(f"{path}: {error.strerror}") from None
    except (ValueError, RecursionError) as error:
        raise BenchError(f"{path}: is not a whole {name} record: {error}") from None
    if stamp.format != name:
        raise BenchError(f"{path}: is not a {name} record")
    raise BenchError(f"{path}: has version {stamp.version}, and this Weir reads version {version}")


def load_record(path: Path) -> Record:
    record = load(path, Record, FORMAT, VERSION)
    if not record.runs:
        raise BenchError(f"{path}: holds no runs")
    if not 0 < record.targets.percentile <= 100:
        raise BenchError(f"{path}: its percentile is not between 0 and 100")
    for run in record.runs:
        check_schedule(run.traffic.schedule)
    return record
