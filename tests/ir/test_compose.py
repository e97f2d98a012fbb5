"""The importers' helpers against NumPy, with fixed, symbolic and data-dependent sizes."""

import itertools
import random

import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view

from nnweave import compose, ops
from nnweave.errors import UnsupportedError
from nnweave.ir import Bindings
from tests.support.rewriting import Sketch, kinds


def assert_close(found, expected):
    """The tolerance allows for float32 sums in another order."""
    np.testing.assert_allclose(found, expected, rtol=1e-5, atol=1e-5)
    assert found.shape == np.shape(expected)


@pytest.mark.parametrize("sizes", ["fixed", "symbolic", "from data"])
def test_strided_slices_are_pythons(sizes):
    ends = [None, -(2**63), -9, -5, -2, 0, 2, 5, 9, 2**63 - 1]
    for start, stop, step in itertools.product(ends, ends, [1, 2, -1, -3]):
        s = Sketch()
        x = s.floats("n5" if sizes == "symbolic" else 5)
        bounds = [start, stop]
        if sizes == "from data":
            bounds = [None if end is None else s.dims(s.given([end]))[0] for end in bounds]
        y = compose.strided_slice(s, x, {0: (*bounds, step)})
        # A failed guard has the model built again with fixed sizes.
        if sizes != "symbolic" or all(guard.holds(Bindings({"n": 5})) for guard in s.graph.guards):
            assert_close(*s.run(y), s.feed[0][start:stop:step])
        else:
            assert {start, stop} & {-9, -5, 5, 9}


def read(s, *numbers):
    return s.dims(s.given(numbers))


SHAPES = {
    "reshape": (lambda s, x: compose.reshape(s, x, (0, -1), True), lambda x: x.reshape(2, 12)),
    "reshape by data": (
        lambda s, x: compose.reshape(s, x, read(s, 0, -1, 2), True),
        lambda x: x.reshape(2, 6, 2),
    ),
    "expand by data": (
        lambda s, x: compose.expand(s, x, read(s, 2, 1, 3, 1)),
        lambda x: np.stack([x, x]),
    ),
    "reshape of an empty batch": (
        lambda s, x: compose.reshape(s, compose.narrow(s, x, 0, 0, 0), (0, -1), True),
        lambda x: np.zeros((0, 12)),
    ),
    "crop into the padding": (
        lambda s, x: compose.pad(s, x, [(0, 0), (-4, 2), (0, 0)]),
        lambda x: np.zeros((2, 1, 4)),
    ),
    "unsqueeze": (lambda s, x: compose.unsqueeze(s, x, [-1, 1]), lambda x: x[:, None, ..., None]),
    "tile": (lambda s, x: compose.tile(s, x, (2, 1, 3)), lambda x: np.tile(x, (2, 1, 3))),
    "take": (lambda s, x: compose.take(s, x, 0, -1), lambda x: x[-1]),
    "split": (lambda s, x: compose.split(s, x, -1, read(s, 1, -1))[1], lambda x: x[..., 1:]),
    "stack": (lambda s, x: compose.stack(s, compose.unstack(s, x, 1), -1), lambda x: x.mT),
    "pad and crop": (
        lambda s, x: compose.pad(s, x, [(1, 0), (-1, 1), (0, -2)], "edge"),
        lambda x: np.pad(x[:, 1:, :2], [(1, 0), (0, 1), (0, 0)], "edge"),
    ),
    "normalize": (
        lambda s, x: compose.normalize(s, x, [0, 2], 0),
        lambda x: (x - x.mean((0, 2), keepdims=True)) / x.std((0, 2), keepdims=True),
    ),
    "vector product": (
        lambda s, x: compose.matmul(s, s.constant([1, 2, 3], "f"), x),
        np.float32([1, 2, 3]).__matmul__,
    ),
}


@pytest.mark.parametrize("case", SHAPES)
def test_helper(case):
    build, expected = SHAPES[case]
    s = Sketch()
    (found,) = s.run(build(s, s.floats("n2", 3, 4)))
    assert_close(found, expected(s.feed[0]))


