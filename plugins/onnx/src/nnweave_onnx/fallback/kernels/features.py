"""The operators of `ai.onnx.ml` that scale, fill in, encode and name features."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from nnweave.ir import Array
from nnweave_onnx.fallback.kernels.scores import Floats, Integers, Kernel, as_real, class_labels

_NORMS = {"MAX": np.inf, "L1": 1, "L2": 2}
_UNUSED = "_Unused"
_LISTS = {"strings": object, "int64s": np.int64, "floats": np.float32}


def scaler(offset: Floats = (0,), scale: Floats = (1,)) -> Kernel:
    offsets, scales = np.array(offset, np.float32), np.array(scale, np.float32)
    return lambda x: [((as_real(x) - offsets) * scales).astype(np.float32).reshape(x.shape)]


def normalizer(norm: str = "MAX") -> Kernel:
    order = _NORMS[norm]

    def kernel(x: Array) -> list[Array]:
        lengths = np.linalg.norm(x.astype(np.float64), order, axis=-1, keepdims=True)
        return [(x / np.where(lengths == 0, 1, lengths)).astype(np.float32)]

    return kernel


def imputer(
    imputed_value_floats: Floats = (),
    imputed_value_int64s: Integers = (),
    replaced_value_float: float = 0,
    replaced_value_int64: int = 0,
) -> Kernel:
    values = imputed_value_floats or imputed_value_int64s
    replaced = replaced_value_float if imputed_value_floats else replaced_value_int64

    def kernel(x: Array) -> list[Array]:
        missing = np.isnan(x) if math.isnan(replaced) else x == replaced
        return [np.where(missing, np.array(values, x.dtype), x).reshape(x.shape)]

    return kernel


def _lookup(keys: Sequence[Any], values: Array, default: object) -> Callable[[Array], Array]:
    """NaN finds NaN, and of equal keys the last counts."""

    def hashable(items: Any) -> list[Any]:
        return [item if item == item else None for item in np.ravel(items).tolist()]

    table = dict(zip(hashable(np.array(keys, object)), values.tolist(), strict=True))

    def look_up(x: Array) -> Array:
        found = [table.get(key, default) for key in hashable(x)]
        return np.array(found, values.dtype).reshape(x.shape)

    return look_up


def category_mapper(
    cats_strings: Sequence[str],
    cats_int64s: Integers,
    default_int64: int = -1,
    default_string: str = _UNUSED,
) -> Kernel:
    to_numbers = _lookup(cats_strings, np.array(cats_int64s, np.int64), default_int64)
    to_names = _lookup(cats_int64s, np.array(cats_strings, object), default_string)
    return lambda x: [to_names(x) if x.dtype.kind == "i" else to_numbers(x)]


def label_encoder(
    default_int64: int = -1,
    default_string: str = _UNUSED,
    default_float: float = -0.0,
    default_tensor: Array | None = None,
    classes_strings: Sequence[str] = (),
    **lists: Any,
) -> Kernel:
    if classes_strings:  # the first version
        numbers = range(len(classes_strings))
        return category_mapper(classes_strings, numbers, default_int64, default_string)

    def given(side: str) -> Array:
        for kind, dtype in _LISTS.items():
            if items := lists.get(f"{side}_{kind}"):
                return np.array(items, dtype)
        return np.asarray(lists[f"{side}_tensor"])

    values = given("values")
    default = {"i": default_int64, "f": default_float}.get(values.dtype.kind, default_string)
    chosen = default if default_tensor is None else default_tensor.item()
    look_up = _lookup(given("keys").tolist(), values, chosen)
    return lambda x: [look_up(x)]


def one_hot_encoder(
    cats_int64s: Integers = (), cats_strings: Sequence[str] = (), zeros: int = 1
) -> Kernel:
    categories = cats_int64s or cats_strings
    column_of = _lookup(categories, np.arange(len(categories)), -1)

    def kernel(x: Array) -> list[Array]:
        columns = column_of(np.trunc(x) if x.dtype.kind == "f" else x)
        if not zeros and np.any(columns < 0):
            raise ValueError(f"{x[columns < 0].tolist()[0]!r} is none of its categories")
        return [(columns[..., None] == np.arange(len(categories))).astype(np.float32)]

    return kernel


def dict_vectorizer(
    string_vocabulary: Sequence[str] = (), int64_vocabulary: Integers = ()
) -> Kernel:
    """A map is one row. A list of maps is a batch."""
    keys = string_vocabulary or int64_vocabulary

    def kernel(maps: Any) -> list[Array]:
        rows = [maps] if isinstance(maps, dict) else maps
        is_text = any(isinstance(value, str) for row in rows for value in row.values())
        table = [[row.get(key, "" if is_text else 0) for key in keys] for row in rows]
        return [np.array(table).reshape(len(rows), len(keys))]

    return kernel


def feature_vectorizer(inputdimensions: Integers) -> Kernel:
    def columns(x: Array, count: int) -> Array:
        """Cut or padded to `count`. A vector is one row."""
        rows = np.atleast_2d(x)
        kept = rows.reshape(len(rows), math.prod(rows.shape[1:]))[:, :count]
        return np.pad(kept.astype(np.float32), [(0, 0), (0, count - kept.shape[1])])

    return lambda *inputs: [
        np.hstack([columns(*pair) for pair in zip(inputs, inputdimensions, strict=True)])
    ]


def zip_map(classlabels_int64s: Integers = (), classlabels_strings: Sequence[str] = ()) -> Kernel:
    """One dictionary from labels to scores for each row."""
    named = partial(
        zip, class_labels(classlabels_int64s, classlabels_strings).tolist(), strict=True
    )
    return lambda scores: [[dict(named(row)) for row in np.atleast_2d(scores).tolist()]]
