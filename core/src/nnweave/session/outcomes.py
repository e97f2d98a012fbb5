"""What comes of building a model for a pattern of shapes, and how that is remembered."""

import gc
from collections.abc import Callable, Hashable, Mapping, Sequence
from contextlib import nullcontext
from typing import NamedTuple, TypeAlias

from nnweave.concurrency import BoundedCache
from nnweave.errors import InputError, ModelError
from nnweave.execution.plan import check_guards
from nnweave.execution.program import Program
from nnweave.ir import Array, Bindings, Guard, Origin, State
from nnweave.model import TensorSpec
from nnweave.observer import IExecutionObserver
from nnweave.placement.explanation import PlacementRecord
from nnweave.session.loaded import LoadedModel
from nnweave.session.patterns import Pattern, is_fixed, spelled

COLLECT_ABOVE_BYTES = 8 << 20


class Request(NamedTuple):
    """What to build a model for."""

    pattern: Pattern
    pinned: Mapping[int, Array]
    """By position, the inputs whose values decide the form of the graph."""
    stretch: bool
    """Whether a size that depends on data may be 1 and broadcast."""

    @property
    def key(self) -> Hashable:
        """Of plain values, whose `repr` tells requests apart in the store too."""
        pinned = tuple((position, x.shape, x.tobytes()) for position, x in self.pinned.items())
        return spelled(self.pattern), pinned, self.stretch


class Variant(NamedTuple):
    """The model, compiled for one request."""

    program: Program
    outputs: Sequence[TensorSpec]
    states: Sequence[State]
    pinned: Mapping[int, Array]
    record: PlacementRecord


class Unfit(NamedTuple):
    """The call's sizes broke one of these, so nothing was compiled. Other sizes may not."""

    guards: Mapping[Guard, Origin | None]


class Needs(NamedTuple):
    """The values of these inputs must be pinned; if they all are, the sizes must be fixed."""

    inputs: frozenset[int] = frozenset()


Outcome: TypeAlias = Variant | Unfit | Needs


class Outcomes:
    """Gives each outcome from memory, else from the store, else by building."""

    def __init__(
        self,
        model: LoadedModel,
        probers: Sequence[IExecutionObserver],
        capacity: int,
        on_evict: Callable[[], None],
    ) -> None:
        self._model = model
        self._probers = probers
        self._store = None if probers else model.store
        self._known: BoundedCache[Hashable, Outcome] = BoundedCache(capacity, on_evict)

    def get(self, request: Request, sizes: Bindings) -> Outcome:
        """Raises `GuardFailure` if an earlier build has shown that these sizes do not fit."""
        key, store = request.key, self._store
        outcome = self._known.get(key) or (store.get(key) if store else None)
        if isinstance(outcome, Unfit):
            check_guards(outcome.guards, sizes)
        elif outcome is not None:
            return self._known.put(key, outcome)
        try:
            outcome = self._known.put(key, self._build(request, sizes))
        except (InputError, ModelError):
            if not is_fixed(request.pattern):
                self._known.put(key, Needs())  # later calls go straight to fixed sizes
            raise
        if store and not (isinstance(outcome, Variant) and outcome.record.has_faults):
            store.put(key, outcome)
        return outcome

    def _build(self, request: Request, sizes: Bindings) -> Outcome:
        from nnweave.session.building import build  # a warm load does without

        model, progress = self._model, self._model.config.progress
        with progress(f"preparing {model.name}") if progress else nullcontext():
            outcome, weight_bytes = build(model, self._probers, request, sizes)
        model.retain_files()
        if weight_bytes > COLLECT_ABOVE_BYTES:
            model.forget()
            gc.collect()  # graphs are cyclic, so nothing else frees the original weights
        return outcome
