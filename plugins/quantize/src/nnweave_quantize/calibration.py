"""Gathers statistics of a float model's tensors over a data set."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from nnweave import ImportedGraph, Session, compose, ops
from nnweave.errors import InputError, UnsupportedError
from nnweave.ir import Builder, Graph, Value, bounds, float32, int32, static
from nnweave_builtin.observers import extremes, summaries
from nnweave_quantize.data import Dataset
from nnweave_quantize.extremes import RunExtremes
from nnweave_quantize.histograms import BINS, count_elements
from nnweave_quantize.models import AnyModel, Model, activations, with_outputs
from nnweave_quantize.samples import Sample
from nnweave_quantize.statistics import Statistics

SPREAD = 2048
"""How many elements of each tensor go into its histogram in a run."""


def calibrate(model: AnyModel, data: Any) -> Statistics:
    """Run a float model on a `Dataset`, or on what one takes."""
    model = Model.of(model)
    return measure_tensors(model, model.in_float, data)


def measure_tensors(model: Model, imported: ImportedGraph, data: Any) -> Statistics:
    """Of a float graph that is made from the model."""
    graph = imported.graph.copy()
    if not (tensors := _measured(graph)):
        raise UnsupportedError(f"{model.name}: it has no float tensors, so it is already quantized")
    layer_inputs = _layer_inputs(graph)
    never_empty = [x for x in tensors if bounds(x.type.size)[0] > 0]
    b = Builder(model.runtime.evaluate, graph)
    probes = [
        extremes(b, tensors),
        summaries(b, layer_inputs, lambda x, _: _channel_means(b, x)),
        summaries(b, never_empty, lambda x, _: _spread_elements(b, x)),
        b.from_dims(tuple(x.type.size for x in never_empty)),
    ]

    runs = RunExtremes(len(tensors))
    channels = static(x.shape[-1] for x in layer_inputs)
    channel_sums = np.zeros(sum(channels))
    histograms = np.zeros((len(never_empty), BINS))
    has_histogram = np.isin(_names(tensors), _names(never_empty))
    with model.start(with_outputs(imported, graph, probes)) as session:
        for sample in checked_samples(data, session):
            ends, means, spread, sizes = sample.run(session)
            ends = ends.reshape(-1, 2)
            runs.add(ends)
            count_elements(histograms, spread.reshape(-1, SPREAD), ends[has_histogram], sizes)
            with np.errstate(invalid="ignore"):
                channel_sums += means
    sums_by_layer = np.split(channel_sums, np.cumsum(channels, dtype=int))
    return Statistics(
        _names(tensors),
        runs,
        channel_sums=dict(zip(_names(layer_inputs), sums_by_layer, strict=False)),
        histograms=dict(zip(_names(never_empty), histograms, strict=True)),
    )


def _layer_inputs(graph: Graph) -> list[Value]:
    """The tensors that are multiplied by weights, whose channels' means correct the biases."""
    read = dict.fromkeys(n.inputs[0] for n in graph.nodes if isinstance(n.op, ops.Weighted))
    return [x for x in read if _is_measurable(x) and isinstance(x.shape[-1], int)]


def _names(values: Sequence[Value]) -> list[str]:
    return [value.name for value in values]


def _channel_means(b: Builder, x: Value) -> Value:
    return compose.reduce(b, ops.ReduceMean, x, range(x.rank - 1), keepdims=False)


def _spread_elements(b: Builder, x: Value) -> Value:
    """One from a random place in each of `SPREAD` equal stretches, to favour no channel."""
    places = np.arange(SPREAD) + 0.99 * np.random.default_rng(0).random(SPREAD)
    size = compose.cast(b, b.from_dims(x.type.size), float32)
    indices = compose.cast(b, b.add(ops.Mul(), b.constant(places / SPREAD, float32), size), int32)
    return b.add(ops.Gather(0), compose.reshape_to(b, x, (x.type.size,)), indices)


def _is_measurable(value: Value) -> bool:
    return value.dtype == float32 and value.data is None and 0 not in value.shape


def _measured(graph: Graph) -> Sequence[Value]:
    """A view has the range of its source, and a tensor that is only clamped takes the clamp's."""
    return [
        value
        for value in activations(graph)
        if _is_measurable(value)
        and not isinstance(value.op, ops.Reshape | ops.Transpose)
        and not (value.only_user and isinstance(value.only_user.op, ops.Clip))
    ]


def checked_samples(data: Any, session: Session, step: str = "Calibrating") -> Iterator[Sample]:
    for sample in Dataset.of(data).samples(session.inputs, step):
        for spec, array in zip(session.inputs, sample.arrays, strict=True):
            if array.dtype.kind == "f" and array.size and not np.isfinite(array).any():
                raise InputError(f'{sample.name}: its input "{spec.name}" has no finite value')
        yield sample
