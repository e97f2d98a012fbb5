"""Finds the values that must be rounded as the file rounds them.

An edge is a point at which an operator jumps, as `Floor` does, or at which its domain ends, as
that of `Sqrt` does. Models land on edges on purpose, so a rewrite ahead of one must be exact.
"""

from collections.abc import Callable

import numpy as np

from nnweave import ops
from nnweave.ir import Array, Graph, Node, Value, ceil_div
from nnweave.passes.matching import is_float, is_square, number

_LOOKAHEAD = 64
_SAMPLED_WEIGHTS = 32
_DEAD_SHARE = 1e-7
"""Of a layer's largest weight. Training leaves some channels with less, and with any signs."""
_ROUNDING = ops.Floor | ops.Ceil | ops.Round | ops.FloorDiv | ops.FloorMod | ops.Rem
_DECISIONS = ops.Comparison | ops.Selection | ops.TreeEnsemble
_STEPS = _ROUNDING | _DECISIONS | ops.Sign | ops.Reinterpret | ops.Atan2
_ROOTS = ops.Sqrt | ops.Rsqrt | ops.Pow
_BOUNDED_DOMAINS = _ROOTS | ops.Log | ops.Asin | ops.Acos | ops.Acosh | ops.Atanh
_BLURS = ops.Normalize | ops.Softmax | ops.Quantize
"""Nobody can count on the last bit of what these give."""
_SMALL_EPSILON = 1e-8
"""Below it, an RMS normalisation scales a rounding error of 1e-7 up to more than 1e-3."""
_SUM_BLURS = ops.MatMul | ops.Exp | ops.Sigmoid | ops.Softplus


def last_bit_matters(value: Value) -> bool:
    """Whether an edge may see the value, as in `floor(x / 49)` or `sqrt(1 - x / 49)`."""
    return _finds_edge(value, _blurs, when_unsure=True)


def sum_meets_edge(value: Value) -> bool:
    """A narrower test for a long sum, whose last bits depend on the order of its terms anyway.

    It does not look past a square, as in a variance, nor past an exponential, as in a gate.
    """
    return _finds_edge(value, _blurs_sum, when_unsure=False)


def has_one_signed_channel(weights: Array) -> bool:
    """Whether some output channel's terms cannot cancel, as in a blur or a sum of squares."""
    if not weights.size:
        return False
    sample = _first_weights(weights)  # rules out nearly all trained channels
    suspects = weights[(sample.min(0) >= 0) | (sample.max(0) <= 0)]
    rows = suspects.reshape(len(suspects), weights.size // len(weights))
    rows = rows[(rows > 0).any(1) != (rows < 0).any(1)]
    # Again the sample mostly decides, which saves a pass over all.
    return bool(rows.size) and all(
        np.abs(rows).max() > _DEAD_SHARE * np.abs(part).max() for part in (sample, weights)
    )


def _first_weights(weights: Array) -> Array:
    """A corner of each channel, as a column. A transposed filter must not be copied whole."""
    corner, room = list[slice](), _SAMPLED_WEIGHTS
    for extent in weights.shape[:0:-1]:
        corner.insert(0, slice(room))
        room = ceil_div(room, extent)
    return weights[:, *corner].reshape(len(weights), -1).T.copy()


def bodies_before_edges(root: Graph) -> set[Graph]:
    """The subgraphs whose results an edge may see: after their node, or in a loop's next turn."""
    bodies: set[Graph] = set()
    for node in root.all_nodes():
        if node.subgraphs:
            repeats = not isinstance(node.op, ops.If) and _holds_edge(node)
            if repeats or any(last_bit_matters(y) for y in node.outputs if is_float(y)):
                bodies.update(graph for body in node.subgraphs for graph in body.walk())
    return bodies


def _finds_edge(value: Value, blurs: Callable[[Node], bool], when_unsure: bool) -> bool:
    reached, looks = [value], 0
    for current in reached:
        for user in current.users:
            if _is_edge(user, current) or _holds_edge(user):
                return True
            if (looks := looks + 1) > _LOOKAHEAD:
                return when_unsure
            if not blurs(user):
                reached += [y for y in user.outputs if is_float(y) and y not in reached]
    return False


def _is_edge(node: Node, operand: Value) -> bool:
    match node.op:
        case ops.Cast():
            return not is_float(node.output)
        case ops.Div():
            return operand is node.inputs[1]
        case ops.Normalize(centre=False, epsilon=epsilon):
            return epsilon < _SMALL_EPSILON
        case ops.Comparison() if _picks_side_of_zero(node, operand):
            return False
    return isinstance(node.op, _STEPS | _BOUNDED_DOMAINS) and not is_square(node)


def _holds_edge(node: Node) -> bool:
    inside = (inner for body in node.subgraphs for inner in body.all_nodes())
    return any(_is_edge(n, x) for n in inside for x in n.inputs if is_float(x) and x.data is None)


def _picks_side_of_zero(comparison: Node, x: Value) -> bool:
    """`where(x > 0, x, x * slope)` is a leaky ReLU, which does not jump."""
    choice = comparison.output.only_user
    if not (choice and isinstance(choice.op, ops.Where) and 0 in map(number, comparison.inputs)):
        return False
    sides = choice.inputs[1:]
    return all(side is x or (side.op == ops.Mul() and x in side.operands) for side in sides)


def _blurs(node: Node) -> bool:
    if isinstance(node.op, ops.Weighted) and (weights := node.inputs[1].data) is not None:
        return not has_one_signed_channel(weights)
    return isinstance(node.op, _BLURS)


def _blurs_sum(node: Node) -> bool:
    return isinstance(node.op, _SUM_BLURS) or is_square(node) or _blurs(node)
