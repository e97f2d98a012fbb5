"""Each kernel at sizes around its tiles, against the reference. They are small enough for Oclgrind.

`test_oclgrind.py` runs these there. A real driver takes long to compile them all.
"""

from dataclasses import replace

import numpy as np
import pytest

from nnweave import compose, ops
from nnweave.composites import Attention
from nnweave.ir import TensorType, bool_, float16, float32, int64, symbol
from nnweave.testing.draft import Draft
from nnweave.testing.rig import Rig
from nnweave_opencl.families import DESKTOP, FAMILIES, SMALLEST_TILE, Tile
from tests.support import kernel_cases as cases
from tests.support import packed_cases
from tests.support.kernel_cases import FLOAT, INT8, INT16, UINT8, apply, chain, conv, dense

pytestmark = [pytest.mark.usefixtures("driver"), pytest.mark.slow]

N = symbol("n")  # the samples feed 5, 1 and 18
TILES = sorted({SMALLEST_TILE, *(tile for family in FAMILIES.values() for tile in family.tiles)})
STAGED, DIRECT = Tile(2, 2, 2, 4, 2, 2), Tile(2, 1, 2, 4, 2, 0)
SMALL = replace(DESKTOP, threads=32, sharers=32)
"""A GPU's kernels with so few threads that small tensors take several turns of their loops."""


@pytest.fixture
def check(monkeypatch):
    def run(*layers, family=SMALL, tile=None):
        """Each layer is an element, a shape and a function. They make one program together."""
        monkeypatch.setitem(FAMILIES, "desktop", replace(family, tiles=(tile or STAGED,)))
        rig = Rig("opencl", options={"backend_options": {"opencl": {"family": "desktop"}}})
        is_dynamic = any(N in shape for _, shape, _ in layers)
        d = Draft(rig.runtime.evaluate, "opencl", "symbolic" if is_dynamic else "varied")
        sample = d.finish([f(d, d.input(d.type(element, shape))) for element, shape, f in layers])
        feeds = sample.feeds if is_dynamic else sample.feeds[:1]
        assert rig.check(replace(sample, feeds=feeds), cache=False) is None

    return run


@pytest.mark.parametrize("tile", TILES, ids=lambda tile: "-".join(map(str, tile)))
def test_a_product_just_past_its_tile(check, tile):
    """Twice: past the tile's height and its first stage, and past its width."""
    depth = 4 * max(tile.stage, tile.slices) + 4
    tall = FLOAT, (tile.height + 1, depth), dense(tile.width - 1)
    wide = FLOAT, (max(tile.height - 1, 1), 3), dense(tile.width + 4)
    check(tall, wide, family=DESKTOP, tile=tile)


def square(d, x):
    op = ops.MatMul(quant=d.result_quant(x, reach=30))
    return d.b.add(op, x, compose.transpose(d.b, x, (0, 2, 1)))


def by_columns(d, x):
    return d.b.add(ops.MatMul(), compose.transpose(d.b, x, (0, 2, 1)), x)


def computed_filter(d, x):
    w = d.input(d.type(FLOAT, (4, 2, 2, 4)))
    return d.b.add(ops.Conv2D(groups=2), x, w, d.input(d.type(FLOAT, (4,))))


def from_planes(d, x):
    return compose.transpose(d.b, x, (0, 2, 3, 1))


def off_by_one(d, x):
    return compose.narrow(d.b, x, x.rank - 1, 1, x.shape[-1] - 4)


@pytest.mark.parametrize("tile", [STAGED, DIRECT], ids=["staged", "direct"])
def test_operands(check, tile):
    check(
        (FLOAT, (2, 4, 3, 4), conv(9, (3, 2), stride=2)),
        (INT8, (1, 3, 4, 3), conv(4, (2, 3), dilation=2)),
        (UINT8, (1, 2, 3, 8), conv(6, (1, 3), groups=2, spread=90)),
        (FLOAT, (1, 3, 3, 4), chain(from_planes, conv(5, (3, 3)))),
        (FLOAT, (1, 3, 3, 8), cases.residual(conv(8))),
        (FLOAT, (1, 3, 2, 8), computed_filter),
        (FLOAT, (3, 12), chain(off_by_one, dense(4))),
        (INT16, (3, 9), dense(5)),
        (INT8, (2, 5, 7), square),
        (FLOAT, (2, 9, 5), by_columns),
        tile=tile,
    )


def test_each_number_of_rows_has_one_kernel(check, monkeypatch):
    def by_rows(tuner, c, kernel, rows):
        return DIRECT if rows == 1 else STAGED if rows < 8 else SMALLEST_TILE

    monkeypatch.setattr("nnweave_opencl.lowering.tuning.Tuner.choose", by_rows)
    check((FLOAT, (N, 8), dense(4)), family=replace(SMALL, row_limits=(1, 5)))


@pytest.mark.parametrize("tile", [STAGED, DIRECT], ids=["staged", "direct"])
@pytest.mark.parametrize("form", ["Q4_0", "Q5_1", "Q6_K", "uint4 by 16 with zeros", "float16"])
def test_packed_weights(check, form, tile):
    def product(d, x):
        weights = packed_cases.FORMS[form](d.numbers, 3 if "K" in form else 33, x.shape[-1])
        return packed_cases.product(d.b, x, weights, rounds=False)

    depth = {"Q4_0": 96, "Q5_1": 32, "Q6_K": 512}.get(form, 37)
    check((FLOAT, (2, depth), product), (FLOAT, (2, 9), cases.packed_rows), tile=tile)


