"""An ONNX graph as it is being written: its nodes, names, constants and sizes."""

from __future__ import annotations

import hashlib
import itertools
from collections import ChainMap, defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence
from functools import reduce
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from onnx import helper

from nnweave.errors import UnsupportedError
from nnweave.ir import Array, Dim, DType, Expr, TensorType, bounds, int64
from nnweave_onnx.elements import CODES
from nnweave_onnx.schema import Proto


class Operand(NamedTuple):
    """A tensor of the file. `data` is set if it is a constant."""

    name: str
    type: TensorType
    data: Array | None = None

    @property
    def shape(self) -> tuple[Dim, ...]:
        return self.type.shape

    @property
    def dtype(self) -> DType:
        return self.type.dtype


Input: TypeAlias = Operand | str | Array
"""A tensor, its name, or a constant. An empty name leaves out an optional input."""
Rule: TypeAlias = Callable[..., Input | list[str]]
"""Takes the `GraphWriter`, the operator, its output type (a tuple if several) and its operands."""


def demand(condition: object, lack: str) -> None:
    if not condition:
        raise UnsupportedError(lack)


def code_of(dtype: DType) -> int:
    demand(dtype.name in CODES and dtype.kind != "O", f"ONNX has no tensors of {dtype}")
    return CODES[dtype.name]


def value_info(name: str, type_: TensorType, sized: bool = True) -> Proto:
    """A size that the inputs do not give outright has no name, as runtimes take names on trust."""

    def size(dim: Dim) -> int | str | None:
        if not isinstance(dim, Expr):
            return dim
        return dim.name if sized and dim.name and not dim.name.startswith("?") else None

    return helper.make_tensor_value_info(name, code_of(type_.dtype), list(map(size, type_.shape)))


class Namespace:
    """Hands out each name once."""

    def __init__(self) -> None:
        self.taken: set[str] = set()
        self._counts: dict[str, Iterator[int]] = defaultdict(lambda: itertools.count(1))

    def unique(self, wish: str) -> str:
        name = wish
        while name in self.taken:
            name = f"{wish}_{next(self._counts[wish])}"
        self.taken.add(name)
        return name


