"""How close a backend's results must be to the reference's."""

from collections.abc import Iterable

import numpy as np

from nnweave import ops
from nnweave.composites import PackedFullyConnected, PackedWeights
from nnweave.ir import Array, Graph

FLOAT_TOLERANCE = 1e-4
"""Of `1 + |expected|`. Reordered float32 sums and polynomial approximations stay well inside it."""
HALF_TOLERANCE = 1e-3
"""One step of float16."""
DYNAMIC_RANGE_TOLERANCE = 0.08
"""Rounding inputs within ±5 to 8 bits moves a sum by about 0.015; this is 5 times that."""


def tolerance_of(graph: Graph) -> float:
    """The tolerance for the float results of a graph whose values are near 1 in size."""
    for node in graph.nodes:
        if isinstance(node.op, ops.Weighted) and node.inputs[1].quant and not node.inputs[0].quant:
            return DYNAMIC_RANGE_TOLERANCE
        weights = node.op.weights if isinstance(node.op, PackedFullyConnected) else node.op
        if isinstance(weights, PackedWeights) and weights.int8_activations:
            return DYNAMIC_RANGE_TOLERANCE
    halves = any(value.dtype == np.float16 for value in graph.outputs)
    return HALF_TOLERANCE if halves else FLOAT_TOLERANCE


def assert_same(found: Iterable[Array], expected: Iterable[Array], tolerance: float) -> None:
    """Integers must have the same bits. Floats must be close, with NaN and infinities in place."""
    for position, (actual, desired) in enumerate(zip(found, expected, strict=True)):
        subject = f"output {position}"
        if desired.dtype.kind == "f":
            np.testing.assert_allclose(
                actual, desired, tolerance, tolerance, err_msg=subject, strict=True
            )
        else:
            np.testing.assert_array_equal(actual, desired, subject, strict=True)
