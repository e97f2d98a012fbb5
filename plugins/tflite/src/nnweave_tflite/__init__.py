"""Reads and writes TFLite and Circle, and reads nnpackages."""

from typing import TYPE_CHECKING

from nnweave.lazy import exports

if TYPE_CHECKING:
    from nnweave_tflite.interpreter import Interpreter

__all__ = ["Interpreter", "supported_operators"]

# Every load of any format imports this package, so the interpreter waits until it is used.
__getattr__ = exports(__name__, {"interpreter": ["Interpreter"]})

# How an nnpackage is recognized: as a folder, or as a zip archive of one.
MANIFEST = "metadata/MANIFEST"
ZIP_MAGIC = b"PK\x03\x04"


def supported_operators() -> dict[str, list[str]]:
    """The names of the operators that are read, under `tflite`, `circle` and `custom`."""
    from nnweave_tflite.format.codes import CODES
    from nnweave_tflite.read.operators import BUILTIN, CUSTOM

    return {
        "tflite": sorted(name for name in BUILTIN if CODES[name] >= 0),
        "circle": sorted(name for name in BUILTIN if CODES[name] < 0),
        "custom": sorted(CUSTOM),
    }
