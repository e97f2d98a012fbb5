"""Arena offsets for any sizes, as a size program.

A plan for one set of sizes says which tensor lies on which. That *stacking* is valid for all sizes,
and tight for those in like proportions. A few are made, and each shape takes the lowest.
"""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any, TypeAlias

from nnweave.compiler.memory import round_up
from nnweave.compiler.size_program import Size, SizeProgramBuilder
from nnweave.compiler.views import Buffer
from nnweave.errors import LimitError
from nnweave.ir import Bindings
from nnweave.ir.dims import symbols_of
from nnweave.memory import ALIGNMENT, Block, Planner, lower_bound, plan_memory
from nnweave.memory.planners import GOOD_ENOUGH

_Stacking: TypeAlias = Sequence[tuple[int, Collection[int]]]
"""From the bottom up, each block with those that lie directly beneath it."""

_SAMPLE_EXTENTS = (256, 16, 2048, 64, 1)
_MAX_STACKINGS = 6
_MAX_VARIED_SYMBOLS = 6


def stack_arena(
    b: SizeProgramBuilder,
    lifetimes: Mapping[Buffer, tuple[int, int]],
    batches: Collection[str],
    planner: Planner,
) -> tuple[Sequence[Size], Size]:
    """Each buffer's offset, and the arena's size. The symbols in `batches` are mostly 1."""
    dims, lives = [buffer.nbytes for buffer in lifetimes], list(lifetimes.values())

    def blocks(sizes: Bindings) -> list[Block]:
        padded = (_padded(sizes(dim), max) for dim in dims)
        return [Block(size, *life) for size, life in zip(padded, lives, strict=True)]

    if not (symbols := sorted(symbols_of(dims))):
        plan = plan_memory(blocks(Bindings()), ALIGNMENT, planner)
        return plan.offsets, plan.size

    stackings: list[_Stacking] = []
    for sample in _samples(symbols, batches):
        with suppress(LimitError):  # sizes that are far too large for this model
            if len(stackings) < _MAX_STACKINGS:
                stackings += _better_stacking(blocks(sample), stackings, planner)
    if not stackings:
        stackings = _better_stacking([Block(ALIGNMENT, *life) for life in lives], [], planner)

    sizes = [_padded(b(dim), b.maximum) for dim in dims]
    offsets, height = _stacked(stackings[0], sizes, b.maximum)
    for stacking in stackings[1:]:
        others, rival = _stacked(stacking, sizes, b.maximum)
        offsets = [b.if_less(rival, height, *pair) for pair in zip(others, offsets, strict=True)]
        height = b.minimum(rival, height)
    return offsets, height


def _padded(size: Any, maximum: Callable[..., Any]) -> Any:
    return round_up(maximum(size, 1), ALIGNMENT)


def _samples(symbols: Sequence[str], batches: Collection[str]) -> Iterator[Bindings]:
    """All small and all large; then with one unlike the rest, as a decoder's one new token."""
    usual = [
        {name: 1 if name in batches else extent for name in symbols} for extent in _SAMPLE_EXTENTS
    ]
    varied = [
        {**values, name: 16 if name in batches else 1}
        for values in usual[:2]
        for name in symbols[:_MAX_VARIED_SYMBOLS]
    ]
    distinct = {tuple(values.values()): values for values in (*usual[:2], *varied, *usual[2:])}
    return map(Bindings, distinct.values())


def _better_stacking(
    blocks: Sequence[Block], known: Sequence[_Stacking], planner: Planner
) -> list[_Stacking]:
    """The planner's stacking of these blocks, unless a known one is about as low."""
    sizes = [block.size for block in blocks]
    height = min((_stacked(stacking, sizes, max)[1] for stacking in known), default=0)
    if known and height <= lower_bound(blocks) * GOOD_ENOUGH:
        return []
    plan = plan_memory(blocks, ALIGNMENT, planner)
    if known and height <= plan.size * GOOD_ENOUGH:
        return []
    stacking = []
    topmost = [-1] * (max(block.last for block in blocks) + 1)
    for index in sorted(range(len(blocks)), key=plan.offsets.__getitem__):
        _, first, last = blocks[index]
        stacking.append((index, {*topmost[first : last + 1]} - {-1}))
        topmost[first : last + 1] = [index] * (last + 1 - first)
    return [stacking]


def _stacked(
    stacking: _Stacking, sizes: Sequence[Any], maximum: Callable[..., Any]
) -> tuple[list[Any], Any]:
    """The offsets and the height, for sizes that are all numbers or may be terms."""
    offsets, ends = list(sizes), list(sizes)
    for index, beneath in stacking:
        below = [ends[other] for other in beneath] or [0]
        offsets[index] = maximum(below[0], *below)
        ends[index] = offsets[index] + sizes[index]
    covered = {other for _, beneath in stacking for other in beneath}
    return offsets, maximum(0, *(end for index, end in enumerate(ends) if index not in covered))
