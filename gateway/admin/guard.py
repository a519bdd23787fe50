"""Who may use the admin port. Its records need the token, or with none set, a loopback port.

A browser lets any page send requests to any address, loopback included. Three rules stop that:
a changing call must be JSON, which a foreign page cannot send without a preflight that we never
grant; it must not carry a foreign origin; and where the address is the only protection, the Host
header must name this machine, because DNS rebinding makes a foreign page same-origin.
"""

import hmac
from dataclasses import dataclass
from urllib.parse import urlsplit

from starlette.datastructures import Headers
from starlette.exceptions import HTTPException

from gateway.config.settings import Address

_PROXY_HEADERS = ("forwarded", "x-forwarded-for", "x-forwarded-host", "x-real-ip", "via")


@dataclass(frozen=True, slots=True)
class Guard:
    on_loopback: bool
    token: str | None
    published_on_loopback: bool = False  # by a container, whose neighbours can reach it too

    @property
    def allows_changes(self) -> bool:
        return self.token is not None or self.on_loopback

    def check_open(self, headers: Headers) -> None:
        """For the metrics and the dashboard's files, which hold no records."""
        if self.token is None and self.on_loopback:
            _check_host(headers)

    def check_read(self, headers: Headers) -> None:
        """A token that is set is needed on loopback too, as a proxy may stand in front."""
        if self.token is not None:
            scheme, _, offered = headers.get("authorization", "").partition(" ")
            matches = hmac.compare_digest(offered.strip().encode("latin-1"), self.token.encode())
            if scheme.lower() != "bearer" or not matches:
                message = "This call needs the admin token, as Authorization: Bearer TOKEN."
                if scheme.lower() == "bearer":
                    message = "The admin token is wrong."
                raise HTTPException(401, message, {"www-authenticate": "Bearer"})
        elif self.on_loopback or self.published_on_loopback:
            _check_host(headers)
            if any(name in headers for name in _PROXY_HEADERS):
                raise HTTPException(403, "A call that a proxy forwards needs admin_token set.")
        else:
            raise HTTPException(
                403,
                "The admin port is not bound to loopback, so it serves only /metrics until the"
                " gateway has an admin_token.",
            )

    def check_change(self, headers: Headers) -> None:
        if _is_cross_origin(headers):
            raise HTTPException(403, "A page on another origin cannot change the gateway.")
        self.check_read(headers)
        if not self.allows_changes:
            message = "The admin port is not bound to loopback, so changes need admin_token set."
            raise HTTPException(403, message)
        if headers.get("content-type", "").partition(";")[0].strip().lower() != "application/json":
            raise HTTPException(415, "Send a JSON body, with Content-Type: application/json.")


def _check_host(headers: Headers) -> None:
    if not _names_loopback(headers.get("host", "")):
        raise HTTPException(
            403,
            "The admin port has no token, so it answers only to localhost or a loopback address."
            " To reach it by another name, set admin_token.",
        )


def _names_loopback(host: str) -> bool:
    try:
        name = urlsplit(f"//{host}").hostname
    except ValueError:
        return False
    return name is not None and Address(name, 0).is_loopback


def _is_cross_origin(headers: Headers) -> bool:
    # The browser's own verdict comes first: behind a proxy, Host may not be what the page used.
    if "sec-fetch-site" in headers:
        return headers["sec-fetch-site"] != "same-origin"
    origin = headers.get("origin")
    return origin is not None and origin.partition("://")[2] != headers.get("host")
