"""Recognises activation functions that exporters spell out."""

import math

import numpy as np

from nnweave import compose, ops
from nnweave.ir import Array, Builder, Node, Operator, Value, rewrite
from nnweave.passes.edges import sum_meets_edge
from nnweave.passes.matching import as_affine, either_order, is_float, number

_DEPTH = 6
"""How many operators back the matching looks."""
_TANH_GELU = math.sqrt(2 / math.pi) * np.array([0, 1, 0, 0.044715])


def _polynomial(value: Value, x: Value, depth: int = _DEPTH) -> Array | None:
    """The coefficients, from the constant up, if `value` is a polynomial in `x`."""
    if value is x:
        return np.array([0.0, 1.0])
    if (constant := number(value)) is not None:
        return np.array([constant]) if math.isfinite(constant) else None
    if not depth or not isinstance(value.op, ops.Add | ops.Sub | ops.Mul | ops.Div):
        return None
    left, right = (_polynomial(operand, x, depth - 1) for operand in value.operands)
    if left is None or right is None:
        return None
    if isinstance(value.op, ops.Div):
        return left / right if len(right) == 1 and right[0] else None
    if isinstance(value.op, ops.Mul):
        return np.convolve(left, right)
    size = max(len(left), len(right))
    left, right = (np.pad(terms, (0, size - len(terms))) for terms in (left, right))
    return np.asarray(left + right if isinstance(value.op, ops.Add) else left - right)


def _is_close(found: Array | None, expected: Array | list[float]) -> bool:
    """Exporters write these constants with six digits or more."""
    if found is None or len(found) != len(expected):
        return False
    return np.allclose(found, expected, rtol=5e-6, atol=0)


def _unscaled(value: Value) -> list[Value]:
    """The value, and each earlier one of which it is an affine function."""
    chain = [value]
    while len(chain) < _DEPTH and (affine := as_affine(chain[-1])):
        chain.append(affine.x)
    return chain


def _gated(x: Value, gate: Value, core: Value) -> tuple[Operator, float] | None:
    """The activation, and the multiple of it, that `x * gate` is."""
    outer, inner = _polynomial(gate, core), _polynomial(core.operands[0], x)
    if outer is None:
        return None
    offset, slope = outer
    match core.op:
        case ops.Erf() if offset == slope and _is_close(inner, [0, math.sqrt(0.5)]):
            return ops.Gelu(), 2 * slope
        case ops.Tanh() if offset == slope and _is_close(inner, _TANH_GELU):
            return ops.Gelu(approximate=True), 2 * slope
        case ops.Clip(low=0, high=high) if not offset and 0 < high < math.inf:
            if _is_close(inner, [high / 2, high / 6]):
                return ops.HardSwish(), high * slope
    return None


@rewrite(ops.Mul)
@np.errstate(all="ignore")
def gated_activation(b: Builder, node: Node) -> Value | None:
    """Gelu in both forms, and HardSwish: each is `x` times a function of `x`."""
    if not is_float(node.output) or any(value.data is not None for value in node.inputs):
        return None
    for scaled, gate in either_order(node.output, ops.Mul):
        core = _unscaled(gate)[-1]
        if not isinstance(core.op, ops.Erf | ops.Tanh | ops.Clip):
            continue
        for x in _unscaled(scaled):
            line, found = _polynomial(scaled, x), _gated(x, gate, core)
            if found and line is not None and not line[0] and x.shape == node.output.shape:
                activation, multiple = found
                if isinstance(core.op, ops.Clip) and sum_meets_edge(node.output):
                    return None  # the file's steps are often exact, and the operator's are not
                return compose.apply(b, ops.Mul(), b.add(activation, x), multiple * line[1])
    return None


@rewrite(ops.Div, ops.Mul)
def softmax(b: Builder, node: Node) -> Value | None:
    """`e / sum(e)`, where `e` is `exp(x - max(x))`."""
    for powers, total in _quotients(node.output):
        if powers.shape != node.output.shape:
            continue
        match powers.op, total.op:
            case ops.Exp(quant=None), ops.ReduceSum(axes=(axis,)) if total.operands == (powers,):
                (shifted,) = powers.operands
                if isinstance(shifted.op, ops.Sub):
                    x, peak = shifted.operands
                    if peak.op == ops.ReduceMax((axis,)) and peak.operands == (x,):
                        return b.add(ops.Softmax(axis), x)
    return None


def _quotients(value: Value) -> list[tuple[Value, ...]]:
    """The dividend and divisor, whether it is written `a / b` or `a * (1 / b)`."""
    if isinstance(value.op, ops.Div):
        return [value.operands]
    return [
        (dividend, other.operands[1])
        for dividend, other in either_order(value, ops.Mul)
        if isinstance(other.op, ops.Div) and number(other.operands[0]) == 1
    ]


RULES = (gated_activation, softmax)
