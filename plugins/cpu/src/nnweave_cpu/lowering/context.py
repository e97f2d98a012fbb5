"""The state of lowering one graph: where its values lie, and the steps so far."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from nnweave import ops
from nnweave.compiler import (
    FIRST_COUNTER,
    Access,
    Encoding,
    Launch,
    LaunchLoop,
    View,
    dense_strides,
    fresh_view,
)
from nnweave.compiler.kernels import FusedExpression, Kernel, Signature
from nnweave.compiler.lowering import Assets
from nnweave.ir import Array, Graph, Node, Value
from nnweave_cpu.isa import Target
from nnweave_cpu.kernels.guarded import Guarded
from nnweave_cpu.lowering.buffers import BufferAssignment
from nnweave_cpu.lowering.estimates import Estimate
from nnweave_cpu.lowering.expressions import ExpressionBuilder
from nnweave_cpu.lowering.fusion import VIEWS, Group
from nnweave_cpu.lowering.maps import lower_expression


@dataclass(eq=False)
class Context:
    """The body of a loop or a branch gets a copy, with other edges and steps of its own."""

    graph: Graph
    inputs: Sequence[View]
    outputs: Sequence[View]
    target: Target
    estimate: Estimate
    assets: Assets
    counter: int = FIRST_COUNTER
    """The first loop counter that is free."""
    conditions: tuple[tuple[Access, bool], ...] = ()
    """What the flags of the enclosing branches must be for a kernel to run."""
    steps: list[Launch | LaunchLoop] = field(init=False, default_factory=list)
    nodes: Sequence[Node] = field(init=False, default=())
    """Those being lowered, to which launches are attributed."""

    def __post_init__(self) -> None:
        self.views = dict(zip(self.graph.inputs, self.inputs, strict=True))
        homes = dict(zip(self.graph.outputs, self.outputs, strict=True))
        self.buffers = BufferAssignment(self.graph, homes, self.target.isa, self.estimate)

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
        builder = ExpressionBuilder(group.head.output.shape, self.view_of)
        builder.take_result(group.head.output, result)
        if saturate:
            builder.saturate(group.head.output)
        return self._finish(builder, group.nodes[1:], group)

    def expression(self, group: Group) -> FusedExpression:
        """All of a group whose head is element-wise too."""
        builder = ExpressionBuilder(group.head.output.shape, self.view_of)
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
        signature = Signature(Guarded(kernel, self.conditions) if self.conditions else kernel)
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
            expression = builder.finish()
            self.launch(lower_expression(target.shape, expression, self.target.isa, self.estimate))
