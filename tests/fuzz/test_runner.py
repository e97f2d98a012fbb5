import ctypes
import signal

import pytest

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


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fuzzer", "count"),
    [
        ("tflite", 50_000),
        ("onnx", 35_000),
        ("gguf", 5000),
        ("trix", 10_000),
        ("minmax", 4000),
        ("cache", 1000),
    ],
)
def test_a_hundred_thousand_damaged_files_run_or_are_refused(fuzzer, count):
    assert set(fuzz(FUZZERS[fuzzer], range(count), "cpu")) <= {"ran", "refused"}
