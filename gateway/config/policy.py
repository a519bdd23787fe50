"""Builds the admission policy from a file's sections, and refuses its contradictions."""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import replace

from admission.policy import (
    BACKGROUND_MAX_BACKEND_SHARE,
    BACKGROUND_QUEUE_TIMEOUT_S,
    DEFAULT_MIN_SHARE,
    DEFAULT_QUEUE_TIMEOUT_S,
    LONG_PROMPT_TOKENS,
    LONG_ROUTE,
    SHORT_ROUTE,
    Fallback,
    Match,
    Policy,
    Pool,
    Route,
    Slo,
    Tenant,
    TokenRange,
)
from backends.protocol.apis import APIS
from gateway.config.addresses import backend_endpoint, local_form
from gateway.config.by_name import fill
from gateway.config.model import ConfigFile, MatchSection, PoolSection, RouteSection
from gateway.config.problems import ProblemReport, Where, no_such, spell

# What is assumed when no routes are given.
ONLY_ROUTE = "default"
LONG_POOL = "long"
_SHARE_SLACK = 1e-6  # lets shares such as 0.1 + 0.2 + 0.7 add up to 1
_HOSTED_NEEDS = {
    "models": "the name of the model to ask it for",
    "max_num_seqs": "the most requests to have open there",
}


def build_policy(file: ConfigFile, report: ProblemReport) -> Policy:
    aliases = _aliases(file, report)
    shared = {alias: models for alias, models in aliases.items() if len(models) > 1}
    pools = {name: _pool(name, section, shared, report) for name, section in file.pools.items()}
    _check_backends(file, report)
    sections = file.routes or _default_routes(file.pools, report)
    routes = [_route(section, index, file, report) for index, section in enumerate(sections)]
    tenants = _tenants(file, dict.fromkeys(route.name for route in routes), report)
    for index, section in enumerate(sections):
        where = ("routes", index, "match", "tenants")
        _check_known("tenant", section.match.tenants, tenants, where, report)
    _check_unique("routes", [route.name for route in routes], report)
    return fill(
        Policy,
        file,
        file.limits,
        pools=pools,
        routes=_with_default_shares(routes, sections, report),
        tenants=tenants,
        aliases={alias: models[0] for alias, models in aliases.items() if alias not in shared},
    )


def given(values: Iterable[str | None] | None) -> tuple[str, ...]:
    """A list's values in order, without holes or repeats."""
    return tuple(dict.fromkeys(value for value in values or () if value is not None))


def route_defaults(background: bool) -> Route:
    """A route on which nothing else is set."""
    route = Route(name="", pools={})
    if not background:
        return route
    return replace(
        route,
        background=True,
        queue_timeout_s=BACKGROUND_QUEUE_TIMEOUT_S,
        min_share=0.0,
        max_backend_share=BACKGROUND_MAX_BACKEND_SHARE,
        fills_idle=True,
    )


def _pool(
    name: str, section: PoolSection, shared: Mapping[str, tuple[str, ...]], report: ProblemReport
) -> Pool:
    where = ("pools", name)
    for setting, meaning in _HOSTED_NEEDS.items() if section.hosted else ():
        if not getattr(section, setting):
            report.error((*where, setting), f"is required for a hosted API: {meaning}")
    if section.scale_to_zero and not section.models:
        message = "is required with scale_to_zero, as an empty pool cannot say which it serves"
        report.error((*where, "models"), message)
    if section.backends and not given(section.backends):
        report.error((*where, "backends"), "must list at least one backend")
    sequences, budget = section.max_num_seqs, section.max_num_batched_tokens
    if sequences and budget and sequences > budget:
        reason = "each running sequence takes one token of every step's budget"
        message = f"{sequences} is above max_num_batched_tokens ({budget}), but {reason}"
        report.error((*where, "max_num_seqs"), message)
    backends, models = given(section.backends), given(section.models)
    return fill(Pool, section, name=name, backends=backends, models=models, shared_aliases=shared)


def _check_backends(file: ConfigFile, report: ProblemReport) -> None:
    """A server listed twice would have two ledgers, and so twice its limits."""
    own = {local_form(file.listen): "listen", local_form(file.admin_listen): "admin_listen"}
    pool_of: dict[object, str] = {}
    for name, section in file.pools.items():
        for index, backend in enumerate(section.backends):
            if backend is None:
                continue
            where = ("pools", name, "backends", index)
            endpoint = backend_endpoint(backend)
            if endpoint[0] in own:
                message = f"{backend} is Weir's own {own[endpoint[0]]} address; move one of them"
                report.error(where, message)
            elif pool_of.get(endpoint) == name:
                report.error(where, f"{backend} is listed twice")
            elif endpoint in pool_of:
                report.error(
                    where,
                    f"{backend} is also in pool '{pool_of[endpoint]}'; "
                    "keep it in one pool, and share it with a route's borrow",
                )
            pool_of.setdefault(endpoint, name)


