"""What a caller asks of one model, checked and copied."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Mapping, Sequence
from numbers import Integral
from typing import NamedTuple, TypeAlias, TypeGuard

from nnweave.errors import ConfigError, InputError

ShapeTable: TypeAlias = Mapping[str, Sequence[int | str | None]]


class Recipe(NamedTuple):
    """All that it takes to load a session again, but for the model and the options."""

    plugins: Sequence[object]
    outputs: tuple[str, ...] | None
    signature: str | None
    shapes: dict[str, tuple[int | str, ...]]

    @staticmethod
    def of(
        plugins: Sequence[object],
        outputs: Iterable[str] | None,
        signature: str | None,
        shapes: ShapeTable | None,
    ) -> Recipe:
        if not isinstance(signature, str | None):
            raise ConfigError(f"signature must be a name, but is {signature!r}")
        if not isinstance(shapes, Mapping | None):
            raise ConfigError(f"shapes must map inputs' names to shapes, but is {shapes!r}")
        checked = {name: _shape(name, shape) for name, shape in (shapes or {}).items()}
        return Recipe(plugins, None if outputs is None else _names(outputs), signature, checked)

    @property
    def key(self) -> Hashable:
        """Tells apart the recipes for one model in one runtime."""
        return self.outputs, self.signature, frozenset(self.shapes.items())


def _names(outputs: object) -> tuple[str, ...]:
    names = list(outputs) if _is_list(outputs) else [outputs]
    if not names or not all(isinstance(name, str) for name in names):
        raise ConfigError(f"outputs must name at least one tensor, but is {outputs!r}")
    return tuple(map(str, names))


def _shape(name: str, shape: object) -> tuple[int | str, ...]:
    """Frameworks write a dynamic dimension as a name, as `None` or as -1."""
    complaint = f'the shape of "{name}" must be sizes and names, but is {shape!r}'

    def checked(axis: int, size: object) -> int | str:
        if isinstance(size, str):
            return size
        if not (size is None or (isinstance(size, Integral) and int(size) >= -1)):
            raise InputError(complaint)
        return f"{name}.{axis}" if size is None or size == -1 else int(size)

    if not _is_list(shape):
        raise InputError(complaint)
    return tuple(checked(axis, size) for axis, size in enumerate(shape))


def _is_list(value: object) -> TypeGuard[Iterable[object]]:
    return isinstance(value, Iterable) and not isinstance(value, str)
