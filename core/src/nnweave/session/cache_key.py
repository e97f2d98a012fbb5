"""Decides what may be cached on disk, and under which key.

A specialization's key names the backends that it depends on, with the `cache_key` of each that is
available. A small entry beside it lists those backends, so that a warm load opens no other.
"""

import hashlib
import pickle
import sys
from collections.abc import Container, Hashable

import numpy as np

from nnweave.placement.backends import ActiveBackend
from nnweave.session.compiler import Compiler, CompileResult, Specialization
from nnweave.session.recipe import Recipe
from nnweave.session.store import ModelStore

_UNCOVERED_OPTIONS = ("custom_operators", "scheduler", "tensor_manager")


def settings_key(compiler: Compiler, recipe: Recipe) -> bytes | None:
    """A digest of all settings that affect compilation.

    `None` where the cache is off, or compilation rests on something that no key can cover, such as
    users' code.
    """
    config = compiler.config
    # The linear executor has no workers, and the backends' own keys cover their threads.
    options = config.portable() | {"threads": config.executor != "linear" and config.threads}
    is_covered = options.keys().isdisjoint(_UNCOVERED_OPTIONS)
    if not (config.cache and is_covered and compiler.registry.packages is not None):
        return None
    backends = [(backend.id, backend.context.options) for backend in compiler.backends]
    try:
        settings = repr(backends), sorted(options.items()), recipe
        return hashlib.sha256(pickle.dumps((sys.version, np.__version__, settings))).digest()
    except (pickle.PicklingError, TypeError, AttributeError):
        return None


def read_cached(store: ModelStore, compiler: Compiler, request: Hashable) -> CompileResult | None:
    names = store.get(("backends", request))
    return None if names is None else store.get((request, names, _backend_keys(compiler, names)))


def write_cached(
    store: ModelStore, compiler: Compiler, request: Hashable, result: CompileResult
) -> None:
    """Unless a backend has raised, or one that computes has no `cache_key`."""
    computing = {backend.id for backend in compiler.backends if backend.capabilities.reference}
    if isinstance(result, Specialization):
        if result.record.has_faults:
            return
        computing |= result.record.backends
    # An unavailable backend may have its device by the next load.
    required = (backend.id for backend in compiler.backends if backend.required)
    names = sorted({*computing, *compiler.left_out, *required})
    keys = _backend_keys(compiler, names)
    if all(keys[name] is not None for name in computing):
        store.put((request, names, keys), result)
        store.put(("backends", request), names)


def _backend_keys(compiler: Compiler, names: Container[str]) -> dict[str, str | None]:
    """Of those backends that are available, which this opens."""
    backends = (b for b in compiler.backends if b.id in names and b.open())
    return {backend.id: _backend_key(backend) for backend in backends}


def _backend_key(active: ActiveBackend) -> str | None:
    key = active.backend.cache_key(active.context)
    if key is None or active.capabilities.any_thread_count:
        return key
    return f"{key} on {active.context.threads} threads"
