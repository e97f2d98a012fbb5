"""Observers that time a session's runs, or record the ranges of its tensors."""

from nnweave_builtin.observers.minmax import MinMaxRecorder, recorded_tensors, start_anew
from nnweave_builtin.observers.minmax_file import MinMaxFile, MinMaxRun
from nnweave_builtin.observers.minmax_probes import extremes, summaries
from nnweave_builtin.observers.profiling import Profiler, ProfileRow
from nnweave_builtin.observers.tracing import Span, Tracer

__all__ = [
    "MinMaxFile",
    "MinMaxRecorder",
    "MinMaxRun",
    "ProfileRow",
    "Profiler",
    "Span",
    "Tracer",
    "extremes",
    "recorded_tensors",
    "start_anew",
    "summaries",
]
