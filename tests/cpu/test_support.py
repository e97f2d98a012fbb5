"""The borders of what the cpu backend accepts."""

import numpy as np
import pytest

import nnweave
from nnweave import compose, ops
from nnweave.compiler.lowering import LayerSupport
from nnweave.graph_model import GraphModel
from nnweave.ir import Builder, TensorType, operator, symbol
from nnweave.ir.types import float16, float32
from nnweave.testing import Rig
from nnweave.testing.draft import Draft
from nnweave_builtin.kernels import evaluate
from nnweave_cpu.lowering.operators import OPERATORS
from nnweave_cpu.platform.processor import host_target
from tests.support.kernel_cases import FLOAT, Case, M, N, weighted


@operator
class ReduceMedian(ops.Reduce):
    def infer(self, x):
        return x.with_shape(self.shape(x))


def test_a_new_member_of_a_known_family_is_declined():
    b = Builder(evaluate)
    y = b.add(ReduceMedian((0,)), b.input(TensorType(float32, (3,))))
    assert "no kernel for ReduceMedian" in LayerSupport(OPERATORS).check(y.producer).reason


@pytest.mark.parametrize(("step", "is_declined"), [(36, False), (2**16, True), (2**30, True)])
def test_a_vast_padding_is_not_written_out(step, is_declined):
    def build(d, x):
        geometry = {"strides": (step,) * 2, "dilations": (step,) * 2, "pads": ((step, step),) * 2}
        return weighted(d, ops.Conv2D, x, (4, 2, 2, 4), **geometry)

    refusal = Rig("cpu").check(Case("far", "", FLOAT, (1, 3, 3, 4), build).sample(evaluate))
    assert ("padding" in (refusal or "")) == is_declined


@pytest.mark.parametrize("columns", [0, 1000])
def test_a_broadcast_of_free_sizes_counts_against_the_limit(columns):
    """It takes no memory, so a tiny input could otherwise ask for one endless kernel."""
    b = Builder(evaluate)
    x = b.input(TensorType(float32, (N, M)))
    total = b.add(ops.ReduceSum((0, 1, 2)), b.add(ops.Broadcast((N, N, M)), x))
    model, limits = GraphModel(b.finish([total])), {"tensor_bytes": 3_000_000}
    session = nnweave.load(model, backends=["cpu"], strict=True, limits=limits)
    (found,) = session.run(np.ones((3, 2), float32)).values()
    assert found.item() == 18
    with pytest.raises(nnweave.errors.LimitError, match=r"Broadcast.*tensor_bytes"):
        session.run(np.ones((100 if columns else 1000, columns), float32))


@pytest.mark.skipif(not host_target().converts_halves, reason="needs F16C or Arm")
def test_every_float16_is_widened_and_rounded_as_numpy_does():
    b = Builder(evaluate)
    wide = b.add(ops.Cast(float32), b.input(TensorType(float16, (symbol("n"),))))
    rounded = b.add(ops.Cast(float16), compose.apply(b, ops.Mul(), wide, 1.5))
    session = nnweave.load(GraphModel(b.finish([wide, rounded])), backends=["cpu"], strict=True)
    halves = np.arange(2**16 - 1, dtype=np.uint16).view(float16)
    with np.errstate(all="ignore"):
        expected = [halves.astype(float32), (halves.astype(float32) * 1.5).astype(float16)]
    np.testing.assert_equal(list(session.run(halves).values()), expected)


@pytest.mark.skipif(not host_target().converts_halves, reason="needs F16C or Arm")
@pytest.mark.parametrize("dtype", ["bool", "uint8", "int32", "int64", "float32"])
@pytest.mark.parametrize("shape", [(3, 5), (67, 45), (N, M)], ids=str)
def test_halves_are_cast_and_moved(dtype, shape):
    def build(d, x):
        moved = compose.transpose(d.b, d.b.add(ops.Cast(float16), x), (1, 0))
        flipped = compose.flip(d.b, moved, [1])
        joined = compose.pad(d.b, compose.concat(d.b, [moved, flipped], 0), [(1, 2)] * 2, value=1.5)
        return [moved, flipped, joined, d.b.add(ops.Cast(x.dtype), moved)]

    d = Draft(evaluate, "halves", "symbolic" if N in shape else "extreme")
    x = d.input(TensorType(np.dtype(dtype), shape), special=True)
    assert Rig("cpu").check(d.finish(build(d, x))) is None
