"""Tensors in the device's memory, and views of them."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from nnweave.backend import ITensorHandle
from nnweave.errors import ExecutionError
from nnweave.ir import Array, DType
from nnweave_acl_sim.options import AclOptions

Shape = tuple[int, ...]

POISON = 0xFF
"""Reads as NaN in a float."""


def poison(elements: Array) -> None:
    elements.view(f"u{elements.itemsize}")[...] = 256**elements.itemsize - 1


class AclTensor(ITensorHandle):
    """Kernels reach it by `read` and `write`, and the host by `map`; never both at once."""

    def __init__(self, dtype: DType, shape: Shape, options: AclOptions) -> None:
        self.dtype = dtype
        self.shape = shape
        self.options = options
        self._is_mapped = False

    @property
    @abstractmethod
    def root(self) -> Tensor:
        """The tensor that owns the memory."""

    @abstractmethod
    def elements(self) -> Array:
        """In the IR's order of axes, whatever their order in memory."""

    def read(self) -> Array:
        elements = self._reach(write=False)
        elements.flags.writeable = False
        return elements

    def write(self) -> Array:
        return self._reach(write=True)

    @contextmanager
    def map(self, write: bool) -> Iterator[Array]:
        elements = self.write() if write else self.read()
        # When checking, the host gets a copy, so that a pointer kept after unmap finds poison.
        window = elements.copy() if self.options.checking else elements
        window.flags.writeable = write
        self._is_mapped = True
        try:
            yield window
        finally:
            self._is_mapped = False
            if window is not elements:
                if write:
                    elements[...] = window
                window.flags.writeable = True
                poison(window)
            window.flags.writeable = False

    def _reach(self, write: bool) -> Array:
        if self._is_mapped:
            raise ExecutionError(f"{self} is in use by the host: it must be unmapped first")
        if watch := self.root.watch:
            watch(self.root, write)
        return self.elements()

    def __repr__(self) -> str:
        return f"the device's tensor {self.dtype}{list(self.shape)}"


class Tensor(AclTensor):
    """Has memory only while a manager lends it some."""

    memory: Array | None = None
    watch: Callable[[Tensor, bool], None] | None = None
    """Told of each use, and whether it is a write."""

    @property
    def root(self) -> Tensor:
        return self

    @property
    def strides(self) -> Shape:
        return self._layout()[0]

    @property
    def nbytes(self) -> int:
        """With its padding."""
        return self._layout()[1]

    def elements(self) -> Array:
        if self.memory is None:
            raise ExecutionError(f"{self} has no memory: it is not allocated, or has been freed")
        return np.ndarray(self.shape, self.dtype, self.memory.data, strides=self.strides)

    def _layout(self) -> tuple[Shape, int]:
        """The strides and the whole size, in bytes."""
        rank = len(self.shape)
        strides = [0] * rank
        size = self.dtype.itemsize
        padding = self.options.padding if rank > 1 else 0
        for axis in reversed(self.options.axis_order(rank)):
            strides[axis] = size
            size *= self.shape[axis] + padding
            padding = 0  # only the innermost axis has any
        return tuple(strides), size


class SubTensor(AclTensor):
    """A box within another tensor, with that tensor's strides."""

    def __init__(self, parent: AclTensor, shape: Shape, start: Shape) -> None:
        super().__init__(parent.dtype, shape, parent.options)
        self.parent = parent
        self.start = start
        # Views nest as deep as a model is long, so no use may walk through the parents.
        self._root = parent.root
        self._origin: Shape = (
            _sum(parent._origin, start) if isinstance(parent, SubTensor) else start
        )

    @property
    def root(self) -> Tensor:
        return self._root

    @property
    def end(self) -> Shape:
        return _sum(self.start, self.shape)

    def elements(self) -> Array:
        box: Any = map(slice, self._origin, _sum(self._origin, self.shape))
        view: Array = self._root.elements()[*box, ...]  # the ellipsis keeps a scalar a view
        return view


def _sum(first: Shape, second: Shape) -> Shape:
    return tuple(a + b for a, b in zip(first, second, strict=True))
