"""The generated elementary functions against float64, over the whole range of float32."""

import math

import numpy as np
import pytest

import nnweave
from nnweave import ops
from nnweave.ir import Builder, TensorType
from nnweave_builtin.kernels import evaluate

ULPS = 8
"""A fit of 2e-8 and a few float32 roundings, each of up to 6e-8."""
TINY = float(np.finfo(np.float32).tiny)


def run_all(op, *arrays):
    b = Builder(evaluate)
    inputs = [b.input(TensorType(a.dtype, a.shape), f"x{n}") for n, a in enumerate(arrays)]
    model = nnweave.GraphModel(b.finish(b.add_all(op, *inputs)))
    return list(nnweave.load(model, backends=["cpu"], strict=True).run(*arrays).values())


def run(op, *arrays):
    return run_all(op, *arrays)[0]


def numbers():
    rng = np.random.default_rng(0)
    near_one = 1 + np.arange(-40, 40) * 2.0**-24
    spread = np.geomspace(1e-44, 3.4e38, 4000), rng.uniform(0, 110, 8000), rng.uniform(0, 2, 8000)
    sizes = np.concatenate([*spread, near_one, np.arange(200) * math.pi / 2])
    return np.concatenate([sizes, -sizes, [0, math.inf, -math.inf, math.nan]]).astype(np.float32)


@pytest.mark.parametrize(
    ("op", "exact", "floor"),
    [
        (ops.Exp(), np.exp, TINY),
        (ops.Log(), np.log, 0),
        (ops.Tanh(), np.tanh, TINY),
        (ops.Erf(), np.vectorize(math.erf), TINY),
        (ops.Sigmoid(), lambda x: 1 / (1 + np.exp(-x)), TINY),
        (ops.Softplus(), lambda x: np.logaddexp(x, 0), 2 * TINY),
        (ops.Elu(), lambda x: np.where(x < 0, np.expm1(x), x), TINY),
        (ops.Tan(), np.tan, 0),
        (ops.Asin(), np.arcsin, 0),
        (ops.Acos(), np.arccos, 0),
        (ops.Atan(), np.arctan, 0),
        (ops.Sinh(), np.sinh, 0),
        (ops.Cosh(), np.cosh, 0),
        (ops.Asinh(), np.arcsinh, 0),
        (ops.Acosh(), np.arccosh, 0),
        (ops.Atanh(), np.arctanh, 0),
        # Near a zero of a sine, only the absolute error can be small.
        (ops.Sin(), np.sin, 1e-7),
        (ops.Cos(), np.cos, 1e-7),
    ],
    ids=lambda value: getattr(value, "kind", ""),
)
def test_function(op, exact, floor):
    x = numbers()
    with np.errstate(all="ignore"):
        expected = exact(x.astype(np.float64)).astype(np.float32)
    np.testing.assert_allclose(run(op, x), expected, rtol=ULPS * 2.0**-24, atol=floor)


@pytest.mark.parametrize(
    "op",
    [ops.Sin(), ops.Tan(), ops.Asin(), ops.Atan(), ops.Sinh(), ops.Asinh(), ops.Atanh()],
    ids=str,
)
def test_an_odd_function_keeps_the_sign_of_zero(op):
    assert list(np.signbit(run(op, np.array([0.0, -0.0], np.float32)))) == [False, True]


@pytest.mark.parametrize(
    ("op", "exact", "ulps"),
    [(ops.Atan2(), np.arctan2, ULPS), (ops.Rem(), np.fmod, 0), (ops.FloorMod(), np.mod, 0)],
    ids=lambda value: getattr(value, "kind", ""),
)
def test_function_of_two(op, exact, ulps):
    special = np.array([0, -0.0, 1, -1, 3, 1e-45, 3.4e38, math.inf, -math.inf, math.nan], "f")
    a, b = np.concatenate([special, numbers()[::67]])[:, None], np.append(special, numbers()[::89])
    with np.errstate(all="ignore"):
        expected = exact(a.astype(np.float64), b).astype(np.float32)
    found = run(op, a, b)
    np.testing.assert_allclose(found, expected, rtol=ulps * 2.0**-24, atol=ulps and TINY)
    assert np.all((np.signbit(found) == np.signbit(expected)) | np.isnan(expected))


def test_power():
    special = [0, -0.0, 1, -1, 2, -2, 3, -3, 0.5, -0.5, math.inf, -math.inf, math.nan]
    a = np.concatenate([special, np.geomspace(1e-6, 1e6, 101)]).astype(np.float32)[:, None]
    b = np.concatenate([special, np.linspace(-6, 6, 97)]).astype(np.float32)
    with np.errstate(all="ignore"):
        expected = np.power(a.astype(np.float64), b).astype(np.float32)
    np.testing.assert_allclose(run(ops.Pow(), a, b), expected, rtol=ULPS * 2.0**-24, atol=TINY)


@pytest.mark.parametrize("shape", [(300_000, 16), (4_000_000,)])
def test_a_long_sum_does_not_drift(shape):
    found = run(ops.ReduceMean((0,)), np.full(shape, 0.1, np.float32))
    np.testing.assert_allclose(found, 0.1, rtol=ULPS * 2.0**-24)
