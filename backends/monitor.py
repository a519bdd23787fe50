"""Watches one backend: reads what it says about itself, and gathers the evidence for its health.

The fleet's one timer calls `tick`, which starts whichever checks are due. Each kind of check has
at most one call in flight, so a backend that hangs holds a few sockets and delays nobody.

The ranks of one server have a monitor each. Whichever is first due fetches a page for them all.
"""

import asyncio
import logging
import math
import random
import time
from collections.abc import Callable, Coroutine
from dataclasses import replace
from typing import Any, NamedTuple

from admission.backend import Backend
from admission.controller import Controller
from admission.signals import BackendInfo, EngineLoad
from backends.engines.scrape import Scrape
from backends.failure import Failure
from backends.health.gauges import Gauges
from backends.health.state import (
    Health,
    HealthSettings,
    HealthState,
    Liveness,
    ProbeResult,
    Sleep,
    WorkInFlight,
)
from backends.health.unseen_tokens import UnseenTokens
from backends.http.upstream import Reply, Upstream, UpstreamError
from backends.server import ModelServer
from backends.vllm.metrics import Models, read_models
from backends.vllm.probe import probe

LIVENESS_INTERVAL_S = 2.0  # under vLLM's 5 s keep-alive, so the connection is reused
EJECTED_LIVENESS_INTERVAL_S = 0.5  # with a probe and a re-read, a return takes under 3 s
IDLE_SCRAPE_INTERVAL_S = 4.0  # scrapes are most of what an idle fleet costs to watch
MODELS_INTERVAL_S = 5.0  # how soon a new adapter is routable
FETCH_TIMEOUT_S = 2.0  # a scrape takes vLLM about 14 ms; a late one is too stale to use
REREAD_TIMEOUT_S = 1.0  # how long a return or a start waits for metrics that may never come

log = logging.getLogger(__name__)

_Check = Callable[[], Coroutine[Any, Any, object]]
_NO_WORK = WorkInFlight()
_KEY_ADVICE = "set the pool's api_key, or --backend-api-key, to the key that vLLM was given"
_MODELS_ADVICE = {401: _KEY_ADVICE, 403: _KEY_ADVICE, 404: "check that the URL is vLLM's own"}


class WatchedServer(NamedTuple):
    server: ModelServer
    monitors: list["Monitor"]  # each enters itself, and leaves as it is stopped


