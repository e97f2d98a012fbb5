"""Finds the tensors that mean the same in two graphs."""

from collections.abc import Sequence
from typing import NamedTuple

from nnweave import ImportedGraph, ops
from nnweave.errors import InputError
from nnweave.ir import Value
from nnweave_quantize.models import Model, activations


class Pair(NamedTuple):
    reference: Value
    other: Value
    is_output: bool = False


def find_pairs(first: ImportedGraph, second: ImportedGraph, models: Sequence[Model]) -> list[Pair]:
    """The inputs first, and then in the reference's order."""
    counts = [(len(side.input_names), len(side.output_names)) for side in (first, second)]
    if counts[0] != counts[1]:
        (a, b), (c, d) = counts
        raise InputError(
            f"{models[0].name} has {a} input(s) and {b} output(s), "
            f"but {models[1].name} has {c} and {d}"
        )
    inputs, outputs = counts[0]
    named = {label.name: value for value in activations(second.graph) for label in value.labels}
    twins = {
        value: twin
        for value in activations(first.graph)
        for label in reversed(value.labels)
        if value.producer and (twin := named.get(label.name)) and _are_alike(value, twin)
    }
    # Where a clamp was merged into its layer, both names are on one tensor: it is the later one.
    latest = {twin: value for value, twin in twins.items()}
    ends = dict(zip(first.graph.outputs[:outputs], second.graph.outputs, strict=False))
    twins = {value: _as_read(value, twin) for twin, value in latest.items()} | ends
    starts = zip(first.graph.inputs[:inputs], second.graph.inputs, strict=False)
    return [
        *(Pair(value, _as_read(value, twin)) for value, twin in starts),
        *(
            Pair(value, twins[value], value in ends)
            for value in activations(first.graph)
            if value in twins and value.producer and value.dtype.kind in "biuf"
        ),
    ]


def _as_read(value: Value, twin: Value) -> Value:
    """A float tensor that only the other model goes on to quantize is judged once it has."""
    return twin if value.quant or _rounded(value) else _rounded(twin) or twin


def _rounded(value: Value) -> Value | None:
    user = None if value.quant else value.only_user
    return user.output if user and isinstance(user.op, ops.Quantize) else None


def _are_alike(a: Value, b: Value) -> bool:
    """Whether they have one shape, but for axes of size 1 and a free batch."""
    one, other = (
        [dim if isinstance(dim, int) else None for dim in value.shape[1:] if dim != 1]
        for value in (a, b)
    )
    return len(one) == len(other) and all(
        x == y or None in (x, y) for x, y in zip(one, other, strict=True)
    )
