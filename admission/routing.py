"""Which route a request takes."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass

from admission.policy import Bounds, Match, Policy, Route
from admission.request import Outcome, Request

Serves = Callable[[str, str | None], bool]  # whether a pool has a model, or may yet prove to
Cached = Callable[[Iterable[str]], int]  # the longest prefix likely cached in any of these pools

_ANY_SIZE = Bounds()


@dataclass(frozen=True, slots=True)
class Explanation:
    route: Route | None
    outcome: Outcome | None  # when there is no route
    model: str | None  # with any alias resolved
    pools: Mapping[str, float]  # the route's pools that have the model, and their weights
    borrow: tuple[str, ...]
    cached_tokens: int
    skipped: list[tuple[str, str]]  # the routes before it, each with the reason


def find_route(policy: Policy, request: Request, serves: Serves, cached: Cached) -> Explanation:
    model = policy.served_model(request.model)
    skipped: list[tuple[str, str]] = []
    if not policy.allows_model(request.tenant, request.model):
        return Explanation(None, model_refusal(model), model, {}, (), 0, skipped)

    outcome = Outcome.NO_ROUTE
    for index, route in enumerate(policy.routes):
        pools = {name: weight for name, weight in route.pools.items() if serves(name, model)}
        reason = _mismatch(route.match, request, model)
        if reason is None and route.match.uncached_tokens != _ANY_SIZE:
            reason = _uncached_mismatch(route, policy.routes[index + 1 :], request, cached)
        if reason is None and not pools:
            reason = "its pools do not have the model"
        if reason is None and not policy.allows_route(request.tenant, route):
            reason, outcome = "the tenant may not use it", Outcome.FORBIDDEN
        if reason is None:
            borrow = tuple(name for name in route.borrow if serves(name, model))
            return Explanation(route, None, model, pools, borrow, 0, skipped)
        skipped.append((route.name, reason))
    if not any(serves(name, model) for name in policy.pools):
        outcome = Outcome.UNKNOWN_MODEL
    return Explanation(None, outcome, model, {}, (), 0, skipped)


def model_refusal(model: str | None) -> Outcome:
    """A model that a tenant may not use stays hidden from it."""
    return Outcome.UNKNOWN_MODEL if model else Outcome.FORBIDDEN


def _mismatch(match: Match, request: Request, model: str | None) -> str | None:
    prompt_tokens = request.prompt_tokens
    if not match.prompt_tokens.holds(prompt_tokens):
        return _outside("the prompt", prompt_tokens, match.prompt_tokens)
    total_tokens = prompt_tokens + (request.max_tokens or 0)
    if not match.total_tokens.holds(total_tokens):
        return _outside("prompt plus requested output", total_tokens, match.total_tokens)
    if match.models and request.model not in match.models and model not in match.models:
        return "it is for other models"
    if match.paths and request.path not in match.paths:
        return "it is for other paths"
    if match.tenants and request.tenant not in match.tenants:
        return "it is for other tenants"
    if match.objectives and request.objective not in match.objectives:
        return "it is for other objectives"
    for name, values in match.headers.items():
        value = request.headers.get(name)
        if value is None or (values and value not in values):
            return f"header {name} is {'missing' if value is None else 'not one of its values'}"
    return None


def _uncached_mismatch(
    route: Route, later: tuple[Route, ...], request: Request, cached: Cached
) -> str | None:
    """A prefix is cached in one pool and not in another, so each limit asks about its own place.

    "At most" asks what the prompt would cost here. "At least" asks what it would cost if it went on
    to the later routes. Either way a conversation stays where its cache is.
    """
    bounds = route.match.uncached_tokens
    here = request.prompt_tokens - cached(route.pools)
    if bounds.most is not None and here > bounds.most:
        return _outside("the uncached prompt", here, bounds)
    onward = request.prompt_tokens - cached({name for other in later for name in other.pools})
    return _outside("the uncached prompt", onward, bounds) if onward < bounds.least else None


def _outside(what: str, tokens: int, bounds: Bounds) -> str:
    limit = f"under {bounds.least:,}" if tokens < bounds.least else f"over {bounds.most:,}"
    return f"{what} is {tokens:,} tokens, {limit}"


def unreachable_routes(policy: Policy) -> list[tuple[str, str]]:
    """The routes that no request can take, each with the reason."""
    found = []
    for index, route in enumerate(policy.routes):
        if reason := _impossible(policy, route) or _shadowed(policy, route, policy.routes[:index]):
            found.append((route.name, reason))
    return found


def _impossible(policy: Policy, route: Route) -> str | None:
    match = route.match
    least_prompt = max(match.prompt_tokens.least, match.uncached_tokens.least)
    limits = [
        (least_prompt, match.prompt_tokens.most),
        (match.uncached_tokens.least, match.uncached_tokens.most),
        (max(least_prompt, match.total_tokens.least), match.total_tokens.most),
    ]
    if any(most is not None and least > most for least, most in limits):
        return "no request fits its token limits"
    tenants = [t for t in policy.tenants.values() if not match.tenants or t.name in match.tenants]
    if tenants and all(t.routes and route.name not in t.routes for t in tenants):
        return "no tenant that it matches may use it"
    listed = [policy.pools[name].models for name in route.pools]
    wanted = {policy.aliases.get(name, name) for name in match.models}
    if wanted and all(listed) and not any(wanted.intersection(models) for models in listed):
        return "its pools have none of its models"
    return None


def _shadowed(policy: Policy, route: Route, earlier: tuple[Route, ...]) -> str | None:
    """Whether earlier routes, alone or by splitting the prompt sizes, take all that it matches."""
    covering = [other for other in earlier if _covers(policy, other, route)]
    wanted = route.match.prompt_tokens
    reached, names = wanted.least, []
    for other in sorted(covering, key=lambda other: other.match.prompt_tokens.least):
        bounds = other.match.prompt_tokens
        if not bounds.holds(reached):
            continue
        names.append(other.name)
        if bounds.most is None or (wanted.most is not None and bounds.most >= wanted.most):
            reason = f"everything that it matches goes to {' or '.join(names)} first"
            if not route.pools.keys() <= other.pools.keys():
                reason += ", unless it asks for a model that is missing there"
            return reason
        reached = bounds.most + 1
    return None


def _covers(policy: Policy, first: Route, second: Route) -> bool:
    """Whether `first` takes all that `second` does, prompt size aside."""
    wide, narrow = first.match, second.match
    if not second.pools.keys() <= first.pools.keys():
        listed = {model for name in second.pools for model in policy.pools[name].models}
        shared = {model for name in first.pools for model in policy.pools[name].models}
        # Such a route looks meant for the models that the earlier one lacks.
        if narrow.models or narrow == Match() or listed - shared:
            return False
    sets = [
        (wide.models, narrow.models),
        (wide.paths, narrow.paths),
        (wide.tenants, narrow.tenants),
        (wide.objectives, narrow.objectives),
        *((values, narrow.headers.get(name, frozenset())) for name, values in wide.headers.items()),
    ]
    return (
        wide.headers.keys() <= narrow.headers.keys()
        and all(not allowed or (wanted and wanted <= allowed) for allowed, wanted in sets)
        and _contains(wide.uncached_tokens, narrow.uncached_tokens)
        and _contains(wide.total_tokens, narrow.total_tokens)
        and all(first.name in t.routes for t in policy.tenants.values() if second.name in t.routes)
    )


def _contains(wide: Bounds, narrow: Bounds) -> bool:
    below_top = wide.most is None or (narrow.most is not None and narrow.most <= wide.most)
    return wide.least <= narrow.least and below_top
