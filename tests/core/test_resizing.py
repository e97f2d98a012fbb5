"""Inputs with other sizes than the file fixes: carried through, run sample by sample, or refused.

The oracles are the model itself at its declared shape, and ONNX Runtime on the same network as an
exporter would write it for the new shape.
"""

import math

import numpy as np
import onnx
import onnxruntime
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import nnweave
from nnweave import compose, ops
from nnweave.errors import InputError
from nnweave_builtin.observers import Profiler
from nnweave_cpu.export import export
from tests.onnx.models import RUNTIME, TOLERANCE
from tests.support import mocks
from tests.support.corpus import corpus_file, model_names, sample_inputs


def noise(*shape):
    return np.random.default_rng(shape).standard_normal(shape).astype(np.float32)


def model(inputs, body, outputs="y", **constants):
    """`inputs` and `body` are in ONNX's text form. Lists are constants of int64."""
    made = onnx.parser.parse_model(
        f'<ir_version: 9, opset_import: ["": 18]> g ({inputs}) => ({outputs}) {{ {body} }}'
    )
    for name, value in constants.items():
        array = np.int64(value) if isinstance(value, list | int) else value
        made.graph.initializer.append(onnx.numpy_helper.from_array(np.asarray(array), name))
    return made.SerializeToString()


def load(data, **options):
    return RUNTIME.load(data, backends=["builtin"], **options)


def peer(data, x):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    return onnxruntime.InferenceSession(data, options).run(None, {"x": x})[0]


def one_by_one(session, x, *shared):
    runs = [session.run(sample[None], *shared) for sample in x]
    return {name: np.concatenate([run[name] for run in runs]) for name in runs[0]}


def assert_same(found, expected, tolerance=TOLERANCE):
    assert found.shape == expected.shape
    assert_allclose(found, expected, rtol=tolerance, atol=tolerance)


def loops(data, shape):
    graph = RUNTIME.import_graph(data, shapes={"x": shape}, simplified=False).graph
    return any(body.name == "sample" for body in graph.walk())


def folding():
    return model("float[1,2,3] x", "r = Reshape(x, s) y = Softmax<axis=1>(r)", s=[1, -1, 2])


BRANCHES = "then_branch=t () => (u) { u = Neg(x) }, else_branch=e () => (v) { v = Abs(x) }"
LOOP = "b (i, bool go, float[1,4] v) => (bool on, w) { on = Identity(go) w = Add(v, x) }"
MIXING = {
    "folded into another axis": ("y = Reshape(x, s)", {"s": [1, -1, 2]}),
    "moved by a wildcard": ("y = Reshape(x, s)", {"s": [1, -1, 4]}),
    "a constant batch": ("y = Reshape(x, s)", {"s": [1, 2, 2]}),
    "softmax": ("y = Softmax<axis=0>(x)", {}),
    "running sum": ("y = CumSum(x, a)", {"a": 0}),
    "mean of all": ("m = ReduceMean(x) y = Sub(x, m)", {}),
    "first sample": ("y = Slice(x, a, b, a)", {"a": [0], "b": [1]}),
    "reversed": ("y = Slice(x, a, b, c, a)", {"a": [-1], "b": [-99], "c": [0]}),
    "joined": ("c = Concat<axis=0>(x, x) y = Reshape(c, s)", {"s": [-1, 8]}),
    "gram matrix": ("t = Transpose(x) y = MatMul(x, t)", {}),
    "its size as data": ("n = Size(x) f = Cast<to=1>(n) y = Div(x, f)", {}),
    "a row of a table each": (
        "n = Shape<end=1>(x) p = Slice(t, a, n) y = Add(x, p)",
        {"t": noise(8, 4), "a": [0]},
    ),
    "one range": ("q, s, z = DynamicQuantizeLinear(x) y = DequantizeLinear(q, s, z)", {}),
    "one branch": (
        f"m = ReduceSum<keepdims=0>(x) c = Less(m, z) y = If<{BRANCHES}>(c)",
        {"z": np.float32(0)},
    ),
    "a loop from a constant": (
        f"y = Loop<body={LOOP}>(n, go, v0)",
        {"n": 3, "go": np.bool_(True), "v0": noise(1, 4)},
    ),
}


@pytest.mark.parametrize("backends", [None, ["builtin"]])
@pytest.mark.parametrize("case", MIXING)
def test_a_batch_that_the_graph_would_mix_runs_sample_by_sample(case, backends):
    body, constants = MIXING[case]
    session = RUNTIME.load(model("float[1,4] x", body, **constants), backends=backends)
    for count in (2, 4):
        x = noise(count, 4)
        expected = one_by_one(session, x)["y"]
        assert_same(session.run(x)["y"], expected)
    assert session.run(x[:0])["y"].shape == (0, *expected.shape[1:])


