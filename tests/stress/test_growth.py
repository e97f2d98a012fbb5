"""Memory is flat over long streams, and cost grows in proportion to size."""

import cProfile
import gc
import tracemalloc
from itertools import product

import numpy as np
import onnx
import pytest

import nnweave
import nnweave_llm
from tests.core.test_endurance import ALLOWED_GROWTH, resident_bytes
from tests.llm.models import Seeded, prompt
from tests.onnx import test_classical_models as classical
from tests.onnx.models import assemble, parse
from tests.opencl.conftest import why_unavailable

pytestmark = pytest.mark.slow

PLACEMENTS = {
    "direct": {},
    "two backends": {"placement": {"Tanh": "builtin"}, "executor": "dataflow"},
    "opencl": {"backends": ["opencl"]},
}


def growth(action, warming, rest):
    marks = []
    for items in (warming, rest):
        for item in items:
            action(item)
        marks.append(resident_bytes())
    print(f"{(marks[1] - marks[0]) >> 10} kB more after {len(rest)} turns")
    return marks[1] - marks[0]


@pytest.mark.parametrize("style", ["gguf", "optimum"])
def test_memory_is_flat_over_a_hundred_thousand_tokens(style, tmp_path):
    seeded = Seeded(layers=1)
    path = (
        seeded.write_gguf(tmp_path / "m.gguf")
        if style == "gguf"
        else seeded.write_folder(tmp_path, style)
    )
    model = nnweave_llm.load(path, threads=1)

    def generate(seed, left=500):
        while left:  # a reply may end early
            reply = model.generate(
                prompt(1 + seed % 90, seed), max_tokens=left, temperature=1.0, seed=left
            )
            assert "".join(reply) == reply.text
            left -= len(reply.tokens)

    assert growth(generate, range(10), range(200)) < ALLOWED_GROWTH


@pytest.mark.parametrize("placement", PLACEMENTS)
def test_memory_is_flat_over_a_hundred_thousand_shapes(placement):
    if placement == "opencl" and (reason := why_unavailable()):
        pytest.skip(reason)
    model = parse("""g (float[a, b, c] x) => (float[a, b, 1] y) <int64[1] last = {2}> {
        bent = Tanh(x) y = ReduceSum(bent, last) }""")
    session = nnweave.load(model, threads=1, **PLACEMENTS[placement])
    zeros, shapes = np.zeros(47**3, np.float32), list(product(range(47, 0, -1), repeat=3))

    def run(shape):
        (y,) = session.run(zeros[: np.prod(shape)].reshape(shape)).values()
        assert y.shape == (*shape[:2], 1) and not y.any()

    assert growth(run, shapes[:3000], shapes[3000:]) < ALLOWED_GROWTH


def with_inputs(count, _):
    feeds = {f"x{n}": np.full(4, n, np.float32) for n in range(count)}
    nodes = [onnx.helper.make_node("Neg", [name], [f"y{name}"]) for name in feeds]
    model = assemble(nodes, feeds, {}, [f"y{name}" for name in feeds], symbolic=feeds)
    return lambda: nnweave.load(model).run(feeds)


def with_columns(count, _):
    """A table's columns are inputs of their own where scikit-learn exports a pipeline."""
    feeds = {f"x{n}": np.full((3, 1), n, np.float32) for n in range(count)}
    model = assemble([onnx.helper.make_node("Concat", feeds, ["y"], axis=1)], feeds, {}, ["y"])
    for source in model.graph.input:
        source.type.tensor_type.shape.dim[0].dim_param = "rows"
    return lambda: nnweave.load(model).run(feeds)


def with_trees(count, _):
    rng = np.random.default_rng(0)
    votes = classical.forest(rng, "target", [0], trees=count) | {"n_targets": 1}
    model, feeds = classical.ml("TreeEnsembleRegressor", classical.samples(rng), **votes)
    return lambda: nnweave.load(model).run(feeds)


def with_layers(count, folder):
    path = Seeded(layers=count).write_gguf(folder / f"{count}.gguf")
    return lambda: nnweave_llm.load(path, cache=False).sequence().feed(prompt(3))


def with_prompt(count, folder):
    model = nnweave_llm.load(Seeded(context=count).write_gguf(folder / f"{count}.gguf"))
    return lambda: model.sequence().feed(prompt(count))


def with_reply(count, folder):
    model = nnweave_llm.load(Seeded(context=count).write_gguf(folder / f"{count}.gguf"))
    return lambda: list(map(model.sequence().feed, zip(prompt(count))))


@pytest.mark.parametrize(
    ("prepare", "usual"),
    [
        (with_inputs, 50),
        (with_columns, 100),
        (with_trees, 1000),
        (with_layers, 8),
        (with_prompt, 2000),
        (with_reply, 1000),
    ],
)
def test_cost_is_in_proportion_at_ten_times_the_size(prepare, usual, tmp_path):
    """`tests/core/test_endurance.py` does this for operators."""

    def cost(count):
        """Calls stand for time, as they do not depend on what else the machine does."""
        action = prepare(count, tmp_path)
        gc.collect()
        tracemalloc.start()
        try:
            with cProfile.Profile() as profile:
                action()
            calls = sum(entry.callcount for entry in profile.getstats())
            return np.array([calls, tracemalloc.get_traced_memory()[1]])
        finally:
            tracemalloc.stop()

    cost(usual // 2)  # imports, and compiles the kernels
    small, large = cost(usual), cost(10 * usual)
    print(f"calls and bytes: {small} and then {large}")
    assert all(large < 13 * small), "ten times, and a logarithm for sorting"
