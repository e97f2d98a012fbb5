"""Runs a program's jobs through the queues of devices, and waits only where the host must."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Hashable, Mapping, Sequence
from contextlib import nullcontext, suppress
from time import perf_counter_ns
from typing import Any

import numpy as np

from nnweave.backend import DeviceTensor, IDevice, IDeviceExecutable, IEvent, checkpoint
from nnweave.backend.device import abandon, finish, release_abandoned
from nnweave.concurrency import BoundedCache
from nnweave.errors import Error
from nnweave.execution.context import ObservedRun
from nnweave.execution.jobs import Job, Slot
from nnweave.execution.step import Step
from nnweave.ir import Array, TensorType
from nnweave.lazy import dataclass
from nnweave.observer import JobProfile

ATTACHMENTS_PER_JOB = 8
"""For shapes in turn, concurrent runs and states. Each keeps the buffers of its tensors alive."""


class Queues:
    """What all runs of one program know of its devices."""

    def __init__(self, jobs: Sequence[Job], manager: Callable[[IDevice], Any]) -> None:
        users: defaultdict[Slot, set[IDevice | None]] = defaultdict(set)
        for job in jobs:
            for slot in (*job.inputs, *job.outputs):
                if slot.is_callers:
                    users[slot].add(job.device)
        self.edges = {slot: found.pop() for slot, found in users.items() if len(found) == 1}
        """The device of each input and output that only jobs on one device use, and of each
        state that lies on one."""
        self.edges |= {slot: slot.memory for slot in users if isinstance(slot.memory, IDevice)}
        computing = sum(bool(job.device) and not job.info.is_transfer for job in jobs)
        self.attached: BoundedCache[Hashable, tuple[Callable[[bool], IEvent], object]] = (
            BoundedCache(ATTACHMENTS_PER_JOB * computing)
        )
        self._managers = [*map(manager, {job.device for job in jobs if job.device})]
        self._outgrown = 0

    def attach(
        self, step: Step, inputs: list[DeviceTensor], outputs: list[DeviceTensor], scratch: Any
    ) -> Callable[[bool], IEvent]:
        """The function that submits the step with these tensors."""
        tensors = [*inputs, *outputs, scratch] if scratch else [*inputs, *outputs]
        key = step, *[(id(tensor.buffer), tensor.offset) for tensor in tensors]
        if attached := self.attached.get(key):
            return attached[0]
        if (outgrown := sum(manager.outgrown for manager in self._managers)) != self._outgrown:
            self._outgrown = outgrown
            self.attached.clear()  # they would keep the arenas that were too small
        assert isinstance(step.executable, IDeviceExecutable)
        submit = step.executable.attach(inputs, outputs, scratch)
        # The tensors are kept so that no other buffer gets the id of one of theirs.
        self.attached.put(key, (submit, tensors))
        return submit


@dataclass(eq=False, slots=True)
class _Submission:
    step: Step
    device: IDevice
    event: IEvent
    start_ns: int


class InFlight:
    """The work that one run has queued and not yet seen finish. The run's workers share it."""

    def __init__(
        self, queues: Queues, tensors: dict[Slot, Any], observed: ObservedRun | None
    ) -> None:
        self._queues, self._tensors, self._observed = queues, tensors, observed
        self._pending: dict[_Submission, bool] = {}
        self._latest: dict[IDevice, _Submission | None] = {}
        self._downloads: dict[Slot, _Submission] = {}
        self._staged: dict[Slot, Array] = {}
        release_abandoned()  # so that this run can have that memory

    def use_buffers(
        self, buffers: Mapping[Slot, Any], fresh: Sequence[tuple[Slot, Any, Any]]
    ) -> None:
        """`None` asks for a new tensor on the device. A download never goes straight to an array
        of the caller's, as it could land there after a timeout has ended the run."""
        for slot, shape, dtype in fresh:
            if slot in buffers and (device := self._queues.edges.get(slot)):
                if (buffer := buffers[slot]) is None:
                    self._tensors[slot] = device.empty(TensorType(dtype, shape))
                elif isinstance(buffer, np.ndarray):
                    self._staged[slot], self._tensors[slot] = buffer, np.empty(shape, dtype)

    def run(self, step: Step, tensors: dict[Slot, Any], observed: ObservedRun | None) -> None:
        """As `Step.run`, but a job for a device is only submitted."""
        job = step.job
        for slot in job.inputs:
            if download := self._downloads.get(slot):
                self._await(download)
        is_queued = job.info.is_transfer or isinstance(step.executable, IDeviceExecutable)
        if not (job.device and is_queued):
            return step.run(tensors, observed)
        checkpoint()
        if observed:
            observed.begin_job(job.info)
        start = perf_counter_ns()
        self._latest.setdefault(job.device, None)
        try:
            with job.device.in_use(), step.lock or nullcontext():
                event = self._submit(step, job.device)
        except Error as error:
            raise step.blame(error) from error
        if event:
            submission = self._latest[job.device] = _Submission(step, job.device, event, start)
            self._pending[submission] = True
            if job.is_download:
                self._downloads[job.outputs[0]] = submission
        elif observed:
            observed.end_job(job.info, JobProfile(start, 0, (), step.sizes))
        return None

    def drain(self) -> None:
        """Wait for all the work, and raise for the first that failed."""
        for submission in filter(None, self._latest.values()):
            self._await(submission)
        while self._pending:  # workers may have noted their events out of order
            self._await(next(reversed(self._pending)))
        for slot, buffer in self._staged.items():
            buffer[...] = self._tensors[slot]

    def abandon(self, frames: object) -> None:
        """Keep a failed run's memory from other runs until the devices are done with it."""
        for device in list(self._latest):
            # Ctrl-C may have lost the latest event, so queue another. A lost device writes nothing.
            with suppress(Error), device.in_use():
                byte = np.zeros(1, np.uint8)
                fence = device.upload(byte, device.empty(TensorType(byte.dtype, byte.shape)))
                abandon(fence, (byte, frames, self._tensors, self._pending))

    def _submit(self, step: Step, device: IDevice) -> IEvent | None:
        job, find = step.job, self._tensors.__getitem__
        inputs, outputs = [*map(find, job.inputs)], [*map(find, job.outputs)]
        if job.info.is_transfer:
            return device.transfer(inputs[0], outputs[0])
        submit = self._queues.attach(step, inputs, outputs, find(job.scratch))
        return submit(self._observed is not None)

    def _await(self, awaited: _Submission) -> None:
        """Earlier work may be what has failed, or what is still running when the time is up."""
        if awaited not in self._pending:
            return
        device = awaited.device
        try:
            with device.in_use():
                finish(awaited.event)
        except Error as error:
            self._settle()
            running = next((s for s in list(self._pending) if s.device is device), awaited)
            raise running.step.blame(error) from error
        self._settle()

    def _settle(self) -> None:
        for submission in list(self._pending):
            is_done = self._check(submission, lambda event: event.is_done())
            if is_done and self._pending.pop(submission, False) and self._observed:
                self._observed.end_job(submission.step.job.info, self._profile(submission))

    def _check(self, submission: _Submission, ask: Callable[[IEvent], Any]) -> Any:
        try:
            with submission.device.in_use():
                return ask(submission.event)
        except Error as error:
            raise submission.step.blame(error) from error

    def _profile(self, submission: _Submission) -> JobProfile:
        """A job's times by the device's timestamps, or else from its submission until now."""
        step, start = submission.step, submission.start_ns
        if not (steps := self._check(submission, lambda event: list(event.steps()))):
            return JobProfile(start, perf_counter_ns() - start, (), step.sizes)
        start = min(inner.start_ns for inner in steps)
        duration = max(inner.start_ns + inner.duration_ns for inner in steps) - start
        inside = () if step.job.info.is_transfer else steps
        return JobProfile(start, duration, inside, step.sizes, steps[0].lane)
