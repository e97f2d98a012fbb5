"""The options of a runtime and its sessions, from arguments, the environment and a file.

Importing pydantic takes longer than loading a small model, so it waits until there is something to
parse or to complain of.
"""

import copy
import os
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Self

from nnweave.backend import IBackend
from nnweave.config.options import (
    CONFIG_FILE,
    ENV_PREFIX,
    MAX_THREADS,
    NAMES,
    Options,
    absolute,
    has_config_file,
)
from nnweave.hints import nearest

__all__ = ["CONFIG_FILE", "RuntimeConfig", "backend_options"]


class RuntimeConfig(Options):
    """Options from the arguments, `NNWEAVE_*` variables and `./nnweave.toml`, in that order."""

    def __init__(self, **options: Any) -> None:
        super().__init__()
        variables = _option_variables()
        threads = variables.get("threads", "")
        is_plain = bool(threads) and threads in map(str, range(1, MAX_THREADS + 1))
        if variables.keys() - ({"threads"} if is_plain else set()) or has_config_file():
            from nnweave.config.sources import read_sources

            for where, found in read_sources():
                self._update(found, where)
        elif is_plain:  # as containers often set it
            self._update({"threads": int(threads)}, "")
        self._update(options, "")

    @classmethod
    def isolated(cls, **options: Any) -> Self:
        """From the defaults and the arguments alone, as for a runtime inside a backend."""
        config = cls.__new__(cls)
        Options.__init__(config)
        config._update(options, "")
        return config

    def with_options(self, **options: Any) -> Self:
        """A copy with other values. Tables are merged, and `None` leaves an option as it is."""
        changed = copy.copy(self)
        changed._update(options, "")
        return changed

    def portable(self, but: Sequence[str] = ()) -> dict[str, Any]:
        """The options that were set, but for those that belong to this process or machine."""
        left_out = "observers", "allocators", "progress", "cache_dir", "timings", *but
        defaults = Options(**{name: getattr(self, name) for name in left_out})
        changed = {n for n in set(NAMES) - {*left_out} if getattr(self, n) != getattr(defaults, n)}
        # The other side's configuration fills in the rest, but must not change the inputs' types.
        return {name: getattr(self, name) for name in changed | {"float_io"}}

    def _update(self, options: Mapping[str, Any], where: str) -> None:
        for name, value in options.items():
            if value is None and name in NAMES:
                continue
            if _is_plainly_valid(name, value):
                value = tuple(value) if isinstance(value, list) else value
            else:
                from nnweave.config.validation import validate_option

                value = validate_option(self, name, value, where)
            if isinstance(value, Path) or name == "cache_dir":  # the working folder may change
                value = absolute(value)
            object.__setattr__(self, name, value)


def _is_plainly_valid(name: str, value: object) -> bool:
    match name, value:
        case "threads", int():
            return type(value) is int and 0 < value <= MAX_THREADS
        case "backends" | "plugins", list() | tuple():
            return all(isinstance(item, str) for item in value)
        case "progress", _:
            return callable(value)
        case "cache_dir", Path() | str():
            return True
        case ("executor", str()) | ("precision", "full" | "fast"):
            return True
    return name in ("strict", "float_io", "cache") and isinstance(value, bool)


def _option_variables() -> dict[str, str]:
    """By option. `cache_dir` is left out, as its default reads the variable."""
    found = {}
    for variable in os.environ:
        if not variable.upper().startswith(ENV_PREFIX):
            continue
        key = variable[len(ENV_PREFIX) :].lower()
        if (name := key.partition("__")[0]) in NAMES:
            found[key] = os.environ[variable]
        elif meant := nearest(name, NAMES, cutoff=0.8):
            # Others use the prefix too, so an unknown variable cannot be an error.
            hint = f"{variable} is ignored; did you mean {ENV_PREFIX}{meant.upper()}?"
            warnings.warn(hint, stacklevel=4)
    found.pop("cache_dir", None)
    return found


def backend_options(config: Options, backend: IBackend) -> Any:
    """The user's options for a backend, as an instance of its `options_type`."""
    if not (given := config.backend_options.get(backend.id)):
        return backend.options_type()
    from nnweave.config.validation import validate_record

    return validate_record(backend.options_type, given, f"backend_options.{backend.id}")
