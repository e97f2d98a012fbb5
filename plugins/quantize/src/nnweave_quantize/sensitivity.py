"""Finds what each layer's error does to the outputs, by replaying errors in the reference model."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from nnweave import ImportedGraph, Session, ops
from nnweave.ir import Array, Builder, Evaluator, TensorType, Value, depends_on_data, float32
from nnweave.lazy import cached_property
from nnweave_cli.console import track
from nnweave_quantize.models import with_outputs
from nnweave_quantize.samples import Sample
from nnweave_quantize.statistics import Range
from nnweave_quantize.tally import OutputPowers

MAX_RECOVERED = 50
"""For so many of the worst layers, it is measured how far the outputs recover."""


def with_errors(
    imported: ImportedGraph, bounds: Mapping[Value, Range], evaluate: Evaluator
) -> ImportedGraph:
    """A copy that takes a switch and an error for each of these tensors, after its own inputs.

    Where the switch is on, the tensor is clipped to its bounds and the error is added. Clipping is
    done anew, and not replayed, as it is often only the consequence of an earlier layer's error.
    It gives real numbers.
    """
    original, graph = imported.graph, imported.graph.copy()
    copies = dict(zip(original.values(), graph.values(), strict=True))
    added = {
        copies[value]: (
            Value(TensorType(np.dtype(bool), ())),
            Value(TensorType(float32 if value.quant else value.dtype, value.shape)),
            bounds[value],
        )
        for value in bounds
    }
    b = Builder(evaluate, graph)
    nodes, graph.nodes = graph.nodes, []

    def disturb(value: Value) -> None:
        switch, error, (low, high) = added[value]
        # The readers are parked, as the new nodes must go on reading the value itself.
        graph.replace_uses(value, readers := Value(value.type))
        real = _real(b, value)
        noisy = b.add(ops.Add(), b.add(ops.Clip(low, high), real), error)
        real = b.add(ops.Where(), switch, noisy, real)
        stored = b.add(ops.Quantize(value.dtype, value.quant), real) if value.quant else real
        graph.replace_uses(readers, stored)

    for node in None, *nodes:
        if node:
            graph.nodes.append(node)
        for value in filter(added.__contains__, node.outputs if node else graph.inputs):
            disturb(value)
    outputs = len(imported.output_names)
    numeric = [_real(b, y) for y in graph.outputs[:outputs] if y.dtype.kind in "biuf"]
    given = [value for switch, error, _ in added.values() for value in (switch, error)]
    return with_inputs(with_outputs(imported, graph, numeric), given)


def with_inputs(imported: ImportedGraph, given: Sequence[Value]) -> ImportedGraph:
    """The same graph, taking these after its own inputs."""
    count = len(imported.input_names)
    imported.graph.inputs[count:count] = given
    names = [f"given {number}" for number in range(len(given))]
    return replace(imported, input_names=(*imported.input_names, *names))


def can_take_error(value: Value) -> bool:
    """Errors would make an index invalid, or fit a size that data decides no longer."""
    is_real = bool(value.quant) or value.dtype.kind == "f"
    return is_real and not any(map(depends_on_data, value.shape))


def _real(b: Builder, value: Value) -> Value:
    return b.add(ops.Dequantize(), value) if value.quant else value


class Harm(NamedTuple):
    """The outputs' SQNR with one error alone, and without it and all that are worse."""

    alone: float
    recovered: float | None


@dataclass
class Replay:
    """Runs a session of `with_errors` on a few samples, with any of their errors switched on."""

    session: Session
    samples: Sequence[tuple[Sample, Sequence[Array]]]
    """Each with its errors."""

    def rank(self, positions: Collection[int]) -> dict[int, Harm]:
        """Worst first.

        Taking out one error and leaving all others would rank a sound model's layers the same, but
        tells nothing of a ruined one, whose other errors suffice to keep it ruined.
        """
        alone = {n: self.sqnr({n}) for n in track(positions, "Ranking layers")}
        harms: dict[int, Harm] = {}
        left = set(positions)
        for n in sorted(positions, key=alone.__getitem__):
            left.remove(n)
            harms[n] = Harm(alone[n], self.sqnr(left) if len(harms) < MAX_RECOVERED else None)
        return harms

    def sqnr(self, switched_on: Collection[int]) -> float:
        """Of the worst output, with the errors at these positions."""
        return OutputPowers.of(self._expected, self._outputs(switched_on)).worst_sqnr()

    @cached_property
    def _expected(self) -> list[list[Array]]:
        return list(self._outputs(()))

    def _outputs(self, switched_on: Collection[int]) -> Iterator[list[Array]]:
        self.session.reset()
        for sample, errors in self.samples:
            given = (x for n, e in enumerate(errors) for x in (np.array(n in switched_on), e))
            yield sample.run(self.session, *given)
