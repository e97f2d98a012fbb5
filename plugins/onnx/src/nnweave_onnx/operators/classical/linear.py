"""Linear models and support vector machines."""

import numpy as np

from nnweave import compose, ops
from nnweave.ir import Array, Value, float32, float64, int64, require
from nnweave_onnx.context import Converter, NodeContext, Results
from nnweave_onnx.operators.classical import scores
from nnweave_onnx.operators.classical.coupling import coupled

_LEAST_CHANCE = 1e-7
_MAX_FLOAT32_EXPONENT = 32
"""Terms of an exponent that are larger would cancel with an error above 1e-5."""
_FAR = 1e15
"""Beyond any Gaussian's reach. Larger features would give infinity less infinity."""


def _matrix(c: NodeContext, name: str, rows: int) -> Array:
    numbers = c.array(name, float32)
    complaint = f"its {len(numbers)} {name} do not make {rows} rows"
    require(rows > 0 and len(numbers) and not len(numbers) % rows, complaint)
    return numbers.reshape(rows, -1)


def _product(c: NodeContext, x: Value, weights: Array, bias: Array | float = 0) -> Value:
    """There is one row of weights for each score. One bias may serve them all."""
    require(np.size(bias) in (1, len(weights)), f"it needs {len(weights)} intercepts")
    biases = c.b.constant(np.resize(bias, len(weights)), x.dtype)
    return compose.fully_connected(c.b, x, c.b.constant(weights, x.dtype), biases)


def _features(c: NodeContext, x: Value) -> Value:
    return c.cast(scores.as_rows(c, x), float32)


def _intercepts(c: NodeContext) -> Array:
    return np.array(c.reals("intercepts", ()) or [0])


def linear_regressor(c: NodeContext, x: Value) -> Value:
    weights = _matrix(c, "coefficients", c.integer("targets", 1))
    return scores.transformed(c, _product(c, _features(c, x), weights, _intercepts(c)))


def linear_classifier(c: NodeContext, x: Value) -> Results:
    c.ignore("multi_class")  # it says only how the model was trained
    return _classify(c, _features(c, x), _intercepts(c))


def _classify(c: NodeContext, x: Value, intercepts: Array) -> Results:
    labels = scores.class_labels(c, "classlabels_ints")
    if len(labels) == 2 and len(intercepts) == 1:
        line = _matrix(c, "coefficients", 1)
        if line.size == c.fixed(x.shape[1], "the number of features"):
            score = _product(c, x, line, intercepts)
            both = scores.both_classes(c, score, scores.may_be_chance(c))
            return scores.either_label(c, labels, score, 0), scores.transformed(c, both)
    y = _product(c, x, _matrix(c, "coefficients", len(labels)), intercepts)
    return scores.best_label(c, labels, y), scores.transformed(c, y)


def _similarities(c: NodeContext, x: Value, count: int) -> Value:
    """The kernel function of each row and each support vector."""
    vectors = _matrix(c, "support_vectors", count).astype(float64)
    parameters = c.reals("kernel_params", ()) or (0, 0, 0)
    require(len(parameters) == 3, "kernel_params must be gamma, coef0 and the degree")
    gamma, offset, degree = parameters
    kind = c.keyword("kernel_type", "LINEAR", "POLY", "RBF", "SIGMOID")
    if kind == "LINEAR":
        return _product(c, x, vectors)
    with np.errstate(all="ignore"):
        if kind == "RBF":
            return _gaussian(c, x, vectors, gamma)
        y = _product(c, x, gamma * vectors, offset)
    if kind == "POLY" and degree in (2, 3):
        return c.mul(c.mul(y, y), y if degree == 3 else 1)
    return c.apply(ops.Pow(), y, degree) if kind == "POLY" else c.apply(ops.Tanh(), y)


def _gaussian(c: NodeContext, x: Value, vectors: Array, gamma: float) -> Value:
    """A squared distance is a product and two squares, which cancel less around the centre."""
    centre = vectors.mean(0).astype(float32)
    vectors = vectors - centre
    squares = gamma * (vectors**2).sum(1)
    dtype = float32 if squares.max() <= _MAX_FLOAT32_EXPONENT else float64
    x = c.sub(c.cast(x, dtype), c.b.constant(centre, dtype))
    x = c.apply(ops.Clip(-_FAR, _FAR), x)
    own = c.mul(compose.reduce(c.b, ops.ReduceSum, c.mul(x, x), [1]), gamma)
    exponent = c.sub(_product(c, x, 2 * gamma * vectors, -squares), own)
    return c.apply(ops.Exp(), c.cast(exponent, float32))


