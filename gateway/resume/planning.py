"""Works out the request that continues an answer, by asking the backend that is to run it.

vLLM takes a prompt as token ids on every API, and then neither templates nor tokenises it. One
token of the original request tells the prompt's ids, and leaves the prompt in the backend's cache.
The answer so far is tokenised from the text that the client has, so whatever the failed backend
was holding back, such as half a character or the start of a stop string, is generated again.

The functions here yield the calls that they need, and are sent the replies.
"""

import operator
import re
from collections.abc import Generator
from dataclasses import dataclass
from itertools import takewhile
from typing import NamedTuple, TypeVar

from admission.request import Usage
from backends.protocol.answers import usage_from
from backends.protocol.apis import Dialect
from gateway.resume.anthropic import as_chat
from gateway.resume.events import Json, NotResumable, OutputKind
from gateway.resume.request import SentRequest
from gateway.resume.transcript import Transcript
from gateway.sizing.parsing import encode

Result = TypeVar("Result")
Calls = Generator[tuple[str, bytes], Json, Result]  # each is a path and a body

TOKENIZE = "/tokenize"
_CHAT = "/v1/chat/completions"
_PATHS = {
    Dialect.CHAT: _CHAT,
    Dialect.COMPLETIONS: "/v1/completions",
    Dialect.RESPONSES: "/v1/responses",
}
# How models open and close their reasoning. A parser takes these out of the stream.
_MARKS = {"<think>": "</think>", "[THINK]": "[/THINK]", "<seed:think>": "</seed:think>"}
_MARK = re.compile(r"<.+>|\[[A-Z_]{3,}\]")  # any other, such as gpt-oss's <|channel|>
_TAIL_TOKENS = 8  # of a prompt, in which its template may have opened the reasoning
_LAST_WORD = re.compile(r"\s{0,8}\S{1,16}\s{0,8}\Z|\s{1,8}\Z")
_WORD_CHARS = 32  # the most that the pattern matches
_MOST_TRIES = 3


class _Prompt(NamedTuple):
    ids: list[int]
    first_id: int | None  # of the likeliest answer
    cached_tokens: int | None


@dataclass(frozen=True, slots=True)
class Continuation:
    body: bytes
    prompt: Usage  # the original prompt's counts
    replayed_tokens: int  # of the answer, which the backend now counts as prompt
    reasoning_tokens: int  # of those
    overlap: str  # the end of the client's text, which the backend must write again
    at_limit: bool  # the client has every token, and lacks only the ending

    def corrected(self, usage: Json, prompt: str, output: str) -> Json:
        """The backend's usage as the whole answer's, given this API's words for the two counts."""
        usage[f"{prompt}_tokens"] = self.prompt.prompt_tokens
        usage[f"{output}_tokens"] += self.replayed_tokens
        if details := usage.get(f"{prompt}_tokens_details"):
            details["cached_tokens"] = self.prompt.cached_tokens or 0
            for name in details.keys() & {"created_cache_tokens", "cache_write_tokens"}:
                details[name] = details[name] and 0  # those were the answer's own tokens
        if (details := usage.get(f"{output}_tokens_details")) and "reasoning_tokens" in details:
            details["reasoning_tokens"] = (details["reasoning_tokens"] or 0) + self.reasoning_tokens
        return usage


def overlaps(request: SentRequest, transcript: Transcript) -> list[str]:
    """What to leave for the backend to write again, in each try. A sampled one may not do so.

    With stop strings, vLLM's text lags its tokens and may end inside one, so the last word is
    left. So is anything that could start a stop string, which the backend must see whole.
    """
    if not transcript.parts:
        return [""]
    text = transcript.parts[-1].text
    word = found[0] if (found := _LAST_WORD.search(text[-_WORD_CHARS:])) else ""
    if not request.stops:
        return ["", word, word]  # a word also shows where reasoning ended
    if started := started_stop(request.stops, text):
        return [max(word, started, key=len)] * _MOST_TRIES
    return [word, word, ""]


def started_stop(stops: list[str], text: str) -> str:
    """The longest end of the text with which a stop string starts."""
    tail = text[-max(map(len, stops), default=1) :]
    ends = (tail[start:] for start in range(len(tail)))
    return next((end for end in ends if any(stop.startswith(end) for stop in stops)), "")


def plan(
    request: SentRequest, transcript: Transcript, max_tokens: int | None, overlap: str
) -> Calls[Continuation]:
    """Raises NotResumable, or one of MISSHAPEN if the backend's replies are not vLLM's."""
    texts = {part.kind: part.text for part in transcript.parts}
    in_text = OutputKind.TEXT in texts
    open_text = texts.get(OutputKind.TEXT if in_text else OutputKind.REASONING, "")
    # This goes first, as it costs a server that is not vLLM nothing to refuse.
    reply = yield TOKENIZE, _tokenizing(request, open_text)
    open_ids, context_tokens = reply["tokens"], reply["max_model_len"]
    if overlap:
        open_ids, overlap = yield from _leave_out(request, open_text, open_ids, overlap)
    reasoning_ids, text_ids = open_ids, []
    if in_text:
        reasoning_ids = yield from _ids(request, texts.get(OutputKind.REASONING, ""))
        text_ids = open_ids

    prompt = yield from _prompt(request, transcript)
    opening, closing = yield from _marks(request, transcript, prompt)
    replayed = [
        *(yield from _ids(request, opening)),
        *reasoning_ids,
        *(yield from _ids(request, closing if in_text else "")),
        *text_ids,
    ]

    room = context_tokens - len(prompt.ids)
    # /v1/responses states the limit in force, which may be the server's own.
    limit = min(max_tokens or room, transcript.head.get("max_output_tokens") or room, room)
    at_limit = len(replayed) >= limit
    if at_limit:
        del replayed[limit - 1 :]
    left = limit - len(replayed) if max_tokens or at_limit or limit < room else None
    thought = in_text and bool(closing)
    fields = request.continued(prompt.ids + replayed, len(replayed), left, thought)
    if at_limit:
        fields |= {"ignore_eos": True, "min_tokens": 1, "stop": None, "stop_sequences": None}
    usage = Usage(0, len(prompt.ids), None, prompt.cached_tokens)
    return Continuation(encode(fields), usage, len(replayed), len(reasoning_ids), overlap, at_limit)


