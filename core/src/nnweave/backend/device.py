"""The contract for a device that has memory of its own, and a queue that runs beside the host."""

from __future__ import annotations

import math
import os
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

import numpy as np

from nnweave.arguments import dense
from nnweave.backend.memory import ITensorHandle, ITensorHandleFactory
from nnweave.backend.stopping import checkpoint
from nnweave.backend.workload import IExecutable, StepProfile
from nnweave.concurrency import after_fork
from nnweave.errors import Error, ExecutionError, InputError
from nnweave.ir import Array, DType, TensorType
from nnweave.lazy import dataclass

WAIT_SECONDS = 0.02
"""The longest that a timeout or Ctrl-C goes unnoticed while the host waits."""
SPIN_SECONDS = 0.0005
"""A shorter wait does not sleep, as waking up takes a good part of this."""


class IEvent(ABC):
    """The end of some work that is in a device's queue."""

    @abstractmethod
    def is_done(self) -> bool:
        """Never blocks, and makes sure that the work will start. Raises if the work has failed."""

    def wait(self, seconds: float) -> None:
        """Return when the work is done, or after this long. By default, poll `is_done`."""
        start = time.perf_counter()
        while not self.is_done() and (waited := time.perf_counter() - start) < seconds:
            if waited > SPIN_SECONDS:
                time.sleep(waited / 32)

    def steps(self) -> Sequence[StepProfile]:
        """What ran and when, by the device's timestamps on the host's clock. Asked once done."""
        return ()


class IDevice(ITensorHandleFactory, ABC):
    """Buffers of bytes and one queue, which runs transfers and kernels in the order of submission.

    List it alone in `handle_factories`, and the core lays out dense tensors in its buffers. No
    method waits for the queue; any thread may call them. Sessions that list the same object pass
    tensors to each other on the device. No buffer or transfer is of zero bytes.
    """

    id: str = "device"
    alignment: int = 256
    """Of the offset of each tensor that an executable gets."""
    max_buffer_bytes: int = 1 << 62
    """A node with a larger tensor goes to the next backend."""
    latency_ns: float = 20_000
    """Of a transfer that the host waits for. With `bytes_per_ns`, it prices small partitions."""
    bytes_per_ns: float = 8
    _process: int

    def __new__(cls, *_: Any, **__: Any) -> Any:
        device = super().__new__(cls)
        device._process = os.getpid()
        return device

    @abstractmethod
    def allocate(self, size: int) -> Any:
        """A buffer with any contents. It goes with its last reference, the queue's included."""

    @abstractmethod
    def upload(self, source: Array, target: DeviceTensor) -> IEvent:
        """Queue a copy from a dense array, which the core leaves as it is until the event."""

    @abstractmethod
    def download(self, source: DeviceTensor, target: Array) -> IEvent:
        """Queue a copy into a dense array, which the core keeps until the event."""

    @abstractmethod
    def copy(self, source: DeviceTensor, target: DeviceTensor) -> IEvent:
        """Queue a copy between tensors of one size. They may share a buffer, but do not overlap."""

    def transfer(self, source: Array | DeviceTensor, target: Array | DeviceTensor) -> IEvent | None:
        """Queue whichever of the three fits. `None` if there is nothing to copy."""
        if not source.size:
            return None
        if isinstance(source, DeviceTensor):
            if isinstance(target, DeviceTensor):
                return self.copy(source, target)
            return self.download(source, target)
        assert isinstance(target, DeviceTensor)
        return self.upload(source, target)

    def transfer_ns(self, size: int) -> float:
        return self.latency_ns + size / self.bytes_per_ns

    def empty(self, type_: TensorType) -> DeviceTensor:
        """A tensor in a buffer of its own."""
        size = math.prod(type_.static_shape) * type_.dtype.itemsize
        with self.in_use():
            return DeviceTensor(self, self.allocate(max(size, 1)), 0, type_)

    def tensor(self, array: Array) -> DeviceTensor:
        """A copy of the array in a buffer of its own, as for a weight. This waits."""
        tensor = self.empty(TensorType(array.dtype, array.shape))
        tensor.write(array)
        return tensor

    @property
    def is_inherited(self) -> bool:
        """Whether this is a forked child, which lacks the driver's threads and would hang."""
        return self._process != os.getpid()

    def refuse_if_inherited(self) -> None:
        if self.is_inherited:
            raise ExecutionError(
                f'the device "{self.id}" was opened before this process was forked; load the '
                'model in the child, or start processes with the method "spawn"'
            )

    @contextmanager
    def in_use(self) -> Iterator[None]:
        """Around calls of the driver: refuses a forked child, and makes each error one of ours."""
        self.refuse_if_inherited()
        try:
            yield
        except Error:
            raise
        except Exception as error:
            message = f'the device "{self.id}" failed: {type(error).__name__}: {error}'
            raise ExecutionError(message) from error


