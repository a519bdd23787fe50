"""What Weir costs beside smg, vllm-router, HAProxy and nginx, in one run.

    python -m benchmarks rivals [--only weir smg] [--python PATH ...] [--rounds 5] [--seconds 1.5]

It takes about four minutes, on Linux. The routers are installed from PyPI, and the servers from
Debian if they are missing, all under ~/.cache/weir and with no need of root. Every proxy fronts
the same four synthetic backends, which run in this process, as the clients do. The proxies take
turns in each round, and a figure is the median of the rounds. An added delay is a percentile
through the proxy, less the same percentile without any.
"""

import argparse
import asyncio
import contextlib
import gc
import os
import sys
from dataclasses import dataclass, field
from statistics import median

import numpy as np
import uvloop

from benchmarks.cost.rivals_load import Load, timed_fleet
from benchmarks.cost.rivals_proxies import RIVALS, Proxy, install, running_rival, running_weir
from gateway.http.listener import raise_open_file_limit
from testbed.markdown import print_table
from testbed.processes import resident_mb

SPARE_STREAMS = 1000  # in each proxy's limit, beyond those that are held open
YARDSTICK = "smg"


@dataclass
class Entrant:
    """Each list has an entry for each round."""

    name: str
    proxy: Proxy
    load: Load
    token_cpu_s: list[float] = field(default_factory=list)
    request_cpu_s: list[float] = field(default_factory=list)
    ttfts_s: list[list[float]] = field(default_factory=list)
    gaps_s: list[list[float]] = field(default_factory=list)
    at_rest_mb: float = 0.0
    loaded_mb: float = 0.0


async def start_proxies(
    options: argparse.Namespace, backends: list[str], started: contextlib.AsyncExitStack
) -> dict[str, Proxy]:
    most_streams = options.streams + SPARE_STREAMS
    starters = {}
    for name in options.only:
        if name != "weir":
            starters[name] = running_rival(name, backends, most_streams)
            continue
        for python in options.python:
            label = name if len(options.python) == 1 else f"{name} on {python}"
            starters[label] = running_weir([python, "-P", "-m", "gateway"], backends, most_streams)
    return {name: await started.enter_async_context(each) for name, each in starters.items()}


async def run_round(direct: Entrant, entrants: list[Entrant], seconds: float) -> None:
    """Figures that are compared are taken close together, since a machine's speed drifts."""
    for entrant in entrants:
        entrant.request_cpu_s.append(await entrant.load.cpu_per_request_s(seconds))
    for entrant in (direct, *entrants):
        token_s, gaps_s = await entrant.load.cpu_per_token_and_gaps_s(seconds)
        entrant.token_cpu_s.append(token_s)
        entrant.gaps_s.append(gaps_s)
    for entrant in (direct, *entrants):
        entrant.ttfts_s.append(await entrant.load.ttfts_s(seconds))
    gc.collect()


async def measure(options: argparse.Namespace) -> tuple[Entrant, list[Entrant]]:
    kept_s: dict[str, float] = {}

    def enter(name: str, proxy: Proxy) -> Entrant:
        return Entrant(name, proxy, Load(name, proxy, kept_s, options.seed))

    async with contextlib.AsyncExitStack() as started:
        urls = await started.enter_async_context(timed_fleet(kept_s))
        direct = enter("direct", Proxy(urls, os.getpid()))
        entrants = [enter(*each) for each in (await start_proxies(options, urls, started)).items()]
        for entrant in entrants:
            await entrant.load.warm_up()
            entrant.at_rest_mb = resident_mb(entrant.proxy.pid)

        gc.disable()  # a collection here would show as a proxy's delay
        for number in range(options.rounds):
            print(f"Round {number + 1} of {options.rounds}", file=sys.stderr)
            first = number % len(entrants)
            await run_round(direct, entrants[first:] + entrants[:first], options.seconds)
        gc.enable()

        for entrant in entrants:
            entrant.loaded_mb = await entrant.load.memory_mb(options.streams)
            await asyncio.sleep(1)  # for its sockets to close
    return direct, entrants


def cpu_cell(rounds_s: list[float], yardstick_s: list[float] | None) -> str:
    cell = f"{median(rounds_s) * 1e6:.1f}"
    if yardstick_s is None:
        return cell
    ratios = [own / other for own, other in zip(rounds_s, yardstick_s, strict=True)]
    return f"{cell} ({median(ratios):.2f}x)"


def added_cell(rounds_s: list[list[float]], direct_rounds_s: list[list[float]]) -> str:
    added_s = [
        np.percentile(own, [50, 99]) - np.percentile(direct, [50, 99])
        for own, direct in zip(rounds_s, direct_rounds_s, strict=True)
    ]
    return ", ".join(f"{each_s * 1000:.2f}" for each_s in np.median(added_s, axis=0))


def report(direct: Entrant, entrants: list[Entrant], streams: int) -> None:
    smg = next((entrant for entrant in entrants if entrant.name == YARDSTICK), None)
    rows = [
        {
            "Proxy": entrant.name,
            "CPU per token, µs": cpu_cell(entrant.token_cpu_s, smg.token_cpu_s if smg else None),
            "CPU per short request, µs": cpu_cell(
                entrant.request_cpu_s, smg.request_cpu_s if smg else None
            ),
            "Added TTFT p50, p99, ms": added_cell(entrant.ttfts_s, direct.ttfts_s),
            "Added token gap p50, p99, ms": added_cell(entrant.gaps_s, direct.gaps_s),
            "MB at rest": f"{entrant.at_rest_mb:.0f}",
            f"MB with {streams:,} streams": f"{entrant.loaded_mb:.0f}",
        }
        for entrant in entrants
    ]
    print_table(f"In brackets: over {YARDSTICK} in the same round" if smg else "Proxies", rows)


def main() -> None:
    everyone = ["weir", *RIVALS]
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--only", nargs="+", choices=everyone, default=everyone)
    parser.add_argument(
        "--python", nargs="+", default=[sys.executable], help="run Weir on each of these"
    )
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--seconds", type=float, default=1.5, help="of each measurement")
    parser.add_argument("--streams", type=int, default=5000, help="held open, to measure memory")
    parser.add_argument("--seed", type=int, default=1)
    options = parser.parse_args()
    for name in options.only:
        if name in RIVALS:
            install(name)
    raise_open_file_limit()
    report(*uvloop.run(measure(options)), options.streams)
