"""A request's life: a `Request` gets a `Ticket`, may hold a `Lease`, and ends in one `Outcome`."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from enum import Enum, StrEnum, auto
from typing import Any, NamedTuple, Protocol

from admission.backend import Backend
from admission.denial import Denial
from admission.policy import NO_TARGETS, Route, Slo

# A route that sheds new requests at once must still give an answer that has begun time to go on.
# In a full pool that is until others end.
_LEAST_WAIT_TO_GO_ON_S = 120.0


class Outcome(StrEnum):
    # How a lease ends.
    COMPLETED = "completed"
    REJECTED = "rejected"  # the backend judged the request bad (4xx)
    CANCELLED = "cancelled"  # the client left, waiting or running
    CLIENT_STALLED = "client_stalled"  # the client stopped reading
    BACKEND_FAILED = "backend_failed"
    BACKEND_TIMEOUT = "backend_timeout"
    # Sheds: the fleet or the tenant is busy, and a later try may succeed.
    QUEUE_FULL = "queue_full"
    QUEUE_TIMEOUT = "queue_timeout"
    OVERLOADED = "overloaded"
    RATE_LIMITED = "rate_limited"
    # Other refusals.
    NO_BACKEND = "no_backend"
    SHUTTING_DOWN = "shutting_down"
    UNKNOWN_MODEL = "unknown_model"
    NO_ROUTE = "no_route"
    FORBIDDEN = "forbidden"
    UNAUTHORIZED = "unauthorized"
    BAD_REQUEST = "bad_request"
    TOO_LARGE = "too_large"


SHEDS = frozenset(
    {Outcome.QUEUE_FULL, Outcome.QUEUE_TIMEOUT, Outcome.OVERLOADED, Outcome.RATE_LIMITED}
)


class State(Enum):
    WAITING = auto()
    LEASED = auto()  # sent to a backend
    STREAMING = auto()  # and its first token has come
    ENDED = auto()


class Event(Enum):
    GRANT = auto()
    FIRST_TOKEN = auto()
    RETRY = auto()
    END = auto()


# Every way in which a ticket's state can change.
TRANSITIONS: Mapping[State, Mapping[Event, State]] = {
    State.WAITING: {
        Event.GRANT: State.LEASED,
        Event.END: State.ENDED,
    },
    State.LEASED: {
        Event.FIRST_TOKEN: State.STREAMING,
        Event.RETRY: State.WAITING,
        Event.END: State.ENDED,
    },
    State.STREAMING: {
        Event.RETRY: State.WAITING,
        Event.END: State.ENDED,
    },
    State.ENDED: {},
}


class Usage(NamedTuple):
    """What an answer turned out to cost. Token counts are the backend's own, where it gave any."""

    events: int = 0  # stream events that carried output
    prompt_tokens: int | None = None
    output_tokens: int | None = None  # over all its sequences
    cached_tokens: int | None = None  # the part of the prompt that it did not have to compute


class Charge(NamedTuple):
    """What a request that has ended is charged for. One that got no answer is charged nothing."""

    prompt_tokens: int = 0
    cached_tokens: int | None = None  # of the prompt's. Never estimated: None if no backend said
    output_tokens: int = 0
    gpu_s: float = 0.0  # its part of the backend's busy time, by the latency model
    estimated: bool = False  # the backend did not count the prompt, or the output


@dataclass(slots=True)
class Request:
    """All that admission may know of a request. It never holds text."""

    prompt_tokens: int  # estimated, and summed over a list of prompts
    prompts: int = 1
    sequences: int = 1  # prompts x n
    max_tokens: int | None = None  # per sequence; 0 when nothing is generated, None when unlimited
    min_tokens: int = 0  # per sequence
    ignore_eos: bool = False
    streaming: bool = True
    model: str | None = None  # as the client named it
    path: str = "/v1/chat/completions"
    body_bytes: int = 0
    # A hash for each whole block of the prompt. Each covers all before it, the model and salt.
    prefix: tuple[int, ...] = ()
    prefix_tokens: int = 0  # the part of the prompt that those blocks cover
    session: int | None = None  # a hash of the name that its client gave its session
    conversation: int | None = None  # a hash that is the same in all of a conversation's turns
    backend: str | None = None  # the only one that can serve it, which stores what it continues
    tenant: str | None = None
    headers: Mapping[str, str] = field(default_factory=dict)  # lower-case; only for matching
    max_wait_s: float | None = None  # a client can only shorten its route's queue timeout
    # These three come from a trusted edge alone.
    objective: str | None = None
    fairness_id: str | None = None  # shares GPU time as if it were a tenant
    slo: Slo | None = None  # overrides the route's targets, one by one

    @property
    def context_tokens(self) -> int:
        """The context that one of its sequences needs, if it writes all that it asked for."""
        return self.prompt_tokens // (self.prompts or 1) + (self.max_tokens or 1)


@dataclass(slots=True, eq=False)
class Lease:
    """A request's right to one backend, from dispatch until its last byte."""

    backend: Backend
    granted_at: float
    borrowed: bool
    cached_tokens: int  # the prefix that is probably in the backend's cache
    cost_s: float  # the GPU time charged to the route and the tenant
    predicted_ttft_s: float  # from arrival, like `Ticket.ttft_s`
    fallback: bool = False  # the backend is in one of its route's fallback pools


class Pausable(Protocol):
    """The caller's side of a request that admission may pause. It must not call the controller."""

    def stays_pausable(self, backend: Backend) -> bool:
        """Whether it could be paused there to its end, and not only before its first token."""

    def pause(self) -> int | None:
        """Stop it on its backend, and return the tokens that its client has. None if it can't."""


