"""Executable memory, which is never writable at the same time, and the functions that it calls.

Each function raises `OSError` if the host forbids what it does.
"""

import ctypes
import mmap
import sys
from collections.abc import Iterator
from contextlib import suppress
from ctypes import c_size_t, c_void_p
from typing import BinaryIO


def find_function(name: str) -> int | None:
    """The address of a function of Python, the C library or the system."""
    for library in _LIBRARIES:
        with suppress(AttributeError):
            return ctypes.cast(library[name], c_void_p).value
    return None


if sys.platform == "win32":
    import weakref
    from functools import partial

    _RESERVE_AND_COMMIT, _RELEASE = 0x3000, 0x8000
    _READ_WRITE, _READ_EXECUTE = 0x04, 0x20

    _kernel32 = ctypes.WinDLL("kernel32", use_last_error=True)
    _kernel32.VirtualAlloc.restype = c_void_p
    # ntdll has `__chkstk`, through which a large frame touches each of its pages in turn.
    _LIBRARIES = ctypes.pythonapi, _kernel32, ctypes.CDLL("ucrtbase"), ctypes.CDLL("ntdll")

    class Code:
        """Executable pages, which last as long as this object."""

        def __init__(self, address: int) -> None:
            self.address = address
            release = partial(_kernel32.VirtualFree, c_void_p(address), c_size_t(0), _RELEASE)
            weakref.finalize(self, release).atexit = False  # threads may be running it

    def map_anonymous(image: bytes) -> Code:
        size = c_size_t(len(image))
        if not (start := _kernel32.VirtualAlloc(None, size, _RESERVE_AND_COMMIT, _READ_WRITE)):
            raise ctypes.WinError(ctypes.get_last_error())
        code, before = Code(start), ctypes.c_ulong()
        ctypes.memmove(start, image, len(image))
        if not _kernel32.VirtualProtect(c_void_p(start), size, _READ_EXECUTE, ctypes.byref(before)):
            raise ctypes.WinError(ctypes.get_last_error())
        _kernel32.FlushInstructionCache(c_void_p(-1), c_void_p(start), size)  # of this process
        return code

    def map_code(image: bytes) -> Code:
        """A process that may not make code here may not map it from a plain file either."""
        return map_anonymous(image)

else:
    import os

    from nnweave.platform import MappedFile as Code

    _libc = ctypes.CDLL(None, use_errno=True)
    _LIBRARIES = (_libc,)

    def map_anonymous(image: bytes) -> Code:
        """Write the pages and then make them executable, as LLVM's linker does too."""
        code = Code(-1, len(image), mmap.PROT_READ | mmap.PROT_WRITE)
        ctypes.memmove(code.address, image, len(image))
        extent = c_void_p(code.address), c_size_t(len(image))
        if _libc.mprotect(*extent, mmap.PROT_READ | mmap.PROT_EXEC):
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
        return code

    def map_code(image: bytes) -> Code:
        """Where no memory may become executable, a file mapped so from the start may be."""
        try:
            return map_anonymous(image)
        except PermissionError:
            for file in _nameless_files():
                with suppress(OSError), file:
                    file.write(image)
                    file.flush()
                    return Code(file.fileno(), len(image), mmap.PROT_READ | mmap.PROT_EXEC)
            raise

    def _nameless_files() -> Iterator[BinaryIO]:
        """Nobody else can open them, so their contents stay ours."""
        import tempfile

        if hasattr(os, "memfd_create"):
            with suppress(OSError):
                yield os.fdopen(os.memfd_create("nnweave-code"), "w+b")
        with suppress(OSError):
            yield tempfile.TemporaryFile()  # noqa: SIM115 (the caller closes it)
