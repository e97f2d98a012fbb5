"""Sequences whose items are known while building, as exporters write `split` and `unbind`.

Their items stay ordinary tensors. Any other use of a sequence is left to the reference fallback.
"""

from collections.abc import Sequence
from functools import partial

import numpy as np

from nnweave import compose, ops
from nnweave.ir import Array, DType, TensorType, Value, ceil_div, require
from nnweave_onnx.context import Converter, Declined, NodeContext
from nnweave_onnx.elements import CODES, Element, Tensor, stored_as
from nnweave_onnx.python_values import box
from nnweave_onnx.schema import Proto, message_class

MAX_ITEMS = 1024


def _type_of(element: Element, items: Sequence[Value]) -> Proto:
    held: dict[str, object] = {"elem_type": CODES[element]}
    if len({item.rank for item in items}) == 1:
        held["shape"] = {"dim": [{}] * items[0].rank}
    return message_class("TypeProto")(sequence_type={"elem_type": {"tensor_type": held}})


def _as_list(dtype: DType, *arrays: Array) -> list[Array]:
    return [box([array.astype(dtype) for array in arrays])]


def _sequence(c: NodeContext, element: Element, items: Sequence[Value]) -> Tensor:
    """The list itself is made at run time only if something needs it whole."""
    boxed = TensorType(np.dtype(object), ())
    whole = ops.Custom("Sequence", partial(_as_list, stored_as(element)), results=(boxed,))
    return Tensor(c.b.add(whole, *items), element, _type_of(element, items), tuple(items))


def _items(c: NodeContext) -> list[Value]:
    if c.inputs[0] is None or (items := c.inputs[0].items) is None:
        raise Declined("a sequence that only a run can know is not compiled")
    if len(items) > MAX_ITEMS:
        raise Declined(f"a sequence of over {MAX_ITEMS} items is not compiled")
    return list(items)


def _position(c: NodeContext, position: Value, count: int, spare: int = 0) -> int:
    index = c.known_integer(position, "the position")
    require(-count <= index < count + spare, f"a sequence of {count} has no position {index}")
    return index


def split_to_sequence(c: NodeContext, x: Value, sizes: Value | None = None) -> Tensor:
    axis = c.axis(x, 0)
    keeps_axis = c.flag("keepdims", True) or sizes is not None
    if sizes is not None and sizes.rank:
        return _sequence(c, c.element(0), compose.split(c.b, x, axis, c.b.dims(sizes)))
    part = 1 if sizes is None else c.dim(sizes, "split")
    count = c.fixed(ceil_div(x.shape[axis], part), "the number of parts")
    # An item costs as much as a node, however small it is.
    c.scope.limits.check("nodes", count, "a sequence, whose items count as nodes,")
    if not 0 < count <= MAX_ITEMS:
        raise Declined(f"a split into {count} parts is not compiled")
    parts = compose.split(c.b, x, axis, [*[part] * (count - 1), -1])
    items = parts if keeps_axis else [compose.squeeze(c.b, item, [axis]) for item in parts]
    return _sequence(c, c.element(0), items)


def at(c: NodeContext, sequence: Value, position: Value) -> Tensor:
    items = _items(c)
    return Tensor(items[_position(c, position, len(items))], c.element(0))


def insert(c: NodeContext, sequence: Value, item: Value, position: Value | None = None) -> Tensor:
    before = c.inputs[0]
    if before and before.boxed is not None and before.items is None:
        held = before.boxed.sequence_type.elem_type.tensor_type
        if not held.HasField("shape"):  # it began empty; with no rank, no later node could compile
            c.inputs[0] = before._replace(boxed=_type_of(c.element(1), [item]))
    items = _items(c)
    index = len(items) if position is None else _position(c, position, len(items), spare=1)
    items.insert(index, item)
    return _sequence(c, c.element(1), items)


def concat_from_sequence(c: NodeContext, sequence: Value) -> Tensor:
    join = compose.stack if c.flag("new_axis") else compose.concat
    return Tensor(join(c.b, _items(c), c.integer("axis")), c.element(0))


OPERATORS: dict[str, Converter] = {
    "ConcatFromSequence": concat_from_sequence,
    "SequenceAt": at,
    "SequenceConstruct": lambda c, first, *others: _sequence(c, c.element(0), [first, *others]),
    "SequenceEmpty": lambda c: _sequence(c, c.element_attribute("dtype", "float32"), []),
    "SequenceInsert": insert,
    "SequenceLength": lambda c, sequence: c.b.constant(len(_items(c)), np.int64),
    "SplitToSequence": split_to_sequence,
}
