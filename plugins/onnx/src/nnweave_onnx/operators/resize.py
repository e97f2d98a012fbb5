"""Resize and Upsample, over any axes."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from fractions import Fraction
from typing import get_args

import numpy as np

from nnweave import compose, ops
from nnweave.ir import Dim, Value, maximum, product, require, require_equal
from nnweave.lazy import dataclass
from nnweave.ops import Coordinates, Mode
from nnweave_onnx.context import Converter, NodeContext

_EXACT_DENOMINATOR = 64
"""Scales that are multiples of its inverse multiply any real image's size exactly in float32."""

_POLICIES = {"stretch": None, "not_larger": min, "not_smaller": max}
_OLD_MODES: dict[str, Mode] = {"nearest": "nearest", "linear": "linear", "bilinear": "linear"}


@dataclass(frozen=True)
class _Target:
    """What becomes of one axis."""

    size: Dim
    scale: float | None = None
    crop: tuple[float, float] = (0.0, 1.0)


def resize(
    c: NodeContext,
    x: Value,
    roi: Value | None = None,
    scales: Value | None = None,
    sizes: Value | None = None,
) -> Value:
    if c.opset < 11:
        return upsample(c, x, roi)  # the second input was the scales
    op = ops.Resize2D(
        (1, 1),  # `_planes` sets the size
        c.keyword("mode", "nearest", "linear", "cubic"),
        c.keyword("coordinate_transformation_mode", "half_pixel", *get_args(Coordinates)),
        c.keyword("nearest_mode", "round_prefer_floor", "round_prefer_ceil", "floor", "ceil"),
        cubic_a=c.real("cubic_coeff_a", -0.75),
        exclude_outside=c.flag("exclude_outside"),
        antialias=c.flag("antialias"),
    )
    axes = compose.axis_indices(c.integers("axes", ()) or range(x.rank), x.rank)
    policy = c.choice("keep_aspect_ratio_policy", _POLICIES, "stretch")
    fill = c.real("extrapolation_value", 0.0)
    old = [x.shape[axis] for axis in axes]
    if sizes is not None and sizes.type.size != 0:
        if sizes.producer is None:  # an input of the model; which axes it changes decides the form
            c.b.try_known(sizes)
        new = c.b.dims(sizes)
        require_equal(len(new), len(axes), "the number of sizes")
        targets = _proportional(c, old, new, policy) if policy else list(map(_Target, new))
    else:
        require(scales is not None, "either scales or sizes must be given")
        targets = _scaled(c, old, _known_floats(c, scales, "the scales"))
    if op.coordinates == "tf_crop_and_resize":
        ends = _known_floats(c, roi, "roi")
        require_equal(len(ends), 2 * len(axes), "the length of roi")
        targets = [replace(t, crop=(ends[i], ends[len(axes) + i])) for i, t in enumerate(targets)]
        op = replace(op, fill=fill if x.dtype.kind == "f" else int(fill))
    return _resample(c, x, op, dict(zip(axes, targets, strict=True)))


def upsample(c: NodeContext, x: Value, scales: Value | None = None) -> Value:
    mode = c.choice("mode", _OLD_MODES, "nearest")
    factors = c.reals("scales") if scales is None else _known_floats(c, scales, "the scales")
    targets = dict(enumerate(_scaled(c, x.shape, factors)))
    for rounding, shrinks in (("floor", False), ("ceil", True)):  # as ONNX Runtime has it
        chosen = {axis: t for axis, t in targets.items() if (factors[axis] < 1) == shrinks}
        x = _resample(c, x, ops.Resize2D((1, 1), mode, "asymmetric", rounding), chosen)  # type: ignore[arg-type]
    return x


def _known_floats(c: NodeContext, value: Value | None, subject: str) -> list[float]:
    return [] if value is None else list(map(float, c.known(value, subject).flat))


def _scaled(c: NodeContext, sizes: Sequence[Dim], scales: Sequence[float]) -> list[_Target]:
    require_equal(len(scales), len(sizes), "the number of scales")
    targets = []
    for size, scale in zip(sizes, scales, strict=True):
        require(0 < scale < math.inf, f"a scale must be positive, but is {scale}")
        ratio = Fraction(scale)
        if ratio.denominator <= _EXACT_DENOMINATOR:
            targets.append(_Target(size * ratio.numerator // ratio.denominator, scale))
        else:
            rounded = c.mul(c.cast(c.b.from_dims(size), np.float32), scale)
            targets.append(_Target(maximum(c.dim(c.cast(rounded, np.int64), "the size"), 0), scale))
    return targets


def _proportional(
    c: NodeContext,
    old: Sequence[Dim],
    new: Sequence[Dim],
    policy: Callable[[list[Fraction]], Fraction],
) -> list[_Target]:
    before, after = ([c.fixed(dim, "the size") for dim in dims] for dims in (old, new))
    require(all(before), "an empty image has no aspect ratio")
    scale = policy([Fraction(b, a) for a, b in zip(before, after, strict=True)])
    return [_Target(math.floor(scale * size + Fraction(1, 2)), float(scale)) for size in before]


def _resample(c: NodeContext, x: Value, op: ops.Resize2D, targets: dict[int, _Target]) -> Value:
    """Resize any axes with an operator that knows only a channels-last height and width."""
    changed = {
        axis: target
        for axis, target in targets.items()
        if target not in (_Target(x.shape[axis]), _Target(x.shape[axis], 1.0))
    }
    if not changed:
        return x
    if x.dtype.kind != "f" and op.mode != "nearest":
        limits = np.iinfo(x.dtype)
        real = _resample(c, c.cast(x, np.float32), op, targets)
        rounded = c.apply(ops.Clip(limits.min, limits.max), c.apply(ops.Round(), real))
        return c.cast(rounded, x.dtype)
    if x.rank == 4 and changed.keys() <= {1, 2}:
        return _planes(c, x, op, changed.get(1), changed.get(2))
    if min(changed) >= 2 and (x.rank == 4 or x.rank - 1 in changed):
        moved = {axis - 1: target for axis, target in changed.items()}
        return compose.channels_first(c.b, _resample(c, compose.channels_last(c.b, x), op, moved))
    for axis, target in changed.items():  # every mode is separable
        before, after = x.shape[:axis], x.shape[axis + 1 :]
        line = c.reshape(x, product(before), 1, x.shape[axis], product(after))
        x = c.reshape(_planes(c, line, op, None, target), *before, target.size, *after)
    return x


def _planes(c: NodeContext, x: Value, op: ops.Resize2D, *targets: _Target | None) -> Value:
    height, width = (t or _Target(size) for t, size in zip(targets, x.shape[1:3], strict=True))
    op = replace(op, size=(height.size, width.size))
    if height.scale or width.scale:
        op = replace(op, scales=(height.scale or 1.0, width.scale or 1.0))
    if op.coordinates == "tf_crop_and_resize":
        op = replace(op, crop=(height.crop, width.crop))
    return c.b.add(op, x)


OPERATORS: dict[str, Converter] = {"Resize": resize, "Upsample": upsample}
