"""Linear models and support vector machines."""

from collections.abc import Callable, Sequence

import numpy as np

from nnweave.ir import Array
from nnweave_onnx.fallback.kernels.scores import (
    TRANSFORMS,
    Floats,
    Integers,
    Kernel,
    as_rows,
    both_classes,
    class_labels,
    logistic,
)


def _affine(coefficients: Floats, intercepts: Floats) -> Callable[[Array], Array]:
    """There is one row of coefficients for each score."""
    weights, bias = np.array(coefficients, np.float32), np.array(intercepts or [0], np.float32)

    def scores(x: Array) -> Array:
        rows = as_rows(x)
        return np.asarray(rows @ weights.reshape(-1, rows.shape[1]).T + bias)

    return scores


def _counted(scores: Array, count: int) -> Array:
    if scores.shape[1] != count:
        raise ValueError(f"its coefficients give {scores.shape[1]} scores for {count} targets")
    return scores


def linear_regressor(
    coefficients: Floats, intercepts: Floats = (), targets: int = 1, post_transform: str = "NONE"
) -> Kernel:
    affine, transform = _affine(coefficients, intercepts), TRANSFORMS[post_transform]
    return lambda x: [transform(_counted(affine(x), targets))]


def linear_classifier(
    coefficients: Floats,
    intercepts: Floats = (),
    classlabels_ints: Integers = (),
    classlabels_strings: Sequence[str] = (),
    post_transform: str = "NONE",
    multi_class: int = 0,  # it says only how the model was trained
) -> Kernel:
    labels = class_labels(classlabels_ints, classlabels_strings)
    affine, transform = _affine(coefficients, intercepts), TRANSFORMS[post_transform]

    def kernel(x: Array) -> list[Array]:
        scores = affine(x)
        if scores.shape[1] == 1 and len(labels) == 2:
            both = both_classes(scores, is_chance=post_transform in ("NONE", "PROBIT"))
            return [labels[(scores[:, 0] > 0).astype(int)], transform(both)]
        return [labels[_counted(scores, len(labels)).argmax(1)], transform(scores)]

    return kernel


def _similarities(
    support_vectors: Floats, count: int, kind: str, parameters: Floats
) -> Callable[[Array], Array]:
    """The kernel function of each row and each support vector."""
    vectors = np.array(support_vectors, np.float64).reshape(count, -1)
    gamma, offset, degree = parameters or (0, 0, 0)

    def distances(x: Array) -> Array:
        """Squared. In float64, so that the three terms may cancel."""
        return np.asarray((x**2).sum(1, keepdims=True) - 2 * x @ vectors.T + (vectors**2).sum(1))

    functions: dict[str, Callable[[Array], Array]] = {
        "LINEAR": lambda x: x @ vectors.T,
        "POLY": lambda x: (gamma * x @ vectors.T + offset) ** degree,
        "RBF": lambda x: np.exp(-gamma * distances(x)),
        "SIGMOID": lambda x: np.tanh(gamma * x @ vectors.T + offset),
    }
    function = functions[kind]
    return lambda x: function(as_rows(x).astype(np.float64))


def svm_regressor(
    coefficients: Floats,
    rho: Floats,
    support_vectors: Floats = (),
    n_supports: int = 0,
    kernel_type: str = "LINEAR",
    kernel_params: Floats = (),
    one_class: int = 0,
    post_transform: str = "NONE",
) -> Kernel:
    affine, transform = _affine(coefficients, rho[:1]), TRANSFORMS[post_transform]
    features: Callable[[Array], Array] = as_rows
    if n_supports:
        features = _similarities(support_vectors, n_supports, kernel_type, kernel_params)

    def kernel(x: Array) -> list[Array]:
        score = _counted(affine(features(x)), 1)
        return [np.where(score > 0, 1.0, -1.0) if one_class else transform(score)]

    return kernel


def svm_classifier(
    coefficients: Floats,
    rho: Floats,
    support_vectors: Floats = (),
    vectors_per_class: Integers = (),
    kernel_type: str = "LINEAR",
    kernel_params: Floats = (),
    prob_a: Floats = (),
    prob_b: Floats = (),
    classlabels_ints: Integers = (),
    classlabels_strings: Sequence[str] = (),
    post_transform: str = "NONE",
) -> Kernel:
    """Each pair of classes has a margin, which votes for the first if it is positive."""
    if not (count := sum(vectors_per_class)):
        return linear_classifier(
            coefficients, rho[:1], classlabels_ints, classlabels_strings, post_transform
        )
    labels = class_labels(classlabels_ints, classlabels_strings)
    transform = TRANSFORMS[post_transform]
    similarities = _similarities(support_vectors, count, kernel_type, kernel_params)
    first, second = np.triu_indices(len(labels), 1)
    # A support vector has a coefficient for each class but its own.
    weights = np.reshape(coefficients, (len(labels) - 1, count))
    ends = np.cumsum(vectors_per_class)[:-1]

    def kernel(x: Array) -> list[Array]:
        by_class = zip(np.split(similarities(x), ends, 1), np.split(weights, ends, 1), strict=True)
        sums = np.stack([values @ own.T for values, own in by_class], 1)
        margins = sums[:, first, second - 1] + sums[:, second, first] + rho[: len(first)]
        votes = np.zeros((len(margins), len(labels)), int)
        np.add.at(
            votes, (np.arange(len(margins))[:, None], np.where(margins > 0, first, second)), 1
        )
        if prob_a:
            odds = np.clip(logistic(-(margins * prob_a + prob_b)), 1e-7, 1 - 1e-7)
            scores = np.reshape([_coupled(row, len(labels)) for row in odds], votes.shape)
        else:
            scores = both_classes(margins, is_chance=False) if len(labels) == 2 else margins
        return [labels[votes.argmax(1)], transform(scores)]

    return kernel


def _coupled(pair_odds: Array, count: int) -> Array:
    """Probabilities from the odds of each pair, by the second method of Wu, Lin and Weng."""
    odds = np.zeros((count, count))
    pairs = np.triu_indices(count, 1)
    odds[pairs], odds.T[pairs] = pair_odds, 1 - pair_odds
    q = np.diag((odds**2).sum(0)) - odds.T * odds
    p = np.full(count, 1 / count)
    for _ in range(max(100, count)):  # it stops where LIBSVM does
        if abs(q @ p - p @ q @ p).max() < 0.005 / count:
            break
        for i in range(count):
            p[i] += (p @ q @ p - q[i] @ p) / q[i, i]
            p /= p.sum()
    return p
