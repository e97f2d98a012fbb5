"""ONNX's element types, and the wider types in which the IR holds the narrow ones."""

from functools import lru_cache, partial
from typing import NamedTuple, TypeAlias

import numpy as np

from nnweave import compose, ops
from nnweave.composites import Widen
from nnweave.errors import UnsupportedError
from nnweave.ir import Array, Builder, DType, ElementType, TensorType, Value
from nnweave_onnx.schema import Proto

Element: TypeAlias = str
"""An element type, by its name in NumPy or ml_dtypes. Strings are "object"."""

_IN_NUMPY = (
    *("float32", "uint8", "int8", "uint16", "int16", "int32", "int64", "object", "bool"),
    *("float16", "float64", "uint32", "uint64", "complex64", "complex128"),
)
_IN_ML_DTYPES = (
    *("bfloat16", "float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2", "float8_e5m2fnuz", "uint4"),
    *("int4", "float4_e2m1fn", "float8_e8m0fnu", "uint2", "int2", "float6_e2m3fn", "float6_e3m2fn"),
)
CODES = {name: code for code, name in enumerate(_IN_NUMPY + _IN_ML_DTYPES, 1)}
_NAMES = {code: name for name, code in CODES.items()}


class Tensor(NamedTuple):
    """A value of the IR with the type that the file gives it.

    A sequence, map or optional, or a tensor of unknown rank, is an object scalar; `boxed` is then
    its `TypeProto`.
    """

    value: Value
    element: Element
    boxed: Proto | None = None
    items: tuple[Value, ...] | None = None
    """A sequence's tensors, where they are known while building."""


def element_of(code: int) -> Element:
    if code not in _NAMES:
        raise UnsupportedError(f"{code} is not an ONNX element type that nnweave knows")
    return _NAMES[code]


@lru_cache(maxsize=64)
def name_of(dtype: DType) -> Element:
    """NumPy takes microseconds to spell it, each time."""
    return dtype.name


def is_exotic(element: Element) -> bool:
    """Whether NumPy itself lacks the type."""
    return element in _IN_ML_DTYPES


def stored_as(element: Element) -> DType:
    """The type of the arrays that users pass and receive."""
    if not is_exotic(element):
        return np.dtype(element)
    import ml_dtypes

    dtype: DType = np.dtype(getattr(ml_dtypes, element))
    return dtype


def held_as(element: Element) -> DType:
    """The type in which the IR computes: narrow floats in float32, narrow integers in 8 bits."""
    if element != "float16" and not is_exotic(element):
        return np.dtype(element)
    if "float" in element:
        return np.dtype("float32")
    return np.dtype("uint8" if element.startswith("u") else "int8")


def integer_range(element: Element) -> tuple[int, int]:
    bits = int(element.removeprefix("u").removeprefix("int"))
    if element.startswith("u"):
        return 0, 2**bits - 1
    return -(2 ** (bits - 1)), 2 ** (bits - 1) - 1


def constant(b: Builder, array: Array) -> Tensor:
    """A matrix of one of the IR's narrow types stays so for a backend that takes it."""
    element = ElementType.of(array.dtype)
    if array.ndim == 2 and element.widened != array.dtype:
        return Tensor(b.add(Widen(), b.constant(array)), element.name)
    name = name_of(array.dtype)
    return Tensor(b.constant(array, held_as(name)), name)


def _as_type(dtype: DType, x: Array) -> list[Array]:
    return [x.astype(dtype)]


def convert(b: Builder, x: Value, dtype: DType) -> Value:
    """Pass between the stored and the held form of one element type."""
    if x.dtype == dtype:
        return x
    if not (is_exotic(name_of(x.dtype)) or is_exotic(name_of(dtype))):
        return compose.cast(b, x, dtype)
    result = TensorType(dtype, x.shape)
    return b.add(ops.Custom("Convert", partial(_as_type, dtype), results=(result,)), x)
