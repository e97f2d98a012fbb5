"""A model with its backends, which a session and its clones share."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import TypeAlias

from nnweave.concurrency import fork_safe_lock
from nnweave.config import RuntimeConfig
from nnweave.formats import ModelSource
from nnweave.importing import declared_shapes, naming
from nnweave.ir.types import float32
from nnweave.model import IModel, TensorSpec
from nnweave.placement.backends import Devices
from nnweave.session.cache_key import settings_key
from nnweave.session.compiler import Compiler
from nnweave.session.recipe import Recipe
from nnweave.session.retained import RetainedSource
from nnweave.session.store import ModelStore

_Edges: TypeAlias = tuple[tuple[TensorSpec, ...], tuple[TensorSpec, ...], tuple[str, ...]]
"""The inputs and outputs, as the file declares them, and the names of its signatures."""


class LoadedModel:
    """Unloads from the backends when its last reference goes, and so never during a run."""

    def __init__(
        self,
        origin: RetainedSource | IModel,
        parse: Callable[[ModelSource, str | None], IModel],
        devices: Devices,
        config: RuntimeConfig,
        recipe: Recipe,
    ) -> None:
        self.recipe, self.config = recipe, config
        self.name = name_of(origin)
        self.compiler = Compiler(devices, config, self.name)
        self._parse, self._devices = parse, devices
        self.building = fork_safe_lock()
        """Held around each build."""
        self._observing = fork_safe_lock()
        self._observed: weakref.WeakSet[object] = weakref.WeakSet()
        self._parsed = origin if isinstance(origin, IModel) else None
        self._files = None if isinstance(origin, IModel) else origin
        self.store: ModelStore | None = None
        self.inputs: tuple[TensorSpec, ...] = ()
        self.declared_outputs: tuple[TensorSpec, ...] = ()
        self.signatures: tuple[str, ...] = ()
        self.unload = weakref.finalize(self, self.compiler.close)
        self.unload.atexit = False  # other threads may still be running then

    @contextmanager
    def loading(self) -> Iterator[None]:
        """Around the first build. If that fails, the backends are unloaded at once."""
        try:
            self._open()
            yield
            self.compiler.announce_loaded()
        except BaseException:
            self.unload()
            raise

    def with_recipe(self, recipe: Recipe) -> LoadedModel:
        """Another signature of the same files, as they were when this one was loaded."""
        assert self._files
        return LoadedModel(self._files.share(), self._parse, self._devices, self.config, recipe)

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
                    backend.profiling.enable(is_on)

    def portable(self) -> ModelSource | IModel:
        """The model with all its files, for another process."""
        with self.building:
            return self._files.portable() if self._files else self.parsed()

    def parsed(self) -> IModel:
        if self._parsed is None:
            assert self._files
            self._parsed = self._parse(self._files.source(), self.recipe.signature)
        return self._parsed

    def retain_files(self) -> None:
        """Note the files that the loader has read by now."""
        if self._files:
            self._files.retain_companions()

    def forget(self) -> None:
        """Let go of the files' contents, until a new shape needs them again."""
        if self._files:
            self._parsed = None
            self._files.release()

    def _open(self) -> None:
        """Start the backends, and find the inputs and outputs, from the store if it has them."""
        with naming(self.name):
            self.compiler.open()
            self.store = self._open_store()
            inputs, outputs, signatures = self._edges()
            self.signatures = signatures if self._files else ()
            shapes = declared_shapes(inputs, self.recipe.shapes)
            self.inputs = tuple(
                replace(self._as_seen(spec), shape=shape)
                for spec, shape in zip(inputs, shapes, strict=True)
            )
            self.declared_outputs = tuple(map(self._as_seen, outputs))

    def _open_store(self) -> ModelStore | None:
        compiler, files = self.compiler, self._files
        if not (files and files.is_file and (settings := settings_key(compiler, self.recipe))):
            return None
        backends, packages = compiler.backends, compiler.registry.packages or ()
        shared = compiler.resources, *backends, *(backend.context for backend in backends)
        return ModelStore(self.config.cache_dir, settings, files, packages, shared)

    def _edges(self) -> _Edges:
        edges: _Edges | None = self.store.get("edges") if self.store else None
        if edges:
            self.forget()
            return edges
        model = self.parsed()
        edges = tuple(model.inputs), tuple(model.outputs), tuple(model.signatures)
        self.retain_files()
        if self.store:
            self.store.put("edges", edges)
        return edges

    def _as_seen(self, spec: TensorSpec) -> TensorSpec:
        """As the caller passes or gets it."""
        converted = self.config.float_io and spec.quantization
        return replace(spec, dtype=float32, quantization=None) if converted else spec


def name_of(origin: ModelSource | RetainedSource | IModel) -> str:
    return type(origin).__name__ if isinstance(origin, IModel) else origin.name
