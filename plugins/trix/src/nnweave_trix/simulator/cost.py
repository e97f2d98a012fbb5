"""Estimates what a program costs on the described device. No hardware has been measured.

Arithmetic and DRAM traffic overlap fully, so a layer takes as long as the slower of the two.
"""

import math
from collections.abc import Iterator

from nnweave import ops
from nnweave.errors import UnsupportedError
from nnweave.ir import Bindings, Graph, Node, Value, ceil_div
from nnweave.observer import Work
from nnweave_trix.driver import LayerReport
from nnweave_trix.options import DeviceDescription
from nnweave_trix.tiling import Tiling, nbytes, sram_objection, tile

CYCLES_PER_TILE = 100
"""To set up a tile's transfers and fill the pipeline."""


def estimate(graph: Graph, device: DeviceDescription) -> Iterator[LayerReport]:
    tilings = {node: _tiling(node, device) for node in graph.nodes}
    # A result stays in SRAM if only the next layer needs it, and neither has to be cut.
    resident = {
        node.output
        for node, following in zip(graph.nodes, graph.nodes[1:], strict=False)
        if node.output.only_user is following
        and tilings[node].tiles == tilings[following].tiles == 1
    }
    bytes_per_cycle = device.dram_gb_per_s * 1e3 / device.clock_mhz
    for node, tiling in tilings.items():
        traffic = _traffic(node, tiling, resident)
        busy = _arithmetic_cycles(node, device)
        waiting = math.ceil(traffic / bytes_per_cycle)
        cycles = max(busy, waiting) + CYCLES_PER_TILE * tiling.tiles
        flops = Work.of(node).flops(Bindings())
        macs = flops // 2 * _passes(node) if isinstance(node.op, ops.Weighted) else 0
        yield LayerReport(
            node.op.kind,
            node.origins,
            flops,
            cycles,
            mac_use=macs / (cycles * device.mac_rows * device.mac_columns),
            dram_bytes=traffic,
            memory_bound=waiting > busy,
        )


def _tiling(node: Node, device: DeviceDescription) -> Tiling:
    if (tiling := tile(node, device)) is None:
        raise UnsupportedError(f"{node}: the device {sram_objection(node, device)}")
    return tiling


def _traffic(node: Node, tiling: Tiling, resident: set[Value]) -> int:
    if isinstance(node.op, ops.Reshape) and resident.isdisjoint((node.inputs[0], node.output)):
        return 0  # the same bytes of DRAM under another name
    saved = sum(nbytes(value) for value in node.inputs if value in resident)
    written = 0 if node.output in resident else nbytes(node.output)
    return max(tiling.input_bytes - saved, 0) + tiling.weight_bytes + written


def _passes(node: Node) -> int:
    """The array multiplies bytes, so a 16-bit factor takes two passes."""
    return node.inputs[0].dtype.itemsize * node.inputs[1].dtype.itemsize


def _arithmetic_cycles(node: Node, device: DeviceDescription) -> int:
    op = node.op
    results = math.prod(node.output.type.static_shape)
    if isinstance(op, ops.Weighted):
        channels, *filter_shape = node.inputs[1].type.static_shape
        groups = op.groups if isinstance(op, ops.Conv2D) else 1
        terms = math.prod(filter_shape)
        if groups > 1 and filter_shape[-1] == 1:
            # Depthwise: no two columns share an input, so only one row of the array can be fed.
            per_pixel = terms * ceil_div(channels, device.mac_columns)
        else:
            columns = groups * ceil_div(channels // groups, device.mac_columns)
            per_pixel = ceil_div(terms, device.mac_rows) * columns
        return results // channels * per_pixel * _passes(node)
    match op:
        case ops.Reshape():
            steps = 0
        case ops.MaxPool2D() | ops.AveragePool2D():
            steps = results * math.prod(op.window)
        case ops.Reduce():
            steps = math.prod(node.inputs[0].type.static_shape)
        case ops.Softmax():
            steps = 3 * results  # the greatest, the sum, and the scaling
        case _:
            steps = results
    return ceil_div(steps, device.mac_columns)
