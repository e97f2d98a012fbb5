"""A compiled partition, and its launches for one set of sizes and tensors."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from struct import pack
from time import perf_counter_ns
from typing import Any, NamedTuple

import numpy as np
import pyopencl as cl

from nnweave.backend import (
    DeviceTensor,
    IDeviceExecutable,
    IEvent,
    IWorkload,
    ModelContext,
    PlacedTensor,
    StepProfile,
    checkpoint,
)
from nnweave.compiler import (
    ARENA,
    CONSTANTS,
    FIRST_COUNTER,
    FIRST_TENSOR,
    TABLES,
    Address,
    BoundLaunch,
    BoundLoop,
    LaunchList,
    LaunchSchedule,
    launches,
    round_up,
)
from nnweave.errors import ExecutionError
from nnweave.ir import Bindings
from nnweave.lazy import cached_property
from nnweave_opencl.runtime.device import Device, Event
from nnweave_opencl.runtime.programs import Code, Interface

TURNS_PER_CHECK = 256
_NO_FAILURE = np.int32(0)


class Slot:
    """One launch's own kernel object, whose arguments stay set from run to run."""

    def __init__(self, kernel: cl.Kernel, interface: Interface, parameters: Sequence[Any]) -> None:
        self.kernel, self.interface = kernel, interface
        self.addresses: list[tuple[int, Address]] = []
        """Each with the place of its offset among the words."""
        place = 0
        for parameter in parameters:
            if isinstance(parameter, Address):
                self.addresses.append((place + 1, parameter))
                place += 1 + len(parameter.steps)
            place += 1
        self.turns_argument = 1 + len(self.addresses)
        self.words = b""


class Loaded:
    """What a workload holds on the device. Use it under the device's lock."""

    def __init__(self, device: Device, program: LaunchList, code: Code, built: cl.Program) -> None:
        self.device = device
        self.slots = [
            Slot(cl.Kernel(built, launch.kernel), code.interfaces[launch.kernel], launch.parameters)
            for launch in launches(program.steps)
        ]
        self.may_fail = any(slot.interface.takes_status for slot in self.slots)
        self.status = device.allocate(_NO_FAILURE.nbytes)
        """The number of the first launch that met a bad index, from 1."""
        self.attachment: object = None
        """A token of the one whose arguments the kernels have."""
        self._constants = device.weight(program.constants)
        self._weights = {buffer: device.weight(x) for buffer, x in program.weights.items()}
        self._buffers: dict[int, cl.Buffer] = {}
        self._readers: dict[int, list[tuple[cl.Kernel, int]]] = {}
        for slot in self.slots:
            for argument, (_, address) in enumerate(slot.addresses, 1):
                if (region := address.buffer.region) == CONSTANTS:
                    weight = self._weights.get(address.buffer, self._constants)
                    slot.kernel.set_arg(argument, weight.buffer)
                else:
                    self._readers.setdefault(region, []).append((slot.kernel, argument))
            if slot.interface.takes_status:
                slot.kernel.set_arg(slot.turns_argument + slot.interface.takes_turns, self.status)

    def set_arguments(self, buffers: dict[int, cl.Buffer], calls: Sequence["Call"]) -> None:
        """Only those that have changed, which for a new shape are few."""
        for region, buffer in buffers.items():
            if self._buffers.get(region) is not buffer:
                self._buffers.pop(region, None)
                for kernel, argument in self._readers.get(region, ()):
                    kernel.set_arg(argument, buffer)
                self._buffers[region] = buffer
        for call in calls:
            if (slot := call.slot).words != call.words:
                slot.words = b""
                slot.kernel.set_arg(0, call.words)
                slot.words = call.words


@dataclass
class Workload(IWorkload):
    """It pickles, so a later load can skip the compiler."""

    program: LaunchList
    code: Code
    context: ModelContext

    def bind(self, sizes: Bindings) -> "Executable":
        schedule = self._without_weights.schedule(sizes, self.context.planner)
        return Executable(schedule, self)

    def close(self) -> None:
        if not self.context.runtime.device.is_inherited:
            vars(self).pop("loaded", None)
            vars(self).pop("built", None)

    @cached_property
    def built(self) -> cl.Program:
        return self.code.build(self.context.runtime.device, self.context.cache_dir)

    @cached_property
    def loaded(self) -> Loaded:
        return Loaded(self.context.runtime.device, self.program, self.code, self.built)

    @cached_property
    def _without_weights(self) -> LaunchList:
        """Each has a buffer of its own, so its offset is 0."""
        return replace(self.program, weights={})

    def __getstate__(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in self.__dataclass_fields__}


class Call(NamedTuple):
    slot: Slot
    grid: tuple[int]
    group: tuple[int]
    words: bytes
    launch: BoundLaunch


