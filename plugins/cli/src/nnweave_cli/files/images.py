"""Fits a picture to an input's size, layout and scaling."""

from __future__ import annotations

import io
import warnings
from dataclasses import dataclass
from typing import IO, TYPE_CHECKING

import numpy as np

from nnweave.errors import InputError
from nnweave.formats import TensorSpec
from nnweave.ir import Array
from nnweave_cli.files.fitting import from_real

if TYPE_CHECKING:
    from PIL import Image

MODES = {1: "L", 3: "RGB", 4: "RGBA"}
ROUNDING_STEPS = 2
"""Publishers round a scale of 1/127.5 to 1/128, and its zero point either way."""
NOT_PICTURES = "BUFR", "EPS", "GRIB", "HDF5", "MPEG", "WMF"
"""Pillow knows these, but cannot decode them, or would hand them to another program."""


@dataclass(frozen=True)
class ImageOptions:
    """How pixels become numbers: black and white go to `range`, then `(x - mean) / std`."""

    range: tuple[float, ...] | None = None
    mean: tuple[float, ...] | None = None
    std: tuple[float, ...] | None = None
    background: str | None = None
    """The colour behind transparent pixels."""
    raw_pixels: bool = False
    """The picture's bytes already are the int8 values, so black is not moved to -128."""

    def __post_init__(self) -> None:
        if self.raw_pixels and (self.range or self.mean or self.std):
            raise InputError("--raw-pixels cannot be combined with --range, --mean or --std")
        if self.range and (len(self.range) != 2 or self.range[0] == self.range[1]):
            raise InputError(f"--range takes two different numbers, LOW,HIGH, not {self.range}")
        if self.std and min(self.std) <= 0:
            raise InputError(f"--std must be positive, but is {self.std}")
        if self.std and max(self.std) < 1 and not self.range:
            raise InputError(
                f"--std {max(self.std)} looks meant for pixels of 0 to 1, but they run to 255; "
                "add --range 0,1 (or --range 0,255 if that is what you mean)"
            )


@dataclass(frozen=True)
class ImageLayout:
    height: int | str
    width: int | str
    channels: int
    channels_first: bool


def open_image(file: IO[bytes]) -> Image.Image | None:
    """With only its header read. `None` if the file is no picture.

    Given a path, Pillow would map the file, and then scramble a grey TIFF that is to be turned.
    """
    from PIL import Image, UnidentifiedImageError

    try:
        # Pillow warns from half of its limit, which the photos of many phones pass.
        with warnings.catch_warnings(action="ignore", category=Image.DecompressionBombWarning):
            image = Image.open(file)
    except UnidentifiedImageError:
        return None
    except Image.DecompressionBombError as error:
        raise InputError(f"it is too large, so scale it down: {error}") from error
    return None if image.format in NOT_PICTURES else image


def image_suffixes() -> list[str]:
    from PIL import Image

    readable = Image.registered_extensions().items()
    return [suffix for suffix, kind in readable if kind in Image.OPEN and kind not in NOT_PICTURES]


def fit_image(image: Image.Image, spec: TensorSpec, options: ImageOptions) -> Array:
    from PIL import Image, ImageOps

    if (layout := image_layout(spec)) is None:
        raise InputError(
            f"it is an image, but {spec} does not show the height, width and 1, 3 or 4 "
            "channels of one; give an .npy file, or fix the dynamic dimensions with --shape"
        )
    ImageOps.exif_transpose(image, in_place=True)
    image = _eight_bit(_from_inks(image))
    if layout.channels != 4:
        image = _opaque(image, options.background)
    width = layout.width if isinstance(layout.width, int) else image.width
    height = layout.height if isinstance(layout.height, int) else image.height
    if image.mode != MODES[layout.channels]:  # converting would copy a large photo regardless
        image = image.convert(MODES[layout.channels])
    image = image.resize((width, height), Image.Resampling.BILINEAR)
    values = _scaled(np.asarray(image).reshape(height, width, -1), spec, options)
    if layout.channels_first:
        values = np.moveaxis(values, -1, 0)
    return np.ascontiguousarray(values.reshape((1, *values.shape)[-len(spec.shape) :]))


