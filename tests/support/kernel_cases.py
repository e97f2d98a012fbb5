"""Small graphs that take the cpu backend's kernels to the edges of their tiles.

Each case names the kernel that it must reach, so that a change of cost model cannot hollow it out.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from nnweave import compose, ops
from nnweave.composites import Attention, LogSoftmax
from nnweave.ir import Bindings, Expr, Quantization, product, symbol
from nnweave.ops.window import same_pads
from nnweave.testing import RECIPES
from nnweave.testing.draft import Draft, Element
from tests.support import packed_cases

N, M = symbol("n"), symbol("m")  # the samples feed (5, 17), (1, 1) and (18, 4)
FLOAT = Element(np.dtype(np.float32))
INT8, UINT8, INT16 = (Element(np.dtype(name), True) for name in ("int8", "uint8", "int16"))


@dataclass(frozen=True)
class Case:
    name: str
    kernel: str
    element: Element
    shape: tuple
    build: Callable

    @property
    def is_static(self):
        return all(isinstance(dim, int) for dim in self.shape)

    def sample(self, evaluate, turn=0):
        flavour = "varied" if self.is_static else "symbolic"
        d = Draft(evaluate, f"{self.name} #{turn}", flavour)
        return d.finish([self.build(d, d.input(d.type(self.element, self.shape)))])


def sizes_of(graph, feed):
    """The values of the samples' two symbols, found by trying."""
    dims = [
        (d, n)
        for x, a in zip(graph.inputs, feed, strict=True)
        for d, n in zip(x.shape, a.shape, strict=True)
    ]
    tries = (Bindings({"n": n, "m": m}) for n in range(1, 20) for m in range(1, 20))
    return next(s for s in tries if all(s(d) == n for d, n in dims if isinstance(d, Expr)))


def weighted(d, kind, x, shape, spread=40, **attributes):
    """Quantized weights are normal with this spread, and one in 500 is at the type's very end."""
    depth, values = np.prod(shape[1:]), d.numbers.standard_normal(shape)
    if not x.quant:
        w = d.b.constant(values / np.sqrt(depth), x.dtype)
        return d.b.add(kind(**attributes), x, w, d.b.constant(values.flat[: shape[0]], x.dtype))
    values[d.numbers.random(shape) < 0.002] *= 100
    dtype, zero = (np.uint8, 100) if x.dtype == np.uint8 else (np.int8, 0)
    stored = np.clip(values * spread + zero, np.iinfo(dtype).min, np.iinfo(dtype).max)
    scales = d.numbers.uniform(0.5, 1, shape[0]) / spread / np.sqrt(depth)
    w = d.b.constant(stored, dtype, Quantization.of(scales, zero, axis=0))
    bias = d.numbers.integers(-999, 999, shape[0], ops.linear.accumulator_dtype(x.type))
    return d.b.add(kind(quant=d.result_quant(x), **attributes), x, w, d.b.constant(bias))


def dense(channels, spread=40):
    return lambda d, x: weighted(d, ops.FullyConnected, x, (channels, x.shape[-1]), spread)


