"""Orders nodes. ONNX demands sorted graphs, but graph editors save unsorted ones."""

from collections.abc import Iterator, Sequence
from graphlib import CycleError, TopologicalSorter
from typing import TypeAlias

from nnweave.errors import ModelError
from nnweave_onnx.schema import Proto, subgraphs

Step: TypeAlias = tuple[int, Proto]
"""A node, after its index in the file."""


def in_dependency_order(nodes: Sequence[Proto]) -> list[Step]:
    """The nodes with their indices, in the file's order if that can run."""
    writers = {name: index for index, node in enumerate(nodes) for name in node.output if name}
    needs = {
        index: {writers[name] for name in names_read(node) if name in writers}
        for index, node in enumerate(nodes)
    }
    if all(writer < index for index, found in needs.items() for writer in found):
        return list(enumerate(nodes))
    try:
        return [(index, nodes[index]) for index in TopologicalSorter(needs).static_order()]
    except CycleError as error:
        raise ModelError(f"the nodes {error.args[1]} form a cycle") from error


def names_read(node: Proto) -> Iterator[str]:
    """The node's inputs, and the outer tensors that its subgraphs use."""
    yield from node.input
    for _, graph in subgraphs(node):
        own = {item.name for item in (*graph.input, *graph.initializer)}
        own.update(name for inner in graph.node for name in inner.output)
        used = [name for inner in graph.node for name in names_read(inner)]
        yield from {*used, *(info.name for info in graph.output)} - own
