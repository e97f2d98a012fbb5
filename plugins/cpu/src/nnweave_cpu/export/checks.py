"""Finds all of a graph that cannot be exported, and says what to do about it."""

from collections import defaultdict

from nnweave import ImportedGraph
from nnweave.compiler.lowering import LayerSupport, type_objection
from nnweave.errors import UnsupportedError
from nnweave.ir import Node
from nnweave_cpu.lowering.operators import OPERATORS


def check_operators(imported: ImportedGraph) -> None:
    graph = imported.graph
    places: defaultdict[str, list[str]] = defaultdict(list)
    for node in graph.nodes:
        if reason := _objection(node):
            places[reason] += map(str, node.origins or [node])
    edges = [
        *zip(imported.input_names, graph.inputs, strict=False),  # the states follow, unnamed
        *zip(imported.output_names, graph.outputs, strict=False),
    ]
    for name, value in edges:
        if reason := type_objection(value):
            places[f"the cpu backend {reason}"].append(f'the tensor "{name}"')
    if places:
        listed = "".join(
            f"\n  {', '.join(dict.fromkeys(where))}: {reason}" for reason, where in places.items()
        )
        raise UnsupportedError(
            f"these do not run in generated code, so they cannot be exported:{listed}\n"
            "End the model before them with --until TENSOR and do the rest in C, "
            "or convert it again without them."
        )


def is_exportable(node: Node) -> bool:
    return _objection(node) is None


def _objection(node: Node) -> str | None:
    if node.op.binds:
        return "a size depends on the data"
    refusal = LayerSupport(OPERATORS).check(node)
    return f"the cpu backend {refusal.reason}" if refusal else None
