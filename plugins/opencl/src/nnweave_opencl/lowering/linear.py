"""Lowers dense convolutions and matrix products to `Product`, packing their weights."""

from dataclasses import replace

import numpy as np

from nnweave import ops
from nnweave.compiler import Access, Encoding, View, Walk, merge_axes, walks
from nnweave.compiler.kernels import FusedExpression, Kernel
from nnweave.compiler.lowering import (
    Group,
    exact_dtype,
    lower_look_up,
    place_panels,
    real_weights,
    sum_dtype,
)
from nnweave.compiler.rules import is_depthwise
from nnweave.integer import magnitude
from nnweave.ir import (
    Array,
    Dim,
    DType,
    Node,
    Shape,
    bounds,
    ceil_div,
    float16,
    float32,
    int8,
    product,
)
from nnweave_opencl.families import SMALLEST_TILE, Tile
from nnweave_opencl.kernels.operands import PACK, Matrix, Operand, Panels, Patches
from nnweave_opencl.kernels.product import Product
from nnweave_opencl.lowering.context import GpuContext
from nnweave_opencl.lowering.vectors import is_aligned, lanes_for
from nnweave_opencl.lowering.windows import lower_depthwise, slides_of, weighted_sum_dtype

PANEL_WIDTH = 32
"""Channels of packed weights that lie side by side."""


def lower_matmul(c: GpuContext, group: Group) -> None:
    (a, b), y = group.head.inputs, group.head.output
    batches, depth = y.shape[:-2], a.shape[-1]
    dtype = y.dtype
    if a.quant and sum_dtype(depth * magnitude(a.type) * magnitude(b.type)) == float32:
        dtype = float32
    left = c.view_of(a).broadcast((*batches, *a.shape[-2:]))
    right = c.view_of(b).broadcast((*batches, *b.shape[-2:]))
    right = right.transposed([*range(len(batches)), y.rank - 1, y.rank - 2])
    operands = matrix(left, len(batches)), matrix(right, len(batches))
    epilogue = c.epilogue(group, Encoding(dtype))
    launch_product(c, y.shape, len(batches), depth, *operands, None, dtype, epilogue)


def lower_fully_connected(c: GpuContext, group: Group) -> None:
    node = group.head
    x, dtype = node.inputs[0], weighted_sum_dtype(node)
    left, (right, bias) = matrix(c.view_of(x), 0), _weights(c, node, 1, dtype)
    epilogue = c.epilogue(group, Encoding(dtype))
    launch_product(c, node.output.shape, 0, x.shape[-1], left, right, bias, dtype, epilogue)


def lower_packed_product(c: GpuContext, group: Group) -> None:
    """The activations stay in float32, since a GPU multiplies floats as fast as it unpacks."""
    node = group.head
    panels, layout, _, depth = place_panels(c, node, PANEL_WIDTH)
    left, right = matrix(c.view_of(node.inputs[0]), 0), Panels(panels, 0, (), layout)
    epilogue = c.epilogue(group, Encoding(float32))
    launch_product(c, node.output.shape, 0, depth, left, right, None, float32, epilogue)


def lower_packed_gather(c: GpuContext, group: Group) -> Kernel:
    return lower_look_up(c, group, PANEL_WIDTH, converts_halves=True)


def lower_convolution(c: GpuContext, group: Group) -> None:
    """The groups are the product's batches, and the pixels its rows."""
    node, op = group.head, group.head.op_as(ops.Conv2D)
    if is_depthwise(node):
        return c.launch(lower_depthwise(c, group))
    x, w, _ = node.inputs
    channels, height, width, depth = w.type.static_shape
    columns, pixels, image = channels // op.groups, node.output.shape[:3], c.view_of(x)
    *by_pixel, by_channel = image.strides
    left: Operand
    if (height, width) == (1, 1) and op.pads == ops.NO_PADS:
        skips = [stride * step for stride, step in zip(by_pixel, (1, *op.strides), strict=True)]
        strides = (by_channel * depth, *skips, by_channel)
        left = matrix(replace(image, shape=(op.groups, *pixels, depth), strides=strides), 1)
    else:
        left = Patches(
            image.access,
            image.encoding.zero,
            walks((op.groups,), (by_channel * depth,)),
            pixels,
            slides_of(op, image, (height, width)),
            depth,
            is_aligned=by_channel == 1 and is_aligned(image.access, (*by_pixel, depth)),
        )
    dtype = weighted_sum_dtype(node)
    right, bias = _weights(c, node, op.groups, dtype)
    epilogue = c.epilogue(group, Encoding(dtype))
    epilogue = epilogue.rearranged(lambda strides: (strides[3] * columns, *strides))
    space = (op.groups, *pixels, columns)
    return launch_product(c, space, 1, height * width * depth, left, right, bias, dtype, epilogue)


