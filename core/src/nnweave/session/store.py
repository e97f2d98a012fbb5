"""Keeps prepared models on disk by their content, so that a warm load needs no importer.

Entries are pickles. They lie in the user's own cache, which holds machine code as well, and their
key covers the model's bytes, the options, and the source of the core and of the plugins in use. It
holds no path and no time, so the cache may be shipped to another machine.

An entry has its `EntryIndex` and then the parts, each aligned: the pickle, and the arrays that it
keeps out of band. Large weights lie in the weight store, and the pickle only names them.
"""

from __future__ import annotations

import io
import os
import pickle
import warnings
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from types import FunctionType
from typing import Any, TypeAlias

from nnweave.backend import HOST, DeviceTensor, IDevice, ITensorHandleFactory
from nnweave.cache import MODELS_LIMIT_BYTES, CacheMissWarning, DiskCache, is_shipped
from nnweave.cache_index import MODEL, REQUEST, EntryIndex, explain_miss
from nnweave.config import RuntimeConfig
from nnweave.errors import Error
from nnweave.fingerprint import package_fingerprint
from nnweave.ir import Array, TensorType
from nnweave.memory import ALIGNMENT
from nnweave.placement.backends import ActiveBackend
from nnweave.platform import user_cache_dir
from nnweave.registry import Registry
from nnweave.source import ModelSource
from nnweave.weights import WeightId, WeightStore

Facts: TypeAlias = dict[str, str]

_NEVER_CACHED = "no cache keeps a model that is not a file, or that is loaded with your own code"
_UNPICKLABLE = pickle.PicklingError, TypeError, ValueError, RecursionError
"""How pickle refuses a closure, a lock, a ctypes pointer and a long chain of objects."""


class ModelStore:
    """The entries of one model under one set of `facts`, and the source of these `packages`.

    `shared` is what an entry refers to but does not hold, since the loading session has its own.
    """

    def __init__(
        self,
        cache_dir: Path,
        facts: Facts,
        files: ModelSource,
        weights: WeightStore,
        registry: Registry,
        packages: Sequence[str],
        shared: Sequence[object],
    ) -> None:
        self.is_shipped = is_shipped(cache_dir)
        self._disk = self._digests = DiskCache(cache_dir / "models", MODELS_LIMIT_BYTES)
        if self.is_shipped:  # what is known of this machine's files has no place in it
            own = Path(os.path.expanduser(user_cache_dir()), "nnweave", "models")  # noqa: PTH111
            folder = own if own.is_absolute() else None
            self._digests = DiskCache(folder, MODELS_LIMIT_BYTES, quiet=True)
        self._facts = {MODEL: files.file.digest(self._digests).hex(), **facts}
        self._files, self._weights, self._registry = files, weights, registry
        weights.folder = cache_dir / "weights"
        self._packages = "nnweave", *packages
        self._shared = [HOST, *shared]
        self._misses: list[Facts | str] = []
        """Since the last compilation began: the keys that had no entry, or what was wrong."""

    def get(self, name: Facts) -> Any:
        """`None` if there is no usable entry."""
        facts = self._facts_of(name)
        if (entry := self._disk.get(key := _key(facts))) is None:
            is_faulty = self.is_shipped and self._disk.has(key)
            self._misses.append("its entry is damaged or not trusted" if is_faulty else facts)
            return None
        index, start = EntryIndex.read(entry)
        try:
            for companion, digest in index.companions.items():
                if self._digest(companion) != digest:
                    raise Error(f"it was compiled with another {companion!r}")
            for package, fingerprint in index.packages.items():
                if package_fingerprint(package) != fingerprint:
                    raise Error(f"it was compiled with other source of {package}")
            stream, *buffers = _cut(entry, start, index.part_bytes)
            value = _Unpickler(io.BytesIO(stream.data), buffers, self._restore).load()
        except Error as error:  # or a weight is gone, or a backend cannot restore its workload
            self._misses.append(str(error))
            return None
        self._misses.clear()
        return value

    def put(self, name: Facts, value: object, summary: str | None = None) -> None:
        """An entry with a `summary` is a compiled model, which `nnweave cache` lists."""
        stream = io.BytesIO()
        buffers: list[pickle.PickleBuffer] = []
        try:
            (pickler := _Pickler(stream, buffers, self._shared, self._weights)).dump(value)
        except _UNPICKLABLE:
            return
        parts = [stream.getbuffer(), *(buffer.raw() for buffer in buffers)]
        others = {*self._registry.packages_at_work()} - {*self._packages}
        index = EntryIndex(
            facts := self._facts_of(name),
            Path(self._files.name).name,
            summary,
            {name: self._digest(name) for name in list(self._files.companions)},
            {package: package_fingerprint(package) for package in sorted(others)},
            pickler.weight_bytes,
            [len(part) for part in parts],
        )
        pieces: list[bytes | memoryview] = [index.packed()]
        end = len(pieces[0])
        for part in parts:
            padding = bytes(-end % ALIGNMENT)
            pieces += [padding, part]
            end += len(padding) + len(part)
        self._disk.put(_key(facts), *pieces)

    def compile_lock(self, request: object) -> AbstractContextManager[None]:
        """Within it, look again before compiling: another process may have done so."""
        self._misses.clear()
        return self._disk.lock(_key(self._facts_of({REQUEST: repr(request)})))

    def explain_miss(self) -> str:
        return explain_miss(self._misses, EntryIndex.all_in(self._disk.values()))

    def _restore(self, name: int | WeightId) -> object:
        return self._shared[name] if isinstance(name, int) else self._weights.load(name)

    def _digest(self, companion: str) -> bytes:
        return self._files.companion(companion).digest(self._digests)

    def _facts_of(self, name: Facts) -> Facts:
        sources = {
            f"the source of {x}": package_fingerprint(x, self._digests) for x in self._packages
        }
        return self._facts | sources | name


def warn_if_shipped(model: str, config: RuntimeConfig, store: ModelStore | None) -> None:
    """Before compiling, which a shipped cache is meant to spare."""
    if config.cache and is_shipped(config.cache_dir):
        reason = store.explain_miss() if store else _NEVER_CACHED
        message = f"{model} is compiled now, as the cache {config.cache_dir} lacks it: {reason}"
        warnings.warn(message, CacheMissWarning, stacklevel=2)


def _key(facts: Facts) -> str:
    return repr(sorted(facts.items()))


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
        self._backends = [item for item in shared if isinstance(item, ActiveBackend)]
        self._weights = weights
        self.weight_bytes: dict[str, int] = {}

    def reducer_override(self, item: Any) -> Any:
        """Unlike `persistent_id`, this is not called for each number and string."""
        if (position := self._positions.get(id(item))) is not None:
            return _shared, (position,)
        if weight_id := self._weights.id_of(item):
            self.weight_bytes[weight_id.digest] = weight_id.nbytes
            return _shared, (weight_id,)
        if isinstance(item, DeviceTensor):
            return _uploaded, (item.device, item.type, item.read())
        if isinstance(item, ITensorHandleFactory):
            for owner in self._backends:
                if owner.is_open and owner.device is item:
                    return getattr, (owner, "device")
            raise pickle.PicklingError("only an IDevice's memory can be made again")
        if isinstance(item, (FunctionType, type)) and "<locals>" in item.__qualname__:
            # Before Python 3.14, pickle raises an AttributeError, as a bug would.
            raise pickle.PicklingError(f"{item.__qualname__} cannot be imported")
        return NotImplemented


def _uploaded(device: IDevice, type_: TensorType, contents: Array) -> DeviceTensor:
    (tensor := device.empty(type_)).write(contents)
    return tensor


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
