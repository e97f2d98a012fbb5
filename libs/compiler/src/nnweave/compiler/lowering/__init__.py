"""From a graph to a launch list. Start at `context.lower_partition`, which takes these steps.

1. Rewrite the graph with the rules of each operator's `registration`.
2. Group its nodes into kernels, in `fusion`.
3. Decide where each result is written, in `buffers`.
4. Lower each group as its first operator's registration says. `expressions` builds its epilogue.

`operators` registers what is the same for all backends.
"""

from nnweave.compiler.lowering.context import Context, lower_partition
from nnweave.compiler.lowering.estimates import TYPICAL_EXTENT, Estimate
from nnweave.compiler.lowering.fusion import Fusion, Group
from nnweave.compiler.lowering.operators import COMMON_OPERATORS, needs_float32
from nnweave.compiler.lowering.registration import Operators, Registration
from nnweave.compiler.lowering.support import LayerSupport, type_objection

__all__ = [
    "COMMON_OPERATORS",
    "TYPICAL_EXTENT",
    "Context",
    "Estimate",
    "Fusion",
    "Group",
    "LayerSupport",
    "Operators",
    "Registration",
    "lower_partition",
    "needs_float32",
    "type_objection",
]
