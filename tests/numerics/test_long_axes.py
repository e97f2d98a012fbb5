"""Positions past 2**31 do not wrap around."""

import numpy as np
import pytest

import nnweave
from nnweave import compose, ops
from nnweave.ir import TensorType, symbol
from nnweave_builtin.kernels import evaluate
from nnweave_cpu.kernels.writer import write_kernel
from nnweave_cpu.lowering.compiler import compile_graph
from nnweave_cpu.platform.processor import host_target
from tests.support.rewriting import Sketch

LONG = 2**31 + 40


def run(s, *outputs):
    graph = s.finish([s.label(y, f"y{n}") for n, y in enumerate(outputs)])
    session = nnweave.load(nnweave.GraphModel(graph), backends=["cpu"], strict=True)
    return [y.ravel().tolist() for y in session.run(*s.feed).values()]


@pytest.mark.parametrize("kind", [ops.ArgMax, ops.ArgMin])
@pytest.mark.parametrize("last", [False, True])
def test_wide_positions_find_the_same_extremes(kind, last):
    """A product of two dynamic dimensions may pass 2**31, so it gets 64-bit positions."""
    s = Sketch()
    data = s.numbers.integers(0, 9, (7, 11)).astype(np.float32)
    x = s.given(data, shape=(symbol("n"), symbol("m")))
    flat = data.ravel()
    places = np.flatnonzero(flat == (flat.max() if kind is ops.ArgMax else flat.min()))
    found = run(s, s(kind(0, last), compose.reshape_to(s, x, (x.type.size,))))
    assert found == [[places[-1 if last else 0]]]


@pytest.mark.parametrize(("size", "is_wide"), [(1000, False), (LONG, True)])
def test_only_a_long_axis_pays_for_wide_positions(size, is_wide):
    s, target = Sketch(), host_target()
    graph = s.finish([s(ops.ArgMax(0), s.input(TensorType(np.dtype("f"), (size,))))])
    (kernel,) = compile_graph(graph, target, evaluate)[1].values()
    assert (f"<{target.isa.lanes} x i64>" in str(write_kernel(kernel, target).module)) == is_wide


def test_resizing_reaches_the_end_of_a_long_axis():
    indices, _ = ops.Resize2D((1, 2), coordinates="align_corners").taps(1, LONG, 2)
    assert indices.ravel().tolist() == [0, LONG - 1]


@pytest.mark.slow
def test_searches_and_gathers_past_the_int32_range():
    """Pages of zeros that are only read take no memory."""
    s, data = Sketch(), np.zeros(LONG, np.int8)
    data[-3], data[-7] = 5, -5
    x = s.given(data)
    found = run(
        s,
        s(ops.ArgMax(0), x),
        s(ops.ArgMin(0, last=True), x),
        s.add_all(ops.TopK(0, 1), x)[1],
        s(ops.Gather(0), x, s.given(np.int64([LONG - 3, -7]))),
        s(ops.Gather(0), x, s.given(np.int32([-3]))),
        s(ops.ReduceSum((0,)), s(ops.Abs(), compose.narrow(s, x, 0, LONG - 9, 9))),
    )
    assert found == [[LONG - 3], [LONG - 7], [LONG - 3], [5, -5], [5], [10]]
