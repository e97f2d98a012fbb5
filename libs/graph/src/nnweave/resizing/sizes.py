"""Finds where a graph holds constants that were written for the declared sizes of its inputs."""

import math
from collections.abc import Iterator, Mapping
from itertools import accumulate, product
from operator import mul
from typing import NamedTuple, TypeAlias

import numpy as np

from nnweave import ops
from nnweave.compose.slicing import FAR_INDEX
from nnweave.ir import Dim, Expr, Graph, Guard, Node, Origin, Shape, dims
from nnweave.ir.dims import bounds, depends_on_data, substitute, symbols_of
from nnweave.ops.window import span
from nnweave.passes.matching import as_affine, unshaped
from nnweave.resizing.batches import indexed_axes, resizes_state

WRITTEN_FOR_ONE_SIZE = "it is written for the declared size"


class Fixed(NamedTuple):
    """The axes with these symbols must keep their declared sizes."""

    symbols: frozenset[str]
    reason: str = WRITTEN_FOR_ONE_SIZE


Demand: TypeAlias = tuple[Fixed | Guard, Origin | None]


class SizeRules:
    """`declared` has the size of each resized axis by its symbol.

    `batches` are the symbols that may become the first axis of an output.
    """

    def __init__(self, declared: Mapping[str, int], batches: frozenset[str]) -> None:
        self._declared, self._batches = declared, batches
        # A batch of one lines up with any other 1 by chance, and has a proof of its own.
        self._lengths = {name: n for name, n in declared.items() if n != 1 or name not in batches}
        self._merged: dict[Dim, list[Dim]] = {}

    def demands(self, root: Graph) -> Iterator[Demand]:
        """Some may mention no resized axis."""
        yield from self._in_graph(root, frozenset())
        for y in root.outputs:
            first = y.shape[0] if y.rank else 1
            if self._as_declared(first) == 1 and self._batches.isdisjoint(symbols_of([first])):
                guard = Guard(first, 1, True, "the batch of the output {}", (y.shape,))
                yield guard, y.producer.origin if y.producer else None

    def _as_declared(self, dim: Dim) -> Dim:
        return substitute(dim, self._declared)

    def _in_graph(self, graph: Graph, unfollowed: frozenset[str]) -> Iterator[Demand]:
        """`unfollowed` are the symbols on which the length of an enclosing loop does not depend."""
        exempt = {
            Guard(node.inputs[0].type.size, node.output.type.size, True, "")
            for node in graph.nodes
            if resizes_state(graph, node)
        }
        for guard, origin in graph.guards.items():
            if guard not in exempt or len(guard.symbols) > 1:
                yield guard, origin
                # Other sizes may happen to give the same number. A 0 is a remainder.
                is_constant = any(isinstance(n, int) and n for n in (guard.left, guard.right))
                if guard.exact and is_constant:
                    yield Fixed(guard.symbols), origin
        for node in graph.nodes:
            if not resizes_state(graph, node):
                yield from ((demand, node.origin) for demand in self._in_node(node, unfollowed))
            followed = node.op.symbols if isinstance(node.op, ops.Scan) else frozenset()
            inner = () if isinstance(node.op, ops.If) else self._declared.keys() - followed
            for body in node.subgraphs:
                yield from self._in_graph(body, unfollowed.union(inner))

    def _in_node(self, node: Node, unfollowed: frozenset[str]) -> Iterator[Fixed | Guard]:
        shape = node.inputs[0].shape if node.inputs else ()
        match op := node.op:
            case ops.Reshape():
                yield from self._in_reshape(shape, op.shape)
            case ops.Resize2D():
                for old, new in zip(shape[1:3], op.size, strict=True):
                    if _is_capped(new):
                        yield Fixed(symbols_of([old]), "it resizes to a constant size")
            case ops.Slice():
                for dim, start, size in zip(shape, op.starts, op.sizes, strict=True):
                    if depends_on_data(start):
                        yield Fixed(symbols_of([dim]) & unfollowed)
                    # The first element is the same one at any size, as a class token is.
                    elif _is_capped(start) and _is_capped(size) and (start, size) != (0, 1):
                        yield self._unchanged(dim - size, "what its bounds leave out of {}", shape)
            case ops.Pool():
                # A global pool that is written with a constant window would miss the border.
                for axis in (0, 1):
                    if self._as_declared(node.output.shape[1 + axis]) == 1:
                        reach = span(op.window[axis], op.dilations[axis])
                        rest = (shape[1 + axis] + sum(op.pads[axis]) - reach) % op.strides[axis]
                        yield self._unchanged(rest, "what its window leaves out of {}", shape)
            case ops.Mul() | ops.Div() if (count := _terms_averaged(node, self._declared)) != 1:
                yield Fixed(symbols_of([count]), "it divides a sum by the declared size")
            case _ if axes := indexed_axes(node):
                symbols, indices = symbols_of(shape[axis] for axis in axes), node.inputs[1].data
                if indices is None:
                    yield Fixed(symbols & unfollowed)
                elif not np.isin(indices, (0, -1)).all():
                    yield Fixed(symbols, "its indices are constants")

    def _unchanged(self, dim: Dim, subject: str, shape: Shape) -> Guard:
        return Guard(dim, self._as_declared(dim), True, subject, (shape,))

    def _in_reshape(self, before: Shape, after: Shape) -> Iterator[Fixed | Guard]:
        """The axes that it splits or merges at the declared sizes must be split or merged alike.

        Each axis begins after a number of rows, the product of the sizes before it. Where one
        shape's number divides the other's at the declared sizes, it must do so at the new ones.
        """
        old, new = self._row_counts(before), dict.fromkeys(accumulate(after, mul, initial=1))
        subject = "reshaping {} to {} would move elements to another axis: the remainder"
        declared = {n: substitute(n, self._lengths) for n in old | new}
        pairs = [(a, b) for a, b in product(old, new) if a not in new or b not in old]
        for whole, part in (*pairs, *(pair[::-1] for pair in pairs)):
            if not _divides(declared[part], declared[whole]):
                continue
            if whole == declared[whole] or part == declared[whole]:  # a constant spans the axis
                yield Fixed(symbols_of([whole, part]).intersection(self._lengths))
            yield Guard(whole % part, 0, True, subject, (before, after))
        for first, size in zip(accumulate(after, mul, initial=1), after, strict=False):
            inside = [n // first for n in old if _divides(first, n) and _divides(n, first * size)]
            if isinstance(size, Expr) and len(inside) > 2:
                self._merged[size] = inside

    def _row_counts(self, shape: Shape) -> dict[Dim, None]:
        """With those of the axes that an earlier reshape has merged into these."""
        counts: list[Dim] = [1]
        for size in shape:
            counts += [counts[-1] * n for n in (*self._merged.get(size, ()), size)]
        return dict.fromkeys(counts)


def _terms_averaged(node: Node, declared: Mapping[str, int]) -> Dim:
    """The length of a sum that the node divides by its declared length, or else 1."""
    affine = as_affine(node.output)
    if not affine or affine.scale.size != 1:
        return 1
    total = unshaped(affine.x)
    if not isinstance(total.op, ops.ReduceSum):
        return 1
    count = dims.product(total.operands[0].shape[axis] for axis in total.op.axes)
    known = substitute(count, declared)
    # The reciprocal may have been rounded to float16.
    is_mean = isinstance(known, int) and math.isclose(affine.scale.item() * known, 1, rel_tol=1e-3)
    return count if is_mean and known != 1 else 1


def _divides(part: Dim, whole: Dim) -> bool:
    """Whether it does so for all values of their symbols."""
    return part != 0 and whole % part == 0


def _is_capped(dim: Dim) -> bool:
    """Whether it is a constant, or stops growing at one."""
    return not isinstance(dim, Expr) or bounds(dim)[1] < FAR_INDEX
