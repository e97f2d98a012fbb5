"""Brings attention to one operator, from the composite or from its products and its softmax."""

import math
from typing import Literal, TypeAlias

from nnweave import compose, ops
from nnweave.compiler.kernels.expression import ExpressionStep
from nnweave.compiler.rules.private_ops import VIEWS
from nnweave.compiler.rules.score_chains import ScoreChain, chain_behind, is_plain_product, number
from nnweave.compiler.rules.scores import MAX_VIEWS, ScoreSteps, regrouped
from nnweave.composites import Attention
from nnweave.ir import Builder, Dim, Node, Operator, Shape, TensorType, Value, operator, rewrite
from nnweave.ir.types import bool_

MIN_KEYS = 16
"""Fewer keys would leave most of a tile empty, and their scores take little memory."""
MIN_SCALE = 2.0**-16
"""A smaller scale could make the queries underflow where the keys would not."""

IfUndefined: TypeAlias = Literal["nan", "zero if masked", "zero weights"]
"""What a query gets whose softmax is NaN. Zero weights still meet the values, and their NaN."""


@operator
class FusedAttention(Operator):
    """`softmax(beta * steps(scale * query @ key.T)) @ value`.

    The query is `[..., share, queries, width]`, and the key and value are `[..., keys, width]`.
    Positions and sinks follow as for `Attention`, then a tensor for each `Load` among the steps.
    These broadcast to `[..., share, queries, keys]`, and all leading axes broadcast to the query's.
    """

    folds = False
    steps: tuple[ExpressionStep, ...]
    scale: float = 1.0
    beta: float = 1.0
    is_monotone: bool = True
    """Whether a greater product never gives a lesser score."""
    before: int | None = None
    after: int | None = None
    has_sinks: bool = False
    if_undefined: IfUndefined = "nan"

    def infer(
        self, query: TensorType, key: TensorType, value: TensorType, *_: object
    ) -> TensorType:
        return query.with_shape((*query.shape[:-1], value.shape[-1]))


