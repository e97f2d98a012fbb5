"""Chooses a workload for each node, and fuses activations into the products before them."""

from nnweave import ops
from nnweave.backend import IWorkload, IWorkloadFactory, OptimizationViews, Substitution
from nnweave.ir import Graph, Node
from nnweave_acl_sim.memory import DeviceMemory
from nnweave_acl_sim.products import Product
from nnweave_acl_sim.workloads import Layer

_PRODUCTS = ops.Conv2D, ops.FullyConnected


class WorkloadFactory(IWorkloadFactory):
    def __init__(self, memory: DeviceMemory) -> None:
        self._memory = memory

    def create_workload(self, node: Node) -> IWorkload:
        if isinstance(node.op, _PRODUCTS):
            return Product([node], self._memory)
        return Layer([node], self._memory, operands=len(node.inputs))


def fuse_activations(part: Graph, memory: DeviceMemory) -> OptimizationViews:
    pairs = []
    for node in part.nodes:
        if isinstance(node.op, _PRODUCTS) and node.inputs[0].data is None:
            user = node.output.only_user
            if user and isinstance(user.op, ops.Clip):
                pairs.append((node, user))
    fused = {node for pair in pairs for node in pair}
    return OptimizationViews(
        substitutions=[Substitution(Product(pair, memory), pair) for pair in pairs],
        untouched=[node for node in part.nodes if node not in fused],
    )
