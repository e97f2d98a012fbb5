"""Devices that can do less than the one at hand."""

from dataclasses import replace
from itertools import product

import numpy as np
import pytest

import nnweave
from nnweave import compose, ops
from nnweave.compiler.dsl import Register, numeric
from nnweave.ir import TensorType, float32, float64, int32
from nnweave.testing.comparison import FLOAT_TOLERANCE, assert_same
from nnweave_opencl.families import CPU, FAMILIES, Tile
from tests.opencl.models import RNG, W, X, assert_multiplies, dense, load, model

pytestmark = pytest.mark.usefixtures("driver")


def test_rounding_is_asked_for(builds, limit):
    """PoCL divides exactly either way, so no result would show the lack."""
    limit(divides_exactly=True)
    load(dense(), cache=False)
    assert "-cl-fp32-correctly-rounded-divide-sqrt" in builds[0].options
    assert builds[0].source.startswith("#pragma OPENCL FP_CONTRACT OFF")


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


def test_a_kernel_past_its_limits_gets_fewer_threads(builds, monkeypatch):
    def oversized(code, device, program):
        return [symbol for symbol, kernel in code.interfaces.items() if kernel.threads > 4]

    monkeypatch.setitem(FAMILIES, "cpu", replace(CPU, tiles=(Tile(1, 1, 1, 8, 1, 0),)))
    monkeypatch.setattr("nnweave_opencl.runtime.programs.Code.oversized", oversized)
    assert_multiplies(load(dense(), {"family": "cpu"}, cache=False, strict=True))
    assert [kernel.threads for code in builds for kernel in code.interfaces.values()] == [8, 8, 1]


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


def test_working_memory_past_the_largest_buffer_is_refused(monkeypatch):
    def build(b, x):
        sums = [b.add(ops.CumSum(axis), x) for axis in (0, 1)]
        return b.add(ops.Add(), *sums)

    device = load(dense()).run(X, on_device=True)["y"].device
    monkeypatch.setattr(device, "max_buffer_bytes", 2 * X.nbytes - 1)
    session = load(model(build, TensorType(float32, X.shape)), cache=False)
    assert "needs a buffer of" in session.explain().operators[0].declined["opencl"]
    assert_same(session.run(X).values(), [X.cumsum(0) + X.cumsum(1)], FLOAT_TOLERANCE)
