"""Control flow and resource variables.

A resource is a constant that holds its variable's name. Variables pass through branches and loops
as further results, so the IR's subgraphs have no side effects.
"""

from collections.abc import Sequence
from functools import partial

import numpy as np

from nnweave import compose, ops
from nnweave.errors import ExecutionError, ModelError, UnsupportedError
from nnweave.ir import Array, Builder, Value, require
from nnweave_tflite.read.call import OperatorCall, Reader, Variables, present
from nnweave_tflite.read.file import Subgraph
from nnweave_tflite.read.resources import resource_name

_UNASSIGNED = "{} is read before anything is assigned to it"


def _flag(b: Builder, values: Sequence[Value]) -> Value:
    require(len(values) == 1, f"a condition must be one tensor, but is {len(values)}")
    return compose.reshape(b, values[0], ())


def if_(call: OperatorCall, condition: Value, *operands: Value | None) -> list[Value]:
    branches = call["then_subgraph_index"], call["else_subgraph_index"]
    return _choose(call, condition, present(operands), *branches)


def _choose(
    call: OperatorCall,
    condition: Value,
    arguments: Sequence[Value],
    then: int | None,
    otherwise: int,
) -> list[Value]:
    """Call one of two subgraphs. `None` is one that does nothing."""
    names = list(call.variables)

    def branch(b: Builder, index: int | None) -> list[Value]:
        variables = dict(call.variables)
        results = [] if index is None else call.tracer.trace(index, b, arguments, variables)
        return [*results, *_passed_on(variables, names)]

    results = compose.if_(
        call.b,
        _flag(call.b, [condition]),
        lambda b: branch(b, then),
        lambda b: branch(b, otherwise),
    )
    count = len(results) - len(names)
    call.variables.update(zip(names, results[count:], strict=True))
    return results[:count]


def while_(call: OperatorCall, *operands: Value | None) -> list[Value]:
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


def composite(call: OperatorCall, *operands: Value | None) -> list[Value]:
    index = call["decomposition_subgraph_index"]
    return call.tracer.trace(index, call.b, present(operands), call.variables)


def initialized_flag(initializer: Subgraph) -> str:
    """The state that says whether an initializer has run, if it could not run at load."""
    return f"subgraph {initializer.number} has run"


def assigned_flag(variable: str) -> str:
    """The state that says whether a variable has a value, if it had none at load."""
    return f"{variable} is assigned"


def call_once(call: OperatorCall) -> list[Value]:
    index = call["init_subgraph_index"]
    flag = initialized_flag(call.tracer.file.subgraph(index))
    if flag in call.variables:
        _choose(call, call.variables[flag], [], None, index)
        call.variables[flag] = call.b.constant(np.array(True))
    return []


def var_handle(call: OperatorCall) -> Value:
    return call.b.constant(np.array(resource_name(call.tracer.file, call.operation), object))


def _variable_name(handle: Value) -> str:
    if handle.data is None or handle.dtype != object or handle.rank:
        raise UnsupportedError(f"the resource {handle} must come from a VAR_HANDLE")
    return str(handle.data.item())


def read_variable(call: OperatorCall, handle: Value) -> Value:
    name = _variable_name(handle)
    value = call.variables.get(name) or call.tracer.unchanging.get(name)
    if value is None:
        raise ModelError(_UNASSIGNED.format(name))
    is_assigned = call.variables.get(assigned_flag(name))
    if is_assigned is None or is_assigned.data is not None:  # a constant one is true
        return value
    check = ops.Custom("ReadVariable", partial(if_assigned, name), results=(value.type,))
    return call.b.add(check, is_assigned, value)


def if_assigned(name: str, is_assigned: Array, value: Array) -> list[Array]:
    if not is_assigned:
        raise ExecutionError(_UNASSIGNED.format(name))
    return [value]


def assign_variable(call: OperatorCall, handle: Value, value: Value) -> list[Value]:
    name = _variable_name(handle)
    call.variables[name] = value
    if assigned_flag(name) in call.variables:
        call.variables[assigned_flag(name)] = call.b.constant(np.array(True))
    return []


READERS: dict[str, Reader] = {
    "ASSIGN_VARIABLE": assign_variable,
    "CALL_ONCE": call_once,
    "IF": if_,
    "READ_VARIABLE": read_variable,
    "STABLEHLO_COMPOSITE": composite,
    "VAR_HANDLE": var_handle,
    "WHILE": while_,
}
