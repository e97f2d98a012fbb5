"""Inputs and outputs bound as state, against ONNX Runtime fed with its own outputs."""

import pickle
import tracemalloc
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx.parser
import pytest

import nnweave
from nnweave.errors import ConfigError, ExecutionError, InputError
from nnweave.passes import caches
from tests.tflite.harness import Net, Operand, out

onnxruntime = pytest.importorskip("onnxruntime")

HEADER = '<ir_version: 10, opset_import: ["": 21, "com.microsoft": 1]>'
EDGES = """(float[B, 2, N, 8] x, float[B, 2, P, 8] past)
    => (float[B, 2, N, 8] y, float[B, 2, T, 8] present)"""
ATTEND = """
    keys = Transpose <perm = [0, 1, 3, 2]> (present)
    scores = MatMul (x, keys)
    weights = Softmax (scores)
    y = MatMul (weights, present)
"""
APPENDING = f"g {EDGES} {{ new = Tanh (x) present = Concat <axis = 2> (past, new) {ATTEND} }}"
PREPENDING = f"g {EDGES} {{ present = Concat <axis = 2> (x, past) {ATTEND} }}"
SLIDING = f"""g {EDGES} <int64[1] first = {{-5}}, int64[1] end = {{9999}}, int64[1] axis = {{2}}> {{
    all = Concat <axis = 2> (past, x) present = Slice (all, first, end, axis) {ATTEND} }}"""
GROUPED = """g (float[1, N, 32] q, float[1, N, 16] k, int32[1] last, int64[1, T] mask,
    float[1, 2, {size}, 8] past, float[1, 2, {size}, 8] past_value)
    => (float[1, N, 32] y, float[1, 2, U, 8] present, float[1, 2, U, 8] present_value) {{
    length = Shape <start = 1> (mask)
    scalar = Squeeze (length)
    total = Cast <to = 6> (scalar)
    v = Sin (k)
    y, present, present_value = com.microsoft.GroupQueryAttention <num_heads = 4, kv_num_heads = 2>
        (q, k, v, past, past_value, last, total) }}"""
PAIR = {"past": "present"}
PLACEMENTS = [
    {"backends": ["cpu"], "strict": True},
    {"backends": ["builtin"]},
    {"backends": ["acl_sim", "cpu"], "executor": "parallel"},
    {"backends": ["cpu", "builtin"], "placement": {"Concat": "builtin"}, "executor": "dataflow"},
]


def model(text):
    return onnx.parser.parse_model(HEADER + text).SerializeToString()


def steps(lengths, batch=1, seed=0):
    rng = np.random.default_rng(seed)
    return [rng.standard_normal((batch, 2, n, 8), np.float32) for n in lengths]


def expected(text, inputs):
    peer, past = onnxruntime.InferenceSession(model(text)), inputs[0][:, :, :0]
    for x in inputs:
        y, past = peer.run(None, {"x": x, "past": past})
        yield y


def assert_close(found, wanted):
    np.testing.assert_allclose(found["y"], wanted, atol=1e-5)  # float32 sums in another order


@pytest.fixture(autouse=True)
def small_buffers(monkeypatch):
    monkeypatch.setattr(caches, "CAPACITY_STEP", 4)


@pytest.mark.parametrize("options", PLACEMENTS, ids=str)
@pytest.mark.parametrize("text", [APPENDING, PREPENDING, SLIDING], ids=["end", "start", "window"])
def test_a_cache_grows_as_if_it_were_fed_back(text, options):
    session = nnweave.load(model(text), states=PAIR, **options)
    assert [spec.name for spec in (*session.inputs, *session.outputs)] == ["x", "y"]
    inputs = steps([3, 1, 1, 6, 1, 1], batch=2)
    for x, y in zip(inputs, expected(text, inputs), strict=True):
        assert_close(session.run(x), y)
    assert session.state_length == (5 if text is SLIDING else 13)


