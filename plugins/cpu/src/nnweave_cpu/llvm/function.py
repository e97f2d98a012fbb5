"""A function in LLVM IR, with what CPU code needs beyond the kernel language."""

from collections.abc import Iterable, Sequence
from typing import Any

from nnweave.compiler.dsl import Function, Pointer, Register
from nnweave.ir import DType, bool_, uint8
from nnweave_cpu.isa import Target
from nnweave_cpu.llvm.emitter import LlvmEmitter
from nnweave_cpu.llvm.text import POINTER, VOID, Instructions, Module, llvm_type, operands, quoted


class LlvmFunction(Function):
    """Parameters are element types, or `Pointer` for a pointer to bytes."""

    emitter: LlvmEmitter

    def __init__(
        self,
        name: str,
        parameters: Sequence[DType | type[Pointer]],
        result: DType | None,
        target: Target,
        module: Module | None = None,
        linkage: str = "external",
    ) -> None:
        self.name, self.target, self.isa = name, target, target.isa
        wide = ' "prefer-vector-width"="512"' if self.isa.lanes == 16 else ""
        self.module = module or Module(target.triple, f"nounwind{wide}")
        self.code = Instructions()
        super().__init__(LlvmEmitter(self.module, self.code, target))
        self.arguments: list[Any] = [
            Pointer(self, (POINTER, self.code.name("%argument")), uint8)
            if isinstance(kind, type)
            else Register(self, (llvm_type(kind), self.code.name("%argument")), kind)
            for kind in parameters
        ]
        returned = VOID if result is None else llvm_type(result)
        taken = operands(argument.handle for argument in self.arguments)
        first_line = f"define {linkage} {returned} @{quoted(name)}({taken})"
        self.module.definitions[name] = first_line, self.code
        self.code.start_block("entry")
        self._line_of_arrays = self.code.reserve()

    def stack_array(self, dtype: DType, count: int) -> Pointer:
        slot, size = self.code.name("%array"), count * dtype.itemsize
        line = f"{slot} = alloca i8, i32 {size}, align {self.isa.vector_bytes}\n"
        self.code.lines[self._line_of_arrays] += line
        return Pointer(self, (POINTER, slot), dtype)

    def pointer(self, address: Register, dtype: DType = uint8) -> Pointer:
        """The pointer whose address an int64 holds."""
        return Pointer(self, self.emitter.cast("inttoptr", address.handle, POINTER), dtype)

    def either(self, condition: Register, then: Pointer, otherwise: Pointer) -> Pointer:
        choice = operands((condition.handle, then.handle, otherwise.handle))
        return Pointer(self, self.code.compute(POINTER, f"select {choice}"), then.dtype)

    def intrinsic(
        self, name: str, like: Register | None, *operands: Register | Pointer
    ) -> Register:
        """Call `llvm.<name>`, whose result has the type of `like`."""
        arguments = [operand.handle for operand in operands]
        if like is None:  # nothing may use the result
            return Register(self, self.emitter.intrinsic(name, VOID, *arguments), bool_)
        called = self.emitter.intrinsic(name, like.handle[0], *arguments)
        return Register(self, called, like.dtype, like.lanes)

    def opaque(self, x: Register, register_class: str, *kept: Register) -> Register:
        """`x`, through an empty piece of assembly that LLVM can neither see into nor move.

        The registers of `kept` stay in use until then.
        """
        constraints = ",".join([f"={register_class},0", *[register_class] * len(kept)])
        empty = f'asm sideeffect "", "{constraints}"'
        handles = [operand.handle for operand in (x, *kept)]
        return Register(self, self.emitter.call(empty, x.handle[0], handles), x.dtype, x.lanes)

    def clobber(self, registers: Iterable[str]) -> None:
        """Make LLVM keep nothing in these registers across this point."""
        constraints = ",".join(f"~{{{name}}}" for name in registers)
        self.emitter.call(f'asm sideeffect "", "{constraints}"', VOID, [])


def function_of(x: Register | Pointer) -> LlvmFunction:
    assert isinstance(x.k, LlvmFunction)
    return x.k