def test_reshapes_by_data_can_follow_one_another():
    s = Sketch()
    x = s.floats(2, 3, 4)
    for _ in range(12):
        x = compose.reshape(s, x, read(s, 0, 1, -1, 2, 1), zero_copies=True)
    assert_close(*s.run(x), s.feed[0].reshape(2, 1, 6, 2, 1))


def test_block_moves():
    s = Sketch()
    x = s.floats("n2", 4, 6, 3)
    deep = compose.space_to_depth(s, x, 2)
    deep, returned = s.run(deep, compose.depth_to_space(s, deep, 2))
    assert_close(deep[..., 3:6], s.feed[0][:, ::2, 1::2])
    assert_close(returned, s.feed[0])


def random_window(seed, count):
    rng = random.Random(seed)
    taps, strides, dilations = ([rng.randint(1, top) for _ in range(count)] for top in (3, 3, 2))
    pads = [(rng.randrange(size), rng.randrange(size)) for size in taps]
    return taps, compose.Window(strides, dilations, pads)


def windows(x, taps, window, fill=0):
    """As `[batch, *places, channels, *taps]`."""
    padded = np.pad(x, [(0, 0), *window.pads, (0, 0)], constant_values=fill)
    spans = [(count - 1) * step + 1 for count, step in zip(taps, window.dilations, strict=True)]
    views = sliding_window_view(padded, spans, tuple(range(1, x.ndim - 1)))
    return views[*(slice(None, None, step) for step in (1, *window.strides, 1, *window.dilations))]


def grouped_conv(x, w, window):
    views = np.moveaxis(windows(x, w.shape[1:-1], window), x.ndim - 1, -1)
    pairs = zip(np.split(views, 2, -1), np.split(w, 2), strict=True)
    return np.concatenate(
        [np.tensordot(v, np.moveaxis(f, 0, -1), w.ndim - 1) for v, f in pairs], -1
    )


@pytest.mark.parametrize("count", [1, 2, 3])
@pytest.mark.parametrize("seed", range(6))
def test_windows_over_any_number_of_axes(count, seed):
    s, (taps, window) = Sketch(seed), random_window(seed, count)
    x, w = s.floats("n2", *[6] * count, 4), s.weights(6, *taps, 2)
    convolved, greatest, mean = s.run(
        compose.conv(s, x, w, None, window, groups=2),
        compose.max_pool(s, x, taps, window),
        compose.average_pool(s, x, taps, window),
    )
    (data,), inner = s.feed, tuple(range(-count, 0))
    assert_close(convolved, grouped_conv(data, w.data, window))
    assert_close(greatest, windows(data, taps, window, -np.inf).max(inner))
    assert_close(mean, np.nanmean(windows(data, taps, window, np.nan), inner))


@pytest.mark.parametrize("count", [1, 2, 3])
@pytest.mark.parametrize("seed", range(6))
def test_a_transposed_convolution_is_the_adjoint(count, seed):
    s, (taps, window) = Sketch(seed), random_window(seed, count)
    w = s.weights(4, *taps, 3)
    (y,) = s.run(compose.conv_transpose(s, s.floats(2, *[4] * count, 6), w, None, window, groups=2))
    probe = s.numbers.standard_normal(y.shape)
    swapped = np.concatenate([half.swapaxes(0, -1) for half in np.split(w.data, 2)])
    # Thousands of float32 products are summed on each side.
    assert np.vdot(y, probe) == pytest.approx(
        np.vdot(s.feed[0], grouped_conv(probe, swapped, window)), abs=1e-3
    )


@pytest.mark.parametrize("steps", [1, 4, "t4"])
def test_a_reversed_lstm_starts_at_each_rows_end(steps):
    s = Sketch()
    x, lengths = s.floats(steps, 2, 3), s.given(np.int32([4, 1]))
    gates = compose.Gates(s.weights(8, 3), s.weights(8, 2), s.weights(8))
    zeros = compose.full(s, (2, 2), 0, "f")
    outputs, _, cells = s.run(
        *compose.lstm(s, x, gates, zeros, zeros, reverse=True, lengths=lengths)
    )
    assert ("Scan" in kinds(s.graph)) == (steps != 1)
    for row, length in enumerate(np.minimum(s.feed[1], len(outputs))):
        h = c = np.zeros(2)
        for t in reversed(range(length)):
            sums = gates.input.data @ s.feed[0][t, row] + gates.recurrent.data @ h + gates.bias.data
            write, keep, _, show = np.split(1 / (1 + np.exp(-sums)), 4)
            c = keep * c + write * np.tanh(sums[4:6])
            h = show * np.tanh(c)
            assert_close(outputs[t, row], h)
        assert_close(cells[row], c)
        assert not outputs[length:, row].any()


