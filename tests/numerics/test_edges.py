"""An operator that jumps, or whose domain ends, sees the value that the file's arithmetic gives."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import nnweave
from nnweave import compose, ops
from nnweave.passes import simplify
from nnweave_builtin.kernels import evaluate
from tests.onnx.models import ours, parse, single
from tests.support.rewriting import Sketch, kinds, simplified

ADD, SUB, MUL, DIV = ops.Add(), ops.Sub(), ops.Mul(), ops.Div()
FUNCTION_TOLERANCE = 1e-6
"""Elementary functions are good to 8 units in the last place."""


def layer(s, x, *weights):
    return compose.fully_connected(s, x, s.constant([weights], "f"))


def rms(s, x):
    lines = compose.unsqueeze(s, x, [x.rank])
    return compose.reshape_to(s, s(ops.Normalize(1e-12, centre=False), lines), x.shape)


def ramps(s, rng):
    """Ways to write a ramp that ends at exactly 0, each from an input at that end."""
    low, span = float(rng.integers(1, 12)), float(rng.integers(3, 300))
    step = np.float32(1 / span)

    def given(number):
        return s.given(np.full((3, 1), number, np.float32))

    yield s(SUB, 1, s(DIV, s(SUB, given(low + span), low), span))
    yield s(ADD, s(MUL, s(DIV, given(span), span), -low), low)
    yield s(SUB, layer(s, s(DIV, given(span), span), low), low)
    yield s(SUB, layer(s, given(span), step), float(np.float32(span) * step))
    yield s(SUB, 1, s(DIV, layer(s, given(span), low), span * low))
    total = s(ops.ReduceSum((1,)), s.given(np.tile(np.float32([span, 0, 0]), (3, 1))))
    yield s(SUB, s(MUL, total, 1 / 3), float(np.float32(span) * np.float32(1 / 3)))


WAYS = [
    lambda s, x: x,
    lambda s, x: s(ops.Transpose((1, 0)), compose.reshape_to(s, x, (1, 3))),
    lambda s, x: s(ops.Minimum(), s(ops.Maximum(), x, -1), 1),
    lambda s, x: s(ops.Tanh(), x),
    lambda s, x: layer(s, compose.concat(s, [x, x], 1), 0.25, 0.75),
    lambda s, x: s(ops.ReduceMax((0,)), s(ops.Abs(), x)),
]
READERS = {
    "Sqrt": lambda s, x: s(ops.Sqrt(), x),
    "Rsqrt": lambda s, x: s(ops.Rsqrt(), x),
    "Log": lambda s, x: s(ops.Log(), x),
    "Pow": lambda s, x: s(ops.Pow(), x, 0.3),
    "Acos": lambda s, x: s(ops.Acos(), s(ADD, x, 1)),
    "Atanh": lambda s, x: s(ops.Atanh(), s(SUB, 1, x)),
    "Atan2": lambda s, x: s(ops.Atan2(), x, -1),
    "Div": lambda s, x: s(DIV, 1, x),
    "RMS": rms,
    "Equal": lambda s, x: s(ops.Equal(), x, 0),
    "Floor": lambda s, x: s(ops.Floor(), x),
    "Round": lambda s, x: s(ops.Round(), s(ADD, x, 0.5)),
    "Cast": lambda s, x: compose.cast(s, s(ADD, x, 1), np.int32),
}


@pytest.mark.parametrize(("seed", "reader"), list(enumerate(READERS)))
def test_the_end_of_a_ramp_stays_exact(seed, reader):
    s, rng = Sketch(), np.random.default_rng(seed)
    ends = [way(s, ramp) for way in WAYS for ramp in ramps(s, rng)]
    graph = s.finish([s.label(READERS[reader](s, end), f"y{n}") for n, end in enumerate(ends)])
    at_zero = Sketch()
    (expected,) = at_zero.run(READERS[reader](at_zero, at_zero.given(np.float32(0))))
    for found in nnweave.load(nnweave.GraphModel(graph)).run(*s.feed).values():
        assert_allclose(found, expected, rtol=FUNCTION_TOLERANCE)


RAMP = """low = Constant<value_float=3.0>() span = Constant<value_float=252.0>()
    one = Constant<value_float=1.0>() a = Sub(x, low) b = Div(a, span) ramp = Sub(one, b)"""


@pytest.mark.parametrize(
    "body",
    [
        f"""z = If(c) <then_branch = t () => (float[2] ramp) {{ {RAMP} }},
            else_branch = e () => (float[2] same) {{ same = Identity(x) }}> y = Sqrt(z)""",
        f"""{RAMP} y = If(c) <then_branch = t () => (float[2] root) {{ root = Sqrt(ramp) }},
            else_branch = e () => (float[2] same) {{ same = Identity(x) }}>""",
        f"""turns = Constant<value_int=2>() last, y = Loop(turns, c, x, x) <body =
            turn (int64 i, bool go, float[2] old, float[2] unused)
            => (bool on, float[2] ramp, float[2] root)
            {{ on = Identity(go) root = Sqrt(old) {RAMP} }}>""",
    ],
    ids=["after a branch", "inside a branch", "in the next turn"],
)
def test_edges_are_seen_across_subgraphs(run, body):
    model = parse(f"g (float[2] x, bool c) => (float[2] y) {{ {body} }}")
    assert_array_equal(run(model, {"x": np.float32([3, 255]), "c": np.array(True)})[0], [1, 0])


def test_merges_stay_where_a_trained_layer_comes_between():
    def network(s):
        x = s(DIV, s(SUB, s.floats(5, 40), 3), 7)
        x = s(MUL, compose.fully_connected(s, x, s.weights(40, 40)), s.weights(40))
        y = compose.fully_connected(s, s(ops.Clip(low=0), x), s.weights(2, 40))
        return s(ops.Less(), y, 100)

    assert kinds(simplified(network)) == "FullyConnected Clip FullyConnected Less"


def test_a_bias_is_folded_ahead_of_a_variance():
    s = Sketch()
    x = s(ADD, compose.fully_connected(s, s.floats(5, 8), s.weights(8, 8)), s.weights(8))
    graph = s.finish([s(ops.Sqrt(), s(ops.ReduceMean((0,)), s(MUL, x, x)))])
    simplify(graph, evaluate)
    assert kinds(graph) == "FullyConnected Mul ReduceMean Sqrt"


def test_a_power_that_float32_holds_is_exact():
    """So that `int(10 ** 2)` is not 99."""
    roots, exponents = np.meshgrid(np.arange(-60.0, 60), np.arange(1.0, 16))
    bases = np.concatenate([roots, roots**2], axis=None)
    exponents = np.concatenate([exponents, exponents / 2], axis=None)
    exact = bases**exponents
    (found,) = ours(*single("Pow", np.float32(bases), np.float32(exponents)), backends=["cpu"])
    is_held = exact == np.float32(exact)
    assert_array_equal(found[is_held], exact[is_held])
