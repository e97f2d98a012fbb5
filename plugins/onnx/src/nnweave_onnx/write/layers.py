"""Convolutions, pools, resizing and matrix products, on operands in ONNX's layouts."""

import math
from functools import reduce
from typing import Any

import numpy as np

from nnweave import ops
from nnweave.ir import Dim, Expr, Operator, TensorType, bounds, int32, minimum
from nnweave_onnx.write.elementwise import number
from nnweave_onnx.write.graph import GraphWriter, Input, Operand, Rule, demand
from nnweave_onnx.write.tensors import padded

Pads = tuple[tuple[Dim, Dim], ...]
MIN_ROUNDED_CHANNELS = 128
"""The same as on `cpu`, where the quantizer measures its result."""


def _steps(op: ops.Windowed) -> dict[str, Any]:
    return {"strides": op.strides, "dilations": None if op.dilations == (1, 1) else op.dilations}


def _padding(op: ops.Windowed, x: Operand, window: tuple[Dim, ...]) -> dict[str, Any] | None:
    """The attributes for the operator's padding, if they can state it."""
    pads = [pair[side] for side in (0, 1) for pair in op.pads]
    if not any(isinstance(pad, Expr) for pad in pads):
        overhangs = any(
            bounds(taps - pad)[0] < 1 for taps, pad in zip(window * 2, pads, strict=True)
        )
        return None if overhangs and isinstance(op, ops.Pool) else {"pads": pads}
    # Runtimes disagree on SAME with dilation, and with a stride longer than the window.
    axes = list(zip(x.shape[2:], window, op.strides, strict=True))
    is_plain = op.dilations == (1, 1) and all(bounds(taps)[0] >= step for _, taps, step in axes)
    is_same = op.pads == tuple(ops.same_pads(*axis) for axis in axes)
    return {"auto_pad": "SAME_UPPER"} if is_plain and is_same else None


def _pad_image(g: GraphWriter, x: Input, pads: Pads, fill: Input = "") -> Input:
    return x if pads == ops.NO_PADS else padded(g, x, (*ops.NO_PADS, *pads), fill)


def _is_zero(bias: Operand) -> bool:
    return bias.data is not None and not bias.data.any()


def _plus(g: GraphWriter, sums: Input, bias: Operand, is_image: bool = False) -> Input:
    if _is_zero(bias):
        return sums
    return g.add("Add", sums, g.add("Unsqueeze", bias, g.ints([1, 2])) if is_image else bias)


def _zero_points(x: Operand) -> Input:
    assert x.type.quant
    zeros = np.array(x.type.quant.zero_points, x.dtype)
    return zeros[0, ...] if len({*x.type.quant.zero_points}) == 1 else zeros


def conv(
    g: GraphWriter, op: ops.Conv2D, y: TensorType, x: Operand, w: Operand, b: Operand
) -> Input:
    zero = _zero_points(x) if x.type.quant else ""
    padding = _padding(op, x, w.shape[2:])
    image = x if padding else _pad_image(g, x, op.pads, zero)
    attributes = {"group": op.groups, **_steps(op), **(padding or {})}
    if w.type.is_static:
        attributes["kernel_shape"] = w.shape[2:]
    if not x.type.quant:
        return g.add("Conv", image, w, *[b] * (not _is_zero(b)), **attributes)
    demand(x.dtype.itemsize == w.dtype.itemsize == 1, "ONNX gives only the sums of 8-bit filters")
    return _plus(g, g.add("ConvInteger", image, w, zero, _zero_points(w), **attributes), b, True)


