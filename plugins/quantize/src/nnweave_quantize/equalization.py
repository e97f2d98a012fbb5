"""Evens out the ranges of tensors' channels, by factors that fold into the layers on both sides.

One scale serves all the channels of an activation, so a channel that is a hundredth of the widest
gets two or three steps. This is cross-layer equalisation (Nagel et al., 2019) by measured ranges,
as in SmoothQuant (Xiao et al., 2023). The graph computes the same outputs.

No factor passes through HardSwish or SiLU. But each is `x * gate(x)`, so the gate alone gets its
input back at the old size, from a depthwise 1x1 convolution.
"""

import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from nnweave import ImportedGraph, compose, integer, ops
from nnweave.ir import Array, Builder, Graph, Label, Node, Operator, Value, bounds, float32, static
from nnweave_quantize.calibration import checked_samples
from nnweave_quantize.channel_groups import absorbs, free_groups, is_self_gate
from nnweave_quantize.data import Dataset
from nnweave_quantize.layers import layer_output
from nnweave_quantize.models import Model, name_tensors, with_outputs
from nnweave_quantize.plan import SATURATING
from nnweave_quantize.rebuilding import Rebuilder, named_as
from nnweave_quantize.statistics import Range

STRENGTH = 0.9
"""At 1 every channel would fill the range, and be clipped by a sample that goes further."""
HEADROOM = 8
"""Over the root of the number of values seen: the share by which a channel may pass its peak."""
LEAST_SHARE = 1 / 256
"""Of the widest channel. A narrower one may only have been idle in the samples."""
POOLED = 16
"""A tensor counts as pooled if another of its group is so many times as large."""
MIN_GAIN = 1.1
"""In noise power. Tensors that would gain less keep their numbers, and so can be compared."""
MIN_GATED_GAIN = 1.5
"""Where it costs a convolution."""
MARK = "/equalized"
_ONE = np.ones(1, float32)


