"""Runs two models side by side, and measures how far each layer of one strays from the other."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from nnweave import ImportedGraph, TensorSpec, integer
from nnweave.errors import ConfigError, InputError, UnsupportedError
from nnweave.ir import Array, NeedsSpecialization, Origin, TensorType, Value
from nnweave_cli.inputs import made_up_inputs
from nnweave_quantize.data import Dataset
from nnweave_quantize.models import AnyModel, Model, name_tensors, with_outputs
from nnweave_quantize.pairing import Pair, find_pairs
from nnweave_quantize.samples import Sample

ROUNDED_DB = 15.0
"""The least own SQNR of a sound layer, where quantization sets the two models apart.

The worst 8-bit layer of a published model that quantizes well is at about 27 dB.
"""
EXACT_DB = 60.0
"""The same, where the two should compute the same numbers."""


@dataclass(frozen=True)
class LayerError:
    """SQNR is the power of the reference's tensor over that of the difference, in dB."""

    name: str
    operator: Origin | None
    """In the reference's file; `None` for an input."""
    own_sqnr: float
    """Against the reference's layer on the very same inputs, so without earlier layers' error."""
    accumulated_sqnr: float
    """Against the reference's own run."""
    clipped: float
    """The share of elements that lay beyond what the tensor's quantization can hold."""
    diverges: bool
    is_output: bool


@dataclass(frozen=True)
class Comparison:
    samples: int
    layers: Sequence[LayerError]
    """In the order that they run."""

    @property
    def first_divergence(self) -> LayerError | None:
        return next((layer for layer in self.layers if layer.diverges), None)

    def ranked(self, accumulated: bool = False) -> list[LayerError]:
        """Worst first."""
        return sorted(self.layers, key=lambda e: e.accumulated_sqnr if accumulated else e.own_sqnr)


def compare(
    reference: AnyModel, other: AnyModel, data: Any = None, *, threshold: float | None = None
) -> Comparison:
    """Compare the tensors that have the same name and shape, and the inputs and outputs in order.

    For two backends, give two `Model`s of one file. Without `data` the input is made up. A layer
    diverges if its own SQNR is under `threshold`, in dB.
    """
    if threshold is not None and math.isnan(threshold):
        raise ConfigError("the threshold must be a number of dB, but is nan")
    reference, other = Model.of(reference), Model.of(other)
    specs = reference.inputs
    data = Dataset.of([tuple(made_up_inputs(specs))] if data is None else data)
    first, second, pinned = _graphs(reference, other, data)
    name_tensors(first.graph)
    name_tensors(second.graph)
    pairs = find_pairs(first, second, reference.name, other.name)
    is_rounded = any(v.quant for side in (first, second) for v in side.graph.values())
    first = with_outputs(first, first.graph, [pair.reference for pair in pairs])
    second = with_outputs(second, second.graph, [pair.other for pair in pairs])

    tallies = [_Tally(pair) for pair in pairs]
    samples = 0
    with (
        reference.start(first, float_io=False) as plain,
        reference.start(_fed_with_others(first, pairs), float_io=False) as fed,
        other.start(second, float_io=False) as tested,
    ):
        for sample in data.samples(specs, "Comparing"):
            _check_pinned(sample, pinned, specs)
            expected = list(map(_real, sample.run(plain), (p.reference.type for p in pairs)))
            stored = replace(sample, arrays=expected[: len(specs)]).run(tested)
            found = [_aligned(*each, sample) for each in zip(stored, expected, pairs, strict=True)]
            local = sample.run(fed, *map(_as_type, found, (p.reference.type for p in pairs)))
            for tally, *arrays in zip(tallies, expected, local, found, strict=True):
                tally.add(*arrays)
            samples += 1
    return Comparison(samples, [tally.result(threshold, is_rounded) for tally in tallies])


def _graphs(
    reference: Model, other: Model, data: Dataset
) -> tuple[ImportedGraph, ImportedGraph, dict[int, Array]]:
    """If an input's value decides a graph's form, the first sample's is built in, and returned."""
    try:
        return reference.imported(), other.imported(), {}
    except UnsupportedError as error:
        if not isinstance(error.__cause__, NeedsSpecialization):
            raise
    data.keep()
    arrays = next(data.samples(reference.inputs)).fitted(reference.inputs)
    first, pinned_by_first = reference.specialized(arrays)
    second, pinned_by_second = other.specialized(arrays)
    return first, second, pinned_by_first | pinned_by_second


