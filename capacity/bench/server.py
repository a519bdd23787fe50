"""Probes the server before any load: what it serves, and how it counts our text."""

import asyncio
import contextlib
import random
from dataclasses import dataclass, field, replace
from urllib.parse import urlsplit

import msgspec

from admission.request import Outcome
from backends.http.upstream import Headers, Upstream, UpstreamError
from backends.vllm.metrics import Models, read_models
from capacity.bench.bodies import Endpoint, OutputLength, Wording
from capacity.bench.exchange import MAX_MESSAGE_CHARS, BenchExchange
from capacity.prompts import filler
from capacity.workloads import Arrival

DEFAULT_TIMEOUT_S = 600.0  # the OpenAI SDK's
CONNECT_TIMEOUT_S = 30.0  # an overloaded server accepts late, and that belongs in its TTFT
_PROBE_TIMEOUT_S = 120.0  # a first request may wait for kernels to compile
_PROBE_WORDS = (64, 320)  # two lengths separate the template's tokens from the text's
_HIDDEN_PROBE_TOKENS = (3, 6)  # a real model might end at one of them by chance
_API_SUFFIXES = ("/v1/chat/completions", "/v1/completions", "/v1", "/metrics")


class BenchError(ValueError):
    """The benchmark cannot run. The message is for the user."""


@dataclass(frozen=True, slots=True)
class BenchClient:
    """How to talk to a server. It holds secrets, so it is never recorded."""

    url: str
    model: str | None = None
    endpoint: Endpoint = Endpoint.CHAT
    output_length: OutputLength | None = OutputLength.EXACT  # None hides it if the server allows
    api_key: str | None = field(default=None, repr=False)
    headers: dict[str, str] = field(default_factory=dict, repr=False)
    session_header: str | None = None
    timeout_s: float = DEFAULT_TIMEOUT_S
    metrics_urls: tuple[str, ...] = ()  # none means the server's own

    def connect(self) -> Upstream:
        return Upstream(self.url, self.api_key, connect_timeout_s=CONNECT_TIMEOUT_S)

    def request_headers(self) -> Headers:
        fields = {"content-type": "application/json"} | self.headers
        return [(name.encode(), value.encode()) for name, value in fields.items()]


@dataclass(frozen=True, slots=True)
class Server:
    url: str
    wording: Wording
    model_root: str | None = None  # the checkpoint behind the served name
    max_model_len: int | None = None
    engine_version: str | None = None
    is_weir: bool = False  # whose client port counts /metrics and /version as bad requests


def base_url(text: str) -> str:
    """Takes the forms that people paste, such as an SDK's base URL, which ends in /v1."""
    try:
        parts = urlsplit(text if "://" in text else f"http://{text}")
        usable = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        usable = False
    if not usable or not text.isprintable() or " " in text or parts.query:
        raise BenchError("a server's URL must look like http://127.0.0.1:8000")
    if "@" in parts.netloc:
        raise BenchError("a server's URL cannot hold a password; use --api-key or --header")
    path = parts.path.rstrip("/")
    suffix = next((suffix for suffix in _API_SUFFIXES if path.endswith(suffix)), "")
    return f"{parts.scheme}://{parts.netloc}{path.removesuffix(suffix)}"


async def meet(client: BenchClient) -> Server:
    with contextlib.closing(client.connect()) as upstream:
        models = await _models(upstream, client)
        model = client.model or models.base
        if model is None:
            raise BenchError(f"{client.url} lists no model at /v1/models; give --model")
        wording = Wording(model, client.endpoint, client.output_length or OutputLength.HIDDEN)
        if client.output_length is None and not await _obeys_seed(upstream, client, wording):
            wording = replace(wording, output_length=OutputLength.EXACT)
        wording, is_weir = await _calibrated(upstream, client, wording)
        version = None if is_weir else await _version(upstream, client)
    root = models.cards.get(model, {}).get("root")
    root = root if isinstance(root, str) else None
    return Server(client.url, wording, root, models.max_model_len, version, is_weir)


async def _models(upstream: Upstream, client: BenchClient) -> Models:
    try:
        reply = await upstream.fetch(
            "GET", "/v1/models", headers=client.headers, timeout_s=CONNECT_TIMEOUT_S
        )
    except UpstreamError as error:
        raise BenchError(f"{client.url}: {error}") from None
    if reply.status == 401:
        raise BenchError(f"{client.url} answered 401; it needs a valid --api-key")
    return read_models(reply.body) or Models({})


async def _version(upstream: Upstream, client: BenchClient) -> str | None:
    with contextlib.suppress(UpstreamError, ValueError, KeyError, TypeError):
        reply = await upstream.fetch("GET", "/version", headers=client.headers)
        return str(msgspec.json.decode(reply.body)["version"])[:MAX_MESSAGE_CHARS]
    return None


async def _obeys_seed(upstream: Upstream, client: BenchClient, wording: Wording) -> bool:
    for tokens in _HIDDEN_PROBE_TOKENS:
        answer = await _probe(upstream, client, wording, _PROBE_WORDS[0], tokens, tokens + 2)
        if answer.ended.result() is Outcome.BACKEND_TIMEOUT:
            raise BenchError(f"a first request to {client.url} failed: {answer.error}")
        if answer.usage.output_tokens != tokens:
            return False
    return True


async def _calibrated(
    upstream: Upstream, client: BenchClient, wording: Wording
) -> tuple[Wording, bool]:
    """Also whether the answers came through Weir."""
    few, many = _PROBE_WORDS
    first = await _probe(upstream, client, wording, few)
    if first.status in (400, 422) and wording.output_length is OutputLength.EXACT:
        wording = replace(wording, output_length=OutputLength.CAPPED)
        first = await _probe(upstream, client, wording, few)
    if first.error:
        raise BenchError(f"a first request to {client.url} failed: {first.error}")
    second = await _probe(upstream, client, wording, many)
    is_weir = first.queue_s is not None
    small, large = first.usage.prompt_tokens, second.usage.prompt_tokens
    if not small or not large or large <= small:
        return wording, is_weir
    tokens_per_word = (large - small) / (many - few)
    template_tokens = max(0, round(small - few * tokens_per_word))
    return replace(
        wording, template_tokens=template_tokens, tokens_per_word=tokens_per_word
    ), is_weir


async def _probe(
    upstream: Upstream,
    client: BenchClient,
    wording: Wording,
    words: int,
    output_tokens: int = 1,
    max_tokens: int = 1,
) -> BenchExchange:
    arrival = Arrival(0, words, output_tokens, max_tokens=max_tokens)
    body = wording.body(arrival, filler(words, random.Random(words)))
    exchange = BenchExchange(wording.endpoint.dialect, streaming=True, sequences=1)
    path = wording.endpoint.path.encode()
    call = upstream.send(b"POST", path, client.request_headers(), body, exchange)
    timeout_s = min(client.timeout_s, _PROBE_TIMEOUT_S)
    try:
        await asyncio.wait([exchange.ended], timeout=timeout_s)
        exchange.end(Outcome.BACKEND_TIMEOUT, f"no answer in {timeout_s:g}s")
    finally:
        call.cancel()
    return exchange
