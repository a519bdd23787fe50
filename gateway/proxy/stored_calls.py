"""Reading and cancelling a stored response. They use no GPU, so they have no ticket."""

from admission.request import Outcome
from backends.http.upstream import UpstreamError
from backends.protocol.errors import Refusal
from gateway.http.headers import as_text, for_backend
from gateway.proxy.attempt_result import result_for, result_for_status
from gateway.proxy.refusals import refusal_for
from gateway.proxy.responder import Responder
from gateway.proxy.services import Services
from gateway.stored.responses import without_id


async def call_stored(
    services: Services, responder: Responder, request_id: str, headers: dict[str, str]
) -> None:
    """Raises Refusal."""
    exchange = responder.exchange
    if not services.accepting:
        raise refusal_for(Outcome.SHUTTING_DOWN)
    tenant = await services.identify(exchange, headers)
    services.open_request(exchange, tenant)
    try:
        await services.take_turn(tenant)
        await services.started.wait()
        passed = as_text(for_backend(exchange.headers, request_id))
        query = exchange.query.decode("latin-1")
        reply = await services.stored.call(exchange.path, query, tenant, passed)
    except UpstreamError as error:
        result = result_for(error)
        raise Refusal(result.outcome, result.message) from None
    finally:
        services.close_request(exchange)
    responder.whole(*reply)
    outcome, traceparent = result_for_status(reply.status).outcome, headers.get("traceparent")
    path = without_id(exchange.path)
    services.telemetry.record_unadmitted(
        outcome, request_id, reply.status, exchange.address, traceparent, path, tenant
    )
