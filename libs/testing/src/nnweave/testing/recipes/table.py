"""A way to apply one operator, with random attributes, to a given tensor."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

from nnweave.ir import Operator, Value
from nnweave.testing.draft import Draft, Element


def _elements(*names: str, quantized: bool = False) -> tuple[Element, ...]:
    return tuple(Element(np.dtype(name), quantized) for name in names)


FLOATS = _elements("float32", "float64")
QUANTIZED = _elements("int8", "uint8", "int16", quantized=True)
INTEGERS = _elements("int32", "int64", "uint8")
BOOLEANS = _elements("bool")
REALS = FLOATS + QUANTIZED
NUMBERS = REALS + INTEGERS
EVERYTHING = NUMBERS + BOOLEANS

Apply: TypeAlias = Callable[[Draft, Any, Value], Value | Sequence[Value]]
"""Takes the draft, the operator's class and its first input."""


@dataclass(frozen=True)
class OperatorRecipe:
    apply: Apply
    elements: tuple[Element, ...]
    ranks: tuple[int, ...]
    channels: bool
    """Whether the last axis must have a fixed size."""
    special: bool
    """Whether the operator's meaning settles what NaN, infinities and overflow give."""


class Recipes(dict[type[Operator], OperatorRecipe]):
    def of(
        self,
        *kinds: type[Operator],
        elements: tuple[Element, ...] = EVERYTHING,
        ranks: tuple[int, ...] = (4, 1, 2, 3, 5),
        channels: bool = False,
        special: bool = True,
    ) -> Callable[[Apply], Apply]:
        def register(apply: Apply) -> Apply:
            self.update(
                dict.fromkeys(kinds, OperatorRecipe(apply, elements, ranks, channels, special))
            )
            return apply

        return register
