"""Sizes that data decides, in whole sessions: what was assumed of them is checked and made good."""

import numpy as np
import pytest

import nnweave
from nnweave import compose, ops
from nnweave.errors import LimitError
from nnweave.ir import fresh_symbol
from nnweave.model import TensorSpec
from tests.support.mocks import Model


def run(function, *arrays, **shapes):
    names = list(shapes)
    specs = {n: TensorSpec(n, x.dtype, shapes[n]) for n, x in zip(names, arrays, strict=True)}
    with nnweave.load(Model(function, **specs), backends=["builtin"]) as session:
        return list(session.run(*arrays).values())


@pytest.mark.parametrize("size", [1, 3])
def test_a_size_that_no_tensor_keeps_still_broadcasts(size):
    def function(b, x, shape, y):
        return b.add(ops.Add(), compose.expand(b, x, b.dims(shape)), y)

    y = np.arange(size, dtype="f")
    (found,) = run(function, np.float32([10]), np.int64([3]), y, x=(1,), shape=(1,), y=("n",))
    np.testing.assert_array_equal(found, np.full(3, 10) + y)


@pytest.mark.parametrize("from_data", [False, True])
@pytest.mark.parametrize(("hits", "wanted"), [(1, 4), (4, 4), (4, 1), (1, 0), (2, 4)])
def test_expand_stretches_a_one(hits, wanted, from_data):
    def function(b, mask, shape):
        rows = b.add(ops.NonZero(fresh_symbol()), mask)
        return compose.expand(b, rows, b.dims(shape) if from_data else (wanted, 2))

    arrays, shapes = (np.arange(5) >= 5 - hits, np.int64([wanted, 2])), {"mask": (5,), "to": (2,)}
    if hits == 2:
        with pytest.raises(nnweave.Error, match=r"\[2, 1\]"):
            run(function, *arrays, **shapes)
    else:
        expected = np.argwhere(arrays[0]) + np.zeros((wanted, 2), int)
        np.testing.assert_array_equal(*run(function, *arrays, **shapes), expected, strict=True)


def test_a_bad_reshape_is_told_in_numbers():
    def function(b, x, shape):
        return compose.reshape(b, x, b.dims(shape), zero_copies=True)

    with pytest.raises(nnweave.Error, match=r"become \[4, 2\], .* of \[6\] must be 8, but is 6"):
        run(function, np.ones(6), np.int64([4, 2]), x=(6,), shape=(2,))


@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.parametrize("steps", [3, "n"])
def test_data_may_shape_the_rows_of_a_scan(steps, reverse):
    def function(b, x, shape):
        def body(b, carried, rows):
            total = b.add(ops.Add(), *carried, *rows)
            return [total], [compose.reshape(b, total, b.dims(shape))]

        return compose.scan(b, body, [compose.full(b, (4,), 0, x.dtype)], [x], reverse=reverse)[1]

    x, order = np.arange(12).reshape(3, 4), slice(None, None, -1 if reverse else 1)
    (found,) = run(function, x, np.int64([2, -1]), x=(steps, 4), shape=(2,))
    np.testing.assert_array_equal(found, x[order].cumsum(0)[order].reshape(3, 2, 2))


@pytest.mark.parametrize("size", [1, 3])
def test_arithmetic_on_sizes_wraps_as_on_tensors(size):
    def function(b, x):
        hashed = compose.apply(b, ops.Mul(), b.from_dims(x.shape, np.int32), 1103515245)
        return compose.apply(b, ops.FloorDiv(), hashed, 1000)

    assert run(function, np.ones(size), x=("n",)) == [np.int32([size]) * 1103515245 // 1000]


def test_formulas_that_nest_too_deeply_give_way_to_numbers():
    def function(b, x):
        for _ in range(110):
            x = compose.tile(b, compose.strided_slice(b, x, {0: (None, None, 3)}), [2])
        return x

    assert run(function, np.ones(9), x=("n",))[0].shape == (4,)


def squared(b, x):
    for _ in range(40):
        x = compose.reshape_to(
            b, b.add(ops.Mul(), compose.unsqueeze(b, x, [1]), x), [x.type.size * x.type.size]
        )
    return x


def tiled(b, x):
    for _ in range(300):
        x = compose.tile(b, x, [2**62])
    return x


@pytest.mark.parametrize("grow", [squared, tiled])
@pytest.mark.parametrize("size", [2, "n", "from data"])
def test_sizes_cannot_grow_without_end(grow, size):
    def function(b, x):
        if size == "from data":
            x = compose.squeeze(
                b, b.add(ops.NonZero(fresh_symbol()), compose.cast(b, x, bool)), [1]
            )
        return b.add(ops.Add(), grow(b, x), x)

    with pytest.raises(nnweave.Error):
        run(function, np.ones(2), x=(2 if size == "from data" else size,))


def test_a_reshape_to_an_absurd_size_is_told():
    with pytest.raises(nnweave.Error, match="must be over 2"):
        run(lambda b, x: compose.reshape(b, x, [2**62] * 300), np.ones(2), x=(2,))


BOMBS = {
    "rows": lambda b, x: compose.unstack(b, compose.expand(b, x, (2**30,)), 0),
    "parts": lambda b, x: compose.split(b, compose.expand(b, x, (2**30,)), 0, 2**30),
    "rank": lambda b, x: compose.reshape(b, b.constant(1), [1] * 70),
    "empty": lambda b, x: compose.full(b, (0, 2**62, 2**62), 1, "f"),
}


@pytest.mark.parametrize("bomb", BOMBS)
def test_a_few_bytes_cannot_ask_for_endless_tracing(bomb):
    with pytest.raises(LimitError):
        run(BOMBS[bomb], np.ones(1), x=(1,))
