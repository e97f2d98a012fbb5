"""A graph of the IR as a model."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from nnweave.errors import InputError, ModelError
from nnweave.hints import unknown
from nnweave.ir import Array, Builder, Dim, Expr, Graph, Origin, TensorType, Value
from nnweave.ir.dims import substitute
from nnweave.ir.guards import require_at_least, require_equal
from nnweave.model import IModel, TensorSpec


def spec_of(name: str, value: Value) -> TensorSpec:
    shape = tuple(dim if isinstance(dim, int) else str(dim) for dim in value.shape)
    return TensorSpec(name, value.dtype, shape, value.quant)


class GraphModel(IModel):
    """Lets a session run a graph that was built by hand or taken from another model.

    The graph is left as it is. Nodes without an origin get one from their position.
    """

    def __init__(
        self,
        graph: Graph,
        input_names: Sequence[str] | None = None,
        output_names: Sequence[str] | None = None,
    ) -> None:
        self._graph = graph
        self.inputs = _specs(graph.inputs, len(graph.states), input_names, "input")
        self.outputs = _specs(graph.outputs, len(graph.states), output_names, "output")

    def build(self, b: Builder, inputs: Sequence[Value]) -> Mapping[str, Value]:
        graph, count = self._graph, len(self.outputs)
        before = zip(graph.states, graph.inputs[len(inputs) :], strict=True)
        states = [b.state(state.name, state.initial, value.quant) for state, value in before]
        results = _Replay(graph, inputs).copy(b, graph, [*inputs, *states], number=0)
        for state, value in zip(graph.states, results[count:], strict=True):
            b.update_state(state.name, value)
        return {spec.name: value for spec, value in zip(self.outputs, results, strict=False)}


def _specs(
    values: Sequence[Value], states: int, names: Sequence[str] | None, kind: str
) -> list[TensorSpec]:
    values = values[: len(values) - states]
    if names is None:
        names = [value.name or f"{kind}{position}" for position, value in enumerate(values)]
        if len(set(names)) < len(names):
            names = [f"{kind}{position}" for position in range(len(values))]
    return [spec_of(name, value) for name, value in zip(names, values, strict=True)]


class _Replay:
    """Adds a graph's nodes again, with the new inputs' sizes in place of the old symbols."""

    def __init__(self, graph: Graph, inputs: Sequence[Value]) -> None:
        self._dims: dict[str, Dim] = {}
        self._subgraphs = 0
        for old, new in zip(graph.inputs, inputs, strict=False):
            if old.rank != new.rank:
                raise ModelError(f"the input {old} cannot be {new.type}")
            for before, after in zip(old.shape, new.shape, strict=True):
                if isinstance(before, Expr) and before.name:
                    self._dims.setdefault(before.name, after)

    def copy(self, b: Builder, graph: Graph, inputs: Sequence[Value], number: int) -> list[Value]:
        """`number` is the subgraph's, for the origins of nodes that have none."""
        copies = dict(zip(graph.inputs, inputs, strict=True))

        def find(value: Value) -> Value:
            return copies.get(value) or Value(value.type, value.data)

        for position, node in enumerate(graph.nodes):
            origins = node.origins or (Origin(position, node.op.kind, subgraph=number),)
            with b.source(*origins):
                attributes = node.op.attributes.items()
                op = replace(node.op, **{name: self._attribute(b, old) for name, old in attributes})
                results = b.add_all(op, *map(find, node.inputs))
                for old, new in zip(node.outputs, results, strict=True):
                    copies[old] = new
                    for label in old.labels:
                        b.label(new, label.name)
        for guard, origin in graph.guards.items():
            origins = (origin,) if origin else ()
            with b.source(*origins):
                demand = require_equal if guard.exact else require_at_least
                left, right, shapes = self._attribute(b, (guard.left, guard.right, guard.shapes))
                demand(left, right, guard.subject, *shapes)
        return [find(value) for value in graph.outputs]

    def _attribute(self, b: Builder, attribute: Any) -> Any:
        match attribute:
            case Expr():
                return substitute(attribute, self._dims)
            case TensorType():
                return attribute.with_shape(self._attribute(b, attribute.shape))
            case tuple():
                return tuple(self._attribute(b, item) for item in attribute)
            case Graph():
                self._subgraphs += 1
                body = b.subgraph(attribute.name)
                inputs = [body.input(self._attribute(b, value.type)) for value in attribute.inputs]
                return body.finish(self.copy(body, attribute, inputs, self._subgraphs))
        return attribute


class WithConstants(IModel):
    """A model without the inputs whose values are given. `fit` makes an array of each value."""

    def __init__(
        self, model: IModel, constants: Mapping[str, Any], fit: Callable[[Any, TensorSpec], Array]
    ) -> None:
        specs = {spec.name: spec for spec in model.inputs}
        if strangers := [name for name in constants if name not in specs]:
            raise InputError(unknown("input", strangers[0], specs))
        self._model = model
        self._arrays = {name: fit(given, specs[name]) for name, given in constants.items()}
        self.inputs = [spec for spec in model.inputs if spec.name not in constants]
        self.outputs = model.outputs

    def build(self, b: Builder, inputs: Sequence[Value]) -> Mapping[str, Value]:
        given, arrays = iter(inputs), self._arrays
        values = [
            b.constant(arrays[x.name], quant=x.quantization) if x.name in arrays else next(given)
            for x in self._model.inputs
        ]
        return self._model.build(b, values)
