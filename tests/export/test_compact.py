"""Code that is optimised for size: its kernels, its bands, and the memory that they save."""

from dataclasses import replace
from functools import partial

import numpy as np
import pytest

from nnweave import compose, ops
from nnweave.compiler import LaunchLoop
from nnweave.ir import Bindings
from nnweave.memory import interval_colouring
from nnweave.testing import random_graph
from nnweave.testing.draft import Draft
from nnweave_builtin.kernels import evaluate
from nnweave_cpu.compact.lowering import compile_compact
from nnweave_cpu.export import export
from tests.export.test_kernels import check, every_operator, is_exportable
from tests.onnx.models import noise
from tests.onnx.test_classical_models import forest, ml
from tests.support.boards import BOARDS, M0, M4, M55
from tests.support.kernel_cases import (
    CASES,
    FLOAT,
    INT8,
    INT16,
    UINT8,
    Case,
    apply,
    chain,
    conv,
    dense,
    depthwise,
    residual,
)
from tests.support.toolchains import ARM64, HOST, PORTABLE

POOL = apply(ops.MaxPool2D((3, 3), strides=(2, 2), pads=((1, 1), (0, 1))))
LAYERS = {
    "tails": ((2, 5, 7, 3), conv(7, (3, 3))),
    "tall": ((1, 9, 4, 1), conv(5, (6, 4), stride=2)),
    "deep": ((1, 1, 4, 300), conv(6)),
    "grouped and dilated": ((1, 5, 6, 6), conv(9, (2, 3), dilation=2, groups=3)),
    "multiplier": ((1, 4, 5, 3), conv(6, (3, 3), groups=3)),
    "one row": ((1, 37), dense(9)),
    "depthwise": ((2, 4, 14, 7), depthwise(3)),
    "strided depthwise": ((1, 7, 9, 5), depthwise(5, stride=2)),
    "wide depthwise": ((1, 6, 8, 4), depthwise(7, dilation=2)),
    "pool": ((1, 6, 11, 5), POOL),
}


def samples_of(element):
    return [Case(name, "", element, *layer).sample(evaluate) for name, layer in LAYERS.items()]


def fixed(samples):
    return [
        s for s in samples if all(x.type.is_static for x in s.graph.inputs) and is_exportable(s)
    ]


def at_fixed_sizes(case):
    return replace(case, shape=Bindings({"n": 5, "m": 17}).shape(case.shape))


def image_network(seed):
    """Windows of all reaches, with shortcuts and side outputs, around large images."""
    d = Draft(evaluate, f"bands #{seed}", "varied")
    x = d.input(d.type(d.pick(INT8, INT8, UINT8), (1, d.pick(13, 16, 23), d.pick(5, 8), 3)))
    values, outputs = [conv(8, (3, 3))(d, x)], []
    for _ in range(6):
        x, stride = values[-1], d.pick(1, 1, 1, 2, 3)
        window = d.pick((1, 1), (3, 1), (2, 2), (5, 3))
        y = d.pick(
            conv(8, window, stride, dilation=d.pick(1, 1, 2)),
            depthwise(3, stride),
            POOL if x.shape[2] > 1 else conv(8),
            residual(conv(24), depthwise(3), conv(8)),
        )(d, x)
        if (twins := [v for v in values if v.shape == y.shape]) and d.flag():
            other = compose.flip(d.b, d.pick(*twins), d.pick([], [], [1]))
            y = d.b.add(ops.Add(quant=d.result_quant(y)), y, other)
        values.append(y)
        outputs += d.pick([], [], [], [], [y], [conv(2, stride=2)(d, d.pick(*values))])
    return d.finish(dict.fromkeys([*outputs, values[-1]]))


def plan(element, shape, build):
    graph = Case("plan", "", element, shape, build).sample(evaluate).graph
    program, _ = compile_compact(graph, M4.target, evaluate)
    return program, program.schedule(Bindings({}), interval_colouring).arena_bytes


