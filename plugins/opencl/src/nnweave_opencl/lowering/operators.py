"""The operators that the opencl backend has kernels for."""

from functools import cache

from nnweave import composites, ops
from nnweave.compiler.lowering import (
    COMMON_OPERATORS,
    Fusion,
    Operators,
    Registration,
    lower_lines,
    needs_float32,
    packed_objection,
    weights_objection,
)
from nnweave.compiler.rules import (
    Float64Sum,
    FusedAttention,
    IntegerSum,
    SumPool2D,
    add_computed_bias,
    add_packed_bias,
    average_by_sum,
    convolve_by_phase,
    fourier_objection,
    fuse_composite,
    mean_by_sum,
    mean_in_float32,
    repeat_channels,
    scale_after_product,
    softmax_on_last_axis,
    spell_softmax,
    spell_sum,
    split_requantization,
    transform_by_products,
)
from nnweave_opencl.lowering.attention import (
    fuse_narrow_products,
    heads_objection,
    lower_attention,
)
from nnweave_opencl.lowering.context import GpuContext
from nnweave_opencl.lowering.halves import halving_rule
from nnweave_opencl.lowering.linear import (
    lower_convolution,
    lower_fully_connected,
    lower_matmul,
    lower_packed_gather,
    lower_packed_product,
)
from nnweave_opencl.lowering.reductions import (
    lower_reduction,
    lower_rows,
    lower_scatter_apart,
    lower_search,
)
from nnweave_opencl.lowering.windows import lower_pool
from nnweave_opencl.target import Target

_EPILOGUE = Fusion(takes_epilogue=True)
_WEIGHTED_RULES = (scale_after_product, halving_rule, add_computed_bias, split_requantization)
_SOFTMAX_RULES = (softmax_on_last_axis, spell_softmax)


@cache
def operators_for(target: Target) -> Operators[GpuContext]:
    mean_rules = [mean_by_sum] if target.has_float64 else [mean_in_float32, mean_by_sum]
    operators = Operators[GpuContext](COMMON_OPERATORS)
    operators |= {
        ops.Conv2D: Registration(
            lower_convolution, _EPILOGUE, (repeat_channels, *_WEIGHTED_RULES), weights_objection
        ),
        ops.ConvTranspose2D: Registration(rules=[convolve_by_phase], check=weights_objection),
        ops.FullyConnected: Registration(
            lower_fully_connected, _EPILOGUE, _WEIGHTED_RULES, weights_objection
        ),
        ops.MatMul: Registration(
            lower_matmul, _EPILOGUE, [split_requantization, fuse_narrow_products]
        ),
        composites.PackedFullyConnected: Registration(
            lower_packed_product, _EPILOGUE, [add_packed_bias], packed_objection
        ),
        composites.PackedGather: Registration(lower_packed_gather, check=packed_objection),
        composites.Attention: Registration(rules=[fuse_composite], check=heads_objection),
        FusedAttention: Registration(lower_attention),
        ops.MaxPool2D: Registration(lower_pool, _EPILOGUE),
        ops.AveragePool2D: Registration(rules=[average_by_sum]),
        SumPool2D: Registration(lower_pool, _EPILOGUE),
        ops.ReduceMean: Registration(rules=mean_rules),
        ops.ReduceSum: Registration(lower_reduction, _EPILOGUE, [spell_sum]),
        ops.ReduceProd: Registration(lower_reduction, _EPILOGUE),
        ops.ReduceMax: Registration(lower_reduction, _EPILOGUE),
        ops.ReduceMin: Registration(lower_reduction, _EPILOGUE),
        IntegerSum: Registration(lower_reduction, _EPILOGUE),
        Float64Sum: Registration(lower_reduction, _EPILOGUE),
        ops.Softmax: Registration(lower_rows, _EPILOGUE, _SOFTMAX_RULES, needs_float32),
        ops.Normalize: Registration(lower_rows, _EPILOGUE, check=needs_float32),
        ops.ArgExtreme: Registration(lower_search),
        ops.TopK: Registration(lower_lines),
        ops.CumSum: Registration(lower_lines),
        ops.ScatterElements: Registration(lower_scatter_apart),
        ops.ScatterND: Registration(lower_scatter_apart),
        ops.Fft: Registration(rules=[transform_by_products], check=fourier_objection),
    }
    return operators
