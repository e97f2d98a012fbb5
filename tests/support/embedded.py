"""TFLite Micro and Vela as oracles. A test that uses one skips where it is not installed."""

import re
import subprocess
import sys

import numpy as np
import pytest

import nnweave
from nnweave import integer
from nnweave.ir import TensorType


def start_micro(model, outputs=1):
    """A function from arrays to outputs. Either step raises `RuntimeError` if it is refused."""
    runtime = pytest.importorskip("tflite_micro.python.tflite_micro.runtime")
    interpreter = runtime.Interpreter.from_bytes(model, arena_size=1 << 25)

    def run(*arrays):
        for index, x in enumerate(arrays):
            interpreter.set_input(np.array(x, order="C"), index)
        interpreter.invoke()
        return [interpreter.get_output(index) for index in range(outputs)]

    return run


def in_reals(file, start=start_micro):
    """Runs the file on floats, as firmware would."""
    opened = nnweave.Runtime().open(file)
    run = start(file, len(opened.outputs)) if start is start_micro else start(file)

    def type_of(spec):
        return TensorType(spec.dtype, spec.shape, spec.quantization)

    def stored(x, spec):
        return integer.store(x / spec.quantization.scale, type_of(spec)) if spec.quantization else x

    def real(y, spec):
        return integer.dequantize(y, type_of(spec)) if spec.quantization else y

    return lambda *xs: list(map(real, run(*map(stored, xs, opened.inputs)), opened.outputs))


def left_to_the_cpu(model, folder, npu="ethos-u55-128"):
    """The kinds of the operators that Vela does not place on the NPU. It must not abort."""
    pytest.importorskip("ethosu.vela")
    (path := folder / "for_vela.tflite").write_bytes(model)
    options = ["--output-dir", folder, "--accelerator-config", npu, "--show-cpu-operations"]
    command = [sys.executable, "-m", "ethosu.vela", path, *options]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    count = re.search(r"CPU operators = (\d+)", done.stdout)
    assert count and not done.returncode, done.stdout + done.stderr
    kinds = re.findall(r"CPU: (\w+)", done.stdout)
    assert len(kinds) == int(count[1])
    return kinds
