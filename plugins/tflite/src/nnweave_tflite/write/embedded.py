"""What TFLite Micro and the Ethos-U run of the integer operators that the writer makes.

The tables are of tflite-micro's reference kernels of October 2026, and of Vela 5.3 for the
Ethos-U55 and U65. The U85 takes more.
"""

from collections.abc import Iterator

from nnweave.ir import Graph, Node, Value
from nnweave_tflite.write import lstm
from nnweave_tflite.write.kernels import type_code, versions
from nnweave_tflite.write.lowering import Native
from nnweave_tflite.write.model import lower

_BOTH = (
    "ABS AVERAGE_POOL_2D CONV_2D DEPTHWISE_CONV_2D FULLY_CONNECTED LEAKY_RELU LOGISTIC MAX_POOL_2D "
    "MEAN PAD PADV2 QUANTIZE RELU RELU6 RESIZE_NEAREST_NEIGHBOR RSQRT SOFTMAX SUM TANH "
    "TRANSPOSE_CONV ADD SUB MUL MAXIMUM MINIMUM CONCATENATION RESHAPE SLICE STRIDED_SLICE TRANSPOSE"
)
_BOTH_IN_8_BITS = (
    "BATCH_MATMUL ELU HARD_SWISH MIRROR_PAD PRELU REDUCE_MAX REDUCE_MIN RESIZE_BILINEAR "
    f"SQUARED_DIFFERENCE {lstm.NAME}"
)
_MICRO = versions(
    {
        _BOTH: "q8 q16",
        _BOTH_IN_8_BITS: "q8",
        "BATCH_MATMUL BROADCAST_TO": "q8 q16",
        "ARG_MAX ARG_MIN GATHER": "q8",
        "QUANTIZE": "qu8",
        "ADD MUL MAXIMUM MINIMUM CONCATENATION RESHAPE SLICE": "i32",
    }
)
_NPU = versions({_BOTH: "qu8 q8 q16", f"{_BOTH_IN_8_BITS} EXP GELU LOG ARG_MAX": "q8"})


def embedded_refusals(graph: Graph, has_npu: bool) -> Iterator[str]:
    """Why the file of this graph would not run in integers, beside an Ethos-U or without."""
    for node, name in _operators(graph):
        x = _typed_by(node, name)
        result = node.outputs[0]
        if any(value.dtype.kind == "f" for value in (*node.inputs, *node.outputs)):
            yield f"{name} of {result} would compute in float"
        elif has_npu and _is_for_npu(node, name):
            continue
        elif (name, type_code(x.type)) not in _MICRO:
            yield f"{name} has no kernel for {x}"
        elif any(v.dtype == "int64" and v.data is None for v in (*node.inputs, *node.outputs)):
            yield f"{name} of {result} has no kernel for int64"


def host_operators(graph: Graph) -> list[str]:
    """The kinds of operator that an Ethos-U55 leaves to its host. Extreme sizes may add more."""
    kinds = [name for node, name in _operators(graph) if not _is_for_npu(node, name)]
    has_variables = lstm.with_lstm_operators(graph).states
    return [*dict.fromkeys(kinds), *["READ_VARIABLE", "ASSIGN_VARIABLE"] * bool(has_variables)]


def _operators(graph: Graph) -> list[tuple[Node, str]]:
    nodes = lower(lstm.with_lstm_operators(graph)).all_nodes()
    return [(node, node.op.name) for node in nodes if isinstance(node.op, Native)]


def _typed_by(node: Node, name: str) -> Value:
    return node.inputs[2 if name == "TRANSPOSE_CONV" else 0]


def _is_for_npu(node: Node, name: str) -> bool:
    assert isinstance(node.op, Native)
    x, y, options = _typed_by(node, name), node.outputs[0], node.op.options
    if (name, type_code(x.type)) not in _NPU:
        return False
    stride: int = max(options.get("stride_h", 1), options.get("stride_w", 1))
    match name:
        case "CONV_2D" | "MAX_POOL_2D":
            return stride <= 3 or options["padding"] == "VALID"
        case "AVERAGE_POOL_2D":
            window: int = max(options["filter_height"], options["filter_width"])
            return options["padding"] == "VALID" or (stride <= 3 and window <= 8)
        case "DEPTHWISE_CONV_2D":
            return stride <= 3
        case "TRANSPOSE_CONV":
            return stride <= 2
        case "RESIZE_BILINEAR" | "RESIZE_NEAREST_NEIGHBOR":
            (_, height, width, _), size = x.shape, y.shape[1:3]
            is_centred = name == "RESIZE_BILINEAR" and options["half_pixel_centers"]
            edge = int(options["align_corners"])
            factors = (1, 2) if is_centred else (1, 2, 4, 8)
            sizes = [((height - edge) * f + edge, (width - edge) * f + edge) for f in factors]
            return (height, width) == (1, 1) or size in sizes
        case "MEAN":
            batch, *image = (1, 1, 1, 1, *x.shape)[-4:]
            return x.rank <= 4 and batch == 1 and (y.shape[-1] == x.shape[-1] or 1 in image)
        case "STRIDED_SLICE":
            steps = node.inputs[3].data
            return steps is not None and steps.min() > 0 and steps[-1] == 1
    return True
