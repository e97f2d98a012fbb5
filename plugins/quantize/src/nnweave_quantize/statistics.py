"""What calibration keeps of each tensor, in bounded memory, and the ranges that follow from it."""

from __future__ import annotations

import copy
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal, TypeAlias, get_args

import numpy as np

from nnweave.errors import ConfigError, InputError
from nnweave.hints import unknown
from nnweave.ir import Array
from nnweave_quantize.extremes import RunExtremes
from nnweave_quantize.histograms import least_error_range

Range: TypeAlias = tuple[float, float]
Method: TypeAlias = Literal["minmax", "percentile", "moving_average", "mse"]
METHODS: tuple[Method, ...] = get_args(Method)
DEFAULT_PERCENTILE = 99.0


def check_method(method: str | None, percentile: float) -> None:
    if method is not None and method not in METHODS:
        raise ConfigError(unknown("method", method, METHODS))
    if not 50 < percentile <= 100:
        raise ConfigError(f"the percentile must be above 50 and at most 100, but is {percentile}")


@dataclass(eq=False, repr=False)
class Statistics:
    """Of one model's tensors over some samples. They pickle, and `a + b` merges two."""

    names: Sequence[str]
    extremes: RunExtremes
    channel_sums: dict[str, Array] = field(default_factory=dict)
    """Over the samples, of the mean of each channel that a layer with weights reads."""
    histograms: dict[str, Array] = field(default_factory=dict)

    @property
    def samples(self) -> int:
        return self.extremes.count

    def __add__(self, other: Statistics) -> Statistics:
        """As if `other`'s samples had followed. Only what both hold is kept."""
        if list(self.names) != list(other.names):
            raise InputError("only statistics of the same model and kind of source can merge")
        extremes = copy.deepcopy(self.extremes)
        extremes.extend(other.extremes)
        sums = _add_common(self.channel_sums, other.channel_sums)
        histograms = _add_common(self.histograms, other.histograms)
        return Statistics(self.names, extremes, sums, histograms)

    def __radd__(self, start: int) -> Statistics:
        """So that `sum` works."""
        return self if start == 0 else NotImplemented

    def __repr__(self) -> str:
        return f"<Statistics of {len(self.names)} tensors over {self.samples} samples>"

    def ranges(
        self,
        method: Method | None = None,
        percentile: float = DEFAULT_PERCENTILE,
        steps: int = 255,
        symmetric: bool = False,
        useful: Mapping[str, Range] | None = None,
    ) -> dict[str, Range]:
        """Each tensor's range, if it is finite. "mse" needs the `steps` that will span it.

        That is the default method, as the best by measurement; without histograms it is "minmax".
        `useful` has the ranges beyond which tensors may be clipped at no loss.
        """
        check_method(method, percentile)
        method = method or ("mse" if self.histograms else "minmax")
        seen = self.extremes.widest()
        ends = [(useful or {}).get(name, (-np.inf, np.inf)) for name in self.names]
        limits = np.reshape(ends, (-1, 2)) * [-1, 1]
        spans = widest = np.minimum(seen, limits)
        if method == "percentile":
            spans = self.extremes.percentile(percentile)
        elif method == "moving_average":
            spans = self.extremes.moving_average()
        elif method == "mse":
            if not self.histograms:
                raise ConfigError('the method "mse" needs histograms, which a minmax.bin lacks')
            spans = np.array(
                [
                    least_error_range(self.histograms[name], span, steps, symmetric)
                    if name in self.histograms and np.isfinite(span).all()
                    else span
                    for name, span in zip(self.names, widest, strict=True)
                ]
            )
        # A limit that is reached stays whole, or all that lies beyond it would err to one side.
        spans = np.where(np.isfinite(spans) & (seen < limits), spans, widest)
        return {
            name: (-float(span[0]), float(span[1]))
            for name, span, most in zip(self.names, spans, seen, strict=True)
            if np.isfinite(most).all()
        }


def _add_common(first: dict[str, Array], second: dict[str, Array]) -> dict[str, Array]:
    return {name: first[name] + second[name] for name in first if name in second}
