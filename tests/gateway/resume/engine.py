"""A small vLLM with no sockets: its tokenizer, parsers and stop strings, and its events."""

import codecs
import json
from dataclasses import dataclass
from itertools import count, groupby

from backends.protocol.apis import Dialect
from tests.scripted import DONE, event

PROMPT = [b"<user>", b"Hi", b"<assistant>"]
WAVE = "🌊".encode()
# With a character split over two tokens, and text that JSON escapes or that looks like an event.
WORDS = [b" one", b' "tw\\o"', b"\n\ndata: ", WAVE[:2], WAVE[2:], b" three", b" four", b" five"]
THOUGHTS = [b"<think>", b" let", b" me", b" see", b"</think>"]
CALL = [b"<call>", b'{"a":', b"1}"]
END, HEADER = b"<end>", b"<|channel|>"
_VOCABULARY = [*PROMPT, *WORDS, *THOUGHTS, *CALL, END, HEADER, *(bytes([n]) for n in range(256))]
_ids = count()


def encode(text):
    data, ids = text.encode(), []
    while data:
        token = max((each for each in _VOCABULARY if data.startswith(each)), key=len)
        ids.append(_VOCABULARY.index(token))
        data = data[len(token) :]
    return ids


def decode(ids):
    return b"".join(_VOCABULARY[each] for each in ids)


