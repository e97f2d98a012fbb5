"""FlatBuffers schemas as data, and a reader that checks every offset.

The generated bindings are not used: they take longer to import than a model takes to load, and
they trust the file.
"""

import struct
from collections.abc import Mapping
from typing import Any, Literal, NamedTuple, TypeAlias

import numpy as np

from nnweave.errors import ModelError, UnsupportedError

Record: TypeAlias = dict[str, Any]
"""A table's fields by name. The member of a union also has its table's name under `kind`."""

SCALARS = {
    "bool": struct.Struct("<?"),
    "i8": struct.Struct("<b"),
    "u8": struct.Struct("<B"),
    "u16": struct.Struct("<H"),
    "i32": struct.Struct("<i"),
    "u32": struct.Struct("<I"),
    "i64": struct.Struct("<q"),
    "u64": struct.Struct("<Q"),
    "f32": struct.Struct("<f"),
}
_ENUM_STORAGE = "i8"
_DECODED_BYTES_PER_BYTE = 4  # files may share a table or a string, but only so often
_TABLE_BYTES = 20  # what a listed table counts for: a list of nothing but repeats is too much


class Field(NamedTuple):
    """`target` names the scalar type, enum, table or union that the field holds."""

    name: str
    slot: int
    form: Literal[
        "scalar", "enum", "string", "array", "numbers", "strings", "table", "tables", "union"
    ]
    target: str
    default: Any

    @property
    def value_slot(self) -> int:
        """A union's tag is in `slot`, and its table in the next."""
        return self.slot + 1 if self.form == "union" else self.slot

    @property
    def scalar(self) -> struct.Struct:
        return SCALARS[_ENUM_STORAGE if self.form == "enum" else self.target]


class Schema:
    """Tables are written as `name:type=default` in slot order, with `_` for a slot to ignore.

    `[type]` is a vector that is read as a list, and `{type}` one that is read as a NumPy view.
    """

    def __init__(
        self,
        identifier: bytes,
        root: str,
        tables: Mapping[str, str],
        enums: Mapping[str, Mapping[int, str]],
        unions: Mapping[str, Mapping[int, str]],
    ) -> None:
        self.identifier, self.root = identifier, root
        self.tables, self.enums, self.unions = tables, enums, unions
        self._fields: dict[str, list[Field]] = {}

    def fields(self, table: str) -> list[Field]:
        if table not in self._fields:
            fields = []
            slot = 0
            for text in self.tables.get(table, "").split():
                if text != "_":
                    fields.append(self._parse(text, slot))
                    slot = fields[-1].value_slot
                slot += 1
            self._fields[table] = fields
        return self._fields[table]

    def defaults(self, table: str) -> Record:
        return {field.name: field.default for field in self.fields(table)}

    def _parse(self, text: str, slot: int) -> Field:
        name, _, rest = text.partition(":")
        type_, _, default = rest.partition("=")
        inner = type_.strip("[]{}")
        if type_.startswith("{"):
            return Field(name, slot, "array", inner, np.empty(0, SCALARS[inner].format))
        if type_ == "[str]":
            return Field(name, slot, "strings", inner, ())
        if type_.startswith("["):
            return Field(name, slot, "numbers" if inner in SCALARS else "tables", inner, ())
        if type_ in SCALARS:
            return Field(name, slot, "scalar", type_, int(default or 0))
        if type_ in self.enums:
            return Field(name, slot, "enum", type_, self.enums[type_][int(default or 0)])
        if type_ == "str":
            return Field(name, slot, "string", type_, "")
        return Field(name, slot, "union" if type_ in self.unions else "table", type_, None)


def unpack(schema: Schema, data: memoryview) -> Record:
    """The root table. Arrays are views of `data`."""
    reader = _Reader(schema, data)
    try:
        return reader.table(schema.root, reader.follow(0))
    except struct.error as error:
        raise reader.damaged("an offset points past its end") from error


class _Reader:
    def __init__(self, schema: Schema, data: memoryview) -> None:
        self.schema, self.data = schema, data
        self.allowance = _DECODED_BYTES_PER_BYTE * len(data)
        self.layouts: dict[tuple[str, int], tuple[Record, list[tuple[Field, int, int]]]] = {}

    def damaged(self, finding: str) -> ModelError:
        return ModelError(
            f"the file ({len(self.data):,} bytes) is cut short or damaged: {finding}; "
            "download or export it again"
        )

    def spend(self, count: int) -> None:
        self.allowance -= count
        if self.allowance < 0:
            raise self.damaged("it refers to far more than it holds")

    def number(self, type_: str, position: int) -> int:
        value: int = SCALARS[type_].unpack_from(self.data, position)[0]
        return value

    def follow(self, position: int) -> int:
        return position + self.number("u32", position)

    def table(self, name: str, position: int) -> Record:
        key = name, position - self.number("i32", position)
        if key not in self.layouts:
            self.layouts[key] = self.schema.defaults(name), self.layout(*key)
        defaults, present = self.layouts[key]
        record = defaults.copy()
        for field, offset, tag_offset in present:
            if field.form != "union":
                record[field.name] = self.value(field, position + offset)
            elif tag := self.number("u8", position + tag_offset):
                kind = self.schema.unions[field.target].get(tag, "")
                record[field.name] = self.table(kind, self.follow(position + offset))
                record[field.name]["kind"] = kind
        return record

    def layout(self, name: str, vtable: int) -> list[tuple[Field, int, int]]:
        """The fields that a vtable lists, with their offsets and those of their union tags."""
        if vtable < 0:
            raise self.damaged("an offset points before its start")
        slots = (self.number("u16", vtable) - 4) // 2

        def offset(slot: int) -> int:
            return self.number("u16", vtable + 4 + 2 * slot) if slot < slots else 0

        found = ((f, offset(f.value_slot), offset(f.slot)) for f in self.schema.fields(name))
        return [
            (field, value_at, tag_at) for field, value_at, tag_at in found if value_at and tag_at
        ]

    def value(self, field: Field, position: int) -> Any:
        if field.form == "scalar":
            return self.number(field.target, position)
        if field.form == "enum":
            number = self.number(_ENUM_STORAGE, position)
            if number not in self.schema.enums[field.target]:
                raise UnsupportedError(
                    f"{number} is not a known {field.target}: "
                    "the file is damaged, or newer than this reader"
                )
            return self.schema.enums[field.target][number]
        position = self.follow(position)
        if field.form == "table":
            return self.table(field.target, position)
        return self.vector(field, position)

    def vector(self, field: Field, position: int) -> Any:
        count = self.number("u32", position)
        start = position + 4
        item = SCALARS.get(field.target, SCALARS["u8" if field.form == "string" else "u32"])
        end = start + count * item.size
        if end > len(self.data):
            raise self.damaged(f"`{field.name}` would end at byte {end:,}")
        if field.form in ("tables", "strings"):
            self.spend(count * _TABLE_BYTES)
        elif field.target != "u8":  # raw bytes stay views, but scales and sizes get copied
            self.spend(end - start)
        if field.form == "array":
            return np.frombuffer(self.data, item.format, count, start)
        if field.form == "string":
            return str(self.data[start:end], "utf-8", "replace")
        if field.form == "numbers":
            return list(struct.unpack_from(f"<{count}{item.format[1]}", self.data, start))
        if field.form == "strings":
            text = field._replace(form="string")
            return [self.vector(text, self.follow(at)) for at in range(start, end, 4)]
        return [self.table(field.target, self.follow(at)) for at in range(start, end, 4)]
