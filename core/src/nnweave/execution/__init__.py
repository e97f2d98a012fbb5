"""Runs placed graphs: jobs, plans and working memory. Exported is all that an executor needs."""

from nnweave.execution.context import Cancellation
from nnweave.execution.executors import IExecutor, Lane, Schedule

__all__ = ["Cancellation", "IExecutor", "Lane", "Schedule"]
