"""Decides which nodes of a float graph become integer, and the quantization of each tensor."""

import math
from collections.abc import Callable, Collection, Mapping, Sequence

from nnweave import ops
from nnweave.ir import DType, Graph, Node, Operator, Quantization, Value
from nnweave_quantize.layers import (
    COMPUTING,
    KEEPING_SCALE,
    MAX_MAGNITUDE,
    is_bounded,
    is_layer,
    is_real,
    layer_output,
)
from nnweave_quantize.masks import Masks
from nnweave_quantize.schemes import LEAST_SCALES, covering, steps_of
from nnweave_quantize.statistics import Range
from nnweave_tflite.write import FIXED_OUTPUTS

MIN_STEPS = 64
"""Scales have a floor. A tensor that would span fewer steps of it stays in float, unless all 0."""
MIN_SHARED_STEPS = 8
"""The parts of a Concat share one scale. It stays in float if one would span fewer steps of it."""
MAX_RESCALE = 64
"""A result's steps are at most this much finer than its operands'. Finer ones would add nothing,
and LiteRT aborts on the ratio that a tensor would get if it was zero throughout calibration."""
SATURATING: dict[type[Operator], Range] = {
    ops.HardSwish: (-3.125, math.inf),  # past -3, since a zero point may move a range's ends
    ops.Gelu: (-5, math.inf),
    ops.Sigmoid: (-8, 8),
    ops.Tanh: (-4, 4),
}
"""Beyond these their 8-bit results no longer change."""


def useful_ranges(graph: Graph) -> dict[str, Range]:
    """Of the tensors whose only reader cannot tell numbers apart beyond some bound."""
    return {
        node.inputs[0].name: SATURATING[type(node.op)]
        for node in graph.nodes
        if type(node.op) in SATURATING and node.inputs[0].only_user
    }


