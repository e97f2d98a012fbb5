"""Branches and loops, traced from Python functions.

Each function gets the builder to write with. It may use any value from outside, and may be
called more than once.
"""

from collections.abc import Callable, Sequence
from typing import TypeAlias

from nnweave import ops
from nnweave.compose.counting import count_trips
from nnweave.compose.shapes import squeeze, unsqueeze
from nnweave.compose.slicing import flip, stack
from nnweave.errors import UnsupportedError
from nnweave.ir import (
    Builder,
    Dim,
    Expr,
    Graph,
    TensorType,
    Value,
    fresh_symbol,
    require,
    require_equal,
)
from nnweave.ir.dims import symbols_of
from nnweave.ops.control import keeps_sizes

Values: TypeAlias = Sequence[Value]
Branch: TypeAlias = Callable[[Builder], Values]
ScanBody: TypeAlias = Callable[[Builder, list[Value], list[Value]], tuple[Values, Values]]
"""From the carried tensors and one row of each scanned one, the new carried tensors and rows."""
WhileBody: TypeAlias = Callable[[Builder, list[Value]], tuple[Value, Values, Values]]
"""From the carried tensors: whether to go on, the new carried tensors, and rows to stack."""

MAX_UNROLLED_NODES = 3000
MAX_UNROLLED_BYTES = 32 << 20
"""Of constants, since backends pack each copy of a layer's weights."""


def scan(
    b: Builder,
    body: ScanBody,
    carried: Values,
    scanned: Values,
    steps: Dim | None = None,
    reverse: bool = False,
) -> tuple[list[Value], list[Value]]:
    """The last carried tensors and the stacked rows. `steps` defaults to the number of rows."""
    require(all(x.rank for x in scanned), "a scalar cannot be scanned")
    if steps is None:
        require(scanned, "a scan needs a tensor to scan")
        steps = scanned[0].shape[0]
    if steps == 1:
        last, rows = body(b, list(carried), [squeeze(b, x, [0]) for x in scanned])
        return list(last), [unsqueeze(b, row, [0]) for row in rows]
    inner = b.subgraph("scan")
    before = [inner.input(x.type) for x in carried]
    scanned_rows = [inner.input(x.type.with_shape(x.shape[1:])) for x in scanned]
    after, rows = body(inner, before, scanned_rows)
    require(len(after) == len(before), f"{len(before)} tensors are carried, not {len(after)}")
    graph = inner.finish([*after, *rows])
    if not keeps_sizes(graph):
        return _scan_as_loop(b, body, carried, scanned, steps, reverse)
    op = ops.Scan(graph, steps, len(carried), len(scanned), reverse)
    return _carried_and_stacked(b.add_all(op, *carried, *scanned, *inner.captured), carried)


def _scan_as_loop(
    b: Builder, body: ScanBody, carried: Values, scanned: Values, steps: Dim, reverse: bool
) -> tuple[list[Value], list[Value]]:
    """For a body whose data decides sizes, which only a `While` can follow."""
    with b.guarding():
        for x in scanned:
            require_equal(x.shape[0], steps, "the number of rows of {}", x.shape)
    flipped = [0] if reverse else []
    scanned = [flip(b, x, flipped) for x in scanned]
    start, end = b.from_dims(0), b.from_dims(steps)

    def turn(b: Builder, values: list[Value]) -> tuple[Value, Values, Values]:
        index, *before = values
        after, rows = body(b, before, [b.add(ops.Gather(0), x, index) for x in scanned])
        index = b.add(ops.Add(), index, b.from_dims(1))
        return b.add(ops.Less(), index, end), [index, *after], rows

    last, stacked = while_(b, b.add(ops.Less(), start, end), turn, [start, *carried])
    return last[1:], [flip(b, rows, flipped) for rows in stacked]


def _carried_and_stacked(results: Values, carried: Values) -> tuple[list[Value], list[Value]]:
    return list(results[: len(carried)]), list(results[len(carried) :])


def if_(b: Builder, condition: Value, then: Branch, otherwise: Branch) -> list[Value]:
    """Only the branch taken is built where constants, sizes or small inputs decide."""
    if (outcome := b.try_decided(condition)) is not None:
        return list((then if outcome else otherwise)(b))
    builders = b.subgraph("then"), b.subgraph("otherwise")
    sides = (builders[0], then(builders[0])), (builders[1], otherwise(builders[1]))
    return join_branches(b, condition, *sides)


def join_branches(b: Builder, condition: Value, *sides: tuple[Builder, Values]) -> list[Value]:
    """An `If` from two subgraphs of `b` that have been written, each with its results."""
    builders = [inner for inner, _ in sides]
    first, second = (inner.finish(results) for inner, results in sides)
    operands = list(dict.fromkeys(builders[0].captured + builders[1].captured))
    for inner in builders:
        own = dict(zip(inner.captured, inner.graph.inputs, strict=True))
        inner.graph.inputs = [own.get(outer) or Value(outer.type) for outer in operands]
    free: list[Expr] = []
    results = _covering([x.type for x in first.outputs], second.outputs, free, "the branches")
    op = ops.If(first, second, results=tuple(results), free=tuple(free))
    return list(b.add_all(op, condition, *operands))


