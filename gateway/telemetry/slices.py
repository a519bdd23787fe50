"""Work that grows with the fleet, done in slices between which the streams run.

A thread would not do: it holds the interpreter lock for 5 ms each time that the loop lets go of it,
which is at every socket call.
"""

import asyncio
import time
from collections.abc import Iterable
from typing import TypeVar

# Too short to show in a token gap. Shorter slices would mean more of them, each behind a whole
# round of a busy loop, and a scrape would time out just when it is needed.
SLICE_S = 0.002

Item = TypeVar("Item")


async def in_slices(items: Iterable[Item]) -> list[Item]:
    """List the items of a lazy iterable. Whatever it reads may change between two of them."""
    listed = []
    slice_ends_at = time.monotonic() + SLICE_S
    for item in items:
        listed.append(item)
        if time.monotonic() >= slice_ends_at:
            await asyncio.sleep(0)
            slice_ends_at = time.monotonic() + SLICE_S
    return listed
