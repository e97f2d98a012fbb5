"""The many operands of an LSTM, by name."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from nnweave import compose
from nnweave.ir import Builder, Quantization, Value, require
from nnweave.lazy import dataclass
from nnweave_tflite.read.call import present, require_rank

WEIGHT_COUNT = 17
"""The operands of one direction, apart from its state and its layer normalisation."""


@dataclass(frozen=True)
class LstmWeights:
    """Lists follow the gates: input, forget, cell, output. The cell gate has no peephole.

    If `coupled`, the input gate is one minus the forget gate, whose weights stand in for its own.
    """

    coupled: bool
    input: list[Value]
    recurrent: list[Value]
    peepholes: list[Value | None]
    biases: list[Value]
    projection: Value | None
    projection_bias: Value | None
    gains: list[Value] | None

    @staticmethod
    def of(operands: Sequence[Value | None], gains: Sequence[Value | None] = ()) -> LstmWeights:
        coupled = operands[0] is None

        def gates(values: Sequence[Value | None], subject: str) -> list[Value]:
            first = values[1] if coupled else values[0]
            found = present([first, *values[1:]], f"one of the gates' {subject}")
            require(
                len({(value.dtype, value.shape) for value in found}) == 1,
                f"the gates' {subject} must be alike, but are {found}",
            )
            return found

        weights = LstmWeights(
            coupled=coupled,
            input=gates(operands[0:4], "input weights"),
            recurrent=gates(operands[4:8], "recurrent weights"),
            peepholes=[None if coupled else operands[8], operands[9], None, operands[10]],
            biases=gates(operands[11:15], "biases"),
            projection=operands[15],
            projection_bias=operands[16],
            gains=gates(gains, "normalisation gains") if any(gains) else None,
        )
        require_rank(weights.input[0], 2, "the input weights")
        return weights


def stack_gates(b: Builder, gates: Sequence[Value], factors: Sequence[float] = (1,) * 4) -> Value:
    """One matrix for all gates. Quantized gates keep their scales, times a factor for each."""
    quants = [gate.quant for gate in gates if gate.quant]
    if len(quants) < len(gates):
        return compose.concat(b, gates, 0)
    require(all(q.axis in (None, 0) for q in quants), "the weights' scales must follow their rows")
    arrays = [b.known(gate, "quantized LSTM weights") for gate in gates]
    rows = len(arrays[0])
    scales = [np.broadcast_to(q.scales, rows) * f for q, f in zip(quants, factors, strict=True)]
    zeros = [np.broadcast_to(q.zero_points, rows) for q in quants]
    return b.constant(np.concatenate(arrays), quant=Quantization.of(scales, zeros, 0))
