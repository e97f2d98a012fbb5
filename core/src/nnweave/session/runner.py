"""The ordinary path of a run, and the choice of a shorter one for shapes that repeat."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from numbers import Real
from typing import Any

from nnweave.backend import DirectCall
from nnweave.concurrency import overwrite
from nnweave.errors import ConfigError, Error, ExecutionError
from nnweave.execution.context import current_run, watched_context
from nnweave.execution.step import GuardFailure
from nnweave.execution.watched import WatchedCall
from nnweave.importing import named
from nnweave.ir import Array
from nnweave.observer import IExecutionObserver
from nnweave.session.arguments import output_buffers, to_arrays
from nnweave.session.states import States
from nnweave.session.variants import Entry, Variants

Run = Callable[..., dict[str, Any]]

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
    """Makes a session's runs. It is apart from the session, which holds the direct call, so that
    the direct call can fall back on it without a reference cycle.

    `install` puts a direct call in place of `Session.run`, or with `None` takes it away.
    """

    def __init__(
        self,
        variants: Variants,
        observers: Sequence[IExecutionObserver],
        states: States,
        install: Callable[[Run | None], None],
    ) -> None:
        self._variants: Variants | None = variants
        self.name = variants.model.name
        self.observers = observers
        self.states = states
        self._install = install
        self._timeout = variants.model.config.timeout
        self._last: Entry | None = None
        self._repeats = 0
        self._repeats_needed = REPEATS_BEFORE_DIRECT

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
            may_go_direct = plain and variants is self._variants and self._count_call(entry)
            if may_go_direct and (direct := self.go_direct(variants, entry)):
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
        self._last = entry
        self._repeats = MAX_REPEATS_BEFORE_DIRECT  # so that more calls with it do not ask again
        observers = self.observers
        direct = self._direct_call(variants, entry, observers)

        def is_current() -> bool:
            return self._variants is variants and self.observers is observers

        if direct and is_current():
            self._install(direct)
        if not is_current():  # `configure` came in between
            self._install(None)
        return direct

    def __reduce__(self) -> tuple[Any, ...]:
        """It comes back as a whole session."""
        from nnweave.runtime import PICKLE_VERSION, unpickle_session

        model = self.variants.model
        parts = model.portable(), model.recipe, model.config.portable()
        return unpickle_session, (*parts, PICKLE_VERSION, self.states)

    def _count_call(self, entry: Entry) -> bool:
        """Whether its shape now deserves the direct call: it is the first, or has come often."""
        if self._last is None:
            return True
        self._repeats = self._repeats + 1 if entry is self._last else 1
        self._last = entry
        if self._repeats != self._repeats_needed:
            return False
        self._repeats_needed = min(2 * self._repeats_needed, MAX_REPEATS_BEFORE_DIRECT)
        return True

    def _direct_call(
        self, variants: Variants, entry: Entry, observers: Sequence[IExecutionObserver]
    ) -> Run | None:
        program, config = entry.variant.program, variants.model.config
        executable = program.sole_executable(entry.plan)
        has_own_memory = config.allocators or config.tensor_manager != "arena"
        if executable is None or entry.boxed or has_own_memory or config.timeout:
            return None
        states = self.states.arrays(entry.variant.states)
        call = DirectCall(
            output_names=entry.names,
            states=states,
            lock=self.states.lock if states else None,
            fallback=_Fallback(self, variants),
            pinned=tuple(entry.variant.pinned.items()),
            input_names=tuple(spec.name for spec in variants.model.inputs),
        )
        if observers:
            return WatchedCall(call, self.name, program.name, entry.plan, observers)
        return executable.direct_call(call)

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
            rests_on_inputs = not failure.symbols.isdisjoint(entry.values)
            if not (rests_on_inputs or failure.may_broadcast):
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
            states = self.states.arrays(variant.states)
            with self.states.lock:
                results = program.execute([*arrays, *states], entry.values, entry.plan, buffers)
                overwrite(states, results[len(entry.names) :])
        else:
            results = program.execute(arrays, entry.values, entry.plan, buffers)
        outputs = dict(zip(entry.names, results))  # noqa: B905 (states follow)
        for name in entry.boxed:
            outputs[name] = outputs[name][()]
        return outputs


def _checked_timeout(timeout: object) -> float:
    if not (isinstance(timeout, Real) and float(timeout) > 0):
        raise ConfigError(f"timeout must be a positive number of seconds, but is {timeout!r}")
    return float(timeout)
