"""Cutting tensors apart and joining them."""

import itertools
from collections.abc import Iterable, Mapping, Sequence

from nnweave import ops
from nnweave.compose.shapes import (
    as_dim,
    axis_index,
    fill_unknown,
    marks_unknown,
    reshape_to,
    unsqueeze,
)
from nnweave.ir import (
    Builder,
    Dim,
    NeedsSpecialization,
    Value,
    require,
    require_at_least,
    require_equal,
)
from nnweave.ir.dims import (
    MAX_EXTENT,
    ceil_div,
    depends_on_data,
    if_negative,
    maximum,
    minimum,
    total,
)
from nnweave.ir.guards import presume_at_least
from nnweave.ops.movement import PadMode

FAR_INDEX = 1 << 16
"""Exporters write indices past this one to mean the end of the axis."""


def cut(b: Builder, x: Value, spans: Mapping[int, tuple[Dim, Dim, int]]) -> Value:
    """Take `(start, size, step)` on the axes given, and the whole of the others."""
    whole: list[tuple[Dim, Dim, int]] = [(0, dim, 1) for dim in x.shape]
    chosen = list(whole)
    for axis, (start, size, step) in spans.items():
        # A step past any axis reaches no second element, however large it is.
        step = 1 if size == 1 else min(max(step, -MAX_EXTENT), MAX_EXTENT)
        chosen[axis_index(axis, x.rank)] = as_dim(start), as_dim(size), step
    if chosen == whole:
        return x
    starts, sizes, steps = zip(*chosen, strict=True)
    return b.add(ops.Slice(starts, sizes, steps), x)


def strided_slice(
    b: Builder, x: Value, ranges: Mapping[int, tuple[Dim | None, Dim | None, int]]
) -> Value:
    """`x[start:stop:step]` on the axes given, exactly as Python does it."""
    with b.guarding():
        spans = {
            axis: _span(x.shape[axis_index(axis, x.rank)], start, stop, int(step))
            for axis, (start, stop, step) in ranges.items()
        }
    return cut(b, x, spans)


def _span(size: Dim, start: Dim | None, stop: Dim | None, step: int) -> tuple[Dim, Dim, int]:
    require(step, "a slice's step must not be 0")
    low, high = (0, size) if step > 0 else (-1, size - 1)

    def clamp(index: Dim | None, default: Dim) -> Dim:
        if index is None:
            return default
        index = as_dim(index)
        if isinstance(index, int) and abs(index) >= MAX_EXTENT:
            return high if index > 0 else low
        if presume_at_least(index, 0, "a slice's index"):
            return _at_most(index, high)
        from_end = low + _natural(index + size - low)
        return if_negative(index, from_end, minimum(index, high))

    if step > 0:
        start, stop = clamp(start, low), clamp(stop, high)
        return start, ceil_div(_natural(stop - start), step), step
    start, stop = clamp(start, high), clamp(stop, low)
    return start, ceil_div(_natural(start - stop), -step), step


def _natural(dim: Dim) -> Dim:
    return dim if presume_at_least(dim, 0, "a sliced size") else maximum(dim, 0)


def _at_most(index: Dim, end: Dim) -> Dim:
    """The minimum. Where one side is all but sure to be less, a guard keeps later sizes simple."""
    least = minimum(index, end)
    if least in (index, end) or depends_on_data(least):
        return least
    if isinstance(end, int) or presume_at_least(end - index, 0, "the rest of a sliced axis"):
        require_at_least(end, index, "the size of a sliced axis")
        return index
    if isinstance(index, int) and index >= FAR_INDEX:
        require_at_least(index, end, "a slice's end")
        return end
    return least


def narrow(b: Builder, x: Value, axis: int, start: Dim, size: Dim) -> Value:
    return cut(b, x, {axis: (start, size, 1)})


def take(b: Builder, x: Value, axis: int, index: Dim) -> Value:
    """`x[index]` along `axis`, which is dropped."""
    axis, index = axis_index(axis, x.rank), as_dim(index)
    row = narrow(b, x, axis, if_negative(index, index + x.shape[axis], index), 1)
    return reshape_to(b, row, x.shape[:axis] + x.shape[axis + 1 :])


def flip(b: Builder, x: Value, axes: Iterable[int]) -> Value:
    return strided_slice(b, x, dict.fromkeys(axes, (None, None, -1)))


def split(b: Builder, x: Value, axis: int, sizes: int | Sequence[Dim]) -> list[Value]:
    """Parts of these sizes, of which one may be -1, or this number of equal parts."""
    whole = x.shape[axis_index(axis, x.rank)]
    if isinstance(sizes, int):
        require(sizes > 0, f"the number of parts must be positive, but is {sizes}")
        b.expect(sizes)
        dims: Sequence[Dim] = [whole // sizes] * sizes
    else:
        dims = list(map(as_dim, sizes))
        marks = marks_unknown(b, dims)
        rest = whole - total(fill_unknown(dims, marks, 0))
        dims = fill_unknown(dims, marks, rest)
    with b.guarding():
        require_equal(whole, total(dims), f"to be split into {{}}, axis {axis}", tuple(dims))
    starts = itertools.accumulate(dims, initial=0)
    return [narrow(b, x, axis, start, size) for start, size in zip(starts, dims, strict=False)]


def unstack(b: Builder, x: Value, axis: int) -> list[Value]:
    count = x.shape[axis_index(axis, x.rank)]
    if not isinstance(count, int):
        raise NeedsSpecialization(sizes=True)
    b.expect(count)
    return [take(b, x, axis, index) for index in range(count)]


def concat(b: Builder, values: Sequence[Value], axis: int) -> Value:
    require(values, "there is nothing to join")
    axis = axis_index(axis, values[0].rank)
    return values[0] if len(values) == 1 else b.add(ops.Concat(axis), *values)


def stack(b: Builder, values: Sequence[Value], axis: int) -> Value:
    return concat(b, [unsqueeze(b, value, [axis]) for value in values], axis)


def pad(
    b: Builder,
    x: Value,
    pads: Sequence[tuple[Dim, Dim]],
    mode: PadMode = "constant",
    value: float | None = None,
) -> Value:
    """Negative pads crop; what they remove is never mirrored. `value` defaults to the real zero."""
    require(len(pads) == x.rank, f"{x} needs {x.rank} pairs of pads, not {len(pads)}")
    pads = [(as_dim(before), as_dim(after)) for before, after in pads]
    added = tuple((maximum(before, 0), maximum(after, 0)) for before, after in pads)
    if value is None:
        value = x.quant.zero_points[0] if x.quant else 0

    def extend(x: Value) -> Value:
        return x if set(added) <= {(0, 0)} else b.add(ops.Pad(added, mode, value), x)

    def crop(x: Value) -> Value:
        removed = ((maximum(-before, 0), maximum(-after, 0)) for before, after in pads)
        spans = (
            (start, dim - start - end, 1)
            for dim, (start, end) in zip(x.shape, removed, strict=True)
        )
        return cut(b, x, dict(enumerate(spans)))

    return crop(extend(x)) if mode == "constant" else extend(crop(x))


def pad_axis(
    b: Builder, x: Value, axis: int, before: Dim, after: Dim, value: float | None = None
) -> Value:
    """`pad` with a constant, along one axis."""
    axis = axis_index(axis, x.rank)
    return pad(b, x, [(before, after) if a == axis else (0, 0) for a in range(x.rank)], value=value)
