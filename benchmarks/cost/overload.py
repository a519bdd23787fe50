"""What one gateway process does when it is offered more tokens a second than it can carry.

    python -m benchmarks overload [--offered 150000] [--answer-tokens 200] [--cpu-limit 0.5]

A real `weir serve` fronts synthetic backends that are never the limit. Streams arrive at random: at
a light rate, then at the offered rate, then lightly again. It runs three times: as it is, in front
of backends that take no `stream_interval`, and in observe mode, which admits everything.

The gateway has one core, and the clients and backends share another. An answer is in target if it
has all its tokens, and keeps the TTFT, the TPOT and any `--itl`. Gaps are reported in any case.
"""

import argparse
import asyncio
import contextlib
import gc
import math
import os
import random
import signal
import time
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from statistics import mean, median
from typing import Any

import numpy as np
import uvloop

from backends.http.upstream import Upstream
from gateway.http.listener import raise_open_file_limit
from testbed.markdown import print_table
from testbed.processes import Weir, cpu_s, serving
from testbed.synthetic import WORD, Backend, Stream, chat_body, fleet, pool_of

BACKENDS = 16
STEP_S = 0.025
TTFT_S = 0.4
TPOT_S = 0.04
LIGHT_TOKENS_PER_S = 4000
LIGHT_S = 10.0
THROTTLE_PERIOD_S = 0.1  # a container's
PROMPT = "Tell me about weirs. " * 10
MODES = ("enforce", "unbatched", "observe")
_WORD = WORD.encode()


class CountingStream(Stream):
    tokens = events = 0

    def on_data(self, data: bytes) -> None:
        super().on_data(data)
        self.tokens += data.count(_WORD)
        self.events += data.count(b'"' + _WORD)


@dataclass
class Results:
    """Of the requests that were sent in one stretch of time."""

    refusals: Counter[str] = field(default_factory=Counter)
    ttfts_s: list[float] = field(default_factory=list)
    tpots_s: list[float] = field(default_factory=list)
    longest_gaps_s: list[float] = field(default_factory=list)
    tokens_in_target: int = 0
    in_target: int = 0
    tokens: int = 0
    events: int = 0

    def add(self, stream: CountingStream, tokens: int, gap_s: float) -> None:
        if stream.status != 200 or not stream.whole or stream.tokens != tokens:
            self.refusals[stream.reason or "failed"] += 1
            return
        self.ttfts_s.append(stream.ttft_s)
        self.tpots_s.append(stream.tpot_s(tokens))
        self.longest_gaps_s.append(stream.longest_gap_s)
        self.tokens += tokens
        self.events += stream.events
        if stream.meets(TTFT_S, TPOT_S, tokens) and stream.longest_gap_s <= gap_s:
            self.in_target += 1
            self.tokens_in_target += tokens


