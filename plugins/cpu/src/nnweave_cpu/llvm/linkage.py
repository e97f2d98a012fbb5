"""What an object file has beside code: constant data, and calls between its functions."""

from __future__ import annotations

import hashlib

from llvmlite import ir

from nnweave.compiler.dsl import Index, Pointer, Register
from nnweave.ir import Array, bool_, int32, uint8
from nnweave_cpu.llvm.emitter import POINTER, llvm_type
from nnweave_cpu.llvm.function import LlvmFunction, function_of

_MARK_BYTES = 32


class ConstantData:
    """Read-only bytes. LLVM sees only a mark followed by zeros, which `fill` then overwrites.

    Weights written out as IR would take many times their size in memory, and most of the time.
    """

    def __init__(self, k: LlvmFunction, name: str, contents: Array, alignment: int) -> None:
        self._contents = contents.tobytes().ljust(_MARK_BYTES, b"\0")
        self._mark = hashlib.sha256(name.encode() + self._contents).digest()
        mark = ir.Constant(ir.ArrayType(llvm_type(uint8), _MARK_BYTES), bytearray(self._mark))
        rest = ir.Constant(ir.ArrayType(llvm_type(uint8), len(self._contents) - _MARK_BYTES), None)
        both = ir.Constant.literal_struct([mark, rest])
        data = ir.GlobalVariable(k.module, both.type, name)
        data.initializer, data.type, data.align = both, POINTER, alignment
        data.global_constant, data.linkage = True, "internal"
        self.start = Pointer(k, data, uint8)
        """Only for calls and `copy_bytes`: LLVM may fold a plain load from it to a zero."""

    def fill(self, code: bytearray) -> None:
        assert code.count(self._mark) == 1
        start = code.index(self._mark)
        code[start : start + len(self._contents)] = self._contents


def call_function(k: LlvmFunction, callee: LlvmFunction, *arguments: Index | Pointer) -> Register:
    """Call a function of another module, which is linked in later. It must return an int32."""
    name, signature = callee.llvm.name, callee.llvm.ftype
    declared = k.module.globals.get(name) or ir.Function(k.module, signature, name)
    operands = [(x if isinstance(x, Pointer) else k.as_register(x)).handle for x in arguments]
    return Register(k, k.builder.call(declared, operands), int32)


def copy_bytes(target: Pointer, source: Pointer, count: int) -> None:
    k = function_of(target)
    size, volatile = k.constant(count), k.constant(1, bool_)
    k.intrinsic("memcpy.p0.p0.i64", None, target, source, size, volatile)