CLASSIFIER = model(
    "float[1,2,6,6] x",
    """c = Conv<pads=[1,1,1,1]>(x, w) m = MaxPool<kernel_shape=[2,2], strides=[2,2]>(c)
    g = GlobalAveragePool(m) f = Flatten(g) p = MatMul(f, v) y = Softmax(p)""",
    w=noise(4, 2, 3, 3),
    v=noise(4, 5),
)


@pytest.mark.parametrize("shape", [(3, 2, 6, 6), (1, 2, 9, 4), (2, 2, 12, 7), ("n", 2, "h", "w")])
def test_a_classifier_carries_batches_and_image_sizes_with_no_loop(shape):
    assert not loops(CLASSIFIER, shape)


@pytest.mark.parametrize("backends", [None, ["builtin"]])
def test_every_way_to_run_gives_the_samples_one_by_one(backends):
    x = noise(3, 2, 3)
    session = RUNTIME.load(folding(), backends=backends)
    expected, buffer = one_by_one(session, x)["y"], np.empty((3, 3, 2), np.float32)
    assert session.run(x, into={"y": buffer})["y"] is buffer
    imported = RUNTIME.import_graph(folding(), shapes={"x": x.shape})
    others = [
        RUNTIME.load(folding(), backends=backends, shapes={"x": x.shape}),
        RUNTIME.load(folding(), backends=backends, shapes={"x": (None, 2, 3)}),
        RUNTIME.load(folding(), backends=backends, observers=[Profiler()]),
        RUNTIME.load(nnweave.GraphModel(imported.graph, ["x"], ["y"]), backends=backends),
    ]
    assert others[0].outputs[0].shape == expected.shape
    for y in (buffer, session.run_async(x).result()["y"], *(s.run(x)["y"] for s in others)):
        assert_same(y, expected)


def test_a_stream_of_batches_that_run_sample_by_sample_is_built_once():
    source = mocks.Model(lambda b, x: compose.reshape(b, x, (1, -1)), x=(1, 2, 3))
    session = mocks.load(source)
    session.run(noise(2, 2, 3))
    builds = source.builds
    for count in range(1, 40):
        assert_array_equal(session.run(noise(count, 2, 3))["y0"], noise(count, 2, 3).reshape(-1, 6))
    assert source.builds == builds


def test_a_batch_that_is_squeezed_away_only_when_it_is_one_is_stacked():
    data = model(
        "float[1,4,2,2] x", "g = GlobalAveragePool(x) s = Squeeze(g) y = Softmax<axis=0>(s)"
    )
    session = load(data)
    for count in (3, 4, 2):
        x = noise(count, 4, 2, 2)
        assert_same(session.run(x)["y"], np.stack([peer(data, sample[None]) for sample in x]))
    for size in (2, 3):
        assert session.run(noise(1, 4, size, size))["y"].shape == (4,)


def test_an_image_declared_as_one_pixel_may_be_padded():
    body = 'p = Pad<mode="edge">(x, q) y = Conv(p, w)'
    constants, x = {"q": [0, 0, 1, 1, 0, 0, 1, 1], "w": noise(4, 3, 3, 3)}, noise(1, 3, 8, 9)
    found = load(model("float[1,3,1,1] x", body, **constants)).run(x)["y"]
    assert_same(found, peer(model("float[1,3,8,9] x", body, **constants), x))


def test_the_samples_share_an_input_that_has_no_batch():
    data = model("float[1,4] x, float[4] z", "a = Mul(x, z) y = Reshape(a, s)", s=[1, -1, 2])
    session, x, z = load(data), noise(4, 4), noise(4)
    assert_same(session.run(x, z)["y"], one_by_one(session, x, z)["y"])


def test_a_dynamic_axis_as_long_as_the_batch_is_not_guessed_to_hold_it():
    data = model("float[1,4] x, float[m,4] z", "a = Mul(x, z) y = ReduceSum(a)")
    with pytest.raises(InputError, match='axis 0 of the input "x"'):
        load(data).run(noise(3, 4), noise(3, 4))


def test_dynamic_dimensions_are_the_users_to_choose():
    data, x = model("float[n,4] x", "y = Softmax<axis=0>(x)"), noise(3, 4)
    assert_same(load(data).run(x)["y"], peer(data, x))
    assert_same(load(data, shapes={"x": (1, 4)}).run(x)["y"], peer(data, x))


def test_samples_do_not_share_a_state():
    def accumulate(b, x):
        seen = b.add(
            ops.Add(), b.state("seen", np.zeros((1, 2), np.float32)), b.add(ops.ReduceSum((0,)), x)
        )
        b.update_state("seen", seen)
        return seen

    session = mocks.load(mocks.Model(accumulate, x=(1, 2)))
    with pytest.raises(InputError, match="share the model's state"):
        session.run(noise(3, 2))
    assert_array_equal(session.run(noise(1, 2))["y0"], noise(1, 2))


