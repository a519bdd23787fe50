"""The backends that exist now: their connections, their monitors and their place in admission."""

import asyncio
import logging
import math
import ssl
import time
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple
from urllib.parse import urlsplit

from admission.backend import Backend
from admission.controller import Controller
from backends.adapters import FirstUseAdapters
from backends.background import keep_running
from backends.discovery import (
    DNS_INTERVAL_S,
    DNS_PREFIX,
    AddressSource,
    DiscoveredBackend,
    DnsSource,
    Resolver,
    is_discovered,
    resolve_host,
)
from backends.failure import Failure
from backends.health.gauges import BELIEVED_S
from backends.health.outliers import Outliers
from backends.health.state import HealthSettings, HealthState, HealthStatus
from backends.http.upstream import Upstream
from backends.monitor import Monitor, WatchedServer
from backends.server import ModelServer, server_of

TICK_S = 0.1  # fine enough for the fastest scrapes
# A pod leaves its Service as it is told to stop, and by default is killed 30 s later. With DNS,
# caches and the next look-up take 7 s of that.
TERMINATION_S = 20.0

log = logging.getLogger(__name__)


@dataclass(frozen=True, slots=True)
class PoolConnection:
    name: str
    backends: tuple[str, ...]  # URLs, which may start with dns+ or k8s+
    api_key: str | None = field(default=None, repr=False)
    ca_file: str | None = None
    connect_timeout_s: float = 2.0
    hosted: bool = False


class _Endpoint(NamedTuple):
    """All that a backend's connections are made from."""

    address: DiscoveredBackend
    api_key: str | None
    ssl_context: ssl.SSLContext | None  # None trusts the system's authorities
    connect_timeout_s: float
    hosted: bool
    rank: int | None

    def connect(self) -> Upstream:
        return Upstream(
            self.address.url,
            api_key=self.api_key,
            ssl_context=self.ssl_context,
            server_name=self.address.server_name,
            connect_timeout_s=self.connect_timeout_s,
            rank=self.rank,
        )


@dataclass(slots=True)
class _Member:
    monitor: Monitor
    endpoint: _Endpoint
    empty_by: float = math.inf  # once it has left its pool


def read_ca_files(pools: Iterable[PoolConnection]) -> dict[str, ssl.SSLContext]:
    """By pool. Raises OSError, with the file's name."""
    contexts = {}
    for pool in pools:
        if pool.ca_file is not None:
            try:
                contexts[pool.name] = ssl.create_default_context(cafile=pool.ca_file)
            except OSError as error:
                raise OSError(f"Cannot read {pool.ca_file}, a ca_file: {error}") from error
    return contexts


