"""Histograms of tensors' elements, and the range that quantizes one with the least error."""

import numpy as np

from nnweave.ir import Array, float32

BIN_SHIFT = 18
"""A histogram has a bin for each sign, exponent and five leading bits of a float32."""
BINS = 1 << (32 - BIN_SHIFT)
SHRINKS = np.geomspace(1, 1 / 32, 81)
"""The factors by which each end of a range is tried."""


def count_elements(histograms: Array, spread: Array, bounds: Array, sizes: Array) -> None:
    """Add one run to a row of bins for each tensor, given a row of its elements and its extremes.

    The extremes count as one element each, so that a rare peak is not missed; the others stand for
    the rest of the tensor.
    """
    starts = np.arange(0, histograms.size, BINS)[:, None]
    for elements, weights in ((spread, sizes / spread.shape[1]), (bounds, np.ones(len(sizes)))):
        bins = starts + (elements.view(np.uint32) >> BIN_SHIFT)
        np.add.at(histograms.ravel(), bins.ravel(), weights.astype(float).repeat(bins.shape[1]))


def least_error_range(counts: Array, widest: Array, steps: int, symmetric: bool) -> Array:
    """The (-least, greatest) within `widest` under which rounding and clipping lose the least."""
    values, weights = _filled_bins(counts)
    lows, highs = np.maximum(widest, 0)[:, None] * SHRINKS
    if symmetric:
        lows = highs = np.maximum(lows, highs)
    # A row for each low end, and a column for each high end.
    errors = (
        _rounding_error(values, weights, (lows[:, None] + highs) / steps)
        + _clipping_error(np.minimum(-values, widest[0]), weights, lows)[:, None]
        + _clipping_error(np.minimum(values, widest[1]), weights, highs)
    )
    if symmetric:
        low = high = np.argmin(errors.diagonal())
    else:
        low, high = np.unravel_index(np.argmin(errors), errors.shape)
    return np.array([lows[low], highs[high]])


def _filled_bins(counts: Array) -> tuple[Array, Array]:
    """The number in the middle of each finite bin that is not empty, and the bin's count."""
    (bins,) = np.nonzero(counts)
    half_bin = 1 << (BIN_SHIFT - 1)
    middles = ((bins.astype(np.uint32) << BIN_SHIFT) | half_bin).view(float32)
    finite = np.isfinite(middles)
    return middles[finite].astype(float), counts[bins[finite]]


def _clipping_error(values: Array, weights: Array, limits: Array) -> Array:
    """The sum of squared errors, for each upper limit."""
    return np.asarray(np.maximum(values - limits[:, None], 0) ** 2 @ weights)


def _rounding_error(values: Array, weights: Array, scales: Array) -> Array:
    """The sum of squared errors, for each scale.

    Rounding errs by scale²/12 on average, but by no more than the value, as zero is exact.
    """
    order = np.argsort(np.abs(values))
    squares, weights = values[order] ** 2, weights[order]
    noise = scales**2 / 12
    small_bins = np.searchsorted(squares, noise)
    small_error = np.append(0, np.cumsum(squares * weights))[small_bins]
    small_count = np.append(0, np.cumsum(weights))[small_bins]
    return np.asarray(small_error + (weights.sum() - small_count) * noise)
