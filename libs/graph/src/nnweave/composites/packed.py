"""Products and look-ups that read weights as their file stores them.

Weights and reader are one node, so that no partition comes between them, and each backend accepts
or declines the two together.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace

from nnweave import ops
from nnweave.composites.weights import PackedWeights, Widen
from nnweave.ir import (
    Builder,
    Composite,
    Evaluator,
    Graph,
    Node,
    Operator,
    Shape,
    TensorType,
    Value,
    apply_rules,
    operator,
    rewrite,
)
from nnweave.ir.dims import nominal_size
from nnweave.ir.guards import require
from nnweave.ir.types import float32
from nnweave.ir.verify import infer
from nnweave.limits import Limits

MIN_WIDENED, MIN_WIDENED_SIDE = 1 << 16, 32
"""A matrix that only needs widening is widened at once if it is smaller or thinner."""


@operator
class PackedFullyConnected(Composite):
    """`FullyConnected` of float32 `x` and a bias, with the `weights` of the remaining inputs.

    They are `[channels, depth]`, or `[depth, channels]` if `transposed`.
    """

    weights: PackedWeights
    transposed: bool = False

    def infer(self, x: TensorType, bias: TensorType, *stored: TensorType) -> TensorType:
        (w,) = infer(self.weights, stored)
        require(x.dtype == float32, f"the input must be float32, but is {x}")
        require(not (self.transposed and w.quant), f"{w} cannot be transposed")
        return ops.FullyConnected().infer(
            x, w.with_shape(w.shape[::-1]) if self.transposed else w, bias
        )

    def decompose(self, b: Builder, x: Value, bias: Value, *stored: Value) -> Value:
        w = self.weights.decompose(b, *stored)
        if self.transposed:
            w = b.add(ops.Transpose((1, 0)), w)
        return b.add(ops.FullyConnected(), x, w, bias)

    def flops(self, inputs: Sequence[Shape], outputs: Sequence[Shape]) -> Shape:
        return (2, *outputs[0], inputs[0][-1])


@operator
class PackedGather(Composite):
    """The rows at some indices of a float32 matrix: the `weights` of the remaining inputs."""

    weights: PackedWeights
    is_tied: bool = False
    """Whether a product reads the same constants, so that one layout should serve both."""

    def infer(self, indices: TensorType, *stored: TensorType) -> TensorType:
        (w,) = infer(self.weights, stored)
        require(w.dtype == float32 and w.rank == 2, f"the table must be a float32 matrix, not {w}")
        return ops.Gather(0).infer(w, indices)

    def decompose(self, b: Builder, indices: Value, *stored: Value) -> Value:
        return b.add(ops.Gather(0), self.weights.decompose(b, *stored), indices)


def may_stay_packed(node: Node) -> bool:
    """Whether a node gives weights that are worth joining with their readers."""
    if not isinstance(node.op, PackedWeights) or any(x.data is None for x in node.inputs):
        return False
    if node.output.rank != 2 or not node.output.type.is_static:
        return False
    rows, columns = node.output.type.static_shape
    if isinstance(node.op, Widen):
        return rows * columns >= MIN_WIDENED and min(rows, columns) >= MIN_WIDENED_SIDE
    return rows * columns > 0


def check_expansion(
    op: Operator, inputs: Sequence[Value], earlier_bytes: int, limits: Limits
) -> int:
    """The bytes of all expanded weights, with any that `op` gives, if the limits allow them."""
    if not isinstance(op, PackedWeights):
        return earlier_bytes
    (weights,) = infer(op, [x.type for x in inputs])
    size = nominal_size(weights.shape) * weights.dtype.itemsize
    limits.check("tensor_bytes", size, f"the tensor {weights} of expanded weights")
    limits.check("memory_bytes", earlier_bytes + size, "the sum of the expanded weights")
    return earlier_bytes + size


def settle_packed_weights(
    graph: Graph, keeps_whole: Callable[[Node], bool], evaluate: Evaluator, limits: Limits
) -> None:
    """Join packed weights with the readers that a backend takes so, and expand them for the rest.

    Weights that a backend takes as a node of their own stay as they are.
    """
    nodes = graph.all_nodes()
    pending = {node for node in nodes if may_stay_packed(node) and not keeps_whole(node)}

    def if_accepted(b: Builder, op: Composite, *inputs: Value) -> Value | None:
        y = b.add(op, *inputs)
        return y if y.producer is None or keeps_whole(y.producer) else None

    @rewrite(ops.FullyConnected)
    def join_product(b: Builder, node: Node) -> Value | None:
        x, w, bias = node.inputs
        transposed = False
        while isinstance(w.op, ops.Transpose) and not w.quant:
            transposed ^= w.op.perm == (1, 0)
            w = w.operands[0]
        if w.producer not in pending or x.dtype != float32 or x.data is not None:
            return None
        assert isinstance(w.op, PackedWeights)
        weights = replace(w.op, int8_activations=True) if w.quant else w.op  # dynamic range
        return if_accepted(b, PackedFullyConnected(weights, transposed), x, bias, *w.operands)

    @rewrite(ops.Gather)
    def join_look_up(b: Builder, node: Node) -> Value | None:
        w, indices = node.inputs
        if w.producer not in pending or w.dtype != float32 or node.op != ops.Gather(0):
            return None
        assert isinstance(w.op, PackedWeights)
        op = PackedGather(w.op, is_tied=_address(w.operands[0]) in multiplied)
        return if_accepted(b, op, indices, *w.operands)

    @rewrite(PackedWeights)
    def expand(b: Builder, node: Node) -> Value | None:
        assert isinstance(node.op, PackedWeights)
        return node.op.decompose(b, *node.inputs) if node in pending else None

    if pending:
        apply_rules(graph, (join_product,), evaluate)
        products = (node for node in graph.all_nodes() if isinstance(node.op, PackedFullyConnected))
        multiplied = {_address(node.inputs[2]) for node in products}
        apply_rules(graph, (join_look_up,), evaluate)
        total = 0
        for node in pending.intersection(graph.all_nodes()):
            total = check_expansion(node.op, node.inputs, total, limits)
        apply_rules(graph, (expand,), evaluate)


def _address(constant: Value) -> int | None:
    """The same for a tensor and for its reshapes."""
    return None if constant.data is None else constant.data.ctypes.data
