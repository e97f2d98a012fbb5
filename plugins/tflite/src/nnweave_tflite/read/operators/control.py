"""Control flow and resource variables.

A resource is a constant that holds its variable's name. Variables pass through branches and loops
as further results, so the IR's subgraphs have no side effects.
"""

from collections.abc import Sequence

import numpy as np

from nnweave import compose
from nnweave.errors import ModelError, UnsupportedError
from nnweave.ir import Builder, Value, require
from nnweave_tflite.read.call import Call, Reader, Variables, present
from nnweave_tflite.read.file import File, Operation


def _flag(b: Builder, values: Sequence[Value]) -> Value:
    require(len(values) == 1, f"a condition must be one tensor, but is {len(values)}")
    return compose.reshape(b, values[0], ())


def if_(call: Call, condition: Value, *operands: Value | None) -> list[Value]:
    arguments = present(operands)
    names = list(call.variables)

    def branch(b: Builder, option: str) -> list[Value]:
        variables = dict(call.variables)
        results = call.tracer.trace(call[option], b, arguments, variables)
        return [*results, *_passed_on(variables, names)]

    results = compose.if_(
        call.b,
        _flag(call.b, [condition]),
        lambda b: branch(b, "then_subgraph_index"),
        lambda b: branch(b, "else_subgraph_index"),
    )
    count = len(results) - len(names)
    call.variables.update(zip(names, results[count:], strict=True))
    return results[:count]


def while_(call: Call, *operands: Value | None) -> list[Value]:
    """The loop carries the operands other than resources, and then all variables."""
    arguments = present(operands)
    names = list(call.variables)
    moving = [at for at in range(len(arguments)) if call.declared(at).type_name != "RESOURCE"]

    def unpacked(carried: Sequence[Value]) -> tuple[list[Value], Variables]:
        changed = dict(zip(moving, carried, strict=False))
        values = [changed.get(at, value) for at, value in enumerate(arguments)]
        return values, dict(zip(names, carried[len(moving) :], strict=True))

    def test(b: Builder, values: list[Value], variables: Variables) -> tuple[Value, list[Value]]:
        flag = _flag(b, call.tracer.trace(call["cond_subgraph_index"], b, values, variables))
        return flag, [*(values[at] for at in moving), *_passed_on(variables, names)]

    def body(b: Builder, carried: list[Value]) -> tuple[Value, list[Value], list[Value]]:
        values, variables = unpacked(carried)
        values = call.tracer.trace(call["body_subgraph_index"], b, values, variables)
        require(len(values) == len(arguments), "the loop's body must give as much as it takes")
        return *test(b, values, variables), []

    condition, carried = test(call.b, arguments, dict(call.variables))
    values, variables = unpacked(compose.while_(call.b, condition, body, carried)[0])
    call.variables.update(variables)
    return values


def _passed_on(variables: Variables, names: list[str]) -> list[Value]:
    """The variables' values as they leave a branch or a loop's body."""
    if new := variables.keys() - set(names):
        raise UnsupportedError(f"{min(new)} is first assigned inside a branch or a loop")
    return [variables[name] for name in names]


def composite(call: Call, *operands: Value | None) -> list[Value]:
    index = call["decomposition_subgraph_index"]
    return call.tracer.trace(index, call.b, present(operands), call.variables)


def resource_name(file: File, handle: Operation) -> str:
    """A file's subgraphs share their variables, but the models of a package do not."""
    parts = handle.options["container"], handle.options["shared_name"]
    owner = file.subgraph(0).number
    name = f"variable {'/'.join(filter(None, parts))!r}"
    return f"{name} of subgraph {owner}" if owner else name


def var_handle(call: Call) -> Value:
    return call.b.constant(np.array(resource_name(call.tracer.file, call.operation), object))


def _variable_name(handle: Value) -> str:
    if handle.data is None or handle.dtype != object or handle.rank:
        raise UnsupportedError(f"the resource {handle} must come from a VAR_HANDLE")
    return str(handle.data.item())


def read_variable(call: Call, handle: Value) -> Value:
    name = _variable_name(handle)
    value = call.variables.get(name) or call.tracer.unchanging.get(name)
    if value is None:
        raise ModelError(f"{name} is read before anything is assigned to it")
    return value


def assign_variable(call: Call, handle: Value, value: Value) -> list[Value]:
    call.variables[_variable_name(handle)] = value
    return []


READERS: dict[str, Reader] = {
    "ASSIGN_VARIABLE": assign_variable,
    "CALL_ONCE": lambda call: [],  # it ran at load, to give the variables their first values
    "IF": if_,
    "READ_VARIABLE": read_variable,
    "STABLEHLO_COMPOSITE": composite,
    "VAR_HANDLE": var_handle,
    "WHILE": while_,
}
