"""A pooled HTTP/1.1 client for one backend, cheap enough to sit in the token path.

Replies are pushed to a `Receiver` from the socket's own callback: no task, future or timer is
touched per token. A request is never sent twice from here, since only the caller knows whether
that is safe.
"""

import asyncio
import functools
import socket
import ssl
import time
from collections import deque
from collections.abc import Iterable, Mapping
from enum import StrEnum
from typing import NamedTuple, Protocol, cast
from urllib.parse import urlsplit

import httptools

Headers = list[tuple[bytes, bytes]]  # names are in lower case

# vLLM closes a connection after 5 s of idleness. A request written just then would be lost, with
# no way to tell whether it ran, so ours are given up well before.
IDLE_LIMIT_S = 3.0
MAX_HEAD_BYTES = 64 * 1024  # what common proxies allow
MAX_FETCH_BYTES = 16 * 2**20  # a metrics page is about 60 KB for each engine
# Up to this size, copying a body behind its head is cheaper than a second system call.
JOINED_BODY_BYTES = 64 * 1024
CREDENTIAL_HEADERS = (b"authorization", b"x-api-key")  # a pool's own key takes their place
# An answer that does not stream is silent, so only the kernel can tell that its host is gone.
# These find that out in 20 s. Systems that lack an option keep their default for it.
TCP_KEEP_ALIVE = {"TCP_KEEPIDLE": 5, "TCP_KEEPINTVL": 3, "TCP_KEEPCNT": 5}


class Fault(StrEnum):
    CONNECT = "connect"  # nothing was sent
    TIMEOUT = "timeout"
    BROKEN = "broken"  # the reply was cut, malformed or too large


class UpstreamError(Exception):
    """The text may name the backend's address, so it is for operators and never for clients."""

    def __init__(self, fault: Fault, message: str) -> None:
        super().__init__(message)
        self.fault = fault


class Reply(NamedTuple):
    status: int
    headers: Mapping[str, str]
    body: bytes


class Receiver(Protocol):
    """Gets the head, any data, then one `on_end` or `on_failure`. Nothing follows a cancel."""

    def on_head(self, status: int, headers: Headers) -> None: ...

    def on_data(self, data: bytes) -> None: ...

    def on_end(self, data: bytes) -> None:
        """The reply is whole. `data` is what came in the same read as its end."""

    def on_failure(self, error: UpstreamError) -> None: ...


class Call:
    """One request in flight. Every method does nothing once it has ended."""

    __slots__ = ("connecting", "connection")

    def __init__(self) -> None:
        self.connecting: asyncio.Task[None] | None = None
        self.connection: _Connection | None = None

    def cancel(self) -> None:
        """Close the connection, which is how vLLM is told to abort."""
        if self.connecting is not None:
            self.connecting.cancel()
            self.connecting = None
        if self.connection is not None:
            self.connection.abort()

    def pause(self) -> None:
        if self.connection is not None:
            self.connection.transport.pause_reading()

    def resume(self) -> None:
        if self.connection is not None:
            self.connection.transport.resume_reading()


@functools.cache
def _default_ssl_context() -> ssl.SSLContext:
    return ssl.create_default_context()


def _keep_alive(sock: socket.socket) -> None:
    sock.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    for name, value in TCP_KEEP_ALIVE.items():
        if hasattr(socket, name):
            sock.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)


