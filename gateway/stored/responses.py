"""Sends whatever names a stored response to the backend that has it, for its own tenant alone."""

import contextlib
import os
import re
from collections.abc import Callable, Mapping
from functools import partial
from urllib.parse import parse_qs

import msgspec
from xxhash import xxh32_intdigest

from admission.backend import Backend
from admission.controller import Controller
from admission.request import Outcome
from backends.http.upstream import Headers, Reply, UpstreamError
from backends.manager import BackendManager
from backends.protocol.errors import Refusal
from gateway.http.headers import as_text
from gateway.sizing.body import Body
from gateway.sizing.measure import MAX_TOKENS
from gateway.sizing.parsing import is_true
from gateway.sizing.prefix import BLOCK_BYTES, BYTES_PER_TOKEN, MAX_BLOCKS
from gateway.sizing.storage import Storage
from gateway.stored.chains import PrefixChains
from gateway.stored.ids import StoredTurn, is_ours, new_id, open_id

PATH = "/v1/responses"
CALL_TIMEOUT_S = 60.0
MAX_REPLY_BYTES = 32 * 2**20  # as for the event that holds a whole response
# Counting takes a backend milliseconds. Past either bound the id's own estimate stands.
COUNT_TIMEOUT_S = 2.0
MAX_COUNTED_BYTES = 2**20
_BLOCK_TOKENS = BLOCK_BYTES // BYTES_PER_TOKEN
_CALL_PATH = re.compile(rf"{PATH}/([^/]+)(/cancel)?")

# Holds a place among the calls that admission does not see, for a tenant. Raises Refusal.
CallLimit = Callable[[str | None], contextlib.AbstractContextManager[None]]


class _OutputDetails(msgspec.Struct):
    reasoning_tokens: int = 0


class _StoredUsage(msgspec.Struct):
    input_tokens: int
    output_tokens: int
    output_tokens_details: _OutputDetails | None = None


class _StoredResponse(msgspec.Struct):
    usage: _StoredUsage


def method_for(path: str) -> str | None:
    """The method that the path takes, if it reads or cancels a response."""
    if found := _CALL_PATH.fullmatch(path):
        return "POST" if found[2] else "GET"
    return None


def without_id(path: str) -> str:
    """For logs. Where there are no tenants, an id is all that it takes to read an answer."""
    found = _CALL_PATH.fullmatch(path)
    return f"{PATH}/{{id}}{found[2] or ''}" if found else path


class StoredResponses:
    def __init__(self, controller: Controller, fleet: BackendManager, limit: CallLimit) -> None:
        self._controller = controller
        self._fleet = fleet
        self._limit = limit
        self._chains = PrefixChains()

    async def prepare(self, body: Body, tenant: str | None, headers: Headers) -> None:
        """Give a follow-up its backend and its history, and a body that stores its id.

        Only a follow-up suspends. Raises Refusal.
        """
        storage, request = body.storage, body.request
        if storage is None:
            return
        key = xxh32_intdigest(b"%d %d" % (storage.preamble_digest, body.prefix_scope))
        preamble_tokens = int(request.prompt_tokens * storage.preamble_share)
        chain, previous_id = None, storage.previous_id
        # With no tenants to keep apart, the backends may judge an id that is not Weir's.
        if previous_id is not None and (tenant is not None or is_ours(previous_id)):
            before, backend = self._find(previous_id, tenant)
            before, output_tokens = await self._count(before, backend, previous_id, tenant, headers)
            request.backend = backend.name
            request.session = request.session or before.session or None
            chain = self._add_history(body, storage, before, output_tokens, key)
        if storage.stores:
            if chain is None:
                chain = _new_chain()
                self._chains.open(chain, request.prefix)
            sizes = preamble_tokens, request.prompt_tokens, len(request.prefix)
            turn = StoredTurn(chain, request.session or 0, key, *sizes)
            body.response_id_on = partial(new_id, turn, tenant)

    async def call(
        self, path: str, query: str, tenant: str | None, headers: Mapping[str, str]
    ) -> Reply:
        """Read or cancel a response. Raises Refusal or UpstreamError."""
        found, method = _CALL_PATH.fullmatch(path), method_for(path)
        assert found and method
        _, backend = self._find(found[1], tenant)
        if is_true(parse_qs(query).get("stream", [""])[-1]):  # vLLM would send a 200 and break off
            message = "Only a background response can be streamed again. Leave out `stream`."
            raise Refusal(Outcome.BAD_REQUEST, message)
        with self._limit(tenant):
            reply = await self._fleet.upstream(backend).fetch(
                method, path, b"", headers, CALL_TIMEOUT_S, MAX_REPLY_BYTES
            )
        if reply.status == 404:
            raise _not_found()
        return reply

    def _find(self, response_id: str, tenant: str | None) -> tuple[StoredTurn, Backend]:
        if found := open_id(response_id, tenant, self._controller.backends.values()):
            return found
        raise _not_found()

    async def _count(
        self,
        turn: StoredTurn,
        backend: Backend,
        response_id: str,
        tenant: str | None,
        headers: Headers,
    ) -> tuple[StoredTurn, int]:
        """The turn as its backend counted it, and how much of its answer a follow-up inherits."""
        if not backend.available:
            return turn, 0
        key = as_text([field for field in headers if field[0] == b"authorization"])
        try:
            with self._limit(tenant):
                reply = await self._fleet.upstream(backend).fetch(
                    "GET", f"{PATH}/{response_id}", b"", key, COUNT_TIMEOUT_S, MAX_COUNTED_BYTES
                )
        except (Refusal, UpstreamError):
            return turn, 0
        if reply.status == 404 and b"response_id" in reply.body:  # and not for want of the path
            raise _not_found()
        try:
            usage = msgspec.json.decode(reply.body, type=_StoredResponse).usage
        except (ValueError, RecursionError):
            return turn, 0
        reasoning_tokens = (usage.output_tokens_details or _OutputDetails()).reasoning_tokens
        turn = turn._replace(prompt_tokens=usage.input_tokens)
        return turn, usage.output_tokens - reasoning_tokens

    def _add_history(
        self, body: Body, storage: Storage, before: StoredTurn, output_tokens: int, key: int
    ) -> int:
        """Returns the request's chain."""
        request = body.request
        history_tokens = max(0, before.prompt_tokens - before.preamble_tokens + output_tokens)
        tokens = request.prompt_tokens = min(request.prompt_tokens + history_tokens, MAX_TOKENS)
        if key != before.preamble_key:  # it comes first, so nothing after it is cached
            before = before._replace(chain=_new_chain(), prompt_tokens=0, blocks=0)
        added = max(0, tokens // _BLOCK_TOKENS - before.prompt_tokens // _BLOCK_TOKENS)
        blocks = min(before.blocks + added, MAX_BLOCKS)
        preamble = request.prefix[: storage.preamble_bytes // BLOCK_BYTES]
        chain, request.prefix = self._chains.extend(before, preamble, storage.text_digest, blocks)
        covered_tokens = min(tokens - tokens % _BLOCK_TOKENS, MAX_BLOCKS * _BLOCK_TOKENS)
        request.prefix_tokens = covered_tokens if blocks else 0
        return chain


def _new_chain() -> int:
    return int.from_bytes(os.urandom(8))


def _not_found() -> Refusal:
    """One answer for every cause, so that it tells a tenant nothing of another's responses."""
    message = (
        "No response with this id was found. A backend stores responses only if it runs with "
        "VLLM_ENABLE_RESPONSES_API_STORE=1, and loses them when it stops."
    )
    return Refusal(Outcome.BAD_REQUEST, message, 404)
