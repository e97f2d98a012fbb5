"""Decides which nodes of a float graph become integer, and the quantization of each tensor."""

import math
from collections.abc import Collection, Iterable, Mapping
from fnmatch import fnmatchcase

import numpy as np

from nnweave import ops
from nnweave.errors import ConfigError
from nnweave.hints import unknown
from nnweave.ir import DType, Graph, Node, Quantization, Value
from nnweave.ir.types import float32
from nnweave.placement.assignment import selectors
from nnweave_quantize.schemes import LEAST_SCALES, covering
from nnweave_tflite.write.elementwise import FIXED_OUTPUTS

COMPUTING = (
    *(ops.Linear, ops.Add, ops.Sub, ops.Mul, ops.Concat, ops.ReduceMean, ops.ReduceSum),
    *(ops.Softmax, ops.Sigmoid, ops.Tanh, ops.HardSwish, ops.LeakyRelu, ops.PRelu, ops.Gelu),
    *(ops.Abs, ops.Exp, ops.SquaredDifference),
)
"""TFLite has integer kernels for these, whose results have a scale of their own."""
KEEPING_SCALE = (
    *(ops.Reshape, ops.Transpose, ops.Slice, ops.Gather, ops.Pad, ops.Broadcast, ops.Clip),
    *(ops.MaxPool2D, ops.AveragePool2D, ops.Resize2D, ops.ReduceExtreme),
)
MAX_MAGNITUDE = 1e9
"""A tensor that reaches past it holds a mask's stand-in for infinity, which no scale can serve."""
MIN_STEPS = 64
"""Scales have a floor. A tensor that would span fewer steps of it stays in float, unless all 0."""
MAX_RESCALE = 64
"""A result's steps are at most this much finer than its operands'. Finer ones would add nothing,
and LiteRT aborts on the ratio that a tensor would get if it was zero throughout calibration."""
MIN_TABLE_SIZE = 1024
"""Where activations stay float, smaller weights do too: they cost accuracy and save nothing."""
CHOSEN = "chosen"


def is_layer(node: Node) -> bool:
    """Whether it makes new numbers, as against moving those that another has rounded."""
    return isinstance(node.op, COMPUTING) or has_large_weights(node)


def is_real(value: Value) -> bool:
    return value.dtype == float32


def layer_output(node: Node) -> Value:
    """A layer includes the clamp that follows it."""
    user = node.outputs[0].only_user
    return user.output if user and isinstance(user.op, ops.Clip) else node.outputs[0]


def select_layers(graph: Graph, patterns: Iterable[str | int]) -> list[Node]:
    """By index, name or kind in the file, or by the name of the result. `*` and `?` are wild."""
    names = {
        node: [
            *(key for origin in node.origins for key in selectors(origin) if key),
            *(label.name for v in (*node.outputs, layer_output(node)) for label in v.labels),
            node.op.kind,
        ]
        for node in graph.nodes
        if node.outputs
    }
    chosen: list[Node] = []
    for pattern in map(str, patterns):
        found = [node for node, keys in names.items() if pattern in keys] or [
            node for node, keys in names.items() if any(fnmatchcase(key, pattern) for key in keys)
        ]
        if not found:
            known = dict.fromkeys(key for keys in names.values() for key in keys)
            raise ConfigError(unknown("layer", pattern, known))
        chosen += found
    return chosen


def has_large_weights(node: Node) -> bool:
    """Whether it is a layer for the schemes that leave activations in float."""
    if isinstance(node.op, ops.Weighted) and node.inputs[2].data is not None:
        table = node.inputs[1]
    elif isinstance(node.op, ops.Gather):
        table = node.inputs[0]
    else:
        return False
    is_large = table.data is not None and table.data.size >= MIN_TABLE_SIZE
    return is_large and is_real(table) and _is_bounded(table)