def image_layout(spec: TensorSpec) -> ImageLayout | None:
    """Where a grey picture has no channel axis, a leading one doubles as its batch of one."""
    shape = spec.shape
    if len(shape) == 4 and (shape[0] == 1 or isinstance(shape[0], str)):
        shape = shape[1:]
    match shape:
        case (height, width, int(channels)) if channels in MODES and width != 1 != height:
            return ImageLayout(height, width, channels, channels_first=False)
        case (int(channels), height, width) if channels in MODES and width != 1 != height:
            return ImageLayout(height, width, channels, channels_first=True)
        case (str(), int(height), int(width)) if len(spec.shape) == 3 and height > 1:
            return ImageLayout(height, width, 1, channels_first=True)
        case (int(height), int(width)) if height > 1:
            return ImageLayout(height, width, 1, channels_first=True)
    return None


def _from_inks(image: Image.Image) -> Image.Image:
    """What a CMYK picture looks like depends on the inks, which its profile describes."""
    if image.mode != "CMYK" or not (profile := image.info.get("icc_profile")):
        return image
    from PIL import ImageCms

    inks = ImageCms.ImageCmsProfile(io.BytesIO(profile))
    if inks.profile.xcolor_space != "CMYK":  # left over from before the picture was converted
        return image
    screen = ImageCms.createProfile("sRGB")
    return ImageCms.profileToProfile(image, inks, screen, outputMode="RGB") or image


def _eight_bit(image: Image.Image) -> Image.Image:
    """Pillow clips deep grey pixels where it should scale them."""
    if image.mode.startswith("I;16") or (image.mode, image.format) == ("I", "PPM"):
        return image.convert("I").point(lambda level: level / 257 + 0.5).convert("L")
    if image.mode in ("I", "F"):
        raise InputError("its 32-bit pixels have no set white; save it in 8 or 16 bits, or as .npy")
    return image


def _opaque(image: Image.Image, background: str | None) -> Image.Image:
    from PIL import Image

    if not image.has_transparency_data:
        return image
    image = image.convert("RGBA")
    if image.getchannel("A").getextrema()[0] == 255:
        return image
    if background is None:
        raise InputError("it has transparent pixels; say what is behind them: --background white")
    return Image.alpha_composite(Image.new("RGBA", image.size, background), image)


def _takes_plain_pixels(spec: TensorSpec) -> bool:
    """Whether an input's integers are the pixels themselves, from its type's least value."""
    if not spec.quantization:
        return spec.dtype.kind in "iu"
    if spec.dtype.itemsize > 1:
        return False
    if not spec.normalization:
        return True
    # How far black and white, normalised and quantized, lie from the ends of the type.
    mean, std = (np.array(numbers)[:, None] for numbers in spec.normalization)
    if len(mean) != len(std) and 1 not in (len(mean), len(std)):
        return True
    ends, quant = np.array([0, 255]), spec.quantization
    steps = (ends - mean) / std / quant.scales[0] + quant.zero_points[0]
    distance = np.abs(steps - np.iinfo(spec.dtype).min - ends).max()
    # Runtimes that skip the normalisation of integers let files state one that does not fit at all.
    return bool(distance <= ROUNDING_STEPS or distance > 2 * 255)


def _scaled(pixels: Array, spec: TensorSpec, options: ImageOptions) -> Array:
    if not (options.range or options.mean or options.std):
        if options.raw_pixels and spec.dtype == np.int8:
            return pixels.view(np.int8)
        if _takes_plain_pixels(spec):
            return (
                (pixels - 128).view(np.int8) if spec.dtype == np.int8 else pixels.astype(spec.dtype)
            )
    gains, offsets = pixel_scaling(spec, options, pixels.shape[-1])
    return from_real((pixels * gains + offsets).astype(np.float32), spec)


def pixel_scaling(spec: TensorSpec, options: ImageOptions, channels: int) -> tuple[Array, Array]:
    """For each channel, the gain and offset that turn a pixel of 0 to 255 into a real number."""
    mean, std = options.mean, options.std
    if not (options.range or mean or std):
        if spec.quantization and _takes_plain_pixels(spec):
            step, zero = spec.quantization.scale, spec.quantization.zero_point
            mean, std = (zero - np.iinfo(spec.dtype).min,), (1 / step,)
        elif spec.normalization:
            mean, std = spec.normalization
        else:
            raise InputError(
                f"the model does not say how to scale pixels for {spec}; give "
                "--range LOW,HIGH (such as 0,1 or -1,1 or 0,255), or --mean and --std"
            )
    for name, numbers in ("mean", mean), ("std", std):
        if numbers and len(numbers) not in (1, channels):
            raise InputError(f"{name} has {len(numbers)} numbers for {channels} channel(s)")
    low, high = options.range or (0, 255)
    spread = np.broadcast_to(std or 1, channels)
    return (high - low) / 255 / spread, (low - np.array(mean or 0)) / spread
