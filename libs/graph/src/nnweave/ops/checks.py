"""Pieces that the type rules share."""

from collections.abc import Sequence
from typing import get_args

from nnweave.errors import ModelError
from nnweave.ir import value_range
from nnweave.ir.dims import Dim, Shape
from nnweave.ir.guards import require, require_equal
from nnweave.ir.types import Quantization, TensorType

FLOAT, INTEGER, NUMBER, BITS, ORDERED = "f", "iu", "fiu", "biu", "bfiu"
_KIND_NAMES = {
    FLOAT: "floats",
    INTEGER: "integers",
    NUMBER: "numbers",
    BITS: "integers or booleans",
    ORDERED: "numbers or booleans",
}


def require_rank(x: TensorType, rank: int, subject: str) -> None:
    if x.rank != rank:
        raise ModelError(f"{subject} must have rank {rank}, but is {x}")


def require_axis(x: TensorType, axis: int) -> None:
    if not 0 <= axis < x.rank:
        raise ModelError(f"{x} has no axis {axis}")


def require_choice(choice: str, choices: object, subject: str) -> None:
    """`choices` is a `Literal`."""
    if choice not in (names := get_args(choices)):
        raise ModelError(f'{subject} must be one of {", ".join(names)}, but is "{choice}"')


def require_plain(x: TensorType, kinds: str, subject: str = "the input") -> None:
    if x.element.kind not in kinds or x.quant:
        raise ModelError(f"{subject} must hold unquantized {_KIND_NAMES[kinds]}, but is {x}")


def require_one_scale(x: TensorType) -> None:
    if x.quant and x.quant.axis is not None:
        raise ModelError(f"{x} must have a single scale")


def require_storable(number: float, x: TensorType) -> None:
    if x.element.kind in BITS:
        low, high = value_range(x.dtype)
        if not (low <= number <= high and number == int(number)):
            raise ModelError(f"{number} is not a value of {x.dtype}")


def require_alike(first: TensorType, *others: TensorType) -> None:
    require_one_scale(first)
    for other in others:
        if (other.dtype, other.quant) != (first.dtype, first.quant):
            raise ModelError(
                f"the inputs must share a type and quantization, but are {first} and {other}"
            )


def require_shape(found: Shape, expected: Shape, subject: str) -> Shape:
    if found == expected:
        return found
    if len(found) != len(expected):
        raise ModelError(f"{subject} must have the shape {list(expected)}, but has {list(found)}")
    return tuple(
        require_equal(a, b, f"axis {axis} of {subject}")
        for axis, (a, b) in enumerate(zip(found, expected, strict=True))
    )


def arithmetic_type(
    inputs: Sequence[TensorType], kinds: str, shape: Shape, quant: Quantization | None
) -> TensorType:
    """The result of an operator whose inputs are all plain, or all quantized like its output."""
    first = inputs[0]
    result = TensorType(first.dtype, shape, quant)
    for x in inputs:
        if x.dtype != first.dtype:
            raise ModelError(f"the inputs must share a type, but are {first} and {x}")
        if quant and FLOAT in kinds:
            require(
                x.quant and x.dtype.itemsize <= 2,
                f"a quantized result needs quantized inputs of up to 16 bits, but one is {x}",
            )
            require_one_scale(x)
        else:
            require_plain(x, kinds)
    require(not quant or FLOAT in kinds, "the result cannot be quantized")
    require_one_scale(result)
    return result


def broadcast(*shapes: Shape) -> Shape:
    """NumPy's rule, except that a symbolic size is taken not to be 1."""
    rank = max(map(len, shapes))
    result: list[Dim] = [1] * rank
    for shape in shapes:
        for axis, dim in enumerate(shape, rank - len(shape)):
            if result[axis] == 1:
                result[axis] = dim
            elif dim not in (1, result[axis]):
                subject = f"to broadcast {' with '.join(['{}'] * len(shapes))}, axis {axis}"
                result[axis] = require_equal(dim, result[axis], subject, *shapes)
    return tuple(result)
