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
    """Kernels that turn out to be past the device's limits are made again, smaller."""
    _guard_sizes(partition)
    target, device, tuner = context.runtime.target, context.runtime.device, Tuner(context)
    nodes = GpuContext.max_fused_nodes
    while target.threads and nodes:
        make_context = partial(
            GpuContext,
            operators=operators_for(target),
            max_fused_nodes=nodes,
            target=target,
            precision=context.precision,
            choose_tile=tuner.choose,
        )
        program, kernels = lower_partition(
            partition.copy(), context.evaluate, make_context, context.weights
        )
        code = write_kernels(kernels.values(), target)
        if any(x.argument_bytes > target.argument_bytes for x in code.interfaces.values()):
            nodes //= 2
            continue
        table = LaunchTable.of(program, code.interfaces, context.planner)
        arrays = program.constants, *program.weights.values()
        largest = max(table.fixed_arena_bytes, *(array.nbytes for array in arrays))
        if largest > device.max_buffer_bytes:
            return OptimizationViews.refused(device.lacks_room_for(largest))
        workload = Workload(program, table, code, context)
        if not code.oversized(device, workload.built):
            return OptimizationViews.whole(workload)
        target = replace(target, threads=target.threads // 2)
    return OptimizationViews.refused("needs more local memory or arguments than the device allows")


def _guard_sizes(partition: Graph) -> None:
    sizes = (value.type.size for graph in partition.walk() for value in graph.values())
    for size in dict.fromkeys(sizes):
        if bounds(size)[1] > MAX_ELEMENTS:
            partition.guards[Guard(MAX_ELEMENTS, size, False, "the largest opencl tensor")] = None
