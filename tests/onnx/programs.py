"""Small models with branches, loops, functions, sequences and fused operators, for the fuzzer."""

import numpy as np

from tests.onnx.models import MICROSOFT, Const, noise, parse, single

FUNCTION = '<domain: "local", opset_import: ["": 21, "local": 1]>'

TEXTS = [
    """g (float[n, 3] x) => (float[m, 3] y) <float zero = {0}, float[3] w = {1, -2, 3}> {
        total = ReduceSum<keepdims = 0>(x)
        up = Greater(total, zero)
        picked = If(up) <
            then_branch = a () => (float[] twice) { twice = Concat<axis = 0>(x, x) },
            else_branch = b () => (float[] scaled) { scaled = Mul(x, w) }
        >
        y = Softmax(picked)
    }""",
    """g (float[2, 3] x) => (float[m, 3] y, float[t] sums) <int64 n = {3}, float most = {40}> {
        go = Constant<value = bool {1}>()
        y, sums = Loop(n, go, x) <
            body = b (int64 i, bool on, float[p, 3] v) => (bool again, float[q, 3] w, float sum) {
                step = Cast<to = 1>(i)
                shifted = Add(x, step)
                w = Concat<axis = 0>(v, shifted)
                sum = ReduceSum<keepdims = 0>(w)
                again = Less(sum, most)
            }
        >
    }""",
    """g (float[2, 3] x) => (float[2, 3] y) <int64 n = {4}, int64 two = {2}> {
        y = Loop(n, "", x) <body = b (int64 i, bool on, float[2, 3] v) => (bool on, float[] w) {
            rest = Mod(i, two)
            odd = Cast<to = 9>(rest)
            w = If(odd) <
                then_branch = t () => (float[] a) { a = Mul(v, x) },
                else_branch = e () => (float[] s) { s = Tanh(v) }
            >
        }>
    }""",
    """g (float[2, 3] x) => (float[2, 3] y) <int64 n = {4}> {
        y = Loop(n, "", x) <body = b (int64 i, bool on, float[2, 3] v) => (bool on, float[] w) {
            w = Tanh(v)
        }>
    }""",
    """g (float[2, t] x) => (float[2] last, float[2, t] y)
    <float[2] start = {1, 2}, float[2, 2] w = {0.5, -1, 0, 0.25}> {
        last, y = Scan(start, x) <
            num_scan_inputs = 1, scan_input_axes = [1], scan_input_directions = [1],
            scan_output_axes = [-1], scan_output_directions = [0],
            body = b (float[2] h, float[2] row) => (float[2] next, float[2] out) {
                mixed = MatMul(h, w)
                next = Add(mixed, row)
                out = Relu(next)
            }
        >
    }""",
    f"""g (float[n, 3] x) => (float[n, 3] y) <float top = {{2}}> {{
        a = local.Outer<slope = 0.25>(x, top)
        y = local.Inner(a)
    }}
    {FUNCTION} Outer <slope> (x, top) => (y) {{
        a = local.Inner<leak: float = @slope>(x, top)
        y = local.Inner(a)
    }}
    {FUNCTION} Inner <leak: float = 0.5> (x, top) => (y) {{
        a = LeakyRelu<alpha: float = @leak>(x)
        y = Clip(a, "", top)
    }}""",
    """g (float[n, 3] x) => (float[m, 3] y) <int64 one = {1}, int64 count = {3}> {
        rows = SplitToSequence<axis = 0>(x, one)
        all = Loop(count, "", rows) <
            body = b (int64 i, bool on, seq(float) s) => (bool on, seq(float) longer) {
                row = SequenceAt(s, i)
                item = Neg(row)
                longer = SequenceInsert(s, item, one)
            }
        >
        y = ConcatFromSequence<axis = 0>(all)
    }""",
    """g (float[n, 3] x) => (float[k, 4] y)
    <float zero = {0}, int64[1] all = {-1}, int64[1] four = {4}, int64[1] one = {1}> {
        flat = Reshape(x, all)
        positive = Greater(flat, zero)
        places = NonZero(positive)
        picked = Gather(flat, places)
        column = Transpose(picked)
        rows = Shape<end = 1>(column)
        shape = Concat<axis = 0>(rows, four)
        wide = Expand(column, shape)
        y, order = TopK(wide, four)
    }""",
]


def _fused(rng):
    x, vector = noise(rng, 1, 3, 16), Const(noise(rng, 16))
    tables, cache = [Const(noise(rng, 8, 4))] * 2, [noise(rng, 1, 2, 2, 8)] * 2
    packed, scales = Const(rng.integers(0, 256, (4, 1, 8), np.uint8)), Const(noise(rng, 4))
    blocks, lengths = {"K": 16, "N": 4, "block_size": 16}, [np.int32([4]), np.int32([5])]
    steps, grid = rng.integers(0, 256, (1, 2, 4, 4), np.uint8), [np.float32(0.1), np.uint8(3)]
    grid, heads = list(map(Const, grid)), {"num_heads": 2}
    return [
        ("Attention", (x, Const(noise(rng, 16, 48) / 4), None, np.int32([2])), heads),
        ("MultiHeadAttention", (x, x, x, None, None, None, *cache), heads | {"unidirectional": 1}),
        (
            "GroupQueryAttention",
            (x, x, x, *cache, *lengths, *tables),
            heads | {"kv_num_heads": 2, "do_rotary": 1, "local_window_size": 3},
        ),
        ("RotaryEmbedding", (x, np.array([1]), *tables), heads | {"interleaved": 1}),
        ("SkipLayerNormalization", (x, x, vector, vector), {"epsilon": 0.01}),
        ("MatMulNBits", (x, packed, scales), blocks | {"bits": 4, "accuracy_level": 0}),
        ("MatMulBnb4", (x, packed, scales), blocks | {"quant_type": 1}),
        (
            "GatherBlockQuantized",
            (Const(packed.array[:, 0]), np.array([3]), Const(scales.array[:, None])),
            {"block_size": 16},
        ),
        ("QLinearAdd", (steps, *grid, steps, *grid, *grid), {}),
        ("QLinearAveragePool", (steps, *grid, *grid), {"kernel_shape": [2, 2]}),
        ("FusedMatMul", (x, x), {"transB": 1, "alpha": 0.5}),
    ]


def programs():
    """Each model with its feeds."""
    rng = np.random.default_rng(0)
    fused = [single(kind, *xs, domain=MICROSOFT, **options) for kind, xs, options in _fused(rng)]
    return [(parse(text), {"x": noise(rng, 2, 3)}) for text in TEXTS] * 3 + fused
