"""The compiler library serves a backend that shares no code with cpu, and has no LLVM."""

import subprocess
import sys

import numpy as np
import pytest

from nnweave import compose, ops
from nnweave.compiler.dsl import Function
from nnweave.compiler.lowering import LayerSupport
from nnweave.ir import Bindings, Builder, TensorType
from nnweave.testing import RECIPES, assert_same, interpret, operator_samples, tolerance_of
from nnweave_builtin.kernels import evaluate
from tests.support.corpus import REPOSITORY
from tests.support.kernel_cases import sizes_of
from tests.support.python_backend import OPERATORS, PythonEmitter, compile_graph, run

SUPPORT = LayerSupport(OPERATORS)
FAMILIES = [kind for kind in OPERATORS if kind in RECIPES and kind is not ops.Scan]
FAMILIES = [ops.Elementwise, *(kind for kind in FAMILIES if not issubclass(kind, ops.Elementwise))]
WITHOUT_LLVM = """
import sys

sys.modules["llvmlite"] = sys.modules["nnweave_cpu"] = None

import numpy as np
from nnweave import ops
from nnweave.ir import Bindings, Builder, TensorType
from nnweave_builtin.kernels import evaluate
from tests.support.python_backend import compile_graph, run

x = np.linspace(-5, 5, 19, dtype="float32")
b = Builder(evaluate)
given = b.input(TensorType(x.dtype, x.shape))
graph = b.finish([b.add(ops.Mul(), b.add(ops.Tanh(), given), given)])
program, functions = compile_graph(graph, evaluate)
assert len(functions) == 1, "the two operators fuse"
(y,) = run(program, functions, Bindings(), [x])
np.testing.assert_allclose(y, np.tanh(x) * x, rtol=1e-6)  # 8 units in the last place, and a product
"""


def test_a_fused_kernel_runs_without_llvmlite():
    subprocess.run([sys.executable, "-c", WITHOUT_LLVM], cwd=REPOSITORY, check=True)


@pytest.mark.parametrize("family", FAMILIES, ids=lambda kind: kind.__name__)
def test_the_common_operators_need_only_an_expression_kernel(family):
    kinds = [kind for kind in RECIPES if issubclass(kind, family)]
    pairs = [(kind, element) for kind in kinds for element in RECIPES[kind].elements]
    samples = [sample for pair in pairs for sample in operator_samples(*pair, evaluate)]
    accepted = [s for s in samples if not any(map(SUPPORT.check, s.graph.nodes))]
    assert accepted
    for sample in accepted[::5]:
        compiled = compile_graph(sample.graph, evaluate)
        for feed in sample.feeds:
            found = run(*compiled, sizes_of(sample.graph, feed), feed)
            assert_same(found, interpret(sample.graph, feed, evaluate), tolerance_of(sample.graph))


def test_a_scan_repeats_its_launches():
    def add_row(b, carried, rows):
        total = b.add(ops.Add(), *carried, *rows)
        return [total], [total]

    x, b = np.arange(44).reshape(4, 11), Builder(evaluate)
    given = b.input(TensorType(x.dtype, x.shape))
    _, stacked = compose.scan(b, add_row, [b.constant(0 * x[0])], [given])
    (found,) = run(*compile_graph(b.finish(stacked), evaluate), Bindings(), [x])
    np.testing.assert_equal(found, x.cumsum(0))


def test_variables_carry_values_out_of_structured_blocks():
    k = Function(PythonEmitter())
    number, steps = k.variable(27), k.variable(0)
    with k.loop_while(lambda: number.value > 1):
        before = number.value
        number.value = before // 2
        with k.when((before % 2).equals(1)):
            number.value = 3 * before + 1
        steps.value += 1
    k.ret(steps.value)
    np.testing.assert_equal(k.emitter.function()(), [111])  # Collatz's sequence from 27
    with pytest.raises(AssertionError, match="out of scope"):
        k.ret(before)
