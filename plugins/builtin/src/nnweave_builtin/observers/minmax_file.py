"""onert's `minmax.bin`, version 1: a header that counts runs, then each run's records."""

import itertools
import os
import struct
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO, NamedTuple

import numpy as np

from nnweave import platform
from nnweave.errors import InputError
from nnweave.ir import Array

MAGIC, VERSION = b"DMMO", 1
RECORD = np.dtype(
    [("model", "<u4"), ("subgraph", "<u4"), ("index", "<u4"), ("min", "<f4"), ("max", "<f4")]
)
_HEADER = struct.Struct("<4sII")
_COUNTS = struct.Struct("<II")


class MinMaxRun(NamedTuple):
    """One execution of a subgraph, as arrays of `RECORD`. An input's index is its position."""

    operators: Array
    inputs: Array


class MinMaxFile:
    """Any number of threads and processes may read and append at once.

    Runs are written before the header counts them, so a killed writer leaves at most a tail that
    readers ignore and the next writer drops.
    """

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(path).absolute()
        self._checked = 0, _HEADER.size
        """How many runs were there at the last append, and where they ended."""

    def is_one(self) -> bool:
        """Whether the file starts as this format does."""
        with self._naming_faults(), self.path.open("rb") as file:
            return file.read(len(MAGIC)) == MAGIC

    def __iter__(self) -> Iterator[MinMaxRun]:
        """The runs that are there at the start, one at a time."""
        with self._naming_faults(), self.path.open("rb") as file:
            for number, (operators, inputs) in enumerate(_walk(file, 0, _read_count(file))):
                records = np.frombuffer(file.read((operators + inputs) * RECORD.itemsize), RECORD)
                if not (records["min"] <= records["max"]).all():
                    raise _Fault(f"run {number} is damaged: a minimum is above its maximum")
                yield MinMaxRun(records[:operators], records[operators:])

    def append(self, runs: Iterable[MinMaxRun]) -> int:
        """Add all the runs or none, creating the file if need be. Returns how many it holds."""
        is_new = not os.path.lexists(self.path)
        with self._naming_faults(), locked(self.path) as descriptor:
            is_new = is_new and not os.fstat(descriptor).st_size  # unless another writer was faster
            try:
                return self._append(descriptor, runs)
            except BaseException:
                with suppress(OSError, _Fault):
                    if is_new:
                        self.path.unlink()
                    else:
                        self._append(descriptor, ())  # drops what a full disk or Ctrl-C has left
                raise

    def set_aside(self) -> Path | None:
        """Move a file that holds runs to a new name, such as minmax.1.bin, and return that."""
        path = Path(os.path.realpath(self.path))  # a link stays, and leads to the next file
        if not path.exists():
            return None
        with self._naming_faults(), locked(path) as descriptor:
            with os.fdopen(descriptor, "rb", closefd=False) as file:
                if not (_size(file) and _read_count(file)):
                    return None
            names = (path.with_stem(f"{path.stem}.{number}") for number in itertools.count(1))
            return path.rename(next(name for name in names if not os.path.lexists(name)))

    def _append(self, descriptor: int, runs: Iterable[MinMaxRun]) -> int:
        with os.fdopen(descriptor, "r+b", closefd=False) as file:
            if not _size(file):
                _write_count(file, 0)
            count = _read_count(file)
            self._seek_end(file, count)
            for run in runs:
                file.write(_COUNTS.pack(*map(len, run)) + b"".join(part.tobytes() for part in run))
                count += 1
            end = file.tell()
            _write_count(file, count)
        self._checked = count, end
        return count

    def _seek_end(self, file: BinaryIO, count: int) -> None:
        """Go to the end of the counted runs, and drop whatever follows them."""
        known, offset = self._checked
        try:
            if known <= count and _skip(file, offset, known, count) == _size(file):
                return
        except _Fault:
            pass  # another file has taken this one's place
        if _skip(file, _HEADER.size, 0, count) < _size(file):
            file.truncate()

    @contextmanager
    def _naming_faults(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise InputError(f"{self.path}: {error.strerror}") from error
        except _Fault as fault:
            raise InputError(f"{self.path}: {fault}") from None


class _Fault(Exception):
    """Something wrong with the contents, still without the file's name."""


@contextmanager
def locked(path: Path) -> Iterator[int]:
    """A descriptor of the file, which is made if need be, and which no other caller has."""
    while True:
        descriptor = platform.open_shared(path, create=True)
        try:
            platform.lock_file(descriptor)
            # Whoever had the lock may have removed the file.
            if path.exists() and os.path.samestat(path.stat(), os.fstat(descriptor)):
                yield descriptor
                return
        finally:
            # Closing would not unlock it if a forked child shares the descriptor.
            platform.unlock_file(descriptor)
            os.close(descriptor)


def _size(file: BinaryIO) -> int:
    return os.fstat(file.fileno()).st_size


def _read_count(file: BinaryIO) -> int:
    file.seek(0)
    header = file.read(_HEADER.size)
    if len(header) < _HEADER.size or not header.startswith(MAGIC):
        raise _Fault(f"it is not a minmax.bin, which starts with {MAGIC!r}: it has {header!r}")
    _, version, count = _HEADER.unpack(header)
    if version != VERSION:
        raise _Fault(f"it is a minmax.bin of version {version}, but only {VERSION} is known")
    return int(count)


def _write_count(file: BinaryIO, count: int) -> None:
    file.seek(0)
    file.write(_HEADER.pack(MAGIC, VERSION, count))
    file.flush()


def _walk(file: BinaryIO, first: int, count: int) -> Iterator[tuple[int, int]]:
    """Each run's numbers of records, with the file at the first of them."""
    size, offset = _size(file), file.tell()
    for number in range(first, count):
        operators, inputs = _COUNTS.unpack(file.read(_COUNTS.size).ljust(_COUNTS.size))
        offset += _COUNTS.size + (operators + inputs) * RECORD.itemsize
        if offset > size:
            raise _Fault(f"it is cut short or damaged: run {number} of {count} does not fit in it")
        yield operators, inputs
        file.seek(offset)


def _skip(file: BinaryIO, offset: int, first: int, count: int) -> int:
    file.seek(offset)
    for _ in _walk(file, first, count):
        pass
    return file.tell()
