"""Prepares the activations for products with packed weights, once for all that share them."""

import math

from nnweave.compiler import CACHE_LINE, Access, round_up
from nnweave.compiler.dsl import Index, Pointer, Register, numeric
from nnweave.compiler.kernels import Kernel
from nnweave.ir import Dim, Shape, float32, int8, int32, product, uint8
from nnweave.lazy import dataclass
from nnweave_cpu.kernels.writer import Writer

LEVELS = 127
"""The largest magnitude of a rounded activation."""


@dataclass(frozen=True)
class OperandLayout:
    """Rows of `runs` records. A record is `run` floats, or as many bytes with a scale and a sum."""

    runs: int
    run: int
    is_rounded: bool
    zero: int | None = None
    """The weights' shared zero point. With one, a record's sum is an int32 times minus that."""

    @property
    def record_bytes(self) -> int:
        return self.run + 8 if self.is_rounded else 4 * self.run

    @property
    def row_bytes(self) -> int:
        """An odd number of lines, so that a tile's rows fall in different sets of the cache."""
        return round_up(self.runs * self.record_bytes) | CACHE_LINE

    def scale(self, record: Pointer) -> Pointer:
        return (record + self.run).view(float32)

    def total(self, record: Pointer) -> Pointer:
        return (record + self.run + 4).view(float32 if self.zero is None else int32)


@dataclass(frozen=True)
class PrepareOperand(Kernel):
    """An item is a row of `space`, `[..., depth]`. Zeros fill it up to the depth of the weights."""

    space: Shape
    source: Access
    target: Access
    layout: OperandLayout

    @property
    def name(self) -> str:
        return "round rows" if self.layout.is_rounded else "copy rows"

    @property
    def items(self) -> Dim:
        return product(self.space[:-1])

    @property
    def cycles(self) -> Dim:
        return self.items * self.layout.runs * (16 if self.layout.is_rounded else 2)

    def emit(self, k: Writer) -> None:
        layout, run = self.layout, self.layout.run
        depth, stride = self.space[-1], k.size(self.source.strides[-1])
        assert isinstance(depth, int)
        leading = k.sizes(self.space[:-1])
        with k.each_item([math.prod(leading)]) as (row,):
            source = k.start(self.source, k.position(row, leading))
            target = k.start(self.target) + row * layout.row_bytes

            def write(number: Index, x: Register) -> None:
                self._write(k, target + number * layout.record_bytes, x)

            for start, count in k.strips(depth, run):
                write(start // run, (source + start * stride).load(run, count, stride))
            if (filled := round_up(depth, run) // run) < layout.runs:
                with k.loop(layout.runs, start=filled) as number:
                    write(number, k.constant(0, float32, run))

    def _write(self, k: Writer, record: Pointer, x: Register) -> None:
        layout = self.layout
        if not layout.is_rounded:
            record.view(float32).store(x)
            return
        # As integers, NaN is the largest. It and an infinity reach the results through the scale.
        largest = numeric.across(numeric.absolute(x).view(int32), k.maximum).view(float32)
        share = x / largest
        share = k.select(share.is_nan(), numeric.with_sign(x.like(1), x), share)
        levels = numeric.round_to_int32(share * LEVELS)
        record.store(levels.astype(int8).view(uint8))
        layout.scale(record).store(largest * (1 / LEVELS))
        total = numeric.across(levels, Register.__add__)
        layout.total(record).store(
            total.astype(float32) if layout.zero is None else total * -layout.zero
        )
