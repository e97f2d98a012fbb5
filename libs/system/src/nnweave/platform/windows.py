"""Windows. `posix` says what each name means."""

import sys

assert sys.platform == "win32"

import _winapi
import ctypes
import mmap
import msvcrt
import os
import time
from collections.abc import Callable
from ctypes import byref, c_size_t, c_uint64
from ctypes.wintypes import HANDLE
from pathlib import Path

import numpy as np

from nnweave.platform import windows_acl as acl

MAKE_PRIVATE = "Properties > Security"

_SHARE_ALL = 7  # FILE_SHARE_READ, FILE_SHARE_WRITE and FILE_SHARE_DELETE
_OPEN_ALWAYS = 4
_OPEN_REPARSE_POINT = 0x0020_0000
_FAIL_IMMEDIATELY, _EXCLUSIVE_LOCK = 1, 2
_LOCKED_BYTE = 1 << 62
"""Past any file's end, since nobody else can read a locked range."""
_REPLACE_PAUSES = (0.001, 0.004, 0.015, 0.06, 0.25, 1.0)

_kernel32 = ctypes.WinDLL("kernel32", use_last_error=True)


def register_at_fork(**_: Callable[[], object]) -> None:
    """Nothing forks here."""


def replace_file(source: Path, target: Path) -> None:
    """It fails while either is open, as a reader or a virus scanner may have it for a moment."""
    for seconds in _REPLACE_PAUSES:
        try:
            return os.replace(source, target)  # noqa: PTH105
        except PermissionError:
            time.sleep(seconds)
    try:
        return os.replace(source, target)  # noqa: PTH105
    except PermissionError as error:
        raise PermissionError(error.errno, "it is read-only, or open in a program") from error


def user_cache_dir() -> str:
    return os.environ.get("LOCALAPPDATA") or "~/AppData/Local"


def allowed_cpus() -> int:
    """The masks cover one group of at most 64 cores, so they count only if they differ."""
    allowed, present = c_size_t(), c_size_t()
    this_process = HANDLE(_winapi.GetCurrentProcess())
    _kernel32.GetProcessAffinityMask(this_process, byref(allowed), byref(present))
    return allowed.value.bit_count() if allowed.value != present.value else os.cpu_count() or 1


usable_cores = allowed_cpus


def open_shared(path: str | Path, *, create: bool = False) -> int:
    if create:
        return _open(path, _winapi.GENERIC_READ | _winapi.GENERIC_WRITE, _OPEN_ALWAYS)
    return _open(path, _winapi.GENERIC_READ, _winapi.OPEN_EXISTING)


def open_plain_file(path: str) -> int:
    return _open(path, _winapi.GENERIC_READ, _winapi.OPEN_EXISTING, _OPEN_REPARSE_POINT)


def _open(path: str | Path, access: int, disposition: int, flags: int = 0) -> int:
    # Before Python 3.13, `_winapi.CreateFile` takes only names in the ANSI code page.
    create_file = _kernel32.CreateFileW
    create_file.restype = ctypes.c_ssize_t
    handle = create_file(str(path), access, _SHARE_ALL, None, disposition, flags, None)
    if handle == -1:
        error = ctypes.WinError(ctypes.get_last_error())
        raise OSError(error.errno, error.strerror, str(path))
    return msvcrt.open_osfhandle(handle, os.O_NOINHERIT)


def read_at(descriptor: int, size: int, offset: int) -> bytes:
    """No file stays open for other threads to share its position."""
    os.lseek(descriptor, offset, os.SEEK_SET)
    return os.read(descriptor, size)


def may_stay_open(descriptor: int) -> bool:
    """Nobody could rename another file over it."""
    return False


class MappedFile:
    def __init__(self, descriptor: int, size: int) -> None:
        self._bytes = np.frombuffer(mmap.mmap(descriptor, size, access=mmap.ACCESS_READ), np.uint8)
        self.__array_interface__ = self._bytes.__array_interface__

    def page_out(self) -> None:
        """Unlocking pages that are not locked takes them out of the working set."""
        _kernel32.VirtualUnlock(self._bytes.ctypes, c_size_t(self._bytes.size))


def lock_file(descriptor: int) -> None:
    if not _kernel32.LockFileEx(_handle(descriptor), _EXCLUSIVE_LOCK, 0, 1, 0, _locked_range()):
        raise ctypes.WinError(ctypes.get_last_error())


def try_lock_file(descriptor: int) -> bool:
    flags = _EXCLUSIVE_LOCK | _FAIL_IMMEDIATELY
    return bool(_kernel32.LockFileEx(_handle(descriptor), flags, 0, 1, 0, _locked_range()))


def unlock_file(descriptor: int) -> None:
    _kernel32.UnlockFileEx(_handle(descriptor), 0, 1, 0, _locked_range())


def _locked_range() -> "ctypes.Array[c_uint64]":
    """An OVERLAPPED, whose third word is the offset."""
    return (c_uint64 * 4)(0, 0, _LOCKED_BYTE, 0)


def is_private(file: Path | int) -> bool:
    is_ours, rights = acl.access_of_others(_handle(file) if isinstance(file, int) else file)
    return is_ours and not rights & (acl.WRITE | acl.DELETE | acl.DELETE_CHILD | acl.TAKE_OVER)


def keeps_its_children(folder: Path) -> bool:
    """Others may add entries, as they can to a drive. DELETE would let them rename the folder."""
    _, rights = acl.access_of_others(folder)
    return not rights & (acl.DELETE_CHILD | acl.TAKE_OVER | (acl.DELETE if folder.name else 0))


def _handle(descriptor: int) -> HANDLE:
    return HANDLE(msvcrt.get_osfhandle(descriptor))
