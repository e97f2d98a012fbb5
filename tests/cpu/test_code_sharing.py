"""Sizes that are parameters, so that layers share code. `test_kernels.py` checks the results."""

import nnweave
from nnweave import compose
from nnweave.ir import Builder, TensorType, float32
from nnweave_cpu.lowering.compiler import compile_graph
from nnweave_cpu.platform.processor import host_target


def kernels_for_border(shape):
    evaluate = nnweave.Runtime().evaluate
    b = Builder(evaluate)
    padded = compose.pad(b, b.input(TensorType(float32, shape)), ((1, 1), (0, 0)))
    program, kernels = compile_graph(b.finish([padded]), host_target(), evaluate)
    return set(kernels), [step.parameters for step in program.steps]


def test_copies_and_fills_of_other_sizes_have_the_same_code():
    (small, small_sizes), (large, large_sizes) = map(kernels_for_border, [(5, 300), (9, 1001)])
    assert small == large
    assert any(300 in sizes for sizes in small_sizes)
    assert any(1001 in sizes for sizes in large_sizes)
