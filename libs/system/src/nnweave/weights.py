"""The weight store: each large array of prepared weights exists once, named by its contents.

In memory, all specializations and sessions of a process share one array. On disk, all cached models
share one file, which holds nothing but the array's bytes.
"""

from __future__ import annotations

import hashlib
import math
import os
import weakref
import zlib
from collections.abc import Hashable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

from nnweave import platform
from nnweave.cache import DiskCache
from nnweave.concurrency import Background
from nnweave.errors import Error
from nnweave.ir import Array, DType
from nnweave.ir.paging import page_out_after
from nnweave.lazy import cached_property
from nnweave.memory import ALIGNMENT
from nnweave.memory.plan import aligned_empty
from nnweave.platform.file_systems import may_be_remote
from nnweave.platform.huge_pages import map_huge_pages

LIMIT_BYTES = 16 << 30
MAP_ABOVE_BYTES = 128 << 20
"""A model with more weights runs from the mapped cache files, which processes share. A smaller one
runs from memory of its own process, since only that is sure to get huge pages."""
_CHUNK_BYTES = 32 << 20
_PIECE_BYTES = 256 << 10
_PAGE_WORDS = 512

_in_use: weakref.WeakValueDictionary[Hashable, Array] = weakref.WeakValueDictionary()


class WeightId(NamedTuple):
    """Stands for a weight in a cached model."""

    digest: str
    checksum: int
    dtype: DType
    shape: tuple[int, ...]
    is_mapped: bool

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    @property
    def key(self) -> str:
        return f"weight of format 1: {self.digest}"


