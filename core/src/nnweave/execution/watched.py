"""The direct call of a session with observers, for a model that is one job.

A kernel leaves the processor's caches cold, so each layer of Python on the ordinary path costs
about a microsecond, which would distort the profile of a small model.
"""

from collections.abc import Sequence
from time import perf_counter_ns
from typing import Any

import numpy as np

from nnweave.backend import DirectCall
from nnweave.concurrency import overwrite
from nnweave.execution.plan import Frame, Plan
from nnweave.importing import named
from nnweave.ir import Array
from nnweave.observer import IExecutionObserver, JobProfile, SubgraphRun


class WatchedCall:
    """Tells its observers just what `Program.execute` would."""

    def __init__(
        self,
        call: DirectCall,
        model: str,
        graph: str,
        plan: Plan,
        observers: Sequence[IExecutionObserver],
    ) -> None:
        self._call = call
        self._observers = observers
        self._model, self._graph = model, graph
        self._plan = plan
        (self._step,) = plan.steps
        types = [slot.type for slot in self._step.job.inputs[: len(call.input_names)]]
        self._inputs = [(plan.sizes.shape(type_.shape), type_.dtype, True) for type_ in types]
        """What `__call__` must find of each input: its shape, its type, and that it is dense."""
        self._outputs = list(zip(call.output_names, plan.fresh, strict=False))
        self._pinned = [(position, value.tobytes()) for position, value in call.pinned]
        self._next_states = [np.empty_like(state) for state in call.states]
        self._frames: list[Frame] = []

    def __call__(self, *inputs: Any, **options: Any) -> dict[str, Array]:
        found = [type(x) is np.ndarray and (x.shape, x.dtype, x.flags.carray) for x in inputs]
        call = self._call
        if options or found != self._inputs:
            return call.fallback(*inputs, **options)
        for position, value in self._pinned:
            if inputs[position].tobytes() != value:
                return call.fallback(*inputs, **options)
        if not call.states:
            return self._run(inputs)
        with call.lock:
            outputs = self._run(inputs + call.states)
            overwrite(call.states, self._next_states)
        return outputs

    def _run(self, inputs: Sequence[Array]) -> dict[str, Array]:
        step, job = self._step, self._step.job
        run = SubgraphRun(self._model, self._graph, None)
        try:
            frame = self._frames.pop()
        except IndexError:
            frame = Frame(self._plan)
        outputs = {}
        begun = 0
        failed = True
        try:
            for observer in self._observers:
                observer.subgraph_begin(run)
                begun += 1
            for observer in self._observers:
                observer.job_begin(run, job.info)
            try:
                for name, (_, shape, dtype) in self._outputs:
                    outputs[name] = np.empty(shape, dtype)
                results = [*outputs.values(), *self._next_states]
                scratch = frame.tensors[job.scratch]
                start = perf_counter_ns()
                steps = step.executable.profile(inputs, results, scratch)
            except Exception as error:
                raise named(self._model, step.blame(error)) from error
            profile = JobProfile(start, perf_counter_ns() - start, steps, self._plan.sizes)
            for observer in self._observers:
                observer.job_end(run, job.info, profile)
            failed = False
            return outputs
        finally:
            self._frames.append(frame)
            while begun:
                begun -= 1
                self._observers[begun].subgraph_end(run, failed)

    def __reduce__(self) -> str | tuple[Any, ...]:
        return self._call.fallback.__reduce__()
