"""Every option, with its type and default.

Importing pydantic takes longer than loading a small model, so it waits until there is something to
parse or to complain of.
"""

import copy
import os
import warnings
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any, Literal, Self

from nnweave.backend import IAllocator, IBackend
from nnweave.custom import CustomOperator
from nnweave.hints import nearest
from nnweave.limits import Limits
from nnweave.observer import IExecutionObserver
from nnweave.platform import usable_cores, user_cache_dir

ENV_PREFIX = "NNWEAVE_"
CONFIG_FILE = Path("nnweave.toml")
MAX_THREADS = 1024


def _default_cache_dir() -> Path:
    return _absolute(os.environ.get(f"{ENV_PREFIX}CACHE_DIR") or Path(user_cache_dir(), "nnweave"))


def _absolute(path: str | Path) -> Path:
    """Unlike `Path.expanduser`, it does not raise for a user who has no home."""
    return Path(os.path.expanduser(path)).absolute()  # noqa: PTH111


@dataclass(frozen=True, eq=False)
class Options:
    """The fields of `RuntimeConfig`."""

    plugins: tuple[str, ...] | None = None
    """The installed plugins to load; all by default."""
    backends: tuple[str, ...] | None = None
    """In order of preference; by default the available real ones by priority."""
    backend_options: dict[str, dict[str, Any]] = field(default_factory=dict)
    format_options: dict[str, dict[str, Any]] = field(default_factory=dict)
    strict: bool = False
    """Refuse to compute on a backend that `backends` does not name."""
    placement: dict[int | str, str] = field(default_factory=dict)
    """The backend for operators of the file, by type, name or index."""
    scheduler: Literal["preference", "cost"] = "preference"
    timings: Path | None = None
    """The cost scheduler's stored profiles; by default `timings.json` in the cache."""
    executor: str = "linear"
    ranks: dict[int | str, float] = field(default_factory=dict)
    """Operators, by type, name or index, that go first among ready jobs: highest first."""
    planner: str = "interval_colouring"
    tensor_manager: str = "arena"
    allocators: dict[str, IAllocator] = field(default_factory=dict)
    """By backend, or under "host" for the tensors in host memory."""
    protected: bool = False
    """Compute only on backends that keep their memory protected."""
    threads: int = field(default_factory=usable_cores)
    timeout: float | None = None
    """Seconds after which a run fails."""
    float_io: bool = False
    """Take and give float32 in place of quantized inputs and outputs."""
    observers: tuple[str | IExecutionObserver, ...] = ()
    custom_operators: tuple[CustomOperator, ...] = ()
    limits: Limits = field(default_factory=Limits)
    cache: bool = True
    cache_dir: Path = field(default_factory=_default_cache_dir)
    progress: Callable[[str], AbstractContextManager[Any]] | None = None
    """Entered, with a description, around each step that may be long."""

    @property
    def timings_path(self) -> Path:
        return self.timings or self.cache_dir / "timings.json"


NAMES = tuple(spec.name for spec in fields(Options))


class RuntimeConfig(Options):
    """Options from the arguments, `NNWEAVE_*` variables and `./nnweave.toml`, in that order."""

    def __init__(self, **options: Any) -> None:
        super().__init__()
        if _environment_has_options() or has_config_file():
            from nnweave.config.sources import read_sources

            for where, found in read_sources():
                self._update(found, where)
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

    def portable(self) -> dict[str, Any]:
        """The options that were set, but for those that belong to this process or machine."""
        defaults = Options()
        names = set(NAMES) - {"observers", "allocators", "progress", "cache_dir", "timings"}
        changed = {n for n in names if getattr(self, n) != getattr(defaults, n)}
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
            if isinstance(value, Path):  # the working folder may change
                value = _absolute(value)
            object.__setattr__(self, name, value)


def has_config_file() -> bool:
    """Unlike `Path.is_file`, it does not raise in a working folder that we may not read."""
    return os.path.isfile(CONFIG_FILE)  # noqa: PTH113


def _is_plainly_valid(name: str, value: object) -> bool:
    match name, value:
        case "threads", int():
            return type(value) is int and 0 < value <= MAX_THREADS
        case "backends" | "plugins", list() | tuple():
            return all(isinstance(item, str) for item in value)
        case "progress", _:
            return callable(value)
        case "cache_dir", Path():
            return True
        case "executor", str():
            return True
    return name in ("strict", "float_io", "cache") and isinstance(value, bool)


def _environment_has_options() -> bool:
    found = False
    for variable in os.environ:
        if not variable.upper().startswith(ENV_PREFIX):
            continue
        name = variable[len(ENV_PREFIX) :].lower().partition("__")[0]
        if name in NAMES:
            found |= name != "cache_dir"  # its default reads it
        elif meant := nearest(name, NAMES, cutoff=0.8):
            # Others use the prefix too, so an unknown variable cannot be an error.
            hint = f"{variable} is ignored; did you mean {ENV_PREFIX}{meant.upper()}?"
            warnings.warn(hint, stacklevel=4)
    return found


def backend_options(config: Options, backend: IBackend) -> Any:
    """The user's options for a backend, as an instance of its `options_type`."""
    if not (given := config.backend_options.get(backend.id)):
        return backend.options_type()
    from nnweave.config.validation import validate_record

    return validate_record(backend.options_type, given, f"backend_options.{backend.id}")
