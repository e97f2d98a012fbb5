"""Decides which composite operators stay whole."""

from collections.abc import Sequence

from nnweave.composites import PackedGather
from nnweave.config import RuntimeConfig
from nnweave.ir import Node, decomposition
from nnweave.placement.assignment import Assignment
from nnweave.placement.backends import ActiveBackend


def keeps_whole(backends: Sequence[ActiveBackend], config: RuntimeConfig, node: Node) -> bool:
    """Whether a backend accepts the composite, and no preferred one would take its main work.

    The reference backend does not count, since any other runs the decomposition faster.
    """
    if (plain := node.op.kind.removeprefix("Packed")) != node.op.kind and plain in config.placement:
        return False  # the user places its decomposition
    assignment = Assignment(backends, config)
    taker = next(iter(assignment.candidates(node)), None)
    if taker is None or taker.capabilities.reference:
        return False
    preferred = assignment.declined[node].keys()
    if not preferred or isinstance(node.op, PackedGather):  # no look-up is worth a widened table
        return True
    if not node.flops:
        return False  # it may take the readers of weights only if those are constants
    products = (inner for inner in decomposition(node, taker.context.evaluate).nodes if inner.flops)
    return not any(
        backend.id in preferred for inner in products for backend in assignment.candidates(inner)
    )
