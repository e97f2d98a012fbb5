"""Reads .npy and .npz files, whole or a row at a time, and checks what they declare first."""

import io
import math
import zipfile
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import IO, Any

import numpy as np
from numpy.lib import format as npy

from nnweave import RuntimeConfig
from nnweave.errors import InputError
from nnweave.formats import Limits
from nnweave.ir import Array
from nnweave_cli.files.faults import UnknownFileError, blaming, head_of

ZIP_SIGNATURES = b"PK\x03\x04", b"PK\x05\x06"
MAX_HEADER_BYTES = 16 << 10
"""More than NumPy accepts. Left to itself, it reads a header of any length before refusing it."""


class StoredArray:
    """An array in a file, of which only the header has been read. Iterating gives its rows."""

    def __init__(self, name: str, opener: Callable[[], IO[bytes]], file_bytes: int) -> None:
        self.name = name
        self._opener = opener
        with blaming(name), opener() as file:
            header = io.BytesIO(file.read(MAX_HEADER_BYTES))
            is_version_1 = npy.read_magic(header) == (1, 0)
            read = npy.read_array_header_1_0 if is_version_1 else npy.read_array_header_2_0
            self.shape, self._is_fortran, self._dtype = read(header)
            self._start = header.tell()
            if self._dtype.hasobject:
                raise InputError(
                    "it holds pickled objects, which could run code; save an array of numbers"
                )
            self.nbytes = math.prod(self.shape) * self._dtype.itemsize
            if min(self.shape, default=0) < 0 or self.nbytes > file_bytes - self._start:
                raise InputError(
                    f"it is damaged or cut short: it declares {self._dtype}{list(self.shape)}, "
                    f"but holds {file_bytes - self._start:,} bytes"
                )

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        (whole,) = self._pieces(1, self.shape)
        return whole

    def __iter__(self) -> Iterator[Array]:
        if self._is_fortran:  # each row is spread over the whole file
            return iter(np.asarray(self))
        return self._pieces(self.shape[0], self.shape[1:])

    def _pieces(self, count: int, shape: tuple[int, ...]) -> Iterator[Array]:
        """The contents as `count` arrays of `shape`, in C order and the machine's byte order."""
        size = math.prod(shape) * self._dtype.itemsize
        with blaming(self.name), self._opener() as file:
            check_bytes(size, f"{self._dtype}{list(shape)}")
            file.read(self._start)  # seeking would turn off an archive's checksum
            for _ in range(count):
                piece = np.frombuffer(file.read(size), self._dtype)
                piece = piece.reshape(shape, order="F" if self._is_fortran else "C")
                yield piece.astype(self._dtype.newbyteorder("="), "C", copy=False)


def check_bytes(size: int, subject: str) -> None:
    """Only a size past the default limit is worth reading the configuration for."""
    if size > Limits().tensor_bytes:
        RuntimeConfig().limits.check("tensor_bytes", size, subject)


def open_arrays(path: Path) -> dict[str, StoredArray] | None:
    """The arrays of an .npz, or an .npy's under the name "". `None` for other kinds of file."""
    head = head_of(path)
    if head.startswith(npy.MAGIC_PREFIX):
        return {"": StoredArray(str(path), lambda: path.open("rb"), path.stat().st_size)}
    if not head.startswith(ZIP_SIGNATURES):
        return None
    with blaming(path):
        archive = zipfile.ZipFile(path)  # it closes with the last of its arrays
        members = [each for each in archive.infolist() if _is_array(each.filename)]
        if not members:
            raise UnknownFileError("it is a zip archive, but not an .npz of arrays")
    return {
        each.filename.removesuffix(".npy"): StoredArray(
            f"{path}, {each.filename}", partial(archive.open, each), each.file_size
        )
        for each in members
    }


def _is_array(member: str) -> bool:
    """macOS adds a `._` twin of each file to an archive."""
    return member.endswith(".npy") and not member.rpartition("/")[2].startswith("._")
