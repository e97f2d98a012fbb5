"""A run, from the caller's arguments to the outputs."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from numbers import Real
from typing import Any

from numpy import empty, ndarray

from nnweave.arguments import UnknownInputs, output_buffers, to_arrays
from nnweave.backend import DeviceTensor, IDevice
from nnweave.errors import ConfigError, Error, ExecutionError, InputError
from nnweave.execution.context import current_run, run_context
from nnweave.execution.jobs import Slot
from nnweave.hints import unknown
from nnweave.importing import named
from nnweave.ir import Array, Bindings
from nnweave.observer import IExecutionObserver
from nnweave.presenting import Run
from nnweave.session.compiler import Specialization
from nnweave.session.direct import DirectCalls
from nnweave.session.specializer import BoundShapes, Specializer
from nnweave.session.states import States
from nnweave.shape_signatures import GuardFailure
from nnweave.state_pairs import LENGTH_INPUT

PICKLE_VERSION = 2


class Runner:
    """Runs a model with one set of observers, and keeps it loaded for as long as it lives.

    It is apart from the session, which holds the direct call, so that the direct call can fall back
    on it without a reference cycle. `install` puts a direct call in place of `Session.run`.
    """

    def __init__(
        self,
        specializer: Specializer,
        observers: Sequence[IExecutionObserver],
        states: States,
        install: Callable[[Runner, Run], None],
    ) -> None:
        self.specializer, self.model = specializer, specializer.model
        self._observers, self._states, self._install = observers, states, install
        self._selected: BoundShapes | None = None
        self._fed: dict[tuple[str, ...], Runner] = {}
        self._direct = DirectCalls(self.model, states, bool(observers))

    def run(
        self,
        *arrays: Any,
        timeout: float | None = None,
        observers: Sequence[type[IExecutionObserver]] | None = None,
        into: Mapping[str, Any] | None = None,
        on_device: bool | Collection[str] = False,
    ) -> dict[str, Any]:
        model = self.model
        try:
            # Kernels leave the caches cold, so each call that this saves is about a microsecond.
            found = [type(x) is ndarray and (x.shape, x.dtype, x.flags.carray) for x in arrays]
            if (bound := self._selected) is None or found != bound.layouts:
                arrays = tuple(to_arrays(model.inputs, arrays, model.config.limits, DeviceTensor))
                bound = self._selected = self.specializer.select(arrays)
                if DeviceTensor in map(type, arrays):
                    arrays = tuple(bound.specialization.program.reachable(arrays))
            watching = self._observers if observers is None else self._of_types(observers)
            seconds = model.config.timeout if timeout is None else _checked_timeout(timeout)
            if into is not None or on_device:
                on_host = [x for x in arrays if type(x) is ndarray]
                into = output_buffers(bound.output_names, into, on_device, on_host)
            is_plain = not (self._observers or seconds) and into is None
            self._direct.note[0] = -1
            if is_plain:
                direct = self._direct.after(bound, self._fallback)
            else:  # it takes its place in the chain now, or a wider one would take its shapes
                direct = self._direct.extended(bound.specialization, self._fallback)
            if direct and self._use(direct) and is_plain:
                return direct(*arrays)
            # A run that another session's custom operator makes must not reach its observers.
            if seconds or current_run.get():
                return run_context(seconds).run(self._execute, bound, arrays, watching, into)
            return self._execute(bound, arrays, watching, into)
        except UnknownInputs as error:
            runner = self._feeding(error)
        except Error as error:
            raise named(model.name, error) from error.__cause__
        except MemoryError as error:
            raise ExecutionError(f"{model.name}: there is not enough memory for the run") from error
        options: Any = {"observers": observers, "into": into, "on_device": on_device}
        return runner.run(*arrays, timeout=timeout, **options)

    _fallback: Any = run
    """Takes the calls that no direct call can."""

    def go_direct(self) -> None:
        """Install the backend's own entries for what was compiled at load."""
        specializer = self.specializer
        bound = specializer.bound_as_declared
        if bound and (direct := self._direct.after(bound, self._fallback)):
            self._use(direct)
        for specialization in specializer.dynamic_at_load:
            if direct := self._direct.extended(specialization, self._fallback):
                self._use(direct)

    def caught_up(self) -> Specializer:
        """The specializer, once it knows of the latest shapes that a direct call took."""
        if latest := self._direct.latest():
            self.specializer.latest = latest[0]
            with suppress(Error):  # two runs may have noted their sizes at once
                self.specializer.bind(*latest)
        return self.specializer

    def __reduce__(self) -> tuple[Any, ...]:
        """It comes back as a whole session."""
        model = self.model
        parts = model.portable(), model.recipe, model.config.portable()
        return model.runtime.unpickle, (*parts, PICKLE_VERSION, self._states)

    def _use(self, direct: Run) -> bool:
        """Install a direct call. Says whether it takes the same arguments as `run`."""
        self._install(self, direct)
        return True

    def _feeding(self, error: UnknownInputs) -> Runner:
        """For calls that also give these inputs. Raises unless the model has defaults for all."""
        names, model = error.names, self.model
        if names not in self._fed:
            known = [*(spec.name for spec in model.callers_inputs), *model.optional_inputs()]
            if wrong := [name for name in names if name not in known]:
                raise named(model.name, InputError(unknown("input", wrong[0], known))) from None
            with model.with_recipe(model.recipe._replace(fed=names)).loading() as fed:
                specializer = Specializer(fed, self.specializer.probers)
            runner = type(self)(specializer, self._observers, self._states, lambda *_: None)
            fed.count_observed(runner, bool(self._observers))
            self._fed[names] = runner
        return self._fed[names]

    def _execute(
        self,
        bound: BoundShapes,
        arrays: Sequence[Array],
        observers: Sequence[IExecutionObserver],
        into: Mapping[str, Array | None] | None,
        may_retry: bool = True,
    ) -> dict[str, Any]:
        specialization, values, plan, names, boxed, _ = bound
        program = specialization.program
        buffers = None
        if into:
            buffers = {program.outputs[names.index(name)]: array for name, array in into.items()}
        try:
            if specialization.states:
                sizes = Bindings(values)
                with self._states.lock:
                    if program.has_resident_states:
                        states, spares = self._resident_states(specialization, sizes)
                        buffers = spares | (buffers or {})
                    else:
                        states = self._states.arrays(specialization.states, sizes)
                    results = program.execute([*arrays, *states], values, plan, observers, buffers)
                    self._states.commit(specialization.states, states, results[len(names) :], sizes)
            else:
                results = program.execute(arrays, values, plan, observers, buffers)
        except GuardFailure as failure:
            rests_on_inputs = not failure.symbols.isdisjoint(values)
            if not (may_retry and (rests_on_inputs or failure.may_broadcast)):
                raise
        else:
            outputs = dict(zip(names, results))  # noqa: B905 (states follow)
            for name in boxed:
                outputs[name] = outputs[name][()]
            return outputs
        exact = self._selected = self.specializer.select(arrays, stretch=True)
        arrays = exact.specialization.program.reachable(arrays)
        return self._execute(exact, arrays, observers, into, may_retry=False)

    def _resident_states(
        self, specialization: Specialization, sizes: Bindings
    ) -> tuple[list[Any], dict[Slot, Any]]:
        """The states, each where the program reads it, and buffers for those on a device."""
        program, states = specialization.program, specialization.states
        slots = program.outputs[-len(states) :]
        devices = [slot.memory if isinstance(slot.memory, IDevice) else None for slot in slots]
        tensors = self._states.arrays(states, sizes, devices)
        return tensors, {
            slot: self._states.take_spare(state, tensor)
            for slot, state, tensor in zip(slots, states, tensors, strict=True)
            if isinstance(tensor, DeviceTensor)
        }

    def _of_types(self, kinds: Sequence[type[IExecutionObserver]]) -> list[IExecutionObserver]:
        if not isinstance(kinds, Collection):
            raise ConfigError(f"observers must be a list of types, but is {kinds!r}")
        for kind in kinds:
            if not (isinstance(kind, type) and any(isinstance(o, kind) for o in self._observers)):
                raise ConfigError(f"{kind!r} is not the type of one of the session's observers")
        return [observer for observer in self._observers if isinstance(observer, tuple(kinds))]


