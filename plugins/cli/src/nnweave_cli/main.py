"""The `nnweave` command, which imports a subcommand only when it is used."""

import io
import sys
import warnings
from functools import partial
from importlib import import_module
from typing import Any

import click

import nnweave
from nnweave.hints import unknown
from nnweave_cli.console import note, printable

SUMMARIES = {
    "run": "Run a model on files and summarise its outputs.",
    "bench": "Time a model's load and runs.",
    "explain": "Show where each operator runs, and why.",
    "profile": "Show where the time goes, operator by operator.",
    "compile": "Compile models into a cache that can be shipped.",
    "cache": "List or clear the cache.",
    "exec": "Run a Python program with nnweave in place of ONNX Runtime and LiteRT.",
    "plugins": "List the installed plugins, backends and devices.",
    "new-backend": "Start a package for a backend of your own.",
}


def _own_command(name: str) -> Any:
    return import_module(f"nnweave_cli.commands.{name.replace('-', '_')}").command


OWN = {
    name: nnweave.Command(name, summary, partial(_own_command, name))
    for name, summary in SUMMARIES.items()
}


def all_commands() -> dict[str, nnweave.Command]:
    return {**nnweave.Runtime().commands, **OWN}


def _describe(error: Exception) -> str:
    if isinstance(error, OSError) and error.filename:
        return f"{error.filename}: {error.strerror}"
    return str(error) or "there is not enough memory"


class _Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return sorted(all_commands())

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command:
        offer = OWN.get(cmd_name) or all_commands().get(cmd_name)
        if offer is None:
            ctx.fail(unknown("command", cmd_name, all_commands()))
        try:
            command: click.Command = offer.load()
        except ImportError as error:
            raise nnweave.Error(f"the command {cmd_name} cannot be loaded: {error}") from error
        return command

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        with formatter.section("Commands"):
            formatter.write_dl(sorted((c.name, c.summary) for c in all_commands().values()))

    def main(self, *args: Any, **kwargs: Any) -> Any:
        if isinstance(sys.stdout, io.TextIOWrapper):
            sys.stdout.reconfigure(errors="backslashreplace")  # as stderr does by itself
        try:
            with warnings.catch_warnings():
                warnings.showwarning = lambda message, *_, **__: note(f"Warning: {message}")
                return super().main(*args, **kwargs)
        except (nnweave.Error, OSError, MemoryError) as error:
            lines = _describe(error).splitlines()
            click.echo("Error: " + "\n".join(map(printable, lines)), err=True)
            raise SystemExit(1) from error


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="nnweave-core", prog_name="nnweave")
def main() -> None:
    """Run, time and inspect TFLite, Circle and ONNX models."""
