"""Symbolic dimensions behave as the integers that they stand for."""

import operator
import pickle
import random

import pytest

from nnweave.ir import Bindings, symbol
from nnweave.ir.dims import bounds, ceil_div, if_negative, maximum, minimum, product, substitute

RANGES = {"a": (1, 40), "b": (0, 9), "c": (-12, 12)}
FUNCTIONS = [
    *[(function, function) for function in (operator.add, operator.sub, operator.mul)],
    (minimum, min),
    (maximum, max),
    (lambda x, y: if_negative(x, y, x), lambda x, y: y if x < 0 else x),
]


def expression(rng, values, depth):
    """A random dimension, and the integer that the same steps give."""
    if not depth:
        name, number = rng.choice(list(RANGES)), rng.randint(-6, 6)
        return (symbol(name, *RANGES[name]), values[name]) if rng.random() < 0.7 else (number,) * 2
    (x, i), (y, j) = (expression(rng, values, rng.randrange(depth)) for _ in range(2))
    divisions = [(f, f) for f in (operator.floordiv, operator.mod)] * 2 if j else []
    on_dims, on_integers = rng.choice(FUNCTIONS + divisions)
    return on_dims(x, y), on_integers(i, j)


def test_random_expressions_agree_with_integers():
    rng = random.Random(0)
    for _ in range(3000):
        values = {name: rng.randint(*ends) for name, ends in RANGES.items()}
        dim, expected = expression(rng, values, 4)
        low, high = bounds(dim)
        assert Bindings(values)(dim) == substitute(dim, values) == expected, (dim, values)
        assert low <= expected <= high, (dim, values)


N, M = symbol("n"), symbol("m")


@pytest.mark.parametrize(
    ("left", "right"),
    [
        ((N + M) * (N - M), N * N - M * M),
        (N * M * 384 // (N * 12 * M), 32),
        (ceil_div(ceil_div(N, 2), 2), ceil_div(N, 4)),
        ((6 * N + 4) % 3, 1),
        (minimum(N, 1), 1),
        (minimum(2 * ceil_div(N, 4) - ceil_div(N, 2), 0), 0),
        (maximum((7 - N % 7) % 7, 0), -N % 7),
        (maximum(N, M), maximum(M, N)),
        (pickle.loads(pickle.dumps(N // 2 + M)), M + N // 2),
    ],
)
def test_equal_sizes_compare_equal(left, right):
    assert left == right
    assert hash(left) == hash(right)


def test_sizes_that_share_their_parts_cost_no_more_than_their_steps():
    def nested(size):
        for _ in range(60):
            size = if_negative(size - M, size + 1, size + 2)
        return size

    assert nested(N) == nested(symbol("n")) == substitute(nested(symbol("k")), {"k": N})


def test_long_products_stay_small():
    names = [f"s{index}" for index in range(40)]
    size = product(symbol(name) + 1 for name in names)
    assert Bindings(dict.fromkeys(names, 1))(size) == 2**40
    assert len(str(size)) < 300