class Clients:
    def __init__(self, weir: Weir, requests: asyncio.TaskGroup, tokens: int, gap_s: float) -> None:
        self._mean_tokens = tokens
        self._gap_s = gap_s
        self._gateway = Upstream(weir.url, connect_timeout_s=60)
        self._requests = requests
        self._random = random.Random(0)

    async def offer(self, tokens_per_s: float, seconds: float) -> Results:
        """The results are complete only when the requests' task group has ended."""
        results = Results()
        next_at = time.monotonic()
        ends_at = next_at + seconds
        while next_at < ends_at:
            self._requests.create_task(self._ask(results))
            next_at += self._random.expovariate(tokens_per_s / self._mean_tokens)
            if (wait_s := next_at - time.monotonic()) > 0:
                await asyncio.sleep(wait_s)
        return results

    async def _ask(self, results: Results) -> None:
        tokens = self._random.randint(self._mean_tokens // 2, self._mean_tokens * 3 // 2)
        body = chat_body(f"{self._random.random()} {PROMPT}", tokens)
        stream = CountingStream(self._gateway, body)
        await stream.ended.wait()
        results.add(stream, tokens, self._gap_s)


async def throttle(weir: Weir, cores: float) -> None:
    """Stop the gateway for a part of each period, as a CPU limit does to one that reaches it."""
    while True:
        await asyncio.sleep(cores * THROTTLE_PERIOD_S)
        weir.process.send_signal(signal.SIGSTOP)
        try:
            await asyncio.sleep((1 - cores) * THROTTLE_PERIOD_S)
        finally:
            weir.process.send_signal(signal.SIGCONT)


@contextlib.contextmanager
def on_cores_apart(weir: Weir) -> Iterator[None]:
    cores = os.sched_getaffinity(0)
    os.sched_setaffinity(weir.pid, {min(cores)})
    os.sched_setaffinity(0, {max(cores)})
    try:
        yield
    finally:
        os.sched_setaffinity(0, cores)


@contextlib.contextmanager
def metering(weir: Weir, backends: list[Backend], figures: dict[str, str]) -> Iterator[None]:
    def counters() -> tuple[float, ...]:
        tokens = sum(backend.tokens_total for backend in backends)
        steps = mean(backend.steps_total for backend in backends)
        return time.monotonic(), tokens, steps, cpu_s(weir.pid), time.process_time()

    before = counters()
    yield
    seconds, tokens, steps, gateway_s, own_s = np.subtract(counters(), before)
    figures["Tokens/s carried"] = f"{tokens / seconds:,.0f}"
    figures["Streams open at the end"] = f"{sum(backend.running for backend in backends):,}"
    figures["Cores: gateway, load source"] = f"{gateway_s / seconds:.2f}, {own_s / seconds:.2f}"
    # Longer than STEP_S only when this process has itself run out of CPU.
    figures["The backends' true step"] = f"{seconds / steps * 1000:.1f} ms"


def learned(status: Any) -> tuple[float, float]:
    """The typical backend's step in milliseconds, and its prompt tokens a second."""
    step_s = median(backend["decode_step_s"] for backend in status["backends"])
    return step_s * 1000, median(each["prefill_tokens_per_s"] for each in status["backends"])


def percentiles(times_s: list[float]) -> str:
    middle, high = np.percentile(times_s or [math.nan], [50, 99]) * 1000
    return f"{middle:,.0f}, {high:,.0f} ms"


def describe(results: Results, seconds: float) -> dict[str, str]:
    refusals = ", ".join(f"{count:,} {cause}" for cause, count in results.refusals.most_common())
    return {
        "Tokens/s in target": f"{results.tokens_in_target / seconds:,.0f}",
        "Served": f"{len(results.ttfts_s):,}",
        "Of those, in target": f"{results.in_target / max(len(results.ttfts_s), 1):.1%}",
        "Not served": refusals or "0",
        "Tokens in an event": f"{results.tokens / max(results.events, 1):.1f}",
        "TTFT: p50, p99": percentiles(results.ttfts_s),
        "TPOT: p50, p99": percentiles(results.tpots_s),
        "A stream's longest gap: p50, p99": percentiles(results.longest_gaps_s),
    }


async def measure(mode: str, options: argparse.Namespace) -> dict[str, str]:
    gc.collect()
    figures: dict[str, str] = {}
    slo = {"ttft": TTFT_S, "tpot": TPOT_S, "itl": options.itl}
    route = {"slo": slo, "queue_timeout": options.queue_timeout, "min_share": 0}
    # Just over the longest answer, after which as many end as start.
    settling_s = 1.6 * options.answer_tokens * STEP_S
    limit_s = options.seconds + 3 * settling_s + 160
    async with contextlib.AsyncExitStack() as stack:
        backends = await stack.enter_async_context(fleet(BACKENDS, STEP_S, mode != "unbatched"))
        mode = "observe" if mode == "observe" else "enforce"
        config = {"mode": mode, "pools": {"main": pool_of(backends)}, "routes": [route]}
        weir = await stack.enter_async_context(serving(config))
        stack.enter_context(on_cores_apart(weir))
        if options.cpu_limit < 1:
            stack.callback(asyncio.create_task(throttle(weir, options.cpu_limit)).cancel)
        async with asyncio.timeout(limit_s), asyncio.TaskGroup() as requests:
            clients = Clients(weir, requests, options.answer_tokens, options.itl or math.inf)
            before = await clients.offer(LIGHT_TOKENS_PER_S, LIGHT_S)
            statuses = [await weir.status()]
            await clients.offer(options.offered, settling_s)
            with metering(weir, backends, figures):
                during = await clients.offer(options.offered, options.seconds)
            statuses.append(await weir.status())
            await clients.offer(LIGHT_TOKENS_PER_S, settling_s)
            after = await clients.offer(LIGHT_TOKENS_PER_S, LIGHT_S / 2)
            statuses.append(await weir.status())

    steps_ms, prefill_rates = zip(*map(learned, statuses), strict=True)
    light_served = len(before.ttfts_s) + len(after.ttfts_s)
    light_sent = light_served + before.refusals.total() + after.refusals.total()
    ejections = sum(backend["ejections_total"] for backend in statuses[-1]["backends"])
    return {
        **figures,
        **describe(during, options.seconds),
        "Light load before and after, in target": (
            f"{(before.in_target + after.in_target) / light_sent:.1%}"
        ),
        "Tokens in an event, after": f"{after.tokens / max(after.events, 1):.1f}",
        "Learned step: before, during, after": ", ".join(f"{ms:.1f}" for ms in steps_ms) + " ms",
        "Learned prompt tokens/s: the same": ", ".join(f"{rate:.0f}" for rate in prefill_rates),
        "Ejections": str(ejections),
        "Gate blamed": statuses[1]["pools"][0]["gate"] or "none",
        "Notices": ", ".join(notice["kind"] for notice in statuses[1]["notices"]) or "none",
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--offered", type=float, default=150_000, help="tokens a second")
    parser.add_argument("--answer-tokens", type=int, default=200, help="the mean")
    parser.add_argument("--seconds", type=float, default=20)
    parser.add_argument("--queue-timeout", default=f"{TTFT_S}s")
    parser.add_argument("--cpu-limit", type=float, default=1, help="cores, by stopping the gateway")
    parser.add_argument("--modes", nargs="+", choices=MODES, default=MODES)
    parser.add_argument("--itl", type=float, help="seconds, stated on the route")
    options = parser.parse_args()
    raise_open_file_limit()
    gc.disable()  # a collection here would pause every backend and client, and count as a gap
    columns = {mode: uvloop.run(measure(mode, options)) for mode in options.modes}
    rows = [
        {"What": name, **{mode: figures[name] for mode, figures in columns.items()}}
        for name in columns[options.modes[0]]
    ]
    title = (
        f"{options.offered:,.0f} tokens/s offered, in answers of about {options.answer_tokens} "
        f"tokens and steps of {STEP_S * 1000:.0f} ms, with "
        f"targets of {TTFT_S * 1000:.0f} ms TTFT and {TPOT_S * 1000:.0f} ms TPOT"
        + (f", and no gap over {options.itl * 1000:.0f} ms" if options.itl else "")
    )
    print_table(title, rows)
