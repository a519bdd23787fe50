"""The running program: it builds the parts, starts them in order, and stops them in reverse."""

import asyncio
import contextlib
import gc
import logging
import os
import signal
import ssl
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING

import uvloop

from admission.backend import Backend
from admission.controller import Controller
from backends.background import keep_running
from backends.manager import BackendManager, read_ca_files
from gateway.admin.app import admin_app
from gateway.admin.server import AdminServer
from gateway.config.settings import Settings
from gateway.driver import AdmissionDriver
from gateway.http.listener import Listener, StartError, raise_open_file_limit, server_context
from gateway.http.server import ClientServer
from gateway.proxy.router import HttpRouter
from gateway.proxy.services import Services
from gateway.reload.reloader import Reloader
from gateway.sizing.errors import TokenizerError
from gateway.sizing.sizer import Sizer
from gateway.sizing.tokenizer import Tokenizer, load_tokenizers
from gateway.telemetry.hub import Telemetry
from gateway.telemetry.logs import configure_logging
from gateway.telemetry.trace_writer import Recorder
from gateway.telemetry.watch import log_diagnosis
from gateway.tracing.environment import transport_from

if TYPE_CHECKING:
    from gateway.cluster.member import Cluster
    from gateway.tracing.export import Tracing

log = logging.getLogger(__name__)

FROZEN_PATIENCE_S = 1.0  # an answer on a frozen backend is given this long to show output
# Python's default of 700 collects every few requests, and soon walks every open stream's objects.
# A collection pauses every stream, so the two young generations are small, and the old one's rare.
GC_THRESHOLDS = (5000, 0, 200)


class Gateway:
    def __init__(self, settings: Settings, config_path: Path | None = None) -> None:
        self.settings = settings
        self.config_path = config_path
        self.url = ""  # known once it has started
        self.admin_url = ""
        self.controller = Controller(settings.policy)
        self.telemetry = Telemetry(self.controller, settings.logging.access)
        self.driver = AdmissionDriver(self.controller, self.telemetry.tally.total.outcomes)
        self.fleet = BackendManager(self.controller, self.driver.wake, self._on_eject)
        self.fleet.on_overstay = self._on_overstay
        self.sizer = Sizer()
        self.services = Services(
            settings, self.controller, self.driver, self.fleet, self.sizer, self.telemetry
        )
        self.reloader: Reloader | None = None
        if config_path is not None:
            self.reloader = Reloader(config_path, settings, self.apply, self.telemetry.reloaded)
        self.cluster: Cluster | None = None
        router = HttpRouter(self.services)
        self._server = ClientServer(settings, router.handle, router.on_http_refusal)
        self._listener: Listener | None = None
        self._started_parts = contextlib.AsyncExitStack()

    async def start(self) -> None:
        """Return once both ports accept. Raises StartError, and then leaves nothing behind."""
        try:
            await self._start(self._started_parts)
        except BaseException:
            await self.stop()
            raise

    async def _start(self, started: contextlib.AsyncExitStack) -> None:
        settings = self.settings
        self._listener = listener = Listener(settings.listen, "listen", settings.tls)
        started.callback(listener.close)
        admin_listener = Listener(settings.admin_listen, "admin_listen")
        started.callback(admin_listener.close)
        self.url, self.admin_url = listener.url, admin_listener.url

        started.push_async_callback(self.sizer.close)
        self.sizer.configure(settings.policy.aliases, await _tokenizers(settings))
        self.telemetry.recorder = _recorder(settings, self.controller, self._fleet_salt)
        started.push_async_callback(self._close_recorder)
        self.telemetry.start()
        started.push_async_callback(self.telemetry.close)
        if tracing := _tracing():
            self.services.tracing = tracing
            started.push_async_callback(tracing.close)
        self.driver.start()
        started.callback(self.driver.close)

        started.push_async_callback(self.fleet.close)
        started.push_async_callback(self.services.rehearsals.close)
        if settings.redis is not None:
            from gateway.cluster.member import Cluster  # redis-py is slow to import

            self.cluster = Cluster(
                settings.redis, self.controller, self.fleet, self.sizer, self.driver.wake
            )
            started.push_async_callback(self.cluster.leave)
        self.fleet.apply(settings.connections.values(), settings.health, _ssl_contexts(settings))
        started.callback(asyncio.create_task(self._become_ready()).cancel)
        started.callback(keep_running("the diagnosis", lambda: log_diagnosis(self)).cancel)

        started.push_async_callback(AdminServer(admin_app(self), admin_listener.sock).close)
        started.push_async_callback(self._server.close)
        self._server.start(listener, self.services.connections)
        started.push_async_callback(listener.stop)
        if self.reloader is not None:
            self.reloader.start()
            started.push_async_callback(self.reloader.close)

        for warning in settings.warnings:
            log.warning(warning)
        log.info("serving clients on %s, and the dashboard on %s", self.url, self.admin_url)

    async def _become_ready(self) -> None:
        await self.fleet.wait_probed()
        if self.cluster is not None:
            await self.cluster.join()
        self.services.started.set()

    async def apply(self, settings: Settings) -> None:
        """Put new settings in force. All that can fail comes first, and changes nothing."""
        previous = self.settings
        tokenizers = await _tokenizers(settings)
        tls_context = server_context(settings.tls) if settings.tls else None
        ssl_contexts = _ssl_contexts(settings)
        recorder = former_recorder = self.telemetry.recorder
        if settings.recording != previous.recording:
            recorder = _recorder(settings, self.controller, self._fleet_salt)

        if self._listener is not None and self._listener.tls_context and tls_context:
            self._listener.tls_context = tls_context
        self.settings = self._server.settings = settings
        self.services.apply(settings)
        self.sizer.configure(settings.policy.aliases, tokenizers)
        self.controller.set_policy(settings.policy, time.monotonic())
        self.fleet.apply(settings.connections.values(), settings.health, ssl_contexts)
        self.telemetry.access_log = settings.logging.access
        self.telemetry.recorder = recorder
        if settings.logging.level != previous.logging.level:
            configure_logging(settings.logging.level, settings.logging.format)
        self.driver.wake()
        if former_recorder is not None and former_recorder is not recorder:
            await asyncio.to_thread(former_recorder.close)

    async def drain(self) -> None:
        """Fail /ready, stop accepting after the delay, and wait for the requests that remain."""
        shutdown = self.settings.shutdown
        self.services.stopping = self._server.retiring = True
        log.info("shutting down: requests have %g s, or until a second signal", shutdown.grace_s)
        await asyncio.sleep(shutdown.delay_s)
        self._stop_accepting()
        try:
            async with asyncio.timeout(shutdown.grace_s):
                await self._server.wait_idle()
        except TimeoutError:
            log.warning("the grace period is over, so the remaining requests get an error")

    async def stop(self) -> None:
        """Stop now. A request that is still open is told so."""
        self._stop_accepting()
        await self._started_parts.aclose()

    def _stop_accepting(self) -> None:
        self.services.stopping = self._server.retiring = True
        self.services.accepting = False
        if self._listener is not None:
            self._listener.close()

    def _fleet_salt(self) -> bytes | None:
        return self.cluster.recording_salt if self.cluster else None

    async def _close_recorder(self) -> None:
        if self.telemetry.recorder is not None:
            await asyncio.to_thread(self.telemetry.recorder.close)

    def _on_overstay(self, backend: Backend) -> None:
        for attempt in [each for each in self.services.attempts if each.backend is backend]:
            attempt.move_off(backend)
        self.driver.wake()

    def _on_eject(self, backend: Backend) -> None:
        """Time out its open attempts: soon if it is frozen, later if it only stopped listening."""
        health, stall_timeout_s = self.fleet.health(backend), self.settings.health.stall_timeout_s
        for attempt in self.services.attempts:
            if attempt.backend is not backend:
                continue
            if health.asleep:
                if not attempt.committed:  # one that has begun goes on when the engine wakes
                    attempt.expect_output(0)
            elif health.frozen or attempt.streams:
                attempt.expect_output(FROZEN_PATIENCE_S if health.frozen else stall_timeout_s)


