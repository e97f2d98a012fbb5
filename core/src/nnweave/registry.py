"""Finds plugins and gathers what they offer."""

from __future__ import annotations

import inspect
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import field
from functools import partial
from types import ModuleType
from typing import Any, Literal

import pluggy

from nnweave import hookspecs
from nnweave.backend import API_VERSION, BackendCapabilities, IBackend
from nnweave.entry_points import EntryPoint, entry_points
from nnweave.errors import ConfigError
from nnweave.execution.arena import ArenaTensorManager
from nnweave.execution.executors import LinearExecutor
from nnweave.fingerprint import modules_in
from nnweave.hints import unknown
from nnweave.lazy import dataclass
from nnweave.memory import PLANNERS

GROUP = "nnweave.plugins"
KINDS = (
    "backends",
    "loaders",
    "writers",
    "custom_operators",
    "commands",
    "observers",
    "executors",
    "planners",
    "tensor_managers",
)

_discovered: set[str] = set()
"""The plugins' modules that were imported only to ask for their offers."""


@dataclass(frozen=True)
class BackendStatus:
    id: str
    priority: int
    capabilities: BackendCapabilities
    devices: tuple[str, ...] = ()
    unavailable: str | None = None
    """Why it cannot work on this machine."""


@dataclass(frozen=True)
class PluginStatus:
    name: str
    version: str = ""
    state: Literal["ok", "disabled", "broken", "incompatible", "duplicate"] = "ok"
    cause: str | None = None
    offers: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    """The names of what it adds, by kind: "backends", "loaders", and so on."""
    backends: tuple[BackendStatus, ...] = ()


class Registry:
    """The offers of one runtime's plugins, by kind and name."""

    def __init__(self, allowed: Sequence[str] | None, in_process: Iterable[object]) -> None:
        self._manager = pluggy.PluginManager("nnweave")
        self._manager.add_hookspecs(hookspecs)
        self.offers: dict[str, dict[str, Any]] = {kind: {} for kind in KINDS}
        self.offers["executors"]["linear"] = LinearExecutor
        self.offers["planners"].update(PLANNERS)
        self.offers["tensor_managers"]["arena"] = ArenaTensorManager
        self.plugins: list[PluginStatus] = []
        self.installed: dict[int, EntryPoint] = {}
        """By position in `plugins`. The source of the others is not known."""
        for plugin in in_process:
            name = getattr(plugin, "__name__", type(plugin).__name__)
            self._add(name, lambda plugin=plugin: plugin)  # type: ignore[misc]
        self._discover(allowed)

    def get(self, kind: str, name: str) -> Any:
        """An offer by its name; if there is none, the error has the likely cause."""
        if name in self.offers[kind]:
            return self.offers[kind][name]
        singular = kind.removesuffix("s").replace("_", " ")
        raise ConfigError(unknown(singular, name, self.offers[kind]) + self.troubles())

    def troubles(self) -> str:
        """To append to an error about something that is missing."""
        return "".join(
            f'\nthe plugin "{plugin.name}" is {plugin.state}: {plugin.cause}'
            for plugin in self.plugins
            if plugin.cause
        )

    def packages_offering(self, wanted: Mapping[str, Iterable[str]]) -> list[str]:
        """The top-level packages of the installed plugins with any of these offers, by kind."""
        pairs = [(kind, name) for kind, names in wanted.items() for name in names]
        return [
            point.package
            for position, point in self.installed.items()
            if any(name in self.plugins[position].offers.get(kind, ()) for kind, name in pairs)
        ]

    def packages_at_work(self) -> list[str]:
        """Those of which more has been imported than their entry points, as by another plugin."""
        points = self.installed.values()
        return [x.package for x in points if {*modules_in(x.package)} - {x.module} - _discovered]

    def _discover(self, allowed: Sequence[str] | None) -> None:
        points = sorted(entry_points(GROUP), key=lambda point: point.name)
        names = [point.name for point in points]
        for name in allowed or ():
            if name not in names:
                raise ConfigError(unknown("installed plugin", name, names))
        for point in points:
            self.installed[len(self.plugins)] = point
            if allowed is None or point.name in allowed:
                self._add(point.name, partial(_load, point))
            else:
                cause = "the option `plugins` leaves it out"
                self.plugins.append(PluginStatus(point.name, state="disabled", cause=cause))

    def _add(self, name: str, load: Callable[[], object]) -> None:
        try:
            offered = self._ask(load())
            status = self._accept(name, offered)
        except Exception as error:
            status = PluginStatus(name, state="broken", cause=f"{type(error).__name__}: {error}")
        self.plugins.append(status)

    def _ask(self, plugin: object) -> dict[str, dict[str, Any]]:
        """Register a plugin alone, so that each answer and each failure is known to be its own."""
        if isinstance(plugin, ModuleType):  # pluggy takes long over each of a module's other names
            functions = {name: x for name, x in vars(plugin).items() if inspect.isroutine(x)}
            vars(plugin := ModuleType(plugin.__name__)).update(functions)
        try:
            self._manager.register(plugin)
            self._manager.check_pending()
            return {
                kind: _by_name(answer)
                for kind in KINDS
                for answer in getattr(self._manager.hook, f"nnweave_{kind}")()
            }
        finally:
            if self._manager.is_registered(plugin):
                self._manager.unregister(plugin)

    def _accept(self, name: str, offered: Mapping[str, Mapping[str, Any]]) -> PluginStatus:
        for backend in offered.get("backends", {}).values():
            major, minor = backend.api_version
            if major != API_VERSION[0] or minor > API_VERSION[1]:
                cause = (
                    f'its backend "{backend.id}" needs API {major}.{minor}, '
                    f"but this core has {API_VERSION[0]}.{API_VERSION[1]}"
                )
                return PluginStatus(name, state="incompatible", cause=cause)
        accepted: dict[str, tuple[str, ...]] = {}
        repeated = []
        for kind, items in offered.items():
            repeated += [f'{kind} already has "{key}"' for key in items if key in self.offers[kind]]
            accepted[kind] = tuple(key for key in items if key not in self.offers[kind])
            self.offers[kind].update({key: items[key] for key in accepted[kind]})
        if repeated:
            return PluginStatus(name, state="duplicate", cause="; ".join(repeated), offers=accepted)
        return PluginStatus(name, offers=accepted)


def _load(point: EntryPoint) -> object:
    count = len(sys.modules)
    plugin = point.load()
    _discovered.update(x for x in list(sys.modules)[count:] if x.startswith(f"{point.package}."))
    return plugin


def _by_name(answer: Any) -> dict[str, Any]:
    if isinstance(answer, Mapping):
        return dict(answer)
    return {item.id if isinstance(item, IBackend) else item.name: item for item in answer}
