"""Writing files so that nobody ever sees half of one."""

import os
import stat
from collections.abc import Iterable
from functools import partial
from pathlib import Path

from nnweave import platform

__all__ = ["write_atomically"]


def write_atomically(
    path: str | os.PathLike[str], *pieces: bytes | memoryview, mode: int | None = None
) -> None:
    """As with `open`, links are followed, a device is written to, and a private file stays so.

    With a `mode`, whatever has that name gives way to a new file with those permissions.
    """
    target = Path(path)
    try:
        if mode is not None:
            _replace(target, pieces, mode)
        elif not target.exists():
            _replace(Path(os.path.realpath(target)), pieces, 0o666)
        elif target.is_file():
            _replace(target.resolve(), pieces, stat.S_IMODE(target.stat().st_mode))
        else:
            target.write_bytes(b"".join(pieces))
    except OSError as error:  # which names the draft, or no file at all
        raise OSError(error.errno, error.strerror, os.fspath(path)) from error


def _replace(target: Path, pieces: Iterable[bytes | memoryview], mode: int) -> None:
    draft = target.with_name(f".nnweave-{os.urandom(8).hex()}")
    try:
        with open(draft, "xb", opener=partial(os.open, mode=mode)) as file:
            file.writelines(pieces)
        platform.replace_file(draft, target)
    finally:
        draft.unlink(missing_ok=True)
