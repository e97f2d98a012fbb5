"""Direct calls: a backend's own entries, which stand in for `Session.run`."""

from __future__ import annotations

from collections.abc import Sequence
from weakref import WeakSet

import numpy as np

from nnweave.arguments import holds_object
from nnweave.backend import DirectCall, IWorkload
from nnweave.concurrency import fork_safe_lock
from nnweave.execution.program import Program
from nnweave.ir import Bindings, State
from nnweave.ir.dims import symbols_of
from nnweave.presenting import PresentedRun, Run
from nnweave.session.compiler import Specialization
from nnweave.session.loaded import LoadedModel
from nnweave.session.specializer import BoundShapes
from nnweave.session.states import States
from nnweave.shape_signatures import is_fixed

MAX_CHAINED = 8
MAX_RANK = 64
REPEATS_BEFORE_DIRECT = 3
"""A call for one shape brings its own working memory, which a stream should not pay for."""
MAX_REPEATS_BEFORE_DIRECT = 256
"""The number doubles with each change, so that shapes that alternate do not keep changing it."""


class DirectCalls:
    """Makes a chain of them, each of which passes what it cannot take to the next.

    Specializations come in the order of their first use, so that a shape stays with the one that
    first took it. The last link is for one other shape, which has been coming often.
    """

    def __init__(self, model: LoadedModel, states: States, is_observed: bool) -> None:
        config = model.config
        has_own_memory = config.allocators or config.tensor_manager != "arena"
        self._is_allowed = not (has_own_memory or config.timeout or is_observed)
        self._names, self._states = tuple(spec.name for spec in model.inputs), states
        self._chained: tuple[tuple[Specialization, list[str]], ...] = ()
        """Each with its symbols' names."""
        self._asked: WeakSet[Program] = WeakSet()
        self._lock = fork_safe_lock()
        self._repeated: BoundShapes | None = None
        self._repeats, self._repeats_needed = 0, REPEATS_BEFORE_DIRECT
        self._words = np.full(1 + MAX_RANK * len(self._names), -1, np.int64)
        self.note = self._words.data
        """See `DirectCall`. A run that takes another way starts it with -1."""

    def after(self, bound: BoundShapes, fallback: Run) -> Run | None:
        """A new chain, if this call changes it: its shapes are the first, or come often."""
        if bound is (previous := self._repeated):
            self._repeats += 1
            if self._repeats != self._repeats_needed or not self._lacks(bound.specialization):
                return None
            self._repeats_needed = min(2 * self._repeats_needed, MAX_REPEATS_BEFORE_DIRECT)
            return self._ending_in(bound, fallback)
        self._repeated, self._repeats, specialization = bound, 1, bound.specialization
        if previous and specialization is previous.specialization:
            return None
        if chain := self.extended(specialization, fallback):
            return chain
        is_first = previous is None and self._lacks(specialization)
        return self._ending_in(bound, fallback) if is_first else None

    def extended(self, specialization: Specialization, fallback: Run) -> Run | None:
        """A new chain with all sizes of this specialization too, if its backend offers that."""
        if not self._is_allowed or specialization.program in self._asked:
            return None
        with self._lock:
            self._asked.add(specialization.program)
            number, signature = len(self._chained), specialization.signature
            # Only the first for its pinned values can lose its shapes to a later one.
            is_later = _pins_of(specialization) in (_pins_of(known) for known, _ in self._chained)
            if number == MAX_CHAINED or (is_later and is_fixed(signature)):
                return None
            if not (last := self._for_all(specialization, number, fallback)):
                return None
            chain = self._chain(last)
            symbols = sorted(symbols_of(dim for shape in signature for dim in shape))
            self._chained += ((specialization, symbols),)
            return chain

    def latest(self) -> tuple[Specialization, dict[str, int]] | None:
        """The specialization and the sizes of the latest run, if the chain took it."""
        if (number := self.note[0]) < 0:
            return None
        specialization, symbols = self._chained[number]
        return specialization, dict(zip(symbols, self.note[1:], strict=False))

    def _lacks(self, specialization: Specialization) -> bool:
        return self._is_allowed and all(specialization is not known for known, _ in self._chained)

    def _ending_in(self, bound: BoundShapes, fallback: Run) -> Run | None:
        self._repeats = MAX_REPEATS_BEFORE_DIRECT  # so that more such calls do not ask again
        last = self._for_shape(bound, fallback)
        return last and self._chain(last)

    def _chain(self, last: Run) -> Run:
        for number, (specialization, _) in reversed([*enumerate(self._chained)]):
            last = self._for_all(specialization, number, last) or last
        return last

    def _for_all(self, specialization: Specialization, number: int, fallback: Run) -> Run | None:
        program, states = specialization.program, specialization.states
        if not (sole := program.sole_job()):
            return None
        job, constants = sole
        if type(job.workload).direct_call_for_all is IWorkload.direct_call_for_all:
            return None
        if not constants and len(program.stages[0].jobs) > 1:
            return None if states else self._presented(specialization, number, fallback)
        in_place = len(program.stages[0].overwritten)
        is_growing = any(state.axis is not None for state in states)
        if is_growing:
            suits = in_place == len(states) and all(state.next_length for state in states)
        else:
            suits = in_place in (0, len(states)) and is_fixed(tuple(s.shape or () for s in states))
        # A state's next value may be a constant too.
        if not suits or not constants.keys() <= {*program.outputs[: len(specialization.outputs)]}:
            return None
        if call := self._call(specialization, () if is_growing else states, Bindings(), fallback):
            names = dict(zip(program.outputs, call.output_names, strict=False))
            call = call._replace(
                guards=tuple(program.stages[0].guards),
                constants={names[slot]: array for slot, array in constants.items()},
                in_place=bool(in_place),
                note=(self._words, number),
            )
        return call and job.workload.direct_call_for_all(call)

    def _presented(self, specialization: Specialization, number: int, fallback: Run) -> Run | None:
        """The direct call of a program whose other jobs only present the results of its first."""
        program, (stage,) = specialization.program, specialization.program.stages
        job, *rest = stage.jobs
        keys = {slot: str(position) for position, slot in enumerate(job.outputs)}
        ways = {x.outputs[0]: (keys[x.inputs[0]], x.workload.presenter) for x in rest}
        pairs = zip(specialization.outputs, program.outputs, strict=True)
        outputs = [(spec.name, *(ways.get(slot) or (keys[slot], None))) for spec, slot in pairs]
        pinned, note = tuple(specialization.pinned.items()), (self._words, number)
        call = DirectCall((*keys.values(),), (), None, lambda *_: {}, pinned, self._names)
        run = job.workload.direct_call_for_all(call._replace(guards=(*stage.guards,), note=note))
        return run and PresentedRun(run, outputs, fallback)

    def _for_shape(self, bound: BoundShapes, fallback: Run) -> Run | None:
        specialization = bound.specialization
        program, states = specialization.program, specialization.states
        if any(state.axis is not None for state in states):
            return None  # the last link leaves no note, from which their next length comes
        if is_fixed(specialization.signature) and (
            run := self._for_all(specialization, -1, fallback)
        ):
            return run
        if bound.plan.stage.overwritten or len(bound.plan.steps) != 1 or not program.sole_job():
            return None
        call = self._call(specialization, states, Bindings(bound.values), fallback)
        return call and bound.plan.steps[0].executable.direct_call(call)

    def _call(
        self,
        specialization: Specialization,
        states: Sequence[State],
        sizes: Bindings,
        fallback: Run,
    ) -> DirectCall | None:
        if any(map(holds_object, specialization.outputs)):
            return None
        return DirectCall(
            output_names=tuple(spec.name for spec in specialization.outputs),
            states=self._states.for_direct_call(states, sizes) if states else (),
            lock=self._states.lock if states else None,
            fallback=fallback,
            pinned=tuple(specialization.pinned.items()),
            input_names=self._names,
        )


def _pins_of(specialization: Specialization) -> dict[int, bytes]:
    return {at: x.tobytes() for at, x in specialization.pinned.items()}
