"""The builtin operators that are one IR operator each. The reader and the writer share them."""

from collections.abc import Mapping
from typing import Literal

from nnweave import ops
from nnweave.ir import Dim, Operator

ACTIVATIONS = {
    "RELU": ops.Clip(0.0),
    "RELU6": ops.Clip(0.0, 6.0),
    "RELU_N1_TO_1": ops.Clip(-1.0, 1.0),
}
"""Clamps that are operators, and can also be fused into another."""

CLAMPS = ACTIVATIONS | {"RELU_0_TO_1": ops.Clip(0.0, 1.0)}

UNARY: dict[str, type[ops.Unary]] = {
    "ABS": ops.Abs,
    "CEIL": ops.Ceil,
    "COS": ops.Cos,
    "ELU": ops.Elu,
    "EXP": ops.Exp,
    "FLOOR": ops.Floor,
    "GELU": ops.Gelu,
    "HARD_SWISH": ops.HardSwish,
    "LEAKY_RELU": ops.LeakyRelu,
    "LOG": ops.Log,
    "LOGICAL_NOT": ops.Not,
    "LOGISTIC": ops.Sigmoid,
    "NEG": ops.Neg,
    "ROUND": ops.Round,
    "RSQRT": ops.Rsqrt,
    "SIGN": ops.Sign,
    "SIN": ops.Sin,
    "SQRT": ops.Sqrt,
    "TANH": ops.Tanh,
}

ATTRIBUTES = {"GELU": {"approximate": "approximate"}, "LEAKY_RELU": {"alpha": "slope"}}
"""For the unary operators that have options: the IR's attribute for each."""

BINARY: dict[str, type[ops.Binary]] = {
    "ADD": ops.Add,
    "ATAN2": ops.Atan2,
    "BITWISE_XOR": ops.Xor,
    "DIV": ops.Div,
    "FLOOR_DIV": ops.FloorDiv,
    "FLOOR_MOD": ops.FloorMod,
    "LOGICAL_AND": ops.And,
    "LOGICAL_OR": ops.Or,
    "MAXIMUM": ops.Maximum,
    "MINIMUM": ops.Minimum,
    "MUL": ops.Mul,
    "POW": ops.Pow,
    "PRELU": ops.PRelu,
    "RIGHT_SHIFT": ops.ShiftRight,
    "SQUARED_DIFFERENCE": ops.SquaredDifference,
    "SUB": ops.Sub,
}

COMPARISONS: dict[str, type[ops.Comparison]] = {
    "EQUAL": ops.Equal,
    "LESS": ops.Less,
    "LESS_EQUAL": ops.LessEqual,
    "NOT_EQUAL": ops.NotEqual,
}

REDUCTIONS: dict[str, type[ops.Reduce]] = {
    "MEAN": ops.ReduceMean,
    "REDUCE_MAX": ops.ReduceMax,
    "REDUCE_MIN": ops.ReduceMin,
    "REDUCE_PROD": ops.ReduceProd,
    "SUM": ops.ReduceSum,
}

BOOLEAN_REDUCTIONS: dict[str, type[ops.Reduce]] = {
    "REDUCE_ALL": ops.ReduceMin,
    "REDUCE_ANY": ops.ReduceMax,
}

POSITIONS: dict[str, type[ops.ArgExtreme]] = {"ARG_MAX": ops.ArgMax, "ARG_MIN": ops.ArgMin}


def name_in(table: Mapping[str, type[Operator]], op: Operator) -> str:
    return next(name for name, kind in table.items() if kind is type(op))


def resize_operator(
    size: tuple[Dim, Dim], mode: Literal["nearest", "linear"], corners: bool, centres: bool
) -> ops.Resize2D:
    """What a resize means under the options `align_corners` and `half_pixel_centers`."""
    if corners:
        return ops.Resize2D(size, mode, "align_corners", "round_prefer_ceil", by_step=True)
    if not centres:
        return ops.Resize2D(size, mode, "asymmetric", "floor", by_step=True)
    if mode == "linear":
        return ops.Resize2D(size, mode, "half_pixel", by_step=True)
    return ops.Resize2D(size, mode, "tf_half_pixel_for_nn", "floor", by_step=True)
