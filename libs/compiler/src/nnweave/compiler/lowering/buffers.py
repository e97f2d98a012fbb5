"""Buffer assignment: from the outputs backwards, where to write results so that no copy follows."""

from collections.abc import Callable, Mapping

import numpy as np

from nnweave import ops
from nnweave.compiler.rules.private_ops import VIEWS
from nnweave.compiler.views import Encoding, View, fresh_view
from nnweave.ir import Dim, Graph, Node, Value

MIN_BORDERED_WIDTH = 12
"""A border breaks an image into lines, and shorter ones would waste the producer's tiles."""


class BufferAssignment:
    def __init__(
        self,
        graph: Graph,
        outputs: Mapping[Value, View],
        wanted_encodings: Callable[[Node], Mapping[Value, Encoding]],
        default_encoding: Callable[[Value], Encoding],
    ) -> None:
        self._default_encoding = default_encoding
        self.homes: dict[Value, View] = {}
        self._encodings: dict[Value, Encoding] = {}
        for value, view in outputs.items():
            self._offer(value, view)
        for node in reversed(graph.nodes):
            self._encodings |= wanted_encodings(node)
            if isinstance(node.op, (*VIEWS, ops.Pad, ops.Concat)):
                self._pass_back(node)
            elif isinstance(node.op, ops.Overwrite):
                self._offer(*self.pieces(node)[0])
            elif _updates_own_copy(node):
                self._offer(node.inputs[0], self.homes.get(node.output))

    def home(self, value: Value) -> View:
        """Where the value goes: the place that was chosen for it, or memory of its own."""
        if value not in self.homes:
            self.homes[value] = fresh_view(self.encoding(value), value.shape, value.name)
        return self.homes[value]

    def encoding(self, value: Value) -> Encoding:
        return self._encodings.get(value) or self._default_encoding(value)

    def pieces(self, node: Node) -> list[tuple[Value, View]]:
        """Where the inputs of a `Concat`, `Pad` or `Overwrite` lie within its result."""
        whole, op = self.home(node.output), node.op
        if isinstance(op, ops.Overwrite):
            _, x = node.inputs
            return [(x, whole.sliced((0,) * x.rank, x.shape, [1] * x.rank))]
        if isinstance(op, ops.Pad):
            (x,), starts = node.inputs, tuple(before for before, _ in op.pads)
            return [(x, whole.sliced(starts, x.shape, [1] * x.rank))]
        assert isinstance(op, ops.Concat)
        pieces = []
        start: Dim = 0
        for x in node.inputs:
            pieces.append((x, whole.narrowed(op.axis, start, x.shape[op.axis])))
            start += x.shape[op.axis]
        return pieces

    def _pass_back(self, node: Node) -> None:
        """Hand what is wanted of a view, border or concatenation on to its inputs."""
        op, x, y = node.op, node.inputs[0], node.output
        if y in self._encodings:
            for value in node.inputs:
                self._encodings.setdefault(value, self._encodings[y])
        if isinstance(op, ops.Concat) or (isinstance(op, ops.Pad) and _suits_border(op, x)):
            for value, view in self.pieces(node):
                self._offer(value, view)
        elif isinstance(op, ops.Reshape) and (y in self.homes or _needs_copy(node)):
            self._offer(x, self.home(y).reshaped(x.shape))
        elif isinstance(op, ops.Transpose) and y in self.homes:
            self._offer(x, self.homes[y].transposed(np.argsort(op.perm).tolist()))

    def _offer(self, value: Value, view: View | None) -> None:
        if not (view and value.producer) or value in self.homes:
            return
        if view.has_dense_rows:
            self.homes[value] = view
            self._encodings.setdefault(value, view.encoding)
        elif isinstance(op := value.op, ops.Transpose):  # it may undo the one that follows
            self._offer(value.operands[0], view.transposed(np.argsort(op.perm).tolist()))


def _updates_own_copy(node: Node) -> bool:
    """Whether it is a scatter into a tensor that nothing else reads."""
    scatters = isinstance(node.op, ops.ScatterElements | ops.ScatterND)
    return scatters and node.inputs[0].users == {node: [0]}


def _suits_border(op: ops.Pad, x: Value) -> bool:
    if x.rank < 2 or all(pads == (0, 0) for pads in op.pads[:-1]):
        return True
    return not isinstance(width := x.shape[-2], int) or width >= MIN_BORDERED_WIDTH


def _needs_copy(reshape: Node) -> bool:
    """Whether a reshape merges axes that a transpose has just brought together."""
    (x,) = reshape.inputs
    if not (x.producer and isinstance(x.op, ops.Transpose)):
        return False
    source = fresh_view(Encoding(x.dtype), x.producer.inputs[0].shape)
    return source.transposed(x.op.perm).reshaped(reshape.output.shape) is None
