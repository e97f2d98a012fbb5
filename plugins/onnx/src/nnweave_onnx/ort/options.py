"""Options of sessions and runs. One that changes results is obeyed or refused.

The others tune ONNX Runtime's own optimiser, memory and logs, or allow it to approximate. They are
kept for programs to read back.
"""

from __future__ import annotations

from collections.abc import Sequence
from enum import IntEnum
from typing import Any

import numpy as np

from nnweave.execution import Cancellation
from nnweave.ir import Array
from nnweave_onnx.ort import errors

_REFUSED_ENTRIES = {
    "session.load_model_format": ("", "ONNX"),
    "session.save_model_format": ("", "ONNX"),
    "session.model_external_initializers_file_folder_path": ("",),
    "ep.context_enable": ("0",),
}
"""Settings that change which files are read or written, each with the values that are accepted."""


class GraphOptimizationLevel(IntEnum):
    ORT_DISABLE_ALL = 0
    ORT_ENABLE_BASIC = 1
    ORT_ENABLE_EXTENDED = 2
    ORT_ENABLE_LAYOUT = 3
    ORT_ENABLE_ALL = 99


class ExecutionMode(IntEnum):
    ORT_SEQUENTIAL = 0
    ORT_PARALLEL = 1


class ExecutionOrder(IntEnum):
    DEFAULT = 0
    PRIORITY_BASED = 1
    MEMORY_EFFICIENT = 2


class _Options:
    """Its public attributes are those of its class, so that a misspelt one is an error."""

    logid = ""
    log_severity_level = -1
    log_verbosity_level = 0

    def __init__(self) -> None:
        self._entries: dict[str, str] = {}

    def __setattr__(self, name: str, value: object) -> None:
        if not (name.startswith("_") or hasattr(type(self), name)):
            raise AttributeError(f"{type(self).__name__} has no option {name!r}")
        super().__setattr__(name, value)

    def _add_entry(self, key: str, value: str) -> None:
        if value not in _REFUSED_ENTRIES.get(key, (value,)):
            raise errors.NotImplemented(f"nnweave cannot obey the setting {key}={value}")
        self._entries[key] = value

    def _entry(self, key: str) -> str:
        if key not in self._entries:
            raise RuntimeError(f"{type(self).__name__} does not have the setting {key!r}")
        return self._entries[key]


class SessionOptions(_Options):
    intra_op_num_threads = inter_op_num_threads = 0
    enable_cpu_mem_arena = enable_mem_pattern = enable_mem_reuse = use_per_session_threads = True
    enable_profiling = use_deterministic_compute = False
    execution_mode = ExecutionMode.ORT_SEQUENTIAL
    execution_order = ExecutionOrder.DEFAULT
    graph_optimization_level = GraphOptimizationLevel.ORT_ENABLE_ALL
    optimized_model_filepath = ""
    profile_file_prefix = "onnxruntime_profile_"

    add_session_config_entry = _Options._add_entry
    get_session_config_entry = _Options._entry

    def __init__(self) -> None:
        super().__init__()
        self._initializers: dict[str, Array] = {}
        self._shared: dict[str, Array] = {}
        self._files: dict[str, bytes] = {}
        self._named_sizes: dict[str, int] = {}
        self._denoted_sizes: dict[str, int] = {}

    def add_initializer(self, name: str, value: Any) -> None:
        self._shared[name] = np.asarray(value)

    def add_external_initializers(self, names: Sequence[str], values: Sequence[Any]) -> None:
        self._initializers.update(zip(names, map(np.asarray, values), strict=True))

    def add_external_initializers_from_files_in_memory(
        self, names: Sequence[str], buffers: Sequence[Any], lengths: Sequence[int]
    ) -> None:
        for name, buffer, length in zip(names, buffers, lengths, strict=True):
            self._files[name] = bytes(buffer)[:length]

    def add_free_dimension_override_by_name(self, name: str, size: int) -> None:
        self._named_sizes[name] = size

    def add_free_dimension_override_by_denotation(self, denotation: str, size: int) -> None:
        self._denoted_sizes[denotation.lower()] = size

    def has_providers(self) -> bool:
        return False

    def register_custom_ops_library(self, path: str) -> None:
        raise errors.NotImplemented(
            f"nnweave cannot load the operators in {path}; define them with nnweave.custom_operator"
        )


class RunOptions(_Options):
    only_execute_path_to_fetches = False

    add_run_config_entry = _Options._add_entry
    get_run_config_entry = _Options._entry

    def __init__(self) -> None:
        super().__init__()
        self._cancellation = Cancellation()

    @property
    def terminate(self) -> bool:
        """Once set, runs with these options fail at their next job, or at their end."""
        return bool(self._cancellation)

    @terminate.setter
    def terminate(self, wanted: bool) -> None:
        if wanted:
            self._cancellation.cancel()
        elif self._cancellation:
            self._cancellation = Cancellation()

    def add_active_adapter(self, adapter: object) -> None:
        raise errors.NotImplemented("nnweave cannot apply a LoRA adapter")
