"""Prometheus metrics, worked out at each scrape, so a series goes away with its route or backend.

Labels hold names from the policy, backend addresses and members of enums: nothing a client chose.
A figure that is unknown has no sample. The text is written here, because prometheus-client takes
about seven times as long over a page, which for a large fleet would stall every stream.
"""

import importlib.metadata
from collections.abc import Iterable, Iterator, Mapping, Sequence
from operator import attrgetter
from typing import NamedTuple

from prometheus_client import ProcessCollector, generate_latest

from admission.policy import Mode
from admission.reporting import every_gate
from admission.request import SHEDS, Outcome
from backends.health.state import HealthState
from capacity.headroom import Headroom
from gateway.telemetry.hub import Telemetry
from gateway.telemetry.logs import dropped_lines_total
from gateway.telemetry.status import Reloads, Status
from gateway.telemetry.tally import NO_ROUTE, Counts, RouteTally, Tally

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"
_VERSION = importlib.metadata.version("weir-gateway")
_PROCESS = ProcessCollector(namespace="weir", registry=None)
_WOULD = ("queued", *sorted(SHEDS))

Samples = Iterable[tuple[str, float | None]]  # each with the text of its labels


class Figure(NamedTuple):
    """A metric that is one attribute of each route, pool, backend or tenant."""

    name: str  # a counter if it ends in _total
    attribute: str
    help: str


