"""The operators that look categories up, and that pass between dictionaries and rows."""

from functools import partial

import numpy as np

from nnweave import compose, ops
from nnweave.errors import ModelError
from nnweave.ir import Array, Dim, TensorType, Value, float32, fresh_symbol, int64, require
from nnweave_onnx import python_values
from nnweave_onnx.context import Converter, NodeContext
from nnweave_onnx.elements import CODES, Tensor, element_of, held_as
from nnweave_onnx.operators.classical.scores import as_rows, class_labels
from nnweave_onnx.schema import message_class

_UNUSED = "_Unused"
_OBJECT = np.dtype(object)


def _positions(c: NodeContext, keys: Array, x: Value, is_strict: bool = False) -> Value:
    """Where each element is among the keys; if nowhere, their number, or with `is_strict` an error.

    NaN finds NaN, and of equal keys the last counts.
    """
    require(len(keys) and keys.dtype.kind == x.dtype.kind, f"it has no keys for {x}")
    if x.dtype == _OBJECT:
        known = {key: position for position, key in enumerate(keys.tolist())}
        find = partial(python_values.positions, known, None if is_strict else len(keys))
        return c.in_python(find, TensorType(int64, x.shape), x)

    def entry(table: Array, place: Value) -> Value:
        return c.b.add(ops.Gather(0), c.b.constant(table), place)

    ordered, from_end = np.unique(keys[::-1], return_index=True)  # NaN comes last
    found = len(keys) - 1 - from_end
    x = c.cast(x, dtype := np.promote_types(x.dtype, keys.dtype))
    ordered, place, left = ordered.astype(dtype), c.b.constant(0, int64), len(ordered)
    while half := left // 2:  # a binary search
        middle = c.add(place, half)
        place = c.where(c.apply(ops.LessEqual(), entry(ordered, middle), x), middle, place)
        left -= half
    is_key = c.apply(ops.Equal(), entry(ordered, place), x)
    positions = c.where(is_key, entry(found, place), len(keys))
    if np.isnan(ordered[-1]):
        positions = c.where(c.apply(ops.Equal(), x, x), positions, int(found[-1]))
    return entry(np.arange(len(keys)), positions) if is_strict else positions


def _mapped(c: NodeContext, x: Value, keys: Array, values: Array) -> Value:
    require(len(keys) == len(values), f"it has {len(keys)} keys, but {len(values)} values")
    defaults = {"i": c.integer("default_int64", -1), "f": c.real("default_float", -0.0)}
    default = np.array(defaults.get(values.dtype.kind, c.text("default_string", _UNUSED)))
    default = c.tensor("default_tensor", default).ravel()
    is_alike = (default.dtype.kind in "OU") == (values.dtype == _OBJECT)
    require(len(default) == 1 and is_alike, "the default must be one value like the others")
    table = c.b.constant(np.concatenate([values, default.astype(values.dtype)]))
    return c.b.add(ops.Gather(0), table, _positions(c, keys, x))


def _either_way(c: NodeContext, x: Value, names: Array, numbers: Array) -> Value:
    return _mapped(c, x, names, numbers) if x.dtype == _OBJECT else _mapped(c, x, numbers, names)


def category_mapper(c: NodeContext, x: Value) -> Value:
    return _either_way(c, x, c.array("cats_strings", _OBJECT), c.array("cats_int64s", int64))


def label_encoder(c: NodeContext, x: Value) -> Value:
    if len(names := c.array("classes_strings", _OBJECT)):  # the first version
        return _either_way(c, x, names, np.arange(len(names)))

    def given(side: str) -> Array:
        lists = {"strings": _OBJECT, "int64s": int64, "floats": float32}
        arrays = [c.array(f"{side}_{kind}", dtype) for kind, dtype in lists.items()]
        return max(*arrays, c.tensor(f"{side}_tensor", arrays[0]).ravel(), key=len)

    return _mapped(c, x, given("keys"), given("values"))


def one_hot_encoder(c: NodeContext, x: Value) -> Value:
    keys = max(c.array("cats_int64s", int64), c.array("cats_strings", _OBJECT), key=len)
    if isinstance(x.op, ops.Cast) and x.dtype == int64 and x.operands[0].dtype.kind == "f":
        x = x.operands[0]  # skl2onnx casts first, which would make NaN the category 0
    if x.dtype.kind == "f":  # NaN is no category
        x = c.cast(c.where(c.apply(ops.Equal(), x, x), x, -np.inf), int64)
    columns = _positions(c, keys, x, is_strict=not c.flag("zeros", True))
    on, off = (c.b.constant(n, float32) for n in (1, 0))
    return compose.one_hot(c.b, columns, len(keys), on, off)


def dict_vectorizer(c: NodeContext, maps: Value) -> Value:
    keys = max(c.texts("string_vocabulary", ()), c.integers("int64_vocabulary", ()), key=len)
    type_ = c.inputs[0] and c.inputs[0].boxed
    rows: Dim = 1
    if type_ is not None and type_.HasField("sequence_type"):
        type_, rows = type_.sequence_type.elem_type, fresh_symbol()
    if type_ is None or not type_.HasField("map_type"):
        raise ModelError(f"its input must be a map, but is {maps}")
    dtype = held_as(element_of(type_.map_type.value_type.tensor_type.elem_type))
    function = partial(python_values.rows, keys, np.array("" if dtype == _OBJECT else 0, dtype))
    free = () if isinstance(rows, int) else (rows,)
    return c.in_python(function, TensorType(dtype, (rows, len(keys))), maps, free=free)


def zip_map(c: NodeContext, scores: Value) -> Tensor:
    labels, scores = class_labels(c, "classlabels_int64s"), as_rows(c, scores)
    with c.b.guarding():
        ops.require_shape(scores.shape[1:], labels.shape, "a row of scores")
    type_ = message_class("TypeProto")()
    entries = type_.sequence_type.elem_type.map_type
    entries.key_type = CODES[labels.dtype.name]
    entries.value_type.tensor_type.elem_type = CODES["float32"]
    function = partial(python_values.dictionaries, labels.tolist())
    maps = c.in_python(function, TensorType(_OBJECT, ()), scores, presents=True)
    return Tensor(maps, "object", type_)


OPERATORS: dict[str, Converter] = {
    "CategoryMapper": category_mapper,
    "DictVectorizer": dict_vectorizer,
    "LabelEncoder": label_encoder,
    "OneHotEncoder": one_hot_encoder,
    "ZipMap": zip_map,
}
