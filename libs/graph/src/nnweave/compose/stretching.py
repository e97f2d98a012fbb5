"""Broadcasting between sizes that depend on data.

Type rules take such a size not to be 1, as it hardly ever is. When a run proves that wrong, the
model is specialized with a gather before each such operator, which stretches a 1 and copies all
other sizes.
"""

from collections.abc import Iterable, Sequence
from functools import reduce

from nnweave import ops
from nnweave.ir import Builder, Dim, Operator, Value
from nnweave.ir.dims import depends_on_data, if_equal
from nnweave.ir.guards import require_equal


def stretch_operands(b: Builder, op: Operator, operands: Sequence[Value]) -> list[Value]:
    """The operands, with equal sizes wherever `op` would broadcast one that depends on data."""
    operands = list(operands)
    if len(operands) < 2 or not isinstance(op, ops.Elementwise | ops.MatMul):
        return operands
    end = -2 if isinstance(op, ops.MatMul) else 0
    for axis in range(-max(x.rank for x in operands), end):
        if (size := common_size(x.shape[axis] for x in operands if x.rank >= -axis)) is not None:
            operands = [stretch(b, x, axis, size) for x in operands]
    return operands


def common_size(dims: Iterable[Dim]) -> Dim | None:
    """What sizes broadcast to, if they differ and data decides one."""
    rivals = sorted({*dims} - {1}, key=lambda dim: (depends_on_data(dim), str(dim)))
    if len(rivals) < 2 or not depends_on_data(rivals[-1]):
        return None
    return reduce(lambda size, other: if_equal(size, 1, other, size), rivals)


def stretch(b: Builder, x: Value, axis: int, size: Dim) -> Value:
    """`x` with that size on an axis counted from the end, unless it broadcasts there anyway."""
    if x.rank < -axis or (own := x.shape[axis]) in (1, size):
        return x
    with b.guarding():
        subject = f"to broadcast {{}}, axis {x.rank + axis}"
        require_equal(if_equal(own, 1, size, own), size, subject, x.shape)
    indices = b.add(ops.Minimum(), b.add(ops.Iota(size)), b.from_dims(own - 1))
    return b.add(ops.Gather(x.rank + axis), x, indices)
