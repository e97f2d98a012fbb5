"""The ways in which a file holds its constants."""

import numpy as np
import pytest
from ai_edge_litert.interpreter import OpResolverType

import nnweave
from nnweave.composites import DequantizeBlocks, Widen
from nnweave.errors import LimitError, ModelError
from nnweave.ir import Quantization
from nnweave_builtin.observers import Profiler
from nnweave_tflite.format.schemas import TFLITE
from tests.support import mocks
from tests.tflite import harness
from tests.tflite.harness import (
    RUNTIME,
    Case,
    Net,
    Operand,
    assert_close,
    const,
    floats,
    litert,
    ours,
)
from tests.tflite.samples import int4, pruned, sparse, text


def assert_as_litert(model, *arrays, **limits):
    assert_close(ours(model)(*arrays), litert(model)(*arrays), **limits)


@pytest.mark.parametrize("index_type", [np.int32, np.uint16, np.uint8])
@pytest.mark.parametrize("block", [1, 4])
def test_densify(block, index_type):
    dense = pruned(block)
    model = Case("DENSIFY", [sparse(dense, block, index_type)]).model()
    assert_close(ours(model)(), [dense])
    assert_as_litert(model)


@pytest.mark.parametrize("block", [1, 4])
def test_sparse_weights_are_used_directly(block):
    case = Case("FULLY_CONNECTED", [floats(2, 16), sparse(pruned(block), block), const(floats(6))])
    assert_as_litert(case.model(), *case.arrays)


def test_a_small_sparse_tensor_cannot_claim_much_memory():
    weights = sparse(pruned(1), 1)
    weights.fields["shape"] = [6, 2**30]
    with pytest.raises(LimitError, match="tensor_bytes"):
        ours(Case("DENSIFY", [weights]).model())


def assert_stays_packed(model, x, stored):
    """A backend that accepts the weights gets them as stored, and the same results."""
    seen = []
    npu = mocks.Mock(
        "npu", Widen | DequantizeBlocks, before=seen.append, capabilities=mocks.TAKES_COMPOSITES
    )
    session = nnweave.Runtime(plugins=[mocks.plugin(backends=[npu])]).load(model, backends=["npu"])
    assert_close(list(session.run(x).values()), ours(model)(x))
    assert [str(node.inputs[0].type) for node in seen] == [stored]


def test_int4_weights():
    x, y = harness.quantized(np.int8, 1, 3, 3, 8), harness.out(np.int8, 0.2, 3)
    quant = Quantization.of([0.1, 0.2, 0.05, 0.1], 0, 0)
    bias = const(
        Operand(harness.integers(4), Quantization.of(x.quant.scale * np.array(quant.scales), 0, 0))
    )
    conv = Case("CONV_2D", [x, int4(4, 2, 2, 8, quant=quant), bias], y, stride_h=1, stride_w=1)
    assert_as_litert(conv.model(), x.data, steps=1)
    dense = Case("FULLY_CONNECTED", [x, int4(4, 8, quant=quant), bias], y)
    assert_as_litert(dense.model(), x.data, steps=1)
    assert_stays_packed(dense.model(), x.data, "int4x2[4, 4]")
    ids = np.int32([2, 0])
    lookup = Case("EMBEDDING_LOOKUP", [ids, int4(4, 8, quant=quant)], harness.out(np.float32))
    assert_as_litert(lookup.model(), ids)


def test_rows_of_a_table_with_a_scale_for_each_column():
    net, table, ids = Net(), harness.quantized(np.int8, 4, 6, axis=1), np.int32([2, 0])
    rows = Operand(table.data[:2], table.quant, "output")
    picked = net.apply("GATHER", const(table), net.input(ids), to=rows)
    assert_as_litert(net.returns(net.apply("DEQUANTIZE", picked)).model(), ids)


