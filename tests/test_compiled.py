"""What `make test COMPILED=1` runs is compiled, and has no class that mypyc lays out wrongly."""

import asyncio
import importlib
import inspect
import os
import subprocess
import sys

import pytest

from admission.controller import Controller
from tests.harness import WEIR

COMPILED = bool(os.environ.get("COMPILED"))


@pytest.mark.parametrize("program", [[WEIR], [sys.executable, "-m", "gateway"]])
def test_compiled_code_runs_exactly_when_make_was_told_to(program):
    assert inspect.isfunction(Controller.submit) != COMPILED
    output = subprocess.check_output([*program, "--version"], text=True)
    assert output.endswith(" (compiled)\n" if COMPILED else " (not compiled)\n")


def test_no_compiled_class_extends_an_interpreted_one_that_has_fields():
    importlib.import_module("gateway.app")
    ours = ("admission.", "backends.", "gateway.")
    modules = [module for name, module in list(sys.modules.items()) if name.startswith(ours)]
    found = [each for module in modules for each in vars(module).values() if inspect.isclass(each)]
    native = {each for each in found if "__mypyc_attrs__" in vars(each)}
    assert bool(native) == COMPILED
    bases = {base for each in native for base in each.__bases__} - native
    assert {base for base in bases if base.__module__ not in ("builtins", "typing")} <= {
        asyncio.Protocol  # which has no fields
    }
