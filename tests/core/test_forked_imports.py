"""Forks while another thread imports, for nnweave or for the application."""

import importlib
import multiprocessing
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest

import nnweave
from nnweave import ops
from tests.core.test_executors import PATIENCE
from tests.core.test_interruptions import succeeds_in_a_child
from tests.core.test_robustness import Gate
from tests.support.mocks import Model

pytestmark = [
    pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning"),
    pytest.mark.skipif("fork" not in multiprocessing.get_all_start_methods(), reason="needs fork"),
]

SOURCES = {
    "nnweave_slow.py": "from slow.early import value",
    "slow/__init__.py": "from slow import early, gated\nVALUE = gated.VALUE",
    "slow/early.py": "import slow\nvalue = lambda: slow.VALUE",
    "slow/gated.py": "import keeper\nkeeper.starts.append(1)\nkeeper.wait()\nVALUE = 7",
}


@pytest.fixture
def keeper(tmp_path, monkeypatch):
    """Its `begin` leaves another thread part way through an import."""

    def wait():
        if os.getpid() == parent:
            gate(None)
        elif keeper.failures:
            raise keeper.failures.pop()

    def begin(name):
        imports.append(pool.submit(importlib.import_module, name))
        assert gate.reached.wait(PATIENCE)

    (tmp_path / "slow").mkdir()
    for name, source in SOURCES.items():
        (tmp_path / name).write_text(source, encoding="utf-8")
    gate, parent, imports = Gate(), os.getpid(), []
    keeper = SimpleNamespace(wait=wait, begin=begin, starts=[], failures=[])
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setitem(sys.modules, "keeper", keeper)
    with ThreadPoolExecutor(1) as pool:
        yield keeper
        gate.opened.set()
    for name in ("nnweave_slow", "slow", "slow.early", "slow.gated"):
        sys.modules.pop(name, None)
    assert imports[0].result() and keeper.starts == [1]


def import_in_a_load(name):
    def model(b, x):
        importlib.import_module(name)
        return b.add(ops.Neg(), x)

    nnweave.load(Model(model, x=(1,)), backends=["builtin"])
    return sys.modules[name]


def test_a_child_finishes_what_a_plugin_was_importing(keeper):
    def child():
        assert importlib.import_module("nnweave_slow").value() == 7
        assert sys.modules["slow.early"] is early

    keeper.begin("nnweave_slow")
    early = sys.modules["slow.early"]
    assert succeeds_in_a_child(child)


def test_a_child_finishes_a_library_that_nnweave_needs(keeper):
    def child():
        slow = import_in_a_load("slow")
        assert slow.VALUE == slow.gated.VALUE == 7
        assert import_in_a_load("slow") is slow and keeper.starts == [1, 1]

    keeper.begin("slow")
    assert succeeds_in_a_child(child)


def test_a_library_that_fails_in_a_child_can_be_imported_again(keeper):
    def child():
        with pytest.raises(KeyboardInterrupt):
            import_in_a_load("slow")
        with ThreadPoolExecutor(1) as pool:
            assert pool.submit(import_in_a_load, "slow").result().VALUE == 7

    keeper.begin("slow")
    keeper.failures.append(KeyboardInterrupt())
    assert succeeds_in_a_child(child)


def test_the_applications_own_imports_are_neither_removed_nor_run_again(keeper):
    def is_undisturbed():
        assert {name: sys.modules.get(name) for name in modules} == modules
        assert sys.meta_path == finders

    def child():
        is_undisturbed()
        import_in_a_load("os")
        assert importlib.import_module("slow.early") is modules["slow.early"]
        assert importlib.import_module("slow.gated") is modules["slow.gated"]
        assert keeper.starts == [1]

    keeper.begin("slow")
    modules = {name: sys.modules[name] for name in ("slow", "slow.early", "slow.gated")}
    finders = list(sys.meta_path)
    assert succeeds_in_a_child(child)
    command = [sys.executable, "-S", "-c", ""]
    assert not subprocess.run(
        command, preexec_fn=is_undisturbed, capture_output=True, check=True
    ).stderr
