"""Fuzzes each parser, guided by coverage. Needs `pip install atheris`.

    python -m tests.fuzz [TARGET ...] [--seconds 180]

A target is a module with SEEDS, WORDS for the mutator, `parse(data)`, which only runs the parser,
and `check(data)`, which asserts what must hold of the result. The shortest input for each distinct
failure is saved under --out; keep it as a test beside the parser's own.
"""

import argparse
import contextlib
import importlib
import multiprocessing
import os
import random
import sys
import time
import traceback
from pathlib import Path

from tests.fuzz.mutation import mutate, stretch

TARGETS = ["sse", "metrics", "sizing", "units", "traces", "recordings"]
MAX_INPUT_BYTES = 8192
# Eight times the input takes a linear parser 8 times as long, and a quadratic one 64 times.
GROWTH_SIZES = (2_000, 16_000)
MAX_GROWTH = 24
NOTICEABLE_S = 0.02
GROWTH_CHECK_SHARE = 0.02


class Campaign:
    """Carries on after a failure, so that one shallow fault does not hide the rest."""

    def __init__(self, name, target, seconds, out):
        self.name, self.target, self.out = name, target, out
        self.ends_at = time.monotonic() + seconds
        self.rng = random.Random(0)
        self.executions = 0
        self.findings = {}

    def run_one(self, data):
        self.executions += 1
        try:
            self.target.check(data)
            if data and self.rng.random() < GROWTH_CHECK_SHARE:
                small, data = stretch(data, self.rng, GROWTH_SIZES)
                self.check_growth(small, data)
        except Exception as error:
            self.keep(data, error)
        if time.monotonic() > self.ends_at:
            self.finish()

    def check_growth(self, small, large):
        for _ in range(3):  # one slow run may be the garbage collector's
            large_s = self.cpu_s(large)
            if large_s < NOTICEABLE_S or large_s < MAX_GROWTH * self.cpu_s(small):
                return
        raise TimeoutError(f"{large_s:.2f}s for {len(large)} bytes, and growing faster than they")

    def cpu_s(self, data):
        started = time.process_time()
        with contextlib.suppress(Exception):  # `check` judges errors
            self.target.parse(data)
        return time.process_time() - started

    def keep(self, data, error):
        frame = traceback.extract_tb(error.__traceback__)[-1]
        place = f"{type(error).__name__}-{Path(frame.filename).stem}-{frame.lineno}"
        if place not in self.findings or len(data) < len(self.findings[place]):
            self.findings[place] = data
            (self.out / f"{place}.input").write_bytes(data)
            (self.out / f"{place}.txt").write_text(
                "".join(traceback.format_exception(error)), errors="replace"
            )

    def finish(self):
        print(
            f"{self.name}: {time.process_time() / 60:.1f} minutes of CPU, "
            f"{self.executions:,} executions, {len(self.findings)} findings"
        )
        for place in self.findings:
            print(f"  {self.out / place}.input")
        sys.stdout.flush()
        os._exit(1 if self.findings else 0)  # libFuzzer never returns


def fuzz(name, seconds, out):
    import atheris

    corpus = out / "corpus"
    corpus.mkdir(parents=True, exist_ok=True)
    with (out / "libfuzzer.log").open("w") as log:
        os.dup2(log.fileno(), sys.stderr.fileno())
    with atheris.instrument_imports(include=["backends", "capacity"]):
        target = importlib.import_module(f"tests.fuzz.{name}")
    for number, seed in enumerate(target.SEEDS):
        (corpus / f"seed-{number}").write_bytes(seed)

    def mutator(data, max_bytes, seed):
        rng = random.Random(seed)
        if rng.random() < 0.3:
            return atheris.Mutate(data, max_bytes)
        return mutate(data, rng, target.WORDS)[:max_bytes]

    flags = [f"-max_len={MAX_INPUT_BYTES}", f"-artifact_prefix={out}/", "-timeout=120"]
    campaign = Campaign(name, target, seconds, out)
    atheris.Setup([name, str(corpus), *flags], campaign.run_one, custom_mutator=mutator)
    atheris.Fuzz()


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.fuzz", description=__doc__)
    parser.add_argument("targets", nargs="*", metavar="TARGET", help=", ".join(TARGETS))
    parser.add_argument("--seconds", type=float, default=180, help="for each target")
    parser.add_argument("--out", type=Path, default=Path("build/fuzz"))
    options = parser.parse_args()
    if unknown := set(options.targets) - set(TARGETS):
        parser.error(f"no target is named {unknown.pop()}; choose from {', '.join(TARGETS)}")
    if importlib.util.find_spec("atheris") is None:
        parser.error("needs atheris: pip install atheris")
    failed = []
    for name in options.targets or TARGETS:
        arguments = (name, options.seconds, options.out / name)
        process = multiprocessing.get_context("fork").Process(target=fuzz, args=arguments)
        process.start()
        process.join()
        if process.exitcode:
            failed.append(name)
    if failed:
        sys.exit(f"{', '.join(failed)} failed: see {options.out}")


if __name__ == "__main__":
    main()
