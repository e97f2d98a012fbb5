"""The backend as a user meets it. The models are tiny, and the same, as drivers compile slowly."""

import os
import subprocess
import sys
from dataclasses import replace
from itertools import product
from types import SimpleNamespace

import numpy as np
import pytest

import nnweave
from nnweave import compose, ops
from nnweave.compiler.dsl import Register, numeric
from nnweave.errors import BackendUnavailable
from nnweave.ir import Builder, TensorType, float32, float64, int32, symbol
from nnweave.testing.comparison import FLOAT_TOLERANCE, assert_same
from nnweave_builtin.observers import Tracer
from nnweave_opencl.families import CPU, FAMILIES, Tile
from tests.support.corpus import REPOSITORY

DIGITS = str(REPOSITORY / "examples/digits/digits.tflite")
RNG = np.random.default_rng(0)
W, X = (RNG.standard_normal(shape, np.float32) for shape in ((8, 12), (6, 12)))

needs_driver = pytest.mark.usefixtures("driver")


def model(build, type_):
    b = Builder(nnweave.Runtime().evaluate)
    y = build(b, b.input(type_, "x"))
    b.label(y, "y")
    return nnweave.GraphModel(b.finish([y]))


def dense(rows=6):
    def build(b, x):
        return compose.fully_connected(b, x, b.constant(W))

    return model(build, TensorType(float32, (rows, 12)))


def load(source, options=None, **more):
    return nnweave.Runtime().load(
        source, backends=["opencl"], backend_options={"opencl": options or {}}, **more
    )


def assert_multiplies(session, x=X):
    assert_same(session.run(x).values(), [x @ W.T], FLOAT_TOLERANCE)


def python(program, **variables):
    environment = os.environ | variables
    return subprocess.check_output([sys.executable, "-c", program], env=environment, text=True)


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
def test_rounding_is_asked_for(builds, limit):
    """PoCL divides exactly either way, so no result would show the lack."""
    limit(divides_exactly=True)
    load(dense(), cache=False)
    assert "-cl-fp32-correctly-rounded-divide-sqrt" in builds[0].options
    assert builds[0].source.startswith("#pragma OPENCL FP_CONTRACT OFF")


@needs_driver
@pytest.mark.parametrize("ulps", [-4, 3])
def test_inexact_division_is_corrected(limit, monkeypatch, ulps):
    """OpenCL allows an error of 2.5 units, with which `floor(6 / 3)` could be 1."""

    def spoiled(a, b, divide=Register.__truediv__):
        exact = divide(a, b)
        is_ordinary = (numeric.absolute(exact) > 1e-37) & (numeric.absolute(exact) < 1e38)
        return a.k.select(is_ordinary, (exact.view(int32) + ulps).view(float32), exact)

    limit(divides_exactly=False)
    monkeypatch.setattr(Register, "__truediv__", spoiled)
    edges = np.float32([0, -0.0, 1, -3, 6, 1 - 2**-24, 1 + 2**-23, 2e-38, 3e38, np.inf, np.nan])
    spread = RNG.choice([-1, 1], (50_000, 2)) * 2 ** RNG.uniform(-126, 127, (50_000, 2))
    pairs = np.float32([*product(edges, edges), *spread])

    def build(b, x):
        return b.add(ops.Div(), *(compose.take(b, x, 1, column) for column in (0, 1)))

    session = load(model(build, TensorType(float32, pairs.shape)), cache=False, strict=True)
    with np.errstate(all="ignore"):
        expected = pairs[:, 0] / pairs[:, 1]
    size = np.abs(expected)
    is_extreme = ((size > 0) & (size < 3e-38)) | ((size > 1.7e38) & (size < np.inf))
    np.testing.assert_array_equal(session.run(pairs)["y"][~is_extreme], expected[~is_extreme])


@needs_driver
def test_a_device_without_float64_gets_none(builds, limit):
    def build(b, x):
        deviation = b.add(ops.Sub(), x, b.add(ops.ReduceMean((1,)), x))
        return b.add(ops.Add(), b.add(ops.Pow(), b.add(ops.Cos(), x), x), deviation)

    limit(has_float64=False)
    x = np.float32([[0.1] * 7, np.linspace(-1, 1, 7)])
    source = model(build, TensorType(float32, x.shape))
    found = load(source, cache=False, strict=True).run(x).values()
    assert_same(found, [np.cos(x) ** x + x - x.mean(1, keepdims=True)], FLOAT_TOLERANCE)
    assert "double" not in builds[0].source
    session = load(model(lambda b, x: b.add(ops.Neg(), x), TensorType(float64, (4,))))
    assert "no float64" in session.explain().operators[0].declined["opencl"]


@needs_driver
def test_a_kernel_past_its_limits_gets_fewer_threads(builds, monkeypatch):
    def oversized(code, device, program):
        return [symbol for symbol, kernel in code.interfaces.items() if kernel.threads > 4]

    monkeypatch.setitem(FAMILIES, "cpu", replace(CPU, tiles=(Tile(1, 1, 1, 8, 1, 0),)))
    monkeypatch.setattr("nnweave_opencl.runtime.programs.Code.oversized", oversized)
    assert_multiplies(load(dense(), {"family": "cpu"}, cache=False, strict=True))
    assert [kernel.threads for code in builds for kernel in code.interfaces.values()] == [8, 8, 1]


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


@needs_driver
def test_a_long_chain_is_cut_to_fit_the_arguments_of_a_kernel(builds, limit):
    def build(b, x):
        for row in W:
            x = b.add(ops.Maximum(), b.add(ops.Neg(), x), b.constant(row))
        return x

    limit(argument_bytes=128)
    source = model(build, TensorType(float32, X.shape))
    expected = nnweave.load(source, backends=["builtin"]).run(X).values()
    assert_same(load(source, cache=False, strict=True).run(X).values(), expected, 0)
    (code,) = builds
    assert "restrict m3" in code.source and "restrict m5" not in code.source  # 24 bytes each


@needs_driver
def test_working_memory_past_the_largest_buffer_is_refused(monkeypatch):
    def build(b, x):
        sums = [b.add(ops.CumSum(axis), x) for axis in (0, 1)]
        return b.add(ops.Add(), *sums)

    device = load(dense()).run(X, on_device=True)["y"].device
    monkeypatch.setattr(device, "max_buffer_bytes", 2 * X.nbytes - 1)
    session = load(model(build, TensorType(float32, X.shape)), cache=False)
    assert "needs a buffer of" in session.explain().operators[0].declined["opencl"]
    assert_same(session.run(X).values(), [X.cumsum(0) + X.cumsum(1)], FLOAT_TOLERANCE)


@needs_driver
def test_a_timeout_ends_a_long_loop_and_the_session_goes_on():
    def build(b, x):
        def step(s, carried, rows):
            return [s.add(ops.Add(), *carried, *rows)], []

        (total,), _ = compose.scan(b, step, [compose.take(b, x, 0, 0)], [x])
        return total

    session = load(model(build, TensorType(float32, (symbol("steps"), 1))), strict=True)
    assert session.run(np.ones((3000, 1), float32))["y"] == 3001
    with pytest.raises(nnweave.Error, match="time"):
        session.run(np.ones((20_000_000, 1), float32), timeout=0.2)
    assert session.run(np.ones((5, 1), float32))["y"] == 6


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