def while_(
    b: Builder, condition: Value, body: WhileBody, carried: Values
) -> tuple[list[Value], list[Value]]:
    """The last carried tensors and the stacked rows. Sizes that change become free symbols.

    A loop that a counter governs becomes a `Scan`, or is unrolled if its shapes change.
    """
    types = [x.type for x in carried]
    free: list[Expr] = []
    while True:  # trace again with wider types, until the body keeps them
        inner = b.subgraph("while")
        before = [inner.input(type_) for type_ in types]
        again, after, rows = body(inner, list(before))
        widened = _covering(types, after, free, "the iterations")
        moving = [position for position, x in enumerate(after) if x is not before[position]]
        if len(moving) < len(carried):
            return _without_invariants(b, condition, body, carried, moving)
        if widened == types:
            break
        types = widened
    is_known = condition.data is not None
    surely_starts = condition.data is not None and condition.data.all()
    if is_known and not surely_starts and not rows:
        return list(carried), []
    graph = inner.finish([again, *after, *rows])
    updates = dict(zip(after, zip(before, carried, strict=True), strict=True))
    if surely_starts and (trips := count_trips(graph.outputs[0], updates)):
        is_steady = not free and not any(node.op.binds for node in graph.nodes) and trips != 1
        # Loops within loops multiply their turns, so the outer one stays open to interruption.
        if is_steady and not any(node.subgraphs for node in graph.nodes):
            graph.set_outputs(graph.outputs[1:])
            graph.prune()
            op = ops.Scan(graph, trips, carried=len(carried), scanned=0)
            results = b.add_all(op, *carried, *inner.captured)
            return _carried_and_stacked(results, carried)
        if not is_steady and isinstance(trips, int) and _can_unroll(graph, trips):
            return _unrolled(b, body, carried, trips)
    types += _stacked_types(graph, rows, free)
    loop = ops.While(graph, len(rows), results=tuple(types), free=tuple(free))
    return _carried_and_stacked(b.add_all(loop, condition, *carried, *inner.captured), carried)


def _without_invariants(
    b: Builder, condition: Value, body: WhileBody, carried: Values, moving: list[int]
) -> tuple[list[Value], list[Value]]:
    """Formats pass weights and limits around the loop; seen from outside, they are constants."""

    def merged(values: Values) -> list[Value]:
        changed = dict(zip(moving, values, strict=True))
        return [changed.get(position, value) for position, value in enumerate(carried)]

    def narrowed(inner: Builder, values: list[Value]) -> tuple[Value, Values, Values]:
        again, after, rows = body(inner, merged(values))
        return again, [after[position] for position in moving], rows

    last, stacked = while_(b, condition, narrowed, [carried[position] for position in moving])
    return merged(last), stacked


def _can_unroll(body: Graph, trips: int) -> bool:
    nodes = sum(1 for _ in body.all_nodes())
    return trips == 1 or (
        trips * nodes <= MAX_UNROLLED_NODES and trips * body.constant_bytes <= MAX_UNROLLED_BYTES
    )


def _unrolled(
    b: Builder, body: WhileBody, carried: Values, trips: int
) -> tuple[list[Value], list[Value]]:
    steps = []
    for _ in range(trips):
        _, carried, rows = body(b, list(carried))
        steps.append(rows)
    return list(carried), [stack(b, column, 0) for column in zip(*steps, strict=True)]


def _new_free(free: list[Expr]) -> Expr:
    free.append(fresh_symbol())
    return free[-1]


def _covering(
    types: Sequence[TensorType], values: Values, free: list[Expr], subject: str
) -> list[TensorType]:
    """`types`, with a new symbol in `free` for each size that `values` may not share."""
    require(len(types) == len(values), f"{subject} give {len(types)} and {len(values)} tensors")
    covering = []
    already = set(free)
    for type_, value in zip(types, values, strict=True):
        if (type_.dtype, type_.rank) != (value.dtype, value.rank):
            raise UnsupportedError(
                f"{subject} must agree in type and rank, but give {type_} and {value.type}"
            )
        dims = zip(type_.shape, value.shape, strict=True)
        shape = [dim if dim == other or dim in already else _new_free(free) for dim, other in dims]
        covering.append(type_.with_shape(shape))
    return covering


def _stacked_types(body: Graph, rows: Values, free: list[Expr]) -> list[TensorType]:
    if not rows:
        return []
    local = symbols_of([*free, *(dim for node in body.nodes for dim in node.op.binds)])
    count = _new_free(free)
    types = []
    for row in rows:
        shape = [_new_free(free) if symbols_of([dim]) & local else dim for dim in row.shape]
        types.append(row.type.with_shape([count, *shape]))
    return types
