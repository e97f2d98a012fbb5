"""Writes a file's subgraphs into the IR, operator by operator."""

from collections.abc import Callable, Sequence

from nnweave import ops
from nnweave.errors import ModelError, UnsupportedError
from nnweave.formats import Limits
from nnweave.ir import Builder, Label, Origin, Value, require
from nnweave_tflite.read.call import ITracer, OperatorCall, Reader, Variables
from nnweave_tflite.read.file import File, Operation
from nnweave_tflite.read.tensors import Tensor

_TAKE_COMPLEX_NUMBERS = {
    *("ADD", "SUB", "MUL", "NEG", "CAST", "REAL", "IMAG", "COMPLEX_ABS", "ZEROS_LIKE"),
    *("SHAPE", "RANK", "RESHAPE", "SQUEEZE", "EXPAND_DIMS", "TRANSPOSE", "REVERSE_V2"),
    *("SLICE", "STRIDED_SLICE", "GATHER", "GATHER_ND", "TILE", "BROADCAST_TO"),
    *("CONCATENATION", "PACK", "UNPACK", "IF", "WHILE", "STABLEHLO_COMPOSITE", "ASSIGN_VARIABLE"),
}
"""Any other builtin would take the axis of the two parts for one of the tensor's own."""


class Tracer(ITracer):
    """Builds a file that has passed `check_footprint` into `root`, once."""

    def __init__(
        self, file: File, reader_of: Callable[[Operation], Reader], limits: Limits, root: Builder
    ) -> None:
        self.file, self.limits, self.root, self._reader_of = file, limits, root, reader_of
        self.unchanging, self.resized = {}, {}
        self._traced = 0

    def trace(
        self, index: int, b: Builder, arguments: Sequence[Value], variables: Variables
    ) -> list[Value]:
        subgraph = self.file.subgraph(index)
        require(
            len(arguments) == len(subgraph.inputs),
            f"subgraph {index} takes {len(subgraph.inputs)} inputs, but gets {len(arguments)}",
        )
        values = {
            tensor: _as_declared(b, argument, tensor)
            for tensor, argument in zip(subgraph.inputs, arguments, strict=True)
        }
        if b.origins:  # an operator calls this subgraph, so observers watch its inputs
            for position, tensor in enumerate(subgraph.inputs):
                origin = Origin(position, "INPUT", tensor.name, subgraph.number)
                b.capture(values[tensor]).labels.append(Label(tensor.name, origin))

        def value_of(tensor: Tensor) -> Value:
            if tensor in values:
                return values[tensor]
            if tensor.is_variable and tensor.name in variables:
                return variables[tensor.name]
            constant = tensor.constant(b)
            with b.source():  # no operator writes it
                values[tensor] = b.label(constant, tensor.name)
            return values[tensor]

        for operation in subgraph.operations:
            with b.source(operation.origin):
                inputs = [value_of(tensor) if tensor else None for tensor in operation.inputs]
                values.update(self._apply(OperatorCall(b, operation, variables, self), inputs))
        return [value_of(tensor) for tensor in subgraph.outputs]

    def _apply(self, call: OperatorCall, inputs: Sequence[Value | None]) -> dict[Tensor, Value]:
        operation = call.operation
        self._traced += 1  # a loop's body may be traced many times
        self.limits.check("nodes", self._traced, "the model")
        takes_complex = operation.is_custom or operation.origin.kind in _TAKE_COMPLEX_NUMBERS
        if not takes_complex and any(tensor.is_complex for tensor in operation.inputs if tensor):
            raise UnsupportedError("it cannot take complex numbers")
        results = call.read(self._reader_of(operation), inputs)
        if len(results) != len(operation.outputs):
            raise ModelError(f"it gives {len(results)} outputs, not {len(operation.outputs)}")
        written = {}
        for tensor, value in zip(operation.outputs, results, strict=True):
            if not value.quant:
                value = call.requantized(value, tensor)
            written[tensor] = call.b.label(_as_declared(call.b, value, tensor), tensor.name)
        return written


def _as_declared(b: Builder, value: Value, tensor: Tensor) -> Value:
    """An operator that only moves numbers leaves their scale to the tensor that gets them."""
    if value.dtype != tensor.dtype or (tensor.is_complex and value.shape[-1:] != (2,)):
        raise ModelError(f'"{tensor.name}" is declared {tensor.type_name}, but would be {value}')
    if value.quant == tensor.quant:
        return value
    return b.add(ops.Reinterpret(tensor.dtype, tensor.quant), value)