def _leave_out(
    request: SentRequest, text: str, ids: list[int], overlap: str
) -> Calls[tuple[list[int], str]]:
    """The ids of the text before its overlap, which grows if it would start inside a token."""
    before = yield from _ids(request, text.removesuffix(overlap))
    shared = sum(1 for _ in takewhile(bool, map(operator.eq, ids, before)))
    if shared < len(before):
        longer = yield from _text(request, ids[shared:])
        if len(longer) > len(overlap) and text.endswith(longer):
            return ids[:shared], longer
    return before, overlap


def _tokenizing(request: SentRequest, text: str) -> bytes:
    return request.naming_model({"prompt": text, "add_special_tokens": False})


def _ids(request: SentRequest, text: str) -> Calls[list[int]]:
    return list((yield TOKENIZE, _tokenizing(request, text))["tokens"]) if text else []


def _text(request: SentRequest, ids: list[int]) -> Calls[str]:
    return str((yield "/detokenize", request.naming_model({"tokens": ids}))["prompt"])


def _prompt(request: SentRequest, transcript: Transcript) -> Calls[_Prompt]:
    if request.dialect is Dialect.MESSAGES:
        return (yield from _message_prompt(request, transcript))
    if request.dialect is Dialect.RESPONSES:
        return (yield from _response_prompt(request))
    body = encode(request.for_one_token(return_token_ids=True))
    return _prompt_in((yield _PATHS[request.dialect], body))


def _prompt_in(reply: Json) -> _Prompt:
    choice = reply["choices"][0]
    ids = list(reply.get("prompt_token_ids") or choice["prompt_token_ids"])
    first_id = next(iter(choice["token_ids"] or ()), None)
    return _Prompt(ids, first_id, usage_from(reply["usage"]).cached_tokens)


def _message_prompt(request: SentRequest, transcript: Transcript) -> Calls[_Prompt]:
    counted = usage_from(transcript.head["usage"])
    has_system = any(message["role"] == "system" for message in request.fields["messages"])
    for merge_system in (True, False) if has_system else (True,):
        chat = as_chat(request.fields, merge_system)
        chat |= {"max_tokens": 1, "temperature": 0, "return_token_ids": True}
        prompt = _prompt_in((yield _CHAT, encode(chat)))
        if len(prompt.ids) == counted.prompt_tokens:
            return prompt._replace(cached_tokens=counted.cached_tokens)
    raise NotResumable("its prompt came to another number of tokens as a chat request")


def _response_prompt(request: SentRequest) -> Calls[_Prompt]:
    path = _PATHS[Dialect.RESPONSES]
    reply = yield path, encode(request.for_one_token(enable_response_messages=True))
    ids = list(reply["input_messages"][0]["tokens"])
    first_id = next(iter((reply["output_messages"] or [{"tokens": ()}])[0]["tokens"]), None)
    # This API counts its prompt only in its last event, which is too late to learn this.
    given = {"prompt_token_ids": ids[:1]}
    trial = yield path, encode(request.for_one_token(kv_transfer_params=given))
    if trial["usage"]["input_tokens"] != 1:
        raise NotResumable("the backend ignores a prompt's token ids")
    return _Prompt(ids, first_id, usage_from(reply["usage"]).cached_tokens)


def _marks(request: SentRequest, transcript: Transcript, prompt: _Prompt) -> Calls[tuple[str, str]]:
    """What the model wrote before its reasoning and after it, which the client was not sent."""
    if request.dialect is Dialect.COMPLETIONS or not transcript.parts:
        return "", ""
    first_part, shown = transcript.parts[0], transcript.parts[0].text.lstrip()
    first = "" if prompt.first_id is None else (yield from _text(request, [prompt.first_id]))
    if (mark := first.strip()) in _MARKS and not shown.startswith(mark[: len(shown)]):
        return mark, _MARKS[mark]
    if first_part.kind is OutputKind.TEXT:
        if _MARK.fullmatch(mark) and "tool" not in mark.lower() and not shown.startswith(mark):
            raise NotResumable("this model's answers open with marks that are not known")
        return "", ""
    tail = (yield from _text(request, prompt.ids[-_TAIL_TOKENS:])).rstrip()
    for opening, closing in _MARKS.items():
        if tail.endswith(opening):
            return "", closing
    if len(transcript.parts) == 1 and mark and shown.startswith(mark):
        return "", ""  # it began at once, and has not ended
    raise NotResumable("the marks around this model's reasoning are not known")
