"""`nnweave exec` and `nnweave.stand_in`, in processes of their own."""

import subprocess
import sys

import pytest

from tests.onnx.models import parse
from tests.support.corpus import REPOSITORY

PROGRAM = """
import multiprocessing, sys
import onnxruntime
from onnxruntime.capi.onnxruntime_pybind11_state import Fail

def work(path):
    session = onnxruntime.InferenceSession(path)
    return type(session).__module__, session.run(None, {"x": [1, -2]})[0].tolist()

if __name__ == "__main__":
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        print(pool.apply(work, sys.argv[1:2]), sys.argv[2:])
    sys.exit(3)
"""


def python(*arguments, cwd=None):
    return subprocess.run([sys.executable, *arguments], capture_output=True, text=True, cwd=cwd)


@pytest.mark.parametrize("program", [["app.py"], ["-m", "app"]])
def test_a_program_and_its_children_get_nnweave(tmp_path, program):
    model = parse("g (float[2] x) => (float[2] y) { y = Relu (x) }")
    (tmp_path / "m.onnx").write_bytes(model.SerializeToString())
    (tmp_path / "app.py").write_text(PROGRAM)
    done = python("-m", "nnweave_cli", "exec", *program, "m.onnx", "--help", cwd=tmp_path)
    assert done.stdout.strip() == "('nnweave_onnx.inference_session', [1.0, 0.0]) ['--help']"
    assert done.stderr.strip() == "nnweave runs 'm.onnx' in place of ONNX Runtime"
    assert done.returncode == 3


@pytest.mark.parametrize("package", ["ai_edge_litert", "tflite_runtime"])
def test_one_call_does_it_for_litert(package):
    code = f"""import nnweave; nnweave.stand_in(quiet=True); nnweave.stand_in(quiet=True)
from {package}.interpreter import Interpreter
print(Interpreter("examples/digits/digits.tflite").session.backends[0])"""
    done = python("-c", code, cwd=REPOSITORY)
    assert (done.stdout.strip(), done.stderr) == ("cpu", "")


def test_a_call_that_comes_too_late_raises():
    done = python("-c", "import onnxruntime, nnweave; nnweave.stand_in()")
    assert "ConfigError: onnxruntime is already imported" in done.stderr


def test_tools_of_the_real_package_still_import():
    code = "import onnxruntime.quantization; print(onnxruntime.get_build_info())"
    assert python("-m", "nnweave_cli", "exec", "-c", code).stdout.startswith("nnweave")


def test_magika_runs_unedited():
    pytest.importorskip("magika")
    code = """import magika, pathlib
for found in magika.Magika().identify_paths([pathlib.Path("dev.py"), pathlib.Path("ruff.toml")]):
    print(found.output.label, round(found.score, 2))"""
    ours = python("-m", "nnweave_cli", "exec", "-c", code, cwd=REPOSITORY)
    assert "in place of ONNX Runtime" in ours.stderr
    assert ours.stdout == python("-c", code, cwd=REPOSITORY).stdout
    assert ours.stdout.startswith("python")