def recurrent(steps):
    body = "y = RNN<hidden_size=2>(x, w, r)"
    return model(f"float[{steps},1,3] x", body, w=noise(1, 2, 3), r=noise(1, 2, 2))


def test_a_recurrent_layer_takes_any_length_and_batch():
    for shape in [(7, 1, 3), (5, 4, 3), (1, 1, 3)]:
        x = noise(*shape)
        found = load(recurrent(5)).run(x)["y"]
        expected = [peer(recurrent(len(x)), x[:, [row]]) for row in range(shape[1])]
        assert_same(found, np.concatenate(expected, axis=2))


def test_one_step_of_time_is_not_taken_for_a_batch():
    with pytest.raises(InputError, match=r"axis 0 .*\(RNN\).*time"):
        load(recurrent(1)).run(noise(3, 1, 3))


COUNTED = """Loop<body=b (int64 i, bool go, v) => (bool on, u) {
    on = Identity(go) r = Gather<axis=1>(x, i) u = Add(v, r) }>"""
POOL = "AveragePool<kernel_shape=[4,4], strides=[4,4]>"
OPERANDS = {
    "w": noise(192, 2),
    "positions": noise(1, 4, 2),
    "v0": noise(1),
    "true": np.bool_(True),
    "four": 4,
    "one": [1],
    "six": [6],
    "count": np.float32(6),
    "indices": [5, 2],
}


@pytest.mark.parametrize(
    ("declared", "given", "body", "target", "axis", "operator"),
    [
        ("1,3,8,8", (1, 8, 8, 3), "f = Flatten(x) y = MatMul(f, w)", [], 1, "MatMul"),
        ("1,2,6", (1, 3, 4), "y = Reshape(x, s)", [1, 3, 4], 1, "Reshape"),
        ("1,4", (1, 8), "y = Reshape(x, s)", [-1, 4], 1, "Reshape"),
        ("n,1", (1, 2), "y = Reshape(x, s)", [-1, 1], 1, "Reshape"),
        ("1,4,6", (1, 8, 6), "y = Reshape(x, s)", [1, 4, 2, -1], 1, "Reshape"),
        ("1,4,2", (1, 1, 2), "y = Add(x, positions)", [], 1, "Add"),
        ("1,1,2,2", (1, 1, 3, 2), "y = Resize(x, , , s)", [1, 1, 4, 4], 2, "Resize"),
        ("1,6", (1, 9), "y = Slice(x, one, six, one)", [], 1, "Slice"),
        ("1,6", (1, 9), "y = Gather<axis=1>(x, indices)", [], 1, "Gather"),
        ("1,1,4,4", (1, 1, 6, 4), f"y = {POOL}(x)", [], 2, "AveragePool"),
        ("1,6", (1, 9), "t = ReduceSum(x, one) y = Div(t, count)", [], 1, "Div"),
        ("1,4", (1, 6), f"y = {COUNTED}(four, true, v0)", [], 1, "Gather"),
        ("1,1,4", (1, 3, 4), "t = Transpose<perm=[0,2,1]>(x) y = MatMul(x, t)", [], 1, "MatMul"),
        ("2,4", (4, 4), "y = Softmax<axis=0>(x)", [], 0, "Softmax"),
        ("1,4", (2, 4), "y = ReduceMax<keepdims=0>(x)", [], 0, "ReduceMax"),
    ],
)
def test_a_refusal_names_the_input_axis_and_operator(declared, given, body, target, axis, operator):
    data = model(f"float[{declared}] x", body, s=target, **OPERANDS)
    attempts = [
        lambda: load(data).run(noise(*given)),
        lambda: load(data, shapes={"x": given}),
        lambda: RUNTIME.import_graph(data, shapes={"x": given}),
        lambda: export(data, shapes={"x": given}),
    ]
    for attempt in attempts:
        with pytest.raises(InputError, match=rf'axis {axis} of the input "x".*\({operator}\)'):
            attempt()


