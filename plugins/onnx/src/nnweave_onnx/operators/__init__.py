"""The operators that map into the IR, by name. Each module holds one family and its rows."""

import sys
from collections.abc import Container

from nnweave_onnx.context import Converter
from nnweave_onnx.operators import (
    attention,
    caches,
    classical,
    control,
    convolutions,
    elementwise,
    fourier,
    generators,
    indexing,
    integer_products,
    matrices,
    movement,
    norms,
    packed_weights,
    pools,
    qlinear,
    quantization,
    recurrent,
    reductions,
    resize,
    rotary,
    sampling,
    sequences,
)

NEWEST_OPSET = 29

OPERATORS: dict[str, Converter] = (
    attention.OPERATORS
    | caches.OPERATORS
    | classical.OPERATORS
    | control.OPERATORS
    | convolutions.OPERATORS
    | elementwise.OPERATORS
    | fourier.OPERATORS
    | generators.OPERATORS
    | indexing.OPERATORS
    | integer_products.OPERATORS
    | matrices.OPERATORS
    | movement.OPERATORS
    | norms.OPERATORS
    | packed_weights.OPERATORS
    | pools.OPERATORS
    | qlinear.OPERATORS
    | quantization.OPERATORS
    | recurrent.OPERATORS
    | reductions.OPERATORS
    | resize.OPERATORS
    | rotary.OPERATORS
    | sampling.OPERATORS
    | sequences.OPERATORS
)

ALSO_FUNCTIONS = {"Attention"}
"""Those that stand in for a function of the standard, which a custom operator may replace."""

BOXED_INPUTS: dict[str, Container[int]] = {
    **dict.fromkeys(("ConcatFromSequence", "SequenceAt", "SequenceInsert", "SequenceLength"), (0,)),
    "Identity": (0,),
    "ai.onnx.ml.DictVectorizer": (0,),
    "Loop": range(2, sys.maxsize),
    "SequenceMap": range(sys.maxsize),
}
"""The positions at which operators take sequences, maps and optionals."""

TAKE_ANY_ELEMENT = {
    *BOXED_INPUTS,
    *("Compress", "Concat", "Expand", "Flatten", "Gather", "GatherElements", "GatherND"),
    *("Reshape", "Scan", "Shape", "Size", "Slice", "Split", "Squeeze", "Tile", "Transpose"),
    "Unsqueeze",
    *(f"ai.onnx.ml.{kind}Encoder" for kind in ("Label", "OneHot")),
    *("ai.onnx.ml.ArrayFeatureExtractor", "ai.onnx.ml.CategoryMapper"),
}
"""The operators that also take strings and complex numbers."""
