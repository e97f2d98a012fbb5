"""What an object file has beside code: constant data, and calls between its functions."""

from __future__ import annotations

import hashlib

from nnweave.compiler.dsl import Index, Pointer, Register
from nnweave.ir import Array, bool_, int32, uint8
from nnweave_cpu.llvm.function import LlvmFunction, function_of
from nnweave_cpu.llvm.text import POINTER, quoted

_MARK_BYTES = 32


class ConstantData:
    """Read-only bytes. LLVM sees only a mark followed by zeros, which `fill` then overwrites.

    Weights written out as IR would take many times their size in memory, and most of the time.
    """

    def __init__(self, k: LlvmFunction, name: str, contents: Array, alignment: int) -> None:
        self._contents = contents.tobytes().ljust(_MARK_BYTES, b"\0")
        self._mark = hashlib.sha256(name.encode() + self._contents).digest()
        mark, rest = f"[{_MARK_BYTES} x i8]", f"[{len(self._contents) - _MARK_BYTES} x i8]"
        both = f"{{{mark}, {rest}}} {{{mark} c{quoted(self._mark)}, {rest} zeroinitializer}}"
        symbol = f"@{quoted(name)}"
        k.module.globals.append(f"{symbol} = internal constant {both}, align {alignment}")
        self.start = Pointer(k, (POINTER, symbol), uint8)
        """Only for calls and `copy_bytes`: LLVM may fold a plain load from it to a zero."""

    def fill(self, code: bytearray) -> None:
        assert code.count(self._mark) == 1
        start = code.index(self._mark)
        code[start : start + len(self._contents)] = self._contents


def call_function(k: LlvmFunction, callee: LlvmFunction, *arguments: Index | Pointer) -> Register:
    """Call a function of another module, which is linked in later. It must return an int32."""
    operands = [(x if isinstance(x, Pointer) else k.as_register(x)).handle for x in arguments]
    declared = k.module.declare(callee.name, "i32", operands)
    return Register(k, k.emitter.call(declared, "i32", operands), int32)


def copy_bytes(target: Pointer, source: Pointer, count: int) -> None:
    k = function_of(target)
    size, volatile = k.constant(count), k.constant(1, bool_)
    k.intrinsic("memcpy.p0.p0.i64", None, target, source, size, volatile)
