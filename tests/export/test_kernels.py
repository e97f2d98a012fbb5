"""Kernels linked into exported objects: right under qemu or Node, and with no need of libc."""

import re

import pytest

from nnweave import ops
from nnweave.compiler.lowering import LayerSupport
from nnweave.memory import interval_colouring
from nnweave.testing import (
    RECIPES,
    assert_same,
    interpret,
    operator_samples,
    random_graph,
    tolerance_of,
)
from nnweave_builtin.kernels import evaluate
from nnweave_cpu.export.entry import ObjectWriter
from nnweave_cpu.lowering.compiler import compile_graph
from nnweave_cpu.lowering.operators import OPERATORS
from tests.support.kernel_cases import CASES, sizes_of
from tests.support.toolchains import ARM64, PORTABLE, X86, Job, Machine, call

MACHINES = [ARM64[0], *PORTABLE, X86[0]]
ALLOWED = re.compile(r"mem(cpy|move|set)")
DIVISIONS_AND_CONVERSIONS = re.compile(r"__aeabi_(u?[il]div(mod)?|u?l2[fd]|[fd]2u?lz)")
"""32-bit Arm has no instructions for these. They come with the C compiler, not with libc."""


def check(samples, machine: Machine, folder, lower=compile_graph):
    """Kernels over dynamic dimensions stay so, as they would be in a session on that machine."""
    jobs, expected = [], []
    for n, sample in enumerate(samples):
        feed = sample.feeds[0]
        expected.append(interpret(sample.graph, feed, evaluate))
        program, kernels = lower(sample.graph.copy(), machine.target, evaluate)
        schedule = program.schedule(sizes_of(sample.graph, feed), interval_colouring)
        name = re.sub(r"\W+", "_", f"s{n} {sample.name}")
        writer = ObjectWriter(name, machine.target, schedule, kernels, ())
        jobs.append(Job(name, writer.write()[0], writer.arena.size, False, [feed], expected[-1]))
    wrong = []
    for sample, (found,), wanted in zip(samples, machine.run(jobs, folder), expected, strict=True):
        try:
            assert_same(found, wanted, tolerance_of(sample.graph))
        except AssertionError as error:
            wrong.append(f"{sample}{error}")
    assert not wrong, "\n\n".join(wrong)
    if machine.target.architecture != "wasm32":  # whose module is given no imports
        listed = call("nm", "--undefined-only", "--format=just-symbols", *folder.glob("*.o"))
        needed = {name for name in listed.decode().split() if not ALLOWED.fullmatch(name)}
        if machine.target.architecture == "armv7":
            needed = {name for name in needed if not DIVISIONS_AND_CONVERSIONS.fullmatch(name)}
        if machine.target.is_microcontroller:  # whose driver has only libgcc for the helpers
            needed = {name for name in needed if not re.fullmatch(r"__\w+|sqrtf?", name)}
        assert not needed


@pytest.mark.slow
@pytest.mark.parametrize("machine", MACHINES, ids=str)
def test_edges(machine, tmp_path):
    check([case.sample(evaluate) for case in CASES], machine, tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize("machine", MACHINES, ids=str)
def test_every_operator(machine, tmp_path):
    check(every_operator(), machine, tmp_path)


def every_operator():
    """One flavour of each operator and type, in rotation, and all flavours of the products."""
    pairs = [(kind, element) for kind, recipe in RECIPES.items() for element in recipe.elements]
    samples = []
    for turn, (kind, element) in enumerate(pairs):
        flavours = list(operator_samples(kind, element, evaluate))
        one = flavours[1 + turn % (len(flavours) - 1)]
        samples += flavours if issubclass(kind, ops.Linear) else [one]
    return list(filter(is_exportable, samples))


def test_loops_branches_and_pipelines_on_arm(tmp_path):
    cases = [
        case for case in CASES if case.name in ("loop", "open loop", "branches", "free bottleneck")
    ]
    check([case.sample(evaluate) for case in cases], ARM64[0], tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize("machine", [*ARM64, *PORTABLE], ids=str)
def test_random_networks(machine, tmp_path):
    samples = [
        random_graph(seed, dtype, evaluate, symbolic=seed % 3 == 0)
        for seed in range(6)
        for dtype in ("float32", "int8", "uint8")
    ]
    check(list(filter(is_exportable, samples)), machine, tmp_path)


def is_exportable(sample):
    return not any(
        node.op.binds or LayerSupport(OPERATORS).check(node) for node in sample.graph.nodes
    )
