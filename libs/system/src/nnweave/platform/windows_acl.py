"""What a file's access control list lets other users do. The numbers are those of winnt.h."""

import sys

assert sys.platform == "win32"

import ctypes
import struct
from collections.abc import Iterator
from ctypes import byref, c_void_p, c_wchar_p
from ctypes.wintypes import DWORD, HANDLE
from functools import cache
from pathlib import Path

WRITE = 0x4000_0006  # GENERIC_WRITE; write or append data, which for a folder is adding entries
DELETE = 0x1_0000
DELETE_CHILD = 0x40
TAKE_OVER = 0x100C_0000  # GENERIC_ALL, WRITE_DAC and WRITE_OWNER

_FILE_OBJECT = 1
_OWNER_AND_DACL = 5
_ACE_HEADER = struct.Struct("<BB2xI")  # type, flags and rights; the SID follows
_ALLOWING_TYPES = (0, 9)  # without and with a condition
_INHERIT_ONLY = 8
_TOKEN_QUERY, _TOKEN_USER = 8, 1
_SYSTEM_SIDS = (
    "S-1-5-18",  # LocalSystem
    "S-1-5-32-544",  # Administrators
    "S-1-3-4",  # whoever owns the file
    "S-1-5-80-956008885-3418522649-1831038044-1853292631-2271478464",  # TrustedInstaller
)
_APP_CONTAINERS = "S-1-15-"
"""An app gets only what both such a SID and its user are granted."""

_advapi32 = ctypes.WinDLL("advapi32", use_last_error=True)
_kernel32 = ctypes.WinDLL("kernel32")


def access_of_others(file: Path | HANDLE) -> tuple[bool, int]:
    """Whether this user or the system owns it, and all the rights that any other user is given."""
    owner, dacl, descriptor = c_void_p(), c_void_p(), c_void_p()
    query = _FILE_OBJECT, _OWNER_AND_DACL, byref(owner), None, byref(dacl), None, byref(descriptor)
    if isinstance(file, Path):
        failure = _advapi32.GetNamedSecurityInfoW(str(file), *query)
    else:
        failure = _advapi32.GetSecurityInfo(file, *query)
    if failure:
        raise ctypes.WinError(failure)
    try:
        if not (owner and dacl):  # as on FAT, where anyone may do anything
            return False, TAKE_OVER
        rights = 0
        for sid, granted in _grants(dacl):
            if not _is_trusted(sid):
                rights |= granted
        return _is_trusted(_text(owner)), rights
    finally:
        _kernel32.LocalFree(descriptor)


def _grants(dacl: c_void_p) -> Iterator[tuple[str, int]]:
    """Denials are left out, which can only make a file seem more open than it is."""
    entry, index = c_void_p(), 0
    while _advapi32.GetAce(dacl, index, byref(entry)) and entry.value:
        kind, flags, rights = _ACE_HEADER.unpack(ctypes.string_at(entry, _ACE_HEADER.size))
        if kind in _ALLOWING_TYPES and not flags & _INHERIT_ONLY:
            yield _text(c_void_p(entry.value + _ACE_HEADER.size)), rights
        index += 1


def _is_trusted(sid: str) -> bool:
    return sid == _this_user() or sid in _SYSTEM_SIDS or sid.startswith(_APP_CONTAINERS)


@cache
def _this_user() -> str:
    token, this_process = HANDLE(), HANDLE(-1)
    _check(_advapi32.OpenProcessToken(this_process, _TOKEN_QUERY, byref(token)))
    try:
        user = (c_void_p * 32)()  # a TOKEN_USER, which starts with the address of the SID
        size = DWORD(ctypes.sizeof(user))
        _check(_advapi32.GetTokenInformation(token, _TOKEN_USER, user, size, byref(size)))
        return _text(c_void_p(user[0]))
    finally:
        _kernel32.CloseHandle(token)


def _text(sid: c_void_p) -> str:
    text = c_wchar_p()
    _check(_advapi32.ConvertSidToStringSidW(sid, byref(text)))
    try:
        return str(text.value)
    finally:
        _kernel32.LocalFree(text)


def _check(succeeded: int) -> None:
    if not succeeded:
        raise ctypes.WinError(ctypes.get_last_error())
