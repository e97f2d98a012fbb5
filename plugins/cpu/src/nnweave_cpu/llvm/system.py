"""What the runtime needs beyond arithmetic: calls and atomics."""

from __future__ import annotations

from nnweave.compiler.dsl import Index, Pointer, Register
from nnweave.ir import DType, bool_, int32, int64
from nnweave_cpu.llvm.function import LlvmFunction, function_of
from nnweave_cpu.llvm.text import POINTER, VOID, llvm_type, operands, quoted

_WORD = llvm_type(int64)


def call(
    k: LlvmFunction, callee: str | Register, *arguments: Index | Pointer, result: DType = int64
) -> Register:
    """Call a function by its address, or by its name in this module or in the process.

    Pointers and bare numbers are passed as int64. Ignore the result of a function that has none.
    """
    passed = [
        (address(x) if isinstance(x, Pointer) else k.as_register(x)).handle for x in arguments
    ]
    if isinstance(callee, Register):
        _, function = k.pointer(callee).handle
    else:
        function = k.module.declare(callee, llvm_type(result), passed)
    return Register(k, k.emitter.call(function, llvm_type(result), passed), result)


def helper(k: LlvmFunction, name: str, arguments: int) -> LlvmFunction:
    """Start another function in the module of `k`, private to it, from int64s to an int64."""
    return LlvmFunction(name, [int64] * arguments, int64, k.target, k.module, "internal")


def address(pointer: Pointer) -> Register:
    k = function_of(pointer)
    return Register(k, k.emitter.cast("ptrtoint", pointer.handle, _WORD), int64)


def function_address(k: LlvmFunction, name: str) -> Register:
    return address(Pointer(k, (POINTER, f"@{quoted(name)}"), int64))


def stack_words(k: LlvmFunction, count: Register) -> Pointer:
    """Room for int64s until the function returns. Not for use inside a loop."""
    return Pointer(k, k.code.perform(POINTER, f"alloca {_WORD}, {operands([count.handle])}"), int64)


def load_acquire(word: Pointer) -> Register:
    k, load = function_of(word), f"load atomic {_WORD}, {operands([word.handle])} acquire, align 8"
    return Register(k, k.code.perform(_WORD, load), int64)


def store_release(word: Pointer, value: Index) -> None:
    k = function_of(word)
    stored = operands([k.as_register(value).handle, word.handle])
    k.code.perform(VOID, f"store atomic {stored} release, align 8")


def compare_and_swap(word: Pointer, expected: Index, desired: Index) -> Register:
    """Whether `word` held `expected`, and so now holds `desired`."""
    k = function_of(word)
    old, new = (value.handle for value in k.unify(expected, desired))
    swap = f"cmpxchg {operands([word.handle, old, new])} acq_rel acquire"
    outcome = k.code.perform(f"{{{old[0]}, i1}}", swap)
    return Register(k, k.code.compute("i1", f"extractvalue {operands([outcome])}, 1"), bool_)


def pause(k: LlvmFunction) -> None:
    """Tell the core that this loop is waiting for another."""
    if k.target.architecture == "x86_64":
        k.intrinsic("x86.sse2.pause", None)
    elif k.target.architecture == "aarch64":
        k.intrinsic("aarch64.isb", None, k.constant(15, int32))  # most cores ignore `yield`
