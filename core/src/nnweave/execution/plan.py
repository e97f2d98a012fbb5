"""A stage for one set of sizes: bound executables, and where each tensor lies."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any
from weakref import WeakSet

import numpy as np

from nnweave.backend import (
    HOST,
    IDevice,
    IMemoryManager,
    ITensorHandleFactory,
    ITensorManager,
    TensorRequest,
)
from nnweave.errors import Error, ExecutionError
from nnweave.execution.jobs import Slot
from nnweave.execution.stage import Stage
from nnweave.execution.step import Step
from nnweave.ir import Bindings, DType, TensorType
from nnweave.ir.dims import nominal_size
from nnweave.limits import Limits
from nnweave.shape_signatures import check_guards

_BYTE = np.dtype(np.uint8)
_NO_SCRATCH = np.empty(0, _BYTE)


class Plan:
    """Immutable, so any number of runs may share it."""

    def __init__(
        self,
        stage: Stage,
        sizes: Bindings,
        manager: Callable[[ITensorHandleFactory], ITensorManager],
        limits: Limits,
    ) -> None:
        check_guards(stage.guards, sizes)
        self.stage, self.sizes = stage, sizes
        self.fresh: list[tuple[Slot, tuple[int, ...], DType]] = []
        """What each run allocates anew: the outputs, and arrays of Python objects."""
        self.requests: defaultdict[str, dict[Slot, TensorRequest]] = defaultdict(dict)
        self._positions: dict[Slot, int] = {}
        types = {
            slot: self._resolve(slot, first, limits) for slot, (first, _) in stage.lifetimes.items()
        }
        self.steps = [Step(job, sizes) for job in stage.jobs]
        for number, step in enumerate(self.steps):
            self._request_all(number, step, types)
        self.layouts: dict[str, IMemoryManager] = {
            name: manager(next(iter(requests)).memory).plan(list(requests.values()))
            for name, requests in self.requests.items()
        }
        outputs = sum(math.prod(shape) * dtype.itemsize for _, shape, dtype in self.fresh)
        working = sum(layout.size for layout in self.layouts.values())
        limits.check("memory_bytes", working + outputs, "a run")

    @property
    def has_foreign_memory(self) -> bool:
        """Whether a backend's own tensor manager lays any of it out."""
        memories = (next(iter(requests)).memory for requests in self.requests.values())
        return any(memory is not HOST and not isinstance(memory, IDevice) for memory in memories)

    def _resolve(self, slot: Slot, writer: int, limits: Limits) -> TensorType:
        shape = self.sizes.shape(slot.type.shape)
        size = nominal_size(shape) * slot.type.dtype.itemsize
        if size > limits.tensor_bytes:
            limits.check("tensor_bytes", size, f"{self.stage.jobs[writer].info}: {list(shape)}")
        return TensorType(slot.type.dtype, shape, slot.type.quant)

    def _request_all(self, number: int, step: Step, types: dict[Slot, TensorType]) -> None:
        stage, job, executable = self.stage, step.job, step.executable
        if job.produces:
            return
        in_place = executable.in_place and not executable.subtensors
        for slot in (slot for slot in job.outputs if not slot.alias_of):
            type_ = types[slot]
            if slot.is_callers or type_.dtype.hasobject:
                self.fresh.append((slot, type_.static_shape, type_.dtype))
                continue
            donor = self._donor(number, slot, type_) if in_place else None
            self._request(slot, TensorRequest(type_, *stage.lifetimes[slot], overwrites=donor))
        if executable.subtensors:
            self._nest(job.inputs, job.outputs[0], executable.subtensors)
        if executable.scratch_bytes:
            type_ = TensorType(_BYTE, (executable.scratch_bytes,))
            request = TensorRequest(type_, number, stage.horizons[number], scratch=True)
            self._request(job.scratch, request)

    def _request(self, slot: Slot, request: TensorRequest) -> None:
        requests = self.requests[slot.memory.id]
        self._positions[slot] = len(requests)
        requests[slot] = request

    def _donor(self, number: int, output: Slot, type_: TensorType) -> int | None:
        """The position of an input's request, if the job's output may take that input's place."""
        job, requests = self.stage.jobs[number], self.requests.get(output.memory.id, {})
        if len(job.outputs) > 1 or any(slot.alias_of for slot in job.inputs):
            return None
        for slot in job.inputs:
            same = slot in requests and requests[slot].type == type_
            if same and not self._in_family(slot) and self.stage.dies_in(slot, number):
                return self._positions[slot]
        return None

    def _in_family(self, slot: Slot) -> bool:
        """Writing over a view, or over the parent of views, would change the others."""
        is_view = self.requests[slot.memory.id][slot].parent is not None
        writer, _ = self.stage.lifetimes[slot]
        return is_view or bool(self.steps[writer].executable.subtensors)

    def _nest(self, views: Sequence[Slot], whole: Slot, offsets: Sequence[tuple[int, ...]]) -> None:
        """Ask for a concatenation's inputs to be views of its output: all of them, or none.

        Each must be a tensor of its own, and like the output in all but shape.
        """
        requests = self.requests.get(whole.memory.id, {})
        if whole not in requests or len(set(views)) < len(views):
            return
        for slot in views:
            request = requests.get(slot)
            if not request or request.parent is not None or request.overwrites is not None:
                return
            if (slot.type.dtype, slot.type.quant) != (whole.type.dtype, whole.type.quant):
                return
        for slot, start in zip(views, offsets, strict=True):
            requests[slot] = replace(requests[slot], parent=self._positions[whole], offsets=start)


class Frame:
    """A plan's working memory, which one run uses at a time."""

    def __init__(self, plan: Plan) -> None:
        self.plan = plan
        self._held: list[tuple[IMemoryManager, Sequence[Any]]] = []
        self.tensors: dict[Slot, Any] = {}
        for step in plan.steps:
            scratch = step.job.scratch
            self.tensors[scratch] = _NO_SCRATCH if scratch.memory is HOST else None
        for name, layout in plan.layouts.items():
            tensors = layout.acquire()
            self._held.append((layout, tensors))
            self.tensors.update(zip(plan.requests[name], tensors, strict=True))

    def release(self) -> None:
        self.tensors = {}
        while self._held:
            layout, tensors = self._held.pop()
            layout.release(tensors)

    __del__ = release


class Workspace:
    """The frames that one run uses: one for each stage."""

    def __init__(self) -> None:
        self.frames: dict[Stage, Frame] = {}
        self._previous: dict[Stage, Frame] = {}
        self._seen: WeakSet[Plan] = WeakSet()

    def switch_to(self, plan: Plan) -> Frame:
        """The core's own arenas pass from one plan to the next. A backend's may not, so if shapes
        come in turn, the frame that was in use is kept too."""
        stage = plan.stage
        leaving, previous = self.frames.pop(stage, None), self._previous.pop(stage, None)
        if previous and previous.plan is not plan:
            previous.release()
            previous = None
        is_foreign = plan.has_foreign_memory
        if leaving and is_foreign and plan in self._seen:
            self._previous[stage] = leaving
        elif leaving:
            leaving.release()
        if is_foreign:
            self._seen.add(plan)
        try:
            self.frames[stage] = previous or Frame(plan)
        except (Error, MemoryError):
            raise
        except Exception as error:
            message = f"working memory cannot be acquired: {type(error).__name__}: {error}"
            raise ExecutionError(message) from error
        return self.frames[stage]

    def release(self) -> None:
        for frame in (*self.frames.values(), *self._previous.values()):
            frame.release()
