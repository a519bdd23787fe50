"""One model server. It is one backend, or one for each of its data-parallel ranks.

A rank has its own ledger, health and probes. The server's pages are fetched once for all of them.
"""

import asyncio
import logging
import math
import time
from collections.abc import Callable

from backends.engines.detection import VllmReader, reader_for
from backends.engines.scrape import EngineReader, Scrape
from backends.http.upstream import Upstream
from backends.vllm.metrics import Models
from backends.vllm.probe import knows_stream_interval, obeys_rank_header

MAX_RANKS = 256  # a metrics page for more would be too large to fetch
ASK_AGAIN_S = 30.0  # if it was too busy to show whether it obeys the rank header
# Whether it takes `stream_interval` is asked only while that is wanted, as often as this. A yes
# lapses, since another release may have come to listen there unnoticed.
_INTERVAL_ASKED_EVERY_S, _INTERVAL_BELIEVED_S = 10.0, 30.0
_RANK_MARK = "#"

log = logging.getLogger(__name__)


def server_of(backend_name: str) -> str:
    """The URL of a rank's server. Any other name is returned as it is."""
    return backend_name.partition(_RANK_MARK)[0]


class ModelServer:
    def __init__(self, url: str, on_ranks_change: Callable[[], None]) -> None:
        self.url = url
        self.ranks = 1  # that can be chosen
        self.reader: EngineReader = VllmReader()
        self.check_started_at: dict[str, float] = {}  # by any of its monitors
        self.scrape_asked_at = -math.inf  # of the last one that was believed
        self._on_ranks_change = on_ranks_change
        self._engines: int | None = None  # when `ranks` was settled
        self._ask_at = -math.inf
        self.ask_interval_at = self.takes_interval_until = -math.inf

    def backends(self) -> dict[str, int | None]:
        """Each one's name, and its rank."""
        if self.ranks == 1:
            return {self.url: None}
        return {f"{self.url}{_RANK_MARK}{rank}": rank for rank in range(self.ranks)}

    def note_models(self, models: Models) -> None:
        if not isinstance(self.reader, kind := reader_for(models)):
            self.reader = kind()

    def note_down(self) -> None:
        """What listens there next may be another program."""
        self._engines, self._ask_at = None, -math.inf
        self.ask_interval_at = self.takes_interval_until = -math.inf

    async def ask_about_interval(self, upstream: Upstream, model: str | None) -> None:
        now = time.monotonic()
        self.ask_interval_at = now + _INTERVAL_ASKED_EVERY_S
        if (knows := await knows_stream_interval(upstream, model)) is not None:
            self.takes_interval_until = now + _INTERVAL_BELIEVED_S if knows else -math.inf

    async def count_ranks(self, scrape: Scrape, upstream: Upstream, model: str | None) -> None:
        engines = len(scrape.ranks) if 1 < len(scrape.ranks) <= MAX_RANKS else 1
        if scrape.whole.load is None or engines == self._engines or time.monotonic() < self._ask_at:
            return
        obeys: bool | None = True
        if engines > 1 and isinstance(self.reader, VllmReader):
            self._ask_at = time.monotonic() + ASK_AGAIN_S
            obeys = await obeys_rank_header(upstream, model)
            if obeys is None:
                return
        if not obeys:
            facts = {"backend": self.url, "ranks": engines}
            log.info("X-data-parallel-rank is ignored, so the ranks are one backend", extra=facts)
        self._engines, self._ask_at = engines, -math.inf
        ranks = engines if obeys else 1
        if ranks != self.ranks:
            log.info("data-parallel ranks found", extra={"backend": self.url, "ranks": ranks})
            self.ranks = ranks
            self._on_ranks_change()
            await asyncio.sleep(0)  # that may have stopped the caller, which then goes no further
