"""Tells the other gateways of each prompt as it is sent, and hears of theirs.

A prefill is over in less than a round, yet it delays every request on its backend. So it travels
apart from the rounds, by publish and subscribe. Nothing waits for it, and one that is lost only
leaves the others to notice the prefill in their own streams.
"""

import asyncio
import contextlib
import time

from admission.cluster.allotment import ROUND_S
from admission.cluster.sync import ANNOUNCE_GAP_S, ClusterSync
from backends.background import keep_running
from gateway.cluster.records import Announcement, decode, encode
from gateway.cluster.store import Store, StoreError

# Announcements that piled up while we or Redis stood still are of prefills that are long over.
STALE_AFTER_S = 0.5


class Announcer:
    def __init__(self, name: str, store: Store, sharing: ClusterSync, due: asyncio.Event) -> None:
        self._name = name
        self._store = store
        self._sharing = sharing
        self._due = due
        self._closing = False
        self._tasks: list[asyncio.Task[None]] = []

    def start(self) -> None:
        self._tasks = [keep_running("the announcer", each) for each in (self._speak, self._listen)]

    async def close(self) -> None:
        self._closing = True  # not a cancellation, which redis-py may swallow
        self._due.set()
        await asyncio.gather(*self._tasks)

    async def _speak(self) -> None:
        while not self._closing:
            await self._due.wait()
            self._due.clear()
            if sent := self._sharing.take_sent():
                with contextlib.suppress(StoreError):  # the rounds report the trouble
                    await self._store.announce(encode(Announcement(self._name, sent)))
                await asyncio.sleep(ANNOUNCE_GAP_S)

    async def _listen(self) -> None:
        while not self._closing:
            asked_at = time.monotonic()
            try:
                data = await self._store.next_announcement(ROUND_S)
            except StoreError:
                await asyncio.sleep(ROUND_S)
                continue
            now = time.monotonic()
            if now - asked_at > STALE_AFTER_S:
                await self._store.stop_listening()  # which drops the pile
            elif data and (heard := decode(data, Announcement)) and heard.gateway != self._name:
                self._sharing.apply_sent(heard.sent, now)
