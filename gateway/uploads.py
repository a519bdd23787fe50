"""Reads request bodies, within limits on each one's size and time and on all of them together."""

import asyncio
import time
from concurrent.futures import ThreadPoolExecutor

from admission.request import Outcome
from backends.errors import Refusal
from capacity.units import format_bytes, format_duration
from gateway.client import Client
from gateway.config.settings import Settings
from gateway.dispatcher import TIMER_RESOLUTION_S
from gateway.refusals import refusal_for

# Bodies up to this size are never refused for want of room, so large ones cannot shut them out.
# Each connection may buffer as much in any case.
SMALL_BODY_BYTES = 64 * 1024
# From this size CPython joins bytes without the interpreter lock, so a thread can do the copy.
THREAD_JOIN_BYTES = 2**20


class Uploads:
    """Counts the bodies that are in memory and not in the queue, which has a bound of its own.

    Room is taken as bytes arrive, so a length that is only announced holds none.
    """

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.held_bytes = 0
        self._held: dict[Client, int] = {}
        self._joiner = ThreadPoolExecutor(1, thread_name_prefix="uploads")

    def hold(self, client: Client, body_bytes: int) -> None:
        """Say how much room a request takes, until `release`."""
        self.held_bytes += body_bytes - self._held.get(client, 0)
        self._held[client] = body_bytes

    def release(self, client: Client) -> None:
        self.held_bytes -= self._held.pop(client, 0)

    def check(self, body_bytes: int, unread_bytes: int) -> None:
        """Refuse a body that is too large, or whose unread part has no room."""
        limits = self.settings.limits
        if body_bytes > limits.max_body_bytes:
            limit = format_bytes(limits.max_body_bytes)
            raise Refusal(Outcome.TOO_LARGE, f"The request's body is over the limit of {limit}.")
        is_full = self.held_bytes + unread_bytes > limits.max_upload_bytes
        if is_full and body_bytes > SMALL_BODY_BYTES:
            message = "The gateway is holding too many large requests at once."
            raise refusal_for(Outcome.OVERLOADED, message=message)

    async def read(self, client: Client) -> bytes:
        """What was read holds its room until `release`, even if this raises Refusal."""
        parts: list[bytes] = []
        size = 0
        deadline = time.monotonic() + self.settings.timeouts.upload_s
        try:
            while True:
                part = client.take_body()
                self.check(size + len(part), len(part))
                parts.append(part)
                size += len(part)
                self.hold(client, size)
                if not client.more_body:
                    break
                await client.wait_for_body(self._time_left_s(deadline) + TIMER_RESOLUTION_S)
            if size < THREAD_JOIN_BYTES:
                return b"".join(parts)
            return await asyncio.wrap_future(self._joiner.submit(b"".join, tuple(parts)))
        finally:
            parts.clear()  # an error's traceback would keep them for as long as it lives

    def _time_left_s(self, deadline: float) -> float:
        left_s = deadline - time.monotonic()
        if left_s <= 0:
            limit = format_duration(self.settings.timeouts.upload_s)
            message = f"The request's body did not arrive within {limit}."
            raise Refusal(Outcome.BAD_REQUEST, message, 408)
        return left_s
