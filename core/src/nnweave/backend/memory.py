"""The contract for memory: allocators, tensor handles, and who lays tensors out."""

from __future__ import annotations

import enum
from abc import ABC, abstractmethod
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np

from nnweave.ir import Array, TensorType, Value
from nnweave.lazy import dataclass
from nnweave.memory.plan import aligned_empty


class MemorySource(enum.Enum):
    MALLOC = "malloc"
    DMA_BUF = "dma_buf"
    PROTECTED = "protected"


class IAllocator(ABC):
    """Where working memory comes from."""

    source: MemorySource = MemorySource.MALLOC

    @abstractmethod
    def allocate(self, size: int, alignment: int) -> Array:
        """`size` writable bytes as a uint8 array, with any contents."""

    @abstractmethod
    def free(self, block: Array) -> None:
        """Take back what `allocate` gave."""


class HostAllocator(IAllocator):
    """NumPy's heap."""

    def allocate(self, size: int, alignment: int) -> Array:
        return aligned_empty(size, alignment)

    def free(self, block: Array) -> None:
        """The block goes with its last reference."""


class ITensorHandle(ABC):
    """A tensor in a backend's own memory. Host tensors are plain arrays instead."""

    @abstractmethod
    def map(self, write: bool) -> AbstractContextManager[Array]:
        """Reach the tensor from the host, to read it or to overwrite all of it.

        The array has the IR's shape and order of axes, with any strides: a padded or channels-first
        tensor maps to a strided view, and the core's copy then changes the layout.
        """


@dataclass(frozen=True)
class TensorRequest:
    """A tensor that a plan needs, from job `first` to job `last`, both included.

    Tensors whose lifetimes do not overlap may share memory under every executor. The two hints
    name other requests by position; they are safe to follow and may be ignored.
    """

    type: TensorType
    first: int
    last: int
    scratch: bool = False
    """An executable's `scratch_bytes`, as a uint8 vector."""
    overwrites: int | None = None
    """May take the place of this earlier request of its type, whose lifetime ends at `first`."""
    parent: int | None = None
    """May be a view of this tensor, which may be a view too. A family then lives from the earliest
    `first` to the latest `last` in it."""
    offsets: tuple[int, ...] = ()
    """Where it starts in `parent`, on each axis."""


class IMemoryManager(ABC):
    """The layout of the tensors for one set of sizes. Each concurrent run acquires its own."""

    size: int
    """The bytes that one `acquire` takes."""
    lower_bound: int
    """The most bytes that are live at once, as laid out."""
    offsets: Sequence[int] = ()
    """Where each request lies, for reports; empty if they share no arena."""

    @abstractmethod
    def acquire(self) -> Sequence[Any]:
        """One tensor for each request. They serve many runs, one after another."""

    @abstractmethod
    def release(self, tensors: Sequence[Any]) -> None:
        """Take back what `acquire` gave."""


class ITensorManager(ABC):
    """Owns one kind of memory for one session. It may be called from several threads."""

    @abstractmethod
    def constant(self, value: Value) -> Any:
        """The tensor for a constant input of an untouched node; asked once, after all of a
        graph's workloads are created. `None` will do where they all have repacked it."""

    @abstractmethod
    def plan(self, requests: Sequence[TensorRequest]) -> IMemoryManager:
        """Lay out activations and scratch, without allocating."""

    def close(self) -> None:  # noqa: B027
        """Free everything; the session is gone."""


class ITensorHandleFactory:
    """A kind of memory. As it stands it is the host's, whose tensors are dense arrays.

    An edge of the graph is direct if its consumer lists the producer's factory, exported if the one
    `exports` and the other `imports` its type, and copied through `map` otherwise.
    """

    id: str = "host"

    def create_tensor_manager(self) -> ITensorManager | None:
        """Called once per session. `None` leaves it to the configured host tensor manager."""
        return None

    def exports(self, type_: TensorType) -> bool:
        """Whether `export` works for tensors of this type, whose shape may be symbolic."""
        return self is HOST

    def imports(self, type_: TensorType) -> bool:
        """Whether `import_array` works for tensors of this type, whose shape may be symbolic."""
        return self is HOST

    def export(self, tensor: Any) -> Array:
        """The tensor's own memory as a dense host array."""
        return np.asarray(tensor)

    def import_array(self, array: Array, type_: TensorType) -> Any:
        """A tensor, to be read only, that uses the dense array's memory."""
        return array


HOST = ITensorHandleFactory()


def mapped(tensor: Array | ITensorHandle, write: bool) -> AbstractContextManager[Array]:
    return nullcontext(tensor) if isinstance(tensor, np.ndarray) else tensor.map(write)
