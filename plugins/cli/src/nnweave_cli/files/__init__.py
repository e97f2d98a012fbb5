"""Users' files as arrays for a model: .npy, .npz, raw .bin, images and audio."""

from nnweave_cli.files.arrays import StoredArray, open_arrays
from nnweave_cli.files.faults import UnknownFileError
from nnweave_cli.files.fitting import at_rate, from_real, to_real
from nnweave_cli.files.images import ImageOptions, image_layout, pixel_scaling
from nnweave_cli.files.matching import LABEL_KEYS, choose_arrays, read_inputs
from nnweave_cli.files.reading import files_in, holds_input, listed, read_input, read_lines
from nnweave_cli.files.writing import check_target, model_files

__all__ = [
    "LABEL_KEYS",
    "ImageOptions",
    "StoredArray",
    "UnknownFileError",
    "at_rate",
    "check_target",
    "choose_arrays",
    "files_in",
    "from_real",
    "holds_input",
    "image_layout",
    "listed",
    "model_files",
    "open_arrays",
    "pixel_scaling",
    "read_input",
    "read_inputs",
    "read_lines",
    "to_real",
]
