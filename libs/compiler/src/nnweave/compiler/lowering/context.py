"""Lowering a graph: the steps that all backends share, and the methods that each supplies."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import field, replace
from typing import Any

from nnweave import ops
from nnweave.backend import IWeightStore
from nnweave.compiler.calls import FIRST_COUNTER, FIRST_TENSOR
from nnweave.compiler.kernels.expression import FusedExpression
from nnweave.compiler.kernels.guarded import Guarded
from nnweave.compiler.kernels.kernel import Kernel, KernelSignature
from nnweave.compiler.lowering.assets import Assets
from nnweave.compiler.lowering.buffers import BufferAssignment
from nnweave.compiler.lowering.estimates import Estimate, typical_sizes
from nnweave.compiler.lowering.expressions import ExpressionBuilder
from nnweave.compiler.lowering.fusion import Group, fuse
from nnweave.compiler.lowering.registration import Operators
from nnweave.compiler.program import Launch, LaunchList, LaunchLoop
from nnweave.compiler.rules.private_ops import VIEWS
from nnweave.compiler.views import Access, Buffer, Encoding, View, dense_strides, fresh_view
from nnweave.ir import Array, Evaluator, Graph, Node, Shape, Value, apply_rules
from nnweave.lazy import cached_property, dataclass


@dataclass(eq=False, kw_only=True)
class Context(ABC):
    """The state of lowering one graph: where its values lie, and its launches so far.

    A backend subclasses it. The body of a loop or a branch gets a copy, made by `replace`.
    """

    operators: Operators[Any]
    graph: Graph
    inputs: Sequence[View]
    outputs: Sequence[View]
    estimate: Estimate
    assets: Assets
    max_fused_nodes: int = 64
    """The most nodes in one kernel. Each may add to its parameters."""
    clamps_integers: bool = False
    """Whether to requantize with fewer float steps, for cores that compare floats slowly."""
    counter: int = FIRST_COUNTER
    """The first loop counter that is free."""
    conditions: tuple[tuple[Access, bool], ...] = ()
    """What the flags of the enclosing branches must be for a kernel to run."""
    steps: list[Launch | LaunchLoop] = field(init=False, default_factory=list)
    nodes: Sequence[Node] = field(init=False, default=())
    """The nodes being lowered, to which launches are attributed."""

    @abstractmethod
    def expression_kernel(self, space: Shape, expression: FusedExpression) -> Kernel:
        """A kernel that runs the expression at each position. It also does all copies and fills."""

    def wanted_encodings(self, node: Node) -> Mapping[Value, Encoding]:
        """The encodings in which a node's kernel reads its inputs fastest."""
        return {}

    def default_encoding(self, value: Value) -> Encoding:
        """The encoding of an intermediate tensor for which no reader wants a particular one."""
        return Encoding.of(value.type)

    def launch_groups(self, groups: Sequence[Group]) -> None:
        """Lower each group in turn. A backend may instead join several into one kernel."""
        for group in groups:
            self.nodes = group.nodes
            if all(value.type.size == 0 for value in group.head.outputs):
                for value in group.results:
                    self.destination(value)
            elif kernel := self.operators.lower(self, group):
                self.launch(kernel)

    def lower_graph(self) -> None:
        """Add the launches of a graph that the rules have rewritten."""
        self.launch_groups(fuse(self.graph, self.operators.fusion_of, self.max_fused_nodes))
        for value, view in zip(self.graph.outputs, self.outputs, strict=True):
            self.nodes = [value.producer] if value.producer else []
            self.copy(value, self.view_of(value), view)

    @cached_property
    def views(self) -> dict[Value, View]:
        """Where the values that have been computed lie."""
        return dict(zip(self.graph.inputs, self.inputs, strict=True))

    @cached_property
    def buffers(self) -> BufferAssignment:
        """Made on first use, which must be after the rewrites."""
        homes = dict(zip(self.graph.outputs, self.outputs, strict=True))
        return BufferAssignment(self.graph, homes, self.wanted_encodings, self.default_encoding)

    def view_of(self, value: Value) -> View:
        """Where a value lies. A view is derived, and copied if need be, when first asked for."""
        chain = [value]
        while chain[-1] not in self.views and (node := chain[-1].producer):
            assert isinstance(node.op, VIEWS), f"{node} has not run yet"
            chain.append(node.inputs[0])
        if (root := chain.pop()) not in self.views:
            assert root.data is not None
            self.views[root] = replace(self.constant(root.data), encoding=Encoding.of(root.type))
        for derived in reversed(chain):
            assert derived.producer
            view, home = self._derive(derived.producer), self.buffers.homes.get(derived)
            self.views[derived] = self.copy(derived, view, home) if home else view
        return self.views[value]

    def destination(self, value: Value) -> View:
        """Where a kernel is to write this value."""
        self.views[value] = self.buffers.home(value)
        return self.views[value]

    def constant(self, array: Array) -> View:
        return View.dense(self.assets.add_constant(array), Encoding(array.dtype), array.shape)

    def epilogue(self, group: Group, result: Encoding, saturate: bool = False) -> FusedExpression:
        """The rest of a group, for a kernel that computes its head in this encoding."""
        builder = ExpressionBuilder(group.head.output.shape, self.view_of, self.clamps_integers)
        builder.take_result(group.head.output, result)
        if saturate:
            builder.saturate(group.head.output)
        return self._finish(builder, group.nodes[1:], group)

    def expression(self, group: Group) -> FusedExpression:
        """All of a group whose head is element-wise too."""
        builder = ExpressionBuilder(group.head.output.shape, self.view_of, self.clamps_integers)
        return self._finish(builder, group.nodes, group)

    def copy(self, value: Value, source: View, target: View) -> View:
        """Copy one view of `value` to another, unless they are the same, and return the target."""
        if not source.same_place(target):
            builder = ExpressionBuilder(target.shape, self.view_of)
            builder.take_view(value, source)
            self._write(builder, value, target)
        return target

    def dense_copy(self, value: Value, view: View, encoding: Encoding) -> View:
        return self.copy(value, view, fresh_view(encoding, view.shape))

    def fill(self, value: Value, target: View, stored: float) -> None:
        """Set a part of `value` to one number."""
        builder = ExpressionBuilder(target.shape, self.view_of)
        builder.take_constant(value, stored)
        self._write(builder, value, target)

    def launch(self, kernel: Kernel) -> None:
        signature = KernelSignature(Guarded(kernel, self.conditions) if self.conditions else kernel)
        self.assets.kernels.setdefault(signature.symbol, signature)
        origins = dict.fromkeys(origin for node in self.nodes for origin in node.origins)
        launch = Launch(
            kernel=signature.symbol,
            name=kernel.name,
            parameters=signature.parameters,
            origins=tuple(origins),
            items=kernel.items,
            cycles=kernel.cycles,
            flops=kernel.flops,
            local_bytes=kernel.local_bytes,
        )
        self.steps.append(launch)

    def _derive(self, node: Node) -> View:
        (x,), op = node.inputs, node.op
        view, shape = self.views[x], node.output.shape
        match op:
            case ops.Transpose():
                return view.transposed(op.perm)
            case ops.Slice():
                return view.sliced(op.starts, op.sizes, op.steps)
            case ops.Broadcast():
                return view.broadcast(shape)
        if reshaped := view.reshaped(shape):
            return reshaped
        dense = self.dense_copy(x, view, self.buffers.encoding(node.output))
        return replace(dense, shape=shape, strides=dense_strides(shape))

    def _finish(
        self, builder: ExpressionBuilder, nodes: Sequence[Node], group: Group
    ) -> FusedExpression:
        for node in nodes:
            builder.compute(node)
        for value in group.results:
            builder.save(value, self.destination(value))
        return builder.finish()

    def _write(self, builder: ExpressionBuilder, value: Value, target: View) -> None:
        if 0 not in target.shape:
            builder.save(value, target)
            self.launch(self.expression_kernel(target.shape, builder.finish()))


