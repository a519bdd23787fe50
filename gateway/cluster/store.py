"""The Redis side of sharing: one transaction that writes what we have and reads what is there.

Redis only stores. Every key names its format's version and expires, so gateways of different
formats do not misread each other, and a fleet that is gone leaves nothing behind.

    NAMESPACE:v1:gateways   hash    gateway name to its latest report
    NAMESPACE:v1:orders     hash    drains and the mode override
    NAMESPACE:v1:hints      stream  batches of prefix hashes, and the backend that got each
    NAMESPACE:v1:learned    string  speeds, output lengths and token calibration
    NAMESPACE:v1:salt       string  for recordings whose configuration gives none
    NAMESPACE:v1:sent:DB    channel prompts that were just sent; channels span databases, hence DB
"""

import asyncio
import contextlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import redis.asyncio as redis
from redis.asyncio.retry import Retry
from redis.backoff import NoBackoff
from redis.exceptions import AuthenticationError, RedisError

from gateway.cluster.settings import RedisSettings

FORMAT = "v1"
TIMEOUT_S = 1.0  # an exchange takes about a millisecond; this must stay well under a share's life
LIVE_EXPIRY_S = 600  # reports and hints, which are useless soon after the last gateway stops
KEPT_EXPIRY_S = 7 * 24 * 3600  # orders and learning, which should outlast a stop of all gateways
MAX_HINT_BATCHES = 2048  # some three minutes of three busy gateways
HINT_BATCHES_PER_READ = 64  # a newcomer catches up over several exchanges, without a long stall


class StoreError(Exception):
    """Redis cannot be used now. The text is for operators, and holds no password."""


@dataclass(frozen=True, slots=True)
class Writes:
    report: bytes
    forget_gateways: Sequence[str] = ()
    orders: Mapping[str, bytes] = field(default_factory=dict)
    forget_orders: Sequence[str] = ()
    hints: bytes | None = None
    learned: bytes | None = None


@dataclass(frozen=True, slots=True)
class Reads:
    remembered: bool  # Redis still had our previous report
    reports: dict[str, bytes]
    orders: dict[str, bytes]
    hints: list[bytes]  # those that are new to us, oldest first


