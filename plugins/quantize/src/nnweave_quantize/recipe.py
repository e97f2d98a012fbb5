"""The precisions that each layer may have, and the model that a choice among them gives."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal, TypeAlias

import numpy as np

from nnweave import ImportedGraph, ops
from nnweave.ir import Builder, DType, Graph, Node, Value, int16
from nnweave_quantize.equalization import mark_rescaled
from nnweave_quantize.layers import is_layer, is_real
from nnweave_quantize.models import Model, set_elsewhere
from nnweave_quantize.plan import QuantizationPlan
from nnweave_quantize.schemes import ACTIVATIONS, Precision, SchemeName
from nnweave_quantize.statistics import Range
from nnweave_quantize.storage import Storage, can_store
from nnweave_quantize.targets.embedded import EmbeddedForm
from nnweave_quantize.transform import FullQuantizer, WeightQuantizer

Fallback: TypeAlias = Literal["float", "int16", "none"]
Choice: TypeAlias = Mapping[Node, Precision]
"""The layers that are raised above their first precision."""

CHOSEN = "chosen"
SENSITIVE = "rounding there costs too much accuracy"
BETWEEN_NORMS = "it lies between float norms, where rounding each row by itself is more exact"
_WITH_FLOAT_ACTIVATIONS: dict[Precision, tuple[Precision, ...]] = {
    "int4": ("int4", "dynamic", "weights", "float"),
    "dynamic": ("dynamic", "weights", "float"),
    "weights": ("weights", "float"),
    "float16": ("float16", "float"),
}


@dataclass
class Recipe:
    """All that is settled before the search. `imported` is the float graph."""

    model: Model
    imported: ImportedGraph
    scheme: SchemeName
    fallback: Fallback
    integer_io: bool
    kept: Collection[Node]
    """In float, by the user's choice."""
    wide: Collection[Node]
    """In int16, by the user's choice."""
    ranges: Mapping[DType, Mapping[str, Range]]
    storage: Storage
    rescaled: Collection[str] = ()
    """The tensors that no longer hold the numbers of their namesakes in the model."""
    form: EmbeddedForm | None = None
    """What an embedded target demands, if it is for one."""

    def __post_init__(self) -> None:
        graph = self.imported.graph
        self._between_norms: set[Node] = set()
        if self.scheme == "int8" and self.fallback == "float" and not self.integer_io:
            self._between_norms = {*_between_norms(graph, self.plan({}).integer)} - {*self.wide}
        self.first_plan = self.plan({}) if self.scheme in ACTIVATIONS else None
        self.ladders = {node: self._ladder(node) for node in graph.nodes if self._has_choice(node)}
        """Each layer's precisions, from the first to the highest."""

    def precisions(self, raised: Choice) -> dict[Node, Precision]:
        return {node: raised.get(node, ladder[0]) for node, ladder in self.ladders.items()}

    def reasons(self, raised: Choice) -> dict[Node, str]:
        """Why layers have float activations, or float weights if the scheme has no others."""
        if self.scheme in ACTIVATIONS:
            reasons = self.plan(raised).reasons.items()
            return {n: why for n, why in reasons if not (self.form and self.form.is_in_lstm(n))}
        floats = [node for node, each in self.precisions(raised).items() if each == "float"]
        return {
            n: CHOSEN if n in self.kept else SENSITIVE
            for n in floats
            if n in self.kept or n in raised
        }

    def plan(self, raised: Choice) -> QuantizationPlan:
        graph, dtype = self.imported.graph, ACTIVATIONS[self.scheme]

        def dtypes(node: Node) -> Sequence[DType]:
            is_wide = node in self.wide or raised.get(node) == "int16"
            # What only moves numbers may do so in whichever type they come.
            may_widen = self.fallback == "int16" or (int16 in self.ranges and not is_layer(node))
            wanted = [int16] if is_wide else [dtype, int16] if may_widen else [dtype]
            allowed = self.form.dtypes(node) if self.form else wanted
            return [each for each in wanted if each in allowed] or allowed

        kept = dict.fromkeys(self._between_norms, BETWEEN_NORMS)
        kept |= {
            node: SENSITIVE
            for node, each in raised.items()
            if each not in ACTIVATIONS and node not in kept
        }
        kept |= dict.fromkeys(self.kept, CHOSEN)
        inputs = {*self._integer_edges()} & {*graph.inputs}
        unseen = set_elsewhere(graph, self.model.others)
        return QuantizationPlan(
            graph, dtype, self.ranges, dtypes, kept, inputs, unseen, not self.form
        )

    def build(self, raised: Choice) -> ImportedGraph:
        b = Builder(self.model.runtime.evaluate)
        precisions = self.precisions(raised).items()
        stored = {node: each for node, each in precisions if each in _WITH_FLOAT_ACTIVATIONS}
        if self.scheme not in ACTIVATIONS:
            return WeightQuantizer(b, self.storage, stored).rebuild(self.imported)
        quantizer = FullQuantizer(b, self.storage, stored, self.plan(raised), self._integer_edges())
        built = quantizer.rebuild(self.imported)
        mark_rescaled(built.graph, self.rescaled)
        return self.form.finish(built) if self.form else built

    def _integer_edges(self) -> list[Value]:
        """A target gives states their types later."""
        graph, imported = self.imported.graph, self.imported
        edges = (
            graph.inputs[: len(imported.input_names)] + graph.outputs[: len(imported.output_names)]
        )
        states = self.form.state_edges(graph) if self.form else ()
        return [edge for edge in edges if self.integer_io and edge not in states]

    def _has_choice(self, node: Node) -> bool:
        if self.first_plan is None:
            return can_store(node, "weights")
        is_integer = node in self.first_plan.integer
        return is_layer(node) and (is_integer or node in self.first_plan.reasons)

    def _ladder(self, node: Node) -> Sequence[Precision]:
        def from_(first: Precision) -> list[Precision]:
            return [each for each in _WITH_FLOAT_ACTIVATIONS[first] if can_store(node, each)]

        if node in self.kept:
            return ["float"]
        if self.form and self.form.is_in_lstm(node):
            return ["int8"]
        if self.first_plan is None:
            ladder = from_(self.scheme)
        elif (dtype := self.first_plan.integer.get(node)) is None:
            by_row = node in self._between_norms and isinstance(node.op, ops.FullyConnected)
            ladder = from_("dynamic" if by_row else "weights")
        else:
            ladder = [next(name for name, each in ACTIVATIONS.items() if each == dtype)]
            if self.fallback == "float":
                ladder += from_("weights")
            elif dtype != int16 and (not self.form or int16 in self.form.dtypes(node)):
                ladder.append("int16")
        return ladder[:1] if self.fallback == "none" else ladder


def _between_norms(graph: Graph, integer: Collection[Node]) -> Iterator[Node]:
    """The stretches of matrix products that border on a float norm, as a transformer's all do.

    They are converted from float and back in any case, and their outliers differ by token.
    """
    unvisited = set(integer)
    for start in graph.nodes:
        if start not in unvisited:
            continue
        unvisited.remove(start)
        stretch, has_norm = [start], False
        for node in stretch:
            before = [x.producer for x in node.inputs if x.producer and is_real(x)]
            for neighbour in (*before, *node.output.users):
                has_norm |= isinstance(neighbour.op, ops.Normalize) and neighbour not in integer
                if neighbour in unvisited:
                    unvisited.remove(neighbour)
                    stretch.append(neighbour)
        convolving = sum(multiply_adds(n) for n in stretch if isinstance(n.op, ops.Convolution))
        if has_norm and 2 * convolving <= sum(map(multiply_adds, stretch)):
            yield from stretch


def multiply_adds(node: Node) -> float:
    """With 1 for each size that is free."""
    flops = node.flops if isinstance(node.op, ops.Linear) else None
    return (
        float(np.prod([dim for dim in flops if isinstance(dim, int)], dtype=float)) / 2
        if flops
        else 0
    )
