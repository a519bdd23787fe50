"""Listening sockets, and the limits of the process that stand in their way."""

import asyncio
import contextlib
import errno
import logging
import resource
import socket
import ssl
from collections.abc import Callable, Iterable

from gateway.config.settings import Address, Tls

log = logging.getLogger(__name__)

BACKLOG = 4096  # Linux's default ceiling, net.core.somaxconn
# uvloop accepts one connection for each listening socket in a turn of the loop. With one socket,
# clients of a busy gateway waited for seconds in the kernel, unseen by admission; with 32, 25 ms.
CLIENT_SOCKET_COPIES = 32
MAX_OPEN_FILES = 2**20  # Linux's default ceiling, fs.nr_open
MACOS_MAX_OPEN_FILES = 10_240  # it calls its hard limit unlimited, and then refuses more than this
LOW_OPEN_FILES = 4096


class StartError(Exception):
    """The gateway cannot start. The text tells the operator why, and what to do."""


class Listener:
    """Binds at once, so that a port in use is found before anything else has started."""

    def __init__(self, address: Address, setting: str, tls: Tls | None = None) -> None:
        self._ssl = _server_context(tls) if tls else None
        self._socket = _bind(address, setting)
        self._servers: list[asyncio.Server] = []
        bound = Address(address.host, self._socket.getsockname()[1])
        self.url = f"{'https' if tls else 'http'}://{bound}"

    async def accept(
        self, protocol: Callable[[], asyncio.Protocol], copies: int, handshake_timeout_s: float
    ) -> None:
        for _ in range(copies):
            server = await asyncio.get_running_loop().create_server(
                protocol,
                sock=self._socket.dup(),
                backlog=BACKLOG,
                ssl=self._ssl,
                ssl_handshake_timeout=handshake_timeout_s if self._ssl else None,
            )
            self._servers.append(server)

    def renew(self, tls: Tls) -> None:
        """Give new connections the certificate that is in the files now."""
        if self._ssl is not None:
            _server_context(tls)  # a bad pair must fail here, and not halfway into the live context
            self._ssl.load_cert_chain(tls.cert_file, tls.key_file, password="")

    def close(self) -> None:
        while self._servers:
            self._servers.pop().close()
        self._socket.close()


async def hang_up(transports: Iterable[asyncio.Transport]) -> None:
    """Close connections now, even those whose clients have stopped reading."""
    for transport in transports:
        if transport.get_write_buffer_size():
            transport.abort()
        else:
            transport.close()
    await asyncio.sleep(0)  # for their protocols to hear of it


def raise_open_file_limit() -> None:
    """Take all that the hard limit allows, and warn if that is little."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    ceiling = MAX_OPEN_FILES if hard == resource.RLIM_INFINITY else min(hard, MAX_OPEN_FILES)
    for wanted in (ceiling, MACOS_MAX_OPEN_FILES):
        if soft != resource.RLIM_INFINITY and soft < wanted:
            with contextlib.suppress(ValueError, OSError):
                resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))
                soft = wanted
    if 0 <= soft < LOW_OPEN_FILES:
        log.warning(
            "The open-file limit is %d. A running request needs two files, so at most about %d "
            "can run. Raise the hard limit: `ulimit -n 65536`, LimitNOFILE= in systemd, or "
            "`--ulimit nofile=65536` in Docker.",
            soft,
            soft // 2,
        )


def _bind(address: Address, setting: str) -> socket.socket:
    try:
        found = socket.getaddrinfo(address.host, address.port, type=socket.SOCK_STREAM)
        # A name such as localhost may have both kinds of address, and more clients try IPv4.
        family, kind, protocol, _, where = min(found, key=lambda entry: entry[0] != socket.AF_INET)
        with contextlib.ExitStack() as on_error:
            sock = on_error.enter_context(socket.socket(family, kind, protocol))
            sock.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            sock.bind(where)
            sock.listen(BACKLOG)
            on_error.pop_all()
    except OSError as error:
        flag = "--" + setting.replace("_", "-")
        raise StartError(
            f"Cannot listen on {address}: {_explain(error)}. "
            f"Choose another address with `{setting}` or {flag}."
        ) from error
    return sock


def _explain(error: OSError) -> str:
    if isinstance(error, socket.gaierror):
        return "the host name is not known"
    if error.errno == errno.EADDRINUSE:
        return "the port is already in use, perhaps by another Weir"
    if error.errno == errno.EACCES:
        return "this user may not use the port (those below 1024 need privileges)"
    if error.errno == errno.EADDRNOTAVAIL:
        return "this machine has no such address"
    return error.strerror or str(error)


def _server_context(tls: Tls) -> ssl.SSLContext:
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    context.set_alpn_protocols(["http/1.1"])
    try:
        # Without a password, OpenSSL would wait at the terminal for that of an encrypted key.
        context.load_cert_chain(tls.cert_file, tls.key_file, password="")
    except OSError as error:
        raise StartError(
            f"Cannot serve TLS with {tls.cert_file} and {tls.key_file}: {error}. "
            "They must be a PEM certificate chain and its unencrypted key."
        ) from error
    return context
