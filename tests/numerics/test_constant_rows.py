"""Equal numbers have no deviation, however a normalisation is spelled."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from tests.onnx.models import Const, parse, single

EPSILON = 1e-12


def constant_rows(size, dtype=np.float32):
    rng = np.random.default_rng(size)
    levels = rng.standard_normal((2, 20, 1)) * 10 ** rng.uniform(-3, 12, (2, 20, 1))
    return np.repeat(levels, size, axis=2).astype(dtype)


@pytest.mark.parametrize("size", [3, 50, 768, 140_001])
def test_operators(run, size):
    x = constant_rows(size)
    ones, zeros = Const(np.ones(20, "f")), Const(np.zeros(20, "f"))
    for model in (
        single("LayerNormalization", x, Const(np.ones(size, "f")), epsilon=EPSILON),
        single("InstanceNormalization", x, ones, zeros, epsilon=EPSILON, symbolic=True),
        single("GroupNormalization", x, ones, zeros, epsilon=EPSILON, num_groups=20),
    ):
        assert_array_equal(run(*model)[0], 0)


def test_float64(run):
    x = constant_rows(77, np.float64)
    assert_array_equal(run(*single("LayerNormalization", x, Const(np.ones(77))))[0], 0)


def test_a_nearly_constant_row_keeps_its_deviations(run):
    x = np.tile(np.float32([254.7 - 2**-10, 254.7, 254.7 + 2**-10]), (2, 256))
    (y,) = run(*single("LayerNormalization", x, Const(np.ones(768, "f")), epsilon=0.0))
    assert_allclose(y, np.tile([-1, 0, 1], (2, 256)) * 1.5**0.5, atol=1e-6)  # a few roundings


SPELLINGS = {
    "deviations": "v = ReduceMean(dd, axes) e = Add(v, tiny) s = Sqrt(e) y = Div(d, s)",
    "epsilon outside": "v = ReduceMean(dd, axes) s = Sqrt(v) e = Add(s, tiny) y = Div(d, e)",
    "variance": "y = ReduceMean(dd, axes)",
    "moments": """xx = Mul(x, x) mm = Mul(m, m) second = ReduceMean(xx, axes)
        v = Sub(second, mm) y = Sqrt(v)""",
    "transposed": """t = Transpose<perm=[0,2,1]>(x) one = Constant<value_floats=[1.0]>()
        y = LayerNormalization<epsilon=0.000000000001, axis=AXIS>(t, one)""",
}


@pytest.mark.parametrize("axis", [1, 2])
@pytest.mark.parametrize("spelling", SPELLINGS)
def test_spelled_out(run, spelling, axis):
    x = np.ascontiguousarray(constant_rows(77).swapaxes(axis, 2))
    if spelling == "transposed" and axis == 2:
        x = np.full_like(x, 254.7)
    model = parse(f"""g (float{list(x.shape)} x) => (y) {{
        axes = Constant<value_ints=[{axis}]>() tiny = Constant<value_float={EPSILON}>()
        m = ReduceMean(x, axes) d = Sub(x, m) dd = Mul(d, d)
        {SPELLINGS[spelling].replace("AXIS", str(3 - axis))} }}""")
    assert_array_equal(run(model, {"x": x})[0], 0)
