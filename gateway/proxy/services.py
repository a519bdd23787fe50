"""The parts of the gateway, and the limits, that all requests share."""

import asyncio
import contextlib
import time
from collections.abc import Callable, Iterator, Mapping
from typing import TYPE_CHECKING, Protocol

from admission.backend import Backend
from admission.controller import Controller
from admission.request import Outcome
from backends.manager import BackendManager
from backends.retries import RetryBudget
from gateway.config.settings import Settings
from gateway.driver import AdmissionDriver
from gateway.http.connection_limit import ConnectionLimit
from gateway.http.exchange import Exchange
from gateway.http.open_files import most_client_connections
from gateway.proxy.fair_share import FairShare
from gateway.proxy.keeping import KeptAnswers
from gateway.proxy.loop_share import LoopShare
from gateway.proxy.preparation import Rehearsals
from gateway.proxy.refusals import refusal_for
from gateway.proxy.tenants import Tenants, Unauthorized
from gateway.proxy.uploads import Uploads
from gateway.sizing.sizer import Sizer
from gateway.stored.responses import StoredResponses
from gateway.telemetry.hub import Telemetry

if TYPE_CHECKING:
    from gateway.tracing.export import Tracing

# No gate limits the calls that use no GPU, and they take milliseconds.
MAX_UNLEASED_CALLS = 256


class OpenAttempt(Protocol):
    """What is needed to time out an attempt when its backend is ejected, or move it in a drain."""

    backend: Backend
    committed: bool

    @property
    def move_off(self) -> Callable[[Backend], None]: ...

    @property
    def streams(self) -> bool: ...

    def expect_output(self, within_s: float) -> None: ...


class Services:
    def __init__(
        self,
        settings: Settings,
        controller: Controller,
        driver: AdmissionDriver,
        fleet: BackendManager,
        sizer: Sizer,
        telemetry: Telemetry,
    ) -> None:
        self.settings = settings
        self.controller = controller
        self.driver = driver
        self.fleet = fleet
        self.sizer = sizer
        self.telemetry = telemetry
        self.tracing: Tracing | None = None
        self.tenants = Tenants(settings)
        self.uploads = Uploads(settings)
        self.stored = StoredResponses(controller, fleet, self.unleased_calls)
        self.kept = KeptAnswers(settings)
        self.rehearsals = Rehearsals()
        self.retry_budget = RetryBudget(settings.retries, time.monotonic())
        self.attempts: set[OpenAttempt] = set()
        self.connections = ConnectionLimit(
            lambda: most_client_connections(len(controller.backends))
        )
        self._requests, self._unleased_calls = FairShare(), FairShare()
        self._loop_share = LoopShare()
        self._senders: dict[Exchange, str | None] = {}  # of the requests that are open
        self.started = asyncio.Event()  # every backend has been probed once
        self.stopping = False  # /ready fails
        self.accepting = True

    def apply(self, settings: Settings) -> None:
        self.settings = self.uploads.settings = self.kept.settings = settings
        self.retry_budget.settings = settings.retries
        self.tenants = Tenants(settings)

    async def identify(self, exchange: Exchange, headers: Mapping[str, str]) -> str | None:
        """The request's tenant. Its key leaves `exchange.headers`, which are what backends get.

        Bad keys share one turn on the loop, so a flood of them is slowed.
        """
        try:
            tenant, secret = self.tenants.authenticate(headers)
        except Unauthorized:
            await self.take_turn(None)
            raise
        if secret:
            exchange.headers = [field for field in exchange.headers if field[0] not in secret]
        return tenant

    async def take_turn(self, tenant: str | None, body_bytes: int = 0) -> None:
        """Wait for the tenant's share of the event loop, if the policy has tenants."""
        if self.settings.policy.tenants:
            await self._loop_share.wait(tenant, body_bytes)

    def open_request(self, exchange: Exchange, tenant: str | None) -> None:
        """Count its connection against its tenant's part, until `close_request`. Raises Refusal."""
        exchange.slot.set_tenant(tenant)
        tenants = len(self.settings.policy.tenants)
        if not self._requests.has_room(tenant, 1, self.connections.most_requests, tenants):
            exchange.keep_alive = False
            message = "The gateway has too many requests open for its open-file limit."
            raise refusal_for(Outcome.OVERLOADED, message=message)
        self._requests.add(tenant, 1)
        self._senders[exchange] = tenant

    def close_request(self, exchange: Exchange) -> None:
        if exchange in self._senders:
            self._requests.add(self._senders.pop(exchange), -1)

    @contextlib.contextmanager
    def unleased_calls(self, tenant: str | None, count: int = 1) -> Iterator[None]:
        """Room for calls to backends that admission does not see. Raises Refusal."""
        tenants = len(self.settings.policy.tenants)
        if count and not self._unleased_calls.has_room(tenant, 1, MAX_UNLEASED_CALLS, tenants):
            raise refusal_for(Outcome.OVERLOADED)
        self._unleased_calls.add(tenant, count)
        try:
            yield
        finally:
            self._unleased_calls.add(tenant, -count)
