"""Values, nodes and graphs."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import field
from typing import TypeVar

from nnweave.ir.dims import Dim, Expr, Shape, symbols_of
from nnweave.ir.guards import Guard
from nnweave.ir.operator import Operator
from nnweave.ir.origins import Label, Origin
from nnweave.ir.types import Array, DType, Quantization, TensorType
from nnweave.lazy import cached_property, dataclass

_Op = TypeVar("_Op", bound=Operator)


@dataclass(eq=False, repr=False)
class Value:
    """A tensor in a graph: an input, a constant (which has `data`) or a node's output."""

    type: TensorType
    data: Array | None = None
    producer: Node | None = None
    users: dict[Node, list[int]] = field(default_factory=dict)
    """The nodes that read it, each with its places among their inputs."""
    labels: list[Label] = field(default_factory=list)
    is_output: bool = False

    @property
    def dtype(self) -> DType:
        return self.type.dtype

    @property
    def shape(self) -> Shape:
        return self.type.shape

    @property
    def rank(self) -> int:
        return self.type.rank

    @property
    def quant(self) -> Quantization | None:
        return self.type.quant

    @property
    def name(self) -> str:
        return self.labels[0].name if self.labels else ""

    @property
    def op(self) -> Operator | None:
        """The operator that produces this value."""
        return self.producer.op if self.producer else None

    @property
    def operands(self) -> tuple[Value, ...]:
        """The values that this is computed from."""
        return self.producer.inputs if self.producer else ()

    @property
    def only_user(self) -> Node | None:
        """The one node that needs this value, if nothing else does."""
        return next(iter(self.users)) if len(self.users) == 1 and not self.is_output else None

    def __repr__(self) -> str:
        return f'"{self.name}" {self.type}' if self.name else str(self.type)


class Node:
    """An operator applied to values."""

    def __init__(
        self,
        op: Operator,
        inputs: Sequence[Value],
        output_types: Iterable[TensorType],
        origins: tuple[Origin, ...] = (),
    ) -> None:
        self.op = op
        self._inputs = list(inputs)
        self.outputs = tuple([Value(type_, producer=self) for type_ in output_types])
        self.origins = origins
        for place, value in enumerate(inputs):
            value.users.setdefault(self, []).append(place)

    @cached_property
    def inputs(self) -> tuple[Value, ...]:
        """Made when asked for, so that replacing each of many inputs takes linear time."""
        return tuple(self._inputs)

    @property
    def output(self) -> Value:
        (output,) = self.outputs
        return output

    def op_as(self, kind: type[_Op]) -> _Op:
        """The operator, typed as the kind that the caller knows it to be."""
        assert isinstance(self.op, kind)
        return self.op

    @property
    def origin(self) -> Origin | None:
        """The operator of the file to name in a message."""
        return self.origins[0] if self.origins else None

    @property
    def subgraphs(self) -> list[Graph]:
        attributes = vars(self.op).values()
        if Graph not in map(type, attributes):  # every walk asks this of every node
            return []
        return [graph for graph in attributes if isinstance(graph, Graph)]

    @property
    def flops(self) -> Shape | None:
        """See `Operator.flops`."""
        return self.op.flops([x.shape for x in self.inputs], [y.shape for y in self.outputs])

    @property
    def symbols(self) -> frozenset[str]:
        """The symbols that it takes to size and run this node."""
        own = symbols_of([dim for x in self.inputs + self.outputs for dim in x.type.shape])
        return own.union(self.op.symbols, *[graph.symbols for graph in self.subgraphs])

    @property
    def is_used(self) -> bool:
        for value in self.outputs:  # noqa: SIM110, as `any` is three times slower, in the hot loop
            if value.users or value.is_output:
                return True
        return False

    def detach(self) -> None:
        """Stop being a user of the inputs."""
        for value in self.inputs:
            value.users.pop(self, None)

    def __repr__(self) -> str:
        return str(self.origin or self.op.kind)


@dataclass(frozen=True, eq=False)
class State:
    """A tensor that lasts from one run to the next."""

    name: str
    initial: Array
    shape: Shape | None = None
    """For one that the user has bound: its shape, which the scalar `initial` fills."""
    axis: int | None = None
    """The axis along which it grows, as a KV cache does."""
    next_length: Dim | None = None
    """Along that axis after a run, if `shape` is that of a buffer with room to spare."""


