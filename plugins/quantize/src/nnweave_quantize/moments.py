"""The mean and covariance of what each layer multiplies its weights by."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import TypeAlias

import numpy as np

from nnweave import ImportedGraph, ops
from nnweave.ir import Array, Node, Operator, Value, float32, static
from nnweave_quantize.calibration import checked_samples
from nnweave_quantize.data import Dataset
from nnweave_quantize.layers import is_real
from nnweave_quantize.models import Model, with_outputs
from nnweave_quantize.statistics import Statistics

ROWS_A_RUN = 256
"""A layer's input gives at most so many of its tokens or patches, drawn at random."""
ROWS_AT_ONCE = 1024
"""Products of fewer rows would be bound by the memory that holds their sums."""
MAX_DEPTH = 4608
MAX_BYTES = 1 << 30
"""Of all covariances. The deepest layers do without, until the rest fit."""

WeightsKey: TypeAlias = tuple[Value, Operator]


def weights_key(node: Node) -> WeightsKey:
    """Layers that share their weights, as the steps of an unrolled loop do, have one key."""
    return node.inputs[1], node.op


def matrix_shape(node: Node) -> tuple[int, int, int]:
    """A layer's weights as `[groups, output channels of a group, numbers in each one's sum]`."""
    groups = node.op.groups if isinstance(node.op, ops.Convolution) else 1
    channels, *rest = node.inputs[1].type.static_shape
    return groups, channels // groups, int(np.prod(rest))


@dataclass
class Moments:
    mean: Array
    """`[groups, depth]`."""
    covariance: Array | None = None
    """`[groups, depth, depth]`."""
    rows: int = 0


def moments_from_means(
    layers: Collection[Node], statistics: Statistics
) -> dict[WeightsKey, Moments]:
    """What can be told without the samples."""
    found = {}
    for node in filter(_reads_rows, layers):
        sums = statistics.channel_sums.get(node.inputs[0].name)
        if sums is not None and np.isfinite(sums).all():
            groups, _, depth = matrix_shape(node)
            means = sums.reshape(groups, -1) / statistics.samples
            found[weights_key(node)] = Moments(np.tile(means, depth // means.shape[1]))
    return found


def measure_moments(
    model: Model, imported: ImportedGraph, layers: Collection[Node], data: Dataset
) -> dict[WeightsKey, Moments]:
    readers: dict[WeightsKey, list[Node]] = {}
    for node in filter(_reads_rows, layers):
        readers.setdefault(weights_key(node), []).append(node)
    # Layers that read the same rows, as an attention's three projections do, share their sums.
    views = {
        key: (key[1], nodes[0].inputs[1].shape[1:], *(node.inputs[0] for node in nodes))
        for key, nodes in readers.items()
    }
    sums = _start_sums({view: readers[key] for key, view in views.items()})
    if not (read := list(dict.fromkeys(node.inputs[0] for s in sums.values() for node in s.nodes))):
        return {}
    graph = imported.graph.copy()
    copies = dict(zip(imported.graph.values(), graph.values(), strict=True))
    rng = np.random.default_rng(0)
    with model.start(with_outputs(imported, graph, [copies[x] for x in read])) as session:
        for sample in checked_samples(data, session, "Measuring the layers' inputs"):
            arrays = dict(zip(read, sample.run(session), strict=True))
            for each in sums.values():
                for node in each.nodes:
                    each.add(_rows(node, arrays[node.inputs[0]], rng))
    found = {view: each.moments() for view, each in sums.items()}
    return {key: moments for key, view in views.items() if (moments := found[view])}


def _reads_rows(node: Node) -> bool:
    is_product = isinstance(node.op, ops.FullyConnected | ops.Conv2D)
    is_constant = is_product and node.inputs[1].data is not None and node.inputs[1].data.size > 0
    return is_constant and node.inputs[0].data is None and is_real(node.inputs[0])


@dataclass
class _Sums:
    nodes: list[Node]
    products: Array | None
    count: int = 0
    origin: Array | None = None
    """Near the mean. Sums are taken from it, or float32 would lose a small variance."""
    total: Array | float = 0.0
    pending: list[Array] = field(default_factory=list)

    def add(self, rows: Array) -> None:
        self.pending.append(rows)
        if sum(part.shape[1] for part in self.pending) >= ROWS_AT_ONCE:
            self._flush()

    @np.errstate(all="ignore")
    def moments(self) -> Moments | None:
        """Nothing if the input was empty or not finite."""
        self._flush()
        if self.origin is None or not np.isfinite(offset := self.total / self.count).all():
            return None
        if (covariance := self.products) is not None:
            covariance /= self.count
            covariance -= np.einsum("gi,gj->gij", *[np.asarray(offset, float32)] * 2)
            covariance = covariance if np.isfinite(covariance).all() else None
        return Moments(self.origin + offset, covariance, self.count)

    @np.errstate(all="ignore")
    def _flush(self) -> None:
        if not any(part.size for part in self.pending):
            return
        rows, self.pending = np.concatenate(self.pending, axis=1), []
        if self.origin is None:
            self.origin = rows.mean(axis=1)
        rows -= self.origin[:, None]
        self.count += rows.shape[1]
        self.total += rows.sum(axis=1).astype(float)
        if self.products is not None:
            self.products += rows.mT @ rows


def _start_sums(readers: Mapping[object, list[Node]]) -> dict[object, _Sums]:
    sums, room = {}, MAX_BYTES
    for view, nodes in sorted(readers.items(), key=lambda item: matrix_shape(item[1][0])[2]):
        groups, _, depth = matrix_shape(nodes[0])
        room -= groups * depth * depth * float32.itemsize
        fits = room >= 0 and depth <= MAX_DEPTH
        sums[view] = _Sums(nodes, np.zeros((groups, depth, depth), float32) if fits else None)
    return sums


def _rows(node: Node, x: Array, rng: np.random.Generator) -> Array:
    """Some of the vectors that the weights meet, as `[groups, count, depth]`."""
    op, (groups, _, depth) = node.op, matrix_shape(node)
    if not isinstance(op, ops.Conv2D):
        patches = x.reshape(-1, 1, 1, depth, 1, 1)
    else:
        window = node.inputs[1].type.static_shape[1:3]
        spans = static(map(ops.span, window, op.dilations))
        # Padding that depends on the image's size is taken at its most.
        pads = [
            [pad if isinstance(pad, int) else span // 2 for pad in both]
            for both, span in zip(op.pads, spans, strict=True)
        ]
        padded = np.pad(x, [[0, 0], *pads, [0, 0]]) if np.any(pads) else x
        patches = np.lib.stride_tricks.sliding_window_view(padded, spans, axis=(1, 2))
        (down, across), (tall, wide) = op.strides, op.dilations
        patches = patches[:, ::down, ::across, :, ::tall, ::wide]
    count = int(np.prod(patches.shape[:3]))
    chosen = rng.integers(count, size=ROWS_A_RUN) if count > ROWS_A_RUN else np.arange(count)
    taps = patches.shape[4] * patches.shape[5]
    rows = patches[np.unravel_index(chosen, patches.shape[:3])]
    rows = rows.reshape(len(chosen), groups, depth // taps, taps)
    return np.asarray(rows.transpose(1, 0, 3, 2).reshape(groups, len(chosen), depth))
