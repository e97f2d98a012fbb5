"""All devices as one: models under one id, and batches cut among the devices."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from itertools import count, pairwise
from typing import NamedTuple, Self

import numpy as np

from nnweave.backend import checkpoint
from nnweave.concurrency import fork_safe_lock
from nnweave.errors import BackendUnavailable, Error, ExecutionError, InputError
from nnweave.ir import Array, ceil_div
from nnweave_trix.driver import HostAllowance, IDevice, IDriver, LayerReport
from nnweave_trix.program import Header, Port, read_header
from nnweave_trix.workers import Task, WorkerPool

MAX_REQUEST_SAMPLES = 64
"""So that a deadline means the same for any batch, and a large batch does not hold up others."""


class Completion(NamedTuple):
    """One request, as it ran. Times are on the clock of `time.perf_counter_ns`."""

    device: int
    samples: int
    start_ns: int
    duration_ns: int
    layers: Sequence[LayerReport]


@dataclass(eq=False)
class _Model:
    header: Header
    ids: dict[int, int]
    """Each device's own id for it."""
    is_leaving: bool = False


class DevContext:
    """Opens every device of a driver. Any number of threads may use it."""

    def __init__(self, driver: IDriver, deadline: float = 60) -> None:
        self.devices: list[IDevice] = []
        try:
            for index in range(driver.count()):
                self.devices.append(driver.open(index))
        except Exception as error:
            with suppress(Error):
                _call_all(device.close for device in self.devices)
            raise BackendUnavailable(f"cannot open device {len(self.devices)}: {error}") from error
        if not self.devices:
            raise BackendUnavailable("the driver finds no device")
        self._pool = WorkerPool(len(self.devices), deadline)
        self._models: dict[int, _Model] = {}
        self._ids = count(1)
        self._registering = fork_safe_lock()
        self._is_closed = False

    @property
    def in_service(self) -> list[int]:
        """The devices that have never passed a deadline."""
        return sorted(self._pool.in_service)

    def register_model(self, program: bytes, host: HostAllowance | None = None) -> int:
        """Load a program on every device that is in service, or else on none."""
        model = _Model(read_header(program), {})
        with self._registering:
            if self._is_closed or not self.in_service:
                raise ExecutionError("no device is open and in service")
            try:
                for index in self.in_service:
                    device = self.devices[index]
                    model.ids[index] = device.register_model(program, host or HostAllowance())
            except BaseException as error:
                with suppress(Error):
                    self._release(model)
                if not isinstance(error, Exception):
                    raise
                kind = type(error) if isinstance(error, Error) else ExecutionError
                raise kind(f"device {index} cannot load the program: {error}") from error
            model_id = next(self._ids)
            self._models[model_id] = model
        return model_id

    def unregister_model(self, model_id: int) -> None:
        """Wait for the model's requests and unload it. After `close`, there is nothing to do."""
        with self._pool.lock:
            if self._is_closed:
                return
            model = self._find(model_id)
            model.is_leaving = True
        self._pool.wait(self._pool.unfinished(model))
        with self._pool.lock:
            if self._models.pop(model_id, None):
                self._release(model)

    def request_run(
        self, model_id: int, inputs: Sequence[Array], outputs: Sequence[Array]
    ) -> list[Completion]:
        """Run as many samples as the arrays hold. `outputs` are written only if all succeed."""
        model = self._find(model_id)
        samples = _count_samples(model.header, inputs, outputs)
        if not samples:
            return []
        # A request that is given up on may go on, so a device never sees the caller's memory.
        rows = [array.reshape(samples, -1).copy() for array in inputs]
        results = [np.empty((samples, y.size // samples), y.dtype) for y in outputs]
        tasks = [
            Task(partial(self._run, model, rows, results, share), owner=model)
            for share in _shares(samples, len(self._pool.in_service))
        ]
        try:
            with self._pool.lock:
                self._find(model_id)  # it may have been unregistered meanwhile
                self._pool.submit(tasks)
            self._pool.wait(tasks, checkpoint)
        except BaseException:
            self._pool.withdraw(tasks)
            raise
        _raise_all([task.outcome for task in tasks if isinstance(task.outcome, BaseException)])
        for output, result in zip(outputs, results, strict=True):
            output[...] = result.reshape(output.shape)
        return [task.outcome for task in tasks]

    def is_busy(self, model_id: int | None = None) -> bool:
        """Whether a model, or any, has a request that unregistering or closing would wait for."""
        if model_id is None:
            return bool(self._pool.unfinished())
        return bool((model := self._models.get(model_id)) and self._pool.unfinished(model))

    def close(self) -> None:
        """Stop the workers, then unload the models, then close the devices, whatever fails."""
        with self._registering:
            if self._is_closed:
                return
            self._is_closed = True
        self._pool.close()
        try:
            with self._pool.lock:
                models, self._models = self._models.values(), {}
                unloads = [partial(self._release, model) for model in models]
                _call_all([*unloads, *(device.close for device in self.devices)])
        finally:
            self._pool.join_stuck_workers()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _find(self, model_id: int) -> _Model:
        if (model := self._models.get(model_id)) is None or model.is_leaving:
            raise ExecutionError(f"no model is registered under the id {model_id}")
        return model

    def _release(self, model: _Model) -> None:
        """A device that is out of service may not answer; closing it will release its share."""
        _call_all(
            partial(self.devices[index].unregister_model, local)
            for index, local in model.ids.items()
            if index in self._pool.in_service
        )

    def _run(
        self,
        model: _Model,
        inputs: Sequence[Array],
        outputs: Sequence[Array],
        share: slice,
        index: int,
    ) -> Completion:
        device = self.devices[index]
        start = time.perf_counter_ns()
        try:
            buffers = [x[share] for x in inputs], [y[share] for y in outputs]
            request = device.create_request(model.ids[index], *buffers)
            try:
                layers = device.submit_request(request)
            finally:
                if index in self._pool.in_service:
                    device.remove_request(request)
        except Exception as error:
            raise ExecutionError(f"device {index}: {error}") from error
        duration = time.perf_counter_ns() - start
        return Completion(index, share.stop - share.start, start, duration, layers)


def _shares(samples: int, devices: int) -> list[slice]:
    """Even parts of a batch: one for each device, or more if they would be too large."""
    parts = max(min(samples, devices), ceil_div(samples, MAX_REQUEST_SAMPLES))
    ends = (samples * part // parts for part in range(parts + 1))
    return [slice(start, stop) for start, stop in pairwise(ends)]


def _count_samples(header: Header, inputs: Sequence[Array], outputs: Sequence[Array]) -> int:
    counts = {*_counts("input", header.inputs, inputs), *_counts("output", header.outputs, outputs)}
    if len(counts) > 1:
        raise InputError(f"the buffers must hold one number of samples, but hold {sorted(counts)}")
    if not all(array.flags.writeable for array in outputs):
        raise InputError("the outputs must be writable")
    return counts.pop()


def _counts(side: str, ports: Sequence[Port], arrays: Sequence[Array]) -> Iterable[int]:
    if len(arrays) != len(ports):
        raise InputError(f"the program has {len(ports)} {side}s, but {len(arrays)} were given")
    for position, (port, array) in enumerate(zip(ports, arrays, strict=True)):
        samples, rest = divmod(array.size, port.size)
        if rest or array.dtype != port.dtype:
            raise InputError(
                f"{side} {position} must hold a whole number of {port.dtype}{list(port.shape)}, "
                f"but is {array.dtype}{list(array.shape)}"
            )
        yield samples


def _call_all(calls: Iterable[Callable[[], None]]) -> None:
    """Make every call, and only then raise what they raised."""
    errors = []
    for call in calls:
        try:
            call()
        except Exception as error:
            errors.append(error)
    _raise_all(errors)


def _raise_all(errors: Sequence[BaseException]) -> None:
    if errors:
        raise ExecutionError("; ".join(dict.fromkeys(map(str, errors)))) from errors[0]
