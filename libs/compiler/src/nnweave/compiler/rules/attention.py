"""Brings attention to one operator, from the composite or from its products and its softmax."""

import math
from itertools import pairwise
from typing import Literal, TypeAlias

from nnweave import compose, ops
from nnweave.compiler.kernels.expression import ExpressionStep
from nnweave.compiler.rules.private_ops import VIEWS
from nnweave.compiler.rules.scores import MAX_VIEWS, ScoreSteps, is_plain_step, regrouped
from nnweave.composites import Attention
from nnweave.ir import Builder, Dim, Node, Operator, TensorType, Value, operator, rewrite
from nnweave.ir.types import bool_, float32

MIN_KEYS = 16
"""Fewer would leave most of a tile empty, and their scores take no more memory than the queries."""
MIN_SCALE = 2.0**-16
MAX_CHAIN = 16
"""The most nodes between the first product and the softmax."""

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
    op, (query, key, value, *extras) = node.op, node.inputs
    assert isinstance(op, Attention)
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
    weights, value = node.inputs
    if not _is_plain_product(node) or node.output.shape[:-1] != weights.shape[:-1]:
        return None
    softmax, zeroes_nan = _softmax_behind(weights)
    chain = _chain_from_product(softmax.inputs[0]) if softmax else []
    if not softmax or not chain or weights.shape[-1] in range(MIN_KEYS):
        return None
    # Exporters merge the batch with the heads for the products, and part them for the mask.
    *outer, heads, queries, keys = (1, *max((link.output.shape for link in chain), key=len))
    (query, query_scale), (key, key_scale) = (_unscaled(b, x) for x in chain[0].inputs)
    share, key, value = _shared(b, heads, compose.move_axis(b, key, -1, -2), value)
    matrices = (*outer, heads // share)
    steps = ScoreSteps(b, (*matrices, share, queries, keys))
    assert isinstance(softmax.op, ops.Softmax)
    fused = FusedAttention(
        steps.follow(chain),
        query_scale * key_scale,
        softmax.op.beta,
        all(_is_monotone(link, before.output) for before, link in pairwise(chain)),
        if_undefined="zero weights" if zeroes_nan else "nan",
    )

    def by_group(x: Value, product: Node) -> Value:
        *leading, last = (1, *product.output.shape[:-2])
        return regrouped(b, x, (*leading, last // share, *x.shape[-2:]), (*matrices, *x.shape[-2:]))

    query = compose.expand(b, query, (*chain[0].output.shape[:-1], 1))
    query = compose.reshape_to(b, query, (*matrices, share, *query.shape[-2:]))
    result = b.add(fused, query, by_group(key, chain[0]), by_group(value, node), *steps.tensors)
    return compose.reshape_to(b, result, node.output.shape)


def _is_plain_product(node: Node) -> bool:
    is_plain = all(x.dtype == float32 and 0 not in x.shape for x in (*node.inputs, *node.outputs))
    return isinstance(node.op, ops.MatMul) and is_plain


def _keeps_matrices(x: Value) -> bool:
    return isinstance(x.op, ops.Reshape) and x.shape[-2:] == x.operands[0].shape[-2:]


def _softmax_behind(weights: Value) -> tuple[Node | None, bool]:
    """The softmax that serves only to give these weights, and whether its NaN become zeros."""
    while weights.only_user and _keeps_matrices(weights):
        (weights,) = weights.operands
    if not weights.only_user:
        return None, False
    if zeroes_nan := isinstance(weights.op, ops.Where):  # as PyTorch exports its safe softmax
        is_nan, zero, weights = weights.operands
        is_test = is_nan.op == ops.NotEqual() and is_nan.operands == (weights, weights)
        is_private = is_nan.only_user and len(weights.users) == 2 and not weights.is_output
        if not (is_test and is_private and _number(zero) == 0 and zero.rank <= weights.rank):
            return None, False
    is_softmax = isinstance(weights.op, ops.Softmax) and weights.op.axis == weights.rank - 1
    return weights.producer if is_softmax else None, zeroes_nan


def _chain_from_product(scores: Value, most: int = MAX_CHAIN) -> list[Node]:
    """The nodes from a product to the scores, if nothing else needs their results."""
    node = scores.producer
    if not (node and scores.only_user and most):
        return []
    if _is_plain_product(node):
        return [node]
    if is_plain_step(node) or _keeps_matrices(scores):
        for x in dict.fromkeys(node.inputs):
            is_whole = x.shape == scores.shape or isinstance(node.op, ops.Reshape)
            if is_whole and (chain := _chain_from_product(x, most - 1)):
                return [*chain, node]
    return []


def _is_monotone(node: Node, x: Value) -> bool:
    first, last = node.inputs[0], node.inputs[-1]
    match node.op:
        case ops.Mul():
            return 0 < _number(last if first is x else first) < math.inf
        case ops.Div():
            return 0 < _number(last) < math.inf
        case ops.Sub():
            return last is not x
        case ops.Where():
            return first is not x
    return isinstance(node.op, ops.Add | ops.Tanh | ops.Clip | ops.Reshape)


def _number(x: Value) -> float:
    return float(x.data.item()) if x.data is not None and x.data.size == 1 else math.nan


def _unscaled(b: Builder, x: Value, most: int = MAX_VIEWS) -> tuple[Value, float]:
    """Parts a tensor from a scale, which would have a whole cache of keys copied at each step."""
    if isinstance(x.op, ops.Mul):
        for plain, factor in (x.operands, x.operands[::-1]):
            if plain.shape == x.shape and MIN_SCALE < _number(factor) <= 1:
                return plain, _number(factor)
    if most and isinstance(x.op, VIEWS):
        plain, scale = _unscaled(b, x.operands[0], most - 1)
        if plain is not x.operands[0]:
            return b.add(x.op, plain), scale
    return x, 1.0


def _shared(b: Builder, heads: Dim, key: Value, value: Value) -> tuple[Dim, Value, Value]:
    """How many heads in a row have the same keys and values, and those without the repeats."""
    if key.rank > 2:
        if key.shape[-3] == value.shape[-3] == 1 and isinstance(heads, int):
            return heads, key, value
        (share, few_keys), (other, few_values) = (_unrepeated(b, x, -3) for x in (key, value))
        if share == other and heads % share == 0:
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
    (few,), times, after = spread.operands, spread.shape[axis], x.shape[x.rank + axis + 1 :]
    is_repeat = few.shape[axis] == 1 and spread.shape[spread.rank + axis + 1 :] == after
    if not (is_repeat and isinstance(times, int) and times > 1 and x.shape[axis] % times == 0):
        return 1, x
    few = compose.expand(b, few, (*spread.shape[:axis], 1, *after))
    return times, compose.reshape_to(b, few, (*x.shape[:axis], x.shape[axis] // times, *after))
