"""Finds the tensors that mean the same in two graphs."""

from collections.abc import Sequence
from typing import NamedTuple

from nnweave import ImportedGraph, ops
from nnweave.errors import InputError
from nnweave.ir import Graph, Origin, Value, depends_on_data
from nnweave_quantize.models import activations


class Pair(NamedTuple):
    reference: Value
    other: Value
    is_output: bool = False
    operator: Origin | None = None
    """In the reference's file."""

    @property
    def is_sized_by_data(self) -> bool:
        """Such as the boxes that pass a threshold, whose count may differ between the models."""
        return any(map(depends_on_data, self.reference.shape))


def find_pairs(
    first: ImportedGraph, second: ImportedGraph, first_name: str, second_name: str
) -> list[Pair]:
    """The inputs first, and then in the reference's order. Inputs and outputs go by position."""
    inputs, outputs = len(first.input_names), len(first.output_names)
    if (inputs, outputs) != (len(second.input_names), len(second.output_names)):
        raise InputError(
            f"{first_name} has {inputs} input(s) and {outputs} output(s), "
            f"but {second_name} has {len(second.input_names)} and {len(second.output_names)}"
        )
    starts = zip(first.graph.inputs[:inputs], second.graph.inputs, strict=False)
    ends = dict(zip(first.graph.outputs[:outputs], second.graph.outputs, strict=False))
    twins = _twins_by_name(first.graph, second.graph) | ends
    pairs = [Pair(value, _as_read(value, twin)) for value, twin in starts]
    for value in activations(first.graph):
        if value in twins and value.producer and value.dtype.kind in "biuf":
            node = value.producer
            if isinstance(node.op, ops.Clip) and (x := node.inputs[0]) not in twins:
                node = x.producer or node  # the error is that of the layer whose clamp this is
            pairs.append(Pair(value, twins[value], value in ends, node.origin))
    return [pair for pair in pairs if pair.is_output or not pair.is_sized_by_data]


def has_channels_last(shape: Sequence[object], planar: Sequence[object]) -> bool:
    """Whether an input is the reference's `planar` image, as `--channels-last` leaves it."""
    is_image = len(shape) == len(planar) == 4 and isinstance(planar[1], int)
    return is_image and shape[3] == planar[1] and planar[1] not in (shape[1], planar[3])


def _twins_by_name(first: Graph, second: Graph) -> dict[Value, Value]:
    """For each result in `first`, the tensor of `second` that has one of its names."""
    named = {label.name: value for value in activations(second) for label in value.labels}
    matches: dict[Value, Value] = {}
    for value in activations(first):
        namesakes = (named[label.name] for label in value.labels if label.name in named)
        twin = next((each for each in namesakes if _are_alike(value, each)), None)
        if twin and value.producer:
            # Where `second` merged a clamp into its layer, two match one twin. The later one wins.
            matches[twin] = value
    return {value: _as_read(value, twin) for twin, value in matches.items()}


def _as_read(value: Value, twin: Value) -> Value:
    """If only the other model goes on to quantize a float tensor, compare what it then reads."""
    if value.quant or _quantized_next(value):
        return twin
    return _quantized_next(twin) or twin


def _quantized_next(value: Value) -> Value | None:
    user = None if value.quant else value.only_user
    return user.output if user and isinstance(user.op, ops.Quantize) else None


def _are_alike(first: Value, second: Value) -> bool:
    """Whether they have one shape, but for the batch, dynamic dimensions and axes of size 1."""
    ours = [size for size in first.shape[1:] if size != 1]
    theirs = [size for size in second.shape[1:] if size != 1]
    fixed, others = ([isinstance(size, int) for size in sizes] for sizes in (ours, theirs))
    if sum(fixed) == sum(others) and fixed != others:
        return False  # the dynamic dimensions have moved, so one is the other transposed
    return len(ours) == len(theirs) and all(
        a == b
        for a, b in zip(ours, theirs, strict=True)
        if isinstance(a, int) and isinstance(b, int)
    )
