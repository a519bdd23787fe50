"""Loops that must run for as long as the program does."""

import asyncio
import logging
from collections.abc import Awaitable, Callable

RESTART_S = 1.0

log = logging.getLogger(__name__)


def keep_running(name: str, loop: Callable[[], Awaitable[None]]) -> asyncio.Task[None]:
    """Until it returns or is cancelled. asyncio reports no failure of a task that is held."""

    async def run() -> None:
        while True:
            try:
                return await loop()
            except Exception:
                log.exception("%s failed, and starts again", name)
            await asyncio.sleep(RESTART_S)

    return asyncio.create_task(run())
