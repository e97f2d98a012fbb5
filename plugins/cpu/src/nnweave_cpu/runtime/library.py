"""Kernels in executable memory. LLVM is imported only if the cache lacks one."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, TypeAlias

import llvmlite

import nnweave
from nnweave.cache import DiskCache, source_fingerprint
from nnweave.errors import BackendUnavailable
from nnweave_cpu.isa import Target
from nnweave_cpu.platform.code_memory import map_anonymous, map_code
from nnweave_cpu.runtime import elf

if TYPE_CHECKING:
    from nnweave_cpu.llvm.function import LlvmFunction

Sources: TypeAlias = Mapping[str, Callable[[], "LlvmFunction"]]

_PROBE = bytes(1)


class Library:
    """Linked objects. Their code lives as long as this does."""

    def __init__(
        self, objects: Iterable[bytes], symbols: Iterable[str], cache_dir: Path | None
    ) -> None:
        self.cache_dir = cache_dir
        with _naming_refusals():
            self._code, self._addresses = _load(list(objects), list(symbols))

    def address(self, symbol: str) -> int:
        return self._addresses[symbol]


def _load(objects: list[bytes], symbols: list[str]) -> tuple[object, dict[str, int]]:
    try:
        image, offsets = elf.link(objects)
    except elf.NeedsLinker:
        from nnweave_cpu.runtime.codegen import link

        map_anonymous(_PROBE)  # LLVM would abort where this raises
        return link(objects, symbols)
    code = map_code(image)
    return code, {name: code.address + offset for name, offset in offsets.items()}


def check_code_may_run(target: Target) -> None:
    """Raise `BackendUnavailable` if this host would let no library for the target be loaded."""
    with _naming_refusals():
        if target.architecture == "x86_64" and target.system != "darwin":
            map_code(_PROBE)
        else:
            map_anonymous(_PROBE)


@contextmanager
def _naming_refusals() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise BackendUnavailable(
            f"this process may not run generated code ({error.strerror}); look for a policy such "
            "as systemd's MemoryDenyWriteExecute, SELinux's execmem or Arbitrary Code Guard"
        ) from error


def cached_objects(target: Target, sources: Sources, cache_dir: Path | None) -> list[bytes]:
    """The code of each source. Only those that the cache lacks are called."""
    cache, identity = DiskCache(cache_dir), code_identity(target)
    entries = {key: cache.get(identity + key) for key in sources}
    objects = {key: entry.tobytes() for key, entry in entries.items() if entry is not None}
    if missing := [key for key in sources if key not in objects]:
        from nnweave_cpu.runtime.codegen import compile_objects

        compiled = compile_objects(target, (sources[key]() for key in missing))
        identity = code_identity(target)  # the writers' source may have changed before its import
        for key, code in zip(missing, compiled, strict=True):
            cache.put(identity + key, code)
            objects[key] = code
    return [objects[key] for key in sources]


def code_identity(target: Target) -> str:
    """All that decides a function's object code, beside its own description."""
    writers = str(Path(__file__).parents[1]), *nnweave.__path__
    versions = *map(source_fingerprint, writers), llvmlite.__version__  # which brings its LLVM
    return repr((versions, target.triple, target.cpu, sorted(target.features), target.isa.name))
