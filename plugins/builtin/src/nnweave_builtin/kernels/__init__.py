"""A plain NumPy kernel for every operator: the oracle, and the last resort."""

from collections.abc import Mapping, Sequence

import numpy as np

from nnweave.ir import Array, Composite, Node, Operator
from nnweave_builtin.kernels import (
    elementwise,
    images,
    indexing,
    linear,
    movement,
    reduction,
    sources,
)
from nnweave_builtin.kernels.sources import random_generator
from nnweave_builtin.kernels.table import Kernel, KernelCall
from nnweave_builtin.kernels.window import overlaps

__all__ = ["evaluate", "has_kernel", "overlaps", "random_generator"]

_KERNELS = {
    kind: function
    for module in (elementwise, images, indexing, linear, movement, reduction, sources)
    for kind, function in module.kernels.items()
}


def _table_for(op: Operator) -> Mapping[type[Operator], Kernel]:
    if not isinstance(op, Composite):
        return _KERNELS
    from nnweave_builtin.kernels import composites  # a warm load does without their decompositions

    return composites.kernels


def has_kernel(op: Operator) -> bool:
    return type(op) in _table_for(op)


def evaluate(
    node: Node,
    arrays: Sequence[Array],
    op: Operator | None = None,
    generator: "np.random.Generator | None" = None,
) -> tuple[Array, ...]:
    """Compute a node. The results may be views of the inputs.

    Where the node's attributes have symbols, pass the `resolved` operator as `op`. Pass the same
    `generator` on each run for a seeded `Random` to go on with its series.
    """
    op = op or node.op
    call = KernelCall(tuple(value.type for value in node.inputs), node.outputs[0].type, generator)
    with np.errstate(all="ignore"):
        result = _table_for(op)[type(op)](op, call, *arrays)
        results = result if isinstance(result, tuple) else (result,)
        pairs = zip(results, node.outputs, strict=True)
        return tuple(np.asarray(array, value.dtype) for array, value in pairs)
