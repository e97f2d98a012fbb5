"""How a layer of fixed shapes is cut to fit the SRAM, and what a program takes of the DRAM."""

from bisect import bisect_right
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial

from nnweave import ops
from nnweave.ir import Bindings, Graph, Node, Value, ceil_div, static
from nnweave.memory import Block, lower_bound
from nnweave.observer import bytes_of
from nnweave.ops import span
from nnweave_trix.options import DeviceDescription


def nbytes(value: Value) -> int:
    return bytes_of(value.type, Bindings())


@dataclass(frozen=True)
class Tiling:
    """The bytes that are brought into SRAM, those that several tiles need counted each time."""

    tiles: int
    input_bytes: int
    weight_bytes: int


@dataclass(frozen=True, kw_only=True)
class _Grid:
    """A layer as rows and channels of output. A tile is some of each, with all that they need."""

    images: int = 1
    rows: int
    channels: int
    input_rows: int
    input_row_bytes: int
    output_bytes: int
    """Of one channel in one row."""
    weight_bytes: int = 0
    """Of one channel."""
    stride: int = 1
    reach: int = 1
    """How many rows of input one row of output needs."""
    is_channelwise: bool = False
    """Whether a channel of output needs only its own share of the input."""

    def input_bytes(self, channels: int, rows: int) -> int:
        whole = min(self.input_rows, (rows - 1) * self.stride + self.reach) * self.input_row_bytes
        return ceil_div(whole * channels, self.channels) if self.is_channelwise else whole

    def footprint(self, channels: int, rows: int) -> int:
        own = channels * (self.weight_bytes + rows * self.output_bytes)
        return own + self.input_bytes(channels, rows)

    def tilings(self, channels: int, rows: int) -> Iterator[Tiling]:
        """Either the weights stay while the rows pass, or the other way round."""
        groups = ceil_div(self.channels, channels)
        full, rest = divmod(self.rows, rows)
        bands = self.images * ceil_div(self.rows, rows)
        band_bytes = partial(self.input_bytes, self.channels)
        inputs = self.images * (full * band_bytes(rows) + (band_bytes(rest) if rest else 0))
        weights = self.channels * self.weight_bytes
        yield Tiling(groups * bands, inputs * (1 if self.is_channelwise else groups), weights)
        yield Tiling(groups * bands, inputs, weights * bands)


def tile(node: Node, device: DeviceDescription) -> Tiling | None:
    """The tiling with the least traffic; `None` if even the smallest tile does not fit."""
    if (grid := _grid(node)) is None:
        computed = sum(nbytes(value) for value in node.inputs if value.data is None)
        constant = sum(nbytes(value) for value in node.inputs) - computed
        tiles = ceil_div(computed + constant + nbytes(node.output), device.sram_bytes)
        return Tiling(tiles, computed, constant)
    choices: list[Tiling] = []
    for channels in _channel_counts(grid.channels, device.mac_columns):
        footprint = partial(grid.footprint, channels)
        if rows := bisect_right(range(1, grid.rows + 1), device.sram_bytes, key=footprint):
            choices += grid.tilings(channels, rows)
    return min(choices, key=lambda t: (t.input_bytes + t.weight_bytes, t.tiles), default=None)


def sram_objection(node: Node, device: DeviceDescription) -> str | None:
    if (grid := _grid(node)) is None:
        return None
    least = grid.footprint(min(grid.channels, device.mac_columns), 1)
    if least <= device.sram_bytes:
        return None
    return f"has {device.sram_bytes:,} bytes of SRAM, but the smallest tile needs {least:,}"


def dram_bytes(graph: Graph) -> int:
    """The constants, the inputs and outputs of one sample, and the most results live at once."""
    steps = {node: step for step, node in enumerate(graph.nodes)}
    results = []
    for node, step in steps.items():
        if not node.output.is_output:
            last_read = max((steps[user] for user in node.output.users), default=step)
            results.append(Block(nbytes(node.output), step, last_read))
    resident = (value for value in graph.values() if value.is_output or not value.producer)
    return sum(map(nbytes, resident)) + lower_bound(results)


def _channel_counts(channels: int, columns: int) -> Iterator[int]:
    """All channels, and then halves of them in whole widths of the array."""
    yield channels
    while channels > columns:
        channels = ceil_div(channels, 2 * columns) * columns
        yield channels


def _grid(node: Node) -> _Grid | None:
    """`None` for a layer that streams, and so needs no tiles of a certain shape."""
    op, x, y = node.op, node.inputs[0], node.output
    shape, result = x.type.static_shape, y.type.static_shape
    if isinstance(op, ops.Softmax):
        line = shape[op.axis]
        lines = nbytes(x) // x.dtype.itemsize // line
        return _Grid(
            rows=lines,
            channels=1,
            input_rows=lines,
            input_row_bytes=line * x.dtype.itemsize,
            output_bytes=line * y.dtype.itemsize,
        )
    weights = sum(map(nbytes, node.inputs[1:])) // result[-1] if isinstance(op, ops.Weighted) else 0
    if isinstance(op, ops.FullyConnected):
        row_bytes = shape[-1] * x.dtype.itemsize
        rows = nbytes(x) // row_bytes
        return _Grid(
            rows=rows,
            channels=result[-1],
            input_rows=rows,
            input_row_bytes=row_bytes,
            output_bytes=y.dtype.itemsize,
            weight_bytes=weights,
        )
    if isinstance(op, ops.Conv2D):
        taps = node.inputs[1].shape[1]
        is_channelwise = op.groups == shape[3] > 1
    elif isinstance(op, ops.MaxPool2D | ops.AveragePool2D):
        taps = op.window[0]
        is_channelwise = True
    else:
        return None
    return _Grid(
        images=shape[0],
        rows=result[1],
        channels=result[3],
        input_rows=shape[1],
        input_row_bytes=shape[2] * shape[3] * x.dtype.itemsize,
        output_bytes=result[2] * y.dtype.itemsize,
        weight_bytes=weights,
        stride=op.strides[0],
        reach=static([span(taps, op.dilations[0])])[0],
        is_channelwise=is_channelwise,
    )
