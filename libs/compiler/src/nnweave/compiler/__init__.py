"""What any compiling backend needs. It knows no LLVM and no instruction set.

This package holds the result of compiling, a launch list over views of memory, and is quick to
import: a model from the cache needs nothing else. The subpackages do the compiling.
"""

from nnweave.compiler.calls import (
    ARENA,
    CONSTANTS,
    FIRST_COUNTER,
    FIRST_TENSOR,
    TABLES,
    BoundLaunch,
    BoundLoop,
    LaunchSchedule,
)
from nnweave.compiler.memory import CACHE_LINE, aligned_bytes, round_up
from nnweave.compiler.program import (
    OVERREAD,
    Launch,
    LaunchList,
    LaunchLoop,
    SizeFunction,
    SymbolicSchedule,
    launches,
)
from nnweave.compiler.size_program import Size, SizeOp, SizeProgram, SizeProgramBuilder, Term
from nnweave.compiler.views import (
    Access,
    Address,
    Buffer,
    Encoding,
    Local,
    View,
    Walk,
    fresh_view,
    merge_axes,
    merge_leading_axes,
    moved_last,
    permuted,
    walks,
)

__all__ = [
    "ARENA",
    "CACHE_LINE",
    "CONSTANTS",
    "FIRST_COUNTER",
    "FIRST_TENSOR",
    "OVERREAD",
    "TABLES",
    "Access",
    "Address",
    "BoundLaunch",
    "BoundLoop",
    "Buffer",
    "Encoding",
    "Launch",
    "LaunchList",
    "LaunchLoop",
    "LaunchSchedule",
    "Local",
    "Size",
    "SizeFunction",
    "SizeOp",
    "SizeProgram",
    "SizeProgramBuilder",
    "SymbolicSchedule",
    "Term",
    "View",
    "Walk",
    "aligned_bytes",
    "fresh_view",
    "launches",
    "merge_axes",
    "merge_leading_axes",
    "moved_last",
    "permuted",
    "round_up",
    "walks",
]
