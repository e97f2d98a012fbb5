"""What the runtime needs beyond arithmetic: calls, atomics and function attributes."""

from __future__ import annotations

from collections.abc import Mapping

from llvmlite import ir

from nnweave.ir import DType
from nnweave.ir.types import bool_, int32, int64
from nnweave_cpu.dsl.function import Function
from nnweave_cpu.dsl.memory import POINTER, Pointer
from nnweave_cpu.dsl.values import Index, Value, llvm_type

_WORD = llvm_type(int64)


def call(
    k: Function, callee: str | Value, *arguments: Index | Pointer, result: DType = int64
) -> Value:
    """Call a function by its address, or by its name in this module or in the process.

    Pointers and bare numbers are passed as int64. Ignore the result of a function that has none.
    """
    operands = [(address(x) if isinstance(x, Pointer) else k.as_value(x)).llvm for x in arguments]
    signature = ir.FunctionType(llvm_type(result), [operand.type for operand in operands])
    if isinstance(callee, Value):
        function = k.builder.inttoptr(callee.llvm, signature.as_pointer())
    else:
        function = k.module.globals.get(callee) or ir.Function(k.module, signature, callee)
    return Value(k, k.builder.call(function, operands), result)


def helper(k: Function, name: str, arguments: int) -> Function:
    """Start another function in the module of `k`, private to it, from int64s to an int64."""
    function = Function(name, [int64] * arguments, int64, k.target, k.module)
    function.llvm.linkage = "internal"
    return function


def address(pointer: Pointer) -> Value:
    return Value(pointer.k, pointer.k.builder.ptrtoint(pointer.llvm, _WORD), int64)


def function_address(k: Function, name: str) -> Value:
    return Value(k, k.builder.ptrtoint(k.module.globals[name], _WORD), int64)


def stack_words(k: Function, count: Value) -> Pointer:
    """Room for int64s until the function returns. Not for use inside a loop."""
    slot = k.builder.alloca(_WORD, count.llvm)
    slot.type = POINTER
    return Pointer(k, slot, int64)


def load_acquire(word: Pointer) -> Value:
    return Value(word.k, word.k.builder.load_atomic(word.llvm, "acquire", 8, typ=_WORD), int64)


def store_release(word: Pointer, value: Index) -> None:
    builder = word.k.builder
    typed = builder.inttoptr(address(word).llvm, _WORD.as_pointer())  # llvmlite wants it here
    builder.store_atomic(word.k.as_value(value).llvm, typed, "release", 8)


def compare_and_swap(word: Pointer, expected: Index, desired: Index) -> Value:
    """Whether `word` held `expected`, and so now holds `desired`."""
    k = word.k
    old, new = (value.llvm for value in k.unify(expected, desired))
    outcome = k.builder.cmpxchg(word.llvm, old, new, "acq_rel", "acquire")
    return Value(k, k.builder.extract_value(outcome, 1), bool_)


def pause(k: Function) -> None:
    """Tell the core that this loop is waiting for another."""
    if k.target.architecture == "x86_64":
        k.intrinsic("x86.sse2.pause", None)
    elif k.target.architecture == "aarch64":
        k.intrinsic("aarch64.isb", None, k.constant(15, int32))  # most cores ignore `yield`


def module_text(k: Function, attributes: Mapping[str, str]) -> str:
    """The IR of the module of `k`, with these attributes on each function that it defines."""
    for function in k.module.functions:
        if not function.is_declaration:
            # llvmlite's own `add` knows no attributes with values.
            set.update(function.attributes, (f'"{n}"="{v}"' for n, v in attributes.items()))
    k.module.triple = k.target.triple
    return str(k.module)
