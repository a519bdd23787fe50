"""The client port's routes. The list is exact: vLLM has others that would escape admission."""

import logging

from admission.request import Outcome
from backends.http.upstream import Headers
from backends.protocol.apis import (
    APIS,
    MODELS_PATH,
    OWN_PATHS,
    READY_PATH,
    Api,
    Dialect,
    listed_api,
)
from backends.protocol.errors import Refusal
from gateway.http.exchange import Exchange
from gateway.http.headers import (
    allows_origin,
    as_text,
    cors_headers,
    preflight_headers,
    refusal_headers,
    request_id_from,
)
from gateway.proxy.models import describe_models
from gateway.proxy.refusals import refusal_for
from gateway.proxy.relay import Relay
from gateway.proxy.responder import Responder
from gateway.proxy.services import Services
from gateway.proxy.stored_calls import call_stored
from gateway.stored.responses import method_for, without_id

log = logging.getLogger(__name__)


class HttpRouter:
    def __init__(self, services: Services) -> None:
        self._services = services

    async def handle(self, exchange: Exchange) -> None:
        services = self._services
        headers = as_text(exchange.headers)
        api = self._api(exchange.path)
        request_id = request_id_from(headers.get("x-request-id"))
        common = cors_headers(services.settings.cors_origins, headers.get("origin"))
        common.append((b"x-request-id", request_id.encode()))
        responder = Responder(exchange, api.dialect if api else Dialect.OTHER, common)
        if api is not None and exchange.method == "POST":
            await Relay(services, responder, api, request_id, headers).run()
            return
        try:
            await self._answer(responder, api, request_id, headers)
        except Refusal as refusal:
            responder.refuse(refusal)
            if exchange.path != READY_PATH:
                self._record(refusal, request_id, exchange.address, exchange.path)
        except Exception:  # no timeout would end a request that is left without a reply
            log.exception("a request failed in the gateway", extra={"id": request_id})
            fault = Refusal(Outcome.BACKEND_FAILED, "The gateway met an internal error.", 500)
            if not exchange.replied:
                responder.refuse(fault)
            self._record(fault, request_id, exchange.address, exchange.path)

    def on_http_refusal(self, refusal: Refusal, address: str | None) -> Headers:
        request_id = request_id_from(None)
        self._record(refusal, request_id, address, "")
        return [(b"x-request-id", request_id.encode()), *refusal_headers(refusal)]

    def _api(self, path: str) -> Api | None:
        if path in self._services.settings.extra_paths and path not in OWN_PATHS:
            return listed_api(path)
        return APIS.get(path)

    def _serves(self, path: str) -> bool:
        return bool(self._api(path) or method_for(path) or path in OWN_PATHS or _model_in(path))

    def _why_not_served(self, path: str) -> str:
        """The base URL is blamed only if another would lead to a path that is served."""
        tidy = "/" + "/".join(filter(None, path.split("/")))
        rest = tidy[tidy.rfind("/v1/") :] if "/v1/" in tidy else f"/v1{tidy}"
        if self._serves(tidy):
            return "This gateway serves that path without its extra slash."
        if self._serves(rest):
            return (
                "This gateway serves that path under another base URL. An OpenAI client's is the "
                "gateway's address with /v1, and an Anthropic client's is the address alone."
            )
        return (
            "This gateway does not serve this path. Its operator can list a POST path in "
            "extra_paths, to have it admitted and relayed."
        )

    async def _answer(
        self, responder: Responder, api: Api | None, request_id: str, headers: dict[str, str]
    ) -> None:
        """Answer a request that needs no admission."""
        exchange = responder.exchange
        stored_method = None if api else method_for(exchange.path)
        if not self._serves(exchange.path):
            raise Refusal(Outcome.BAD_REQUEST, self._why_not_served(exchange.path), 404)
        method = stored_method or ("POST" if api else "GET")
        if exchange.method == "OPTIONS" and "access-control-request-method" in headers:
            self._answer_preflight(responder, method, headers)
        elif exchange.method == stored_method:
            await call_stored(self._services, responder, request_id, headers)
        elif api or stored_method or exchange.method not in ("GET", "HEAD"):
            responder.headers.append((b"allow", method.encode()))
            raise Refusal(Outcome.BAD_REQUEST, f"This path takes only {method}.", 405)
        elif exchange.path.startswith(MODELS_PATH):
            responder.json(200, await self._list_models(exchange, headers))
        elif exchange.path == READY_PATH and self._services.stopping:
            raise refusal_for(Outcome.SHUTTING_DOWN)
        elif exchange.path == READY_PATH and not self._services.started.is_set():
            raise refusal_for(Outcome.NO_BACKEND, message="The backends are still being probed.")
        else:
            responder.json(200, b'{"status":"ok"}')

    async def _list_models(self, exchange: Exchange, headers: dict[str, str]) -> bytes:
        tenant = await self._services.identify(exchange, headers)
        self._services.open_request(exchange, tenant)
        try:
            await self._services.take_turn(tenant)
            key, wanted = as_text(exchange.headers).get("authorization"), _model_in(exchange.path)
            return await describe_models(self._services, tenant, key, wanted)
        finally:
            self._services.close_request(exchange)

    def _answer_preflight(self, responder: Responder, method: str, headers: dict[str, str]) -> None:
        if not allows_origin(self._services.settings.cors_origins, headers.get("origin")):
            raise Refusal(Outcome.FORBIDDEN, "Pages of this origin may not call the gateway.")
        allowed = preflight_headers(method, headers.get("access-control-request-headers", ""))
        responder.exchange.reply(204, responder.headers + allowed, b"")

    def _record(self, refusal: Refusal, request_id: str, address: str | None, path: str) -> None:
        self._services.telemetry.record_unadmitted(
            refusal.outcome,
            request_id,
            refusal.status,
            address,
            None,
            without_id(path),
            None,
            refusal.message,
            refusal,
        )


def _model_in(path: str) -> str | None:
    """The ID of /v1/models/ID, which may have slashes of its own."""
    before, _, model = path.partition(f"{MODELS_PATH}/")
    return model if model and not before else None
