"""Where loads and stores can be vectors. A GPU needs those aligned, for every shape."""

from collections.abc import Iterable

from nnweave.compiler import Access, Address
from nnweave.compiler.kernels import FusedExpression, Load
from nnweave.ir import Dim

LANES = 4


def is_aligned(access: Access, moves: Iterable[Dim]) -> bool:
    """Whether a vector may be at the tensor's start, and at multiples of these strides from it."""
    address = access.address
    assert isinstance(address, Address)
    offsets = address.offset, *(step for _, step in address.steps)
    starts_well = all(offset % (LANES * access.dtype.itemsize) == 0 for offset in offsets)
    return starts_well and all(move % LANES == 0 for move in moves)


def lanes_for(size: Dim, expression: FusedExpression | None, *tensors: Access) -> int:
    """The lanes for a last axis of `size`: 1 unless each tensor is dense or constant along it."""
    uses: list[tuple[Access, tuple[Dim, ...]]] = [(access, ()) for access in tensors]
    for step in expression.steps if expression else ():
        if step.access:
            uses.append(
                (step.access, step.action.index_strides if isinstance(step.action, Load) else ())
            )
    fits = size % LANES == 0 and all(
        access.strides[-1] == 0
        or (access.strides[-1] == 1 and is_aligned(access, (*access.strides[:-1], *moves)))
        for access, moves in uses
    )
    return LANES if fits else 1
