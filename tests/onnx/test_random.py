"""Random operators: their attributes, their seeds, and forked children."""

import multiprocessing

import numpy as np
import pytest
from onnx import TensorProto

from tests.onnx.models import load, single

COUNT = 4000
ZEROS = np.zeros(COUNT, np.float32)
NORMAL, UNIFORM = {"mean": 3.0, "scale": 0.5}, {"low": 2.0, "high": 5.0}
# Each with the mean and deviation of what it draws.
KINDS = {
    "RandomNormal": ((), NORMAL | {"shape": [COUNT]}, 3, 0.5),
    "RandomNormalLike": ((ZEROS,), NORMAL, 3, 0.5),
    "RandomUniform": ((), UNIFORM | {"shape": [COUNT]}, 3.5, 0.75**0.5),
    "RandomUniformLike": ((ZEROS,), UNIFORM, 3.5, 0.75**0.5),
    "Bernoulli": ((ZEROS + 0.2,), {}, 0.2, 0.4),
    "Multinomial": ((np.log(np.float32([[0.8, 0.2]])),), {"sample_size": COUNT}, 0.2, 0.4),
}


def drawer(kind, backend="builtin", **options):
    operands, attributes, *_ = KINDS[kind]
    model, feeds = single(kind, *operands, **attributes, **options)
    session = load(model, backends=list({backend: None, "builtin": None}))
    return lambda: session.run(feeds)["y0"]


@pytest.mark.parametrize("kind", KINDS)
def test_attributes_set_the_distribution_and_a_seed_the_series(kind):
    dtype = TensorProto.INT64 if kind == "Multinomial" else TensorProto.DOUBLE
    draw, again, other = (drawer(kind, seed=seed, dtype=dtype) for seed in (1.0, 1.0, 2.0))
    first, second = draw(), draw()
    *_, mean, deviation = KINDS[kind]
    assert first.dtype.itemsize == 8
    tolerance = 5 * deviation / COUNT**0.5  # five standard errors
    assert (first.mean(), first.std()) == pytest.approx((mean, deviation), abs=tolerance)
    assert np.array_equal([again(), again()], [first, second])
    assert len({y.tobytes() for y in (first, second, other())}) == 3


@pytest.mark.skipif("fork" not in multiprocessing.get_all_start_methods(), reason="needs fork")
@pytest.mark.parametrize("backend", ["builtin", "cpu"])
@pytest.mark.parametrize("kind", KINDS)
def test_forked_children_draw_their_own_numbers(kind, backend):
    draw, context = drawer(kind, backend), multiprocessing.get_context("fork")
    draw()
    results = context.Queue()
    children = [context.Process(target=lambda: results.put(draw().tobytes())) for _ in range(2)]
    for child in children:
        child.start()
    drawn = {draw().tobytes(), *(results.get(timeout=60) for _ in children)}
    for child in children:
        child.join()
    assert len(drawn) == 3
