"""One client's HTTP/1.1 connection: it parses requests, and gives each in turn a task.

httptools checks the syntax. Here are the limits: on the size of headers and the time to send them,
on idleness, and on clients that stop reading.
"""

import asyncio
import inspect
import math
import time
from collections.abc import Callable, Coroutine
from typing import Any, Protocol, cast
from urllib.parse import unquote

import httptools

from admission.request import Outcome
from backends.http.upstream import Headers
from backends.protocol.apis import Dialect
from backends.protocol.errors import Refusal, error_body
from capacity.units import format_duration
from gateway.config.settings import Settings
from gateway.driver import TIMER_RESOLUTION_S
from gateway.http.connection_limit import Slot
from gateway.http.exchange import CLIENT_LEFT, Exchange
from gateway.http.headers import json_headers

# Closing on unread bytes resets the connection, and the client then loses the refusal that it has
# not read yet. So the rest of a refused upload is discarded, for this long at most.
LINGER_S = 10.0
MAX_PIPELINED = 32  # requests waiting their turn on one connection
MAX_UNTAKEN_BYTES = 64 * 1024  # of a body, before reading pauses; asyncio's own high-water mark


class ConnectionOwner(Protocol):
    """What a connection needs of its server."""

    loop: asyncio.AbstractEventLoop
    settings: Settings
    retiring: bool
    connections: set["ClientConnection"]
    handler: Callable[[Exchange], Coroutine[Any, Any, None]]
    on_refusal: Callable[[Refusal, str | None], Headers]

    def resume_in_turn(self, transport: asyncio.Transport, group: int) -> None: ...


