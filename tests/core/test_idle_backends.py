"""A backend that is installed, but computes nothing of a model, costs that model nothing."""

import contextlib
import sys

import numpy as np
import pytest

import nnweave
from nnweave import ops
from nnweave.backend import IProfilingContext, IRuntimeContext
from nnweave.errors import BackendUnavailable
from tests.core.fuzz import DIGITS, IMAGES
from tests.core.test_shapes import negate, ones
from tests.support.mocks import Mock, Model, load

PLUGIN = """
import nnweave
backends = []
nnweave_backends = nnweave.hookimpl(lambda: backends)
"""


class Npu(Mock):
    """It gives no `cache_key`, as the scaffolded backend gives none."""

    is_plugged_in = True

    def create_runtime_context(self, options):
        self.log.append("open")
        if not self.is_plugged_in:
            raise BackendUnavailable("no device answers")
        return super().create_runtime_context(options)


class CachingNpu(Npu):
    def cache_key(self, context):
        return "firmware"


@pytest.fixture
def installed(tmp_path, monkeypatch):
    """Loads the model with a backend installed, and says whether that compiled anything."""

    def load_with(backend, **options):
        def progress(description):
            compilations.append(description)
            return contextlib.nullcontext()

        plugin.backends[:], compilations = [backend], []
        backend.log.clear()
        session = nnweave.load(DIGITS, cache_dir=tmp_path / "cache", progress=progress, **options)
        assert session.run(IMAGES[:1])["digit"].argmax() == expected
        return session, bool(compilations)

    expected = nnweave.load(DIGITS).run(IMAGES[:1])["digit"].argmax()
    (tmp_path / "idle_npu.py").write_text(PLUGIN)
    (metadata := tmp_path / "idle_npu-1.dist-info").mkdir()
    (metadata / "METADATA").write_text("Name: idle-npu\nVersion: 1")
    (metadata / "entry_points.txt").write_text("[nnweave.plugins]\nnpu = idle_npu")
    monkeypatch.syspath_prepend(tmp_path)
    plugin = __import__("idle_npu")
    yield load_with
    del sys.modules["idle_npu"]


def preferred(accepts):
    backend = Npu("npu", accepts)
    backend.priority = 1000
    return backend


def test_a_backend_that_is_offered_nothing_is_never_opened(installed):
    backend = Npu("npu")
    for is_cold in (True, False):
        session, compiled = installed(backend)
        assert (compiled, backend.log) == (is_cold, [])
    assert session.backends == ("cpu", "npu", "builtin")


def test_a_backend_that_declines_everything_is_not_opened_by_a_warm_load(installed):
    backend = preferred(ops.Sin)
    assert installed(backend)[1] and "open" in backend.log
    session, compiled = installed(backend)
    assert (compiled, backend.log) == (False, [])
    assert any("npu" in operator.declined for operator in session.explain().operators)


def test_a_backend_that_computes_without_a_key_is_not_cached(installed):
    backend = preferred(ops.Softmax)
    for _ in range(2):
        session, compiled = installed(backend)
        assert compiled and session.explain().counts["npu"] == 1


def test_a_device_that_is_plugged_in_later_is_used(installed):
    backend = preferred(ops.Softmax)
    backend.is_plugged_in = False
    for is_cold in (True, False):
        session, compiled = installed(backend)
        assert (compiled, session.backends) == (is_cold, ("cpu", "builtin"))
        assert "no device answers" in str(session.explain())
    backend.is_plugged_in = True
    assert installed(backend)[0].explain().counts["npu"] == 1


def test_a_named_backend_is_opened_and_its_key_counts_though_it_computes_nothing(installed):
    backend, options = preferred(ops.Sin), {"backends": ["npu", "cpu"]}
    assert [installed(backend, **options)[1] for _ in range(2)] == [True, False]
    assert "open" in backend.log
    backend.cache_key = lambda context: "new firmware"
    assert installed(backend, **options)[1]


def test_a_backend_that_a_later_shape_needs_hears_the_whole_life_of_the_session():
    def model(b, x):
        return negate(b, x) if x.type.is_static else b.add(ops.Abs(), x)

    class Profiling(IProfilingContext):
        def enable(self, enabled):
            late.log.append(f"profiling {enabled}")

    late = Npu("late")
    late.create_profiling_context = lambda context: Profiling()
    with load(Model(model, x=(1,)), Mock("first", ops.Neg), late, observers=["tracing"]) as session:
        assert late.log == []
        assert np.array_equal(session.run(ones(2))["y0"], ones(2))
    assert late.log == [
        *("open", "before_load", "after_load", "profiling True", "bind"),
        *("profiling False", "before_unload", "after_unload", "close"),
    ]


def test_a_model_cached_while_two_devices_were_gone_does_not_serve_when_only_one_is(
    installed, monkeypatch
):
    def refuse(self, options):
        raise BackendUnavailable("code may not run")

    backend = preferred(ops.Softmax)
    backend.is_plugged_in = False
    with monkeypatch.context() as patch:
        patch.setattr(type(nnweave.Runtime().backends["cpu"]), "create_runtime_context", refuse)
        assert set(installed(backend)[0].explain().counts) == {"builtin"}
    backend = CachingNpu("npu", before=id)
    backend.priority = 1000
    assert set(installed(backend)[0].explain().counts) == {"npu"}
    assert not installed(backend)[1]
    backend.is_plugged_in = False
    assert set(installed(backend)[0].explain().counts) == {"cpu"}


def test_a_backend_whose_late_opening_is_interrupted_still_hears_after_load():
    def model(b, x):
        return negate(b, x) if x.type.is_static else b.add(ops.Abs(), x)

    class Device(IRuntimeContext):
        def after_load(self, model):
            late.log.append("after_load")
            if len(late.log) == 1:
                raise KeyboardInterrupt

    late = Npu("late")
    late.create_runtime_context = lambda options: Device()
    session = load(Model(model, x=(1,)), Mock("first", ops.Neg), late)
    with pytest.raises(KeyboardInterrupt):
        session.run(ones(2))
    assert np.array_equal(session.run(ones(2))["y0"], ones(2))
    assert late.log == ["after_load", "after_load", "bind"]
