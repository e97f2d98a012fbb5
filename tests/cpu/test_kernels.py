"""Every kernel, on every instruction set, is right and touches nothing outside its buffers.

The instruction sets that this machine lacks run under qemu or Bochs.
"""

import inspect
import re
from dataclasses import replace
from functools import partial

import numpy as np
import pytest

from nnweave import Runtime, ops
from nnweave.compiler import launches
from nnweave.compiler.kernels import Kernel
from nnweave.compiler.lowering import LayerSupport
from nnweave.ir import Builder, TensorType
from nnweave.testing import RECIPES, assert_same, interpret, operator_samples, tolerance_of
from nnweave.testing.draft import Sample
from nnweave_builtin.kernels import evaluate
from nnweave_cpu.compilation import padded_selection
from nnweave_cpu.export.targets import find_target
from nnweave_cpu.isa import ISAS, Core, Target
from nnweave_cpu.kernels.writer import write_kernel
from nnweave_cpu.lowering.compiler import compile_graph
from nnweave_cpu.lowering.operators import OPERATORS
from nnweave_cpu.runtime.codegen import assembly
from tests.support.corpus import corpus_file, sample_inputs
from tests.support.crossed_cases import CROSSED_CASES, with_adders
from tests.support.exports import fixed_shapes
from tests.support.fast_cases import FAST_CASES
from tests.support.fences import run_fenced
from tests.support.kernel_cases import CASES, FLOAT, INT8, Case, conv, dense
from tests.support.kernel_sweeps import around_vectors, at_every_size, with_wild_indices
from tests.support.toolchains import ARM64, HOST, PORTABLE, X86, X86_BY_NAME

MACHINES = [*X86, *ARM64, *PORTABLE[:2]]
BASE_SETS = [HOST, X86_BY_NAME["x86-64"], X86_BY_NAME["x86-64-v4"], ARM64[0]]
INTEGER_EXTENSIONS = [X86_BY_NAME["avxvnni"], X86_BY_NAME["avx512vnni"], *ARM64[1:]]
SAMPLES_PER_PROCESS = 200
PUBLISHED = (
    "kws_dscnn_int8",
    "ic_resnet8_int8",
    "ic_resnet8_f32",
    "vww_mobilenetv1_f32",
    "mobilenetv2_uint8",
)


def is_selection(sample):
    return any(isinstance(node.op, ops.Selection) for node in sample.graph.nodes)


def as_compiled(sample):
    """A selection's kernel has room for every row, and also gives how many it used."""
    if not is_selection(sample):
        return sample
    (node,) = sample.graph.nodes
    given = [dict(zip(sample.graph.inputs, feed, strict=True)) for feed in sample.feeds]
    feeds = [[arrays.get(x, x.data) for x in node.inputs] for arrays in given]
    return Sample(sample.name, padded_selection(node, evaluate), feeds)


def faults(sample, results):
    for feed, placed in zip(sample.feeds, results, strict=True):
        expected = interpret(sample.graph, feed, evaluate)
        for found in placed:
            try:
                assert found is not None, "an index was refused"
                found = [found[0][: found[1]]] if is_selection(sample) else found
                assert_same(found, expected, tolerance_of(sample.graph))
            except AssertionError as error:
                yield f"{sample}{[x.shape for x in feed]}: {error}"
                break


def check(samples, machine, folder):
    if machine in INTEGER_EXTENSIONS:  # their other kernels are those of a base set
        samples = [
            s for s in samples if "bytes" in s.name or any(x.quant for x in s.graph.values())
        ]
    assert samples
    wrong = []
    for start in range(0, len(samples), SAMPLES_PER_PROCESS):
        batch = samples[start : start + SAMPLES_PER_PROCESS]
        results = run_fenced(list(map(as_compiled, batch)), machine, folder)
        wrong += (fault for pair in zip(batch, results, strict=True) for fault in faults(*pair))
    assert not wrong, "\n\n".join(wrong)


def samples_of(*kinds):
    pairs = [(kind, element) for kind in kinds for element in RECIPES[kind].elements]
    samples = [sample for pair in pairs for sample in operator_samples(*pair, evaluate)]
    return [s for s in samples if not any(map(LayerSupport(OPERATORS).check, s.graph.nodes))]


@pytest.mark.parametrize("machine", [*BASE_SETS, *INTEGER_EXTENSIONS], ids=str)
def test_edges(machine, tmp_path):
    selections = samples_of(ops.NonZero, ops.NonMaxSuppression)[::3]
    check([*(case.sample(evaluate) for case in CASES), *selections], machine, tmp_path)


