"""Builds kernels, and keeps the driver's binaries in the cache."""

import linecache
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import pyopencl as cl
from pyopencl._cl import _Program
from pyopencl.characterize import has_src_build_cache

from nnweave.cache import DiskCache
from nnweave.concurrency import fork_safe_lock
from nnweave_opencl.runtime.device import Device

# Otherwise pyopencl stores a pickle for each kernel object, in a file that only grows, and fails
# for a user without a home folder.
vars(cl)["_PYOPENCL_NO_CACHE"] = True

set_bytes: Callable[[cl.Kernel, int, bytes], None] = vars(cl.Kernel)["_set_arg_buf"]
"""`set_arg` takes a hundred times as long, as it tries each other kind of argument first."""

_making_kernel = fork_safe_lock()


def new_kernel(program: cl.Program, symbol: str) -> cl.Kernel:
    """pyopencl generates Python for each kernel object, and leaves it in `linecache` for good.

    Two threads may also choose one name for it there, which gives a warning.
    """
    with _making_kernel:
        kernel = cl.Kernel(program, symbol)
        for name in [name for name in [*linecache.cache] if f"invoker for '{symbol}'" in name]:
            linecache.cache.pop(name, None)
    return kernel


class Interface(NamedTuple):
    """What a launch must know of its kernel."""

    threads: int
    takes_turns: bool
    takes_status: bool
    argument_bytes: int


class Code(NamedTuple):
    """Kernels in one source, since drivers take long over each source that they see."""

    source: str
    options: list[str]
    interfaces: dict[str, Interface]

    def build(self, device: Device, cache_dir: Path | None) -> cl.Program:
        # PoCL and NVIDIA's driver have caches of their own, which a binary would not improve on.
        folder = None if has_src_build_cache(device.card) else cache_dir
        cache, key = DiskCache(folder), repr((device.identity, self.options, self.source))
        if (binary := cache.get(key)) is not None:
            with suppress(RuntimeError, cl.Error):  # a driver may change under the same version
                return self._built(device, [device.card], [binary.tobytes()])
        program = self._built(device, self.source)
        if folder:
            cache.put(key, *program.binaries)
        return program

    def _built(self, device: Device, *contents: Any) -> cl.Program:
        """`Program.build` would warn of the driver's chatter, take options from the environment,
        and run what it finds in a cache of its own without asking whose that is."""
        program: Any = _Program(device.context, *contents)
        try:
            program._build(options=" ".join(self.options).encode())
        except cl.Error as error:
            log = program.get_build_info(device.card, cl.program_build_info.LOG)
            raise RuntimeError(f"{error}: {log}") from error
        return cl.Program(program)

    def oversized(self, device: Device, program: cl.Program) -> list[str]:
        """The kernels that need too many registers, or too much local memory, for their threads."""
        card, info, found = device.card, cl.kernel_work_group_info, []
        for symbol, interface in self.interfaces.items():
            ask = new_kernel(program, symbol).get_work_group_info
            has_threads = interface.threads <= ask(info.WORK_GROUP_SIZE, card)
            if not has_threads or ask(info.LOCAL_MEM_SIZE, card) > card.local_mem_size:
                found.append(symbol)
        return found
