"""`nnweave exec`."""

import os
import signal
import subprocess
import sys

import click

import nnweave


@click.command(
    "exec", context_settings={"ignore_unknown_options": True, "allow_interspersed_args": False}
)
@click.option("--quiet", is_flag=True, help="Do not name the models that are taken over.")
@click.argument("program", nargs=-1, required=True, metavar="SCRIPT|-m MODULE [ARGS]...")
def command(quiet: bool, program: tuple[str, ...]) -> None:
    """Run a Python program, unedited, with nnweave in place of ONNX Runtime and LiteRT.

    Its child processes get nnweave too, and the exit status is the program's own.
    """
    nnweave.stand_in(quiet=quiet)
    python = [sys.executable, *program]
    if os.name == "posix":  # signals then reach the program itself
        os.execv(sys.executable, python)
    signal.signal(signal.SIGINT, lambda *_: None)  # the program gets Ctrl-C too, and decides
    sys.exit(subprocess.call(python))
