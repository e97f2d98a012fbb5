"""Lowers convolutions, fully connected layers and pools to the compact kernels."""

import math
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from nnweave import ops
from nnweave.backend import Precision
from nnweave.compiler import Access, Encoding, LaunchList, merge_leading_axes
from nnweave.compiler.kernels import Fold, FusedExpression, Kernel, KernelSignature
from nnweave.compiler.lowering import (
    Group,
    Operators,
    exact_dtype,
    greatest_sum,
    lower_partition,
    pool_fold,
    real_weights,
    sum_dtype,
)
from nnweave.compiler.rules import (
    FusedGather,
    SumPool2D,
    add_computed_bias,
    is_depthwise,
    multiply_by_computed_weights,
    pad_first,
    scale_after_product,
    split_requantization,
)
from nnweave.integer import magnitude
from nnweave.ir import (
    Array,
    Builder,
    Evaluator,
    Graph,
    Node,
    Shape,
    float32,
    int8,
    int16,
    int32,
    int64,
    rewrite,
)
from nnweave_cpu.compact.context import CompactContext, axes_of
from nnweave_cpu.compact.product import Product
from nnweave_cpu.compact.rows import Axis, fixed
from nnweave_cpu.compact.tables import compress_table
from nnweave_cpu.compact.tiles import choose_tile
from nnweave_cpu.compact.window import Filter, PixelWindow, tile_width
from nnweave_cpu.isa import Target, fitted_lanes
from nnweave_cpu.lowering.linear import lower_convolution
from nnweave_cpu.lowering.operators import OPERATORS


def compile_compact(
    graph: Graph, target: Target, evaluate: Evaluator, precision: Precision = "full"
) -> tuple[LaunchList, dict[str, KernelSignature]]:
    """`compile_graph` for the least memory. All shapes must be fixed."""
    make_context = partial(
        CompactContext,
        operators=_OPERATORS,
        target=target,
        winograd=False,
        precision=precision,
        on_kernel=lambda _: None,
        clamps_integers=target.isa.lanes == 1,
    )
    return lower_partition(graph, evaluate, make_context)


def _lower_convolution(c: CompactContext, group: Group) -> Kernel:
    node, op = group.head, group.head.op_as(ops.Conv2D)
    x, w, bias = node.inputs
    if w.data is None:
        return lower_convolution(c, group)
    if is_depthwise(node):
        # Vector units multiply and add floats in one step, so those serve where they are exact.
        # The input's zero point is not subtracted, which can make a partial sum 3 times as large.
        has_vectors = c.target.isa.lanes > 1
        is_exact = has_vectors and x.quant and sum_dtype(3 * greatest_sum(node)) == float32
        dtype = float32 if is_exact else bias.dtype
        return _window(c, node, Fold("sum", dtype), c.epilogue(group, Encoding(dtype)))
    epilogue = c.epilogue(group, Encoding(bias.dtype))
    rows = _rows(c, node.output.shape, c.view_of(x).access, axes_of(node), epilogue)
    return _product(c, node, rows, op.groups)


def _lower_fully_connected(c: CompactContext, group: Group) -> Kernel:
    """As a convolution of images that are one row high."""
    node = group.head
    x, _, bias = node.inputs
    image, epilogue = c.view_of(x).access, c.epilogue(group, Encoding(bias.dtype))
    space, merged = merge_leading_axes(node.output.shape, [image.strides, *epilogue.strides])

    def as_row(dims: Shape, filler: int) -> Shape:
        return (*dims[:-2], *[filler] * (3 - len(dims[-2:])), *dims[-2:])

    space, (strides, *others) = as_row(space, 1), (as_row(strides, 0) for strides in merged)
    axes = Axis(1), Axis(fixed(space[-2]))
    rows = _rows(c, space, image.with_strides(strides), axes, epilogue.with_strides(others))
    return _product(c, node, rows, groups=1)


def _lower_pool(c: CompactContext, group: Group) -> Kernel:
    (x,), op = group.head.inputs, group.head.op
    if not isinstance(op, SumPool2D):
        return _window(c, group.head, *pool_fold(c, group, c.view_of(x)))
    dtype = x.dtype
    if x.quant:
        dtype = int32 if math.prod(op.window) * magnitude(x.type) < 2**31 else int64
    fold = Fold("sum", dtype, Encoding.of(x.type).zero)
    return _window(c, group.head, fold, c.epilogue(group, Encoding(dtype)))


def _rows(
    c: CompactContext,
    space: Shape,
    image: Access,
    axes: tuple[Axis, Axis],
    epilogue: FusedExpression,
) -> dict[str, Any]:
    """The fields of a `RowKernel`."""
    tensors = [step.access for step in epilogue.steps if step.access]
    rings = tuple(sorted(set(map(c.ring_of, tensors)) - {0}))

    def with_ring_axes(tensor: Access) -> Shape:
        *leading, by_row, by_pixel, by_channel = tensor.strides
        rows = (by_row * (ring == c.ring_of(tensor)) for ring in (0, *rings))
        return (*leading, *rows, by_pixel, by_channel)

    return {
        "space": space,
        "image": image,
        "image_ring": c.ring_of(image),
        "down": axes[0],
        "across": axes[1],
        "epilogue": epilogue.with_strides(list(map(with_ring_axes, tensors))),
        "rings": rings,
    }


