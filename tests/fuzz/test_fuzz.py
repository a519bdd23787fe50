"""A short, seeded run of every target. `python -m tests.fuzz` is the long one."""

import importlib
import random

import pytest

from tests.fuzz.__main__ import TARGETS
from tests.fuzz.mutation import mutate

INPUTS = 500


@pytest.mark.parametrize("name", TARGETS)
def test_a_parser_keeps_its_promises_on_damaged_input(name):
    target = importlib.import_module(f"tests.fuzz.{name}")
    rng = random.Random(0)
    for seed in target.SEEDS:
        target.check(seed)
    for _ in range(INPUTS):
        data = rng.choice(target.SEEDS)
        for _ in range(rng.randint(1, 3)):
            data = mutate(data, rng, target.WORDS)
        try:
            target.check(data)
        except Exception as error:
            error.add_note(f"The input was {data!r}")
            raise