@dataclass(eq=False, repr=False)
class Graph:
    """Nodes in an order in which they can run.

    The last `len(states)` inputs are the states before a run, and as many last outputs are the
    states after it. A subgraph takes all outer tensors as inputs, but sees outer symbols; a node
    that mentions a symbol comes after the node that binds it.
    """

    name: str = ""
    inputs: list[Value] = field(default_factory=list)
    outputs: list[Value] = field(default_factory=list)
    nodes: list[Node] = field(default_factory=list)
    states: list[State] = field(default_factory=list)
    guards: dict[Guard, Origin | None] = field(default_factory=dict)
    _places: dict[Value, list[int]] = field(default_factory=dict, init=False)
    """Where each value stands among the outputs, from a replacement until the next `prune`."""

    def set_outputs(self, outputs: Iterable[Value]) -> None:
        outputs = list(outputs)
        for value in self.outputs:
            value.is_output = False
        self.outputs = outputs
        self._places = {}
        for value in outputs:
            value.is_output = True

    def values(self) -> list[Value]:
        """Every input, constant and result, once."""
        touched = (value for node in self.nodes for value in (*node.inputs, *node.outputs))
        return list(dict.fromkeys((*self.inputs, *touched, *self.outputs)))

    def walk(self) -> Iterator[Graph]:
        """This graph and all that it holds, outermost first."""
        yield self
        for node in self.nodes:
            for graph in node.subgraphs:
                yield from graph.walk()

    def all_nodes(self) -> Iterator[Node]:
        """Its nodes, and those of all graphs that it holds."""
        return (node for graph in self.walk() for node in graph.nodes)

    @property
    def constant_bytes(self) -> int:
        """The size of its constants, with those of all graphs that it holds."""
        values = (value for graph in self.walk() for value in graph.values())
        return sum(value.data.nbytes for value in values if value.data is not None)

    @property
    def symbols(self) -> frozenset[str]:
        edges = symbols_of(dim for value in (*self.inputs, *self.outputs) for dim in value.shape)
        guarded = (guard.symbols for guard in self.guards)
        return edges.union(*guarded, *(node.symbols for node in self.nodes))

    def replace_uses(self, old: Value, new: Value) -> None:
        """Make whatever reads `old` read `new`, which must hold the same numbers."""
        for user, places in old.users.items():
            for place in places:
                user._inputs[place] = new
            vars(user).pop("inputs", None)
            new.users.setdefault(user, []).extend(places)
        new.labels += old.labels
        old.users, old.labels = {}, []
        if old.is_output:
            self._replace_output(old, new)

    def _replace_output(self, old: Value, new: Value) -> None:
        if not self._places:
            self.outputs = list(self.outputs)  # others may hold the list as it was
            for place, value in enumerate(self.outputs):
                self._places.setdefault(value, []).append(place)
        for place in self._places.pop(old):
            self.outputs[place] = new
            self._places.setdefault(new, []).append(place)
        old.is_output, new.is_output = False, True

    def prune(self) -> None:
        """Drop the nodes that no output depends on."""
        self._places = {}
        unsettled = {*symbols_of(dim for node in self.nodes for dim in node.op.binds)}
        needed = _NeededSymbols(self.guards if unsettled else ())
        needed.add(symbols_of(dim for value in self.outputs for dim in value.shape))
        kept = []
        for node in reversed(self.nodes):
            binds = symbols_of(node.op.binds) if node.op.binds else ()
            if node.is_used or not needed.names.isdisjoint(binds):
                kept.append(node)
                if not unsettled <= needed.names:
                    needed.add(node.symbols)
            else:
                node.detach()
            unsettled.difference_update(binds)
        self.nodes = kept[::-1]

    def extract(self, nodes: Sequence[Node]) -> tuple[Graph, list[Value], list[Value]]:
        """Copy `nodes` into a graph of their own, with the constants they use.

        Also returns the values of this graph that stand for the copy's inputs and outputs.
        """
        inside = set(nodes)
        read = dict.fromkeys(value for node in nodes for value in node.inputs)
        inputs = [value for value in read if value.data is None and value.producer not in inside]
        written = (value for node in nodes for value in node.outputs)
        outputs = [v for v in written if v.is_output or not inside.issuperset(v.users)]
        return Graph(self.name, inputs, outputs, list(nodes)).copy(), inputs, outputs

    def copy(self) -> Graph:
        """New nodes and values. The constants' data and the nodes' subgraphs are shared."""
        graph = Graph(self.name, states=list(self.states), guards=dict(self.guards))
        copies: dict[Value, Value] = {}

        def find(value: Value) -> Value:
            if value not in copies:
                copies[value] = Value(value.type, value.data, labels=list(value.labels))
            return copies[value]

        graph.inputs = list(map(find, self.inputs))
        for node in self.nodes:
            types = (value.type for value in node.outputs)
            graph.nodes.append(Node(node.op, list(map(find, node.inputs)), types, node.origins))
            for value, copied in zip(node.outputs, graph.nodes[-1].outputs, strict=True):
                copied.labels = list(value.labels)
                copies[value] = copied
        graph.set_outputs(map(find, self.outputs))
        return graph

    def __repr__(self) -> str:
        return f"<graph {self.name!r} of {len(self.nodes)} nodes>"

    def __str__(self) -> str:
        numbers = {value: n for n, value in enumerate(v for v in self.values() if v.data is None)}

        def use(value: Value) -> str:
            if value.data is None:
                return f"%{numbers[value]}"
            return f"{value.data.item()!r}" if value.data.size == 1 else f"const {value.type}"

        def define(values: Iterable[Value]) -> str:
            return ", ".join(f"{use(value)}: {value.type}" for value in values)

        lines = [f"graph({define(self.inputs)})"]
        for node in self.nodes:
            lines.append(f"  {define(node.outputs)} = {node.op} {', '.join(map(use, node.inputs))}")
            lines += [f"    {line}" for graph in node.subgraphs for line in str(graph).splitlines()]
        return "\n".join([*lines, f"  return {', '.join(map(use, self.outputs))}"])


class _NeededSymbols:
    """The symbols whose binders must stay.

    Where a guard ties two sizes and one of them is needed, so is the other, to check the guard.
    """

    def __init__(self, guards: Iterable[Guard]) -> None:
        self.names: set[str] = set()
        self._ties: dict[str, list[set[str]]] = {}
        for guard in guards:
            if guard.exact and isinstance(guard.left, Expr) and isinstance(guard.right, Expr):
                for name in (tied := set(guard.symbols)):
                    self._ties.setdefault(name, []).append(tied)

    def add(self, names: Iterable[str]) -> None:
        pending = list(names)
        for name in pending:
            self.names.add(name)
            for tied in self._ties.pop(name, ()):
                pending += tied
                tied.clear()
