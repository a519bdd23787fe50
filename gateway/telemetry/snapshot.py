"""Gathers a `Status` from the parts of a running gateway."""

import time
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import replace
from datetime import UTC, datetime
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol, TypeVar

from admission import reporting
from admission.controller import Controller
from admission.denial import Denial
from backends.health.state import HealthState
from backends.manager import BackendManager
from backends.monitor import IDLE_SCRAPE_INTERVAL_S
from gateway.config.settings import Settings
from gateway.driver import AdmissionDriver
from gateway.telemetry.diagnosis import diagnose
from gateway.telemetry.evidence import Evidence, Fate, QueueKey
from gateway.telemetry.history import Measured, RecentWindow
from gateway.telemetry.hub import Telemetry
from gateway.telemetry.sentences import with_figures
from gateway.telemetry.slices import in_slices
from gateway.telemetry.status import (
    STATUS_VERSION,
    BackendView,
    Hindrance,
    PoolView,
    QueueView,
    RouteView,
    Status,
    TenantView,
)

if TYPE_CHECKING:
    from gateway.cluster.member import Cluster  # redis-py is slow to import

STALE_LOAD_S = 2.5 * IDLE_SCRAPE_INTERVAL_S  # at least two missed scrapes
LAG_SHOWN_S = 4.0  # two polls of the dashboard, so that it misses no stall

Owner = TypeVar("Owner")


class GatewayParts(Protocol):
    """What the admin port sees of a running gateway."""

    settings: Settings
    config_path: Path | None
    controller: Controller
    driver: AdmissionDriver
    fleet: BackendManager
    telemetry: Telemetry
    cluster: "Cluster | None"


async def take_snapshot(gateway: GatewayParts) -> Status:
    controller, telemetry = gateway.controller, gateway.telemetry
    window, evidence = telemetry.history.window, telemetry.history.evidence()
    tenants = await in_slices(_tenants(gateway, window, evidence))
    backends = await in_slices(_backends(gateway, evidence))
    now = time.monotonic()
    status = Status(
        version=STATUS_VERSION,
        time=datetime.now(UTC),
        started_at=telemetry.started_at,
        demo_phase=telemetry.demo_phase,
        diagnosis=[],
        window_s=window.seconds,
        traffic=window.total,
        mode_override=controller.mode_override,
        routes=list(_routes(gateway, window, evidence, now)),
        pools=list(_pools(gateway, window, evidence, now)),
        queues=list(_queues(controller, evidence, now)),
        backends=backends,
        tenants=tenants,
        notices=reporting.notices(controller, now),
        discovery_errors=gateway.fleet.discovery_errors(),
        cluster=gateway.cluster.status() if gateway.cluster else None,
        reloads=telemetry.reloads if gateway.config_path else None,
        loop_lag_s=controller.loop.worst_s(now - LAG_SHOWN_S, now),
        loop_busy=controller.loop.busy,
        stream_interval=controller.limiter.intervals.last_asked(now),
    )
    return replace(status, diagnosis=diagnose(status))


def _fields_of(value: Any) -> dict[str, Any]:
    return {name: getattr(value, name) for name in value.__dataclass_fields__}


def _routes(
    gateway: GatewayParts, window: RecentWindow, evidence: Evidence, now: float
) -> Iterator[RouteView]:
    policy = gateway.controller.policy
    statuses = {each.name: each for each in reporting.route_statuses(gateway.controller, now)}
    # A route that sheds at once has no queue to show what holds it, so its requests must tell.
    gates = {place.route: gate.name for (place, gate), _ in evidence.held.most_common()[::-1]}
    for route in policy.routes:
        status, measured = statuses[route.name], window.routes.get(route.name, Measured())
        yield RouteView(
            **_fields_of(replace(status, gate=status.gate or gates.get(route.name))),
            pools=tuple(route.pools),
            fallback_pools=tuple(fallback.pool for fallback in route.fallback),
            slo=route.slo,
            background=route.background,
            policy_mode=route.mode or policy.mode,
            traffic=measured.traffic,
            latencies=measured.latencies,
            would=dict(measured.would),
            detours=measured.detours,
        )


