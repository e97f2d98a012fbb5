"""Turns whatever goes wrong in reading a user's file into an error that names the file."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from nnweave.errors import Error, InputError


class UnknownFileError(InputError):
    """The file is of no kind that holds an input, as against a damaged one."""


@contextmanager
def blaming(name: object) -> Iterator[None]:
    """Any exception in the block becomes an `nnweave.Error` that starts with `name`."""
    try:
        yield
    except Error as error:
        raise type(error)(f"{name}: {error}") from error
    except MemoryError as error:
        raise InputError(f"{name}: it does not fit in memory") from error
    except Exception as error:  # on damaged data, decoders raise nearly every built-in kind
        cause = getattr(error, "strerror", None) or f"it is damaged or cut short: {error}"
        raise InputError(f"{name}: {cause}") from error


def head_of(path: Path) -> bytes:
    """The bytes that tell what kind of file it is."""
    with blaming(path):
        # A pipe could block for ever, and would not give these bytes a second time.
        if path.exists() and not (path.is_file() or path.is_dir()):
            raise UnknownFileError("it is a pipe or a device; save its contents to a file")
        with path.open("rb") as file:
            return file.read(32)
