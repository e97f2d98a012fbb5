"""Decodes the tensors stored in a model."""

import math
from collections.abc import Sequence

import numpy as np

from nnweave.errors import ModelError
from nnweave.formats import Limits, ModelSource
from nnweave.ir import NARROW_TYPES, Array, require
from nnweave_onnx.elements import Element, element_of, held_as, is_exotic
from nnweave_onnx.schema import Proto
from nnweave_onnx.wire import EXTERNAL, MIN_BYTES, OWN_FILE

_MAX_DIGITS = 20

# Where a tensor without raw bytes keeps its elements, if not in `int32_data`.
_FIELDS = {
    "float32": ("float_data", "float32"),
    "complex64": ("float_data", "float32"),
    "float64": ("double_data", "float64"),
    "complex128": ("double_data", "float64"),
    "int64": ("int64_data", "int64"),
    "uint32": ("uint64_data", "uint64"),
    "uint64": ("uint64_data", "uint64"),
    "object": ("string_data", "object"),
}


class Decoder:
    """Decodes for one build of a model, and holds the sum of its constants to the limits.

    A file can give the same bytes to any number of tensors, and a sparse one needs hardly any.
    """

    def __init__(self, source: ModelSource, limits: Limits) -> None:
        self._source, self._limits, self._total_bytes = source, limits, 0

    def reserve(self, name: str, element: Element, shape: Sequence[int]) -> str:
        """Count a constant before it is made, and describe it for messages."""
        self._limits.check("rank", len(shape), f'the tensor "{name}"')
        subject = f'the tensor "{name}" of {element}{list(shape)}'
        require(min(shape, default=0) >= 0, f"{subject} has a negative size")
        size = math.prod(shape) * held_as(element).itemsize
        self._total_bytes += size
        self._limits.check("tensor_bytes", size, subject)
        self._limits.check("memory_bytes", self._total_bytes, "the sum of the model's constants")
        return subject

    def dense(self, tensor: Proto, packed: bool = False) -> Array:
        """With `packed`, a matrix has the IR's narrow type if its rows start at whole bytes."""
        element = element_of(tensor.data_type)
        shape = tuple(tensor.dims)
        subject = self.reserve(tensor.name, element, shape)
        raw = self._external(tensor) if tensor.data_location == EXTERNAL else tensor.raw_data
        try:
            if is_exotic(element):
                narrow = NARROW_TYPES.get(element) if packed and raw and len(shape) == 2 else None
                is_exact = narrow and 8 * len(raw) == math.prod(shape) * narrow.bits
                if narrow and is_exact and shape[1] % narrow.per_item == 0:
                    return np.frombuffer(raw, narrow.dtype).reshape(shape[0], -1)
                return _decode_exotic(tensor, raw)
            flat = _from_bytes(raw, element) if raw else _from_field(tensor, element)
            require(flat.size == math.prod(shape), f"{subject} holds {flat.size} elements")
            return flat.reshape(shape)
        except ValueError as error:
            raise ModelError(f"{subject} is damaged: {error}") from error

    def sparse(self, tensor: Proto) -> Array:
        values, indices = self.dense(tensor.values), self.dense(tensor.indices)
        shape = tuple(tensor.dims)
        subject = self.reserve(tensor.values.name, values.dtype.name, shape)
        try:
            dense = np.full(shape, "" if values.dtype == object else 0, values.dtype)
            if indices.ndim == 1:
                dense.reshape(-1)[indices] = values
            else:
                dense.reshape(-1)[np.ravel_multi_index(tuple(indices.T), shape)] = values
        except (ValueError, IndexError, TypeError) as error:
            raise ModelError(f"{subject} is damaged: {error}") from error
        return dense

    def _external(self, tensor: Proto) -> memoryview:
        entries = {entry.key: entry.value for entry in tensor.external_data}
        subject = f'the external data of "{tensor.name}"'
        require("location" in entries, f"{subject} has no location")
        contents = external_file(self._source, entries["location"])
        offset, length = entries.get("offset", "0"), entries.get("length", "0")
        require(
            all(text.isdecimal() and len(text) <= _MAX_DIGITS for text in (offset, length)),
            f"{subject} needs whole numbers for its offset and length, not {offset!r}, {length!r}",
        )
        start = int(offset)
        stop = start + int(length) if "length" in entries else len(contents)
        require(
            start <= stop <= len(contents),
            f"{subject} lies at bytes {start} to {stop}, but {entries['location']!r} has only "
            f"{len(contents)}; it may be cut short",
        )
        return contents[start:stop].data


def external_file(source: ModelSource, location: str) -> Array:
    return source.view(None if location == OWN_FILE else location)


def _from_bytes(raw: bytes | memoryview, element: str) -> Array:
    if element == "bool":  # generated code relies on booleans being 0 or 1
        return np.asarray(np.frombuffer(raw, np.uint8) != 0)
    flat = np.frombuffer(raw, element)
    # A file does not align its tensors. Packing copies the large ones anyway, one at a time.
    return flat if flat.nbytes >= MIN_BYTES else np.require(flat, requirements="A")


def _from_field(tensor: Proto, element: str) -> Array:
    field, field_type = _FIELDS.get(element, ("int32_data", "int32"))
    numbers = np.array(getattr(tensor, field), field_type)
    if element == "float16":
        return numbers.astype(np.uint16).view(element)
    return numbers.view(element) if "complex" in element else numbers.astype(element, copy=False)


def _decode_exotic(tensor: Proto, raw: bytes | memoryview) -> Array:
    import onnx

    whole = onnx.TensorProto(dims=tensor.dims, data_type=tensor.data_type)
    if raw:
        whole.raw_data = bytes(raw)
    whole.int32_data.extend(tensor.int32_data)
    return onnx.numpy_helper.to_array(whole)
