"""What lives as long as a runtime or a session, for each backend."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal, Protocol, TypeAlias

from nnweave.backend.device import DeviceTensor, IDevice
from nnweave.backend.memory import IAllocator
from nnweave.ir import Array, Bindings, Evaluator, Graph
from nnweave.lazy import dataclass
from nnweave.limits import Limits
from nnweave.memory import Planner

Precision: TypeAlias = Literal["full", "fast"]


class IRuntimeContext:
    """A backend's devices, shared by the sessions of one runtime. Every method is optional."""

    devices: Sequence[str] = ()
    """Shown by `nnweave plugins`."""

    def before_load(self, model: ModelContext) -> None:
        """A session is about to use the backend, at load or for a later shape."""

    def after_load(self, model: ModelContext) -> None:
        """The session has loaded. New shapes may still bring more workloads."""

    def before_unload(self, model: ModelContext) -> None:
        """The session was closed or collected, or failed to load. None of its runs is active."""

    def after_unload(self, model: ModelContext) -> None:
        """The session's working memory has been released."""

    def close(self) -> None:
        """The runtime and all of its sessions are gone."""


@dataclass(frozen=True)
class Counter:
    name: str
    unit: str
    description: str = ""


class IProfilingContext:
    """The counters that a backend reports for one session."""

    counters: Sequence[Counter] = ()

    def enable(self, enabled: bool) -> None:
        """Called when the session gains its first observer, or loses its last."""


class IProgram(ABC):
    """A subgraph that is placed on the session's backends, for control flow to call."""

    input_devices: Sequence[IDevice | None]
    """For each input, the device whose `DeviceTensor`s it takes without a transfer."""
    output_devices: Sequence[IDevice | None]
    """For each output, the device that computes it."""

    @abstractmethod
    def run(
        self,
        inputs: Sequence[Any],
        sizes: Bindings,
        keep: Mapping[int, DeviceTensor | None] | None = None,
    ) -> Sequence[Any]:
        """Give new host arrays. Symbols take their values from the inputs' shapes, else `sizes`.

        The outputs at the positions in `keep` stay on their device: in that tensor, or a new one.
        Raises `ExecutionError` as `checkpoint` does, so an endless loop can be stopped.
        """


class IWeightStore(Protocol):
    """Keeps equal weights once in the process, and once in the cache. Use it while compiling."""

    @abstractmethod
    def shares(self, nbytes: int) -> bool:
        """Whether an array of this size is worth sharing, in the model that is being compiled."""

    @abstractmethod
    def share(self, array: Array) -> Array:
        """A dense, read-only array of the same contents, for a workload to keep.

        It is aligned to 64 bytes if it is shared. Pass each weight as soon as it is packed.
        """


@dataclass(eq=False)
class ModelContext:
    """What one backend knows of one session."""

    name: str
    """The model's name, for messages."""
    options: Any
    """A validated instance of the backend's `options_type`."""
    threads: int
    precision: Precision
    """With "fast", float32 operators may compute in 16 bits. Cache keys already cover it."""
    limits: Limits
    evaluate: Evaluator
    compile: Callable[[Graph], IProgram]
    """Places the body of a control-flow operator; call it from `create_workload`."""
    weights: IWeightStore
    allocator: IAllocator
    planner: Planner
    """The configured memory planner."""
    cache_dir: Path | None
    """A folder for this backend's files, which may not exist yet; `None` if caching is off."""
    runtime: Any
    """What `create_runtime_context` gave."""
    state: Any = None
    """What `create_model_context` gave."""
