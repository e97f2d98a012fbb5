"""Reads a node's attributes by name and kind."""

from collections.abc import Mapping
from typing import Any, TypeVar

import numpy as np

from nnweave.errors import ModelError, UnsupportedError
from nnweave.ir import Array, DType, require
from nnweave_onnx.decoding import Decoder
from nnweave_onnx.elements import Element, element_of
from nnweave_onnx.schema import Proto

_T = TypeVar("_T")

REQUIRED: Any = object()

# AttributeProto's type codes and the fields that go with them.
_FIELDS = {
    1: "f",
    2: "i",
    3: "s",
    4: "t",
    5: "g",
    6: "floats",
    7: "ints",
    8: "strings",
    11: "sparse_tensor",
}
_KINDS = {
    "f": "a float",
    "i": "an integer",
    "s": "a string",
    "t": "a tensor",
    "g": "a graph",
    "sparse_tensor": "a sparse tensor",
}


class Attributes:
    """A node's attributes. One that stays `unread` fails the load, as it might matter."""

    def __init__(self, node: Proto, arguments: Mapping[str, Proto], decoder: Decoder) -> None:
        """In a function, an attribute may refer to one of the `arguments` of its call."""
        self.decoder = decoder
        self.attributes: dict[str, Proto] = {}
        for attribute in node.attribute:
            reference = attribute.ref_attr_name
            given = arguments.get(reference) if reference else attribute
            if given is not None:
                self.attributes[attribute.name] = given
        self.unread = set(self.attributes)

    def attribute(self, name: str) -> Any:
        """An attribute of any kind, as a Python value or array."""
        self.unread.discard(name)
        attribute = self.attributes[name]
        if attribute.type not in _FIELDS:
            raise UnsupportedError(f'the attribute "{name}" is of unknown kind {attribute.type}')
        value = getattr(attribute, field := _FIELDS[attribute.type])
        match field:
            case "s":
                return value.decode(errors="surrogateescape")
            case "strings":
                return tuple(item.decode(errors="surrogateescape") for item in value)
            case "floats" | "ints":
                return tuple(value)
            case "t":
                return self.decoder.dense(value)
            case "sparse_tensor":
                return self.decoder.sparse(value)
        return value

    def ignore(self, *names: str) -> None:
        """Accept attributes that cannot change the result."""
        self.unread.difference_update(names)

    def integer(self, name: str, default: _T = REQUIRED) -> int | _T:
        return self._read(name, "i", default)  # type: ignore[no-any-return]

    def integers(self, name: str, default: _T = REQUIRED) -> tuple[int, ...] | _T:
        return self._read(name, "ints", default)  # type: ignore[no-any-return]

    def real(self, name: str, default: _T = REQUIRED) -> float | _T:
        return self._read(name, "f", default)  # type: ignore[no-any-return]

    def reals(self, name: str, default: _T = REQUIRED) -> tuple[float, ...] | _T:
        return self._read(name, "floats", default)  # type: ignore[no-any-return]

    def text(self, name: str, default: _T = REQUIRED) -> str | _T:
        return self._read(name, "s", default)  # type: ignore[no-any-return]

    def texts(self, name: str, default: _T = REQUIRED) -> tuple[str, ...] | _T:
        return self._read(name, "strings", default)  # type: ignore[no-any-return]

    def array(self, name: str, dtype: DType) -> Array:
        """A list of integers, floats or strings, which may be long. It is empty if absent."""
        if dtype.hasobject:
            return np.array(self.texts(name, ()), dtype)
        return np.array(self._items(name, "floats" if dtype.kind == "f" else "ints"), dtype)

    def codes(self, name: str, options: Mapping[str, int]) -> Array:
        """As `choice`, for a long list."""
        encoded = {key.encode(): code for key, code in options.items()}
        try:
            return np.fromiter(map(encoded.__getitem__, self._items(name, "strings")), np.int8)
        except KeyError as error:
            raise ModelError(f"{name} must be of {', '.join(options)}, but has {error}") from None

    def tensor(self, name: str, default: _T = REQUIRED) -> Array | _T:
        return self._read(name, "t", default)  # type: ignore[no-any-return]

    def sparse_tensor(self, name: str) -> Array:
        return self._read(name, "sparse_tensor", REQUIRED)  # type: ignore[no-any-return]

    def graph(self, name: str) -> Proto:
        return self._read(name, "g", REQUIRED)

    def flag(self, name: str, default: bool = False) -> bool:
        return bool(self.integer(name, default))

    def choice(self, name: str, options: Mapping[str, _T], default: str = REQUIRED) -> _T:
        key = self.text(name, default)
        require(key in options, f"{name} must be one of {', '.join(options)}, but is {key!r}")
        return options[key]

    def keyword(self, name: str, default: str, *others: str) -> Any:
        """A string attribute that has few valid values."""
        return self.choice(name, {option: option for option in (default, *others)}, default)

    def element_attribute(self, name: str, default: Element = REQUIRED) -> Element:
        if default is not REQUIRED and not self.integer(name, 0):  # 0 is the code for no type
            return default
        return element_of(self.integer(name))

    def _items(self, name: str, field: str) -> Any:
        return getattr(self.attributes[name], field) if self._has(name, field) else ()

    def _read(self, name: str, field: str, default: Any) -> Any:
        if self._has(name, field):
            return self.attribute(name)
        if default is REQUIRED:
            raise ModelError(f'the attribute "{name}" is missing')
        return default

    def _has(self, name: str, field: str) -> bool:
        if name not in self.attributes:
            return False
        require(
            _FIELDS.get(self.attributes[name].type) == field,
            f'the attribute "{name}" must be {_KINDS.get(field, f"a list of {field}")}',
        )
        self.unread.discard(name)
        return True
