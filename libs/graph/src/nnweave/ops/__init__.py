"""The operators of the IR. `nnweave.integer` defines the steps that quantized ones name."""

# Whatever these modules define is exported, so a new operator needs no entry here.
# ruff: noqa: F403
from nnweave.ops.binary import *
from nnweave.ops.control import *
from nnweave.ops.conversion import *
from nnweave.ops.indexing import *
from nnweave.ops.linear import *
from nnweave.ops.movement import *
from nnweave.ops.pooling import *
from nnweave.ops.reduction import *
from nnweave.ops.resize import *
from nnweave.ops.signal import *
from nnweave.ops.sizes import *
from nnweave.ops.unary import *
from nnweave.ops.window import *
