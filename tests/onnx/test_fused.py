"""ONNX Runtime's fused operators, against ONNX Runtime."""

import itertools
import re
from functools import partial

import ml_dtypes
import numpy as np
import pytest
from onnx import helper

import nnweave
from nnweave_builtin.observers import Profiler
from tests.onnx.models import (
    MICROSOFT,
    Const,
    agree,
    assemble,
    assert_same,
    noise,
    ours,
    peer,
    single,
)

fused = partial(single, domain=MICROSOFT)
RNG = np.random.default_rng(0)
X, SKIP = noise(RNG, 2, 3, 16), noise(RNG, 2, 3, 16)
VECTORS = [Const(noise(RNG, 16)) for _ in range(3)]
TABLES = [Const(function(noise(RNG, 12, 8))) for function in (np.cos, np.sin)]
IDS = RNG.integers(0, 2, (2, 3), np.int32)
PREFIXES = np.array([[1, 1, 0], [1, 1, 1]], np.int32)
EMBEDDING = Const(noise(RNG, 5, 16))
IMAGE, FILTER = noise(RNG, 1, 2, 5, 5), Const(noise(RNG, 2, 2, 3, 3))
WITH_SUM = {"outputs": ["y", "", "", "sum"], "epsilon": 1e-5}

SIMPLE = [
    ("Gelu", (X,), {}),
    ("BiasGelu", (X, VECTORS[0]), {}),
    ("FastGelu", (X, VECTORS[0]), {}),
    ("QuickGelu", (X,), {}),
    ("SkipLayerNormalization", (X, SKIP, *VECTORS), WITH_SUM),
    ("SkipLayerNormalization", (X, SKIP[0], VECTORS[0]), {}),
    ("SkipSimplifiedLayerNormalization", (X, SKIP, *VECTORS[:2]), WITH_SUM),
    ("SimplifiedLayerNormalization", (X, VECTORS[0]), {"domain": "", "axis": -1}),
    (
        "EmbedLayerNormalization",
        (IDS, 1 - IDS, *[EMBEDDING] * 3, *VECTORS[:2], PREFIXES),
        {"outputs": 3},
    ),
    ("FusedMatMul", (X, SKIP), {"transB": 1, "alpha": 0.5}),
    ("FusedMatMul", (X, SKIP), {"transA": 1, "transBatchA": 1, "transBatchB": 1}),
    ("FusedGemm", (X[0], Const(X[1].T)), {"activation": "LeakyRelu", "activation_alpha": 0.2}),
    ("FusedConv", (IMAGE, FILTER), {"activation": "Clip", "activation_params": [0.0, 2.0]}),
    ("FusedConv", (IMAGE, FILTER, None, IMAGE), {"activation": "Relu", "pads": [1] * 4}),
    ("RotaryEmbedding", (X, IDS.astype(np.int64), *TABLES), {"interleaved": 1}),
    (
        "RotaryEmbedding",
        (noise(RNG, 2, 2, 3, 32), np.array([4]), *TABLES),
        {"num_heads": 2, "rotary_embedding_dim": 16},
    ),
]


@pytest.mark.parametrize(("kind", "operands", "attributes"), SIMPLE, ids=[row[0] for row in SIMPLE])
def test_simple_fusions(kind, operands, attributes):
    agree(*fused(kind, *operands, **attributes))


def masks(keys):
    flags = np.ones((2, 3, keys), np.int32)
    flags[0, :, -1] = flags[1, 1, 1] = 0
    return [None, flags[:, 0], flags, np.array([keys - 1, keys], np.int32)]


@pytest.mark.parametrize(
    ("mask", "causal", "past"), list(itertools.product(range(4), [0, 1], [0, 2]))
)
def test_attention(mask, causal, past):
    rng = np.random.default_rng(1)
    weights = Const(noise(rng, 16, 48) / 4), Const(noise(rng, 48))
    extra = (noise(rng, 2, 2, 4, past, 4),) if past else (None, noise(rng, 1, 4, 3, 3))
    options = {"num_heads": 4, "unidirectional": causal, "outputs": 1 + bool(past)}
    agree(*fused("Attention", X, *weights, masks(3 + past)[mask], *extra, symbolic=True, **options))


def test_attention_with_starts_and_unequal_widths():
    weights = Const(noise(RNG, 16, 20) / 4), Const(noise(RNG, 20))
    ends_and_starts = np.array([3, 2, 1, 0], np.int32)
    options = {"num_heads": 2, "qkv_hidden_sizes": [8, 8, 4], "scale": 0.3}
    agree(*fused("Attention", X, *weights, ends_and_starts, **options))


@pytest.mark.parametrize(
    ("mask", "causal", "past"), list(itertools.product(range(4), [0, 1], [0, 2]))
)
def test_multi_head_attention(mask, causal, past):
    rng = np.random.default_rng(2)
    cache = [noise(rng, 2, 4, past, 4) for _ in range(past)]
    operands = X, SKIP, X + SKIP, Const(noise(rng, 48)), masks(3 + past)[mask], None, *cache
    options = {"num_heads": 4, "unidirectional": causal, "outputs": 1 + len(cache)}
    agree(*fused("MultiHeadAttention", *operands, **options))


