"""Updates KV caches in place, so that a step's cost does not follow the size of the cache."""

from dataclasses import replace

from nnweave import ops
from nnweave.ir import Builder, Dim, Evaluator, Graph, Shape, Value
from nnweave.ir.dims import ceil_div, depends_on_data, maximum
from nnweave.ir.guards import require_equal

CAPACITY_STEP = 1024
"""A growing cache moves to a larger buffer once in this many tokens. Spare pages stay untouched."""


def update_caches_in_place(graph: Graph, evaluate: Evaluator) -> None:
    """Give each bound state that only gains or replaces rows a buffer that `Overwrite` updates.

    This comes after all other rewrites, and leaves the nodes that compute the new state as they
    are. A backend that assigns their results to the buffer finds the old rows already in place.
    """
    b = Builder(evaluate, graph)
    updated: dict[int, Value] = {}
    ends: list[Dim] = []
    for at, state in enumerate(graph.states, -len(graph.states)):
        past, present, axis = graph.inputs[at], graph.outputs[at], state.axis
        if state.shape is None:
            continue
        if axis is not None:
            ends.append(present.shape[axis])
            with b.guarding():
                require_equal(ends[-1], ends[0], f'the new length of the state "{state.name}"')
        if not _keeps_rows(past, present) or graph.outputs.count(present) > 1:
            continue
        if axis is not None:
            if depends_on_data(ends[-1]):  # its buffer must exist before the run
                continue
            longest = maximum(past.shape[axis], ends[-1])
            capacity = ceil_div(longest, CAPACITY_STEP) * CAPACITY_STEP
            shape = (*past.shape[:axis], capacity, *past.shape[axis + 1 :])
            graph.states[at] = replace(state, shape=shape, next_length=ends[-1])
            graph.inputs[at] = _behind_slice(b, past, shape)
        b.origins = present.producer.origins if present.producer else ()
        updated[at] = b.add(ops.Overwrite(), graph.inputs[at], present)
    graph.set_outputs(updated.get(at, y) for at, y in enumerate(graph.outputs, -len(graph.outputs)))


def _keeps_rows(past: Value, present: Value) -> bool:
    """Whether `present` is `past` with rows added or replaced, and none moved.

    Replacing rows in place would show to any other reader of the old ones.
    """
    value, replaces = present, False
    while node := value.producer:
        match node.op:
            case ops.ScatterElements(combine="replace") | ops.ScatterND(combine="replace"):
                replaces = True
            case ops.Pad(mode="constant", pads=pads) if all(before == 0 for before, _ in pads):
                pass
            case ops.Concat():
                pass
            case _:
                return False
        value = node.inputs[0]
        if replaces and (value.is_output or value.users != {node: [0]}):
            return False
    return value is past and present is not past


def _behind_slice(b: Builder, past: Value, shape: Shape) -> Value:
    """A new input of this shape, from whose start the graph reads what was `past`."""
    buffer, nodes = Value(past.type.with_shape(shape)), b.graph.nodes
    b.origins = next(iter(past.users)).origins
    start = ops.Slice((0,) * past.rank, past.shape, (1,) * past.rank)
    b.graph.replace_uses(past, b.add(start, buffer))
    nodes.insert(0, nodes.pop())
    return buffer
