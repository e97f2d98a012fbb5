"""Running one job."""

from __future__ import annotations

from collections.abc import Sequence
from time import perf_counter_ns
from typing import Any

from nnweave.arguments import dense
from nnweave.backend import StepProfile
from nnweave.backend.stopping import stop_checks
from nnweave.errors import Error, ExecutionError
from nnweave.execution.context import ObservedRun
from nnweave.execution.jobs import Job, ReadDimsWorkload, Slot
from nnweave.ir import Array, Bindings, Expr
from nnweave.ir.dims import bounds
from nnweave.observer import JobProfile
from nnweave.shape_signatures import GuardFailure


class Step:
    """A job for one set of sizes."""

    def __init__(self, job: Job, sizes: Bindings) -> None:
        self.job, self.sizes = job, sizes
        # A job that calls bodies would wait for its own lock.
        self.lock = job.backend.lock if job.backend and not job.info.has_subgraphs else None
        try:
            if job.device:
                job.device.refuse_if_inherited()
            self.executable = job.workload.bind(sizes)
        except Exception as error:
            raise self.blame(error) from error

    def run(self, tensors: dict[Slot, Any], observed: ObservedRun | None) -> None:
        for check in stop_checks.get():  # as `checkpoint`, without a call for each job
            check()
        if observed:
            observed.begin_job(self.job.info)
            start = perf_counter_ns()
        try:
            if self.lock is None:
                steps = self._call(tensors, observed is not None)
            else:
                with self.lock:
                    steps = self._call(tensors, observed is not None)
        except GuardFailure:
            raise
        except Exception as error:
            raise self.blame(error) from error
        if observed:
            profile = JobProfile(start, perf_counter_ns() - start, steps, self.sizes)
            observed.end_job(self.job.info, profile)

    def bind_symbols(self, tensors: dict[Slot, Any], values: dict[str, int]) -> None:
        """Add what a binder has found to `values`, and check its results against their types."""
        job = self.job
        if isinstance(job.workload, ReadDimsWorkload):
            found = dict(zip(job.binds, tensors[job.inputs[0]].ravel().tolist(), strict=True))
        else:
            found = {
                dim: size
                for slot in job.outputs
                for dim, size in zip(slot.type.shape, tensors[slot].shape, strict=False)
                if isinstance(dim, Expr) and dim in job.binds
            }
        for dim, size in found.items():
            low, high = bounds(dim)
            if not low <= size <= high:
                raise ExecutionError(f"{job.info}: a size must be {low} to {high}, but is {size}")
            values[str(dim.name)] = size
        sizes = Bindings(values) if job.outputs else self.sizes
        for position, slot in enumerate(job.outputs):
            array: Array = tensors[slot]
            expected = slot.type.dtype, slot.type.rank
            if (array.dtype, array.ndim) != expected or array.shape != sizes.shape(slot.type.shape):
                raise ExecutionError(
                    f"{job.info}: output {position} must be {slot.type}, "
                    f"but is {array.dtype}{list(array.shape)}"
                )

    def _call(self, tensors: dict[Slot, Any], profile: bool) -> Sequence[StepProfile]:
        job, find = self.job, tensors.__getitem__
        inputs = [*map(find, job.inputs)]
        if job.produces:
            results = self.executable.produce(inputs)
            if job.binds:
                results = [*map(dense, results)]
            tensors.update(zip(job.outputs, results, strict=True))
        elif profile:
            return self.executable.profile(inputs, [*map(find, job.outputs)], find(job.scratch))
        else:
            self.executable.execute(inputs, [*map(find, job.outputs)], find(job.scratch))
        return ()

    def blame(self, error: Exception) -> Error:
        """The error as one of ours that names the job."""
        if isinstance(error, Error):
            # A plugin's own kind of error is kept, whatever its constructor takes.
            located = type(error).__new__(type(error), f"{self.job.info}: {error}")
            vars(located).update(vars(error))
            return located
        return ExecutionError(f"{self.job.info}: {type(error).__name__}: {error}")
