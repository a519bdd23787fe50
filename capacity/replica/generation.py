"""One generation request, from its body to its last byte."""

from collections.abc import Callable
from functools import partial

from capacity.replica import bodies
from capacity.replica.bodies import RequestFields
from capacity.replica.driver import Driver
from capacity.replica.errors import ApiError
from capacity.replica.formats import (
    DONE,
    Choice,
    Format,
    MessagesFormat,
    OpenAiFormat,
    ResponsesFormat,
    SimulatedAnswer,
    data_event,
)
from capacity.replica.http import ReplicaExchange
from capacity.replica.lengths import answered_tokens, output_tokens_for
from capacity.replica.tokens import VOCABULARY_SIZE, WORDS, Token

DEFAULT_COMPLETION_TOKENS = 16  # OpenAI's, for /v1/completions only

FORMATS: dict[str, Callable[[SimulatedAnswer], Format]] = {
    "/v1/chat/completions": partial(OpenAiFormat, chat=True),
    "/v1/completions": partial(OpenAiFormat, chat=False),
    "/v1/messages": MessagesFormat,
    "/v1/responses": ResponsesFormat,
}


def generate(exchange: ReplicaExchange, body: RequestFields, driver: Driver) -> None:
    settings = driver.settings
    copies, seed = body.n or 1, body.seed
    if exchange.path == "/v1/completions":
        prompts = bodies.plain_prompts(body.prompt)
        limit: int | None = body.max_tokens or DEFAULT_COMPLETION_TOKENS
    elif exchange.path == "/v1/responses":
        prompts, limit, copies = [bodies.responses_prompt(body)], body.max_output_tokens, 1
    elif exchange.path == "/v1/messages":
        prompts, limit, copies, seed = [bodies.chat_prompt(body)], body.max_tokens, 1, None
    else:
        prompts, limit = [bodies.chat_prompt(body)], body.max_completion_tokens or body.max_tokens
    given = body.kv_transfer_params and body.kv_transfer_params.prompt_token_ids
    if given and exchange.path != "/v1/completions":
        prompts = [list(given)]
    driver.check(prompts, copies)

    if error := _unknown_token(prompts):
        if not body.stream:
            raise error
        # vLLM finds this out after it has sent the headers.
        exchange.start_stream()
        exchange.send(data_event(error.document(exchange.path)) + DONE)
        exchange.end_stream()
        return

    def max_tokens(prompt: list[Token]) -> int:
        room = driver.context_tokens - len(prompt)
        return max(1, min(limit or room, room))

    prompts = [driver.vocabulary.known(prompt) for prompt in prompts]
    sequences = [prompt for prompt in prompts for _ in range(copies)]
    choices = [
        Choice(index, len(prompt), answered_tokens(prompt, WORDS))
        for index, prompt in enumerate(sequences)
    ]
    answer = SimulatedAnswer(
        body, settings.model, sum(map(len, prompts)), max_tokens(prompts[0]), choices
    )
    answer.reports_cached = settings.prompt_tokens_details
    if body.return_token_ids or body.enable_response_messages:
        answer.prompt_ids = driver.vocabulary.encode(prompts[0])
    asked = body.stream_interval if exchange.path.endswith("/completions") else None
    writer = _Writer(exchange, answer, max(asked or 1, settings.stream_interval))
    natural = None if body.ignore_eos else output_tokens_for(seed)
    running = []
    for choice, prompt in zip(choices, sequences, strict=True):
        length, reason = max_tokens(prompt), "length"
        left = natural and natural + choice.index % copies - choice.answered_tokens
        if left and 0 < left <= length:
            length, reason = left, "stop"
        running.append(driver.add(prompt, body.cache_salt, length, reason, choice, writer.advance))
    exchange.on_disconnect = partial(driver.abort, running)


def _unknown_token(prompts: list[list[Token]]) -> ApiError | None:
    for prompt in prompts:
        if all(isinstance(token, int) for token in prompt):
            largest = int(max(prompt))
            if largest >= VOCABULARY_SIZE:
                return ApiError(400, f"Token id {largest} is out of vocabulary")
    return None


class _Writer:
    def __init__(
        self, exchange: ReplicaExchange, answer: SimulatedAnswer, stream_interval: int
    ) -> None:
        self._exchange = exchange
        self._format = FORMATS[exchange.path](answer)
        self._streams = answer.body.stream
        self._stream_interval = stream_interval
        self._unfinished = len(answer.choices)
        if self._streams:
            exchange.start_stream()
            exchange.send(self._format.opening())

    def advance(self, choice: Choice) -> None:
        """Called for each token of a choice, and when it is aborted."""
        if self._streams and self._is_due(choice):
            self._exchange.send(self._format.delta(choice))
            choice.sent_tokens = choice.output_tokens
        if choice.finish_reason:
            self._unfinished -= 1
            if self._unfinished == 0:
                self._finish()

    def _is_due(self, choice: Choice) -> bool:
        if choice.finish_reason or choice.sent_tokens == 0:
            return True
        # Like vLLM, merge tokens into one event while the client is not reading.
        enough = choice.output_tokens - choice.sent_tokens >= self._stream_interval
        return enough and not self._exchange.connection.congested

    def _finish(self) -> None:
        if self._streams:
            self._exchange.send(self._format.closing())
            self._exchange.end_stream()
        else:
            self._exchange.reply_json(self._format.whole())
