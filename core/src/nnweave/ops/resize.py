"""Resampling of images."""

import math
from collections.abc import Callable
from typing import Any, Literal, TypeAlias

import numpy as np

from nnweave.ir.dims import MAX_EXTENT, Dim, minimum
from nnweave.ir.guards import require, require_at_least
from nnweave.ir.operator import Operator, operator
from nnweave.ir.types import Array, TensorType, float32, float64, int32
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
    """Multiply by `old / new` instead of dividing by `new / old`; near ties they round apart."""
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
            self.mode == "nearest" or x.quant or x.dtype.kind == "f",
            f"{self.mode} resizing needs floats or a quantized image, but it is {x}",
        )
        for old, new in zip(x.shape[1:3], self.size, strict=True):
            require_at_least(old, minimum(new, 1), "the size of an axis to resize")
        return x.with_shape((x.shape[0], *self.size, x.shape[3]))

    def taps(self, axis: int, old: int, new: int) -> tuple[Array, Array]:
        """Source indices (int32, in range) and weights (float32), both `[new, taps]`.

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
        return np.clip(indices, 0, old - 1).astype(int32), weights.astype(float32)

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
        """Where each output lies in the input, in the float32 steps that other runtimes take."""
        index, scale = np.arange(new, dtype=float32), self._scale(axis, old, new)

        def shrunk(place: Array) -> Any:
            return place * (np.float32(old) / new) if self.by_step else place / scale

        match self.coordinates:
            case "align_corners" | "pytorch_half_pixel" if new == 1:
                places = index
            case "align_corners" if self.by_step:
                places = index * (np.float32(old - 1) / (new - 1))
            case "align_corners":
                places = index * (old - 1) / (new - 1)
            case "asymmetric":
                places = shrunk(index)
            case "tf_half_pixel_for_nn":
                places = shrunk(index + 0.5)
            case "half_pixel_symmetric":
                places = old / 2 * (1 - new / (scale * old)) + shrunk(index + 0.5) - 0.5
            case "tf_crop_and_resize" if new == 1:
                places = index + sum(self.crop[axis]) / 2 * (old - 1)
            case "tf_crop_and_resize":
                start, end = np.array(self.crop[axis], float32)
                places = start * (old - 1) + index * (end - start) * (old - 1) / (new - 1)
            case _:
                places = shrunk(index + 0.5) - 0.5
        return np.asarray(np.nan_to_num(places), float64)

    def _filter(self, distance: Array) -> Any:
        if self.mode == "linear":
            return np.maximum(1 - distance, 0)
        a = self.cubic_a
        near = ((a + 2) * distance - (a + 3)) * distance**2 + 1
        far = a * (((distance - 5) * distance + 8) * distance - 4)
        return np.where(distance <= 1, near, np.where(distance < 2, far, 0))
