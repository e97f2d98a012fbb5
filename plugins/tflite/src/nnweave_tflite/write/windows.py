"""Rules for pools and resizing, and the padding that convolutions share with pools."""

import functools
import itertools
import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, Literal

import numpy as np

from nnweave import compose, ops
from nnweave.ir import Array, Dim, Operator, TensorType, Value, int8
from nnweave.ops import NO_PADS, same_pads
from nnweave_tflite.rows import resize_operator
from nnweave_tflite.write.integer_formulas import in_int16
from nnweave_tflite.write.lowering import Lowering, Rule, demand, numbers

_RESIZE_NAMES: dict[Literal["nearest", "linear"], str] = {
    "nearest": "RESIZE_NEAREST_NEIGHBOR",
    "linear": "RESIZE_BILINEAR",
}
_SAME_WEIGHT = 1e-5  # formats round a pixel's position at different steps
_HALF_STEP_UNITS = 512  # half a step, in 1024ths of a pixel


def _named_padding(op: ops.Windowed, x: Value, taps: Sequence[Dim]) -> str | None:
    if op.pads == NO_PADS:
        return "VALID"
    same = map(same_pads, x.shape[1:3], taps, op.strides, op.dilations)
    return "SAME" if op.pads == tuple(same) else None


def _padded(w: Lowering, op: ops.Windowed, x: Value, fill: float | None = None) -> Value:
    return compose.pad(w, x, [(0, 0), *op.pads, (0, 0)], value=fill)


def padding_of(
    w: Lowering, op: ops.Windowed, x: Value, taps: Sequence[Dim], fill: float | None = None
) -> tuple[Value, str]:
    """The image, padded ahead if neither SAME nor VALID says how, and the option for the rest."""
    name = _named_padding(op, x, taps)
    return (x, name) if name else (_padded(w, op, x, fill), "VALID")


def window_options(op: ops.Windowed, padding: str) -> dict[str, Any]:
    return {"padding": padding, "stride_h": op.strides[0], "stride_w": op.strides[1]}


def _pool(
    w: Lowering, name: str, op: ops.MaxPool2D | ops.AveragePool2D, y: TensorType, x: Value, pad: str
) -> Value:
    height, width = op.window
    return w.native(name, y, x, filter_height=height, filter_width=width, **window_options(op, pad))


def _dilated(
    w: Lowering, op: ops.MaxPool2D | ops.AveragePool2D, y: TensorType, x: Value, combine: Operator
) -> Value:
    """The format's pools have no dilation, so combine shifted copies of the padded image."""
    for axis, taps, stride, gap in zip((1, 2), op.window, op.strides, op.dilations, strict=True):
        copies = [compose.cut(w, x, {axis: (i * gap, y.shape[axis], stride)}) for i in range(taps)]
        x = functools.reduce(functools.partial(w.add, combine), copies)
    return x


def max_pool(w: Lowering, op: ops.MaxPool2D, y: TensorType, x: Value) -> Value:
    least = -math.inf if x.dtype.kind == "f" else int(np.iinfo(x.dtype).min)
    if op.dilations != (1, 1) or not (x.quant or x.dtype.kind == "f"):
        return _dilated(w, op, y, _padded(w, op, x, least), ops.Maximum(quant=x.quant))
    return _pool(w, "MAX_POOL_2D", op, y, *padding_of(w, op, x, op.window, least))


def _counts(op: ops.AveragePool2D, x: Value, y: TensorType, axis: int) -> Array:
    """How many taps each window counts along the height (0) or the width (1)."""
    size, windows, before, *counted = numbers(
        [x.shape[1 + axis], y.shape[1 + axis], op.pads[axis][0], *op.counted_pads[axis]]
    )
    starts = np.arange(windows) * op.strides[axis] - before
    places = starts[:, None] + np.arange(op.window[axis]) * op.dilations[axis]
    return np.asarray(((places >= -counted[0]) & (places < size + counted[1])).sum(axis=1))


def _is_global_mean(op: ops.AveragePool2D, x: Value, y: TensorType) -> bool:
    """Whether one window holds the whole image and counts no padding, but is no plain pool."""
    if y.shape[1:3] != (1, 1) or not x.type.is_static or (op.pads, x.quant) == (NO_PADS, y.quant):
        return False
    sides = zip(numbers(x.shape[1:3]), op.window, op.pads, strict=True)
    return all(
        numbers([taps - before])[0] >= size == _counts(op, x, y, axis)[0]
        for axis, (size, taps, (before, _)) in enumerate(sides)
    )