@pytest.mark.parametrize("size", ["P", 16])
@pytest.mark.parametrize("options", PLACEMENTS[:3], ids=str)
def test_grouped_query_attention(size, options):
    file, rng = model(GROUPED.format(size=size)), np.random.default_rng(1)
    session = nnweave.load(file, states=PAIR | {"past_value": "present_value"}, **options)
    peer, total = onnxruntime.InferenceSession(file), 0
    key = value = np.zeros((1, 2, 0 if size == "P" else size, 8), np.float32)
    for count in (5, 1, 1, 1, 1):
        total += count
        feed = {
            "q": rng.standard_normal((1, count, 32), np.float32),
            "k": rng.standard_normal((1, count, 16), np.float32),
            "last": np.int32([total - 1]),
            "mask": np.ones((1, total), np.int64),
        }
        y, key, value = peer.run(None, feed | {"past": key, "past_value": value})
        assert_close(session.run(feed), y)


def test_the_old_rows_are_neither_copied_nor_moved(monkeypatch):
    monkeypatch.setattr(caches, "CAPACITY_STEP", 1024)
    text = """g (float[2, N, 64] x, float[2, P, 64] past)
        => (float[2, N, 64] y, float[2, T, 64] present)
        { y = Tanh (x) present = Concat <axis = 1> (past, x) }"""
    session = nnweave.load(model(text), states=PAIR, backends=["cpu"], strict=True)
    session.run(np.ones((2, 1000, 64), "f"))
    tracemalloc.start()
    session.run(np.ones((2, 2, 64), "f"))
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    cache_bytes = 2 * 1000 * 64 * 4
    assert peak < cache_bytes / 4
    assert sum(arena.size for arena in session.memory_plan()) < cache_bytes / 4


@pytest.mark.parametrize("text", [APPENDING, GROUPED.format(size="P")], ids=["concat", "grouped"])
def test_a_cache_of_float16_is_updated_in_place_too(text):
    pairs = PAIR if text is APPENDING else PAIR | {"past_value": "present_value"}
    whole = nnweave.load(model(text), states=pairs)
    halves = nnweave.load(model(text.replace("float[", "float16[")), states=pairs)
    rng = np.random.default_rng(2)
    for total in range(2, 12, 2):
        q, k = (rng.standard_normal((1, 2, n)).astype(np.float16) for n in (32, 16))
        x = (
            [q[..., :16].reshape(1, 2, 2, 8)]
            if text is APPENDING
            else [q, k, [total - 1], [[1] * total]]
        )
        # Keys, values and the result are each rounded to 11 bits.
        np.testing.assert_allclose(halves.run(*x)["y"], whole.run(*x)["y"], atol=1e-2)
    assert all(state.next_length for state in halves._runner.specializer.latest.states)


def test_a_tflite_cache_of_a_fixed_size():
    net = Net()
    rows, start = np.ones((1, 1, 2, 4), "f"), np.int32([0, 0, 0, 0])
    cache = net.input(np.zeros((1, 6, 2, 4), "f"))
    updated = net.apply(
        "DYNAMIC_UPDATE_SLICE",
        cache,
        net.input(rows),
        net.input(start),
        to=out(np.float32, shape=(1, 6, 2, 4)),
    )
    net.returns(updated, net.apply("NEG", updated, to=out(np.float32, shape=(1, 6, 2, 4))))
    plain = nnweave.load(net.model())
    session = nnweave.load(net.model(), states={plain.inputs[0].name: plain.outputs[0].name})
    wanted = np.zeros((1, 6, 2, 4), "f")
    for row in (0, 1, 2, 1, 5, 5):
        start[1], wanted[:, row] = row, -(rows := rows + 1)
        (found,) = session.run(rows, start).values()
        assert found.tolist() == wanted.tolist()


