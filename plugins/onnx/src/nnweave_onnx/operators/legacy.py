"""The forms that operators had before opset 7. Each is built by its own rules, or refused."""

from collections.abc import Callable

from nnweave import compose
from nnweave.errors import UnsupportedError
from nnweave.ir import Value, require
from nnweave_onnx.context import Converter, NodeContext, Results
from nnweave_onnx.operators.activations import named_activation

FIRST_MODERN_OPSET = 7

_BROADCASTING = ("Add", "And", "Div", "Equal", "Greater", "Less", "Mul", "Or", "Pow", "Sub", "Xor")

_UNSUPPORTED: dict[str, Callable[[NodeContext], bool]] = {
    **dict.fromkeys(("BatchNormalization", "Dropout"), lambda c: not c.flag("is_test", True)),
    **dict.fromkeys(("GlobalLpPool", "LpPool"), lambda c: _holds(c, "p", float)),
    "Cast": lambda c: _holds(c, "to", str),
    "Pad": lambda c: "paddings" in c.attributes,
    "Reshape": lambda c: "shape" in c.attributes,
    "Split": lambda c: len(c.inputs) > 1 and c.inputs[1] is not None and "float" in c.element(1),
    "Tile": lambda c: len(c.inputs) > 2,
    "Upsample": lambda c: "height_scale" in c.attributes,
}
"""Whether a node has a form that was dropped, or asks for training."""


def convert(c: NodeContext, converter: Converter, *inputs: Value | None) -> Results:
    """Build a node of an early opset with the converter for the later ones."""
    c.ignore("consumed_inputs", "output_sequence")  # hints about memory and about unused outputs
    match c.name, inputs:
        case name, (Value() as a, Value() as b) if name in _BROADCASTING:
            axis = c.integer("axis", None)
            if c.flag("broadcast") and axis is not None:
                return converter(c, a, _from_axis(c, b, axis, like=a))
        case "PRelu", (Value() as x, Value() as slope) if _is_per_channel(slope, x):
            return converter(c, x, _from_axis(c, slope, 1, like=x))
        case "Gemm", _:
            c.ignore("broadcast")  # without it, C already has the product's shape
        case "Concat", _ if "axis" not in c.attributes:
            return compose.concat(c.b, [x for x in inputs if x], 1)
        case "Selu", (Value() as x,) if c.opset < 6:
            parameters = c.real("alpha", 1.6732), c.real("gamma", 1.0507)
            return named_activation("Selu", parameters)(c.b, x)
    return converter(c, *inputs)


def refuse_unsupported(c: NodeContext) -> None:
    if c.name in _UNSUPPORTED and _UNSUPPORTED[c.name](c):
        raise UnsupportedError(
            f"this form of {c.name} in opset {c.opset} is not supported; "
            f"export the model for inference with opset {FIRST_MODERN_OPSET} or later"
        )


def _holds(c: NodeContext, name: str, kind: type) -> bool:
    return name in c.attributes and isinstance(c.attribute(name), kind)


def _is_per_channel(slope: Value, x: Value) -> bool:
    """A vector that cannot fit the channels is left to today's broadcasting."""
    if slope.rank != 1 or x.rank < 2:
        return False
    return not isinstance(x.shape[1], int) or slope.shape[0] == x.shape[1]


def _from_axis(c: NodeContext, x: Value, axis: int, like: Value) -> Value:
    """`x`, shaped so that its axes meet those of `like` from `axis` on."""
    if x.type.size == 1:
        return c.reshape(x)
    spare = like.rank - compose.axis_index(axis, like.rank) - x.rank
    require(spare >= 0, f"{x} does not fit {like} from axis {axis}")
    return c.reshape(x, *x.shape, *[1] * spare)
