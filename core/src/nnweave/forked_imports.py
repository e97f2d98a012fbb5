"""Lets a forked child finish the imports that other threads of its parent had begun.

The child lacks those threads, and would wait for ever on their modules' locks. So it drops the
locks, and sets each unfinished module aside until it is imported again. The parent never waits.
"""

import importlib
import sys
import threading
from importlib.machinery import ModuleSpec
from typing import Any

_set_aside: dict[str, Any] = {}


def set_aside_unfinished_imports() -> None:
    """A package's submodules go with it, since importing one must first finish the package."""
    locks = importlib._bootstrap._module_locks  # type: ignore[attr-defined]
    unfinished = []
    for name, reference in list(locks.items()):
        if (lock := reference()) and lock.owner != threading.get_ident():
            del locks[name]
            if _is_unfinished(sys.modules.get(name)):
                unfinished.append(f"{name}.")
    if unfinished:
        for name in [name for name in sys.modules if f"{name}.".startswith(tuple(unfinished))]:
            _set_aside.setdefault(name, sys.modules.pop(name))
        sys.meta_path.insert(0, _Resumer())


def _is_unfinished(module: object) -> bool:
    return getattr(getattr(module, "__spec__", None), "_initializing", False)


class _Resumer:
    """An importer that gives back the very same modules, since others may refer to them."""

    def find_spec(self, name: str, path: object, target: object = None) -> ModuleSpec | None:
        return ModuleSpec(name, self) if name in _set_aside else None  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        """Python makes a placeholder, which `exec_module` replaces."""

    def exec_module(self, placeholder: Any) -> None:
        module = sys.modules[placeholder.__name__] = _set_aside.pop(placeholder.__name__)
        if _is_unfinished(module):
            module.__spec__.loader.exec_module(module)
            module.__spec__._initializing = False
