import math
from dataclasses import replace

import numpy as np
import pytest

import nnweave
import nnweave_quantize as nq
from nnweave import hookimpl, ops
from nnweave.backend import IBackend, ILayerSupport, IWorkloadFactory, Refusal
from nnweave.ir import Node, Quantization
from tests.quantize.models import DIGITS, RUNTIME, built, dense, noise, tflite
from tests.quantize.samples import keywords, sqnr
from tests.support.corpus import corpus_file


def on_builtin(source):
    return nq.Model(source, backends=["builtin"])


def layers_of(graph):
    return [node for node in graph.nodes if isinstance(node.op, ops.Weighted)]


@pytest.fixture(scope="module")
def keyword_models():
    model, samples = on_builtin(corpus_file("kws_dscnn_dynrange.tflite")), keywords()[0][:4]
    quantized = nq.quantize(model, keywords()[0][:30], recovery=False).imported.graph
    return model, {"float": model.in_float.graph, "int8": quantized}, samples


@pytest.mark.parametrize("kind", ["float", "int8"])
def test_a_sound_model_does_not_diverge(keyword_models, kind):
    model, graphs, samples = keyword_models
    result = nq.compare(model, on_builtin(tflite(graphs[kind])), samples)
    assert result.first_divergence is None
    assert len(result.layers) >= 13


@pytest.mark.parametrize(
    ("kind", "position"), [("float", 0), ("int8", 3), ("int8", 6), ("int8", 9)]
)
def test_a_fault_planted_in_one_layer_is_found(keyword_models, kind, position):
    model, graphs, samples = keyword_models
    graph = graphs[kind].copy()
    weights = layers_of(graph)[position].inputs[1]
    weights.data = np.roll(weights.data, 1, axis=0)
    result = nq.compare(model, on_builtin(tflite(graph)), samples)
    culprit = result.first_divergence
    assert culprit.operator == layers_of(model.in_float.graph)[position].origins[0]
    assert culprit is result.ranked()[0]
    assert result.layers[-1].accumulated_sqnr < result.layers[-1].own_sqnr - 10


def test_too_narrow_a_range_shows_as_clipping(digits, images):
    graph = nq.quantize(digits, images[:20]).imported.graph
    first, second, _ = layers_of(graph)
    narrow = Quantization.of(first.output.quant.scale / 8, -128)
    first.op, first.output.type = (
        replace(first.op, quant=narrow),
        replace(first.output.type, quant=narrow),
    )
    second.inputs[2].data = second.inputs[2].data * 8  # the bias follows its input's scale
    worst = nq.compare(digits, tflite(graph), images[:20]).ranked()[0]
    conv1 = nnweave.load(DIGITS, outputs=["conv1"]).run(images[:20])["conv1"]
    assert (worst.name, worst.diverges) == ("conv1", True)
    assert worst.clipped == pytest.approx(np.mean(conv1 > 256 * narrow.scale), abs=0.005)


def test_the_accumulated_error_is_that_of_the_outputs(tmp_path, digits, images):
    nq.quantize(digits, images[:20], integer_io=True).save(path := tmp_path / "q.circle")
    result = nq.compare(digits, path, images[:20])
    expected, found = (nnweave.load(m, float_io=True).run(images[:20]) for m in (DIGITS, path))
    assert result.layers[-1].accumulated_sqnr == pytest.approx(
        sqnr(expected["digit"], found["digit"]), abs=0.01
    )
    assert nq.compare(path, digits, images[:20]).first_divergence is None


class Askew(IBackend, ILayerSupport, IWorkloadFactory):
    """Computes every Tanh as a Sigmoid."""

    id = "askew"

    @hookimpl
    def nnweave_backends(self):
        return [self]

    def layer_support(self, context):
        return self

    def check(self, node):
        return None if isinstance(node.op, ops.Tanh) else Refusal("only Tanh")

    def workload_factory(self, context):
        self._factory = RUNTIME.backends["builtin"].workload_factory(context)
        return self

    def create_workload(self, node):
        return self._factory.create_workload(Node(ops.Sigmoid(), node.inputs, [node.output.type]))


def test_a_faulty_backend_is_found():
    def body(b, x):
        bent = b.label(b.add(ops.Tanh(), dense(b, x, "before", noise(8, 8))), "bent")
        return dense(b, bent, "after", noise(8, 8))

    model, runtime = built(body, (1, 8)), nnweave.Runtime(plugins=[Askew()])
    result = nq.compare(on_builtin(model), nq.Model(model, runtime=runtime, backends=["askew"]))
    assert [layer.name for layer in result.layers if layer.diverges] == ["bent"]
    assert nq.compare(on_builtin(model), model).first_divergence is None