def lower_partition(
    graph: Graph,
    evaluate: Evaluator,
    make_context: Callable[..., Context],
    store: IWeightStore | None = None,
) -> tuple[LaunchList, dict[str, KernelSignature]]:
    """The launches for `graph`, and their kernels by symbol. It rewrites `graph` in place.

    The backend must have accepted all its nodes. `make_context` is the backend's `Context` class,
    with `operators` and the fields of its own already bound. With a `store`, large constants go
    there as they are packed, and the launch list has them as `weights`.
    """
    _unshare_bodies(graph)
    edges, inputs = [*graph.inputs, *graph.outputs], len(graph.inputs)
    views = [
        View.dense(Buffer(region, value.type.nbytes), Encoding.of(value.type), value.shape)
        for region, value in enumerate(edges, FIRST_TENSOR)
    ]
    for at, value in enumerate(graph.outputs, inputs):
        if isinstance(value.op, ops.Overwrite):
            views[at] = views[graph.inputs.index(value.operands[0])]
    estimate, assets = typical_sizes(graph), Assets(store)
    c = make_context(
        graph=graph, inputs=views[:inputs], outputs=views[inputs:], estimate=estimate, assets=assets
    )
    apply_rules(graph, c.operators.rules(c), evaluate)
    c.lower_graph()
    types = [value.type for value in edges]
    program = LaunchList(
        c.steps, types[:inputs], types[inputs:], assets.constants(), assets.weights, assets.tables
    )
    return program, assets.kernels


def _unshare_bodies(graph: Graph) -> None:
    """The core keeps the graphs inside operators, so only copies may be rewritten."""
    for inner in graph.walk():
        for node in inner.nodes:
            held = node.op.attributes.items()
            if bodies := {name: body.copy() for name, body in held if isinstance(body, Graph)}:
                node.op = replace(node.op, **bodies)
