"""What a file system promises of its files, as far as Linux tells."""

import ctypes
import os
import sys
import time
from contextlib import suppress
from pathlib import Path

_OVERLAY, _TMPFS = 0x794C7630, 0x01021994
_LOCAL_FILE_SYSTEMS = (0xEF53, 0x58465342, 0x9123683E, 0x2FC12FC1, 0xF2F52010, _OVERLAY)
"""ext4, XFS, Btrfs, ZFS and F2FS. tmpfs misses mapped writes, and others may make times up."""
_TICK_SECONDS = 0.02
"""Twice the longest step of the clock that stamps files."""
_LONGEST_WRITE_SECONDS = 60


def may_be_remote(folder: Path) -> bool:
    """Whether another machine might delete a file there, and so crash whoever has it mapped."""
    if sys.platform != "linux":
        return False
    return _file_system("statfs", os.fsencode(folder)) not in (*_LOCAL_FILE_SYSTEMS, _TMPFS)


def stamp_shows_writes(descriptor: int) -> bool:
    """Whether any change to the file's contents from now on will change its ctime.

    Three kinds would not: a write in the same tick of the clock as the last, the rest of a write
    that is under way, and a store to a page that its writer has mapped and already changed.
    """
    if sys.platform != "linux":
        return False
    import fcntl
    import signal

    file_system = _file_system("fstatfs", descriptor)
    changed_ns = os.fstat(descriptor).st_ctime_ns
    age = (time.time_ns() - changed_ns) / 1e9
    if file_system not in _LOCAL_FILE_SYSTEMS or age < 0 or changed_ns % 10**9 == 0:
        return False
    time.sleep(max(_TICK_SECONDS - age, 0))
    try:
        # A lease is refused while anybody has the file open for writing. Opening it during the
        # lease sends a signal, which by default would end this process.
        fcntl.fcntl(descriptor, fcntl.F_SETSIG, signal.SIGURG)
        fcntl.fcntl(descriptor, fcntl.F_SETLEASE, fcntl.F_RDLCK)
    except BlockingIOError:
        return False
    except OSError:  # only the file's owner gets a lease
        return age > _LONGEST_WRITE_SECONDS and _write_back(descriptor)
    finally:
        with suppress(OSError):
            fcntl.fcntl(descriptor, fcntl.F_SETLEASE, fcntl.F_UNLCK)
    return file_system != _OVERLAY or _write_back(descriptor)  # its leases miss mappings


def _file_system(function: str, file: bytes | int) -> int:
    """The number of its type, or 0."""
    record = (ctypes.c_ulong * 32)()  # a `struct statfs`, which starts with the type
    ctypes.CDLL(None)[function](file, record)
    return int(record[0])


def _write_back(descriptor: int) -> bool:
    """The next store to a page that has been written back stamps the file again."""
    try:
        os.fsync(descriptor)
    except OSError:
        return False
    return True
