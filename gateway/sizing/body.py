"""A request body that has been sized: what admission may know of it, and the bytes to forward."""

from collections.abc import Callable

from admission.request import Request
from backends.protocol.apis import Api, Dialect
from gateway.sizing.editing import take_apart
from gateway.sizing.estimate import Features
from gateway.sizing.measure import Measure
from gateway.sizing.parsing import encode
from gateway.sizing.prefix import prefix_scope


class Body:
    __slots__ = (
        "_measure",
        "api",
        "features",
        "model",
        "raw",
        "request",
        "response_id_on",
        "served_model",
        "storage",
        "stream",
        "wants_usage",
    )

    def __init__(
        self,
        api: Api,
        raw: bytes,
        measure: Measure,
        request: Request,
        served_model: str,
        features: Features | None,
    ) -> None:
        self.api = api
        self.raw = raw
        self.request = request
        self.model = measure.model
        self.served_model = served_model  # with any alias resolved; empty if none was named
        self.stream = measure.stream
        self.wants_usage = measure.wants_usage  # whether the client expects usage in its answer
        self.features = features  # None if the backend's count cannot calibrate the estimate
        self.storage = measure.storage
        self.response_id_on: Callable[[str], str] | None = None  # makes an id for a named backend
        self._measure = measure

    @property
    def prefix_scope(self) -> int:
        return prefix_scope(self.served_model, self._measure.cache_scope)

    @property
    def batchable(self) -> bool:
        return self._measure.batchable and self.request.sequences == 1

    def forward(
        self,
        model: str | None = None,
        priority: int | None = None,
        include_usage: bool = False,
        stored_on: str | None = None,
        salted: bool = True,
        stream_interval: int | None = None,
    ) -> bytes:
        """The body for the backend: the client's own bytes unless something must change.

        `stored_on` names that backend, if it is one that takes a response's id from its request.
        Unless `salted`, it gets no `cache_salt`, not even the client's.
        """
        measure = self._measure
        edits: dict[str, bytes | None] = {}
        if model is not None and model != self.model:
            if measure.model_field is not None:  # vLLM's forms have none of the other fields
                return measure.model_field.replaced(self.raw, model)
            edits["model"] = encode(model)
        if priority is not None:
            edits["priority"] = encode(priority)
        if stream_interval is not None:
            edits["stream_interval"] = encode(stream_interval)
        if not salted:
            edits["cache_salt"] = None
        elif measure.salt is not None:
            edits["cache_salt"] = encode(measure.salt)
        if stored_on is not None and self.response_id_on is not None:
            edits["request_id"] = encode(self.response_id_on(stored_on))
        add_usage = include_usage and not self.wants_usage and self.api.dialect is not Dialect.OTHER
        if not (edits or add_usage or measure.has_stripped_fields) or not measure.is_json:
            return self.raw
        members = measure.members or take_apart(self.raw)
        if add_usage and members.options_with_usage:
            edits["stream_options"] = members.options_with_usage
        return members.join(self.raw, edits)

    def release(self) -> None:
        """Let go of the bytes once they cannot be sent again, as a stream may last for minutes."""
        self.raw = b""
        self._measure.members = None
