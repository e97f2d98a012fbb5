"""A placed graph that can run for any sizes."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from contextvars import copy_context
from functools import partial
from typing import Any

import numpy as np

from nnweave.arguments import dense
from nnweave.backend import (
    HOST,
    DeviceTensor,
    IProgram,
    IWorkload,
    checkpoint,
)
from nnweave.concurrency import BoundedCache
from nnweave.errors import Error, InputError
from nnweave.execution.context import ObservedRun, current_run
from nnweave.execution.executors import LinearExecutor
from nnweave.execution.in_flight import InFlight, Queues
from nnweave.execution.jobs import Job, Slot
from nnweave.execution.plan import Plan, Workspace
from nnweave.execution.resources import Resources
from nnweave.execution.stage import Stage
from nnweave.execution.step import Step
from nnweave.ir import Array, Bindings, Expr
from nnweave.observer import IExecutionObserver, SubgraphRun

MAX_PLANS = 256
MAX_PLANNED_JOBS = 16_384
"""A stage of many jobs keeps fewer plans, as each is larger."""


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
        self._workspaces: list[Workspace] = []
        """Those that no run is using."""
        self.latest: dict[Stage, Plan] = {}
        may_have_probes = any(not job.backend for stage in stages for job in stage.jobs)
        self._needs_context = may_have_probes or len(resources.programs) > 1
        """Whether a probe or a body may read `current_run`. Bodies are compiled first."""
        jobs = [job for stage in stages for job in stage.jobs]
        self._queues = Queues(jobs, resources.manager) if any(job.device for job in jobs) else None
        edges = self._queues.edges if self._queues else {}
        self.input_devices = [*map(edges.get, inputs)]
        self.output_devices = [*map(edges.get, outputs)]
        self.has_resident_states = any(slot.memory is not HOST for slot in inputs)
        closable = [job for job in jobs if type(job.workload).close is not IWorkload.close]
        self._close_workloads = weakref.finalize(self, _close_workloads, closable)
        self._close_workloads.atexit = False
        self._has_closable = bool(closable)

    def new_plan(self, stage: Stage, values: Mapping[str, int]) -> Plan:
        sizes = Bindings({name: values[name] for name in stage.symbols if name in values})
        shared = self._resources
        plan = self.latest[stage] = Plan(stage, sizes, shared.manager, shared.limits)
        return plan

    def sole_job(self) -> tuple[Job, dict[Slot, Array]] | None:
        """The job that does all the work, if any, but for presenters and these constants."""
        if len(self.stages) > 1 or not self.stages[0].jobs:
            return None
        job, *rest = self.stages[0].jobs
        presents = bool(rest) and all(x.workload.presenter for x in rest)
        copies = [] if presents else rest
        if not all(copy.info.is_transfer and copy.inputs[0] in self._constants for copy in copies):
            return None
        constants = {copy.outputs[0]: self._constants[copy.inputs[0]] for copy in copies}
        computed = [slot for slot in self.outputs if slot not in constants]
        gives = presents and all(x.inputs[0] in job.outputs for x in rest)
        whole = list(job.inputs) == self.inputs and (gives or list(job.outputs) == computed)
        if not (whole and job.backend and not job.backend.lock and not job.info.has_subgraphs):
            return None
        if self._has_closable:
            self._resources.called_directly.add(self)
        return job, constants

    def reachable(self, inputs: Sequence[Any]) -> list[Any]:
        """The inputs as their readers take them: dense arrays, or tensors on their own device."""
        return [
            x if isinstance(x, DeviceTensor) and x.device is device else dense(np.asarray(x))
            for x, device in zip(inputs, self.input_devices, strict=False)
        ]

    def run(
        self,
        inputs: Sequence[Any],
        sizes: Bindings,
        keep: Mapping[int, DeviceTensor | None] | None = None,
    ) -> Sequence[Any]:
        checkpoint()
        inputs = self.reachable(inputs) if self._queues else [*map(dense, inputs)]
        buffers = {self.outputs[position]: x for position, x in keep.items()} if keep else None
        values = sizes.values.copy()
        for name, position, axis in self._input_symbols:
            values[name] = inputs[position].shape[axis]
        plan, outer = self._plan(self.stages[0], values), current_run.get()
        return self.execute(inputs, values, plan, outer.observers if outer else (), buffers)

    def execute(
        self,
        inputs: Sequence[Array],
        values: dict[str, int],
        plan: Plan,
        observers: Sequence[IExecutionObserver],
        buffers: Mapping[Slot, Any] | None = None,
    ) -> list[Array]:
        """Run from the first stage's plan. Outputs that `buffers` has are written there.

        With `None` for a buffer, an output that a device computes is a new tensor on that device.
        """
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

    def close(self) -> None:
        """Give up the workloads, and the working memory that no run is using."""
        while self._workspaces:
            self._take_workspace().release()
        if self._queues:
            self._queues.attached.clear()
        self._close_workloads()

    def _take_workspace(self) -> Workspace:
        try:
            return self._workspaces.pop()
        except IndexError:
            return Workspace()

    def _plan(self, stage: Stage, values: Mapping[str, int]) -> Plan:
        key, plans = tuple(map(values.get, stage.symbols)), self._plans[stage]
        plan = self.latest[stage] = plans.get(key) or plans.put(key, self.new_plan(stage, values))
        return plan

    def _run_stages(
        self,
        inputs: Sequence[Array],
        values: dict[str, int],
        plan: Plan,
        buffers: Mapping[Slot, Any] | None,
        observed: ObservedRun | None,
    ) -> list[Array]:
        tensors = self._constants.copy()
        for position, slot in enumerate(self.inputs):
            tensors[slot] = inputs[position]
        workspace = self._take_workspace()
        in_flight = self._queues and InFlight(self._queues, tensors, observed)
        run_step = in_flight.run if in_flight else Step.run
        try:
            for stage in self.stages:
                if stage is not plan.stage:
                    values = _with_bound_symbols(values, plan, tensors)
                    plan = self._plan(stage, values)
                frame = workspace.frames.get(stage)
                if frame is None or frame.plan is not plan:
                    frame = workspace.switch_to(plan)
                tensors.update(frame.tensors)
                for slot, shape, dtype in plan.fresh:
                    tensors[slot] = np.empty(shape, dtype)
                for slot, old in stage.overwritten.items():
                    tensors[slot] = tensors[old]
                if buffers:
                    _use_buffers(plan, buffers, tensors)
                    if in_flight:
                        in_flight.use_buffers(buffers, plan.fresh)
                if len(plan.steps) < 2 or type(self._executor) is LinearExecutor:
                    for step in plan.steps:  # saves a call for each job
                        run_step(step, tensors, observed)
                else:
                    run_job = partial(_run_job, run_step, plan, tensors, observed, workspace)
                    self._executor.execute(stage.schedule, run_job)
            if in_flight:
                in_flight.drain()
        except BaseException as error:
            if in_flight:
                in_flight.abandon(workspace)
            # After Ctrl-C, workers may still be writing there.
            elif isinstance(error, Error) or not self._executor.concurrent:
                self._workspaces.append(workspace)
            raise
        self._workspaces.append(workspace)
        return [*map(tensors.__getitem__, self.outputs)]


def _run_job(
    run_step: Callable[[Step, dict[Slot, Any], ObservedRun | None], None],
    plan: Plan,
    tensors: dict[Slot, Any],
    observed: ObservedRun | None,
    workspace: object,
    job: int,
) -> None:
    """A job that outlasts an interrupted run holds its `workspace`, so no other run gets it."""
    run_step(plan.steps[job], tensors, observed)


def _close_workloads(jobs: Sequence[Job]) -> None:
    """Each is closed even if another raises. A forked child leaves its parent's devices alone."""
    with ExitStack() as closing:
        for job in jobs:
            if not (job.device and job.device.is_inherited):
                closing.callback(job.workload.close)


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


def _use_buffers(plan: Plan, buffers: Mapping[Slot, Any], tensors: dict[Slot, Any]) -> None:
    for slot, shape, dtype in plan.fresh:
        if (buffer := buffers.get(slot)) is None:
            continue
        if (buffer.shape, buffer.dtype) != (shape, dtype):
            raise InputError(
                f'the buffer for the output "{slot.name}" must be {dtype}{list(shape)}, '
                f"but is {buffer.dtype}{list(buffer.shape)}"
            )
        tensors[slot] = buffer
