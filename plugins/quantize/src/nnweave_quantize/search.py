"""Finds the few layers that must stay in float to keep a model's accuracy."""

import math
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from itertools import islice
from typing import Literal, TypeAlias, TypeVar

import numpy as np

from nnweave import ImportedGraph, Session
from nnweave.errors import ConfigError, InputError
from nnweave.ir import Array
from nnweave_cli.console import track
from nnweave_quantize.data import Dataset
from nnweave_quantize.models import Model

Metric: TypeAlias = Literal["top1", "error"]
_Layer = TypeVar("_Layer")

RANKING_SAMPLES = 32
"""The error that one layer causes varies far less between samples than between layers."""


@dataclass
class Judge:
    """Measures graphs against the float model, which runs in `reference`."""

    model: Model
    reference: Session
    data: Dataset
    metric: Metric
    labels: Array | None
    accuracy: float | None = None
    """The float model's in percent, once `drop` has used the labels."""

    def drop(self, candidate: ImportedGraph) -> float:
        """In points of top-1 accuracy or agreement, or in percent of the outputs' magnitude."""
        if self.metric == "error":
            return self.error(candidate, limit=None)
        right = lost = 0.0
        samples = 0
        for expected, found in self._outputs(candidate, limit=None):
            before, after = _classes(expected[0]), _classes(found[0])
            truth = before if self.labels is None else self._label(samples, expected[0])
            right += float(np.mean(before == truth))
            lost += float(np.mean(before == truth) - np.mean(after == truth))
            samples += 1
        if self.labels is not None:
            if samples != len(self.labels):
                raise InputError(f"there are {len(self.labels)} labels for {samples} samples")
            self.accuracy = 100 * right / samples
        return 100 * lost / samples

    def error(self, candidate: ImportedGraph, limit: int | None = RANKING_SAMPLES) -> float:
        """The root mean square error of the worst output, in percent of the output's own."""
        noise, signal = np.zeros((2, len(self.reference.outputs)))
        for expected, found in self._outputs(candidate, limit):
            for output, (want, have) in enumerate(zip(expected, found, strict=True)):
                if want.shape != have.shape:
                    return math.inf
                want, have = want.astype(float), have.astype(float)
                noise[output] += np.sum((have - want) ** 2)
                signal[output] += np.sum(want**2)
        worst = np.max(noise / np.maximum(signal, np.finfo(float).tiny))
        return math.inf if np.isnan(worst) else 100 * math.sqrt(worst)

    def _outputs(
        self, candidate: ImportedGraph, limit: int | None
    ) -> Iterator[tuple[list[Array], list[Array]]]:
        self.reference.reset()
        with self.model.start(candidate, float_io=True) as session:
            for sample in islice(self.data.samples(self.reference.inputs), limit):
                yield sample.run(self.reference), sample.run(session)

    def _label(self, number: int, scores: Array) -> Array:
        assert self.labels is not None
        if number >= len(self.labels):
            raise InputError(f"there are only {len(self.labels)} labels, but more samples")
        label = np.squeeze(self.labels[number])
        *places, classes = scores.shape
        is_whole = label.dtype.kind in "iuf" and np.array_equal(label, np.trunc(label))
        fits = is_whole and label.size in (1, math.prod(places))
        if not (fits and label.min() >= 0 and label.max() < classes):
            raise InputError(
                f"label {number} is {label.tolist()}, but must be the number of a class along the "
                f"last axis of the first output, {list(scores.shape)}"
            )
        return np.asarray(label).ravel()


def _classes(scores: Array) -> Array:
    if not scores.ndim or scores.shape[-1] < 2:
        raise InputError(
            f"the first output, {list(scores.shape)}, has no classes along its last axis; "
            'use the metric "error"'
        )
    return np.asarray(scores.argmax(axis=-1)).ravel()


def fewest_float_layers(
    layers: Sequence[_Layer],
    build: Callable[[Collection[_Layer]], ImportedGraph],
    judge: Judge,
    max_drop: float,
) -> tuple[frozenset[_Layer], float]:
    """A set to keep in float of which no member can be spared, and the drop that is left.

    Layers are ranked by the error that each causes when it alone is quantized. The shortest head
    of that ranking that suffices is then thinned.
    """
    drop = cache(lambda kept: judge.drop(build(kept)))

    def suffices(kept: Collection[_Layer]) -> bool:
        return drop(frozenset(kept)) <= max_drop

    kept: list[_Layer] = []
    if not suffices(kept):
        harm = {
            layer: judge.error(build({*layers} - {layer}))
            for layer in track(layers, "Ranking layers")
        }
        worst_first = sorted(layers, key=lambda layer: -harm[layer])
        for layer in track(worst_first, "Trying layers in float"):
            kept.append(layer)
            if suffices(kept):
                break
        else:
            raise ConfigError(
                f"with every layer in float the drop is still {drop(frozenset(kept)):.3g} points, "
                f"not at most {max_drop:g}; allow more, or leave the inputs and outputs in float"
            )
        count_before = None
        while len(kept) != count_before:
            count_before = len(kept)
            for layer in track(kept[::-1], "Sparing layers"):
                if suffices({*kept} - {layer}):
                    kept.remove(layer)
    return frozenset(kept), drop(frozenset(kept))
