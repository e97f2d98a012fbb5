"""What users hold."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, Self

from nnweave.backend import Counter
from nnweave.concurrency import fork_safe_lock
from nnweave.config import RuntimeConfig
from nnweave.errors import ConfigError, ExecutionError
from nnweave.ir import Array
from nnweave.model import TensorSpec
from nnweave.observer import IExecutionObserver, has_probes
from nnweave.partitioning.explanation import Explanation
from nnweave.presenting import Run
from nnweave.session.recipe import Recipe, ShapeTable
from nnweave.session.runner import GrowingRunner, Runner
from nnweave.session.specializer import Specializer
from nnweave.session.states import Snapshot, States

if TYPE_CHECKING:
    from nnweave.session.background import RunFuture, RunQueue
    from nnweave.session.memory_report import ArenaReport

MIN_BACKGROUND_RUNS = 4
_starting_background = fork_safe_lock()


class Session:
    """A loaded model. Any number of threads may run it; runs of a model with state take turns."""

    inputs: tuple[TensorSpec, ...]
    outputs: tuple[TensorSpec, ...]
    signatures: tuple[str, ...]
    """The names of the file's entry points."""

    def __init__(
        self,
        specializer: Specializer,
        observers: Sequence[IExecutionObserver],
        states: States,
        specializers: dict[Hashable, Specializer],
    ) -> None:
        """`specializers` are those of the file's signatures, by recipe. Clones share them."""
        model = specializer.model
        self.config: RuntimeConfig = model.config
        if self.config.strict or self.config.protected:
            specializer.representative()  # so that a refusal comes now
        self.name, self.signatures = model.name, model.signatures
        self.inputs, self.outputs = model.callers_inputs, specializer.outputs()
        self._backends = [backend.id for backend in model.compiler.backends]
        self._left_out = model.compiler.left_out
        self._states, self._specializers = states, specializers
        self._bound_inputs = tuple(dict(model.recipe.states))
        self._signature_sessions: dict[Hashable, Session] = {}
        self._background: RunQueue | None = None
        self._lock = fork_safe_lock()
        self._runner: Runner | None = None
        """`None` once the session is closed."""
        self._start_runner(specializer, tuple(observers))

    def run(
        self,
        *inputs: Any,
        timeout: float | None = None,
        observers: Sequence[type[IExecutionObserver]] | None = None,
        into: Mapping[str, Array] | None = None,
        on_device: bool | Collection[str] = False,
    ) -> dict[str, Any]:
        """Run on arrays in the model's order, or one `{name: array}`. The caller owns the results.

        `timeout` is in seconds. `observers` switches on only the session's observers of these
        types. `into` gives the caller's own arrays for any outputs, which are written with no copy.
        With `on_device`, all outputs or those named stay on the device that computes them, if any.
        Such a `DeviceTensor` can be an input of any session.
        """
        runner = self._runner or self._open_runner()
        return runner.run(
            *inputs, timeout=timeout, observers=observers, into=into, on_device=on_device
        )

    def run_async(self, *inputs: Any, **options: Any) -> RunFuture:
        """As `run`, in another thread. Leave the inputs as they are until the future is done.

        The future can be awaited. Runs of a model with state happen in the order of the calls.
        """
        from nnweave.session.background import RunQueue

        runner, states = self._open_runner(), self._states
        latest = runner.specializer.latest
        with _starting_background:
            if latest is None or latest.states:
                background = states.background = states.background or RunQueue(1)
            else:
                workers = max(MIN_BACKGROUND_RUNS, self.config.threads)
                background = self._background = self._background or RunQueue(workers)
        return background.submit(partial(runner.run, *inputs, **options))

    def signature(
        self,
        name: str,
        *,
        outputs: Sequence[str] | None = None,
        shapes: ShapeTable | None = None,
        states: Mapping[str, str] | None = None,
    ) -> Session:
        """A session for one of the file's `signatures`, which shares this session's state.

        It has this session's options, observers and `states`; the arguments are as in `load`.
        Asking again gives the same session, unless that one is closed.
        """
        model = self._open_runner().model
        pairs = dict(model.recipe.states) if states is None else states
        recipe = Recipe.of(model.recipe.plugins, outputs, name, shapes, pairs)
        if name not in self.signatures:
            known = ", ".join(map(repr, self.signatures)) or "none"
            raise ConfigError(f"{self.name}: the model has no signature {name!r}; it has {known}")
        with self._lock:
            session = self._signature_sessions.get(recipe.key)
            if session is None or session._runner is None:
                session = self._signature_sessions[recipe.key] = self._load_signature(recipe)
            return session

    def explain(self) -> Explanation:
        """Each operator's backend, and why each earlier one declined, for the latest shapes."""
        specializer = self._open_runner().caught_up()
        latest = specializer.representative()
        notes = list(self._left_out.values())
        if latest is None:
            notes.append("It can be compiled only for real inputs: run it once, or give `shapes`.")
        elif latest is not specializer.as_declared:
            shapes = [str(slot.type) for slot in latest.program.inputs[: len(self.inputs)]]
            for position, value in latest.pinned.items():
                shapes[position] += f" = {value.tolist()}"
            notes.append(f"As specialized for {', '.join(shapes)}.")
        return Explanation(self.name, latest.record.operators() if latest else (), notes)

    def memory_plan(self) -> list[ArenaReport]:
        """The arenas of the latest shapes, each beside its lower bound. Bodies have their own."""
        from nnweave.session.memory_report import report

        latest = self._open_runner().caught_up().latest
        return list(report(latest.program)) if latest else []

    @property
    def backends(self) -> tuple[str, ...]:
        """In order of preference, without any that the session has found unavailable."""
        return tuple(name for name in self._backends if name not in self._left_out)

    @property
    def counters(self) -> dict[str, Sequence[Counter]]:
        """What each backend's profiles count."""
        backends = self._open_runner().model.compiler.backends
        opened = {backend.id: backend.profiling.counters for backend in backends if backend.is_open}
        return {name: opened.get(name, ()) for name in self.backends}

    @property
    def observers(self) -> Sequence[IExecutionObserver]:
        return self._observers

    def add_observer(self, observer: IExecutionObserver) -> None:
        """If the observer has probes, the model is compiled again. A `run` taken from the session
        earlier, as in `f = session.run`, may not know of the observer."""
        if not isinstance(observer, IExecutionObserver):
            raise ConfigError(f"an observer must be an IExecutionObserver, but is {observer!r}")
        self._observe(lambda present: tuple(dict.fromkeys((*present, observer))))

    def remove_observer(self, observer: IExecutionObserver) -> None:
        self._observe(lambda present: tuple(other for other in present if other is not observer))

    def reset(self) -> None:
        """Put the state back to what it was after loading, for all signatures that share it."""
        self._states.reset()

    @property
    def state_length(self) -> int:
        """How far its states that grow have grown: the number of tokens in a KV cache."""
        return self._states.length(self._bound_inputs)

    def truncate_state(self, length: int) -> None:
        """Keep only the start of its states that grow."""
        self._states.truncate(self._bound_inputs, length)

    def clone(self) -> Session:
        """A session that shares the compiled model and the observers, with a copy of the state."""
        return self._with_states(self._states.copy())

    __copy__ = clone

    def close(self) -> None:
        """Refuse new runs. Memory and devices are released when the last run and clone are done."""
        # It takes no lock of the session's, so that a signal handler may call it.
        runner, self._runner = self._runner, None
        self.__dict__.pop("run", None)
        self._background, self._specializers, self._signature_sessions = None, {}, {}
        if runner:
            runner.model.count_observed(self, False)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __reduce__(self) -> tuple[Any, ...]:
        """A pickle holds the model's bytes, the options and the state, but no observers.

        Signatures that share their state and are pickled together still share it afterwards.
        """
        return self._open_runner().__reduce__()

    def __setstate__(self, snapshot: Snapshot) -> None:
        self._states.restore(snapshot)

    def __repr__(self) -> str:
        inputs, outputs = (", ".join(map(str, side)) for side in (self.inputs, self.outputs))
        where = f"on {', '.join(self.backends)}" if self._runner else "closed"
        return f"<nnweave.Session {self.name}: ({inputs}) -> ({outputs}), {where}>"

    def _repr_html_(self) -> str:
        from html import escape

        rows = [
            f"<tr><th>{role}</th><td>{escape(str(spec))}</td>"
            f"<td>{escape(str(spec.quantization or ''))}</td></tr>"
            for role, side in (("input", self.inputs), ("output", self.outputs))
            for spec in side
        ]
        caption = escape(f"{self.name} on {', '.join(self.backends)}")
        return f"<table><caption>{caption}</caption>{''.join(rows)}</table>"

    def _open_runner(self) -> Runner:
        if (runner := self._runner) is None:
            raise ExecutionError(f"{self.name}: the session is closed")
        return runner

    def _start_runner(
        self, specializer: Specializer, observers: Sequence[IExecutionObserver]
    ) -> None:
        kind = Runner if self.inputs == specializer.model.inputs else GrowingRunner
        runner = kind(specializer, observers, self._states, partial(_install, weakref.ref(self)))
        runner.model.count_observed(self, bool(observers))
        self._specializers[runner.model.recipe.key] = specializer
        self._runner, self._observers = runner, observers
        self.__dict__.pop("run", None)  # Ctrl-C could come after a call of `vars`
        runner.go_direct()

    def _with_states(self, states: States) -> Session:
        return Session(self._open_runner().specializer, self._observers, states, self._specializers)

    def _load_signature(self, recipe: Recipe) -> Session:
        probers = tuple(filter(has_probes, self._observers))
        if (specializer := self._specializers.get(recipe.key)) is None:
            with self._open_runner().model.with_recipe(recipe).loading() as model:
                specializer = Specializer(model, probers)
        elif specializer.probers != probers:
            specializer = Specializer(specializer.model, probers)
        return Session(specializer, self._observers, self._states, self._specializers)

    def _observe(
        self, change: Callable[[Sequence[IExecutionObserver]], Sequence[IExecutionObserver]]
    ) -> None:
        with self._lock:
            specializer, observers = self._open_runner().specializer, change(self._observers)
            if (probers := tuple(filter(has_probes, observers))) != specializer.probers:
                specializer = Specializer(specializer.model, probers)
            self._open_runner()  # it may have been closed during the compilation
            self._start_runner(specializer, observers)


def _install(reference: weakref.ref[Session], runner: Runner, direct: Run) -> None:
    """Put a direct call in place of the session's `run`, unless it has another runner by now."""
    if (session := reference()) and session._runner is runner:
        vars(session)["run"] = direct
        if session._runner is not runner:  # another thread came in between
            vars(session).pop("run", None)