@dataclass(slots=True, eq=False)
class Ticket:
    """One request's place in admission, and the record of what was decided about it.

    Outside admission it is only read. The lease stays readable after the end.
    """

    request: Request
    arrived_at: float
    owner: Any = None  # the caller's own handle, which admission never touches
    work: Pausable | None = None
    state: State = State.WAITING
    model: str | None = None  # with any alias resolved; with a lease, the model that answers
    route: Route | None = None
    pool: str | None = None  # where it waits, which a borrowed lease differs from
    slo: Slo = NO_TARGETS
    deadline: float = 0.0  # when it is shed if still waiting
    late: bool = False  # it could no longer make its TTFT target when it left the queue
    out_of_reach: bool = False  # it would miss that target even on an idle backend
    lease: Lease | None = None
    attempts: int = 0  # leases granted
    resumes: int = 0  # times that its answer went on elsewhere, after a fault or a drain
    pauses: int = 0  # times that it gave its room to the pool's own traffic
    carried_tokens: int = 0  # that its client has from earlier leases. They are now prompt
    first_queue_s: float | None = None  # once its answer has been interrupted
    denial: Denial | None = None  # the last gate that held it back
    would: str | None = None  # in observe mode: "queued", or the shed it was spared
    first_token_at: float | None = None  # streams only
    outcome: Outcome | None = None
    ended_at: float | None = None
    output_tokens: int = 0  # at the end: from usage, or else estimated from events
    charge: Charge = Charge()  # noqa: RUF009 (a tuple)
    retry_after_s: float | None = None  # for sheds

    def grant(self, lease: Lease, model: str | None) -> None:
        self.state = TRANSITIONS[self.state][Event.GRANT]
        self.lease, self.model = lease, model
        self.attempts += 1

    def see_first_token(self, now: float) -> None:
        self.state = TRANSITIONS[self.state][Event.FIRST_TOKEN]
        if self.first_token_at is None:
            self.first_token_at = now

    def retry(self, now: float) -> None:
        """The time spent on the failed backend does not count against its queue timeout."""
        self.state = TRANSITIONS[self.state][Event.RETRY]
        assert self.lease is not None
        self.deadline += now - self.lease.granted_at
        if (max_wait_s := self.request.max_wait_s) is not None:  # but its client's clock ran on
            self.deadline = min(self.deadline, max(self.arrived_at + max_wait_s, now))
        self.lease = self.first_token_at = None

    def interrupt(self, delivered_tokens: int, now: float, *, paused: bool) -> None:
        """It waits again, ahead of new requests, and its first token is no longer a target."""
        assert self.route is not None
        if delivered_tokens:
            self.state = TRANSITIONS[self.state][Event.RETRY]
            self.first_queue_s, self.lease = self.queue_s, None
            self.carried_tokens = self.output_tokens = delivered_tokens
            self.deadline = now + max(self.route.queue_timeout_s, _LEAST_WAIT_TO_GO_ON_S)
        else:
            self.retry(now)
        self.pauses += paused
        self.resumes += not paused
        self.slo = replace(self.slo, ttft_s=None)

    def end(self, outcome: Outcome, now: float) -> None:
        self.state = TRANSITIONS[self.state][Event.END]
        self.outcome, self.ended_at = outcome, now
        if self.interrupted and self.route is not None:
            self.take_route(self.route)  # it is judged by all of its targets

    def take_route(self, route: Route) -> None:
        """After a retry, a new route does not bring its deadline forward."""
        request = self.request
        self.route = route
        self.slo = route.slo if request.slo is None else route.slo.overridden(request.slo)
        if self.interrupted and self.outcome is None:
            self.slo = replace(self.slo, ttft_s=None)
        deadline = self.arrived_at + route.wait_limit_s(request.max_wait_s)
        self.deadline = max(self.deadline, deadline) if self.attempts else deadline

    def move_to(self, pool: str) -> None:
        self.pool = pool

    def extend_deadline(self, to: float) -> None:
        self.deadline = to

    def set_late(self, late: bool) -> None:
        self.late = late

    def set_out_of_reach(self, out_of_reach: bool) -> None:
        self.out_of_reach = out_of_reach

    def held_by(self, denial: Denial | None) -> None:
        self.denial = denial

    @property
    def waiting(self) -> bool:
        return self.state is State.WAITING

    @property
    def running(self) -> bool:
        return self.state is State.LEASED or self.state is State.STREAMING

    @property
    def interrupted(self) -> bool:
        return bool(self.resumes or self.pauses)

    @property
    def queue_s(self) -> float:
        if self.first_queue_s is not None:
            return self.first_queue_s
        left_at = self.lease.granted_at if self.lease else self.ended_at
        return 0.0 if left_at is None else left_at - self.arrived_at

    @property
    def ttft_s(self) -> float | None:
        return None if self.first_token_at is None else self.first_token_at - self.arrived_at

    @property
    def tpot_s(self) -> float | None:
        gaps = self.output_tokens / self.request.sequences - 1
        if self.first_token_at is None or self.ended_at is None or gaps < 1:
            return None
        return (self.ended_at - self.first_token_at) / gaps

    @property
    def in_target(self) -> bool:
        """Whether it completed within its targets. One that did not stream is judged end to end."""
        if self.outcome is not Outcome.COMPLETED or self.ended_at is None:
            return False
        output_tokens = self.output_tokens / self.request.sequences
        return self.slo.is_met(self.ttft_s, self.ended_at - self.arrived_at, output_tokens)