class Upstream:
    """The connections to one backend. There is no cap on them: admission is the cap."""

    def __init__(
        self,
        url: str,
        api_key: str | None = None,
        ssl_context: ssl.SSLContext | None = None,
        server_name: str | None = None,
        connect_timeout_s: float = 2.0,
    ) -> None:
        """`server_name` stands for the URL's host in the Host header and the certificate check."""
        parts = urlsplit(url)
        secure = parts.scheme == "https"
        self.url = url
        self._host = parts.hostname or ""
        self._port = parts.port or (443 if secure else 80)
        self._server_name = server_name or self._host
        self._ssl = (ssl_context or _default_ssl_context()) if secure else None
        self._connect_timeout_s = connect_timeout_s
        self._path_prefix = parts.path.rstrip("/").encode()
        self._has_key = bool(api_key)

        authority = f"[{self._server_name}]" if ":" in self._server_name else self._server_name
        if parts.port:
            authority += f":{parts.port}"
        self._own_headers = f"host: {authority}\r\n".encode()
        if api_key:
            self._own_headers += f"authorization: Bearer {api_key}\r\n".encode()

        self._idle: deque[_Connection] = deque()  # oldest first
        self._sweep: asyncio.TimerHandle | None = None
        self._closed = False

    def send(
        self,
        method: bytes,
        target: bytes,
        headers: Iterable[tuple[bytes, bytes]],
        body: bytes,
        receiver: Receiver,
    ) -> Call:
        """Start a request. The receiver is never called before this returns."""
        lines = [method, b" ", self._path_prefix, target, b" HTTP/1.1\r\n", self._own_headers]
        for name, value in headers:
            if not (self._has_key and name in CREDENTIAL_HEADERS):
                lines += (name, b": ", value, b"\r\n")
        if body or method != b"GET":
            lines.append(b"content-length: %d\r\n" % len(body))
        lines.append(b"\r\n")
        head = b"".join(lines)

        call = Call()
        connection = self._take_idle()
        if connection is not None:
            connection.start(call, head, body, receiver)
        else:
            call.connecting = asyncio.create_task(self._connect(call, head, body, receiver))
        return call

    async def fetch(
        self,
        method: str,
        path: str,
        body: bytes = b"",
        headers: Mapping[str, str] | None = None,
        timeout_s: float = 5.0,
        max_bytes: int = MAX_FETCH_BYTES,
    ) -> Reply:
        """Get a whole reply, of any status. A body is sent as JSON unless a header says not."""
        fields = {"content-type": "application/json"} if body else {}
        fields.update((name.lower(), value) for name, value in (headers or {}).items())
        encoded = [(name.encode(), value.encode("latin-1")) for name, value in fields.items()]
        collector = _Collector(max_bytes)
        call = collector.call = self.send(method.encode(), path.encode(), encoded, body, collector)
        try:
            async with asyncio.timeout(timeout_s):
                result = await collector.result
        except TimeoutError:
            fault = Fault.CONNECT if call.connecting else Fault.TIMEOUT
            raise UpstreamError(fault, f"no reply to {path} in {timeout_s:g} s") from None
        finally:
            call.cancel()
        if isinstance(result, UpstreamError):
            raise result
        return result

    def close(self) -> None:
        """Close the idle connections. Requests in flight go on, and close theirs as they end."""
        self._closed = True
        if self._sweep is not None:
            self._sweep.cancel()
            self._sweep = None
        while self._idle:
            self._idle.pop().abort()

    async def _connect(self, call: Call, head: bytes, body: bytes, receiver: Receiver) -> None:
        try:
            async with asyncio.timeout(self._connect_timeout_s):
                _, connection = await asyncio.get_running_loop().create_connection(
                    lambda: _Connection(self),
                    self._host,
                    self._port,
                    ssl=self._ssl,
                    server_hostname=self._server_name if self._ssl else None,
                )
            if connection.transport.is_closing():
                raise ConnectionResetError("the connection was closed at once")
            _keep_alive(connection.transport.get_extra_info("socket"))
        except (OSError, UnicodeError) as error:
            cause = str(error) or f"no answer in {self._connect_timeout_s:g} s"
            failure = UpstreamError(Fault.CONNECT, f"cannot connect: {cause}")
            failure.__cause__ = error
            call.connecting = None
            receiver.on_failure(failure)
        else:
            call.connecting = None
            connection.start(call, head, body, receiver)

    def _take_idle(self) -> "_Connection | None":
        # The age is checked here too, because a lagging loop runs the sweep late.
        oldest_usable = time.monotonic() - IDLE_LIMIT_S
        while self._idle:
            connection = self._idle.pop()
            if connection.idle_since > oldest_usable and not connection.transport.is_closing():
                return connection
            connection.abort()
        return None

    def keep(self, connection: "_Connection") -> None:
        if self._closed:
            connection.abort()
            return
        connection.idle_since = time.monotonic()
        self._idle.append(connection)
        if self._sweep is None:
            self._sweep = asyncio.get_running_loop().call_later(IDLE_LIMIT_S, self._drop_old)

    def _drop_old(self) -> None:
        self._sweep = None
        oldest_usable = time.monotonic() - IDLE_LIMIT_S
        while self._idle and self._idle[0].idle_since <= oldest_usable:
            self._idle.popleft().abort()
        if self._idle:
            self._sweep = asyncio.get_running_loop().call_later(IDLE_LIMIT_S / 3, self._drop_old)