def _default_routes(pools: Mapping[str, PoolSection], report: ProblemReport) -> list[RouteSection]:
    route = RouteSection.model_construct
    if len(pools) == 2 and LONG_POOL in pools:
        [short] = pools.keys() - {LONG_POOL}
        long_prompts = MatchSection.model_construct(min_prompt_tokens=LONG_PROMPT_TOKENS)
        return [
            route(name=LONG_ROUTE, match=long_prompts, pool=LONG_POOL),
            route(name=SHORT_ROUTE, pool=short, borrow=[LONG_POOL]),
        ]
    if len(pools) <= 1:
        return [route(name=ONLY_ROUTE, pool=name) for name in pools]
    report.warn(
        ("pools",),
        "there are no routes, so each request goes to the first pool that serves its model",
    )
    return [route(pool=name) for name in pools]


def _route(section: RouteSection, index: int, file: ConfigFile, report: ProblemReport) -> Route:
    where = ("routes", index)
    pools = _route_pools(section, where, file.pools, report)
    for position, name in enumerate(section.borrow):
        if name in pools:
            report.error((*where, "borrow", position), f"'{name}' is the route's own pool")
    _check_known("pool", section.borrow, file.pools, (*where, "borrow"), report)
    own = (*pools, *given(section.borrow))
    for name in own:
        if name in file.pools and file.pools[name].hosted:
            report.error(where, f"pool '{name}' is hosted, so it can only be a route's fallback")
    if section.fallback_after is not None and not section.fallback:
        report.error((*where, "fallback_after"), "is set, but the route has no fallback")
    if section.background and section.min_share:
        report.error((*where, "min_share"), "a background route has no guaranteed share")

    usual = route_defaults(section.background)
    timeout_s = section.queue_timeout
    return fill(
        Route,
        section,
        name=section.name or _default_route_name(section, index, file),
        pools=pools,
        match=_match(section.match, (*where, "match"), file, report),
        borrow=given(section.borrow),
        fallback=_fallbacks(section, own, (*where, "fallback"), file.pools, report),
        slo=fill(Slo, section.slo),
        queue_timeout_s=usual.queue_timeout_s if timeout_s is None else timeout_s,
        chose_default_timeout=timeout_s == DEFAULT_QUEUE_TIMEOUT_S,
        min_share=section.min_share or 0.0,
        max_backend_share=section.max_backend_share or usual.max_backend_share,
        fills_idle=usual.fills_idle and section.max_backend_share is None,
    )


def _fallbacks(
    section: RouteSection,
    own: Collection[str],
    where: Where,
    pools: Collection[str],
    report: ProblemReport,
) -> tuple[Fallback, ...]:
    found = []
    for position, each in enumerate(section.fallback):
        if each is None or each.pool is None:
            continue
        if each.pool not in pools:
            report.error((*where, position), no_such("pool", each.pool, pools))
        elif each.pool in own:
            message = f"'{each.pool}' is already the route's own pool, or one that it borrows"
            report.error((*where, position), message)
        found.append(Fallback(each.pool, each.model))
    return tuple(found)


def _default_route_name(section: RouteSection, index: int, file: ConfigFile) -> str:
    """Its pool's name where that is unambiguous, as a name should survive a reordering."""
    pool = section.pool
    rivals = [other for other in file.routes if pool == (other.name or other.pool)]
    return pool if pool and pool.isascii() and len(rivals) <= 1 else f"route-{index + 1}"


def _route_pools(
    section: RouteSection, where: Where, pools: Collection[str], report: ProblemReport
) -> dict[str, float]:
    if section.split:
        if section.pool:
            report.error((*where, "split"), "give either pool or split, not both")
        for name, weight in section.split.items():
            if name not in pools:
                report.error((*where, "split", name), no_such("pool", name, pools))
            elif weight is None:
                report.error((*where, "split", name), "needs a weight")
        if not any(section.split.values()):
            report.error((*where, "split"), "at least one weight must be above zero")
        return {name: weight or 0.0 for name, weight in section.split.items()}
    if section.pool:
        if pools and section.pool not in pools:
            report.error((*where, "pool"), no_such("pool", section.pool, pools))
        return {section.pool: 1.0}
    if len(pools) > 1:
        report.error((*where, "pool"), "must be set, as there is more than one pool")
        return {}
    return dict.fromkeys(pools, 1.0)


