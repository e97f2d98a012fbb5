"""Memory planners: pure functions from sizes and lifetimes to offsets in one arena."""

from nnweave.memory.plan import (
    ALIGNMENT,
    Block,
    MemoryPlan,
    Planner,
    check_plan,
    lower_bound,
    timeline,
)
from nnweave.memory.planners import PLANNERS, bump, first_fit, interval_colouring, plan_memory

__all__ = [
    "ALIGNMENT",
    "PLANNERS",
    "Block",
    "MemoryPlan",
    "Planner",
    "bump",
    "check_plan",
    "first_fit",
    "interval_colouring",
    "lower_bound",
    "plan_memory",
    "timeline",
]
