"""The attention kernel against float64, at sizes around its tiles and with guard pages."""

import numpy as np
import pytest

import nnweave
from nnweave import compose
from nnweave.compiler import launches
from nnweave.composites import Attention
from nnweave.graph_model import GraphModel
from nnweave.ir import Builder, TensorType, float16, float32, symbol
from nnweave.testing import assert_same
from nnweave.testing.draft import Sample
from nnweave_builtin.kernels import evaluate
from nnweave_cpu.lowering.compiler import compile_graph
from tests.support.fences import run_fenced
from tests.support.kernel_cases import M, N
from tests.support.toolchains import ARM64, HOST, PORTABLE, X86, X86_BY_NAME

TOLERANCE = 1e-5
"""A score adds up to 130 products, and its error of some 2e-6 is the weight's relative error."""
LAYOUTS = (0, 1, 2, 3), (0, 2, 1, 3), (0, 1, 3, 2), (3, 2, 0, 1)
"""Heads first, as a projection leaves them, transposed, and with neither last axis dense."""


def exact(op, query, key, value, *extras):
    """One query at a time, over only the keys that it sees."""
    positions, sinks, masks = op.split(extras)
    shape, share = (*query.shape[:3], key.shape[2]), query.shape[1] // key.shape[1]
    seen, bias = np.ones(shape, bool), np.zeros(shape)
    for mask in masks:
        seen, bias = (seen & mask, bias) if mask.dtype == bool else (seen, bias + mask)
    if op.has_window:
        ahead = np.arange(shape[3]) - positions
        seen &= (op.before is None or -ahead <= op.before) & (op.after is None or ahead <= op.after)
    result = np.empty((*shape[:3], value.shape[3]), float32)
    for at in np.ndindex(shape[:3]):
        visible = seen[at] & (bias[at] > -np.inf)
        keys, values = (x[at[0], at[1] // share, visible].astype(float) for x in (key, value))
        scores = keys @ query[at] * op.scale
        scores = op.softcap * np.tanh(scores / op.softcap) if op.softcap else scores
        powers = np.exp(scores + bias[at][visible])
        total = powers.sum() + (np.exp(float(sinks[0, at[1], 0, 0])) if op.has_sinks else 0)
        result[at] = powers @ values / total if total else 0 if op.zero_if_masked else np.nan
    return result


class Draw:
    """A seeded `Attention` of views, with feeds for some sizes."""

    def __init__(self, seed, halves):
        self.rng, self.b, self.operands = np.random.default_rng(seed), Builder(evaluate), []
        pick = self.pick
        batch, groups, share = pick(1, 1, 2), pick(1, 2), pick(1, 1, 2, 3, 7, 13)
        queries = pick(1, 1, 2, 5, 6, 7, 13, 31, N, N)
        keys = pick(1, 3, 16, 31, 33, 64, 65, 97, 255, 257, 530, 33 * M - 2, 33 * M - 2)
        if pick(*range(8)) == 0:
            batch, groups, share, queries = 1, 1, 2, pick(96, 199)  # several bands
        width = pick(1, 5, 8, 16, 17, 40, 64, 130, N + 14)
        heads, cache = groups * share, pick(float32, float16) if halves else float32
        self.op = Attention(
            pick(0.1, -0.2),
            softcap=pick(0.0, 0.0, 1.5),
            before=pick(None, None, 0, 20, 300),
            after=pick(None, 0, 0, 3),
            zero_if_masked=pick(True, False),
            has_sinks=pick(False, False, True),
        )
        self.add((batch, heads, queries, width), float32)
        self.add((batch, groups, keys, width), cache)
        self.add((batch, groups, keys, pick(width, width, 3, 48, 65)), cache)
        if self.op.has_window:
            self.add((pick(1, batch), 1, queries, 1), np.dtype("int64"))
        if self.op.has_sinks:
            self.add((1, heads, 1, 1), float32)
        for _ in range(pick(0, 0, 1, 2)):
            shape = [pick(dim, dim, 1) for dim in (batch, heads, queries, keys)]
            self.add(shape, pick(float32, np.dtype(bool)))
        y = self.b.add(self.op, *(value for value, _ in self.operands))
        graph = self.b.finish([compose.transpose(self.b, y, (0, 2, 1, 3))])
        sizes = [(1, 17), (2, 1), (18, 9)] if graph.symbols else [(1, 1)]
        self.arrays = [self.feed(nnweave.ir.Bindings({"n": n, "m": m})) for n, m in sizes]
        feeds = [
            [x.transpose(order).copy() for x, (_, order) in zip(arrays, self.operands, strict=True)]
            for arrays in self.arrays
        ]
        self.sample = Sample(f"attention {seed}", graph, feeds)

    def pick(self, *choices):
        return choices[self.rng.integers(len(choices))]

    def add(self, shape, dtype):
        order = self.pick(*LAYOUTS[:2] * 3, *LAYOUTS)
        x = self.b.input(TensorType(dtype, tuple(shape[axis] for axis in order)))
        self.operands.append((compose.transpose(self.b, x, np.argsort(order).tolist()), order))

    def feed(self, sizes):
        rng, arrays = self.rng, []
        first_mask = 3 + self.op.has_window + self.op.has_sinks
        for x, _ in self.operands:
            shape = sizes.shape(x.shape)
            array = rng.standard_normal(shape)
            if x.dtype.kind == "i":  # in order and ending anywhere, or at random and astray
                keys = arrays[1].shape[2]
                in_order = (
                    rng.integers(0, keys, (shape[0], 1, 1, 1)) - np.arange(shape[2])[::-1, None]
                )
                array = self.pick(in_order, rng.integers(-5, keys + 5, shape))
            elif len(arrays) >= first_mask:  # with holes, and a hidden end for the kernel to skip
                is_seen = (array > -1) & (np.arange(shape[3]) <= rng.integers(shape[3]))
                array = is_seen if x.dtype == bool else np.where(is_seen, array, -np.inf)
            arrays.append(array.astype(x.dtype))
        if self.op.after is not None:
            is_spare = np.arange(keys)[:, None] > arrays[3].max(2, keepdims=True) + self.op.after
            arrays[1:3] = (np.where(is_spare, np.nan, x) for x in arrays[1:3])
        return arrays


def check(seeds, machine, folder):
    draws = [Draw(seed, machine.target.converts_halves) for seed in seeds]
    results = run_fenced([draw.sample for draw in draws], machine, folder)
    for draw, feeds in zip(draws, results, strict=True):
        for arrays, placed in zip(draw.arrays, feeds, strict=True):
            expected = exact(draw.op, *arrays).transpose(0, 2, 1, 3)
            for (found,) in placed:
                np.testing.assert_allclose(
                    found, expected, TOLERANCE, TOLERANCE, err_msg=draw.sample.name
                )


@pytest.mark.parametrize(
    ("machine", "seeds"),
    [(HOST, range(24)), (X86_BY_NAME["x86-64"], range(24, 30)), (ARM64[0], range(30, 36))],
    ids=str,
)
def test_seeded_attention(machine, seeds, tmp_path):
    check(seeds, machine, tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize("machine", [*X86, ARM64[0], *PORTABLE[:2]], ids=str)
def test_seeded_attention_on_every_instruction_set(machine, tmp_path):
    check(range(100, 110 if machine.needs_bochs else 180), machine, tmp_path)


def causal_decoder(heads, groups, queries, keys):
    b = Builder(evaluate)
    query = b.input(TensorType(float32, (1, heads, queries, 64)))
    key, value = (b.input(TensorType(float32, (1, groups, keys, 64))) for _ in range(2))
    positions = b.input(TensorType(np.dtype("int64"), (1, 1, queries, 1)))
    return b.finish([b.add(Attention(0.125, after=0), query, key, value, positions)])


def test_memory_is_linear_in_the_tokens():
    program, _ = compile_graph(causal_decoder(32, 8, 8192, 8192), HOST.target, evaluate)
    (launch,) = launches(program.steps)
    assert launch.touched_bytes <= 4 * 64 * 8192 * (32 + 8 + 8 + 32 + 1)
    assert launch.local_bytes < 1 << 20


def test_threads_share_one_query_and_change_no_bit():
    rng = np.random.default_rng(0)
    arrays = [rng.standard_normal((1, h, n, 64), "f") for h, n in ((8, 1), (1, 4000), (1, 4000))]
    arrays.append(np.full((1, 1, 1, 1), 3500))
    graph = causal_decoder(8, 1, symbol("q"), symbol("k"))
    program, _ = compile_graph(graph.copy(), HOST.target, evaluate)
    assert nnweave.ir.Bindings({"q": 1, "k": 4000})(program.steps[0].items) >= 8
    one, two = (
        list(nnweave.load(GraphModel(graph), threads=n).run(*arrays).values()) for n in (1, 2)
    )
    assert_same(one, two, 0)
    assert_same(one, [exact(Attention(0.125, after=0), *arrays)], TOLERANCE)