def matrix(view: View, batch_rank: int) -> Matrix:
    """The axes of `view` are the batches, the lines, and last the depth."""
    (*shape, depth), (*strides, stride) = view.shape, view.strides
    batches = walks(tuple(shape[:batch_rank]), tuple(strides[:batch_rank]))
    lines = walks(tuple(shape[batch_rank:]), tuple(strides[batch_rank:]))
    moves = depth, *(walk.stride for walk in (*batches, *lines))
    is_vector = stride == 1 and is_aligned(view.access, moves)
    access, zero = view.access.with_strides(()), view.encoding.zero
    return Matrix(access, zero, batches, lines, Walk(depth, stride), stride * PACK, is_vector)


def launch_product(
    c: GpuContext,
    space: Shape,
    batch_rank: int,
    depth: Dim,
    left: Operand,
    right: Operand,
    bias: Access | None,
    dtype: DType,
    epilogue: FusedExpression,
) -> None:
    """`space` is the epilogue's: the batches, the rows, and last the columns."""
    whole = epilogue.strides
    batches, by_batch = merge_axes(space[:batch_rank], [x[:batch_rank] for x in whole])
    rows, by_row = merge_axes(space[batch_rank:-1], [x[batch_rank:-1] for x in whole])
    merged = [(*a, *b, x[-1]) for a, b, x in zip(by_batch, by_row, whole, strict=True)]
    epilogue = epilogue.with_strides(merged)
    lanes = lanes_for(space[-1], epilogue, *filter(None, [bias]))
    kernel = Product(
        batches, rows, space[-1], depth, left, right, bias, dtype, epilogue, SMALLEST_TILE, lanes
    )
    for tile, row_range in _tiles_by_rows(c, kernel):
        c.launch(replace(kernel, tile=tile, row_range=row_range))


def _tiles_by_rows(c: GpuContext, kernel: Product) -> list[tuple[Tile, tuple[int, int | None]]]:
    """One token and a long prompt need different tiles, and no new shape may compile anything."""
    rows = product(kernel.rows)
    (least, most), typical = bounds(rows), c.estimate(rows)
    limits = [limit for limit in c.target.family.row_limits if least <= limit < most]
    if not limits or isinstance(kernel.left, Patches):
        return [(c.choose_tile(c, kernel, typical), (0, None))]
    likely = [
        int(max(least, 1)),
        *(limit * 2 // 3 for limit in limits[1:]),
        max(typical, 2 * limits[-1]),
    ]
    choices: list[tuple[Tile, tuple[int, int | None]]] = []
    for count, before, end in zip(likely, (-1, *limits), (*limits, None), strict=True):
        tile, start = c.choose_tile(c, kernel, count), before + 1
        if choices and choices[-1][0] == tile:
            _, (start, _) = choices.pop()
        choices.append((tile, (start, end)))
    return choices


def _weights(c: GpuContext, node: Node, groups: int, dtype: DType) -> tuple[Matrix, Access | None]:
    """The right operand and the bias. Constants lie as `[group, pack, column, 4]`."""
    _, w, bias = node.inputs
    assert bias.data is not None
    has_bias = np.count_nonzero(bias.data)  # `any` warns of a signalling NaN
    initial = c.constant(bias.data.astype(dtype).reshape(groups, -1)) if has_bias else None
    shape = groups, len(bias.data) // groups, product(w.shape[1:])
    if w.data is None:
        view = c.view_of(w).reshaped(shape)
        view = view or c.dense_copy(w, c.view_of(w), Encoding(w.dtype)).reshaped(shape)
        assert view
        return matrix(view, 1), initial.access if initial else None
    values = _narrowed(real_weights(w).reshape(shape))
    if spare := -values.shape[2] % PACK:
        values = np.pad(values, ((0, 0), (0, 0), (0, spare)))
    packs = ceil_div(values.shape[2], PACK)
    view = c.constant(values.reshape(*shape[:2], packs, PACK).transpose(0, 2, 1, 3))
    by_group, by_pack, by_column, _ = view.strides
    batches, lines = walks(shape[:1], (by_group,)), walks(shape[1:2], (by_column,))
    access = view.access.with_strides(())
    packed = Matrix(access, 0, batches, lines, Walk(packs * PACK, 1), by_pack, is_aligned=True)
    return packed, initial.access if initial else None


def _narrowed(values: Array) -> Array:
    """In fewer bytes where those hold them exactly, as they do a float16 model's weights."""
    choices = (int8, float16) if values.dtype == float32 else (int8,)
    return values.astype(exact_dtype(values, choices), copy=False)
