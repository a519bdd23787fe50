"""Writes a policy in the file's own form, without what a default would give. It has no secrets."""

from collections.abc import Iterator, Mapping
from enum import Enum
from typing import Any

import yaml

from admission.policy import Match, Policy, Route
from capacity.units import format_bytes, format_duration
from gateway.config import model
from gateway.config.by_name import fields_by_setting
from gateway.config.fields import FORMAT_VERSION
from gateway.config.policy import route_defaults


def policy_to_yaml(policy: Policy) -> str:
    """Tenants come out with no keys, which a policy does not hold; add them before serving."""
    return "".join(policy_yaml_pieces(policy))


def policy_yaml_pieces(
    policy: Policy, credentials: Mapping[str, dict[str, object]] | None = None
) -> Iterator[str]:
    """The same text with a piece for each tenant, so that the event loop can run in between.

    `credentials` has, by tenant, the settings to write in place of its empty list of keys.
    """
    yield _dump(_all_but_tenants(policy))
    if policy.tenants:
        yield "tenants:\n"
    for tenant in policy.tenants.values():
        keys = {"keys": []} if credentials is None else credentials.get(tenant.name, {})
        yield _dump([_changed(model.TenantSection, tenant) | keys])


def _dump(value: object) -> str:
    text = yaml.dump(
        value,
        Dumper=yaml.CSafeDumper,
        sort_keys=False,
        default_flow_style=None,
        allow_unicode=True,
        width=100,
    )
    return text.replace("${", "$${")


def _all_but_tenants(policy: Policy) -> dict[str, Any]:
    models: dict[str, dict[str, list[str]]] = {}
    shared = next(iter(policy.pools.values())).shared_aliases if policy.pools else {}
    pairs = [(alias, served) for alias, each in shared.items() for served in each]
    for alias, served in *policy.aliases.items(), *pairs:
        models.setdefault(served, {"aliases": []})["aliases"].append(alias)
    limits = _changed(model.LimitsSection, policy)
    if "max_queued_bytes" in limits:
        limits["max_queued_bytes"] = format_bytes(policy.max_queued_bytes)
    pools = {name: _changed(model.PoolSection, pool) for name, pool in policy.pools.items()}
    return {"version": FORMAT_VERSION} | _changed(
        model.ConfigFile,
        policy,
        tenants=None,
        pools=pools,
        routes=[_route(route) for route in policy.routes],
        models=models,
        limits=limits,
    )


def _route(route: Route) -> dict[str, Any]:
    usual = route_defaults(route.background)
    usual_timeout = None if route.chose_default_timeout else format_duration(usual.queue_timeout_s)
    usual_share = usual.max_backend_share if route.fills_idle == usual.fills_idle else None
    is_split = len(route.pools) > 1
    return _changed(
        model.RouteSection,
        route,
        match=_match(route.match),
        pool=None if is_split else next(iter(route.pools)),
        split=dict(route.pools) if is_split else None,
        fallback=[each._asdict() if each.model else each.pool for each in route.fallback],
        slo=_changed(model.SloSection, route.slo),
        queue_timeout=_unless(format_duration(route.queue_timeout_s), usual_timeout),
        min_share=None if route.background else _unless(route.min_share, usual.min_share),
        max_backend_share=_unless(route.max_backend_share, usual_share),
    )


def _match(match: Match) -> dict[str, Any]:
    sizes: dict[str, int | None] = {}
    for kind in ("prompt_tokens", "uncached_tokens", "total_tokens"):
        bounds = getattr(match, kind)
        sizes |= {f"min_{kind}": bounds.least, f"max_{kind}": bounds.most}
    return _changed(
        model.MatchSection,
        match,
        **sizes,
        headers={name: sorted(values) or "*" for name, values in match.headers.items()},
    )


def _unless(value: object, default: object) -> object:
    return None if value == default else value


def _changed(section: type[model.Section], source: object, /, **worked_out: Any) -> dict[str, Any]:
    """The settings that are not at their defaults. Those not given here are read from `source`."""
    fields = fields_by_setting(source, section)
    changed = {}
    for name, setting in section.model_fields.items():
        field = "" if name in worked_out else fields.get(name, "")
        value: Any = getattr(source, field) if field else worked_out.get(name)
        if isinstance(value, frozenset | tuple):
            value = sorted(value) if isinstance(value, frozenset) else list(value)
        if value is None or value in ([], {}, setting.default):
            continue
        if field.endswith("_s"):
            value = format_duration(value)
        changed[name] = value.value if isinstance(value, Enum) else value
    return changed
