"""Every option, with its type and default."""

import os
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import field, fields
from pathlib import Path
from typing import Any, Literal

from nnweave.backend import IAllocator, Precision
from nnweave.custom import CustomOperator
from nnweave.lazy import dataclass
from nnweave.limits import Limits
from nnweave.observer import IExecutionObserver
from nnweave.platform import usable_cores, user_cache_dir

ENV_PREFIX = "NNWEAVE_"
CONFIG_FILE = Path("nnweave.toml")
MAX_THREADS = 1024


def _default_cache_dir() -> Path:
    return absolute(os.environ.get(f"{ENV_PREFIX}CACHE_DIR") or Path(user_cache_dir(), "nnweave"))


def absolute(path: str | Path) -> Path:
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
    precision: Precision = "full"
    """With "fast", backends may trade the last digits of float32 results for speed."""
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


def has_config_file() -> bool:
    """Unlike `Path.is_file`, it does not raise in a working folder that we may not read."""
    return os.path.isfile(CONFIG_FILE)  # noqa: PTH113
