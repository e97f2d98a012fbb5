"""A workload's kernels on the device. Their arguments stay set from run to run."""

from collections.abc import Iterable, Iterator, Sequence
from struct import pack
from time import perf_counter_ns
from typing import NamedTuple, TypeAlias

import numpy as np
import pyopencl as cl

from nnweave.compiler import (
    CONSTANTS,
    FIRST_COUNTER,
    FIRST_TENSOR,
    TABLES,
    Address,
    Launch,
    LaunchList,
    LaunchLoop,
    launches,
)
from nnweave.ir import Array, Bindings
from nnweave_opencl.runtime.device import Device
from nnweave_opencl.runtime.programs import Code, new_kernel, set_bytes
from nnweave_opencl.runtime.table import LaunchTable

LAUNCHES_PER_FLUSH = 32
"""A driver may start nothing until a flush, and the device should work while the host queues."""
NO_FAILURE = np.zeros(1, np.int32)


class Slot(NamedTuple):
    """One launch, with a kernel object of its own."""

    kernel: cl.Kernel
    group: tuple[int]
    turns_argument: int
    """0 if it takes no loop counters."""
    launch: Launch


class Repeat(NamedTuple):
    turns: int
    counter: int
    body: list["Step"]


Call: TypeAlias = tuple[Slot, tuple[int]]
"""A launch with its grid."""
Step: TypeAlias = Call | Repeat
Log: TypeAlias = list[tuple[Launch, cl.Event, int]]
"""With the host's time when each was queued."""


class Launcher:
    """Change it only under the device's lock."""

    def __init__(
        self, device: Device, program: LaunchList, table: LaunchTable, code: Code, built: cl.Program
    ) -> None:
        self.device, self._starts = device, table.starts
        self._spans = list(map(slice, table.starts, [*table.starts[1:], None]))
        self.may_fail = any(interface.takes_status for interface in code.interfaces.values())
        self.status = device.allocate(NO_FAILURE.nbytes)
        """The number of the first launch that met a bad index."""
        self._constants = device.weight(program.constants)
        self._weights = {buffer: device.weight(x) for buffer, x in program.weights.items()}
        self._readers: dict[int, list[tuple[cl.Kernel, int]]] = {}
        self.slots = [self._slot(launch, code, built) for launch in launches(program.steps)]
        self._tables = device.allocate(1)
        self._buffers: dict[int, cl.Buffer] = {}
        self._words: Array | None = None

    def steps(
        self, steps: Sequence[Launch | LaunchLoop], grids: Array, sizes: Bindings
    ) -> list[Step]:
        """Those that have any threads."""
        calls = zip(self.slots, zip(grids.tolist()), strict=True)

        def bound(inner: Sequence[Launch | LaunchLoop]) -> Iterator[Step]:
            for step in inner:
                if isinstance(step, LaunchLoop):
                    yield Repeat(sizes(step.count), step.counter, list(bound(step.body)))
                elif (call := next(calls))[1][0] > 0:
                    yield call

        return list(bound(steps))

    def prepare(
        self, buffers: dict[int, cl.Buffer], words: Array, tables: Array
    ) -> cl.Event | None:
        """Set the arguments that differ from the last run's. Gives the upload of the tables."""
        if words is self._words:
            return None
        old, self._words = self._words, None  # Ctrl-C may come halfway
        if self._tables.size < tables.size:
            self._tables = self.device.allocate(2 * tables.size)
        for region, buffer in (*buffers.items(), (TABLES, self._tables)):
            if self._buffers.get(region) is not buffer:
                self._buffers.pop(region, None)
                for kernel, argument in self._readers.get(region, ()):
                    kernel.set_arg(argument, buffer)
                self._buffers[region] = buffer
        differs = np.ones(len(words), bool) if old is None else words != old
        for number in np.flatnonzero(np.logical_or.reduceat(differs, self._starts)).tolist():
            set_bytes(self.slots[number].kernel, 0, words[self._spans[number]].tobytes())
        upload = None
        if tables.size:
            upload = cl.enqueue_copy(self.device.queue, self._tables, tables, is_blocking=False)
        self._words = words
        return upload

    def _slot(self, launch: Launch, code: Code, built: cl.Program) -> Slot:
        kernel, interface = new_kernel(built, launch.kernel), code.interfaces[launch.kernel]
        buffers = [p.buffer for p in launch.parameters if isinstance(p, Address)]
        for argument, buffer in enumerate(buffers, 1):
            if buffer.region == CONSTANTS:
                kernel.set_arg(argument, self._weights.get(buffer, self._constants).buffer)
            else:
                self._readers.setdefault(buffer.region, []).append((kernel, argument))
        following = 1 + len(buffers)
        if interface.takes_status:
            kernel.set_arg(following + interface.takes_turns, self.status)
        return Slot(kernel, (interface.threads,), following * interface.takes_turns, launch)


def enqueue(
    queue: cl.CommandQueue, calls: Iterable[Call], log: Log | None
) -> tuple[cl.Event | None, int]:
    """Gives the last event, and the number of launches."""
    event, count, launch = None, 0, cl.enqueue_nd_range_kernel
    for count, ((kernel, group, _, described), grid) in enumerate(calls, 1):
        if log is None:
            event = launch(queue, kernel, grid, group)
        else:
            now, event = perf_counter_ns(), launch(queue, kernel, grid, group)
            log.append((described, event, now))
        if count % LAUNCHES_PER_FLUSH == 0:
            queue.flush()
    return event, count


def unrolled(
    steps: Sequence[Step], turns: tuple[int, ...] = (0,) * (FIRST_TENSOR - FIRST_COUNTER)
) -> Iterator[Call]:
    """Each launch in turn, with its loop counters set."""
    for step in steps:
        if isinstance(step, Repeat):
            depth = step.counter - FIRST_COUNTER
            for turn in range(step.turns if step.body else 0):
                yield from unrolled(step.body, (*turns[:depth], turn, *turns[depth + 1 :]))
        else:
            if (slot := step[0]).turns_argument:
                set_bytes(slot.kernel, slot.turns_argument, pack("4i", *turns))
            yield step
