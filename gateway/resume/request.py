"""A request as it was sent: whether its answer can be resumed, and the bodies that ask for that."""

from collections.abc import Iterator
from typing import Any

import msgspec

from backends.protocol.apis import Dialect
from gateway.resume.events import MISSHAPEN, Json, NotResumable
from gateway.sizing.parsing import as_count, encode, is_true

# With any of these, the rest of the answer would depend on more than its text so far.
_BARRED = {
    "echo",
    "include",
    "logprobs",
    "previous_input_messages",
    "previous_response_id",
    "prompt_embeds",
    "prompt_logprobs",
    "return_prompt_text",
    "return_token_ids",
    "enable_response_messages",
    "structural_tag",
    "structured_outputs",
    "suffix",
    "truncate_prompt_tokens",
    # Older releases' names for structured output.
    *("guided_choice", "guided_grammar", "guided_json", "guided_regex"),
}
_HARMLESS_INCLUDES = ["reasoning.encrypted_content"]  # Codex sends it, and vLLM ignores it
_MEDIA = ("image", "audio", "video", "file", "document", "embeds")  # in the type of a part
_LIMITS = {
    Dialect.CHAT: "max_completion_tokens",
    Dialect.COMPLETIONS: "max_tokens",
    Dialect.MESSAGES: "max_tokens",
    Dialect.RESPONSES: "max_output_tokens",
}
_LEAST_THINKING_BUDGET = 1024  # /v1/messages refuses less
RESUMABLE_DIALECTS = frozenset(_LIMITS)


class SentRequest:
    def __init__(self, dialect: Dialect, body: bytes) -> None:
        """Raises NotResumable."""
        self.dialect = dialect
        try:
            self.fields = fields = msgspec.json.decode(body, type=dict)
            obstacle = next(_obstacles(fields), None)
            stops = fields.get("stop_sequences" if dialect is Dialect.MESSAGES else "stop") or []
            self.stops = [stops] if isinstance(stops, str) else [str(stop) for stop in stops]
            options = fields.get("stream_options") or {}
            self.usage_in_every_chunk = is_true(options.get("include_usage")) and is_true(
                options.get("continuous_usage_stats")
            )
        except MISSHAPEN:
            obstacle = "its body was not plain JSON of the usual shape"
        if obstacle:
            raise NotResumable(obstacle)

    def goes_on_alike(self, reasoning: bool) -> bool:
        """Whether a continuation keeps to the same rules. If not, only a fault is worth one.

        Penalties count only what one engine has written, and a thinking budget may have to be cut
        to fit what is left of the limit.
        """
        fields, thinking = self.fields, self.fields.get("thinking")
        if fields.get("presence_penalty") or fields.get("frequency_penalty"):
            return False
        budget = thinking.get("budget_tokens") if isinstance(thinking, dict) else None
        return not (reasoning and (budget or fields.get("thinking_token_budget")))

    def naming_model(self, fields: Json) -> bytes:
        """A body for /tokenize or /detokenize."""
        return encode({"model": self.fields.get("model")} | fields)

    def for_one_token(self, **more: Any) -> Json:
        """The same request, for its likeliest first token alone."""
        fields = self.fields | {"stream": False, "temperature": 0, "min_tokens": 0}
        for name in "stream_options", "stop":
            fields.pop(name, None)
        return self._limited(fields, 1) | more

    def continued(self, ids: list[int], replayed: int, limit: int | None, thought: bool) -> Json:
        """The request for what follows `ids`, of which the last `replayed` are the answer's."""
        fields = dict(self.fields)
        if self.dialect is Dialect.COMPLETIONS:
            fields["prompt"] = ids
        else:
            fields["kv_transfer_params"] = {"prompt_token_ids": ids}
        if self.dialect in (Dialect.CHAT, Dialect.COMPLETIONS):
            fields["stream_options"] = {"include_usage": True, "continuous_usage_stats": True}
        if least := as_count(fields.get("min_tokens")):
            fields["min_tokens"] = max(least - replayed, 0)
        if thought:  # no template is rendered, so this only tells the parser where to start
            switches = {"enable_thinking": False, "thinking": False}
            fields["chat_template_kwargs"] = (fields.get("chat_template_kwargs") or {}) | switches
        return self._limited(fields, limit)

    def _limited(self, fields: Json, limit: int | None) -> Json:
        if self.dialect is Dialect.RESPONSES:
            fields["store"] = False  # it would lack the start of the answer
            fields.pop("request_id", None)
        if limit is None:
            return fields
        fields.pop("max_tokens", None)
        fields[_LIMITS[self.dialect]] = limit
        # The engine counts replayed reasoning against this budget, which must be under the limit.
        thinking = fields.get("thinking")
        if isinstance(thinking, dict) and (as_count(thinking.get("budget_tokens")) or 0) >= limit:
            fits = limit > _LEAST_THINKING_BUDGET
            fields["thinking"] = (
                thinking | {"budget_tokens": limit - 1} if fits else {"type": "adaptive"}
            )
        return fields


def _obstacles(fields: Json) -> Iterator[str]:
    for name in sorted(_BARRED & fields.keys()):
        value = fields[name]
        if value is not None and value is not False and value not in ([], "", _HARMLESS_INCLUDES):
            yield f"it set {name}"
    if not is_true(fields.get("include_reasoning", True)):
        yield "its reasoning was hidden"
    if fields.get("truncation") == "auto":
        yield "it set truncation"
    holders = fields.get("text"), fields.get("output_config")
    formats = [fields.get("response_format"), *(each.get("format") for each in holders if each)]
    if any(each and each.get("type") != "text" for each in formats):
        yield "it asked for structured output"
    choice = fields.get("tool_choice")
    if (choice.get("type") if isinstance(choice, dict) else choice) not in (None, "auto", "none"):
        yield "it required a tool call"
    if any(is_true(tool.get("function", tool).get("strict")) for tool in fields.get("tools") or ()):
        yield "it had strict tools"
    if _has_media(fields.get("messages")) or _has_media(fields.get("input")):
        yield "its prompt had more than text"


def _has_media(parts: Any) -> bool:
    for part in parts if isinstance(parts, list) else ():
        if isinstance(part, dict) and (
            any(word in str(part.get("type")) for word in _MEDIA)
            or _has_media(part.get("content"))
            or _has_media(part.get("output"))
        ):
            return True
    return False
