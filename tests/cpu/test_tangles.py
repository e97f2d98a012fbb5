"""Seeded graphs of any rank that mix views, joins, attention, loops and branches.

They test what lies between the kernels: fusion, the placing of results, and lifetimes.
"""

import pytest

from nnweave import compose, ops
from nnweave.errors import ModelError
from nnweave.ir import Bindings
from nnweave.testing import Rig
from nnweave.testing.draft import Draft
from nnweave_builtin.kernels import evaluate
from tests.support.kernel_cases import FLOAT, INT8, UINT8, M, N

MAX_ELEMENTS = 60_000


class Tangle:
    """Adds random layers to a builder. Each keeps values near 1, and none is discontinuous."""

    def __init__(self, d, b, values, depth=0):
        self.d, self.b, self.values, self.depth = d, b, list(values), depth

    def grow(self, count):
        layers = [self.view] * 5 + [self.unary, self.binary, self.concat] * 2
        layers += [self.pad, self.reduce, self.softmax, self.product, self.gather, self.attention]
        layers += [self.loop, self.branch] * (self.depth < 2)
        for _ in range(count):
            x = self.d.pick(self.values[-1], self.values[-1], self.d.pick(*self.values))
            try:
                y = self.d.pick(*layers)(x)
            except ModelError:
                continue
            if 0 < y.rank < 6 and 0 < Bindings({"n": 18, "m": 18})(y.type.size) < MAX_ELEMENTS:
                self.values.append(y)
        return self

    def twin(self, x):
        """A tensor of the same type, which may be `x`."""
        return self.d.pick(*(other for other in self.values if other.type == x.type), x)

    def view(self, x):
        d, b, axis = self.d, self.b, self.d.axis(x)
        size, before, after = x.shape[axis], x.shape[:axis], x.shape[axis + 1 :]
        match d.random.randrange(7):
            case 0 | 1:
                return compose.transpose(b, x, d.random.sample(range(x.rank), x.rank))
            case 2:
                return compose.flip(b, x, [axis])
            case 3:
                return compose.cut(b, x, {axis: d.pick((0, (size + 1) // 2, 2), (size - 1, 1, 1))})
            case 4 if after:
                return compose.reshape_to(b, x, (*before, size * after[0], *after[1:]))
            case 5 if isinstance(size, int):
                part = d.pick(*(n for n in range(1, 9) if size % n == 0))
                return compose.reshape_to(b, x, (*before, size // part, part, *after))
        column = compose.unsqueeze(b, x, [axis])
        return b.add(ops.Broadcast((*before, d.pick(1, 2, 9), size, *after)), column)

    def unary(self, x):
        return self.b.add(self.d.pick(ops.Tanh(quant=x.quant), ops.Clip(-0.5, 2)), x)

    def binary(self, x):
        other = self.reduce(x) if self.d.flag() else self.twin(x)
        kind = self.d.pick(ops.Add, ops.Sub, ops.Maximum)
        return self.b.add(kind(quant=x.quant), *self.d.pick((x, other), (other, x)))

    def concat(self, x):
        pieces = [x, *(self.twin(x) for _ in range(self.d.pick(1, 2)))]
        return compose.concat(self.b, pieces, self.d.axis(x))

    def pad(self, x):
        pads = [self.d.pick((0, 0), (0, 0), (1, 1), (0, 3), (2, 0)) for _ in x.shape]
        return compose.pad(self.b, x, tuple(pads))

    def reduce(self, x):
        axes = tuple(sorted({self.d.axis(x), self.d.axis(x)}))
        return self.b.add(self.d.pick(ops.ReduceMax(axes), ops.ReduceMean(axes, x.quant)), x)

    def softmax(self, x):
        return self.b.add(ops.Softmax(self.d.axis(x), quant=x.quant), x)

    def gather(self, x):
        indices = self.b.constant(self.d.pick([0, -1, 0], -1, [[0], [-1]]), "int32")
        return self.b.add(ops.Gather(self.d.axis(x)), x, indices)

    def product(self, x):
        """The other factor may be shared by the batch, as keys are by heads."""
        other = self.twin(x)
        if x.rank > 2 and self.d.flag():
            other = compose.cut(self.b, other, {self.d.random.randrange(x.rank - 2): (0, 1, 1)})
        columns = compose.move_axis(self.b, self.b.add(ops.Tanh(quant=x.quant), other), -1, -2)
        return self.b.add(
            ops.Tanh(quant=x.quant), self.b.add(ops.MatMul(quant=x.quant), x, columns)
        )

    def attention(self, x):
        scores = self.product(x)
        weights = self.b.add(ops.Softmax(x.rank - 1, quant=x.quant), scores)
        return self.b.add(ops.MatMul(quant=x.quant), weights, self.twin(x))

    def inside(self, b, *values):
        return Tangle(self.d, b, [self.d.pick(*self.values), *values], self.depth + 1).grow(3)

    def loop(self, x):
        def turn(b, carried, rows):
            body = self.inside(b, *carried, *rows)
            return [body.twin(value) for value in carried], [body.values[-1], carried[0]]

        first = compose.take(self.b, x, 0, 0) if x.rank > 1 else x
        scanned = [x if x.rank > 1 else compose.unsqueeze(self.b, x, [1])]
        last, stacked = compose.scan(self.b, turn, [first, first], scanned, reverse=self.d.flag())
        return self.d.pick(*last, *stacked)

    def branch(self, x):
        """The flag comes from an input, which no rounding can tip."""
        flag = self.b.add(
            ops.Less(), self.d.switch, self.b.constant(self.d.pick(-1, 0, 1), "float32")
        )

        def arm(b):
            body = self.inside(b, x)
            return [body.twin(x), body.twin(x)]

        return self.d.pick(*compose.if_(self.b, flag, arm, arm))


def tangle(seed):
    d = Draft(evaluate, f"tangle {seed}", "symbolic" if seed % 3 == 0 else "varied")
    shape = [d.pick(1, 2, 3, 6, 8, 17, 24) for _ in range(d.pick(2, 3, 3, 4))]
    if d.flavour == "symbolic":
        shape[d.pick(0, 1)] = d.pick(N, M)
    x = d.input(d.type(d.pick(FLOAT, FLOAT, INT8, UINT8), shape))
    d.switch = d.input(d.type(FLOAT, ()))
    values = Tangle(d, d.b, [x]).grow(d.pick(4, 8, 16)).values
    return d.finish(dict.fromkeys([values[-1], *d.random.choices(values, k=d.pick(0, 1, 3))]))


@pytest.fixture(params=[False, True], ids=["real caches", "tiny caches"])
def caches(request, monkeypatch):
    """With tiny ones, small tensors take the ways of large ones."""
    if request.param:
        monkeypatch.setattr("nnweave_cpu.isa.Core.far_bytes", 64)
        monkeypatch.setattr("nnweave_cpu.lowering.tiling.NEAR_BYTES", 64)
        monkeypatch.setattr("nnweave.compiler.rules.attention.MIN_KEYS", 1)


@pytest.mark.parametrize(
    "first", [0, *(pytest.param(n, marks=pytest.mark.slow) for n in range(25, 2000, 25))]
)
def test_tangles(first, caches, imitate):
    imitate(first // 25)
    rig = Rig("cpu")
    accepted = [rig.check(tangle(seed)) is None for seed in range(first, first + 25)]
    assert sum(accepted) > 20
