"""A composite operator stays whole for a backend that accepts it, and is decomposed for others."""

from dataclasses import replace
from functools import partial

import ml_dtypes
import numpy as np
import pytest

import nnweave
from nnweave import ops
from nnweave.backend import BackendCapabilities, OptimizationViews
from nnweave.composites import Attention, DequantizeBlocks, Widen
from nnweave.errors import InputError
from nnweave.ir import Composite
from nnweave.testing import RECIPES, Rig, assert_same, operator_samples
from tests.onnx.models import MICROSOFT, TOLERANCE, Const, noise, peer, single
from tests.support import mocks

Mock = partial(mocks.Mock, capabilities=mocks.TAKES_COMPOSITES)
RNG = np.random.default_rng(0)
QUERY, KEY, PAST = noise(RNG, 1, 3, 64), noise(RNG, 1, 3, 32), noise(RNG, 1, 2, 2, 16)
LENGTHS = np.int32([4]), np.array(5, np.int32)
MODELS = {
    "Attention": single(
        *("Attention", QUERY, KEY, -KEY, noise(RNG, 3, 3) > 0),
        opset=23,
        q_num_heads=4,
        kv_num_heads=2,
        is_causal=1,
    ),
    "MultiHeadAttention": single(
        "MultiHeadAttention", KEY, KEY, -KEY, domain=MICROSOFT, num_heads=2, unidirectional=1
    ),
    "GroupQueryAttention": single(
        *("GroupQueryAttention", QUERY, KEY, -KEY, PAST, -PAST, *LENGTHS),
        domain=MICROSOFT,
        num_heads=4,
        kv_num_heads=2,
        outputs=3,
    ),
}


def load(model, *backends, **options):
    runtime = nnweave.Runtime(plugins=[mocks.plugin(backends=backends)])
    return runtime.load(model.SerializeToString(), backends=[b.id for b in backends], **options)


def run_checked(name, *backends, **options):
    model, feeds = MODELS[name]
    session = load(model, *backends, **options)
    assert_same(session.run(feeds).values(), peer(model, feeds), TOLERANCE)
    return session


def offered(mock):
    return {kind for partition in mock.parts for kind in partition}


@pytest.mark.parametrize("name", MODELS)
def test_a_backend_that_accepts_it_gets_it_whole(name):
    npu = Mock("npu", Attention | ops.MatMul)
    (operator,) = run_checked(name, npu).explain().operators
    assert offered(npu) == {"Attention"}
    assert "npu" in operator.backends
    assert "Attention" in operator.kinds


@pytest.mark.parametrize("name", MODELS)
def test_any_other_gets_its_decomposition(name):
    npu = Mock("npu", ops.MatMul | ops.Softmax)
    run_checked(name, npu)
    assert offered(npu) == {"MatMul", "Softmax"}


@pytest.mark.parametrize("name", MODELS)
def test_a_backend_is_offered_only_those_that_it_names(name):
    npu = Mock("npu", capabilities=replace(mocks.ABLE, composites=("Widen",)))
    run_checked(name, npu)
    assert "Softmax" in offered(npu)


@pytest.mark.parametrize(("preferred", "whole"), [(ops.MatMul, False), (ops.Mul, True)])
def test_a_preferred_backend_that_takes_the_products_has_it_decomposed(preferred, whole):
    second = Mock("second", Attention)
    run_checked("Attention", Mock("first", preferred), second)
    assert bool(offered(second)) == whole


def test_one_that_is_given_back_is_decomposed_for_the_next_backend():
    simple = tuple(kind for kind in RECIPES if not issubclass(kind, Composite))
    fickle, other = Mock("fickle", Attention), Mock("other", simple)
    fickle.optimize_subgraph = lambda *_: OptimizationViews.refused("has no room")
    run_checked("Attention", fickle, other, strict=True)
    assert {"MatMul", "Softmax"} <= offered(other)


@pytest.mark.parametrize("accepts", [Attention, ops.MatMul])
def test_resizing_has_one_verdict_for_all_backends(accepts):
    x = noise(RNG, 1, 2, 1, 4)
    model, _ = single("Attention", x, x, x, opset=23)
    npu = Mock("npu", accepts)
    session, batch = load(model, npu), noise(RNG, 3, 2, 1, 4)
    assert_same(session.run(batch, batch, batch).values(), [batch], TOLERANCE)  # one key each
    queries = noise(RNG, 1, 2, 5, 4)
    assert_same(session.run(queries, x, x).values(), [x.repeat(5, 2)], TOLERANCE)
    with pytest.raises(InputError, match="samples along that axis"):
        session.run(x, queries, queries)