@dataclass(frozen=True, eq=False, slots=True)
class DeviceTensor(ITensorHandle):
    """A dense tensor in a device's buffer. `np.asarray` downloads it, and so does pickling."""

    device: IDevice
    buffer: Any
    """What the device's `allocate` gave."""
    offset: int
    """In bytes."""
    type: TensorType

    @property
    def shape(self) -> tuple[int, ...]:
        return self.type.static_shape

    @property
    def dtype(self) -> DType:
        return self.type.dtype

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize

    def row(self, index: int) -> DeviceTensor:
        """A view of one entry of the first axis. It is not aligned, so it is only for copies."""
        type_ = self.type.with_shape(self.shape[1:])
        offset = self.offset + range(self.shape[0])[index] * (self.nbytes // self.shape[0])
        return DeviceTensor(self.device, self.buffer, offset, type_)

    def resized(self, axis: int, size: int, kept: int) -> DeviceTensor:
        """A new tensor with another size on one axis, whose first `kept` entries are this one's."""
        outer, inner = self.shape[:axis], self.shape[axis + 1 :]
        new = self.device.empty(self.type.with_shape((*outer, size, *inner)))
        run, count = self.type.with_shape((kept, *inner)), math.prod(outer)
        with self.device.in_use():
            events = []
            for index in range(count):
                source, target = (
                    DeviceTensor(x.device, x.buffer, x.offset + index * (x.nbytes // count), run)
                    for x in (self, new)
                )
                events.append(self.device.transfer(source, target))
            for event in filter(None, reversed(events)):
                finish(event)
        return new

    def read(self) -> Array:
        """A new array of the contents, after all that is in the queue."""
        array = np.empty(self.shape, self.dtype)
        self._move(self, array)
        return array

    def write(self, array: Array) -> None:
        """Overwrite the contents with an array of this shape and type, and wait."""
        if (array.shape, array.dtype) != (self.shape, self.dtype):
            raise InputError(f"expected {self.type}, but got {array.dtype}{list(array.shape)}")
        self._move(dense(array), self)

    def _move(self, source: Array | DeviceTensor, target: Array | DeviceTensor) -> None:
        with self.device.in_use():
            if event := self.device.transfer(source, target):
                finish(event, (source, target))

    @contextmanager
    def map(self, write: bool) -> Iterator[Array]:
        yield (array := np.empty(self.shape, self.dtype) if write else self.read())
        if write:
            self.write(array)

    def tobytes(self) -> bytes:
        return self.read().tobytes()

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        if copy is False:
            raise ValueError("a tensor on a device reaches the host only as a copy")
        return np.asarray(self.read(), dtype)

    def __reduce__(self) -> tuple[Any, ...]:
        return np.asarray, (self.read(),)

    def __repr__(self) -> str:
        return f"<nnweave.DeviceTensor {self.type} on {self.device.id}>"


class IDeviceExecutable(IExecutable):
    """An executable that puts its work in the queue of its backend's `IDevice`."""

    @abstractmethod
    def attach(
        self, inputs: Sequence[DeviceTensor], outputs: Sequence[DeviceTensor], scratch: Any
    ) -> Callable[[bool], IEvent]:
        """Set the kernels' arguments, and return a function that queues the kernels.

        The core calls that function in each run that has these very tensors, one run at a time.
        Its argument says whether the event's `steps` will be read. `scratch` is a `DeviceTensor`
        that keeps nothing between runs, or `None` if `scratch_bytes` is 0.
        """

    def execute(self, inputs: Sequence[Any], outputs: Sequence[Any], scratch: Any) -> None:
        finish(self.attach(inputs, outputs, scratch)(False))


_abandoned: dict[int, tuple[IEvent, object]] = {}
_inherited: list[object] = []
"""A forked child must neither ask nor free its parent's events."""
after_fork(lambda: _inherited.extend(_abandoned.popitem() for _ in range(len(_abandoned))))


def finish(event: IEvent, uses: object = None) -> None:
    """Wait for an event, but raise as `checkpoint` does, and let Ctrl-C in."""
    try:
        while not event.is_done():
            checkpoint()
            event.wait(WAIT_SECONDS)
    except BaseException:
        abandon(event, uses)
        raise
    if _abandoned:
        release_abandoned()


def abandon(event: IEvent, uses: object) -> None:
    """Keep the host memory that queued work `uses` until that work is over."""
    if uses is not None:
        _abandoned[id(event)] = event, uses


def release_abandoned() -> None:
    for key, (event, _) in list(_abandoned.items()):
        with suppress(Exception):  # work that has failed is over too
            if not event.is_done():
                continue
        _abandoned.pop(key, None)
