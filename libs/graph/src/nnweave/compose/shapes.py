"""Changes of shape and layout."""

from collections.abc import Iterable, Sequence

from nnweave import ops
from nnweave.compose.stretching import common_size, stretch
from nnweave.errors import ModelError
from nnweave.ir import Builder, Dim, Expr, Value, require, require_at_least, require_equal
from nnweave.ir.dims import depends_on_data, if_equal, if_negative, product, total
from nnweave.ir.guards import presume_at_least
from nnweave.ops.checks import broadcast


def axis_index(axis: int, rank: int) -> int:
    """An axis that may count from the end, as one that does not."""
    if not -rank <= axis < rank:
        raise ModelError(f"a tensor of rank {rank} has no axis {axis}")
    return int(axis) % rank


def axis_indices(axes: Iterable[int], rank: int) -> tuple[int, ...]:
    """As `axis_index`, in the order given and without repeats."""
    return tuple(dict.fromkeys(axis_index(axis, rank) for axis in axes))


def as_dim(dim: Dim) -> Dim:
    """Turn NumPy's integers into Python's, which cannot overflow."""
    return dim if isinstance(dim, Expr) else int(dim)


def marks_unknown(b: Builder, dims: Sequence[Dim]) -> list[Dim]:
    """For each size, something negative if it is the one -1, which data may decide."""
    shape = tuple(dims)
    with b.guarding():
        marks = [0 if presume_at_least(dim, 0, "a size") else dim for dim in dims]
        for mark in marks:
            require_at_least(mark, -1, "each size in {}", shape)
        given = total(if_negative(mark, 0, 1) for mark in marks)
        require_at_least(given, len(dims) - 1, "in {}, the count of sizes other than -1", shape)
    return marks


def fill_unknown(dims: Sequence[Dim], marks: Sequence[Dim], size: Dim) -> list[Dim]:
    """`dims` with `size` in place of the one that `marks_unknown` has marked."""
    return [if_negative(mark, size, dim) for mark, dim in zip(marks, dims, strict=True)]


def reshape(b: Builder, x: Value, shape: Iterable[Dim], zero_copies: bool = False) -> Value:
    """One size may be -1. With `zero_copies`, a 0 stands for the input's size on that axis."""
    dims = list(map(as_dim, shape))
    marks = marks_unknown(b, dims)
    with b.guarding():
        for axis, (dim, old) in enumerate(zip(dims, x.shape, strict=False)):
            if zero_copies and dim != old and not presume_at_least(dim, 1, "a reshaped size"):
                dims[axis] = if_equal(dim, 0, old, dim)
    if any(mark != 0 for mark in marks):
        # Beside a size of 0 any would do; leaving the zeros out keeps the rows of an empty batch.
        given = fill_unknown(dims, marks, 1)
        size = product(filter(None, x.shape)) if 0 in given else x.type.size
        unknown = size // product(filter(None, given))
        dims = fill_unknown(dims, marks, unknown)
    return reshape_to(b, x, dims)


def reshape_to(b: Builder, x: Value, shape: Iterable[Dim]) -> Value:
    """Reshape to sizes of which none is special."""
    shape = tuple(shape)
    return x if shape == x.shape else b.add(ops.Reshape(shape), x)


def squeeze(b: Builder, x: Value, axes: Iterable[int] | None = None) -> Value:
    """Drop axes of size 1: those named, or all."""
    if axes is None:
        # The rank would depend on the sizes, so dynamic dimensions must not be 1.
        with b.guarding():
            for dim in x.shape:
                if isinstance(dim, Expr):
                    require_at_least(dim, 2, "a size that is not squeezed")
        return reshape_to(b, x, (dim for dim in x.shape if dim != 1))
    dropped = axis_indices(axes, x.rank)
    with b.guarding():
        for axis in dropped:
            require_equal(x.shape[axis], 1, f"to be squeezed, axis {axis} of {{}}", x.shape)
    return reshape_to(b, x, (dim for axis, dim in enumerate(x.shape) if axis not in dropped))


def unsqueeze(b: Builder, x: Value, axes: Sequence[int]) -> Value:
    """Add axes of size 1 at these positions of the result."""
    rank, dims = x.rank + len(axes), iter(x.shape)
    added = axis_indices(axes, rank)
    require(len(added) == len(axes), f"the axes {list(axes)} must all differ")
    return reshape_to(b, x, [1 if axis in added else next(dims) for axis in range(rank)])


def with_rank(b: Builder, x: Value, rank: int) -> Value:
    """Add leading axes of size 1."""
    return reshape_to(b, x, (1,) * (rank - x.rank) + x.shape)


def transpose(b: Builder, x: Value, perm: Iterable[int]) -> Value:
    order = tuple(axis_index(axis, x.rank) for axis in perm)
    return x if order == tuple(range(x.rank)) else b.add(ops.Transpose(order), x)


def move_axis(b: Builder, x: Value, source: int, target: int) -> Value:
    perm = list(range(x.rank))
    perm.insert(axis_index(target, x.rank), perm.pop(axis_index(source, x.rank)))
    return transpose(b, x, perm)


def channels_last(b: Builder, x: Value) -> Value:
    return move_axis(b, x, 1, -1)


def channels_first(b: Builder, x: Value) -> Value:
    return move_axis(b, x, -1, 1)


def expand(b: Builder, x: Value, shape: Iterable[Dim]) -> Value:
    """Broadcast `x` and `shape` against each other."""
    dims = list(map(as_dim, shape))
    with b.guarding():
        for axis in range(-min(x.rank, len(dims)), 0):
            own, wanted = x.shape[axis], dims[axis]
            if b.stretches and (size := common_size([own, wanted])) is not None:
                x, own = stretch(b, x, axis, size), size
            elif own in (1, wanted) or not depends_on_data(wanted):
                continue
            require_equal(if_equal(wanted, 1, own, wanted), own, "to expand {}, a size", x.shape)
            dims[axis] = own
        target = broadcast(x.shape, tuple(dims))
    return x if target == x.shape else b.add(ops.Broadcast(target), x)


def tile(b: Builder, x: Value, repeats: Sequence[Dim]) -> Value:
    require(len(repeats) == x.rank, f"{x} needs {x.rank} repeat counts, not {len(repeats)}")
    pairs = list(zip(map(as_dim, repeats), x.shape, strict=True))
    # Axes that would be 1 on both sides are left out, to keep the rank low.
    axes = [
        (old, new)
        for count, dim in pairs
        for old, new in ((1, count), (dim, dim))
        if (old, new) != (1, 1)
    ]
    spread = reshape_to(b, x, (old for old, _ in axes))
    copies = b.add(ops.Broadcast(tuple(new for _, new in axes)), spread)
    return reshape_to(b, copies, (count * dim for count, dim in pairs))
