"""Finds how often a loop runs, where a counter alone decides that."""

from collections.abc import Mapping
from functools import reduce

from nnweave import ops
from nnweave.ir import Dim, Value
from nnweave.ir.dim_folding import known_dims
from nnweave.ir.dims import MAX_EXTENT, ceil_div, depends_on_data, maximum, minimum
from nnweave.ir.types import int32, int64

MAX_FIXED_TRIPS = 4096
"""A longer loop stays a `While`, which can be interrupted between its turns."""


def _size(value: Value) -> Dim | None:
    dims = known_dims(value)
    return None if dims is None or dims.size != 1 else dims.item()


def _trips_allowed(test: Value, starts: Mapping[Value, tuple[Value, Value]]) -> Dim | None:
    """How many turns a loop that has started takes before one comparison fails."""
    if not isinstance(test.op, ops.Less | ops.LessEqual):
        return None
    counter, limit = test.operands[0], _size(test.operands[1])
    if counter not in starts or limit is None or counter.dtype not in (int32, int64):
        return None
    before, initial = starts[counter]
    if not isinstance(counter.op, ops.Add) or counter.operands[0] is not before:
        return None
    start, step = _size(initial), _size(counter.operands[1])
    if start is None or not isinstance(step, int) or step < 1:
        return None
    if isinstance(limit, int) and limit + step > MAX_EXTENT:
        return None  # the counter could wrap around
    end = limit + 1 if isinstance(test.op, ops.LessEqual) else limit
    return maximum(ceil_div(end - start, step), 1)


def count_trips(again: Value, starts: Mapping[Value, tuple[Value, Value]]) -> Dim | None:
    """`starts` maps each carried result of the body to its input there and its first value."""
    tests = [again]
    counts: list[Dim] = []
    for test in tests:
        if isinstance(test.op, ops.And | ops.Reshape):
            tests += [operand for operand in test.operands if operand not in tests]
        elif test.data is not None:
            if not test.data.all():
                counts.append(1)
        elif (allowed := _trips_allowed(test, starts)) is None:
            return None
        else:
            counts.append(allowed)
    if not counts:
        return None
    trips = reduce(minimum, counts)
    is_long = isinstance(trips, int) and trips > MAX_FIXED_TRIPS
    return None if is_long or depends_on_data(trips) else trips
