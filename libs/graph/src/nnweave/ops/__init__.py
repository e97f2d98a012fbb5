"""The operators of the IR. `nnweave.integer` defines the steps that quantized ones name."""

# ruff: noqa: F403
from typing import TYPE_CHECKING

from nnweave.ir.operator import Operator
from nnweave.ir.size_operators import DimValues as DimValues
from nnweave.ir.size_operators import ReadDims as ReadDims
from nnweave.ops.binary import *
from nnweave.ops.checks import broadcast as broadcast
from nnweave.ops.checks import require_shape as require_shape
from nnweave.ops.control import *
from nnweave.ops.conversion import *
from nnweave.ops.dim_rules import register_dim_rules
from nnweave.ops.indexing import *
from nnweave.ops.linear import *
from nnweave.ops.movement import *
from nnweave.ops.pooling import *
from nnweave.ops.reduction import *
from nnweave.ops.resize import *
from nnweave.ops.signal import *
from nnweave.ops.sizes import *
from nnweave.ops.trees import *
from nnweave.ops.unary import *
from nnweave.ops.window import *

register_dim_rules()

if not TYPE_CHECKING:  # which takes every name of a star import as exported
    # Every operator is public, so a new one needs no entry here.
    __all__ = [
        *(
            name
            for name, item in globals().items()
            if isinstance(item, type) and issubclass(item, Operator)
        ),
        *("NO_PADS", "Aggregate", "Combine", "Coordinates", "Forest", "Mode", "Pair"),
        *("accumulator_dtype", "broadcast", "require_shape", "same_pads", "span"),
    ]
