"""Compiles the request path with mypyc when a wheel is built. Without a compiler it stays Python.

docs/architecture.md says what compiled code may not do.
"""

import os
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

COMPILED = (
    "admission/**/*.py",
    "backends/health/blame.py",
    "backends/http/*.py",
    "backends/protocol/sse.py",
    "backends/retries.py",
    "gateway/driver.py",
    "gateway/http/connection*.py",
    "gateway/http/exchange.py",
    "gateway/http/headers.py",
    "gateway/proxy/*.py",
    "gateway/resume/events.py",
    "gateway/resume/transcript.py",
    "gateway/sizing/body.py",
    "gateway/sizing/estimate.py",
    "gateway/sizing/measure.py",
    "gateway/sizing/parsing.py",
    "gateway/sizing/prefix.py",
    "gateway/sizing/prompt.py",
    "gateway/sizing/session_name.py",
    "gateway/sizing/sizer.py",
    "gateway/telemetry/histogram.py",
    "gateway/telemetry/hub.py",
    "gateway/telemetry/sentences.py",
    "gateway/telemetry/tally.py",
)
EXCEPT = (
    "**/__init__.py",
    # Their classes are decoded by their annotations, or have subclasses in interpreted code.
    "admission/cluster/*.py",
    "admission/policy.py",
    "admission/signals.py",
    "admission/status.py",
    "admission/stream_interval.py",
    # It extends an interpreted class that has fields, which corrupts memory if compiled.
    "gateway/proxy/tenants.py",
    # A connection inspects its handler's coroutine, which has to be Python's own.
    "gateway/proxy/router.py",
    # An ordinary request spends next to no time in these, and each line slows the build.
    "admission/loop_lag.py",
    "admission/moves.py",
    "admission/reporting.py",
    "admission/routing/reroute.py",
    "admission/routing/unusable.py",
    "backends/http/resolver.py",
    "gateway/proxy/hosted.py",
    "gateway/proxy/preparation.py",
    "gateway/proxy/stored_calls.py",
    "gateway/proxy/unleased.py",
)
# No library's types are read, so the code that is generated does not depend on what is installed.
MYPY_FLAGS = (
    "--config-file=",
    "--no-site-packages",
    "--ignore-missing-imports",
    "--follow-imports=silent",
)


class CompileHook(BuildHookInterface):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        """`WEIR_COMPILE=0` skips the compiler, and `WEIR_COMPILE=1` insists on it."""
        wanted = os.environ.get("WEIR_COMPILE")
        if version == "editable" or wanted == "0":
            return
        self._directory = tempfile.TemporaryDirectory()
        command = [sys.executable, __file__, self._directory.name]
        if subprocess.run(command, cwd=self.root, check=wanted == "1").returncode:
            self.app.display_warning("Weir could not be compiled, and will use more CPU.")
            return
        built = Path(self._directory.name, "lib")
        for path in built.rglob("*.so"):
            build_data["force_include"][str(path)] = str(path.relative_to(built))
        build_data.update(infer_tag=True, pure_python=False)


def compile_into(directory: Path) -> None:
    from mypyc.build import mypycify
    from setuptools import Distribution
    from setuptools.command.build_ext import build_ext

    def matching(patterns: tuple[str, ...]) -> set[str]:
        return {str(path) for pattern in patterns for path in Path().glob(pattern)}

    class ParallelBuild(build_ext):
        def build_extensions(self) -> None:
            """setuptools would compile one extension's files in turn, and one has them all."""
            compile_in_turn = self.compiler.compile

            def compile_at_once(sources: list[str], **options: Any) -> list[str]:
                compiled = pool.map(lambda each: compile_in_turn([each], **options), sources)
                return [made for each in compiled for made in each]

            self.compiler.compile = compile_at_once
            super().build_extensions()

    extensions = mypycify(
        [
            *MYPY_FLAGS,
            f"--cache-dir={directory}/mypy",
            *sorted(matching(COMPILED) - matching(EXCEPT)),
        ],
        opt_level="1",
        debug_level="0",
        multi_file=True,
        group_name="weir",
        target_dir=str(directory / "c"),
    )
    for extension in extensions:
        extension.extra_compile_args = [*extension.extra_compile_args, "-w"]
    build = ParallelBuild(Distribution({"ext_modules": extensions}))
    build.build_lib, build.build_temp = str(directory / "lib"), str(directory / "objects")
    build.parallel = cores = min(os.cpu_count() or 1, 8)
    build.ensure_finalized()
    with ThreadPoolExecutor(cores) as pool:
        build.run()


if __name__ == "__main__":
    compile_into(Path(sys.argv[1]))