def conv(channels, window=(1, 1), stride=1, dilation=1, groups=1, spread=40):
    def build(d, x):
        pads = tuple(same_pads(x.shape[1 + a], window[a], stride, dilation) for a in (0, 1))
        geometry = {"strides": (stride,) * 2, "dilations": (dilation,) * 2, "pads": pads}
        shape = (channels, *window, x.shape[3] // groups)
        return weighted(d, ops.Conv2D, x, shape, spread, groups=groups, **geometry)

    return build


def depthwise(taps, stride=1, dilation=1):
    return lambda d, x: conv(x.shape[3], (taps, taps), stride, dilation, x.shape[3])(d, x)


def apply(op):
    return lambda d, x: d.b.add(op, x)


def repeated(*times):
    return lambda d, x: compose.tile(d.b, x, times)


def chain(*layers):
    def build(d, x):
        for layer in layers:
            x = layer(d, x)
        return x

    return build


def residual(*layers):
    return lambda d, x: d.b.add(ops.Add(quant=d.result_quant(x)), chain(*layers)(d, x), x)


def dynamic_range(d, x):
    stored = d.numbers.integers(-127, 128, (130, x.shape[-1]))
    w = d.b.constant(stored, np.int8, Quantization.of(d.numbers.uniform(1, 2, 130) / 999, axis=0))
    return d.b.add(ops.FullyConnected(), x, w, d.b.constant(np.ones(130, np.float32)))


def attention(d, q):
    keys, values = d.b.add(ops.Tanh(), q), compose.flip(d.b, q, [1])
    scores = d.b.add(ops.MatMul(), q, compose.transpose(d.b, keys, (0, 2, 1)))
    return d.b.add(ops.MatMul(), d.b.add(ops.Softmax(2, beta=0.3), scores), values)


def first_query(d, x):
    return d.b.add(Attention(0.3), compose.narrow(d.b, x, 2, 0, 1), x, x)


def wide_attention(d, q):
    """The last product is not in float32, so the three stay apart."""
    wide = ops.Cast(np.dtype(np.float64))
    values, scores = (
        d.b.add(wide, q),
        d.b.add(ops.MatMul(), q, compose.transpose(d.b, q, (0, 2, 1))),
    )
    weights = d.b.add(wide, d.b.add(ops.Softmax(2, beta=0.3), scores))
    return d.b.add(ops.Cast(q.dtype), d.b.add(ops.MatMul(), weights, values))


def instance_norm(d, x):
    return compose.normalize(d.b, x, (1, 2), 1e-5)


def group_norm(groups):
    def build(d, x):
        planes = compose.channels_first(d.b, x)
        size = product(x.shape[1:]) // groups
        lines = d.b.add(
            ops.Normalize(1e-3), compose.reshape_to(d.b, planes, (x.shape[0], groups, size))
        )
        y = d.b.add(ops.Tanh(), compose.reshape_to(d.b, lines, planes.shape))
        return compose.channels_last(d.b, y)

    return build


def indexed(kind):
    return lambda d, x: RECIPES[kind].apply(d, kind, x)


def greatest(d, x):
    return d.b.add_all(ops.TopK(0, 7), x)[0]


def ranked(axis, count, largest=True):
    """The positions, scaled into the values so that one result shows both."""

    def build(d, x):
        values, positions = d.b.add_all(ops.TopK(axis, count, largest), x)
        return d.b.add(ops.Add(), values, d.b.add(ops.Cast(x.dtype), positions))

    return build


def by_planes(op):
    return lambda d, x: compose.channels_first(d.b, d.b.add(op, compose.channels_last(d.b, x)))


def spread_of(d, x):
    axes = tuple(range(1, x.rank))
    return d.b.add(ops.Sub(), *(d.b.add(kind(axes), x) for kind in (ops.ReduceMax, ops.ReduceMin)))


def recurrent(d, x):
    def step(s, carried, rows):
        w, bias = (s.constant(d.numbers.normal(0, 0.3, n), np.float32) for n in ((11, 11), 11))
        h = s.add(
            ops.Tanh(), s.add(ops.Add(), s.add(ops.FullyConnected(), *carried, w, bias), *rows)
        )
        return [h], [h]

    _, (stacked,) = compose.scan(d.b, step, [compose.take(d.b, x, 0, 0)], [x], reverse=True)
    return stacked


def shrinking(d, x):
    """Shrinks until all is small, and adds the number of turns."""

    def is_large(s, value):
        return compose.apply(
            s, ops.Less(), 0.2, s.add(ops.ReduceMax((0, 1)), s.add(ops.Abs(), value))
        )

    def turn(s, carried):
        value = compose.apply(s, ops.Mul(), compose.flip(s, carried[0], [1]), 0.125)
        return is_large(s, value), [value, compose.apply(s, ops.Add(), carried[1], 1.0)], []

    last, _ = compose.while_(d.b, is_large(d.b, x), turn, [x, d.b.constant(0, np.float32)])
    return d.b.add(ops.Add(), *last)


def branching(d, x):
    """Its flag is the sign of the first element, and one branch holds another."""

    def flag(s, value):
        first = compose.take(s, compose.reshape(s, value, [-1]), 0, 0)
        return compose.apply(s, ops.Less(), first, 0.0)

    def inner(s):
        y = s.add(ops.Sin(), compose.apply(s, ops.Mul(), x, 9.0))
        return compose.if_(s, flag(s, y), lambda t: [t.add(ops.Softmax(1), y)], lambda t: [y])

    return compose.if_(d.b, flag(d.b, x), inner, lambda s: [compose.flip(s, x, [1])])[0]


def packed(name, rounds):
    return lambda d, x: packed_cases.product(
        d.b, x, packed_cases.FORMS[name](d.numbers, 35, x.shape[-1]), rounds
    )


def packed_rows(d, x):
    table = packed_cases.FORMS["Q5_1"](d.numbers, 9, 64)
    return packed_cases.look_up(d.b, d.b.add(ops.ArgMax(1), x), table)


RELU = apply(ops.Clip(0, 6))
BOTTLENECK = residual(conv(40), RELU, depthwise(3), RELU, conv(9))
POOL_BY_TWO = ops.MaxPool2D((3, 3), strides=(2, 2), pads=((1, 1), (1, 1)))
MAX_POOL = apply(POOL_BY_TWO)
ANTIALIASED = ops.Resize2D((3, 7), "linear", antialias=True)

CASES = [
    Case("one row", "gemm", FLOAT, (1, 37), dense(131)),
    Case("short tiles both ways", "gemm", FLOAT, (29, 19), chain(dense(83), apply(ops.Gelu()))),
    Case("free rows", "gemm", FLOAT, (N, M, 5), dense(17)),
    Case("odd depth in bytes", "gemm", INT8, (13, 27), dense(35)),
    Case("weights past a byte", "gemm", UINT8, (N, 7, 203), dense(21, spread=12)),
    Case(
        "repeated steps of a filter", "gemm", UINT8, (1, 9, 11, 13), conv(18, (2, 3), 2, spread=9)
    ),
    Case("dynamic range", "gemm", FLOAT, (N, 45), dynamic_range),
    Case("wide activations", "gemm", INT16, (5, 9), dense(7)),
    Case("three channels", "gemm", INT8, (2, 9, 15, 3), chain(conv(10, (3, 3), 2), RELU)),
    Case("dilated groups", "gemm", FLOAT, (1, M, N, 6), conv(10, (2, 3), dilation=2, groups=2)),
    Case("ragged tiles", "winograd", FLOAT, (2, 13, 11, 35), residual(conv(35, (3, 3)))),
    Case("free image", "winograd", FLOAT, (1, N, M, 32), conv(33, (3, 3))),
    Case("one axis", "winograd", FLOAT, (1, 1, 61, 48), conv(50, (1, 5))),
    Case("strided stem", "winograd", FLOAT, (1, 45, 51, 3), conv(64, (7, 7), 2)),
    Case("by phases", "winograd", FLOAT, (1, 23, 25, 48), conv(64, (3, 3), dilation=2)),
    Case("exact integers", "winograd|gemm", INT8, (1, 15, 17, 67), conv(70, (3, 3))),
    Case("both edges", "depthwise", FLOAT, (1, 4, 27, 19), depthwise(5)),
    Case("free width", "depthwise", INT8, (1, N, M, 17), depthwise(3, 2)),
    Case("dilated", "depthwise", UINT8, (2, 5, 13, 33), depthwise(3, dilation=2)),
    Case("long filter", "depthwise", FLOAT, (1, 3, 20, 5), depthwise(13)),
    Case("filter in a loop", "depthwise", FLOAT, (1, 2, 40, 5), conv(5, (2, 33), groups=5)),
    Case("a signal", "depthwise", FLOAT, (2, 1, 150, 131), conv(131, (1, 9), groups=131)),
    Case("padded maximum", "pool", INT8, (1, 7, 30, 21), MAX_POOL),
    Case("bottleneck", ">", FLOAT, (2, 27, 41, 9), chain(BOTTLENECK, conv(48), MAX_POOL)),
    Case("integer bottleneck", ">", INT8, (1, 61, 45, 9), BOTTLENECK),
    Case("free bottleneck", ">", FLOAT, (2, N, M, 9), BOTTLENECK),
    Case("attention", "attention", FLOAT, (25, 49, 12), attention),
    Case("free attention", "attention", FLOAT, (2, M, 9), chain(repeated(1, 3, 1), attention)),
    Case("one query", "attention merge", FLOAT, (2, 1, 520, 5), first_query),
    Case("attention in two types", "softmax", FLOAT, (25, 49, 4), wide_attention),
    Case("far taps", "depthwise", FLOAT, (1, 2, 150, 3), depthwise(2, dilation=120)),
    Case("long rows", "softmax", FLOAT, (3, M), chain(repeated(1, 9), apply(ops.Softmax(1)))),
    Case("short rows", "softmax", FLOAT, (37, 2), apply(ops.Softmax(1))),
    Case("across pixels", "normalize", FLOAT, (2, 5, 7, 19), instance_norm),
    Case("groups", "moments", FLOAT, (2, N, M, 35), group_norm(5)),
    Case("over pixels", "reduce", FLOAT, (2, M, 3, 75), apply(ops.ReduceMean((1, 2)))),
    Case("over a line", "reduce", INT8, (3, 77), apply(ops.ReduceMax((1,)))),
    Case("bilinear", "map", INT8, (1, 4, 5, 11), apply(ops.Resize2D((7, 9), "linear"))),
    Case(
        "few channels",
        "map",
        FLOAT,
        (1, N, M, 2),
        apply(ops.MaxPool2D((3, 5), pads=((1, 1), (2, 2)))),
    ),
    Case("three planes", "map", FLOAT, (2, 3, M), apply(ops.Transpose((0, 2, 1)))),
    Case("planes to pixels", "interleave", FLOAT, (2, 3, 1051), apply(ops.Transpose((0, 2, 1)))),
    Case(
        "free planes to pixels",
        "interleave",
        FLOAT,
        (3, 4, M),
        chain(apply(ops.Transpose((0, 2, 1))), RELU),
    ),
    Case("ragged squares", "transpose", FLOAT, (2, 69, 75), apply(ops.Transpose((0, 2, 1)))),
    Case(
        "free squares", "transpose", INT8, (2, N, M), chain(apply(ops.Transpose((0, 2, 1))), RELU)
    ),
    Case("mirrored", "map", FLOAT, (2, 5, 19), apply(ops.Pad(((0, 0), (2, 1), (3, 4)), "reflect"))),
    Case("slices by index", "map", INT8, (N, M, 5), indexed(ops.Gather)),
    Case("elements by index", "map", FLOAT, (3, 21), indexed(ops.GatherElements)),
    Case("trees", "trees", FLOAT, (19, 21), indexed(ops.TreeEnsemble)),
    Case("trees for any rows", "trees", FLOAT, (N, 3), indexed(ops.TreeEnsemble)),
    Case("scattered slices", "scatter", FLOAT, (4, M, 9), indexed(ops.ScatterND)),
    Case("scattered elements", "scatter", INT8, (5, 17), indexed(ops.ScatterElements)),
    Case("running sum", "cumsum", FLOAT, (N, M), apply(ops.CumSum(0, reverse=True))),
    Case("place of the greatest", "argextreme", INT8, (N, 33), apply(ops.ArgMax(1))),
    Case("the greatest few", "topk", Element(np.dtype(np.int32)), (19, N), greatest),
    Case("a shortlist", "shortlist", FLOAT, (3, 333), ranked(1, 37, largest=False)),
    Case("a free shortlist", "shortlist", FLOAT, (N, M), chain(repeated(1, 11), ranked(1, 9))),
    Case("ranks in lanes", "insertion", FLOAT, (2, 19, M), ranked(1, 3)),
    Case("places in lanes", "insertion", INT8, (5, 21), apply(ops.ArgMin(0, last=True))),
    Case("extremes by parts", "reduceparts", FLOAT, (1, N, M), spread_of),
    Case("a sum by parts", "reduceparts", FLOAT, (2, 16411), apply(ops.ReduceMean((1,)))),
    Case("planes", "by planes", FLOAT, (1, 2, 19, 37), by_planes(POOL_BY_TWO)),
    Case("free planes", "by planes", FLOAT, (2, 5, N, M), by_planes(POOL_BY_TWO)),
    Case("antialiased", "reduceexpression", FLOAT, (1, 3, N, M), by_planes(ANTIALIASED)),
    Case("cubic", "reduceexpression", FLOAT, (1, 5, 4, 83), apply(ops.Resize2D((3, 7), "cubic"))),
    Case("logarithms", "logsoftmax", FLOAT, (N, 77), apply(LogSoftmax(1))),
    Case("packed by bytes", "packed gemm", FLOAT, (N, 64), packed("Q8_0", rounds=True)),
    Case("packed by floats", "packed gemm", FLOAT, (3, 41), packed("int8 by 64", rounds=False)),
    Case("packed rows", "look up", FLOAT, (N, 9), packed_rows),
    Case("branches", "softmax", FLOAT, (3, 11), branching),
    Case("open loop", "reduce", FLOAT, (N, 19), shrinking),
    Case("loop", "gemm", FLOAT, (4, 2, 11), recurrent),
]
