"""How much work a node is, kept apart from the graph so that it holds no weights."""

import math

from nnweave.ir import Bindings, Node, Origin, Shape, TensorType
from nnweave.lazy import dataclass


@dataclass(frozen=True, eq=False)
class Work:
    """A node of the IR, as profiles and cost models see it."""

    kind: str
    origins: tuple[Origin, ...]
    inputs: tuple[TensorType, ...]
    outputs: tuple[TensorType, ...]
    operations: tuple[Shape, ...] = ()
    """Products of sizes, whose sum is the `flops`. A transfer has none."""

    @staticmethod
    def of(node: Node) -> "Work":
        inputs = tuple(value.type for value in node.inputs)
        outputs = tuple(value.type for value in node.outputs)
        operations = (factors,) if (factors := node.flops) else tuple(y.shape for y in outputs)
        return Work(node.op.kind, node.origins, inputs, outputs, operations)

    @property
    def key(self) -> str:
        """Nodes with one key take a time that depends mostly on their `amount`."""
        return f"{self.kind}/{self.inputs[0].element}" if self.inputs else self.kind

    def bytes(self, sizes: Bindings) -> int:
        return sum(bytes_of(type_, sizes) for type_ in (*self.inputs, *self.outputs))

    def flops(self, sizes: Bindings) -> int:
        """Two for a multiply-add, one for a pool's tap, else one for each element of a result."""
        return sum(_product(factors, sizes) for factors in self.operations)

    def amount(self, sizes: Bindings) -> int:
        return self.flops(sizes) + self.bytes(sizes)


def bytes_of(type_: TensorType, sizes: Bindings) -> int:
    return _product(type_.shape, sizes) * type_.dtype.itemsize


def _product(dims: Shape, sizes: Bindings) -> int:
    """A size that is not known yet counts as 1."""
    known = sizes.values.keys()
    return math.prod(sizes(dim) for dim in dims if isinstance(dim, int) or dim.symbols <= known)
