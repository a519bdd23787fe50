"""Turns off each special rule in turn, and moves each group of numbers by a factor of two.

    python -m benchmarks ablation --traces DIR

Each is compared with admission as it is, on every run of the suite.
A run has one seed and can move by about 5% by chance, so only larger changes tell a rule's worth.
"""

import argparse
import os
import time
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from statistics import fmean
from typing import NamedTuple

from benchmarks.ablation.suite import trials
from benchmarks.ablation.variants import RULES, applied, changes_of, variants
from testbed.markdown import print_table


class Score(NamedTuple):
    goodput_rps: float
    work: float
    kept: float
    cpu_s: float


def measure(options: argparse.Namespace, variant: str | None) -> dict[str, Score]:
    """By run, as the mean over seeds."""
    found = trials(options.traces)
    scores = {}
    with applied(changes_of(variant) if variant else {}):
        for name in options.runs or found:
            began_s = time.process_time()
            cards = [found[name](seed).total for seed in options.seeds]
            scores[name] = Score(
                fmean(card.goodput_rps for card in cards),
                fmean(card.work for card in cards),
                fmean(card.kept or 0 for card in cards),
                time.process_time() - began_s,
            )
    return scores


def row(variant: str, scores: dict[str, Score], base: dict[str, Score]) -> dict[str, str]:
    goodput = {name: scores[name].goodput_rps / base[name].goodput_rps - 1 for name in base}
    kept = {name: scores[name].kept - base[name].kept for name in base}
    worst, least_kept = min(goodput, key=goodput.__getitem__), min(kept, key=kept.__getitem__)
    cpu_s, base_cpu_s = (sum(each.cpu_s for each in runs.values()) for runs in (scores, base))
    return {
        "Off, or moved": variant,
        "Goodput": f"{fmean(goodput.values()):+.1%}",
        "Work": f"{fmean(scores[name].work / base[name].work - 1 for name in base):+.1%}",
        "Worst goodput": f"{goodput[worst]:+.1%}, {worst}" if goodput[worst] < 0 else "",
        "Worst kept": f"{100 * kept[least_kept]:+.1f}, {least_kept}"
        if kept[least_kept] < 0
        else "",
        "CPU": f"{cpu_s / base_cpu_s:.2f}x",
        "Promise": RULES[variant].promise if variant in RULES else "",
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--traces", type=Path, help="the directory of Azure and Mooncake traces")
    parser.add_argument("--only", nargs="+", choices=variants(), default=variants(), metavar="RULE")
    parser.add_argument("--runs", nargs="+", choices=trials(Path()), metavar="RUN")
    parser.add_argument("--seeds", nargs="+", type=int, default=[1])
    parser.add_argument("--jobs", type=int, default=os.cpu_count())
    options = parser.parse_args()
    if not trials(options.traces).keys() >= set(options.runs or ()):
        parser.error("one of those runs needs --traces")
    with ProcessPoolExecutor(options.jobs) as executor:
        base, *others = executor.map(partial(measure, options), [None, *options.only])
    rows = [row(name, scores, base) for name, scores in zip(options.only, others, strict=True)]
    print_table(f"The change, as the mean of {len(base)} simulated runs and at worst", rows)