class Plan:
    """`integer` are the nodes that will compute on integers; `reasons` say why layers will not."""

    def __init__(
        self,
        graph: Graph,
        dtype: DType,
        ranges: Mapping[str, tuple[float, float]],
        kept: Collection[Node],
        integer_inputs: Collection[Value],
    ) -> None:
        self.dtype, self._ranges, self._kept = dtype, ranges, kept
        self.integer: set[Node] = set()
        self.reasons: dict[Node, str] = {}
        self._ends: dict[Value, Value] = {}
        for value in reversed(graph.values()):
            self._ends[value] = self._end_of(value)
        undecided = []
        for node in graph.nodes:
            if not any(map(is_real, node.outputs)):
                continue
            x = node.inputs[0] if node.inputs else node.outputs[0]
            follows = x.producer in self.integer or x in integer_inputs
            if reason := self._obstacle(node):
                self.reasons[node] = reason
            elif is_layer(node) or follows:
                self.integer.add(node)
            elif not (x.producer and layer_output(x.producer) is node.output):
                undecided.append(node)
        # Numbers are moved as integers only where they are, or are about to be, integers anyway.
        for node in reversed(undecided):
            if not node.output.is_output and self.integer.issuperset(node.output.users):
                self.integer.add(node)
        self._results: dict[Value, Quantization | None] = {}
        for node in filter(self.integer.__contains__, graph.nodes):
            self._results[node.output] = self._result_of(node)

    def quantization(self, value: Value) -> Quantization | None:
        """`None` for a tensor with no usable range."""
        if value not in self._results and (span := self._range(value)):
            return covering(*span, self.dtype)
        return self._results.get(value)

    def is_tiny(self, value: Value) -> bool:
        """Whether the least scale would round most of it away."""
        largest = max(map(abs, self._range(value) or [0]))
        return 0 < largest < MIN_STEPS * LEAST_SCALES[self.dtype.itemsize]

    def is_clamped_early(self, value: Value) -> bool:
        """Whether its quantization already does the work of a `Clip` further on."""
        while value is not self._ends[value] and value.only_user:
            if isinstance(value.only_user.op, ops.Clip):
                return True
            value = value.only_user.output
        return False

    def _result_of(self, node: Node) -> Quantization | None:
        if isinstance(node.op, KEEPING_SCALE):
            return self.quantization(node.inputs[0])
        if fixed := FIXED_OUTPUTS.get(type(node.op)):
            return fixed[self.dtype]
        operands = node.inputs[:2] if isinstance(node.op, ops.Weighted) else node.inputs
        scales = [quant.scale for quant in map(self.quantization, operands) if quant]
        multiplies = isinstance(node.op, ops.Linear | ops.Mul)
        step = math.prod(scales) if multiplies else max(scales)
        least = max(step / MAX_RESCALE, LEAST_SCALES[self.dtype.itemsize])
        span = self._range(node.output)
        return span and covering(*span, self.dtype, least)

    def _end_of(self, value: Value) -> Value:
        """The later tensor whose range it takes, so that no rescaling is needed on the way."""
        user = value.only_user
        if user is None or value.data is not None:
            return value
        passes_on = isinstance(user.op, ops.Clip | ops.Reshape | ops.Transpose) or (
            isinstance(user.op, ops.Concat) and user not in self._kept
        )
        return self._ends[user.output] if passes_on else value

    def _range(self, value: Value) -> tuple[float, float] | None:
        if (data := value.data) is not None:
            usable = _is_bounded(value)
            return (float(data.min(initial=0)), float(data.max(initial=0))) if usable else None
        for candidate in (self._ends[value], value):
            while candidate.name not in self._ranges and isinstance(candidate.op, KEEPING_SCALE):
                candidate = candidate.operands[0]
            span = self._ranges.get(candidate.name) if candidate.data is None else None
            if span and max(map(abs, span)) < MAX_MAGNITUDE:
                return span
        return None

    def _obstacle(self, node: Node) -> str | None:
        op = node.op
        if node in self._kept:
            return CHOSEN
        if not isinstance(op, COMPUTING + KEEPING_SCALE):
            return f"TFLite has no integer {op.kind}"
        if isinstance(op, ops.Pad) and op.value:
            return "it pads with a number other than zero"
        if isinstance(op, ops.Weighted) and any(v.data is None for v in node.inputs[1:]):
            return "its weights are not constant"
        if isinstance(op, COMPUTING) and _must_not_be_zero(layer_output(node)):
            return "rounding its result to zero would give an infinity"
        needed = (*node.inputs, *node.outputs) if isinstance(op, COMPUTING) else node.inputs
        for value in filter(is_real, needed):
            name = f'"{value.name}"' if value.name else "a constant"
            if self._range(value) is None:
                return f"{name} has no finite, measured range"
            has_own_floor = isinstance(op, ops.Weighted) and value.data is not None
            if self.is_tiny(value) and not has_own_floor:
                return f"{name} is too small for the least scale"
        return None


def _must_not_be_zero(value: Value) -> bool:
    """Such as a variance plus epsilon, from which rounding would take the epsilon again."""
    return any(
        isinstance(user.op, ops.Rsqrt | ops.Log)
        or (isinstance(user.op, ops.Div) and user.inputs[1] is value)
        or (isinstance(user.op, ops.Sqrt) and _must_not_be_zero(user.output))
        for user in value.users
    )


def _is_bounded(constant: Value) -> bool:
    assert constant.data is not None
    return bool(np.abs(constant.data).max(initial=0) < MAX_MAGNITUDE)