class Store:
    def __init__(self, settings: RedisSettings, gateway: str) -> None:
        self._gateway = gateway
        prefix = f"{settings.namespace}:{FORMAT}"
        self._reports_key = f"{prefix}:gateways"
        self._orders_key = f"{prefix}:orders"
        self._hints_key = f"{prefix}:hints"
        self._learned_key = f"{prefix}:learned"
        self._salt_key = f"{prefix}:salt"
        self._hints_from = b"-"
        self._client = _connect(settings)
        database = self._client.connection_pool.connection_kwargs.get("db", 0)
        self._sent_channel = f"{prefix}:sent:{database}"
        self._subscription: Any = None
        self._subscription_suspect = False
        self._taking_connection = asyncio.Lock()  # or `reconnect` might close one in use

    async def exchange(self, writes: Writes) -> Reads:
        """Atomic, so that of any two gateways at least one sees the other's latest claim."""
        pipe: Any = self._client.pipeline(transaction=True)
        pipe.hset(self._reports_key, self._gateway, writes.report)
        if writes.forget_gateways:
            pipe.hdel(self._reports_key, *writes.forget_gateways)
        if writes.forget_orders:
            pipe.hdel(self._orders_key, *writes.forget_orders)
        if writes.orders:
            pipe.hset(self._orders_key, mapping=writes.orders)
        if writes.hints is not None:
            pipe.xadd(self._hints_key, {"batch": writes.hints}, maxlen=MAX_HINT_BATCHES)
            pipe.expire(self._hints_key, LIVE_EXPIRY_S)
        if writes.learned is not None:
            pipe.set(self._learned_key, writes.learned, ex=KEPT_EXPIRY_S)
        pipe.expire(self._reports_key, LIVE_EXPIRY_S)
        pipe.expire(self._orders_key, KEPT_EXPIRY_S)
        pipe.hgetall(self._reports_key)
        pipe.hgetall(self._orders_key)
        pipe.xrange(self._hints_key, self._hints_from, count=HINT_BATCHES_PER_READ)
        with _as_store_error():
            async with asyncio.timeout(TIMEOUT_S):
                fields_added, *_, reports, orders, hints = await pipe.execute()

        if hints:
            self._hints_from = b"(" + hints[-1][0]
        batches = [fields.get(b"batch", b"") for _, fields in hints]
        return Reads(not fields_added, _by_name(reports), _by_name(orders), batches)

    async def read_learned(self) -> bytes | None:
        with _as_store_error():
            async with asyncio.timeout(TIMEOUT_S):
                learned = await self._client.get(self._learned_key)
        return learned if isinstance(learned, bytes) else None

    async def agree_salt(self, ours: bytes) -> bytes:
        """The first that any gateway offered."""
        pipe: Any = self._client.pipeline(transaction=True)
        pipe.set(self._salt_key, ours, nx=True)
        pipe.expire(self._salt_key, KEPT_EXPIRY_S)
        pipe.get(self._salt_key)
        with _as_store_error():
            async with asyncio.timeout(TIMEOUT_S):
                salt: bytes = (await pipe.execute())[-1]
        return salt

    async def announce(self, announcement: bytes) -> None:
        with _as_store_error():
            async with self._taking_connection, asyncio.timeout(TIMEOUT_S):
                await self._client.publish(self._sent_channel, announcement)

    async def next_announcement(self, wait_s: float) -> bytes | None:
        if self._subscription_suspect:
            await self.stop_listening()
        try:
            with _as_store_error():
                if self._subscription is None:
                    self._subscription = self._client.pubsub(ignore_subscribe_messages=True)
                    async with self._taking_connection, asyncio.timeout(TIMEOUT_S):
                        await self._subscription.subscribe(self._sent_channel)
                message = await self._subscription.get_message(timeout=wait_s)
        except StoreError:
            self._subscription_suspect = True
            raise
        return message["data"] if message else None

    async def reconnect(self) -> None:
        """Give up every connection, so that the address is looked up and followed again.

        After a failover, one may lead to a server that is now a replica, and stay open for ever.
        One that only listens cannot even tell that its server has vanished.
        """
        async with self._taking_connection:
            self._subscription_suspect = True
            with contextlib.suppress(RedisError, OSError):
                await self._client.connection_pool.disconnect(inuse_connections=False)

    async def stop_listening(self) -> None:
        subscription, self._subscription = self._subscription, None
        self._subscription_suspect = False
        if subscription is not None:
            with contextlib.suppress(RedisError, OSError):
                await subscription.aclose()

    async def close(self) -> None:
        await self.stop_listening()
        await self._client.connection_pool.disconnect()


def _connect(settings: RedisSettings) -> redis.Redis:
    url = settings.url
    if url.startswith("valkey"):  # the same protocol under another name
        url = "redis" + url.removeprefix("valkey")
    # No retries: the next exchange is a fresher one.
    options: dict[str, Any] = {"retry": Retry(NoBackoff(), 0), "socket_connect_timeout": TIMEOUT_S}
    if settings.password is not None:
        options["password"] = settings.password
    if url.startswith("rediss:"):
        options |= {"ssl_ca_certs": settings.ca_file, "ssl_check_hostname": True}
    client: redis.Redis = redis.Redis.from_url(url, **options)
    return client


@contextlib.contextmanager
def _as_store_error() -> Iterator[None]:
    try:
        yield
    except TimeoutError:
        raise StoreError(f"no answer in {TIMEOUT_S:g} s") from None
    except AuthenticationError:
        raise StoreError("the password is missing or wrong") from None
    except (RedisError, OSError) as error:
        # redis-py quotes the command that failed, with its data, before the cause.
        raise StoreError(str(error).rpartition("caused error: ")[2][:200]) from None


def _by_name(fields: dict[bytes, bytes]) -> dict[str, bytes]:
    return {name.decode(errors="replace"): value for name, value in fields.items()}