def conv_transpose(
    g: GraphWriter, op: ops.ConvTranspose2D, y: TensorType, x: Operand, w: Operand, b: Operand
) -> Input:
    demand(not x.type.quant, "ONNX cannot give the integer sums of a transposed convolution")
    attributes = {"group": op.groups, **_steps(op)}
    before, after = zip(*op.pads, strict=True)
    if all(isinstance(pad, int) for pad in before + after) and min(before) >= 0:
        extra = [max(-pad, 0) for pad in after]
        if all(count < stride for count, stride in zip(extra, op.strides, strict=True)):
            pads = [*before, *(max(pad, 0) for pad in after)]
            return g.add("ConvTranspose", x, w, b, pads=pads, output_padding=extra, **attributes)
    crops = tuple((-start, -end) for start, end in op.pads)
    return _plus(g, _pad_image(g, g.add("ConvTranspose", x, w, **attributes), crops), b, True)


def max_pool(g: GraphWriter, op: ops.MaxPool2D, y: TensorType, x: Operand) -> str:
    least = -math.inf if x.dtype.kind == "f" else np.iinfo(x.dtype).min
    demand(x.dtype.kind == "f" or x.dtype.itemsize == 1, f"MaxPool cannot take {x.dtype}")
    padding = _padding(op, x, op.window)
    image = x if padding else _pad_image(g, x, op.pads, number(least, x))
    return g.add("MaxPool", image, kernel_shape=op.window, **_steps(op), **padding or {})


def average_pool(g: GraphWriter, op: ops.AveragePool2D, y: TensorType, x: Operand) -> str:
    def pool(image: Input, **padding: Any) -> str:
        return g.add("AveragePool", image, kernel_shape=op.window, **_steps(op), **padding)

    padding = _padding(op, x, op.window)
    # A dilated window may miss the image, and has no integer kernel.
    is_dense = op.dilations == (1, 1) or (op.pads == ops.NO_PADS and not op.quant)
    if padding and op.counted_pads in (op.pads, ops.NO_PADS) and is_dense:
        return pool(x, count_include_pad=int(op.counted_pads != ops.NO_PADS), **padding)
    # Divide by the share of each window's taps that count.
    pads = np.array(op.pads, object)
    counted = np.vectorize(minimum, [object])(pads, np.array(op.counted_pads, object))
    size = np.array(x.shape[2:], object) + counted.sum(1)
    ones = g.add("Expand", number(1, x), g.ints([1, 1, *size]))
    share = pool(_pad_image(g, ones, tuple(map(tuple, pads - counted))))
    share = g.add("Max", share, number(1 / math.prod(op.window), x))
    return g.add("Div", pool(_pad_image(g, x, op.pads)), share)


def resize(g: GraphWriter, op: ops.Resize2D, y: TensorType, x: Operand) -> Input:
    sizes = list(zip(x.shape[2:], op.size, strict=True))
    is_disputed = op.coordinates in ("tf_half_pixel_for_nn", "tf_crop_and_resize")
    if not any(isinstance(dim, Expr) for pair in sizes for dim in pair):
        ratios = np.divide(np.array(op.size), np.maximum(np.array(x.shape[2:]), 1))
        # Rounding may decide which pixel is nearest, but not in a ratio that is a power of two.
        is_exact = op.coordinates != "align_corners" and (np.frexp(ratios)[0] == 0.5).all()
        may_tie = op.mode == "nearest" and not is_exact
        is_rare = op.antialias or (op.mode == "cubic" and ratios.min() < 1)
        if is_disputed or may_tie or is_rare or op.scales not in (None, tuple(ratios)):
            return _resize_by_taps(g, op, x)
    demand(not is_disputed, f"{op.coordinates} needs an image of a fixed size")
    attributes: dict[str, Any] = {"mode": op.mode, "coordinate_transformation_mode": op.coordinates}
    if op.mode == "nearest":
        attributes["nearest_mode"] = op.rounding
    elif op.mode == "cubic" or op.antialias:
        attributes |= {"cubic_coeff_a": float(op.cubic_a), "antialias": int(op.antialias)}
        attributes["exclude_outside"] = int(op.exclude_outside)
        # Else ONNX Runtime moves it before a transposition, to a kernel that cannot shrink.
        x = Operand(g.add("Reshape", x, g.ints([0] * 4)), x.type)
    if scales := op.scales or _whole_scales(sizes):
        return g.add("Resize", x, "", np.array([1, 1, *scales], np.float32), **attributes)
    return g.add("Resize", x, "", "", g.ints(y.shape), **attributes)


