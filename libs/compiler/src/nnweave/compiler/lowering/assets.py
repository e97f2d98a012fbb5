"""Collects what a program needs beside its steps: constants, tables and kernels."""

from collections.abc import Callable

import numpy as np

from nnweave.backend import MIN_SHARED_BYTES
from nnweave.compiler.calls import CONSTANTS, TABLES
from nnweave.compiler.kernels.kernel import KernelSignature
from nnweave.compiler.memory import aligned_bytes, round_up
from nnweave.compiler.program import SizeFunction
from nnweave.compiler.views import Buffer
from nnweave.ir import Array


class Assets:
    """Without `share_weight`, all constants lie in one block, as an exported model needs them."""

    def __init__(self, share_weight: Callable[[Array], Array] | None) -> None:
        self._share_weight = share_weight
        self.weights: dict[Buffer, Array] = {}
        self.kernels: dict[str, KernelSignature] = {}
        self.tables: dict[Buffer, SizeFunction] = {}
        self._constants: list[tuple[int, Array]] = []
        self._size = 0

    def add_constant(self, array: Array) -> Buffer:
        if self._share_weight and array.nbytes >= MIN_SHARED_BYTES:
            buffer = Buffer(CONSTANTS, array.nbytes)
            self.weights[buffer] = self._share_weight(array)
            return buffer
        buffer = Buffer(CONSTANTS, array.nbytes, self._size)
        self._constants.append((self._size, array))
        self._size += round_up(array.nbytes)
        return buffer

    def add_table(self, function: SizeFunction) -> Buffer:
        buffer = Buffer(TABLES, function.type.nbytes)
        self.tables[buffer] = function
        return buffer

    def constants(self) -> Array:
        """The other constants in one block, in the order of use. Each is let go once copied."""
        block = aligned_bytes(self._size)
        while self._constants:
            offset, array = self._constants.pop()
            np.ndarray(array.shape, array.dtype, block, offset)[...] = array
        if self._share_weight and block.nbytes >= MIN_SHARED_BYTES:
            return self._share_weight(block)
        return block
