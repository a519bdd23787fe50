"""The paths of the client port. The list is exact, as any other API would escape the ledger."""

from dataclasses import dataclass
from enum import StrEnum


class Dialect(StrEnum):
    """The shape of an API's answers and errors."""

    CHAT = "chat"
    COMPLETIONS = "completions"
    RESPONSES = "responses"
    MESSAGES = "messages"
    OTHER = "other"


class Work(StrEnum):
    """What a call asks of the GPU."""

    GENERATE = "generate"
    EMBED = "embed"
    SCORE = "score"  # reranking too: both run pairs of a query and a document
    NONE = "none"
    UNKNOWN = "unknown"  # a path that the operator listed


@dataclass(frozen=True, slots=True)
class Api:
    path: str
    dialect: Dialect
    work: Work

    @property
    def leased(self) -> bool:
        return self.work is not Work.NONE


# The gateway answers these itself.
HEALTH_PATH = "/health"
READY_PATH = "/ready"
MODELS_PATH = "/v1/models"
OWN_PATHS = (HEALTH_PATH, READY_PATH, MODELS_PATH)

# All are POST.
APIS: dict[str, Api] = {
    api.path: api
    for api in (
        Api("/v1/chat/completions", Dialect.CHAT, Work.GENERATE),
        Api("/v1/completions", Dialect.COMPLETIONS, Work.GENERATE),
        Api("/v1/responses", Dialect.RESPONSES, Work.GENERATE),
        Api("/v1/messages", Dialect.MESSAGES, Work.GENERATE),
        Api("/v1/messages/count_tokens", Dialect.MESSAGES, Work.NONE),
        Api("/v1/embeddings", Dialect.OTHER, Work.EMBED),
        Api("/score", Dialect.OTHER, Work.SCORE),
        Api("/v1/score", Dialect.OTHER, Work.SCORE),
        Api("/rerank", Dialect.OTHER, Work.SCORE),
        Api("/v1/rerank", Dialect.OTHER, Work.SCORE),
        Api("/v2/rerank", Dialect.OTHER, Work.SCORE),
        Api("/tokenize", Dialect.OTHER, Work.NONE),
        Api("/detokenize", Dialect.OTHER, Work.NONE),
    )
}


def listed_api(path: str) -> Api:
    """The API behind a path that the operator listed. It takes a lease, as it may use the GPU."""
    return APIS.get(path) or Api(path, Dialect.OTHER, Work.UNKNOWN)
