"""Lowers reductions, softmax, normalisation, searches and scatters."""

from dataclasses import replace

from nnweave import ops
from nnweave.compiler import Encoding, Walk, merge_axes, merge_leading_axes, permuted, walks
from nnweave.compiler.kernels import Kernel, Normalize
from nnweave.compiler.lowering import Group, lines_of, lower_scatter, reduction_fold
from nnweave.ir import Dim, Shape, product
from nnweave_opencl.kernels.reduce import ArgExtreme, Reduce, Rows, Softmax
from nnweave_opencl.lowering.context import GpuContext
from nnweave_opencl.lowering.vectors import lanes_for

WARP = 32
"""Fewer threads than this leave a GPU's lanes idle."""
NEIGHBOURS = 8
"""So many threads with neighbouring floats use all of what a load fetches."""
MIN_SHARE = 4


def lower_reduction(c: GpuContext, group: Group) -> Kernel:
    (x,), op = group.head.inputs, group.head.op
    assert isinstance(op, ops.Reduce)
    source = c.view_of(x)
    folded = permuted(source.shape, op.axes)
    loops = walks(folded, permuted(source.strides, op.axes)) or (Walk(1, 1),)
    fold, epilogue = reduction_fold(c, group, source, product(folded))
    space, (strides, *others) = merge_axes(
        group.head.output.shape, [source.strides, *epilogue.strides], keep_one=True
    )
    results, threads = c.estimate(product(space)), c.target.threads
    sharers = _sharers(c, c.estimate(product(folded)) // MIN_SHARE)
    if loops[-1].stride != 1:
        sharers = 1 if _fills_device(c, results) else sharers
        sharers = min(sharers, max(threads // min(_power_of_two(results), NEIGHBOURS), 1))
    together = min(max(min(2 * WARP, threads) // sharers, 1), _power_of_two(results))
    if loops[-1].stride != 1:
        together = max(together, min(NEIGHBOURS, threads // sharers, _power_of_two(results)))
    access, epilogue = source.access.with_strides(strides), epilogue.with_strides(others)
    return Reduce(space, access, loops, replace(fold, wide=False), epilogue, together, sharers)


def lower_rows(c: GpuContext, group: Group) -> Kernel:
    (x,), op = group.head.inputs, group.head.op
    assert isinstance(op, ops.Softmax | ops.Normalize)
    statistic = (
        Softmax(op.beta) if isinstance(op, ops.Softmax) else Normalize(op.epsilon, op.centre)
    )
    source, epilogue = c.view_of(x), c.epilogue(group, Encoding(x.dtype))
    space, (strides, *others) = merge_leading_axes(x.shape, [source.strides, *epilogue.strides])
    access, epilogue = source.access.with_strides(strides), epilogue.with_strides(others)
    lanes = lanes_for(space[-1], epilogue, access)
    return Rows(
        space, _line_sharers(c, space, strides[-1], lanes), access, statistic, lanes, epilogue
    )


def lower_search(c: GpuContext, group: Group) -> Kernel:
    op, (space, tensors) = group.head.op, lines_of(c, group)
    assert isinstance(op, ops.ArgExtreme)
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
