"""Proves that a graph keeps the samples of a batch apart, or else runs it on one after another.

A tensor holds the samples apart if just one of its sizes depends on the batch, and that axis is
one block for each sample. Any operator that is not known to keep it so is taken to mix them.
"""

from collections.abc import Callable, Collection, Sequence

from nnweave import compose, ops
from nnweave.ir import Builder, Evaluator, Expr, Graph, Node, Shape, Value
from nnweave.ir.dims import depends_on_data, product, static, substitute, symbols_of


def first_mixing(root: Graph, batch: Expr) -> Node | None:
    """The first node that may mix samples, or that gives an output with no axis of samples."""
    for graph in root.walk():
        for node in graph.nodes:
            if not (resizes_state(graph, node) or _keeps_apart(node, batch)):
                return node
    for y in root.outputs:
        if any(y.shape[axis] != batch for axis in _batch_axes(y, batch)):
            return y.producer
    return None


def slides(node: Node) -> bool:
    """Whether it steps along an axis or extends it, which shows that axis to be a length."""
    return isinstance(node.op, ops.Scan | ops.Windowed | ops.Pad | ops.Resize2D)


def recurrence_along(graph: Graph, axis: Expr) -> Node | None:
    """A recurrent layer for which the axis is time."""
    scans = (n for n in graph.all_nodes() if isinstance(n.op, ops.Scan) and n.op.steps == axis)
    return next(scans, None)


def resizes_state(graph: Graph, node: Node) -> bool:
    """A loader may give each size of batch a state of its own, once that size is a number."""
    if not (graph.states and isinstance(node.op, ops.Reshape)):
        return False
    first = -len(graph.states)
    return node.inputs[0] in graph.inputs[first:] or node.output in graph.outputs[first:]


def indexed_axes(node: Node) -> Collection[int]:
    """The axes of the first input into which the second holds indices."""
    match op := node.op:
        case ops.Gather() | ops.GatherElements() | ops.ScatterElements():
            return [op.axis]
        case ops.GatherND() | ops.ScatterND():
            first = op.batch_axes if isinstance(op, ops.GatherND) else 0
            (depth,) = static(node.inputs[1].shape[-1:])
            return range(first, first + depth)
    return ()


def _batch_axes(x: Value, batch: Expr) -> list[int]:
    return [axis for axis, dim in enumerate(x.shape) if batch.symbols <= symbols_of([dim])]


def _keeps_apart(node: Node, batch: Expr) -> bool:
    op = node.op
    inputs, outputs = (
        [_batch_axes(x, batch) for x in side] for side in (node.inputs, node.outputs)
    )
    if not (any(inputs) or any(outputs) or batch.symbols <= op.symbols):
        return True
    if any(len(axes) > 1 for axes in outputs):
        return False
    if isinstance(op, ops.Scan):
        return not batch.symbols <= op.symbols  # the bodies of these are checked as graphs
    if isinstance(op, ops.If | ops.While):
        return not op.free
    if not (outputs and all(outputs)):
        return False
    y, (target,) = node.outputs[0], outputs[0]
    size = y.shape[target]
    if size != substitute(size, {str(batch): 1}) * batch:
        return False
    if isinstance(op, ops.Reshape):
        x = node.inputs[0]
        if not inputs[0] or product(x.shape[: inputs[0][0]]) != product(y.shape[:target]):
            return False
        # In a file's own reshape to [1, -1, ...], the 1 was the batch.
        is_files_own = node.origin and node.origin.kind.lower() in ("reshape", "flatten")
        return not (is_files_own and inputs[0][0] == 0 < target)
    sizes = (x.shape[axis] for x, axes in zip(node.inputs, inputs, strict=True) for axis in axes)
    if any(other != size for other in sizes):
        return False
    match op:
        case ops.Elementwise() | ops.Transpose() | ops.Broadcast() | ops.Random() | ops.Reduce():
            return True
        case ops.FullyConnected() | ops.MatMul():
            return True  # the axis that they sum over is not in the result
        case ops.Windowed() | ops.Resize2D():
            return target == 0 or (target == 3 and not isinstance(op, ops.Convolution))
        case ops.AlongAxis() | ops.Fft() | ops.Concat():
            return target != op.axis
        case ops.Normalize():
            return target != y.rank - 1
        case ops.Pad():
            return batch.symbols.isdisjoint(op.symbols)
        case ops.Slice():
            is_whole = all(inputs) and op.steps[target] == 1
            return is_whole and batch.symbols.isdisjoint(symbols_of(op.starts))
        case ops.Gather() | ops.GatherND():
            return not any(axis in indexed_axes(node) for axis in inputs[0])
        case ops.GatherElements() | ops.ScatterElements():
            return target != op.axis and all(inputs)
    return False


def obstacle_to_looping(
    sample: Graph, output_names: Sequence[str], is_squeezed: Callable[[int], bool]
) -> str | None:
    """`is_squeezed` tells whether the output at a position has a batch axis in larger batches."""
    if sample.states:
        return "they would share the model's state"
    for position, (name, y) in enumerate(zip(output_names, sample.outputs, strict=True)):
        if y.shape[:1] != (1,) and not is_squeezed(position):
            return f'the output "{name}" {y.type} has no batch axis'
        if any(map(depends_on_data, y.shape)):
            return f'data decides the size of the output "{name}"'
    return None


def loop_over_samples(
    sample: Graph, batched: Sequence[int], shapes: Sequence[Shape], evaluate: Evaluator
) -> Graph:
    """A graph that runs `sample` on each row of the `batched` inputs, and stacks its outputs."""
    b = Builder(evaluate)
    b.graph.guards = {
        guard: origin
        for guard, origin in sample.guards.items()
        if not depends_on_data(guard.left - guard.right)
    }
    inputs = [
        b.input(x.type.with_shape(shape), x.name)
        for x, shape in zip(sample.inputs, shapes, strict=True)
    ]
    order = [*batched, *(at for at in range(len(inputs)) if at not in batched)]
    operands = [compose.unsqueeze(b, inputs[at], [1] if at in batched else []) for at in order]
    sample.name, sample.inputs = "sample", [sample.inputs[at] for at in order]
    loop = ops.Scan(sample, shapes[batched[0]][0], carried=0, scanned=len(batched))
    stacks = b.add_all(loop, *operands)
    return b.finish(compose.squeeze(b, y, [1]) if y.shape[1:2] == (1,) else y for y in stacks)
