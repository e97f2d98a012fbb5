"""What a caller asks of one model, checked and copied."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import NamedTuple, TypeAlias

from nnweave.arguments import checked_names, checked_pairs, checked_shape
from nnweave.errors import ConfigError

ShapeTable: TypeAlias = Mapping[str, Sequence[int | str | None]]


class Recipe(NamedTuple):
    """All that it takes to load a session again, but for the model and the options."""

    plugins: Sequence[object]
    outputs: tuple[str, ...] | None
    signature: str | None
    shapes: dict[str, tuple[int | str, ...]]
    states: tuple[tuple[str, str], ...] = ()
    fed: tuple[str, ...] = ()
    """The inputs with defaults that a call has given."""

    @staticmethod
    def of(
        plugins: Sequence[object],
        outputs: Iterable[str] | None,
        signature: str | None,
        shapes: ShapeTable | None,
        states: Mapping[str, str] | None = None,
    ) -> Recipe:
        if not isinstance(signature, str | None):
            raise ConfigError(f"signature must be a name, but is {signature!r}")
        if not isinstance(shapes, Mapping | None):
            raise ConfigError(f"shapes must map inputs' names to shapes, but is {shapes!r}")
        checked = {name: checked_shape(name, shape) for name, shape in (shapes or {}).items()}
        names = None if outputs is None else checked_names(outputs)
        return Recipe(plugins, names, signature, checked, checked_pairs(states or {}))

    @property
    def key(self) -> Hashable:
        """Tells apart the recipes for one model in one runtime."""
        return self.outputs, self.signature, frozenset(self.shapes.items()), self.states
