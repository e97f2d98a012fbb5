"""Takes large tensors out of a serialized model, since protobuf would copy each as it parses.

Each becomes a tensor with external data, whose location is the model's own file.
"""

from collections.abc import Iterator
from itertools import islice
from typing import NamedTuple

from nnweave_onnx.schema import message_class

EXTERNAL = 1
OWN_FILE = "\0"
"""The location of such a tensor, which no path can be."""
MIN_BYTES = 1 << 18

_WAYS_TO_TENSORS = {
    "model": {7: "graph"},
    "graph": {1: "node", 5: "tensor"},
    "node": {5: "attribute"},
    "attribute": {5: "tensor", 6: "graph"},
}
_TENSOR, _RAW_DATA, _EXTERNAL_DATA = 5, 9, 13
_VARINT, _LENGTH_PREFIXED = 0, 2
_FIXED_BYTES = {1: 8, 5: 4}
_MAX_FIELDS = 128


class _Field(NamedTuple):
    tag: int
    start: int
    payload: int
    end: int


def without_large_tensors(model: memoryview) -> bytes | memoryview:
    try:
        return _message(model, "model", 0, len(model))
    except (LookupError, ValueError):  # protobuf will name the damage
        return model


def _message(data: memoryview, kind: str, start: int, end: int) -> bytes | memoryview:
    if end - start < MIN_BYTES or (kind in ("attribute", "tensor") and _is_list(data, start, end)):
        return data[start:end]
    if kind == "tensor":
        return _tensor(data, start, end)
    if kind == "attribute" and sum(f.tag >> 3 == _TENSOR for f in _fields(data, start, end)) > 1:
        return data[start:end]  # protobuf merges them into one tensor
    pieces: list[bytes | memoryview] = []
    for field in _fields(data, start, end):
        inner_kind = _WAYS_TO_TENSORS[kind].get(field.tag >> 3)
        if inner_kind and field.end - field.payload >= MIN_BYTES:
            inner = _message(data, inner_kind, field.payload, field.end)
            pieces += data[start : field.start], _varint(field.tag), _varint(len(inner)), inner
            start = field.end
    return b"".join([*pieces, data[start:end]])


def _is_list(data: memoryview, start: int, end: int) -> bool:
    """Whether it has a field for each element, which only protobuf reads quickly."""
    return any(islice(_fields(data, start, end), _MAX_FIELDS, None))


def _tensor(data: memoryview, start: int, end: int) -> bytes | memoryview:
    contents = [f for f in _fields(data, start, end) if f.tag >> 3 in (_RAW_DATA, _EXTERNAL_DATA)]
    if [field.tag for field in contents] != [_RAW_DATA << 3 | _LENGTH_PREFIXED]:
        return data[start:end]
    (raw,) = contents
    place = {"location": OWN_FILE, "offset": raw.payload, "length": raw.end - raw.payload}
    entries = [{"key": key, "value": str(value)} for key, value in place.items()]
    reference = message_class("TensorProto")(external_data=entries, data_location=EXTERNAL)
    return b"".join([data[start : raw.start], data[raw.end : end], reference.SerializeToString()])


def _fields(data: memoryview, start: int, end: int) -> Iterator[_Field]:
    while start < end:
        tag, payload = _read_varint(data, start)
        if tag & 7 == _VARINT:
            _, stop = _read_varint(data, payload)
        elif tag & 7 == _LENGTH_PREFIXED:
            length, payload = _read_varint(data, payload)
            stop = payload + length
        else:
            stop = payload + _FIXED_BYTES[tag & 7]
        if stop > end:
            raise ValueError("a field runs past its message")
        yield _Field(tag, start, payload, stop)
        start = stop


def _read_varint(data: memoryview, position: int) -> tuple[int, int]:
    """The number, and the position after it."""
    number = 0
    for count, byte in enumerate(data[position : position + 10]):
        number |= (byte & 0x7F) << 7 * count
        if byte < 0x80:
            return number, position + count + 1
    raise ValueError("a number does not end")


def _varint(number: int) -> bytes:
    *low, high = (number >> shift & 0x7F for shift in range(0, number.bit_length() or 1, 7))
    return bytes([*(part | 0x80 for part in low), high])
