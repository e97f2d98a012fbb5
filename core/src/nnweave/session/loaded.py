"""A model's files, its compiler and its disk cache, which a session and its clones share."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from typing import NamedTuple, Self, TypeAlias

from nnweave.concurrency import fork_safe_lock
from nnweave.config import RuntimeConfig
from nnweave.garbage import rare_collections
from nnweave.importing import declared_shapes, naming
from nnweave.ir.types import float32
from nnweave.model import IModel, TensorSpec
from nnweave.placement.devices import Devices
from nnweave.session.cache_key import open_store
from nnweave.session.compiler import Compiler
from nnweave.session.recipe import Recipe
from nnweave.session.store import ModelStore, warn_if_shipped
from nnweave.source import ModelSource
from nnweave.state_pairs import LENGTH_INPUT, PairedModel

COLLECT_ABOVE_BYTES = 8 << 20
_EDGES = {"the request": "inputs and outputs"}

_Edges: TypeAlias = tuple[tuple[TensorSpec, ...], tuple[TensorSpec, ...], tuple[str, ...]]
"""The inputs and outputs, as the file declares them, and the names of its signatures."""


class RuntimeServices(NamedTuple):
    """What a session needs of its runtime."""

    devices: Devices
    parse: Callable[[ModelSource, str | None, RuntimeConfig], IModel]
    unpickle: Callable[..., object]


class LoadedModel:
    """Unloads from the backends when its last reference goes, and so never during a run."""

    inputs: tuple[TensorSpec, ...]
    callers_inputs: tuple[TensorSpec, ...]
    declared_outputs: tuple[TensorSpec, ...]
    signatures: tuple[str, ...]
    store: ModelStore | None

    def __init__(
        self,
        origin: ModelSource | IModel,
        recipe: Recipe,
        config: RuntimeConfig,
        runtime: RuntimeServices,
    ) -> None:
        self.recipe, self.config, self.runtime = recipe, config, runtime
        self.name = name_of(origin)
        self.compiler = Compiler(runtime.devices, config, self.name)
        self.lock = fork_safe_lock()
        """Held while the model is compiled, or its files are read."""
        self._observing = fork_safe_lock()
        self._observed: weakref.WeakSet[object] = weakref.WeakSet()
        self._parsed = origin if isinstance(origin, IModel) else None
        self._files = None if isinstance(origin, IModel) else origin
        self._unload = weakref.finalize(self, self.compiler.close)
        self._unload.atexit = False  # other threads may still be running then

    @contextmanager
    def loading(self) -> Iterator[Self]:
        """Around the first compilation. If that fails, the backends are unloaded at once."""
        try:
            with rare_collections():
                with naming(self.name):
                    for backend in self.compiler.backends:
                        if backend.required or backend.id in self.config.allocators:
                            backend.open()
                    self.store = open_store(self.compiler, self.recipe, self._files)
                    self._read_edges()
                yield self
            for backend in self.compiler.backends:
                backend.announce_loaded()
        except BaseException:
            self._unload()
            raise

    @contextmanager
    def compiling(self) -> Iterator[None]:
        """Around each compilation: shows progress, and then frees the weights of a large model."""
        if self._files:  # a graph that a program or a backend has built could not be shipped
            warn_if_shipped(self.name, self.config, self.store)
        progress = self.config.progress
        with rare_collections() as collect:
            with progress(f"preparing {self.name}") if progress else nullcontext():
                yield
            if self.compiler.traced_bytes > COLLECT_ABOVE_BYTES:
                self._release_files()
                collect()  # graphs are cyclic, so nothing else frees the original weights

    def with_recipe(self, recipe: Recipe) -> LoadedModel:
        """Another signature of the same files, as they were when this one was loaded."""
        assert self._files
        return LoadedModel(self._files, recipe, self.config, self.runtime)

    def optional_inputs(self) -> Sequence[str]:
        """The inputs with defaults, which a call may give all the same."""
        with self.lock, naming(self.name):
            return self._as_stored().optional_inputs if self._files else ()

    def count_observed(self, session: object, observed: bool) -> None:
        """Keep the backends' profiling on while this session or a clone has observers."""
        with self._observing:
            was_on = bool(self._observed)
            if observed:
                self._observed.add(session)
            else:
                self._observed.discard(session)
            if (is_on := bool(self._observed)) != was_on:
                for backend in self.compiler.backends:
                    backend.set_observed(is_on)

    def portable(self) -> ModelSource | IModel:
        """The model with all its files, for another process."""
        with self.lock:
            return self._files or self._as_stored()

    def parsed(self) -> IModel:
        model, recipe = self._as_stored(), self.recipe
        model = model.with_inputs(recipe.fed) if recipe.fed else model
        return PairedModel(model, dict(recipe.states), recipe.shapes) if recipe.states else model

    def _as_stored(self) -> IModel:
        if self._parsed is None:
            assert self._files
            self._parsed = self.runtime.parse(self._files, self.recipe.signature, self.config)
        return self._parsed

    def _release_files(self) -> None:
        """Let go of the files' contents, until a new shape needs them again."""
        if self._files:
            self._parsed = None
            self._files.release()

    def _read_edges(self) -> None:
        """Find the inputs and outputs, without parsing if the disk cache has them."""
        edges: _Edges | None = self.store.get(_EDGES) if self.store else None
        if edges:
            self._release_files()
        else:
            model = self.parsed()
            edges = tuple(model.inputs), tuple(model.outputs), tuple(model.signatures)
            if self.store:
                self.store.put(_EDGES, edges)
        inputs, outputs, signatures = edges
        bound = dict(self.recipe.states)
        given = {name: shape for name, shape in self.recipe.shapes.items() if name not in bound}
        shapes = declared_shapes(inputs, given)
        self.inputs = tuple(
            replace(self._as_seen(spec), shape=shape)
            for spec, shape in zip(inputs, shapes, strict=True)
        )
        self.callers_inputs = tuple(spec for spec in self.inputs if spec != LENGTH_INPUT)
        self.declared_outputs = tuple(map(self._as_seen, outputs))
        self.signatures = signatures if self._files else ()

    def _as_seen(self, spec: TensorSpec) -> TensorSpec:
        """As the caller passes or gets it."""
        converted = self.config.float_io and spec.quantization
        return replace(spec, dtype=float32, quantization=None) if converted else spec


def name_of(origin: ModelSource | IModel) -> str:
    return type(origin).__name__ if isinstance(origin, IModel) else origin.name
