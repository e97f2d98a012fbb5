"""Many sizes and indices for each of the cpu backend's kernels."""

from dataclasses import replace
from itertools import cycle, product

import numpy as np

from nnweave import compose, ops
from nnweave.composites import LogSoftmax
from nnweave.ir import Bindings, Builder, TensorType
from nnweave.testing.draft import Draft, Sample
from nnweave_builtin.kernels import evaluate
from tests.support import kernel_cases as k
from tests.support.kernel_cases import FLOAT, INT8, UINT8, Case, apply

LARGEST = 19
"""Of the dynamic dimensions: more than any tile has rows."""


def at_every_size(sample):
    """With feeds in which each dynamic dimension takes every value from 1 to `LARGEST`."""
    (x,), draft = sample.graph.inputs[:1], Draft(evaluate, sample.name, "varied")
    if x.type.is_static or len(sample.graph.inputs) > 1:
        return sample
    sizes = [Bindings({"n": n, "m": 1 + 7 * n % LARGEST}) for n in range(1, LARGEST + 1)]
    return replace(sample, feeds=[[draft.data(x.type, size.shape(x.shape))] for size in sizes])


def _mean_pool(d, x):
    return d.b.add(ops.AveragePool2D((2, 3), pads=((0, 1), (1, 1)), quant=d.result_quant(x)), x)


def _doubled(d, x):
    return d.b.add(ops.Add(quant=d.result_quant(x)), x, compose.flip(d.b, x, [1]))


def around_vectors(lanes):
    """Fixed sizes, which shape the code: channels around a vector and a panel, with odd rows."""
    counts = [v * lanes + more for v, more in ((1, -1), (1, 0), (1, 1), (2, -1), (3, 0), (5, 1))]
    heights = cycle((1, 2, 3, 5, 6, 7, 8, 11, 13, 15, 29))
    for c in counts:
        layers = {
            "dense": ([FLOAT, INT8, UINT8], (c + 2,), k.dense(c)),
            "dense in bytes": ([INT8], (c,), k.dense(c, spread=9)),
            "convolution": ([FLOAT, INT8], (5, 3), k.conv(c, (3, 3))),
            "wide convolution": ([FLOAT], (9, 32 + c), k.conv(32 + c, (3, 3))),
            "depthwise": ([FLOAT, INT8], (c % 11 + 4, c), k.depthwise(3, 1 + c % 2)),
            "maximum": ([FLOAT, UINT8], (7, c), k.MAX_POOL),
            "mean": ([FLOAT, INT8], (6, c), _mean_pool),
            "sum": ([FLOAT, INT8], (c,), _doubled),
            "softmax": ([FLOAT], (c,), apply(ops.Softmax(2))),
            "normalize": ([FLOAT], (3, c), k.instance_norm),
            "along rows": ([FLOAT, INT8], (c,), apply(ops.ReduceMax((2,)))),
            "across rows": ([FLOAT, INT8], (c,), apply(ops.ReduceMax((1,)))),
            "logarithms": ([FLOAT], (c,), apply(LogSoftmax(2))),
            "running sum": ([FLOAT], (c,), apply(ops.CumSum(1))),
            "place": ([FLOAT, INT8], (c,), apply(ops.ArgMax(1))),
            "ranks": ([FLOAT], (9, c), k.ranked(2, 3)),
            "shortlist": ([FLOAT], (9 + 3 * c,), k.ranked(2, 9 + c)),
            "planes": ([FLOAT], (9, c), k.by_planes(k.POOL_BY_TWO)),
            "resampling": ([FLOAT], (9, c), apply(k.ANTIALIASED)),
            "transpose": ([FLOAT, INT8], (c,), apply(ops.Transpose((0, 2, 1)))),
        }
        for name, (elements, row, build) in layers.items():
            for element in elements:
                yield Case(f"{name} {c} {element}", "", element, (1, next(heights), *row), build)


def with_wild_indices():
    """Each first feed is valid. The others have one index out of range, at either end of the list.

    Some of those would be in range if they were cut to 32 bits, or overflowed as offsets.
    """
    rows, count = 9, 19
    operators = [
        (ops.Gather(0), (rows, 5), (count,), None),
        (ops.Gather(1), (3, rows), (count,), None),
        (ops.GatherElements(1), (3, rows), (3, count), None),
        (ops.GatherND(), (rows, rows, 5), (count, 2), None),
        (ops.ScatterElements(1), (3, rows), (3, count), (3, count)),
        (ops.ScatterND(), (rows, rows, 5), (count, 2), (count, 5)),
    ]
    samples = []
    for (op, data, shape, updates), dtype in product(operators, (np.int32, np.int64)):
        limits, indices = np.iinfo(dtype), np.resize(np.arange(-rows, rows, dtype=dtype), shape)
        wild = rows, -rows - 1, limits.min, limits.max, 2**30, 2**32, -(2**32), 2**62
        feeds = [[np.ones(data, "f"), indices, *([np.ones(updates, "f")] if updates else [])]]
        for index, place in product((i for i in wild if limits.min <= i <= limits.max), (0, -1)):
            feeds.append([array.copy() for array in feeds[0]])
            feeds[-1][1].flat[place] = index
        b = Builder(evaluate)
        inputs = [b.input(TensorType(array.dtype, array.shape)) for array in feeds[0]]
        samples.append(Sample(f"{op} by {dtype.__name__}", b.finish([b.add(op, *inputs)]), feeds))
    return samples
