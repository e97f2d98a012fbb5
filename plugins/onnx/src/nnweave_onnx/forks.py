"""An `If` on data whose branches differ in rank, as PyTorch writes `squeeze` after `NonZero`.

A tensor of the IR has one rank. So each branch takes in the nodes that follow, up to where all
that is still needed has the same rank either way.
"""

from collections.abc import Sequence, Set
from dataclasses import replace
from functools import partial

import numpy as np

from nnweave import compose, ops
from nnweave.errors import LimitError, ModelError
from nnweave.ir import Array, Builder, TensorType, Value, depends_on_data
from nnweave_onnx import python_values
from nnweave_onnx.context import NodeContext
from nnweave_onnx.elements import CODES, Tensor, stored_as
from nnweave_onnx.operators.control import BRANCHES, differ_in_rank, typed
from nnweave_onnx.ordering import Step, names_read
from nnweave_onnx.schema import message_class
from nnweave_onnx.scope import Scope

_Side = tuple[Builder, list[Tensor]]


def run_forked(scope: Scope, steps: Sequence[Step], wanted: Set[str]) -> int:
    """Build the `If` that is the first step, with the steps that it takes in. Gives their count."""
    last_read = {name: at for at, (_, node) in enumerate(steps) for name in names_read(node)}
    last_read |= dict.fromkeys(wanted, len(steps))
    count = 1
    while True:
        written = (name for _, node in steps[:count] for name in node.output if name)
        live = [name for name in written if last_read.get(name, 0) >= count]
        sides = _sides(scope, steps[:count], live)
        triples = zip(live, sides[0][1], sides[1][1], strict=True)
        unlike = [name for name, *pair in triples if _cannot_join(*pair)]
        if not unlike or count == len(steps):
            break
        # Each try builds all again, so growing by half keeps the total work linear.
        count = min(max(count + count // 2, *(last_read[name] + 1 for name in unlike)), len(steps))
    with scope.crediting(*steps[0]):
        for name, tensor in zip(live, _joined(scope, steps[0], sides), strict=True):
            scope.define(name, tensor)
    return count


def _cannot_join(a: Tensor, b: Tensor) -> bool:
    """Shapes of unlike length stand for unlike ranks too."""
    is_shape = all(compose.known_dims(x.value) is not None for x in (a, b))
    return differ_in_rank(a, b) or (is_shape and a.value.shape != b.value.shape)


def _sides(scope: Scope, steps: Sequence[Step], live: list[str]) -> list[_Side]:
    """What follows may suit only one of the ranks. The other then fails the runs that meet it."""
    (index, node), *rest = steps
    sides: list[_Side] = []
    errors: dict[int, ModelError] = {}
    for position, attribute in enumerate(BRANCHES):
        inner = replace(scope, b=scope.b.subgraph(attribute), names=scope.names.new_child())
        try:
            graph = NodeContext(inner, node, index).graph(attribute)
            results = inner.nested(inner.b, index, attribute).run_graph(graph, ())
            inner.names.update(zip(node.output, results, strict=False))
            inner.run_steps(rest, set(live))
            sides.append((inner.b, [tensor for name in live if (tensor := inner.find(name))]))
        except ModelError as error:
            if errors or isinstance(error, LimitError):
                raise
            errors[position] = error
    for position, cause in errors.items():
        with scope.crediting(index, node):
            sides.insert(position, _failing(scope.b.subgraph("error"), str(cause), sides[0][1]))
    return sides


def _failing(b: Builder, complaint: str, like: list[Tensor]) -> _Side:
    types = tuple(
        x.value.type.with_shape(0 if depends_on_data(dim) else dim for dim in x.value.shape)
        for x in like
    )
    fail = ops.Custom("Fail", partial(python_values.fail, complaint), results=types)
    return b, typed(b.add_all(fail), like)


def _joined(scope: Scope, step: Step, sides: list[_Side]) -> list[Tensor]:
    """A result whose rank still differs leaves the graph as a tensor of unknown rank."""
    (first, ours), (second, theirs) = sides
    for at, pair in enumerate(zip(ours, theirs, strict=True)):
        if differ_in_rank(*pair):
            ours[at], theirs[at] = map(_boxed, (first, second), pair)
    condition = scope.find(step[1].input[0])
    assert condition
    branches = ((b, [tensor.value for tensor in tensors]) for b, tensors in sides)
    results = compose.join_branches(scope.b, condition.value, *branches)
    triples = zip(ours, theirs, results, strict=True)
    return typed([_known(scope.b, a.value, b.value) or y for a, b, y in triples], ours)


def _known(b: Builder, ours: Value, theirs: Value) -> Value | None:
    """Constants and sizes on which both sides agree must stay known, to serve as axes or shapes."""
    if ours.data is not None and theirs.data is not None:
        is_same = ours.type == theirs.type and _contents(ours.data) == _contents(theirs.data)
        return b.constant(ours.data, quant=ours.quant) if is_same else None
    dims, others = compose.known_dims(ours), compose.known_dims(theirs)
    if dims is None or others is None or dims.tolist() != others.tolist():
        return None
    return b.from_dims(dims, ours.dtype)


def _contents(array: Array) -> object:
    """Bytes tell the two zeros apart."""
    return array.tolist() if array.dtype.hasobject else array.tobytes()


def _boxed(b: Builder, tensor: Tensor) -> Tensor:
    if tensor.boxed is not None:
        return tensor
    type_ = message_class("TypeProto")(tensor_type={"elem_type": CODES[tensor.element]})
    function = partial(python_values.boxed_copy, stored_as(tensor.element))
    op = ops.Custom("AnyRank", function, results=(TensorType(np.dtype(object), ()),))
    return Tensor(b.add(op, tensor.value), "object", type_)
