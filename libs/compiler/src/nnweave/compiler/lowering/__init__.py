"""From a graph to a launch list. Start at `context.lower_partition`, which takes these steps.

1. Rewrite the graph with the rules of each operator's `registration`.
2. Group its nodes into kernels, in `fusion`.
3. Decide where each result is written, in `buffers`.
4. Lower each group as its first operator's registration says. `expressions` builds its epilogue.

`operators` registers what is the same for all backends.
"""

from nnweave.compiler.lowering.arithmetic import (
    exact_dtype,
    greatest_sum,
    real_weights,
    sum_dtype,
    weights_objection,
)
from nnweave.compiler.lowering.attention import attention_objection, attention_operands
from nnweave.compiler.lowering.bands import Band, Reach, plan_bands, spent_operand
from nnweave.compiler.lowering.context import Context, lower_partition
from nnweave.compiler.lowering.control import lower_while
from nnweave.compiler.lowering.estimates import TYPICAL_EXTENT, Estimate
from nnweave.compiler.lowering.folds import (
    pool_fold,
    reduction_fold,
    reduction_operands,
    row_operands,
)
from nnweave.compiler.lowering.fusion import Fusion, Group
from nnweave.compiler.lowering.operators import COMMON_OPERATORS, needs_float32, needs_steady_sizes
from nnweave.compiler.lowering.packed_matrix import packed_objection
from nnweave.compiler.lowering.panels import lower_look_up, place_panels
from nnweave.compiler.lowering.registration import Operators, Registration
from nnweave.compiler.lowering.serial import lines_of, lower_lines, lower_scatter
from nnweave.compiler.lowering.support import LayerSupport, type_objection

__all__ = [
    "COMMON_OPERATORS",
    "TYPICAL_EXTENT",
    "Band",
    "Context",
    "Estimate",
    "Fusion",
    "Group",
    "LayerSupport",
    "Operators",
    "Reach",
    "Registration",
    "attention_objection",
    "attention_operands",
    "exact_dtype",
    "greatest_sum",
    "lines_of",
    "lower_lines",
    "lower_look_up",
    "lower_partition",
    "lower_scatter",
    "lower_while",
    "needs_float32",
    "needs_steady_sizes",
    "packed_objection",
    "place_panels",
    "plan_bands",
    "pool_fold",
    "real_weights",
    "reduction_fold",
    "reduction_operands",
    "row_operands",
    "spent_operand",
    "sum_dtype",
    "type_objection",
    "weights_objection",
]
