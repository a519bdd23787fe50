"""A real redis-server on loopback that keeps nothing, so each start is an empty one."""

import asyncio
import contextlib

from tests.harness import Program, free_port, require_program, wait_until


class RedisServer(Program):
    def __init__(self, directory, *options, tls=False):
        program = require_program("redis-server", "apt install redis-server, or brew install redis")
        self.port = free_port()
        self.url = f"{'rediss' if tls else 'redis'}://127.0.0.1:{self.port}/0"
        ports = ["--port", 0, "--tls-port", self.port] if tls else ["--port", self.port]
        command = [program, "--bind", "127.0.0.1", *ports, "--save", "", *options]
        super().__init__(command, directory / "redis.log")

    async def start(self):
        await self.spawn()
        await wait_until(self._listens)

    async def _listens(self):
        assert self.process.returncode is None, f"redis-server exited:\n{self.output()}"
        with contextlib.suppress(OSError):
            _, writer = await asyncio.open_connection("127.0.0.1", self.port)
            writer.close()
            return True
