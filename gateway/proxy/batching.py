"""Asks vLLM for several tokens in each event of a stream, and counts such a stream's tokens."""

import time

from admission.request import Ticket, Usage
from admission.stream_interval import IntervalControl, StreamInterval
from backends.protocol.sse import StreamReader
from gateway.proxy.services import Services
from gateway.sizing.body import Body


def interval_for(services: Services, ticket: Ticket, body: Body) -> StreamInterval | None:
    assert ticket.lease is not None
    if not (body.batchable and services.fleet.takes_stream_interval(ticket.lease.backend)):
        return None
    settings = services.settings
    timeout_s = min(settings.timeouts.token_gap_s, settings.health.stall_timeout_s)
    return services.controller.stream_interval(ticket, timeout_s, time.monotonic())


class BatchedEvents:
    """Counts a stream in the events that it would have had, which is what admission goes by.

    vLLM sends the first token alone, and the last event with whatever is left.
    """

    __slots__ = ("_control", "_counted", "_interval", "_reader", "_saved")

    def __init__(
        self, interval: StreamInterval, reader: StreamReader, control: IntervalControl
    ) -> None:
        self._interval = interval
        self._reader = reader
        self._control = control
        self._counted = self._saved = 0

    def take(self) -> int:
        """Those since the last call. The first token's is not one of them."""
        later = self._reader.output_events - 1
        if later < 1:
            return 0
        total = self._total(later)
        new, self._counted = total - self._counted, total
        self._control.events_saved_total += total - later - self._saved
        self._saved = total - later
        return new

    @property
    def usage(self) -> Usage:
        usage = self._reader.usage
        return (
            usage._replace(events=1 + self._total(usage.events - 1)) if usage.events > 1 else usage
        )

    def _total(self, later: int) -> int:
        tokens, weight = self._interval
        most = later * weight
        if not self._reader.finished:
            return most
        reported = (self._reader.usage.output_tokens or 0) * weight // tokens - 1
        return max(min(reported, most), most - weight + 1, self._counted)
