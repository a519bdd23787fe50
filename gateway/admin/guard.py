"""Who may use the admin port.

A browser lets any page send requests to any address, loopback included. Three rules stop that:
a changing call must be JSON, which a foreign page cannot send without a preflight that we never
grant; it must not carry a foreign origin; and where the address is the only protection, the Host
header must name this machine, because DNS rebinding makes a foreign page same-origin.
"""

import hmac
from dataclasses import dataclass
from typing import Literal
from urllib.parse import urlsplit

from starlette.datastructures import Headers
from starlette.exceptions import HTTPException

from gateway.config.settings import Address


@dataclass(frozen=True, slots=True)
class Guard:
    on_loopback: bool
    token: str | None

    @property
    def changes(self) -> Literal["open", "token", "refused"]:
        if self.token is not None:
            return "token"
        return "open" if self.on_loopback else "refused"

    def check_read(self, headers: Headers) -> None:
        if self.changes == "open" and not _names_loopback(headers.get("host", "")):
            raise HTTPException(
                403,
                "The admin port is bound to loopback, so it answers only to localhost or a loopback"
                " address. To reach it by another name, set admin_token.",
            )

    def check_change(self, headers: Headers) -> None:
        if _is_cross_origin(headers):
            raise HTTPException(403, "A page on another origin cannot change the gateway.")
        if self.token is not None:
            scheme, _, offered = headers.get("authorization", "").partition(" ")
            matches = hmac.compare_digest(offered.strip().encode("latin-1"), self.token.encode())
            if scheme.lower() != "bearer" or not matches:
                message = "This call needs the admin token, as Authorization: Bearer TOKEN."
                raise HTTPException(401, message, {"www-authenticate": "Bearer"})
        elif not self.on_loopback:
            message = "The admin port is not bound to loopback, so changes need admin_token set."
            raise HTTPException(403, message)
        if headers.get("content-type", "").partition(";")[0].strip().lower() != "application/json":
            raise HTTPException(415, "Send a JSON body, with Content-Type: application/json.")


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
