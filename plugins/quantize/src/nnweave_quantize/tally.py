"""What is measured of one pair of tensors, sample after sample."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

import numpy as np

from nnweave import ops
from nnweave.ir import Array, Value
from nnweave_quantize.pairing import Pair
from nnweave_quantize.statistics import Range


@dataclass
class Powers:
    """Sums of squares: of the expected elements, and of the errors."""

    signal: float = 0.0
    noise: float = 0.0

    @np.errstate(all="ignore")
    def add(self, expected: Array, found: Array) -> None:
        """The same NaN or infinity on both sides is no error; on one side it is an infinite one."""
        if expected.size != found.size:
            self.noise = math.inf
            return
        signal = expected.astype(float).ravel()
        noise = signal - found.ravel()
        if not math.isfinite(noise.sum()):
            noise = difference(signal, found.ravel())
            noise[np.isnan(noise)] = np.inf
            signal = signal[np.isfinite(signal)]
        self.signal += float(np.einsum("i,i", signal, signal))
        self.noise += float(np.einsum("i,i", noise, noise))

    def decibels(self) -> float:
        if not self.noise:
            return math.inf
        ratio = self.signal / self.noise
        return 10 * math.log10(ratio) if ratio else -math.inf


@dataclass
class OutputPowers:
    """Those of each of a model's numeric outputs, over some runs."""

    each: defaultdict[int, Powers] = field(default_factory=lambda: defaultdict(Powers))

    @staticmethod
    def of(expected: Iterable[Sequence[Array]], found: Iterable[Sequence[Array]]) -> OutputPowers:
        powers = OutputPowers()
        for run in zip(expected, found, strict=True):
            powers.add(*run)
        return powers

    def add(self, expected: Sequence[Array], found: Sequence[Array]) -> None:
        for number, (want, have) in enumerate(zip(expected, found, strict=True)):
            if isinstance(want, np.ndarray) and want.dtype.kind in "biuf":
                self.each[number].add(want, have)

    def worst_sqnr(self) -> float:
        return min((powers.decibels() for powers in self.each.values()), default=math.inf)


@np.errstate(all="ignore")
def difference(first: Array, second: Array) -> Array:
    """`first - second`, but zero where both hold the same NaN or infinity."""
    same = (first == second) | (np.isnan(first) & np.isnan(second))
    return np.where(same, 0, first - second)


@dataclass
class Tally:
    pair: Pair
    useful: Range | None = None
    """Its reader cannot tell numbers apart beyond this, so quantization may clip there unblamed."""
    own: Powers = field(default_factory=Powers)
    accumulated: Powers = field(default_factory=Powers)
    clipped: int = 0
    elements: int = 0
    channels: Array | None = None
    """The least and the greatest finite element of each channel of the reference, as two rows."""

    @property
    def bounds(self) -> Range:
        """What the other model's tensor can hold."""
        quant = self.pair.other.quant
        if not quant or quant.axis is not None:
            return -math.inf, math.inf
        limits, zero = np.iinfo(self.pair.other.dtype), quant.zero_point
        return (limits.min - zero) * quant.scale, (limits.max - zero) * quant.scale

    @property
    def step(self) -> float | None:
        quant = self.pair.other.quant
        return quant.scale if quant and quant.axis is None else None

    def add(self, expected: Array, local: Array, found: Array) -> None:
        """`local` is what the reference's layer gives when it reads the other model's tensors."""
        if self.useful and self.step:
            expected, local, found = (x.clip(*self.useful) for x in (expected, local, found))
        self.own.add(local, found)
        self.accumulated.add(expected, found)
        self.elements += found.size
        if step := self.step:
            low, high = self.bounds
            self.clipped += int(np.count_nonzero((local < low - step) | (local > high + step)))
        if expected.size and expected.dtype.kind == "f":
            self._widen_channels(expected)

    def error(self, local: Array, found: Array) -> Array:
        """What the layer adds, once `local` is clipped."""
        return difference(found, local.clip(*self.bounds)).astype(local.dtype)

    def median_steps(self) -> float | None:
        """How many steps of the quantization the median channel spans, of those that vary."""
        if self.channels is None or not self.step:
            return None
        spans = self.channels[1] - self.channels[0]
        return float(np.median(spans[spans > 0]) / self.step) if any(spans > 0) else None

    def _widen_channels(self, array: Array) -> None:
        axis = _channel_axis(self.pair.reference)
        others = tuple(n for n in range(array.ndim) if n != axis)
        finite = np.isfinite(array)
        low = np.ravel(array.min(others, where=finite, initial=np.inf))
        high = np.ravel(array.max(others, where=finite, initial=-np.inf))
        if self.channels is not None:
            low, high = np.minimum(low, self.channels[0]), np.maximum(high, self.channels[1])
        self.channels = np.array([low, high], float)


def _channel_axis(value: Value) -> int | None:
    """Layers have their channels last, but a model's own inputs and outputs may not."""
    axis = value.rank - 1
    if value.rank == 4:
        user = next(iter(value.users), None)
        if not value.producer and user and isinstance(user.op, ops.Transpose):
            axis = user.op.perm[-1]
        elif not value.users and isinstance(value.op, ops.Transpose):
            axis = value.op.perm.index(axis)
    return axis if value.rank and isinstance(value.shape[axis], int) else None
