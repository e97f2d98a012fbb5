"""Makes a picture of an output."""

import io
from dataclasses import replace

import numpy as np

from nnweave.errors import InputError
from nnweave.formats import TensorSpec
from nnweave.ir import Array
from nnweave_cli.files.fitting import to_real
from nnweave_cli.files.images import image_layout

PICTURE_SUFFIXES = (".png", ".jpg", ".jpeg", ".bmp", ".gif", ".tif", ".tiff", ".webp")
WITH_TRANSPARENCY = (".png", ".tif", ".tiff", ".webp")
USUAL_RANGES = ((0, 1), (-1, 1), (0, 255))
OVERSHOOT = 0.15
"""Networks that draw pictures pass the ends of their range by up to about this share of it."""


def value_range(values: Array, spec: TensorSpec) -> tuple[float, float]:
    """Black and white: a usual range that the values fit, or else their least and greatest."""
    real = to_real(values, spec)
    least, most = float(real.min()), float(real.max())
    if real.dtype.kind in "iu" and least >= 0 and most <= 255:
        return 0, 255  # pixels or class numbers, which stay as they are
    for low, high in USUAL_RANGES:
        margin = OVERSHOOT * (high - low)
        # Logits and depths lie within 0 to 255 too, but would all come out nearly black.
        if least >= low - margin and most <= high + margin and (high == 1 or most > margin):
            return low, high
    return (least, most) if least < most else (min(least, 0), max(most, 0))


def encode_picture(
    values: Array, spec: TensorSpec, suffix: str, ends: tuple[float, ...] | None
) -> bytes:
    """Eight bits a channel. `ends` are the values that become black and white."""
    from PIL import Image

    layout = image_layout(replace(spec, shape=values.shape))
    if layout is None or not values.size:
        raise InputError(f"{spec} is not one picture of 1, 3 or 4 channels; use .npy")
    if layout.channels == 4 and suffix not in WITH_TRANSPARENCY:
        raise InputError(f"it cannot hold the 4 channels of {spec}; use .png")
    real = to_real(values, spec).astype(float)
    if not np.isfinite(real).all():
        raise InputError(f'"{spec.name}" holds NaN or an infinity, which has no colour; use .npy')
    black, white = ends or value_range(values, spec)
    pixels = np.rint((real - black) * (255 / (white - black))).clip(0, 255).astype(np.uint8)
    if layout.channels_first:
        pixels = np.moveaxis(pixels.reshape(-1, *pixels.shape[-2:]), 0, -1)
    pixels = pixels.reshape(pixels.shape[-3:])
    image = Image.fromarray(pixels[..., 0] if layout.channels == 1 else pixels)
    file = io.BytesIO()
    try:
        image.save(file, Image.registered_extensions()[suffix], lossless=True, exact=True)
    except (OSError, ValueError) as error:
        raise InputError(f"it cannot hold {spec}: {error}") from error
    return file.getvalue()
