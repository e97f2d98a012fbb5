"""The ordinary path of a run, and the state that lasts between runs."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from numbers import Real
from typing import Any

import numpy as np

from nnweave.backend import DirectCall
from nnweave.concurrency import fork_safe_lock, overwrite
from nnweave.errors import ConfigError, Error, ExecutionError
from nnweave.execution.context import current_run, watched_context
from nnweave.execution.step import GuardFailure
from nnweave.execution.watched import WatchedCall
from nnweave.importing import named
from nnweave.ir import Array, DType, State
from nnweave.observer import IExecutionObserver
from nnweave.session.arguments import output_buffers, to_arrays
from nnweave.session.variants import Entry, Variants

Run = Callable[..., dict[str, Any]]
StateKey = tuple[str, tuple[int, ...], DType]

REPEATS_BEFORE_DIRECT = 3
"""A direct call brings its own working memory, which a stream of shapes should not pay for."""
MAX_REPEATS_BEFORE_DIRECT = 256
"""The number doubles with each change, so that shapes that alternate do not keep changing it."""


class _Fallback:
    """What a direct call hands over to, and pickles as."""

    def __init__(self, runner: Runner, variants: Variants) -> None:
        self._runner = runner
        self._variants = variants  # so that a direct call in use keeps the model loaded

    def __call__(self, *arguments: Any, **options: Any) -> dict[str, Any]:
        return self._runner.run(*arguments, **options)

    def __reduce__(self) -> tuple[Any, ...]:
        return getattr, (self._runner, "run")


class Runner:
    """Apart from the session, so that a direct call can fall back on it without a cycle."""

    def __init__(
        self,
        variants: Variants,
        observers: Sequence[IExecutionObserver],
        install: Callable[[Run | None], None],
    ) -> None:
        self._variants: Variants | None = variants
        self.name, self.observers, self._install = variants.model.name, observers, install
        self._timeout = variants.model.config.timeout
        self._lock = fork_safe_lock()
        self._states: dict[StateKey, tuple[Array, Array]] = {}
        """The present and the initial value. A batch of another size has states of its own."""
        self._last: Entry | None = None
        self._repeats, self._patience = 0, REPEATS_BEFORE_DIRECT

    @property
    def is_closed(self) -> bool:
        return self._variants is None

    @property
    def variants(self) -> Variants:
        if (variants := self._variants) is None:
            raise ExecutionError(f"{self.name}: the session is closed")
        return variants

    def configure(self, variants: Variants | None, observers: Sequence[IExecutionObserver]) -> None:
        """It takes no lock, so that a signal handler may close the session."""
        self._variants, self.observers, self._last = variants, observers, None
        self._install(None)

    def run(self, *arguments: Any, **options: Any) -> dict[str, Any]:
        return self.run_on(self.variants, arguments, **options)

    def run_on(
        self,
        variants: Variants,
        arguments: Sequence[Any],
        timeout: float | None = None,
        observers: Sequence[type[IExecutionObserver]] | None = None,
        into: Mapping[str, Array] | None = None,
    ) -> dict[str, Any]:
        """Holding `variants` keeps the model loaded until this run ends."""
        try:
            arrays = to_arrays(variants.model.inputs, arguments, variants.model.config.limits)
            entry = variants.select(arrays)
            plain = timeout is None and observers is None and into is None
            if plain and variants is self._variants and (direct := self._count(variants, entry)):
                return direct(*arrays)
            watching = self.observers if observers is None else self._of_types(observers)
            seconds = self._timeout if timeout is None else _checked_timeout(timeout)
            # A run that another session's custom operator makes must not reach its observers.
            if watching or seconds or current_run.get():
                context = watched_context(watching, seconds)
                return context.run(self._execute_or_rebuild, variants, entry, arrays, into)
            return self._execute_or_rebuild(variants, entry, arrays, into)
        except Error as error:
            raise named(self.name, error) from error.__cause__
        except MemoryError as error:
            raise ExecutionError(f"{self.name}: there is not enough memory for the run") from error

    def go_direct(self, variants: Variants, entry: Entry) -> Run | None:
        """Put a shorter path in place of `Session.run`, if one job covers the model."""
        self._last, self._repeats = entry, MAX_REPEATS_BEFORE_DIRECT
        program, config, observers = entry.variant.program, variants.model.config, self.observers
        executable = program.sole_executable(entry.plan)
        own_memory = config.allocators or config.tensor_manager != "arena"
        if executable is None or entry.boxed or own_memory or config.timeout:
            return None
        states = self._state_arrays(entry.variant.states)
        pinned = tuple(entry.variant.pinned.items())
        fallback = _Fallback(self, variants)
        lock, names = self._lock if states else None, tuple(s.name for s in variants.model.inputs)
        call = DirectCall(entry.names, states, lock, fallback, pinned, names)
        direct: Run | None
        if observers:
            direct = WatchedCall(call, self.name, program.name, entry.plan, observers)
        else:
            direct = executable.direct_call(call)

        def is_current() -> bool:
            return self._variants is variants and self.observers is observers

        if is_current():
            self._install(direct)
        if not is_current():  # `configure` came in between
            self._install(None)
        return direct

    def reset(self) -> None:
        with self._lock:
            states = list(self._states.values())
            overwrite([present for present, _ in states], [initial for _, initial in states])

    def snapshot(self) -> dict[StateKey, tuple[Array, Array]]:
        with self._lock:
            return {key: (now.copy(), first) for key, (now, first) in list(self._states.items())}

    def restore(self, snapshot: Mapping[StateKey, tuple[Array, Array]]) -> None:
        with self._lock:
            for (name, *_), (present, initial) in snapshot.items():
                np.copyto(self._state_arrays([State(name, initial)])[0], present)

    def __reduce__(self) -> tuple[Any, ...]:
        """It comes back as a whole session."""
        from nnweave.runtime import unpickle_session

        model = self.variants.model
        parts = model.portable(), model.recipe, model.config.portable()
        return unpickle_session, parts, self.snapshot()

    def _count(self, variants: Variants, entry: Entry) -> Run | None:
        """Count a call, and give the direct one if its shape is the first or has come often."""
        if self._last is None:
            return self.go_direct(variants, entry)
        self._repeats = self._repeats + 1 if entry is self._last else 1
        self._last = entry
        if self._repeats != self._patience:
            return None
        self._patience = min(2 * self._patience, MAX_REPEATS_BEFORE_DIRECT)
        return self.go_direct(variants, entry)

    def _of_types(self, kinds: Sequence[type[IExecutionObserver]]) -> list[IExecutionObserver]:
        if not isinstance(kinds, Collection):
            raise ConfigError(f"observers must be a list of types, but is {kinds!r}")
        for kind in kinds:
            if not (isinstance(kind, type) and any(isinstance(o, kind) for o in self.observers)):
                raise ConfigError(f"{kind!r} is not the type of one of the session's observers")
        return [observer for observer in self.observers if isinstance(observer, tuple(kinds))]

    def _execute_or_rebuild(
        self,
        variants: Variants,
        entry: Entry,
        arrays: list[Array],
        into: Mapping[str, Array] | None,
    ) -> dict[str, Any]:
        try:
            return self._execute(entry, arrays, into)
        except GuardFailure as failure:
            if failure.symbols.isdisjoint(entry.values) and not failure.found_one:
                raise
        return self._execute(variants.specialise(arrays), arrays, into)

    def _execute(
        self, entry: Entry, arrays: list[Array], into: Mapping[str, Array] | None
    ) -> dict[str, Any]:
        variant, program = entry.variant, entry.variant.program
        buffers = None
        if into is not None:
            buffers = output_buffers(entry.names, program.outputs, into, arrays)
        if variant.states:
            states = self._state_arrays(variant.states)
            with self._lock:
                results = program.execute([*arrays, *states], entry.values, entry.plan, buffers)
                overwrite(states, results[len(entry.names) :])
        else:
            results = program.execute(arrays, entry.values, entry.plan, buffers)
        outputs = dict(zip(entry.names, results))  # noqa: B905 (states follow)
        for name in entry.boxed:
            outputs[name] = outputs[name][()]
        return outputs

    def _state_arrays(self, states: Sequence[State]) -> tuple[Array, ...]:
        keys = [(state.name, state.initial.shape, state.initial.dtype) for state in states]
        for key, state in zip(keys, states, strict=True):
            if key not in self._states:
                self._states.setdefault(key, (state.initial.copy(), state.initial))
        return tuple(self._states[key][0] for key in keys)


def _checked_timeout(timeout: object) -> float:
    if not (isinstance(timeout, Real) and float(timeout) > 0):
        raise ConfigError(f"timeout must be a positive number of seconds, but is {timeout!r}")
    return float(timeout)
