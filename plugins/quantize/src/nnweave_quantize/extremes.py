"""The least and greatest elements of tensors, run by run, in bounded memory."""

from __future__ import annotations

import copy

import numpy as np

from nnweave.ir import Array, float32

EXACT_RUNS = 2048
"""Percentiles are exact up to this many runs, and within about one part in it beyond."""
BATCH = 16
SMOOTHING = 0.1
"""The moving average gives this weight to each new batch of runs, as ONE's `record-minmax` does."""


class RunExtremes:
    """Each run's extremes of several tensors, as rows of (-least, greatest) so that more is wider.

    A tensor that had no value in a run has -inf there.
    """

    def __init__(self, tensors: int) -> None:
        self.count = 0
        self._widest = np.full((tensors, 2), -np.inf)
        self._recent: list[Array] = []
        self._older: list[tuple[Array, float]] = []
        """Quantiles of earlier runs, each with the number of runs that one of them stands for."""
        self._batch: list[Array] = []
        self._batches = 0
        self._first = self._average = np.zeros((tensors, 2))

    def add(self, bounds: Array) -> None:
        """`bounds` has a row of (least, greatest) for each tensor."""
        row = bounds * np.array([-1, 1], float32)
        self.count += 1
        np.maximum(self._widest, row, out=self._widest)
        self._recent.append(row)
        self._batch.append(row)
        if len(self._batch) == BATCH:
            self._end_batch()
        self._thin()

    def extend(self, later: RunExtremes) -> None:
        self._end_batch()
        self.count += later.count
        self._widest = np.maximum(self._widest, later._widest)
        self._recent += later._recent
        self._older += later._older
        self._batch = list(later._batch)
        self._follow(later._first, later._average, later._batches)
        self._thin()

    def widest(self) -> Array:
        return self._widest

    def percentile(self, percent: float) -> Array:
        return np.asarray(self._quantiles(np.array([percent / 100]), ends=True)[0])

    def moving_average(self) -> Array:
        whole = copy.copy(self)
        whole._end_batch()
        return whole._average

    def _end_batch(self) -> None:
        if self._batch:
            widest = np.max(self._batch, axis=0).astype(float)
            self._batch = []
            self._follow(widest, widest, 1)

    @np.errstate(invalid="ignore")
    def _follow(self, first: Array, average: Array, batches: int) -> None:
        """Go on with batches that, starting from their own `first`, came to `average`."""
        if not self._batches:
            self._first = self._average = first
        self._average = average + (1 - SMOOTHING) ** batches * (self._average - first)
        self._batches += batches

    def _thin(self) -> None:
        if len(self._recent) > EXACT_RUNS or len(self._older) > 1:
            middles = (np.arange(EXACT_RUNS) + 0.5) / EXACT_RUNS
            self._older = [(self._quantiles(middles, ends=False), self.count / EXACT_RUNS)]
            self._recent = []

    @np.errstate(invalid="ignore")
    def _quantiles(self, shares: Array, ends: bool) -> Array:
        """With `ends`, share p of n runs is at position (n - 1) p; else at n p - 1/2."""
        parts = [*self._older, (np.reshape(self._recent, (-1, *self._widest.shape)), 1.0)]
        rows = np.concatenate([part for part, _ in parts], dtype=float32)
        weights = np.concatenate([np.full(len(part), weight) for part, weight in parts])
        wanted = shares * (self.count - 1) + 0.5 if ends else shares * self.count
        result = np.empty((len(shares), *self._widest.shape), float32)
        for tensor, side in np.ndindex(self._widest.shape):
            order = np.argsort(rows[:, tensor, side])
            positions = np.cumsum(weights[order]) - weights[order] / 2
            result[:, tensor, side] = np.interp(wanted, positions, rows[order, tensor, side])
        return result