@pytest.mark.parametrize(("length", "past"), [(3, 0), (1, 4), (2, 3)])
@pytest.mark.parametrize(
    "options", [{}, {"do_rotary": 1, "softcap": 2.0}, {"local_window_size": 2}], ids=str
)
def test_group_query_attention(length, past, options):
    rng, total = np.random.default_rng(3), length + past
    parts = [noise(rng, 1, length, 16 * heads) for heads in (4, 2, 2)]
    cache = [noise(rng, 1, 2, past, 16) for _ in range(2)]
    lengths = np.array([total - 1], np.int32), np.array(total, np.int32)
    operands = *parts, *cache, *lengths, *TABLES[: 2 * ("do_rotary" in options)]
    agree(
        *fused("GroupQueryAttention", *operands, num_heads=4, kv_num_heads=2, outputs=3, **options)
    )


@pytest.mark.parametrize("sinks", [[], [np.float32([-2, 0, 1, 30])]], ids=["smooth", "head_sink"])
def test_attention_sinks(sinks):
    parts = [noise(RNG, 1, 5, 16 * heads) for heads in (4, 2, 2)]
    operands = *parts, None, None, np.int32([4]), np.array(5, np.int32), *[None] * 4, *sinks
    options = {"num_heads": 4, "kv_num_heads": 2, "smooth_softmax": int(not sinks)}
    agree(*fused("GroupQueryAttention", *operands, outputs=3, **options))


@pytest.mark.parametrize("garbage", [np.nan, np.inf])
def test_the_spare_room_of_a_cache_may_hold_anything(garbage):
    rng = np.random.default_rng(4)
    parts = [noise(rng, 1, 1, 16 * heads) for heads in (4, 2, 2)]
    cache = [noise(rng, 1, 2, 7, 16) for _ in range(2)]
    operands = *parts, *cache, np.int32([3]), np.array(4, np.int32)
    options = {"num_heads": 4, "kv_num_heads": 2, "outputs": 3}
    expected = peer(*fused("GroupQueryAttention", *operands, **options))[0]
    for past in cache:
        past[:, :, 3:] = garbage
    assert_same([ours(*fused("GroupQueryAttention", *operands, **options))[0]], [expected])


def test_group_query_attention_over_a_padded_prompt():
    parts = [noise(RNG, 2, 4, 16 * heads) for heads in (4, 2, 2)]
    operands = *parts, None, None, np.array([3, 1], np.int32), np.array(4, np.int32)
    agree(*fused("GroupQueryAttention", *operands, num_heads=4, kv_num_heads=2, outputs=3))


@pytest.mark.parametrize("penalty", [np.finfo(np.float32).min, -np.inf])
@pytest.mark.parametrize("kind", ["MultiHeadAttention", "GroupQueryAttention"])
def test_a_query_with_only_padding_to_see_does_not_see_later_keys(kind, penalty):
    bias = np.float32([[[[penalty, 0, 0]] * 3]])  # a prompt that is padded on the left
    if kind == "MultiHeadAttention":
        rest, options = (None, None), {"unidirectional": 1}
    else:
        lengths = np.int32([2, 2]), np.array(3, np.int32)
        rest, options = (None, None, *lengths, None, None, None), {"kv_num_heads": 2, "outputs": 3}
    model, feeds = fused(kind, X, SKIP, -SKIP, *rest, bias, num_heads=2, **options)
    y = ours(model, feeds)[0]
    assert_same([y[:, 0]], [-SKIP[:, 0] * np.isfinite(penalty)])
    # ONNX Runtime's kernels differ among themselves on the first query.
    assert_same([y[:, 1:]], [peer(model, feeds)[0][:, 1:]])


def test_a_mask_may_filter_with_minus_infinity():
    options = {"num_heads": 2, "mask_filter_value": -np.inf}
    agree(*fused("MultiHeadAttention", X, SKIP, -SKIP, None, PREFIXES, **options))


