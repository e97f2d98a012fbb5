"""Chooses the types that sums run in. Every choice is exact, so all give the same integers."""

from weakref import WeakKeyDictionary

import numpy as np

from nnweave import ops
from nnweave.compiler import Encoding
from nnweave.compiler.lowering import Estimate, real_weights, sum_dtype
from nnweave.compiler.rules import is_depthwise
from nnweave.integer import magnitude
from nnweave.ir import (
    Node,
    TensorType,
    Value,
    float32,
    float64,
    int8,
)
from nnweave_cpu.isa import Dot, Isa
from nnweave_cpu.lowering.packing import tiled, within_reach
from nnweave_cpu.lowering.private_ops import WinogradConv

SAMPLED_CHANNELS = 128
EXTRA_STEP_COST = 1.5
"""The relative cost of a step that is repeated for weights which do not fit a byte."""

_best_dots: WeakKeyDictionary[Value, dict[object, Dot]] = WeakKeyDictionary()
"""The choice for each layer's weights. It is slow to make, and three stages ask for it."""


def choose_dot(node: Node, isa: Isa) -> Dot:
    x, w, *_ = node.inputs
    if not x.quant:
        return Dot(x.dtype, x.dtype, x.dtype)
    if isinstance(node.op, ops.MatMul):
        bound = x.shape[-1] * magnitude(x.type) * magnitude(w.type)
        dtype = float32 if sum_dtype(bound) == float32 else float64
        return Dot(dtype, dtype, dtype)
    if x.dtype.itemsize == w.dtype.itemsize == 1:
        dots = isa.dots[-1:] if isinstance(node.op, WinogradConv) else isa.dots
        known = _best_dots.setdefault(w, {})
        if (key := (dots, isa)) not in known:
            known[key] = min(dots, key=lambda dot: _cycles(dot, w, isa))
        return known[key]
    return Dot(float64, float64, float64)


def _cycles(dot: Dot, w: Value, isa: Isa) -> float:
    """The cycles for one vector of results, estimated from the first channels."""
    sample = real_weights(w, SAMPLED_CHANNELS)
    filter_rows = w.type.static_shape[1] if w.rank == 4 else 1
    by_run = sample.reshape(1, len(sample), filter_rows, -1)
    weights = tiled(by_run, panel=2 * isa.lanes, group=dot.group)
    _, _, runs, run_steps, _, _ = weights.shape
    steps = float(runs * run_steps)
    if dot.weight == int8:
        beyond = (weights != within_reach(weights, dot)).any((4, 5))
        steps *= 1 + EXTRA_STEP_COST * beyond.mean()
    return steps * dot.cycles


def encoding_for(x: TensorType, dot: Dot) -> Encoding:
    """Bytes keep an offset, to use their whole range; wider numbers have a zero point of 0."""
    if not x.quant or dot.activation.itemsize > 1:
        return Encoding(dot.activation)
    shift = np.iinfo(dot.activation).min - np.iinfo(x.dtype).min
    return Encoding(dot.activation, x.quant.zero_point + int(shift))


def wanted_encodings(node: Node, isa: Isa, estimate: Estimate) -> dict[Value, Encoding]:
    """The encodings in which a node's kernel needs its inputs, or reads them fastest."""
    if not isinstance(node.op, ops.Linear) or not (x := node.inputs[0]).quant:
        return {}
    if is_depthwise(node):
        stays_near = estimate(x.type.size) * float32.itemsize <= 4 * isa.core.far_bytes
        return {x: Encoding(float32)} if isa.roomy and stays_near and x.only_user else {}
    dot = choose_dot(node, isa)
    operands = node.inputs if isinstance(node.op, ops.MatMul) else node.inputs[:1]
    return {x: encoding_for(x.type, dot) for x in operands}
