"""Lowers reductions, softmax, normalisation, searches and scatters."""

from dataclasses import replace

from nnweave import ops
from nnweave.compiler import (
    Access,
    Encoding,
    Walk,
    fresh_view,
    permuted,
)
from nnweave.compiler.kernels import Fold, FusedExpression, Kernel, Normalize
from nnweave.compiler.lowering import (
    Group,
    lines_of,
    lower_scatter,
    reduction_operands,
    row_operands,
)
from nnweave.ir import Dim, Shape, product
from nnweave_opencl.kernels.map import plain_store
from nnweave_opencl.kernels.reduce import ArgExtreme, Reduce, Rows, Softmax
from nnweave_opencl.lowering.context import GpuContext
from nnweave_opencl.lowering.vectors import lanes_for

WARP = 32
"""Fewer threads than this leave a GPU's lanes idle."""
NEIGHBOURS = 8
"""So many threads with neighbouring floats use all of what a load fetches."""
MIN_SHARE = 4
LONG_SHARE, MIN_PARTS = 16, 4
"""A reduction is split in two launches if each thread would fold so many such shares."""


def lower_reduction(c: GpuContext, group: Group) -> Kernel:
    space, access, loops, fold, epilogue = reduction_operands(c, group)
    epilogue = epilogue.rearranged(lambda strides: (0, *strides))
    kernel = _reduce(c, space, access, loops, replace(fold, wide=False), epilogue)
    steps = c.estimate(product(extent for extent, _ in loops)) // kernel.sharers
    parts = min(
        steps // LONG_SHARE, c.target.compute_units * c.target.threads // c.estimate(kernel.items)
    )
    if parts < MIN_PARTS:
        return kernel
    partial = fresh_view(Encoding(fold.dtype), (parts, *space)).access
    c.launch(replace(kernel, parts=parts, epilogue=plain_store(partial)))
    by_part, *by_result = partial.strides
    rest = partial.with_strides(tuple(by_result)), (Walk(parts, by_part),)
    return _reduce(c, space, *rest, replace(kernel.fold, zero=0), epilogue)


def _reduce(
    c: GpuContext,
    space: Shape,
    source: Access,
    loops: tuple[Walk, ...],
    fold: Fold,
    epilogue: FusedExpression,
) -> Reduce:
    results, threads = c.estimate(product(space)), c.target.threads
    sharers = _sharers(c, c.estimate(product(extent for extent, _ in loops)) // MIN_SHARE)
    neighbours = 1
    if loops[-1].stride != 1:  # then threads of different results read neighbouring numbers
        neighbours = min(NEIGHBOURS, _power_of_two(results), threads)
        sharers = 1 if _fills_device(c, results) else min(sharers, threads // neighbours)
    together = max(min(min(2 * WARP, threads) // sharers, _power_of_two(results)), neighbours)
    return Reduce(space, source, loops, fold, epilogue, together, sharers)


def lower_rows(c: GpuContext, group: Group) -> Kernel:
    op = group.head.op
    assert isinstance(op, ops.Softmax | ops.Normalize)
    statistic = (
        Softmax(op.beta) if isinstance(op, ops.Softmax) else Normalize(op.epsilon, op.centre)
    )
    space, access, epilogue = row_operands(c, group)
    lanes = lanes_for(space[-1], epilogue, access)
    sharers = _line_sharers(c, space, access.strides[-1], lanes)
    return Rows(space, sharers, access, statistic, lanes, epilogue)


def lower_search(c: GpuContext, group: Group) -> Kernel:
    op, (space, tensors) = group.head.op_as(ops.ArgExtreme), lines_of(c, group)
    sharers = _line_sharers(c, space, tensors[0].strides[-1], MIN_SHARE)
    return ArgExtreme(space, sharers, tensors, isinstance(op, ops.ArgMax), op.last)


def lower_scatter_apart(c: GpuContext, group: Group) -> Kernel:
    """Updates that differ on an axis of the target itself never meet, so each has a thread."""
    kernel = lower_scatter(c, group)
    walked = (*kernel.target.strides, 0)  # one more axis, as the last never counts items
    order = sorted(range(len(walked)), key=lambda axis: walked[axis] == 0)
    target, updates, *indices = (
        access.with_strides(permuted((*access.strides, 0), order))
        for access in (kernel.target, kernel.updates, *kernel.indices)
    )
    return replace(
        kernel,
        space=permuted((*kernel.space, 1), order),
        target=target,
        updates=updates,
        indices=tuple(indices),
        apart=len(walked) - walked.count(0),
    )


def _line_sharers(c: GpuContext, space: Shape, stride: Dim, share: int) -> int:
    """A short line has one thread, and so has each of many that lie side by side."""
    vectors = c.estimate(space[-1]) // share
    if vectors < NEIGHBOURS or (stride != 1 and _fills_device(c, c.estimate(product(space[:-1])))):
        return 1
    return _sharers(c, max(vectors, WARP))


def _sharers(c: GpuContext, wanted: int) -> int:
    return min(_power_of_two(wanted), c.target.sharers)


def _fills_device(c: GpuContext, threads: int) -> bool:
    return threads >= c.target.compute_units * c.target.threads


def _power_of_two(least: int) -> int:
    return 1 << max(least - 1, 0).bit_length()