def test_nan_is_an_error_only_where_one_side_lacks_it():
    root, other = (
        built(lambda b, x, op=op: b.add(op, x), (1, 4)) for op in (ops.Sqrt(), ops.Abs())
    )
    samples = np.float32([[1, -1, np.inf, 0]])
    assert nq.compare(root, root, samples).layers[-1].own_sqnr == math.inf
    assert nq.compare(root, other, samples).first_divergence.own_sqnr == -math.inf
    assert nq.compare(other, root, samples).first_divergence.own_sqnr == -math.inf


def test_a_model_whose_form_depends_on_an_input_is_built_for_the_first_sample():
    path = corpus_file("silero_vad_f32.onnx")
    sample = noise(1, 576) / 9, np.zeros((2, 1, 128), np.float32), np.array(16000)
    result = nq.compare(on_builtin(path), on_builtin(path), iter([sample, sample]))
    assert (result.samples, result.first_divergence) == (2, None)
    assert len(result.layers) > 10
    with pytest.raises(nnweave.Error, match=r'sample 1: .*"sr"'):
        nq.compare(on_builtin(path), on_builtin(path), [sample, (*sample[:2], np.array(8000))])


def test_models_that_do_not_match_are_refused():
    one = built(lambda b, x: b.add(ops.Abs(), x), (1, 4))
    for other, complaint in [
        (built(lambda b, x: [x, b.add(ops.Abs(), x)], (1, 4)), "but .* has 1 and 2"),
        (built(lambda b, x: b.add(ops.ReduceSum((1,)), x), (1, 4)), r"\[1, 4\] in one model"),
    ]:
        with pytest.raises(nnweave.Error, match=complaint):
            nq.compare(one, other)


def two_branches(loud_error, quiet_error):
    """The sum of a branch and of a thousandth of another, each with that error in its weights."""

    def body(b, x):
        loud = dense(b, x, "loud", noise(8, 8) + loud_error * noise(8, 8, seed=1))
        quiet = dense(b, x, "quiet", noise(8, 8, seed=2) + quiet_error * noise(8, 8, seed=3))
        return b.add(ops.Add(), loud, dense(b, b.add(ops.Abs(), quiet), "damped", np.eye(8) / 1000))

    return on_builtin(built(body, (1, 8)))


def test_layers_are_ranked_by_what_their_repair_brings():
    sound, faulty, samples = two_branches(0, 0), two_branches(0.1, 1), noise(6, 8, seed=4)
    result = nq.compare(sound, faulty, samples)
    loud, quiet = result.ranked()[:2]
    assert (loud.name, quiet.name, result.ranking_samples) == ("loud", "quiet", 6)
    assert quiet.own_sqnr < loud.own_sqnr - 10

    def measured(model):
        return sqnr(*(next(iter(m.load().run(samples).values())) for m in (sound, model)))

    # Models that really have only one of the faults; float32 sums differ in their last digits.
    assert loud.alone_sqnr == pytest.approx(measured(two_branches(0.1, 0)), abs=0.01)
    assert loud.recovered_sqnr == pytest.approx(measured(two_branches(0, 1)), abs=0.01)
    assert nq.compare(sound, faulty, samples, ranking_samples=0).ranked()[0].name == "quiet"


def test_clipping_that_an_earlier_fault_causes_is_not_blamed(digits, images):
    graph = nq.quantize(digits, images[:20]).imported.graph
    first = layers_of(graph)[0]
    first.inputs[2].data = np.abs(first.inputs[2].data) * 8
    worst = nq.compare(digits, tflite(graph), images[:20]).ranked()[0]
    assert worst.name == "conv1"
    assert worst.recovered_sqnr > worst.alone_sqnr + 15


def test_each_channels_range_is_the_references(digits, images):
    quantized = tflite(nq.quantize(digits, images[:20]).imported.graph)
    result = nq.compare(digits, quantized, images[:5], ranking_samples=0)
    conv1 = nnweave.load(DIGITS, outputs=["conv1"]).run(images[:5])["conv1"].reshape(-1, 16)
    np.testing.assert_allclose(result.channels["conv1"], [conv1.min(0), conv1.max(0)], atol=1e-5)
    (layer,) = (layer for layer in result.layers if layer.name == "conv1")
    spans = np.ptp(conv1, axis=0)
    step = np.ptp(layer.bounds) / 255
    assert layer.median_steps == pytest.approx(np.median(spans[spans > 0]) / step, rel=1e-4)
