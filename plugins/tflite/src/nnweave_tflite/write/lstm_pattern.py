"""Finds the LSTM layers that the format has one operator for, in float or in integers."""

from collections.abc import Iterator
from dataclasses import dataclass

from nnweave import ops
from nnweave.ir import Graph, Operator, Value

_GATES = 4


@dataclass(frozen=True)
class Lstm:
    """A forward layer with no peepholes, projection or norms, whose state lasts between runs."""

    from_input: Value
    """The input's share of the input, forget, cell and output gates: a `FullyConnected`."""
    from_output: Value
    """The last output's share, with no bias."""
    cell_clip: float
    """0 for none."""
    before: tuple[Value, Value]
    """The output and the cell, as the graph's states."""
    after: tuple[Value, Value]
    outputs: Value
    """Of all steps."""

    def tensors(self) -> set[Value]:
        """All that the layer computes."""
        found, pending = {self.from_input}, [self.outputs, *self.after]
        for value in pending:
            if value.producer and value not in found:
                found.add(value)
                pending += value.operands
        return found


class _Mismatch(Exception):
    pass


def find_lstms(graph: Graph) -> Iterator[Lstm]:
    count = len(graph.states)
    updates = dict(zip(graph.inputs[::-1][:count], graph.outputs[::-1], strict=False))
    for output in updates.values():
        try:
            lstm = _layer(unshaped(output))
        except _Mismatch:
            continue
        pairs = zip(lstm.before, lstm.after, strict=True)
        if all(old in updates and unshaped(updates[old]) is new for old, new in pairs):
            yield lstm


def _layer(output: Value) -> Lstm:
    """A single step has no loop around it."""
    if not (output.producer and isinstance(scan := output.op, ops.Scan)):
        row, from_output, clip, before, cell = _step(output)
        return Lstm(_product(row), from_output, clip, before, (output, cell), output)
    node = output.producer
    _expect(output is node.outputs[0] and (scan.carried, scan.scanned) == (2, 1))
    new_output, new_cell, *rows = scan.body.outputs
    _expect(not scan.reverse and rows == [new_output])
    row, from_output, clip, before, cell = _step(new_output)
    _expect([*before, row] == scan.body.inputs and cell is new_cell)
    old_output, old_cell, all_rows = map(unshaped, node.inputs)
    after = output, node.outputs[1]
    return Lstm(
        _product(all_rows), from_output, clip, (old_output, old_cell), after, node.outputs[2]
    )


def _step(output: Value) -> tuple[Value, Value, float, tuple[Value, Value], Value]:
    """The two shares of the gates, the cell's clip, the states before, and the cell after."""
    if output.quant:
        (output,) = _operands(output, ops.Quantize)
    squashed, emit = _pair(output, ops.Mul, ops.Tanh)
    (cell,) = _operands(squashed, ops.Tanh)
    total, clip = cell, 0.0
    if isinstance(cell.op, ops.Clip) and cell.op.low == -cell.op.high:
        total, clip = unshaped(cell.operands[0]), cell.op.high
    kept, added = _operands(total, ops.Add)
    if any(isinstance(x.op, ops.Tanh) for x in _operands(kept, ops.Mul)):
        kept, added = added, kept
    forget, old_cell = _pair(kept, ops.Mul, ops.Sigmoid)
    candidate, admit = _pair(added, ops.Mul, ops.Tanh)
    gates = admit, forget, candidate, emit
    sums, *others = (_sums_of(gate, index) for index, gate in enumerate(gates))
    _expect(all(other is sums for other in others))
    row, from_output = _operands(sums, ops.Add)
    if not _is_recurrent(from_output):
        row, from_output = from_output, row
    _expect(_is_recurrent(from_output))
    return row, from_output, clip, (unshaped(from_output.operands[0]), old_cell), cell


def _sums_of(gate: Value, index: int) -> Value:
    """The sums of all gates, of which this one activates the quarter at `index`."""
    (part,) = _operands(gate, ops.Tanh if index == 2 else ops.Sigmoid)
    if not isinstance(part.op, ops.Slice):
        raise _Mismatch
    (sums,), width = part.operands, part.shape[-1]
    _expect(sums.shape == (*part.shape[:-1], _GATES * width) and set(part.op.steps) == {1})
    _expect(part.op.starts[-1] == index * width)
    return unshaped(sums)


def _is_recurrent(value: Value) -> bool:
    if not isinstance(value.op, ops.FullyConnected):
        return False
    x, weights, bias = value.operands
    has_no_bias = bias.data is not None and not bias.data.any()
    is_square = weights.shape[0] == _GATES * weights.shape[1]
    return has_no_bias and is_square and weights.data is not None and not unshaped(x).producer


def _product(value: Value) -> Value:
    _, weights, bias = _operands(value, ops.FullyConnected)
    _expect(weights.data is not None and bias.data is not None and value.type.is_static)
    return value


def _operands(value: Value, kind: type[Operator]) -> list[Value]:
    _expect(isinstance(value.op, kind))
    return list(map(unshaped, value.operands))


def _pair(value: Value, kind: type[Operator], first: type[Operator]) -> tuple[Value, Value]:
    """The operands of a commutative operator, with the result of a `first` ahead."""
    left, right = _operands(value, kind)
    return (left, right) if isinstance(left.op, first) else (right, left)


def unshaped(value: Value) -> Value:
    while isinstance(value.op, ops.Reshape):
        (value,) = value.operands
    return value


def _expect(condition: object) -> None:
    if not condition:
        raise _Mismatch
