"""Seeded graphs give the same results before and after `simplify`."""

import math
import random

import pytest

from nnweave import compose, ops
from nnweave.ir import Bindings
from nnweave.passes import simplify
from nnweave.testing import assert_same, random_graph, tolerance_of
from nnweave_builtin.kernels import evaluate
from tests.support.interpreter import interpret
from tests.support.rewriting import simplified

SIZES = Bindings({"n": 2, "m": 5})


class Tangle:
    """Steps that the rules match or nearly match, as a channels-first exporter writes them."""

    def __init__(self, s, seed):
        self.s, self.random = s, random.Random(seed)
        self.pick = lambda *options: self.random.choice(options)
        shape = [self.pick(1, 2, "n2"), self.pick(1, 3, 4), self.pick(1, 4, "m5"), self.pick(1, 4)]
        self.values = [s.floats(*shape[: self.pick(3, 4, 4)])]

    def grow(self):
        steps = [getattr(self, name) for name in dir(self) if name.startswith("step_")]
        steps += [self.step_conv, self.step_affine, self.step_affine, self.step_join] * 2
        for _ in range(self.random.randint(2, 14)):
            x = self.pick(self.values[-1], self.values[-1], self.pick(*self.values))
            y = self.pick(*steps)(self.s, x, self.random.randrange(x.rank))
            guards = self.s.graph.guards
            if broken := [guard for guard in guards if not guard.holds(SIZES)]:
                for guard in broken:  # a session would build again; here the step is left out
                    del guards[guard]
                continue
            if y and 0 < y.rank <= 5 and SIZES(y.type.size) < 2000:
                self.values.append(y)
        return [self.values[-1], *self.random.sample(self.values, self.pick(0, 0, 1))]

    def step_conv(self, s, x, axis):
        if x.rank not in (3, 4) or not isinstance(depth := x.shape[1], int):
            return None
        count, taps, groups = x.rank - 2, self.pick(1, 3), self.pick(1, depth)
        shape = (groups * self.pick(1, 2), *[taps] * count, depth // groups)
        w = s.weights(*shape, spread=math.prod(shape[1:]) ** -0.5)
        window = compose.Window([self.pick(1, 2)] * count, [1] * count, [(taps // 2,) * 2] * count)
        layer = self.pick(compose.conv, compose.conv, compose.conv_transpose)
        y = layer(s, compose.channels_last(s, x), w, s.weights(shape[0]), window, groups)
        return compose.channels_first(s, y)

    def step_pool(self, s, x, axis):
        if (count := x.rank - 2) < 1:
            return None
        window = compose.Window([1] * count, [1] * count, [(1, 0)] * count)
        pool = self.pick(compose.max_pool, compose.average_pool)
        return compose.channels_first(s, pool(s, compose.channels_last(s, x), [2] * count, window))

    def step_matmul(self, s, x, axis):
        if isinstance(depth := x.shape[-1], int):
            return compose.matmul(s, x, s.weights(depth, 3, spread=depth**-0.5))
        return None

    def step_affine(self, s, x, axis):
        along = [x.shape[axis] if isinstance(x.shape[axis], int) else 1, *[1] * (x.rank - axis - 1)]
        shape = self.pick((), (), along, along, [1] * (x.rank + 1))
        constant = s.constant(s.numbers.uniform(0.5, 1.5, shape) * self.pick(1, -1), x.dtype)
        op = self.pick(ops.Add(), ops.Sub(), ops.Mul(), ops.Div(), ops.Maximum())
        return s(
            op, *self.pick((x, constant), (x, constant) if op.kind == "Div" else (constant, x))
        )

    def step_activation(self, s, x, axis):
        options = ops.Clip(0), ops.Clip(-1, 0.5), ops.Clip(0.7, 2), ops.Tanh(), ops.Softmax(axis)
        return s(self.pick(*options), x)

    def step_join(self, s, x, axis):
        def fits(v):
            pairs = zip(v.shape[::-1], x.shape[::-1], strict=False)
            return all(dim in (1, other) for dim, other in pairs)

        other = self.pick(*filter(fits, self.values))
        if other.shape == x.shape and self.pick(True, False, False):
            return s(ops.Concat(axis), x, other)
        return s(self.pick(ops.Add(), ops.Sub(), ops.Minimum()), *self.pick((x, other), (other, x)))

    def step_transpose(self, s, x, axis):
        return compose.transpose(s, x, self.random.sample(range(x.rank), x.rank))

    def step_reshape(self, s, x, axis):
        head, tail = x.shape[:axis], x.shape[axis + 1 :]
        halves = (2, -1) if x.shape[axis] == 4 else (1, -1)
        options = (*head, -1, *tail[1:]), (*head, *halves, *tail), x.shape[::-1]
        return compose.reshape(s, x, self.pick(*options))

    def step_pad(self, s, x, axis):
        axes = self.pick([axis], range(2, x.rank))
        pads = [(1, self.pick(0, 2)) if other in axes else (0, 0) for other in range(x.rank)]
        return compose.pad(
            s, x, pads, self.pick("constant", "constant", "edge"), self.pick(0, 0, 1)
        )

    def step_slice(self, s, x, axis):
        if self.pick(True, False):
            return s(ops.Gather(axis), x, s.constant(self.pick(0, [-1], [0, 0], [[0]], [-1, 0])))
        options = (None, None, -1), (None, None, 2), (x.shape[axis] // 2, None, 1), (0, 2, 1)
        return compose.strided_slice(s, x, {axis: self.pick(*options)})

    def step_reduce(self, s, x, axis):
        kind, axes = self.pick(ops.ReduceMean, ops.ReduceMax), self.pick([axis], range(2, x.rank))
        return compose.reduce(s, kind, x, axes, keepdims=self.pick(True, True, False))

    def step_expand(self, s, x, axis):
        return compose.expand(
            s, x, (*self.pick((), (1,), (2,)), *(3 if d == 1 else d for d in x.shape))
        )


def check_tangle(seed):
    simplified(lambda s: Tangle(s, seed).grow(), seed, tolerance=1e-4)  # many layers of rounding


@pytest.mark.parametrize("batch", range(6))
def test_tangled_float_graphs(batch):
    for seed in range(100 * batch, 100 * batch + 100):
        check_tangle(seed)


@pytest.mark.slow
def test_many_tangled_float_graphs():
    for seed in range(30_000):
        check_tangle(seed)


@pytest.mark.parametrize("dtype", ["float32", "int8", "uint8"])
def test_networks(dtype):
    for seed in range(40):
        sample = random_graph(seed, dtype, evaluate, symbolic=seed % 3 == 0)
        expected = interpret(sample.graph, sample.feeds[0])
        simplify(sample.graph, evaluate, checked=True)
        assert_same(interpret(sample.graph, sample.feeds[0]), expected, tolerance_of(sample.graph))
