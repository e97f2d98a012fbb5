"""For each operator, a way to apply it with random attributes."""

from nnweave.testing.recipes import (
    composites,
    control,
    elementwise,
    indexing,
    layers,
    movement,
    reduction,
)

RECIPES = {
    kind: recipe
    for module in (composites, control, elementwise, indexing, layers, movement, reduction)
    for kind, recipe in module.recipes.items()
}