def test_a_constant_condition_builds_one_branch():
    s = Sketch()
    x = s.floats(2)
    s.finish(compose.if_(s, s.constant(False), None, lambda b: [b.add(ops.Neg(), x)]))
    assert kinds(s.graph) == "Neg"


@pytest.mark.parametrize("sign", [-1, 1])
def test_branches_may_differ_in_size_but_not_in_rank(sign):
    s = Sketch()
    x, y, condition = s.floats(2), s.floats(3), s(ops.Less(), s.given(np.float32(sign)), 0)
    with pytest.raises(UnsupportedError, match="must agree in type and rank"):
        compose.if_(s, condition, lambda b: [x], lambda b: [compose.unsqueeze(b, x, [0])])
    (found,) = s.run(*compose.if_(s, condition, lambda b: [x], lambda b: [y]))
    assert_close(found, s.feed[0 if sign < 0 else 1])


def test_a_loop_may_grow_what_it_carries():
    def body(b, carried):
        doubled = b.add(ops.Concat(0), *carried * 2)
        size = b.from_dims(doubled.shape[0])
        return compose.apply(b, ops.Less(), size, 10), [doubled], [size]

    s = Sketch()
    last, stacked = compose.while_(s, s.constant(True), body, [s.floats(3)])
    grown, sizes = s.run(*last, *stacked)
    assert_close(grown, np.tile(s.feed[0], 4))
    assert sizes.tolist() == [6, 12]


@pytest.mark.parametrize(
    ("limit", "grows", "form"),
    [
        (7, False, "Scan"),
        ("n", False, "Scan"),
        (7, True, "Concat"),
        ("n", True, "While"),
        ("input", False, "While"),
    ],
)
def test_a_counted_loop_needs_no_while(limit, grows, form):
    def body(b, carried):
        count, end, total = carried
        after = compose.apply(b, ops.Add(), count, 2)
        total = b.add(ops.Concat(0) if grows else ops.Add(), total, x)
        return b.add(ops.Less(), after, end), [after, end, total], [count]

    s = Sketch()
    x = s.floats("n7")
    end = s.given(7) if limit == "input" else s.from_dims(x.shape[0] if limit == "n" else limit)
    start = s.constant(0)
    last, stacked = compose.while_(s, s.add(ops.Less(), start, end), body, [start, end, x])
    count, end, total, counts = s.run(*last, *stacked)
    assert (count, end, counts.tolist()) == (8, 7, [0, 2, 4, 6])
    assert_close(total, np.tile(s.feed[0], 5) if grows else 5 * s.feed[0])
    assert {"Scan", "While", "Concat"} & set(kinds(s.graph).split()) == {form}


def test_a_size_that_only_tiny_inputs_make_negative_stays_simple():
    s = Sketch()
    x = compose.strided_slice(s, s.floats("n9", 4), {0: (2, -1, 1)})
    size = s.graph.inputs[0].shape[0] - 3
    assert compose.reshape(s, x, (2, size, -1), zero_copies=True).shape == (2, size, 2)
    assert not all(guard.holds(Bindings({"n": 2})) for guard in s.graph.guards)


def test_only_the_innermost_counted_loop_becomes_a_scan():
    def nest(b, x, depth):
        def body(b, carried):
            count = compose.apply(b, ops.Add(), carried[0], 1)
            y = nest(b, carried[1], depth - 1) if depth else b.add(ops.Neg(), carried[1])
            return compose.apply(b, ops.Less(), count, 3), [count, y], []

        return compose.while_(b, b.constant(True), body, [b.constant(0), x])[0][1]

    s = Sketch()
    assert_close(*s.run(nest(s, s.floats(2), 2)), -s.feed[0])
    loops = [node.op.kind for part in s.graph.walk() for node in part.nodes if node.subgraphs]
    assert loops == ["While", "While", "Scan"]
