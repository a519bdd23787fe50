"""One picture of a gateway, as `GET /api/status` and `weir status --json` give it."""

from dataclasses import dataclass
from datetime import datetime
from enum import StrEnum

from admission.policy import Mode, Slo
from admission.status import (
    BackendStatus,
    Notice,
    PoolStatus,
    RouteStatus,
    TenantStatus,
    WorkingSetStatus,
)
from backends.health.state import HealthState
from gateway.cluster.status import ClusterStatus
from gateway.telemetry.evidence import Example, Fate, Largest
from gateway.telemetry.history import Detours, Latencies, RequestCounts

STATUS_VERSION = 1  # covers the fields that docs/admin.md calls stable


class Severity(StrEnum):
    CRITICAL = "critical"
    WARNING = "warning"
    OK = "ok"
    INFO = "info"


@dataclass(frozen=True, slots=True)
class Finding:
    severity: Severity
    summary: str
    advice: str = ""
    cause: str = ""  # what binds, where that is known
    subject: str = "gateway"  # or such as "pool chat", "route short" or "tenant search"
    requests: int = 0  # of the window's, that were lost to it, late or kept waiting

    @property
    def text(self) -> str:
        return " ".join(filter(None, (self.summary, self.cause, self.advice)))


@dataclass(frozen=True, slots=True)
class Reloads:
    loaded_at: datetime  # of the policy in force
    applied_total: int = 0
    refused_total: int = 0
    attempted_at: datetime | None = None
    error: str | None = None  # why the last attempt was refused
    needs_restart: tuple[str, ...] = ()  # changed settings that are not in force


@dataclass(frozen=True, slots=True)
class Hindrance:
    """One reason why requests were held back, with the figures of the latest."""

    gate: str
    name: str  # of the gate, or of its rule or setting
    cause: str
    remedy: str
    replicas_help: bool
    requests: int


@dataclass(frozen=True, slots=True)
class RouteView(RouteStatus):
    pools: tuple[str, ...]
    fallback_pools: tuple[str, ...]
    slo: Slo
    background: bool
    policy_mode: Mode  # what the policy gives it, which an override beats
    traffic: RequestCounts
    latencies: Latencies
    would: dict[str, int]  # what enforcing would have done to requests that were only observed
    detours: Detours


@dataclass(frozen=True, slots=True)
class PoolView(PoolStatus):
    replicas_wanted: int  # for that demand, with the margins
    traffic: RequestCounts  # those that it answered, and those that ended while waiting for it
    latencies: Latencies
    failed_tries: int  # those that a retry or a resume hid too
    cost_s: float  # the GPU time of the requests that ended on it, and of the largest that runs
    largest: Largest | None  # of those


@dataclass(frozen=True, slots=True)
class BackendView(BackendStatus):
    health: HealthState
    health_reason: str
    ejections_total: int
    drained: bool  # by an operator; `draining` also covers a backend that has left its pool
    stale: bool  # its metrics cannot be read or believed, so the ledger goes uncorrected
    fates: dict[Fate, int]  # of the recent requests that ended on it
    sessions: WorkingSetStatus


@dataclass(frozen=True, slots=True)
class TenantView(TenantStatus):
    traffic: RequestCounts
    over_quota: int  # recent requests that were refused for it, or that observe mode let through
    excess: Hindrance | None  # of the latest of those


@dataclass(frozen=True, slots=True)
class QueueView:
    """One route in one pool. Requests that were never routed have one with neither."""

    route: str | None
    pool: str | None
    fates: dict[Fate, int]
    examples: dict[Fate, Example]
    cut_short: int  # of those shed, at a wait that the client had shortened
    hindrances: list[Hindrance]  # to blame for lost, late and waiting requests; the worst first
    waiting: int
    late: int  # of those waiting
    oldest_wait_s: float


@dataclass(frozen=True, slots=True)
class Status:
    """Every `traffic` and `latencies` in it covers the last `window_s` of this one gateway."""

    version: int
    time: datetime
    started_at: datetime
    demo_phase: str | None
    diagnosis: list[Finding]  # the most urgent first; never empty
    window_s: float
    traffic: RequestCounts
    mode_override: Mode | None
    routes: list[RouteView]
    pools: list[PoolView]
    queues: list[QueueView]
    backends: list[BackendView]
    tenants: list[TenantView]
    notices: list[Notice]
    discovery_errors: dict[str, str]
    cluster: ClusterStatus | None  # None without Redis
    reloads: Reloads | None  # None when there is no file to reload
    loop_lag_s: float  # the worst of the last few seconds
    loop_busy: float  # the part of its time that the event loop works, 0 to 1
    stream_interval: int = 1  # the tokens in an event that it lately asked for, to spare its CPU

    @property
    def gateways(self) -> int:
        return len(self.cluster.gateways) if self.cluster else 1
