"""Builds kernels, and keeps the driver's binaries in the cache."""

from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import pyopencl as cl
from pyopencl.characterize import has_src_build_cache

from nnweave.cache import DiskCache
from nnweave_opencl.runtime.device import Device


class Interface(NamedTuple):
    """What a launch must know of its kernel."""

    threads: int
    takes_turns: bool
    takes_status: bool


class Code(NamedTuple):
    """Kernels in one source, since drivers take long over each source that they see."""

    source: str
    options: list[str]
    interfaces: dict[str, Interface]

    def build(self, device: Device, cache_dir: Path | None) -> cl.Program:
        # Asking PoCL or NVIDIA's driver for a binary gains nothing over the caches that they have.
        cache = DiskCache(None if has_src_build_cache(device.card) else cache_dir)
        key = repr((device.identity, self.options, self.source))
        if (binary := cache.get(key)) is not None:
            with suppress(cl.Error):  # a driver may change under the same version
                stored = cl.Program(device.context, [device.card], [binary.tobytes()])
                return stored.build(self.options)
        # pyopencl has a cache too, but it runs what it finds there without asking whose that is.
        program = cl.Program(cl._Program(device.context, self.source)).build(self.options)
        if cache_dir and not has_src_build_cache(device.card):
            cache.put(key, *program.binaries)
        return program

    def oversized(self, device: Device, program: cl.Program) -> list[str]:
        """The kernels that need too many registers, or too much local memory, for their threads."""
        card, info, found = device.card, cl.kernel_work_group_info, []
        for symbol, interface in self.interfaces.items():
            ask = cl.Kernel(program, symbol).get_work_group_info
            has_threads = interface.threads <= ask(info.WORK_GROUP_SIZE, card)
            if not has_threads or ask(info.LOCAL_MEM_SIZE, card) > card.local_mem_size:
                found.append(symbol)
        return found
