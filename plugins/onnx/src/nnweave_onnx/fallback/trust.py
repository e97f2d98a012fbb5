"""The operators that must not reach `onnx.reference`, which is known to get them wrong.

All of them are compiled. They come this way only in a form that their converter declines, or when
the rank of an input is unknown.
"""

import math

from nnweave.errors import UnsupportedError
from nnweave_onnx.schema import Proto, operator_name, subgraphs

_TRUSTED_FROM: dict[str, float] = {
    "PRelu": 7,
    **dict.fromkeys(("Hardmax", "LogSoftmax", "Softmax", "Unsqueeze"), 13),
    "BatchNormalization": 14,
    "RoiAlign": 16,
    **dict.fromkeys(("AveragePool", "LpPool", "MaxPool", "GridSample"), math.inf),
    **dict.fromkeys(("Attention", "GRU", "LSTM", "RNN"), math.inf),
}
"""The first opset in which each is right."""


def is_trusted(name: str, opset: int) -> bool:
    return opset >= _TRUSTED_FROM.get(name, 0) and not name.startswith("ai.onnx.ml.")


def require_trusted(node: Proto, opset: int, reason: Exception) -> None:
    """`reason` is why the node is not compiled."""
    name = operator_name(node)
    if not is_trusted(name, opset):
        raise UnsupportedError(
            f"{reason}, and onnx.reference computes {name} of opset {opset} wrongly"
        ) from reason
    if any(subgraphs(node)):
        raise UnsupportedError(
            f"{reason}, and onnx.reference would run the body without nnweave's corrections"
        ) from reason