@pytest.mark.parametrize("machine", [HOST, M4, M55, M0], ids=str)
def test_layers_at_their_edges(machine, tmp_path):
    others = samples_of(UINT8)[::2] + samples_of(INT16)[::3] + samples_of(FLOAT)[::3]
    check(samples_of(INT8) + others, machine, tmp_path, compile_compact)


@pytest.mark.parametrize("seeds", [4, pytest.param(150, marks=pytest.mark.slow)])
def test_bands(seeds, tmp_path):
    check(list(map(image_network, range(seeds))), M55, tmp_path, compile_compact)


def test_attention_without_vectors(tmp_path):
    names = "one query", "free attention"
    cases = [at_fixed_sizes(case) for case in CASES if case.name in names]
    check([case.sample(evaluate) for case in cases], M0, tmp_path, compile_compact)


def test_a_band_needs_only_rows():
    layers = chain(conv(32), residual(depthwise(3), depthwise(3)), conv(2))
    program, arena = plan(INT8, (1, 100, 10, 3), layers)
    assert [type(step) for step in program.steps] == [LaunchLoop]
    rows = 3 + 3 + 1
    assert arena <= rows * 10 * 32 + 64


def test_a_sum_replaces_its_operand():
    """A batch has no bands."""
    _, arena = plan(INT8, (2, 8, 8, 3), chain(conv(32), residual(depthwise(3), conv(32)), conv(1)))
    assert arena <= 2 * (2 * 8 * 8 * 32) + 64


@pytest.mark.parametrize("element", [INT8, UINT8], ids=str)
def test_weights_stay_bytes(element):
    program, _ = plan(element, (1, 8, 8, 64), conv(64, (3, 3)))
    assert program.constants.nbytes <= 64 * 9 * 64 + 64 * 8


def test_shared_weights_are_stored_once():
    def unrolled(d, x):
        step = dense(64)(d, x).producer
        for _ in range(5):
            x = d.b.add(step.op, x, *step.inputs[1:])
        return x

    program, _ = plan(INT8, (1, 64), unrolled)
    assert program.constants.nbytes < 2 * 64 * 64


@pytest.mark.parametrize("machine", [HOST, M55], ids=str)
def test_tables_of_int16_shrink_and_keep_every_entry(machine, tmp_path):
    """Smooth, with a kink, too steep to shrink, and of int32."""
    samples, every = [], np.arange(-(2**15), 2**15, dtype=np.int16).reshape(-1, 2)
    for kind in (ops.Tanh, ops.Abs, ops.Rsqrt, partial(ops.Softmax, 1)):
        d = Draft(evaluate, "table", "varied")
        x = d.fed(d.type(INT16, every.shape), lambda _, d=d: d.numbers.permuted(every))
        samples.append(d.finish([d.b.add(kind(quant=d.result_quant(x, reach=2)), x)]))
    check(samples, machine, tmp_path, compile_compact)
    program, _ = compile_compact(samples[0].graph, machine.target, evaluate)
    assert program.constants.nbytes < 20_000


def test_a_forest_takes_room_only_for_the_rows_that_it_is_given():
    trees = forest(rng := np.random.default_rng(0), "target", [0])
    model, _ = ml("TreeEnsembleRegressor", noise(rng, 1, 3), n_targets=1, **trees)
    assert export(model, cpu="cortex-m4").interface.arena_bytes <= 128


@pytest.mark.slow
@pytest.mark.parametrize("machine", [HOST, *BOARDS, ARM64[0], PORTABLE[2]], ids=str)
@pytest.mark.parametrize("family", ["operators", "edges", "networks"])
def test_all_else(family, machine, tmp_path):
    if family == "operators":
        samples = every_operator()
    elif family == "edges":
        samples = [at_fixed_sizes(case).sample(evaluate) for case in CASES]
        samples += [s for element in (UINT8, INT16, FLOAT) for s in samples_of(element)]
    else:
        dtypes = np.float32, np.int8, np.uint8
        samples = [random_graph(seed, dtype, evaluate) for seed in range(10) for dtype in dtypes]
    check(fixed(samples), machine, tmp_path, compile_compact)
