"""Operators that rearrange a tensor."""

from collections.abc import Sequence
from functools import wraps
from itertools import chain

from nnweave import compose, ops
from nnweave.ir import Dim, Value, if_negative, maximum, require, require_at_least
from nnweave_tflite.read.call import OperatorCall, Reader, present


def by_parts(reader: Reader) -> Reader:
    """Let a reader that moves its first input take complex numbers, one part at a time."""

    @wraps(reader)
    def read(call: OperatorCall, x: Value, *others: Value | None) -> Value | Sequence[Value]:
        if not call.declared(0).is_complex:
            return reader(call, x, *others)
        parts = (call.read(reader, [part, *others]) for part in compose.unstack(call.b, x, -1))
        return [compose.stack(call.b, pair, -1) for pair in zip(*parts, strict=True)]

    return read


def reshape(call: OperatorCall, x: Value, shape: Value | None = None) -> Value:
    if shape is not None and shape.rank == 1 and shape.dtype.kind == "i":
        return compose.reshape(call.b, x, call.shape(shape))
    legacy_scalar = list(call["new_shape"]) == [0]
    return compose.reshape(call.b, x, () if legacy_scalar else call["new_shape"])


def squeeze(call: OperatorCall, x: Value) -> Value:
    axes = {compose.axis_index(axis, x.rank) for axis in call["squeeze_dims"]}
    return compose.squeeze(call.b, x, sorted(axes) or None)


def expand_dims(call: OperatorCall, x: Value, axis: Value) -> Value:
    return compose.unsqueeze(call.b, x, [call.axis(axis)])


def transpose(call: OperatorCall, x: Value, perm: Value) -> Value:
    axes = compose.axis_indices(call.ints(perm, "the permutation"), x.rank)
    return compose.transpose(call.b, x, axes)


def _joinable(call: OperatorCall, inputs: Sequence[Value | None]) -> list[Value]:
    return [call.requantized(x, call.output) for x in present(inputs)]


def concatenation(call: OperatorCall, first: Value, *others: Value | None) -> Value:
    axis = compose.axis_index(call["axis"], call.rank(first))
    return call.activated(compose.concat(call.b, _joinable(call, [first, *others]), axis))


def pack(call: OperatorCall, first: Value, *others: Value | None) -> Value:
    count = call["values_count"]
    require(count == 1 + len(others), f"it declares {count} inputs, but has {1 + len(others)}")
    axis = compose.axis_index(call["axis"], call.rank(first) + 1)
    return compose.stack(call.b, _joinable(call, [first, *others]), axis)


def _parts(call: OperatorCall, option: str) -> int:
    count = len(call.operation.outputs)
    require(call[option] == count > 0, f"it declares {call[option]} outputs, but has {count}")
    return count


def unpack(call: OperatorCall, x: Value) -> list[Value]:
    axis = compose.axis_index(call["axis"], x.rank)
    rows = compose.split(call.b, x, axis, _parts(call, "num"))
    return [compose.squeeze(call.b, row, [axis]) for row in rows]


def split(call: OperatorCall, axis: Value, x: Value) -> list[Value]:
    return compose.split(call.b, x, call.axis(axis), _parts(call, "num_splits"))


def split_v(call: OperatorCall, x: Value, sizes: Value, axis: Value) -> list[Value]:
    parts = call.dims(sizes, _parts(call, "num_splits"), "the sizes")
    return compose.split(call.b, x, call.axis(axis), parts)


def slice_(call: OperatorCall, x: Value, begin: Value, size: Value) -> Value:
    starts = call.dims(begin, x.rank, "the start")
    wanted = call.dims(size, x.rank, "the size")
    sizes = tuple(
        if_negative(count, dim - start, count)  # -1 takes the rest
        for dim, start, count in zip(x.shape, starts, wanted, strict=True)
    )
    return call.apply(ops.Slice(starts, sizes, (1,) * x.rank), x)


