"""Zip archives, read in memory. Nothing is unpacked to disk."""

import io
import posixpath
import unicodedata
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from nnweave.errors import ModelError

_UTF8_NAME_FLAG = 1 << 11


class Archive:
    """Names are compared as people read them, however the system that zipped them spells them."""

    def __init__(self, data: bytes | memoryview) -> None:
        with _reading("the zip archive"):
            self._zip = zipfile.ZipFile(io.BytesIO(data))
        self._members = {_name(member): member for member in self._zip.infolist()}
        self.names = list(self._members)
        self.unpacked_bytes = sum(member.file_size for member in self._members.values())
        """As the archive states them. `read` never gives more."""

    def read(self, name: str) -> bytes:
        if not (member := self._members.get(_normalized(name))):
            raise ModelError(f"the zip archive has no member {name!r}")
        with _reading(f"{name!r} in the zip archive"), self._zip.open(member) as file:
            return file.read(member.file_size)


def _name(member: zipfile.ZipInfo) -> str:
    name = member.filename
    if not member.flag_bits & _UTF8_NAME_FLAG:
        with suppress(UnicodeError):  # macOS writes UTF-8 without saying so
            name = name.encode("cp437").decode()
    return _normalized(name)


def _normalized(name: str) -> str:
    """PowerShell parts folders with backslashes, and macOS parts letters from their accents."""
    return unicodedata.normalize("NFC", posixpath.normpath(name.replace("\\", "/")))


@contextmanager
def _reading(subject: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # each decompressor has errors of its own
        raise ModelError(f"cannot read {subject}: {error}") from error
