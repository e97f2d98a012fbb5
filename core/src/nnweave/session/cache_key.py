"""Decides whether a model may be cached on disk, and under which key."""

import hashlib
import pickle
import sys

import numpy as np

from nnweave.session.compiler import Compiler
from nnweave.session.recipe import Recipe

_UNCOVERED_OPTIONS = ("custom_operators", "scheduler", "tensor_manager")


def settings_key(compiler: Compiler, recipe: Recipe) -> bytes | None:
    """A digest of all settings that affect compilation.

    `None` where the cache is off, or compilation rests on something that no key can cover, such as
    users' code.
    """
    config = compiler.config
    keys = [
        (active.id, active.backend.cache_key(active.context), active.context.options)
        for active in compiler.backends
    ]
    options = config.portable()
    is_covered = (
        compiler.registry.packages is not None
        and options.keys().isdisjoint(_UNCOVERED_OPTIONS)
        and all(key is not None for _, key, _ in keys)
    )
    if not (config.cache and is_covered):
        return None
    try:
        settings = repr(keys), config.threads, sorted(options.items()), recipe
        return hashlib.sha256(pickle.dumps((sys.version, np.__version__, settings))).digest()
    except (pickle.PicklingError, TypeError, AttributeError):
        return None