class QuantizationPlan:
    """`integer` has the type of each node that will compute on integers, and `reasons` say why
    others will not.

    A node gets the first of its `dtypes` that can serve it. `kept` has the reasons for the nodes
    that are to stay in float. `dtype` is the scheme's own, which integer inputs and outputs have.
    Unless the target `has_float`, `dtypes` alone say what has a kernel, and int16 must do.
    """

    def __init__(
        self,
        graph: Graph,
        dtype: DType,
        ranges: Mapping[DType, Mapping[str, Range]],
        dtypes: Callable[[Node], Sequence[DType]],
        kept: Mapping[Node, str],
        integer_inputs: Collection[Value],
        set_elsewhere: Collection[Value],
        has_float: bool = True,
    ) -> None:
        self.has_float = has_float
        self.dtype = dtype
        self._ranges = ranges
        self._dtypes = dtypes
        self._kept = kept
        self._masks = Masks(graph, lambda value: self._own_range(value, dtype))

        self._unseen = set(set_elsewhere)
        """Tensors that depend on a state which another signature assigns."""
        for node in graph.nodes:
            if not self._unseen.isdisjoint(node.inputs):
                self._unseen.update(node.outputs)

        self._uneven: dict[DType, set[Value]] = {each: set() for each in ranges}
        """Tensors joined from parts of very different ranges, such as boxes and their scores."""
        for each, uneven in self._uneven.items():
            for node in graph.nodes:
                if self._is_uneven(node, each):
                    uneven.add(node.output)

        self._ends: dict[Value, Value] = {}
        for value in reversed(graph.values()):
            self._ends[value] = self._end_of(value)

        self.integer: dict[Node, DType] = {}
        self.reasons: dict[Node, str] = {}
        self._choose_nodes(graph, integer_inputs)

        self._results: dict[Value, Quantization] = {}
        for node in graph.nodes:
            if node in self.integer:
                self._results[node.output] = self._result_of(node)

    def objection(self, value: Value, dtype: DType) -> str | None:
        """Why the tensor cannot be stored as integers, as words to follow its name."""
        if value in self._masks.holders:
            return "holds a mask, whose stand-in for infinity no scale can serve"
        if value in self._unseen:
            return (
                "depends on a variable that another signature sets (--signature leaves those out)"
            )
        if (span := self._range(value, dtype)) is None:
            return "has no finite, measured range"
        if dtype.itemsize == 2 and not self.has_float:
            return None
        if value in self._uneven[dtype]:
            return "joins parts whose ranges are too far apart for one scale"
        if 0 < max(map(abs, span)) < MIN_STEPS * LEAST_SCALES[dtype.itemsize]:
            return "is too small for the least scale"
        return None

    def quantization(self, value: Value, dtype: DType, least_scale: float = 0) -> Quantization:
        """Of an operand or result of an integer node, or of a tensor that has no objection."""
        if value in self._results and value.producer and self.integer[value.producer] == dtype:
            return self._results[value]
        span = self._range(value, dtype)
        assert span is not None
        return covering(*span, dtype, max(least_scale, LEAST_SCALES[dtype.itemsize]))

    def is_clamped_early(self, value: Value) -> bool:
        """Whether its quantization already does the work of a `Clip` further on."""
        while value is not self._ends[value] and value.only_user:
            if isinstance(value.only_user.op, ops.Clip):
                return True
            value = value.only_user.output
        return False

    def _choose_nodes(self, graph: Graph, integer_inputs: Collection[Value]) -> None:
        """Numbers are moved as integers only where they are, or are about to be, integers."""
        moves_of_floats = {}
        for node in graph.nodes:
            if not any(map(is_real, node.outputs)):
                continue
            obstacles = {dtype: self._obstacle(node, dtype) for dtype in self._dtypes(node)}
            if not (possible := [dtype for dtype, reason in obstacles.items() if not reason]):
                reasons = filter(None, [self._kept.get(node), *obstacles.values()])
                self.reasons[node] = next(reasons, f"there is no integer {node.op.kind}")
                continue
            x = node.inputs[0]
            given = self.dtype if x in integer_inputs else None
            given = self.integer.get(x.producer) if x.producer else given
            if is_layer(node) or not isinstance(node.op, KEEPING_SCALE):
                self.integer[node] = possible[0]
            elif given is not None:
                self.integer[node] = given if given in possible else possible[0]
            elif not (x.producer and layer_output(x.producer) is node.output):
                moves_of_floats[node] = possible  # but a float layer's own clamp stays with it
        for node, possible in reversed(moves_of_floats.items()):
            wanted = {self.integer.get(user) for user in node.output.users}
            if not node.output.is_output and len(wanted) == 1 and wanted <= {*possible}:
                self.integer[node] = self.integer[next(iter(node.output.users))]

    def _obstacle(self, node: Node, dtype: DType) -> str | None:
        op = node.op
        if node in self._kept:
            return self._kept[node]
        if node in self._masks.makers:
            return "it computes a mask"
        if self.has_float and not isinstance(op, COMPUTING + KEEPING_SCALE):
            return f"TFLite has no integer {op.kind}"
        if isinstance(op, ops.Pad) and op.value:
            return "it pads with a number other than zero"
        if isinstance(op, ops.Weighted) and any(v.data is None for v in node.inputs[1:]):
            return "its weights are not constant"
        if self.has_float and isinstance(op, COMPUTING) and _must_not_be_zero(layer_output(node)):
            return "rounding its result to zero would give an infinity"
        needed = node.inputs if isinstance(op, KEEPING_SCALE) else (*node.inputs, *node.outputs)
        for value in filter(is_real, needed):
            if isinstance(op, ops.Weighted) and value.data is not None and is_bounded(value.data):
                continue  # weights and biases have finer scales of their own
            if objection := self.objection(value, dtype):
                return f'"{value.name}" {objection}' if value.name else f"a constant {objection}"
        return None

    def _result_of(self, node: Node) -> Quantization:
        dtype = self.integer[node]
        if isinstance(node.op, KEEPING_SCALE):
            return self.quantization(node.inputs[0], dtype)
        if fixed := FIXED_OUTPUTS.get(type(node.op)):
            return fixed[dtype]
        operands = node.inputs[:2] if isinstance(node.op, ops.Weighted) else node.inputs
        scales = [self.quantization(value, dtype).scale for value in operands if is_real(value)]
        multiplies = isinstance(node.op, ops.Linear | ops.Mul)
        step = math.prod(scales) if multiplies else max(scales)
        return self.quantization(node.output, dtype, least_scale=step / MAX_RESCALE)

    def _is_uneven(self, node: Node, dtype: DType) -> bool:
        """Whether it joins, or passes on, a part that the scale of the whole would round away."""
        if not isinstance(node.op, (ops.Concat, *KEEPING_SCALE)):
            return False
        if not self._uneven[dtype].isdisjoint(node.inputs):
            return True
        if not isinstance(node.op, ops.Concat) or not is_real(node.output):
            return False
        spans = (self._own_range(part, dtype) for part in node.inputs)
        parts = [span for span in spans if span and any(span)]
        if not parts:
            return False
        lows, highs = zip(*parts, strict=True)
        step = _width((min(lows), max(highs))) / steps_of(dtype)
        return min(map(_width, parts)) < MIN_SHARED_STEPS * step

    def _end_of(self, value: Value) -> Value:
        """The later tensor whose range it takes, so that no rescaling is needed on the way."""
        user = value.only_user
        if user is None or value.data is not None:
            return value
        if isinstance(user.op, ops.Concat):
            passes_on = user not in self._kept and user.output not in self._uneven[self.dtype]
        else:
            passes_on = isinstance(user.op, ops.Clip | ops.Reshape | ops.Transpose)
        if not passes_on or user.output in self._masks.holders or user.output in self._unseen:
            return value
        return self._ends[user.output]

    def _range(self, value: Value, dtype: DType) -> Range | None:
        if value.data is not None:
            return self._own_range(value, dtype)
        return self._own_range(self._ends[value], dtype) or self._own_range(value, dtype)

    def _own_range(self, value: Value, dtype: DType) -> Range | None:
        """A constant's, or as measured. An unmeasured view has the range of its source."""
        if (data := value.data) is not None:
            span = float(data.min(initial=0)), float(data.max(initial=0))
            return span if is_bounded(data) else None
        while value.name not in self._ranges[dtype] and isinstance(value.op, KEEPING_SCALE):
            value = value.operands[0]
        measured = self._ranges[dtype].get(value.name) if value.data is None else None
        return measured if measured and max(map(abs, measured)) < MAX_MAGNITUDE else None


def _width(span: Range) -> float:
    """A quantized range always holds zero."""
    low, high = span
    return max(high, 0) - min(low, 0)


def _must_not_be_zero(value: Value) -> bool:
    """Such as a variance plus epsilon, from which rounding would take the epsilon again."""
    return any(
        isinstance(user.op, ops.Rsqrt | ops.Log)
        or (isinstance(user.op, ops.Div) and user.inputs[1] is value)
        or (isinstance(user.op, ops.Sqrt) and _must_not_be_zero(user.output))
        for user in value.users
    )
