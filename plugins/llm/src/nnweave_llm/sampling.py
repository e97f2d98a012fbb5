"""Chooses the next token from its logits."""

import math
from dataclasses import dataclass
from numbers import Integral, Real

import numpy as np

from nnweave.errors import ExecutionError
from nnweave.ir import Array
from nnweave_llm.settings import check_number

_BLOCK = 256


@dataclass
class Sampler:
    """The filters apply in the order of the fields. Each keeps tokens that tie with its last."""

    temperature: float = 0.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    seed: int | None = None

    def __post_init__(self) -> None:
        check_number("temperature", self.temperature, Real, 0)
        check_number("top_k", self.top_k, Integral, 0)
        check_number("top_p", self.top_p, Real, 0, 1)
        check_number("min_p", self.min_p, Real, 0, 1)
        if self.seed is not None:
            check_number("seed", self.seed, Integral, 0)
        self._random = np.random.default_rng(self.seed) if self.temperature else None

    def choose(self, logits: Array) -> int:
        best = int(logits.argmax())  # or the first NaN
        if not math.isfinite(logits[best]):
            raise ExecutionError(f"the model gives the logit {logits[best]}; it may be damaged")
        if self._random is None:
            return best
        weights = self.weights(logits)
        # A running sum over the whole vocabulary would take longer than all else.
        blocks = np.add.reduceat(weights, np.arange(0, len(weights), _BLOCK))
        start = _BLOCK * _draw(blocks, self._random.random())
        return start + _draw(weights[start : start + _BLOCK], self._random.random())

    def weights(self, logits: Array) -> Array:
        """Each token's probability over that of the likeliest, or 0 if a filter drops it."""
        kept = _greatest(logits, self.top_k) if 0 < self.top_k < len(logits) else slice(None)
        temperature = np.float32(np.clip(self.temperature, 1e-30, 1e30))
        with np.errstate(over="ignore", under="ignore"):
            some = logits[kept] - logits[kept].max()
            some /= temperature
            np.exp(some, out=some)
        some *= some >= np.float32(max(self.min_p, self._least_in_nucleus(some)))
        weights = np.zeros_like(logits)
        weights[kept] = some
        return weights

    def _least_in_nucleus(self, weights: Array) -> float:
        if self.top_p == 1:
            return 0.0
        total = float(weights.sum(dtype=np.float64))
        # All that are lighter than this weigh too little together to matter, and need no sorting.
        floor = min((1 - self.top_p) * total / len(weights), 1.0)
        ranked = np.sort(weights[weights >= np.float32(floor)])[::-1]
        last = int(ranked.cumsum(dtype=np.float64).searchsorted(self.top_p * total))
        return float(ranked[min(last, len(ranked) - 1)])


def _greatest(logits: Array, count: int) -> Array:
    """The positions of the `count` greatest. Those of a sample rule out most others first."""
    sample = logits[:: max(len(logits) // (count * _BLOCK), 1)]
    near = np.flatnonzero(logits >= np.partition(sample, -count)[-count])
    return np.extract(logits[near] >= np.partition(logits[near], -count)[-count], near)


def _draw(weights: Array, fraction: float) -> int:
    totals = weights.cumsum(dtype=np.float64)
    return int(totals.searchsorted(fraction * totals[-1], "right"))