def average_pool(w: Lowering, op: ops.AveragePool2D, y: TensorType, x: Value) -> Value:
    is_dense = op.dilations == (1, 1)
    if x.quant and is_dense and _is_global_mean(op, x, y):
        return w.add(ops.ReduceMean((1, 2), quant=y.quant), x)
    if x.dtype == int8 and y.quant and x.quant != y.quant:  # the kernel keeps the scale
        wide = in_int16(w, x)
        return w.add(ops.Quantize(y.dtype, y.quant), w.add(replace(op, quant=wide.quant), wide))
    demand(x.quant == y.quant, "AVERAGE_POOL_2D cannot change the scale")
    padding = _named_padding(op, x, op.window)
    if is_dense and padding and (padding == "VALID" or op.counted_pads == NO_PADS):
        return _pool(w, "AVERAGE_POOL_2D", op, y, x, padding)
    if is_dense and op.counted_pads == op.pads:
        return _pool(w, "AVERAGE_POOL_2D", op, y, _padded(w, op, x), "VALID")
    demand(not x.quant, "AVERAGE_POOL_2D cannot count these taps")
    counts = np.maximum(np.outer(_counts(op, x, y, 0), _counts(op, x, y, 1)), 1)[..., None]
    if is_dense:
        pooled = w.add(replace(op, counted_pads=op.pads), x)
        counts = counts / math.prod(op.window)
    else:
        pooled = _dilated(w, op, y, _padded(w, op, x), ops.Add())
    return w.add(ops.Div(), pooled, w.constant(counts, x.dtype))


def _resamples_alike(first: ops.Resize2D, second: ops.Resize2D, sizes: Sequence[int]) -> bool:
    """Whether each output pixel takes the same weight from each input pixel."""
    for axis, (old, new) in enumerate(zip(sizes[:2], sizes[2:], strict=True)):
        (sources, weights), (others, theirs) = (op.taps(axis, old, new) for op in (first, second))
        pixel_pairs = np.hstack([sources, others]) + np.arange(new)[:, None] * old
        _, slots = np.unique(pixel_pairs.ravel(), return_inverse=True)
        differences = np.bincount(slots, np.hstack([weights, -theirs]).ravel())
        if (np.abs(differences) > _SAME_WEIGHT).any():
            return False
    return True


def _demand_exact_step(x: Value, y: TensorType, corners: bool) -> None:
    """The signed kernels round the step between pixels to 10 bits, and the error adds up."""
    for old, new in zip(numbers(x.shape[1:3]), numbers(y.shape[1:3]), strict=True):
        span, steps = (old - 1, new - 1) if corners and new > 1 else (old, new)
        demand(old == 1 or _HALF_STEP_UNITS * span % steps == 0, "RESIZE_BILINEAR would drift")


def resize(w: Lowering, op: ops.Resize2D, y: TensorType, x: Value) -> Value:
    """One of the format's resizes if any has the same taps; otherwise the taps, spelled out."""
    demand(not op.crop, "the format cannot crop as it resizes")
    variants = itertools.product(_RESIZE_NAMES, ((False, False), (False, True), (True, False)))
    candidates = {
        resize_operator(op.size, mode, *flags): (mode, *flags) for mode, flags in variants
    }
    if op not in candidates:
        sizes = numbers(x.shape[1:3] + op.size)
        op = next((other for other in candidates if _resamples_alike(op, other, sizes)), op)
    if op in candidates:
        mode, corners, centres = candidates[op]
        if mode == "linear" and x.dtype.kind == "i":
            _demand_exact_step(x, y, corners)
        version = 3 if centres or (corners and mode == "nearest") else 1
        options = {"align_corners": corners, "half_pixel_centers": centres}
        return w.native(_RESIZE_NAMES[mode], y, x, w.ints(op.size), version=version, **options)
    demand(op.mode == "nearest" or not x.quant, "this resize has no integer form")
    for axis in (1, 0):
        indices, weights = op.taps(axis, sizes[axis], sizes[2 + axis])
        terms = [w.add(ops.Gather(1 + axis), x, w.constant(column)) for column in indices.T]
        if op.mode != "nearest":
            factors = weights.T.reshape(len(terms), -1, *[1] * (2 - axis)).astype(x.dtype)
            pairs = zip(terms, factors, strict=True)
            terms = [w.add(ops.Mul(), term, w.constant(factor)) for term, factor in pairs]
        x = functools.reduce(functools.partial(w.add, ops.Add()), terms)
    return x


RULES: dict[type[Operator], Rule] = {
    ops.AveragePool2D: average_pool,
    ops.MaxPool2D: max_pool,
    ops.Resize2D: resize,
}