class ClientConnection(asyncio.Protocol):
    __deletable__ = ("_parser",)
    transport: asyncio.Transport

    def __init__(self, server: ConnectionOwner, slot: Slot) -> None:
        self.server = server
        self.slot = slot
        self.address: str | None = None
        self.task: asyncio.Task[None] | None = None  # of the request that is being answered
        self._answering: Exchange | None = None
        self._parsing: Exchange | None = None  # whose body is arriving
        self._pipelined: list[Exchange] = []
        self._unparsed = bytearray()  # behind those. Only reading on shows that the client has left
        self._parser = self._new_parser()
        self._target = b""
        self._headers: Headers = []
        self._in_head = False
        self._framing_bytes = 0  # read since the parser last gave us a head or some body
        self._discarding = False
        self._closing_on_reply = False
        self._reading_paused = False
        self._read_by = math.inf
        self._read_timer: asyncio.TimerHandle | None = None
        self._read_timer_at = math.inf
        self._writing_paused = False
        self._write_timer: asyncio.TimerHandle | None = None

    @property
    def retiring(self) -> bool:
        return self.server.retiring

    @property
    def busy(self) -> bool:
        # TLS does not count the bytes that it has encrypted and not sent, so only the end of the
        # connection shows that its last reply has left.
        if self._closing_on_reply:
            return True
        return bool(self._answering or self._in_head or self.transport.get_write_buffer_size())

    # What the transport tells us.

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)
        self.slot.drop = self.transport.abort
        peer = transport.get_extra_info("peername")
        self.address = peer[0] if peer else None
        self.server.connections.add(self)
        self._limit_reading(self.server.settings.timeouts.header_s)

    def data_received(self, data: bytes) -> None:
        if self._discarding:
            self._pause_reading()
            self.read_more()
            return
        if self._pipelined:
            self._unparsed += data
            if len(self._unparsed) > MAX_UNTAKEN_BYTES:
                self._pause_reading()
            return
        was_in_head = self._in_head
        self._framing_bytes += len(data)
        try:
            while data:
                data = self._parse(data)
        except httptools.HttpParserError as error:
            cause = error.__context__
            invalid = Refusal(Outcome.BAD_REQUEST, "The request is not valid HTTP/1.1.")
            self._refuse(cause if isinstance(cause, Refusal) else invalid)
            return
        if self._framing_bytes > self.server.settings.limits.max_header_bytes:
            self._refuse(self._headers_too_large())
        elif self._parsing and self._parsing.untaken_bytes > MAX_UNTAKEN_BYTES:
            self._pause_reading()
        elif self._in_head and not was_in_head and self._answering is None:
            self._limit_reading(self.server.settings.timeouts.header_s)

    def pause_writing(self) -> None:
        self._writing_paused = True
        self._watch_writing()
        if self._answering:
            self._answering.set_congested(True)

    def resume_writing(self) -> None:
        self._writing_paused = False
        if self._answering:
            self._answering.set_congested(False)

    def eof_received(self) -> None:
        self._on_left()  # as vLLM does, we take a half-close to mean that the client has left
        self._watch_writing()

    def connection_lost(self, exc: Exception | None) -> None:
        self.server.connections.discard(self)
        self.slot.free()
        self._on_left()
        for timer in (self._read_timer, self._write_timer):
            if timer is not None:
                timer.cancel()
        del self._parser  # it refers back to us

    # Parsing. The `on_` methods are the parser's callbacks.

    def _new_parser(self) -> httptools.HttpRequestParser:
        parser = httptools.HttpRequestParser(self)
        # What follows a request that says `connection: close` is ignored, and costs it no answer.
        parser.set_dangerous_leniencies(lenient_data_after_close=True)
        return parser

    def _parse(self, data: bytes) -> bytes:
        """Feed the parser. Returns the bytes to parse again after a declined upgrade."""
        try:
            self._parser.feed_data(data)
        except httptools.HttpParserUpgrade as upgrade:
            # Java's client offers HTTP/2 on every request, and the parser then skips the body.
            # We decline, as a server may, by parsing the request again without the offer.
            method = self._parser.get_method()
            if method == b"CONNECT":
                raise httptools.HttpParserError from None
            version = self._parser.get_http_version().encode()
            lines = [b"%b %b HTTP/%b" % (method, self._target, version)]
            lines += [b"%b: %b" % field for field in self._headers if field[0] != b"upgrade"]
            self._parser = self._new_parser()
            return b"\r\n".join([*lines, b"", data[upgrade.args[0] :]])
        return b""

    def on_message_begin(self) -> None:
        self._in_head = True
        self._target = b""
        self._headers = []

    def on_url(self, part: bytes) -> None:
        self._target += part

    def on_header(self, name: bytes, value: bytes) -> None:
        if self._in_head:  # trailers are dropped
            self._headers.append((name.lower(), value.rstrip(b" \t")))

    def on_headers_complete(self) -> None:
        limit = self.server.settings.limits.max_header_bytes
        if self._framing_bytes > limit:
            fields_bytes = sum(len(name) + len(value) + 4 for name, value in self._headers)
            if len(self._target) + fields_bytes > limit:
                raise self._headers_too_large()
        if self._parser.should_upgrade():
            return
        if len(self._pipelined) >= MAX_PIPELINED:
            raise Refusal(
                Outcome.BAD_REQUEST, "Too many requests were sent ahead of their replies."
            )
        self._in_head = False
        self._framing_bytes = 0
        self._read_by = math.inf
        self._parsing = exchange = self._new_client()
        if self._answering is None:
            self._start(exchange)
        else:
            self._pipelined.append(exchange)

    def _new_client(self) -> Exchange:
        parser = self._parser
        path, _, query = self._target.partition(b"?")
        if not path.startswith(b"/"):  # a whole URL, as a client writes it to a forward proxy
            path = httptools.parse_url(path).path
        method = parser.get_method().decode()
        exchange = Exchange(self, method, unquote(path.decode("ascii")), query, self._headers)
        exchange.is_http_1_0 = parser.get_http_version() == "1.0"
        exchange.keep_alive = parser.should_keep_alive() and not exchange.is_http_1_0
        return exchange

    def on_body(self, part: bytes) -> None:
        self._framing_bytes = 0
        if self._parsing is not None:
            self._parsing.add_body(part)

    def on_message_complete(self) -> None:
        if self._parsing is not None:
            self._parsing.end_body()
            self._parsing = None

    def _headers_too_large(self) -> Refusal:
        limit = self.server.settings.limits.max_header_bytes
        return Refusal(Outcome.TOO_LARGE, f"The request's headers exceed {limit} bytes.", 431)

    # One request after another.

    def _start(self, exchange: Exchange) -> None:
        if self._writing_paused:
            self._close()  # replies to a client that asks and does not read must not pile up
            return
        self._answering = exchange
        self.slot.set_busy()
        self.task = self.server.loop.create_task(self.server.handler(exchange))

    def finish(self, exchange: Exchange) -> None:
        """Go on to the next request, now that this one's reply has been written."""
        self._answering = self.task = None
        self.slot.set_idle()
        if exchange.more_body:
            self._linger()
        elif not exchange.keep_alive or self.transport.is_closing():
            self._closing_on_reply = True
            self._close()
        elif self._pipelined:
            self._start(self._pipelined.pop(0))
            if not self._pipelined:
                self.read_more()
                unparsed, self._unparsed = self._unparsed, bytearray()
                if unparsed and not self._discarding:
                    self.data_received(bytes(unparsed))
        else:
            timeouts = self.server.settings.timeouts
            self._limit_reading(timeouts.header_s if self._in_head else timeouts.idle_s)

    def _refuse(self, refusal: Refusal) -> None:
        """Reply to a malformed, oversized or slow request, and close the connection."""
        mid_reply = self._answering is not None and self._answering.status != 0
        self._abandon()
        if mid_reply or self.transport.is_closing():
            self.transport.abort()
            return
        headers = json_headers() + self.server.on_refusal(refusal, self.address)
        unparsed = Exchange(self, "", "", b"", [])
        unparsed.reply(refusal.status, headers, error_body(Dialect.OTHER, refusal))

    def _on_left(self) -> None:
        # With TLS, a request and its close can come in one read. A task that is cancelled before
        # its first step runs none of its code, so it cannot record itself.
        coroutine = self.task.get_coro() if self.task else None
        if inspect.iscoroutine(coroutine) and (
            inspect.getcoroutinestate(coroutine) == inspect.CORO_CREATED
        ):
            left = Refusal(Outcome.CANCELLED, "The client left at once.", CLIENT_LEFT)
            self.server.on_refusal(left, self.address)
        self._abandon()

    def _abandon(self) -> None:
        if self._answering is not None and self.task is not None:
            self._answering.gone = True
            self.task.cancel()
        self._answering = self._parsing = self.task = None
        self._pipelined.clear()
        self._unparsed.clear()
        self.slot.set_idle()

    def _linger(self) -> None:
        self._discarding = True
        self._in_head = False
        self._parsing = None
        self.read_more()
        if self.transport.can_write_eof():
            self.transport.write_eof()
        self._limit_reading(LINGER_S)

    def _close(self) -> None:
        self._discarding = True
        self._watch_writing()
        self.transport.close()

    # Clients that send too much, or too slowly.

    def _pause_reading(self) -> None:
        self._reading_paused = True
        self.transport.pause_reading()

    def read_more(self) -> None:
        if self._reading_paused:
            self._reading_paused = False
            self.server.resume_in_turn(self.transport, self.slot.group)

    def _limit_reading(self, timeout_s: float) -> None:
        """Set the read deadline. An earlier timer is reused, so most requests create none."""
        self._read_by = time.monotonic() + timeout_s
        if self._read_by < self._read_timer_at:
            if self._read_timer is not None:
                self._read_timer.cancel()
            self._read_timer_at = self._read_by
            delay_s = timeout_s + TIMER_RESOLUTION_S
            self._read_timer = self.server.loop.call_later(delay_s, self._on_read_timer)

    def _on_read_timer(self) -> None:
        self._read_timer, self._read_timer_at = None, math.inf
        left_s = self._read_by - time.monotonic()
        if left_s > 0:
            self._limit_reading(left_s)
        elif self._in_head:
            limit = format_duration(self.server.settings.timeouts.header_s)
            message = f"The request's headers did not arrive within {limit}."
            self._refuse(Refusal(Outcome.BAD_REQUEST, message, 408))
        else:
            self._close()

    # Clients that stop reading.

    def _watch_writing(self) -> None:
        """Drop the client unless it takes some of what is waiting for it in time."""
        if self._write_timer is not None:
            self._write_timer.cancel()
        if unsent := self.transport.get_write_buffer_size():
            timeout_s = self.server.settings.timeouts.stalled_client_s
            self._write_timer = self.server.loop.call_later(timeout_s, self._on_write_timer, unsent)

    def _on_write_timer(self, unsent_before: int) -> None:
        if not (self._writing_paused or self.transport.is_closing()):
            return
        if self.transport.get_write_buffer_size() < unsent_before:
            self._watch_writing()
            return
        if self._answering is not None:
            self._answering.stalled = True
        self.transport.abort()
