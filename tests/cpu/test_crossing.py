"""Products that cross their pairs are as exact as plain ones, and keep their rows apart."""

import re
from dataclasses import replace
from functools import partial
from itertools import product

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import nnweave
from nnweave import ops
from nnweave.compiler import launches
from nnweave.composites import Attention
from nnweave.testing import assert_same, interpret
from nnweave_builtin.kernels import evaluate
from nnweave_cpu.lowering.compiler import compile_graph
from nnweave_cpu.platform.processor import host_target, tuned
from tests.support.crossed_cases import (
    CROSSED_CASES,
    HALF_VECTOR_CASES,
    with_adders,
    with_spare_adders,
)
from tests.support.fences import run_fenced
from tests.support.rewriting import Sketch
from tests.support.toolchains import HOST, X86

TOLERANCE = 5e-6
"""Of a row's largest result. A plain float32 sum of this depth is off by up to 1e-6."""
DEPTH, CHANNELS = 196, 150


@pytest.fixture(autouse=True)
def spare_adders(monkeypatch):
    """The kernel is right on any processor, so these tests do not wait for one that it suits."""
    monkeypatch.setattr("nnweave_cpu.compilation.tuned", with_adders)


def kernels_of(graph, target=None, **options):
    target = with_adders(target or host_target())
    program, _ = compile_graph(graph.copy(), target, evaluate, **options)
    return " ".join(launch.name for launch in launches(program.steps))


def layer(reweigh=lambda w: w, finish=lambda s, y: y, bias=0.0):
    s = Sketch()
    w = s.constant(reweigh(s.numbers.standard_normal((CHANNELS, DEPTH))), "f")
    y = s(ops.FullyConnected(), s.floats(40, DEPTH), w, s.constant(np.full(CHANNELS, bias), "f"))
    return s.finish([s.label(finish(s, y), "y")]), s.feed[0]


def runner(graph, **options):
    assert "crossed" in kernels_of(graph)
    session = nnweave.load(nnweave.GraphModel(graph), backends=["cpu"], strict=True, **options)
    return lambda x: session.run(x)["y"]


def exact(graph, x):
    _, w, bias = graph.nodes[0].inputs
    with np.errstate(all="ignore"):
        return np.einsum("rk,ck->rc", x.astype(float), w.data.astype(float)) + bias.data


def assert_close(found, expected, axis=1):
    assert (np.abs(found - expected) <= TOLERANCE * np.abs(expected).max(axis, keepdims=True)).all()


@pytest.mark.parametrize(
    "machine", [HOST, *(pytest.param(m, marks=pytest.mark.slow) for m in X86[4:])], ids=str
)
def test_kernels_stay_in_their_buffers(machine, tmp_path):
    """Only cores with AVX-512 have spare adders, so the cases are sized for those."""
    machine = with_spare_adders(machine)
    cases = [*CROSSED_CASES, *HALF_VECTOR_CASES]
    samples = [case.sample(evaluate) for case in cases]
    for case, sample in zip(cases, samples, strict=True):
        assert re.search(case.kernel, kernels_of(sample.graph, X86[4].target)), case.name
        if not case.element.quantized:
            sample.feeds[0][0].flat[-1] = np.nan  # so that the plain path runs too
    for sample, by_feed in zip(samples, run_fenced(samples, machine, tmp_path), strict=True):
        for feed, (first, *others) in zip(sample.feeds, by_feed, strict=True):
            assert_same(first, interpret(sample.graph, feed, evaluate), 1e-4)  # as for all kernels
            for other in others:  # one of them is cut up as threads would cut it
                assert_array_equal(other[0], first[0])


def test_the_error_follows_each_row():
    graph, x = layer()
    run = runner(graph)
    sizes = np.logspace(-33, 33, len(x), dtype=np.float32)[:, np.newaxis]
    for rows in x * sizes, np.maximum(x, 0), x + 100, x**7, np.eye(*x.shape, dtype=np.float32):
        assert_close(run(rows), exact(graph, rows))


def test_inputs_and_channels_may_have_units_of_their_own():
    units = np.logspace(-5, 5, DEPTH)
    graph, x = layer(lambda w: w / units)
    x = (x * units).astype(np.float32)
    assert_close(runner(graph)(x), exact(graph, x))
    graph, x = layer(lambda w: w * np.logspace(-30, 10, CHANNELS)[:, np.newaxis])
    assert_close(runner(graph)(x), exact(graph, x), axis=0)