def _pools(
    gateway: GatewayParts, window: RecentWindow, evidence: Evidence, now: float
) -> Iterator[PoolView]:
    for pool in reporting.pool_statuses(gateway.controller, now):
        measured = window.pools.get(pool.name, Measured())
        wanted = gateway.settings.autoscaling.replicas_for(pool.fleet_demand_replicas)
        wanted = 0 if pool.scales_to_zero and not pool.fleet_demand_replicas else wanted
        evidence.weigh(reporting.costliest_running(gateway.controller, pool.name))
        yield PoolView(
            **_fields_of(pool),
            replicas_wanted=pool.backends if pool.hosted else wanted,
            traffic=measured.traffic,
            latencies=measured.latencies,
            failed_tries=evidence.failed_tries[pool.name],
            cost_s=evidence.cost_s.get(pool.name, 0.0),
            largest=evidence.largest.get(pool.name),
        )


def _queues(controller: Controller, evidence: Evidence, now: float) -> Iterator[QueueView]:
    backlogs = {QueueKey(b.route, b.pool): b for b in reporting.backlogs(controller, now)}
    hindrances: defaultdict[QueueKey, list[Hindrance]] = defaultdict(list)
    for (place, rule), requests in evidence.blamed.most_common():
        hindrances[place].append(_hindrance(evidence.denials[place, rule], requests))
    for place in dict.fromkeys([*(place for place, _ in evidence.fates), *backlogs]):
        backlog = backlogs.get(place)
        if backlog and backlog.denial:
            hindrances[place].append(_hindrance(backlog.denial, backlog.waiting))
        yield QueueView(
            *place,
            fates=_fates(evidence.fates, place),
            examples={f: each for f in Fate if (each := evidence.examples.get((place, f)))},
            cut_short=evidence.cut_short[place],
            hindrances=sorted(hindrances[place], key=lambda each: -each.requests),
            waiting=backlog.waiting if backlog else 0,
            late=backlog.late if backlog else 0,
            oldest_wait_s=backlog.oldest_wait_s if backlog else 0.0,
        )


def _fates(counts: Counter[tuple[Owner, Fate]], owner: Owner) -> dict[Fate, int]:
    return {fate: count for fate in Fate if (count := counts.get((owner, fate)))}


def _hindrance(denial: Denial, requests: int) -> Hindrance:
    rule = denial.reason
    cause = with_figures(rule.cause, denial)
    return Hindrance(denial.gate.name, rule.name, cause, rule.remedy, rule.replicas_help, requests)


def _backends(gateway: GatewayParts, evidence: Evidence) -> Iterator[BackendView]:
    for name in list(gateway.controller.backends):
        backend = gateway.controller.backends.get(name)
        if backend is None:  # it left between two slices
            continue
        ledger = reporting.backend_status(backend, time.monotonic())
        health = gateway.fleet.health(backend)
        is_fresh = ledger.load_age_s is not None and ledger.load_age_s <= STALE_LOAD_S
        pool = gateway.controller.policy.pools.get(backend.pool)
        is_scraped = pool is None or not pool.hosted
        yield BackendView(
            **_fields_of(ledger),
            health=health.state,
            health_reason=health.reason,
            ejections_total=health.ejections_total,
            drained=gateway.fleet.is_drained(name),
            stale=is_scraped and (not is_fresh or health.state is HealthState.EJECTED),
            fates=_fates(evidence.on_backends, name),
            sessions=reporting.working_set_status(gateway.controller, backend, time.monotonic()),
        )


def _tenants(
    gateway: GatewayParts, window: RecentWindow, evidence: Evidence
) -> Iterator[TenantView]:
    for tenant in reporting.tenant_statuses(gateway.controller):
        over_quota, denial = evidence.over_quota[tenant.name], evidence.excesses.get(tenant.name)
        yield TenantView(
            **_fields_of(tenant),
            traffic=window.tenant(tenant.name),
            over_quota=over_quota,
            excess=None if denial is None else _hindrance(denial, over_quota),
        )
