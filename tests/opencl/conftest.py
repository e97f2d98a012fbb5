from dataclasses import replace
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


@pytest.fixture
def builds(monkeypatch):
    """The kernels and options of each source that the driver compiles."""
    from nnweave_opencl.runtime.programs import Code

    seen, build = [], Code._built

    def spy(code, device, *contents):
        seen.extend([code] * isinstance(contents[0], str))
        return build(code, device, *contents)

    monkeypatch.setattr(Code, "_built", spy)
    return seen


@pytest.fixture
def limit(monkeypatch):
    """Takes abilities from the device."""
    from nnweave_opencl.runtime import discovery

    def change(target_of=discovery.target_of, **changes):
        monkeypatch.setattr(discovery, "target_of", lambda *x: replace(target_of(*x), **changes))

    return change
