"""Prometheus metrics, worked out at each scrape, so a series goes away with its route or backend.

Labels hold names from the policy, backend addresses and members of enums: nothing a client chose.
A figure that is unknown has no sample.
"""

import importlib.metadata
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from operator import attrgetter
from typing import Any, NamedTuple

from prometheus_client import ProcessCollector, generate_latest
from prometheus_client.core import (
    CounterMetricFamily,
    GaugeMetricFamily,
    HistogramMetricFamily,
    Metric,
)
from prometheus_client.registry import Collector

from admission.policy import Mode
from admission.request import SHEDS, Gate, Outcome
from backends.health import HealthState
from capacity.headroom import Headroom
from gateway.telemetry.hub import Telemetry
from gateway.telemetry.logs import dropped_lines_total
from gateway.telemetry.status import Status
from gateway.telemetry.tally import NO_ROUTE, RouteTally, Tally

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"
_VERSION = importlib.metadata.version("weir-gateway")
_PROCESS = ProcessCollector(namespace="weir", registry=None)
_WOULD = ("queued", *sorted(SHEDS))

Samples = Iterable[tuple[Sequence[str], float | None]]


class Figure(NamedTuple):
    """A metric that is one attribute of each route, pool, backend or tenant."""

    name: str  # a counter if it ends in _total
    attribute: str
    help: str


_ROUTE_TOTALS = (
    Figure("requests_in_target_total", "in_target", "Requests completed within their targets."),
    Figure("requests_late_total", "late", "Requests started too late for their TTFT target."),
    Figure("requests_borrowed_total", "borrowed", "Requests that ran in a borrowed pool."),
    Figure("prompt_tokens_total", "prompt_tokens", "Estimated prompt tokens sent to backends."),
    Figure("output_tokens_total", "output_tokens", "Output tokens of ended requests."),
    Figure("ttft_underpredictions_total", "ttft_underpredicted", "TTFTs above the prediction."),
)
# With the least and the greatest bucket bound, in seconds.
_ROUTE_HISTOGRAMS = (
    (Figure("queue_wait_seconds", "queue", "Time that started requests waited."), 0.001, 60),
    (Figure("ttft_seconds", "ttft", "Time to first token, from arrival."), 0.01, 100),
    (Figure("tpot_seconds", "tpot", "Mean time per output token of a stream."), 0.002, 1),
    (Figure("token_gap_seconds", "token_gap", "Gaps between tokens, sampled."), 0.002, 5),
    (Figure("request_duration_seconds", "duration", "Time to complete a request."), 0.1, 1000),
    (Figure("ttft_prediction_error_seconds", "ttft_error", "Absolute TTFT error."), 0.002, 10),
)
_ROUTES = (
    Figure("queue_depth", "waiting", "Requests waiting."),
    Figure("queue_bytes", "waiting_bytes", "Bytes of the waiting requests' bodies."),
    Figure("queue_late_requests", "late", "Waiting requests that are past their TTFT target."),
    Figure("queue_oldest_wait_seconds", "oldest_wait_s", "How long the oldest has waited."),
    Figure("requests_running", "running", "Requests that hold a lease."),
    Figure("ttft_target_seconds", "slo.ttft_s", "The route's TTFT target."),
    Figure("tpot_target_seconds", "slo.tpot_s", "The route's TPOT target."),
    Figure("token_gap_target_seconds", "slo.itl_s", "The route's target for gaps between tokens."),
)
_POOLS = (
    Figure("pool_backends", "backends", "Backends in the pool."),
    Figure("pool_backends_available", "available", "Backends that take traffic."),
    Figure("pool_demand_replicas", "demand_replicas", "This gateway's demand, sheds included."),
    Figure("pool_replicas_wanted", "replicas_wanted", "All gateways' demand, with margins."),
)
_BACKENDS = (
    Figure("backend_available", "available", "1 if it is healthy enough to take traffic."),
    Figure("backend_draining", "draining", "1 if it is drained, or has left its pool."),
    Figure("backend_ejections_total", "ejections_total", "Times that it was ejected."),
    Figure("backend_requests", "requests", "Leases on it."),
    Figure("backend_slots_used", "slots_used", "Sequences in flight, by the ledger."),
    Figure("backend_slots_limit", "slots_limit", "Sequences allowed."),
    Figure("backend_prefill_backlog_tokens", "backlog_tokens", "Prompt tokens not yet prefilled."),
    Figure("backend_prefill_backlog_limit_tokens", "backlog_limit_tokens", "Backlog allowed."),
    Figure("backend_kv_tokens", "kv_tokens", "KV tokens in use, by the ledger."),
    Figure("backend_kv_peak_tokens", "kv_peak_tokens", "KV tokens at the projected peak."),
    Figure("backend_kv_limit_tokens", "kv_limit_tokens", "KV tokens allowed."),
    Figure("backend_decode_step_seconds", "decode_step_s", "Learned step time at this batch."),
    Figure("backend_prefill_tokens_per_second", "prefill_tokens_per_s", "Learned prefill speed."),
    Figure("backend_ttft_margin_seconds", "ttft_margin_s", "Margin added to TTFT predictions."),
    Figure("backend_tpot_in_force_seconds", "tpot_in_force_s", "The TPOT that it is paced to."),
    Figure("backend_metrics_stale", "stale", "1 if its metrics cannot be read or believed."),
    Figure("backend_metrics_age_seconds", "load_age_s", "Time since its last good scrape."),
    Figure("backend_engine_running", "engine_running", "Running sequences, by the engine."),
    Figure("backend_engine_waiting", "engine_waiting", "Waiting sequences, by the engine."),
    Figure("backend_engine_kv_usage_ratio", "engine_kv_usage", "KV use, by the engine."),
    Figure("backend_preemptions_total", "preemptions_total", "Preemptions, by the engine."),
    Figure("backend_cache_hit_ratio", "cache_hit_rate", "Recent prefix cache hits, in tokens."),
)
_TENANTS = (
    Figure("tenant_weight", "weight", "The tenant's weight."),
    Figure("tenant_requests_waiting", "waiting", "The tenant's waiting requests."),
    Figure("tenant_requests_running", "running", "The tenant's running requests."),
    Figure("tenant_gpu_seconds_total", "gpu_seconds_total", "GPU time charged to the tenant."),
    Figure("tenant_tokens_total", "tokens_total", "Tokens charged to the tenant."),
)