async def _tokenizers(settings: Settings) -> Mapping[str, Tokenizer]:
    if not settings.tokenizers:
        return {}
    try:
        return await asyncio.to_thread(load_tokenizers, settings.tokenizers)
    except TokenizerError as error:
        raise StartError(str(error)) from error


def _ssl_contexts(settings: Settings) -> dict[str, ssl.SSLContext]:
    try:
        return read_ca_files(settings.connections.values())
    except OSError as error:
        raise StartError(str(error)) from error


def _tracing() -> "Tracing | None":
    try:
        if (transport := transport_from(os.environ)) is None:
            return None
        from gateway.tracing.export import Tracing  # the SDK is slow to import

        tracing = Tracing(transport)
    except (ValueError, OSError) as error:
        raise StartError(f"Cannot set tracing up from the OTEL_ variables: {error}") from error
    log.info("exporting spans", extra={"transport": transport})
    return tracing


def _recorder(
    settings: Settings, controller: Controller, fleet_salt: Callable[[], bytes | None]
) -> Recorder | None:
    if settings.recording is None:
        return None
    try:
        return Recorder(settings.recording, controller.backends, fleet_salt)
    except OSError as error:
        raise StartError(f"Cannot record to {settings.recording.directory}: {error}") from error


def prepare_process(settings: Settings) -> None:
    """Set up logging, the open-file limit and the collector for a process that serves."""
    configure_logging(settings.logging.level, settings.logging.format)
    raise_open_file_limit()
    gc.freeze()
    gc.set_threshold(*GC_THRESHOLDS)


def serve(settings: Settings, config_path: Path | None = None) -> None:
    """Run until SIGTERM or SIGINT. A second one cuts the wait short. Raises StartError."""
    prepare_process(settings)
    uvloop.run(_run(Gateway(settings, config_path)))


async def _run(gateway: Gateway) -> None:
    loop = asyncio.get_running_loop()
    stop_signals = asyncio.Semaphore(0)
    for number in (signal.SIGTERM, signal.SIGINT):
        loop.add_signal_handler(number, stop_signals.release)
    loop.add_signal_handler(signal.SIGHUP, _on_hangup, gateway)

    await gateway.start()
    try:
        await stop_signals.acquire()
        waits = [asyncio.create_task(gateway.drain()), asyncio.create_task(stop_signals.acquire())]
        await asyncio.wait(waits, return_when=asyncio.FIRST_COMPLETED)
        for task in waits:
            task.cancel()
    finally:
        await gateway.stop()


def _on_hangup(gateway: Gateway) -> None:
    if gateway.reloader is not None:
        gateway.reloader.trigger()
    else:
        log.warning("SIGHUP is ignored: the gateway was started from flags, and has no file")
