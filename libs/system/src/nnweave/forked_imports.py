"""Lets nnweave, in a forked child, finish the imports that other threads of the parent had begun.

The child lacks those threads, and would wait for ever on their modules' locks. Modules that
nnweave's own were importing are set aside until they are imported again. The application's stay as
they are, and run again only if nnweave imports them. The parent never waits.
"""

import importlib
import sys
import threading
import weakref
from importlib.machinery import ModuleSpec
from types import FrameType
from typing import Any

_bootstrap: Any = importlib._bootstrap
_set_aside: dict[str, Any] = {}
_replaced_locks: dict[str, object] = {}
"""Python refers to module locks only weakly."""


def adopt_unfinished_imports() -> None:
    """A package's submodules go aside with it, since importing one must first finish it."""
    locks, our_threads, unfinished = _bootstrap._module_locks, set(), []
    for name, reference in list(locks.items()):  # a thread's outermost import comes first
        if not (lock := reference()) or lock.owner == threading.get_ident():
            continue
        if lock.owner and name.startswith("nnweave"):
            our_threads.add(lock.owner)
        if lock.owner in our_threads:
            del locks[name]
            if _is_unfinished(sys.modules.get(name)):
                unfinished.append(f"{name}.")
        else:
            _replaced_locks[name] = _FinishingLock(name)
            locks[name] = weakref.ref(_replaced_locks[name])
    if unfinished:
        for name in [name for name in sys.modules if f"{name}.".startswith(tuple(unfinished))]:
            _set_aside.setdefault(name, sys.modules.pop(name))
        sys.meta_path.insert(0, _Resumer())


class _Resumer:
    """An importer that gives back the very same modules, since others may refer to them."""

    def find_spec(self, name: str, path: object, target: object = None) -> ModuleSpec | None:
        return ModuleSpec(name, self) if name in _set_aside else None  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        """Python makes a placeholder, which `exec_module` replaces."""

    def exec_module(self, placeholder: Any) -> None:
        module = sys.modules[placeholder.__name__] = _set_aside.pop(placeholder.__name__)
        _finish(module)


class _FinishingLock(_bootstrap._ModuleLock):  # type: ignore[misc]
    """Any other importer gets the module as it is, as Python does to avoid a deadlock."""

    def __init__(self, name: str) -> None:
        super().__init__(name)
        self._module = sys.modules.get(name)

    def acquire(self) -> bool:
        super().acquire()
        try:
            if _is_within_nnweave(sys._getframe(1)):
                module, self._module = self._module, None
                _finish(module)
        except BaseException:
            sys.modules.pop(self.name, None)
            self.release()
            raise
        return True


def _finish(module: Any) -> None:
    if _is_unfinished(module):
        spec = module.__spec__
        spec.loader.exec_module(module)
        spec._initializing = False
        package, _, name = spec.name.rpartition(".")
        if package in sys.modules:
            setattr(sys.modules[package], name, module)


def _is_unfinished(module: object) -> bool:
    return getattr(getattr(module, "__spec__", None), "_initializing", False)


def _is_within_nnweave(frame: FrameType | None) -> bool:
    while frame and not str(frame.f_globals.get("__name__")).startswith("nnweave"):
        frame = frame.f_back
    return frame is not None
