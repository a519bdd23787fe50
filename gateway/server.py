"""Both ports' HTTP servers. Everything that touches uvicorn's internals is here.

uvicorn parses requests and keeps connections alive. The admin port gets its ASGI as it is. On the
client port a request is handed over as a `Client`, which writes straight to the transport, since
an awaited ASGI message for each token costs a quarter more CPU. The subclass also adds the limits
that uvicorn lacks: on the size of headers, on the time to send them, and on stalled readers.
"""

import asyncio
from collections.abc import Callable, Coroutine
from typing import Any

import httptools
import uvicorn
from starlette.types import ASGIApp
from uvicorn.protocols.http.httptools_impl import (
    STATUS_LINE,
    HttpToolsProtocol,
    RequestResponseCycle,
)
from uvicorn.server import ServerState

from admission.request import Outcome
from backends.apis import Dialect
from backends.errors import Refusal, error_body
from backends.upstream import Headers
from gateway.config.settings import Settings
from gateway.headers import json_headers
from gateway.listener import CLIENT_SOCKET_COPIES, Listener

# Closing on unread bytes resets the connection, and the client then loses the refusal that it has
# not read yet. So the rest of a refused upload is discarded, for this long at most.
LINGER_S = 10.0
# Between reads of it. libuv would read up to 8 MB from each socket in one turn, stalling streams.
DISCARD_PAUSE_S = 0.002
MAX_PIPELINED = 32  # requests waiting their turn on one connection
DRAIN_POLL_S = 0.02
LAST_WORDS_S = 1.0  # for the errors of requests that are cut off at shutdown to leave
ADMIN_HANDSHAKE_TIMEOUT_S = 10.0

Handler = Callable[["Client"], Coroutine[Any, Any, None]]


class Client:
    """One request and the way back. Its task is cancelled the moment the client leaves."""

    __slots__ = (
        "_chunked",
        "_connection",
        "_cycle",
        "_transport",
        "address",
        "gone",
        "headers",
        "method",
        "on_backpressure",
        "path",
        "query",
        "stalled",
        "status",
    )

    def __init__(self, connection: "_ClientConnection", cycle: RequestResponseCycle) -> None:
        scope = cycle.scope
        self.method = scope["method"]
        self.path = scope["path"]
        self.query = scope["query_string"]
        self.headers: Headers = list(scope["headers"])
        self.address = connection.client[0] if connection.client else None
        self.status = 0  # until the head of the reply has been sent
        self.gone = False
        self.stalled = False  # it is gone because it stopped reading
        self.on_backpressure: Callable[[bool], None] | None = None
        self._connection = connection
        self._cycle = cycle
        self._transport = cycle.transport
        self._chunked = False

    @property
    def more_body(self) -> bool:
        return self._cycle.more_body

    @property
    def replied(self) -> bool:
        return self._cycle.response_complete

    def take_body(self) -> bytes:
        """What has arrived of the body since the last call."""
        cycle = self._cycle
        body, cycle.body = bytes(cycle.body), bytearray()
        # Reading must go on even after the last byte, as that is how we see a client leave.
        if not self._connection.pipeline or cycle.more_body:
            cycle.flow.resume_reading()
        return body

    async def wait_for_body(self) -> None:
        cycle = self._cycle
        if cycle.waiting_for_100_continue:
            cycle.waiting_for_100_continue = False
            self._send(b"HTTP/1.1 100 Continue\r\n\r\n")
        cycle.message_event.clear()
        await cycle.message_event.wait()

    def reply(self, status: int, headers: Headers, body: bytes) -> None:
        framing = b"" if status == 204 else b"content-length: %d\r\n" % len(body)
        head = self._head(status, headers, framing)
        self._send(head if self.method == "HEAD" else head + body)
        self._complete()

    def begin(self, status: int, headers: Headers, data: bytes) -> None:
        """Start a reply of unknown length."""
        self._chunked = self._cycle.scope["http_version"] != "1.0"
        framing = b"transfer-encoding: chunked\r\n" if self._chunked else b""
        self._send(self._head(status, headers, framing) + self._frame(data))

    def write(self, data: bytes) -> None:
        """The token path. `data` must not be empty."""
        if not self.gone:
            self._transport.write(b"%x\r\n%b\r\n" % (len(data), data) if self._chunked else data)

    def end(self, data: bytes) -> None:
        self._send(self._frame(data) + b"0\r\n\r\n" if self._chunked else data)
        self._complete()

    def cut(self) -> None:
        """Break the connection, so that half a reply cannot pass for a whole one."""
        self._cycle.response_complete = self.gone = True
        self._transport.abort()

    def _head(self, status: int, headers: Headers, framing: bytes) -> bytes:
        cycle = self._cycle
        self.status = status
        cycle.response_started = True
        if cycle.more_body or self._connection.owner.retiring:
            cycle.keep_alive = False
        lines = [STATUS_LINE.get(status) or b"HTTP/1.1 %d \r\n" % status]
        for name, value in headers:
            lines += (name, b": ", value, b"\r\n")
        lines += (framing, b"\r\n" if cycle.keep_alive else b"connection: close\r\n\r\n")
        return b"".join(lines)

    def _frame(self, data: bytes) -> bytes:
        return b"%x\r\n%b\r\n" % (len(data), data) if self._chunked and data else data

    def _send(self, data: bytes) -> None:
        if not self.gone:
            self._transport.write(data)

    def _complete(self) -> None:
        self._cycle.response_complete = True
        self.on_backpressure = None
        if not self.gone:
            self._connection.finish(self._cycle)


