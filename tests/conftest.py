"""Keeps the tests away from the user's settings and cache, and the peers off the network.

A test, or a module of tests, that imports a peer which is not installed is skipped.
"""

import os
import signal
import tempfile
from contextlib import contextmanager

import pytest

os.environ["ORT_DISABLE_TELEMETRY"] = "1"
os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # the test workers already fill the cores

PEERS = {"ai_edge_litert", "onert", "onnxruntime", "openvino"}


def pytest_configure(config: pytest.Config) -> None:
    if hasattr(config, "workerinput"):  # an xdist worker inherits its controller's folder
        return
    cache = tempfile.TemporaryDirectory(prefix="nnweave-test-cache-")
    config.add_cleanup(cache.cleanup)
    os.environ["NNWEAVE_CACHE_DIR"] = cache.name


@contextmanager
def skipping_absent_peers():
    try:
        yield
    except (ModuleNotFoundError, pytest.Collector.CollectError) as error:
        cause = error.__cause__ or error
        if isinstance(cause, ModuleNotFoundError) and cause.name in PEERS:
            pytest.skip(f"{cause.name} is not installed", allow_module_level=True)
        raise


class Module(pytest.Module):
    def collect(self):
        with skipping_absent_peers():
            return super().collect()


def pytest_pycollect_makemodule(module_path, parent):
    return Module.from_parent(parent, path=module_path)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call():
    with skipping_absent_peers():
        return (yield)


pytest_runtest_setup = pytest_runtest_call


@pytest.fixture
def interruptible():
    """A shell starts background jobs with SIGINT ignored, and Python then leaves it so."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, before)
