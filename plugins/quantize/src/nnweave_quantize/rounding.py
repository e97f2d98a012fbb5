"""Rounds a layer's weights so that its results change least, given the moments of its input."""

from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np

from nnweave import ops
from nnweave.ir import Array, DType, Node, Quantization, TensorType, Value, float16, float32, int8
from nnweave_quantize.moments import Moments, WeightsKey, matrix_shape, weights_key
from nnweave_quantize.schemes import rounded, weight_quantization

BLOCK = 32
"""How many 4-bit weights share a scale: the fewest that LiteRT's kernels take."""
COLUMNS_AT_ONCE = 64
LEAST_DAMPING, DAMPING_BY_DEPTH = 0.01, 0.3
"""Correlations are shrunk towards none, and the more so the fewer rows there were for each column.
Else errors would be steered into directions that only the samples lacked."""
MAX_TRIED_SCALES, MAX_TRIAL_WORK = 24, 1 << 27
SMOOTHING = 0.5
MIN_SMOOTHING_GAIN = 1.25
"""In noise power. It takes two more passes over the layer's input."""
MIN_SMOOTHED_CHANNELS = 64
"""Beside fewer, those passes and their constants would be too great a part of the layer."""


@dataclass(frozen=True)
class Rounded:
    weights: Value
    offsets: Array
    """To add to the bias. They make up for the mean effect of the rounding."""
    block_scales: Array | None = None
    """For 4-bit codes, which `weights` then holds as plain int8."""

    def constant(self) -> Value:
        """A new one, as a value belongs to one graph."""
        return Value(self.weights.type, self.weights.data, labels=list(self.weights.labels))


@dataclass(frozen=True)
class Smoothing:
    """The layer is to read `(x - mean) * factors`."""

    mean: Array
    factors: Array


@dataclass
class Rounder:
    """Keeps its results, since a search builds the model many times."""

    moments: Mapping[WeightsKey, Moments]
    corrects_biases: bool = True
    _done: dict[object, Rounded] = field(default_factory=dict, init=False)
    _smoothings: dict[int, Smoothing | None] = field(default_factory=dict, init=False)

    def by_channel(
        self,
        node: Node,
        dtype: DType = int8,
        least_scales: Array | None = None,
        smoothing: Smoothing | None = None,
    ) -> Rounded:
        """As 8 bits. `least_scales` has an entry for each output channel."""
        key = weights_key(node), dtype, bool(smoothing)
        if done := self._done.get(key):
            assert done.weights.quant
            if least_scales is None or (least_scales <= done.weights.quant.scales).all():
                return done
        w, moments = node.inputs[1], self.moments.get(weights_key(node))
        weights, offsets = _matrices(node), 0.0
        if smoothing:
            assert moments and moments.covariance is not None
            offsets, factors = weights[0] @ smoothing.mean, smoothing.factors
            covariance = moments.covariance * factors * factors[:, None]
            weights, moments = (
                weights / factors,
                Moments(0 * moments.mean, covariance, moments.rows),
            )
        rows = weights.reshape(-1, weights.shape[2])
        quant = weight_quantization(rows, dtype, least_scales)
        if dtype == int8 and moments and moments.covariance is not None:
            quant = Quantization.of(_best_scales(weights, quant.arrays(1)[0], moments), axis=0)
        scales, zero = np.resize(quant.arrays(1)[0], (*weights.shape[:2], 1)), quant.zero_points[0]
        limits = (-127, 127) if dtype == int8 else (-zero, 255 - zero)
        steps = nearest_results(weights, scales, limits, moments)
        shifts = self._shifts(weights - steps * scales, moments)
        stored = (steps + zero).astype(dtype).reshape(w.type.static_shape)
        value = Value(TensorType(dtype, w.shape, quant), stored, labels=list(w.labels))
        self._done[key] = Rounded(value, offsets + shifts)
        return self._done[key]

    def by_block(self, node: Node) -> Rounded:
        """As 4 bits, for a matrix whose rows are whole blocks."""
        if (key := weights_key(node)) not in self._done:
            weights, moments = _matrices(node), self.moments.get(key)
            blocks = weights.reshape(weights.shape[1], -1, BLOCK)
            peaks = np.maximum(blocks.max(axis=2) / 7.5, blocks.min(axis=2) / -8.5)
            scales = np.clip(peaks, np.finfo(float16).tiny, np.finfo(float16).max).astype(float16)
            spread = scales.astype(float32).repeat(BLOCK, axis=1)[None]
            steps = nearest_results(weights, spread, (-8, 7), moments)
            codes = Value(TensorType(int8, steps.shape[1:]), steps[0].astype(int8))
            shifts = self._shifts(weights - steps * spread, moments)
            self._done[key] = Rounded(codes, shifts, scales)
        return self._done[key]

    def smoothing(self, node: Node) -> Smoothing | None:
        """For a product whose input is rounded row by row: moves its outliers into the weights."""
        moments = self.moments.get(weights_key(node))
        if not isinstance(node.op, ops.FullyConnected) or not moments or moments.covariance is None:
            return None
        if matrix_shape(node)[1] < MIN_SMOOTHED_CHANNELS:
            return None
        if id(moments) not in self._smoothings:
            sharers = [w.data for (w, _), other in self.moments.items() if other is moments]
            columns = sum(np.einsum("ij,ij->j", w, w) for w in sharers if w is not None)
            spread = np.sqrt(np.maximum(moments.covariance[0].diagonal(), 0))
            self._smoothings[id(moments)] = _smoothing(moments.mean[0], spread, np.sqrt(columns))
        return self._smoothings[id(moments)]

    def _shifts(self, errors: Array, moments: Moments | None) -> Array:
        if moments is None or not self.corrects_biases:
            return np.zeros(errors.shape[0] * errors.shape[1])
        return np.asarray(errors @ moments.mean[..., None].astype(float32)).ravel()


