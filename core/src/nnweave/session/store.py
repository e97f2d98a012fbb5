"""Keeps prepared models on disk by their content, so that a warm load needs no importer.

Entries are pickles. They lie in the user's own cache, which holds machine code as well, and their
key covers the model's bytes, the options, and the source of the core and of every plugin.

An entry has the size of its index, the index (the companion files' digests and the parts' sizes),
and then the parts, each aligned: the pickle, and the arrays that it keeps out of band. Large
weights lie in the weight store, and the pickle only names them.
"""

from __future__ import annotations

import hashlib
import io
import pickle
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from types import FunctionType
from typing import Any

from nnweave.backend import HOST, ITensorHandleFactory
from nnweave.cache import DiskCache, source_fingerprint
from nnweave.errors import Error
from nnweave.ir import Array
from nnweave.memory import ALIGNMENT
from nnweave.source import ModelSource
from nnweave.weights import WeightId, WeightStore

LIMIT_BYTES = 4 << 30
_SIZE_BYTES = 8
_UNPICKLABLE = pickle.PicklingError, TypeError, ValueError, RecursionError
"""How pickle refuses a closure, a lock, a ctypes pointer and a long chain of objects."""


class ModelStore:
    """The entries of one model under one digest of `settings`.

    `packages` are the folders of the plugins' source. `shared` is what an entry refers to but does
    not hold, since the loading session has its own.
    """

    def __init__(
        self,
        cache_dir: Path,
        settings: bytes,
        files: ModelSource,
        weights: WeightStore,
        packages: Sequence[str],
        shared: Sequence[object],
    ) -> None:
        self._disk = DiskCache(cache_dir / "models", LIMIT_BYTES)
        self._key = hashlib.sha256(settings + files.file.digest(self._disk)).hexdigest()
        self._files, self._weights = files, weights
        weights.folder = cache_dir / "weights"
        self._packages = *sys.modules["nnweave"].__path__, *packages
        self._shared = [HOST, *shared]

    def get(self, name: object) -> Any:
        """`None` if there is no usable entry."""
        if (entry := self._disk.get(self._key_of(name))) is None:
            return None
        try:
            start = _SIZE_BYTES + int.from_bytes(entry[:_SIZE_BYTES].tobytes())
            companions, sizes = pickle.loads(entry[_SIZE_BYTES:start].data)
            if any(self._digest(name) != digest for name, digest in companions.items()):
                return None
            stream, *buffers = _cut(entry, start, sizes)
            return _Unpickler(io.BytesIO(stream.data), buffers, self._restore).load()
        except Error:  # a companion or weight is gone, or a backend cannot restore its workload
            return None

    def put(self, name: object, value: object) -> None:
        stream = io.BytesIO()
        buffers: list[pickle.PickleBuffer] = []
        try:
            _Pickler(stream, buffers, self._shared, self._weights).dump(value)
        except _UNPICKLABLE:
            return
        parts = [stream.getbuffer(), *(buffer.raw() for buffer in buffers)]
        companions = {name: self._digest(name) for name in list(self._files.companions)}
        index = pickle.dumps((companions, [len(part) for part in parts]))
        pieces: list[bytes | memoryview] = [len(index).to_bytes(_SIZE_BYTES), index]
        end = _SIZE_BYTES + len(index)
        for part in parts:
            padding = bytes(-end % ALIGNMENT)
            pieces += [padding, part]
            end += len(padding) + len(part)
        self._disk.put(self._key_of(name), *pieces)

    def _restore(self, name: int | WeightId) -> object:
        return self._shared[name] if isinstance(name, int) else self._weights.load(name)

    def _digest(self, companion: str) -> bytes:
        return self._files.companion(companion).digest(self._disk)

    def _key_of(self, name: object) -> str:
        return repr((self._key, [*map(source_fingerprint, self._packages)], name))


def _cut(entry: Array, start: int, sizes: Sequence[int]) -> list[Array]:
    parts = []
    for size in sizes:
        start += -start % ALIGNMENT
        parts.append(entry[start : start + size])
        start += size
    return parts


class _Pickler(pickle.Pickler):
    def __init__(
        self,
        file: io.BytesIO,
        buffers: list[pickle.PickleBuffer],
        shared: Sequence[object],
        weights: WeightStore,
    ) -> None:
        super().__init__(file, protocol=5, buffer_callback=buffers.append)
        self._positions = {id(item): position for position, item in enumerate(shared)}
        self._weights = weights

    def reducer_override(self, item: Any) -> Any:
        """Unlike `persistent_id`, this is not called for each number and string."""
        if (position := self._positions.get(id(item))) is not None:
            return _shared, (position,)
        if weight_id := self._weights.id_of(item):
            return _shared, (weight_id,)
        if isinstance(item, ITensorHandleFactory):
            raise pickle.PicklingError("a device's memory does not outlast the session")
        if isinstance(item, (FunctionType, type)) and "<locals>" in item.__qualname__:
            # Before Python 3.14, pickle raises an AttributeError, as a bug would.
            raise pickle.PicklingError(f"{item.__qualname__} cannot be imported")
        return NotImplemented


def _shared(name: int | WeightId) -> object:
    """Stands in a pickle for a look-up, which `_Unpickler` puts in its place."""
    raise pickle.UnpicklingError("only a model store knows the shared objects")


class _Unpickler(pickle.Unpickler):
    def __init__(
        self, file: io.BytesIO, buffers: Sequence[Array], restore: Callable[[Any], object]
    ) -> None:
        super().__init__(file, buffers=buffers)
        self._restore = restore

    def find_class(self, module: str, name: str) -> Any:
        if (module, name) == (__name__, _shared.__name__):
            return self._restore
        return super().find_class(module, name)
