"""Lists the roundings in a quantized model, and measures what each alone does to the outputs.

The float graph is compiled once with a switch for each, so that a measurement is only a run.
Unlike `sensitivity`, which replays the errors of a given file, this rounds as it runs.
"""

import heapq
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import islice, pairwise

import numpy as np

from nnweave import ImportedGraph, Session, ops
from nnweave.ir import Array, Builder, Node, TensorType, Value, bool_
from nnweave_cli.console import track
from nnweave_quantize.layers import KEEPING_SCALE, is_real, layer_output
from nnweave_quantize.rebuilding import Rebuilder
from nnweave_quantize.recipe import Recipe, multiply_adds
from nnweave_quantize.samples import Sample
from nnweave_quantize.schemes import ACTIVATIONS, Precision
from nnweave_quantize.storage import Storage
from nnweave_quantize.tally import OutputPowers
from nnweave_quantize.verdict import Judge

ELEMENT_WORK = 32
"""A pass over one element takes about as long as so many multiply-adds."""
MAX_WORK = 2e12
"""In multiply-adds, for all measurements: some twenty seconds. It sets the number of samples."""
MIN_SAMPLES = 2


@dataclass(eq=False)
class Rounding:
    place: Value | Node
    """A tensor that is stored as integers, or a layer whose weights are."""
    form: ops.Quantize | Precision
    remedy: Mapping[Node, Precision]
    """The precisions at which it is gone."""
    harm: float = 0
    """The noise that it causes, as a share of the worst output's power."""


def work(node: Node) -> float:
    elements = math.prod(dim for dim in node.outputs[0].shape if isinstance(dim, int))
    return multiply_adds(node) + ELEMENT_WORK * elements


def measure_roundings(recipe: Recipe, judge: Judge) -> list[Rounding]:
    roundings = [*_of_tensors(recipe), *_of_layers(recipe)]
    if not roundings:
        return []
    run = sum(map(work, recipe.imported.graph.nodes))
    run += sum(work(each.place) for each in roundings if isinstance(each.place, Node))
    count = max(MIN_SAMPLES, int(MAX_WORK / run / len(roundings)))
    b = Builder(recipe.model.runtime.evaluate)
    switched = _Switcher(b, recipe.storage, roundings).rebuild(recipe.imported)
    with recipe.model.start(switched) as session:
        samples = _most_sensitive(session, judge, len(roundings), count)

        def outputs(rounding: Rounding | None) -> list[list[Array]]:
            session.reset()
            switches = np.array([each is rounding for each in roundings])
            return [sample.run(session, switches) for sample in samples]

        expected = outputs(None)
        for rounding in track(roundings, "Ranking layers"):
            sqnr = OutputPowers.of(expected, outputs(rounding)).worst_sqnr()
            rounding.harm = 10 ** (-max(sqnr, -100) / 10)
    # A layer that is raised by one rung still has the error of the next.
    for lower, higher in pairwise(roundings):
        if lower.place is higher.place:
            lower.harm = max(lower.harm - higher.harm, lower.harm / 100)
    return roundings


def _most_sensitive(session: Session, judge: Judge, switches: int, count: int) -> list[Sample]:
    """A few samples often have most of the error. A stream's cannot be taken out of order."""
    if not all(sample.resets for _, sample, _ in islice(judge.cases, 1)):
        return [sample for _, sample, _ in islice(judge.cases, count)]

    def noise(case: tuple[int, Sample, list[Array]]) -> float:
        _, sample, expected = case
        powers = OutputPowers.of([expected], [sample.run(session, np.ones(switches, bool))])
        return sum(each.noise for each in powers.each.values())

    return [sample for _, sample, _ in heapq.nlargest(count, judge.cases, key=noise)]


def _of_tensors(recipe: Recipe) -> Iterator[Rounding]:
    """A tensor is rounded unless its maker and all of its readers are raised."""
    if not (plan := recipe.first_plan):
        return
    for value in filter(is_real, recipe.imported.graph.values()):
        maker = value.producer
        if maker and isinstance(maker.op, KEEPING_SCALE) and maker.inputs[0].data is None:
            continue
        if value.data is not None and any(isinstance(u.op, ops.Weighted) for u in value.users):
            continue
        layers = [n for n in (maker, *_readers(value)) if n in plan.integer and n in recipe.ladders]
        remedy = {n: recipe.ladders[n][1] for n in layers if len(recipe.ladders[n]) > 1}
        if remedy:
            dtype = min((plan.integer[n] for n in remedy), key=lambda each: each.itemsize)
            place = layer_output(maker) if maker else value
            yield Rounding(place, ops.Quantize(dtype, plan.quantization(value, dtype)), remedy)


def _readers(value: Value) -> Iterator[Node]:
    for user in value.users:
        yield user
        if isinstance(user.op, KEEPING_SCALE):
            yield from _readers(user.output)


def _of_layers(recipe: Recipe) -> Iterator[Rounding]:
    for node, ladder in recipe.ladders.items():
        for rung, above in pairwise(ladder):
            if rung not in ACTIVATIONS:
                yield Rounding(node, rung, {node: above})
            elif above == "float" and isinstance(node.op, ops.Weighted):
                yield Rounding(node, "weights", {node: above})


@dataclass
class _Switcher(Rebuilder):
    """Adds an input, after the model's own, that says which of the roundings take place."""

    storage: Storage
    roundings: Sequence[Rounding]
    _switches: Value = field(init=False)
    _numbers: dict[Value | Node, list[int]] = field(default_factory=dict, init=False)

    def rebuild(self, imported: ImportedGraph) -> ImportedGraph:
        for number, rounding in enumerate(self.roundings):
            self._numbers.setdefault(rounding.place, []).append(number)
        self._switches = self.b.input(TensorType(bool_, (len(self.roundings),)), "switches")
        rebuilt = super().rebuild(imported)
        inputs = rebuilt.graph.inputs
        inputs.insert(len(imported.input_names), inputs.pop(0))
        return replace(rebuilt, input_names=(*imported.input_names, "nnweave/switches"))

    def find(self, value: Value) -> Value:
        return self._switched(value, super().find(value))

    def node(self, node: Node) -> list[Value]:
        return [self._switched(node, y) for y in super().node(node)]

    def _switched(self, place: Value | Node, exact: Value) -> Value:
        b, result = self.b, exact
        for number in self._numbers.pop(place, ()):
            form = self.roundings[number].form
            if isinstance(form, ops.Quantize):
                rounded = b.add(ops.Dequantize(), b.add(form, exact))
            else:
                assert isinstance(place, Node)
                rounded = self.storage.layer(b, place, form, list(map(self.find, place.inputs)))
            switch = b.add(ops.Gather(0), self._switches, b.constant(np.int32(number)))
            result = b.add(ops.Where(), switch, rounded, result)
        if isinstance(place, Value):
            self._copies[place] = result
        return result
