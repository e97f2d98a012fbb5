"""Jobs, the tensors between them, and the core's own workloads."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import field
from itertools import islice
from typing import TYPE_CHECKING, Any, Protocol

import numpy as np

from nnweave.backend import (
    HOST,
    BackendCapabilities,
    IDevice,
    IExecutable,
    ITensorHandleFactory,
    IWorkload,
)
from nnweave.backend.memory import mapped
from nnweave.execution.context import current_run
from nnweave.ir import Array, Bindings, Expr, TensorType
from nnweave.lazy import dataclass
from nnweave.observer import JobInfo

if TYPE_CHECKING:
    from nnweave.probes import Probe


class JobBackend(Protocol):
    """What a run needs to know of a job's backend."""

    id: str
    capabilities: BackendCapabilities
    lock: Any

    @property
    def factories(self) -> Sequence[ITensorHandleFactory]: ...


@dataclass(eq=False)
class Slot:
    """A tensor in one kind of memory. A run maps slots to arrays or handles."""

    name: str
    type: TensorType
    memory: ITensorHandleFactory
    is_callers: bool = False
    """An input or output, which is in no arena."""
    alias_of: Slot | None = None
    """The tensor whose memory it shares through an export."""


@dataclass(eq=False)
class Job:
    info: JobInfo
    workload: IWorkload
    inputs: Sequence[Slot]
    outputs: Sequence[Slot]
    backend: JobBackend | None
    produces: bool = False
    """Its executable returns the outputs, rather than filling them."""
    binds: tuple[Expr, ...] = ()
    """The symbols whose values it finds, which ends its stage."""
    scratch: Slot = field(init=False)
    device: IDevice | None = field(init=False)
    """The device that it runs on, or that it copies to or from the host's memory."""

    def __post_init__(self) -> None:
        if self.backend is None or self.info.is_transfer or self.produces:
            memory = HOST
        else:
            memory = self.backend.factories[0]
        self.scratch = Slot(f"scratch of {self.info.name}", TensorType(np.dtype("u1"), ()), memory)
        if self.info.is_transfer:
            source, target = self.inputs[0].memory, self.outputs[0].memory
            memory = source if target is HOST else target if source is HOST else HOST
        self.device = memory if isinstance(memory, IDevice) else None

    @property
    def is_upload(self) -> bool:
        return bool(self.device) and self.info.is_transfer and self.inputs[0].memory is HOST

    @property
    def is_download(self) -> bool:
        return bool(self.device) and self.info.is_transfer and self.outputs[0].memory is HOST


class Transfer(IWorkload, IExecutable):
    def __init__(self, source: Slot, target: Slot) -> None:
        self._source, self._target = source, target

    def bind(self, sizes: Bindings) -> IExecutable:
        return self

    def execute(self, inputs: Sequence[Any], outputs: Sequence[Any], scratch: Any) -> None:
        if self._source.memory is self._target.memory is HOST:  # mapping takes longer than a copy
            outputs[0][...] = inputs[0]
            return
        with mapped(inputs[0], write=False) as source, mapped(outputs[0], write=True) as target:
            np.copyto(target, source)

    def produce(self, inputs: Sequence[Array]) -> Sequence[Array]:
        array = self._source.memory.export(inputs[0])
        return (self._target.memory.import_array(array, self._target.type.with_shape(array.shape)),)


class ReadDimsWorkload(IWorkload, IExecutable):
    """Has nothing to do: the step reads the symbols from the job's input."""

    def bind(self, sizes: Bindings) -> IExecutable:
        return self

    def execute(self, inputs: Sequence[Any], outputs: Sequence[Any], scratch: Any) -> None:
        raise NotImplementedError

    def produce(self, inputs: Sequence[Array]) -> Sequence[Array]:
        return ()


class ProbeWorkload(IWorkload, IExecutable):
    def __init__(self, op: Probe) -> None:
        self._op = op

    def bind(self, sizes: Bindings) -> IExecutable:
        return self

    def execute(self, inputs: Sequence[Any], outputs: Sequence[Any], scratch: Any) -> None:
        np.copyto(outputs[0], inputs[0])
        run = current_run.get()
        if run and self._op.observer in run.observers:
            arrays = iter(inputs[1:])
            seen = [(label, list(islice(arrays, count))) for label, count in self._op.counts]
            self._op.observer.probed(run.subgraph, seen)
