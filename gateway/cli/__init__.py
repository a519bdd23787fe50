"""The `weir` command. Only the command that is run is imported, so each starts quickly."""

import importlib
import importlib.metadata
import importlib.util
import io
import os
import signal
import sys
from importlib.machinery import ExtensionFileLoader
from typing import Annotated, Any

import typer
from typer.core import TyperCommand, TyperGroup

# Each is the function of that name in commands/NAME.py, and is listed under its heading.
COMMANDS = {
    "demo": ("Run", "Run the gateway over simulated replicas, with traffic. Needs no GPU."),
    "serve": ("Run", "Run the gateway, from flags or from a configuration file."),
    "replica": ("Run", "Run a simulated vLLM replica."),
    "check": ("Configure", "Validate a configuration file."),
    "explain": ("Configure", "Show the size, route and pools that a request would get, and why."),
    "schema": ("Configure", "Print the configuration's JSON Schema, for editors."),
    "status": ("Operate", "Show what a running gateway is doing."),
    "drain": ("Operate", "Take a backend out without cutting its streams, or put it back."),
    "usage": ("Operate", "Add up tokens and GPU time from access logs, or look back in them."),
    "simulate": ("Capacity", "Replay traffic under a policy, in virtual time."),
    "bench": ("Capacity", "Measure the rate that a server sustains within latency targets."),
    "tune": ("Capacity", "Search for vLLM's best batch limits."),
    "plan": ("Capacity", "Work out the GPUs and replicas that a workload needs."),
}


class _Command(TyperCommand):
    def get_params(self, ctx: Any) -> list[Any]:
        return _with_bare_switches(super().get_params(ctx))


class _Group(TyperGroup):
    def get_params(self, ctx: Any) -> list[Any]:
        return _with_bare_switches(super().get_params(ctx))


def _with_bare_switches(params: list[Any]) -> list[Any]:
    """Typer's help puts `<bool>` beside a switch, as if it took a value."""
    for param in params:
        if getattr(param, "is_flag", False):
            param.metavar = ""
    return params


def _print_version(wanted: bool) -> None:
    if wanted:
        spec = importlib.util.find_spec("admission.controller")
        compiled = spec is not None and isinstance(spec.loader, ExtensionFileLoader)
        version = importlib.metadata.version("weir-gateway")
        print(f"weir {version} ({'compiled' if compiled else 'not compiled'})")
        raise typer.Exit


def _weir(
    version: Annotated[
        bool,
        typer.Option("--version", callback=_print_version, is_eager=True, help="Show the version."),
    ] = False,
) -> None:
    """Weir keeps vLLM's latency targets under overload. Start with `weir demo`."""


def _not_loaded() -> None:
    """Holds the place of a command that is only listed."""


def build_app(arguments: list[str]) -> typer.Typer:
    app = typer.Typer(
        cls=_Group,
        no_args_is_help=True,
        add_completion=False,
        pretty_exceptions_enable=False,  # a traceback that shows variables would show keys
        context_settings={"help_option_names": ["-h", "--help"]},
    )
    app.callback()(_weir)
    chosen = next((word for word in arguments if not word.startswith("-")), None)
    for name, (heading, summary) in COMMANDS.items():
        function = _not_loaded
        if name == chosen:
            function = getattr(importlib.import_module(f"gateway.cli.commands.{name}"), name)
        app.command(name, cls=_Command, short_help=summary, rich_help_panel=heading)(function)
    return app


def _open_standard_streams() -> None:
    """Reopen any closed standard stream. libuv aborts if a socket takes descriptor 0, 1 or 2."""
    while (descriptor := os.open(os.devnull, os.O_RDWR)) <= 2:
        os.set_inheritable(descriptor, True)
    os.close(descriptor)


def main() -> None:
    _open_standard_streams()
    if isinstance(sys.stdout, io.TextIOWrapper):  # a name in any alphabet prints in any locale
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        build_app(sys.argv[1:])(prog_name="weir")
    except KeyboardInterrupt:  # while the command was being imported; later ones are Typer's
        raise SystemExit(128 + signal.SIGINT) from None
