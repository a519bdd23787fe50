"""The answer to /v1/models: every model that a tenant may ask for, whichever pool serves it."""

import asyncio
from typing import Any

import msgspec

from backends.apis import MODELS_PATH
from backends.monitor import FETCH_TIMEOUT_S
from backends.scrape import read_models
from backends.upstream import Upstream, UpstreamError
from gateway.services import Services

_BLANK_CARD = {"object": "model", "created": 0, "owned_by": "weir"}

_Cards = dict[str, dict[str, Any]]


async def list_models(services: Services, tenant: str | None, authorization: str | None) -> bytes:
    await services.started.wait()
    unlisted: _Cards = {}
    if authorization is not None:
        asks = [_ask(upstream, authorization) for upstream in _unlisted_pools(services, tenant)]
        for found in await asyncio.gather(*asks):
            unlisted |= found

    policy = services.controller.policy
    names = {model: model for model in unlisted}
    names |= {alias: model for alias, model in policy.aliases.items() if model in unlisted}
    names = {name: model for name, model in names.items() if policy.allows_model(tenant, name)}
    names |= services.controller.models(tenant)
    cards = unlisted | services.fleet.model_cards()
    models = [
        {**_BLANK_CARD, **cards.get(served, {}), "id": name}
        for name, served in sorted(names.items())
    ]
    return msgspec.json.encode({"object": "list", "data": models})


def _unlisted_pools(services: Services, tenant: str | None) -> list[Upstream]:
    """One backend of each pool whose models we cannot read, as only its clients hold its key."""
    controller = services.controller
    return [
        services.fleet.upstream(next(iter(pool.usable)))
        for name in controller.policy.pools_open_to(tenant)
        if (pool := controller.pools[name]).usable
        and not pool.models
        and not services.settings.connections[name].api_key
    ]


async def _ask(upstream: Upstream, authorization: str) -> _Cards:
    """The answer is for this client alone, so it is not kept."""
    headers = {"authorization": authorization}
    try:
        reply = await upstream.fetch("GET", MODELS_PATH, headers=headers, timeout_s=FETCH_TIMEOUT_S)
    except UpstreamError:
        return {}
    models = read_models(reply.body) if reply.status == 200 else None
    return models.cards if models else {}