_IN_TARGET = Figure("requests_in_target_total", "in_target", "Completed within their targets.")
_ROUTE_TOTALS = (
    Figure("requests_abandoned_total", "abandoned", "Cancelled by a client that was kept waiting."),
    Figure("requests_late_total", "late", "Requests started too late for their TTFT target."),
    Figure("requests_borrowed_total", "borrowed", "Requests that ran in a borrowed pool."),
    Figure("resumes_total", "resumes", "Times that an answer went on on another backend."),
    Figure("pauses_total", "pauses", "Times that a background answer gave up its room."),
    Figure("prompt_tokens_total", "prompt_tokens", "Estimated prompt tokens sent to backends."),
    Figure("output_tokens_total", "output_tokens", "Output tokens of ended requests."),
)
# With the least and the greatest bucket bound, in seconds.
_ROUTE_HISTOGRAMS = (
    (Figure("queue_wait_seconds", "queue", "Time that started requests waited."), 0.001, 60),
    (Figure("ttft_seconds", "ttft", "Time to first token, from arrival."), 0.01, 100),
    (Figure("tpot_seconds", "tpot", "Mean time per output token of a stream."), 0.002, 1),
    (Figure("itl_seconds", "token_gap", "Gaps between tokens, sampled."), 0.002, 5),
    (Figure("request_duration_seconds", "duration", "Time to complete a request."), 0.1, 1000),
    (Figure("ttft_prediction_error_seconds", "ttft_error", "Absolute TTFT error."), 0.002, 10),
)
_POOL_HISTOGRAMS = (
    (Figure("pool_ttft_seconds", "ttft", "Time to first token of its answers."), 0.01, 100),
    (Figure("pool_tpot_seconds", "tpot", "Mean time per output token of its answers."), 0.002, 1),
)
_POOL_TOTALS = (
    Figure("pool_requests_in_target_total", "in_target", "Its answers within their targets."),
    Figure("pool_failed_tries_total", "failed_tries", "Tries that failed there, retried or not."),
)
_ROUTES = (
    Figure("queue_depth", "waiting", "Requests waiting."),
    Figure("queue_bytes", "waiting_bytes", "Bytes of the waiting requests' bodies."),
    Figure("queue_late_requests", "late", "Waiting requests that are past their TTFT target."),
    Figure("queue_oldest_wait_seconds", "oldest_wait_s", "How long the oldest has waited."),
    Figure("requests_running", "running", "Requests that hold a lease."),
    Figure("ttft_target_seconds", "slo.ttft_s", "The route's TTFT target."),
    Figure("tpot_target_seconds", "slo.tpot_s", "The route's TPOT target."),
    Figure("itl_target_seconds", "slo.itl_s", "The route's target for gaps between tokens."),
)
_POOLS = (
    Figure("pool_backends", "backends", "Backends in the pool."),
    Figure("pool_backends_available", "available", "Backends that take traffic."),
    Figure("pool_demand_replicas", "demand_replicas", "This gateway's demand, sheds included."),
    Figure("pool_replicas_wanted", "replicas_wanted", "All gateways' demand, with margins."),
    Figure("pool_best_effort_replicas", "best_effort_replicas", "Lent, or in background use."),
    Figure("pool_sessions_waiting", "sessions_waiting", "Sessions that wait for room in a cache."),
    Figure("pool_routes", "routes", "Routes that send it traffic of their own."),
)
_BACKENDS = (
    Figure(
        "backend_available", "available", "1 if it takes traffic: it is healthy, and not drained."
    ),
    Figure("backend_draining", "draining", "1 if it is drained, or has left its pool."),
    Figure("backend_ejections_total", "ejections_total", "Times that it was ejected."),
    Figure("backend_requests_running", "running", "Leases on it."),
    Figure("backend_slots_used", "slots_used", "Sequences in flight, by the ledger."),
    Figure("backend_slots_limit", "slots_limit", "Sequences allowed."),
    Figure("backend_prefill_backlog_tokens", "backlog_tokens", "Prompt tokens not yet prefilled."),
    Figure("backend_prefill_backlog_limit_tokens", "backlog_limit_tokens", "Backlog allowed."),
    Figure("backend_kv_used_tokens", "kv_tokens", "KV tokens in use, by the ledger."),
    Figure("backend_kv_peak_tokens", "kv_peak_tokens", "KV tokens at the projected peak."),
    Figure("backend_kv_limit_tokens", "kv_limit_tokens", "KV tokens allowed."),
    Figure("backend_sessions_running", "sessions.running", "Sessions with a turn in hand."),
    Figure("backend_sessions_idle", "sessions.idle", "Sessions that keep room between turns."),
    Figure("backend_working_set_tokens", "sessions.tokens", "Cache that its sessions take."),
    Figure("backend_cache_tokens", "sessions.cache_tokens", "Its KV cache and offload tier."),
    Figure(
        "backend_recomputed_tokens_total",
        "sessions.recomputed_tokens_total",
        "Tokens of sessions' history that were evicted, and prefilled again.",
    ),
    Figure("backend_recompute_ratio", "sessions.recomputed_share", "Its recent time on those."),
    Figure("backend_decode_step_seconds", "decode_step_s", "Learned step time at this batch."),
    Figure("backend_prefill_tokens_per_second", "prefill_tokens_per_s", "Learned prefill speed."),
    Figure("backend_tpot_target_seconds", "tpot_in_force_s", "The TPOT that it is paced to."),
    Figure("backend_metrics_stale", "stale", "1 if its metrics cannot be read or believed."),
    Figure("backend_metrics_age_seconds", "load_age_s", "Time since its last good scrape."),
    Figure("backend_engine_requests_running", "engine_running", "Running, by the engine."),
    Figure("backend_engine_requests_waiting", "engine_waiting", "Waiting, by the engine."),
    Figure("backend_engine_kv_usage_ratio", "engine_kv_usage", "KV use, by the engine."),
    Figure("backend_engine_preemptions_total", "preemptions_total", "Preemptions, by the engine."),
    Figure("backend_engine_cache_hit_ratio", "cache_hit_rate", "Recent prefix cache hits."),
)
_TENANT_TOTALS = (
    Figure("tenant_requests_in_target_total", "in_target", "Those completed within their targets."),
    Figure("tenant_requests_over_quota_total", "over_quota", "Refused for it, or only observed."),
    Figure("tenant_requests_estimated_total", "estimated", "Charged by estimates of their tokens."),
)
_TENANT_TOKENS = (
    Figure("tenant_input_tokens_total", "input", "Prompt tokens, cached ones included."),
    Figure("tenant_cached_tokens_total", "cached", "Prompt tokens that the engine had cached."),
    Figure("tenant_output_tokens_total", "output", "Output tokens."),
)
_TENANTS = (
    Figure("tenant_weight", "weight", "The tenant's weight."),
    Figure("tenant_requests_waiting", "waiting", "The tenant's waiting requests."),
    Figure("tenant_requests_running", "running", "The tenant's running requests."),
    Figure("tenant_gpu_seconds_total", "gpu_seconds_total", "GPU time charged to the tenant."),
    Figure("tenant_tokens_total", "tokens_total", "Tokens charged to the tenant."),
)


