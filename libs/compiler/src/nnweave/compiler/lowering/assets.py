"""Collects what a program needs beside its steps: constants, tables and kernels."""

from collections.abc import Hashable
from typing import Any

import numpy as np

from nnweave.backend import IWeightStore
from nnweave.compiler.calls import CONSTANTS, TABLES
from nnweave.compiler.kernels.kernel import KernelSignature
from nnweave.compiler.memory import aligned_bytes, round_up
from nnweave.compiler.program import SizeFunction
from nnweave.compiler.views import Buffer
from nnweave.ir import Array


class Assets:
    """Without a `store`, all constants lie in one block, as an exported model needs them."""

    def __init__(self, store: IWeightStore | None) -> None:
        self.store = store
        self.weights: dict[Buffer, Array] = {}
        self.kernels: dict[str, KernelSignature] = {}
        self.tables: dict[Buffer, SizeFunction] = {}
        self.packed: dict[Hashable, Any] = {}
        """The weights that have been packed, by what they were packed from."""
        self._constants: list[tuple[int, Array]] = []
        self._size = 0

    def add_constant(self, array: Array) -> Buffer:
        if self.store and self.store.shares(array.nbytes):
            buffer = Buffer(CONSTANTS, array.nbytes)
            self.weights[buffer] = self.store.share(array)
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
        return self.store.share(block) if self.store and self.store.shares(block.size) else block
