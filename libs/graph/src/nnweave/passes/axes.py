"""What reshapes and permutations do to axes."""

import itertools
import operator
from collections.abc import Sequence
from typing import TypeAlias, TypeVar

from nnweave.ir import Dim, Shape

Perm: TypeAlias = tuple[int, ...]
Group: TypeAlias = tuple[list[int], list[int]]
"""Old axes, and the new ones that hold the same elements."""
_T = TypeVar("_T")


def permuted(entries: Sequence[_T], perm: Sequence[int]) -> tuple[_T, ...]:
    return tuple(entries[axis] for axis in perm)


def inverse(perm: Sequence[int]) -> Perm:
    return tuple(sorted(range(len(perm)), key=perm.__getitem__))


def moves_data(shape: Shape, perm: Perm) -> bool:
    """Whether a transposition does more than a reshape. `shape` may lack leading unit axes."""
    shape = (1,) * (len(perm) - len(shape)) + shape
    order = [axis for axis in perm if shape[axis] != 1]
    return order != sorted(order)


def axis_groups(old: Shape, new: Shape) -> list[Group] | None:
    """The smallest runs of axes that a reshape turns into each other, without unit axes.

    `None` if the two shapes are empty, or not known to have one size.
    """
    old_axes, new_axes = _long_axes(old), _long_axes(new)
    old_ends, new_ends = _running_sizes(old, old_axes), _running_sizes(new, new_axes)
    if old_ends[-1] != new_ends[-1] or old_ends[-1] == 0:
        return None
    cuts = [(at, new_ends.index(end)) for at, end in enumerate(old_ends) if end in new_ends]
    return [
        (old_axes[old_start:old_stop], new_axes[new_start:new_stop])
        for (old_start, new_start), (old_stop, new_stop) in itertools.pairwise(cuts)
    ]


def kept_axes(old: Shape, new: Shape) -> dict[int, int] | None:
    """The old axis for each new one that is not 1, if a reshape only adds and drops unit axes."""
    old_axes, new_axes = _long_axes(old), _long_axes(new)
    is_kept = permuted(old, old_axes) == permuted(new, new_axes)
    return dict(zip(new_axes, old_axes, strict=True)) if is_kept else None


def _long_axes(shape: Shape) -> list[int]:
    return [axis for axis, dim in enumerate(shape) if dim != 1]


def _running_sizes(shape: Shape, axes: Sequence[int]) -> list[Dim]:
    """The number of elements in none of these axes, in the first, in the first two, and so on."""
    return list(itertools.accumulate(permuted(shape, axes), operator.mul, initial=1))
