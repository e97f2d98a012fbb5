"""The IR's element types are told apart, and widen to the numbers that `ml_dtypes` reads."""

import pickle

import ml_dtypes
import numpy as np
import pytest

from nnweave import ops
from nnweave.errors import ModelError
from nnweave.ir import NARROW_TYPES, Builder, ElementType, TensorType
from nnweave_builtin.kernels import evaluate

FOREIGN = [np.dtype(getattr(ml_dtypes, name)) for name in ("float8_e5m2", "float8_e4m3fn", "int4")]
STRUCTURED = [element.dtype for element in NARROW_TYPES.values() if element.dtype.names]


@pytest.mark.parametrize("name", ["int4", "uint4", "int2", "uint2"])
def test_every_byte_widens_from_its_low_end(name):
    element, octets = NARROW_TYPES[name], np.arange(256, dtype=np.uint8).reshape(4, 64)
    fields = octets[..., None] >> np.arange(0, 8, element.bits, dtype=np.uint8)
    fields &= 2**element.bits - 1
    expected = fields.view(getattr(ml_dtypes, name)).astype(element.widened).reshape(4, -1)
    np.testing.assert_array_equal(element.widen(octets.view(element.dtype)), expected, strict=True)


def test_every_bfloat16_widens_exactly():
    element, halves = NARROW_TYPES["bfloat16"], np.arange(2**16, dtype=np.uint16)
    expected = halves.view(ml_dtypes.bfloat16).astype(np.float32)
    np.testing.assert_array_equal(element.widen(halves.view(element.dtype)), expected, strict=True)


def test_types_of_one_width_differ_and_print_differently():
    dtypes = [*STRUCTURED, *FOREIGN, *map(np.dtype, ("i1", "u1", "i2", "u2", "f2"))]
    types = [TensorType(dtype, (3,)) for dtype in dtypes]
    assert len(set(types)) == len(set(map(str, types))) == len(dtypes)
    assert [ElementType.of(dtype) for dtype in pickle.loads(pickle.dumps(STRUCTURED))] == [
        ElementType.of(dtype) for dtype in STRUCTURED
    ]


@pytest.mark.parametrize("dtype", [*STRUCTURED, *FOREIGN], ids=str)
@pytest.mark.parametrize(
    "op",
    [ops.Neg(), ops.Cast(np.dtype("f4")), ops.Clip(0), ops.ReduceMax((0,)), ops.Softmax(0)],
    ids=str,
)
def test_arithmetic_refuses_a_type_that_numpy_lacks(op, dtype):
    b = Builder(evaluate)
    with pytest.raises(ModelError):
        b.add(op, b.input(TensorType(dtype, (3,))))
