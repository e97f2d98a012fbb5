"""Writes records as a FlatBuffer."""

from typing import Any

import flatbuffers
import numpy as np
from flatbuffers import number_types

from nnweave.errors import LimitError
from nnweave_tflite.format.flat import Field, Record, Schema

ARRAY_ALIGNMENT = 16  # runtimes map the file and read weights with vector loads

_FLAGS = {
    "?": number_types.BoolFlags,
    "b": number_types.Int8Flags,
    "i": number_types.Int32Flags,
    "I": number_types.Uint32Flags,
    "q": number_types.Int64Flags,
    "Q": number_types.Uint64Flags,
    "f": number_types.Float32Flags,
}


class _Builder(flatbuffers.Builder):  # type: ignore[misc]
    def __init__(self) -> None:
        super().__init__()
        self.vectors: dict[tuple[str, bytes], int] = {}
        """Equal shapes and zero points are stored once. They can be a fifth of a small file."""


def pack(schema: Schema, root: Record) -> bytes:
    """The file for a root table. Fields that a record leaves out take their defaults."""
    builder = _Builder()
    try:
        builder.Finish(_table(builder, schema, schema.root, root), schema.identifier)
    except flatbuffers.builder.BuilderSizeError as error:
        raise LimitError("the model is over the 2 GB that a FlatBuffer holds") from error
    return bytes(builder.Output())


def _table(builder: _Builder, schema: Schema, name: str, record: Record) -> int:
    fields = [field for field in schema.fields(name) if record.get(field.name) is not None]
    assert record.keys() <= {"kind", *schema.defaults(name)}, f"{name} lacks one of {list(record)}"
    children = {
        field.name: _child(builder, schema, field, record[field.name])
        for field in fields
        if field.form not in ("scalar", "enum") and record[field.name] is not field.default
    }
    builder.StartObject(max((field.value_slot + 1 for field in fields), default=0))
    for field in fields:
        value = record[field.name]
        if field.form == "union":
            builder.PrependUint8Slot(field.slot, _number(schema.unions, field, value["kind"]), 0)
        if field.name in children:
            builder.PrependUOffsetTRelativeSlot(field.value_slot, children[field.name], 0)
        elif field.form in ("scalar", "enum") and value != field.default:
            number = _number(schema.enums, field, value) if field.form == "enum" else value
            builder.PrependSlot(_FLAGS[field.scalar.format[1]], field.slot, number, None)
    return int(builder.EndObject())


def _child(builder: _Builder, schema: Schema, field: Field, value: Any) -> int:
    if field.form == "string":
        return int(builder.CreateString(value))
    if field.form in ("table", "union"):
        return _table(builder, schema, value.get("kind", field.target), value)
    if field.form in ("tables", "strings"):
        item = field._replace(form="table" if field.form == "tables" else "string")
        offsets = [_child(builder, schema, item, each) for each in value]
        builder.StartVector(4, len(offsets), 4)
        for offset in reversed(offsets):
            builder.PrependUOffsetTRelative(offset)
        return int(builder.EndVector())
    array = np.asarray(value, field.scalar.format)
    if field.form == "array" and array.itemsize == 1:
        builder.Prep(ARRAY_ALIGNMENT, array.nbytes)
        return int(builder.CreateNumpyVector(array))
    if (key := (array.dtype.str, array.tobytes())) not in builder.vectors:
        builder.vectors[key] = int(builder.CreateNumpyVector(array))
    return builder.vectors[key]


def _number(names: Any, field: Field, name: str) -> int:
    return int(next(number for number, known in names[field.target].items() if known == name))