class Network:
    """Random layers on `[1, channels, height, width]`, with the constants that tracing would leave.

    One seed gives the same layers and weights for any size of image.
    """

    def __init__(self, seed, shape):
        self.rng, self.shape = np.random.default_rng(seed), list(shape)
        self.lines, self.constants, self.top = [], {}, "x"
        layers = [self.conv, self.pool, self.mix, self.resize, self.crop, self.tokens, self.gate]
        for _ in range(self.rng.integers(1, 4)):
            self.rng.choice(layers)()
        self.rng.choice([self.anchors, self.global_pool, self.dense, self.conv])()
        body = " ".join([*self.lines, f"y = Identity({self.top})"])
        self.data = model(f"float{list(shape)} x", body, **self.constants)

    def add(self, operator, *operands):
        names = [self.top]
        for operand in operands:
            names.append(operand if isinstance(operand, str) else f"c{len(self.constants)}")
            if not isinstance(operand, str):
                self.constants[names[-1]] = operand
        self.top = f"t{len(self.lines)}"
        self.lines.append(f"{self.top} = {operator}({', '.join(names)})")

    def reshape(self, *shape):
        """An exporter may have kept any one size as -1."""
        wildcard = self.rng.integers(len(shape) + 1)
        self.add("Reshape", [-1 if axis == wildcard else size for axis, size in enumerate(shape)])

    def conv(self):
        self.add("Conv<pads=[1,1,1,1]>", noise(4, self.shape[1], 3, 3) / 4)
        self.shape[1] = 4

    def pool(self):
        self.add("MaxPool<kernel_shape=[3,3], strides=[2,2], pads=[1,1,1,1]>")
        self.shape[2:] = [(size + 1) // 2 for size in self.shape[2:]]

    def mix(self):
        axis = int(self.rng.integers(4))
        self.add(*[(f"Softmax<axis={axis}>",), ("CumSum", axis)][self.rng.integers(2)])

    def gate(self):
        image = self.top
        self.add("ReduceMean", [[2, 3], [0, 2, 3], [1]][self.rng.integers(3)])
        self.add("Mul", image)

    def resize(self):
        self.shape[2:] = [2 * size for size in self.shape[2:]]
        by_scale, by_size = ("", np.float32([1, 1, 2, 2])), ("", "", list(self.shape))
        self.add("Resize", *[by_scale, by_size][self.rng.integers(2)])

    def crop(self):
        self.add("Pad", [0, 0, 0, 1, 0, 0, 0, 1])
        self.add("Slice", [2], [[self.shape[3] + 2, 2**40][self.rng.integers(2)]], [3])

    def tokens(self):
        _, channels, height, width = self.shape
        self.reshape(1, channels, height * width)
        self.add("Softmax<axis=2>")
        self.reshape(*self.shape)

    def anchors(self):
        self.add("Transpose<perm=[0,2,3,1]>")
        self.reshape(1, math.prod(self.shape) // 2, 2)

    def global_pool(self):
        window = self.shape[2:]
        pools = ["GlobalAveragePool", f"AveragePool<kernel_shape={window}, strides={window}>"]
        self.add(pools[self.rng.integers(2)])
        self.reshape(1, self.shape[1])

    def dense(self):
        """Its weights are for one size of image, so each size gets others."""
        self.add("Flatten")
        weights = np.random.default_rng(self.shape).standard_normal((math.prod(self.shape), 3))
        self.add("MatMul", np.float32(weights / len(weights)))


DECLARED = (1, 2, 6, 8)
SIZES = [(1, 2, 8, 6), (1, 2, 12, 8), (1, 2, 6, 16), (1, 2, 3, 4), (1, 2, 4, 12), (1, 2, 7, 9)]


@pytest.mark.parametrize("seed", range(40))
def test_a_batch_for_a_random_network_is_its_samples_stacked(seed):
    data, x = Network(seed, DECLARED).data, noise(2 + seed % 3, *DECLARED[1:])
    assert_same(load(data).run(x)["y"], np.concatenate([peer(data, sample[None]) for sample in x]))


def test_other_sizes_for_a_random_network_are_right_or_refused():
    accepted = 0
    for seed in range(250):
        session = load(Network(seed, DECLARED).data)
        for shape in SIZES:
            try:
                found = session.run(noise(*shape))["y"]
            except InputError:
                continue
            assert_same(found, peer(Network(seed, shape).data, noise(*shape)))
            accepted += 1
    assert 250 < accepted < 1250


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=() if name.startswith("face_detection") else pytest.mark.slow)
        for name in model_names()
    ],
)
def test_a_published_model_with_a_fixed_batch_gives_its_samples_stacked(name):
    session = nnweave.load(corpus_file(name))
    if session.inputs[0].shape[0] != 1:
        pytest.skip("its batch is dynamic")
    samples = [sample_inputs(name, turn)[0] for turn in range(3)]
    alone = [session.clone().run(sample) for sample in samples]
    for output, found in session.run(np.concatenate(samples)).items():
        expected = np.concatenate([run[output] for run in alone])
        # A batch may be summed in another order; integers have no rounding to differ by.
        tolerance = 1e-4 * np.abs(expected).max() if found.dtype.kind == "f" else 0
        assert found.shape == expected.shape
        assert_allclose(found, expected, rtol=0, atol=tolerance)
