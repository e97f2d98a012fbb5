"""Attention as exporters spell it out becomes one kernel, and means what its operators do."""

from functools import partial

import numpy as np
import pytest

import nnweave
from nnweave import compose, ops
from nnweave.compiler import ARENA, launches
from nnweave.ir import Bindings, TensorType, float32
from nnweave.testing import Rig, assert_same, interpret
from nnweave.testing.draft import Draft
from nnweave_builtin.kernels import evaluate
from nnweave_cpu.lowering.compiler import compile_graph
from tests.onnx.models import MICROSOFT, TOLERANCE, noise, ours, parse, peer, single
from tests.support.kernel_cases import M, N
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
    "keys before queries": """t = Transpose<perm = [0, 1, 3, 2]>(q)  product = MatMul(keys, t)
    seen = And(causal, real)  bias = Where(seen, zero, lowest)
    down = Transpose<perm = [0, 1, 3, 2]>(bias)  scores = Add(product, down)
    weights = Softmax<axis = 2>(scores)  rows = Transpose<perm = [0, 1, 3, 2]>(values)
    sums = MatMul(rows, weights)  y = Transpose<perm = [0, 1, 3, 2]>(sums)""",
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
def test_a_spelling_is_one_kernel_and_copies_nothing(name):
    program, _ = compile_graph(graph_of(model_of(SPELLINGS[name])), HOST.target, evaluate)
    steps, sizes = list(launches(program.steps)), Bindings({"b": 1, "n": 8192})
    assert [step.name for step in steps if "map" not in step.name] == ["attention"]
    held = {buffer for step in steps for buffer in step.buffers if buffer.region == ARENA}
    result = 4 * 8192 * 8 * 4 if name == "keys before queries" else 0  # which is transposed
    assert sum(sizes(buffer.nbytes) for buffer in held) - result < 2 * 8192 * 8 * 4, "keys copied"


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


def test_scores_that_never_exist_do_not_count_against_the_limit():
    feeds = feeds_of(200)
    options = {
        "shapes": {n: x.shape for n, x in feeds.items()},
        "limits": {"tensor_bytes": 1 << 20},
    }
    model = model_of(SPELLINGS["safe softmax"])
    assert_same(ours(model, feeds, backends=["cpu"], **options), peer(model, feeds), TOLERANCE)
    with pytest.raises(nnweave.errors.LimitError, match="tensor_bytes"):
        ours(model, feeds, backends=["builtin"], **options)


@pytest.mark.parametrize("name", NEAR_MISSES)
def test_a_near_miss_stays_as_it_is(name):
    model, feeds = model_of(NEAR_MISSES[name]), feeds_of(19)
    feeds["real"][0] = False
    program, _ = compile_graph(graph_of(model), HOST.target, evaluate)
    assert "attention" not in [step.name for step in launches(program.steps)]
    assert_same(ours(model, feeds, backends=["cpu"]), peer(model, feeds), TOLERANCE)


@pytest.mark.parametrize(("first", "second"), [((6,), (3, 2)), ((2, 3), (6, 1)), ((1, 1), ())])
def test_the_second_product_may_group_the_heads_otherwise(first, second):
    d = Draft(evaluate, "regrouped", "varied")
    shapes = (*first, 3, 4), (*first[:-1], 1, 4, 16), (*second[:-1], *[1][: len(second)], 16, 5)
    query, key, value = (d.input(TensorType(float32, shape), special=False) for shape in shapes)
    weights = d.b.add(ops.Softmax(query.rank - 1), d.b.add(ops.MatMul(), query, key))
    weights = compose.reshape_to(d.b, weights, (*second, 3, 16))
    assert Rig("cpu").check(d.finish([d.b.add(ops.MatMul(), weights, value)])) is None


def fused_operators():
    rng = np.random.default_rng(1)
    q, k, v = (noise(rng, 2, 40, 16 * heads) for heads in (4, 2, 2))
    past, cache = noise(rng, 2, 2, 300, 16), noise(rng, 2, 2, 600, 16)
    heads, square = {"q_num_heads": 4, "kv_num_heads": 2}, noise(rng, 40, 340)
    standard = partial(single, "Attention", q, k, v, opset=23, outputs=3, **heads)
    yield standard(square > -1, past, -past, is_causal=1)
    yield standard(square, past, -past, softcap=2.0)
    for causal in 0, 1:
        operands = noise(rng, 2, 4, 3, 16), cache, -cache, None, None, None, np.int64([530, 7])
        yield single("Attention", *operands, opset=24, is_causal=causal)
    padding = np.int32([40, 25])
    yield single("MultiHeadAttention", k, k, v, None, padding, domain=MICROSOFT, num_heads=2)
    step = q[:, :1], k[:, :1], v[:, :1], cache, -cache, np.int32([16, 599]), np.array(600, np.int32)
    for window in -1, 100:
        options = {"num_heads": 4, "kv_num_heads": 2, "local_window_size": window}
        yield single("GroupQueryAttention", *step, domain=MICROSOFT, outputs=3, **options)


