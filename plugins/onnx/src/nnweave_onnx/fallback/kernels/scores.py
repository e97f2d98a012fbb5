"""What the predictors of `ai.onnx.ml` share: rows of features in, labels and scores out."""

from collections.abc import Callable, Sequence
from statistics import NormalDist
from typing import Any, TypeAlias

import numpy as np

from nnweave.ir import Array

Kernel: TypeAlias = Callable[..., Sequence[Any]]
"""Takes a node's inputs and gives all its outputs."""

Floats: TypeAlias = Sequence[float]
Integers: TypeAlias = Sequence[int]

_NEARLY_ZERO = 1e-7


def as_real(x: Array) -> Array:
    """float64 stays, and every other type is computed in float32."""
    return x if x.dtype == np.float64 else x.astype(np.float32, copy=False)


def as_rows(x: Array) -> Array:
    """A vector is one sample."""
    if x.ndim not in (1, 2):
        raise ValueError(f"the features must be a vector or a matrix, but are {list(x.shape)}")
    return np.atleast_2d(as_real(x))


def class_labels(numbers: Integers, names: Sequence[str]) -> Array:
    if not (numbers or names):
        raise ValueError("it has no class labels")
    return np.array(names, object) if names else np.array(numbers, np.int64)


def logistic(scores: Array) -> Array:
    return np.asarray(np.exp(-np.logaddexp(0, -scores)))


def _softmax(scores: Array) -> Array:
    powers = np.exp(scores - scores.max(1, keepdims=True))
    return np.asarray(powers / powers.sum(1, keepdims=True))


def _softmax_of_nonzero(scores: Array) -> Array:
    return _softmax(np.where(abs(scores) > _NEARLY_ZERO, scores, -np.inf))


def _quantile(chance: float) -> float:
    if 0 < chance < 1:
        return NormalDist().inv_cdf(chance)
    return -np.inf if chance == 0 else np.inf if chance == 1 else np.nan


TRANSFORMS: dict[str, Callable[[Array], Array]] = {
    "NONE": lambda scores: scores,
    "SOFTMAX": _softmax,
    "LOGISTIC": logistic,
    "SOFTMAX_ZERO": _softmax_of_nonzero,
    "PROBIT": np.vectorize(_quantile, [float]),
}
"""The values of `post_transform`, in the order of `TreeEnsemble`'s codes for them."""


def both_classes(score: Array, is_chance: bool) -> Array:
    """Two columns from one, which is the second class's probability or its margin."""
    return np.hstack([1 - score if is_chance else -score, score])