def page(status: Status, telemetry: Telemetry, headroom: Headroom) -> Iterator[str]:
    """The page in pieces. Counters that a query may divide by each other are read for one piece."""
    tally = telemetry.tally
    yield "".join(_route_totals(tally))
    yield from _histograms(_ROUTE_HISTOGRAMS, _named_routes(tally))
    pools = {_label("pool", name): pool for name, pool in tally.pools.items()}
    yield "".join(_pool_totals(pools))
    yield from _histograms(_POOL_HISTOGRAMS, pools)
    yield from _routes(status)
    yield from _figures(_POOLS, {_label("pool", pool.name): pool for pool in status.pools})
    yield from _backends(status)
    yield "".join(_tenant_totals(tally))
    yield from _figures(_TENANT_TOKENS, _tenants_models(tally))
    yield from _figures(_TENANTS, {_label("tenant", each.name): each for each in status.tenants})
    yield _single("autoscaling_burst_margin_ratio", "As configured.", headroom.burst_margin)
    yield _single("autoscaling_spare_replicas", "As configured.", headroom.spare)
    yield from _gateway(status, telemetry)
    yield from _reloads(telemetry.reloads)
    yield generate_latest(_PROCESS).decode()


def _label(name: str, value: str) -> str:
    escaped = value.replace("\\", r"\\").replace('"', r"\"").replace("\n", r"\n")
    return f'{name}="{escaped}"'


def _header(name: str, help: str, kind: str | None = None) -> str:
    kind = kind or ("counter" if name.endswith("_total") else "gauge")
    return f"# HELP weir_{name} {help}\n# TYPE weir_{name} {kind}\n"


def _lines(name: str, samples: Samples) -> str:
    known = ((labels, value) for labels, value in samples if value is not None)
    return "".join([f"weir_{name}{{{labels}}} {float(value)}\n" for labels, value in known])


def _family(name: str, help: str, samples: Samples) -> str:
    return _header(name, help) + _lines(name, samples)


def _single(name: str, help: str, value: float | None) -> str:
    return _header(name, help) + ("" if value is None else f"weir_{name} {float(value)}\n")


def _figures(figures: Iterable[Figure], subjects: Mapping[str, object]) -> Iterator[str]:
    """`subjects` are by the text of their labels."""
    for figure in figures:
        values = map(attrgetter(figure.attribute), subjects.values())
        yield _family(figure.name, figure.help, zip(subjects, values, strict=True))


def _named_routes(tally: Tally) -> dict[str, RouteTally]:
    named = (name for name in tally.routes if name != NO_ROUTE)
    return {_label("route", name): tally.routes[name] for name in named}


def _route_totals(tally: Tally) -> Iterator[str]:
    """Series by route start at zero, so that `rate` sees the first request of each kind."""
    routes = _named_routes(tally)
    unrouted = {_label("route", NO_ROUTE): tally.routes[NO_ROUTE]}
    yield _family(
        "requests_total",
        "Ended requests. The route is empty for those that matched none.",
        _breakdown(routes | unrouted, "outcomes", "outcome", list(Outcome)),
    )
    yield _family(
        "requests_held_total",
        "Ended requests that a gate delayed or refused, by the last gate that did.",
        _breakdown(routes, "held", "gate", list(every_gate())),
    )
    yield _family(
        "requests_observed_total",
        "Requests that observe mode let through, by what enforcing would have done.",
        _breakdown(routes, "would", "would", _WOULD),
    )
    fallbacks = (
        (f"{labels},{_label('pool', pool)}", count)
        for labels, route in routes.items()
        for pool, count in route.fallbacks.items()
    )
    yield _family("fallbacks_total", "Requests that ran in a fallback pool.", fallbacks)
    yield from _figures([_IN_TARGET], routes | unrouted)
    yield from _figures(_ROUTE_TOTALS, routes)


def _pool_totals(pools: Mapping[str, Counts]) -> Iterator[str]:
    yield _family(
        "pool_requests_total",
        "Ended requests, by the pool that answered or else the one that they waited in.",
        _breakdown(pools, "outcomes", "outcome", list(Outcome)),
    )
    yield from _figures(_POOL_TOTALS, pools)


def _breakdown(
    subjects: Mapping[str, Counts], attribute: str, label: str, keys: Sequence[str]
) -> Samples:
    for labels, subject in subjects.items():
        counts = getattr(subject, attribute)
        for key in keys:
            yield f'{labels},{label}="{key}"', counts.get(key, 0)