class Monitor:
    def __init__(
        self,
        controller: Controller,
        backend: Backend,
        upstream: Upstream,
        watched: WatchedServer,
        rank: int | None,
        settings: HealthSettings,
        on_change: Callable[[], None],
        on_eject: Callable[[Backend], None],
        hosted: bool = False,
    ) -> None:
        """A `hosted` API is asked nothing: it has no metrics, and would charge for a probe."""
        self.hosted = hosted
        self.backend = backend
        self.upstream = upstream
        self.health = Health(settings, time.monotonic())
        self.models = Models({})
        self.gauges = Gauges()
        self.unseen = UnseenTokens()
        self._server, self._ranks = watched
        self._rank = rank
        self._controller = controller
        self._on_change = on_change
        self._on_eject = on_eject
        self._cache = BackendInfo()
        self._loadable: frozenset[str] = frozenset()
        self._info: BackendInfo | None = None
        self._load: EngineLoad | None = None
        self._events = backend.events
        self._listening = True  # the last check got a connection
        self._answering = True  # and /health replied on it
        self._error = ""  # why the last check got no reply
        self._failure: Failure | None = None
        self._models_status = 200
        self._reported = (HealthState.STARTING, False, False)
        self._tasks: dict[_Check, asyncio.Task[object]] = {}
        self._rests_until = -math.inf  # ticks before this have nothing to do, unless work comes
        self._ranks.append(self)
        self._start_meeting()

    @property
    def is_vllm(self) -> bool:
        """If its models need a key that we lack, its metrics tell: they are then read as vLLM's."""
        card = self.models.cards.get(self.models.base or "")
        return self._load is not None if card is None else card.get("owned_by") == "vllm"

    def rest(self, rest_s: float) -> None:
        now = time.monotonic()
        self._rests_until = max(self._rests_until, now + rest_s)
        self._controller.set_available(self.backend, False, now)

    def set_loadable(self, adapters: frozenset[str]) -> None:
        """Adapters that it does not list yet, and will load when a request names one."""
        if adapters != self._loadable:
            self._loadable = adapters
            self._describe()

    def takes_stream_interval(self, now: float) -> bool:
        """False until the server has shown that it does, which this sets out to learn."""
        if now >= self._server.ask_interval_at:
            self._start(self._ask_about_interval)
        return now < self._server.takes_interval_until

    async def _ask_about_interval(self) -> None:
        await self._server.ask_about_interval(self.upstream, self.models.base)

    def tick(self, now: float) -> None:
        if self.hosted:
            if now >= self._rests_until and not self.backend.available:
                self._controller.set_available(self.backend, True, now)
                self._on_change()
            return
        if now < self._rests_until and not self.backend.requests:
            return
        health = self.health
        if health.state is HealthState.STARTING:
            self._start_meeting()
            return
        if self.backend.events != self._events:
            self._events = self.backend.events
            health.note_progress()
        health.tick(self._work(now), now)
        self._report(now)

        due_at = [self._start_every(*each, now) for each in self._schedule().items()]
        self._rests_until = min(due_at) if health.at_rest else -math.inf
        if (health.available or self._listening) and health.wants_probe(now):
            self._start(self._probe)

    def note_failure(self, failure: Failure) -> None:
        now = time.monotonic()
        if self.hosted:
            return
        if failure in (Failure.CONNECT, Failure.TIMEOUT) and self._controller.loop.stood_still(now):
            return  # the gateway itself stalled, so the timeout says nothing of the backend
        if failure is Failure.CONNECT:
            self._server.note_down()
        for each in self._ranks if failure is Failure.CONNECT else [self]:
            each.health.note_failure(failure, now)
            each._report(now)

    def stop(self) -> list[asyncio.Task[object]]:
        """Cancel the checks in flight, and return them for a caller that wants to wait."""
        if self in self._ranks:
            self._ranks.remove(self)
        for task in self._tasks.values():
            task.cancel()
        return list(self._tasks.values())

    def _schedule(self) -> dict[_Check, float]:
        """The checks that repeat in the present state, with their intervals."""
        is_idle = self.backend.idle and self._load is not None and self._load.running == 0
        scrape_s = IDLE_SCRAPE_INTERVAL_S if is_idle else self.backend.scrape_interval_s
        if self.health.available:
            return {
                self._check_liveness: LIVENESS_INTERVAL_S,
                self.read_models: MODELS_INTERVAL_S,
                self._scrape: scrape_s,
            }
        if self.health.asleep:  # only its metrics tell when it wakes
            scrape_s = EJECTED_LIVENESS_INTERVAL_S
        if self._listening:
            return {self._check_liveness: EJECTED_LIVENESS_INTERVAL_S, self._scrape: scrape_s}
        return {self._check_liveness: EJECTED_LIVENESS_INTERVAL_S}

    def _work(self, now: float) -> WorkInFlight:
        backend = self.backend
        if not backend.requests:
            return _NO_WORK
        owed = backend.progress_owed(now)
        return WorkInFlight(
            owed=owed.any_unpaused,
            visible=self.gauges.show_progress(now) or owed.any_stream,
            full=owed.full,
            prefill_s=owed.prefill_s,
        )

    def _start_every(self, check: _Check, interval_s: float, now: float) -> float:
        """Start the check if it is due, and return when it is next due."""
        name, started_at = check.__name__, self._server.check_started_at
        if name not in started_at:
            # Spread the backends out, or all of their checks would land on one tick for ever.
            started_at[name] = now - random.random() * interval_s
        if now - started_at[name] >= interval_s and check not in self._tasks:
            started_at[name] = now
            self._start(check)
        return started_at[name] + interval_s

    def _start(self, check: _Check) -> None:
        if check not in self._tasks:
            self._tasks[check] = task = asyncio.create_task(check())
            task.add_done_callback(lambda _: self._tasks.pop(check))

    def _start_meeting(self) -> None:
        if not any(each._meet in each._tasks for each in self._ranks):
            self._start(self._meet)

    async def _meet(self) -> None:
        answered = self.hosted or await self._read_all()
        now = time.monotonic()
        for each in self._ranks:
            each.health.note_first_contact(answered, now)
            each._report(now)

    async def _read_all(self) -> bool:
        """Returns whether it answered."""
        reader = self._server.reader
        _, listed, _ = await asyncio.gather(
            self._check_liveness(), self.read_models(), self._scrape(REREAD_TIMEOUT_S)
        )
        if self._server.reader is not reader:  # its models have named another engine
            await self._scrape(REREAD_TIMEOUT_S)
        return self._answering or listed

    async def _check_liveness(self) -> None:
        reply = await self._get("/health", FETCH_TIMEOUT_S)
        for each in self._ranks:
            each._note_liveness(reply)

    def _note_liveness(self, reply: Reply | None) -> None:
        if reply is None and self._failure is Failure.LOCAL and self.health.available:
            return  # the gateway could not send the check
        if reply is None:
            liveness = Liveness.SILENT
        else:
            liveness = Liveness.FAILING if reply.status >= 500 else Liveness.PASSING
        answers_again = reply is not None and not self._answering
        if answers_again and not self.health.available and self._probe in self._tasks:
            # A probe sent to a host that has since restarted would wait out its whole timeout.
            self._tasks[self._probe].cancel()
        self._answering = reply is not None
        now = time.monotonic()
        self.health.note_liveness(liveness, now)
        self._report(now)

    async def read_models(self) -> bool:
        """Returns whether it answered.

        If it wants a key that we lack, it is taken to serve any model.
        """
        reply = await self._get("/v1/models", FETCH_TIMEOUT_S)
        if reply is None:
            return False
        if reply.status == 200:
            models = read_models(reply.body) or self.models
            self._server.note_models(models)
            for each in self._ranks:
                each.models = models
                each._describe()
        elif reply.status != self._models_status and reply.status in _MODELS_ADVICE:
            log.warning(
                "/v1/models answers %d, so the backend's models and context length are unknown: %s",
                reply.status,
                _MODELS_ADVICE[reply.status],
                extra={"backend": self.backend.name},
            )
        self._models_status = reply.status
        return True

    async def _scrape(self, timeout_s: float = FETCH_TIMEOUT_S) -> None:
        asked_at = time.monotonic()
        server = self._server
        scrape = await server.reader.scrape(lambda path: self._get(path, timeout_s))
        if scrape is None or asked_at < server.scrape_asked_at:  # a later one has overtaken it
            return
        server.scrape_asked_at = asked_at
        for each in self._ranks:
            each._note_scrape(scrape, asked_at)
        await server.count_ranks(scrape, self.upstream, self.models.base)

    def _note_scrape(self, scrape: Scrape, asked_at: float) -> None:
        self._note_sleep(scrape.sleep)
        if self._rank is None:
            metrics = scrape.whole
        elif len(scrape.ranks) == self._server.ranks:
            metrics = scrape.ranks[self._rank]
        else:
            return
        if metrics.cache is not None and metrics.cache != self._cache:
            self._cache = metrics.cache
            self._describe()
        if metrics.load is None:
            return
        if self._load is not None and metrics.load != self._load:
            self.health.note_progress()
        now = time.monotonic()
        self.gauges.note_scrape(scrape.page, asked_at, metrics.load != self._load, now)
        self.unseen.note_scrape(metrics.load, self.backend.events, now)
        self._load = metrics.load
        self._controller.observe_load(self.backend, metrics.load, now)
        self._on_change()

    def _note_sleep(self, sleep: Sleep) -> None:
        now, was_asleep = time.monotonic(), self.health.asleep
        self.health.note_sleep(sleep, now)
        if self.health.asleep and not was_asleep and self._probe in self._tasks:
            self._tasks[self._probe].cancel()  # its result would predate the sleep
        self._report(now)

    async def _probe(self) -> None:
        timeout_s, began_at = self.health.settings.stall_timeout_s, time.monotonic()
        if self.health.available:
            result = await probe(self.upstream, self.models.base, timeout_s)
        else:  # it may have restarted, with another model or another cache size
            await self.read_models()
            result = await probe(self.upstream, self.models.base, timeout_s)
            if result in (ProbeResult.PASSED, ProbeResult.IMPOSSIBLE):
                await self._scrape(REREAD_TIMEOUT_S)
        now = time.monotonic()
        if result is ProbeResult.PASSED:
            self.gauges.note_work(began_at, now)
        self.health.note_probe(result, now)
        self._report(now)

    async def _get(self, path: str, timeout_s: float) -> Reply | None:
        try:
            reply = await self.upstream.fetch("GET", path, timeout_s=timeout_s)
        except UpstreamError as error:
            for each in self._ranks:
                each._error, each._failure = str(error), error.failure
                each._listening = error.failure is not Failure.CONNECT
            if not self._listening:
                self.note_failure(Failure.CONNECT)
            return None
        for each in self._ranks:
            each._listening, each._error = True, ""
        return reply

    def _describe(self) -> None:
        if not self.health.available:
            return
        info = self.models.added_to(self._cache, self._loadable)
        if self._rank is not None:
            info = replace(info, ranks=self._server.ranks, server=self._server.url)
        if info != self._info:
            self._info = info
            self._controller.describe(self.backend, info)
            self._on_change()

    def _report(self, now: float) -> None:
        """Pass on any change in health."""
        health = self.health
        if not health.at_rest:
            self._rests_until = -math.inf
        before, was_frozen, was_asleep = self._reported
        if (health.state, health.frozen, health.asleep) == self._reported:
            return
        self._reported = (health.state, health.frozen, health.asleep)
        name = self.backend.name
        if health.state is not HealthState.EJECTED:
            if before is HealthState.EJECTED:
                log.info("backend is back", extra={"backend": name})
            if before in (HealthState.STARTING, HealthState.EJECTED):
                self._describe()
                self._controller.set_available(self.backend, True, now)
        elif before is not HealthState.EJECTED:
            facts = {"backend": name, "reason": health.status.reason}
            if self._error:
                facts["error"] = self._error
            log.warning("backend ejected", extra=facts)
            self._controller.set_available(self.backend, False, now)
            self._on_eject(self.backend)
        elif (health.frozen and not was_frozen) or (health.asleep and not was_asleep):
            self._on_eject(self.backend)
        self._on_change()