def equalize(
    model: Model, imported: ImportedGraph, quantized: Collection[Node], data: Dataset
) -> tuple[ImportedGraph, dict[str, Range]]:
    """The graph, equalised around its `quantized` nodes. Also the tensors whose channels it has
    rescaled, each with the range beyond which its readers cannot tell numbers apart."""
    groups = [g for g in free_groups(imported.graph) if any(x.producer in quantized for x in g)]
    if not groups:
        return imported, {}
    rounded = [value for group in groups for value in _deciding(group)]
    peaks, samples = _channel_peaks(model, imported, rounded, data)
    factors: dict[Value, Array] = {}
    for group in groups:
        is_gated = any(is_self_gate(user) for value in group for user in value.users)
        # Neighbouring pixels are alike, so an image counts as about one row of them.
        places = max(bounds(x.type.size)[0] // bounds(x.shape[-1])[0] for x in group)
        headroom = 1 + HEADROOM / math.sqrt(samples * math.sqrt(places))
        found, gain = _factors([peaks[value] for value in group if value in peaks], headroom)
        if gain >= (MIN_GATED_GAIN if is_gated else MIN_GAIN):
            factors |= {x: found / _gate_top(x) for x in group}
    return _rescaled(model, imported, factors)


def equalized_like(
    model: Model, imported: ImportedGraph, other: Graph
) -> tuple[ImportedGraph, dict[str, Range]]:
    """As `equalize`, with the factors and the names that `other` has, so that the two compare.

    No file stores the factors. Each layer's are the ratios of its weights in the two graphs.
    """
    twins = {
        label.name.removesuffix(MARK): value
        for value in other.values()
        for label in value.labels
        if label.name.endswith(MARK)
    }
    graph = imported.graph
    groups = {x: g for g in free_groups(graph) if any(v.name in twins for v in g) for x in g}
    factors: dict[Value, Array] = {}
    for node in filter(absorbs, graph.nodes):
        x, y = next(value for value in node.inputs if value.data is None), node.output
        if y not in groups or y in factors or (x in groups and x not in factors):
            continue
        twin = twins.get(layer_output(node).name) or twins.get(y.name)
        if twin and (found := _ratios(node, factors.get(x, _ONE), twin)) is not None:
            factors |= {v: found * _gate_top(y) / _gate_top(v) for v in groups[y]}
    if not factors:
        return imported, {}
    rescaled, ranges = _rescaled(model, imported, factors)
    mark_rescaled(rescaled.graph, ranges)
    return rescaled, {name + MARK: span for name, span in ranges.items()}


def _rescaled(
    model: Model, imported: ImportedGraph, factors: Mapping[Value, Array]
) -> tuple[ImportedGraph, dict[str, Range]]:
    rescaled = _Rescaler(Builder(model.runtime.evaluate), factors).rebuild(imported)
    name_tensors(rescaled.graph)
    return rescaled, {x.name: (_floor(x) * float(f.max()), math.inf) for x, f in factors.items()}


def mark_rescaled(graph: Graph, names: Collection[str]) -> None:
    """These tensors no longer hold the numbers of their namesakes in the model."""
    for value in graph.values():
        if name := next((label.name for label in value.labels if label.name in names), None):
            value.labels = [Label(name + MARK)]


def _ratios(node: Node, before: Array, twin: Value) -> Array | None:
    """By what each channel of the node's result is multiplied in the layer that makes `twin`."""
    while isinstance(twin.op, ops.Quantize | ops.Dequantize | ops.Clip):
        twin = twin.operands[0]
    ours = next(value for value in node.inputs if value.data is not None)
    theirs = next((value for value in twin.operands if value.data is not None), None)
    if type(twin.op) is not type(node.op) or theirs is None or theirs.data is None:
        return None
    plain = ours.data * _constant_factors(node, before, _ONE)[node.inputs.index(ours)]
    scaled = integer.dequantize(theirs.data, theirs.type) if theirs.quant else theirs.data
    (channels,) = static(node.output.shape[-1:])
    if isinstance(node.op, ops.Mul):  # its channels are last, and may be broadcast
        both = np.broadcast_arrays(plain, scaled, np.ones(channels))
        plain, scaled = both[0].T, both[1].T
    if plain.size != scaled.size:
        return None
    plain, scaled = (each.reshape(channels, -1).astype(float) for each in (plain, scaled))
    products, powers = (plain * scaled).sum(axis=1), (plain * plain).sum(axis=1)
    ratios = np.divide(products, powers, out=np.ones(channels), where=products > 0)
    return np.asarray(ratios, float32)


def _gate_top(x: Value) -> int:
    """A HardSwish's input is made a sixth of its result where it can be, so that its gate is a
    ReLU6, which runtimes fuse with the convolution."""
    return 6 if _floor(x) > -math.inf and absorbs(x.producer) else 1


def _floor(x: Value) -> float:
    user = x.only_user
    is_cut_off = user and isinstance(user.op, ops.HardSwish) and is_self_gate(user)
    return SATURATING[ops.HardSwish][0] if is_cut_off else -math.inf


def _deciding(group: Sequence[Value]) -> Iterator[Value]:
    """Not a tensor that takes its clamp's range, nor a pooled one, which is cheap to raise."""
    most = max(bounds(value.type.size)[0] for value in group)
    for value in group:
        is_clamped = value.only_user and isinstance(value.only_user.op, ops.Clip)
        if not is_clamped and bounds(value.type.size)[0] * POOLED >= most:
            yield value


def _channel_peaks(
    model: Model, imported: ImportedGraph, tensors: Sequence[Value], data: Dataset
) -> tuple[dict[Value, Array], int]:
    """The greatest magnitude that each channel of each tensor reaches, and in how many samples."""
    graph = imported.graph.copy()
    copies = dict(zip(imported.graph.values(), graph.values(), strict=True))
    b = Builder(model.runtime.evaluate, graph)
    probes = []
    for x in tensors:
        sizes = b.add(ops.Abs(), b.add(ops.Clip(_floor(x)), copies[x]))
        probes.append(compose.reduce(b, ops.ReduceMax, sizes, range(x.rank - 1), keepdims=False))
    peaks = [np.zeros(probe.type.static_shape, float32) for probe in probes]
    samples = 0
    with model.start(with_outputs(imported, graph, probes)) as session:
        for sample in checked_samples(data, session, "Equalizing channels"):
            samples += 1
            for peak, found in zip(peaks, sample.run(session), strict=True):
                np.maximum(peak, found, out=peak)
    return dict(zip(tensors, peaks, strict=True)), samples


def _factors(peaks: Sequence[Array], headroom: float) -> tuple[Array, float]:
    """For the channels of tensors with these peaks; and by how much the noise then falls."""
    rows = np.array([row for row in peaks if row.any()], float)
    if not rows.size or not np.isfinite(rows).all():
        return np.ones(1), 1
    shares = (rows / rows.max(axis=1, keepdims=True)).max(axis=0)
    factors = np.where(shares > 0, np.clip(headroom * shares, LEAST_SHARE, 1) ** -STRENGTH, 1)
    gain = 1 / np.mean(factors[shares > 0] ** -2.0)
    return np.asarray(factors, float32), float(gain)


def _constant_factors(node: Node, before: Array, after: Array) -> list[Array]:
    """For each operand, if it is a constant, given the factors of the node's input and result."""
    op = node.op
    if isinstance(op, ops.Weighted):
        channels, *window, depth = node.inputs[1].type.static_shape
        groups = op.groups if isinstance(op, ops.Convolution) else 1
        columns = np.broadcast_to(before, groups * depth).reshape(groups, depth)
        ratios = after[:, None] / columns.repeat(channels // groups, axis=0)
        return [_ONE, ratios.reshape(channels, *[1] * len(window), depth), after]
    factor = after / before if isinstance(op, ops.Mul | ops.PRelu) else after
    return [factor] * len(node.inputs)


@dataclass
class _Rescaler(Rebuilder):
    factors: Mapping[Value, Array]

    def node(self, node: Node) -> list[Value]:
        if self.factors.keys().isdisjoint((*node.inputs, *node.outputs)):
            return super().node(node)
        op = node.op
        x = next(value for value in node.inputs if value.data is None)
        before, after = self.factors.get(x, _ONE), self.factors.get(node.output, _ONE)
        if is_self_gate(node):
            return [named_as(self._gated(op, self.find(x), before, after), node.output)]
        operands = [
            self.find(v) if v.data is None else named_as(self.b.constant(v.data * factor), v)
            for v, factor in zip(node.inputs, _constant_factors(node, before, after), strict=True)
        ]
        return [named_as(self.b.add(op, *operands), node.output)]

    def _gated(self, op: Operator, x: Value, factors: Array, after: Array) -> Value:
        b, top = self.b, round(float(after[0] / factors[0]))

        def restored(slope: float, offset: float) -> Value:
            weights = b.constant((slope / factors).reshape(-1, 1, 1, 1), float32)
            bias = b.constant(np.full(len(factors), offset, float32))
            return b.add(ops.Conv2D(groups=len(factors)), x, weights, bias)

        if isinstance(op, ops.Sigmoid):
            return b.add(op, restored(1, 0))
        return b.add(ops.Mul(), x, b.add(ops.Clip(0, top), restored(top / 6, top / 2)))