@pytest.mark.parametrize("case", list(fused_operators()), ids=lambda x: x[0].graph.node[0].op_type)
def test_a_fused_operator_reaches_the_kernel(case):
    model, feeds = case
    session = nnweave.load(model.SerializeToString(), backends=["cpu"], strict=True)
    assert_same(list(session.run(feeds).values())[:1], peer(model, feeds)[:1], TOLERANCE)
    assert "Attention" in session.explain().operators[0].kinds


class Spelling:
    """Seeded attention of any rank, whose masks are computed through views."""

    def __init__(self, seed):
        self.d = d = Draft(evaluate, f"spelling {seed}", "varied" if seed % 3 else "symbolic")
        self.b, is_free = d.b, d.flavour == "symbolic"
        leading = [d.pick(1, 2, 4) for _ in range(d.pick(0, 1, 2, 2, 3))]
        queries, keys = (N, M) if is_free else (d.pick(1, 3, 20), d.pick(16, 37, 140))
        repeats = leading and d.flag()
        query = self.floats((*(d.pick(n, n, 1) for n in leading), queries, 5))
        key, value = (self.heads(leading, (keys, width), repeats) for width in (5, 3))
        if d.flag():
            scores = self.b.add(ops.MatMul(), query, self.turned(key))
        else:
            scores = self.turned(self.b.add(ops.MatMul(), key, self.turned(query)))
        for _ in range(d.pick(0, 1, 2, 4)):
            scores = d.pick(self.scaled, self.biased, self.filled, self.regrouped)(scores)
        weights = self.b.add(ops.Softmax(scores.rank - 1, d.pick(1.0, 0.7)), scores)
        shape = np.broadcast_shapes(query.shape[:-2], key.shape[:-2])
        weights = compose.reshape_to(self.b, weights, (*shape, queries, keys))
        self.sample = d.finish([self.b.add(ops.MatMul(), weights, value)])

    def floats(self, shape):
        return self.d.input(TensorType(float32, tuple(shape)), special=False)

    def turned(self, x):
        return compose.move_axis(self.b, x, -1, -2)

    def heads(self, leading, matrix, repeats):
        if not repeats:
            return self.floats((*(self.d.pick(n, n, 1) for n in leading), *matrix))
        few = self.floats((*leading[:-1], -(-leading[-1] // 2), 1, *matrix))
        many = compose.expand(self.b, few, (min(leading[-1], 2), *matrix))
        return compose.reshape_to(self.b, many, (*leading, *matrix))

    def mask(self, shape, depth=3):
        """Floats that broadcast to `shape`."""
        b, pick = self.b, self.d.pick
        match pick("add", "add", "turn", "slice", "unit", "spread") if depth else "input":
            case "add":
                return b.add(ops.Sub(), *(self.mask(shape, pick(0, depth - 1)) for _ in range(2)))
            case "turn":
                x = self.mask((*shape[:-2], shape[-1], shape[-2]), depth - 1)
                return self.turned(compose.with_rank(b, x, len(shape)))
            case "slice":
                x = compose.expand(
                    b, self.mask((*shape[:-1], shape[-1] + 2), depth - 1), (shape[-1] + 2,)
                )
                return compose.flip(b, compose.narrow(b, x, -1, 1, shape[-1]), [-1])
            case "unit":
                return compose.with_rank(b, self.mask(shape[-2:], depth - 1), len(shape))
            case "spread":
                return compose.expand(b, self.mask(shape, depth - 1), shape)
        return self.floats(pick(n, 1) for n in shape[pick(0, len(shape) - 1) :])

    def scaled(self, scores):
        return compose.apply(self.b, ops.Mul(), scores, self.d.pick(0.5, -0.5))

    def biased(self, scores):
        return self.b.add(ops.Add(), self.mask(scores.shape), scores)

    def filled(self, scores):
        x = self.floats((scores.shape[-2], 1))
        hides = self.b.add(ops.Less(), x, self.floats(scores.shape[-1:]))
        return compose.apply(self.b, ops.Where(), hides, self.d.pick(-np.inf, -1e9), scores)

    def regrouped(self, scores):
        count = int(np.prod(scores.shape[:-2]))
        leading = self.d.pick(
            (count,), (1, count), (2, count // 2) if count % 2 == 0 else (count, 1)
        )
        return compose.reshape_to(self.b, scores, (*leading, *scores.shape[-2:]))


@pytest.mark.parametrize(
    "first", [0, *(pytest.param(n, marks=pytest.mark.slow) for n in range(30, 600, 30))]
)
def test_seeded_spellings(first, imitate):
    imitate(first // 30)
    rig, fused = Rig("cpu"), 0
    for seed in range(first, first + 30):
        sample = Spelling(seed).sample
        program, _ = compile_graph(sample.graph.copy(), HOST.target, evaluate)
        fused += any(step.name == "attention" for step in launches(program.steps))
        assert rig.check(sample) is None
    assert fused > 15
