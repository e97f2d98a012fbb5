"""The backend as a user meets it."""

import linecache
import os
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest

import nnweave
from nnweave import compose, ops
from nnweave.errors import BackendUnavailable
from nnweave.ir import TensorType, float32, int32, symbol
from nnweave_builtin.observers import Tracer
from tests.opencl.models import RNG, assert_multiplies, dense, load, model
from tests.support.corpus import REPOSITORY

DIGITS = str(REPOSITORY / "examples/digits/digits.tflite")
TABLE = np.float32([0, 1, 4])

needs_driver = pytest.mark.usefixtures("driver")


def python(program, **variables):
    environment = os.environ | variables
    return subprocess.check_output([sys.executable, "-c", program], env=environment, text=True)


def test_a_load_that_does_not_name_it_imports_only_its_entry_point():
    program = f"""
import sys, nnweave
nnweave.load({DIGITS!r}).explain()
print(*sorted(name for name in sys.modules if "opencl" in name))
"""
    assert set(python(program).split()) <= {"nnweave_opencl", "nnweave_opencl.plugin"}


@pytest.mark.skipif(sys.platform != "linux", reason="only there does a variable hide the drivers")
def test_without_a_driver_it_says_how_to_get_one(tmp_path):
    program = f"""
import nnweave
try:
    nnweave.load({DIGITS!r}, backends=["opencl"])
except nnweave.Error as error:
    print(error)
"""
    assert "pocl-opencl-icd" in python(program, OCL_ICD_VENDORS=str(tmp_path))


@needs_driver
def test_pyopencl_needs_no_cache_folder():
    program = """
import sys
from tests.opencl.models import assert_multiplies, dense, load
assert_multiplies(load(dense(), strict=True))
print(hasattr(sys.modules["pyopencl.invoker"], "invoker_cache"))
"""
    assert python(program, PYTHONPATH=str(REPOSITORY)).strip() == "False"


@needs_driver
def test_a_device_is_chosen_by_number_or_name():
    backends = (backend for plugin in nnweave.Runtime().status() for backend in plugin.backends)
    first, *_ = next(backend.devices for backend in backends if backend.id == "opencl")
    assert first.startswith("0: ") and first.endswith("(chosen)")
    for device in (0, "0", first[3:9].upper()):
        assert_multiplies(load(dense(), {"device": device}))
    for device in (99, "no such card"):
        with pytest.raises(BackendUnavailable, match="no OpenCL device matches"):
            load(dense(), {"device": device})


@needs_driver
def test_a_broken_driver_hides_no_other(monkeypatch):
    import pyopencl as cl

    def fail():
        raise cl.RuntimeError("clGetDeviceIDs failed")

    platforms = [SimpleNamespace(get_devices=fail), *cl.get_platforms()]
    monkeypatch.setattr(cl, "get_platforms", lambda: platforms)
    assert_multiplies(load(dense()))


@needs_driver
def test_a_run_is_one_upload_its_kernels_and_one_download_on_the_devices_lane():
    tracer = Tracer()
    assert_multiplies(load(dense(), observers=[tracer]))
    run, *spans = tracer.spans()
    assert [span.category for span in spans] == ["transfer", "job", "step", "transfer"]
    assert len({span.lane for span in spans} - {run.lane}) == 1
    assert spans[2].name == "product"
    assert run.start_ns <= spans[2].start_ns <= run.start_ns + run.duration_ns


@needs_driver
def test_new_shapes_compile_nothing(builds):
    session = load(dense(symbol("rows")), cache=False)
    for rows in (1, 6, 200, 6, 1):
        assert_multiplies(session, RNG.standard_normal((rows, 12), np.float32))
    assert len(builds) == 1