def strided_slice(call: OperatorCall, x: Value, begin: Value, end: Value, strides: Value) -> Value:
    """NumPy's indexing, with a bit mask for each kind of index that is not a plain range."""
    steps = call.ints(strides, "the strides")
    require(all(steps), f"a stride is zero: {steps}")
    starts, stops = (call.dims(bound, len(steps), "a bound") for bound in (begin, end))

    def marked(mask: str) -> list[int]:
        return [position for position in range(len(steps)) if call[f"{mask}_mask"] >> position & 1]

    ellipses = marked("ellipsis")
    added = [position for position in marked("new_axis") if position not in ellipses]
    skipped = x.rank - (len(steps) - len(ellipses) - len(added))
    require(len(ellipses) <= 1 and skipped >= 0, f"its {len(steps)} indices do not fit {x}")
    axis = 0
    ranges: dict[int, tuple[Dim | None, Dim | None, int]] = {}
    new_axes: list[int] = []
    dropped: list[int] = []
    for position, (start, stop, step) in enumerate(zip(starts, stops, steps, strict=True)):
        if position in ellipses:
            axis += skipped
            continue
        if position in added:
            new_axes.append(axis - len(dropped) + len(new_axes))
            continue
        first = None if position in marked("begin") else start
        index = 0 if first is None else if_negative(first, first + x.shape[axis], first)
        if position in marked("shrink_axis"):
            x = compose.narrow(call.b, x, axis, index, 1)
            dropped.append(axis)
        else:
            last = stop + index if call["offset"] else stop
            ranges[axis] = first, None if position in marked("end") else last, step
        axis += 1
    x = compose.squeeze(call.b, compose.strided_slice(call.b, x, ranges), dropped)
    return compose.unsqueeze(call.b, x, new_axes)


def _pad_with(call: OperatorCall, x: Value, pads: Sequence[tuple[Dim, Dim]], fill: Value) -> Value:
    for amount in chain(*pads):  # `compose` would crop
        require_at_least(amount, 0, "the padding")
    if fill.data is None:
        x, fill = call.stored(x), call.stored(fill)
    return compose.pad_with(call.b, x, pads, fill)


def pad(call: OperatorCall, x: Value, pads: Value, fill: Value | None = None) -> Value:
    pairs = call.pairs(pads, x.rank, "the padding")
    if fill is None:
        return call.apply(ops.Pad(pairs, value=x.quant.zero_points[0] if x.quant else 0), x)
    return _pad_with(call, x, pairs, fill)


def mirror_pad(call: OperatorCall, x: Value, pads: Value) -> Value:
    pairs = call.pairs(pads, x.rank, "the padding")
    return call.apply(ops.Pad(pairs, "reflect" if call["mode"] == "REFLECT" else "symmetric"), x)


def dilate(call: OperatorCall, x: Value, dilations: Value, fill: Value) -> Value:
    """Give each element an axis of its own, pad that, and merge it back."""
    steps = call.ints(dilations, "the dilations")
    require(len(steps) == x.rank and min(steps, default=1) > 0, f"cannot dilate {x} by {steps}")
    for axis, step in enumerate(steps):
        shape = list(x.shape)
        pads = [(0, step - 1 if other == axis + 1 else 0) for other in range(x.rank + 1)]
        x = _pad_with(call, compose.unsqueeze(call.b, x, [axis + 1]), pads, fill)
        shape[axis] *= step
        x = call.apply(ops.Reshape(tuple(shape)), x)
        x = compose.narrow(call.b, x, axis, 0, maximum(shape[axis] - step + 1, 0))
    return x


def tile(call: OperatorCall, x: Value, repeats: Value) -> Value:
    return compose.tile(call.b, x, call.dims(repeats, x.rank, "the repeats"))


def reverse(call: OperatorCall, x: Value, axes: Value) -> Value:
    return compose.flip(call.b, x, call.ints(axes, "the axes"))


def broadcast_to(call: OperatorCall, x: Value, shape: Value) -> Value:
    return call.apply(ops.Broadcast(call.shape(shape)), x)


READERS: dict[str, Reader] = {
    "BROADCAST_TO": by_parts(broadcast_to),
    "CONCATENATION": concatenation,
    "DENSIFY": lambda call, x: x,  # sparse constants are made dense as they are read
    "DILATE": dilate,
    "EXPAND_DIMS": by_parts(expand_dims),
    "MIRROR_PAD": mirror_pad,
    "PACK": pack,
    "PAD": pad,
    "PADV2": pad,
    "RESHAPE": by_parts(reshape),
    "REVERSE_V2": by_parts(reverse),
    "SLICE": by_parts(slice_),
    "SPLIT": split,
    "SPLIT_V": split_v,
    "SQUEEZE": by_parts(squeeze),
    "STRIDED_SLICE": by_parts(strided_slice),
    "TILE": by_parts(tile),
    "TRANSPOSE": by_parts(transpose),
    "UNPACK": by_parts(unpack),
}
