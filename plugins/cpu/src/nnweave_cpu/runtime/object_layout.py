"""Where an ndarray keeps its fields, and the check that this Python and NumPy agree.

Only the `run` entry reads these. All else in generated code keeps to CPython's stable ABI.
"""

import ctypes
from collections.abc import Sequence
from enum import IntEnum
from functools import cache
from typing import NamedTuple

import numpy as np

from nnweave.ir import Array

HEADER_WORDS = object.__basicsize__ // 8
DENSE_AND_ALIGNED = 0x101

_NUMPY_2_ABI = 0x0200_0000
_ABI_VERSION, _ARRAY_TYPE, _NEW_FROM_DESCR, _EQUIVALENT_TYPES = 0, 2, 94, 182
"""Places in NumPy's table of C functions, which hold within one ABI version."""


class Field(IntEnum):
    """In words from the end of the object's header. The rank and the flags are int32."""

    TYPE = -1
    DATA = 0
    RANK = 1
    SHAPE = 2
    DTYPE = 5
    FLAGS = 6


class NumPyFunctions(NamedTuple):
    """The addresses of `PyArray_NewFromDescr` and `PyArray_EquivTypes`."""

    new_array: int
    same_dtype: int


@cache
def checked_numpy() -> NumPyFunctions | None:
    """`None` if known arrays do not look as generated code expects."""
    unaligned = np.zeros(9, np.uint8)[1:].view(np.float32)
    samples: list[Array] = [np.zeros((2, 3, 5), np.int16), np.zeros((7, 4))[:, ::2], unaligned]
    if not all(map(_has_expected_fields, samples)):
        return None
    table = _function_table()
    abi_version = ctypes.PYFUNCTYPE(ctypes.c_uint)(table[_ABI_VERSION])()
    if abi_version != _NUMPY_2_ABI or table[_ARRAY_TYPE] != id(np.ndarray):
        return None
    return NumPyFunctions(table[_NEW_FROM_DESCR], table[_EQUIVALENT_TYPES])


def _has_expected_fields(array: Array) -> bool:
    def read(field: Field, kind: type[ctypes.c_int64 | ctypes.c_int32] = ctypes.c_int64) -> int:
        return kind.from_address(id(array) + 8 * (HEADER_WORDS + field)).value

    if 8 * (HEADER_WORDS + max(Field)) >= np.ndarray.__basicsize__:
        return False
    is_dense = read(Field.FLAGS, ctypes.c_int32) & DENSE_AND_ALIGNED == DENSE_AND_ALIGNED
    return (
        read(Field.TYPE) == id(np.ndarray)
        and read(Field.DATA) == array.ctypes.data
        and read(Field.RANK, ctypes.c_int32) == array.ndim
        and read(Field.DTYPE) == id(array.dtype)
        and is_dense == (array.flags.c_contiguous and array.flags.aligned)
        # Last, since it follows a pointer.
        and tuple((ctypes.c_int64 * array.ndim).from_address(read(Field.SHAPE))) == array.shape
    )


def _function_table() -> Sequence[int]:
    signature = ctypes.PYFUNCTYPE(ctypes.POINTER(ctypes.c_int64), ctypes.py_object, ctypes.c_char_p)
    open_capsule = signature(("PyCapsule_GetPointer", ctypes.pythonapi))
    table: Sequence[int] = open_capsule(np._core._multiarray_umath._ARRAY_API, None)  # type: ignore[attr-defined]
    return table