def test_blockwise_weights():
    net = Net()
    scales = const(floats(4, 2, low=0.05, high=0.2).astype(np.float16)).declare(net.graph)
    weights = int4(4, 64, quant=None)
    details = {"kind": "BlockwiseQuantization", "scales": scales, "zero_points": -1}
    weights.fields["quantization"] = {"details": details | {"block_size": 32}}
    x = floats(2, 64)
    y = net.apply("FULLY_CONNECTED", net.input(x), weights, -1, to=harness.out("f", shape=(2, 4)))
    model = net.returns(y).model()
    # LiteRT rounds the input to 8 bits.
    assert_close(ours(model)(x), litert(model, OpResolverType.AUTO)(x), tolerance=2e-2)
    assert_stays_packed(model, x, "int4x2[4, 32]")


def _with_outside_buffer(weights):
    file = Case("ADD", [floats(4), const(weights)]).file()
    file.record["buffers"][1] = {"offset": 4096, "size": weights.nbytes}
    return file.to_bytes(TFLITE).ljust(4096, b"\0") + weights.tobytes()


def test_buffers_outside_the_flatbuffer():
    model = _with_outside_buffer(floats(4))
    assert_as_litert(model, floats(4))
    with pytest.raises(ModelError, match="cut short"):
        ours(model[:-1])


def test_weights_are_views_of_the_file():
    model = Case("FULLY_CONNECTED", [floats(2, 16), const(floats(6, 16)), None]).model()
    (node,) = RUNTIME.import_graph(model).graph.nodes
    assert np.shares_memory(node.inputs[1].data, np.frombuffer(model, np.uint8))


def test_a_channel_of_zeros_may_have_a_scale_of_zero():
    w = Operand(np.int8([[1, 2], [0, 0]]), None)
    w = const(w, quantization={"scale": [0.5, 0], "zero_point": [0, 0]})
    model = Case("FULLY_CONNECTED", [floats(1, 2), w, None]).model()
    assert_close(ours(model)(np.float32([[1, 1]])), [np.float32([[1.5, 0]])], tolerance=1e-2)


def test_strings_are_gathered_and_compared():
    net, ids = Net(), np.int32([2, 0, 1])
    picked = net.apply("GATHER", text("cat", "", "naïve"), net.input(ids), to=object)
    model = net.returns(picked, net.apply("EQUAL", picked, text("naïve"), to=bool)).model()
    (words, matches), want = ours(model)(ids), litert(model)(ids)
    assert [word.encode() for word in words] == list(want[0])
    assert_close([matches], want[1:])


@pytest.mark.parametrize("include_all", [False, True])
@pytest.mark.parametrize(("size", "skip"), [(1, 0), (2, 0), (3, 2)])
def test_skip_grams(size, skip, include_all):
    options = {"ngram_size": size, "max_skip_size": skip, "include_all_ngrams": include_all}
    model = Case(
        "SKIP_GRAM", [text("a quick  brown\tfox jumps")], harness.out(object), **options
    ).model()
    assert [gram.encode() for gram in ours(model)()[0]] == list(litert(model)()[0])


@pytest.mark.parametrize("block", [None, 32])
def test_cpu_keeps_large_int4_weights_packed(block):
    net, x, ids = Net(), floats(2, 512), np.int32([127, 0])
    quant = Quantization.of(floats(128, low=0.005, high=0.02), 0, 0)
    weights = int4(128, 512, quant=None if block else quant)
    if block:
        scales = const(floats(128, 16, low=0.005, high=0.02).astype(np.float16)).declare(net.graph)
        details = {"kind": "BlockwiseQuantization", "scales": scales, "zero_points": -1}
        weights.fields["quantization"] = {"details": details | {"block_size": block}}
    y = harness.out("f", shape=(2, 128))
    models = [(net.returns(net.apply("FULLY_CONNECTED", net.input(x), weights, -1, to=y)), x)]
    if not block:
        table = int4(128, 512, quant=quant)
        models.append((Case("EMBEDDING_LOOKUP", [ids, table], harness.out("f")), ids))
    for model, feed in ((made.model(), feed) for made, feed in models):
        profiler = Profiler()
        (found,) = nnweave.load(model, backends=["cpu"], observers=[profiler]).run(feed).values()
        (expected,) = litert(model, OpResolverType.AUTO)(feed)
        # Both round the input to 8 bits, which costs each under 1% of the results' spread.
        assert np.std(found - expected) < 0.02 * expected.std()
        assert any("4-bit" in row.name for row in profiler.rows())