def _whole_scales(sizes: list[tuple[Dim, Dim]]) -> list[Dim] | None:
    scales = [new // old if old != 0 else 0 for old, new in sizes]
    pairs = zip(scales, sizes, strict=True)
    return scales if all(isinstance(s, int) and 0 != s * a == b for s, (a, b) in pairs) else None


def _resize_by_taps(g: GraphWriter, op: ops.Resize2D, x: Operand) -> Input:
    image: Input = x
    outside = []
    for axis, along in ((1, (-1,)), (0, (-1, 1))):
        old, new = np.array([x.shape[2 + axis], op.size[axis]]).tolist()
        indices, weights = op.taps(axis, old, new)
        taps = [g.add("Gather", image, column, axis=2 + axis) for column in indices.T]
        if op.mode != "nearest":
            columns = (column.reshape(along).astype(x.dtype) for column in weights.T)
            taps = [g.add("Mul", tap, column) for tap, column in zip(taps, columns, strict=True)]
        image = reduce(lambda a, b: g.add("Add", a, b), taps)
        outside.append(op.outside(axis, old, new).reshape(along))
    mask = outside[0] | outside[1]
    return g.add("Where", mask, number(op.fill, x), image) if mask.any() else image


def matmul(g: GraphWriter, op: Operator, y: TensorType, a: Operand, b: Operand) -> str:
    """Operands that are still quantized give their integer sums."""
    if not a.type.quant:
        return g.add("MatMul", a, b)
    if y.dtype == int32 and b.dtype.itemsize == 1:
        return g.add("MatMulInteger", a, b, _zero_points(a), _zero_points(b))
    centred = (g.add("Sub", *(g.cast(t, y.dtype) for t in (x, _zero_points(x)))) for x in (a, b))
    return g.add("MatMul", *centred)


def fully_connected(
    g: GraphWriter, op: ops.FullyConnected, y: TensorType, x: Operand, w: Operand, bias: Operand
) -> Input:
    if op.quant:
        return g.add("Gemm", x, w, bias, transB=1)
    return _plus(g, matmul(g, op, y, x, w), bias)


def rounds_its_input(x: Operand, w: Operand) -> bool:
    """Whether a fully connected layer is dynamic-range, and wide enough to gain by integers."""
    is_dynamic_range = w.type.quant and not x.type.quant and w.dtype.itemsize == 1
    return bool(is_dynamic_range) and w.data is not None and w.data.shape[1] >= MIN_ROUNDED_CHANNELS


def dynamic_range(g: GraphWriter, x: Operand, w: Operand, bias: Operand) -> Input:
    """The nodes that ONNX Runtime fuses into `DynamicQuantizeMatMul`.

    That has one scale for all of its input, which one outlier ruins. So each row is divided by
    its own peak before, and multiplied by it after.
    """
    assert w.type.quant
    peaks = g.add("ReduceMax", g.add("Abs", x), g.ints([-1]))
    peaks = g.add("Max", peaks, number(np.finfo(x.dtype).tiny.item(), x))
    steps, scale, zero = g.add_all("DynamicQuantizeLinear", [g.add("Div", x, peaks)], 3)
    sums = g.add("MatMulInteger", steps, w, zero, g.own_constant(np.asarray(_zero_points(w))))
    scales = g.add("Mul", scale, np.squeeze(np.array(w.type.quant.scales, x.dtype)))
    return _plus(g, g.add("Mul", g.add("Mul", g.cast(sums, x.dtype), scales), peaks), bias)


RULES: dict[type[Operator], Rule] = {
    ops.AveragePool2D: average_pool,
    ops.Conv2D: conv,
    ops.ConvTranspose2D: conv_transpose,
    ops.FullyConnected: fully_connected,
    ops.MatMul: matmul,
    ops.MaxPool2D: max_pool,
    ops.Resize2D: resize,
}