class GraphWriter:
    """A subgraph sees the tensors and sizes of its `parent`. All constants go to the outermost."""

    def __init__(self, parent: GraphWriter | None = None) -> None:
        self.nodes: list[Proto] = []
        self.owner = ""
        """What the next nodes and their results are named after."""
        self.tensor_names: Namespace = parent.tensor_names if parent else Namespace()
        self._node_names: Namespace = parent._node_names if parent else Namespace()
        self.constants: dict[str, Array] = parent.constants if parent else {}
        self.renamed: dict[str, str] = parent.renamed if parent else {}
        """The names that tensors get once all is written, in place of made-up ones."""
        self.refusals: list[str] = parent.refusals if parent else []
        self._by_content: dict[Hashable, str] = parent._by_content if parent else {}
        self._sizes: ChainMap[Hashable, str] = parent._sizes.new_child() if parent else ChainMap()
        self._axes: ChainMap[str, tuple[str, int]] = (
            parent._axes.new_child() if parent else ChainMap()
        )

    def add(self, kind: str, *inputs: Input, **attributes: Any) -> str:
        return self.add_all(kind, inputs, 1, **attributes)[0]

    def add_all(
        self, kind: str, inputs: Sequence[Input], count: int, **attributes: Any
    ) -> list[str]:
        name = self._node_names.unique(self.owner or kind)
        outputs = [self.tensor_names.unique(f"{name}:{n}") for n in range(count)]
        operands = list(map(self.name, inputs))
        self.nodes.append(helper.make_node(kind, operands, outputs, name, **attributes))
        return outputs

    def name(self, x: Input) -> str:
        if isinstance(x, Operand):
            return x.name or self.name(np.asarray(x.data))
        if isinstance(x, str):
            return x
        array = np.asarray(x, order="C")
        code_of(array.dtype)
        key = (
            array.dtype,
            array.shape,
            hashlib.sha256(array.reshape(-1).view(np.uint8).data).digest(),
        )
        if key not in self._by_content:
            self._by_content[key] = self.own_constant(x)
        return self._by_content[key]

    def own_constant(self, array: Array) -> str:
        """One that no other node shares, as ONNX Runtime needs of the weights' zero points."""
        name = self.tensor_names.unique("constant")
        self.constants[name] = array
        return name

    def cast(self, x: Input, dtype: DType) -> Input:
        if isinstance(x, Operand) and x.dtype == dtype:
            return x
        return self.add("Cast", x, to=code_of(dtype))

    def note_sizes(self, name: str, type_: TensorType) -> None:
        """Remember that the symbols in this shape can be read from this tensor."""
        for axis, dim in enumerate(type_.shape):
            if isinstance(dim, Expr) and dim.name:
                self._axes.setdefault(dim.name, (name, axis))

    def bind(self, symbol: Expr, size: str) -> None:
        self._sizes[symbol.name] = size

    def ints(self, dims: Sequence[Dim]) -> Input:
        """An int64 vector of these dimensions."""
        parts: list[Input] = []
        for is_dynamic, group in itertools.groupby(dims, lambda dim: isinstance(dim, Expr)):
            run = list(group)
            parts += map(self._size, run) if is_dynamic else [np.array(run, int64)]
        if len(parts) < 2:
            return parts[0] if parts else np.zeros(0, int64)
        return self._once(tuple(dims), lambda: self.add("Concat", *parts, axis=0))

    def scalar(self, dim: Dim) -> Input:
        return self.add("Squeeze", self._size(dim)) if isinstance(dim, Expr) else np.array(dim)

    def floor_divide(self, a: Input, b: Input) -> str:
        """For integers, whose `Div` rounds toward zero."""
        return self.add("Div", self.add("Sub", a, self.add("Mod", a, b)), b)

    def _once(self, key: Hashable, make: Callable[[], Input]) -> str:
        if key not in self._sizes:
            self._sizes[key] = self.name(make())
        return self._sizes[key]

    def _size(self, dim: Dim) -> Input:
        """A vector of one element."""
        if not isinstance(dim, Expr):
            return np.array([dim], int64)

        def combine(kind: str, parts: list[Input]) -> Input:
            return reduce(lambda a, b: self.add(kind, a, b), parts)

        def term(atoms: tuple[Any, ...], factor: int) -> Input:
            scale = [] if factor == 1 and atoms else [self._size(factor)]
            return combine("Mul", [*map(self._atom, atoms), *scale])

        return self._once(dim, lambda: combine("Add", [term(*each) for each in dim.terms.items()]))

    def _atom(self, atom: Any) -> str:
        if hasattr(atom, "function"):
            return self._once(atom, lambda: self._call(atom.function, *atom.arguments))

        def read() -> str:
            demand(atom.name in self._axes, f"no tensor has the size {atom.name}")
            tensor, axis = self._axes[atom.name]
            return self.add("Shape", tensor, start=axis, end=axis + 1)

        return self._once(atom.name, read)

    def _call(self, function: str, *dims: Dim) -> str:
        first, second, *rest = map(self._size, dims)
        zero, one = self._size(0), self._size(1)
        if function == "if_negative":
            return self.add("Where", self.add("Less", first, zero), second, *rest)
        if function != "floordiv":
            return self.add({"product": "Mul", "min": "Min", "max": "Max"}[function], first, second)
        if bounds(dims[1])[0] < 1:  # dividing a size by 0 gives 0
            by_zero = self.add("Equal", second, zero)
            first = self.add("Where", by_zero, zero, first)
            second = self.add("Where", by_zero, one, second)
        is_natural = min(bounds(dim)[0] for dim in dims) >= 0
        return self.add("Div", first, second) if is_natural else self.floor_divide(first, second)
