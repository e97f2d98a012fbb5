"""The header of a GGUF file: its metadata, and where its tensors lie.

The `gguf` package's reader takes seconds and hundreds of megabytes for a vocabulary, and believes
every count in the file. This one reads only as far as it is asked to, and checks each size.
"""

import struct
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from nnweave.errors import ModelError, UnsupportedError
from nnweave.ir import require
from nnweave_llm.settings import Settings

_NUMBERS = dict(enumerate("BbHhIif?")) | {10: "Q", 11: "q", 12: "d"}
"""The letter in `struct` and NumPy for each of GGUF's types of number."""
_STRING, _ARRAY = 8, 9
_LENGTH = struct.Struct("<Q")
_VERSIONS = 2, 3
_MAX_RANK = 4
_MAX_ENTRIES = 1 << 16
_MAX_STRINGS = 1 << 24
_MAX_BYTES = 1 << 28
_FIRST_READ = 1 << 14
_DEFAULT_ALIGNMENT = 32


class TensorInfo(NamedTuple):
    shape: tuple[int, ...]
    """In NumPy's order, which is the reverse of the file's."""
    type_id: int
    offset: int
    """From the start of the file."""


class Strings(NamedTuple):
    """An array of strings, which is decoded only if it is used."""

    offset: int
    size: int

    def __repr__(self) -> str:
        return f"{self.size} strings"


class Header(Settings):
    """`read_start(size)` gives at most that many of the file's first bytes."""

    def __init__(self, read_start: Callable[[int], bytes | memoryview]) -> None:
        super().__init__(self._find)
        self._read_start = read_start
        self._data: bytes | memoryview = b""
        self._at = 0
        self._values: dict[str, Any] = {}
        magic, version = self._unpack("4sI")
        require(magic == b"GGUF", f"expected a GGUF file, but it starts with {magic!r}")
        if version not in _VERSIONS:
            found = f"version {version}" if version & 0xFFFF else "big-endian"
            raise UnsupportedError(f"expected GGUF 2 or 3, little-endian, but the file is {found}")
        self._tensor_count, self._key_count = self._unpack("QQ")
        most = max(self._tensor_count, self._key_count)
        require(most <= _MAX_ENTRIES, f"the header cannot have {most:,} entries")

    def strings(self, key: str) -> list[str]:
        """Bytes that are not UTF-8 become surrogates, as in `os.fsdecode`."""
        at, size = self.get(key, Strings)
        data, strings = self._data, []
        for _ in range(size):
            start = at + _LENGTH.size
            at = start + _LENGTH.unpack_from(data, at)[0]
            strings.append(str(data[start:at], "utf-8", "surrogateescape"))
        return strings

    def read_tensors(self) -> dict[str, TensorInfo]:
        """Call it once. It does not check that their data is in the file."""
        while len(self._values) < self._key_count:
            self._read_entry()
        tensors = {}
        for _ in range(self._tensor_count):
            name, (rank,) = self._string(), self._unpack("I")
            require(name not in tensors, f"there are two tensors named {name!r}")
            require(rank <= _MAX_RANK, f"the tensor {name!r} cannot have {rank} axes")
            tensors[name] = TensorInfo(self._unpack(f"{rank}Q")[::-1], *self._unpack("IQ"))
        alignment = self.count("general.alignment", _DEFAULT_ALIGNMENT)
        require(alignment.bit_count() == 1, f"the alignment {alignment} is not a power of 2")
        start = self._at + -self._at % alignment
        for name, info in tensors.items():
            require(info.offset % alignment == 0, f"the tensor {name!r} is not aligned")
        return {name: x._replace(offset=start + x.offset) for name, x in tensors.items()}

    def _find(self, key: str) -> Any:
        while key not in self._values and len(self._values) < self._key_count:
            self._read_entry()
        return self._values.get(key)

    def _read_entry(self) -> None:
        key, (kind,) = self._string(), self._unpack("I")
        require(key not in self._values, f"there are two settings named {key!r}")
        if kind == _ARRAY:
            self._values[key] = self._array(key)
        elif kind == _STRING:
            self._values[key] = self._string()
        else:
            (self._values[key],) = self._unpack(_letter(key, kind))

    def _array(self, key: str) -> Any:
        kind, size = self._unpack("IQ")
        if kind != _STRING:
            dtype = np.dtype("<" + _letter(key, kind))
            start = self._advance(size * dtype.itemsize)
            return np.frombuffer(self._data, dtype, size, start)
        require(size <= _MAX_STRINGS, f"{key!r} cannot have {size:,} strings")
        strings, at, unpack = Strings(self._at, size), self._at, _LENGTH.unpack_from
        for _ in range(size):
            if at + _LENGTH.size > len(self._data):
                self._read_to(at + _LENGTH.size)
            at += _LENGTH.size + unpack(self._data, at)[0]
        self._advance(at - self._at)
        return strings

    def _string(self) -> str:
        start = self._advance(*self._unpack("Q"))
        return str(self._data[start : self._at], "utf-8", "replace")

    def _unpack(self, letters: str) -> tuple[Any, ...]:
        start = self._advance(struct.calcsize("<" + letters))
        return struct.unpack_from("<" + letters, self._data, start)

    def _advance(self, size: int) -> int:
        """Pass over this many bytes, and give their offset."""
        start, self._at = self._at, self._at + size
        if self._at > len(self._data):
            self._read_to(self._at)
        return start

    def _read_to(self, end: int) -> None:
        require(end <= _MAX_BYTES, f"its header cannot have {end:,} bytes; it is damaged")
        self._data = self._read_start(max(2 * end, _FIRST_READ))
        if end > len(self._data):
            raise ModelError(
                f"its header needs {end:,} bytes, but the file has {len(self._data):,}; "
                "it is damaged or cut short"
            )


def _letter(key: str, kind: int) -> str:
    require(kind in _NUMBERS, f"the setting {key!r} has the unknown type {kind}")
    return _NUMBERS[kind]
