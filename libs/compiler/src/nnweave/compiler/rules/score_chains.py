"""Finds the nodes from attention's first product, through its softmax, to its second."""

import math
from itertools import pairwise
from typing import NamedTuple

from nnweave import ops
from nnweave.compiler.kernels import elementwise
from nnweave.ir import Node, Shape, Value
from nnweave.ir.types import float32

MAX_LINKS = 16


class Link(NamedTuple):
    node: Node
    is_turned: bool
    """Whether its result is `[..., keys, queries]`."""

    @property
    def shape(self) -> Shape:
        """That of its result, with the keys last."""
        shape = self.node.output.shape
        return (*shape[:-2], shape[-1], shape[-2]) if self.is_turned else shape


class ScoreChain(NamedTuple):
    """Nothing else needs the results of its nodes."""

    links: list[Link]
    """From the first product to the softmax's input. Each reads the one before it."""
    beta: float
    zeroes_nan: bool
    """Whether weights that are NaN become zeros, as in PyTorch's safe softmax."""

    @property
    def is_monotone(self) -> bool:
        return all(_is_monotone(link.node, x.node.output) for x, link in pairwise(self.links))


def chain_behind(weights: Value, is_turned: bool) -> ScoreChain | None:
    for _ in range(MAX_LINKS):
        if weights.only_user and _keeps_matrices(weights):
            is_turned ^= isinstance(weights.op, ops.Transpose)
            (weights,) = weights.operands
    if is_turned or not weights.only_user:
        return None
    if zeroes_nan := isinstance(weights.op, ops.Where):
        is_nan, zero, weights = weights.operands
        is_test = is_nan.op == ops.NotEqual() and is_nan.operands == (weights, weights)
        is_private = is_nan.only_user and len(weights.users) == 2 and not weights.is_output
        if not (is_test and is_private and number(zero) == 0 and zero.rank <= weights.rank):
            return None
    if not isinstance(op := weights.op, ops.Softmax) or op.axis != weights.rank - 1:
        return None
    links = _links_to(weights.operands[0], is_turned=False)
    return ScoreChain(links, op.beta, zeroes_nan) if links else None


def is_plain_product(node: Node) -> bool:
    is_plain = all(x.dtype == float32 and 0 not in x.shape for x in (*node.inputs, *node.outputs))
    return isinstance(node.op, ops.MatMul) and is_plain


def is_plain_step(node: Node) -> bool:
    """Whether an expression can hold the node as it is."""
    is_quantized = any(value.quant for value in (*node.inputs, *node.outputs))
    if is_quantized or not isinstance(node.op, ops.Elementwise):
        return False
    return elementwise.supports(node.op, node.inputs[-1].dtype)


def number(x: Value) -> float:
    """NaN unless it is a constant with one element."""
    return float(x.data.item()) if x.data is not None and x.data.size == 1 else math.nan


def _keeps_matrices(x: Value) -> bool:
    """Whether it is a view that only regroups the matrices of its input, or transposes each."""
    if isinstance(x.op, ops.Transpose):
        return x.op.perm == (*range(x.rank - 2), x.rank - 1, x.rank - 2)
    return isinstance(x.op, ops.Reshape) and x.shape[-2:] == x.operands[0].shape[-2:]


def _links_to(scores: Value, is_turned: bool, most: int = MAX_LINKS) -> list[Link]:
    node = scores.producer
    if not (node and scores.only_user and most):
        return []
    if is_plain_product(node):
        return [Link(node, is_turned)]
    sources = dict.fromkeys(x for x in node.inputs if x.shape == scores.shape)
    for x in sources if is_plain_step(node) else node.inputs if _keeps_matrices(scores) else ():
        if links := _links_to(x, is_turned ^ isinstance(node.op, ops.Transpose), most - 1):
            return [*links, Link(node, is_turned)]
    return []


def _is_monotone(node: Node, x: Value) -> bool:
    first, last = node.inputs[0], node.inputs[-1]
    match node.op:
        case ops.Mul():
            return 0 < number(last if first is x else first) < math.inf
        case ops.Div():
            return 0 < number(last) < math.inf
        case ops.Sub():
            return last is not x
        case ops.Where():
            return first is not x
    return node.op.rearranges or isinstance(node.op, ops.Add | ops.Tanh | ops.Clip)
