"""A placed graph that can run for any sizes."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Mapping, Sequence
from contextvars import copy_context
from functools import partial
from typing import Any

import numpy as np

from nnweave.arguments import dense
from nnweave.backend import (
    IDevice,
    IExecutable,
    IProgram,
    ITensorHandleFactory,
    ITensorManager,
    checkpoint,
)
from nnweave.concurrency import BoundedCache, fork_safe_lock
from nnweave.errors import Error, InputError
from nnweave.execution.context import ObservedRun, current_run
from nnweave.execution.device_arena import DeviceTensorManager
from nnweave.execution.executors import IExecutor, LinearExecutor
from nnweave.execution.jobs import Slot
from nnweave.execution.plan import Frame, Plan
from nnweave.execution.stage import Stage
from nnweave.ir import Array, Bindings, Expr
from nnweave.limits import Limits
from nnweave.observer import IExecutionObserver, SubgraphRun

MAX_PLANS = 256
MAX_PLANNED_JOBS = 16_384
"""A stage of many jobs keeps fewer plans, as each is larger."""


class Resources:
    """What all programs of a session share while they run."""

    def __init__(
        self,
        model: str,
        executor: IExecutor,
        host_manager: Callable[[], ITensorManager],
        limits: Limits,
    ) -> None:
        self.model = model
        self.executor = executor
        self.limits = limits
        self._host_manager = host_manager
        self.programs: weakref.WeakSet[Program] = weakref.WeakSet()
        self._managers: dict[str, ITensorManager] = {}
        self._lock = fork_safe_lock()

    def manager(self, memory: ITensorHandleFactory) -> ITensorManager:
        with self._lock:
            if memory.id not in self._managers:
                own = (
                    DeviceTensorManager(memory)
                    if isinstance(memory, IDevice)
                    else memory.create_tensor_manager()
                )
                self._managers[memory.id] = own or self._host_manager()
            return self._managers[memory.id]

    def close(self) -> None:
        self.executor.close()
        for program in list(self.programs):
            program.release()
        while self._managers:
            self._managers.popitem()[1].close()


class Program(IProgram):
    """Plans are shared; each run takes a frame for every stage from a pool."""

    def __init__(
        self,
        name: str,
        inputs: list[Slot],
        outputs: list[Slot],
        constants: dict[Slot, Any],
        stages: Sequence[Stage],
        resources: Resources,
    ) -> None:
        self.name = name
        self.inputs, self.outputs = inputs, outputs
        self.stages = stages
        self._constants = constants
        self._resources = resources
        self._executor = resources.executor
        resources.programs.add(self)
        self._input_symbols = [
            (dim.name, position, axis)
            for position, slot in enumerate(self.inputs)
            for axis, dim in enumerate(slot.type.shape)
            if isinstance(dim, Expr) and dim.name
        ]
        self._plans: dict[Stage, BoundedCache[tuple[int | None, ...], Plan]] = {
            stage: BoundedCache(_plans_kept(stage)) for stage in stages
        }
        self._workspaces: list[dict[Stage, Frame]] = []
        """The frames that no run is using."""
        self.latest: dict[Stage, Plan] = {}
        may_have_probes = any(not job.backend for stage in stages for job in stage.jobs)
        self._needs_context = may_have_probes or len(resources.programs) > 1
        """Whether a probe or a body may read `current_run`. Bodies are compiled first."""

    def new_plan(self, stage: Stage, values: Mapping[str, int]) -> Plan:
        sizes = Bindings({name: values[name] for name in stage.symbols if name in values})
        shared = self._resources
        plan = self.latest[stage] = Plan(stage, sizes, shared.manager, shared.limits)
        return plan

    def sole_executable(self, plan: Plan) -> IExecutable | None:
        """The executable that maps the inputs to the outputs by itself, if there is one."""
        if len(self.stages) > 1 or len(plan.steps) != 1:
            return None
        job = plan.steps[0].job
        whole = list(job.inputs) == self.inputs and list(job.outputs) == self.outputs
        alone = job.backend and not job.backend.lock and not job.info.has_subgraphs
        return plan.steps[0].executable if whole and alone else None

    def run(self, inputs: Sequence[Array], sizes: Bindings) -> Sequence[Array]:
        checkpoint()
        inputs = [*map(dense, inputs)]
        values = sizes.values.copy()
        for name, position, axis in self._input_symbols:
            values[name] = inputs[position].shape[axis]
        plan, outer = self._plan(self.stages[0], values), current_run.get()
        return self.execute(inputs, values, plan, outer.observers if outer else ())

    def execute(
        self,
        inputs: Sequence[Array],
        values: dict[str, int],
        plan: Plan,
        observers: Sequence[IExecutionObserver],
        buffers: Mapping[Slot, Array] | None = None,
    ) -> list[Array]:
        """Run from the first stage's plan. Outputs that `buffers` has are written there."""
        if not observers:
            return self._run_stages(inputs, values, plan, buffers, None)
        outer = current_run.get()
        subgraph = SubgraphRun(self._resources.model, self.name, outer.subgraph if outer else None)
        observed = ObservedRun(observers, subgraph)
        begun = []
        failed = True
        try:
            for observer in observers:
                observer.subgraph_begin(subgraph)
                begun.append(observer)
            if self._needs_context:
                (context := copy_context()).run(current_run.set, observed)
                outputs = context.run(self._run_stages, inputs, values, plan, buffers, observed)
            else:
                outputs = self._run_stages(inputs, values, plan, buffers, observed)
            failed = False
            return outputs
        finally:
            while begun:
                begun.pop().subgraph_end(subgraph, failed)

    def __reduce__(self) -> tuple[Any, ...]:
        ports = self.inputs, self.outputs, self._constants
        return Program, (self.name, *ports, self.stages, self._resources)

    def release(self) -> None:
        """Give up the working memory that no run is using."""
        while self._workspaces:
            for frame in self._take_workspace().values():
                frame.release()

    def _take_workspace(self) -> dict[Stage, Frame]:
        try:
            return self._workspaces.pop()
        except IndexError:
            return {}

    def _plan(self, stage: Stage, values: Mapping[str, int]) -> Plan:
        key, plans = tuple(map(values.get, stage.symbols)), self._plans[stage]
        plan = self.latest[stage] = plans.get(key) or plans.put(key, self.new_plan(stage, values))
        return plan

    def _run_stages(
        self,
        inputs: Sequence[Array],
        values: dict[str, int],
        plan: Plan,
        buffers: Mapping[Slot, Array] | None,
        observed: ObservedRun | None,
    ) -> list[Array]:
        tensors = self._constants.copy()
        for position, slot in enumerate(self.inputs):
            tensors[slot] = inputs[position]
        frames = self._take_workspace()
        try:
            for stage in self.stages:
                if stage is not plan.stage:
                    values = _with_bound_symbols(values, plan, tensors)
                    plan = self._plan(stage, values)
                frame = frames.get(stage)
                if frame is None or frame.plan is not plan:
                    if frame:
                        frames.pop(stage).release()
                    frame = frames[stage] = Frame(plan)
                tensors.update(frame.tensors)
                for slot, shape, dtype in plan.fresh:
                    tensors[slot] = np.empty(shape, dtype)
                if buffers:
                    _use_buffers(plan, buffers, tensors)
                if len(plan.steps) < 2 or type(self._executor) is LinearExecutor:
                    for step in plan.steps:  # saves a call for each job
                        step.run(tensors, observed)
                else:
                    run_job = partial(_run_job, plan, tensors, observed, frames)
                    self._executor.execute(stage.schedule, run_job)
        except BaseException as error:
            # After Ctrl-C, workers may still be writing there.
            if isinstance(error, Error) or not self._executor.concurrent:
                self._workspaces.append(frames)
            raise
        self._workspaces.append(frames)
        return [*map(tensors.__getitem__, self.outputs)]


def _run_job(
    plan: Plan, tensors: dict[Slot, Any], observed: ObservedRun | None, frames: object, job: int
) -> None:
    """A job that outlasts an interrupted run holds its `frames`, so no other run gets them."""
    plan.steps[job].run(tensors, observed)


def _plans_kept(stage: Stage) -> int:
    return min(MAX_PLANS, 2 + MAX_PLANNED_JOBS // (1 + len(stage.jobs)))


def _with_bound_symbols(
    values: dict[str, int], finished: Plan, tensors: dict[Slot, Any]
) -> dict[str, int]:
    values = values.copy()
    for step in finished.steps:
        if step.job.binds:
            step.bind_symbols(tensors, values)
    return values


def _use_buffers(plan: Plan, buffers: Mapping[Slot, Array], tensors: dict[Slot, Any]) -> None:
    for slot, shape, dtype in plan.fresh:
        if (buffer := buffers.get(slot)) is None:
            continue
        if (buffer.shape, buffer.dtype) != (shape, dtype):
            raise InputError(
                f'the buffer for the output "{slot.name}" must be {dtype}{list(shape)}, '
                f"but is {buffer.dtype}{list(buffer.shape)}"
            )
        tensors[slot] = buffer
