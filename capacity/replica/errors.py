"""vLLM's errors."""

from typing import Any

_TYPES = {
    400: ("BadRequestError", "invalid_request_error"),
    404: ("NotFoundError", "not_found_error"),
    503: ("Service Unavailable", "overloaded_error"),
}


class ApiError(Exception):
    def __init__(self, status: int, message: str, param: str | None = None) -> None:
        super().__init__(message)
        self.status = status
        self.param = param

    def document(self, path: str) -> dict[str, Any]:
        openai_type, anthropic_type = _TYPES[self.status]
        if path.startswith("/v1/messages"):
            return {"type": "error", "error": {"type": anthropic_type, "message": str(self)}}
        error = {"message": str(self), "type": openai_type, "param": self.param}
        return {"error": {**error, "code": self.status}}


def busy() -> ApiError:
    return ApiError(
        503,
        "The engine is currently busy and cannot accept new requests. "
        "Please try again later or on a different instance.",
    )


def too_long(context_tokens: int, prompt_tokens: int) -> ApiError:
    return ApiError(
        400,
        f"This model's maximum context length is {context_tokens} tokens. However, your prompt "
        f"contains at least {prompt_tokens} input tokens, which exceeds this limit even without "
        "any output tokens. Please reduce the length of the input prompt. "
        f"(parameter=input_tokens, value={prompt_tokens})",
        "input_tokens",
    )
