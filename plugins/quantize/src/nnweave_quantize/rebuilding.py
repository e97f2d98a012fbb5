"""Copies a graph node by node, which is how each step of quantization changes one."""

from dataclasses import dataclass, field, replace

from nnweave import ImportedGraph
from nnweave.ir import Builder, Node, Value


@dataclass
class Rebuilder:
    """Copies one graph; subclasses override how an input, a node or an output is copied."""

    b: Builder
    _copies: dict[Value, Value] = field(default_factory=dict, init=False)

    def rebuild(self, imported: ImportedGraph) -> ImportedGraph:
        old, new = imported.graph, self.b.graph
        new.states = list(old.states)
        new.guards = dict(old.guards)
        # The model's own inputs and outputs come first, and those of its states follow.
        input_count, output_count = len(imported.input_names), len(imported.output_names)
        for value in old.inputs[:input_count]:
            self._copies[value] = self.input(value)
        for state in old.inputs[input_count:]:
            self._copies[state] = self.b.input(state.type, state.name)
        for node in old.nodes:
            with self.b.source(*node.origins):
                self._copies.update(zip(node.outputs, self.node(node), strict=True))
        outputs, states = old.outputs[:output_count], old.outputs[output_count:]
        new.set_outputs([*map(self.output, outputs), *map(self.find, states)])
        new.prune()
        return replace(imported, graph=new)

    def find(self, value: Value) -> Value:
        """The copy of a value that has been reached, or of a constant."""
        if value not in self._copies:
            self._copies[value] = Value(value.type, value.data, labels=list(value.labels))
        return self._copies[value]

    def input(self, value: Value) -> Value:
        return self.b.input(value.type, value.name)

    def output(self, value: Value) -> Value:
        return self.find(value)

    def node(self, node: Node) -> list[Value]:
        results = self.b.add_all(node.op, *map(self.find, node.inputs))
        return list(map(named_as, results, node.outputs))


def named_as(new: Value, old: Value) -> Value:
    new.labels = list(old.labels)
    return new
