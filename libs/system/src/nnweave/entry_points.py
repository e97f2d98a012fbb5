"""Finds the installed entry points of one group.

`importlib.metadata` does the same, but importing it and parsing every distribution's records would
take a sixth of a warm start.
"""

# ruff: noqa: PTH113, PTH118, PTH123, PTH208 (there are hundreds of paths)
import importlib
import os
import re
import sys
from collections.abc import Iterator
from contextlib import suppress
from functools import reduce
from importlib.machinery import PathFinder
from typing import Any, NamedTuple


class EntryPoint(NamedTuple):
    name: str
    target: str
    """As in "module:attribute [extra]"."""
    distribution: Any
    """The folder of its metadata, or a `Distribution`."""

    @property
    def module(self) -> str:
        return re.split(r"[:\[]", self.target)[0].strip()

    @property
    def package(self) -> str:
        return self.module.partition(".")[0]

    def load(self) -> Any:
        attributes = self.target.partition("[")[0].partition(":")[2].replace(".", " ").split()
        return reduce(getattr, attributes, importlib.import_module(self.module))

    def version(self) -> str:
        from importlib.metadata import Distribution

        found = self.distribution
        return str((Distribution.at(found) if isinstance(found, str) else found).version)


def entry_points(group: str) -> list[EntryPoint]:
    if _has_only_folders():
        return [point for folder in _metadata_folders() for point in _listed_in(folder, group)]
    from importlib import metadata

    return [EntryPoint(x.name, x.value, x.dist) for x in metadata.entry_points(group=group)]


def _has_only_folders() -> bool:
    """Not so where distributions may lie in archives or eggs, or come from an import hook."""
    finders = [finder for finder in sys.meta_path if hasattr(finder, "find_distributions")]
    # The backport of `importlib.metadata` puts a like finder in the place of Python's.
    is_plain = all(x is PathFinder or type(x).__name__ == "MetadataPathFinder" for x in finders)
    return is_plain and not any(os.path.isfile(x) or x.endswith(".egg") for x in map(str, sys.path))


def _metadata_folders() -> list[str]:
    """Of distributions with one name, the first on the path hides the others."""
    folders: dict[str, str] = {}
    for entry in sys.path:
        with suppress(OSError, ValueError):
            for name in os.listdir(entry or "."):
                if (lower := name.lower()).endswith((".dist-info", ".egg-info")):
                    project = lower.rpartition(".")[0].partition("-")[0].replace(".", "_")
                    folders.setdefault(project, os.path.join(entry, name))
    return list(folders.values())


def _listed_in(folder: str, group: str) -> Iterator[EntryPoint]:
    text = ""
    if os.access(path := f"{folder}/entry_points.txt", os.F_OK):  # most have none
        with suppress(OSError), open(path, "rb", buffering=0) as file:
            text = file.read().decode(errors="replace")
    section = None
    for line in map(str.strip, text.splitlines() if group in text else ()):
        if line.startswith("["):
            section = line.strip("[]")
        elif section == group and "=" in line and not line.startswith("#"):
            name, _, target = line.partition("=")
            yield EntryPoint(name.strip(), target.strip(), folder)
