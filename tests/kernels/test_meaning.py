"""The reference kernels at the edges that the operators' docstrings settle, worked out by hand."""

from math import inf, nan

import numpy as np
import pytest

from nnweave import composites, ops
from nnweave.errors import ExecutionError
from nnweave.ir import Operator, Quantization, fresh_symbol
from nnweave.ir.types import int8
from nnweave.testing import RECIPES
from nnweave_builtin.kernels import evaluate, has_kernel, random_generator
from tests.support.rewriting import Sketch

pytestmark = pytest.mark.filterwarnings("error")
f32, i32, i8 = np.float32, np.int32, np.int8
LEAST, MOST = -(2**31), 2**31 - 1


def row(*pixels):
    return f32(pixels).reshape(1, 1, -1, 1)


def cast(name):
    return ops.Cast(np.dtype(name))


def run(op, *operands):
    s = Sketch()
    inputs = [s.given(*x) if isinstance(x, tuple) else s.given(x) for x in operands]
    return s.run(*s.add_all(op, *inputs))[-1]


def q(values, scale, zero_point=0):
    return i8(values), Quantization.of(scale, zero_point)


ONE = Quantization.of(1, 0)
WIDE_PADS = ((0, 0), (1, 1))
CASES = [
    (ops.Div(), [i32([7, -7, 7, LEAST]), i32([2, 2, 0, -1])], [3, -3, 0, LEAST]),
    (ops.FloorDiv(), [i32([7, -7, 7, LEAST]), i32([2, 2, 0, -1])], [3, -4, 0, LEAST]),
    (ops.FloorMod(), [i32([-7, 7, 7, LEAST]), i32([2, -2, 0, -1])], [1, -1, 0, 0]),
    (ops.Rem(), [i32([-7, 7, 7, LEAST]), i32([2, -2, 0, -1])], [-1, 1, 0, 0]),
    (ops.Pow(), [i32([2, -1, 1, 0, 2]), i32([-1, -3, -2, -1, 32])], [0, -1, 1, 0, 0]),
    (ops.ShiftLeft(), [i32([1, 1, 1]), i32([31, 32, -1])], [LEAST, 0, 0]),
    (ops.ShiftRight(), [i32([-8, -8, 8]), i32([1, 40, -1])], [-4, -1, 0]),
    (cast("int32"), [f32([-1.9, nan, inf, -1e20])], [-1, 0, MOST, LEAST]),
    (cast("int64"), [f32([inf, -inf, 2.0**63])], [2**63 - 1, -(2**63), 2**63 - 1]),
    (cast("uint8"), [f32([-1, 257.5, 1e20])], [255, 1, 255]),
    (cast("bool"), [f32([0, -0.0, nan])], [False, False, True]),
    (ops.Clip(0), [f32([nan, -1, inf])], [nan, 0, inf]),
    (ops.Sigmoid(), [f32([-inf, -200, inf, nan])], [0, 0, 1, nan]),
    (ops.Round(), [f32([0.5, 1.5, -2.5])], [0, 2, -2]),
    (ops.Softmax(0), [f32([-inf, 1e30, 1e30])], [0, 0.5, 0.5]),
    (ops.ReduceMax((0,)), [f32([])], [-inf]),
    (ops.ReduceMin((1,), skip_nan=True), [f32([[nan, 2], [nan, nan]])], [2, inf]),
    (ops.ReduceMean((0,)), [f32([])], [nan]),
    (ops.ArgMax(0, last=True), [f32([3, 1, 3, 2])], [2]),
    (ops.ArgMin(0), [f32([3, nan, -inf])], [1]),
    (ops.TopK(0, 4), [f32([1, 5, nan, 5, 0])], [2, 1, 3, 0]),
    (ops.CumSum(0, exclusive=True, reverse=True), [i32([1, 2, 3])], [5, 3, 0]),
    (ops.ScatterND(), [i32([0, 0]), i32([[-1], [1]]), i32([5, 7])], [0, 7]),
    (ops.ScatterElements(0, "add"), [i32([1, 1]), i32([1, 1]), i32([5, 7])], [1, 13]),
    (ops.MaxPool2D((1, 2), pads=WIDE_PADS), [row(-2, nan, -1)], [-2, nan, nan, -1]),
    (ops.AveragePool2D((1, 2), pads=WIDE_PADS), [row(2, 4)], [2, 3, 4]),
    (ops.AveragePool2D((1, 2), ((0, 0), (1, 0)), pads=WIDE_PADS), [row(2, 4)], [1, 3, 4]),
    (ops.Resize2D((1, 2)), [row(0, 1, 2, 3)], [0, 2]),
    (ops.Resize2D((1, 2), rounding="round_prefer_ceil"), [row(0, 1, 2, 3)], [1, 3]),
    (ops.Resize2D((1, 4), "linear"), [row(0, 4)], [0, 1, 3, 4]),
    (ops.Resize2D((1, 3), "linear", "align_corners"), [row(0, 4)], [0, 2, 4]),
    (ops.Quantize(int8, Quantization.of(2, 1)), [f32([1, 3, nan, inf])], [1, 3, -128, 127]),
    (ops.Quantize(int8, Quantization.of(2, 0)), [q([2, 4, 6], 1, 1)], [0, 2, 2]),
    (ops.Add(quant=ONE), [q([1, 1, 127], 0.5), q([0, 1, 127], 1)], [0, 2, 127]),
    (ops.Mul(quant=ONE), [q([3, 5], 0.5, 0), q([2, 2], 1, 1)], [2, 2]),
    (ops.ReduceMean((0,), ONE), [q([2, 5], 1, 1)], [2]),
    (ops.Log(quant=ONE), [q([-1, 0, 20], 1)], [-128, -128, 3]),
    (ops.Softmax(0, quant=Quantization.of(1 / 256, -128)), [q([9, 9, -128], 1)], [0, 0, -128]),
    (ops.FullyConnected(), [q([127, 127], 1, -128), q([[-128, 1]], 1, 127), i32([5])], [-97150]),
]


