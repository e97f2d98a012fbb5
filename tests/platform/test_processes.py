"""The ONNX fallback's worker and the command, which are processes of their own."""

import json
import os
import shutil

import numpy as np
import onnx
import pytest

import nnweave
from nnweave.errors import ExecutionError, LimitError
from nnweave_onnx.fallback import worker
from tests.core.fuzz import DIGITS

BACKTRACKING = np.array(["a" * 60 + "b"], object)


@pytest.fixture
def matcher(tmp_path):
    """Only onnx.reference runs it, and on `BACKTRACKING` it never ends."""
    model = onnx.parser.parse_model("""
        <ir_version: 9, opset_import: ["": 20]>
        g (string[1] x) => (bool[1] y) { y = RegexFullMatch<pattern="(a+)+">(x) }""")
    onnx.save(model, tmp_path / "matcher.onnx")
    return tmp_path / "matcher.onnx"


def test_a_worker_is_replaced_after_a_timeout(matcher):
    session = nnweave.load(matcher)
    with pytest.raises(ExecutionError, match="timeout"):
        session.run(BACKTRACKING, timeout=0.2)
    assert session.run(np.array(["aaa"], object))["y"].tolist() == [True]


def test_a_worker_has_only_so_much_cpu_time(matcher, monkeypatch):
    session = nnweave.load(matcher)
    monkeypatch.setattr(worker, "LEAST_SECONDS", 0.2)
    monkeypatch.setattr(worker, "_POLL_SECONDS", 0)  # Wine gives the asker's time for any process
    with pytest.raises(LimitError, match="CPU time"):
        session.run(BACKTRACKING)


ABANDONING = """
import os, sys, threading, numpy, nnweave
from nnweave_onnx.fallback import worker
session = nnweave.load(sys.argv[1])
print(session.run(numpy.array(["aaa"], object))["y"][0], flush=True)
worker.LEAST_SECONDS = 600
threading.Timer(0.2, os._exit, [0]).start()
session.run(numpy.array([sys.argv[2]], object))
"""


def test_a_busy_worker_ends_with_its_parent(matcher, python):
    """The run returns only once the worker has ended, since that holds stderr open."""
    done = python("-c", ABANDONING, matcher, BACKTRACKING[0], text=True)
    assert (done.stdout, done.stderr) == ("True\n", "")


@pytest.mark.parametrize("encoding", ["cp437", "cp1252", "cp932"])
def test_the_command_prints_in_any_encoding(python, tmp_path, encoding):
    model = shutil.copy(DIGITS, tmp_path / "цифры é 数.tflite")
    env = os.environ | {"PYTHONIOENCODING": encoding}
    done = python("-m", "nnweave_cli", "profile", model, env=env)
    assert done.returncode == 0, done.stderr
    assert "CONV_2D" in done.stdout.decode(encoding)


def test_the_command_reads_and_writes_files_whatever_the_locale(python, tmp_path):
    model, page = shutil.copy(DIGITS, tmp_path / "цифры.tflite"), tmp_path / "страница.html"
    command = "-X", "warn_default_encoding", "-m", "nnweave_cli"
    done = python(*command, "profile", model, "--html", page)
    assert done.returncode == 0 and b"encoding" not in done.stderr, done.stderr
    assert "цифры" in page.read_text("utf-8")
    done = python(*command, "run", model, DIGITS.with_name("7.png"), "--range", "0,1", "--json")
    assert json.loads(done.stdout)
