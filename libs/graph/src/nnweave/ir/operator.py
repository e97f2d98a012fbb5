"""The base of all operators."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import field, fields, replace
from typing import Any, ClassVar, Self, TypeVar, dataclass_transform

from nnweave.ir.dims import Bindings, Expr, Shape, symbols_of
from nnweave.ir.types import TensorType
from nnweave.lazy import dataclass

_T = TypeVar("_T")


@dataclass_transform(frozen_default=True, field_specifiers=(field,))
def operator(cls: type[_T]) -> type[_T]:
    """Make a class's annotations the operator's attributes, which are immutable and hashable."""
    # Making a dataclass is slow, and most operators only inherit their attributes.
    is_new = bool(cls.__annotations__)  # only its own
    return dataclass(frozen=True, repr=False, eq=False)(cls) if is_new else cls


@operator
class Operator:
    """An operation with its attributes. The subclass's docstring is its meaning.

    Whatever decides a shape is an attribute made of dimensions, never an input tensor.
    """

    infer: ClassVar[Callable[..., TensorType | tuple[TensorType, ...]]]
    """Input types to output types. Raises `ModelError` for anything a kernel could not trust."""

    folds: ClassVar[bool] = True
    """Whether constant folding may replace it by its result."""

    pure: ClassVar[bool] = True
    """Whether the same inputs always give the same outputs."""

    rearranges: ClassVar[bool] = False
    """Whether it gives every element of its one input once, unchanged."""

    @property
    def kind(self) -> str:
        return type(self).__name__

    @property
    def binds(self) -> tuple[Expr, ...]:
        """The symbols whose values are known only once this operator has run."""
        return ()

    def flops(self, inputs: Sequence[Shape], outputs: Sequence[Shape]) -> Shape | None:
        """Factors of the number of operations, or `None` for about one per output element."""
        return None

    @property
    def attributes(self) -> dict[str, Any]:
        return dict(vars(self))

    @property
    def symbols(self) -> frozenset[str]:
        """The names of the symbols that the attributes mention."""
        return symbols_of(_expressions(vars(self).values()))

    def resolved(self, sizes: Bindings) -> Self:
        """This operator with numbers in place of the symbols that it does not bind itself."""
        if not self.symbols:
            return self
        own = {name for dim in self.binds for name in dim.symbols}

        def resolve(attribute: Any) -> Any:
            match attribute:
                case Expr() if not attribute.symbols & own:
                    return sizes(attribute)
                case TensorType():
                    return attribute.with_shape(resolve(attribute.shape))
                case tuple():
                    return tuple(map(resolve, attribute))
            return attribute

        return replace(self, **{name: resolve(value) for name, value in self.attributes.items()})

    def __eq__(self, other: object) -> bool:
        return type(other) is type(self) and vars(other) == vars(self)

    def __hash__(self) -> int:
        return hash((type(self), *vars(self).values()))

    def __repr__(self) -> str:
        shown = (
            f"{spec.name}={getattr(self, spec.name)!r}"
            for spec in fields(self)
            if spec.repr and getattr(self, spec.name) is not spec.default
        )
        return f"{self.kind}({', '.join(shown)})"


def _expressions(attributes: Iterable[object]) -> list[Expr]:
    found = []
    for attribute in (pending := list(attributes)):
        if isinstance(attribute, Expr):
            found.append(attribute)
        elif isinstance(attribute, tuple):
            pending += attribute
        elif isinstance(attribute, TensorType):
            pending += attribute.shape
    return found