def test_tools_get_no_composite():
    graph = nnweave.Runtime().import_graph(MODELS["Attention"][0].SerializeToString()).graph
    assert not any(isinstance(node.op, Composite) for node in graph.all_nodes())


@pytest.mark.parametrize("kind", [kind for kind in RECIPES if issubclass(kind, Composite)])
def test_a_decomposition_agrees_with_the_reference_kernel(kind):
    rig = Rig("builtin")
    for element in RECIPES[kind].elements:
        for sample in operator_samples(kind, element, rig.runtime.evaluate, rounds=8):
            assert rig.check(sample), "the reference backend must get the decomposition"


def int4s(*shape, dtype=ml_dtypes.int4):
    return Const(RNG.integers(0, 16, shape).astype(dtype))


OCTETS, HALVES = (
    Const(RNG.integers(0, 256, (6, 2, 8), np.uint8)),
    Const(noise(RNG, 6, 2).astype("f2")),
)
SCALES, ROWS = Const(noise(RNG, 6, 2) / 8), np.int64([4, 0])
WEIGHTS = {
    "MatMulNBits": (
        single("MatMulNBits", KEY, OCTETS, SCALES, domain=MICROSOFT, K=32, N=6, block_size=16),
        "uint4x2[6, 16]",
    ),
    "blocks of rows": (
        single("DequantizeLinear", int4s(11, 2), SCALES, int4s(6, 2), axis=0, block_size=2),
        "int4x2[11, 1]",
    ),
    "scales of float16": (
        single("DequantizeLinear", int4s(6, 6, dtype=ml_dtypes.uint4), HALVES, block_size=4),
        "uint4x2[6, 3]",
    ),
    "rows within bytes": (
        single("DequantizeLinear", int4s(6, 5), SCALES, block_size=4),
        "int8[6, 5]",
    ),
    "GatherBlockQuantized": (
        single(
            *("GatherBlockQuantized", Const(OCTETS.array.reshape(6, 16)), ROWS, SCALES),
            domain=MICROSOFT,
            block_size=16,
        ),
        "uint4x2[6, 16]",
    ),
    "float16": (single("Gather", HALVES, ROWS), "float16[6, 2]"),
}


@pytest.mark.parametrize("name", WEIGHTS)
def test_weights_stay_as_stored_only_for_a_backend_that_accepts_them(name):
    (model, feeds), stored = WEIGHTS[name]
    seen = []
    npu = Mock("npu", Widen | DequantizeBlocks, before=lambda node: seen.append(node.inputs[0]))
    # One step of float16, in which ONNX Runtime computes where the scales have that type.
    for backends in ([Mock("other", ops.FullyConnected), npu], [npu]):
        assert not seen
        assert_same(load(model, *backends).run(feeds).values(), peer(model, feeds), 1e-3)
    assert [str(x.type) for x in seen] == [stored]


def test_a_backend_that_accepts_everything_still_gets_constant_weights():
    model, feeds = single("MatMul", noise(RNG, 2, 6).astype("f2"), HALVES)
    npu = Mock("npu", capabilities=BackendCapabilities())
    results = load(model, npu, strict=True).run(feeds).values()
    assert_same(results, peer(model, feeds), 2e-3)  # two steps of float16
    assert offered(npu) == {"Cast", "FullyConnected"}


def test_packed_weights_may_have_spare_bytes_and_one_oversized_block():
    codes, scales = int4s(6, 4), Const(SCALES.array[:, :1])
    model, _ = single("DequantizeLinear", codes, scales, block_size=2**62)
    model.graph.initializer[0].raw_data += bytes(4)
    weights = load(model, Mock("other", ())).run().values()
    assert_same(weights, [codes.array.astype(np.float32) * scales.array], 0)


def test_bfloat16_weights_stay_as_stored():
    table, npu = noise(RNG, 6, 2).astype(ml_dtypes.bfloat16), Mock("npu", Widen)
    model, feeds = single("Gather", Const(table), ROWS)
    for mock in (npu, Mock("other", ())):
        (rows,) = load(model, mock).run(feeds).values()
        np.testing.assert_array_equal(rows, table[ROWS], strict=True)
    assert offered(npu) == {"Widen"}