class _ClientConnection(HttpToolsProtocol):
    def __init__(self, server: "ClientServer") -> None:
        super().__init__(server.config, server.state, {})
        self.owner = server
        self._active: tuple[Client, asyncio.Task[None]] | None = None
        self._in_head = False
        self._framing_bytes = 0  # read since the parser last gave us a head or some body
        self._discarding = False
        self._read_timer: asyncio.TimerHandle | None = None
        self._write_timer: asyncio.TimerHandle | None = None

    @property
    def busy(self) -> bool:
        return bool(self._active or self._in_head or self.transport.get_write_buffer_size())

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._limit_reading(self.owner.settings.timeouts.header_s)

    def data_received(self, data: bytes) -> None:
        if self._discarding:
            self.flow.pause_reading()
            self.loop.call_later(DISCARD_PAUSE_S, self._discard_more)
            return
        self._framing_bytes += len(data)
        try:
            while data:
                data = self._parse(data)
        except httptools.HttpParserError as error:
            cause = error.__context__
            invalid = Refusal(Outcome.BAD_REQUEST, "The request is not valid HTTP/1.1.")
            self._refuse(cause if isinstance(cause, Refusal) else invalid)
            return
        if self._framing_bytes > self.owner.settings.limits.max_header_bytes:
            self._refuse(self._headers_too_large())
        elif self._in_head and self._read_timer is None and self._active is None:
            self._limit_reading(self.owner.settings.timeouts.header_s)

    def _parse(self, data: bytes) -> bytes:
        """Return what has to be parsed again."""
        try:
            self.parser.feed_data(data)
        except httptools.HttpParserUpgrade as upgrade:
            # Java's client offers HTTP/2 on every request, and the parser then skips the body.
            # We decline, as a server may, by parsing the request again without the offer.
            method = self.parser.get_method()
            if method == b"CONNECT":
                raise httptools.HttpParserError from None
            version = self.parser.get_http_version().encode()
            lines = [b"%b %b HTTP/%b" % (method, self.url, version)]
            lines += [b"%b: %b" % field for field in self.headers if field[0] != b"upgrade"]
            self.parser = httptools.HttpRequestParser(self)
            return b"\r\n".join([*lines, b"", data[upgrade.args[0] :]])
        return b""

    def _should_upgrade(self) -> bool:
        return True  # makes uvicorn leave such a request alone

    def on_message_begin(self) -> None:
        super().on_message_begin()
        self._in_head = True

    def on_headers_complete(self) -> None:
        limit = self.owner.settings.limits.max_header_bytes
        if self._framing_bytes > limit:
            size = len(self.url) + sum(len(name) + len(value) + 4 for name, value in self.headers)
            if size > limit:
                raise self._headers_too_large()
        if self.parser.should_upgrade():
            return
        if len(self.pipeline) >= MAX_PIPELINED:
            raise Refusal(
                Outcome.BAD_REQUEST, "Too many requests were sent ahead of their replies."
            )
        self._in_head = False
        self._framing_bytes = 0
        self._unset_keepalive_if_required()
        self._limit_reading(None)
        super().on_headers_complete()
        self.headers = []  # trailers land here, and are dropped

    def on_body(self, body: bytes) -> None:
        self._framing_bytes = 0
        super().on_body(body)

    def _start_asgi_task(self, cycle: RequestResponseCycle, app: object) -> None:
        if self.flow.write_paused:
            self._close()  # replies to a client that asks and does not read must not pile up
            return
        client = Client(self, cycle)
        task = self.loop.create_task(self.owner.handler(client))
        self._active = (client, task)
        self.tasks.add(task)
        task.add_done_callback(self.tasks.discard)

    def finish(self, cycle: RequestResponseCycle) -> None:
        self._active = None
        if cycle.more_body:
            self._linger()
        elif cycle.keep_alive:
            self.timeout_keep_alive = self.owner.settings.timeouts.idle_s  # type: ignore[assignment]
            self.on_response_complete()
        else:
            self._close()

    def pause_writing(self) -> None:
        super().pause_writing()
        self._watch_writing()
        if self._active and self._active[0].on_backpressure:
            self._active[0].on_backpressure(True)

    def resume_writing(self) -> None:
        super().resume_writing()
        if self._active and self._active[0].on_backpressure:
            self._active[0].on_backpressure(False)

    def eof_received(self) -> None:
        self._abandon()  # as vLLM does, we take a half-close to mean that the client has left
        self._watch_writing()

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        self._abandon()
        self._unset_keepalive_if_required()
        self._limit_reading(None)
        if self._write_timer is not None:
            self._write_timer.cancel()
        self.pipeline.clear()
        self.cycle = None  # type: ignore[assignment]  # it refers back to us

    def timeout_keep_alive_handler(self) -> None:
        self._close()

    def _abandon(self) -> None:
        if self._active is not None:
            (client, task), self._active = self._active, None
            client.gone = True
            task.cancel()

    def _headers_too_large(self) -> Refusal:
        limit = self.owner.settings.limits.max_header_bytes
        return Refusal(Outcome.TOO_LARGE, f"The request's headers exceed {limit} bytes.", 431)

    def _refuse(self, refusal: Refusal) -> None:
        """Answer what never became a request, or broke in the middle."""
        mid_reply = self._active is not None and self._active[0].status != 0
        self._abandon()
        if mid_reply or self.transport.is_closing():
            self.transport.abort()
            return
        body = error_body(Dialect.OTHER, refusal)
        headers = json_headers() + self.owner.on_refusal(refusal, self.client and self.client[0])
        headers += [(b"content-length", b"%d" % len(body)), (b"connection", b"close")]
        head = STATUS_LINE[refusal.status] + b"".join(b"%b: %b\r\n" % field for field in headers)
        self.transport.write(head + b"\r\n" + body)
        self._linger()

    def _linger(self) -> None:
        self._discarding = True
        self._in_head = False
        self.flow.resume_reading()
        if self.transport.can_write_eof():
            self.transport.write_eof()
        self._limit_reading(LINGER_S)

    def _discard_more(self) -> None:
        if not self.transport.is_closing():
            self.flow.resume_reading()

    def _close(self) -> None:
        self._discarding = True
        self._watch_writing()
        self.transport.close()

    def _limit_reading(self, timeout_s: float | None) -> None:
        if self._read_timer is not None:
            self._read_timer.cancel()
            self._read_timer = None
        if timeout_s is not None:
            self._read_timer = self.loop.call_later(timeout_s, self._on_read_timeout, timeout_s)

    def _on_read_timeout(self, timeout_s: float) -> None:
        if self._in_head:
            message = f"The request's headers did not arrive within {timeout_s:g} s."
            self._refuse(Refusal(Outcome.BAD_REQUEST, message, 408))
        else:
            self._close()

    def _watch_writing(self) -> None:
        """Drop the client unless it takes some of what is waiting for it in time."""
        if self._write_timer is not None:
            self._write_timer.cancel()
        if unsent := self.transport.get_write_buffer_size():
            timeout_s = self.owner.settings.timeouts.stalled_reader_s
            self._write_timer = self.loop.call_later(timeout_s, self._on_write_timeout, unsent)

    def _on_write_timeout(self, unsent_before: int) -> None:
        if not (self.flow.write_paused or self.transport.is_closing()):
            return
        if self.transport.get_write_buffer_size() < unsent_before:
            self._watch_writing()
            return
        if self._active is not None:
            self._active[0].stalled = True
        self.transport.abort()