class Repeat(NamedTuple):
    count: int
    counter: int
    body: list["Call | Repeat"]


class Executable(IDeviceExecutable):
    def __init__(self, schedule: LaunchSchedule, workload: Workload) -> None:
        self.schedule, self.workload = schedule, workload
        self.scratch_bytes = schedule.arena_bytes

    def attach(
        self, inputs: Sequence[DeviceTensor], outputs: Sequence[DeviceTensor], scratch: Any
    ) -> Callable[[bool], IEvent]:
        tensors = {ARENA: scratch, **dict(enumerate((*inputs, *outputs), FIRST_TENSOR))}
        return Attachment(self.schedule, self.workload.loaded, tensors).submit

    def scratch_layout(self) -> Sequence[PlacedTensor]:
        return self.schedule.layout()


class Attachment:
    def __init__(
        self, schedule: LaunchSchedule, loaded: Loaded, tensors: dict[int, DeviceTensor]
    ) -> None:
        self._loaded, self._sizes, self._token = loaded, schedule.sizes, object()
        self._buffers = {region: tensor.buffer for region, tensor in tensors.items()}
        self._offsets = {region: x.offset for region, x in tensors.items() if x.offset}
        self._tables = loaded.device.weight(schedule.tables) if schedule.tables.size else None
        self._buffers[TABLES] = self._tables.buffer if self._tables else loaded.status
        self._calls: list[Call] = []
        self._steps = self._prepare(schedule.steps, iter(loaded.slots))

    def submit(self, profile: bool) -> IEvent:
        loaded, device = self._loaded, self._loaded.device
        with device.lock:
            if loaded.attachment is not self._token:
                loaded.attachment = None  # in case Ctrl-C comes halfway
                loaded.set_arguments(self._buffers, self._calls)
                loaded.attachment = self._token
            queue, check = device.queue, None
            if loaded.may_fail:
                cl.enqueue_fill_buffer(queue, loaded.status, _NO_FAILURE, 0, _NO_FAILURE.nbytes)
            log: list[Any] | None = [] if profile and device.is_timed else None
            last = _enqueue(queue, self._steps, [0] * (FIRST_TENSOR - FIRST_COUNTER), log)
            if loaded.may_fail:
                status = np.empty(1, _NO_FAILURE.dtype)
                last = cl.enqueue_copy(queue, status, loaded.status, is_blocking=False)
                check = partial(self._check, status)
            steps = partial(self._profile, log) if log else None
            return Event(last or cl.enqueue_marker(queue), steps, check)

    def _prepare(
        self, steps: Sequence[BoundLaunch | BoundLoop], slots: Iterator[Slot]
    ) -> list[Call | Repeat]:
        prepared: list[Call | Repeat] = []
        for step in steps:
            if isinstance(step, BoundLoop):
                prepared.append(Repeat(step.count, step.counter, self._prepare(step.body, slots)))
                continue
            slot = next(slots)
            if step.items <= 0:
                continue
            words = [*step.parameters, len(self._calls) + 1]
            for place, address in slot.addresses if self._offsets else ():
                words[place] += self._offsets.get(address.buffer.region, 0)
            threads = slot.interface.threads
            grid = (round_up(step.items, threads),)
            self._calls.append(Call(slot, grid, (threads,), pack(f"{len(words)}q", *words), step))
            prepared.append(self._calls[-1])
        return prepared

    def _check(self, status: Any) -> None:
        if number := int(status[0]):
            subject = self._calls[number - 1].launch.subject
            raise ExecutionError(f"{subject}: an index in its data is out of range")

    def _profile(self, log: list[tuple[Call, cl.Event, int]]) -> Iterator[StepProfile]:
        for call, event, queued_ns in log:
            launch = call.launch
            amounts = self._sizes(launch.flops), self._sizes(launch.bytes)
            yield self._loaded.device.timed(event, queued_ns, launch.name, launch.origins, *amounts)


def _enqueue(
    queue: cl.CommandQueue, steps: Sequence[Call | Repeat], turns: list[int], log: list[Any] | None
) -> cl.Event | None:
    """Gives the last event."""
    event, enqueue = None, cl.enqueue_nd_range_kernel
    for step in steps:
        if isinstance(step, Repeat):
            for turn in range(step.count):
                turns[step.counter - FIRST_COUNTER] = turn
                event = _enqueue(queue, step.body, turns, log) or event
                if turn % TURNS_PER_CHECK == TURNS_PER_CHECK - 1:
                    checkpoint()
            continue
        slot, grid, group, _, _ = step
        if slot.interface.takes_turns:
            slot.kernel.set_arg(slot.turns_argument, pack("4i", *turns))
        now = 0 if log is None else perf_counter_ns()
        event = enqueue(queue, slot.kernel, grid, group)
        if log is not None:
            log.append((step, event, now))
    return event
