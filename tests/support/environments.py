"""Clean Python environments outside the checkout, for tests of what gets installed."""

import os
import shutil
import subprocess
import sys
import sysconfig
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

UV = shutil.which("uv", path=sysconfig.get_path("scripts")) or shutil.which("uv")


def call(*command, cwd, check=True, **variables):
    """The finished process. Nothing of this environment's packages reaches it."""
    inherited = {k: v for k, v in os.environ.items() if k not in ("PYTHONPATH", "VIRTUAL_ENV")}
    done = subprocess.run(
        list(map(str, command)),
        cwd=cwd,
        env=inherited | {"PYTHONUTF8": "1"} | {k: str(v) for k, v in variables.items()},
        capture_output=True,
        encoding="utf-8",
    )
    assert not (check and done.returncode), f"{command}\n{done.stdout}\n{done.stderr}"
    return done


def uv(*arguments, cwd):
    if not UV:
        pytest.skip("uv is not installed")
    return call(UV, *arguments, cwd=cwd)


@contextmanager
def logging_index():
    """The address of a package index that has nothing, and the projects that it is asked for."""
    asked = set()

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            asked.add(self.path.strip("/"))
            self.send_error(404)

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}", asked
        finally:
            server.shutdown()


class Environment:
    """A new virtual environment, whose commands run in its own folder."""

    def __init__(self, folder):
        self.folder = folder
        self.programs = folder / ".venv" / ("Scripts" if os.name == "nt" else "bin")
        uv("venv", "--python", sys.executable, folder / ".venv", cwd=folder)

    def pip(self, *arguments):
        return uv("pip", *arguments, cwd=self.folder)

    def run(self, program, *arguments, **options):
        return call(self.programs / program, *arguments, cwd=self.folder, **options)

    def python(self, source, *arguments, check=True):
        return self.run("python", "-c", source, *arguments, check=check)
