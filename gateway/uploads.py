"""Reads request bodies, within limits on each one's size and time and on all of them together."""

import asyncio

from admission.request import Outcome
from backends.errors import Refusal
from capacity.units import format_bytes, format_duration
from gateway.config.settings import Settings
from gateway.refusals import refusal_for
from gateway.server import Client

# Bodies up to this size are never refused for want of room, so large ones cannot shut them out.
# Each connection may buffer as much in any case.
SMALL_BODY_BYTES = 64 * 1024


class Uploads:
    """Room is taken as bytes arrive, so a length that is only announced holds none."""

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.held_bytes = 0

    def check(self, announced_bytes: int) -> None:
        """Refuse, before any of it is read, a body that cannot be taken."""
        self._check(announced_bytes, announced_bytes)

    async def read(self, client: Client) -> bytes:
        """The body holds its room until `release`. Raises Refusal."""
        parts: list[bytes] = []
        size = 0
        deadline = asyncio.get_running_loop().time() + self.settings.timeouts.upload_s
        try:
            while True:
                part = client.take_body()
                self._check(size + len(part), len(part))
                parts.append(part)
                size += len(part)
                self.held_bytes += len(part)
                if not client.more_body:
                    return b"".join(parts)
                await self._wait(client, deadline)
        except BaseException:
            self.release(size)
            parts.clear()  # the traceback would keep them for as long as the error lives
            raise

    def release(self, body_bytes: int) -> None:
        self.held_bytes -= body_bytes

    async def _wait(self, client: Client, deadline: float) -> None:
        try:
            async with asyncio.timeout_at(deadline):
                await client.wait_for_body()
        except TimeoutError:
            limit = format_duration(self.settings.timeouts.upload_s)
            message = f"The request's body did not arrive within {limit}."
            raise Refusal(Outcome.BAD_REQUEST, message, 408) from None

    def _check(self, body_bytes: int, more_bytes: int) -> None:
        limits = self.settings.limits
        if body_bytes > limits.max_body_bytes:
            limit = format_bytes(limits.max_body_bytes)
            raise Refusal(Outcome.TOO_LARGE, f"The request's body is over the limit of {limit}.")
        if body_bytes > SMALL_BODY_BYTES and self.held_bytes + more_bytes > limits.max_upload_bytes:
            message = "The gateway is reading too many large requests at once."
            raise refusal_for(Outcome.OVERLOADED, message=message)
