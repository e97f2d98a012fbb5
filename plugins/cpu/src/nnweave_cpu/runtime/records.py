"""Python's side of the records in `layouts`."""

import ctypes
from collections.abc import Iterable

import numpy as np

from nnweave.ir import Array
from nnweave_cpu.runtime.layouts import IDLE_PLACES


class Record:
    """Words for generated code to read. It keeps alive all that they point to.

    An int stays; an array or record becomes its data's address, and any other object its own.
    """

    def __init__(self, fields: Iterable[object]) -> None:
        self._fields = tuple(fields)
        self._words = np.array([_word(field) for field in self._fields], np.int64)
        self.address: int = self._words.ctypes.data
        self._as_parameter_ = ctypes.c_void_p(self.address)


def _word(field: object) -> int:
    if isinstance(field, int | np.integer):
        return int(field)
    if isinstance(field, Record):
        return field.address
    return field.ctypes.data if isinstance(field, np.ndarray) else id(field)


def empty_pool() -> Array:
    """An array of null references. When it is freed, NumPy releases what runs have left in it."""
    pool = np.empty(IDLE_PLACES, object)
    ctypes.memset(pool.ctypes.data, 0, pool.nbytes)
    return pool
