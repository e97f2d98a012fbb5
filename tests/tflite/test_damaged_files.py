"""A damaged file gives a result or an `nnweave.Error`."""

import struct
import tracemalloc

import numpy as np
import pytest

from nnweave.errors import LimitError, ModelError
from nnweave_tflite.format.schemas import TFLITE
from tests.tflite.fuzz import attempt
from tests.tflite.harness import RUNTIME, Case, Net, Operand, const, floats, ints, out
from tests.tflite.programs import calls
from tests.tflite.samples import text


@pytest.mark.parametrize(("backend", "count"), [("builtin", 600), ("cpu", 200)])
def test_damaged_files_are_refused_or_run(backend, count):
    ran = sum(attempt(seed, backend) for seed in range(count))
    assert 0.05 < ran / count < 0.95, "the damage should be neither always fatal nor always idle"


def huge_input():
    return Case("NEG", [Operand(floats(1), fields={"shape": [2**20, 2**20]})]).model()


def huge_fill():
    return Case("FILL", [ints([2**20, 2**20]), const(floats())], out(np.float32)).model()


def huge_variable():
    return Case("NEG", [Operand(floats(1), role="state", fields={"shape": [2**20] * 2})]).model()


def huge_sparse_layout():
    layout = {"traversal_order": [0, 1], "dim_metadata": [{"dense_size": 2**15}] * 2}
    return Case("DENSIFY", [const(np.int8([1]), shape=[2**15] * 2, sparsity=layout)]).model()


def one_buffer_for_many_tensors():
    net = Net()
    const(np.ones(1 << 22, np.float16)).declare(net.graph)
    net.graph.record["tensors"] *= 1100
    return net.returns(net.apply("ADD_N", *range(1100))).model()


def calls_that_multiply():
    return calls([*range(1, 30), None], 2)


def endless_skip_grams():
    words = text("a " * 100)
    return Case("SKIP_GRAM", [words], out(object), ngram_size=50, max_skip_size=99).model()


def shared_tables():
    """Every entry of the list of subgraphs points at the last, which has 2,000 tensors."""
    net = Net()
    for _ in range(2000):
        net.input(floats())
    net.file.record["subgraphs"][:0] = [{}] * 1233
    data = bytearray(net.model(TFLITE))
    start = data.index(struct.pack("<I", 1234)) + 4
    offsets = np.frombuffer(data, np.uint32, 1234, start)
    offsets[:] = offsets[-1] + 4 * np.arange(1234)[::-1]
    return bytes(data)


@pytest.mark.parametrize(
    ("make", "error", "complaint"),
    [
        (huge_input, LimitError, "tensor_bytes"),
        (huge_fill, LimitError, "tensor_bytes"),
        (huge_variable, LimitError, "tensor_bytes"),
        (huge_sparse_layout, ModelError, "sparse layout lists"),
        (one_buffer_for_many_tensors, LimitError, "holding the weights"),
        (calls_that_multiply, LimitError, "nodes"),
        (endless_skip_grams, ModelError, "n-grams"),
        (shared_tables, ModelError, "far more than it holds"),
    ],
)
def test_a_small_file_that_expands_is_refused_under_the_default_limits(make, error, complaint):
    model = make()
    tracemalloc.start()
    try:
        with pytest.raises(error, match=complaint):
            RUNTIME.load(model, backends=["builtin"])
        assert tracemalloc.get_traced_memory()[1] < 64 << 20
    finally:
        tracemalloc.stop()
