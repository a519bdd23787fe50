"""One HTTP/1.1 connection to a backend, which carries one request at a time.

Replies are pushed to a `Receiver` from the socket's own callback: no task, future or timer is
touched per token.
"""

import asyncio
import time
from collections.abc import Callable
from typing import Protocol, cast

import httptools

from backends.failure import Failure

Headers = list[tuple[bytes, bytes]]  # names are in lower case

MAX_HEAD_BYTES = 64 * 1024  # what common proxies allow
# Up to this size, copying a body behind its head is cheaper than a second system call.
JOINED_BODY_BYTES = 64 * 1024
# A close that crossed our request shows within a round trip. This allows for a lagging loop too.
# After it the backend has surely read the request, so the failure is the backend's own.
STALE_WITHIN_S = 5.0
_FRAMING_HEADERS = (b"content-length", b"transfer-encoding")


class UpstreamError(Exception):
    """The text may name the backend's address, so it is for operators and never for clients."""

    def __init__(self, failure: Failure, message: str) -> None:
        super().__init__(message)
        self.failure = failure


class Receiver(Protocol):
    """Gets the head, any data, then one `on_end` or `on_failure`. Nothing follows a cancel."""

    def on_head(self, status: int, headers: Headers) -> None: ...

    def on_data(self, data: bytes) -> None: ...

    def on_end(self, data: bytes) -> None:
        """The reply is whole. `data` is what came in the same read as its end."""

    def on_failure(self, error: UpstreamError) -> None: ...


class UpstreamCall:
    """One request in flight. Every method does nothing once it has ended."""

    __slots__ = ("connecting", "connection")

    def __init__(self) -> None:
        self.connecting: asyncio.Task[None] | None = None
        self.connection: UpstreamConnection | None = None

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


class UpstreamConnection(asyncio.Protocol):
    """The parser's callbacks only record. The receiver is called once the read is parsed."""

    __deletable__ = ("_parser",)
    transport: asyncio.Transport

    def __init__(self, keep: Callable[["UpstreamConnection"], None]) -> None:
        self.idle_since = 0.0
        self._keep = keep  # returns this connection to the idle pool
        self._call: UpstreamCall | None = None
        self._receiver: Receiver | None = None
        self._resend: Callable[[], None] | None = None  # until the first byte of a reply
        self._started_at = 0.0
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

    def start(
        self,
        call: UpstreamCall,
        head: bytes,
        body: bytes,
        receiver: Receiver,
        resend: Callable[[], None] | None = None,
    ) -> None:
        """`resend` is called in place of a failure if the connection turns out to be stale."""
        call.connection = self
        self._call = call
        self._receiver = receiver
        self._resend, self._started_at = resend, time.monotonic()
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
        self._call = self._receiver = self._resend = None

    def _fail(self, receiver: Receiver, message: str) -> None:
        self.abort()
        receiver.on_failure(UpstreamError(Failure.BROKEN, message))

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
        self._resend = None
        if not self._status:
            self._head_bytes += read_bytes
            if self._head_bytes > MAX_HEAD_BYTES:
                self._fail(receiver, f"the reply's headers exceed {MAX_HEAD_BYTES} bytes")
            return False
        self._in_body = True
        headers, self._headers = self._headers, []
        self._ends_at_close = dict(headers).keys().isdisjoint(_FRAMING_HEADERS)
        receiver.on_head(self._status, headers)
        return self._receiver is receiver

    def _release(self) -> None:
        self._detach()
        # A backend that answered before it read the whole request would misread the next one.
        if self._reusable and not self.transport.get_write_buffer_size():
            self._keep(self)
        else:
            self.transport.abort()

    def connection_lost(self, exc: Exception | None) -> None:
        del self._parser  # it refers back to us
        receiver = self._receiver
        if receiver is None:
            return
        if (resend := self._resend) and time.monotonic() - self._started_at < STALE_WITHIN_S:
            self._detach()
            resend()
        elif self._in_body and self._ends_at_close and exc is None:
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
