"""Decides what may be cached on disk, and under which key.

A key is a table of facts in words, so that a miss can say which of them differs. That of a
specialization names the backends that it depends on, with the `cache_key` of each that is
available. A small entry beside it lists those backends, so that a warm load opens no other.
"""

import hashlib
import io
import pickle
import sys
from collections.abc import Hashable, Sequence
from dataclasses import replace
from itertools import product
from typing import Any

import numpy as np

from nnweave.cache_index import REQUEST, TARGET
from nnweave.errors import ModelError
from nnweave.formats import choose_loader
from nnweave.placement.backends import ActiveBackend
from nnweave.session.compiler import Compiler, CompileResult, Specialization
from nnweave.session.recipe import Recipe
from nnweave.session.store import Facts, ModelStore
from nnweave.source import ModelSource

_UNCOVERED_OPTIONS = ("custom_operators", "scheduler", "tensor_manager")
_IDLE_OPTIONS = ("backend_options", "plugins", "threads", "timeout")
"""Other facts cover their effect on compilation, if they have any."""


def open_store(compiler: Compiler, recipe: Recipe, files: ModelSource | None) -> ModelStore | None:
    """`None` where the cache is off, or compilation rests on something that no key can cover, such
    as users' code."""
    config, registry, backends = compiler.config, compiler.registry, compiler.backends
    options = config.portable(but=_IDLE_OPTIONS)
    is_covered = options.keys().isdisjoint(_UNCOVERED_OPTIONS) and not recipe.plugins
    if not (config.cache and is_covered and files and files.path and not files.is_folder):
        return None
    try:
        loader = choose_loader(list(registry.offers["loaders"].values()), files)
    except ModelError:
        return None
    offers = {
        "loaders": [loader.name],
        "backends": [backend.id for backend in backends],
        "custom_operators": sorted(registry.offers["custom_operators"]),
        "executors": [config.executor],
        "planners": [config.planner],
    }
    settings = {
        "Python": sys.implementation.cache_tag,
        "NumPy": np.__version__.split(".")[:2],
        **{f"the {kind}": names for kind, names in offers.items()},
        **{f"`{name}`": x for name, x in recipe._asdict().items() if name != "plugins"},
        **{f"`{name}`": x for name, x in options.items()},
        **{f"the options of {backend.id}": _options_of(compiler, backend) for backend in backends},
        # The linear executor has no workers, and the backends' own keys cover their threads.
        "`threads`": None if config.executor == "linear" else config.threads,
    }
    try:
        facts = {name: _in_words(value) for name, value in settings.items()}
    except (pickle.PicklingError, TypeError, AttributeError, ValueError):
        return None
    shared = compiler.resources, *backends, *(backend.context for backend in backends)
    packages = registry.packages_offering(offers)
    return ModelStore(config.cache_dir, facts, files, compiler.weights, registry, packages, shared)


def read_cached(store: ModelStore, compiler: Compiler, request: Hashable) -> CompileResult | None:
    """A shipped cache may hold what was compiled for a lesser machine, which then serves."""
    facts = {REQUEST: repr(request)}
    if (names := store.get(facts)) is None:
        return None
    backends = [backend for backend in compiler.backends if backend.id in names]
    choices = [_keys_of(backend, store.is_shipped) for backend in backends]
    found = (store.get(facts | _targets(backends, keys)) for keys in product(*choices))
    return next(filter(None, found), None)


def write_cached(
    store: ModelStore, compiler: Compiler, request: Hashable, result: CompileResult
) -> None:
    """Unless a backend has raised, or one that computes has no `cache_key`."""
    computing = {backend.id for backend in compiler.backends if backend.capabilities.reference}
    summary = None
    if isinstance(result, Specialization):
        if result.record.has_faults:
            return
        computing |= result.record.backends
        summary = ", ".join(
            str(slot.type) for slot in result.program.inputs[: len(result.signature)]
        )
    # An unavailable backend may have its device by the next load.
    required = (backend.id for backend in compiler.backends if backend.required)
    names = sorted({*computing, *compiler.left_out, *required})
    backends = [backend for backend in compiler.backends if backend.id in names]
    keys = [_keys_of(backend, False)[0] for backend in backends]
    if not any(key is None and b.id in computing for b, key in zip(backends, keys, strict=True)):
        facts = {REQUEST: repr(request)}
        store.put(facts | _targets(backends, keys), result, summary)
        store.put(facts, names)


def _in_words(value: Any) -> str:
    """A `repr` may leave things out, as that of an array does, so a digest follows it."""
    value = dict(sorted(value.items(), key=repr)) if isinstance(value, dict) else value
    pickler = pickle.Pickler(stream := io.BytesIO(), protocol=5)
    pickler.fast = True  # which objects are the same one must not matter
    pickler.dump(value)
    return f"{value!r}\0{hashlib.sha256(stream.getvalue()).hexdigest()}"


def _options_of(compiler: Compiler, active: ActiveBackend) -> object:
    options, covered = active.context.options, active.backend.target_options
    given = compiler.config.backend_options.get(active.id, {})
    shown = replace(options, **dict.fromkeys(covered)) if covered else options
    return repr(shown), sorted(item for item in given.items() if item[0] not in covered)


def _keys_of(active: ActiveBackend, or_lesser: bool) -> list[str | None]:
    if not active.open():
        return ["unavailable"]
    backend, context = active.backend, active.context
    keys = [backend.cache_key(context), *(backend.lesser_cache_keys(context) if or_lesser else ())]
    if active.capabilities.any_thread_count:
        return keys
    return [None if key is None else f"{key} on {context.threads} threads" for key in keys]


def _targets(backends: list[ActiveBackend], keys: Sequence[str | None]) -> Facts:
    return {TARGET + b.id: str(key) for b, key in zip(backends, keys, strict=True)}
