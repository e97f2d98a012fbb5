"""A kernel is a frozen description, which splits into a symbol for its code and parameters."""

import hashlib
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import is_dataclass
from typing import Any, Self, TypeAlias

import numpy as np

from nnweave.compiler.views import Address
from nnweave.ir import Dim, DType, ElementType, Expr, symbol
from nnweave.lazy import dataclass


@dataclass(frozen=True, eq=False)
class Number:
    """A scalar that is passed as a parameter, so that layers which differ in it share code."""

    value: float
    dtype: DType

    @property
    def bits(self) -> int:
        return int.from_bytes(np.array(self.value, self.dtype).tobytes(), "little", signed=True)


Parameter: TypeAlias = Expr | Number | Address


@dataclass(frozen=True)
class Kernel(ABC):
    """Its symbolic sizes, `Number`s and addresses become parameters; all else shapes the code."""

    @abstractmethod
    def emit(self, k: Any) -> None:
        """Write the code with `k`, the backend's kernel writer."""

    def generalized(self, passed: Callable[[Dim], Dim]) -> Self:
        """The kernel to write: with `passed(size)` for each size that is not worth code of its own.

        Each such size becomes a parameter, so more layers share the code.
        """
        return self

    @property
    def name(self) -> str:
        """For profiles."""
        return type(self).__name__.lower()

    @property
    @abstractmethod
    def items(self) -> Dim:
        """How many independent pieces the work has."""

    @property
    @abstractmethod
    def cycles(self) -> Dim:
        """A rough cost of all items."""

    @property
    def flops(self) -> Dim:
        return 0

    @property
    def local_bytes(self) -> Dim:
        """The working memory that each thread needs."""
        return 0


class KernelSignature:
    """A kernel's symbol and parameters. Kernels with the same symbol have the same code.

    An address takes one place for its region, one for its offset and one for each loop step.
    """

    def __init__(self, kernel: Kernel) -> None:
        self._passed: dict[Parameter, Dim] = {}
        self.kernel = kernel = kernel.generalized(self._pass)
        self.places: dict[Parameter, int] = {}
        self._count = 0
        digest = hashlib.blake2b(self._describe(kernel).encode(), digest_size=10).hexdigest()
        self.symbol = f"{type(kernel).__name__.lower()}_{digest}"

    @property
    def parameters(self) -> tuple[Dim | Address, ...]:
        return tuple(
            p.bits if isinstance(p, Number) else self._passed.get(p, p) for p in self.places
        )

    def _pass(self, size: Dim) -> Dim:
        stand_in = symbol(f"<parameter {len(self._passed)}>")
        self._passed[stand_in] = size
        return stand_in

    def _describe(self, item: object) -> str:
        """All that shapes the code, as text. Each parameter gets a place, and shows only that."""
        if item is None or isinstance(item, int):
            return repr(item)
        if isinstance(item, tuple):
            return f"({','.join(map(self._describe, item))})"
        if isinstance(item, Address):
            counters = [counter for counter, _ in item.steps]
            return f"@{self._place(item, width=2 + len(counters))}{counters}"
        if isinstance(item, Expr):
            return f"${self._place(item)}"
        if isinstance(item, Number):
            return f"${self._place(item)}{ElementType.of(item.dtype)}"
        if isinstance(item, np.dtype):
            return repr(ElementType.of(item))
        if is_dataclass(item):  # its cached properties are no fields
            names = item.__dataclass_fields__
            values = (value for name, value in vars(item).items() if name in names)
            return f"{type(item).__name__}({','.join(map(self._describe, values))})"
        return repr(item)

    def _place(self, parameter: Parameter, width: int = 1) -> int:
        if parameter not in self.places:
            self.places[parameter] = self._count
            self._count += width
        return self.places[parameter]
