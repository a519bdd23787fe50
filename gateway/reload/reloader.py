"""Reloads the configuration on SIGHUP and when its files change: validate, then commit.

Files are polled, because that alone sees every kind of change: a write in place, a rename, a
ConfigMap's repointed link, a network file system. All reading happens off the event loop.
"""

import asyncio
import contextlib
import logging
import os
import threading
from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

from backends.background import keep_running
from gateway.child_process import ChildProcess
from gateway.config.load import load_settings
from gateway.config.problems import ConfigError
from gateway.config.settings import Settings
from gateway.reload.truncation import lost_only_its_end, why_cut_short

POLL_INTERVAL_S = 0.25
# A file that has only lost its end may still be being written, so it must stay so for this long.
SHORTENED_POLLS = 8
# Files within this size, together, take some milliseconds to read. Larger ones get a process.
THREAD_BYTES = 8 * 1024
CHILD_TIMEOUT_S = 120.0  # far more than the largest file takes


class _FileStamp(NamedTuple):
    inode: int
    size: int
    modified_ns: int
    changed_ns: int


_Stamps = dict[str, _FileStamp | None]

log = logging.getLogger(__name__)


class Reloader:
    """`apply` may refuse new settings by raising. `on_result` hears of every attempt."""

    def __init__(
        self,
        path: Path | str,
        settings: Settings,
        apply: Callable[[Settings], Awaitable[None]],
        on_result: Callable[[str | None, Sequence[str]], None],
        poll_interval_s: float = POLL_INTERVAL_S,
    ) -> None:
        self._path = path
        self._settings = settings
        self._apply = apply
        self._on_result = on_result
        self._poll_interval_s = poll_interval_s
        self._watched = {str(path), *settings.sources}
        self._tried: _Stamps = {}  # empty at first, as a file may have changed during start-up
        self._refused = False
        self._triggered = asyncio.Event()
        self._task: asyncio.Task[None] | None = None

    def start(self) -> None:
        if os.path.exists(self._path) and not os.path.isfile(self._path):
            log.info("%s can be read only once, so it will not be reloaded", self._path)
            return
        self._task = keep_running("the watch of the configuration", self._watch)

    def trigger(self) -> None:
        """Reload now, changed or not. Signals that come during a reload make one more."""
        self._triggered.set()

    async def close(self) -> None:
        if self._task is not None:
            self._task.cancel()
            await asyncio.wait([self._task])

    async def _watch(self) -> None:
        previous: _Stamps = {}
        while True:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(self._poll_interval_s):
                    await self._triggered.wait()
            asked = self._triggered.is_set()
            self._triggered.clear()
            stamps = await asyncio.to_thread(_stamps, self._watched)
            # Wait for two polls to agree, so as not to read a file in the middle of its writing.
            if asked or (stamps != self._tried and stamps == previous):
                await self._reload(stamps, asked)
            previous = stamps

    async def _reload(self, stamps: _Stamps, asked: bool) -> None:
        self._tried = stamps
        old = self._settings
        try:
            new = await asyncio.to_thread(self._load, stamps)
            if new.sources == old.sources and not asked and not self._refused:
                return
            patience = SHORTENED_POLLS if lost_only_its_end(old, new) and not asked else 0
            if not await self._stays(stamps, patience):
                if asked:
                    self.trigger()
                return
            new, needs_restart = _keep_what_needs_a_restart(old, new)
            await self._apply(new)
        except Exception as error:  # whatever went wrong, the old policy serves and we watch on
            self._refuse(error)
            return
        self._settings, self._refused = new, False
        self._watched = {str(self._path), *new.sources}
        log.info("configuration reloaded", extra={"file": str(self._path)})
        for warning in new.warnings:
            if warning not in old.warnings:
                log.warning("%s", warning)
        if needs_restart:
            log.warning("a restart is needed to change %s", ", ".join(needs_restart))
        self._on_result(None, needs_restart)

    def _load(self, stamps: _Stamps) -> Settings:
        size = sum(stamp.size for stamp in stamps.values() if stamp)
        load = load_settings if size <= THREAD_BYTES else _load_in_child
        new = load(self._path, overrides=self._settings.overrides)
        if reason := why_cut_short(self._settings, new):
            raise ConfigError(f"{self._path}: {reason}")
        return new

    async def _stays(self, stamps: _Stamps, polls: int) -> bool:
        """Whether the files are as they were before they were read, and stay so for some polls."""
        for poll in range(polls + 1):
            if poll:
                await asyncio.sleep(self._poll_interval_s)
            if await asyncio.to_thread(_stamps, stamps) != stamps:
                return False
        return True

    def _refuse(self, error: Exception) -> None:
        cause = str(error) or type(error).__name__
        if isinstance(error, ConfigError):
            # A key file that is still to be created must bring on another try.
            self._watched = {str(self._path), *self._settings.sources, *error.files}
        self._refused = True
        log.error("reload refused; the old configuration stays in force: %s", cause)
        self._on_result(cause, ())


def _load_in_child(path: Path | str, overrides: Mapping[str, str]) -> Settings:
    with contextlib.closing(ChildProcess()) as child:
        deadline = threading.Timer(CHILD_TIMEOUT_S, child.kill)
        deadline.start()
        try:
            loaded = child.call(partial(_settings_or_error, path, overrides))
        except ChildProcessError as error:
            raise ConfigError(f"{path}: cannot read the file: {error}") from error
        finally:
            deadline.cancel()
    if isinstance(loaded, ConfigError):
        raise loaded
    return loaded


def _settings_or_error(path: Path | str, overrides: Mapping[str, str]) -> Settings | ConfigError:
    try:
        return load_settings(path, overrides=overrides)
    except ConfigError as error:
        return error


def _stamps(names: Iterable[str]) -> _Stamps:
    stamps: _Stamps = {}
    for name in names:
        try:
            status = os.stat(name)
        except (OSError, ValueError):
            stamps[name] = None
        else:
            stamps[name] = _FileStamp(
                status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns
            )
    return stamps


def _keep_what_needs_a_restart(old: Settings, new: Settings) -> tuple[Settings, list[str]]:
    """The settings to put in force, and the names of those that had to keep their old values."""
    pairs = {
        "listen": (old.listen, new.listen),
        "admin_listen": (old.admin_listen, new.admin_listen),
        "tls": (old.tls, new.tls),
        "redis": (old.redis, new.redis),
        "logging.format": (old.logging.format, new.logging.format),
    }
    kept = replace(
        new,
        listen=old.listen,
        admin_listen=old.admin_listen,
        tls=old.tls,
        redis=old.redis,
        logging=replace(new.logging, format=old.logging.format),
    )
    return kept, [name for name, (before, after) in pairs.items() if before != after]