@dataclass
class Engine:
    """It writes `answer`. Given anything but the start of that, it writes nonsense."""

    dialect: Dialect
    answer: list
    ignores_ids: bool = False
    forgets_reasoning: bool = False  # its parser does not look at the prompt
    model: str = "m"
    most_tokens: int = 1000  # its own limit on answers

    def call(self, path, body):
        fields = json.loads(body)
        if path == "/tokenize":
            return {"tokens": encode(fields["prompt"]), "max_model_len": 1000}
        if path == "/detokenize":
            return {"prompt": decode(fields["tokens"]).decode(errors="replace")}
        prompt = self._prompt(fields)
        first = [_VOCABULARY.index(self.answer[0])]
        return {
            "prompt_token_ids": prompt,
            "choices": [{"token_ids": first}],
            "input_messages": [{"tokens": prompt}],
            "output_messages": [{"tokens": first}],
            "usage": {"input_tokens": len(prompt)},
        }

    def stream(self, body, abort_after=None):
        fields = json.loads(body)
        prompt = self._prompt(fields)
        deltas, reason, tokens = self._generate(prompt, fields, abort_after)
        write = {Dialect.MESSAGES: self._message, Dialect.RESPONSES: self._response}
        events = write.get(self.dialect, self._chunks)(fields, deltas, reason, len(prompt), tokens)
        return b"".join(events)

    def _prompt(self, fields):
        given = fields.get("kv_transfer_params", {}).get("prompt_token_ids") or fields.get("prompt")
        usual = [_VOCABULARY.index(token) for token in PROMPT]
        return given if isinstance(given, list) and not self.ignores_ids else usual

    def _generate(self, prompt, fields, abort_after):
        """The deltas, as a kind and a text, the finish reason and the number of tokens."""
        written = [_VOCABULARY[each] for each in prompt[len(PROMPT) :]]
        rest = self.answer[len(written) :]
        if written != self.answer[: len(written)]:
            rest = [b" nonsense", END]
        names = "max_tokens", "max_completion_tokens", "max_output_tokens"
        limit = min([self.most_tokens, *(fields[name] for name in names if name in fields)])
        stops = fields.get("stop") or fields.get("stop_sequences") or []
        held = max(map(len, stops), default=1) - 1
        thinking = b"<think>" in written and b"</think>" not in written
        kind = "reasoning" if thinking and not self.forgets_reasoning else "text"
        decoder = codecs.getincrementaldecoder("utf-8")("replace")
        deltas, text, sent, reason = [], "", 0, None
        for tokens, token in enumerate([*rest, END], 1):
            marks = {b"<think>": "reasoning", b"</think>": "text", b"<call>": "call"}
            if token in marks and self.dialect is not Dialect.COMPLETIONS:
                kind = marks[token]
            elif token != END:
                text += decoder.decode(token)
            found = [text.index(stop) for stop in stops if stop in text]
            if found or (token == END and not fields.get("ignore_eos")):
                text, reason = text[: min(found, default=len(text))], "stop"
            elif tokens in (limit, abort_after):
                reason = "length" if tokens == limit else "abort"
            upto = len(text) if reason else max(len(text) - held, sent)
            deltas.append((kind, text[sent:upto]))
            sent = upto
            if reason:
                return deltas, reason, tokens
        raise AssertionError("the answer did not end")

    def _chunks(self, fields, deltas, reason, prompt_tokens, tokens):
        head = {"id": f"id-{next(_ids)}", "created": next(_ids), "model": self.model}
        options = fields.get("stream_options", {})

        def chunk(choices, tokens):
            usage = {"prompt_tokens": prompt_tokens, "completion_tokens": tokens}
            usage["total_tokens"] = prompt_tokens + tokens
            counted = options.get("continuous_usage_stats") or not choices
            return event(head | {"choices": choices} | ({"usage": usage} if counted else {}))

        if self.dialect is Dialect.CHAT:
            role = {"role": "assistant", "content": ""}
            yield chunk([{"index": 0, "delta": role, "finish_reason": None}], 0)
        for number, (kind, text) in enumerate(deltas, 1):
            delta = {
                "text": {"content": text},
                "reasoning": {"reasoning": text},
                "call": {"tool_calls": [{"index": 0, "function": {"arguments": text}}]},
            }[kind]
            output = {"delta": delta} if self.dialect is Dialect.CHAT else {"text": text}
            last = reason if number == len(deltas) else None
            yield chunk([{"index": 0, **output, "finish_reason": last}], number)
        if options.get("include_usage"):
            yield chunk([], tokens)
        yield DONE

    def _message(self, fields, deltas, reason, prompt_tokens, tokens):
        def named(name, **more):
            return event({"type": name, **more}, name)

        usage = {"input_tokens": prompt_tokens, "output_tokens": 0}
        head = {"id": f"id-{next(_ids)}", "model": self.model, "usage": usage}
        yield named("message_start", message=head)
        for index, (kind, texts) in enumerate(_parts(deltas)):
            block, delta, field = {
                "text": ("text", "text_delta", "text"),
                "reasoning": ("thinking", "thinking_delta", "thinking"),
                "call": ("tool_use", "input_json_delta", "partial_json"),
            }[kind]
            yield named("content_block_start", content_block={"type": block}, index=index)
            for text in texts:
                yield named("content_block_delta", delta={"type": delta, field: text}, index=index)
            if kind == "reasoning":
                signature = {"type": "signature_delta", "signature": "s"}
                yield named("content_block_delta", delta=signature, index=index)
            yield named("content_block_stop", index=index)
        stop_reason = {"stop": "end_turn", "length": "max_tokens"}.get(reason)
        usage["output_tokens"] = tokens
        yield named("message_delta", delta={"stop_reason": stop_reason}, usage=usage)
        yield named("message_stop")

    def _response(self, fields, deltas, reason, prompt_tokens, tokens):
        numbers = count()

        def named(name, **more):
            name = f"response.{name}"
            return event({**more, "sequence_number": next(numbers), "type": name}, name)

        response = {"id": f"id-{next(_ids)}", "created_at": next(_ids), "model": self.model}
        asked = fields.get("max_output_tokens", 1000 - prompt_tokens)
        response["max_output_tokens"] = min(asked, self.most_tokens)
        yield named("created", response=response)
        status = {"stop": "completed", "length": "incomplete"}.get(reason, "cancelled")
        parts, items = list(_parts(deltas)), []
        for index, (kind, texts) in enumerate(parts):
            item_type, name = {
                "text": ("message", "output_text"),
                "reasoning": ("reasoning", "reasoning_text"),
                "call": ("function_call", "function_call_arguments"),
            }[kind]
            item = {"id": f"item-{next(_ids)}", "type": item_type}
            where = {"item_id": item["id"], "output_index": index}
            yield named("output_item.added", item=item, output_index=index)
            yield named("content_part.added", part={"text": ""}, **where)
            for text in texts:
                yield named(f"{name}.delta", delta=text, **where)
            part = {"type": name, "text": "".join(texts)}
            yield named(f"{name}.done", text=part["text"], **where)
            yield named("content_part.done", part=part, **where)
            cut = status == "incomplete" and index == len(parts) - 1
            items.append(item | {"content": [part], "status": status if cut else "completed"})
            yield named("output_item.done", item=items[-1], output_index=index)
        usage = {"input_tokens": prompt_tokens, "output_tokens": tokens}
        usage["total_tokens"] = prompt_tokens + tokens
        response |= {"status": status, "output": items, "usage": usage}
        yield named("incomplete" if status == "incomplete" else "completed", response=response)


def _parts(deltas):
    for kind, group in groupby((each for each in deltas if each[1]), key=lambda each: each[0]):
        yield kind, [text for _, text in group]
