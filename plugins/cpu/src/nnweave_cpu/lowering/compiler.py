"""Turns a graph into a launch list of this backend's kernels."""

from collections.abc import Callable
from functools import partial

from nnweave.backend import IWeightStore, Precision
from nnweave.compiler import LaunchList
from nnweave.compiler.kernels import KernelSignature
from nnweave.compiler.lowering import lower_partition
from nnweave.ir import Evaluator, Graph
from nnweave_cpu.isa import Target
from nnweave_cpu.lowering.context import CpuContext
from nnweave_cpu.lowering.operators import OPERATORS


def compile_graph(
    graph: Graph,
    target: Target,
    evaluate: Evaluator,
    winograd: bool = True,
    precision: Precision = "full",
    store: IWeightStore | None = None,
    on_kernel: Callable[[KernelSignature], None] = lambda _: None,
) -> tuple[LaunchList, dict[str, KernelSignature]]:
    """Rewrites `graph`, whose nodes the backend must have accepted. Gives the kernels too."""
    make_context = partial(
        CpuContext,
        operators=OPERATORS,
        target=target,
        winograd=winograd,
        precision=precision,
        on_kernel=on_kernel,
    )
    return lower_partition(graph, evaluate, make_context, store)
