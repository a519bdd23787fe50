"""Reads a configuration in a child process.

A thread that parses YAML holds the interpreter lock for 5 ms at a time, and the event loop must win
it back for every socket that it reads. So for as long as a big file takes, streams would crawl.
"""

import os
import pickle
import subprocess
import sys
from collections.abc import Mapping
from pathlib import Path

from gateway.config.load import load_settings
from gateway.config.problems import ConfigError
from gateway.config.settings import Settings

_TIMEOUT_S = 120.0


def load_in_child(path: Path | str, overrides: Mapping[str, str]) -> Settings:
    """This blocks, but without the interpreter lock."""
    child = subprocess.run(
        [sys.executable, "-P", "-m", __name__],
        input=pickle.dumps((path, overrides)),  # an override may be a secret, so not an argument
        stdout=subprocess.PIPE,
        env=os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, sys.path))},
        start_new_session=True,  # a signal to the gateway's group is not meant for it
        timeout=_TIMEOUT_S,
        check=False,
    )
    if child.returncode:
        raise ConfigError(f"{path}: the process that reads it ended with {child.returncode}")
    answer: Settings | ConfigError = pickle.loads(child.stdout)
    if isinstance(answer, ConfigError):
        raise answer
    return answer


def _answer() -> Settings | ConfigError:
    path, overrides = pickle.load(sys.stdin.buffer)
    try:
        return load_settings(path, overrides=overrides)
    except ConfigError as error:
        return error


if __name__ == "__main__":
    pickle.dump(_answer(), sys.stdout.buffer)