@rewrite(Attention)
def fuse_composite(b: Builder, node: Node) -> Value:
    op, (query, key, value, *extras) = node.op_as(Attention), node.inputs
    (batch, heads, queries, width), (_, groups, keys, _) = query.shape, key.shape
    shape, space = (batch, heads, queries, keys), (batch, groups, heads // groups, queries, keys)
    *_, masks = op.split(extras)
    s, score = ScoreSteps(b, space), ScoreSteps.PRODUCT
    if op.softcap:
        score = s.apply(ops.Tanh(), s.apply(ops.Div(), score, s.number(op.softcap)))
        score = s.apply(ops.Mul(), score, s.number(op.softcap))
    for mask in sorted(masks, key=lambda mask: mask.dtype == bool_):
        if mask.dtype == bool_:
            score = s.apply(ops.Where(), s.take(mask, shape), score, s.number(-math.inf))
        else:
            score = s.apply(ops.Add(), score, s.take(mask, shape))
    fused = FusedAttention(
        tuple(s.steps),
        op.scale,
        before=op.before,
        after=op.after,
        has_sinks=op.has_sinks,
        if_undefined="zero if masked" if op.zero_if_masked else "nan",
    )
    others = [regrouped(b, x, shape, space) for x in extras[: len(extras) - len(masks)]]
    query = compose.reshape_to(b, query, (*space[:-1], width))
    result = b.add(fused, query, key, value, *others, *s.tensors)
    return compose.reshape_to(b, result, node.output.shape)


@rewrite(ops.MatMul)
def fuse_products(b: Builder, node: Node) -> Value | None:
    """A product, any element-wise steps, a softmax and a second product."""
    for is_turned in (False, True) if is_plain_product(node) else ():
        weights, value = node.inputs[:: -1 if is_turned else 1]
        chain = chain_behind(weights, is_turned)
        if not chain or chain.links[-1].shape[-1] in range(MIN_KEYS):
            continue
        if node.output.shape[:-2] == weights.shape[:-2]:
            result = _fused(b, chain, _turned(b, value, is_turned), weights.shape[:-2])
            return _turned(b, result, is_turned)
    return None


def _fused(b: Builder, chain: ScoreChain, value: Value, result_matrices: Shape) -> Value:
    product, is_turned = first = chain.links[0]
    operands = product.inputs[:: -1 if is_turned else 1]
    (query, query_scale), (key, key_scale) = (_unscaled(b, x) for x in operands)
    query, key = _turned(b, query, is_turned), _turned(b, key, not is_turned)
    # Exporters merge the batch with the heads for the products, and part them for the mask.
    *outer, heads, queries, keys = (1, *max((link.shape for link in chain.links), key=len))
    share, few_keys, few_values = _shared(b, heads, key, value)
    if all(last % share == 0 for last in (heads, *first.shape[-3:-2], *result_matrices[-1:])):
        key, value = few_keys, few_values
    else:  # a reshape between the products parts the heads that share
        share = 1
    matrices = (*outer, heads // share)
    steps = ScoreSteps(b, (*matrices, share, queries, keys))
    fused = FusedAttention(
        steps.follow(chain.links),
        query_scale * key_scale,
        chain.beta,
        chain.is_monotone,
        if_undefined="zero weights" if chain.zeroes_nan else "nan",
    )

    def by_group(x: Value, old: Shape) -> Value:
        *leading, last = (1, *old)
        return regrouped(b, x, (*leading, last // share, *x.shape[-2:]), (*matrices, *x.shape[-2:]))

    query = compose.expand(b, query, (*first.shape[:-1], 1))
    query = compose.reshape_to(b, query, (*matrices, share, *query.shape[-2:]))
    key, value = by_group(key, first.shape[:-2]), by_group(value, result_matrices)
    result = b.add(fused, query, key, value, *steps.tensors)
    return compose.reshape_to(b, result, (*result_matrices, *result.shape[-2:]))


def _turned(b: Builder, x: Value, turns: bool) -> Value:
    return compose.move_axis(b, x, -1, -2) if turns else x


def _unscaled(b: Builder, x: Value, most: int = MAX_VIEWS) -> tuple[Value, float]:
    """Split off a tensor's scale, which would else copy a whole KV cache at each step."""
    if isinstance(x.op, ops.Mul):
        for plain, factor in (x.operands, x.operands[::-1]):
            if plain.shape == x.shape and MIN_SCALE < number(factor) <= 1:
                return plain, number(factor)
    if most and isinstance(x.op, VIEWS):
        plain, scale = _unscaled(b, x.operands[0], most - 1)
        if plain is not x.operands[0]:
            return b.add(x.op, plain), scale
    return x, 1.0


def _shared(b: Builder, heads: Dim, key: Value, value: Value) -> tuple[int, Value, Value]:
    """How many heads in a row have the same keys and values, and those without the repeats."""
    if min(key.rank, value.rank) > 2:
        if key.shape[-3] == value.shape[-3] == 1 and isinstance(heads, int):
            return heads, key, value
        (share, few_keys), (other, few_values) = (_unrepeated(b, x, -3) for x in (key, value))
        if share == other:
            return share, few_keys, few_values
    return 1, key, value


def _unrepeated(b: Builder, x: Value, axis: int, most: int = MAX_VIEWS) -> tuple[int, Value]:
    """How often each element is repeated along an axis that counts from the end, and those."""
    if isinstance(x.op, ops.Transpose) and most:
        times, few = _unrepeated(b, x.operands[0], x.op.perm[axis] - x.rank, most - 1)
        return times, (b.add(x.op, few) if times > 1 else x)
    spread = x.operands[0] if isinstance(x.op, ops.Reshape) else x
    if not isinstance(spread.op, ops.Broadcast) or spread.operands[0].rank < -axis:
        return 1, x
    (few,), count, after = spread.operands, spread.shape[axis], x.shape[x.rank + axis + 1 :]
    is_repeat = few.shape[axis] == 1 and spread.shape[spread.rank + axis + 1 :] == after
    if not (is_repeat and isinstance(count, int) and count > 1 and x.shape[axis] % count == 0):
        return 1, x
    few = compose.expand(b, few, (*spread.shape[:axis], 1, *after))
    return count, compose.reshape_to(b, few, (*x.shape[:axis], x.shape[axis] // count, *after))
