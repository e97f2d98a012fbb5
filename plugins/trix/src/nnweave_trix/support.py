"""The device's instruction set: which nodes any such device can run, whatever its size."""

from collections.abc import Iterator

from nnweave import ops
from nnweave.ir import Node, Operator, Value, int8, int16, uint8

MAX_RANK = 4
MAX_OPERAND = (1 << 31) - 1

_KINDS: tuple[type[Operator], ...] = (
    *(ops.Conv2D, ops.FullyConnected, ops.MaxPool2D, ops.AveragePool2D, ops.Resize2D),
    *(ops.Add, ops.Sub, ops.Mul, ops.Minimum, ops.Maximum, ops.PRelu, ops.Clip, ops.Quantize),
    *(ops.Sigmoid, ops.Tanh, ops.HardSwish, ops.LeakyRelu, ops.Elu, ops.Gelu, ops.Exp, ops.Abs),
    *(ops.ReduceMean, ops.ReduceSum, ops.ReduceMax, ops.ReduceMin, ops.Softmax),
    *(ops.Concat, ops.Pad, ops.Reshape, ops.Slice, ops.Transpose),
)
INSTRUCTIONS = {kind.__name__: kind for kind in _KINDS}


def objection(node: Node) -> str | None:
    """Why the node is no instruction, leaving aside whether its sizes are fixed."""
    op, tensors = node.op, node.inputs
    if type(op) not in _KINDS:
        return f"has no instruction for {op.kind}"
    if isinstance(op, ops.Weighted):
        tensors, parameters = node.inputs[:1], node.inputs[1:]
        if any(value.data is None for value in parameters):
            return "needs constant weights"
    if reason := next(filter(None, map(tensor_objection, (*tensors, *node.outputs))), None):
        return reason
    if isinstance(op, ops.Weighted) and 0 in node.inputs[1].shape:
        return "takes no empty tensors"
    if isinstance(op, ops.Resize2D) and (op.mode == "cubic" or op.antialias or op.crop):
        return "resizes only by nearest and linear, with no crop or antialiasing"
    if any(abs(number) > MAX_OPERAND for number in _integers(*op.attributes.values())):
        return "takes sizes and steps of up to 31 bits"
    return None


def tensor_objection(value: Value) -> str | None:
    if not value.quant or value.dtype not in (int8, uint8, int16):
        plain = "" if value.quant or value.dtype.kind == "f" else "plain "
        return f"needs quantized int8, uint8 or int16, got {plain}{value.dtype}"
    if value.quant.axis is not None:
        return "takes a scale for each channel only on weights"
    if value.rank > MAX_RANK:
        return f"takes up to {MAX_RANK} axes, got {value.rank}"
    return "takes no empty tensors" if 0 in value.shape else None


def _integers(*attributes: object) -> Iterator[int]:
    for attribute in attributes:
        if isinstance(attribute, tuple):
            yield from _integers(*attribute)
        elif isinstance(attribute, int):
            yield attribute
