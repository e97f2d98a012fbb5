"""What the code of a kernel asks of its function: parameters, tensors and loops over ranges."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import reduce
from operator import mul

import numpy as np

from nnweave.compiler.dsl.pointers import Pointer
from nnweave.compiler.dsl.registers import Function, Index, Register, may_hold
from nnweave.compiler.kernels.kernel import Number
from nnweave.compiler.views import Access
from nnweave.ir import Dim, Expr


class KernelWriter(Function, ABC):
    """A backend decides how a kernel gets its parameters, and how it reports a failure."""

    @abstractmethod
    def parameter(self, parameter: Expr | Number) -> Register:
        """One of the kernel's parameters. A dynamic dimension has the type `index_dtype`."""

    @abstractmethod
    def base(self, access: Access) -> Pointer:
        """The first element of a tensor."""

    @abstractmethod
    def fail_if(self, condition: Register) -> None:
        """End the run, because an index is out of range."""

    def size(self, dim: Dim) -> Index:
        return self.parameter(dim) if isinstance(dim, Expr) else dim

    def sizes(self, dims: Sequence[Dim]) -> list[Index]:
        return [self.size(dim) for dim in dims]

    def start(self, access: Access, position: Sequence[Index] = ()) -> Pointer:
        """The element of a tensor at this position on its leading axes."""
        pointer = self.base(access)
        for index, stride in zip(position, access.strides, strict=False):
            pointer = self.advance(pointer, index, stride)
        return pointer

    def advance(self, pointer: Pointer, index: Index, stride: Dim) -> Pointer:
        if stride == 0 or (isinstance(index, int) and index == 0):
            return pointer
        if isinstance(index, Register):
            index = index.astype(self.index_dtype)
        return pointer + index * self.size(stride)

    @contextmanager
    def each_item(self, extents: Sequence[Index]) -> Iterator[list[Index]]:
        """Give this call's items as positions in row-major `extents`. By default it has all."""
        with self.loop(reduce(mul, extents, 1)) as item:
            yield self.position(item, extents)

    def position(self, flat: Index, extents: Sequence[Index]) -> list[Index]:
        """The coordinates of the `flat`-th place in row-major `extents`."""
        varying = [a for a, n in enumerate(extents) if isinstance(n, Register) or n != 1]
        position: list[Index] = [0] * len(extents)
        unsigned = np.dtype(f"u{self.index_dtype.itemsize}")  # whose division is cheaper
        rest = self.as_register(flat).view(unsigned)
        for axis in reversed(varying[1:]):
            extent = self.as_register(extents[axis]).view(rest.dtype)
            position[axis] = (rest % extent).view(self.index_dtype)
            rest //= extent
        if varying:
            position[varying[0]] = rest.view(self.index_dtype)
        return position

    def strips(
        self, stop: Index, width: int, start: Index = 0, extent: Index | None = None
    ) -> Iterator[tuple[Index, Index]]:
        """Cover a range with a loop over whole strips and a last short one: (start, count).

        For a piece of a longer `extent`, the short strip is that of the whole.
        """
        rest = (stop if extent is None else extent) % width
        whole = stop - stop % width
        if may_hold(start < whole):
            with self.loop(whole, start=start, step=width) as index:
                yield index, width
        if width > 1 and may_hold(rest > 0):
            with self.when(whole < stop):
                yield whole, rest
