"""Builds a graph, checking and folding each node as it is added.

The operators are imported where they are used, since loading a cached model needs none of them.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from typing import TYPE_CHECKING

import numpy as np

from nnweave.errors import ModelError, UnsupportedError
from nnweave.ir.dims import Dim, Expr, Shape, depends_on_data, fresh_symbol, is_fresh
from nnweave.ir.folding import Evaluator, Folder
from nnweave.ir.graph import Graph, Node, State, Value
from nnweave.ir.guards import Guard, recording, require, require_equal
from nnweave.ir.operator import Operator
from nnweave.ir.origins import Label, Origin
from nnweave.ir.paging import page_out_after
from nnweave.ir.types import Array, Quantization, TensorType, int64
from nnweave.ir.verify import check_type, infer

if TYPE_CHECKING:
    from numpy.typing import ArrayLike, DTypeLike

MAX_PINNED_ELEMENTS = 16
MAX_SIZES = 16_384
"""The most sizes in one tensor. Splits have the most, with one for each part."""
MAX_READ_SIZES = 256
"""The same if data decides them, as each part of a split then starts at a sum of all before it."""


class NeedsSpecialization(Exception):
    """The graph can be built only once these inputs' values, or the inputs' sizes, are known."""

    def __init__(self, inputs: frozenset[int] = frozenset(), sizes: bool = False) -> None:
        super().__init__(inputs, sizes)
        self.inputs, self.sizes = inputs, sizes
        self.origin: Origin | None = None
        self.condition: Dim | None = None
        """If not `None`, it would do to know whether this is 1 or 0, in place of all sizes."""


class Builder:
    """Appends nodes to a graph. Constant folding and shape arithmetic happen as it does so."""

    def __init__(
        self, evaluate: Evaluator, graph: Graph | None = None, parent: Builder | None = None
    ) -> None:
        self.evaluate = evaluate
        self.graph = graph or Graph()
        self._parent = parent
        self._root: Builder = parent._root if parent else self
        self.stretches: bool = parent.stretches if parent else False
        """Whether a size that depends on data may be 1 and broadcast, which costs a gather."""
        self.outcomes: Mapping[Dim, bool] = parent.outcomes if parent else {}
        """Which way to take the branches on these conditions of sizes."""
        self.added = 0
        """In the outermost builder: all nodes so far, with those of bodies that were given up."""
        self.origins: tuple[Origin, ...] = parent.origins if parent else ()
        self.folder: Folder = parent.folder if parent else Folder(evaluate)
        self._states: dict[str, tuple[State, Value]] = {}
        self._updates: dict[str, Value] = {}
        self._captures: dict[Value, Value] = {}
        self._locals: set[Value] = set()
        self._from_data: set[tuple[Value, bool]] = set()
        """What `try_known` has found to depend on data, with its argument `floats`."""
        self._read_from: dict[str, tuple[Builder, Value]] = parent._read_from if parent else {}
        """For each symbol that `dims` has made, the tensor that it is read from."""

    @contextmanager
    def source(self, *origins: Origin) -> Iterator[None]:
        """Attribute the block's nodes, guards and errors to these operators of the file."""
        outer, self.origins = self.origins, origins
        try:
            with self.guarding():
                yield
        except ModelError as error:
            if not origins:
                raise
            raise type(error)(f"{origins[0]}: {error}") from error
        except NeedsSpecialization as need:
            need.origin = need.origin or next(iter(origins), None)
            raise
        finally:
            self.origins = outer

    def guarding(self) -> AbstractContextManager[object]:
        """Record the block's requirements on symbolic sizes as guards of this graph."""
        return recording(self._keep_guard)

    def _keep_guard(self, guard: Guard) -> None:
        self.graph.guards.setdefault(guard, self.origins[0] if self.origins else None)

    def input(self, type_: TensorType, name: str = "") -> Value:
        with self.guarding():
            check_type(type_)
        value = Value(type_, labels=[Label(name)] if name else [])
        self.graph.inputs.append(value)
        self._locals.add(value)
        return value

    def constant(
        self, data: ArrayLike, dtype: DTypeLike | None = None, quant: Quantization | None = None
    ) -> Value:
        array = np.asarray(data, dtype)
        type_ = TensorType(array.dtype, array.shape, quant)
        check_type(type_)
        value = Value(type_, array)
        self.folder.credit(array)
        page_out_after(array)
        if self._parent:
            self._locals.add(value)
        return value

    def add(self, op: Operator, *inputs: Value) -> Value:
        """Apply an operator that has one output."""
        (output,) = self.add_all(op, *inputs)
        return output

    def add_all(self, op: Operator, *inputs: Value) -> tuple[Value, ...]:
        if self._parent:
            inputs = tuple(map(self.capture, inputs))
        with self.guarding():
            types = infer(op, [value.type for value in inputs])
        node = Node(op, inputs, types, self.origins)
        if (folded := self.fold(node)) is not None:
            node.detach()
            return folded
        self.expect(1)
        self._root.added += 1
        self.graph.nodes.append(node)
        self._locals.update(node.outputs)
        return node.outputs

    def expect(self, count: int) -> None:
        """Announce that many more nodes, so that a count past the limit is refused at once."""

    def fold(self, node: Node) -> tuple[Value, ...] | None:
        """The node's outputs as constants or sizes, if they can be known now."""
        if not (node.op.folds and node.op.pure) or node.op.binds:
            return None
        arrays = [value.data for value in node.inputs if value.data is not None]
        if len(arrays) == len(node.inputs):
            return None if node.symbols else self.folder.fold(node, arrays)
        if any(value.data is None and value.operands for value in node.inputs):
            return None  # sizes are made from attributes alone
        from nnweave.ir.dim_folding import fold_dims

        with self.guarding():
            dims = fold_dims(node, self.evaluate)
        return None if dims is None else (self.from_dims(dims, node.output.dtype),)

    def label(self, value: Value, name: str) -> Value:
        """Record that `value` is the file's tensor `name`, written by the current source."""
        value.labels.append(Label(name, self.origins[0] if self.origins else None))
        return value

    def from_dims(self, dims: Array | Shape | Dim, dtype: DTypeLike = int64) -> Value:
        """A tensor that holds these dimensions."""
        from nnweave.ir.size_operators import DimValues

        array = np.array(dims, object)
        if not any(isinstance(dim, Expr) for dim in array.flat):
            return self.constant(array.astype(int64).astype(dtype))
        return self.add(DimValues(tuple(array.flat), array.shape, np.dtype(dtype)))

    def dims(self, value: Value) -> Shape:
        """The elements of a small integer tensor as dimensions, for use in attributes.

        Where they depend on data, they are new symbols of any sign and the graph is cut here.
        """
        from nnweave.ir.dim_folding import known_dims, partly_known_dims
        from nnweave.ir.size_operators import ReadDims

        require(value.dtype.kind in "iu", f"sizes must be integers, but are {value}")
        count = value.type.size
        if isinstance(count, Expr):
            raise NeedsSpecialization(sizes=True)
        if (known := known_dims(value, MAX_SIZES)) is not None:
            return tuple(known.flat)
        most = MAX_READ_SIZES if value.data is None else MAX_SIZES
        if count > most:
            raise UnsupportedError(f"{value} must hold at most {most:,} sizes")
        limits = np.iinfo(value.dtype)
        symbols = tuple(fresh_symbol(limits.min, limits.max) for _ in range(count))
        self.add_all(ReadDims(symbols), value)
        self._read_from.update(dict.fromkeys(map(str, symbols), (self, value)))
        known_parts = zip(partly_known_dims(value), symbols, strict=True)
        return tuple(symbol if dim is None else dim for dim, symbol in known_parts)

    def try_known(self, value: Value, floats: bool = False) -> Array | None:
        """The contents of a tensor that decides the graph's form, or `None` if data decides them.

        If sizes and small inputs decide them, raises `NeedsSpecialization`. Such inputs are
        integers and booleans, or of any type with `floats`.
        """
        if value.data is not None:
            return value.data
        if (deciders := self._deciders(value, floats)) is None:
            return None
        inputs, uses_sizes = deciders
        needs_sizes = uses_sizes and not all(x.type.is_static for x in self._root.graph.inputs)
        if inputs or needs_sizes:
            raise NeedsSpecialization(inputs, needs_sizes)
        return None

    def try_decided(self, condition: Value) -> bool | None:
        """As `try_known` for a branch's condition. One of the `outcomes` is taken under a guard."""
        from nnweave.ir.conditions import condition_of_sizes

        try:
            known = self.try_known(condition)
        except NeedsSpecialization as need:
            dim = None if need.inputs else condition_of_sizes(condition, self._outer, self.evaluate)
            if isinstance(dim, int):
                return bool(dim)
            if dim is None or depends_on_data(dim):
                raise
            if (outcome := self.outcomes.get(dim)) is None:
                need.condition = dim
                raise
            with self._root.guarding():
                require_equal(dim, int(outcome), "a condition on the sizes")
            return outcome
        if known is None:
            return None
        require(known.size == 1, f"the condition must be one boolean, but is {condition}")
        return bool(known.item())

    def known(self, value: Value, subject: str, floats: bool = False) -> Array:
        """As `try_known`, for contents that the importer cannot do without, such as axes."""
        if (data := self.try_known(value, floats)) is None:
            raise UnsupportedError(f"{subject} must not depend on data, but {value} does")
        return data

    def state(
        self,
        name: str,
        initial: Array,
        quant: Quantization | None = None,
        shape: Shape | None = None,
        axis: int | None = None,
    ) -> Value:
        """The present value of a tensor that lasts between runs, declared on first use."""
        if name not in self._states:
            value = Value(TensorType(initial.dtype, shape or initial.shape, quant))
            with self.guarding():
                check_type(value.type)
            self._states[name] = State(name, initial, shape, axis), value
            self._updates[name] = value
            self._locals.add(value)
        return self._updates[name]

    def state_of(self, value: Value) -> State | None:
        """The state whose value before the run this is, if any."""
        return next((state for state, before in self._states.values() if before is value), None)

    def update_state(self, name: str, value: Value) -> None:
        state, before = self._states[name]
        complaint = f'the state "{name}" is {before.type}, but gets {value.type}'
        if state.shape is None:
            require(value.type == before.type, complaint)
        alike = value.type.with_shape(before.shape) == before.type and value.rank == before.rank
        require(alike, complaint)
        with self.guarding():
            for axis, (new, old) in enumerate(zip(value.shape, before.shape, strict=True)):
                if axis != state.axis:
                    require_equal(new, old, f'axis {axis} of the state "{name}" after a run')
        self._updates[name] = value

    def subgraph(self, name: str = "") -> Builder:
        """A builder for the body of a control-flow operator of this graph."""
        return Builder(self.evaluate, Graph(name), self)

    def capture(self, outer: Value) -> Value:
        """This graph's stand-in for a value of any enclosing graph. `add` and `finish` call it."""
        from nnweave.ir.dim_folding import known_dims

        if not self._parent or outer in self._locals:
            return outer
        if outer.data is not None:
            inner = Value(outer.type, outer.data)
        elif (dims := known_dims(outer)) is not None:
            inner = self.from_dims(dims, outer.dtype)
        else:
            inner = self._captures.setdefault(self._parent.capture(outer), Value(outer.type))
        self._locals.add(inner)
        return inner

    @property
    def captured(self) -> list[Value]:
        """The outer values that `finish` appends to this subgraph's inputs."""
        return list(self._captures)

    def finish(self, outputs: Iterable[Value]) -> Graph:
        graph = self.graph
        outputs = [self.capture(value) for value in outputs]
        graph.states = [state for state, _ in self._states.values()]
        graph.inputs += [*self._captures.values(), *(value for _, value in self._states.values())]
        graph.set_outputs([*outputs, *self._updates.values()])
        graph.prune()
        return graph

    def _deciders(self, value: Value, floats: bool) -> tuple[frozenset[int], bool] | None:
        """Which small inputs decide a value, and whether it depends on dynamic dimensions too.

        Gives `None` if it depends on other data.
        """
        inputs: set[int] = set()
        uses_sizes = False
        reached_from: dict[Value, Value | None] = {}
        pending: list[tuple[Builder, Value, Value | None]] = [(self, value, None)]
        while pending:
            scope, current, reader = pending.pop()
            if current.data is not None or current in reached_from:
                continue
            reached_from[current] = reader
            scope = scope._owner(current)
            uses_sizes |= bool(current.producer and current.producer.symbols)
            if scope is self._root and _can_pin(current, floats) and current in scope.graph.inputs:
                inputs.add(scope.graph.inputs.index(current))
                continue
            sources = None if (current, floats) in self._from_data else scope._sources(current)
            if sources is None:
                # Remembering the way here keeps a chain of such questions linear.
                step: Value | None = current
                while step:
                    self._from_data.add((step, floats))
                    step = reached_from[step]
                return None
            pending += [(owner, source, current) for owner, source in sources]
        return frozenset(inputs), uses_sizes

    def _owner(self, value: Value) -> Builder:
        """This builder or the enclosing one whose graph has the value."""
        return self._parent._owner(value) if self._parent and value not in self._locals else self

    def _outer(self, value: Value) -> Value:
        """What a captured value stands for, in the graph that computes it."""
        owner = self._owner(value)
        outer = [outer for outer, inner in owner._captures.items() if inner is value]
        return owner._outer(outer[0]) if outer else value

    def _sources(self, value: Value) -> list[tuple[Builder, Value]] | None:
        """The tensors that decide a value of this graph; `None` if more than tensors do."""
        if not (node := value.producer):
            outer = [outer for outer, inner in self._captures.items() if inner is value]
            return [(self._parent, outer[0])] if self._parent and outer else None
        fresh = [name for name in node.symbols if is_fresh(name)]
        if not node.op.pure or node.op.binds or any(name not in self._read_from for name in fresh):
            return None
        operands = [(self, operand) for operand in node.inputs]
        return operands + [self._read_from[name] for name in fresh]


def _can_pin(value: Value, floats: bool) -> bool:
    if value.producer:
        return False
    size, kinds = value.type.size, "biuf" if floats else "biu"
    return value.dtype.kind in kinds and isinstance(size, int) and size <= MAX_PINNED_ELEMENTS
