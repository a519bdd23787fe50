"""One pass over a body. It needs no state and its result is small, so a worker can do it."""

import contextlib
from dataclasses import dataclass, field
from typing import Any

from xxhash import xxh3_64_intdigest, xxh3_128_hexdigest

from backends.protocol.apis import Api, Dialect, GpuWork
from gateway.sizing.audio import CLIP_OUTPUT_TOKENS, clips_in
from gateway.sizing.editing import STRIPPED_FIELDS, TRANSFER_FIELDS, Members, own_salt
from gateway.sizing.errors import BadBody, NotJson
from gateway.sizing.estimate import Form, excerpt
from gateway.sizing.form import ModelField, is_form, read_form
from gateway.sizing.parsing import as_count, encode, is_true, parse_object
from gateway.sizing.prefix import hash_blocks
from gateway.sizing.prompt import AUDIO_TOKENS, FILE_TOKENS, Prompt
from gateway.sizing.session_name import name_in_body
from gateway.sizing.storage import Storage, read_storage

MAX_TEXT_BYTES = 256 * 1024  # a tokenizer counts this much of a longer text, and scales it up
COMPLETIONS_DEFAULT_MAX_TOKENS = 16  # vLLM's
MAX_N = 16_384  # vLLM's
MAX_TOKENS = 2**31 - 1  # beyond any context, and safe in any arithmetic
_MAX_MODEL_CHARS = 1024  # longer than any real name; it bounds what logs and errors repeat
REFUSED_XARGS = {
    **dict.fromkeys(TRANSFER_FIELDS, "steer the backend's cache transfers"),
    "kv_cache_report_mode": "change the cache events that the backend publishes",
}


@dataclass(slots=True)
class Measure:
    is_json: bool = True
    model: str | None = None
    stream: bool = False
    wants_usage: bool = False
    beam_search: bool = False
    batchable: bool = False  # the gateway may set its `stream_interval`
    prompts: int = 1
    n: int = 1
    max_tokens: int | None = None
    min_tokens: int = 0
    ignore_eos: bool = False
    truncate_tokens: int | None = None

    text: bytes = b""  # or an excerpt, of MAX_TEXT_BYTES
    text_bytes: int = 0
    fixed_tokens: int = 0
    form: Form = Form()  # noqa: RUF009 (a tuple)
    plain: bool = False  # see Prompt.plain
    blocks: list[int] = field(default_factory=list)
    blocks_cover: float = 0.0
    session_name: int | None = None
    conversation: int | None = None
    storage: Storage | None = None  # only on /v1/responses

    cache_scope: str = ""  # equal for requests that vLLM lets share a cache
    salt: str | None = None  # to send in place of the client's
    has_stripped_fields: bool = False
    members: Members | None = None  # from a worker, so that the event loop never parses the body
    model_field: ModelField | None = None  # only of a form


def takes_form(api: Api, content_type: str) -> bool:
    return api.work is GpuWork.TRANSCRIBE and is_form(content_type)


def measure(api: Api, raw: bytes, tenant_salt: str | None, content_type: str = "") -> Measure:
    if takes_form(api, content_type):
        return _measure_recording(raw, content_type)
    try:
        fields = parse_object(raw)
    except NotJson:
        if api.work is GpuWork.UNKNOWN:  # a listed path may take a form, such as an audio upload
            return Measure(is_json=False, fixed_tokens=FILE_TOKENS)
        if api.work is GpuWork.TRANSCRIBE:
            raise NotJson("This path takes multipart/form-data, with a sound `file`.") from None
        raise
    may_detach = api.dialect is Dialect.RESPONSES or api.work is GpuWork.UNKNOWN
    if may_detach and is_true(fields.get("background")):
        raise BadBody(
            "`background: true` is not supported, as the gateway could not account for the work. "
            "Leave it out, or stream the response."
        )
    _check_xargs(fields.get("vllm_xargs"))

    prompt = Prompt()
    prompt.read(api, fields)
    text = "\n".join(prompt.texts).encode(errors="replace")
    chats = prompt.chats if prompt.messages else 0
    result = Measure(
        prompts=prompt.prompts,
        text=excerpt(text, MAX_TEXT_BYTES),
        text_bytes=len(text) + prompt.repeated_bytes,
        fixed_tokens=prompt.fixed_tokens,
        form=Form(
            prompt.prompts if text else 0,
            chats,
            chats - prompt.chats_with_system,
            prompt.messages,
            int(prompt.tool_bytes > 0),
            prompt.tool_bytes,
        ),
        plain=prompt.plain and api.work is not GpuWork.UNKNOWN,
        has_stripped_fields=not fields.keys().isdisjoint(STRIPPED_FIELDS),
    )
    result.blocks, result.blocks_cover = hash_blocks(prompt, text)
    result.session_name = name_in_body(fields)
    if prompt.opening and chats == 1 and api.dialect is not Dialect.OTHER:
        result.conversation = xxh3_64_intdigest(prompt.opening.encode(errors="replace"))
    if api.dialect is Dialect.RESPONSES:
        result.storage = read_storage(fields, prompt, text)
    _read_options(api, fields, result)

    result.model = _model_in(fields)
    client_salt = fields.get("cache_salt")
    if api.leased and (tenant_salt or client_salt):
        result.salt = own_salt(tenant_salt, client_salt)
        result.cache_scope = result.salt or xxh3_128_hexdigest(encode(client_salt))
    return result