def _matrices(node: Node) -> Array:
    weights = node.inputs[1].data
    assert weights is not None
    return weights.reshape(matrix_shape(node))


def _best_scales(weights: Array, least: Array, moments: Moments) -> Array:
    """Few weights make up most of a small layer's error, and some scales happen to suit them."""
    groups, channels, depth = weights.shape
    count = min(MAX_TRIED_SCALES, MAX_TRIAL_WORK // (weights.size * depth))
    if count < 2:
        return least
    scales = least.reshape(groups, channels, 1) * np.linspace(1, 1.15, count, dtype=float32)
    tried, steps = weights.repeat(count, axis=1), scales.reshape(groups, -1, 1)
    errors = tried - steps * nearest_results(tried, steps, (-127, 127), moments)
    assert moments.covariance is not None
    damped = _damping(depth, moments.rows) * moments.covariance.diagonal(axis1=1, axis2=2)[:, None]
    losses = np.sum((errors @ moments.covariance + errors * damped) * errors, axis=2)
    best = losses.reshape(scales.shape).argmin(axis=2, keepdims=True)
    return np.take_along_axis(scales, best, axis=2)


def _damping(depth: int, rows: int) -> float:
    return LEAST_DAMPING + DAMPING_BY_DEPTH * depth / rows


def _smoothing(mean: Array, spread: Array, columns: Array) -> Smoothing | None:
    """From each channel's mean and deviation, and the norm of the weights that it meets."""
    if not (spread.any() and columns.any()):
        return None
    spread, columns = (np.maximum(each, each.mean() / 8) for each in (spread, columns))
    factors = columns ** (1 - SMOOTHING) / spread**SMOOTHING

    def noise(centres: Array | float, by: Array | float) -> float:
        return float(np.max((np.abs(centres) + 3 * spread) * by) ** 2 * np.sum((columns / by) ** 2))

    if noise(mean, 1) < MIN_SMOOTHING_GAIN * noise(0, factors):
        return None
    return Smoothing(mean.astype(float32), (factors / np.median(factors)).astype(float32))


def nearest_results(
    weights: Array, scales: Array, limits: tuple[int, int], moments: Moments | None
) -> Array:
    """Whole steps of `scales` for `[groups, channels, depth]` weights.

    Each column is rounded after taking up what it can of the errors of those before it. This is
    GPTQ (Frantar et al., 2023) in the form of LDLQ (Chee et al., 2023), which needs no inverse.
    """
    if moments is None or moments.covariance is None or not moments.covariance.any():
        return np.asarray(np.clip(rounded(weights / scales), *limits))
    order, feedback = _feedback(moments.covariance, moments.rows)
    # With the columns first, each is contiguous.
    columns = np.ascontiguousarray(weights.mT[:, order])
    scales = scales.mT[:, order] if scales.shape[2] > 1 else scales.mT
    scales = np.broadcast_to(scales, columns.shape)
    steps, errors = np.empty_like(columns), np.empty_like(columns)
    for start in range(0, len(order), COLUMNS_AT_ONCE):
        block = slice(start, min(start + COLUMNS_AT_ONCE, len(order)))
        wanted = columns[:, block] + feedback[:, block, :start] @ errors[:, :start]
        for k in range(block.start, block.stop):
            recent = feedback[:, k, None, start:k] @ errors[:, start:k]
            exact = (wanted[:, k - start] + recent[:, 0]) / scales[:, k]
            steps[:, k] = np.rint(exact).clip(*limits)
            errors[:, k] = columns[:, k] - steps[:, k] * scales[:, k]
    return np.asarray(steps[:, np.argsort(order)].mT)


def _feedback(covariance: Array, rows: int) -> tuple[Array, Array]:
    """An order of the columns, widest first, and how much each takes of earlier ones' errors."""
    depth = covariance.shape[1]
    variances = np.maximum(covariance.diagonal(axis1=1, axis2=2), 0).astype(float)
    backwards = np.argsort(variances.sum(axis=0), kind="stable")
    damping = _damping(depth, rows)
    floor = LEAST_DAMPING * variances.mean(axis=1, keepdims=True) + np.finfo(float32).tiny
    damped = covariance.take(backwards, axis=1).take(backwards, axis=2).astype(float)
    diagonal = np.arange(depth)
    damped[:, diagonal, diagonal] = ((1 + damping) * variances + damping * floor)[:, backwards]
    lower = np.linalg.cholesky(damped)
    lower /= lower.diagonal(axis1=1, axis2=2)[:, None].copy()
    return backwards[::-1], np.ascontiguousarray(lower[:, ::-1, ::-1].mT, float32)
