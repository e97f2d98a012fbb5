"""The sizes and tensors of attention, which each backend's kernels extend."""

from nnweave.compiler.kernels.expression import FusedExpression
from nnweave.compiler.views import Access
from nnweave.ir import Dim, Shape
from nnweave.lazy import dataclass


@dataclass(frozen=True)
class AttentionOperands:
    """Of a `FusedAttention`. Keys and values have strides over `[*matrices, keys, width]`."""

    matrices: Shape
    share: Dim
    """How many heads of queries share each head of keys and values."""
    queries: Dim
    keys: Dim
    width: Dim
    value_width: Dim
    query: Access
    key: Access
    value: Access
    result: Access
    positions: Access | None
    sinks: Access | None
    scores: FusedExpression
