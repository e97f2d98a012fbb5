"""Rewrite rules that leave a backend few operators to write kernels for, and those operators."""

from nnweave.compiler.rules.attention import (
    FusedAttention,
    IfUndefined,
    fuse_composite,
    fuse_products,
)
from nnweave.compiler.rules.fourier import fourier_objection, transform_by_products
from nnweave.compiler.rules.linear import (
    add_computed_bias,
    add_packed_bias,
    is_depthwise,
    multiply_by_computed_weights,
    pad_first,
    repeat_channels,
)
from nnweave.compiler.rules.private_ops import Float64Sum, FusedGather, IntegerSum, SumPool2D
from nnweave.compiler.rules.quantized import (
    scale_after_product,
    scaled,
    spell_softmax,
    spell_sum,
    split_requantization,
    store,
)
from nnweave.compiler.rules.reductions import (
    average_by_sum,
    mean_by_sum,
    mean_in_float32,
    pool_by_shifting,
    softmax_on_last_axis,
)
from nnweave.compiler.rules.resampling import is_separable, resample_by_axis
from nnweave.compiler.rules.transposed import convolve_by_phase

__all__ = [
    "Float64Sum",
    "FusedAttention",
    "FusedGather",
    "IfUndefined",
    "IntegerSum",
    "SumPool2D",
    "add_computed_bias",
    "add_packed_bias",
    "average_by_sum",
    "convolve_by_phase",
    "fourier_objection",
    "fuse_composite",
    "fuse_products",
    "is_depthwise",
    "is_separable",
    "mean_by_sum",
    "mean_in_float32",
    "multiply_by_computed_weights",
    "pad_first",
    "pool_by_shifting",
    "repeat_channels",
    "resample_by_axis",
    "scale_after_product",
    "scaled",
    "softmax_on_last_axis",
    "spell_softmax",
    "spell_sum",
    "split_requantization",
    "store",
    "transform_by_products",
]
