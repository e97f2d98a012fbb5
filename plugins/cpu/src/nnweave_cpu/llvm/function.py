"""A function in LLVM IR, with what CPU code needs beyond the kernel language."""

from collections.abc import Iterable, Sequence
from typing import Any

from llvmlite import ir

from nnweave.compiler.dsl import Function, Pointer, Register
from nnweave.ir import DType, bool_, uint8
from nnweave_cpu.isa import Target
from nnweave_cpu.llvm.emitter import POINTER, LlvmEmitter, llvm_type


class LlvmFunction(Function):
    """Parameters are element types, or `Pointer` for a pointer to bytes."""

    emitter: LlvmEmitter

    def __init__(
        self,
        name: str,
        parameters: Sequence[DType | type[Pointer]],
        result: DType | None,
        target: Target,
        module: Any = None,
    ) -> None:
        self.target, self.isa = target, target.isa
        self.module = module or ir.Module()
        types = [POINTER if isinstance(kind, type) else llvm_type(kind) for kind in parameters]
        signature = ir.FunctionType(ir.VoidType() if result is None else llvm_type(result), types)
        self.llvm = ir.Function(self.module, signature, name)
        self.llvm.attributes.add("nounwind")
        self._entry = ir.IRBuilder(self.llvm.append_basic_block())
        self.builder = ir.IRBuilder(self.llvm.append_basic_block())
        self._entry.position_before(self._entry.branch(self.builder.block))
        super().__init__(LlvmEmitter(self.builder, target))
        self.arguments: list[Any] = [
            Pointer(self, argument, uint8)
            if isinstance(kind, type)
            else Register(self, argument, kind)
            for argument, kind in zip(self.llvm.args, parameters, strict=True)
        ]

    def stack_array(self, dtype: DType, count: int) -> Pointer:
        slot = self._entry.alloca(llvm_type(uint8), count * dtype.itemsize)
        slot.type, slot.align = POINTER, self.isa.vector_bytes
        return Pointer(self, slot, dtype)

    def pointer(self, address: Register, dtype: DType = uint8) -> Pointer:
        """The pointer whose address an int64 holds."""
        return Pointer(self, self.builder.inttoptr(address.handle, POINTER), dtype)

    def intrinsic(
        self, name: str, like: Register | None, *operands: Register | Pointer
    ) -> Register:
        """Call `llvm.<name>`, whose result has the type of `like`."""
        arguments = [operand.handle for operand in operands]
        if like is None:  # nothing may use the result
            return Register(self, self.emitter.intrinsic(name, ir.VoidType(), *arguments), bool_)
        called = self.emitter.intrinsic(name, like.handle.type, *arguments)
        return Register(self, called, like.dtype, like.lanes)

    def opaque(self, x: Register, register_class: str) -> Register:
        """`x`, through an empty piece of assembly that LLVM can neither see into nor move."""
        signature = ir.FunctionType(x.handle.type, [x.handle.type])
        passed = self.builder.asm(
            signature, "", f"={register_class},0", [x.handle], side_effect=True
        )
        return Register(self, passed, x.dtype, x.lanes)

    def clobber(self, registers: Iterable[str]) -> None:
        """Make LLVM keep nothing in these registers across this point."""
        constraints = ",".join(f"~{{{name}}}" for name in registers)
        self.builder.asm(ir.FunctionType(ir.VoidType(), []), "", constraints, [], side_effect=True)


def function_of(x: Register | Pointer) -> LlvmFunction:
    assert isinstance(x.k, LlvmFunction)
    return x.k
