"""Resampling of images."""

import math
from collections.abc import Callable
from typing import Any, Literal, TypeAlias

import numpy as np

from nnweave.ir.dims import MAX_EXTENT, Dim, minimum
from nnweave.ir.guards import require, require_at_least
from nnweave.ir.operator import Operator, operator
from nnweave.ir.types import Array, TensorType, float32, float64, index_dtype
from nnweave.ops.checks import require_choice, require_one_scale, require_rank, require_storable

Mode: TypeAlias = Literal["nearest", "linear", "cubic"]
Coordinates: TypeAlias = Literal[
    "half_pixel",
    "pytorch_half_pixel",
    "half_pixel_symmetric",
    "align_corners",
    "asymmetric",
    "tf_half_pixel_for_nn",
    "tf_crop_and_resize",
]
Rounding: TypeAlias = Literal["round_prefer_floor", "round_prefer_ceil", "floor", "ceil"]

_ROUND: dict[Rounding, Callable[[Array], Any]] = {
    "round_prefer_floor": lambda position: np.ceil(position - 0.5),
    "round_prefer_ceil": lambda position: np.floor(position + 0.5),
    "floor": np.floor,
    "ceil": np.ceil,
}
_MAX_DENOMINATOR = 2**16
_TIE_TOLERANCE = 1e-6
"""Under a scale that was rounded, ONNX Runtime takes a position this near a half for a tie."""


