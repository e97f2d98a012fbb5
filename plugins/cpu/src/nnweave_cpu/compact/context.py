"""Lowering for size: where tensors lie, and in what order their rows are computed."""

from collections.abc import Mapping, Sequence
from dataclasses import field, replace

import numpy as np

from nnweave import ops
from nnweave.compiler import (
    ARENA,
    FIRST_COUNTER,
    Access,
    Address,
    Buffer,
    Encoding,
    LaunchLoop,
    View,
    merge_axes,
)
from nnweave.compiler.kernels import FusedExpression, Kernel
from nnweave.compiler.lowering import Band, Context, Group, Reach, plan_bands, spent_operand
from nnweave.compiler.rules import SumPool2D
from nnweave.ir import Array, Node, Shape, Value, maximum
from nnweave.lazy import dataclass
from nnweave_cpu.compact.rows import Axis, CompactMap, Stage, fixed
from nnweave_cpu.lowering.context import CpuContext


def axes_of(node: Node) -> tuple[Axis, Axis]:
    """How the window of a convolution or a pool moves down and across."""
    x, op = node.inputs[0], node.op_as(ops.Windowed)
    window = (
        op.window
        if isinstance(op, ops.MaxPool2D | SumPool2D)
        else node.inputs[1].type.static_shape[1:3]
    )
    down, across = (
        Axis(fixed(x.shape[1 + a]), window[a], op.strides[a], op.dilations[a], fixed(op.pads[a][0]))
        for a in (0, 1)
    )
    return down, across


def _reach(group: Group) -> Reach | None:
    node = group.head
    is_convolution = isinstance(node.op, ops.Conv2D) and node.inputs[1].data is not None
    if not (is_convolution or isinstance(node.op, ops.MaxPool2D | SumPool2D)):
        return None
    if node.output.shape[0] != 1 or 0 in (*node.output.shape, *node.inputs[0].shape):
        return None
    down, _ = axes_of(node)
    return Reach(down.span, down.stride, down.pad)


@dataclass(eq=False, kw_only=True)
class CompactContext(CpuContext):
    rings: dict[Buffer, int] = field(default_factory=dict)
    """The buffers that hold only so many rows of their image."""

    def constant(self, array: Array) -> View:
        """Equal constants are stored once, such as an unrolled recurrent layer's weights."""
        key = array.dtype, array.shape, array.tobytes()
        if key not in self.assets.packed:
            self.assets.packed[key] = super().constant(array)
        view: View = self.assets.packed[key]
        return view

    def ring_of(self, access: Access) -> int:
        assert isinstance(access.address, Address)
        return self.rings.get(access.address.buffer, 0)

    def expression_kernel(self, space: Shape, expression: FusedExpression) -> Kernel:
        space, strides = merge_axes(space, expression.strides, keep_one=True)
        is_dense = all(tensor[-1] in (0, 1) for tensor in strides)
        lanes = self.target.isa.lanes if is_dense else 1
        chunk = maximum(space[max(len(space) - 2, 0)], 1)
        return CompactMap(space, expression.with_strides(strides), lanes, chunk)

    def wanted_encodings(self, node: Node) -> Mapping[Value, Encoding]:
        return {}

    def default_encoding(self, value: Value) -> Encoding:
        return Encoding.of(value.type)

    def launch_groups(self, groups: Sequence[Group]) -> None:
        placed, start = set(self.buffers.homes), 0
        reach = _reach if self.counter == FIRST_COUNTER else lambda _: None
        for band in plan_bands(groups, reach, placed):
            if len(band.groups) > 1:
                self._launch_band(band)
            else:
                self._reuse_operand(groups[start], groups[:start], placed)
                Context.launch_groups(self, band.groups)
            start += len(band.groups)

    def _reuse_operand(self, group: Group, earlier: Sequence[Group], placed: set[Value]) -> None:
        if x := spent_operand(group, earlier, placed):
            (y,), view = group.results, self.view_of(x)
            if view == self.buffers.homes.get(x) and view.has_dense_rows:
                self.buffers.homes[y] = replace(view, encoding=Encoding.of(y.type))

    def _launch_band(self, band: Band) -> None:
        for value, rows in band.rings.items():
            buffer = Buffer(ARENA, value.type.nbytes // value.shape[1] * rows, name=value.name)
            self.buffers.homes[value] = View.dense(buffer, Encoding.of(value.type), value.shape)
            self.rings[buffer] = rows
        kernels = []
        for group in band.groups:  # any copies that they need come before the loop
            self.nodes = group.nodes
            kernels.append(self.operators.lower(self, group))
        progress = self.constant(band.progress.astype(np.min_scalar_type(band.progress.max())))
        first = len(self.steps)
        for number, (group, kernel) in enumerate(zip(band.groups, kernels, strict=True)):
            assert kernel
            self.nodes, column = group.nodes, progress.narrowed(1, number, 1)
            turn = column.row_by_counter(self.counter).access.with_strides(column.strides)
            self.launch(Stage(kernel, turn))
        self.steps[first:] = [LaunchLoop(len(band.progress) - 1, self.counter, self.steps[first:])]
