"""Runs placed graphs: jobs, plans and working memory. Exported is all that an executor needs.

A `program` is a list of `stage`s of `jobs`. For one set of sizes a stage becomes a `plan`, and each
of its jobs a `step`. The `executors` decide when steps run.
"""

from nnweave.execution.context import Cancellation
from nnweave.execution.executors import IExecutor, Lane, Schedule

__all__ = ["Cancellation", "IExecutor", "Lane", "Schedule"]