async def _no_app(scope: object, receive: object, send: object) -> None:
    raise NotImplementedError("the client port does not speak ASGI")


def _config(app: ASGIApp) -> uvicorn.Config:
    config = uvicorn.Config(
        app,
        http=HttpToolsProtocol,
        ws="none",
        lifespan="off",
        interface="asgi3",
        log_config=None,
        access_log=False,
        proxy_headers=False,
    )
    config.load()
    return config


async def _cut_off(state: ServerState) -> None:
    """Cancel the requests that are left, let them say so, and drop every connection."""
    for task in state.tasks:
        task.cancel()
    if state.tasks:
        await asyncio.wait(state.tasks, timeout=LAST_WORDS_S)
    for connection in list(state.connections):
        if connection.transport.get_write_buffer_size():
            connection.transport.abort()
        else:
            connection.transport.close()
    await asyncio.sleep(0)


class ClientServer:
    """`on_refusal` hears of requests that HTTP itself refused, and gives headers for the reply."""

    def __init__(
        self,
        settings: Settings,
        handler: Handler,
        on_refusal: Callable[[Refusal, str | None], Headers],
    ) -> None:
        self.settings = settings
        self.handler = handler
        self.on_refusal = on_refusal
        self.retiring = False  # each reply closes its connection, so that clients move elsewhere
        self.config = _config(_no_app)
        self.state = ServerState()

    async def start(self, listener: Listener) -> None:
        await listener.accept(
            lambda: _ClientConnection(self), CLIENT_SOCKET_COPIES, self.settings.timeouts.header_s
        )

    async def wait_idle(self) -> None:
        while True:
            await asyncio.sleep(DRAIN_POLL_S)  # first, so that what was just accepted is read
            if not any(
                isinstance(connection, _ClientConnection) and connection.busy
                for connection in self.state.connections
            ):
                return

    async def close(self) -> None:
        await _cut_off(self.state)


class AdminServer:
    def __init__(self, app: ASGIApp) -> None:
        self._config = _config(app)
        self._state = ServerState()

    async def start(self, listener: Listener) -> None:
        await listener.accept(
            lambda: HttpToolsProtocol(self._config, self._state, {}), 1, ADMIN_HANDSHAKE_TIMEOUT_S
        )

    async def close(self) -> None:
        if self._state.tasks:
            await asyncio.wait(self._state.tasks, timeout=LAST_WORDS_S)
        await _cut_off(self._state)
