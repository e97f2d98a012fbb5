"""Streams of shapes that the session has never seen."""

import gc
import sys
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from onnx import parser

import nnweave
from nnweave import compose, ops
from nnweave.errors import InputError, LimitError
from nnweave.session.compiler import Compiler, Specialization
from nnweave_builtin.observers import Profiler
from tests.support import peers
from tests.support.mocks import Model

CLOSE = {"rtol": 1e-5, "atol": 1e-5}
"""Sums of up to some hundred float32 numbers near 1, in another order."""

IMAGE = """g (float[n, 2, h, w] x) => (float[] y) {{
    pads = Constant<value = int64[8] {{0, 0, 3, 1, 0, 0, 2, 4}}>()
    padded = Pad<mode = "{mode}">(x, pads)
    pooled = AveragePool<kernel_shape = [3, 3], pads = [1, 1, 1, 1], strides = [2, 2]>(padded)
    scales = Constant<value = float[4] {{1, 1, {scale}, 2}}>()
    large = Resize<mode = "nearest", {resizing}>(pooled, , scales)
    mean = GlobalAveragePool(large)
    y = Sub(large, mean)
}}"""
SENTENCE = """g (float[n, t, 4] x) => (float[] y, int64[] sizes, float[] kept) {
    sizes = Shape(x)
    zero = Constant<value = int64 {0}>()
    one = Constant<value = int64 {1}>()
    length = Gather(sizes, one)
    places = Range(zero, length, one)
    bias = Cast<to = 1>(places)
    keys = Transpose<perm = [0, 2, 1]>(x)
    scores = MatMul(x, keys)
    biased = Sub(scores, bias)
    weights = Softmax(biased)
    y = MatMul(weights, x)
    kept = Constant<value = float[2] {1, 2}>()
}"""
STAGES = """g (float[n, t, 4] x) => (float[] y) {
    zero = Constant<value = float {0}>()
    positive = Greater(x, zero)
    found = NonZero(positive)
    again = NonZero(positive)
    twice = Add(found, again)
    y = Cast<to = 1>(twice)
}"""
BRANCH = """g (float[n, t, 4] x) => (float[] y) {
    sizes = Shape(x)
    one = Constant<value = int64 {1}>()
    nine = Constant<value = int64 {9}>()
    length = Gather(sizes, one)
    short = Less(length, nine)
    long = Not(short)
    y = If(long) <
        then_branch = a () => (float[] z) { z = ReduceMax<keepdims = 0>(x) },
        else_branch = b () => (float[] z) { z = Neg(x) }>
}"""
MERGED = """g (float[n, t] x, float[n, p] past, bool[1] use_cache_branch) => (float[] present) {
    present = If(use_cache_branch) <
        then_branch = a () => (float[] z) { z = Concat<axis = 1>(past, x) },
        else_branch = b () => (float[] z) { z = Relu(x) }>
}"""


@pytest.fixture
def saved(tmp_path):
    def save(text):
        model = parser.parse_model('<ir_version: 9, opset_import: ["" : 19]>' + text)
        for output in model.graph.output:
            output.type.tensor_type.ClearField("shape")
        (path := tmp_path / "model.onnx").write_bytes(model.SerializeToString())
        return path

    return save


@pytest.fixture
def compiled(monkeypatch):
    """The specializations that have been compiled."""
    made, compile_ = [], Compiler.compile

    def noting(*arguments):
        if isinstance(result := compile_(*arguments), Specialization):
            made.append(result.signature)
        return result

    monkeypatch.setattr(Compiler, "compile", noting)
    return made


def stream(shape, count=40):
    rng = np.random.default_rng(0)
    sizes = (
        [dim if isinstance(dim, int) else rng.choice(dim) for dim in shape] for _ in range(count)
    )
    return [rng.normal(size=size).astype(np.float32) for size in sizes]


def sentences():
    return stream((range(1, 5), range(1, 40), 4))


def assert_agrees(session, path, inputs):
    peer = peers.start_onnxruntime(path)
    for x in inputs:
        # The second call takes the Python path, as any option does.
        for results in (session.run(x), session.run(x, timeout=60)):
            for found, expected in zip(results.values(), peer([x]), strict=True):
                assert found.shape == expected.shape
                np.testing.assert_allclose(found, expected, **CLOSE)


