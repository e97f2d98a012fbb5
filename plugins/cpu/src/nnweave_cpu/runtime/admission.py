"""Whether the native entry can take a call's arguments, and their table, in generated code."""

from nnweave.compiler.dsl import Index, Pointer, Register
from nnweave.ir import int32, int64, uint8
from nnweave_cpu.llvm.function import LlvmFunction, function_of
from nnweave_cpu.llvm.system import call, helper, stack_words
from nnweave_cpu.runtime.cpython import NdArray, type_of
from nnweave_cpu.runtime.layouts import Closure, Tensor


def tensor_of(closure: Pointer, index: Index) -> Pointer:
    return closure + len(Closure) + index * len(Tensor)


def is_array(closure: Pointer, instance: Register) -> Register:
    return type_of(instance).equals(closure[Closure.ARRAY_TYPE])


def is_like(closure: Pointer, tensor: Pointer, argument: Register) -> Register:
    """Whether the argument is a dense array of the tensor's element type and rank.

    One that is pinned must also have the same bytes.
    """
    k = function_of(closure)
    verdict = k.variable(is_array(closure, argument))
    with k.when(verdict.value):
        array, dtype = NdArray(argument), tensor[Tensor.DTYPE]
        verdict.value = array.is_dense & array.rank.equals(tensor[Tensor.RANK])
        with k.when(verdict.value & ~array.dtype.equals(dtype)):
            same = call(k, closure[Closure.SAME_DTYPE], array.dtype, dtype, result=uint8)
            verdict.value = same > 0
        with k.when(verdict.value & ~tensor[Tensor.DATA].equals(0)):
            size = k.variable(tensor[Tensor.ITEM_BYTES])
            with k.loop(array.rank) as axis:
                size.value *= array.shape[axis]
            verdict.value = size.value.equals(tensor[Tensor.DATA_BYTES])
            with k.when(verdict.value):
                compared = array.data, tensor[Tensor.DATA], size.value
                verdict.value = call(k, "memcmp", *compared, result=int32).equals(0)
    return verdict.value


def write_admission(module: LlvmFunction) -> None:
    """Two functions, for arguments of which `is_like` holds."""
    _write_fits(helper(module, "fits", 3))
    _write_new_table(helper(module, "new_table", 2))


def _write_fits(k: LlvmFunction) -> None:
    """`fits(closure, arguments, table)`: 1 if they have its shapes."""
    closure, arguments, table = (k.pointer(argument, int64) for argument in k.arguments)

    with k.loop(closure[Closure.INPUTS] - closure[Closure.STATES]) as index:
        tensor, array = tensor_of(closure, index), NdArray(arguments[index])
        shape = table + tensor[Tensor.PLACE] + 1
        with k.loop(array.rank) as axis, k.when(~array.shape[axis].equals(shape[axis])):
            k.ret(k.constant(0))
    k.ret(k.constant(1))


def read_symbols(closure: Pointer, arguments: Pointer, values: Pointer) -> None:
    k = function_of(closure)
    axes = k.pointer(closure[Closure.AXES], int64)
    with k.loop(closure[Closure.AXIS_COUNT]) as index:
        values[index] = NdArray(arguments[axes[2 * index]]).shape[axes[2 * index + 1]]


def _write_new_table(k: LlvmFunction) -> None:
    """`new_table(closure, arguments)`: what `fill` gives for their dynamic dimensions."""
    closure, arguments = (k.pointer(argument, int64) for argument in k.arguments)
    values = stack_words(k, closure[Closure.AXIS_COUNT])
    read_symbols(closure, arguments, values)
    k.ret(call(k, closure[Closure.FILL], closure[Closure.FILLER], values))
