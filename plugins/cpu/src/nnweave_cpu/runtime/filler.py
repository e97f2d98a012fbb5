"""The generated routine that makes the table for new sizes. It serves every model."""

from nnweave.compiler import SizeOp
from nnweave.compiler.dsl import Index, Pointer, Register
from nnweave.ir import float64, int32, int64, uint8
from nnweave_cpu.isa import Target
from nnweave_cpu.llvm.function import LlvmFunction, function_of
from nnweave_cpu.llvm.system import call
from nnweave_cpu.runtime.cpython import call_object, release, words_of
from nnweave_cpu.runtime.layouts import FILL, RAMP_TYPES, Filler, Header, Ramp

_INSTRUCTION_WORDS = 6
_LARGEST_PRODUCT = 2.0**62


def write_fill(target: Target) -> LlvmFunction:
    """`fill(filler, values)` gives a table as a new bytearray, or null with an exception set.

    The bytearray is empty if a number overflows or the margin is negative: Python then takes over.
    """
    k = LlvmFunction(FILL, [int64] * 2, int64, target)
    filler, values = (k.pointer(argument, int64) for argument in k.arguments)
    sources, symbols = (k.pointer(filler[f], int32) for f in (Filler.SOURCES, Filler.SYMBOLS))
    memory = call(k, "PyMem_Malloc", filler[Filler.REGISTER_BYTES])
    with k.when(memory.equals(0)):
        k.ret(call(k, "PyErr_NoMemory"))
    call(k, "memcpy", memory, filler[Filler.REGISTERS], filler[Filler.REGISTER_BYTES])
    registers = k.pointer(memory, int64)
    with k.loop(filler[Filler.SYMBOL_COUNT]) as index:
        registers[symbols[index].astype(int64)] = values[index]
    faults = _run(k.pointer(filler[Filler.CODE], int32), filler[Filler.INSTRUCTIONS], registers)

    def word(place: Index) -> Register:
        return registers[sources[place].astype(int64)]

    is_admitted = (faults | word(Header.MARGIN)) >= 0
    table = call(
        k, "PyByteArray_FromStringAndSize", 0, k.select(is_admitted, word(Header.BYTES), 0)
    )
    is_wanted = is_admitted & ~table.equals(0)
    with k.when(is_wanted):
        words = words_of(table)
        with k.loop(filler[Filler.WORDS]) as place:
            words[place] = word(place)
        _write_ramps(words)
    call(k, "PyMem_Free", memory)
    with k.when(is_wanted & ~filler[Filler.COMPLETE].equals(0)):
        result = call_object(filler[Filler.COMPLETE], table)
        release(result)
        with k.when(result.equals(0)):
            release(table)
            k.ret(result)
    k.ret(table)
    return k


def _run(code: Pointer, instructions: Register, registers: Pointer) -> Register:
    """Run a size program. The result is negative if anything overflowed.

    Only division has a branch, as the kernels leave nothing in the branch predictor.
    """
    k = function_of(code)
    faults = k.variable(0)
    with k.loop(instructions) as index:
        instruction = code + index * _INSTRUCTION_WORDS
        op, result, *operands = (instruction[n].astype(int64) for n in range(_INSTRUCTION_WORDS))
        a, b, c, d = (registers[operand] for operand in operands)
        product, estimate = a * b, a.astype(float64) * b.astype(float64)
        total = product + c
        is_large = (estimate > _LARGEST_PRODUCT) | (estimate < -_LARGEST_PRODUCT)
        overflow = k.select(is_large, -1, (product ^ total) & (c ^ total))
        is_sum = op.equals(SizeOp.MULTIPLY_ADD)
        faults.value |= k.select(is_sum, overflow, 0)
        registers[result] = k.select(is_sum, total, k.select(a < b, c, d))
        with k.when(op.equals(SizeOp.DIVIDE)):
            faults.value |= k.select(b < 0, -1, 0)  # too rare to be worth code
            divisor = k.maximum(b, 1)
            quotient = a // divisor + ((a % divisor) >> 63)
            registers[result] = k.select(b.equals(0), 0, quotient)
    return faults.value


def _write_ramps(table: Pointer) -> None:
    k, tables = function_of(table), table.view(uint8) + table[Header.TABLES]
    with k.loop(table[Header.RAMPS_END], start=table[Header.END], step=len(Ramp)) as place:
        offset, kind, start, step, count, repeats = ((table + place)[field] for field in Ramp)
        value, left = k.variable(start), k.variable(repeats)
        with k.loop(count) as index:
            for number, dtype in enumerate(RAMP_TYPES):
                with k.when(kind.equals(number)):
                    (tables + offset).view(dtype)[index] = value.value.astype(dtype)
            is_last = left.value.equals(1)
            value.value += k.select(is_last, step, 0)
            left.value = k.select(is_last, repeats, left.value - 1)
