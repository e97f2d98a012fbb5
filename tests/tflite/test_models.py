"""Whole files: names, signatures, metadata, shapes, custom operators and errors."""

import struct

import numpy as np
import pytest
from ai_edge_litert.interpreter import Interpreter, OpResolverType

import nnweave
from nnweave.errors import ConfigError, ModelError, UnsupportedError
from nnweave_tflite.format.schemas import TFLITE
from tests.support.corpus import corpus_file
from tests.tflite.harness import (
    RUNTIME,
    Case,
    Net,
    Operand,
    assert_close,
    const,
    floats,
    ints,
    litert,
    ours,
    out,
)
from tests.tflite.samples import described_model


def _two_signatures():
    first = Net()
    first.returns(first.apply("NEG", first.input(floats(3)))).graph.sign("negate", ["x"], ["y"])
    second = Net(first.file)
    difference = second.apply("SUB", second.input(floats(3)), second.input(floats(3)))
    second.returns(difference).graph.sign("subtract", ["b", "a"], ["difference"])
    return first.model()


def test_a_signature_gives_its_graph_and_names():
    model, inputs = _two_signatures(), {"a": floats(3), "b": floats(3)}
    got = RUNTIME.load(model, signature="subtract", backends=["builtin"]).run(inputs)
    want = Interpreter(model_content=model).get_signature_runner("subtract")(**inputs)
    assert list(got) == list(want)
    assert_close(list(got.values()), list(want.values()))


def test_a_signature_may_give_a_tensor_under_two_names():
    net = Net()
    y = net.apply("NEG", net.input(floats(3)))
    net.returns(y, y).graph.sign("both", ["x"], ["first", "second"])
    model = RUNTIME.open(net.model(), signature="both")
    assert [spec.name for spec in model.outputs] == ["first", "second"]


def test_an_unknown_signature_lists_the_known_ones():
    with pytest.raises(ConfigError, match="'negate', 'subtract'"):
        ours(_two_signatures(), signature="add")


def test_tensors_without_distinct_names_get_them():
    x = Operand(floats(3), fields={"name": "x"})
    model = RUNTIME.open(Case("ADD", [x, x], out(np.float32, name="")).model())
    assert [spec.name for spec in (*model.inputs, *model.outputs)] == ["x", "x#1", "#2"]


def test_metadata_gives_normalization_and_labels():
    model = RUNTIME.open(corpus_file("mobilenetv2_uint8.tflite"))
    assert model.inputs[0].normalization == ((127.5,), (127.5,))
    assert model.outputs[0].labels[:2] == ("background", "tench, Tinca tinca")
    assert len(model.outputs[0].labels) == model.outputs[0].shape[-1]


def test_labels_saved_on_windows():
    model = RUNTIME.open(described_model("café\r\ntea\r\n".encode("utf-8-sig")))
    assert model.outputs[0].labels == ("café", "tea")
    assert model.inputs[0].normalization == ((1, 2), (4,))


def test_only_line_ends_part_labels():
    model = RUNTIME.open(described_model("a\u2028b\nc\x0cd".encode()))
    assert len(model.outputs[0].labels) == 2


def _convnet(flat_shape, **fields):
    net = Net()
    x = net.input(Operand(floats(1, 8, 8, 2), fields=fields))
    x = net.apply("CONV_2D", x, const(floats(3, 3, 3, 2)), const(floats(3)), stride_h=2, stride_w=2)
    x = net.apply("MEAN", x, ints([1, 2]), keep_dims=True)
    return net.returns(net.apply("RESHAPE", x, ints(flat_shape))).model()


@pytest.mark.parametrize("fields", [{}, {"shape_signature": [-1, -1, -1, 2]}])
def test_any_batch_and_size_just_run(fields):
    model = _convnet([-1, 3], **fields)
    run, oracle = ours(model), litert(model)
    for shape in ((1, 8, 8, 2), (3, 8, 8, 2), (2, 5, 11, 2)):
        x = floats(*shape)
        assert_close(run(x), oracle(x))


def test_a_batch_that_a_reshape_fixes_runs_sample_by_sample():
    model, x = _convnet([1, 3]), floats(2, 8, 8, 2)
    oracle = litert(model)
    assert_close(ours(model)(x), [np.concatenate([oracle(image[None])[0] for image in x])])


def test_shapes_computed_by_the_graph_follow_the_input():
    net = Net()
    x = net.input(Operand(floats(1, 2, 3), fields={"shape_signature": [-1, -1, 3]}))
    shape = net.apply("SHAPE", x, to=np.int32, out_type="INT32")
    bounds = ints([1]), ints([2]), ints([1])
    length = net.apply("STRIDED_SLICE", shape, *bounds, to=np.int32, shrink_axis_mask=1)
    target = net.apply("PACK", length, ints(-1), to=np.int32, values_count=2)
    ramp = net.apply("RANGE", ints(0), length, ints(1), to=np.int32)
    model = net.returns(net.apply("RESHAPE", x, target), ramp).model()
    run, oracle = ours(model), litert(model)
    for x in (floats(1, 2, 3), floats(4, 5, 3)):
        assert_close(run(x), oracle(x))


