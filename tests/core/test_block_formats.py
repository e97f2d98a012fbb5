"""Block formats decode as GGML's own package does, and reach any backend that takes them packed."""

from dataclasses import replace

import numpy as np
import pytest

import nnweave
from nnweave import compose, ops
from nnweave.composites import GGML_FORMATS, DecodeBlocks, PackedFullyConnected, PackedGather
from nnweave.composites.packed import settle_packed_weights
from nnweave.errors import LimitError, ModelError
from nnweave.graph_model import GraphModel
from nnweave.ir import Builder, TensorType, float32, int64
from nnweave.limits import Limits
from nnweave.testing import assert_same
from tests.onnx.models import MICROSOFT, TOLERANCE, Const, noise, peer, single
from tests.support import mocks

RNG = np.random.default_rng(0)
evaluate = nnweave.Runtime().evaluate
TAKES_PACKED = replace(mocks.ABLE, composites=("PackedFullyConnected", "PackedGather"))


@pytest.mark.parametrize("name", GGML_FORMATS)
def test_any_bytes_decode_as_in_gguf(name):
    gguf = pytest.importorskip("gguf")
    form, kind = GGML_FORMATS[name], gguf.GGMLQuantizationType[name]
    assert (form.size, form.nbytes) == gguf.GGML_QUANT_SIZES[kind]
    raw, b = RNG.integers(0, 256, (700, 3 * form.nbytes), np.uint8), Builder(evaluate)
    with np.errstate(all="ignore"):
        expected = gguf.dequantize(raw, kind)
    found = DecodeBlocks(form).decompose(b, b.constant(raw))
    np.testing.assert_array_equal(found.data, expected, strict=True)


def test_rows_must_be_whole_blocks():
    b = Builder(evaluate)
    with pytest.raises(ModelError, match="rows of Q4_0 must be whole blocks of 18 bytes"):
        b.add(DecodeBlocks(GGML_FORMATS["Q4_0"]), b.constant(np.zeros((2, 19), np.uint8)))


@pytest.mark.parametrize("first_takes", [PackedFullyConnected, ops.Sqrt])
def test_a_product_stays_packed_for_the_first_or_a_later_backend(first_takes):
    codes, scales = RNG.integers(0, 256, (6, 2, 8), np.uint8), noise(RNG, 12)
    model, feeds = single(
        *("MatMulNBits", noise(RNG, 3, 32), Const(codes), Const(scales)),
        domain=MICROSOFT,
        K=32,
        N=6,
        bits=4,
        block_size=16,
    )
    backends = [
        mocks.Mock(name, kind, capabilities=TAKES_PACKED)
        for name, kind in (("first", first_takes), ("second", PackedFullyConnected))
    ]
    runtime = nnweave.Runtime(plugins=[mocks.plugin(backends=backends)])
    session = runtime.load(model.SerializeToString(), backends=["first", "second"])
    assert_same(session.run(feeds).values(), peer(model, feeds), TOLERANCE)
    assert backends[first_takes is ops.Sqrt].parts == [["PackedFullyConnected"]]


def test_a_tied_table_reaches_both_its_readers_as_the_same_bytes():
    raw, b = RNG.integers(0, 60, (5, 36), np.uint8), Builder(evaluate)
    table = b.add(DecodeBlocks(GGML_FORMATS["Q4_0"]), b.constant(raw))
    rows = b.add(ops.Gather(0), table, b.input(TensorType(int64, (3,))))
    graph = b.finish([compose.fully_connected(b, rows, table)])
    settle_packed_weights(
        graph, lambda node: not isinstance(node.op, DecodeBlocks), evaluate, Limits()
    )
    assert [type(node.op) for node in graph.nodes] == [PackedGather, PackedFullyConnected]
    assert graph.nodes[0].op.is_tied
    assert all(node.inputs[-1].data is raw for node in graph.nodes)


def product_model():
    b = Builder(evaluate)
    w = b.add(DecodeBlocks(GGML_FORMATS["Q4_0"]), b.constant(np.zeros((512, 288), np.uint8)))
    x = b.input(TensorType(float32, (1, 512)))
    return GraphModel(b.finish([compose.fully_connected(b, x, w)]))


def test_weights_count_toward_the_memory_limit_as_floats_only_if_they_are_expanded():
    limits = {"memory_bytes": 512 * 512}
    nnweave.load(product_model(), backends=["cpu"], limits=limits)
    with pytest.raises(LimitError, match="the sum of the expanded weights"):
        nnweave.load(product_model(), backends=["builtin"], limits=limits)


def test_a_placement_of_all_fully_connected_layers_holds_for_packed_ones():
    npu = mocks.Mock("npu", ops.FullyConnected)
    runtime = nnweave.Runtime(plugins=[mocks.plugin(backends=[npu])])
    runtime.load(product_model(), backends=["cpu", "npu"], placement={"FullyConnected": "npu"})
    assert npu.parts == [["FullyConnected"]]
