"""Recipes for convolutions, matrix products, pools and resampling."""

import math
from typing import Any, get_args

from nnweave import ops
from nnweave.ir import Array, Dim, Quantization, TensorType, Value
from nnweave.ir.dims import bounds, static
from nnweave.ir.types import float32, int8
from nnweave.ops.linear import accumulator_dtype
from nnweave.ops.resize import Coordinates, Rounding
from nnweave.ops.window import NO_PADS, Pair, same_pads, span
from nnweave.testing.draft import Draft
from nnweave.testing.recipes.table import INTEGERS, REALS, Recipes

recipes = Recipes()


def _weights(d: Draft, x: Value, shape: tuple[int, ...]) -> tuple[Value, Value]:
    """Weights and a bias that keep the result about as large as the input."""
    spread = 1 / math.sqrt(math.prod(shape[1:]))
    is_dynamic_range = x.dtype == float32 and d.flavour == "unusual" and d.flag()
    if x.quant and d.has_ties:
        type_, data = _coarse_weights(d, x, shape)
    elif x.quant or is_dynamic_range:
        dtype = x.dtype if x.dtype.itemsize == 1 else int8
        quant = d.quant(dtype, spread)
        if dtype == int8 and (is_dynamic_range or d.flavour != "extreme"):
            scales = quant.scale * d.numbers.uniform(0.5, 2, d.pick(shape[0], 1))
            quant = Quantization.of(scales, 0, 0)
        type_ = TensorType(dtype, shape, quant)
        data = d.data(type_, shape, special=True)
    else:
        type_ = TensorType(x.dtype, shape)
        data = d.data(type_, shape) * x.dtype.type(spread)
    is_computed = d.flavour == "unusual" and not is_dynamic_range
    w = d.fed(type_, lambda _: data) if is_computed else d.b.constant(data, quant=type_.quant)
    step = x.quant.scale * max(w.quant.scales) if x.quant and w.quant else 1
    bias = d.numbers.normal(0, 0.5, shape[0]) / step
    return w, d.b.constant(bias, accumulator_dtype(x.type))


def _coarse_weights(d: Draft, x: Value, shape: tuple[int, ...]) -> tuple[TensorType, Array]:
    """A few quarters for each channel, so that a sum is often halfway between two results."""
    dtype = x.dtype if x.dtype.itemsize == 1 else int8
    zero_point = 0 if dtype == int8 else 128
    is_used = d.numbers.random(shape) < 4 / math.prod(shape[1:])
    data = (d.numbers.integers(-2, 3, shape) * is_used + zero_point).astype(dtype)
    return TensorType(dtype, shape, Quantization.of(0.25, zero_point)), data


def _window(d: Draft, x: Value) -> tuple[Pair, dict[str, Any]]:
    taps = d.pick((3, 3), (3, 3), (1, 1), (1, 1), (2, 2), (5, 5), (1, 4), (3, 1), (7, 2))
    strides = d.pick((1, 1), (1, 1), (2, 2), (2, 1), (1, 3))
    dilations = d.pick((1, 1), (1, 1), (1, 1), (2, 2), (1, 3))
    pads = []
    for size, count, stride, dilation in zip(x.shape[1:3], taps, strides, dilations, strict=True):
        reach = static([span(count, dilation)])[0]
        lopsided = d.random.randrange(reach), d.random.randrange(reach)
        fitting = [pair for pair in ((0, 0), lopsided) if bounds(size)[0] + sum(pair) >= reach]
        pads.append(d.pick(same_pads(size, count, stride, dilation), *fitting))
    return taps, {"strides": strides, "dilations": dilations, "pads": tuple(pads)}


@recipes.of(
    ops.Conv2D, ops.ConvTranspose2D, elements=REALS, ranks=(4,), channels=True, special=False
)
def convolution(d: Draft, kind: Any, x: Value) -> Value:
    (depth,), (taps, window) = static(x.shape[3:]), _window(d, x)
    groups = d.pick(1, 1, 1, depth, depth, math.gcd(depth, 4))
    channels = groups * (d.pick(1, 1, 1, 2) if groups == depth > 1 else d.size(65 // groups))
    if kind is ops.ConvTranspose2D:
        window["pads"] = tuple((d.pick(0, count // 2), d.pick(0, -1)) for count in taps)
    op = kind(groups=groups, quant=d.result_quant(x), **window)
    return d.b.add(op, x, *_weights(d, x, (channels, *taps, depth // groups)))


@recipes.of(ops.FullyConnected, elements=REALS, ranks=(2, 1, 3), channels=True, special=False)
def fully_connected(d: Draft, kind: Any, x: Value) -> Value:
    weights = _weights(d, x, (d.size(), *static(x.shape[-1:])))
    gives_sums = x.rank < 4 and d.pick(False, False, False, True)
    return d.b.add(ops.FullyConnected(quant=None if gives_sums else d.result_quant(x)), x, *weights)


@recipes.of(ops.MatMul, elements=REALS + INTEGERS[:1], ranks=(3, 2, 4), special=False)
def matmul(d: Draft, kind: Any, x: Value) -> Value:
    batch = [d.pick(dim, 1) for dim in x.shape[:-2]]
    columns: Dim = x.shape[-2] if d.flavour == "symbolic" else d.size(65)
    other = d.input(d.like(x, (*batch, x.shape[-1], columns)))
    return d.b.add(ops.MatMul(quant=d.result_quant(x, reach=30)), x, other)


@recipes.of(ops.MaxPool2D, elements=REALS, ranks=(4,), channels=True)
def max_pool(d: Draft, kind: Any, x: Value) -> Value:
    taps, window = _window(d, x)
    if d.flavour != "extreme":
        window["dilations"] = (1, 1)  # so that no window holds only padding
        window["pads"] = tuple(map(same_pads, x.shape[1:3], taps, window["strides"]))
    return d.b.add(ops.MaxPool2D(taps, **window), x)


@recipes.of(ops.AveragePool2D, elements=REALS, ranks=(4,), channels=True, special=False)
def average_pool(d: Draft, kind: Any, x: Value) -> Value:
    taps, window = _window(d, x)
    counted = d.pick(NO_PADS, NO_PADS, window["pads"])
    quant = d.pick(x.quant, d.result_quant(x))
    return d.b.add(ops.AveragePool2D(taps, counted, quant, **window), x)


@recipes.of(ops.Resize2D, elements=REALS, ranks=(4,), channels=True, special=False)
def resize(d: Draft, kind: Any, x: Value) -> Value:
    height, width = (d.pick(2 * dim, (dim + 1) // 2, d.size(17)) for dim in x.shape[1:3])
    coordinates = d.pick(*get_args(Coordinates))
    crops = coordinates == "tf_crop_and_resize"
    op = ops.Resize2D(
        (height, width),
        d.pick("nearest", "nearest", "linear", "linear", "cubic"),
        coordinates,
        d.pick(*get_args(Rounding)),
        by_step=d.flag(),
        exclude_outside=d.flag(),
        antialias=d.pick(False, False, False, True),
        crop=((0.1, 0.8), (-0.2, 1.1)) if crops else (),
        fill=int(crops),
    )
    return d.b.add(op, x)