@pytest.mark.parametrize(
    ("mode", "scale", "resizing"),
    [
        ("reflect", 3, 'coordinate_transformation_mode = "asymmetric", nearest_mode = "floor"'),
        ("edge", 4, 'coordinate_transformation_mode = "half_pixel"'),
        ("wrap", 1.5, 'coordinate_transformation_mode = "asymmetric", nearest_mode = "ceil"'),
    ],
)
def test_size_tables_follow_the_shapes(saved, compiled, mode, scale, resizing):
    path = saved(IMAGE.format(mode=mode, scale=scale, resizing=resizing))
    session = nnweave.load(path, cache=False)
    assert_agrees(session, path, stream((range(1, 3), 2, range(5, 20), range(5, 20))))
    assert len(compiled) <= 2  # a scale that is no whole number gives a size from data


@pytest.mark.parametrize("mode", ["reflect", "symmetric", "wrap", "edge"])
def test_a_border_may_be_wider_than_its_axis(mode):
    session = nnweave.load(Model(lambda b, x: b.add(ops.Pad(((4, 3),), mode), x), x=("n",)))
    for size in range(1, 8):
        x = np.arange(size, dtype=np.float32)
        np.testing.assert_array_equal(session.run(x)["y0"], np.pad(x, (4, 3), mode))


@pytest.mark.parametrize(("text", "most"), [(SENTENCE, 1), (STAGES, 1), (BRANCH, 3)])
def test_a_stream_agrees_with_onnx_runtime_and_compiles_no_more(saved, compiled, text, most):
    path = saved(text)
    assert_agrees(nnweave.load(path, cache=False), path, sentences())
    assert len(compiled) <= most


def test_a_stream_agrees_with_specializations_for_its_exact_shapes(saved):
    session = nnweave.load(path := saved(SENTENCE))
    for x in sentences()[:4]:
        exact = nnweave.load(path, shapes={"x": x.shape}).run(x)
        np.testing.assert_allclose(session.run(x)["y"], exact["y"], **CLOSE)


def test_each_outcome_of_a_branch_is_compiled_once_and_cached(saved, compiled, tmp_path):
    path, inputs = saved(BRANCH), stream((1, range(1, 40), 4))
    for _ in ("cold", "warm"):
        assert_agrees(nnweave.load(path, cache_dir=tmp_path / "cache"), path, inputs)
        assert len(compiled) == 3  # with that for the first shape


@pytest.mark.parametrize("kind", ["And", "Or", "Xor", "Not"])
def test_a_branch_may_test_the_bits_of_a_size(saved, kind):
    operands = "length" if kind == "Not" else "length, one"
    test = f"bits = Bitwise{kind}({operands})  rest = Mod(bits, nine)  short = Equal(one, rest)"
    path = saved(BRANCH.replace("short = Less(length, nine)", test))
    inputs = [np.ones((1, length, 4), np.float32) for length in (1, 2, 3, 7, 10, 11)]
    assert_agrees(nnweave.load(path, backends=["builtin"]), path, inputs)


def test_a_merged_decoder_compiles_nothing_after_its_load(saved, compiled):
    session = nnweave.load(saved(MERGED), cache=False)
    assert len(compiled) == 2
    for batch, empty in [(1, (1, 0)), (3, (3, 0)), (2, (1, 1))]:
        past = np.zeros(empty, np.float32)
        for step in range(4):
            x = np.full((batch, 1), step, np.float32)
            past = session.run(x, past, np.array([step > 0]))["present"]
            assert f"= {[step > 0]}" in str(session.explain())
        assert past.tolist() == [[0, 1, 2, 3]] * batch
    assert len(compiled) == 2


def test_a_shape_stays_with_the_specialization_that_first_took_it(saved):
    session = nnweave.load(saved(MERGED.replace("[n, t]", "[1, 1]").replace("[n, p]", "[1, 3]")))

    def run(length, flag):
        session.run(np.ones((1, 1), np.float32), np.ones((1, length), np.float32), np.array([flag]))
        return str(session.explain())

    first = [run(3, flag) for flag in (False, True)]
    assert run(4, True) not in first
    assert [run(3, flag) for flag in (False, True)] == first


def test_a_new_shape_runs_no_python(saved):
    session, inputs, calls = nnweave.load(saved(SENTENCE)), sentences(), []
    session.run(np.ones((5, 40, 4), np.float32))  # for a large enough arena
    sys.setprofile(lambda frame, event, _: event == "call" and calls.append(frame))
    for x in inputs:
        session.run(x)
    sys.setprofile(None)
    assert not calls


