"""The admin port's HTTP server. Everything that touches uvicorn's internals is here."""

import asyncio

import uvicorn
from starlette.types import ASGIApp
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol
from uvicorn.server import ServerState

from gateway.listener import Listener, hang_up

HANDSHAKE_TIMEOUT_S = 10.0
FINISH_S = 1.0  # for the calls that are under way at shutdown


class AdminServer:
    def __init__(self, app: ASGIApp) -> None:
        self._config = uvicorn.Config(
            app,
            http=HttpToolsProtocol,
            ws="none",
            lifespan="off",
            interface="asgi3",
            log_config=None,
            access_log=False,
            proxy_headers=False,
        )
        self._config.load()
        self._state = ServerState()

    async def start(self, listener: Listener) -> None:
        await listener.accept(
            lambda: HttpToolsProtocol(self._config, self._state, {}), 1, HANDSHAKE_TIMEOUT_S
        )

    async def close(self) -> None:
        if self._state.tasks:
            _, unfinished = await asyncio.wait(self._state.tasks, timeout=FINISH_S)
            for task in unfinished:
                task.cancel()
            await asyncio.gather(*unfinished, return_exceptions=True)
        await hang_up([connection.transport for connection in self._state.connections])