def test_truncating_cloning_pickling_and_resetting():
    session = nnweave.load(model(APPENDING), states=PAIR)
    first, wrong, second, third = steps([5, 6, 2, 1])
    wanted = list(expected(APPENDING, [first, second, third]))
    session.run(first)
    session.run(wrong)
    session.truncate_state(5)
    assert_close(session.run(second), wanted[1])
    for copy in (session.clone(), pickle.loads(pickle.dumps(session)), session):
        assert copy.state_length == 7
        assert_close(copy.run(third), wanted[2])
    session.reset()
    assert_close(session.run(first), wanted[0])
    with pytest.raises(InputError, match="length is 5, so it cannot be 6"):
        session.truncate_state(6)


def test_a_pickle_whose_buffers_are_read_only():
    session, buffers = nnweave.load(model(APPENDING), states=PAIR), []
    first, second = steps([4, 1])  # the first fills a buffer exactly
    session.run(first)
    stream = pickle.dumps(session, 5, buffer_callback=buffers.append)
    copy = pickle.loads(stream, buffers=[bytes(buffer) for buffer in buffers])
    copy.truncate_state(3)
    assert_close(copy.run(second), [*expected(APPENDING, [first[:, :, :3], second])][1])


def test_a_run_that_fails_after_appending_changes_nothing():
    text = """g (float[1, N] x, float[1, P] past, int64[1] at)
        => (float[1, 1] y, float[1, T] present)
        { present = Concat <axis = 1> (past, x) y = Gather <axis = 1> (present, at) }"""
    session = nnweave.load(model(text), states=PAIR)
    session.run(np.float32([[1, 2]]), [0])
    with pytest.raises(ExecutionError):
        session.run(np.float32([[3]]), [3])
    assert session.state_length == 2
    assert session.run(np.float32([[4]]), [-1])["y"] == 4
    assert session.run(np.float32([[5]]), [2])["y"] == 4


def test_rows_that_another_reader_needs_are_not_replaced_early():
    text = """g (float[1] x, int64[1] at, float[4] past) => (float[4] y, float[4] present)
        { present = ScatterElements (past, at, x) y = Sub (present, past) }"""
    session = nnweave.load(model(text), states=PAIR)
    for x, at, wanted in [(3, 1, [0, 3, 0, 0]), (5, 1, [0, 2, 0, 0]), (1, 3, [0, 0, 0, 1])]:
        assert session.run(np.float32([x]), [at])["y"].tolist() == wanted


def test_a_recurrent_state_follows_the_batch():
    text = "g (float[B, 2] x, float[B, 2] past) => (float[B, 2] y, float[B, 2] present)"
    session = nnweave.load(
        model(text + "{ present = Add (past, x) y = Neg (present) }"), states=PAIR
    )
    for turn in range(1, 8):
        for batch in (1, 3):
            assert session.run(np.ones((batch, 2), "f"))["y"].tolist() == [[-turn] * 2] * batch
    session.reset()
    assert session.run(np.ones((3, 2), "f"))["y"].max() == -1


def test_runs_from_many_threads_each_append_once():
    text = """g (float[N] x, float[P] past) => (float y, float[T] present)
        { present = Concat <axis = 0> (past, x) y = ReduceSum <keepdims = 0> (present) }"""
    session = nnweave.load(model(text), states=PAIR)
    with ThreadPoolExecutor(4) as pool:
        sums = [float(found["y"]) for found in pool.map(session.run, np.ones((200, 1), "f"))]
    assert sorted(sums) == list(range(1, 201))


def test_another_batch_needs_a_reset():
    session = nnweave.load(model(APPENDING), states=PAIR)
    session.run(*steps([3]))
    with pytest.raises(InputError, match=r"\[2, 2, 3, 8\], but it holds \[1, 2, 3, 8\]"):
        session.run(*steps([1], batch=2))
    session.reset()
    assert session.run(*steps([1], batch=2))["y"].shape == (2, 2, 1, 8)


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        ({"states": {"pasts": "present"}}, 'no input "pasts"; did you mean "past"'),
        ({"states": {"past": "x"}}, 'no output "x"'),
        ({"states": ["past"]}, "must map inputs' names to outputs' names"),
        ({"states": PAIR, "shapes": {"past": ("B", 2, "P", "W")}}, 'gives "P" and "W"'),
    ],
)
def test_a_bad_pair_is_named(options, complaint):
    with pytest.raises(ConfigError, match=complaint):
        nnweave.load(model(APPENDING), **options)


