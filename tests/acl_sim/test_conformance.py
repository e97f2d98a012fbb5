"""The conformance kit, in checking mode, on the two devices that differ most."""

import pytest

from nnweave import ops
from nnweave.testing import BackendConformance
from nnweave_acl_sim.support import OPERATORS

FLOAT_AND_BYTES = ["float32", "int8", "uint8"]
COMMON = (ops.Conv2D, ops.FullyConnected, ops.MaxPool2D, ops.AveragePool2D, ops.Add, ops.Mul)


class TestPaddedPlanes(BackendConformance):
    backend = "acl_sim"
    must_accept = dict.fromkeys((*COMMON, ops.Concat, ops.Softmax), FLOAT_AND_BYTES)
    options = {"backend_options": {"acl_sim": {"checking": True, "layout": "NCHW"}}}  # noqa: RUF012
    operators = (*sorted(OPERATORS, key=str), ops.MatMul)
    dtypes = ("float32", "int8")

    @pytest.mark.slow  # each short row is padded, and checking reads it all
    def test_large_grids(self, rig):
        super().test_large_grids(rig)


class TestSharedMemory(TestPaddedPlanes):
    options = {  # noqa: RUF012
        "backend_options": {"acl_sim": {"checking": True, "shared_memory": True, "padding": 0}},
        "executor": "parallel",
    }
    operators = (ops.Conv2D, ops.FullyConnected, ops.Concat, ops.Add, ops.Reshape)
    dtypes = ("float32", "uint8")
