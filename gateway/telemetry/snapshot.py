"""Gathers a `Status` from the parts of a running gateway."""

from collections.abc import Iterator
from dataclasses import replace
from datetime import UTC, datetime
from typing import TYPE_CHECKING, Any

from admission import reporting
from admission.status import BackendStatus
from backends.cluster.status import ClusterStatus
from backends.health import HealthState
from gateway.telemetry.diagnosis import diagnose
from gateway.telemetry.history import NO_TRAFFIC, Latencies
from gateway.telemetry.status import (
    STALE_LOAD_S,
    STATUS_VERSION,
    BackendView,
    PoolView,
    RouteView,
    Status,
    TenantView,
)

if TYPE_CHECKING:
    from gateway.app import Gateway


def take_snapshot(gateway: "Gateway", now: float) -> Status:
    controller, telemetry = gateway.controller, gateway.telemetry
    backends = reporting.backend_statuses(controller, now)
    cluster = gateway.cluster.status() if gateway.cluster else None
    status = Status(
        version=STATUS_VERSION,
        time=datetime.now(UTC),
        started_at=telemetry.started_at,
        demo_phase=telemetry.demo_phase,
        diagnosis=[],
        window_s=telemetry.history.window.seconds,
        traffic=telemetry.history.window.total,
        mode_override=controller.mode_override,
        routes=_routes(gateway, now),
        pools=list(_pools(gateway, cluster, now)),
        backends=[_backend(gateway, backend) for backend in backends],
        tenants=_tenants(gateway),
        notices=reporting.notices(controller, now),
        discovery_errors=gateway.fleet.discovery_errors(),
        cluster=cluster,
        reloads=telemetry.reloads if gateway.config_path else None,
        loop_lag_s=telemetry.worst_lag_s,
    )
    return replace(status, diagnosis=diagnose(status))


def _fields_of(value: Any) -> dict[str, Any]:
    return {name: getattr(value, name) for name in value.__dataclass_fields__}


def _routes(gateway: "Gateway", now: float) -> list[RouteView]:
    window = gateway.telemetry.history.window
    statuses = {each.name: each for each in reporting.route_statuses(gateway.controller, now)}
    return [
        RouteView(
            **_fields_of(statuses[route.name]),
            pools=tuple(route.pools),
            slo=route.slo,
            background=route.background,
            traffic=window.routes.get(route.name, NO_TRAFFIC),
            latencies=window.latencies.get(route.name, Latencies()),
            would=window.would.get(route.name, {}),
        )
        for route in gateway.controller.policy.routes
    ]


def _pools(gateway: "Gateway", cluster: ClusterStatus | None, now: float) -> Iterator[PoolView]:
    peers = [each for each in cluster.gateways if not each.own] if cluster else []
    for pool in reporting.pool_statuses(gateway.controller, now):
        demand_replicas = pool.demand_replicas
        demand_replicas += sum(peer.demand_replicas.get(pool.name, 0.0) for peer in peers)
        yield PoolView(
            **_fields_of(pool),
            fleet_demand_replicas=demand_replicas,
            replicas_wanted=gateway.settings.autoscaling.replicas_for(demand_replicas),
            traffic=gateway.telemetry.history.window.pools.get(pool.name, NO_TRAFFIC),
        )


def _backend(gateway: "Gateway", backend: BackendStatus) -> BackendView:
    health = gateway.fleet.health(gateway.controller.backends[backend.name])
    is_fresh = backend.load_age_s is not None and backend.load_age_s <= STALE_LOAD_S
    return BackendView(
        **_fields_of(backend),
        health=health.state,
        health_reason=health.reason,
        ejections_total=health.ejections_total,
        drained=backend.name in gateway.fleet.drained,
        stale=not is_fresh or health.state is HealthState.EJECTED,
    )


def _tenants(gateway: "Gateway") -> list[TenantView]:
    """Only those of the policy: admission also knows the names that a trusted edge sends."""
    traffic = gateway.telemetry.history.window.tenants
    return [
        TenantView(**_fields_of(tenant), traffic=traffic.get(tenant.name, NO_TRAFFIC))
        for tenant in reporting.tenant_statuses(gateway.controller)
        if tenant.name in gateway.controller.policy.tenants
    ]
