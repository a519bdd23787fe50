"""What all requests share."""

import asyncio
import time
from typing import TYPE_CHECKING

from admission.controller import Controller
from backends.fleet import Fleet
from backends.sizing.sizer import Sizer
from gateway.config.settings import Settings
from gateway.dispatcher import Dispatcher
from gateway.retries import RetryBudget
from gateway.telemetry.hub import Telemetry
from gateway.tenants import Tenants
from gateway.uploads import Uploads

if TYPE_CHECKING:
    from gateway.attempt import Attempt


class Services:
    def __init__(
        self,
        settings: Settings,
        controller: Controller,
        dispatcher: Dispatcher,
        fleet: Fleet,
        sizer: Sizer,
        telemetry: Telemetry,
    ) -> None:
        self.settings = settings
        self.controller = controller
        self.dispatcher = dispatcher
        self.fleet = fleet
        self.sizer = sizer
        self.telemetry = telemetry
        self.tenants = Tenants(settings)
        self.uploads = Uploads(settings)
        self.retry_budget = RetryBudget(settings.retries, time.monotonic())
        self.attempts: set[Attempt] = set()  # those in flight
        self.unleased_calls = 0
        self.started = asyncio.Event()  # every backend has been probed once
        self.stopping = False  # /ready fails
        self.accepting = True

    def apply(self, settings: Settings) -> None:
        self.settings = self.uploads.settings = settings
        self.retry_budget.settings = settings.retries
        self.tenants = Tenants(settings)
