"""What the device runs, and why it declines the rest."""

from nnweave import ops
from nnweave.backend import ILayerSupport, Refusal
from nnweave.ir import Node, Value, float32, int8, uint8

MAX_RANK = 4
OPERATORS = frozenset(
    {
        *(ops.Conv2D, ops.ConvTranspose2D, ops.FullyConnected),
        *(ops.MaxPool2D, ops.AveragePool2D, ops.Resize2D),
        *(ops.Add, ops.Sub, ops.Mul, ops.Div, ops.Minimum, ops.Maximum, ops.PRelu),
        *(ops.Clip, ops.Sigmoid, ops.Tanh, ops.HardSwish, ops.LeakyRelu, ops.Softmax),
        *(ops.ReduceMean, ops.ReduceMax, ops.Quantize, ops.Dequantize),
        *(ops.Concat, ops.Pad, ops.Reshape, ops.Slice, ops.Transpose),
    }
)


class LayerSupport(ILayerSupport):
    def check(self, node: Node) -> Refusal | None:
        if type(node.op) not in OPERATORS:
            return Refusal(f"has no kernel for {node.op.kind}")
        tensors = node.inputs
        if isinstance(node.op, ops.Weighted):
            x, weights, _ = node.inputs
            if weights.quant and not x.quant:
                return Refusal("does not mix float inputs with quantized weights")
            if weights.quant and weights.dtype.itemsize > 1:
                return Refusal(f"needs 8-bit weights, got {weights.dtype}")
            if 0 in weights.shape:
                return Refusal("needs at least one channel")
            tensors = (x,)
        return next(filter(None, map(_check_tensor, (*tensors, *node.outputs))), None)


def _check_tensor(value: Value) -> Refusal | None:
    if value.dtype not in ((int8, uint8) if value.quant else (float32,)):
        return Refusal(f"needs float32, or quantized int8 or uint8, got {value.dtype}")
    if value.quant and value.quant.axis is not None:
        return Refusal("takes a scale for each channel only on weights")
    if value.rank > MAX_RANK:
        return Refusal(f"takes up to {MAX_RANK} axes, got {value.rank}")
    return None
