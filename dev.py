"""Run a command in the project's environment, .venv, which is first made or brought up to date.

python3 dev.py nnweave run examples/digits/digits.tflite examples/digits/7.png
python3 dev.py pytest -n auto

On Windows, write `py` for `python3`.
"""

import os
import shutil
import signal
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parent
ENVIRONMENT = ROOT / ".venv"
WINDOWS = os.name == "nt"
PROGRAMS = ENVIRONMENT / ("Scripts" if WINDOWS else "bin")
PYTHON, UV = (PROGRAMS / (f"{name}.exe" if WINDOWS else name) for name in ("python", "uv"))
# Some peers have no wheels for free-threaded builds, which a requirement's marker cannot say.
GROUP = "tools" if sysconfig.get_config_var("Py_GIL_DISABLED") else "dev"


def set_up(with_tools: bool) -> None:
    if not UV.exists():
        print(f"Setting up {ENVIRONMENT}", file=sys.stderr)
        venv.create(ENVIRONMENT, with_pip=True, symlinks=not WINDOWS)
        subprocess.run([PYTHON, "-m", "pip", "install", "-q", "uv"], check=True)
    install = [UV, "pip", "install", "-q", "--python", ENVIRONMENT, "-e", "."]
    subprocess.run([*install, *["--group", GROUP] * with_tools], cwd=ROOT, check=True)


def main(command: list[str]) -> int | str:
    if sys.version_info < (3, 11):  # noqa: UP036 (this file runs before any installer can say so)
        return f"nnweave needs Python 3.11 or newer, but this is {sys.version.split()[0]}"
    if not command:
        return __doc__
    try:
        set_up(with_tools=command[0] != "nnweave")
    except subprocess.CalledProcessError as error:
        return f"Setting up failed: {error.cmd[0]} exited with status {error.returncode}"
    os.environ["VIRTUAL_ENV"] = str(ENVIRONMENT)
    os.environ["PATH"] = f"{PROGRAMS}{os.pathsep}{os.environ['PATH']}"
    if not (program := shutil.which(command[0])):
        return f"{command[0]}: no such command"
    signal.signal(signal.SIGINT, lambda *_: None)  # the command gets Ctrl-C too, and decides
    return subprocess.call([program, *command[1:]])


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
