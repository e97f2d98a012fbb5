"""Attention as exporters spell it out becomes one kernel, and means what its operators do."""

import numpy as np
import pytest

import nnweave
from nnweave.compiler import ARENA, launches
from nnweave.ir import Bindings
from nnweave.testing import assert_same, interpret
from nnweave_builtin.kernels import evaluate
from nnweave_cpu.lowering.compiler import compile_graph
from tests.onnx.models import TOLERANCE, noise, ours, parse, peer
from tests.support.toolchains import HOST

PROLOGUE = """
attention (float[b, 4, n, 8] q, float[b, 2, n, 8] k, float[b, 2, n, 8] v, bool[b, 1, 1, n] real)
    => (float[b, 4, n, 8] y)
<float scale = {0.6}, float zero = {0}, float lowest = {-3.4028235e38}, float small = {-10000},
 float[1] one = {1}, int64 start = {0}, int64 step = {1}, int64 reach = {70}, int64[1] last = {-1},
 int64[1] third = {2}, int64[5] twice = {1, 1, 2, 1, 1}, int64[1] merged = {-1}>
{
    minus_infinity = Log(zero)
    shape = Shape(q)
    batch_and_heads = Shape<end = 2>(q)
    length = Shape<start = 2, end = 3>(q)
    square = Concat<axis = 0>(length, length)
    count = Squeeze(length)
    key_places = Range(start, count, step)
    query_places = Unsqueeze(key_places, last)
    causal = LessOrEqual(key_places, query_places)
    k5 = Unsqueeze(k, third)  k10 = Expand(k5, twice)  keys = Reshape(k10, shape)
    v5 = Unsqueeze(v, third)  v10 = Expand(v5, twice)  values = Reshape(v10, shape)
    turned = Transpose<perm = [0, 1, 3, 2]>(keys)
"""
PRODUCT = "product = MatMul(q, turned)\n"
END = "\nweights = Softmax(scores)  y = MatMul(weights, values)"
SPELLINGS = {
    "no mask": PRODUCT + "scores = Mul(product, scale)" + END,
    "padding": PRODUCT + "bias = Where(real, zero, small)  scores = Add(product, bias)" + END,
    "eager": PRODUCT
    + """seen = And(causal, real)  bias = Where(seen, zero, lowest)
    scaled = Div(product, scale)  scores = Add(bias, scaled)"""
    + END,
    "safe softmax": """seen = And(causal, real)  bias = Where(seen, zero, minus_infinity)
    left = Mul(q, scale)  right = Mul(turned, scale)  product = MatMul(left, right)
    scores = Add(product, bias)  weights = Softmax(scores)
    is_nan = IsNaN(weights)  safe = Where(is_nan, zero, weights)  y = MatMul(safe, values)""",
    "masked fill": PRODUCT
    + """earlier = Where(causal, product, small)  scores = Where(real, earlier, minus_infinity)"""
    + END,
    "triangle": PRODUCT
    + """full = Expand(minus_infinity, square)  bias = Trilu(full, step)
    scores = Add(product, bias)"""
    + END,
    "sliding window with a cap": PRODUCT
    + """distance = Sub(query_places, key_places)  near = Less(distance, reach)
    seen = And(near, causal)  capped = Tanh(product)
    scores = Where(seen, capped, minus_infinity)"""
    + END,
    "a mask that turns the order": PRODUCT
    + "minus = Neg(one)  factor = Where(causal, one, minus)  scores = Mul(product, factor)"
    + END,
    "merged heads": """flat = Shape<start = 2>(q)  rows = Concat<axis = 0>(merged, flat)
    q3 = Reshape(q, rows)  k3 = Reshape(keys, rows)  v3 = Reshape(values, rows)
    t3 = Transpose<perm = [0, 2, 1]>(k3)  p3 = MatMul(q3, t3)
    four = Concat<axis = 0>(batch_and_heads, square)  product = Reshape(p3, four)
    seen = And(causal, real)  bias = Where(seen, zero, lowest)  scores = Add(product, bias)
    three = Shape(p3)  s3 = Reshape(scores, three)
    weights = Softmax(s3)  y3 = MatMul(weights, v3)  y = Reshape(y3, shape)""",
}
NEAR_MISSES = {
    "softmax over the queries": PRODUCT
    + "weights = Softmax<axis = 2>(product)  y = MatMul(weights, values)",
    "weights used twice": PRODUCT
    + """weights = Softmax(product)  first = MatMul(weights, values)
    second = MatMul(weights, keys)  y = Sub(first, second)""",
    "NaN made into ones": PRODUCT
    + """scores = Where(real, product, minus_infinity)  weights = Softmax(scores)
    is_nan = IsNaN(weights)  safe = Where(is_nan, one, weights)  y = MatMul(safe, values)""",
}


def model_of(body):
    return parse(PROLOGUE + body + "\n}")


def graph_of(model, **options):
    return nnweave.Runtime().import_graph(model.SerializeToString(), **options).graph


def feeds_of(length):
    """The first sample is padded on the left, so that its first queries see no key."""
    rng, real = np.random.default_rng(length), np.ones((2, 1, 1, length), bool)
    real[0, ..., : length // 3] = real[1, ..., length - length // 4 :] = False
    q, k, v = (noise(rng, 2, heads, length, 8) for heads in (4, 2, 2))
    return {"q": q, "k": k, "v": v, "real": real}


@pytest.mark.parametrize("name", SPELLINGS)
def test_a_spelling_takes_no_more_memory_than_its_queries(name):
    program, _ = compile_graph(graph_of(model_of(SPELLINGS[name])), HOST.target, evaluate)
    steps, sizes = list(launches(program.steps)), Bindings({"b": 1, "n": 8192})
    assert [step.name for step in steps if "map" not in step.name] == ["attention"]
    held = {buffer for step in steps for buffer in step.buffers if buffer.region == ARENA}
    assert sum(sizes(buffer.nbytes) for buffer in held) < 8192 * 2 * 8 * 4, "no key is copied"


@pytest.mark.parametrize("name", SPELLINGS)
def test_a_spelling_keeps_its_meaning(name):
    model = model_of(SPELLINGS[name])
    session, graph = nnweave.load(model.SerializeToString()), graph_of(model, simplified=False)
    for length in 1, 19, 300:
        feeds = feeds_of(length)
        (found,), (expected,) = session.run(feeds).values(), peer(model, feeds)
        assert_same([found], [expected], TOLERANCE)
    for special in np.nan, np.inf, 1e30:
        for operand in "qkv":
            spoilt = feeds | {operand: feeds[operand].copy()}
            spoilt[operand][:, 0, 290, 3] = special  # hidden from nearly all queries
            with np.errstate(all="ignore"):
                (expected,) = interpret(graph, list(spoilt.values()), evaluate)
            (found,) = session.run(spoilt).values()
            np.testing.assert_array_equal(np.isfinite(found), np.isfinite(expected))
            assert_same([found[..., 4:]], [expected[..., 4:]], TOLERANCE)


@pytest.mark.parametrize("name", NEAR_MISSES)
def test_a_near_miss_stays_as_it_is(name):
    model, feeds = model_of(NEAR_MISSES[name]), feeds_of(19)
    feeds["real"][0] = False
    program, _ = compile_graph(graph_of(model), HOST.target, evaluate)
    assert "attention" not in [step.name for step in launches(program.steps)]
    assert_same(ours(model, feeds), peer(model, feeds), TOLERANCE)
