"""The operator's policy, as frozen values. `gateway` reads them from YAML."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from enum import StrEnum
from typing import NamedTuple

DEFAULT_QUEUE_TIMEOUT_S = 30.0
# Sessions that have outgrown the caches take turns in them, and each change costs a whole prefill.
# So by default they wait longer than that, though less than the five minutes that agents allow.
_SESSION_TIMEOUT_S = 240.0
DEFAULT_MIN_SHARE = 0.1
# A background route's defaults: it waits for hours, and what cannot be paused of it leaves half of
# every replica free.
BACKGROUND_QUEUE_TIMEOUT_S = 6 * 3600.0
BACKGROUND_MAX_BACKEND_SHARE = 0.5
# The two routes that flags alone make, and the prompt size that divides them.
SHORT_ROUTE, LONG_ROUTE = "short-chat", "long-document"
LONG_PROMPT_TOKENS = 4096  # two steps of the smallest default token budget


class Order(StrEnum):
    CHEAPEST = "cheapest"
    FIFO = "fifo"


class Mode(StrEnum):
    ENFORCE = "enforce"
    OBSERVE = "observe"  # forward at once, and record what enforcing would have done


@dataclass(frozen=True, slots=True)
class Slo:
    ttft_s: float | None = None
    tpot_s: float | None = None
    itl_s: float | None = None

    def overridden(self, by: "Slo") -> "Slo":
        return Slo(by.ttft_s or self.ttft_s, by.tpot_s or self.tpot_s, by.itl_s or self.itl_s)

    def is_met(self, ttft_s: float | None, total_s: float, output_tokens: float) -> bool:
        """Judge a whole answer. With no first token to time, the two targets are added up."""
        ttft_limit_s = math.inf if self.ttft_s is None else self.ttft_s
        tpot_limit_s = math.inf if self.tpot_s is None else self.tpot_s
        if ttft_s is None:
            return total_s <= ttft_limit_s + (tpot_limit_s * output_tokens if output_tokens else 0)
        gaps = output_tokens - 1
        return ttft_s <= ttft_limit_s and (gaps < 1 or total_s - ttft_s <= tpot_limit_s * gaps)


NO_TARGETS = Slo()


@dataclass(frozen=True, slots=True)
class TokenRange:
    """An inclusive range of token counts."""

    least: int = 0
    most: int | None = None

    def holds(self, tokens: int) -> bool:
        return self.least <= tokens and (self.most is None or tokens <= self.most)


@dataclass(frozen=True, slots=True)
class Match:
    """Every condition must hold. An empty set allows anything."""

    prompt_tokens: TokenRange = TokenRange()
    uncached_tokens: TokenRange = TokenRange()  # the prompt less its likely cached prefix
    total_tokens: TokenRange = TokenRange()  # the prompt plus the output it asks for
    models: frozenset[str] = frozenset()  # an alias, or the model it stands for
    paths: frozenset[str] = frozenset()
    tenants: frozenset[str] = frozenset()
    # Lower-case name to allowed values. With no values, the header only has to be present.
    headers: Mapping[str, frozenset[str]] = field(default_factory=dict)
    objectives: frozenset[str] = frozenset()  # named by a trusted edge


@dataclass(frozen=True, slots=True)
class Pool:
    name: str
    backends: tuple[str, ...]  # as configured; discovery may turn one into many
    max_num_seqs: int | None = None  # per engine; None when the operator did not say
    max_num_batched_tokens: int | None = None
    max_prefill_backlog_tokens: int | None = None  # None means two steps' worth
    # Overrides of what the backends report.
    models: tuple[str, ...] = ()
    max_model_len: int | None = None
    kv_cache_tokens: int | None = None
    prefix_affinity: bool = True
    hosted: bool = False  # somebody else's API, whose only known limit is `max_num_seqs`
    scale_to_zero: bool = False  # with no backend, its requests wait for one
    # Each alias that several models share. Here it means the first of them that a backend has.
    shared_aliases: Mapping[str, tuple[str, ...]] = field(default_factory=dict)

    def with_aliases(self, models: Iterable[str]) -> frozenset[str]:
        """These models, and the shared aliases that one of them has."""
        names = frozenset(models)
        return names.union(a for a, each in self.shared_aliases.items() if names.intersection(each))


class Fallback(NamedTuple):
    pool: str
    model: str | None = None  # None takes the request's if the pool has it, or else the pool's own


@dataclass(frozen=True, slots=True)
class Route:
    name: str
    pools: Mapping[str, float]  # pool name to its weight in the split; usually just one
    match: Match = field(default_factory=Match)
    borrow: tuple[str, ...] = ()
    fallback: tuple[Fallback, ...] = ()  # tried in order
    fallback_after_s: float | None = None  # None follows the TTFT target
    slo: Slo = NO_TARGETS
    priority: int = 0  # higher starts sooner
    queue_timeout_s: float = DEFAULT_QUEUE_TIMEOUT_S
    chose_default_timeout: bool = False  # that value was written out, so it binds as any other does
    min_share: float = DEFAULT_MIN_SHARE
    order: Order = Order.CHEAPEST
    background: bool = False  # yields to every other route, whatever the priorities
    max_backend_share: float = 1.0  # of each replica's slots and KV
    fills_idle: bool = False  # background work that can be paused may take more than that share
    max_concurrency: int | None = None  # running requests; more wait
    max_queued: int | None = None  # waiting requests; more are shed
    mode: Mode | None = None  # None follows the policy's

    @property
    def session_timeout_s(self) -> float:
        """How long a turn may wait for the room that its session has had to give up."""
        is_default = self.queue_timeout_s == DEFAULT_QUEUE_TIMEOUT_S
        is_unset = is_default and not self.chose_default_timeout
        return _SESSION_TIMEOUT_S if is_unset else self.queue_timeout_s

    def wait_limit_s(self, max_wait_s: float | None) -> float:
        """A client can only shorten the queue timeout."""
        if max_wait_s is not None and 0 <= max_wait_s < self.queue_timeout_s:
            return max_wait_s
        return self.queue_timeout_s


@dataclass(frozen=True, slots=True)
class Tenant:
    name: str
    weight: float = 1.0
    tokens_per_minute: int | None = None
    requests_per_minute: int | None = None
    max_concurrency: int | None = None  # waiting and running requests; more are rate limited
    fallback: bool = True  # its requests may go to a route's fallbacks
    routes: frozenset[str] = frozenset()  # empty allows all
    models: frozenset[str] = frozenset()


@dataclass(frozen=True, slots=True)
class Policy:
    pools: Mapping[str, Pool]
    routes: tuple[Route, ...]  # the first match wins
    tenants: Mapping[str, Tenant] = field(default_factory=dict)
    aliases: Mapping[str, str] = field(default_factory=dict)  # a client's name to the served model
    mode: Mode = Mode.ENFORCE
    max_queued: int = 10_000
    max_queued_bytes: int = 512 * 2**20

    def served_model(self, name: str | None) -> str | None:
        return name and self.aliases.get(name, name)

    def allows_model(self, tenant: str | None, name: str | None) -> bool:
        """Leaving the model out does not get around a tenant's list."""
        limits = self.tenants.get(tenant or "")
        return not (limits and limits.models) or bool(
            limits.models & {name, self.served_model(name)}
        )

    def allows_route(self, tenant: str | None, route: Route) -> bool:
        limits = self.tenants.get(tenant or "")
        return not (limits and limits.routes) or route.name in limits.routes

    def count_tenants(self, routes: list[Route]) -> int:
        """How many may use one of these routes."""
        names: set[str] = set()
        for route in routes:
            matched = route.match.tenants or self.tenants.keys() - names
            names.update(name for name in matched if self.allows_route(name, route))
        return len(names)

    def routes_of(self, tenant: str | None) -> list[Route]:
        """Those that it may use and that are not for other tenants, in their order."""
        return [
            route
            for route in self.routes
            if (not route.match.tenants or tenant in route.match.tenants)
            and self.allows_route(tenant, route)
        ]
