"""Kernels in executable memory. LLVM is imported only if the cache lacks one."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, TypeAlias

import nnweave
import nnweave_cpu
from nnweave.cache import DiskCache, source_fingerprint
from nnweave.concurrency import Background
from nnweave.errors import BackendUnavailable
from nnweave.platform import usable_cores
from nnweave_cpu.isa import Target
from nnweave_cpu.platform.code_memory import map_anonymous, map_code
from nnweave_cpu.runtime import elf

if TYPE_CHECKING:
    from nnweave_cpu.llvm.function import LlvmFunction

Sources: TypeAlias = Mapping[str, Callable[[], "LlvmFunction"]]

_PROBE = bytes(1)
_MAX_GENERATORS = 4
"""More threads would only wait for the one that writes the functions."""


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
        if target.architecture in ("x86_64", "aarch64") and target.system != "darwin":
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


class Objects(ExitStack):
    """Collects object code in a `with` block. What the cache lacks compiles in the background."""

    def __init__(self, target: Target, cache_dir: Path | None) -> None:
        super().__init__()
        self._target, self._cache = target, DiskCache(cache_dir)
        self._identity = code_identity(target)
        self._code: dict[str, bytes] = {}
        self._generators: Background[str, bytes] | None = None

    def request(self, key: str, source: Callable[[], "LlvmFunction"]) -> None:
        """`source` is called only for a new key that the cache lacks."""
        if key in self._code:
            return
        entry = self._cache.get(self._identity + key)
        self._code[key] = b"" if entry is None else entry.tobytes()
        if entry is None:
            from nnweave_cpu.runtime.codegen import generate

            if self._generators is None:
                threads = min(usable_cores(), _MAX_GENERATORS)
                self._generators = self.enter_context(Background(threads))
            self._generators.submit(key, partial(generate, self._target, str(source().module)))

    def finish(self) -> dict[str, bytes]:
        """The code for each key, in the order of the requests."""
        if self._generators:
            # The writers' source may have changed before its import.
            identity = code_identity(self._target)
            for key, code in self._generators.results():
                self._cache.put(identity + key, code)
                self._code[key] = code
        return self._code


def cached_objects(target: Target, sources: Sources, cache_dir: Path | None) -> list[bytes]:
    """The code of each source. Only those that the cache lacks are called."""
    with Objects(target, cache_dir) as objects:
        for key, source in sources.items():
            objects.request(key, source)
        return list(objects.finish().values())


def code_identity(target: Target) -> str:
    """All that decides a function's object code, beside its own description."""
    # LLVM's version is left out: code from any is right, and a cache serves where it is absent.
    writers = source_fingerprint(*nnweave_cpu.__path__), source_fingerprint(*nnweave.__path__)
    details = writers, target.cpu, sorted(target.features)
    return f"{target.isa.name} on {target.triple}\0{details}"