def _match(section: MatchSection, where: Where, file: ConfigFile, report: ProblemReport) -> Match:
    paths = [*APIS, *given(file.extra_paths)]
    _check_known("path", section.paths, paths, (*where, "paths"), report)
    headers = {}
    for name, values in section.headers.items():
        if name in ("authorization", "x-api-key"):
            report.error((*where, "headers", name), "give the key to a tenant, and match on that")
        allowed = _some(values, (*where, "headers", name), report)
        headers[name] = frozenset() if "*" in allowed else allowed
    return fill(
        Match,
        section,
        prompt_tokens=_bounds(section, "prompt_tokens", where, report),
        uncached_tokens=_bounds(section, "uncached_tokens", where, report),
        total_tokens=_bounds(section, "total_tokens", where, report),
        models=_some(section.models, (*where, "models"), report),
        paths=_some(section.paths, (*where, "paths"), report),
        tenants=_some(section.tenants, (*where, "tenants"), report),
        headers=headers,
        objectives=_some(section.objectives, (*where, "objectives"), report),
    )


def _bounds(section: MatchSection, kind: str, where: Where, report: ProblemReport) -> TokenRange:
    least, most = getattr(section, f"min_{kind}"), getattr(section, f"max_{kind}")
    if most is not None and least > most:
        report.error((*where, f"min_{kind}"), f"{least} is above max_{kind} ({most})")
    return TokenRange(least, most)


def _with_default_shares(
    routes: list[Route], sections: list[RouteSection], report: ProblemReport
) -> tuple[Route, ...]:
    """Routes that name no share divide what the others leave, so a default is never a mistake."""
    claimed: dict[str, float] = {}
    unclaimed: dict[str, int] = {}
    takes_default = [section.min_share is None and not section.background for section in sections]
    for index, route in enumerate(routes):
        for pool in route.pools:
            unclaimed[pool] = unclaimed.get(pool, 0) + takes_default[index]
            claimed[pool] = claimed.get(pool, 0.0) + route.min_share
            if route.min_share and claimed[pool] > 1 + _SHARE_SLACK:
                report.error(
                    ("routes", index, "min_share"),
                    f"the shares of pool '{pool}' add up to {claimed[pool]:g}, which is over 1",
                )

    shared = []
    for route, default in zip(routes, takes_default, strict=True):
        if default:
            left = [max(0.0, 1 - claimed[pool]) / unclaimed[pool] for pool in route.pools]
            route = replace(route, min_share=round(min([DEFAULT_MIN_SHARE, *left]), 12))
        shared.append(route)
    return tuple(shared)


def _tenants(file: ConfigFile, routes: Collection[str], report: ProblemReport) -> dict[str, Tenant]:
    sections = file.tenants or []
    _check_unique("tenants", [section.name for section in sections], report)
    tenants = {}
    for index, section in enumerate(sections):
        where = ("tenants", index)
        _check_known("route", section.routes, routes, (*where, "routes"), report)
        name = section.name or spell(where)
        tenants[name] = fill(
            Tenant,
            section,
            name=name,
            routes=_some(section.routes, (*where, "routes"), report),
            models=_some(section.models, (*where, "models"), report),
        )
    return tenants


def _aliases(file: ConfigFile, report: ProblemReport) -> dict[str, tuple[str, ...]]:
    """Each with its models. Only a split can say which of several a request gets."""
    aliases: dict[str, tuple[str, ...]] = {}
    has_split = any(len(route.split) > 1 for route in file.routes)
    for model, section in file.models.items():
        where = ("models", model, "aliases")
        for alias in given(section.aliases):
            if alias in file.models:
                report.error(where, f"'{alias}' is itself listed under models")
            elif alias in aliases and not has_split:
                message = f"'{alias}' is already an alias of '{aliases[alias][0]}'"
                report.error(where, f"{message}, and no route has a split to divide it")
            else:
                aliases[alias] = (*aliases.get(alias, ()), model)
    return aliases


def _some(values: list[str | None] | None, where: Where, report: ProblemReport) -> frozenset[str]:
    if values is not None and not given(values):
        report.error(where, "is empty, which could mean none or all; leave it out to allow all")
    return frozenset(given(values))


def _check_known(
    kind: str,
    names: list[str | None] | None,
    known: Collection[str],
    where: Where,
    report: ProblemReport,
) -> None:
    for position, name in enumerate(names or ()):
        if name is not None and name not in known:
            report.error((*where, position), no_such(kind, name, known))


def _check_unique(section: str, names: Iterable[str | None], report: ProblemReport) -> None:
    first: dict[str, int] = {}
    for index, name in enumerate(names):
        if name is not None and first.setdefault(name, index) != index:
            other = spell((section, first[name]))
            report.error((section, index, "name"), f"'{name}' is already the name of {other}")
