import ctypes
import signal
import warnings

import numpy as np
import pytest

import nnweave
from tests.fuzz import blockwise, newer_onnx
from tests.fuzz.runner import FUZZERS, MEMORY_BYTES, fuzz

FAULTS = [
    lambda: True,
    lambda: signal.raise_signal(signal.SIGKILL),
    lambda: False,
    lambda: ctypes.PyDLL(None).pause(),  # holds the GIL
    lambda: {}["key"],
    lambda: bytearray(MEMORY_BYTES),
]


def attempt(seed, backend):
    return FAULTS[seed]()


def test_every_kind_of_fault_is_counted_and_survived():
    kinds = ["ran", "signal 9", "refused", "hang or exit", "KeyError", "MemoryError"]
    assert fuzz(__name__, range(len(FAULTS)), "cpu", seconds=1) == dict.fromkeys(kinds, 1)


@pytest.mark.parametrize("fuzzer", [newer_onnx, blockwise], ids=["newer-onnx", "blockwise"])
def test_a_few_damaged_files_run_or_are_refused(fuzzer):
    assert {fuzzer.attempt(seed, "cpu") for seed in range(30)} == {True, False}


def test_a_signalling_nan_in_a_bias_is_no_warning():
    model = blockwise.blockwise(4, 64, 32, bias=np.uint32([0, 0x7F80_0001, 0, 0]).view("f"))
    with warnings.catch_warnings(action="error"):
        (y,) = nnweave.load(model, backends=["cpu"]).run(np.ones((2, 64), "f")).values()
    assert np.isnan(y).tolist() == [[False, True, False, False]] * 2


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fuzzer", "count"),
    [
        ("tflite", 50_000),
        ("onnx", 35_000),
        ("newer-onnx", 7500),
        ("blockwise", 3000),
        ("gguf", 5000),
        ("trix", 10_000),
        ("minmax", 4000),
        ("cache", 1000),
    ],
)
def test_a_hundred_thousand_damaged_files_run_or_are_refused(fuzzer, count):
    assert set(fuzz(FUZZERS[fuzzer], range(count), "cpu")) <= {"ran", "refused"}
