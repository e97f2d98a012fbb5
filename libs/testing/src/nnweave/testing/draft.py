"""A graph under construction, with seeded choices of sizes, quantization and data."""

from __future__ import annotations

import math
import random
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Literal, TypeAlias, TypeVar

import numpy as np

from nnweave.ir import (
    Array,
    Bindings,
    Builder,
    Dim,
    DType,
    Evaluator,
    Graph,
    Quantization,
    Shape,
    TensorType,
    Value,
    symbol,
)
from nnweave.ir.dims import static

_T = TypeVar("_T")
_Source: TypeAlias = Callable[[Bindings], Array]

Flavour: TypeAlias = Literal[
    "plain", "varied", "unusual", "extreme", "symbolic", "empty", "ties", "near ties", "large"
]
"""Plain takes the first of every choice, and varied any. Unusual adds weights that are computed, or
quantized under float inputs. Extreme adds NaN, infinities, the ends of integer ranges and zero
points at those ends. Symbolic has dynamic dimensions; empty makes one size 0. With ties, many
results lie halfway between two integers; with near ties, they would if nothing were rounded on the
way. Large is plain, but for one very long axis."""

# One short of, equal to and one over the usual widths of vectors and tiles.
EDGE_SIZES = (8, 1, 2, 3, 4, 5, 7, 9, 15, 16, 17, 24, 31, 32, 33, 48, 63, 64, 65, 100, 129)
MAX_ELEMENTS = 12_000
LONG_AXIS = 66_001
_SYMBOL_SIZES = ({"n": 5, "m": 17}, {"n": 1, "m": 1}, {"n": 18, "m": 4})
_TIE_SHAPES = (), (4099,), (401, 18), (3, 131, 18), (1, 21, 22, 18), (2, 3, 7, 9, 18)
_SPECIAL_FLOATS = (math.nan, math.inf, -math.inf, 0.0, -0.0, 1, -1, 0.5, -0.5, 2.5, 100, -100)


@dataclass(frozen=True)
class Element:
    """A kind of tensor."""

    dtype: DType
    quantized: bool = False

    def __str__(self) -> str:
        return f"quantized {self.dtype}" if self.quantized else str(self.dtype)


@dataclass(frozen=True, repr=False)
class Sample:
    """A graph with inputs for several runs."""

    name: str
    graph: Graph
    feeds: list[list[Array]]

    def __repr__(self) -> str:
        return f"{self.name}\n{self.graph}"


