"""Chooses the next token from its logits."""

import math
from dataclasses import dataclass
from numbers import Integral, Real

import numpy as np

from nnweave.errors import ConfigError, ExecutionError
from nnweave.ir import Array


def check_number(
    name: str, value: object, kind: type, least: float, most: float = math.inf
) -> None:
    is_number = isinstance(value, kind) and not isinstance(value, bool)
    if not (is_number and least <= value <= most and value != math.inf):  # type: ignore[operator]
        noun = "an integer" if kind is Integral else "a number"
        span = f"from {least} to {most}" if most < math.inf else f"of at least {least}"
        raise ConfigError(f"{name} must be {noun} {span}, but is {value!r}")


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
        tokens, weights = self.candidates(logits)
        totals = weights.cumsum(dtype=np.float64)
        return int(tokens[totals.searchsorted(self._random.random() * totals[-1], "right")])

    def candidates(self, logits: Array) -> tuple[Array, Array]:
        """The tokens that pass the filters, and their probabilities over that of the likeliest."""
        tokens = None
        if 0 < self.top_k < len(logits):
            tokens = np.flatnonzero(logits >= np.partition(logits, -self.top_k)[-self.top_k])
            logits = logits[tokens]
        temperature = np.float32(np.clip(self.temperature, 1e-30, 1e30))
        with np.errstate(over="ignore", under="ignore"):
            weights = np.exp((logits - logits.max()) / temperature)
        least = max(self.min_p, self._least_in_nucleus(weights))
        kept = np.flatnonzero(weights >= np.float32(least))
        return kept if tokens is None else tokens[kept], weights[kept]

    def _least_in_nucleus(self, weights: Array) -> float:
        if self.top_p == 1:
            return 0.0
        total = float(weights.sum(dtype=np.float64))
        # All that are lighter than this weigh too little together to matter, and need no sorting.
        floor = min((1 - self.top_p) * total / len(weights), 1.0)
        ranked = np.sort(weights[weights >= np.float32(floor)])[::-1]
        last = int(ranked.cumsum(dtype=np.float64).searchsorted(self.top_p * total))
        return float(ranked[min(last, len(ranked) - 1)])
