"""What any compiling backend needs. It knows no LLVM and no instruction set.

This package holds the result of compiling, a launch list over views of memory, and is quick to
import: a model from the cache needs nothing else. The subpackages do the compiling.
"""

from nnweave.compiler.calls import (
    ARENA,
    CONSTANTS,
    FIRST_COUNTER,
    FIRST_TENSOR,
    MAX_LOOP_DEPTH,
    TABLES,
    CallLoop,
    KernelCall,
    LaunchSchedule,
)
from nnweave.compiler.memory import CACHE_LINE, aligned_bytes, round_up
from nnweave.compiler.program import Launch, LaunchList, LaunchLoop, SizeFunction, launches
from nnweave.compiler.views import (
    Access,
    Address,
    Buffer,
    Encoding,
    Local,
    View,
    Walk,
    dense_strides,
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
    "MAX_LOOP_DEPTH",
    "TABLES",
    "Access",
    "Address",
    "Buffer",
    "CallLoop",
    "Encoding",
    "KernelCall",
    "Launch",
    "LaunchList",
    "LaunchLoop",
    "LaunchSchedule",
    "Local",
    "SizeFunction",
    "View",
    "Walk",
    "aligned_bytes",
    "dense_strides",
    "fresh_view",
    "launches",
    "merge_axes",
    "merge_leading_axes",
    "moved_last",
    "permuted",
    "round_up",
    "walks",
]
