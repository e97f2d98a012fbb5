"""The checks that stand between a model file and code that trusts its shapes."""

import inspect
import sys
from collections.abc import Callable, Sequence
from functools import cache

import numpy as np

from nnweave.errors import LimitError, ModelError
from nnweave.ir.dims import Expr, bounds
from nnweave.ir.graph import Graph
from nnweave.ir.guards import recording, require, require_at_least, require_equal
from nnweave.ir.operator import Operator
from nnweave.ir.types import TensorType

NUMPY_MAX_RANK = 64


def check_type(type_: TensorType) -> None:
    if type_.rank > NUMPY_MAX_RANK:
        raise LimitError(
            f"no tensor can have a rank over {NUMPY_MAX_RANK}, but one has {type_.rank}"
        )
    for axis, dim in enumerate(type_.shape):
        assert type(dim) in (int, Expr), f"{dim!r} is not a dimension"
        if (least := bounds(dim)[0]) < 0:
            require_at_least(dim, 0, f"the size of axis {axis}")
        elif least > sys.maxsize:
            raise LimitError(f"no size can be over {sys.maxsize:,}, but that of axis {axis} is")
    if (quant := type_.quant) is None:
        return
    if type_.dtype.kind not in "iu":
        raise ModelError(f"a {type_.element} tensor cannot be quantized")
    # The arithmetic holds zero points in int32.
    for limits in (np.iinfo(type_.dtype), np.iinfo(np.int32)):
        for zero_point in (min(quant.zero_points), max(quant.zero_points)):
            if not limits.min <= zero_point <= limits.max:
                raise ModelError(
                    f"the zero point {zero_point} is outside the range of {limits.dtype}"
                )
    if quant.axis is not None:
        require(0 <= quant.axis < type_.rank, f"{type_} has no axis {quant.axis} to quantize")
        require_equal(len(quant.scales), type_.shape[quant.axis], "the number of scales")


def infer(op: Operator, inputs: Sequence[TensorType]) -> tuple[TensorType, ...]:
    """The checked output types of `op`. Call it while `recording` guards."""
    if not _accepts(type(op).infer, len(inputs)):
        raise ModelError(f"{op.kind} cannot take {len(inputs)} inputs")
    result = op.infer(*inputs)
    outputs = result if isinstance(result, tuple) else (result,)
    for output in outputs:
        check_type(output)
    return outputs


def verify(root: Graph) -> None:
    """Raise `ModelError` unless the graph is in order and every type follows from its rule."""
    for graph in root.walk():
        defined = set(graph.inputs)
        for node in graph.nodes:
            for value in node.inputs:
                require(
                    value in defined or value.data is not None,
                    f"{node} reads {value} before anything writes it",
                )
                require(node in value.users, f"{value} does not know that {node} reads it")
            try:
                with recording():
                    expected = infer(node.op, [value.type for value in node.inputs])
            except ModelError as error:
                raise ModelError(f"{node}: {error}") from error
            found = tuple(value.type for value in node.outputs)
            require(
                len(found) == len(expected) and all(map(TensorType.may_equal, found, expected)),
                f"{node} must give {expected}, but is typed {found}",
            )
            defined.update(node.outputs)
        for value in graph.outputs:
            require(value in defined or value.data is not None, f"nothing writes output {value}")


@cache
def _accepts(rule: Callable[..., object], count: int) -> bool:
    try:
        inspect.signature(rule).bind(*range(count + 1))
    except TypeError:
        return False
    return True
