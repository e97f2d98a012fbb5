"""What the recurrent layers share: the layout of sequences, optional operands, and state."""

import math
from collections.abc import Callable, Sequence

from nnweave import compose, ops
from nnweave.ir import Dim, Value, require
from nnweave_tflite.read.call import OperatorCall, fixed, require_rank
from nnweave_tflite.read.operators.products import signed_weights


def time_major(call: OperatorCall, x: Value) -> Value:
    """Swap batch and time unless time is first already; it also undoes itself."""
    require_rank(x, 3, "a sequence")
    return x if call["time_major"] else call.apply(ops.Transpose((1, 0, 2)), x)


def one_step(call: OperatorCall, x: Value, layer: Callable[[Value], Value]) -> Value:
    """Run a layer for sequences on one time step."""
    require_rank(x, 2, "the input")
    return compose.squeeze(call.b, layer(compose.unsqueeze(call.b, x, [0])), [0])


def both_inputs(
    call: OperatorCall, x: Value, auxiliary: Value | None, is_weighted: bool
) -> tuple[Value, Value]:
    """What the forward and the backward layer read.

    An auxiliary input with weights extends both. Without, it is the backward layer's input.
    """
    x = time_major(call, x)
    if auxiliary is None or auxiliary.type.size == 0:
        return x, x
    auxiliary = time_major(call, auxiliary)
    if not is_weighted:
        return x, auxiliary
    joined = compose.concat(call.b, [x, auxiliary], 2)
    return joined, joined


def both_outputs(call: OperatorCall, forward: Value, backward: Value) -> list[Value]:
    outputs = [time_major(call, y) for y in (forward, backward)]
    return [compose.concat(call.b, outputs, 2)] if call["merge_outputs"] else outputs


def widened(call: OperatorCall, x: Value, w: Value, auxiliary: Value | None) -> Value:
    """Input weights followed by those for the auxiliary input."""
    if auxiliary is None:
        return w
    parts = [call.real(signed_weights(call, x, part)) for part in (w, auxiliary)]
    return compose.concat(call.b, parts, 1)


def optional(inputs: Sequence[Value | None], count: int) -> list[Value | None]:
    """Exactly `count` inputs, where empty tensors are ones that are left out."""
    require(len(inputs) <= count, "it has too many inputs")
    given = [None if x is None or x.type.size == 0 else x for x in inputs]
    return given + [None] * (count - len(given))


def read_state(call: OperatorCall, position: int, x: Value, batch: Dim, width: Dim) -> Value:
    """The state `x`, which is the input at `position`, as `[batch, width]`.

    The file sizes a variable for one batch. A batch of another size gets a state of its own.
    """
    tensor = call.declared(position)
    is_variable = x is call.variables.get(tensor.name)
    if is_variable and isinstance(batch, int) and x.type.size != batch * width:
        require(
            call.b is call.tracer.root and width != 0 and x.type.size % width == 0,
            f"the state {x} does not hold {batch} rows of {width}",
        )
        shape = batch, fixed(width)
        call.tracer.limits.check("tensor_bytes", math.prod(shape) * x.dtype.itemsize, x)
        name = call.tracer.resized[tensor] = f"{tensor.name} (resized)"
        return call.b.state(name, tensor.initial_state(shape), tensor.quant)
    return compose.reshape_to(call.b, x, (batch, width))


def keep_state(call: OperatorCall, position: int, value: Value) -> None:
    """Store the new value of the input at `position`, if the file makes it a variable."""
    tensor = call.declared(position)
    if tensor in call.tracer.resized:
        call.b.update_state(call.tracer.resized[tensor], call.requantized(value, tensor))
    elif tensor.is_variable and tensor.name in call.variables:
        value = call.requantized(value, tensor)
        call.variables[tensor.name] = compose.reshape_to(call.b, value, tensor.shape)
