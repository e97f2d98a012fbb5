"""The fallback's worker process, as whole programs meet it."""

import subprocess
import sys

import numpy as np
import onnx
import pytest

from nnweave.errors import UnsupportedError
from nnweave_onnx.fallback import worker
from tests.onnx.models import load, single

PRELUDE = """
import atexit, os, pickle, signal, sys, threading
import numpy as np, onnx, nnweave
from nnweave_onnx.fallback import worker

def load():
    return nnweave.load(sys.argv[1], backends=["builtin"])

def matches(session, text="aaa"):
    return session.run(np.array([text], object))["y0"].item()
"""


@pytest.fixture
def run_script(tmp_path):
    """Returns only once the worker has ended too, since that holds the script's stderr open."""
    model, _ = single("RegexFullMatch", np.array(["a"], object), pattern="(a+)+")
    onnx.save(model, tmp_path / "m.onnx")

    def run(code):
        script = tmp_path / "script.py"
        script.write_text(PRELUDE + code)
        command = [sys.executable, "-W", "error", script, tmp_path / "m.onnx"]
        done = subprocess.run(command, capture_output=True, text=True, timeout=30, cwd=tmp_path)
        assert done.stderr == ""
        return done.stdout.split()

    return run


def test_a_script_needs_no_main_guard_and_its_neighbours_are_not_imported(run_script, tmp_path):
    (tmp_path / "downloads").mkdir()
    for path in ("resource.py", "sitecustomize.py", "downloads/numpy.py"):
        (tmp_path / path).write_text(f"raise SystemExit('{path} was imported')")
    code = """
sys.path.insert(0, "")  # as in a notebook
os.chdir("downloads")
print(matches(pickle.loads(pickle.dumps(load()))))
"""
    assert run_script(code) == ["True"]


def test_a_busy_worker_ends_when_its_parent_is_killed(run_script):
    code = """
session = load()
print(matches(session), flush=True)
worker.LEAST_SECONDS = 40
threading.Timer(0.2, os.kill, [os.getpid(), signal.SIGKILL]).start()
matches(session, "a" * 60 + "b")
"""
    assert run_script(code) == ["True"]


def test_a_child_forked_during_another_threads_call_leaves_its_worker_alone(run_script):
    code = """
session = load()
with worker._borrowed() as busy:
    busy._process._waitpid_lock.acquire()  # as another thread holds it while it polls the process
    if not (child := os.fork()):
        signal.alarm(10)
        sys.stderr = None  # Popen warns of a process that is still running
        atexit._run_exitfuncs()
        os._exit(0)
    busy._process._waitpid_lock.release()
    print(os.waitpid(child, 0)[1], busy.is_alive)
"""
    assert run_script(code) == ["0", "True"]


def test_a_frozen_application_is_not_started_again(monkeypatch):
    monkeypatch.setattr(sys, "frozen", True, raising=False)
    monkeypatch.setattr(worker, "_idle", [])
    with pytest.raises(UnsupportedError, match="frozen application"):
        load(single("Det", np.eye(2, dtype=np.float32))[0], format_options={})
