"""The operators that the cpu backend has kernels for, and why it declines some of their nodes."""

from nnweave import ops
from nnweave.compiler.kernels import Kernel
from nnweave.compiler.lowering import (
    COMMON_OPERATORS,
    TYPICAL_EXTENT,
    Fusion,
    Group,
    Operators,
    Registration,
    attention_objection,
    lower_while,
    needs_float32,
    needs_steady_sizes,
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
    fuse_products,
    is_depthwise,
    is_separable,
    mean_by_sum,
    multiply_by_computed_weights,
    pad_first,
    pool_by_shifting,
    repeat_channels,
    resample_by_axis,
    softmax_on_last_axis,
    spell_softmax,
    spell_sum,
    split_requantization,
    transform_by_products,
)
from nnweave.composites import Attention, LogSoftmax, PackedFullyConnected, PackedGather
from nnweave.ir import Bindings, Node, symbols_of
from nnweave_cpu.lowering.attention import lower_attention
from nnweave_cpu.lowering.context import CpuContext
from nnweave_cpu.lowering.dynamic_range import dynamic_range_rule
from nnweave_cpu.lowering.group_norm import (
    ChannelMoments,
    ChannelsLast,
    drop_round_trip,
    group_norm_rule,
    lower_channels_last,
    lower_moments,
)
from nnweave_cpu.lowering.linear import lower_convolution, lower_fully_connected, lower_matmul
from nnweave_cpu.lowering.long_reductions import lower_partial_reductions, partial_reductions_rule
from nnweave_cpu.lowering.panels import lower_packed_gather, lower_packed_product
from nnweave_cpu.lowering.private_ops import PaddedSelection, PartialReductions, WinogradConv
from nnweave_cpu.lowering.reductions import lower_reduction, lower_rows
from nnweave_cpu.lowering.serial import (
    lower_running_sum,
    lower_search,
    lower_selection,
    lower_top_k,
    lower_vector_scatter,
)
from nnweave_cpu.lowering.trees import lower_trees
from nnweave_cpu.lowering.widening import widening_rule
from nnweave_cpu.lowering.windows import lower_depthwise, lower_pool
from nnweave_cpu.lowering.winograd import lower_winograd
from nnweave_cpu.lowering.winograd_rules import winograd_rule

MAX_SPREAD = 32
"""How many times larger zeros may make an image."""
SMALL_BORDER = 1 << 24


def _weights_objection(node: Node) -> str | None:
    if reason := weights_objection(node):
        return reason
    if isinstance(node.op, ops.Conv2D) and not is_depthwise(node) and _has_vast_border(node):
        return "would write out a padding that dwarfs the image and the result"
    return None


def _has_vast_border(node: Node) -> bool:
    assert isinstance(node.op, ops.Conv2D)
    x, y, ((top, bottom), (left, right)) = node.inputs[0], node.output, node.op.pads
    batch, height, width, depth = x.shape
    padded = batch * (top + height + bottom) * (left + width + right) * depth
    useful = x.type.size + y.type.size
    typical = Bindings(dict.fromkeys(symbols_of((padded, useful)), TYPICAL_EXTENT))
    return typical(padded) > max(MAX_SPREAD * typical(useful), SMALL_BORDER)


def _resize_objection(node: Node) -> str | None:
    return None if is_separable(node) else _RESIZE.check(node)


def _lower_any_convolution(c: CpuContext, group: Group) -> Kernel:
    return lower_depthwise(c, group) if is_depthwise(group.head) else lower_convolution(c, group)


_EPILOGUE = Fusion(takes_epilogue=True)
# A pool on a shortcut would otherwise come between the stages of a pipeline.
_POOL = Fusion(takes_epilogue=True, runs_early=lambda node: node.inputs[0].only_user is None)

_CONVOLUTION_RULES = (
    dynamic_range_rule,
    add_computed_bias,
    repeat_channels,
    split_requantization,
    winograd_rule,
    widening_rule,
    pad_first,
)
_FULLY_CONNECTED_RULES = (
    dynamic_range_rule,
    add_computed_bias,
    multiply_by_computed_weights,
    split_requantization,
)
_SOFTMAX_RULES = (softmax_on_last_axis, spell_softmax)
_RESIZE = COMMON_OPERATORS[ops.Resize2D]

OPERATORS = Operators[CpuContext](COMMON_OPERATORS)
OPERATORS |= {
    ops.Conv2D: Registration(
        _lower_any_convolution, _EPILOGUE, _CONVOLUTION_RULES, _weights_objection
    ),
    ops.ConvTranspose2D: Registration(rules=[convolve_by_phase], check=_weights_objection),
    WinogradConv: Registration(lower_winograd, _EPILOGUE),
    ops.FullyConnected: Registration(
        lower_fully_connected, _EPILOGUE, _FULLY_CONNECTED_RULES, _weights_objection
    ),
    PackedFullyConnected: Registration(
        lower_packed_product, _EPILOGUE, [add_packed_bias], packed_objection
    ),
    PackedGather: Registration(lower_packed_gather, check=packed_objection),
    ops.MatMul: Registration(lower_matmul, _EPILOGUE, [fuse_products, split_requantization]),
    Attention: Registration(rules=[fuse_composite], check=attention_objection),
    FusedAttention: Registration(lower_attention),
    ops.MaxPool2D: Registration(lower_pool, _POOL, [pool_by_shifting]),
    ops.AveragePool2D: Registration(rules=[average_by_sum]),
    SumPool2D: Registration(lower_pool, _POOL, [pool_by_shifting]),
    ops.ReduceMean: Registration(rules=[mean_by_sum]),
    ops.ReduceSum: Registration(lower_reduction, _EPILOGUE, [spell_sum, partial_reductions_rule]),
    ops.ReduceProd: Registration(lower_reduction, _EPILOGUE),
    ops.ReduceMax: Registration(lower_reduction, _EPILOGUE, [partial_reductions_rule]),
    ops.ReduceMin: Registration(lower_reduction, _EPILOGUE, [partial_reductions_rule]),
    PartialReductions: Registration(lower_partial_reductions),
    IntegerSum: Registration(lower_reduction, _EPILOGUE),
    Float64Sum: Registration(lower_reduction, _EPILOGUE),
    ops.Softmax: Registration(lower_rows, _EPILOGUE, _SOFTMAX_RULES, needs_float32),
    LogSoftmax: Registration(lower_rows, _EPILOGUE, [softmax_on_last_axis], needs_float32),
    ops.Normalize: Registration(lower_rows, _EPILOGUE, [group_norm_rule], needs_float32),
    ops.Reshape: Registration(rules=[drop_round_trip]),
    ChannelMoments: Registration(lower_moments),
    ChannelsLast: Registration(lower_channels_last, _EPILOGUE),
    ops.ArgMax: Registration(lower_search),
    ops.ArgMin: Registration(lower_search),
    ops.TopK: Registration(lower_top_k),
    ops.CumSum: Registration(lower_running_sum),
    ops.ScatterElements: Registration(lower_vector_scatter),
    ops.ScatterND: Registration(lower_vector_scatter),
    ops.Resize2D: Registration(rules=[resample_by_axis, *_RESIZE.rules], check=_resize_objection),
    ops.Fft: Registration(rules=[transform_by_products], check=fourier_objection),
    ops.While: Registration(lower_while, check=needs_steady_sizes),
    ops.TreeEnsemble: Registration(lower_trees),
    # These two decide a size, so each is compiled alone, as a `PaddedSelection`.
    ops.NonZero: Registration(),
    ops.NonMaxSuppression: Registration(),
    PaddedSelection: Registration(lower_selection),
}
