"""How much a subgraph expands to, found before any of it is built.

A small file can stand for a huge model: tensors share buffers, sparse weights leave out their
zeros, and a subgraph is built again for each call.
"""

from typing import NamedTuple

from nnweave.formats import Limits
from nnweave.ir import require
from nnweave_tflite.read.file import File, Subgraph


class _Footprint(NamedTuple):
    nodes: int
    held_bytes: int
    depth: int


def check_footprint(file: File, entry: int, limits: Limits) -> int:
    """Refuse subgraphs that call each other in a cycle, or that expand past a limit.

    Returns the bytes that their constants and variables take.
    """
    known: dict[int, _Footprint] = {}

    def measure(index: int, callers: list[int]) -> _Footprint:
        require(index not in callers, f"subgraph {index} calls itself")
        if index not in known:
            limits.check("depth", len(callers), f"subgraph {index}")
            subgraph = file.subgraph(index)
            callees = (callee for operation in subgraph.operations for callee in operation.callees)
            inner = [measure(callee, [*callers, index]) for callee in callees]
            known[index] = _Footprint(
                len(subgraph.operations) + sum(part.nodes for part in inner),
                _held_bytes(subgraph, limits) + sum(part.held_bytes for part in inner),
                max((part.depth + 1 for part in inner), default=0),
            )
        return known[index]

    total = measure(entry, [])
    limits.check("nodes", total.nodes, "the model")
    limits.check("depth", total.depth, "the innermost subgraph")
    limits.check("memory_bytes", total.held_bytes, "holding the weights")
    return total.held_bytes


def _held_bytes(subgraph: Subgraph, limits: Limits) -> int:
    read = {tensor for operation in subgraph.operations for tensor in operation.inputs}
    read.update(subgraph.outputs)
    held = (t for t in subgraph.tensors if t.is_variable or (t.raw.size and t in read))
    return sum(tensor.checked_bytes(limits) for tensor in held)
