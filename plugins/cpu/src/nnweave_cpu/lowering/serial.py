"""Lowers searches, rankings, running sums, scatters and selections."""

from dataclasses import replace
from functools import partial
from itertools import takewhile

from nnweave import ops
from nnweave.compiler import Access, merge_leading_axes, permuted
from nnweave.compiler.kernels import Kernel, LineKernel, Scatter
from nnweave.compiler.lowering import Context, Group, lines_of, lower_lines, lower_scatter
from nnweave_cpu.kernels.ranking import Insertion, Shortlist, has_keys
from nnweave_cpu.kernels.search import ArgExtreme
from nnweave_cpu.kernels.selection import NonMaxSuppression, NonZero
from nnweave_cpu.lowering.context import CpuContext
from nnweave_cpu.lowering.private_ops import PaddedSelection

MAX_RANKS = 8
"""The largest k for `Insertion`, which keeps the best k in registers."""
SHORT_LINE = 64
"""Up to this length, gathering lines into lanes costs less than a sort for each."""
SUMMED_VECTORS = 4
SCATTERED_BLOCK = 256


def _side_by_side(c: Context, kernel: LineKernel, lanes: int, short: int = 0) -> LineKernel | None:
    """The kernel with a line in each lane, if lines lie side by side in memory or are `short`."""
    space, strides = merge_leading_axes(kernel.space, [x.strides for x in kernel.tensors])
    *outer, last = range(len(space))
    if 1 in strides[0][:-1]:
        axis = strides[0].index(1)
    elif outer and c.estimate(space[-1]) <= short and c.estimate(space[-2]) >= lanes // 2:
        axis = outer[-1]
    else:
        return None
    while isinstance(columns := space[axis], int) and lanes >= max(2 * columns, 4):
        lanes //= 2
    arrange = partial(permuted, order=[*(a for a in outer if a != axis), axis, last])
    tensors = tuple(map(Access.with_strides, kernel.tensors, map(arrange, strides)))
    return replace(kernel, space=arrange(space), tensors=tensors, lanes=lanes)


def lower_search(c: CpuContext, group: Group) -> Kernel:
    op, (space, tensors), lanes = (
        group.head.op_as(ops.ArgExtreme),
        lines_of(c, group),
        c.target.isa.lanes,
    )
    largest = isinstance(op, ops.ArgMax)
    best = Insertion(space, tensors, 1, largest, nan_wins=True, last=op.last)
    across = has_keys(tensors[0].dtype) and _side_by_side(c, best, lanes, short=lanes // 2)
    return across or ArgExtreme(space, tensors, largest, op.last)


def lower_top_k(c: CpuContext, group: Group) -> Kernel:
    op, heap = group.head.op_as(ops.TopK), lower_lines(c, group)
    if not has_keys(heap.tensors[0].dtype):
        return heap
    if isinstance(op.k, int) and op.k <= MAX_RANKS:
        best = Insertion(heap.space, heap.tensors, op.k, op.largest, nan_wins=op.largest)
        if across := _side_by_side(c, best, c.target.isa.lanes, SHORT_LINE):
            return across
    return Shortlist(heap.space, heap.tensors, op.k, op.largest)


def lower_running_sum(c: CpuContext, group: Group) -> Kernel:
    """Each line is added in order, so that sums of positive numbers never fall."""
    kernel = lower_lines(c, group)
    lanes = SUMMED_VECTORS * c.target.isa.lanes_of(kernel.tensors[0].dtype)
    return _side_by_side(c, kernel, lanes) or kernel


def lower_vector_scatter(c: CpuContext, group: Group) -> Kernel:
    kernel = lower_scatter(c, group)
    is_dense = kernel.target.strides[-1] == kernel.updates.strides[-1] == 1
    width = kernel.space[-1]
    if (
        is_dense
        and isinstance(width, int)
        and width > SCATTERED_BLOCK
        and width % SCATTERED_BLOCK == 0
    ):
        kernel = _by_blocks(kernel, width // SCATTERED_BLOCK)
    apart = len(list(takewhile(lambda stride: stride != 0, kernel.target.strides[:-1])))
    return replace(kernel, apart=apart, lanes=c.target.isa.lanes if is_dense else 1)


def _by_blocks(kernel: Scatter, blocks: int) -> Scatter:
    """Two rows of updates may meet, but two blocks of columns never do."""
    target, updates, *indices = (
        access.with_strides((access.strides[-1] * SCATTERED_BLOCK, *access.strides))
        for access in (kernel.target, kernel.updates, *kernel.indices)
    )
    space = (blocks, *kernel.space[:-1], SCATTERED_BLOCK)
    return replace(kernel, space=space, target=target, updates=updates, indices=tuple(indices))


def lower_selection(c: Context, group: Group) -> Kernel:
    node, op = group.head, group.head.op_as(PaddedSelection)
    inputs = tuple(c.view_of(value).access for value in node.inputs)
    rows, count = (c.destination(value).access for value in node.outputs)
    if op.non_zero:
        return NonZero(node.inputs[0].shape, inputs, rows, count)
    return NonMaxSuppression(node.inputs[1].shape, inputs, rows, count)
