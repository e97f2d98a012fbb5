"""Runs two models side by side, and measures how far each layer of one strays from the other."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import compress
from operator import attrgetter
from typing import Any

import numpy as np

from nnweave import ImportedGraph, TensorSpec, integer, ops
from nnweave.errors import ConfigError, InputError, UnsupportedError
from nnweave.ir import Array, NeedsSpecialization, Node, Origin, TensorType, Value, uint8
from nnweave_cli.inputs import made_up_inputs
from nnweave_quantize.data import Dataset
from nnweave_quantize.equalization import equalized_like
from nnweave_quantize.models import AnyModel, Model, name_tensors, with_outputs
from nnweave_quantize.pairing import Pair, find_pairs, has_channels_last
from nnweave_quantize.plan import useful_ranges
from nnweave_quantize.samples import Sample
from nnweave_quantize.sensitivity import Harm, Replay, can_take_error, with_errors, with_inputs
from nnweave_quantize.statistics import Range
from nnweave_quantize.tally import Tally

ROUNDED_DB = 15.0
"""The least own SQNR of a sound layer, where quantization sets the two models apart.

The worst 8-bit layer of a published model that quantizes well is at about 27 dB.
"""
EXACT_DB = 60.0
"""The same, where the two should compute the same numbers."""
RANKING_RUNS = 1000
MAX_RANKING_SAMPLES = 32
"""A layer's harm varies far less between samples than between layers."""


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
    alone_sqnr: float | None = None
    """Of the worst output, if this layer's were the only error."""
    recovered_sqnr: float | None = None
    """Of the worst output, without the errors of this layer and of all that are worse."""
    bounds: Range | None = None
    """What the tensor's quantization can hold."""
    median_steps: float | None = None
    """How many of the quantization's steps the median channel spans."""


@dataclass(frozen=True)
class Comparison:
    samples: int
    layers: Sequence[LayerError]
    """In the order that they run."""
    ranking_samples: int = 0
    """On how many of the first samples the layers' harm was measured."""
    channels: Mapping[str, Array] = field(default_factory=dict, repr=False)
    """By tensor, the least and greatest element of each channel in the reference, as two rows."""

    @property
    def output_sqnr(self) -> float:
        """Of the worst output."""
        return min((e.accumulated_sqnr for e in self.layers if e.is_output), default=math.inf)

    @property
    def first_divergence(self) -> LayerError | None:
        return next((layer for layer in self.layers if layer.diverges), None)

    def ranked(self, accumulated: bool = False) -> list[LayerError]:
        """Worst first: by harm to the outputs, and where that is not known, by own error."""
        if accumulated:
            return sorted(self.layers, key=lambda layer: layer.accumulated_sqnr)
        harmful = (layer for layer in self.layers if layer.alone_sqnr is not None)
        others = (layer for layer in self.layers if layer.alone_sqnr is None)
        return [
            *sorted(harmful, key=attrgetter("alone_sqnr")),
            *sorted(others, key=attrgetter("own_sqnr")),
        ]