@pytest.mark.parametrize("batch", ["?", 1])
def test_an_unnamed_batch_is_not_taken_for_a_cache(batch):
    file = model(f"""g (float[{batch}, 2] x, float[?, 2] past) => (float[?, 2] y,
        float[?, 2] present) {{ present = Add (past, x) y = Neg (present) }}""")
    with pytest.raises(ConfigError, match=r'axis 0 of "past".*never grows'):
        nnweave.load(file, states=PAIR).run(np.ones((1, 2), "f"))
    session = nnweave.load(file, states=PAIR, shapes={"x": ("B", 2), "past": ("B", 2)})
    assert [session.run(np.ones((1, 2), "f"))["y"].min() for _ in range(2)] == [-1, -2]


def test_a_growing_state_with_an_input_that_has_a_default():
    text = """g (float[N] x, float[P] past, float gain) => (float[T] y, float[T] present)
        <float gain = {2}> { new = Mul (x, gain) present = Concat <axis = 0> (past, new)
        y = Abs (present) }"""
    session, gains = nnweave.load(model(text), states=PAIR), [2, 3, 4, 2, 2, 5, 6]
    assert session.run(np.ones(0, "f"))["y"].size == 0
    for count, gain in enumerate(gains, 1):
        feed = {"x": np.ones(1, "f")} | ({} if gain == 2 else {"gain": np.float32(gain)})
        assert session.run(feed)["y"].tolist() == gains[:count]
    with pytest.raises(InputError, match='no input "gains"'):
        session.run(feed | {"gains": 1.0})


def test_giving_an_input_that_has_a_default_leaves_no_cycle():
    text = "g (float[N] x, float gain) => (float[N] y) <float gain = {2}> { y = Mul (x, gain) }"
    session, gain = nnweave.load(model(text)), np.array(3, "f")
    session.run({"x": [1.0], "gain": gain})
    reference = weakref.ref(x := np.ones(1, "f"))
    session.run({"x": x, "gain": gain})
    del x
    assert reference() is None


def two_logs():
    """The signatures `a` and `b` each append to a state of their own, and `ab` to both."""
    file, vector = None, Operand(np.ones(1, "f"), fields={"shape_signature": [-1]})
    for names in ("a", "b", "ab"):
        file = (net := Net(file)).file
        x, *pasts = (net.input(vector) for _ in f"x{names}")
        presents = [net.apply("CONCATENATION", past, x, axis=0) for past in pasts]
        net.returns(net.apply("NEG", presents[0]), *presents)
        net.graph.sign(names, ["x", *names], ["y", *names.upper()])
    return net.model()


def test_signatures_with_other_growing_states_have_other_lengths():
    def options(names):
        shapes = {"x": ["N"]} | {name: ["P"] for name in names}
        return {"states": {name: name.upper() for name in names}, "shapes": shapes}

    def append(session, *values):
        return (-session.run(np.float32(values))["y"]).tolist()

    a = nnweave.load(two_logs(), signature="a", **options("a"))
    b, both = (a.signature(names, **options(names)) for names in ("b", "ab"))
    assert append(a, 1, 2, 3) == [1, 2, 3]
    assert append(b, 4) == [4]
    assert (a.state_length, b.state_length) == (3, 1)
    with pytest.raises(InputError, match=r'"b" to be \[3\], but it holds \[1\]'):
        append(both, 5)
    a.truncate_state(1)
    assert append(both, 6) == [1, 6]
    assert append(b, 7) == [4, 6, 7]
    with pytest.raises(InputError, match=r'"a" to be \[3\], but it holds \[2\]'):
        append(both, 8)
    b.truncate_state(0)
    assert append(pickle.loads(pickle.dumps(a)), 9) == append(a, 9) == [1, 6, 9]
