"""A set of plugins with a configuration, which loads models."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, TypeAlias

from nnweave.backend import IBackend
from nnweave.config import RuntimeConfig, backend_options
from nnweave.errors import ConfigError, Error, ModelError
from nnweave.formats import ILoader, IWriter, LoadOptions, ModelSource, choose_loader
from nnweave.hookspecs import Command
from nnweave.importing import ImportedGraph, naming, trace_declared
from nnweave.ir import Evaluator
from nnweave.model import DEFAULT_SIGNATURE, FIRST_GRAPH, IModel
from nnweave.observer import has_probes
from nnweave.placement.devices import Devices
from nnweave.registry import BackendStatus, PluginStatus, Registry
from nnweave.session import Session
from nnweave.session.loaded import LoadedModel, RuntimeServices, name_of
from nnweave.session.recipe import Recipe, ShapeTable
from nnweave.session.runner import PICKLE_VERSION
from nnweave.session.specializer import Specializer
from nnweave.session.states import States
from nnweave.source import Location, open_source

Model: TypeAlias = Location | ModelSource | IModel | Any


class Runtime:
    """Owns its plugins and their devices; two runtimes do not affect each other.

    `plugins` are modules or objects with hooks, which come before the installed ones.
    """

    def __init__(self, config: RuntimeConfig | None = None, plugins: Iterable[object] = ()) -> None:
        if not isinstance(config, RuntimeConfig | None):
            raise ConfigError(f"expected a RuntimeConfig, but got a {type(config).__name__}")
        self.config = config or RuntimeConfig()
        self._plugins = tuple(plugins)
        self._registry = Registry(self.config.plugins, self._plugins)
        self._devices = Devices(self._registry)

    def load(
        self,
        model: Model,
        *,
        outputs: Sequence[str] | None = None,
        signature: str | None = None,
        shapes: ShapeTable | None = None,
        states: Mapping[str, str] | None = None,
        **options: Any,
    ) -> Session:
        """Load a path, bytes, `hf://owner/repo/file` or a model in memory, such as a `ModelProto`.

        `outputs` are any tensors, by their names in the file. `signature` chooses among a file's
        entry points. `shapes` replace the declared ones, a string or `None` being a dynamic
        dimension. `states` maps inputs to the outputs that feed them in the next run. Other options
        are those of `RuntimeConfig`, for this session alone.
        """
        recipe = Recipe.of(self._plugins, outputs, signature, shapes, states)
        if options.get("plugins") is not None:
            raise ConfigError("the option `plugins` belongs to the runtime, not to one session")
        config = self.config.with_options(**options)
        observers = [
            self._registry.get("observers", observer)() if isinstance(observer, str) else observer
            for observer in config.observers
        ]
        services = RuntimeServices(self._devices, self._parse, unpickle_session)
        with LoadedModel(self._origin(model), recipe, config, services).loading() as loaded:
            specializer = Specializer(loaded, tuple(filter(has_probes, observers)))
            return Session(specializer, observers, States(), {})

    def open(
        self, model: Model, *, signature: str | None = None, standalone: bool = False
    ) -> IModel:
        """Parse a model, without building or compiling it.

        `standalone` is for a signature that is to run without the file's others: the variables that
        only they assign become constants.
        """
        origin = self._origin(model)
        if isinstance(origin, IModel):
            return origin
        with naming(origin.name):
            return self._parse(origin, signature, self.config, standalone)

    def import_graph(
        self,
        model: Model,
        *,
        outputs: Sequence[str] | None = None,
        signature: str | None = None,
        shapes: ShapeTable | None = None,
        float_io: bool = False,
        simplified: bool = True,
        standalone: bool = False,
    ) -> ImportedGraph:
        """The model in the IR, for writers and tools. The graph is the caller's to change."""
        origin = self._origin(model)
        recipe = Recipe.of(self._plugins, outputs, signature, shapes)
        with naming(name_of(origin)):
            parsed = self.open(origin, signature=signature, standalone=standalone)
            limits, evaluate = self.config.limits, self.evaluate
            imported = trace_declared(
                parsed, recipe.shapes, evaluate, limits, outputs=recipe.outputs, float_io=float_io
            )
            if simplified:
                from nnweave.passes import simplify

                simplify(imported.graph, evaluate)
            return imported

    def writer_for(self, path: str | os.PathLike[str]) -> IWriter:
        writers: list[IWriter] = list(self._registry.offers["writers"].values())
        for writer in writers:
            if os.fspath(path).lower().endswith(writer.suffixes):
                return writer
        known = ", ".join(suffix for writer in writers for suffix in writer.suffixes)
        raise ConfigError(f"{path}: the installed writers make only these files: {known or 'none'}")

    def save(
        self,
        imported: ImportedGraph,
        path: str | os.PathLike[str],
        others: Sequence[ImportedGraph] | None = None,
    ) -> None:
        """Write a graph with its model's metadata, in the format that the suffix names.

        The model's other signatures are written too, unless `others` are given in their place.
        """
        writer = self.writer_for(path)
        with naming(os.fspath(path)):
            if others is None and imported.model:
                others = [self.import_graph(model) for model in imported.model.other_graphs()]
            try:
                writer.save([imported, *(others or ())], path)
            except OSError as error:
                raise Error(f"cannot write the model: {error.strerror}") from error

    @property
    def evaluate(self) -> Evaluator:
        """The reference backend's way to compute a node, as a `Builder` needs."""
        return self._devices.reference.evaluate

    @property
    def backends(self) -> Mapping[str, IBackend]:
        return self._registry.offers["backends"]

    @property
    def loaders(self) -> Mapping[str, ILoader]:
        return self._registry.offers["loaders"]

    @property
    def commands(self) -> Mapping[str, Command]:
        return self._registry.offers["commands"]

    def status(self) -> list[PluginStatus]:
        """Every plugin, working or not. This opens each backend's devices."""
        return [
            replace(
                plugin,
                version=point.version()
                if (point := self._registry.installed.get(position))
                else "",
                backends=tuple(map(self._backend_status, plugin.offers.get("backends", ()))),
            )
            for position, plugin in enumerate(self._registry.plugins)
        ]

    def _backend_status(self, name: str) -> BackendStatus:
        backend = self.backends[name]
        status = BackendStatus(name, backend.priority, backend.capabilities)
        try:
            device = self._devices.open(backend, backend_options(self.config, backend))
        except Error as error:
            return replace(status, unavailable=str(error.__cause__ or error))
        return replace(status, devices=tuple(device.context.devices))

    def _origin(self, model: Model) -> ModelSource | IModel:
        if isinstance(model, IModel | ModelSource):
            return model
        is_location = isinstance(model, str | os.PathLike | bytes)
        loaders = () if is_location else self._registry.offers["loaders"].values()
        return next(filter(None, (x.adopt(model) for x in loaders)), None) or open_source(model)

    def _parse(
        self,
        source: ModelSource,
        signature: str | None,
        config: RuntimeConfig,
        standalone: bool = False,
        depth: int = 0,
    ) -> IModel:
        offers = self._registry.offers
        config.limits.check("depth", depth, "a package within packages")
        for name in config.format_options:
            self._registry.get("loaders", name)
        try:
            loader = choose_loader(list(offers["loaders"].values()), source)
        except ModelError as error:
            raise ModelError(f"{error}{self._registry.troubles()}") from None
        given = {operator.name: operator for operator in config.custom_operators}
        options = LoadOptions(
            signature=signature,
            custom_operators=offers["custom_operators"] | given,
            limits=config.limits,
            options=config.format_options.get(loader.name, {}),
            load=partial(self._parse, config=config, signature=None, depth=depth + 1),
            standalone=standalone,
        )
        return loader.load(source, options)


def load(model: Model, **options: Any) -> Session:
    """`Runtime.load` on a runtime of its own."""
    return Runtime(RuntimeConfig(plugins=options.pop("plugins", None))).load(model, **options)


def unpickle_session(
    model: Model,
    recipe: Recipe,
    options: dict[str, Any],
    version: int = 1,
    states: States | None = None,
) -> Session:
    """In version 1 the states follow by `__setstate__`, and no signature means the first graph."""
    if version > PICKLE_VERSION:
        raise ModelError(
            f"the session was pickled in format {version}, but this nnweave reads up to "
            f"{PICKLE_VERSION}; upgrade it"
        )
    runtime = Runtime(RuntimeConfig(**options), recipe.plugins)
    signature = recipe.signature
    if version == 1 and signature is None and DEFAULT_SIGNATURE in runtime.open(model).signatures:
        signature = FIRST_GRAPH
    asked: Any = {"outputs": recipe.outputs, "shapes": recipe.shapes, "states": dict(recipe.states)}
    with runtime.load(model, signature=signature, **asked) as session:
        return session._with_states(states or States())
