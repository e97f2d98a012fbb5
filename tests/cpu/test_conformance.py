"""The cpu backend against the conformance kit."""

from typing import ClassVar

from nnweave import ops
from nnweave.composites import Attention, LogSoftmax
from nnweave.testing import BackendConformance

COMMON = ["float32", "int8", "uint8"]


class TestCpu(BackendConformance):
    backend = "cpu"
    options: ClassVar = {"threads": 2}
    dtypes = ("float32", "int8", "int32", "bool")
    must_accept: ClassVar = {
        ops.Conv2D: [*COMMON, "int16"],
        ops.ConvTranspose2D: COMMON,
        ops.FullyConnected: COMMON,
        ops.MatMul: COMMON,
        ops.AveragePool2D: COMMON,
        ops.MaxPool2D: COMMON,
        ops.Resize2D: COMMON,
        ops.ReduceMean: COMMON,
        ops.Softmax: COMMON,
        Attention: ["float32"],
        ops.Add: COMMON,
        ops.Gather: ["float32", "int64"],
        ops.ScatterND: ["float32"],
        ops.Fft: ["float32"],
        LogSoftmax: ["float32"],
        ops.TopK: ["float32"],
        ops.TreeEnsemble: ["float32", "float64"],
        ops.NonZero: ["bool"],
        ops.NonMaxSuppression: ["float32"],
    }
    networks = 3
