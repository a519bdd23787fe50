"""Findings on the backends and on the gateway itself, whether or not a request feels them yet."""

import math
from collections.abc import Iterator

from admission.policy import Mode
from admission.status import NoticeKind
from backends.health.state import HealthState
from gateway.cluster.status import ClusterStatus
from gateway.telemetry.diagnosis.words import (
    NOTABLE_MISSED_SHARE,
    counted,
    listed,
    percent,
    sentence,
)
from gateway.telemetry.status import BackendView, Finding, RouteView, Severity, Status

NOTABLE_LOOP_BUSY = 0.7  # a little under where the gateway gate begins to act


def part_findings(status: Status) -> Iterator[Finding]:
    yield from _lag(status)
    yield from _backends(status)
    yield from _notices(status)
    yield from _cluster(status.cluster)
    yield from _gateway(status)
    yield from _observed(status)
    yield from _detours(status)


def _notices(status: Status) -> Iterator[Finding]:
    kinds = {each.name: "route" for each in status.routes}
    for notice in status.notices:
        subject = f"{kinds.get(notice.subject, 'backend')} {notice.subject}"
        if notice.kind is NoticeKind.GATEWAY_LAG:
            subject = notice.subject
        yield Finding(Severity.WARNING, sentence(notice.message), subject=subject)


def _backends(status: Status) -> Iterator[Finding]:
    # A pool that takes no traffic and has nothing in service has its own note, and is no warning.
    unused = {p.name for p in status.pools if not (p.routes or p.available or p.traffic.ended)}
    backends = status.backends
    expected = [each for each in backends if not each.draining and each.pool not in unused]
    if ejected := [each for each in expected if each.health is HealthState.EJECTED]:
        reasons = listed(sorted({each.health_reason for each in ejected}))
        advice = "Restart its vLLM, or restore the way to it. It returns by itself once it serves."
        yield _about(ejected, Severity.WARNING, f"ejected: {reasons}", advice)
    if stale := [each for each in expected if each.stale and each.health is HealthState.HEALTHY]:
        advice = "Traffic flows on Weir's own ledger, uncorrected. Check that /metrics answers."
        yield _about(stale, Severity.WARNING, "giving no fresh metrics", advice)
    if drained := [each for each in backends if each.drained]:
        left = sum(each.running for each in drained)
        state = f"draining, with {counted(left, 'request')} left" if left else "drained"
        yield _about(drained, Severity.INFO, state, "")


def _about(backends: list[BackendView], severity: Severity, state: str, advice: str) -> Finding:
    if len(backends) == 1:
        name = backends[0].name
        return Finding(severity, f"Backend {name} is {state}.", advice, subject=f"backend {name}")
    names = listed([backend.name for backend in backends])
    summary = f"{len(backends)} backends are {state}."
    return Finding(severity, summary, f"{names}. {advice}".strip(), subject="backends")


def is_out_of_cpu(status: Status) -> bool:
    return any(notice.kind is NoticeKind.GATEWAY_LAG for notice in status.notices)


def _lag(status: Status) -> Iterator[Finding]:
    """Report event-loop load too low for the gateway gate, as it can still miss a tight TPOT."""
    if is_out_of_cpu(status):
        return
    if (tokens := status.stream_interval) > 1:
        summary = f"To spare its own CPU, the gateway asks for {tokens} tokens in each event."
        yield Finding(Severity.INFO, summary, "For smoother streams, add a gateway or set slo.itl.")
    if status.loop_busy >= NOTABLE_LOOP_BUSY:
        summary = f"The gateway's event loop is {percent(status.loop_busy)} busy."
        yield Finding(Severity.INFO, summary, "It has little room for a burst: add a gateway.")
    if lag_spoils_tpot(status, status.routes):
        summary = f"The gateway's event loop lags by up to {status.loop_lag_s * 1000:,.0f} ms."
        advice = "That is more than a TPOT target, so check its CPU before adding replicas."
        yield Finding(Severity.WARNING, summary, advice)


def lag_spoils_tpot(status: Status, routes: list[RouteView]) -> bool:
    return any(
        route.traffic.in_target < (1 - NOTABLE_MISSED_SHARE) * route.traffic.completed
        and status.loop_lag_s > (route.slo.tpot_s or math.inf)
        for route in routes
    )


def _cluster(cluster: ClusterStatus | None) -> Iterator[Finding]:
    if cluster is not None and not cluster.connected:
        summary = sentence(f"Redis cannot be used: {cluster.error or 'it has not answered yet'}")
        advice = "Restore it. This gateway keeps to its last share, and rejoins by itself."
        yield Finding(Severity.WARNING, summary, advice, subject="redis")
    if cluster is not None and cluster.unreadable:
        summary = f"The reports of gateway {listed(cluster.unreadable)} cannot be read."
        advice = "It is left an equal share, whatever it uses. Run one version of Weir on all."
        yield Finding(Severity.WARNING, summary, advice)


def _gateway(status: Status) -> Iterator[Finding]:
    for source, error in status.discovery_errors.items():
        summary = sentence(f"Discovery of {source} is failing: {error}")
        yield Finding(Severity.WARNING, summary, "The last known backends stay in use.")
    if status.reloads is not None and status.reloads.error:
        summary = "The last reload was refused, so the old policy is still in force."
        yield Finding(Severity.WARNING, summary, status.reloads.error, subject="configuration")
    if status.reloads is not None and status.reloads.needs_restart:
        names = listed(status.reloads.needs_restart)
        yield Finding(Severity.INFO, f"The change to {names} takes effect only after a restart.")


def _detours(status: Status) -> Iterator[Finding]:
    """These hide a fault or a shortage from clients, so the operator has to be told."""
    for route in status.routes:
        if fallbacks := route.detours.fallbacks:
            share = percent(fallbacks / route.traffic.ended)
            summary = f"Route {route.name} sends {share} of its requests to its fallback."
            cause = (
                f"{listed(route.fallback_pools)} answers them while its own pool is full or down."
            )
            yield Finding(Severity.INFO, summary, "", f"Pool {cause}", f"route {route.name}")
    if resumes := sum(route.detours.resumes for route in status.routes):
        summary = f"Answers were resumed on another backend {counted(resumes, 'time')}."
        yield Finding(Severity.INFO, summary, 'Search the decisions for "resumed" to see why.')


def _observed(status: Status) -> Iterator[Finding]:
    routes = [route for route in status.routes if route.mode is Mode.OBSERVE]
    if routes:
        queued = sum(route.would.get("queued", 0) for route in routes)
        shed = sum(sum(route.would.values()) for route in routes) - queued
        summary = f"Observing {listed([route.name for route in routes])}: nothing is held back."
        advice = f"Of recent requests, enforcing would have queued {queued} and shed {shed}."
        yield Finding(Severity.INFO, summary, advice)