def _check_pinned(sample: Sample, pinned: Mapping[int, Array], specs: Sequence[TensorSpec]) -> None:
    for position, value in pinned.items():
        if not np.array_equal(sample.arrays[position].ravel(), value.ravel()):
            raise InputError(
                f'{sample.name}: "{specs[position].name}" decides the form of the graph, so it '
                f"must stay {value.tolist()}; compare the other samples apart"
            )


def _fed_with_others(exposed: ImportedGraph, pairs: Sequence[Pair]) -> ImportedGraph:
    """The reference, with each layer reading new inputs in place of the compared tensors."""
    graph, count = exposed.graph.copy(), len(exposed.input_names)
    given = [Value(value.type) for value in graph.outputs[: len(pairs)]]
    outputs = list(graph.outputs)
    for value, stand_in in zip(outputs, given, strict=False):
        graph.replace_uses(value, stand_in)
    graph.set_outputs(outputs)
    graph.inputs[count:count] = given
    names = [f"given {number}" for number in range(len(given))]
    return replace(exposed, graph=graph, input_names=(*exposed.input_names, *names))


def _real(array: Array, type_: TensorType) -> Array:
    return integer.dequantize(array, type_) if type_.quant else array


def _as_type(real: Array, type_: TensorType) -> Array:
    return integer.quantize(real, type_) if type_.quant else real.astype(type_.dtype, copy=False)


def _aligned(found: Array, expected: Array, pair: Pair, sample: Sample) -> Array:
    if found.size != expected.size:
        raise InputError(
            f'{sample.name}: "{pair.reference.name}" is {list(expected.shape)} in one model '
            f"but {list(found.shape)} in the other"
        )
    return _real(found, pair.other.type).reshape(expected.shape)


@dataclass
class _Powers:
    """Sums of squares: of the expected elements, and of the errors."""

    signal: float = 0.0
    noise: float = 0.0

    @np.errstate(all="ignore")
    def add(self, expected: Array, found: Array) -> None:
        """The same NaN or infinity on both sides is no error; on one side it is an infinite one."""
        signal = expected.astype(float).ravel()
        noise = signal - found.ravel()
        if not math.isfinite(noise.sum()):
            same = (signal == found.ravel()) | (np.isnan(signal) & np.isnan(found.ravel()))
            noise = np.where(same, 0, np.where(np.isnan(noise), np.inf, noise))
            signal = signal[np.isfinite(signal)]
        self.signal += float(np.einsum("i,i", signal, signal))
        self.noise += float(np.einsum("i,i", noise, noise))

    def decibels(self) -> float:
        if not self.noise:
            return math.inf
        ratio = self.signal / self.noise
        return 10 * math.log10(ratio) if ratio else -math.inf


@dataclass
class _Tally:
    """What has been measured of one pair of tensors so far."""

    pair: Pair
    own: _Powers = field(default_factory=_Powers)
    accumulated: _Powers = field(default_factory=_Powers)
    clipped: int = 0
    elements: int = 0

    def add(self, expected: Array, local: Array, found: Array) -> None:
        """`local` is what the reference's layer stores when it reads the other model's tensors."""
        local = _real(local, self.pair.reference.type)
        self.own.add(local, found)
        self.accumulated.add(expected, found)
        self.elements += found.size
        if (quant := self.pair.other.quant) and quant.axis is None:
            limits = np.iinfo(self.pair.other.dtype)
            beyond = np.array([limits.min - 1, limits.max + 1])
            low, high = (beyond - quant.zero_point) * quant.scale
            self.clipped += int(np.count_nonzero((local < low) | (local > high)))

    def result(self, threshold: float | None, is_rounded: bool) -> LayerError:
        value = self.pair.reference
        if threshold is None:
            same_steps = value.quant and value.quant == self.pair.other.quant
            threshold = ROUNDED_DB if is_rounded and not same_steps else EXACT_DB
        origins = value.producer.origins if value.producer else ()
        return LayerError(
            value.name,
            operator=origins[0] if origins else None,
            own_sqnr=self.own.decibels(),
            accumulated_sqnr=self.accumulated.decibels(),
            clipped=self.clipped / max(self.elements, 1),
            diverges=self.own.decibels() < threshold,
            is_output=self.pair.is_output,
        )
