"""Plays a schedule against a server, open loop but for the later turns of sessions.

Each request leaves at its scheduled moment, whether or not the server keeps up, and is timed from
that moment. As in the simulator, the load stays on until every request in the window has ended.
"""

import asyncio
import random
import secrets
import time
from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from admission.request import SHEDS, Outcome
from backends.http.upstream import Headers, Upstream
from capacity.bench.caveats import Observations, caveats
from capacity.bench.engines import SCRAPE_INTERVAL_S, EngineTally, scrape
from capacity.bench.exchange import BenchExchange
from capacity.bench.measurement import Gaps, Measurement, measure
from capacity.bench.server import BenchClient, Server
from capacity.bench.targets import Targets, TimedResult
from capacity.sessions import Client, Place
from capacity.simulation.run import retry_delay_s
from capacity.traffic import Traffic
from capacity.workloads import Arrival

MAX_IN_FLIGHT = 20_000  # below the 28,000 ports that Linux gives one client for one server
PROGRESS_INTERVAL_S = 0.25
_LEAD_S = 0.05  # to write the first request before it is due
_CATCH_UP_S = 0.01  # the longest that writing overdue requests may hold up reading


class Player:
    """Plays once. With `cold`, the window shares no text with the warm-up."""

    def __init__(
        self,
        client: BenchClient,
        server: Server,
        traffic: Traffic,
        targets: Targets,
        cold: bool = False,
    ) -> None:
        self.answers: list[TimedResult] = []
        self._client = client
        self._server = server
        self._traffic = traffic
        self._targets = targets
        self._upstream = client.connect()
        self._headers = client.request_headers()
        self._engines = [Upstream(url) for url in client.metrics_urls]
        if not self._engines and not server.is_weir:
            self._engines = [client.connect()]
        self._tally = EngineTally()
        self._gaps: dict[str, Gaps] = defaultdict(Gaps)
        self._evidence = Observations()
        self._rng = random.Random(0)
        # Fresh text, so that no run finds an earlier one in the server's cache.
        self._salt = secrets.token_hex(8)
        self._warm_up_salt = secrets.token_hex(8) if cold else self._salt
        self._scored = traffic.scored_requests  # later turns join as they come
        self._more_to_come = traffic.schedule.has_sessions
        self._in_flight: dict[asyncio.Task[object], Arrival] = {}
        self._all_ended = asyncio.Event()
        self._zero = 0.0

    async def play(
        self,
        rate_rps: float,
        stop: asyncio.Event | None = None,
        on_progress: Callable[[str], object] = lambda _: None,
        load: str | None = None,
    ) -> Measurement:
        """Setting `stop` ends the run early. `load` names it in the progress, if not its rate."""
        load = load or f"{rate_rps:.4g} req/s"
        self._end_if_done()
        self._zero = time.monotonic() + _LEAD_S
        cpu_before_s = time.process_time()
        try:
            async with asyncio.TaskGroup() as group:
                ends = [group.create_task(end.wait()) for end in (self._all_ended, stop) if end]
                jobs = (self._send_all(group), self._watch(), self._report(load, on_progress))
                helpers = [group.create_task(job) for job in (*jobs, self._close_window())]
                await asyncio.wait(ends, return_when=asyncio.FIRST_COMPLETED)
                elapsed_s = self._now()
                in_flight = self._in_flight.values()
                self._evidence.unfinished = sum(map(self._traffic.is_scored, in_flight))
                for task in (*ends, *helpers, *self._in_flight):
                    task.cancel()
            if self._all_ended.is_set() and elapsed_s < self._traffic.end_s + SCRAPE_INTERVAL_S:
                await scrape(self._engines, self._tally)
        finally:
            for upstream in (self._upstream, *self._engines):
                upstream.close()
        self._evidence.cpu_share = (time.process_time() - cpu_before_s) / max(elapsed_s, 1)
        return self._measurement(rate_rps, elapsed_s)

    def _measurement(self, rate_rps: float, elapsed_s: float) -> Measurement:
        interrupted = not self._all_ended.is_set()
        end_s = min(elapsed_s, self._traffic.end_s) if interrupted else self._traffic.end_s
        duration_s = max(end_s - self._traffic.start_s, PROGRESS_INTERVAL_S)
        self.answers.sort(key=lambda answer: answer.arrival.at_s)
        percent, engine = self._targets.percentile, self._tally.figures()
        measurement = measure(self.answers, self._gaps, rate_rps, duration_s, percent, engine)
        self._evidence.unread_metrics = sorted(
            set(self._client.metrics_urls) - self._tally.replicas
        )
        warnings = list(caveats(self._evidence, self.answers, self._server, self._targets))
        return replace(measurement, warnings=warnings, interrupted=interrupted)

    def _now(self) -> float:
        return time.monotonic() - self._zero

    async def _send_all(self, group: asyncio.TaskGroup) -> None:
        yielded_s = self._now()
        for number, arrival in enumerate(self._traffic.schedule.arrivals):
            # Those already sent leave before the next body is written. When behind, one request
            # for each turn of a busy loop would never catch up, so a turn takes many.
            if arrival.at_s > self._now() or self._now() - yielded_s > _CATCH_UP_S:
                await asyncio.sleep(0)
                yielded_s = self._now()
            salt = self._warm_up_salt if arrival.at_s < self._traffic.start_s else self._salt
            body = b"" if arrival.later_turns else self._body(arrival, salt, number)
            if (early_s := arrival.at_s - self._now()) > 0:
                await asyncio.sleep(early_s)
                yielded_s = self._now()
            task: asyncio.Task[object]
            if arrival.later_turns:
                task = group.create_task(self._follow(Client(arrival), salt, number))
            else:
                task = group.create_task(self._request(arrival, body, self._headers))
            self._in_flight[task] = arrival
            task.add_done_callback(self._in_flight.pop)

    def _body(self, arrival: Arrival, salt: str, number: int) -> bytes:
        wording = self._server.wording.suited_to(arrival)
        hash_tokens = self._traffic.schedule.hash_tokens
        salts = [salt, *(f"{salt} prompt {index}" for index in range(1, arrival.prompts))]
        texts = [wording.text(arrival, hash_tokens, each, number) for each in salts]
        return wording.body(arrival, *texts)

    async def _follow(self, client: Client, salt: str, number: int) -> None:
        while True:
            arrival, headers = client.arrival, self._headers
            body = self._body(arrival, salt, hash((number, arrival.at_s)))
            if name := self._client.session_header:
                session = f"{salt}-{number}-{client.place.session}"
                headers = [*headers, (name.encode(), session.encode())]
            await asyncio.sleep(arrival.at_s - self._now())
            outcome = await self._request(arrival, body, headers, client.place)
            if not client.advance(outcome, self._now()):
                return
            self._scored += self._traffic.is_scored(client.arrival)

    async def _request(
        self, arrival: Arrival, body: bytes, headers: Headers, place: Place | None = None
    ) -> Outcome:
        scored = self._traffic.is_scored(arrival)
        if scored:
            self._evidence.lateness_s.append(self._now() - arrival.at_s)
        exchange = await self._try(arrival, body, headers)
        for tries in range(1, arrival.retries + 1):
            if exchange.ended.result() not in SHEDS:
                break
            await asyncio.sleep(retry_delay_s(exchange.retry_after_s, tries, self._rng))
            exchange = await self._try(arrival, body, headers)
        if scored:
            self._note(arrival, exchange, place)
        return exchange.ended.result()

    async def _try(self, arrival: Arrival, body: bytes, headers: Headers) -> BenchExchange:
        endpoint, timeout_s = (
            self._server.wording.suited_to(arrival).endpoint,
            self._client.timeout_s,
        )
        exchange = BenchExchange(endpoint.dialect, arrival.streaming, arrival.sequences)
        if len(self._in_flight) > MAX_IN_FLIGHT:
            exchange.end(Outcome.BACKEND_FAILED, f"not sent: {MAX_IN_FLIGHT:,} were in flight")
            return exchange
        patience_s = timeout_s
        if arrival.cancel_after_s is not None:
            patience_s = min(timeout_s, arrival.at_s + arrival.cancel_after_s - self._now())
        call = self._upstream.send(b"POST", endpoint.path.encode(), headers, body, exchange)
        try:
            await asyncio.wait([exchange.ended], timeout=max(0, patience_s))
        finally:
            call.cancel()
        if patience_s < timeout_s:
            exchange.end(Outcome.CANCELLED)
        else:
            exchange.end(Outcome.BACKEND_TIMEOUT, f"no whole answer in {timeout_s:g}s")
        return exchange

    def _note(self, arrival: Arrival, exchange: BenchExchange, place: Place | None) -> None:
        group, slo = self._targets.judge(arrival)
        due_at = self._zero + arrival.at_s
        answer = TimedResult(
            arrival, group, slo, exchange.ended.result(), exchange.ended_at - due_at
        )
        answer.e2e_target_s = self._targets.e2e_s
        answer.queue_s, answer.place = exchange.queue_s, place
        if exchange.output_at:
            answer.ttft_s = exchange.output_at[0] - due_at
        if answer.outcome is Outcome.COMPLETED:
            usage = exchange.usage
            answer.prompt_tokens = usage.prompt_tokens
            answer.output_tokens = (usage.output_tokens or usage.events) // arrival.sequences
            self._evidence.without_usage += usage.output_tokens is None
            if len(exchange.output_at) > 1:
                gaps_s = np.diff(exchange.output_at)
                answer.max_itl_s = float(gaps_s.max())
                self._gaps[group].add(gaps_s)
        elif exchange.error and answer.outcome not in SHEDS:
            self._evidence.note_error(exchange.error)
        self.answers.append(answer)
        self._end_if_done()

    def _end_if_done(self) -> None:
        if len(self.answers) == self._scored and not self._more_to_come:
            self._all_ended.set()

    async def _close_window(self) -> None:
        await asyncio.sleep(self._traffic.end_s - self._now())
        self._more_to_come = False
        self._end_if_done()

    async def _watch(self) -> None:
        await asyncio.sleep(max(0, self._traffic.start_s - self._now()))
        await scrape(self._engines, self._tally)
        while (left_s := self._traffic.end_s - self._now()) > _LEAD_S:
            await asyncio.sleep(min(left_s, SCRAPE_INTERVAL_S))
            await scrape(self._engines, self._tally)

    async def _report(self, load: str, on_progress: Callable[[str], object]) -> None:
        while True:
            now_s = min(max(0, self._now()), self._traffic.end_s)
            phase = "warming up" if now_s < self._traffic.start_s else "measuring"
            if now_s >= self._traffic.end_s:
                phase = "waiting for the last answers"
            on_progress(
                f"{load}: {phase}, {now_s:.0f} of {self._traffic.end_s:.0f} s, "
                f"{len(self.answers):,} of {self._scored:,} scored requests ended, "
                f"{len(self._in_flight):,} in flight with the unscored"
            )
            await asyncio.sleep(PROGRESS_INTERVAL_S)
