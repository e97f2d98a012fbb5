"""From a partition to a workload whose kernels the device can run."""

from dataclasses import replace
from functools import partial

from nnweave.backend import ModelContext, OptimizationViews
from nnweave.compiler.lowering import lower_partition
from nnweave.ir import Graph, Guard, bounds
from nnweave_opencl.kernels.writer import write_kernels
from nnweave_opencl.lowering.context import GpuContext
from nnweave_opencl.lowering.operators import operators_for
from nnweave_opencl.lowering.support import MAX_ELEMENTS
from nnweave_opencl.lowering.tuning import Tuner
from nnweave_opencl.runtime.table import LaunchTable
from nnweave_opencl.runtime.workload import Workload


def compile_partition(partition: Graph, context: ModelContext) -> OptimizationViews:
    """A driver tells a kernel's limits only once it is built. One past them gets fewer threads."""
    sizes = dict.fromkeys(value.type.size for graph in partition.walk() for value in graph.values())
    for size in sizes:
        if bounds(size)[1] > MAX_ELEMENTS:
            partition.guards[Guard(MAX_ELEMENTS, size, False, "the largest opencl tensor")] = None
    target, tuner = context.runtime.target, Tuner(context)
    while target.threads:
        make_context = partial(
            GpuContext, operators=operators_for(target), target=target, choose_tile=tuner.choose
        )
        program, kernels = lower_partition(
            partition.copy(), context.evaluate, make_context, context.weights
        )
        code = write_kernels(kernels.values(), target)
        table = LaunchTable.of(program, code.interfaces, context.planner)
        workload = Workload(program, table, code, context)
        if not code.oversized(context.runtime.device, workload.built):
            return OptimizationViews.whole(workload)
        target = replace(target, threads=target.threads // 2)
    return OptimizationViews.refused("needs more local memory than the device has")
