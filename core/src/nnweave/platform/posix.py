"""Linux and macOS."""

import sys

assert sys.platform != "win32"

import fcntl
import os
import stat
from os import register_at_fork
from pathlib import Path

from nnweave.platform.cgroups import cpu_quotas

__all__ = [
    "MAKE_PRIVATE",
    "OPEN_FILES_CAN_BE_REPLACED",
    "allowed_cpus",
    "is_private",
    "keeps_its_children",
    "lock_file",
    "open_plain_file",
    "open_shared",
    "read_from_start",
    "register_at_fork",
    "replace_file",
    "unlock_file",
    "usable_cores",
    "user_cache_dir",
]

OPEN_FILES_CAN_BE_REPLACED = True
"""Whether others can rename a file over one that we hold open. Where not, hold none for long."""
MAKE_PRIVATE = "chmod go-w"
_LARGEST_READ = 1 << 30

replace_file = os.replace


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


def sysctl(name: str) -> int:
    """A number that macOS gives by name; 0 if this version has none such."""
    import ctypes

    number = ctypes.c_int()
    answer = ctypes.byref(number), ctypes.byref(ctypes.c_size_t(ctypes.sizeof(number)))
    ctypes.CDLL(None).sysctlbyname(name.encode(), *answer, None, ctypes.c_size_t())
    return number.value


def open_shared(path: str | Path, *, create: bool = False) -> int:
    """A binary descriptor that leaves others free to write, rename and delete the file.

    It only reads, unless `create` is set: then it also writes, and a missing file is made.
    """
    return os.open(path, os.O_RDWR | os.O_CREAT if create else os.O_RDONLY, 0o666)


def open_plain_file(path: str) -> int:
    """For reading. A link could lead to any file of ours, and a pipe would wait for ever."""
    return os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK)


def read_from_start(descriptor: int, size: int) -> bytes:
    """It does not use the file's position, which threads and forked processes share."""
    return b"".join(
        os.pread(descriptor, min(size - start, _LARGEST_READ), start)
        for start in range(0, size, _LARGEST_READ)
    )


def lock_file(descriptor: int) -> None:
    """Wait until nobody else has locked the file. It does not stop them from using it."""
    fcntl.flock(descriptor, fcntl.LOCK_EX)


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
