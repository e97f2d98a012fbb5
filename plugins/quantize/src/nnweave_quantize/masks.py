"""Finds the tensors that hold a mask's stand-in for infinity, such as attention's -10000.

A scale that spans the stand-in rounds all the other elements to one value. A scale that does not,
as when calibration saw nothing masked, clips the mask away.
"""

import math
from collections.abc import Callable

import numpy as np

from nnweave import ops
from nnweave.ir import Graph, Node, Value
from nnweave_quantize.layers import KEEPING_SCALE, is_real
from nnweave_quantize.statistics import Range

MIN_MAGNITUDE = 50
"""Models use anything from -100 down, as e to such a power is as good as zero."""
MIN_RATIO_TO_LOGITS, MIN_RATIO = 4, 64
"""A mask is so many times as large as what it hides. Elsewhere than in logits, a lesser ratio may
be that of an image to a correction of it."""
_READING_LOGITS = ops.Softmax, ops.Exp, ops.ReduceExtreme
_MERGING = ops.Add, ops.Sub, ops.Where, ops.Minimum, ops.Maximum
_CARRYING = (*_MERGING, *KEEPING_SCALE, ops.Mul, ops.Div, ops.Neg, ops.Concat, ops.Cast)


class Masks:
    """`holders` hold a stand-in. `makers` are the nodes that compute a mask."""

    def __init__(self, graph: Graph, range_of: Callable[[Value], Range | None]) -> None:
        self._range_of = range_of
        self._learned: set[Value] = set()
        """The real tensors that come from a layer with weights or a product, as no mask does."""
        self._magnitudes: dict[Value, float] = {}
        self._logits: set[Value] = set()
        self.holders: set[Value] = set()
        self.makers: set[Node] = set()
        for node in reversed(graph.nodes):
            goes_on = isinstance(node.op, _CARRYING) and node.output in self._logits
            if goes_on or isinstance(node.op, _READING_LOGITS):
                self._logits.update(node.inputs)
        for node in graph.nodes:
            if any(map(is_real, node.outputs)):
                self._visit(node)

    def _visit(self, node: Node) -> None:
        operands = list(filter(is_real, node.inputs))
        if isinstance(node.op, ops.Linear) or not self._learned.isdisjoint(operands):
            self._learned.update(node.outputs)
        if not isinstance(node.op, _CARRYING):
            return
        y = node.output
        # A constant shows how large a mask gets, even if no sample had anything masked.
        if y not in self._learned and (isinstance(node.op, _MERGING) or not self._magnitude(y)):
            self._magnitudes[y] = max(map(self._magnitude, [y, *operands]))
        if not self.holders.isdisjoint(operands) and not self._drops_masked(node):
            self.holders.add(y)
        if isinstance(node.op, ops.Pad) and self._dwarfs(abs(node.op.value), operands[0], y):
            self.holders.add(y)
        if isinstance(node.op, _MERGING) and len(operands) == 2:
            for mask, hidden in operands, operands[::-1]:
                if self._is_mask(mask, hidden, node):
                    self.holders.add(y)
                    self._add_makers(mask)

    def _is_mask(self, mask: Value, hidden: Value, node: Node) -> bool:
        if mask in self._learned or hidden.data is not None:
            return False
        if mask.data is None:
            if node.output in self._logits and hidden in self._learned:
                return True  # its values are the caller's, whatever they were in the samples
        elif not isinstance(node.op, ops.Where) and np.unique(mask.data).size < 2:
            return False  # an offset, or a bound
        return self._dwarfs(self._magnitude(mask), hidden, node.output)

    def _dwarfs(self, stand_in: float, hidden: Value, result: Value) -> bool:
        ratio = MIN_RATIO_TO_LOGITS if result in self._logits else MIN_RATIO
        return stand_in >= MIN_MAGNITUDE and stand_in > ratio * self._magnitude(hidden)

    def _drops_masked(self, node: Node) -> bool:
        """A maximum over a masked axis, or a ReLU, leaves what was not masked."""
        if isinstance(node.op, ops.Clip):
            return node.op.low > -MIN_MAGNITUDE
        is_selective = isinstance(node.op, ops.ReduceExtreme | ops.MaxPool2D)
        return is_selective and self._magnitude(node.output) < MIN_MAGNITUDE

    def _add_makers(self, mask: Value) -> None:
        pending = [mask]
        while pending:
            value = pending.pop()
            if value.data is None and (value is mask or self._magnitude(value) >= MIN_MAGNITUDE):
                self.holders.add(value)
            if value.producer and value.producer not in self.makers:
                self.makers.add(value.producer)
                pending += filter(is_real, value.producer.inputs)

    def _magnitude(self, value: Value) -> float:
        if value in self._magnitudes:
            return self._magnitudes[value]
        span = self._range_of(value)
        return max(map(abs, span)) if span else math.inf
