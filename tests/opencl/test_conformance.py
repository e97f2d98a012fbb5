"""The conformance kit. A driver takes most of a second for each sample, so all of it is slow."""

import pytest

from nnweave import ops
from nnweave.composites import Attention, PackedFullyConnected
from nnweave.testing import BackendConformance

pytestmark = pytest.mark.usefixtures("driver")

LAYERS = (ops.Conv2D, ops.FullyConnected, ops.MatMul, ops.MaxPool2D, ops.AveragePool2D, ops.Softmax)
OTHERS = (ops.Add, ops.Mul, ops.Concat, ops.Gather, ops.Resize2D, ops.ReduceMean)


class TestBriefly(BackendConformance):
    backend = "opencl"
    must_accept = {ops.Add: ["int8"], ops.MatMul: ["float32"]}  # noqa: RUF012
    operators = (ops.Quantize,)
    dtypes = ("int8",)
    networks = 1
    test_parallel_workers = test_a_long_partition = None  # they compile the most


@pytest.mark.slow
class TestDesktop(BackendConformance):
    backend = "opencl"
    options = {"backend_options": {"opencl": {"family": "desktop"}}}  # noqa: RUF012
    must_accept = dict.fromkeys((*LAYERS, *OTHERS), ("float32", "int8")) | dict.fromkeys(
        (Attention, PackedFullyConnected, ops.Normalize, ops.Fft), ("float32",)
    )


@pytest.mark.slow
class TestMobile(TestDesktop):
    options = {"backend_options": {"opencl": {"family": "mobile"}}}  # noqa: RUF012
    operators = (*LAYERS, Attention, PackedFullyConnected, ops.Normalize, ops.ReduceSum, ops.Exp)
    networks = 1