def compare(
    reference: AnyModel,
    other: AnyModel,
    data: Any = None,
    *,
    threshold: float | None = None,
    ranking_samples: int | None = None,
) -> Comparison:
    """Compare the tensors that have the same name and shape, and the inputs and outputs in order.

    For two backends, give two `Model`s of one file. Without `data` the input is made up. A layer
    diverges if its own SQNR is under `threshold`, in dB. If the outputs differ, each layer's harm
    is measured on the first `ranking_samples`, at the cost of a run for each layer and sample.
    """
    if threshold is not None and math.isnan(threshold):
        raise ConfigError("the threshold must be a number of dB, but is nan")
    reference, other = Model.of(reference), Model.of(other)
    specs = reference.inputs
    data = Dataset.of([tuple(made_up_inputs(specs))] if data is None else data)
    first, second, pinned = _graphs(reference, other, data)
    _fit_inputs(second, first, other)
    name_tensors(first.graph)
    name_tensors(second.graph)
    first, rescaled = equalized_like(reference, first, second.graph)
    useful = useful_ranges(first.graph) | rescaled
    pairs = find_pairs(first, second, reference.name, other.name)
    is_rounded = any(v.quant for side in (first, second) for v in side.graph.values())
    tallies = [Tally(pair, useful.get(pair.reference.name)) for pair in pairs]
    real = [tally for tally in tallies if can_take_error(tally.pair.reference)]
    bounds = {tally.pair.reference: tally.bounds for tally in real}
    noisy = with_errors(first, bounds, reference.runtime.evaluate)
    if ranking_samples is None:
        ranking_samples = min(max(RANKING_RUNS // max(len(real), 1), 1), MAX_RANKING_SAMPLES)
    first = with_outputs(first, first.graph, [pair.reference for pair in pairs])
    second = with_outputs(second, second.graph, [pair.other for pair in pairs])

    types = [pair.reference.type for pair in pairs]
    are_fed = [not pair.is_sized_by_data for pair in pairs]
    kept: list[tuple[Sample, Sequence[Array]]] = []
    samples = 0
    with (
        reference.start(first, float_io=False) as plain,
        reference.start(_fed_with_others(first, are_fed), float_io=False) as fed,
        other.start(second, float_io=False) as tested,
    ):
        for sample in data.samples(specs, "Comparing"):
            _check_pinned(sample, pinned, specs)
            expected = list(map(_real, sample.run(plain), types))
            stored = replace(sample, arrays=expected[: len(specs)]).run(tested)
            found = [_aligned(*each, sample) for each in zip(stored, expected, pairs, strict=True)]
            given = compress(map(_as_type, found, types), are_fed)
            local = map(_real, sample.run(fed, *given), types)
            errors = []
            for tally, whole, own, seen in zip(tallies, expected, local, found, strict=True):
                tally.add(whole, own if own.shape == whole.shape else whole, seen)
                if samples < ranking_samples and tally.pair.reference in bounds:
                    errors.append(tally.error(own, seen))
            if errors:
                kept.append((sample, errors))
            samples += 1

    harms: dict[Pair, Harm] = {}
    if kept and any(t.pair.is_output and t.accumulated.decibels() < EXACT_DB for t in tallies):
        with reference.start(noisy, float_io=False) as session:
            ranking = Replay(session, kept).rank([n for n, t in enumerate(real) if t.own.noise])
        harms = {real[position].pair: harm for position, harm in ranking.items()}
    return Comparison(
        samples,
        [_result(tally, harms.get(tally.pair), threshold, is_rounded) for tally in tallies],
        ranking_samples=len(kept) if harms else 0,
        channels={t.pair.reference.name: t.channels for t in tallies if t.channels is not None},
    )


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


def _fit_inputs(second: ImportedGraph, first: ImportedGraph, other: Model) -> None:
    """Make a model that was converted with channels last take the reference's images."""
    graph = second.graph
    for place, (wanted, x) in enumerate(zip(first.graph.inputs, graph.inputs, strict=False)):
        if x.dtype == uint8 and not x.quant and wanted.dtype.kind == "f":
            raise InputError(
                f"{other.name} takes bytes, {x}, where the reference takes {wanted}; "
                "convert the reference with the same --uint8-pixels"
            )
        if has_channels_last(x.shape, wanted.shape):
            batch, height, width, channels = x.shape
            planar = Value(x.type.with_shape((batch, channels, height, width)))
            transpose = Node(ops.Transpose((0, 2, 3, 1)), [planar], [x.type])
            graph.replace_uses(x, transpose.output)
            graph.inputs[place] = planar
            graph.nodes.insert(0, transpose)


def _check_pinned(sample: Sample, pinned: Mapping[int, Array], specs: Sequence[TensorSpec]) -> None:
    for position, value in pinned.items():
        if not np.array_equal(sample.arrays[position].ravel(), value.ravel()):
            raise InputError(
                f'{sample.name}: "{specs[position].name}" decides the form of the graph, so it '
                f"must stay {value.tolist()}; compare the other samples apart"
            )


def _fed_with_others(exposed: ImportedGraph, are_fed: Sequence[bool]) -> ImportedGraph:
    """The reference, with each layer reading new inputs in place of the compared tensors."""
    graph = exposed.graph.copy()
    outputs = list(graph.outputs)
    given = [Value(value.type) for value in compress(outputs, are_fed)]
    for value, stand_in in zip(compress(outputs, are_fed), given, strict=True):
        graph.replace_uses(value, stand_in)
    graph.set_outputs(outputs)
    return with_inputs(replace(exposed, graph=graph), given)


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


def _result(
    tally: Tally, harm: Harm | None, threshold: float | None, is_rounded: bool
) -> LayerError:
    value, own = tally.pair.reference, tally.own.decibels()
    if threshold is None:
        same_steps = value.quant and value.quant == tally.pair.other.quant
        threshold = ROUNDED_DB if is_rounded and not same_steps else EXACT_DB
    return LayerError(
        value.name,
        operator=tally.pair.operator,
        own_sqnr=own,
        accumulated_sqnr=tally.accumulated.decibels(),
        clipped=tally.clipped / max(tally.elements, 1),
        diverges=own < threshold,
        is_output=tally.pair.is_output,
        alone_sqnr=harm.alone if harm else None,
        recovered_sqnr=harm.recovered if harm else None,
        bounds=tally.bounds if tally.step else None,
        median_steps=tally.median_steps(),
    )
