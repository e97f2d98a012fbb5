"""A function being written. `with k.loop` runs in the machine code; Python's `for` unrolls."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, overload

from llvmlite import ir

from nnweave.ir import DType
from nnweave.ir.types import bool_, int32, int64, uint8
from nnweave_cpu.dsl.memory import POINTER, Pointer
from nnweave_cpu.dsl.values import Index, Operand, Truth, Value, llvm_constant, llvm_type
from nnweave_cpu.dsl.variables import Body, LoopBody, Variable
from nnweave_cpu.isa import Target


class Function:
    """Writes one function. Parameters are element types, or `Pointer` for a pointer to bytes."""

    def __init__(
        self,
        name: str,
        parameters: Sequence[DType | type[Pointer]],
        result: DType | type[Pointer] | None,
        target: Target,
        module: Any = None,
    ) -> None:
        self.target, self.isa = target, target.isa
        self.module = module or ir.Module()
        signature = ir.FunctionType(_declared(result), [_declared(kind) for kind in parameters])
        self.llvm = ir.Function(self.module, signature, name)
        self.llvm.attributes.add("nounwind")
        self._entry = ir.IRBuilder(self.llvm.append_basic_block())
        self.builder = ir.IRBuilder(self.llvm.append_basic_block())
        self._entry.position_before(self._entry.branch(self.builder.block))
        self.bodies: list[Body] = []
        """The loops and branches that are being written, outermost first."""
        self.arguments: list[Any] = [
            Pointer(self, argument, uint8)
            if isinstance(kind, type)
            else Value(self, argument, kind)
            for argument, kind in zip(self.llvm.args, parameters, strict=True)
        ]

    def constant(self, number: int | float, dtype: DType = int64, lanes: int = 1) -> Value:
        return Value(self, llvm_constant(number, dtype, lanes), dtype, lanes)

    def as_value(self, operand: Operand) -> Value:
        """A bare number becomes an int64."""
        return operand if isinstance(operand, Value) else self.constant(operand)

    def unify(self, *operands: Operand) -> list[Value]:
        """The operands with one type and one number of lanes. Bare numbers alone are int64."""
        values = [operand for operand in operands if isinstance(operand, Value)]
        dtype = values[0].dtype if values else int64
        assert all(value.dtype == dtype for value in values), [value.dtype for value in values]
        lanes = max((value.lanes for value in values), default=1)
        return [
            x.splat(lanes) if isinstance(x, Value) else self.constant(x, dtype, lanes)
            for x in operands
        ]

    def vector(self, elements: Sequence[Value], lanes: int | None = None) -> Value:
        """Scalars side by side, followed by zeros."""
        lanes = lanes or len(elements)
        if lanes == 1:
            return elements[0]
        built = llvm_constant(0, elements[0].dtype, lanes)
        for lane, element in enumerate(elements):
            built = self.builder.insert_element(built, element.llvm, llvm_constant(lane, int32))
        return Value(self, built, elements[0].dtype, lanes)

    def lane_numbers(self, lanes: int, dtype: DType = int32) -> Value:
        if lanes == 1:
            return self.constant(0, dtype)
        numbers = [llvm_constant(lane, dtype) for lane in range(lanes)]
        return Value(self, ir.Constant(llvm_type(dtype, lanes), numbers), dtype, lanes)

    def first_lanes(self, count: Index, lanes: int) -> Value:
        """A mask of the first `count` lanes."""
        limit = count.astype(int32) if isinstance(count, Value) else count
        return self.lane_numbers(lanes) < limit

    def variable(self, initial: Operand) -> Variable:
        return Variable(self, self.as_value(initial))

    def stack_array(self, dtype: DType, count: int) -> Pointer:
        slot = self._entry.alloca(llvm_type(uint8), count * dtype.itemsize)
        slot.type, slot.align = POINTER, self.isa.vector_bytes
        return Pointer(self, slot, dtype)

    def pointer(self, address: Value, dtype: DType = uint8) -> Pointer:
        """The pointer whose address an int64 holds."""
        return Pointer(self, self.builder.inttoptr(address.llvm, POINTER), dtype)

    def select(self, condition: Truth, then: Operand, otherwise: Operand) -> Value:
        a, b = self.unify(then, otherwise)
        if not isinstance(condition, Value):
            return a if condition else b
        lanes = max(a.lanes, condition.lanes)
        chosen = self.builder.select(condition.llvm, a.splat(lanes).llvm, b.splat(lanes).llvm)
        return Value(self, chosen, a.dtype, lanes)

    @overload
    def minimum(self, a: Value, b: Operand) -> Value: ...
    @overload
    def minimum(self, a: Index, b: Index) -> Index: ...
    def minimum(self, a: Any, b: Any) -> Any:
        """The lesser; `a` if either is NaN."""
        return self._prefer(b < a, b, a)

    @overload
    def maximum(self, a: Value, b: Operand) -> Value: ...
    @overload
    def maximum(self, a: Index, b: Index) -> Index: ...
    def maximum(self, a: Any, b: Any) -> Any:
        """The greater; `a` if either is NaN."""
        return self._prefer(b > a, b, a)

    def intrinsic(
        self,
        name: str,
        like: Value | None,
        *operands: Value | Pointer,
        overloads: Sequence[Value | Pointer] = (),
    ) -> Value:
        """Call `llvm.<name>`, whose result has the type of `like`."""
        name = ".".join(("llvm", name, *map(_suffix, overloads)))
        arguments = [operand.llvm for operand in operands]
        if name not in self.module.globals:
            result = ir.VoidType() if like is None else like.llvm.type
            ir.Function(self.module, ir.FunctionType(result, [a.type for a in arguments]), name)
        called = self.builder.call(self.module.globals[name], arguments)
        if like is None:
            return Value(self, called, bool_)  # nothing may use it
        return Value(self, called, like.dtype, like.lanes)

    def opaque(self, x: Value, register_class: str) -> Value:
        """`x`, through an empty piece of assembly that LLVM can neither see into nor move."""
        signature = ir.FunctionType(x.llvm.type, [x.llvm.type])
        passed = self.builder.asm(signature, "", f"={register_class},0", [x.llvm], side_effect=True)
        return Value(self, passed, x.dtype, x.lanes)

    def clobber(self, registers: Iterable[str]) -> None:
        """Make LLVM keep nothing in these registers across this point."""
        constraints = ",".join(f"~{{{name}}}" for name in registers)
        self.builder.asm(ir.FunctionType(ir.VoidType(), []), "", constraints, [], side_effect=True)

    @contextmanager
    def loop(self, stop: Index, *, start: Index = 0, step: int = 1) -> Iterator[Index]:
        """`for index in range(start, stop, step)`, for a positive step."""
        if isinstance(start, int) and isinstance(stop, int) and len(range(start, stop, step)) == 1:
            yield start
            return
        with self.when(start < stop):
            counter = self.variable(start)
            with self._loop_body() as body:
                index = counter.value
                yield index
                counter.value = following = index + step
                body.repeat()
                after = ir.Block(self.llvm)
                self.builder.cbranch((following < stop).llvm, body.head, after)
            self._continue_at(after)

    @contextmanager
    def loop_while(self, condition: Callable[[], Value]) -> Iterator[None]:
        with self._loop_body() as body, self.when(condition()):
            yield
            body.repeat()
            self.builder.branch(body.head)

    @contextmanager
    def when(self, condition: Truth) -> Iterator[None]:
        if condition is True:
            yield
            return
        test = condition if isinstance(condition, Value) else self.constant(condition, bool_)
        body = Body(self, self.builder.block)
        inside, after = ir.Block(self.llvm), ir.Block(self.llvm)
        self.builder.cbranch(test.llvm, inside, after)
        with self._writing(body, inside):
            yield
        last = None if self.builder.block.is_terminated else self.builder.block
        if last:
            self.builder.branch(after)
        self._continue_at(after)
        body.join(last)

    def ret(self, result: Value | Pointer | None = None) -> None:
        if result is None:
            self.builder.ret_void()
        else:
            self.builder.ret(result.llvm)

    @contextmanager
    def _loop_body(self) -> Iterator[LoopBody]:
        body = LoopBody(self, self.builder.block, ir.Block(self.llvm))
        self.builder.branch(body.head)
        with self._writing(body, body.head):
            yield body

    @contextmanager
    def _writing(self, body: Body, first_block: Any) -> Iterator[None]:
        self._continue_at(first_block)
        self.bodies.append(body)
        yield
        self.bodies.pop().leave()

    def _continue_at(self, block: Any) -> None:
        self.llvm.blocks.append(block)
        self.builder.position_at_end(block)

    def _prefer(self, condition: Truth, then: Operand, otherwise: Operand) -> Operand:
        if isinstance(condition, Value):
            return self.select(condition, then, otherwise)
        return then if condition else otherwise


def _declared(kind: DType | type[Pointer] | None) -> Any:
    if kind is None:
        return ir.VoidType()
    return POINTER if isinstance(kind, type) else llvm_type(kind)


def _suffix(operand: Value | Pointer) -> str:
    if isinstance(operand, Pointer):
        return "p0"
    dtype = operand.dtype
    element = f"f{8 * dtype.itemsize}" if dtype.kind == "f" else str(llvm_type(dtype))
    return f"v{operand.lanes}{element}" if operand.lanes > 1 else element