@dataclass(frozen=True)
class Page(Collector):
    """A copy of every figure, which another thread can render while the gateway moves on."""

    families: list[Metric]

    def collect(self) -> list[Metric]:
        return self.families

    def render(self) -> bytes:
        return generate_latest(self)


def collect(status: Status, telemetry: Telemetry, headroom: Headroom) -> Page:
    by_name = _labels("name")
    return Page(
        [
            *_requests(telemetry.tally),
            *_figures(_ROUTES, status.routes, ["route"], by_name),
            *_figures(_POOLS, status.pools, ["pool"], by_name),
            *_figures(_BACKENDS, status.backends, ["pool", "backend"], _labels("pool", "name")),
            *_figures(_TENANTS, status.tenants, ["tenant"], by_name),
            _single("autoscaling_burst_margin_ratio", "As configured.", headroom.burst_margin),
            _single("autoscaling_spare_replicas", "As configured.", headroom.spare),
            *_states(status),
            *_process(status, telemetry),
            *_PROCESS.collect(),
        ]
    )


def _labels(*attributes: str) -> Callable[[Any], list[str]]:
    return lambda subject: [getattr(subject, attribute) for attribute in attributes]


def _family(name: str, help: str, labels: Sequence[str], samples: Samples) -> Metric:
    kind = CounterMetricFamily if name.endswith("_total") else GaugeMetricFamily
    family = kind(f"weir_{name}", help, labels=labels)
    for label_values, value in samples:
        if value is not None:
            family.add_metric(label_values, value)
    return family


def _single(name: str, help: str, value: float | None) -> Metric:
    return _family(name, help, [], [([], value)])


def _figures(
    figures: Iterable[Figure],
    subjects: Sequence[Any],
    labels: Sequence[str],
    label_values: Callable[[Any], list[str]],
) -> Iterator[Metric]:
    rows = [label_values(subject) for subject in subjects]
    for figure in figures:
        values = map(attrgetter(figure.attribute), subjects)
        yield _family(figure.name, figure.help, labels, zip(rows, values, strict=True))


