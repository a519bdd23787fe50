"""What tests on real sockets share. The fixtures in conftest.py are built from these."""

import asyncio
import contextlib
import inspect
import itertools
import os
import re
import shutil
import signal
import socket
import subprocess
import sys
import textwrap
import time
from dataclasses import replace
from pathlib import Path

import httpx
import pytest

from capacity.replica.server import ReplicaServer
from capacity.replica.settings import ReplicaSettings

ROOT = Path(__file__).parent.parent
WEIR = str(Path(sys.executable).with_name("weir"))
PATIENCE_S = 60  # only ever used up by a failing test, so it can suit the slowest machine
# Below the ports that the kernel hands out, and in a block of this process's own. One of the
# kernel's could go to another worker's socket before the program that it is meant for has started.
_FIRST_PORT = 10_000 + os.getpid() % 220 * 100
_PORTS = itertools.cycle(range(_FIRST_PORT, _FIRST_PORT + 100))


def free_port():
    for port in itertools.islice(_PORTS, 100):
        with contextlib.suppress(OSError), socket.create_server(("127.0.0.1", port)):
            return port
    raise AssertionError(f"the hundred ports from {_FIRST_PORT} are all in use")


def require_program(name, how_to_get):
    """The path of a system program. Without it the test is skipped."""
    search_path = os.pathsep.join([os.environ.get("PATH", ""), "/usr/sbin"])
    return shutil.which(name, path=search_path) or pytest.skip(f"needs {name}: {how_to_get}")


async def wait_until(condition, timeout_s=PATIENCE_S, interval_s=0.01):
    """Returns the first true value of `condition()`, which may be a coroutine function."""
    deadline = time.monotonic() + timeout_s
    while True:
        value = condition()
        if inspect.isawaitable(value):
            value = await value
        if value:
            return value
        if time.monotonic() > deadline:
            raise AssertionError(f"still false after {timeout_s} s: {condition}")
        await asyncio.sleep(interval_s)


def chat(text="Say hello.", **fields):
    return {
        "model": "sim",
        "messages": [{"role": "user", "content": text}],
        "max_tokens": 4,
    } | fields


def metric(page, name, **labels):
    """The sum of the series on a Prometheus page that have this name and these labels."""
    series = re.findall(rf"^{re.escape(name)}(\{{.*\}})? (\S+)$", page, re.MULTILINE)
    wanted = [f'{label}="{value}"' for label, value in labels.items()]
    return sum(float(value) for found, value in series if all(pair in found for pair in wanted))


class WatchedReplica(ReplicaServer):
    """A simulated replica that logs its requests and can misbehave on any path."""

    def __init__(self, slowdown=0.1, **settings):
        super().__init__(ReplicaSettings(slowdown=slowdown, **settings))
        self.requests = []
        self._overrides = {}

    @property
    def sequences(self):
        return self.driver.sequences

    @property
    def peak_sequences(self):
        return self.driver.peak_sequences

    def count(self, path):
        return sum(request.path == path for request in self.requests)

    def override(self, path, status=200, body=b"", delay_s=0):
        def reply(exchange):
            timer = asyncio.get_running_loop().call_later(delay_s, exchange.reply, status, body)
            exchange.on_disconnect = timer.cancel

        self._overrides[path] = reply

    def hang(self, path):
        self._overrides[path] = lambda exchange: None

    def restore(self, path):
        del self._overrides[path]

    async def restart(self, **settings):
        await self.kill()
        self.settings = replace(self.settings, **settings)
        await self.start()

    def handle(self, exchange):
        self.requests.append(exchange)
        self._overrides.get(exchange.path, super().handle)(exchange)


def with_addresses(config, port=0, admin_port=0):
    """Adds listen addresses, at the end so that line numbers stay, unless the text has its own."""
    config = textwrap.dedent(config).rstrip() + "\n"
    for setting, number in (("listen", port), ("admin_listen", admin_port)):
        if not re.search(rf"^{setting}:", config, re.MULTILINE):
            config += f"{setting}: 127.0.0.1:{number}\n"
    return config


@contextlib.asynccontextmanager
async def running_gateway(config, wait_probed=True):
    from gateway.app import Gateway
    from gateway.config.load import settings_from_text

    gateway = Gateway(settings_from_text(with_addresses(config)))
    await gateway.start()
    try:
        if wait_probed:
            await wait_until(lambda: gateway.fleet.probed)
        yield gateway
    finally:
        await gateway.stop()


class Program:
    """A child process in a group of its own, whose output goes to a file.

    It belongs to no event loop, so it can outlive a test.
    """

    def __init__(self, command, log_path, env=None):
        self._command = [str(word) for word in command]
        self._log_path = log_path
        self._env = os.environ | (env or {})
        self.process = None

    async def spawn(self):
        with self._log_path.open("ab") as log:
            self.process = subprocess.Popen(
                self._command,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                env=self._env,
                cwd=self._log_path.parent,
                start_new_session=True,
            )

    async def wait_for_http(self, url, timeout_s=PATIENCE_S):
        async with httpx.AsyncClient(trust_env=False) as client:

            async def answers():
                assert self.process.poll() is None, f"it exited:\n{self.output()[-4000:]}"
                with contextlib.suppress(httpx.TransportError):
                    return (await client.get(url)).is_success

            await wait_until(answers, timeout_s, interval_s=0.1)

    def output(self):
        return self._log_path.read_text(errors="replace")

    def send_signal(self, number):
        self.process.send_signal(number)

    async def wait(self, timeout_s=PATIENCE_S):
        await wait_until(lambda: self.process.poll() is not None, timeout_s)
        return self.process.returncode

    async def kill(self):
        """Ends its children too."""
        if self.process is not None:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self.process.pid, signal.SIGKILL)
            await self.wait()
            self.process = None


class GatewayProcess(Program):
    """`weir serve --config`."""

    def __init__(self, config, directory, env=None):
        self._ports = free_port(), free_port()
        self.url, self.admin_url = (f"http://127.0.0.1:{port}" for port in self._ports)
        self.config_path = directory / "weir.yaml"
        self.write_config(config)
        super().__init__([WEIR, "serve", "--config", self.config_path], directory / "log", env)

    def write_config(self, config):
        draft = self.config_path.with_suffix(".new")
        draft.write_text(with_addresses(config, *self._ports))
        draft.replace(self.config_path)

    async def start(self):
        await self.spawn()
        await self.wait_for_http(f"{self.url}/ready")