@operator
class Resize2D(Operator):
    """Resample height and width to `size`. Its meaning is the table that `taps` gives.

    Nearest copies elements. The other modes give, with each step rounded to float32,
    `sum(row weight * sum(column weight * x))`, adding taps in order; a quantized image keeps its
    quantization and gives `store` of that sum over `centred(x)`. The options are named as in ONNX.
    """

    size: tuple[Dim, Dim]
    mode: Mode = "nearest"
    coordinates: Coordinates = "half_pixel"
    rounding: Rounding = "round_prefer_floor"
    scales: tuple[float, float] | None = None
    """Output pixels for each input pixel, where that is not the ratio of the sizes."""
    by_step: bool = False
    """Multiply by `old / new` in float32, as TFLite does, whichever way that tips a tie."""
    cubic_a: float = -0.75
    exclude_outside: bool = False
    antialias: bool = False
    crop: tuple[tuple[float, float], ...] = ()
    """For `tf_crop_and_resize`: where height and width start and end, as fractions."""
    fill: float = 0
    """The stored number in the rows and columns that a crop leaves `outside`."""

    def infer(self, x: TensorType) -> TensorType:
        require_rank(x, 4, "the image")
        require_one_scale(x)
        require_storable(self.fill, x)
        self._check_options()
        require(
            self.mode == "nearest" or x.quant or x.element.kind == "f",
            f"{self.mode} resizing needs floats or a quantized image, but it is {x}",
        )
        for old, new in zip(x.shape[1:3], self.size, strict=True):
            require_at_least(old, minimum(new, 1), "the size of an axis to resize")
        return x.with_shape((x.shape[0], *self.size, x.shape[3]))

    def taps(self, axis: int, old: int, new: int) -> tuple[Array, Array]:
        """Source indices (in range) and weights (float32), both `[new, taps]`.

        `axis` is 0 for height and 1 for width; `old` and `new` are its sizes.
        """
        positions = self._positions(axis, old, new)[:, None]
        if self.mode == "nearest":
            indices, weights = _ROUND[self.rounding](positions), np.ones_like(positions)
        else:
            shrink = min(float(self._scale(axis, old, new)), 1) if self.antialias and new else 1
            # A scale that leaves any output at all is at least 1 / old.
            reach = math.ceil((1 if self.mode == "linear" else 2) / max(shrink, 1 / (old + 1)))
            indices = np.floor(positions) + np.arange(1 - reach, 1 + reach)
            weights = self._filter(np.abs(indices - positions) * shrink)
            if self.exclude_outside:
                weights *= (indices >= 0) & (indices < old)
            if self.exclude_outside or self.antialias:
                totals = weights.sum(1, keepdims=True)
                weights /= np.where(totals == 0, 1, totals)
        return np.clip(indices, 0, old - 1).astype(index_dtype(old)), weights.astype(float32)

    def outside(self, axis: int, old: int, new: int) -> Array:
        """Which rows or columns hold `fill` in place of what `taps` gives."""
        positions = self._positions(axis, old, new)
        return ((positions < 0) | (positions > old - 1)) & bool(self.crop)

    def _check_options(self) -> None:
        require_choice(self.mode, Mode, "the mode")
        require_choice(self.coordinates, Coordinates, "the coordinates")
        require_choice(self.rounding, Rounding, "the rounding")
        require(len(self.size) == 2, f"the size must be a height and a width, but is {self.size}")
        require(
            not self.scales
            or (len(self.scales) == 2 and all(0 < s <= MAX_EXTENT for s in self.scales)),
            f"the scales must be two positive numbers below 2**31, but are {self.scales}",
        )
        require(
            len(self.crop) == (2 if self.coordinates == "tf_crop_and_resize" else 0),
            "tf_crop_and_resize, and no other mode, takes a crop of height and width",
        )
        for number in (self.cubic_a, *(end for ends in self.crop for end in ends)):
            require(abs(number) <= MAX_EXTENT, f"a crop or cubic coefficient cannot be {number}")

    def _scale(self, axis: int, old: int, new: int) -> np.float32:
        return np.float32(self.scales[axis] if self.scales else new / max(old, 1))

    @np.errstate(all="ignore")
    def _positions(self, axis: int, old: int, new: int) -> Array:
        """Where each output lies in the input."""
        crop = self.crop[axis] if self.crop else (0, 1)
        has_ties = (self.mode == "nearest" or self.crop) and old and new and not self.by_step
        if has_ties and (exact := self._exact_positions(axis, old, new, crop)) is not None:
            return exact
        index, scale = np.arange(new, dtype=float32), self._scale(axis, old, new)
        places = self._place(index, old, new, scale, *np.array(crop, float32))
        places = np.asarray(np.nan_to_num(places), float64)
        if self.mode == "nearest" and not self.by_step:
            halves = np.floor(places) + 0.5
            places = np.where(np.abs(places - halves) <= _TIE_TOLERANCE, halves, places)
        return places

    def _exact_positions(
        self, axis: int, old: int, new: int, crop: tuple[float, float]
    ) -> Array | None:
        """If the scale and crop are simple fractions: 0.75 or 2 / 3, but no float32 near 0.6."""
        from fractions import Fraction

        given = (self.scales[axis] if self.scales else 1, *crop)
        scale, *ends = (Fraction(number).limit_denominator(_MAX_DENOMINATOR) for number in given)
        if tuple(map(float, (scale, *ends))) != given:
            return None
        scale = scale if self.scales else Fraction(new, old)
        first, second = (self._place(Fraction(i), old, new, scale, *ends) for i in (0, 1))
        # Whole numbers up to a single division, which is exact at a tie.
        unit = math.lcm(first.denominator, second.denominator)
        numerators = np.arange(new) * float((second - first) * unit) + float(first * unit)
        return numerators / float(unit)

    def _place(self, index: Any, old: int, new: int, scale: Any, *crop: Any) -> Any:
        """For fractions, or for float32 arrays in the steps that other runtimes take."""
        half = type(scale)(0.5)
        start, end = crop

        def shrunk(place: Any) -> Any:
            return place * (np.float32(old) / new) if self.by_step else place / scale

        match self.coordinates:
            case "align_corners" | "pytorch_half_pixel" if new == 1:
                return index
            case "align_corners" if self.by_step:
                return index * (np.float32(old - 1) / (new - 1))
            case "align_corners":
                return index * (old - 1) / (new - 1)
            case "asymmetric":
                return shrunk(index)
            case "tf_half_pixel_for_nn":
                return shrunk(index + half)
            case "half_pixel_symmetric":
                return old * half * (1 - new / (scale * old)) + shrunk(index + half) - half
            case "tf_crop_and_resize" if new == 1:
                return index + (start + end) * half * (old - 1)
            case "tf_crop_and_resize":
                return start * (old - 1) + index * (end - start) * (old - 1) / (new - 1)
        return shrunk(index + half) - half

    def _filter(self, distance: Array) -> Any:
        if self.mode == "linear":
            return np.maximum(1 - distance, 0)
        a = self.cubic_a
        near = ((a + 2) * distance - (a + 3)) * distance**2 + 1
        far = a * (((distance - 5) * distance + 8) * distance - 4)
        return np.where(distance <= 1, near, np.where(distance < 2, far, 0))