class WeightStore:
    """The `IWeightStore` of one model. One thread uses it at a time."""

    def __init__(self) -> None:
        self.folder: Path | None = None
        """Where the files lie. It is set only for a model that is cached."""
        self.model_bytes = 0
        """The size of all weights of the graph that is being compiled."""
        self._ids: dict[int, tuple[weakref.ref[Array], WeightId]] = {}
        self._writer: Background[object, bool] | None = None
        self._free: Array = np.empty(0, np.uint8)

    def shares(self, nbytes: int) -> bool:
        """Each shared weight is a file to open, which a small model's warm load would feel."""
        return nbytes >= (128 << 10 if self.model_bytes > 8 << 20 else 1 << 20)

    @contextmanager
    def sharing(self) -> Iterator[None]:
        """Within it, the files of weights that run from memory are written by another thread."""
        with Background[object, bool](most_threads=1) as writer:
            try:
                self._writer = writer
                yield
                list(writer.results())
            finally:
                self._writer = None

    def share(self, array: Array) -> Array:
        if not self.shares(array.nbytes) or array.dtype.hasobject:
            return _owned(array)
        if self.id_of(array):
            return array
        is_mapped, free = self.model_bytes > MAP_ABOVE_BYTES, self._free
        contents = self._allocate(array.nbytes)
        contents.view(array.dtype).reshape(array.shape)[...] = array
        digest, checksum = hashlib.sha256(contents.data).hexdigest(), _checksum(contents)
        weight_id = WeightId(digest, checksum, array.dtype, array.shape, is_mapped)
        page_out_after(contents)
        can_map = is_mapped and self._is_local
        weight = self._mapping(weight_id) if can_map and self._store(weight_id, contents) else None
        if weight is None:
            weight = _register(weight_id, weight_id, contents)
        if not np.may_share_memory(weight, contents):
            self._free = free  # the process has these contents elsewhere
        if not can_map:
            self._store_soon(weight_id, _bytes_of(weight))
        page_out_after(contents)
        return self._named(weight, weight_id)

    def load(self, weight_id: WeightId) -> Array:
        """A weight that some process has shared before."""
        if weight_id.is_mapped and self._is_local:
            weight = self._mapping(weight_id)  # even one in use may have been damaged since
            if weight is not None and _checksum(_bytes_of(weight)) != weight_id.checksum:
                weight = None
        elif (weight := _in_use.get(weight_id)) is None:
            weight = self._read(weight_id)
        if weight is None:
            raise Error(f"the cached weight {weight_id.digest} is gone or damaged")
        return self._named(weight, weight_id)

    def id_of(self, array: object) -> WeightId | None:
        """`None` unless `share` or `load` gave this very array."""
        reference, weight_id = self._ids.get(id(array), (None, None))
        return weight_id if reference and reference() is array else None

    @cached_property
    def _disk(self) -> DiskCache:
        return DiskCache(self.folder, LIMIT_BYTES)

    @cached_property
    def _is_local(self) -> bool:
        return self.folder is not None and not may_be_remote(self.folder.parent)

    def _named(self, weight: Array, weight_id: WeightId) -> Array:
        self._ids[id(weight)] = weakref.ref(weight), weight_id
        return weight

    def _store_soon(self, weight_id: WeightId, contents: Array) -> None:
        if self._writer and self.folder:
            self._writer.submit(object(), partial(self._store, weight_id, contents))
        else:
            self._store(weight_id, contents)

    def _store(self, weight_id: WeightId, contents: Array) -> bool:
        key = weight_id.key
        return self._holds(key, contents) or self._disk.put_unchecked(key, contents.data)

    def _holds(self, key: str, contents: Array) -> bool:
        """The file is read, since a mapping would crash if another machine replaced it."""
        with suppress(OSError), self._disk.open_unchecked(key) as file:
            pieces = np.array_split(contents, 1 + contents.size // _PIECE_BYTES)
            return all(file.read(x.size) == x.tobytes() for x in pieces) and not file.read(1)
        return False

    def _mapping(self, weight_id: WeightId) -> Array | None:
        with suppress(OSError), self._disk.open_unchecked(weight_id.key) as file:
            status = os.fstat(file.fileno())
            if status.st_size == weight_id.nbytes:
                key = weight_id, status.st_dev, status.st_ino
                mapped = platform.MappedFile(file.fileno(), status.st_size)
                return _register(key, weight_id, np.asarray(mapped))
        return None

    def _read(self, weight_id: WeightId) -> Array | None:
        with suppress(OSError), self._disk.open_unchecked(weight_id.key) as file:
            copy = self._allocate(weight_id.nbytes)
            if file.readinto(copy.data) == copy.size and _checksum(copy) == weight_id.checksum:
                return _register(weight_id, weight_id, copy)
        return None

    def _allocate(self, size: int) -> Array:
        """Weights follow each other in the order of their use, and so fill their huge pages."""
        if size > self._free.size:
            if (pages := map_huge_pages(max(size, _CHUNK_BYTES))) is None:
                return aligned_empty(size)
            self._free = pages
        block, self._free = self._free[:size], self._free[size + -size % ALIGNMENT :]
        return block


def _owned(array: Array) -> Array:
    """Dense and read-only, and no view that would keep the model's whole file alive."""
    flags = array.flags
    if flags.writeable or not (flags.owndata and flags.c_contiguous):
        array = np.array(array, order="C")
        array.flags.writeable = False
    return array


def _register(key: Hashable, weight_id: WeightId, contents: Array) -> Array:
    """The array that the process has under this key already, or else one of these contents."""
    weight = contents.view(weight_id.dtype).reshape(weight_id.shape)
    weight.flags.writeable = False
    return _in_use.setdefault(key, weight)


def _bytes_of(dense: Array) -> Array:
    return dense.reshape(-1).view(np.uint8)


def _checksum(contents: Array) -> int:
    """The CRC of each page's sum. Unlike a plain CRC, it runs at the speed of memory."""
    whole = contents.size - contents.size % (8 * _PAGE_WORDS)
    sums = contents[:whole].view(np.uint64).reshape(-1, _PAGE_WORDS).sum(axis=1)
    return zlib.crc32(contents[whole:].data, zlib.crc32(sums.data))
