"""Under `precision="fast"`, products keep their weights in float16, which halves their traffic."""

import numpy as np

from nnweave import ops
from nnweave.compiler.lowering import exact_dtype
from nnweave.compiler.rules import is_depthwise, scaled
from nnweave.ir import Builder, Node, Rule, Value, float16, float32, rewrite
from nnweave_opencl.lowering.context import GpuContext

MIN_WEIGHTS = 1 << 16
"""Fewer weights stay in a GPU's cache anyway, so rounding them would gain nothing."""
TOP_EXPONENT = 14
"""Each channel's largest weight is brought near this, so that none overflows and few fade."""
LEAST_EXPONENT = -100


def halving_rule(c: GpuContext) -> Rule:
    @rewrite(ops.Conv2D, ops.FullyConnected)
    def round_weights(b: Builder, node: Node) -> Value | None:
        x, w, bias = node.inputs
        if c.precision != "fast" or w.data is None or w.dtype != float32 or is_depthwise(node):
            return None
        if w.data.size < MIN_WEIGHTS or exact_dtype(w.data, [float16]) == float16:
            return None
        largest = np.abs(w.data).max(tuple(range(1, w.rank)), keepdims=True)
        if not np.isfinite(largest).all():
            return None
        exponents = np.maximum(np.frexp(largest)[1] - TOP_EXPONENT, LEAST_EXPONENT)
        rounded = b.constant(np.ldexp(w.data, -exponents).astype(float16), float32)
        sums = b.add(node.op, x, rounded, b.constant(np.zeros(len(w.data), float32)))
        return b.add(ops.Add(), scaled(b, sums, np.ldexp(1.0, exponents)), bias)

    return round_weights