def test_columns_around_a_tile(tmp_path):
    cases = [case for case in around_vectors(HOST.target.isa.lanes) if "dense" in case.name]
    check([case.sample(evaluate) for case in cases], HOST, tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize("machine", MACHINES, ids=str)
def test_sizes_around_the_tiles(machine, tmp_path):
    cases = [*CASES, *around_vectors(machine.target.isa.lanes)]
    check([at_every_size(case.sample(evaluate)) for case in cases], machine, tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize("machine", MACHINES, ids=str)
def test_every_operator_in_every_type(machine, tmp_path):
    check(samples_of(*RECIPES), machine, tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize("machine", X86[3:], ids=str)
def test_published_models_with_avx512_and_vnni(machine, tmp_path):
    """Other machines run these as exported code."""
    samples, runtime = [], Runtime()
    for name in (f"{stem}.tflite" for stem in PUBLISHED):
        graph = runtime.import_graph(corpus_file(name), shapes=fixed_shapes(name)).graph
        samples.append(Sample(name, graph, [sample_inputs(name)]))
    check(samples, machine, tmp_path)


@pytest.mark.parametrize(
    "machine",
    [HOST, PORTABLE[0], *(pytest.param(m, marks=pytest.mark.slow) for m in [*X86, *ARM64])],
    ids=str,
)
def test_an_index_out_of_range_is_refused_and_never_followed(machine, tmp_path):
    for valid, *wild in run_fenced(with_wild_indices(), machine, tmp_path):
        assert None not in valid
        assert wild and all(found is None for placed in wild for found in placed)


def test_a_read_outside_a_buffer_is_noticed(tmp_path):
    """The feed is one element short of what the kernel was compiled for."""
    b = Builder(evaluate)
    graph = b.finish([b.add(ops.Neg(), b.input(TensorType(FLOAT.dtype, (32,))))])
    for machine in HOST, ARM64[0], X86_BY_NAME["x86-64-v4"]:
        with pytest.raises(AssertionError, match="at end: map crashed"):
            run_fenced([Sample("short", graph, [[np.ones(31, "f")]])], machine, tmp_path)


def test_each_way_through_nested_branches(tmp_path):
    (case,) = (case for case in CASES if case.name == "branches")
    sample = case.sample(evaluate)
    feeds = [[sample.feeds[0][0].copy()] for _ in range(3)]
    for (x,), first in zip(feeds, (1, -0.1, -0.5), strict=True):
        x[0, 0] = first  # sin(9 * first) decides the inner branch
    check([replace(sample, feeds=feeds)], HOST, tmp_path)


@pytest.mark.parametrize("machine", [*BASE_SETS, *INTEGER_EXTENSIONS], ids=str)
def test_each_case_reaches_its_kernel(machine):
    """On a core whose cache is of the size that the cases were made for."""
    target = replace(machine.target, isa=replace(machine.target.isa, core=Core()))
    for case in CASES:
        program, _ = compile_graph(case.sample(evaluate).graph, target, evaluate)
        names = [launch.name for launch in launches(program.steps)]
        assert any(re.search(case.kernel, name) for name in names), (case.name, names)


def test_the_cases_reach_every_kernel():
    def concrete(kind):
        below = {leaf for subclass in kind.__subclasses__() for leaf in concrete(subclass)}
        return below if inspect.isabstract(kind) else {kind, *below}

    target = find_target("x86_64", "avx2")
    programs = [compile_graph(case.sample(evaluate).graph, target, evaluate) for case in CASES]
    fast = partial(compile_graph, target=target, evaluate=evaluate, precision="fast")
    programs += [fast(case.sample(evaluate).graph) for case in FAST_CASES]
    crossing = partial(compile_graph, target=with_adders(target), evaluate=evaluate)
    programs += [crossing(case.sample(evaluate).graph) for case in CROSSED_CASES]
    reached = {type(signature.kernel) for _, kernels in programs for signature in kernels.values()}
    shipped = {kind for kind in concrete(Kernel) if kind.__module__.startswith("nnweave")}
    shipped -= {kind for kind in shipped if ".compact." in kind.__module__}  # see test_compact.py
    missed = {kind.__name__ for kind in shipped - reached}
    assert missed == {"NonZero", "NonMaxSuppression"}, "these two have a test of their own"


@pytest.mark.parametrize(
    "isa", [isa for isa in ISAS.values() if isa.architecture == "x86_64"], ids=lambda isa: isa.name
)
@pytest.mark.parametrize("element", [FLOAT, INT8], ids=str)
def test_the_inner_loop_uses_the_instruction_set_and_never_spills(isa, element):
    target = Target("x86_64-unknown-linux-gnu", "generic", isa.features, isa)
    sample = Case("large", "gemm", element, (96, 256), dense(192, spread=9)).sample(evaluate)
    _, kernels = compile_graph(sample.graph, target, evaluate)
    (gemm,) = (kernel for symbol, kernel in kernels.items() if symbol.startswith("gemm"))
    blocks = re.split(
        r"^\.LBB\w+:|^\s+j\w+\s", assembly(target, write_kernel(gemm, target)), flags=re.M
    )
    bytewise = "vpdpbusd" if "vnni" in isa.name else "vpmaddubsw"
    instruction = "vfmadd" if element is FLOAT else bytewise
    loop = max(blocks, key=lambda block: block.count(instruction))
    assert loop.count(instruction) >= 8
    assert ("%zmm" if isa.lanes == 16 else "%ymm") in loop
    assert not re.search(r"mm\d+, -?\d*\(%r[sb]p\)", loop), loop


@pytest.mark.parametrize("machine", PORTABLE, ids=str)
def test_windows_of_every_width_are_lowered_with_few_registers(machine):
    for taps in range(1, 35):
        case = Case("wide", "", FLOAT, (1, 1, 40, 5), conv(5, (1, taps), groups=5))
        program, _ = compile_graph(case.sample(evaluate).graph, machine.target, evaluate)
        assert [launch.name for launch in launches(program.steps)] == [f"depthwise 1x{taps}"]
