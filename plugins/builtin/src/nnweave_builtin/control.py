"""Control flow and custom operators. Bodies are programs on the session's backends."""

import math
from collections.abc import Sequence

import numpy as np

from nnweave import ops
from nnweave.backend import DeviceTensor, IDevice, IProgram
from nnweave.errors import ExecutionError
from nnweave.formats import Limits
from nnweave.ir import Array, Bindings, Dim, DType, Expr, TensorType
from nnweave.lazy import dataclass

ARRAY_OVERHEAD_BYTES = 128
"""What NumPy keeps for each row, so that a loop that stacks empty rows meets the limit too."""


@dataclass(frozen=True)
class Loop:
    """An `ops.While` without its body, whose graph holds the original weights."""

    results: Sequence[TensorType]
    free: Sequence[Expr]
    stacked: int
    limits: Limits


@dataclass(frozen=True)
class Sweep:
    """An `ops.Scan` without its body."""

    steps: Dim
    carried: int
    scanned: int
    reverse: bool
    rows: Sequence[TensorType]


def run_if(
    then: IProgram, otherwise: IProgram, sizes: Bindings, inputs: Sequence[Array]
) -> Sequence[Array]:
    condition, *operands = inputs
    return (then if condition.item() else otherwise).run(operands, sizes)


def run_decomposition(body: IProgram, sizes: Bindings, inputs: Sequence[Array]) -> Sequence[Array]:
    return body.run(inputs, sizes)


def run_while(
    body: IProgram, loop: Loop, sizes: Bindings, inputs: Sequence[Array]
) -> Sequence[Array]:
    count = len(loop.results) - loop.stacked
    condition, *operands = inputs
    carried, unchanging = operands[:count], _uploaded(body, operands, count)
    keep = _resident(body, count, first_output=1)
    stacks: list[list[Array]] = [[] for _ in range(loop.stacked)]
    held = 0
    while condition.item():
        condition, *results = body.run([*carried, *unchanging], sizes, keep)
        carried = results[:count]
        for stack, row in zip(stacks, results[count:], strict=True):
            if stack and row.shape != stack[0].shape:
                raise ExecutionError(
                    f"each turn must give a row of {list(stack[0].shape)}, "
                    f"but turn {len(stack)} gives {list(row.shape)}"
                )
            stack.append(row)
            held += row.nbytes + ARRAY_OVERHEAD_BYTES
            loop.limits.check("tensor_bytes", held, "what the loop has stacked")
    carried = [*map(np.asarray, carried)]
    if all(stacks):
        return [*carried, *map(np.stack, stacks)]
    return [*carried, *_empty_stacks(loop, carried, sizes)]


def _empty_stacks(loop: Loop, carried: Sequence[Array], outer: Bindings) -> list[Array]:
    """After no turn, no row gives the dynamic dimensions: they are as carried, or zero."""
    found: dict[Dim, int] = {}
    for type_, array in zip(loop.results, carried, strict=False):
        found.update(zip(type_.shape, array.shape, strict=True))
    sizes = Bindings(outer.values | {str(dim.name): found.get(dim, 0) for dim in loop.free})
    stacks = loop.results[len(carried) :]
    return [np.empty((0, *sizes.shape(stack.shape[1:])), stack.dtype) for stack in stacks]


def run_scan(
    body: IProgram, sweep: Sweep, sizes: Bindings, inputs: Sequence[Array]
) -> Sequence[Array]:
    steps = sizes(sweep.steps)
    count, end = sweep.carried, sweep.carried + sweep.scanned
    carried, others = inputs[:count], _uploaded(body, inputs, count)
    scanned, unchanging = others[: end - count], others[end - count :]
    stacks = {
        position: _empty((steps, *sizes.shape(row.shape)), row.dtype, body.output_devices[position])
        for position, row in enumerate(sweep.rows, count)
    }
    keep = _resident(body, count, first_output=0)
    resident = {at: stack for at, stack in stacks.items() if isinstance(stack, DeviceTensor)}
    for step in reversed(range(steps)) if sweep.reverse else range(steps):
        rows = (x.row(step) if isinstance(x, DeviceTensor) else x[step, ...] for x in scanned)
        keep.update((position, stack.row(step)) for position, stack in resident.items())
        results = body.run([*carried, *rows, *unchanging], sizes, keep)
        carried = results[:count]
        for position, stack in stacks.items():
            if isinstance(stack, np.ndarray):
                stack[step, ...] = results[position]
    return [*map(np.asarray, (*carried, *stacks.values()))]


def _empty(shape: tuple[int, ...], dtype: DType, device: IDevice | None) -> Array | DeviceTensor:
    if device and math.prod(shape) * dtype.itemsize <= device.max_buffer_bytes:
        return device.empty(TensorType(dtype, shape))
    return np.empty(shape, dtype)


def _uploaded(body: IProgram, operands: Sequence[Array], first: int) -> list[Array | DeviceTensor]:
    """The operands from `first` on, each on the device that reads it in every turn, if any."""
    pairs = zip(operands[first:], body.input_devices[first:], strict=True)
    return [d.tensor(x) if d and x.nbytes <= d.max_buffer_bytes else x for x, d in pairs]


def _resident(body: IProgram, carried: int, first_output: int) -> dict[int, DeviceTensor | None]:
    """The carried outputs that the next turn reads on the device that computes them."""
    readers = enumerate(body.input_devices[:carried], first_output)
    return {at: None for at, device in readers if device and device is body.output_devices[at]}


def run_custom(op: ops.Custom, sizes: Bindings, inputs: Sequence[Array]) -> Sequence[Array]:
    """The function gets read-only views. Its results are copied, as it may use them again."""
    views = [array.view() for array in inputs]
    for view in views:
        view.flags.writeable = False
    results = op.function(*views)
    if len(results) != len(op.results):
        raise ExecutionError(f"expected {len(op.results)} outputs, but got {len(results)}")
    return [_as_declared(result, x) for result, x in zip(results, op.results, strict=True)]


def _as_declared(result: object, declared: TensorType) -> Array:
    """NumPy widens floats and integers freely, so those are brought back to the declared width."""
    array = np.array(result, order="C")
    if array.dtype != declared.dtype and array.dtype.kind == declared.dtype.kind:
        narrowed = array.astype(declared.dtype)
        if array.dtype.kind == "f" or np.array_equal(narrowed, array):
            return narrowed
    return array
