"""One OpenCL device: its buffers, its queue and the events in that."""

from collections.abc import Callable, Iterator, Sequence
from time import perf_counter_ns
from typing import Any
from weakref import WeakSet, WeakValueDictionary

import pyopencl as cl

from nnweave.backend import DeviceTensor, IDevice, IEvent, IProfilingContext, StepProfile
from nnweave.concurrency import fork_safe_lock
from nnweave.errors import ExecutionError
from nnweave.ir import Array

NS_PER_DRIFT = 5000
"""Two clocks drift apart by less than one nanosecond in this many."""
_COMPLETE = cl.command_execution_status.COMPLETE
_STATUS = cl.event_info.COMMAND_EXECUTION_STATUS


class Event(IEvent):
    """`check` may raise once the work is done."""

    def __init__(
        self,
        last: cl.Event,
        steps: Callable[[], Iterator[StepProfile]] | None = None,
        check: Callable[[], None] | None = None,
        upload: cl.Event | None = None,
    ) -> None:
        self._last, self._steps, self._check = last, steps, check
        self._upload = upload  # pyopencl waits for a transfer whose event is dropped
        self._is_flushed = False

    def is_done(self) -> bool:
        if not self._is_flushed:
            self._last.command_queue.flush()
            self._is_flushed = True
        status: Any = self._last.get_info(_STATUS)
        if status < _COMPLETE:
            raise ExecutionError(f"the OpenCL device failed, with the error code {status}")
        if status != _COMPLETE:
            return False
        self._last.wait()  # it returns at once; only a wait, not a query, synchronizes memory
        if self._check:
            self._check()
        return True

    @property
    def is_pending(self) -> bool:
        status: Any = self._last.get_info(_STATUS)
        return bool(status > _COMPLETE)

    def steps(self) -> Sequence[StepProfile]:
        return list(self._steps()) if self._steps else ()


class _Weight:
    """Keeps its array, so that no other gets that one's id."""

    def __init__(self, array: Array, buffer: cl.Buffer) -> None:
        self.array, self.buffer = array, buffer


class Device(IDevice):
    id = "opencl"

    def __init__(self, card: cl.Device) -> None:
        self.card, self.name = card, card.name.strip()
        self.identity = repr((self.name, card.platform.version, card.version, card.driver_version))
        self.max_buffer_bytes = card.max_mem_alloc_size
        self.context = cl.Context([card])
        self.lock = fork_safe_lock()
        """Held while anything is queued."""
        self.queue = cl.CommandQueue(self.context)
        self.is_timed = False
        self._clock_lead = -(1 << 64), 0
        """How far the host's clock is ahead of the device's, and when that was seen."""
        self._kept: set[Event] = set()
        self._observers: WeakSet[Timestamps] = WeakSet()
        self._weights: WeakValueDictionary[int, _Weight] = WeakValueDictionary()

    def allocate(self, size: int) -> cl.Buffer:
        return cl.Buffer(self.context, cl.mem_flags.READ_WRITE, size)

    def upload(self, source: Array, target: DeviceTensor) -> IEvent:
        place = {"dst_offset": target.offset, "is_blocking": False}
        return self._transfer("upload", target.buffer, _octets(source), place)

    def download(self, source: DeviceTensor, target: Array) -> IEvent:
        place = {"src_offset": source.offset, "is_blocking": False}
        return self._transfer("download", _octets(target), source.buffer, place)

    def copy(self, source: DeviceTensor, target: DeviceTensor) -> IEvent:
        place = {"src_offset": source.offset, "dst_offset": target.offset}
        place["byte_count"] = source.nbytes
        return self._transfer("copy", target.buffer, source.buffer, place)

    def keep(self, *events: Event) -> None:
        """Until they are over, as dropping that of a transfer waits for it, past any timeout."""
        with self.lock:
            self._kept = {event for event in (*self._kept, *events) if event.is_pending}

    def lacks_room_for(self, size: int) -> str:
        return f"needs a buffer of {size:,} bytes, but {self.name} allows {self.max_buffer_bytes:,}"

    def weight(self, array: Array) -> _Weight:
        """The device's one copy of an array that never changes, for as long as someone keeps it."""
        if (weight := self._weights.get(id(array))) is None:
            flags = cl.mem_flags.READ_ONLY | cl.mem_flags.COPY_HOST_PTR
            buffer = cl.Buffer(self.context, flags, hostbuf=_octets(array) if array.size else b"\0")
            weight = self._weights[id(array)] = _Weight(array, buffer)
        return weight

    def timed(self, name: str, event: cl.Event, queued_ns: int) -> StepProfile:
        """`queued_ns` is the host's time just before the event was queued.

        That is early by an unknown delay, so the least delay seen lately links the two clocks.
        """
        times, (lead, seen_at) = event.profile, self._clock_lead
        lead = max(queued_ns - times.queued, lead - abs(queued_ns - seen_at) // NS_PER_DRIFT)
        self._clock_lead = lead, queued_ns
        return StepProfile(name, (), times.start + lead, times.end - times.start, lane=self.name)

    def observe(self, observer: "Timestamps", is_on: bool) -> None:
        """Timestamps slow each launch, so the queue takes them only while someone reads them."""
        with self.in_use(), self.lock:
            (self._observers.add if is_on else self._observers.discard)(observer)
            if bool(self._observers) != self.is_timed:
                flags: Any = cl.command_queue_properties.PROFILING_ENABLE if self._observers else 0
                following = cl.CommandQueue(self.context, properties=flags)
                cl.enqueue_barrier(following, wait_for=[cl.enqueue_marker(self.queue)])
                self.queue.flush()
                self.queue, self.is_timed = following, bool(flags)

    def _transfer(self, name: str, target: Any, source: Any, place: dict[str, Any]) -> Event:
        with self.lock:
            now, event = perf_counter_ns(), cl.enqueue_copy(self.queue, target, source, **place)
            if not self.is_timed:
                return Event(event)
        return Event(event, lambda: iter([self.timed(name, event, now)]))


class Timestamps(IProfilingContext):
    def __init__(self, device: Device) -> None:
        self._device = device

    def enable(self, enabled: bool) -> None:
        self._device.observe(self, enabled)


def _octets(array: Array) -> Array:
    """Not every type has a buffer format."""
    return array.reshape(-1).view("u1")
