"""Custom operators' options, and the operators that users supply."""

import math
from dataclasses import fields
from typing import TYPE_CHECKING, Any, TypeVar

from nnweave import CustomOperator
from nnweave.formats import TensorSpec
from nnweave.ir import Array, Value, require
from nnweave_tflite.read.call import OperatorCall, Reader

if TYPE_CHECKING:
    from _typeshed import DataclassInstance

_Options = TypeVar("_Options", bound="DataclassInstance")
_FLEXBUFFER_MAP = 9
_MAX_TYPED_BYTES = 4096  # operators can share their options, and each decodes them anew


def _flexbuffer_options(raw: Array) -> dict[str, Any] | None:
    """The options as a dictionary, or `None` if they are not a FlexBuffer map."""
    if raw.size < 3 or raw[-2] >> 2 != _FLEXBUFFER_MAP:
        return None
    from flatbuffers import flexbuffers

    allowance = raw.size

    def plain(item: Any) -> Any:
        nonlocal allowance  # a damaged buffer can refer to itself, or claim any length
        allowance -= 1
        if allowance < 0:
            raise ValueError("it holds more items than bytes")
        if item.IsMap:
            keys, values = item.AsMap.Keys, item.AsMap.Values
            return {str(plain(keys[i])): plain(values[i]) for i in range(len(keys))}
        if item.IsVector or item.IsTypedVector:
            vector = item.AsVector if item.IsVector else item.AsTypedVector
            return [plain(vector[i]) for i in range(len(vector))]
        return item.Value

    try:
        options: dict[str, Any] = plain(flexbuffers.GetRoot(raw.tobytes()))
    except Exception:  # the library lets whatever a bad offset causes escape
        return None
    return options


def typed_options(call: OperatorCall, kind: type[_Options]) -> _Options:
    """The options as a dataclass of numbers."""
    raw = call.operation.custom_options
    require(raw.size <= _MAX_TYPED_BYTES, f"its few options cannot take {raw.size:,} bytes")
    stated = _flexbuffer_options(raw) or {}
    given = {spec.name: stated.get(spec.name, spec.default) for spec in fields(kind)}
    for spec in fields(kind):
        value = given[spec.name]
        is_number = isinstance(value, (int, float) if spec.type is float else int)
        require(is_number and math.isfinite(value), f"its option {spec.name} must be a number")
    return kind(**given)


def user_reader(operator: CustomOperator) -> Reader:
    """Options that are not a FlexBuffer map reach the function as `options`, in bytes."""

    def read(call: OperatorCall, *inputs: Value | None) -> tuple[Value, ...]:
        raw = call.operation.custom_options
        attributes = _flexbuffer_options(raw)
        if attributes is None:
            attributes = {"options": raw.tobytes()} if raw.size else {}
        declared = [
            TensorSpec(tensor.name, tensor.dtype, tensor.free_shape, tensor.quant)
            for tensor in call.operation.outputs
        ]
        return operator.apply(call.b, [x for x in inputs if x], attributes, declared)

    return read
