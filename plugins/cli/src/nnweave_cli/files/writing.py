"""Checks that a file can be written, and without harming those that it comes from."""

import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import TypeAlias

from nnweave import Error, Runtime
from nnweave.errors import InputError
from nnweave.formats import ModelSource

Sources: TypeAlias = Iterable[str | os.PathLike[str] | None]


def check_target(
    target: Path | None,
    sources: Sources,
    suffixes: Sequence[str] = (),
) -> None:
    """Refuse, before any work is done, a file that cannot be written, or is an input or in one.

    `sources` are looked at only if `target` exists. If `suffixes` are given, a name with any other
    would lie about the contents.
    """
    if target is None:
        return
    real = Path(os.path.realpath(target))  # writing follows links
    if not os.path.isdir(real.parent):  # noqa: PTH112 (Path's raises on too long a name)
        raise InputError(f"{target}: there is no folder {target.parent}")
    if not os.access(real.parent, os.W_OK | os.X_OK):
        raise InputError(f"{target}: its folder cannot be written to")
    if os.path.exists(real):  # noqa: PTH110
        _check_replaceable(target, real, sources)
    check_suffix(target, suffixes)


def check_suffix(target: Path, suffixes: Sequence[str]) -> None:
    if suffixes and target.suffix.lower() not in ("", *suffixes):
        raise InputError(f"{target}: cannot write {target.suffix}, only {', '.join(suffixes)}")


def _check_replaceable(target: Path, real: Path, sources: Sources) -> None:
    if not real.is_file():
        raise InputError(f"{target}: it is not an ordinary file, so it cannot be replaced")
    for source in map(Path, filter(os.path.exists, filter(None, sources))):
        if real.samefile(source) or real.is_relative_to(source.resolve()):
            raise InputError(f"{target}: it is also an input; choose another name for the output")


def model_files(source: ModelSource, runtime: Runtime) -> Iterator[Path]:
    """The model's file or folder, and the files that it refers to, such as external weights."""
    if source.path is None:
        return
    yield source.path
    if not source.companions:
        with suppress(Error):  # a loader reads them as it builds, even if it cannot finish
            runtime.import_graph(source, simplified=False)
    folder = source.path if source.is_folder else source.path.parent
    yield from (folder / name for name in source.companions)