@pytest.mark.parametrize("interleaved", [0, 1])
@pytest.mark.parametrize("width", [4, 8])
def test_rotary_embedding_uses_the_first_columns_of_wider_tables(width, interleaved):
    """ONNX Runtime accepts such tables but misreads their rows, so it gets them cut to size."""
    options = {"num_heads": 1, "rotary_embedding_dim": width, "interleaved": interleaved}
    model = partial(fused, "RotaryEmbedding", X, IDS.astype(np.int64) + 3, **options)
    cut = [Const(table.array[:, : width // 2]) for table in TABLES]
    assert_same(ours(*model(*TABLES)), peer(*model(*cut)))


def packed_weights(bits, depth, block, zeros):
    rng, count = np.random.default_rng(4), -(-depth // block)
    packed = rng.integers(0, 256, (6, count, block * bits // 8), np.uint8)
    points = Const(rng.integers(0, 256, (6, -(-count * bits // 8)), np.uint8)) if zeros else None
    operands = noise(rng, 2, 3, depth), Const(packed), Const(noise(rng, 6, count) / 2**bits), points
    return partial(fused, "MatMulNBits", *operands, K=depth, N=6, bits=bits, block_size=block)


@pytest.mark.parametrize(
    ("subject", "shape"),
    [
        *(("weights", shape) for shape in [(6, 3, 8), (6, 2, 16), (12, 2, 8), (2, 6, 8)]),
        *(("scales", shape) for shape in [(6, 3), (2, 6), (24,), (6, 1)]),
        *(("zero points", shape) for shape in [(6, 2), (12,), (1, 6)]),
        ("g_idx", (33,)),
    ],
)
def test_matmul_nbits_refuses_the_shapes_that_onnx_runtime_refuses(subject, shape):
    arrays = {
        "weights": np.ones((6, 2, 8), np.uint8),
        "scales": np.ones((6, 2), np.float32),
        "zero points": np.ones((6, 1), np.uint8),
        "g_idx": np.zeros(32, np.int32),
    }
    arrays[subject] = np.resize(arrays[subject], shape)
    x, sizes = np.ones((1, 32), np.float32), {"K": 32, "N": 6, "block_size": 16}
    case = fused("MatMulNBits", x, *map(Const, arrays.values()), **sizes)
    with pytest.raises(nnweave.Error, match=f"{subject} must be"):
        ours(*case)
    with pytest.raises(Exception, match="shape"):
        peer(*case)


def kernels_of(model, feeds):
    """Those that `cpu` runs, with the results of ONNX Runtime."""
    profiler = Profiler()
    session = nnweave.load(model.SerializeToString(), backends=["cpu"], observers=[profiler])
    assert_same(list(session.run(feeds).values()), peer(model, feeds))
    return " ".join(sorted(row.name for row in profiler.rows()))


@pytest.mark.parametrize(
    ("bits", "depth", "block", "zeros"),
    list(itertools.product([2, 4, 8], [32, 80], [16, 128], [False, True])),
)
def test_matmul_nbits(bits, depth, block, zeros):
    model, feeds = packed_weights(bits, depth, block, zeros)()
    agree(model, feeds)
    assert "by float32" in kernels_of(model, feeds)


@pytest.mark.parametrize(("bits", "depth"), [(4, 32), (8, 32), (4, 96)])
def test_matmul_nbits_that_may_round_is_as_close_as_onnx_runtime(bits, depth):
    model = packed_weights(bits, depth, 32, zeros=True)
    (exact,), rounding = peer(*model()), model(accuracy_level=4)
    (found,) = nnweave.load(rounding[0].SerializeToString()).run(rounding[1]).values()
    errors = [np.std(y - exact) for y in (found, *peer(*rounding))]
    # Rounding to 8 bits costs under 1%. ONNX Runtime does not round on every machine.
    assert errors[0] <= max(1.5 * errors[1], 0.01 * exact.std())


def test_a_table_and_blocked_qdq_weights_stay_packed():
    codes = np.random.default_rng(0).integers(-8, 8, (64, 6)).astype(ml_dtypes.int4)
    nodes = [
        helper.make_node(
            "GatherBlockQuantized", ["t", "ids", "ts"], ["x"], domain=MICROSOFT, block_size=32
        ),
        helper.make_node("DequantizeLinear", ["q", "s"], ["w"], axis=0, block_size=16),
        helper.make_node("MatMul", ["x", "w"], ["y"]),
    ]
    constants = {"t": codes.reshape(6, 64), "ts": noise(RNG, 6, 2), "q": codes}
    feeds = {"ids": IDS}
    model = assemble(nodes, feeds, constants | {"s": noise(RNG, 4, 6) / 99}, ["y"], 21, [])
    agree(model, feeds)
    assert re.search("look up 4-bit.*4-bit by float32", kernels_of(model, feeds))


@pytest.mark.parametrize("kind", [0, 1])
def test_matmul_bnb4(kind):
    packed, peaks = Const(RNG.integers(0, 256, 40, np.uint8)), Const(abs(noise(RNG, 3)))
    agree(*fused("MatMulBnb4", X, packed, peaks, K=16, N=5, block_size=32, quant_type=kind))


def test_quantized_embed_layer_norm():
    tables = [Const(RNG.integers(0, 256, shape, np.uint8)) for shape in [(5, 16)] * 3 + [16] * 2]
    scales = [Const(np.float32(0.01 * i)) for i in range(1, 6)]
    zeros = [Const(np.uint8(100 + i)) for i in range(5)]
    operands = IDS, 1 - IDS, *tables, PREFIXES, *scales, *zeros
    agree(*fused("QEmbedLayerNormalization", *operands, outputs=2))


@pytest.mark.parametrize("zeros", [False, True])
def test_gather_block_quantized(zeros):
    table, scales = RNG.integers(0, 256, (5, 16), np.uint8), noise(RNG, 5, 2)
    points = Const(RNG.integers(0, 256, (5, 1), np.uint8)) if zeros else None
    agree(*fused("GatherBlockQuantized", Const(table), IDS, Const(scales), points, block_size=16))