def _stored_weights(node: Node) -> tuple[Array, int, Array]:
    """The weights as `[channels, depth]` in their narrowest type, their offset, and the bias.

    The bias takes in the input's zero point. It may wrap around, as the sums then do.
    """
    x, w, bias = node.inputs
    assert bias.data is not None
    values = real_weights(w).reshape(len(bias.data), -1)
    initial = bias.data
    if zero := Encoding.of(x.type).zero:
        initial = (initial - zero * values.sum(1, int64)).astype(bias.dtype)
    low, high = values.min().item(), values.max().item()
    offset = int(low) + 128 if high - low <= 255 and (low < -128 or high > 127) else 0
    if offset and -128 < offset <= 128 and (values == np.rint(values)).all():
        return (values - offset).astype(int8), offset, initial
    return values.astype(exact_dtype(values, (int8, int16))), 0, initial


def _padded(array: Array, *multiples: int, value: int = 0) -> Array:
    """Pad the last axes to multiples of these numbers."""
    sizes = zip(array.shape, (*[1] * (array.ndim - len(multiples)), *multiples), strict=True)
    return np.pad(array, [(0, -size % multiple) for size, multiple in sizes], constant_values=value)


def _product(c: CompactContext, node: Node, rows: dict[str, Any], groups: int) -> Product:
    x, w, _ = node.inputs
    values, offset, initial = _stored_weights(node)
    values = values.reshape(groups, -1, values.shape[1])
    tile = choose_tile(c.target, x.dtype, values, offset, width=rows["space"][-2])
    values = _padded(values, tile.channels, tile.group, value=-offset)
    _, columns, depth = values.shape
    steps = values.reshape(groups, -1, tile.channels, depth // tile.group, tile.group)
    weights = c.constant(tile.pack(steps.swapaxes(2, 3))).access
    return Product(
        **rows,
        weights=weights.with_strides((columns * depth, depth)),
        offset=offset,
        bias=c.constant(_padded(initial.reshape(groups, -1), tile.channels)).access,
        groups=groups,
        depth=fixed(w.shape[-1]),
        zero=Encoding.of(x.type).zero,
        tile=tile,
    )


def _window(c: CompactContext, node: Node, fold: Fold, epilogue: FusedExpression) -> PixelWindow:
    x, channels = node.inputs[0], fixed(node.output.shape[3])
    image = c.view_of(x)
    if (channels > 1 and image.strides[3] != 1) or fixed(image.strides[2]) < 0:
        image = c.dense_copy(x, image, image.encoding)
    axes, lanes = axes_of(node), fitted_lanes(c.target.isa.lanes_of(fold.dtype), channels)
    most = 2 if c.target.isa.registers * c.target.isa.lanes <= 8 or fold.dtype.itemsize > 4 else 4
    pixels = tile_width(axes[1], fixed(node.output.shape[2]), most)
    neutral = image.encoding.zero if fold.kind == "sum" else fold.neutral
    last_pixel = (pixels - 1) * axes[1].stride + axes[1].span - 1 if pixels else 0
    padding = np.full(last_pixel * fixed(image.strides[2]) + channels, neutral, x.dtype)
    return PixelWindow(
        **_rows(c, node.output.shape, image.access, axes, epilogue),
        fold=fold,
        filter=_filter(c, node, fold, lanes) if isinstance(node.op, ops.Conv2D) else None,
        neutral=neutral,
        padding=c.constant(padding).access,
        lanes=lanes,
        pixels=pixels,
    )


def _filter(c: CompactContext, node: Node, fold: Fold, lanes: int) -> Filter:
    values, offset, initial = _stored_weights(node)
    vectors = _padded(values, lanes, 1).reshape(-1, lanes, values.shape[1]).swapaxes(1, 2)
    weights = c.constant(vectors).access.with_strides(values.shape[1:])
    return Filter(weights, offset, c.constant(_padded(initial.astype(fold.dtype), lanes)).access)


@rewrite(ops.Conv2D)
def _pad_for_computed_filter(b: Builder, node: Node) -> Any:
    return pad_first.function(b, node) if node.inputs[1].data is None else None


_RULES = (scale_after_product, add_computed_bias, split_requantization)
_OPERATORS = Operators[Any](OPERATORS)
for _kind, _lower, _rules in (
    (ops.Conv2D, _lower_convolution, (*_RULES, _pad_for_computed_filter)),
    (ops.FullyConnected, _lower_fully_connected, (*_RULES, multiply_by_computed_weights)),
    (ops.MaxPool2D, _lower_pool, ()),
    (SumPool2D, _lower_pool, ()),
):
    _OPERATORS[_kind] = replace(_OPERATORS[_kind], lower=_lower, rules=_rules)
_OPERATORS[FusedGather] = replace(OPERATORS[ops.Elementwise], rules=[compress_table])