def _measure_recording(raw: bytes, content_type: str) -> Measure:
    """A stream's clips run one after another, and those of any other answer all at once."""
    fields, file, model_field = read_form(raw, content_type)
    with contextlib.suppress(NotJson):
        _check_xargs(parse_object(fields.get("vllm_xargs", "").encode()))
    clips, stream = clips_in(file), is_true(fields.get("stream"))
    beam_search = is_true(fields.get("use_beam_search"))
    hints = (fields.get("prompt", "") + fields.get("hotwords", "")).encode()
    clip_tokens = as_count(fields.get("max_completion_tokens")) or CLIP_OUTPUT_TOKENS
    return Measure(
        is_json=False,
        model=_model_in(fields),
        stream=stream,
        beam_search=beam_search,
        prompts=1 if stream else clips,
        n=min(as_count(fields.get("n")) or 1, MAX_N) if beam_search else 1,
        max_tokens=min(clip_tokens * (clips if stream else 1), MAX_TOKENS),
        text=excerpt(hints, MAX_TEXT_BYTES),
        text_bytes=len(hints) * clips,
        fixed_tokens=AUDIO_TOKENS * clips,  # a short clip is padded
        form=Form(0),
        model_field=model_field,
    )


def _model_in(fields: dict[str, Any]) -> str | None:
    model = fields.get("model")
    if model and isinstance(model, str):
        return model[:_MAX_MODEL_CHARS].encode(errors="replace").decode()
    return None


def _check_xargs(xargs: Any) -> None:
    """Refuse harmful keys of `vllm_xargs`. The others change only the sender's own answer."""
    for name, harm in REFUSED_XARGS.items() if isinstance(xargs, dict) else ():
        if name in xargs:
            raise BadBody(f"`vllm_xargs.{name}` is not allowed, as it would {harm}. Leave it out.")


def _read_options(api: Api, fields: dict[str, Any], result: Measure) -> None:
    """Read only what this API obeys: a field that vLLM ignores must not make a request look small.

    A value that vLLM would refuse reads as if it were absent.
    """
    dialect = api.dialect
    if api.work not in (GpuWork.GENERATE, GpuWork.UNKNOWN):
        result.max_tokens = 0
    else:
        result.stream = api.may_stream and is_true(fields.get("stream"))
        limit = fields.get("max_completion_tokens") if dialect is Dialect.CHAT else None
        if limit is None:
            limit = fields.get(
                "max_output_tokens" if dialect is Dialect.RESPONSES else "max_tokens"
            )
        if limit is None and dialect is Dialect.COMPLETIONS:
            limit = COMPLETIONS_DEFAULT_MAX_TOKENS
        count = as_count(limit)
        result.max_tokens = count if count and count <= MAX_TOKENS else None
        if dialect is not Dialect.RESPONSES:
            result.min_tokens = min(as_count(fields.get("min_tokens")) or 0, MAX_TOKENS)
        result.ignore_eos = dialect is not Dialect.MESSAGES and is_true(fields.get("ignore_eos"))

    if dialect is Dialect.RESPONSES or dialect is Dialect.MESSAGES:
        result.wants_usage = True  # these always report it
        return
    if result.max_tokens != 0:
        result.n = min(as_count(fields.get("n")) or 1, MAX_N)
        result.beam_search = is_true(fields.get("use_beam_search"))
    options = fields.get("stream_options")
    asked = isinstance(options, dict) and is_true(options.get("include_usage"))
    result.wants_usage = asked or not result.stream
    if result.stream and api.work is GpuWork.GENERATE and fields.get("stream_interval") is None:
        # A tool call's arguments depend on a parser, which may count on one token at a time.
        result.batchable = not (
            fields.get("tools") or fields.get("functions") or result.beam_search
        )
    if api.work is not GpuWork.UNKNOWN:
        result.truncate_tokens = as_count(fields.get("truncate_prompt_tokens"))
