"""Computes nodes of constants as a graph is built, at a cost in proportion to the model's size."""

import math
from collections.abc import Callable, Sequence
from typing import TypeAlias

from nnweave.errors import ExecutionError, ModelError
from nnweave.ir.dims import nominal_size, static
from nnweave.ir.graph import Node, Value
from nnweave.ir.paging import page_out_after
from nnweave.ir.types import Array

Evaluator: TypeAlias = Callable[[Node, Sequence[Array]], Sequence[Array]]
"""Computes a node with static shapes; the reference backend provides it."""

SMALL_BYTES = 1 << 20
"""A result of this size is folded however small its operands are."""
MAX_GROWN_BYTES = 1 << 28
BUDGET_PER_BYTE = 128
"""Unpacking 4-bit weights takes about half of this, in some eight steps of float32."""
MAX_FLOPS = 1 << 33
MAX_RANK = 32
"""The most axes that some NumPy functions take."""


class Folder:
    """A node that it declines to fold stays, and falls under the limits and timeout of a run."""

    def __init__(self, evaluate: Evaluator) -> None:
        self.evaluate = evaluate
        self._budget = MAX_GROWN_BYTES
        """The bytes that all results to come may take."""

    def credit(self, constant: Array) -> None:
        """A model with more constants may compute more from them."""
        self._budget += BUDGET_PER_BYTE * constant.nbytes

    def fold(self, node: Node, arrays: Sequence[Array]) -> tuple[Value, ...] | None:
        types = [value.type for value in node.outputs]
        if any(value.rank > MAX_RANK for value in (*node.inputs, *node.outputs)):
            return None
        size = sum(nominal_size(x.shape) * x.dtype.itemsize for x in types)
        is_free = node.op.rearranges and arrays[0].size  # its result is no larger than its input
        if not is_free:
            if size > _allowance(arrays) or size > self._budget or _is_slow(node):
                return None
            self._budget -= size
        try:
            results = self.evaluate(node, arrays)
        except ExecutionError as error:
            raise ModelError(str(error)) from error
        for array in results:
            page_out_after(array)
        return tuple(map(Value, types, results))


def _allowance(operands: Sequence[Array]) -> int:
    """The bytes that one result may take. What is far larger is cheaper to compute in a run."""
    sizes = [array.nbytes for array in operands]
    return max([min(SMALL_BYTES + 8 * sum(sizes), MAX_GROWN_BYTES), *sizes])


def _is_slow(node: Node) -> bool:
    return math.prod(static(node.flops or ())) > MAX_FLOPS
