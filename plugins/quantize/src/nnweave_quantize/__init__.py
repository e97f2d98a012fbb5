"""Calibration, quantization and error analysis.

Every load of a model imports this package as a plugin, so its parts wait until they are used.
"""

from typing import TYPE_CHECKING

from nnweave.lazy import exports

if TYPE_CHECKING:
    from nnweave_quantize.accuracy import Accuracy, evaluate
    from nnweave_quantize.calibration import calibrate
    from nnweave_quantize.comparison import Comparison, compare
    from nnweave_quantize.conversion import convert
    from nnweave_quantize.data import Dataset
    from nnweave_quantize.models import Model
    from nnweave_quantize.quantizer import Quantized, quantize
    from nnweave_quantize.recording import read_minmax, record_minmax
    from nnweave_quantize.statistics import Statistics
    from nnweave_quantize.verdict import Verdict

__all__ = [
    "Accuracy",
    "Comparison",
    "Dataset",
    "Model",
    "Quantized",
    "Statistics",
    "Verdict",
    "calibrate",
    "compare",
    "convert",
    "evaluate",
    "quantize",
    "read_minmax",
    "record_minmax",
]

_MODULES = {
    "accuracy": ["Accuracy", "evaluate"],
    "calibration": ["calibrate"],
    "comparison": ["Comparison", "compare"],
    "conversion": ["convert"],
    "data": ["Dataset"],
    "models": ["Model"],
    "quantizer": ["Quantized", "quantize"],
    "verdict": ["Verdict"],
    "recording": ["read_minmax", "record_minmax"],
    "statistics": ["Statistics"],
}
__getattr__ = exports(__name__, _MODULES)
