"""What one request takes of one backend: an estimate until it starts, and then a ledger entry."""

import math
from dataclasses import dataclass

from admission.estimators.output_length import OutputLengthModel
from admission.policy import Route
from admission.quota import Quota
from admission.request import Ticket


@dataclass(slots=True, eq=False)
class Ahead:
    """What stood between a request and its first token when it started."""

    steps: float
    prefill_tokens: float
    prefill_s: float


_NOTHING_AHEAD = Ahead(0.0, 0.0, 0.0)


@dataclass(slots=True, eq=False)
class Reservation:
    ticket: Ticket
    route: Route
    quota: Quota | None
    lengths: OutputLengthModel
    sequences: int
    context_tokens: float  # of each sequence, before any output
    max_tokens: float  # of each sequence
    repeated_tokens: float  # in more than one of its sequences, and stored once
    cached_tokens: int
    prefill_tokens: float
    attention_pairs: float
    prefill_s: float
    tpot_s: float | None  # the target that it brings to the backend
    cached_prefix: bool  # its prefix is entered in the backend's index
    has_session_room: bool  # its session is in the backend's working set
    # Written by the ledger.
    reserved_tokens: float  # the KV that it holds if its answer is among the longest
    predicted_s: float = 0.0  # from the grant to the first token, with no margin
    ahead: Ahead = _NOTHING_AHEAD
    granted_at: float = 0.0
    granted_step: float = 0.0  # the backend's step count then
    granted_fixed_s: float = 0.0  # and its `fixed_s`
    adapter: str | None = None
    prefill_from: float = 0.0
    prefill_takes_s: float = 0.0
    first_step: float | None = None  # the backend's step count at its first token
    paused: bool = False
    hidden: bool = False  # the engine's gauges show it running, but its stream shows nothing
    # Written by the prefill backlog.
    unprefilled: float = 1.0  # by the model, from 1 to 0
    unproven_tokens: float = 0.0  # counted in the backlog until its first token
    prefilled_at: float = math.inf  # by the model
    # Written by the KV forecast.
    cell: int = -1  # where its row begins in its cohort's table
