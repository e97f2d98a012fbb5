"""What users hold."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Hashable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any, Self

from nnweave.backend import Counter
from nnweave.concurrency import fork_safe_lock
from nnweave.config import RuntimeConfig
from nnweave.errors import ConfigError, ExecutionError
from nnweave.ir import Array
from nnweave.model import TensorSpec
from nnweave.observer import IExecutionObserver, has_probes
from nnweave.placement.explanation import Explanation
from nnweave.session.loaded import LoadedModel
from nnweave.session.recipe import Recipe, ShapeTable
from nnweave.session.runner import Run, Runner
from nnweave.session.states import Snapshot, States
from nnweave.session.variants import Variants

if TYPE_CHECKING:
    from nnweave.session.background import Background, RunFuture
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
        variants: Variants,
        observers: Sequence[IExecutionObserver],
        states: States,
        compiled: dict[Hashable, Variants],
    ) -> None:
        """`compiled` holds the file's signatures by recipe. Clones and signatures share it."""
        model = variants.model
        self.name = model.name
        self.inputs = model.inputs
        self.signatures = model.signatures
        self.config: RuntimeConfig = model.config
        self.backends = tuple(backend.id for backend in model.compiler.backends)
        """In order of preference."""
        install = partial(_install, weakref.ref(self))
        self._runner = Runner(variants, tuple(observers), states, install)
        self._compiled = compiled
        self._signature_sessions: dict[Hashable, Session] = {}
        self._background: Background | None = None
        self._lock = fork_safe_lock()
        entry = variants.load()
        if self.config.strict or self.config.protected:
            variants.representative()  # so that a refusal comes now
        self.outputs = _output_specs(variants)
        compiled[model.recipe.key] = variants
        if observers:
            model.count_observed(self._runner, True)
        if entry:
            self._runner.go_direct(variants, entry)

    def run(
        self,
        *inputs: Any,
        timeout: float | None = None,
        observers: Sequence[type[IExecutionObserver]] | None = None,
        into: Mapping[str, Array] | None = None,
    ) -> dict[str, Any]:
        """Run on arrays in the model's order, or one `{name: array}`. The caller owns the results.

        `timeout` is in seconds. `observers` switches on only the session's observers of these
        types. `into` gives the caller's own arrays for any outputs, which are written with no copy.
        """
        return self._runner.run_on(self._runner.variants, inputs, timeout, observers, into)

    def run_async(self, *inputs: Any, **options: Any) -> RunFuture:
        """As `run`, in another thread. Leave the inputs as they are until the future is done.

        The future can be awaited. Runs of a model with state happen in the order of the calls.
        """
        from nnweave.session.background import Background

        variants = self._runner.variants  # closing the session now lets this run finish
        run = partial(self._runner.run_on, variants, inputs, **options)
        states = self._runner.states
        with _starting_background:
            if variants.latest is None or variants.latest.states:
                background = states.background = states.background or Background(1)
            else:
                workers = max(MIN_BACKGROUND_RUNS, self.config.threads)
                background = self._background = self._background or Background(workers)
        return background.submit(run)

    def signature(
        self, name: str, *, outputs: Sequence[str] | None = None, shapes: ShapeTable | None = None
    ) -> Session:
        """A session for one of the file's `signatures`, which shares this session's state.

        It has this session's options and observers; `outputs` and `shapes` are as in `load`.
        Asking again gives the same session, unless that one is closed.
        """
        model = self._runner.variants.model
        recipe = Recipe.of(model.recipe.plugins, outputs, name, shapes)
        if name not in self.signatures:
            known = ", ".join(map(repr, self.signatures)) or "none"
            raise ConfigError(f"{self.name}: the model has no signature {name!r}; it has {known}")
        with self._lock:
            session = self._signature_sessions.get(recipe.key)
            if session is None or session._runner.is_closed:
                session = self._signature_sessions[recipe.key] = self._load_signature(model, recipe)
            return session

    def explain(self) -> Explanation:
        """Each operator's backend, and why each earlier one declined, for the latest shapes."""
        variants = self._runner.variants
        variant = variants.representative()
        notes = list(variants.model.compiler.left_out.values())
        if variant is None:
            notes.append("It can be built only for real inputs: run it once, or give `shapes`.")
        elif variant is not variants.as_declared:
            shapes = [str(slot.type) for slot in variant.program.inputs[: len(self.inputs)]]
            for position, value in variant.pinned.items():
                shapes[position] += f" = {value.tolist()}"
            notes.append(f"As built for {', '.join(shapes)}.")
        return Explanation(self.name, variant.record.operators() if variant else (), notes)

    def memory_plan(self) -> list[ArenaReport]:
        """The arenas of the latest shapes, each beside its lower bound. Bodies have their own."""
        from nnweave.session.memory_report import report

        if (variant := self._runner.variants.latest) is None:
            return []
        arenas: list[ArenaReport] = []
        for number, stage in enumerate(variant.program.stages):
            if plan := variant.program.latest.get(stage):
                arenas += report(number, plan)
        return arenas

    @property
    def counters(self) -> dict[str, Sequence[Counter]]:
        """What each backend's profiles count."""
        backends = self._runner.variants.model.compiler.backends
        return {backend.id: backend.profiling.counters for backend in backends}

    @property
    def observers(self) -> Sequence[IExecutionObserver]:
        return self._runner.observers

    def add_observer(self, observer: IExecutionObserver) -> None:
        """If the observer has probes, the model is built again. A `run` taken from the session
        earlier, as in `f = session.run`, may not know of the observer."""
        if not isinstance(observer, IExecutionObserver):
            raise ConfigError(f"an observer must be an IExecutionObserver, but is {observer!r}")
        self._observe(lambda present: tuple(dict.fromkeys((*present, observer))))

    def remove_observer(self, observer: IExecutionObserver) -> None:
        self._observe(lambda present: tuple(other for other in present if other is not observer))

    def reset(self) -> None:
        """Put the state back to what it was after loading, for all signatures that share it."""
        self._runner.states.reset()

    def clone(self) -> Session:
        """A session that shares the compiled model and the observers, with a copy of the state."""
        states = States(self._runner.states.snapshot())
        return Session(self._runner.variants, self.observers, states, self._compiled)

    __copy__ = clone

    def close(self) -> None:
        """Refuse new runs. Memory and devices are released when the last run and clone are done."""
        with suppress(ExecutionError):  # it is closed already
            self._runner.variants.model.count_observed(self._runner, False)
        self._runner.configure(None, self.observers)
        self._background, self._compiled, self._signature_sessions = None, {}, {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __reduce__(self) -> tuple[Any, ...]:
        """A pickle holds the model's bytes, the options and the state, but no observers.

        Signatures that share their state and are pickled together still share it afterwards.
        """
        return self._runner.__reduce__()

    def __setstate__(self, snapshot: Snapshot) -> None:
        self._runner.states.restore(snapshot)

    def __repr__(self) -> str:
        inputs, outputs = (", ".join(map(str, side)) for side in (self.inputs, self.outputs))
        where = "closed" if self._runner.is_closed else f"on {', '.join(self.backends)}"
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

    def _load_signature(self, model: LoadedModel, recipe: Recipe) -> Session:
        def session_on(variants: Variants) -> Session:
            return Session(variants, self.observers, self._runner.states, self._compiled)

        probers = tuple(filter(has_probes, self.observers))
        if known := self._compiled.get(recipe.key):
            return session_on(known if known.probers == probers else Variants(known.model, probers))
        loaded = model.with_recipe(recipe)
        with loaded.loading():
            return session_on(Variants(loaded, probers))

    def _observe(
        self, change: Callable[[Sequence[IExecutionObserver]], Sequence[IExecutionObserver]]
    ) -> None:
        with self._lock:
            variants = self._runner.variants
            observers = change(self.observers)
            if (probers := tuple(filter(has_probes, observers))) != variants.probers:
                variants = Variants(variants.model, probers)
                variants.load()
                self._compiled[variants.model.recipe.key] = variants
            variants.model.count_observed(self._runner, bool(observers))
            self._runner.configure(variants, observers)


def _output_specs(variants: Variants) -> tuple[TensorSpec, ...]:
    """As inferred where the model could be built before a call, else as declared."""
    model = variants.model
    if variants.as_declared:
        return tuple(variants.as_declared.outputs)
    if model.recipe.outputs is None:
        return model.declared_outputs
    if sample := variants.representative():
        return tuple(replace(spec, shape=("?",) * len(spec.shape)) for spec in sample.outputs)
    return tuple(spec for spec in model.declared_outputs if spec.name in model.recipe.outputs)


def _install(reference: weakref.ref[Session], direct: Run | None) -> None:
    if (session := reference()) is None:
        return
    if direct:
        vars(session)["run"] = direct
    else:
        vars(session).pop("run", None)