class GrowingRunner(Runner):
    """For a model with states that grow, whose length is one more input."""

    _step: Run | None = None
    """The direct call, which takes the states as arguments, and gives `None` if they do not fit."""
    _names: Sequence[str] = ()
    _fallback = staticmethod(lambda *arrays: None)

    def run(self, *arrays: Any, **options: Any) -> dict[str, Any]:
        model = self.model
        is_plain = all(x is None or x is False for x in options.values())
        if is_plain and (outputs := self._try_step(arrays)) is not None:
            return outputs
        try:
            given = to_arrays(model.callers_inputs, arrays, model.config.limits, DeviceTensor)
        except UnknownInputs as error:
            return self._feeding(error).run(*arrays, **options)
        except Error as error:
            raise named(model.name, error) from error.__cause__
        if is_plain and (outputs := self._try_step(given)) is not None:
            return outputs
        with self._states.turn:
            length = self._states.length(dict(model.recipe.states))
            return super().run(*given, _as_input(length), **options)

    def _try_step(self, arrays: Sequence[Any]) -> dict[str, Any] | None:
        if not self._step:
            return None
        with (states := self._states).turn, states.lock:
            length = states.length(self._names)
            outputs = self._step(*arrays, _as_input(length), *states.buffers(self._names, length))
            if outputs is not None:
                latest = self._direct.latest()
                assert latest and latest[0].states[0].next_length
                states.set_length(self._names, Bindings(latest[1])(latest[0].states[0].next_length))
            return outputs

    def _use(self, direct: Run) -> bool:
        assert self.specializer.latest
        self._names, self._step = [state.name for state in self.specializer.latest.states], direct
        return False


def _as_input(length: int) -> Array:
    """See `LENGTH_INPUT`."""
    return empty(length + 1, LENGTH_INPUT.dtype)


def _checked_timeout(timeout: object) -> float:
    if not (isinstance(timeout, Real) and float(timeout) > 0):
        raise ConfigError(f"timeout must be a positive number of seconds, but is {timeout!r}")
    return float(timeout)