class Draft:
    """Real values are kept near 1 in size, so that one tolerance suits all results."""

    def __init__(self, evaluate: Evaluator, seed: str, flavour: Flavour) -> None:
        self.b = Builder(evaluate)
        self.flavour = flavour
        self.has_ties = flavour in ("ties", "near ties")
        self.random = random.Random(seed)
        self.numbers = np.random.default_rng(self.random.getrandbits(64))
        self._name = seed
        self._sources: list[_Source] = []

    def pick(self, *options: _T) -> _T:
        is_ordinary = self.flavour in ("plain", "large") or (
            self.has_ties and self.random.random() < 0.7
        )
        return options[0] if is_ordinary else self.random.choice(options)

    def flag(self) -> bool:
        return self.pick(False, True)

    def size(self, most: int = EDGE_SIZES[-1]) -> int:
        return self.pick(*(size for size in EDGE_SIZES if size <= max(most, 1)))

    def axis(self, x: Value) -> int:
        return self.pick(*reversed(range(x.rank)))

    def shape(self, rank: int, channels: bool = False) -> Shape:
        """With `channels`, the last size is fixed and positive, and an image's batch is small."""
        if self.has_ties:  # enough results for many ties
            return _TIE_SHAPES[rank]
        dims: list[Dim] = []
        for axis in range(rank):
            room = MAX_ELEMENTS // math.prod(static(dims))
            if axis == 3:
                dims.append(self.pick(1, 1, 2, 3) if room > 2 else 1)
            else:
                dims.append(self.size(min(room, 33) if axis and rank > 2 else room))
        dims.reverse()
        axes = range(rank - channels)
        if self.flavour == "symbolic":
            for name, axis in zip("nm", self.random.sample(axes, len(axes)), strict=False):
                dims[axis] = symbol(name)
        elif self.flavour == "empty" and axes:
            dims[0 if channels else self.pick(*axes)] = 0
        return tuple(dims)

    def quant(self, dtype: DType, reach: float = 3, is_result: bool = False) -> Quantization:
        """Covers about `-reach` to `reach`, unless the zero point is extreme."""
        limits = np.iinfo(dtype)
        steps, middle = limits.max - limits.min, (limits.min + limits.max + 1) // 2
        if self.flavour == "extreme":
            zero_point = self.pick(limits.min, limits.max, middle)
        else:
            zero_point = middle + (self.random.randint(-30, 30) if dtype.itemsize == 1 else 0)
        if not self.has_ties:
            return Quantization.of(2 * reach * self.random.uniform(0.7, 1.4) / steps, zero_point)
        # Scales are small multiples of a power of two, and only a result's multiple is even.
        unit = 2.0 ** round(math.log2(2 * reach / steps / 8))
        if self.flavour == "ties":
            return Quantization.of(unit * (8 if is_result else 4), zero_point)
        multiples = (6, 14, 22, 26) if is_result else (5, 9, 15, 17)
        return Quantization.of(unit * self.random.choice(multiples), zero_point)

    def result_quant(self, x: Value, reach: float = 3) -> Quantization | None:
        return self.quant(x.dtype, reach, is_result=True) if x.quant else None

    def type(self, element: Element, shape: Iterable[Dim]) -> TensorType:
        quant = self.quant(element.dtype) if element.quantized else None
        return TensorType(element.dtype, tuple(shape), quant)

    def like(self, x: Value, shape: Iterable[Dim]) -> TensorType:
        """The same kind of tensor, with a quantization of its own."""
        return self.type(Element(x.dtype, bool(x.quant)), shape)

    def data(self, type_: TensorType, shape: tuple[int, ...], special: bool = False) -> Array:
        dtype, specials = type_.dtype, np.array(_SPECIAL_FLOATS)
        if dtype.kind == "b":
            return np.asarray(self.numbers.random(shape) < 0.5)
        if dtype.kind == "f":
            values = np.asarray(self.numbers.standard_normal(shape), dtype)
            if self.has_ties:
                values = self._on_a_grid(values)
        else:
            limits = np.iinfo(dtype)
            low, high = (limits.min, limits.max) if type_.quant else (max(limits.min, -20), 20)
            values = self.numbers.integers(low, high, shape, dtype, endpoint=True)
            specials = np.array([limits.min, limits.max, 0, 1, max(limits.min, -1)], dtype)
        if special and self.flavour == "extreme":
            # Sparse enough that long reductions are not all NaN.
            chosen = self.numbers.random(shape) < self.pick(0.3, 0.02)
            values = np.where(chosen, self.numbers.choice(specials, shape).astype(dtype), values)
        return np.asarray(values)

    def _on_a_grid(self, values: Array) -> Array:
        """Multiples of 1/2 or of a scale's unit, a third of them moved to the next float."""
        steps = self.numbers.choice([2, 1 << 8, 1 << 16], values.shape)
        exact = np.asarray(np.rint(values * steps) / steps, values.dtype)
        nudges = self.numbers.choice([0, 0, 0, 0, -1, 1], values.shape) * (exact != 0)
        return np.asarray(np.nextafter(exact, exact + nudges.astype(values.dtype)))

    def input(self, type_: TensorType, special: bool = False) -> Value:
        return self.fed(type_, lambda sizes: self.data(type_, sizes.shape(type_.shape), special))

    def fed(self, type_: TensorType, source: _Source) -> Value:
        """An input whose data for each run comes from `source`."""
        self._sources.append(source)
        return self.b.input(type_, f"input{len(self._sources)}")

    def operand(self, type_: TensorType, special: bool = False) -> Value:
        """An input, or sometimes a constant."""
        if type_.is_static and self.flag():
            data = self.data(type_, type_.static_shape, special)
            return self.b.constant(data, quant=type_.quant)
        return self.input(type_, special)

    def finish(self, outputs: Iterable[Value]) -> Sample:
        graph = self.b.finish(outputs)
        for position, value in enumerate(graph.outputs):
            self.b.label(value, f"output{position}")
        runs = _SYMBOL_SIZES if self.flavour == "symbolic" else _SYMBOL_SIZES[:2]
        feeds = [[source(Bindings(sizes)) for source in self._sources] for sizes in runs]
        return Sample(self._name, graph, feeds)