def _offsets(c: NodeContext, name: str, count: int) -> Array:
    numbers = c.array(name, float32)
    require(len(numbers) >= count, f"{name} must have {count} entries, but has {len(numbers)}")
    return numbers[:count]


def svm_regressor(c: NodeContext, x: Value) -> Value:
    c.ignore("kernel_type", "kernel_params", "support_vectors", "post_transform")
    x = _features(c, x)
    if count := c.integer("n_supports", 0):
        x = _similarities(c, x, count)
    score = _product(c, x, _matrix(c, "coefficients", 1), _offsets(c, "rho", 1))
    if c.flag("one_class"):
        return c.where(c.less(0, score), compose.scalar(c.b, 1, score), -1)
    return scores.transformed(c, score)


def svm_classifier(c: NodeContext, x: Value) -> Results:
    """Each pair of classes has a margin, which votes for the first if it is positive."""
    c.ignore("kernel_type", "kernel_params", "support_vectors", "prob_a", "prob_b")
    x, sizes = _features(c, x), c.integers("vectors_per_class", ())
    if not any(sizes):
        return _classify(c, x, _offsets(c, "rho", 1))
    labels = scores.class_labels(c, "classlabels_ints")
    count = len(labels)
    require(len(sizes) == count and min(sizes) >= 0, "each class needs its number of vectors")
    rho = _offsets(c, "rho", count * (count - 1) // 2)
    margins = _margins(c, _similarities(c, x, sum(sizes)), sizes, rho)
    # For each class and each other class: the number of their pair, and whether it is second there.
    pairs = np.zeros((count, count), int64)
    pairs[np.triu_indices(count, 1)] = np.arange(len(rho))
    pairs, is_second = pairs + pairs.T, np.tri(count, k=-1, dtype=bool)[..., None]

    def against_each(of_first: Value) -> Value:
        """From a share for the first of each pair, all shares as `[class, other, row]`."""
        shares = c.b.add(ops.Gather(0), c.transpose(of_first, 1, 0), c.b.constant(pairs))
        shares = c.where(c.b.constant(is_second), c.sub(1, shares), shares)
        return c.where(c.b.constant(np.eye(count, dtype=bool)[..., None]), 0, shares)

    if count == 2:
        label = scores.either_label(c, labels[::-1], margins, 0)
    else:
        wins = against_each(c.cast(c.less(0, margins), float32))
        votes = compose.reduce(c.b, ops.ReduceSum, wins, [1], keepdims=False)
        label = scores.best_label(c, labels, c.transpose(votes, 1, 0))
    if c.reals("prob_a", ()):
        slope, offset = (c.b.constant(-_offsets(c, f"prob_{part}", len(rho))) for part in "ab")
        odds = c.apply(ops.Sigmoid(), c.add(c.mul(margins, slope), offset))
        odds = c.apply(ops.Clip(_LEAST_CHANCE, 1 - _LEAST_CHANCE), odds)
        y = c.transpose(coupled(c.b, against_each(odds), count), 1, 0)
    else:
        y = scores.both_classes(c, margins, is_chance=False) if count == 2 else margins
    return label, scores.transformed(c, y)


def _margins(c: NodeContext, similarities: Value, sizes: tuple[int, ...], rho: Array) -> Value:
    """A support vector has a coefficient for each class but its own."""
    others = len(sizes) - 1
    weights = _matrix(c, "coefficients", others)
    require(weights.shape[1] == sum(sizes), f"each support vector needs {others} coefficients")
    if others == 1:
        return _product(c, similarities, weights, rho)
    blocks = np.split(weights, np.cumsum(sizes)[:-1], 1)
    by_class = zip(compose.split(c.b, similarities, 1, sizes), blocks, strict=True)
    sums = compose.concat(c.b, [_product(c, values, own) for values, own in by_class], 1)
    first, second = np.triu_indices(len(sizes), 1)
    places = first * others + second - 1, second * others + first
    halves = (c.b.add(ops.Gather(1), sums, c.b.constant(place)) for place in places)
    return c.add(c.add(*halves), c.b.constant(rho))


OPERATORS: dict[str, Converter] = {
    "LinearClassifier": linear_classifier,
    "LinearRegressor": linear_regressor,
    "SVMClassifier": svm_classifier,
    "SVMRegressor": svm_regressor,
}
