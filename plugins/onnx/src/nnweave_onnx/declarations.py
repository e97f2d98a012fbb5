"""What the file declares of a graph's inputs and outputs."""

import numpy as np

from nnweave.formats import ANY_RANK, TensorSpec
from nnweave_onnx.elements import element_of, stored_as
from nnweave_onnx.names import unnamed_size
from nnweave_onnx.schema import Proto

_PLACEHOLDERS = {"", "?", "None", "-1"}


def is_tensor(info: Proto) -> bool:
    return bool(info.type.tensor_type.elem_type)


def declared_spec(info: Proto | None) -> TensorSpec | None:
    """A tensor's type and shape, if the file gives both."""
    if info is None or not is_tensor(info) or not info.type.tensor_type.HasField("shape"):
        return None
    return edge_spec(info)


def edge_spec(info: Proto) -> TensorSpec:
    """An input or output for the session; a sequence, map or optional is an object scalar."""
    if not is_tensor(info):
        return TensorSpec(info.name, np.dtype(object), ())
    tensor = info.type.tensor_type
    shape = (_size(dim, unnamed_size(info.name, axis)) for axis, dim in enumerate(tensor.shape.dim))
    known = tuple(shape) if tensor.HasField("shape") else ANY_RANK
    return TensorSpec(info.name, stored_as(element_of(tensor.elem_type)), known)


def inputs_with_defaults(model: Proto) -> list[Proto]:
    """Those that are initializers too. Before IR version 4 all weights had to be, and are fixed."""
    defaults = {tensor.name for tensor in model.graph.initializer if model.ir_version >= 4}
    return [info for info in model.graph.input if info.name in defaults]


def _size(dim: Proto, own_name: str) -> int | str:
    if dim.HasField("dim_value") and dim.dim_value >= 0:
        return int(dim.dim_value)
    return own_name if dim.dim_param in _PLACEHOLDERS else str(dim.dim_param)
