"""Users' files as arrays for a model: .npy, .npz, raw .bin, images and audio."""

from nnweave_cli.files.arrays import StoredArray, open_arrays
from nnweave_cli.files.faults import UnknownFileError
from nnweave_cli.files.images import ImageOptions
from nnweave_cli.files.matching import read_inputs
from nnweave_cli.files.reading import holds_input, read_input, read_lines
from nnweave_cli.files.writing import check_target, model_files

__all__ = [
    "ImageOptions",
    "StoredArray",
    "UnknownFileError",
    "check_target",
    "holds_input",
    "model_files",
    "open_arrays",
    "read_input",
    "read_inputs",
    "read_lines",
]
