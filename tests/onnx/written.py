"""Checks the ONNX files that nnweave writes, and runs them on ONNX Runtime."""

import tempfile
from collections import Counter
from pathlib import Path

import numpy as np
import onnx
import onnxruntime


def _session(model, optimized=""):
    """With its shortcuts off: sums that saturate without VNNI, and activations rounded unasked."""
    model = model if isinstance(model, bytes) else str(model)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    options.add_session_config_entry("session.x64quantprecision", "1")
    options.add_session_config_entry("session.qdq_matmulnbits_accuracy_level", "1")
    if optimized:
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
        options.optimized_model_filepath = optimized
    onnx.checker.check_model(model, full_check=True)
    return onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])


def onnxruntime_outputs(model, arrays, **named):
    session = _session(model)
    names = (source.name for source in session.get_inputs())
    return session.run(None, dict(zip(names, map(np.asarray, arrays), strict=True)) | named)


def fused_kinds(model):
    """The operators that ONNX Runtime is left with, before it picks layouts for this CPU."""
    with tempfile.TemporaryDirectory() as folder:
        _session(model, path := str(Path(folder, "optimized.onnx")))
        return Counter(node.op_type for node in onnx.load(path).graph.node)
