"""What is worth saying about an output, as data and as text."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from nnweave.formats import TensorSpec
from nnweave.ir import Array
from nnweave_cli.files.fitting import to_real

MAX_VALUES_IN_JSON = 4096
MAX_VALUES_IN_TEXT = 12
SUM_TOLERANCE = 0.02
"""Quantized probabilities add up to only about 1."""


def summarize(
    specs: Sequence[TensorSpec], results: Mapping[str, Any], top: int, labels: Sequence[str]
) -> Iterator[dict[str, Any]]:
    """`values` are as stored; the statistics and scores of a quantized output are real numbers."""
    for spec in specs:
        value = results[spec.name]
        if not isinstance(value, np.ndarray):
            yield {"name": spec.name, "dtype": type(value).__name__, "shape": [], "values": value}
            continue
        summary = {"name": spec.name, "dtype": str(value.dtype), "shape": list(value.shape)}
        figures: dict[str, Any] = {"values": value} if value.size <= MAX_VALUES_IN_JSON else {}
        if value.size and value.dtype.kind in "biuf":
            real = to_real(value, spec)
            names = labels or spec.labels or ()
            with np.errstate(invalid="ignore", over="ignore"):
                figures |= {"min": real.min(), "mean": real.mean(dtype=float), "max": real.max()}
                if top and _holds_scores(real, len(names), alone=len(specs) == 1):
                    figures["top"] = _top(real.ravel(), top, names)
        yield summary | figures


def _holds_scores(real: Array, classes: int, alone: bool) -> bool:
    """Whether to list classes. Beside other outputs, a vector must fit the labels or sum to 1."""
    is_vector = real.size == max(real.shape, default=0) > 1
    if not is_vector or (real.dtype.kind != "f" and real.dtype.itemsize > 1):
        return False
    are_probabilities = real.min() >= 0 and abs(real.sum() - 1) < SUM_TOLERANCE
    return alone or real.size == classes or bool(are_probabilities)


def _top(scores: Array, count: int, labels: Sequence[str]) -> list[dict[str, Any]]:
    best = np.argsort(-scores.astype(float), kind="stable")[:count]
    named = len(labels) == scores.size
    return [
        {"index": index, "score": scores[index]} | ({"label": labels[index]} if named else {})
        for index in best
    ]


def as_text(summary: dict[str, Any]) -> Iterator[str]:
    figures = [f"{key} {summary[key]:.6g}" for key in ("min", "mean", "max") if key in summary]
    yield "  ".join([summary["name"], f"{summary['dtype']}{summary['shape']}", *figures])
    for entry in summary.get("top", ()):
        label = f"  {entry['label']}" if "label" in entry else ""
        yield f"  class {entry['index']:<5}{entry['score']:>10.4f}{label}"
    if "top" not in summary and (values := summary.get("values")) is not None:
        if not isinstance(values, np.ndarray):
            yield f"  {values}"
        elif 0 < values.size <= MAX_VALUES_IN_TEXT:
            yield f"  values {' '.join(map(_short, values.flat))}"


def _short(item: Any) -> str:
    return f"{item:.6g}" if isinstance(item, np.floating) else str(item)