def test_zeros_give_exactly_the_bias_and_unused_inputs_count_for_nothing():
    graph, x = layer(lambda w: np.pad(w[1:, 1:], ((1, 0), (1, 0))), bias=0.25)
    x[:, 0], x[3] = 1e30, 0
    found = runner(graph)(x)
    assert (found[3] == 0.25).all() and (found[:, 0] == 0.25).all()
    assert_close(found, exact(graph, x))


def test_special_values_keep_their_places_and_change_no_other_row():
    graph, x = layer(lambda w: np.where(np.abs(w) < 0.1, 0, w))
    run = runner(graph)
    clean = run(x)
    x[0, 0], x[1, 2], x[2, 5], x[3, :2], x[4, 9] = np.inf, -np.inf, np.nan, np.inf, 1e30
    found, expected = run(x), exact(graph, x)
    assert_array_equal(found[:4], expected[:4])
    assert_close(found[4:], expected[4:])
    assert_array_equal(found[5:], clean[5:])
    assert_array_equal(runner(graph, threads=3)(x), found)


@pytest.mark.parametrize(
    "changes",
    [
        {"reweigh": lambda w: w * np.eye(*w.shape)},
        {"reweigh": lambda w: np.vstack([w[1:], w[0] * 1e-9 + np.eye(1, DEPTH)])},
        {"reweigh": lambda w: np.where(w == w.max(), np.inf, w)},
        {"reweigh": np.abs},
        {"reweigh": np.sign},
        {"reweigh": lambda w: w - w[:, ::-1]},
        {"reweigh": partial(np.multiply, 1e25)},
        {"finish": lambda s, y: s(ops.Floor(), y)},
    ],
    ids=[
        "diagonal",
        "one picks",
        "infinite",
        "one sign",
        "whole",
        "differences",
        "huge",
        "stepped",
    ],
)
def test_layers_whose_meaning_could_change_stay_plain(changes):
    assert "crossed" not in kernels_of(layer(**changes)[0])


def test_the_option_keeps_all_layers_plain():
    assert "crossed" not in kernels_of(layer()[0], winograd=False)


@pytest.mark.parametrize("window", [{}, {"after": 0}], ids=str)
def test_attention_is_as_close_as_with_plain_products(window):
    s = Sketch()
    parts = [s.floats(2, 1, 300, 64) for _ in range(3)]
    positions = [s.constant(np.arange(300).reshape(1, 1, -1, 1))] if window else []
    graph = s.finish([s.label(s(Attention(0.125, **window), *parts, *positions), "y")])
    assert "crossed" in kernels_of(graph) and "crossed" not in kernels_of(graph, winograd=False)
    crossed, plain = (
        nnweave.load(nnweave.GraphModel(graph), backend_options={"cpu": {"winograd": choice}})
        for choice in (True, False)
    )
    clean = crossed.run(*s.feed)["y"]
    changes = [np.s_[0, 0, 200, 7], np.s_[0, 0, :, 7], np.s_[0, 0, 100:]]
    for part, place, factor in product((0, 1), changes, (0, 30, 1e-30, 1e4, np.inf, np.nan)):
        feed = [x.copy() for x in s.feed]
        feed[part][place] *= factor
        feed[1 - part][0, 0, :, 7] /= factor if factor in (30, 1e4) else 1  # units of their own
        found = crossed.run(*feed)["y"]
        assert_array_equal(found[1], clean[1])
        # Scores of up to some hundred have rounding errors of 3e-5 either way.
        assert_allclose(found, plain.run(*feed)["y"], atol=2e-4)


def test_two_rows_share_a_last_half_vector():
    for case in HALF_VECTOR_CASES[:3]:
        _, kernels = compile_graph(
            case.sample(evaluate).graph, with_adders(host_target()), evaluate
        )
        assert any("shares_last=True" in repr(x.kernel) for x in kernels.values()), case.name


def test_tuning_changes_only_the_core():
    target = host_target()
    isa = tuned(target).isa
    assert replace(isa, core=target.isa.core) == target.isa
    assert target.isa.core.cache_bytes <= isa.core.cache_bytes <= 64 << 20
