"""Operators that move elements without changing them. They take every element type."""

from dataclasses import replace
from typing import Literal, TypeAlias

from nnweave.errors import ModelError
from nnweave.ir.dims import MAX_EXTENT, Shape, minimum, product, total
from nnweave.ir.guards import require, require_at_least, require_equal
from nnweave.ir.operator import Operator, operator
from nnweave.ir.types import TensorType
from nnweave.ops.checks import (
    require_alike,
    require_axis,
    require_choice,
    require_one_scale,
    require_shape,
    require_storable,
)
from nnweave.ops.window import Pads

PadMode: TypeAlias = Literal["constant", "reflect", "symmetric", "edge", "wrap"]


@operator
class Reshape(Operator):
    """The same elements in row-major order under another shape."""

    rearranges = True
    shape: Shape

    def infer(self, x: TensorType) -> TensorType:
        subject = "to become {}, the number of elements of {}"
        require_equal(x.size, product(self.shape), subject, self.shape, x.shape)
        if not x.quant or (old := x.quant.axis) is None:
            return x.with_shape(self.shape)
        kept = [
            axis
            for axis, dim in enumerate(self.shape)
            if (dim, product(self.shape[:axis])) == (x.shape[old], product(x.shape[:old]))
        ]
        require(kept, f"{list(self.shape)} does not keep the quantized axis of {x}")
        return TensorType(x.dtype, self.shape, replace(x.quant, axis=kept[0]))


@operator
class Transpose(Operator):
    """Axis `i` of the result is axis `perm[i]` of the input."""

    rearranges = True
    perm: tuple[int, ...]

    def infer(self, x: TensorType) -> TensorType:
        if sorted(self.perm) != list(range(x.rank)):
            raise ModelError(f"{self.perm} does not permute {x}")
        quant = x.quant
        if quant and quant.axis is not None:
            quant = replace(quant, axis=self.perm.index(quant.axis))
        return TensorType(x.dtype, tuple(x.shape[axis] for axis in self.perm), quant)


@operator
class Slice(Operator):
    """On each axis, `sizes[i]` elements from `starts[i]`, `steps[i]` apart (back if negative)."""

    starts: Shape
    sizes: Shape
    steps: tuple[int, ...]

    def infer(self, x: TensorType) -> TensorType:
        require_one_scale(x)
        require(
            len(self.starts) == len(self.sizes) == len(self.steps) == x.rank,
            f"a slice of {x} needs a start, a size and a step for each axis",
        )
        for axis, (start, size, step) in enumerate(
            zip(self.starts, self.sizes, self.steps, strict=True)
        ):
            require(0 < abs(step) <= MAX_EXTENT, f"a slice cannot have the step {step}")
            reads = minimum(size, 1)  # an empty slice may start anywhere
            last = start + (size - 1) * step
            low, high = (start, last) if step > 0 else (last, start)
            require_at_least(low * reads, 0, f"the slice's lowest index on axis {axis}")
            require_at_least(x.shape[axis], (high + 1) * reads, f"the size of axis {axis}")
        return x.with_shape(self.sizes)


@operator
class Concat(Operator):
    """The inputs one after another along `axis`."""

    axis: int

    def infer(self, first: TensorType, *others: TensorType) -> TensorType:
        require_axis(first, self.axis)
        require_alike(first, *others)
        shape = list(first.shape)
        for position, x in enumerate(others, 1):
            require_axis(x, self.axis)
            shape[self.axis] = x.shape[self.axis]
            shape = list(require_shape(x.shape, tuple(shape), f"input {position}"))
        shape[self.axis] = total(x.shape[self.axis] for x in (first, *others))
        return first.with_shape(shape)


@operator
class Pad(Operator):
    """Add `(before, after)` elements on each axis, as `numpy.pad` does in the same mode.

    `value` is the stored number, so a quantized tensor's real zero is its zero point.
    """

    pads: Pads
    mode: PadMode = "constant"
    value: float = 0

    def infer(self, x: TensorType) -> TensorType:
        require_one_scale(x)
        require_storable(self.value, x)
        require_choice(self.mode, PadMode, "the mode of padding")
        require(len(self.pads) == x.rank, f"{x} needs {x.rank} pairs of pads, not {len(self.pads)}")
        for dim, (before, after) in zip(x.shape, self.pads, strict=True):
            require_at_least(before, 0, "padding")
            require_at_least(after, 0, "padding")
            if self.mode != "constant":
                require_at_least(dim, minimum(before + after, 1), "the size of an axis to extend")
        return x.with_shape(dim + sum(pair) for dim, pair in zip(x.shape, self.pads, strict=True))


@operator
class Broadcast(Operator):
    """Repeat axes of size 1, and add leading axes, to reach `shape`."""

    shape: Shape

    def infer(self, x: TensorType) -> TensorType:
        require_one_scale(x)
        require(x.rank <= len(self.shape), f"{x} cannot be broadcast to {list(self.shape)}")
        for dim, target in zip(x.shape[::-1], self.shape[::-1], strict=False):
            if dim != 1:
                require_equal(dim, target, "to broadcast {} to {}, an axis", x.shape, self.shape)
        return x.with_shape(self.shape)


@operator
class Overwrite(Operator):
    """The first input, with the second written over its start on each axis.

    Unlike any other operator it works in place: the runtime passes one tensor as both its first
    input and its output. Only the runtime adds it to a graph, to update a KV cache.
    """

    folds = False

    def infer(self, buffer: TensorType, x: TensorType) -> TensorType:
        require_alike(buffer, x)
        require(buffer.rank == x.rank, f"{x} cannot be written over {buffer}")
        for axis, (room, size) in enumerate(zip(buffer.shape, x.shape, strict=True)):
            require_at_least(room, size, f"axis {axis} of the state's buffer")
        return buffer
