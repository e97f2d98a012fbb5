"""What the runtime needs beyond arithmetic: calls, atomics and function attributes."""

from __future__ import annotations

from collections.abc import Mapping

from llvmlite import ir

from nnweave.compiler.dsl import Index, Pointer, Register
from nnweave.ir import DType, bool_, int32, int64
from nnweave_cpu.llvm.emitter import POINTER, llvm_type
from nnweave_cpu.llvm.function import LlvmFunction, function_of

_WORD = llvm_type(int64)


def call(
    k: LlvmFunction, callee: str | Register, *arguments: Index | Pointer, result: DType = int64
) -> Register:
    """Call a function by its address, or by its name in this module or in the process.

    Pointers and bare numbers are passed as int64. Ignore the result of a function that has none.
    """
    operands = [
        (address(x) if isinstance(x, Pointer) else k.as_register(x)).handle for x in arguments
    ]
    signature = ir.FunctionType(llvm_type(result), [operand.type for operand in operands])
    if isinstance(callee, Register):
        function = k.builder.inttoptr(callee.handle, signature.as_pointer())
    else:
        function = k.module.globals.get(callee) or ir.Function(k.module, signature, callee)
    return Register(k, k.builder.call(function, operands), result)


def helper(k: LlvmFunction, name: str, arguments: int) -> LlvmFunction:
    """Start another function in the module of `k`, private to it, from int64s to an int64."""
    function = LlvmFunction(name, [int64] * arguments, int64, k.target, k.module)
    function.llvm.linkage = "internal"
    return function


def address(pointer: Pointer) -> Register:
    return Register(pointer.k, function_of(pointer).builder.ptrtoint(pointer.handle, _WORD), int64)


def function_address(k: LlvmFunction, name: str) -> Register:
    return Register(k, k.builder.ptrtoint(k.module.globals[name], _WORD), int64)


def stack_words(k: LlvmFunction, count: Register) -> Pointer:
    """Room for int64s until the function returns. Not for use inside a loop."""
    slot = k.builder.alloca(_WORD, count.handle)
    slot.type = POINTER
    return Pointer(k, slot, int64)


def load_acquire(word: Pointer) -> Register:
    return Register(
        word.k, function_of(word).builder.load_atomic(word.handle, "acquire", 8, typ=_WORD), int64
    )


def store_release(word: Pointer, value: Index) -> None:
    builder = function_of(word).builder
    typed = builder.inttoptr(address(word).handle, _WORD.as_pointer())  # llvmlite wants it here
    builder.store_atomic(word.k.as_register(value).handle, typed, "release", 8)


def compare_and_swap(word: Pointer, expected: Index, desired: Index) -> Register:
    """Whether `word` held `expected`, and so now holds `desired`."""
    k = function_of(word)
    old, new = (value.handle for value in k.unify(expected, desired))
    outcome = k.builder.cmpxchg(word.handle, old, new, "acq_rel", "acquire")
    return Register(k, k.builder.extract_value(outcome, 1), bool_)


def pause(k: LlvmFunction) -> None:
    """Tell the core that this loop is waiting for another."""
    if k.target.architecture == "x86_64":
        k.intrinsic("x86.sse2.pause", None)
    elif k.target.architecture == "aarch64":
        k.intrinsic("aarch64.isb", None, k.constant(15, int32))  # most cores ignore `yield`


def module_text(k: LlvmFunction, attributes: Mapping[str, str]) -> str:
    """The IR of the module of `k`, with these attributes on each function that it defines."""
    for function in k.module.functions:
        if not function.is_declaration:
            # llvmlite's own `add` knows no attributes with values.
            set.update(function.attributes, (f'"{n}"="{v}"' for n, v in attributes.items()))
    k.module.triple = k.target.triple
    return str(k.module)
