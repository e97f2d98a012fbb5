"""Linux and macOS."""

import sys

assert sys.platform != "win32"

import ctypes
import fcntl
import mmap
import os
import stat
import weakref
from contextlib import suppress
from os import register_at_fork as register_at_fork
from pathlib import Path

from nnweave.platform.cgroups import cpu_quotas
from nnweave.platform.darwin import sysctl

MAKE_PRIVATE = "chmod go-w"

_libc = ctypes.CDLL(None, use_errno=True)
_libc.mmap.restype = ctypes.c_ssize_t

replace_file = os.replace
read_at = os.pread
"""It does not use the file's position, which threads and forked processes share."""


def user_cache_dir() -> str:
    return os.environ.get("XDG_CACHE_HOME") or "~/.cache"


def allowed_cpus() -> int:
    """How many logical processors this process may run on."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def usable_cores() -> int:
    """How many threads can compute at full speed at once."""
    if sys.platform == "darwin":  # work on an efficiency core would hold up the other threads
        return sysctl("hw.perflevel0.logicalcpu") or allowed_cpus()
    return min([allowed_cpus(), *cpu_quotas()])


def open_shared(path: str | Path, *, create: bool = False) -> int:
    """A binary descriptor that leaves others free to write, rename and delete the file.

    It only reads, unless `create` is set: then it also writes, and a missing file is made.
    """
    return os.open(path, os.O_RDWR | os.O_CREAT if create else os.O_RDONLY, 0o666)


def open_plain_file(path: str) -> int:
    """For reading. A link could lead to any file of ours, and a pipe would wait for ever."""
    return os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK)


def may_stay_open(descriptor: int) -> bool:
    """Whether holding a file hinders nobody. Half of the process's descriptors are left free."""
    return descriptor < os.sysconf("SC_OPEN_MAX") // 2


class MappedFile:
    """A file's first bytes, read-only, for `np.asarray`. It outlasts the descriptor.

    Before Python 3.13, each `mmap.mmap` would keep a descriptor of its own. As there, the
    descriptor -1 gives zeros. With another `protection`, the pages are private to this process.
    """

    def __init__(self, descriptor: int, size: int, protection: int = mmap.PROT_READ) -> None:
        flags = mmap.MAP_SHARED if protection == mmap.PROT_READ else mmap.MAP_PRIVATE
        flags |= mmap.MAP_ANON if descriptor == -1 else 0
        length, offset = ctypes.c_size_t(size), ctypes.c_int64(0)
        self.address = address = _libc.mmap(None, length, protection, flags, descriptor, offset)
        if address == -1:
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
        self._range = ctypes.c_void_p(address), length
        weakref.finalize(self, _libc.munmap, *self._range).atexit = False  # runs may outlast it
        self.__array_interface__ = {"data": (address, True), "shape": (size,), "typestr": "|u1"}

    def page_out(self) -> None:
        """Take its pages out of the process's memory, until they are next read."""
        _libc.madvise(*self._range, mmap.MADV_DONTNEED)


def lock_file(descriptor: int) -> None:
    """Wait until nobody else has locked the file. It does not stop them from using it."""
    fcntl.flock(descriptor, fcntl.LOCK_EX)


def try_lock_file(descriptor: int) -> bool:
    """As `lock_file`, but says whether the file was free, and does not wait."""
    with suppress(BlockingIOError):
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        return True
    return False


def unlock_file(descriptor: int) -> None:
    fcntl.flock(descriptor, fcntl.LOCK_UN)


def is_private(file: Path | int) -> bool:
    """Whether only this user and the administrator can change a file or a folder's entries."""
    status = os.stat(file)  # noqa: PTH116 (it may be a descriptor)
    is_ours = status.st_uid in (os.geteuid(), 0)
    return is_ours and not status.st_mode & (stat.S_IWGRP | stat.S_IWOTH)


def keeps_its_children(folder: Path) -> bool:
    """Whether others cannot swap our entries in it: it may be sticky, or open to our own group."""
    status = folder.stat()
    others = stat.S_IWOTH | (0 if status.st_gid == os.getegid() else stat.S_IWGRP)
    return bool(status.st_mode & stat.S_ISVTX) or not status.st_mode & others
