"""The inner loops of Arm matrix products, as instructions."""

import re

import pytest

from nnweave_builtin.kernels import evaluate
from nnweave_cpu.export.targets import find_target
from nnweave_cpu.kernels.writer import write_kernel
from nnweave_cpu.lowering.compiler import compile_graph
from nnweave_cpu.runtime.codegen import assembly
from tests.support.kernel_cases import FLOAT, INT8, Case, dense


@pytest.mark.parametrize(("rows", "columns"), [(125, 64), (96, 192), (49, 24)])
@pytest.mark.parametrize(
    ("cpu", "element", "multiply"),
    [
        ("neon", FLOAT, r"fmla\t.*\]"),
        ("neon", INT8, r"smlal2?\t.*\]"),
        ("neon-dot", INT8, r"sdot\t.*\]"),
        ("neon-i8mm", INT8, r"smmla\t"),
    ],
)
def test_tiles_fill_the_registers_and_never_spill(cpu, element, multiply, rows, columns):
    target = find_target("aarch64", cpu)
    sample = Case("large", "gemm", element, (rows, 64), dense(columns, spread=9)).sample(evaluate)
    _, kernels = compile_graph(sample.graph, target, evaluate)
    (gemm,) = (kernel for symbol, kernel in kernels.items() if symbol.startswith("gemm"))
    blocks = re.split(
        r"^\.LBB\w+:|^\tb\.\w+\t", assembly(target, write_kernel(gemm, target)), flags=re.M
    )
    loop = max(blocks, key=lambda block: len(re.findall(multiply, block)))
    assert len({line.split()[1] for line in loop.splitlines() if re.search(multiply, line)}) >= 14
    assert not re.search(r"\tdup\t|[qd]\d+, \[sp", loop), loop