def test_outputs_that_are_constants_are_copies(saved):
    session, (x, *_) = nnweave.load(saved(SENTENCE)), sentences()
    session.run(x)["kept"][:] = 0
    assert list(results := session.run(x)) == ["y", "sizes", "kept"]
    assert results["kept"].tolist() == [1, 2]


def test_threads_may_bring_other_shapes_at_once(saved):
    session, inputs = nnweave.load(saved(SENTENCE)), sentences()
    expected = [session.run(x)["y"] for x in inputs]
    with ThreadPoolExecutor(4) as threads:
        for found, y in zip(threads.map(session.run, inputs * 20), expected * 20, strict=True):
            np.testing.assert_array_equal(found["y"], y)


@pytest.mark.parametrize("options", [{}, {"timeout": 60}], ids=["native", "python"])
def test_memory_stays_flat_over_many_shapes(options):
    session = nnweave.load(Model(lambda b, x: b.add(ops.Softmax(0), x), x=("n",)))
    space = np.ones(3000, np.float32)

    def footprint(sizes):
        for size in sizes:
            session.run(space[:size], **options)
        gc.collect()
        return tracemalloc.get_traced_memory()[0]

    tracemalloc.start()
    try:
        before, after = footprint(range(3000, 2400, -1)), footprint(range(2400, 1800, -1))
    finally:
        tracemalloc.stop()
    assert after - before < 50_000  # a table for each shape would take five times that


def test_limits_hold_for_each_shape():
    def outer(b, x):
        square = b.add(ops.Mul(), compose.unsqueeze(b, x, [1]), x)
        return compose.reduce(b, ops.ReduceSum, b.add(ops.Softmax(1), square), [0], keepdims=False)

    for limit in ("memory_bytes", "tensor_bytes"):
        model = Model(
            outer if limit == "memory_bytes" else lambda b, x: b.add(ops.Neg(), x), x=("n",)
        )
        session = nnweave.load(model, limits={limit: 100_000})
        assert session.run(np.ones(8, np.float32))["y0"].shape == (8,)
        with pytest.raises(LimitError, match=limit):
            session.run(np.ones(30_000, np.float32))


def test_a_shape_that_breaks_a_guard_is_refused_by_name():
    session = nnweave.load(Model(lambda b, x, z: b.add(ops.Add(), x, z), x=("n",), z=("m",)))
    assert session.run(*np.ones((2, 3), np.float32))["y0"].sum() == 6
    with pytest.raises(InputError, match="do not fit"):
        session.run(np.ones(3, np.float32), np.ones(4, np.float32))


def test_the_memory_plan_is_that_of_the_latest_shape(saved):
    session, sizes = nnweave.load(saved(SENTENCE)), []
    for length in (500, 3, 500):
        session.run(np.ones((1, length, 4), np.float32))
        sizes.append(sum(arena.size for arena in session.memory_plan()))
    assert sizes[1] < sizes[0] == sizes[2]


SKIP = """g (float[n, h, w] x, float[n, i, j] skip) => (float[] y) {
    active = Relu(x)
    negative = Neg(skip)
    y = Add(active, negative)
}"""


def test_sizes_that_are_equal_only_by_a_guard_share_a_kernel(saved):
    profiler = Profiler()
    session = nnweave.load(saved(SKIP), backends=["cpu"], observers=[profiler])
    rng = np.random.default_rng(0)
    for sizes in ((6, 38), (6, 38)), ((1, 1), (3, 5)), ((4, 1), (1, 19)), ((2, 3), (2, 3)):
        x, skip = (rng.standard_normal((2, *size), np.float32) for size in sizes)
        profiler.clear()
        np.testing.assert_array_equal(session.run(x, skip)["y"], np.maximum(x, 0) - skip)
    assert [len(row.origins) for row in profiler.rows()] == [3]
    with pytest.raises(nnweave.Error):
        session.run(np.ones((2, 6, 7), "f"), np.ones((2, 6, 8), "f"))


@pytest.mark.parametrize("way", ["timeout", "into"])
def test_a_shape_stays_with_its_specialization_however_it_first_came(way):
    """A wider one may add in another order, and so change the last bits."""
    session = nnweave.load(Model(lambda b, x: b.add(ops.Neg(), x), x=(1, 1, 1)))
    narrow, wide = np.ones((2, 1, 1), np.float32), np.ones((2, 3, 4), np.float32)
    session.run(narrow, **{way: 60 if way == "timeout" else {"y0": np.empty_like(narrow)}})
    first = session.explain().notes
    session.run(wide)
    assert session.explain().notes != first
    session.run(narrow)
    assert session.explain().notes == first
