"""From accepted nodes to workloads with their machine code."""

from functools import partial

from nnweave import ops
from nnweave.backend import IWorkload, IWorkloadFactory, ModelContext
from nnweave.compiler.kernels import KernelSignature
from nnweave.ir import Builder, Evaluator, Graph, Node, TensorType
from nnweave_cpu.kernels.writer import write_kernel
from nnweave_cpu.lowering.compiler import compile_graph
from nnweave_cpu.lowering.private_ops import PaddedSelection
from nnweave_cpu.platform.processor import tuned
from nnweave_cpu.runtime.library import Objects
from nnweave_cpu.runtime.process import preparing_process
from nnweave_cpu.selection import SelectionWorkload
from nnweave_cpu.workload import Workload


def compile_partition(partition: Graph, context: ModelContext) -> Workload:
    target = context.runtime.target
    broadcasts = _broadcasts(partition)
    with preparing_process(context.cache_dir), Objects(target, context.cache_dir) as objects:

        def request(kernel: KernelSignature) -> None:
            objects.request(kernel.symbol, partial(write_kernel, kernel, target))

        program, _ = compile_graph(
            partition,
            tuned(target),
            context.evaluate,
            context.options.winograd,
            context.precision,
            context.weights,
            request,
        )
        workload = Workload(program, {}, context, broadcasts)  # while the last kernels compile
        workload.objects |= objects.finish()
    return workload


def _broadcasts(partition: Graph) -> dict[str, TensorType]:
    nodes = (node for graph in partition.walk() for node in graph.nodes)
    broadcasts = (node for node in nodes if isinstance(node.op, ops.Broadcast))
    return {f"{node}: {node.output}": node.output.type for node in broadcasts}


class SelectionFactory(IWorkloadFactory):
    """For the nodes that bind a size, which are never offered as partitions."""

    def __init__(self, context: ModelContext) -> None:
        self._context = context

    def create_workload(self, node: Node) -> IWorkload:
        graph = padded_selection(node, self._context.evaluate)
        return SelectionWorkload(compile_partition(graph, self._context))


def padded_selection(node: Node, evaluate: Evaluator) -> Graph:
    assert isinstance(node.op, ops.Selection)
    b = Builder(evaluate)
    inputs = [b.input(value.type) for value in node.inputs]
    with b.source(*node.origins):
        return b.finish(b.add_all(PaddedSelection(isinstance(node.op, ops.NonZero)), *inputs))