def _requests(tally: Tally) -> Iterator[Metric]:
    """Series by route start at zero, so that `rate` sees the first request of each kind."""
    routes = {name: route for name, route in tally.routes.items() if name != NO_ROUTE}
    yield _family(
        "requests_total",
        "Ended requests. The route is empty for those that matched none.",
        ["route", "outcome"],
        _breakdown(tally.routes, "outcomes", Outcome),
    )
    yield _family(
        "requests_held_total",
        "Ended requests that a gate delayed or refused, by the last gate that did.",
        ["route", "gate"],
        _breakdown(routes, "held", Gate),
    )
    yield _family(
        "observed_requests_total",
        "Requests that observe mode let through, by what enforcing would have done.",
        ["route", "would"],
        _breakdown(routes, "would", _WOULD),
    )
    for figure in _ROUTE_TOTALS:
        samples = [([name], getattr(route, figure.attribute)) for name, route in routes.items()]
        yield _family(figure.name, figure.help, ["route"], samples)
    for figure, least_s, most_s in _ROUTE_HISTOGRAMS:
        family = HistogramMetricFamily(f"weir_{figure.name}", figure.help, labels=["route"])
        for name, route in routes.items():
            histogram = getattr(route, figure.attribute)
            family.add_metric([name], histogram.buckets(least_s, most_s), histogram.sum_s)
        yield family
    yield _family(
        "tenant_requests_total",
        "The tenant's ended requests.",
        ["tenant", "outcome"],
        (
            ([name, outcome], count)
            for name, tenant in tally.tenants.items()
            for outcome, count in {Outcome.COMPLETED: 0, **tenant.outcomes}.items()
        ),
    )
    yield _family(
        "tenant_requests_in_target_total",
        "The tenant's requests that completed within their targets.",
        ["tenant"],
        (([name], tenant.in_target) for name, tenant in tally.tenants.items()),
    )


def _breakdown(routes: dict[str, RouteTally], attribute: str, keys: Iterable[str]) -> Samples:
    for name, route in routes.items():
        counts = getattr(route, attribute)
        yield from (([name, key], counts.get(key, 0)) for key in keys)


def _states(status: Status) -> Iterator[Metric]:
    yield _family(
        "route_observing",
        "1 if the route is in observe mode.",
        ["route"],
        (([route.name], route.mode is Mode.OBSERVE) for route in status.routes),
    )
    yield _family(
        "pool_bound",
        "1 for the gate that has held most of the pool's requests back lately.",
        ["pool", "gate"],
        (([pool.name, gate], pool.gate is gate) for pool in status.pools for gate in Gate),
    )
    yield _family(
        "backend_health",
        "1 for the state that the backend is in.",
        ["pool", "backend", "state"],
        (
            ([backend.pool, backend.name, state], backend.health is state)
            for backend in status.backends
            for state in HealthState
        ),
    )
    yield _family(
        "notice",
        "1 while admission has this notice for the operator.",
        ["kind", "subject"],
        dict.fromkeys(((notice.kind, notice.subject) for notice in status.notices), 1).items(),
    )


def _process(status: Status, telemetry: Telemetry) -> Iterator[Metric]:
    yield _family("build_info", "Weir's version.", ["version"], [([_VERSION], 1)])
    yield _single("event_loop_lag_seconds", "The worst recent lag.", status.loop_lag_s)
    yield _single("log_lines_dropped_total", "Lines lost to a blocked log.", dropped_lines_total())
    unrecorded = telemetry.recorder.dropped_total if telemetry.recorder else None
    yield _single("recorded_requests_dropped_total", "Requests left out of the trace.", unrecorded)
    retries = (([reason], count) for reason, count in telemetry.retries.items())
    yield _family("retries_total", "Requests sent to another backend.", ["reason"], retries)
    denied = telemetry.retries_denied
    yield _single("retries_denied_total", "Retries that the retry budget refused.", denied)
    reloads = telemetry.reloads
    attempts = [(["applied"], reloads.applied_total), (["refused"], reloads.refused_total)]
    yield _family("config_reloads_total", "Attempts to reload.", ["result"], attempts)
    is_good = reloads.error is None
    yield _single("config_last_reload_successful", "0 while the file is refused.", is_good)
    needs_restart = bool(reloads.needs_restart)
    yield _single("config_restart_needed", "1 if a changed setting is not in force.", needs_restart)
    failing = len(status.discovery_errors)
    yield _single("discovery_sources_failing", "DNS names that cannot be resolved.", failing)
    if status.cluster is not None:
        yield _single("redis_connected", "1 while Redis answers.", status.cluster.connected)
        yield _single("gateways", "Gateways sharing the fleet.", status.gateways)