def test_unsupported_operators_are_listed_together():
    net = Net()
    x = net.input(floats(3))
    for kind in ("STABLEHLO_CBRT", "NEG", "FlexErf", "STABLEHLO_CBRT"):
        x = net.apply(kind, x)
    with pytest.raises(UnsupportedError, match=r"STABLEHLO_CBRT.* and 1 more\n.*FlexErf"):
        ours(net.returns(x).model())


def test_a_users_operator_gets_its_options():
    @nnweave.custom_operator("Scale")
    def scale(x, factor, offsets):
        return x * factor + np.float32(offsets)

    x = floats(2)
    model = Case("Scale", [x], out(np.float32, shape=(2,)), factor=1.5, offsets=[1, 2]).model()
    assert_close(ours(model, custom_operators=[scale])(x), [x * 1.5 + np.float32([1, 2])])


def _with_raw_options(case, raw):
    file = case.file()
    file.record["subgraphs"][0]["operators"][0]["custom_options"] = np.frombuffer(raw, np.uint8)
    return file.to_bytes(TFLITE)


def test_options_that_are_no_flexbuffer_arrive_as_bytes():
    shift = nnweave.custom_operator("Shift")(lambda x, options: x + options[0])
    x = floats(2)
    model = _with_raw_options(Case("Shift", [x], out(np.float32, shape=(2,))), b"\x07\0\0\0")
    assert_close(ours(model, custom_operators=[shift])(x), [x + 7])


@pytest.mark.parametrize(("padding", "taps", "size"), [(1, 2, 8), (1, 4, 8), (2, 3, 9)])
def test_mediapipes_transposed_convolution(padding, taps, size):
    x, y = floats(1, 4, 4, 3), out(np.float32, shape=(1, size, size, 2))
    case = Case(
        "Convolution2DTransposeBias", [x, const(floats(2, taps, taps, 3)), const(floats(2))], y
    )
    model = _with_raw_options(case, struct.pack("<3i", padding, 2, 2))
    assert_close(ours(model)(x), litert(model, OpResolverType.AUTO)(x))


def test_mediapipes_pooling_and_unpooling():
    net, x = Net(), floats(1, 4, 6, 3)
    small = out(np.float32, shape=(1, 2, 3, 3))
    maxima, positions = net.apply("MaxPoolingWithArgmax2D", net.input(x), to=[small] * 2)
    y = net.apply("MaxUnpooling2D", maxima, positions, to=out(np.float32, shape=x.shape))
    for operator in net.graph.record["operators"]:
        operator["custom_options"] = np.int32([1, 2, 2, 2, 2, 0, 0, 0, 0, 0]).view(np.uint8)
    tiles = x.reshape(1, 2, 2, 3, 2, 3)
    peaks = tiles.max(axis=(2, 4), keepdims=True)
    want = [peaks.reshape(small.data.shape), np.where(tiles == peaks, tiles, 0).reshape(x.shape)]
    assert_close(ours(net.returns(maxima, y).model())(x), want)


def test_random_operators_follow_their_distributions():
    def draw(kind, *inputs, to=np.float32):
        return ours(Case(kind, inputs, out(to), seed=1).model())()[0]

    # 20,000 draws: the bounds are five standard errors.
    uniform, normal = (
        draw(f"RANDOM_{name}", ints([20000])) for name in ("UNIFORM", "STANDARD_NORMAL")
    )
    assert uniform.min() >= 0 and uniform.max() < 1 and abs(uniform.mean() - 0.5) < 0.01
    assert abs(normal.mean()) < 0.035 and abs(normal.std() - 1) < 0.025
    logits = const(np.float32([[0, -np.inf, np.log(3)]]))
    counts = np.bincount(draw("MULTINOMIAL", logits, ints(20000), to=np.int64)[0])
    assert counts[1] == 0 and abs(counts[2] / 20000 - 0.75) < 0.015


def test_an_index_out_of_range_fails_the_run():
    run = ours(Case("GATHER", [const(floats(3)), np.int32([0] * 20)]).model())
    with pytest.raises(nnweave.Error, match="GATHER"):
        run(np.int32([3] * 20))


def test_padding_before_a_max_pool_of_negatives_counts_as_zeros():
    net, x = Net(), floats(1, 4, 4, 2, high=-1)
    padded = net.apply("PAD", net.input(x), ints([[0, 0], [1, 1], [1, 1], [0, 0]]))
    window = {"filter_height": 3, "filter_width": 3, "stride_h": 1, "stride_w": 1}
    model = net.returns(net.apply("MAX_POOL_2D", padded, padding="VALID", **window)).model()
    assert_close(ours(model)(x), litert(model)(x))


def test_quantizing_and_dequantizing_rounds():
    net, x = Net(), floats(9)
    stored = net.apply("QUANTIZE", net.input(x), to=out(np.int8, 0.5))
    assert_close(
        ours(net.returns(net.apply("DEQUANTIZE", stored)).model())(x), [np.rint(2 * x) / 2]
    )


@pytest.mark.parametrize("kept", [0.1, 0.5, 0.9])
def test_a_truncated_file_says_so(kept):
    model = _convnet([-1, 3])
    with pytest.raises(ModelError, match="cut short"):
        ours(model[: int(kept * len(model))])


def test_a_foreign_file_with_our_suffix(tmp_path):
    (path := tmp_path / "page.tflite").write_text("<!DOCTYPE html>")
    with pytest.raises(ModelError, match=r"page\.tflite.*TFL3"):
        ours(path)
