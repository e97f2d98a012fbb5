"""Seeded graphs with inputs: of one operator at its edges, or of many to be fused."""

import itertools
from collections.abc import Iterator, Sequence

import numpy as np
from numpy.typing import DTypeLike

from nnweave import ops
from nnweave.errors import ModelError
from nnweave.ir import Bindings, Evaluator, Operator, Origin, Value
from nnweave.testing.draft import LONG_AXIS, MAX_ELEMENTS, Draft, Element, Flavour, Sample
from nnweave.testing.recipes import RECIPES

FLAVOURS: tuple[Flavour, ...] = "plain", "varied", "unusual", "extreme", "symbolic", "empty"
"""Those that suit every operator."""

# Continuous operators that keep values near 1; repeats make the common ones likelier.
_LAYERS: tuple[type[Operator], ...] = (
    *(ops.Conv2D, ops.Clip) * 4,
    *(ops.Add, ops.Mul, ops.Concat, ops.Pad, ops.Slice) * 2,
    *(ops.Sub, ops.Maximum, ops.PRelu, ops.Sigmoid, ops.Tanh, ops.HardSwish, ops.LeakyRelu),
    *(ops.MaxPool2D, ops.AveragePool2D, ops.Resize2D, ops.ConvTranspose2D, ops.FullyConnected),
    *(ops.ReduceMean, ops.Softmax, ops.Transpose, ops.Reshape),
)

# In their ordinary forms they keep a tensor's shape, and do not magnify its errors.
_LINKS = ops.Conv2D, ops.FullyConnected, ops.Add, ops.Sub, ops.Maximum, ops.Tanh, ops.AveragePool2D


def _apply(d: Draft, kind: type[Operator], x: Value) -> list[Value]:
    with d.b.source(Origin(len(d.b.graph.nodes), kind.__name__)):
        result = RECIPES[kind].apply(d, kind, x)
    return [result] if isinstance(result, Value) else list(result)


def operator_sample(
    kind: type[Operator], element: Element, evaluate: Evaluator, flavour: Flavour, turn: int = 0
) -> Sample:
    """The same arguments always give the same sample."""
    recipe = RECIPES[kind]
    d = Draft(evaluate, f"{kind.__name__} of {element}, {flavour} #{turn}", flavour)
    shape = d.shape(d.pick(*recipe.ranks), recipe.channels)
    if flavour == "large":
        shape = _with_long_axis(len(shape), turn)
    return d.finish(_apply(d, kind, d.input(d.type(element, shape), recipe.special)))


def _with_long_axis(rank: int, turn: int) -> tuple[int, ...]:
    """The first axis or, in an image, the rows. Reductions go along the last, which stays short."""
    shape = [1 if rank > 3 and axis < 2 else 3 for axis in range(rank)]
    if rank:
        shape[turn % 2 if rank > 3 else 0] = LONG_AXIS + turn
    return tuple(shape)


def operator_samples(
    kind: type[Operator], element: Element, evaluate: Evaluator, rounds: int = 1
) -> Iterator[Sample]:
    """The operator in its most ordinary form, and then `rounds` times in each other flavour."""
    yield operator_sample(kind, element, evaluate, "plain")
    for turn, flavour in itertools.product(range(rounds), FLAVOURS[1:]):
        try:
            sample = operator_sample(kind, element, evaluate, flavour, turn)
        except ModelError:
            if flavour != "empty":  # some operators have no empty form
                raise
        else:
            yield sample


def random_graph(
    seed: int, dtype: DTypeLike, evaluate: Evaluator, *, layers: int = 8, symbolic: bool = False
) -> Sample:
    """A small network over images, with branches. An integer `dtype` makes it quantized."""
    element = Element(np.dtype(dtype), quantized=np.dtype(dtype).kind != "f")
    d = Draft(evaluate, f"graph of {element} #{seed}", "symbolic" if symbolic else "varied")
    values = [d.input(d.type(element, d.shape(4, channels=True)))]
    while len(values) <= layers:
        x = d.pick(values[-1], values[-1], values[-1], d.pick(*values))
        kind = d.pick(*_LAYERS)
        twins = [v for v in values if v is not x and _broadcasts(v, x)]
        if twins and kind in (ops.Add, ops.Mul, ops.Sub, ops.Maximum):
            values.append(_join(d, kind, x, d.pick(*twins)))
        elif kind is ops.Concat and (equals := [v for v in values if v.type == x.type]):
            values.append(_join(d, kind, x, d.pick(*equals)))
        else:
            (y,) = _apply(d, kind, x)
            if _is_image(y):
                values.append(y)
    unread = [value for value in values[1:] if not _is_read(value, values)]
    return d.finish(dict.fromkeys([*unread, values[-1]]))


def long_graph(
    kinds: Sequence[type[Operator]], element: Element, evaluate: Evaluator, length: int
) -> Sample:
    """A chain of these operators in their ordinary forms, in which every other result is an output.

    If none can be repeated without magnifying rounding errors, the first is applied side by side.
    """
    d = Draft(evaluate, f"{length} operators on {element}", "plain")
    links = [kind for kind in kinds if kind in _LINKS]
    rank = max(RECIPES[kind].ranks[0] for kind in links or kinds[:1])
    type_ = d.type(element, d.shape(rank, channels=True))
    if not links:
        return d.finish([y for _ in range(length) for y in _apply(d, kinds[0], d.input(type_))])
    values = [d.input(type_)]
    for kind in itertools.islice(itertools.cycle(links), length):
        values += _apply(d, kind, values[-1])
    return d.finish(values[:0:-2])


def _join(d: Draft, kind: type[Operator], x: Value, other: Value) -> Value:
    op = kind(quant=d.result_quant(x)) if issubclass(kind, ops.Binary) else ops.Concat(d.pick(3, 1))
    with d.b.source(Origin(len(d.b.graph.nodes), op.kind)):
        return d.b.add(op, x, other)


def _broadcasts(value: Value, to: Value) -> bool:
    return all(dim in (1, target) for dim, target in zip(value.shape, to.shape, strict=True))


def _is_image(value: Value) -> bool:
    size = Bindings({"n": 18, "m": 18})(value.type.size)
    return value.rank == 4 and isinstance(value.shape[3], int) and size <= 4 * MAX_ELEMENTS


def _is_read(value: Value, values: list[Value]) -> bool:
    return any(value in other.operands for other in values)
