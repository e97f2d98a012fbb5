"""Kernels that `onnx.reference` lacks or gets wrong, most of them for scikit-learn's exports."""

from typing import Any

import numpy as np
from onnx.reference.op_run import OpRun
from onnx.reference.ops.aionnxml import op_svm_classifier

from nnweave.ir import Array


class Optional(OpRun):
    """The stock one wraps its element in a list, which its own readers do not expect."""

    def run(self, element: Any = None, **_: Any) -> tuple[Any]:  # type: ignore[override]
        return (element,)

    _run = run


class ZipMap(OpRun):
    """One dictionary from labels to scores for each row."""

    op_domain = "ai.onnx.ml"

    def run(self, scores: Array, **_: Any) -> tuple[Any]:  # type: ignore[override]
        labels = getattr(self, "classlabels_strings", None) or self.classlabels_int64s  # type: ignore[attr-defined]
        rows = scores.reshape(-1, len(labels)).tolist()
        return ([dict(zip(labels, row, strict=True)) for row in rows],)

    _run = run


class SVMClassifier(op_svm_classifier.SVMClassifier):
    """The stock one fails on two labels that are strings, and miscouples three classes or more."""

    def _run(self, x: Array, **attributes: Any) -> Any:  # type: ignore[override]
        if names := attributes.get("classlabels_strings"):
            attributes["classlabels_ints"] = range(len(names))
        return super()._run(x, **attributes)  # type: ignore[no-untyped-call]

    def _probabilities(self, scores: Array, count: int) -> Array:
        """From the odds of each pair of classes, by the second method of Wu, Lin and Weng."""
        atts: Any = self._svm.atts
        odds = np.zeros((count, count))
        pairs = np.triu_indices(count, 1)
        odds[pairs] = np.clip(1 / (1 + np.exp(scores * atts.prob_a + atts.prob_b)), 1e-7, 1 - 1e-7)
        odds.T[pairs] = 1 - odds[pairs]
        q = np.diag((odds**2).sum(0)) - odds.T * odds
        p = np.full(count, 1 / count)
        for _ in range(max(100, count)):  # it stops where LIBSVM does
            if abs(q @ p - p @ q @ p).max() < 0.005 / count:
                break
            for i in range(count):
                p[i] += (p @ q @ p - q[i] @ p) / q[i, i]
                p /= p.sum()
        return p


KERNELS: list[type[OpRun]] = [Optional, SVMClassifier, ZipMap]