def _histograms(
    figures: Iterable[tuple[Figure, float, float]], subjects: Mapping[str, Counts]
) -> Iterator[str]:
    for (name, attribute, help), least_s, most_s in figures:
        yield _header(name, help, "histogram")
        for labels, subject in subjects.items():
            histogram = getattr(subject, attribute)
            buckets = histogram.buckets(least_s, most_s)
            samples = [(f'{labels},le="{bound}"', total) for bound, total in buckets]
            yield (
                _lines(f"{name}_bucket", samples)
                + _lines(f"{name}_count", [(labels, buckets[-1][1])])
                + _lines(f"{name}_sum", [(labels, histogram.sum_s)])
            )


def _routes(status: Status) -> Iterator[str]:
    routes = {_label("route", route.name): route for route in status.routes}
    yield from _figures(_ROUTES, routes)
    observing = [(labels, route.mode is Mode.OBSERVE) for labels, route in routes.items()]
    yield _family("route_observing", "1 if the route is in observe mode.", observing)


def _backends(status: Status) -> Iterator[str]:
    backends = {
        f"{_label('pool', backend.pool)},{_label('backend', backend.name)}": backend
        for backend in status.backends
    }
    yield from _figures(_BACKENDS, backends)
    states = [
        (f'{labels},state="{state}"', backend.health is state)
        for labels, backend in backends.items()
        for state in HealthState
    ]
    yield _family("backend_health", "1 for the state that the backend is in.", states)


def _tenant_totals(tally: Tally) -> Iterator[str]:
    """An outcome's series appears when it first happens: most tenants never meet most of them."""
    tenants = {_label("tenant", name): counts for name, counts in tally.tenants.items()}
    ended = [
        (f'{labels},outcome="{outcome}"', count)
        for labels, counts in tenants.items()
        for outcome, count in {Outcome.COMPLETED: 0, **counts.outcomes}.items()
    ]
    yield _family("tenant_requests_total", "The tenant's ended requests.", ended)
    yield from _figures(_TENANT_TOTALS, tenants)


def _tenants_models(tally: Tally) -> dict[str, object]:
    return {
        f"{_label('tenant', name)},{_label('model', model)}": tokens
        for name, tenant in tally.tenants.items()
        for model, tokens in tenant.tokens.items()
    }


def _gateway(status: Status, telemetry: Telemetry) -> Iterator[str]:
    yield _family("build_info", "Weir's version.", [(_label("version", _VERSION), 1)])
    notices = {
        f'kind="{each.kind}",{_label("subject", each.subject)}': 1 for each in status.notices
    }
    yield _family("notice", "1 while admission has this notice for the operator.", notices.items())
    yield _single("event_loop_lag_seconds", "The worst recent lag.", status.loop_lag_s)
    yield _single("event_loop_busy_ratio", "The part of its time that it works.", status.loop_busy)
    yield _single("stream_interval_tokens", "Asked for in each event.", status.stream_interval)
    yield _single("log_lines_dropped_total", "Lines lost to a blocked log.", dropped_lines_total())
    unrecorded = telemetry.recorder.dropped_total if telemetry.recorder else None
    yield _single("recording_requests_dropped_total", "Requests left out of the trace.", unrecorded)
    retries = [(_label("reason", reason), count) for reason, count in telemetry.retries.items()]
    yield _family("retries_total", "Requests sent to another backend.", retries)
    denied = telemetry.retries_denied
    yield _single("retries_denied_total", "Retries that the retry budget refused.", denied)
    failing = len(status.discovery_errors)
    yield _single("discovery_sources_failing", "dns+ and k8s+ names that are failing.", failing)
    if status.cluster is not None:
        yield _single("redis_connected", "1 while Redis answers.", status.cluster.connected)
        yield _single("gateways", "Gateways sharing the fleet.", status.gateways)


def _reloads(reloads: Reloads) -> Iterator[str]:
    attempts = {"applied": reloads.applied_total, "refused": reloads.refused_total}
    samples = [(_label("result", result), count) for result, count in attempts.items()]
    yield _family("config_reloads_total", "Attempts to reload.", samples)
    is_good = reloads.error is None
    yield _single("config_last_reload_successful", "0 while the file is refused.", is_good)
    needs_restart = bool(reloads.needs_restart)
    yield _single("config_restart_needed", "1 if a changed setting is not in force.", needs_restart)