@needs_driver
def test_tuning_stores_the_fastest_tile_for_later_loads(builds, monkeypatch, tmp_path):
    from nnweave_opencl.lowering.tuning import Tuner

    def symbols():
        assert_multiplies(load(dense(), {"family": "cpu"}, cache_dir=tmp_path))
        return set(builds.pop().interfaces)

    def last_wins(tuner, kernel, tiles, target, measure=Tuner.measure):
        times = measure(tuner, kernel, tiles, target)
        assert list(times) == list(tiles) and min(times.values()) > 0
        return times | {tiles[-1]: 0}

    monkeypatch.setattr("nnweave_opencl.runtime.programs.has_src_build_cache", lambda _: True)
    monkeypatch.setattr(Tuner, "measure", last_wins)
    untuned = symbols()
    assert_multiplies(load(dense(), {"family": "cpu", "tune": True}, cache_dir=tmp_path))
    tuned = set(builds.pop().interfaces)
    assert symbols() == tuned != untuned


@needs_driver
def test_binaries_are_cached(builds, monkeypatch, tmp_path):
    monkeypatch.setattr("nnweave_opencl.runtime.programs.has_src_build_cache", lambda _: False)
    for _ in range(2):
        assert_multiplies(load(dense(), cache_dir=tmp_path))
    assert len(builds) == 1


def long_loop():
    """Sums the entries of `TABLE` that its input names, one in each turn."""

    def build(b, x):
        def step(s, carried, rows):
            entry = s.add(ops.Gather(0), s.constant(TABLE), *rows)
            return [s.add(ops.Add(), *carried, entry)], []

        (total,), _ = compose.scan(b, step, [b.constant([0], float32)], [x])
        return total

    return load(model(build, TensorType(int32, (symbol("steps"), 1))), strict=True)


@needs_driver
def test_a_timeout_ends_a_long_loop_and_the_session_goes_on():
    session = long_loop()
    assert session.run(np.ones((3000, 1), int32))["y"] == 3000
    with pytest.raises(nnweave.Error, match="time"):
        session.run(np.ones((20_000_000, 1), int32), timeout=0.2)
    assert session.run(np.ones((5, 1), int32))["y"] == 5


@needs_driver
def test_another_run_comes_between_the_batches_of_a_long_loop(monkeypatch):
    """With the same kernels and other sizes. Each run has its own result and its own bad index."""
    from nnweave_opencl.runtime import workload

    session, good, bad = long_loop(), np.int32([[1], [2]] * 10), np.int32([[1], [9], [1]])
    expected, intrusions = TABLE[good].sum(), []

    def intrude():
        if threading.current_thread() is threading.main_thread():
            assert pool.submit(session.run, good[:3]).result(60)["y"] == TABLE[good[:3]].sum()
            intrusions.append(pool.submit(session.run, bad).exception(60))

    monkeypatch.setattr(workload, "BATCH", 4)
    monkeypatch.setattr(workload, "checkpoint", intrude)
    with ThreadPoolExecutor(1) as pool:
        assert session.run(good)["y"] == expected
        with pytest.raises(nnweave.Error, match="out of range"):
            session.run(np.concatenate([bad, good]))
    assert intrusions and all("out of range" in str(error) for error in intrusions)


@needs_driver
def test_fast_precision_rounds_only_the_weights_and_keeps_their_range(builds):
    channels = np.float32([1, 1e-20, 1e20, 0] * 64)[:, None]
    w, x = (RNG.standard_normal(shape, np.float32) for shape in ((256, 256), (1, 256)))
    w, x = w * channels, x * 1e6
    source = model(
        lambda b, x: compose.fully_connected(b, x, b.constant(w)), TensorType(float32, x.shape)
    )
    found = load(source, precision="fast", cache=False, strict=True).run(x)["y"]
    bound = np.abs(x) @ np.abs(w).T * 2**-11  # half a step of float16 in each weight
    assert (np.abs(found - x @ w.T) <= bound).all()
    assert "= from_half(" in builds[0].source


@needs_driver
def test_a_load_leaves_no_generated_source_behind():
    nnweave.load(DIGITS, backends=["opencl"]).run(np.ones((1, 16, 16, 1), np.float32))
    assert not [name for name in linecache.cache if "pyopencl" in name and name.startswith("<")]
