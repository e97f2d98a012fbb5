"""The reference fallback: its answers, and that no file can make it run away."""

import os
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import pytest

import nnweave
from nnweave.errors import ExecutionError, LimitError
from nnweave_onnx.fallback import worker
from tests.onnx.models import agree, load, noise, ours, parse, single

ON = {"format_options": {}}
X = np.array([[1, -2], [3, 4]], np.float32)
EASY, ENDLESS = (np.array([text], object) for text in ("aaa", "a" * 60 + "b"))


@pytest.fixture
def backtracking():
    """Python's `re` takes 2 ** 60 steps over `ENDLESS`, in C code that keeps the GIL."""
    return load(single("RegexFullMatch", EASY, pattern="(a+)+")[0], **ON)


def test_it_shows_in_explain_and_keeps_sizes_free():
    session = load(single("Det", X[None], symbolic=True)[0], **ON)
    assert [op.kinds for op in session.explain().operators] == [("Custom:onnx.reference.Det",)]
    x = noise(np.random.default_rng(0), 5, 3, 3)
    np.testing.assert_array_equal(session.run(x)["y0"], np.linalg.det(x))


def test_a_timeout_stops_it_and_the_session_lives_on(backtracking):
    with pytest.raises(ExecutionError, match=r"RegexFullMatch.*timeout"):
        backtracking.run(ENDLESS, timeout=0.1)
    assert backtracking.run(EASY)["y0"].tolist() == [True]


@pytest.mark.usefixtures("interruptible")
def test_ctrl_c_stops_it_and_ends_the_process(backtracking):
    busy = worker._idle[-1]
    threading.Timer(0.2, signal.pthread_kill, [threading.get_ident(), signal.SIGINT]).start()
    with pytest.raises(KeyboardInterrupt):
        backtracking.run(ENDLESS)
    assert not busy.is_alive


def test_it_ends_without_a_timeout_too(backtracking, monkeypatch):
    monkeypatch.setattr(worker, "LEAST_SECONDS", 0.1)
    with pytest.raises(LimitError, match="did not finish"):
        backtracking.run(ENDLESS)


def test_a_crash_is_an_error(backtracking):
    threading.Timer(0.2, worker._idle[-1]._process.kill).start()
    with pytest.raises(ExecutionError, match=r"ended \(Killed"):
        backtracking.run(ENDLESS)


def test_its_temporary_memory_is_limited():
    """Its table of counts has a column for each number up to the largest index."""
    model = parse("""g (int64[2] x) => (float[1] y) {
        wide = TfIdfVectorizer<mode = "TF", min_gram_length = 1, max_gram_length = 1,
            max_skip_count = 0, ngram_counts = [0], ngram_indexes = [200000000], pool_int64s = [1]
        >(x)
        y = ReduceSum(wide)
    }""")
    with pytest.raises(LimitError, match="memory_bytes"):
        ours(model, {"x": np.ones(2, np.int64)}, limits={"memory_bytes": 900 << 20}, **ON)


def test_threads_and_a_forked_child_get_their_own_answers():
    session = load(single("Det", X)[0], **ON)

    def is_right(scale):
        return all(round(float(session.run(X * scale)["y0"])) == 10 * scale**2 for _ in range(20))

    if not (child := os.fork()):
        try:
            os._exit(not is_right(3))
        finally:
            os._exit(2)
    with ThreadPoolExecutor(2) as pool:
        assert all(pool.map(is_right, [1, 2]))
    assert os.waitpid(child, 0)[1] == 0


def test_external_data_of_its_attributes_comes_from_the_models_folder(tmp_path, monkeypatch):
    keys, values = (onnx.numpy_helper.from_array(np.array(row)) for row in ([1, 2], [7, 8]))
    attributes = {"domain": "ai.onnx.ml", "keys_tensor": keys, "values_tensor": values}
    attributes["default_tensor"] = onnx.numpy_helper.from_array(np.array([-1]))
    model, feeds = single("LabelEncoder", np.array([2, 1]), **attributes)
    model.opset_import.add(domain="ai.onnx.ml", version=4)
    (folder := tmp_path / "model").mkdir()
    external = {"location": "w", "size_threshold": 0, "convert_attribute": True}
    onnx.save(model, folder / "m.onnx", save_as_external_data=True, **external)
    (tmp_path / "w").write_bytes(bytes(40))
    monkeypatch.chdir(tmp_path)
    assert nnweave.load(folder / "m.onnx").run(feeds)["y0"].tolist() == [8, 7]


@pytest.mark.parametrize("position", range(-3, 4))
def test_a_sequence_takes_an_item_at_any_position(position):
    model = parse("""g (float[3, 2] x, float[1] real) => (float[3, 2] y, float[1, 2] last) {
        position = Cast<to = 7>(real)
        rows = SplitToSequence(x)
        item = ReduceSum<keepdims = 1>(x, zero)
        zero = Constant<value_ints = [0]>()
        end = Constant<value_int = -1>()
        given = SequenceInsert(rows, item)
        three = SequenceErase(given)
        four = SequenceInsert(three, item, position)
        last = SequenceAt(four, end)
        rest = SequenceErase(four, zero)
        y = ConcatFromSequence<axis = 0>(rest)
    }""")
    feeds = {"x": noise(np.random.default_rng(0), 3, 2), "real": np.float32([position])}
    agree(model, feeds, **ON)


def test_a_sequence_cannot_grow_past_the_limit():
    model = parse("""g (float[1000] x, bool yes) => (seq(float) all) {
        empty = SequenceEmpty()
        all = Loop("", yes, empty) <
            body = b (int64 i, bool on, seq(float) s) => (bool on, seq(float) longer) {
                longer = SequenceInsert(s, x)
            }
        >
    }""")
    feeds = {"x": np.zeros(1000, np.float32), "yes": True}
    with pytest.raises(LimitError, match="tensor_bytes"):
        ours(model, feeds, limits={"tensor_bytes": 100_000}, **ON)


def test_a_split_into_too_many_items_is_refused_at_load():
    model = parse("""g (float[100000000] x) => (int64 n) {
        items = SplitToSequence(x)
        n = SequenceLength(items)
    }""")
    with pytest.raises(LimitError, match="sequence"):
        load(model)
