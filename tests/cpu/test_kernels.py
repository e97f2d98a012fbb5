"""Every kernel, on every instruction set, is right and touches nothing outside its buffers.

An instruction set that this machine lacks is imitated: the same lanes, tiles and packing, with
portable code in place of its special instructions.
"""

import inspect
import re
from dataclasses import replace

import numpy as np
import pytest

from nnweave import ops
from nnweave.testing import RECIPES, assert_same, interpret, operator_samples, tolerance_of
from nnweave_builtin.kernels import evaluate
from nnweave_cpu.compilation import padded_selection
from nnweave_cpu.isa import ISAS, Target, host_target
from nnweave_cpu.kernels.kernel import Kernel
from nnweave_cpu.lowering.compiler import compile_graph
from nnweave_cpu.runtime.codegen import assembly
from nnweave_cpu.support import LayerSupport
from tests.support.fences import FencedProgram
from tests.support.kernel_cases import CASES, FLOAT, INT8, UINT8, Case, N, dense, sizes_of

HOST_ISAS = [isa for isa in ISAS.values() if isa.architecture in (None, host_target().architecture)]


def target_for(name):
    return host_target(name) if host_target().supports(ISAS[name]) else host_target(None, name)


def check(sample, target):
    program = FencedProgram(sample.graph, target)
    for feed in sample.feeds:
        expected, sizes = interpret(sample.graph, feed, evaluate), sizes_of(sample.graph, feed)
        for at_end in (False, True):
            assert_same(program.run(sizes, feed, at_end), expected, tolerance_of(sample.graph))
    return program


def check_selection(sample, target):
    (node,) = sample.graph.nodes
    program = FencedProgram(padded_selection(node, evaluate), target)
    for feed in sample.feeds:
        (expected,), sizes = interpret(sample.graph, feed, evaluate), sizes_of(sample.graph, feed)
        given = dict(zip(sample.graph.inputs, feed, strict=True))
        for at_end in (False, True):
            rows, count = program.run(sizes, [given.get(x, x.data) for x in node.inputs], at_end)
            np.testing.assert_array_equal(rows[:count], expected)


def distinct_runs():
    """Each case on each instruction set of this architecture that gives it other code."""
    for case in CASES:
        multiplies_integers = case.element.quantized and case.kernel in (
            "gemm",
            "winograd|gemm",
            ">",
        )
        shapes = {
            (isa.lanes, isa.dots if multiplies_integers else ()): isa.name for isa in HOST_ISAS
        }
        for name in shapes.values():
            yield pytest.param(case, name, id=f"{case.name}-{name}")


@pytest.mark.parametrize(("case", "isa"), list(distinct_runs()))
def test_kernel(case, isa):
    names = check(case.sample(evaluate), target_for(isa)).names
    assert any(re.search(case.kernel, name) for name in names), names


def check_operator(kind, elements, target):
    samples = [s for element in elements for s in operator_samples(kind, element, evaluate)]
    accepted = [s for s in samples if not any(map(LayerSupport().check, s.graph.nodes))]
    for sample in accepted:
        (check_selection if issubclass(kind, ops.Selection) else check)(sample, target)
    return len(accepted)


@pytest.mark.parametrize("kind", [ops.NonZero, ops.NonMaxSuppression], ids=lambda k: k.__name__)
@pytest.mark.parametrize("isa", {isa.lanes: isa.name for isa in HOST_ISAS}.values())
def test_selection(kind, isa):
    assert check_operator(kind, RECIPES[kind].elements, target_for(isa))


@pytest.mark.slow
@pytest.mark.parametrize("isa", [isa.name for isa in HOST_ISAS])
def test_every_operator_in_every_type(isa):
    assert sum(check_operator(k, RECIPES[k].elements, target_for(isa)) for k in RECIPES) > 1000


def test_the_cases_reach_every_kernel():
    def concrete(kind):
        below = {leaf for subclass in kind.__subclasses__() for leaf in concrete(subclass)}
        return below if inspect.isabstract(kind) else {kind, *below}

    target = host_target(None, "avx2")
    programs = [compile_graph(case.sample(evaluate).graph, target, evaluate) for case in CASES]
    reached = {type(signature.kernel) for _, kernels in programs for signature in kernels.values()}
    missed = {kind.__name__ for kind in concrete(Kernel) - reached}
    assert missed == {"NonZero", "NonMaxSuppression"}, "these two have a test of their own"


@pytest.mark.parametrize("element", [FLOAT, INT8, UINT8], ids=str)
def test_sizes_around_a_tile(element):
    """One kernel with free rows, for each count of columns around a vector and a panel."""
    target = host_target()
    for vectors, offset in ((1, -1), (1, 0), (1, 1), (2, -1), (2, 1), (3, 0), (5, 1)):
        build = dense(vectors * target.isa.lanes + offset)
        check(Case("columns", "gemm", element, (N, 5), build).sample(evaluate), target)


@pytest.mark.parametrize(
    "isa", [isa for isa in ISAS.values() if isa.architecture == "x86_64"], ids=lambda isa: isa.name
)
@pytest.mark.parametrize("element", [FLOAT, INT8], ids=str)
def test_the_inner_loop_uses_the_instruction_set_and_never_spills(isa, element):
    target = Target("x86_64-unknown-linux-gnu", "generic", isa.features, isa)
    sample = Case("large", "gemm", element, (96, 256), dense(192, spread=9)).sample(evaluate)
    _, kernels = compile_graph(sample.graph, target, evaluate)
    (gemm,) = (kernel for symbol, kernel in kernels.items() if symbol.startswith("gemm"))
    blocks = re.split(r"^\.LBB\w+:|^\s+j\w+\s", assembly(target, gemm.write(target)), flags=re.M)
    bytewise = "vpdpbusd" if "vnni" in isa.name else "vpmaddubsw"
    instruction = "vfmadd" if element is FLOAT else bytewise
    loop = max(blocks, key=lambda block: block.count(instruction))
    assert loop.count(instruction) >= 8
    assert ("%zmm" if isa.lanes == 16 else "%ymm") in loop
    assert not re.search(r"mm\d+, -?\d*\(%r[sb]p\)", loop), loop


def test_each_way_through_nested_branches():
    (case,) = (case for case in CASES if case.name == "branches")
    sample = case.sample(evaluate)
    feeds = [[sample.feeds[0][0].copy()] for _ in range(3)]
    for (x,), first in zip(feeds, (1, -0.1, -0.5), strict=True):
        x[0, 0] = first  # sin(9 * first) decides the inner branch
    check(replace(sample, feeds=feeds), host_target())
