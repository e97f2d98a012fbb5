"""Finds which resource variables a subgraph reads and assigns, without building it."""

from collections.abc import Iterator
from typing import NamedTuple

from nnweave_tflite.read.file import File, Operation, Subgraph
from nnweave_tflite.read.tensors import Tensor


class ResourceUse(NamedTuple):
    """What one call of a subgraph may do with the variables, apart from its initializers."""

    named: set[str]
    """Every variable that it has a handle of."""
    live_in: set[str]
    """Those whose earlier value it may read, or keep by skipping an assignment in a branch."""
    assigned: dict[str, Tensor]
    """Those that it may assign, each with a tensor that it assigns."""
    initializers: tuple[int, ...]
    """The subgraphs that its CALL_ONCE operators name."""


def resource_name(file: File, handle: Operation) -> str:
    """A file's subgraphs share their variables, but the models of a package do not."""
    parts = handle.options["container"], handle.options["shared_name"]
    owner = file.subgraph(0).number
    name = f"variable {'/'.join(filter(None, parts))!r}"
    return f"{name} of subgraph {owner}" if owner else name


def resource_use(file: File, entry: Subgraph) -> ResourceUse:
    subgraphs = file.reachable(entry, through_initializers=False)
    handles = {
        operation.outputs[0]: resource_name(file, operation)
        for operation in _operations(subgraphs, "VAR_HANDLE")
        if operation.options and operation.outputs
    }
    named = set(handles.values())

    def targets(operation: Operation) -> set[str]:
        """A handle that a branch or loop gets as an input may be any variable's."""
        handle = operation.inputs[0] if operation.inputs else None
        return {handles[handle]} if handle in handles else named

    assigned: dict[str, Tensor] = {}
    for operation in _operations(subgraphs, "ASSIGN_VARIABLE"):
        if len(operation.inputs) == 2 and (value := operation.inputs[1]):
            is_certain = operation.inputs[0] in handles
            found = dict.fromkeys(targets(operation), value)
            assigned = assigned | found if is_certain else found | assigned

    live_in: set[str] = set()
    written: set[str] = set()
    has_called = False
    for operation in entry.operations:
        kind = operation.origin.kind
        if kind == "ASSIGN_VARIABLE" and len(names := targets(operation)) == 1:
            written |= names
        elif kind == "READ_VARIABLE":
            live_in |= targets(operation) - written
        elif operation.callees and kind != "CALL_ONCE" and not has_called:
            has_called = True  # all branches and loops are taken to come at the first of them
            for inner in _operations(subgraphs[1:], "READ_VARIABLE", "ASSIGN_VARIABLE"):
                live_in |= targets(inner) - written

    calls = _operations(subgraphs, "CALL_ONCE")
    initializers = dict.fromkeys(index for call in calls for index in call.callees)
    return ResourceUse(named, live_in, assigned, tuple(initializers))


def _operations(subgraphs: list[Subgraph], *kinds: str) -> Iterator[Operation]:
    return (op for subgraph in subgraphs for op in subgraph.operations if op.origin.kind in kinds)