class _Connection(asyncio.Protocol):
    """The parser's callbacks only take notes. The receiver is called once the read is parsed."""

    transport: asyncio.Transport

    def __init__(self, upstream: Upstream) -> None:
        self.idle_since = 0.0
        self._upstream = upstream
        self._call: Call | None = None
        self._receiver: Receiver | None = None
        self._status = 0
        self._headers: Headers = []
        self._head_bytes = 0
        self._in_body = False  # the receiver has had the head
        self._ends_at_close = False
        self._complete = False
        self._reusable = False
        self._parts: list[bytes] = []
        self.on_body = self._parts.append  # spares a Python frame for each chunk
        self._parser = httptools.HttpResponseParser(self)

    def start(self, call: Call, head: bytes, body: bytes, receiver: Receiver) -> None:
        call.connection = self
        self._call = call
        self._receiver = receiver
        self._status = self._head_bytes = 0
        self._in_body = self._complete = False
        if len(body) <= JOINED_BODY_BYTES:
            self.transport.write(head + body)
        else:
            self.transport.write(head)
            self.transport.write(body)

    def abort(self) -> None:
        self._detach()
        self.transport.abort()

    def _detach(self) -> None:
        if self._call is not None:
            self._call.connection = None
        self._call = self._receiver = None

    def _fail(self, receiver: Receiver, message: str) -> None:
        self.abort()
        receiver.on_failure(UpstreamError(Fault.BROKEN, message))

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)

    def data_received(self, data: bytes) -> None:
        receiver = self._receiver
        if receiver is None:
            self.abort()  # nothing was asked, so the connection cannot be trusted again
            return
        try:
            self._parser.feed_data(data)
        except (httptools.HttpParserError, httptools.HttpParserUpgrade) as error:
            self._reusable = False
            if not self._complete:
                self._fail(receiver, f"the reply is not valid HTTP: {error}")
                return
        if not self._in_body and not self._deliver_head(receiver, len(data)):
            return

        parts = self._parts
        body = parts[0] if len(parts) == 1 else b"".join(parts)
        parts.clear()
        if self._complete:
            self._release()
            receiver.on_end(body)
        elif body:
            receiver.on_data(body)

    def _deliver_head(self, receiver: Receiver, read_bytes: int) -> bool:
        """Return whether the receiver has the head and still wants the body."""
        if not self._status:
            self._head_bytes += read_bytes
            if self._head_bytes > MAX_HEAD_BYTES:
                self._fail(receiver, f"the reply's headers exceed {MAX_HEAD_BYTES} bytes")
            return False
        self._in_body = True
        headers, self._headers = self._headers, []
        self._ends_at_close = not self._complete and not any(
            name in (b"content-length", b"transfer-encoding") for name, _ in headers
        )
        receiver.on_head(self._status, headers)
        return self._receiver is receiver

    def _release(self) -> None:
        self._detach()
        # A backend that answered before it read the whole request would misread the next one.
        if self._reusable and not self.transport.get_write_buffer_size():
            self._upstream.keep(self)
        else:
            self.transport.abort()

    def connection_lost(self, exc: Exception | None) -> None:
        del self._parser  # it refers back to us
        receiver = self._receiver
        if receiver is None:
            return
        if self._in_body and self._ends_at_close and exc is None:
            self._detach()
            receiver.on_end(b"")
        else:
            when = "in the middle of its reply" if self._in_body else "without a reply"
            self._fail(receiver, f"the backend closed the connection {when}")

    def on_message_begin(self) -> None:
        if self._complete:
            raise ValueError("a second reply to one request")

    def on_header(self, name: bytes, value: bytes) -> None:
        if not self._status:  # trailers are dropped
            self._headers.append((name.lower(), value))

    def on_headers_complete(self) -> None:
        status = self._parser.get_status_code()
        if status >= 200:
            self._status = status
        else:
            self._headers.clear()

    def on_message_complete(self) -> None:
        self._complete = self._status != 0
        self._reusable = self._parser.should_keep_alive()


class _Collector:
    """Gathers a whole reply for `fetch`."""

    call: Call

    def __init__(self, max_bytes: int) -> None:
        self.result: asyncio.Future[Reply | UpstreamError] = asyncio.Future()
        self._max_bytes = max_bytes
        self._status = 0
        self._headers: dict[str, str] = {}
        self._body = bytearray()

    def on_head(self, status: int, headers: Headers) -> None:
        self._status = status
        self._headers = {name.decode("latin-1"): value.decode("latin-1") for name, value in headers}

    def on_data(self, data: bytes) -> None:
        self._body += data
        if len(self._body) > self._max_bytes:
            self.call.cancel()
            self._settle(UpstreamError(Fault.BROKEN, f"the reply exceeds {self._max_bytes} bytes"))

    def on_end(self, data: bytes) -> None:
        self.on_data(data)
        self._settle(Reply(self._status, self._headers, bytes(self._body)))

    def on_failure(self, error: UpstreamError) -> None:
        self._settle(error)

    def _settle(self, result: Reply | UpstreamError) -> None:
        if not self.result.done():
            self.result.set_result(result)
