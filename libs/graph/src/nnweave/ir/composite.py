"""Operators that are defined in terms of simpler ones."""

from collections.abc import Callable
from typing import ClassVar

from nnweave.ir.builder import Builder
from nnweave.ir.folding import Evaluator
from nnweave.ir.graph import Graph, Node, Value
from nnweave.ir.operator import Operator, operator


@operator
class Composite(Operator):
    """An operator with one output that carries its decomposition, so no backend has to know it."""

    decompose: ClassVar[Callable[..., Value]]
    """Takes a `Builder` and the input values, and builds the result from simpler operators."""


def decomposition(node: Node, evaluate: Evaluator) -> Graph:
    """A graph that takes the same inputs as a composite's node, and gives the same result."""
    assert isinstance(node.op, Composite)
    b = Builder(evaluate)
    b.origins = node.origins
    inputs = [b.input(x.type) for x in node.inputs]
    operands = (
        given if x.data is None else b.constant(x.data, quant=x.quant)
        for x, given in zip(node.inputs, inputs, strict=True)
    )
    with b.guarding():
        result = node.op.decompose(b, *operands)
    return b.finish([result])
