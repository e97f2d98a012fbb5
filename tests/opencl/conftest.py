from functools import cache

import pytest

import nnweave


@cache
def why_unavailable():
    backends = (backend for plugin in nnweave.Runtime().status() for backend in plugin.backends)
    return next(backend.unavailable for backend in backends if backend.id == "opencl")


@pytest.fixture(scope="session")
def driver():
    if reason := why_unavailable():
        pytest.skip(reason)
