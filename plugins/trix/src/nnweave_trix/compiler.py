"""Chooses the regions of a graph that become programs."""

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import groupby

from nnweave import ImportedGraph
from nnweave.backend import NEEDS_FIXED_SHAPES, Failure, ILayerSupport, Refusal
from nnweave.errors import UnsupportedError
from nnweave.ir import Dim, Graph, Node, Value
from nnweave_trix.batching import batch_of, one_sample
from nnweave_trix.bulk import Bulk
from nnweave_trix.options import DeviceDescription
from nnweave_trix.program import encode
from nnweave_trix.support import objection, tensor_objection
from nnweave_trix.tiling import dram_bytes, sram_objection


class LayerSupport(ILayerSupport):
    def __init__(self, device: DeviceDescription) -> None:
        self._device = device

    def check(self, node: Node) -> Refusal | None:
        reason = self._objection(node)
        return Refusal(reason) if reason else None

    def _objection(self, node: Node) -> str | None:
        if isinstance(node.op, Bulk):
            return _dram_objection(node.op.header.dram_bytes, self._device)
        if reason := objection(node):
            return reason
        if node.symbols:
            if batch_of(node) is None:
                return NEEDS_FIXED_SHAPES
            inputs = [value for value in node.inputs if value.data is None]
            (node,) = one_sample(Graph(inputs=inputs, nodes=[node])).nodes
        return sram_objection(node, self._device)


def compile_regions(
    part: Graph, device: DeviceDescription
) -> Iterator[tuple[Sequence[Node], bytes] | Failure]:
    """A program for each region. A region ends where the device's memory does."""
    for region in _regions(part.nodes):
        count = _count_fitting(part, region, device)
        if count:
            graph = _for_device(part.extract(region[:count])[0])
            inputs = [f"input{position}" for position in range(len(graph.inputs))]
            outputs = [f"output{position}" for position in range(len(graph.outputs))]
            yield region[:count], encode(graph, inputs, outputs)
        if count < len(region):
            reason = _dram_objection(_dram_needed(part, region), device)
            assert reason
            yield Failure(reason, region[count:])


def compile_model(model: ImportedGraph, device: DeviceDescription) -> bytes:
    """A whole model as one program, or an error that names all that stands in the way."""
    graph, support = model.graph, LayerSupport(device)
    if any(isinstance(node.op, Bulk) for node in graph.nodes):
        raise UnsupportedError("it is compiled already")
    problems = []
    for node in graph.nodes:
        if refusal := support.check(node):
            problems.append(f"{node}: trix {refusal.reason}")
    problems += [f'the state "{state.name}": a program keeps no state' for state in graph.states]
    if not problems:
        graph = _for_device(graph)
        names = *model.input_names, *model.output_names
        for name, value in zip(names, (*graph.inputs, *graph.outputs), strict=True):
            if reason := _edge_objection(value):
                problems.append(f'"{name}": trix {reason}')
    if not problems and (reason := _dram_objection(dram_bytes(graph), device)):
        problems = [f"the whole model: trix {reason}"]
    if problems:
        raise UnsupportedError("\n  ".join(["it cannot be one program:", *dict.fromkeys(problems)]))
    return encode(graph, model.input_names, model.output_names)


def _regions(nodes: Sequence[Node]) -> Iterator[list[Node]]:
    """The nodes between those that are programs already, grouped by their free batch size.

    No tensor joins nodes with different free batches, so no path leaves a region and returns.
    """
    for is_compiled, run in groupby(nodes, lambda node: isinstance(node.op, Bulk)):
        if is_compiled:
            continue
        regions: defaultdict[Dim | None, list[Node]] = defaultdict(list)
        for node in run:
            regions[batch_of(node) if node.symbols else None].append(node)
        yield from regions.values()


def _for_device(graph: Graph) -> Graph:
    """For one sample where the samples are independent, and otherwise for the whole batch."""
    batches = {batch_of(node) for node in graph.nodes}
    first_axes = {value.shape[:1] for value in (*graph.inputs, *graph.outputs)}
    is_batch = len(batches) == 1 and first_axes == {(batch,) for batch in batches}
    has_constant_output = any(value.data is not None for value in graph.outputs)
    return one_sample(graph) if is_batch and not has_constant_output else graph


def _dram_needed(part: Graph, nodes: Sequence[Node]) -> int:
    return dram_bytes(_for_device(part.extract(nodes)[0]))


def _count_fitting(part: Graph, region: Sequence[Node], device: DeviceDescription) -> int:
    """How many of the region's first nodes fit."""
    if _dram_needed(part, region) <= device.dram_bytes:
        return len(region)
    counts = range(1, len(region))
    return bisect_right(
        counts, device.dram_bytes, key=lambda count: _dram_needed(part, region[:count])
    )


def _dram_objection(needed: int, device: DeviceDescription) -> str | None:
    if needed <= device.dram_bytes:
        return None
    return f"has {device.dram_bytes:,} bytes of DRAM, but the program needs {needed:,}"


def _edge_objection(value: Value) -> str | None:
    return tensor_objection(value) or (None if value.type.is_static else NEEDS_FIXED_SHAPES)
