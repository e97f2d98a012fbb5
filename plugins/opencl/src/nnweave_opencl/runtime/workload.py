"""A compiled partition, and its launches for one set of sizes and tensors."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import islice
from typing import Any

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
from nnweave.compiler import ARENA, FIRST_TENSOR, LaunchList
from nnweave.errors import ExecutionError, LimitError
from nnweave.ir import Array, Bindings, int64, uint8
from nnweave.lazy import cached_property
from nnweave_opencl.runtime.device import Event
from nnweave_opencl.runtime.launcher import NO_FAILURE, Call, Launcher, Log, enqueue, unrolled
from nnweave_opencl.runtime.programs import Code
from nnweave_opencl.runtime.table import LaunchTable

BATCH = 2048
"""A long loop stays within two batches of so many launches, so a timeout leaves little queued."""
WAIT_SECONDS = 0.02


@dataclass
class Workload(IWorkload):
    """It pickles, so a later load can skip the compiler."""

    program: LaunchList
    table: LaunchTable
    code: Code
    context: ModelContext

    def bind(self, sizes: Bindings) -> "Executable":
        return Executable(self, sizes)

    def close(self) -> None:
        if not self.context.runtime.is_inherited:
            vars(self).pop("launcher", None)
            vars(self).pop("built", None)

    @cached_property
    def built(self) -> cl.Program:
        return self.code.build(self.context.runtime.device, self.context.cache_dir)

    @cached_property
    def launcher(self) -> Launcher:
        device = self.context.runtime.device
        return Launcher(device, self.program, self.table, self.code, self.built)

    def __getstate__(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in self.__dataclass_fields__}


class Executable(IDeviceExecutable):
    def __init__(self, workload: Workload, sizes: Bindings) -> None:
        self._workload, self._sizes, table = workload, sizes, workload.table
        self._numbers = numbers = np.array(table.sizes.run(table.initial, sizes.values), int64)
        self.scratch_bytes, table_bytes = numbers[table.totals].tolist()
        if self.scratch_bytes > (device := workload.context.runtime.device).max_buffer_bytes:
            raise LimitError(
                f"with these inputs, opencl {device.lacks_room_for(self.scratch_bytes)}"
            )
        self._tables = np.zeros(table_bytes, uint8)
        functions = workload.program.tables.values()
        for function, offset in zip(functions, numbers[table.table_offsets], strict=True):
            contents = function.contents(sizes)
            np.ndarray(contents.shape, contents.dtype, self._tables, offset)[...] = contents

    def attach(
        self, inputs: Sequence[DeviceTensor], outputs: Sequence[DeviceTensor], scratch: Any
    ) -> Callable[[bool], IEvent]:
        table, launcher = self._workload.table, self._workload.launcher
        device = launcher.device
        tensors = {ARENA: scratch} | dict(enumerate((*inputs, *outputs), FIRST_TENSOR))
        offsets = np.zeros(FIRST_TENSOR + len(tensors), int64)  # the last is that of no region
        offsets[list(tensors)] = [tensor.offset for tensor in tensors.values()]
        words = self._numbers[table.words] + offsets[table.regions]
        buffers = {region: tensor.buffer for region, tensor in tensors.items()}
        grids = self._numbers[table.grids]
        steps = launcher.steps(self._workload.program.steps, grids, self._sizes)

        def batch(calls: Iterator[Call], log: Log | None) -> tuple[Event, bool]:
            """Also gives whether it was the last. Between two, another run may use the kernels."""
            with device.lock:
                queue, status, check = device.queue, launcher.status, None
                upload = launcher.prepare(buffers, words, self._tables)
                if launcher.may_fail:
                    cl.enqueue_fill_buffer(queue, status, NO_FAILURE, 0, NO_FAILURE.nbytes)
                last, count = enqueue(queue, islice(calls, BATCH), log)
                if launcher.may_fail:
                    number = np.empty(1, NO_FAILURE.dtype)
                    last = cl.enqueue_copy(queue, number, status, is_blocking=False)
                    check = partial(_check, launcher, number)
                timings = partial(self._profile, launcher, log) if log else None
                event = Event(last or cl.enqueue_marker(queue), timings, check, upload)
            return event, count < BATCH

        def submit(profile: bool) -> IEvent:
            calls = unrolled(steps)
            log: Log | None = [] if profile and device.is_timed else None
            event, is_last = batch(calls, log)
            while not is_last:
                earlier, (event, is_last) = event, batch(calls, log)
                device.keep(earlier, event)
                checkpoint()
                while not earlier.is_done():
                    earlier.wait(WAIT_SECONDS)
                    checkpoint()
            return event

        return submit

    def scratch_layout(self) -> Sequence[PlacedTensor]:
        offsets = self._numbers[self._workload.table.arena_offsets].tolist()
        return self._workload.program.layout(self._sizes, offsets)

    def _profile(self, launcher: Launcher, log: Log) -> Iterator[StepProfile]:
        for launch, event, queued_ns in log:
            step = launcher.device.timed(launch.name, event, queued_ns)
            flops, nbytes = self._sizes.shape((launch.flops, launch.touched_bytes))
            yield step._replace(origins=launch.origins, flops=flops, bytes=nbytes)


def _check(launcher: Launcher, number: Array) -> None:
    if number[0]:
        subject = launcher.slots[number[0] - 1].launch.subject
        raise ExecutionError(f"{subject}: an index in its data is out of range")
