"""Ways to damage an ONNX model, and to store it in less usual forms first."""

import contextlib

import numpy as np
import onnx
from onnx import helper, numpy_helper

NUMBERS = [0, 1, -1, 2, -2, 3, 5, -7, 64, 1000, 2**20, 2**31 - 1, 2**31, -(2**31)]
NUMBERS += [2**63 - 1, -(2**63)]
REALS = [0.0, -1.0, 1e30, 1e-30, float("inf"), float("nan")]
PATHS = ["weights", "../weights", ".", "model.onnx", "a\0b", "-1", "7", "9" * 30]
INERT = {"name", "producer_name", "ir_version", "graph", "opset_import", "tensor_type"}


def _fields(message):
    for field, value in message.ListFields():
        yield message, field
        if field.message_type:
            for item in value if field.is_repeated else [value]:
                yield from _fields(item)


def nodes_of(model):
    """Also those of subgraphs and functions."""
    return [message for message, field in _fields(model) if field.name == "op_type"]


def _spoilt_bytes(old, rng):
    """Other bytes, or the same with one 64-bit number changed."""
    if len(old) < 8 or rng.random() < 0.3:
        return rng.choice([b"", b"\xff" * 4, b"\xff" * 8, b"\x7f" * 8])
    at = 8 * rng.randrange(len(old) // 8)
    return old[:at] + np.int64(rng.choice(NUMBERS)).tobytes() + old[at + 8 :]


def change_field(model, rng):
    """Change one field, leaving the file well-formed. Another name may close a cycle."""
    # Names are most of a file's fields, so the kind of field is drawn first.
    found = list(_fields(model))
    field = rng.choice(list(dict.fromkeys(field for _, field in found if field.name not in INERT)))
    message = rng.choice([message for message, other in found if other is field])
    old = getattr(message, field.name)
    if rng.random() < 0.15 or (field.message_type and not field.is_repeated):
        return message.ClearField(field.name)
    if field.is_repeated and (field.message_type or rng.random() < 0.4):
        return old.pop(rng.randrange(len(old))) if rng.random() < 0.6 else old.append(old[0])
    node = rng.choice([*nodes_of(model), onnx.NodeProto()])
    names = {"op_type": [node.op_type], "value": PATHS}.get(field.name)

    def other(value):
        if isinstance(value, bytes):
            return _spoilt_bytes(value, rng)
        options = {int: NUMBERS, float: REALS, str: names or ["", *node.input, *node.output]}
        return rng.choice(options[type(value)])

    with contextlib.suppress(ValueError):  # out of the field's range
        if field.is_repeated:
            index = rng.randrange(len(old))
            old[index] = other(old[index])
        else:
            setattr(message, field.name, other(old))
    return None


def change_bytes(data, rng):
    data = bytearray(data)
    for _ in range(rng.randint(1, 3)):
        data[rng.randrange(len(data))] = rng.randrange(256)
    return bytes(data[: rng.choice([None, None, None, rng.randrange(len(data))])])


def store_sparse(model):
    """Of the last initializer."""
    tensor = model.graph.initializer.pop()
    flat = numpy_helper.to_array(tensor).ravel()
    values = numpy_helper.from_array(flat[::-1].copy(), tensor.name)
    indices = numpy_helper.from_array(np.arange(flat.size)[::-1].copy())
    model.graph.sparse_initializer.append(helper.make_sparse_tensor(values, indices, tensor.dims))


def store_outside(model, path):
    with path.open("wb") as file:
        for tensor in model.graph.initializer:
            if tensor.raw_data:
                place = path.name, file.tell(), file.write(tensor.raw_data)
                onnx.external_data_helper.set_external_data(tensor, *place)
                tensor.ClearField("raw_data")


def nest(model, depth):
    """Move the nodes into a branch within branches."""
    graph = model.graph
    graph.initializer.append(numpy_helper.from_array(np.array(True), "always"))
    for _ in range(depth):
        branch = helper.make_graph(graph.node, "branch", [], graph.output)
        names, empty = [info.name for info in graph.output], helper.make_graph([], "empty", [], [])
        del graph.node[:]
        graph.node.append(
            helper.make_node("If", ["always"], names, then_branch=branch, else_branch=empty)
        )