@pytest.mark.parametrize(("op", "operands", "expected"), CASES, ids=[op.kind for op, *_ in CASES])
def test_edge(op, operands, expected):
    np.testing.assert_array_equal(run(op, *operands).ravel(), expected)


def test_integer_sums_are_exact_past_float32():
    x = np.full(70_001, 32767, np.int16), ONE
    w = np.full((1, 70_001), -32767, np.int16), ONE
    assert run(ops.FullyConnected(), x, w, np.int64([1])) == 1 - 70_001 * 32767**2


def test_boxes_are_chosen_by_score_and_overlap():
    boxes = f32([[[0, 0, 1, 1], [1, 1, 0, 0.1], [2, 2, 3, 3], [5, 5, 6, 6]]])
    limits = np.int64(9), f32(0.5), f32(0.25)
    chosen = run(
        ops.NonMaxSuppression(fresh_symbol()), boxes, f32([[[0.5, 0.9, 0.5, 0.25]]]), *limits
    )
    assert chosen[:, 2].tolist() == [1, 2]


@pytest.mark.parametrize("index", [3, -4, 2**63 - 1])
def test_a_bad_index_is_named(index):
    with pytest.raises(
        ExecutionError, match=rf"index {index} is out of range for axis 1 of \[2, 3"
    ):
        run(ops.GatherND(), np.zeros((2, 3)), np.int64([0, index]))


def test_a_seeded_series_goes_on_and_repeats():
    node = Sketch().add(ops.Random((50,), "normal", seed=-3)).producer
    first, second = (
        [evaluate(node, [], generator=generator)[0].tolist() for _ in range(2)]
        for generator in (random_generator(node.op), random_generator(node.op))
    )
    assert first == second
    assert first[0] != first[1]


def test_a_huge_window_costs_only_the_taps_that_meet_the_image():
    s, far = Sketch(), 2**30
    op = ops.MaxPool2D((1, far + 1), strides=(1, far), pads=((0, 0), (far, far)))
    assert s.run(s(op, s.given([[[[7.0]]]])))[0].ravel().tolist() == [7, 7]


def test_every_operator_has_a_kernel_and_a_conformance_recipe():
    names = vars(ops) | vars(composites)
    kinds = {x for x in names.values() if isinstance(x, type) and issubclass(x, Operator)}
    concrete = {kind for kind in kinds if kinds.isdisjoint(kind.__subclasses__())}
    without_kernel = {kind for kind in concrete if not has_kernel(object.__new__(kind))}
    assert without_kernel == {ops.If, ops.While, ops.Scan, ops.Custom, ops.ReadDims}
    assert concrete - RECIPES.keys() == {ops.Custom, ops.Overwrite, ops.ReadDims}