class BackendManager:
    """`on_change` follows anything that may let a waiting request start.

    `on_eject` is called when a backend is found to be down, and again if it is later found to be
    frozen or asleep. An outlier is none of these: the requests that it has run on.
    """

    def __init__(
        self,
        controller: Controller,
        on_change: Callable[[], None],
        on_eject: Callable[[Backend], None] = lambda backend: None,
        resolver: Resolver = resolve_host,
        dns_interval_s: float = DNS_INTERVAL_S,
    ) -> None:
        self.drained: set[str] = set()
        self.on_drain: Callable[[str, bool, float | None], None] | None = None
        # Called at each tick for a backend whose requests should by now have gone elsewhere.
        self.on_overstay: Callable[[Backend], None] = lambda backend: None
        self._empty_by: dict[str, float] = {}
        self.outliers = Outliers(controller, on_change)
        self.adapters = FirstUseAdapters(lambda: (m.monitor for m in self._members.values()))
        self._controller = controller
        self._on_change = on_change
        self._on_eject = on_eject
        self._resolver = resolver
        self._dns_interval_s = dns_interval_s
        self._pools: list[PoolConnection] = []
        self._settings = HealthSettings()
        self._sources: dict[str, tuple[AddressSource, asyncio.Task[None]]] = {}
        self._servers: dict[str, WatchedServer] = {}  # by URL
        self._members: dict[str, _Member] = {}
        self._leaving: dict[str, _Member] = {}  # unwatched, and kept only for their last requests
        self._ssl_contexts: dict[str, ssl.SSLContext] = {}  # by pool
        self._probed = asyncio.Event()
        self._timer: asyncio.TimerHandle | None = None

    def apply(
        self,
        pools: Iterable[PoolConnection],
        health: HealthSettings | None = None,
        ssl_contexts: Mapping[str, ssl.SSLContext] | None = None,
    ) -> None:
        """Follow a new configuration. A backend that stays keeps its monitor and its health."""
        self._pools = list(pools)
        self._settings = health or HealthSettings()
        # Read now, while the files are known to be good, rather than when an address is discovered.
        self._ssl_contexts = dict(ssl_contexts or read_ca_files(self._pools))
        self._watch_sources()
        self._reconcile()
        if self._timer is None:
            self._tick()

    async def close(self) -> None:
        if self._timer is not None:
            self._timer.cancel()
        tasks: list[asyncio.Task[Any]] = [task for _, task in self._sources.values()]
        for task in tasks:
            task.cancel()
        for member in (self._members | self._leaving).values():
            tasks += member.monitor.stop()
            member.monitor.upstream.close()
        await asyncio.gather(*tasks, return_exceptions=True)

    @property
    def probed(self) -> bool:
        """Whether every backend known at start-up has been asked once, whatever it answered."""
        return self._probed.is_set()

    async def wait_probed(self) -> None:
        await self._probed.wait()

    def upstream(self, backend: Backend) -> Upstream:
        return self._monitor(backend).upstream

    def is_hosted(self, backend: Backend) -> bool:
        member = self._members.get(backend.name) or self._leaving.get(backend.name)
        return member is not None and member.monitor.hosted

    def is_vllm(self, backend: Backend) -> bool:
        member = self._members.get(backend.name) or self._leaving.get(backend.name)
        return member is not None and member.monitor.is_vllm

    def takes_stream_interval(self, backend: Backend) -> bool:
        member = self._members.get(backend.name)
        if member is None or not member.monitor.is_vllm:
            return False
        return member.monitor.takes_stream_interval(time.monotonic())

    def weights(self, backend: Backend, model: str | None) -> str | None:
        """Where it says that it loaded a model from, if it does."""
        member = self._members.get(backend.name) or self._leaving.get(backend.name)
        models = member.monitor.models if member else None
        root = models and models.cards.get(model or models.base or "", {}).get("root")
        return root if isinstance(root, str) else None

    def rest(self, backend: Backend, rest_s: float) -> None:
        """Send a hosted API nothing for this long."""
        if rest_s and (member := self._members.get(backend.name)):
            member.monitor.rest(rest_s)

    def health(self, backend: Backend) -> HealthStatus:
        return self.outliers.status(backend, self._monitor(backend).health.status)

    def model_cards(self) -> dict[str, dict[str, Any]]:
        cards: dict[str, dict[str, Any]] = {}
        for member in self._members.values():
            cards |= member.monitor.models.cards
        return cards

    def discovery_errors(self) -> dict[str, str]:
        return {name: source.error for name, (source, _) in self._sources.items() if source.error}

    def report_success(self, backend: Backend) -> None:
        if member := self._members.get(backend.name):
            member.monitor.health.note_progress()

    def report_work(self, backend: Backend, began_at: float) -> None:
        if member := self._members.get(backend.name):
            member.monitor.gauges.note_work(began_at, time.monotonic())

    def report_first_tokens(self, backend: Backend, count: int) -> None:
        if member := self._members.get(backend.name):
            member.monitor.unseen.first_tokens += count

    def works_unseen(self, backend: Backend, since: float, now: float) -> bool:
        """Whether the engine has all our requests, and generates tokens that no stream shows."""
        holds_all = backend.advancing_at >= min(since, now - BELIEVED_S)
        return holds_all and self._monitor(backend).unseen.made_since(since, now)

    def report_failure(self, backend: Backend, failure: Failure) -> None:
        if member := self._members.get(backend.name):
            member.monitor.note_failure(failure)

    def drain(self, name: str, draining: bool, within_s: float | None = None) -> bool:
        """An operator's order, which other gateways follow. False if there is no such backend.

        What it still runs after `within_s` is moved. A server's URL stands for all its ranks.
        """
        backends, server = self.named(name), server_of(name)
        if not backends and name not in self.drained:
            return False
        orders = {name: draining}
        if not draining:
            orders |= {each: False for each in self.drained if server_of(each) == name}
            if server != name and server in self.drained:  # its other ranks stay drained
                orders = {each.name: True for each in self.named(server)} | orders | {server: False}
        for each, order in orders.items():
            self.follow_drain(each, order, within_s)
            if self.on_drain is not None:
                self.on_drain(each, order, within_s)
        return True

    def named(self, name: str) -> list[Backend]:
        """One backend, or a server's ranks."""
        if watched := self._servers.get(name):
            return [monitor.backend for monitor in watched.monitors]
        return [self._members[name].monitor.backend] if name in self._members else []

    def is_drained(self, name: str) -> bool:
        return name in self.drained or server_of(name) in self.drained

    def follow_drain(self, name: str, draining: bool, within_s: float | None = None) -> None:
        self._empty_by.pop(name, None)
        if draining and within_s is not None:
            self._empty_by[name] = time.monotonic() + within_s
        if draining != (name in self.drained):
            log.info("backend drained" if draining else "backend put back", extra={"backend": name})
            self.drained ^= {name}
        for backend in self.named(name):
            self._controller.set_draining(backend, self.is_drained(backend.name))
            self.outliers.review(time.monotonic())
            self._on_change()

    def _monitor(self, backend: Backend) -> Monitor:
        return (self._members.get(backend.name) or self._leaving[backend.name]).monitor

    def _tick(self) -> None:
        self._timer = asyncio.get_running_loop().call_later(TICK_S, self._tick)
        now = time.monotonic()
        for member in self._members.values():
            member.monitor.tick(now)
        self.outliers.review(now)
        self.adapters.tick(now)
        for name in [name for name in self._leaving if name not in self._controller.backends]:
            self._leaving.pop(name).monitor.upstream.close()
        deadlines = {name: member.empty_by for name, member in self._leaving.items()}
        for name, at in (deadlines | self._empty_by).items():
            if at <= now:
                left = self._controller.backends.get(name)
                for backend in [left] if left else self.named(name):
                    if backend.requests:
                        self.on_overstay(backend)
        self._check_probed()

    def _went_down(self, backend: Backend) -> None:
        self.outliers.watch(backend)
        self.outliers.review(time.monotonic())
        self._on_eject(backend)

    def _changed(self) -> None:
        self._check_probed()
        self._on_change()

    def _check_probed(self) -> None:
        if self.probed or not all(source.asked for source, _ in self._sources.values()):
            return
        states = (member.monitor.health.state for member in self._members.values())
        if HealthState.STARTING not in states:
            self._probed.set()

    def _watch_sources(self) -> None:
        """A name that is now looked up in another way keeps its backends until that answers."""
        wanted = {url for pool in self._pools for url in pool.backends if is_discovered(url)}
        known: dict[str | None, list[DiscoveredBackend]] = {}
        for name in self._sources.keys() - wanted:
            source, task = self._sources.pop(name)
            task.cancel()
            known[urlsplit(name).hostname] = source.addresses
        for name in wanted - self._sources.keys():
            source = self._source_for(name)
            source.addresses = known.get(urlsplit(name).hostname, [])
            self._sources[name] = (source, keep_running("discovery", source.watch))

    def _source_for(self, url: str) -> AddressSource:
        if url.startswith(DNS_PREFIX):
            return DnsSource(url, self._reconcile, self._resolver, self._dns_interval_s)
        from backends.kubernetes.source import KubernetesSource  # its library is slow to import

        return KubernetesSource(url, self._reconcile)

    def _wanted(self) -> dict[str, tuple[str, _Endpoint]]:
        """Each backend's pool and endpoint. An address that two pools discover is the first's."""
        wanted: dict[str, tuple[str, _Endpoint]] = {}
        known, self._servers = self._servers, {}
        for pool in self._pools:
            context = self._ssl_contexts.get(pool.name)
            for url in pool.backends:
                found = (
                    self._sources[url][0].addresses
                    if url in self._sources
                    else [DiscoveredBackend(url)]
                )
                for address in found:
                    watched = self._servers.get(address.url) or known.get(address.url)
                    watched = watched or WatchedServer(
                        ModelServer(address.url, self._reconcile), []
                    )
                    self._servers[address.url] = watched
                    for name, rank in watched.server.backends().items():
                        endpoint = _Endpoint(
                            address,
                            pool.api_key,
                            context,
                            pool.connect_timeout_s,
                            pool.hosted,
                            rank,
                        )
                        wanted.setdefault(name, (pool.name, endpoint))
        return wanted

    def _reconcile(self) -> None:
        now = time.monotonic()
        wanted = self._wanted()
        for name in self._members.keys() - wanted.keys():
            self._remove(name, now)
        for name, (pool, endpoint) in wanted.items():
            backend = self._controller.add_backend(name, pool, now)
            member = self._members.get(name)
            if (
                member is None
                or member.monitor.backend is not backend
                or member.endpoint.hosted != endpoint.hosted
            ):
                self._add(backend, endpoint)
            elif member.endpoint != endpoint:
                member.monitor.upstream.close()
                member.monitor.upstream = endpoint.connect()
                member.endpoint = endpoint
            self._members[name].monitor.health.settings = self._settings
            self._controller.set_draining(backend, self.is_drained(name))
        self.outliers.review(now)
        self._changed()

    def _add(self, backend: Backend, endpoint: _Endpoint) -> None:
        if former := self._members.get(backend.name) or self._leaving.pop(backend.name, None):
            former.monitor.stop()
            self.outliers.forget(former.monitor.backend)
            former.monitor.upstream.close()
        upstream = endpoint.connect()
        monitor = Monitor(
            self._controller,
            backend,
            upstream,
            self._servers[endpoint.address.url],
            endpoint.rank,
            self._settings,
            self._changed,
            self._went_down,
            endpoint.hosted,
        )
        self._members[backend.name] = _Member(monitor, endpoint)
        self.outliers.watch(backend)

    def _remove(self, name: str, now: float) -> None:
        self._leaving[name] = member = self._members.pop(name)
        member.monitor.stop()
        self.outliers.forget(member.monitor.backend)
        self._controller.remove_backend(member.monitor.backend)
        if (server := server_of(name)) in self._servers:
            return  # it has other ranks now
        log.info("backend left its pool and is being drained", extra={"backend": name})
        if member.endpoint.address.server_name is None:
            return
        member.empty_by = now + TERMINATION_S
        for each in server, name:
            member.empty_by = min(member.empty_by, self._empty_by.get(each, math.inf))
            if each in self.drained:  # the address may go to a new pod, which nobody asked to drain
                self.drain(each, False)
