"""What a kernel is given, and the table that finds it."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeAlias, TypeVar

import numpy as np

from nnweave.ir import Array, Operator, TensorType
from nnweave.lazy import dataclass

Kernel: TypeAlias = Callable[..., Any]
"""Takes the operator, a `KernelCall` and the input arrays; gives an array, or a tuple of them."""

_K = TypeVar("_K", bound=Kernel)


@dataclass(frozen=True)
class KernelCall:
    """The types around a node. Their shapes may be symbolic, so sizes come from the arrays."""

    inputs: tuple[TensorType, ...]
    output: TensorType
    generator: np.random.Generator | None = None


class KernelTable(dict[type[Operator], Kernel]):
    def of(self, *kinds: type[Operator]) -> Callable[[_K], _K]:
        """Declare the kernel of these operators."""

        def register(kernel: _K) -> _K:
            self.update(dict.fromkeys(kinds, kernel))
            return kernel

        return register


def widened(x: Array) -> Array:
    """Floats of at least 32 bits, since sums in float16 lose too much."""
    return x.astype(np.float32) if x.dtype == np.float16 else x