def test_windows(check):
    wide = ops.AveragePool2D((1, 9), dilations=(1, 2), pads=((0, 0), (9, 8)))
    check(
        (FLOAT, (1, 3, 4, 12), cases.depthwise(3)),
        (UINT8, (2, 3, 3, 3), cases.depthwise(3, stride=2)),
        (FLOAT, (1, 2, 11, 4), conv(4, (2, 9), groups=4)),
        (INT8, (1, 5, 4, 4), cases.MAX_POOL),
        (FLOAT, (1, 4, 3, 3), chain(from_planes, cases.MAX_POOL)),
        (FLOAT, (1, 2, 7, 1), apply(wide)),
    )


@pytest.mark.parametrize("size", [3, 31, 33, 132])
def test_folds(check, size):
    check(
        (FLOAT, (2, size), apply(ops.Softmax(1))),
        (FLOAT, (size, 3), apply(ops.Softmax(0))),
        (FLOAT, (1, size, 1, 2), cases.instance_norm),
        (FLOAT, (3, size), apply(ops.Normalize(1e-5))),
        (INT8, (3, size), apply(ops.ReduceMax((1,)))),
        (FLOAT, (size, 9), apply(ops.ReduceMean((0,)))),
        (FLOAT, (2, size), apply(ops.ArgMin(1, last=True))),
    )


def test_work_groups_share_a_long_fold(check, monkeypatch):
    monkeypatch.setattr("nnweave_opencl.lowering.reductions.LONG_SHARE", 2)
    monkeypatch.setattr("nnweave_opencl.kernels.reduce.RUN", 1)
    monkeypatch.setattr("pyopencl.Device.max_compute_units", 4)
    check(
        (FLOAT, (1, 259), apply(ops.ReduceSum((1,)))),
        (FLOAT, (N, 13, 2), apply(ops.ReduceMax((0, 1)))),
        (
            INT8,
            (1, 7, 5, 7),
            lambda d, x: d.b.add(ops.ReduceSum((1, 2), quant=d.quant(x.dtype, 40)), x),
        ),
    )


def attention(width, keys, halves=False, masked=False, **attributes):
    def build(d, query):
        batch, heads, queries, _ = query.shape
        dtype = float16 if halves else float32
        key = d.input(TensorType(dtype, (batch, 2, keys, query.shape[3])))
        value = d.input(TensorType(dtype, (batch, 2, keys, width)))
        op, extras = Attention(0.3, **attributes), []
        if op.has_window:
            places = np.linspace(0, 40 if isinstance(keys, int) else 3, queries)
            extras.append(d.b.constant(places.reshape(1, 1, -1, 1), int64))
        if op.has_sinks:
            extras.append(d.input(TensorType(float32, (1, heads, 1, 1))))
        if masked:
            extras.append(d.input(TensorType(bool_, (1, 1, queries, keys))))
        return d.b.add(op, query, key, value, *extras)

    return build


def test_attention(check):
    check(
        (FLOAT, (1, 2, 5, 4), attention(12, 33, masked=True, zero_if_masked=True)),
        (FLOAT, (1, 6, 1, 3), attention(35, 7, softcap=2.0)),
        (FLOAT, (1, 2, 3, 4), attention(4, 65, halves=True, before=34, after=0, has_sinks=True)),
        (FLOAT, (1, 17, 4), cases.attention),
    )


def test_dynamic_sizes(check):
    check(
        (FLOAT, (1, 2, 2, 4), attention(4, N, after=0)),
        (FLOAT, (1, 2, N, 4), chain(conv(4, (1, 3), stride=2), cases.depthwise(3))),
        (FLOAT, (2, N), chain(cases.repeated(1, 3), apply(ops.Softmax(1)))),
        (FLOAT, (N, 3), apply(ops.ReduceSum((0,)))),
        (FLOAT, (1, N, 2), by_columns),
        (FLOAT, (1, 1, N, 4), apply(ops.Resize2D((2, 5), "linear"))),
    )


def test_maps_and_serial_kernels(check):
    check(
        (FLOAT, (3, 12), chain(off_by_one, apply(ops.Gelu()))),
        (INT8, (33, 4), apply(ops.Sigmoid(quant=cases.Quantization.of(1 / 256, -128)))),
        (FLOAT, (2, 3, 4, 5), from_planes),
        (FLOAT, (2, 16), lambda d, x: compose.cut(d.b, x, {1: (1, 8, 2)})),
        (INT8, (5, 4), cases.indexed(ops.Gather)),
        (FLOAT, (4, 3, 5), cases.indexed(ops.ScatterND)),
        (INT8, (5, 7), cases.indexed(ops.ScatterElements)),
        (FLOAT, (5, 33), apply(ops.CumSum(0, reverse=True))),
        (FLOAT, (19, 2), cases.greatest),
    )


def test_loops_and_branches(check):
    check((FLOAT, (3, 2, 11), cases.recurrent), (FLOAT, (2, 33), cases.branching))
