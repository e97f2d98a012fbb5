"""Runs two models side by side, and measures how far each layer of one strays from the other."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from nnweave import ImportedGraph, integer
from nnweave.errors import ConfigError, InputError, UnsupportedError
from nnweave.ir import Array, NeedsSpecialization, Origin, TensorType, Value
from nnweave_cli.inputs import made_up_inputs
from nnweave_quantize.data import Dataset
from nnweave_quantize.models import AnyModel, Model, name_tensors, with_outputs
from nnweave_quantize.pairing import Pair, find_pairs

ROUNDED_DB, EXACT_DB = 15.0, 60.0
"""The least own SQNR of a sound layer: if quantization sets the two apart, and if nothing should.

The worst 8-bit layer of a published model that quantizes well is at about 27 dB.
"""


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
    models = Model.of(reference), Model.of(other)
    specs = models[0].inputs
    data = Dataset.of([tuple(made_up_inputs(specs))] if data is None else data)
    first, second, pinned = _graphs(*models, data)
    for imported in (first, second):
        name_tensors(imported.graph)
    pairs = find_pairs(first, second, models)
    is_rounded = any(v.quant for side in (first, second) for v in side.graph.values())
    exposed = with_outputs(first, first.graph, [pair.reference for pair in pairs])
    sums, samples = np.zeros((len(pairs), 6)), 0
    with (
        models[0].start(exposed, float_io=False) as plain,
        models[0].start(_fed_with_others(exposed, pairs), float_io=False) as fed,
        models[1].start(
            with_outputs(second, second.graph, [pair.other for pair in pairs]), float_io=False
        ) as tested,
    ):
        for sample in data.samples(specs, "Comparing"):
            for n, value in pinned.items():
                if not np.array_equal(sample.arrays[n].ravel(), value.ravel()):
                    raise InputError(
                        f'{sample.name}: "{specs[n].name}" decides the form of the graph, so it '
                        f"must stay {value.tolist()}; compare the other samples apart"
                    )
            expected = sample.run(plain)
            real = [_real(a, p.reference.type) for a, p in zip(expected, pairs, strict=True)]
            found = replace(sample, arrays=real[: len(plain.inputs)]).run(tested)
            found = [_aligned(*each, sample.name) for each in zip(found, real, pairs, strict=True)]
            given = (_as_type(a, p.reference.type) for a, p in zip(found, pairs, strict=True))
            local = sample.run(fed, *given)
            for row, (pair, *arrays) in enumerate(zip(pairs, real, local, found, strict=True)):
                sums[row] += _measure(pair, *arrays)
            samples += 1
    layers = [_layer(*each, threshold, is_rounded) for each in zip(pairs, sums, strict=True)]
    return Comparison(samples, layers)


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
    (first, pinned), (second, also) = reference.specialized(arrays), other.specialized(arrays)
    return first, second, pinned | also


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


def _aligned(found: Array, expected: Array, pair: Pair, sample: str) -> Array:
    if found.size != expected.size:
        raise InputError(
            f'{sample}: "{pair.reference.name}" is {list(expected.shape)} in one model '
            f"but {list(found.shape)} in the other"
        )
    return _real(found, pair.other.type).reshape(expected.shape)


def _measure(pair: Pair, expected: Array, local: Array, found: Array) -> tuple[float, ...]:
    """The signal and noise of its own, the same accumulated, and the clipped and all elements."""
    local, clipped = _real(local, pair.reference.type), 0
    if (quant := pair.other.quant) and quant.axis is None:
        limits = np.iinfo(pair.other.dtype)
        low, high = (np.array([limits.min - 1, limits.max + 1]) - quant.zero_point) * quant.scale
        clipped = int(np.count_nonzero((local < low) | (local > high)))
    return *_powers(local, found), *_powers(expected, found), clipped, found.size


@np.errstate(all="ignore")
def _powers(expected: Array, found: Array) -> tuple[float, float]:
    """The same NaN or infinity on both sides is no error; on one side it is an infinite one."""
    signal = expected.astype(float).ravel()
    noise = signal - found.ravel()
    if not math.isfinite(noise.sum()):
        same = (signal == found.ravel()) | (np.isnan(signal) & np.isnan(found.ravel()))
        noise = np.where(same, 0, np.where(np.isnan(noise), np.inf, noise))
        signal = signal[np.isfinite(signal)]
    return float(np.einsum("i,i", signal, signal)), float(np.einsum("i,i", noise, noise))


def _decibels(signal: float, noise: float) -> float:
    if not noise:
        return math.inf
    return 10 * math.log10(signal / noise) if signal / noise else -math.inf


def _layer(pair: Pair, sums: Array, threshold: float | None, is_rounded: bool) -> LayerError:
    value, other, is_output = pair
    own_signal, own_noise, signal, noise, clipped, elements = sums.tolist()
    own, accumulated = _decibels(own_signal, own_noise), _decibels(signal, noise)
    if threshold is None:
        same_steps = value.quant and value.quant == other.quant
        threshold = ROUNDED_DB if is_rounded and not same_steps else EXACT_DB
    share = clipped / max(elements, 1)
    return LayerError(
        value.name, _operator(value), own, accumulated, share, own < threshold, is_output
    )


def _operator(value: Value) -> Origin | None:
    """The first operator of the file that went into the tensor's node."""
    origins = value.producer.origins if value.producer else ()
    return origins[0] if origins else None
