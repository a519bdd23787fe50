"""Says in a sentence what was decided about a request, and why."""

import math

from admission.denial import Denial
from admission.request import Outcome, Ticket

TIMED_OUT = (Outcome.QUEUE_TIMEOUT, Outcome.OVERLOADED)
_REFUSALS = {
    Outcome.QUEUE_FULL: "Shed from a full queue",
    Outcome.QUEUE_TIMEOUT: "Shed",
    Outcome.OVERLOADED: "Shed early, with no chance to start in time",
    Outcome.RATE_LIMITED: "Rate limited",
    Outcome.NO_BACKEND: "Refused, with no backend in service",
    Outcome.UNKNOWN_MODEL: "Refused, as no backend has its model",
    Outcome.NO_ROUTE: "Refused, as no route matches it",
    Outcome.FORBIDDEN: "Refused, as its tenant may not use the route or model",
    Outcome.SHUTTING_DOWN: "Refused during shutdown",
    Outcome.CANCELLED: "Cancelled by the client",
}


def describe(ticket: Ticket) -> str:
    why = f": {describe_denial(ticket.denial)}" if ticket.denial else ""
    waited = f" after {format_time(ticket.queue_s)}" if ticket.queue_s > 0.001 else ""
    lease = ticket.lease
    if lease is None:
        what = _REFUSALS.get(ticket.outcome, "Ended") if ticket.outcome else "Waiting"
        wait_limit = describe_wait_limit(ticket)
        return f"{what}{waited}{why}." + (f" {wait_limit}." if wait_limit else "")

    start = f"Started {'late ' if ticket.late else ''}on {lease.backend.name}"
    if lease.fallback:
        start += f" (its fallback, {lease.backend.pool})"
    elif lease.borrowed:
        start += f" (borrowed from {lease.backend.pool})"
    if ticket.attempts > 1:
        start += f" at attempt {ticket.attempts}"
    if ticket.would:
        fate = "queued" if ticket.would == "queued" else f"shed ({ticket.would})"
        parts = [f"{start} at once, but enforcing would have {fate} it{why}"]
    else:
        parts = [f"{start}{waited}{why}" if waited else f"{start} at once"]
    if ticket.ttft_s is not None:
        predicted = format_time(lease.predicted_ttft_s)
        parts.append(f"first token at {format_time(ticket.ttft_s)}, predicted {predicted}")
    for word, times in (("resumed", ticket.resumes), ("paused", ticket.pauses)):
        if times:
            parts.append(f"{word} {'once' if times == 1 else f'{times} times'}")
    if ticket.outcome is Outcome.COMPLETED:
        parts.append("completed" if ticket.in_target else "completed outside its targets")
    elif ticket.outcome is not None:
        parts.append(f"ended as {ticket.outcome}")
    return "; ".join(parts) + "."


def describe_denial(denial: Denial) -> str:
    return with_figures(denial.reason.sentence, denial)


def with_figures(words: str, denial: Denial) -> str:
    """Fill in a sentence, cause or remedy of the denial's reason."""
    needed, limit = denial.needed, denial.limit
    if denial.reason.in_seconds:
        return words.format(
            needed=format_time(needed), limit=format_time(limit), over=format_time(needed - limit)
        )
    return words.format(needed=needed, limit=limit)


def shortened_wait_s(ticket: Ticket) -> float | None:
    """The wait that its client allowed, if that is less than its route does."""
    if ticket.route is None:
        return None
    limit_s = ticket.route.wait_limit_s(ticket.request.max_wait_s)
    return limit_s if limit_s < ticket.route.queue_timeout_s else None


def describe_wait_limit(ticket: Ticket) -> str:
    """For a request that was shed because it could not wait longer: who set that limit."""
    if ticket.route is None or ticket.outcome not in TIMED_OUT:
        return ""
    routes = f"route's queue_timeout of {format_time(ticket.route.queue_timeout_s)}"
    if (limit_s := shortened_wait_s(ticket)) is None:
        return f"It could wait for the {routes}"
    return (
        f"The client's timeout or x-llm-d-inference-ttl let it wait only {format_time(limit_s)},"
        f" against the {routes}"
    )


def format_time(seconds: float) -> str:
    milliseconds = (seconds * 1e6 + 0.5) // 1 / 1000 if math.isfinite(seconds) else seconds
    return f"{seconds:.1f} s" if milliseconds >= 999.5 else f"{milliseconds:.3g} ms"
