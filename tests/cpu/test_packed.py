"""Products and look-ups with packed weights, on every instruction set and between guard pages."""

from itertools import cycle

import numpy as np
import pytest

import nnweave
from nnweave import compose, ops
from nnweave.compiler import launches
from nnweave.graph_model import GraphModel
from nnweave.ir import Builder, TensorType, float32, int64, symbol
from nnweave.testing import assert_same, interpret
from nnweave.testing.comparison import FLOAT_TOLERANCE
from nnweave.testing.draft import Sample
from nnweave_builtin.kernels import evaluate
from nnweave_builtin.observers import Profiler
from nnweave_cpu.lowering.compiler import compile_graph
from tests.cpu.test_kernels import BASE_SETS, INTEGER_EXTENSIONS, MACHINES
from tests.support.fences import run_fenced
from tests.support.packed_cases import FORMS, look_up, product, shape_of
from tests.support.toolchains import HOST, PORTABLE, X86_BY_NAME

N = symbol("n")
RUNTIME = nnweave.Runtime()


def exact_in_bytes(rng, *shape):
    """Rows that rounding to 8 bits leaves as they are, so that it can hide no fault."""
    levels = rng.integers(-127, 128, shape)
    levels[..., ::16] = rng.choice([-127, 127], levels[..., ::16].shape)
    steps = 2.0 ** rng.integers(-8, -5, (*shape[:-1], shape[-1] // 32 + 1))
    return (levels * steps.repeat(32, -1)[..., : shape[-1]]).astype(float32)


def product_sample(name, rounds, channels, depth, rows, counts=(1, 2, 5, 13)):
    rng, b = np.random.default_rng(channels), Builder(evaluate)
    weights = FORMS[name](rng, channels, depth)
    depth = shape_of(b, weights)[1]
    graph = b.finish([product(b, b.input(TensorType(float32, (rows, depth))), weights, rounds)])
    feeds = [[exact_in_bytes(rng, n, depth)] for n in (counts if rows == N else [rows])]
    return Sample(f"{name} {rows}x{depth}x{channels} {rounds=}", graph, feeds)


def look_up_sample(name, rows, depth, is_tied=True):
    rng, b = np.random.default_rng(rows), Builder(evaluate)
    y = look_up(b, b.input(TensorType(int64, (4, N))), FORMS[name](rng, rows, depth), is_tied)
    return Sample(f"{name} rows", b.finish([y]), [[np.resize(range(-rows, rows), (4, 18))]])


def check(samples, machine, folder):
    for sample, results in zip(samples, run_fenced(samples, machine, folder), strict=True):
        for feed, placed in zip(sample.feeds, results, strict=True):
            expected = interpret(sample.graph, feed, evaluate)
            for found in placed:
                try:
                    assert_same(found, expected, FLOAT_TOLERANCE)
                except AssertionError as error:
                    raise AssertionError(f"{sample} on {feed[0].shape}") from error


TABLES = [name for name in FORMS if "transposed" not in name and name != "int4 by channel"]
QUICK = [HOST, X86_BY_NAME["x86-64-v3"], PORTABLE[0]]
OTHERS = [m for m in dict.fromkeys([*BASE_SETS, *INTEGER_EXTENSIONS, *MACHINES]) if m not in QUICK]
slowly = pytest.mark.slow


@pytest.mark.parametrize(
    "machine", [*QUICK, *(pytest.param(m, marks=slowly) for m in OTHERS)], ids=str
)
def test_every_form(machine, tmp_path):
    samples = [look_up_sample(name, 35, 273, tied) for name in TABLES for tied in (True, False)]
    for name, channels in zip(FORMS, cycle((33, 7, 64, 31))):
        samples += (product_sample(name, rounds, channels, 273, N) for rounds in (True, False))
    check(samples, machine, tmp_path)


@slowly
@pytest.mark.parametrize("machine", MACHINES, ids=str)
def test_sizes_around_the_tiles(machine, tmp_path):
    width, samples = 2 * machine.target.isa.lanes, []
    sizes = zip(range(1, 27), cycle((1, width - 1, width, width + 1)), cycle((1, 31, 32, 33, 95)))
    for rounds, name in zip((True, False, True), cycle(("uint4 by 32", "int8 by 64"))):
        samples.append(product_sample(name, rounds, width + 1, 70, N, range(1, 20)))
    for (rows, channels, depth), name in zip(sizes, cycle(FORMS)):
        samples.append(product_sample(name, rows % 3 > 0, channels, depth, rows))
    check(samples, machine, tmp_path)


@pytest.mark.parametrize("rounds", [True, False])
@pytest.mark.parametrize("name", ["Q4_0", "Q4_K", "uint4 by 16 with zeros", "float16"])
def test_special_rows_keep_their_meaning_and_spoil_no_other(name, rounds):
    sample = product_sample(name, rounds, 40, 256, N, [9])
    (x,) = sample.feeds[0]
    x[1, 3], x[2, 40], x[3, 200], x[4], x[5] = np.nan, np.inf, -np.inf, 0, x[5] * 2.0**-130
    x[6] *= 2.0**100
    (expected,) = interpret(sample.graph, [x], evaluate)
    session = RUNTIME.load(GraphModel(sample.graph), backends=["cpu"], strict=True)
    (found,) = session.run(x).values()
    np.testing.assert_array_equal(found[4], expected[4])
    ordinary = np.where(np.arange(9)[:, None] % 7 == 0, x, 1)
    np.testing.assert_array_equal(session.run(ordinary)["output0"][::7], found[::7])
    found[6], expected[6] = found[6] / 2.0**100, expected[6] / 2.0**100
    assert_same([found], [expected], FLOAT_TOLERANCE)


def test_many_rows_on_two_threads_with_an_epilogue_that_broadcasts():
    rng, b = np.random.default_rng(0), Builder(evaluate)
    x = b.input(TensorType(float32, (3, N, symbol("depth"))))
    y = product(b, compose.flip(b, x, [1]), FORMS["Q5_1"](rng, 70, 4096), rounds=True)
    graph = b.finish([b.add(ops.Mul(), y, b.constant(rng.normal(size=(3, 1, 70)), float32))])
    feed = exact_in_bytes(rng, 3, 77, 4096)
    found = RUNTIME.load(GraphModel(graph), threads=2).run(feed).values()
    assert_same(found, interpret(graph, [feed], evaluate), FLOAT_TOLERANCE)


def test_a_tied_table_is_kept_once_and_shared_activations_are_rounded_once():
    rng, b = np.random.default_rng(0), Builder(evaluate)
    table, other = (FORMS["Q4_K"](rng, 64, 512) for _ in range(2))
    rows = look_up(b, b.input(TensorType(int64, (N,))), table)
    graph = b.finish([product(b, rows, weights, rounds=True) for weights in (table, other)])
    program, _ = compile_graph(graph, X86_BY_NAME["x86-64-v3"].target, evaluate)
    names = [launch.name.split()[0] for launch in launches(program.steps)]
    assert names == ["look", "round", "packed", "packed"]
    assert program.constants.nbytes == 2 * table[1][0].nbytes + 2 * 64 * 4  # with the biases


@pytest.mark.parametrize("index", [35, -36, 2**40])
def test_an_index_out_of_range_is_refused(index):
    session = RUNTIME.load(GraphModel(look_up_sample("Q8_0", 35, 64).graph), backends=["cpu"])
    with pytest.raises(nnweave.errors.ExecutionError, match="out of range"):
        session.run(np.array([[0], [1], [2], [index]]))


def kernels_run(model, *arrays, **options):
    profiler = Profiler()
    session = RUNTIME.load(model, backends=["cpu"], observers=[profiler], **options)
    return list(session.run(*arrays).values()), " ".join(row.name for row in profiler.rows())


def test_weights_of_the_outer_graph_stay_packed_in_a_loop():
    rng, b = np.random.default_rng(0), Builder(evaluate)
    op, arrays, _ = FORMS["Q4_0"](rng, 64, 64)
    graph = b.finish([b.input(TensorType(float32, (3, 2, 64)))])

    class Recurrent(GraphModel):
        def build(self, b, inputs):
            w = b.add(op, *map(b.constant, arrays))

            def step(s, carried, rows):
                h = compose.fully_connected(s, s.add(ops.Add(), *carried, *rows), w)
                return [h], [h]

            first = compose.take(b, inputs[0], 0, 0)
            return {self.outputs[0].name: compose.scan(b, step, [first], inputs)[1][0]}

    x = rng.standard_normal((3, 2, 64), float32)
    found, names = kernels_run(Recurrent(graph), x)
    expected = RUNTIME.load(Recurrent(graph), backends=["builtin"]).run(x).values()
    assert_same(found, expected, FLOAT_TOLERANCE)
    assert "packed gemm" in names


def test_weights_stay_packed_when_a_fixed_batch_is_resized():
    rng, b = np.random.default_rng(0), Builder(evaluate)
    op, arrays, _ = FORMS["uint4 by 32"](rng, 40, 64)
    x, w = b.input(TensorType(float32, (1, 64))), b.add(op, *map(b.constant, arrays))
    graph, feed = b.finish([compose.fully_connected(b, x, w)]), exact_in_bytes(rng, 5, 64)
    found, names = kernels_run(GraphModel(graph), feed)
    rows = [interpret(graph, [row[None]], evaluate)[0] for row in feed]
    assert_same(found, [np.concatenate(rows)], FLOAT_TOLERANCE)
    assert "packed gemm" in names
