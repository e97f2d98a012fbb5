"""Writes graphs as files.

In reading order: `model` drives, `lowering` turns each IR operator into the format's own by the
`RULES` of its family's module, `kernels` says which types those take, and `assembly` lays them out.
`signs` and `integer_formulas` keep integers where a kernel is lacking, and `widening` is the last
resort. `entries` and `metadata` keep what the model's own file said beside its graphs.
"""

from nnweave_tflite.write.elementwise import FIXED_OUTPUTS
from nnweave_tflite.write.embedded import embedded_refusals, host_operators
from nnweave_tflite.write.lstm import quantize_lstms
from nnweave_tflite.write.lstm_pattern import find_lstms

__all__ = [
    "FIXED_OUTPUTS",
    "embedded_refusals",
    "find_lstms",
    "host_operators",
    "quantize_lstms",
]
