"""Writes the kernel language as LLVM IR. Nothing in it becomes a call to a library."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from typing import Any

from llvmlite import ir

from nnweave.compiler.dsl import Emitter, Handle, Typed
from nnweave.ir import DType, ElementType, bool_, int8, int16, int32, uint8
from nnweave_cpu.isa import Target
from nnweave_cpu.llvm.ssa import Body, LoopBody, SsaVariable

POINTER = ir.PointerType()
_FLOATS = {2: ir.HalfType(), 4: ir.FloatType(), 8: ir.DoubleType()}
_INSTRUCTIONS = {
    "f": {"+": "fadd", "-": "fsub", "*": "fmul", "/": "fdiv"},
    "i": {"/": "sdiv", "%": "srem", ">>": "ashr"},
    "u": {"/": "udiv", "%": "urem", ">>": "lshr"},
}
_SIGNLESS = {"+": "add", "-": "sub", "*": "mul", "&": "and_", "|": "or_", "^": "xor", "<<": "shl"}
_COMPARISONS = {"f": "fcmp_ordered", "i": "icmp_signed"}
_INTRINSICS = {"muladd": "fmuladd", "rint": "roundeven", "fmin": "minnum", "fmax": "maxnum"}
"""The builtins that LLVM knows by another name."""
_ROUNDING_FEATURES = {"sse4.1", "neon", "simd128"}


@cache
def llvm_type(dtype: DType, lanes: int = 1) -> Any:
    if lanes > 1:
        return ir.VectorType(llvm_type(dtype), lanes)
    assert ElementType.of(dtype).kind in "biuf", f"{dtype} must be widened first"
    if dtype.kind == "f":
        return _FLOATS[dtype.itemsize]
    return ir.IntType(1 if dtype == bool_ else 8 * dtype.itemsize)


def llvm_constant(number: int | float, dtype: DType, lanes: int = 1) -> Any:
    scalar = ir.Constant(llvm_type(dtype), float(number) if dtype.kind == "f" else int(number))
    if lanes == 1:
        return scalar
    return _VectorText(llvm_type(dtype, lanes), f"splat ({scalar})")


class _VectorText(ir.Constant):  # type: ignore[misc]
    """A constant vector, already written out. llvmlite would make an object of each lane."""

    def __init__(self, type_: Any, text: str) -> None:
        self.type, self.constant, self._text = type_, (), text

    def _get_reference(self) -> str:
        return self._text


class LlvmEmitter(Emitter):
    """A handle is an llvmlite value, or an `SsaVariable`."""

    def __init__(self, builder: Any, target: Target) -> None:
        self._builder, self._target = builder, target
        self._bodies: list[Body] = []
        """The loops and branches that are being written, outermost first."""

    def constant(self, number: int | float, dtype: DType, lanes: int) -> Handle:
        return llvm_constant(number, dtype, lanes)

    def lane_numbers(self, dtype: DType, lanes: int) -> Handle:
        return ir.Constant(llvm_type(dtype, lanes), [llvm_constant(n, dtype) for n in range(lanes)])

    def arithmetic(self, symbol: str, a: Typed, b: Typed) -> Handle:
        name = _INSTRUCTIONS.get(a.dtype.kind, {}).get(symbol) or _SIGNLESS[symbol]
        return getattr(self._builder, name)(a.handle, b.handle)

    def negate(self, x: Typed) -> Handle:
        return self._builder.fneg(x.handle)

    def compare(self, symbol: str, a: Typed, b: Typed) -> Handle:
        name = _COMPARISONS.get(a.dtype.kind, "icmp_unsigned")
        return getattr(self._builder, name)(symbol, a.handle, b.handle)

    def is_nan(self, x: Typed) -> Handle:
        return self._builder.fcmp_unordered("uno", x.handle, x.handle)

    def select(self, condition: Typed, then: Typed, otherwise: Typed) -> Handle:
        return self._builder.select(condition.handle, then.handle, otherwise.handle)

    def convert(self, x: Typed, dtype: DType) -> Handle:
        signed, wider = x.dtype.kind == "i", dtype.itemsize > x.dtype.itemsize
        if x.dtype.kind == "f" and dtype.kind == "f":
            instruction = "fpext" if wider else "fptrunc"
        elif x.dtype.kind == "f":
            instruction = "fptosi" if dtype.kind == "i" else "fptoui"
        elif dtype.kind == "f":
            instruction = "sitofp" if signed else "uitofp"
        elif wider or x.dtype == bool_:
            instruction = "sext" if signed else "zext"
        else:
            instruction = "trunc" if dtype.itemsize < x.dtype.itemsize else "bitcast"
        return getattr(self._builder, instruction)(x.handle, llvm_type(dtype, x.lanes))

    def narrow(self, x: Typed, dtype: DType) -> Handle:
        if x.lanes != 8 or "avx2" not in self._target.features or dtype not in (int8, uint8, int16):
            return self.convert(x, dtype)
        zeros = llvm_constant(0, int32, 8)
        halves = (self._shuffle(x.handle, zeros, lanes) for lanes in (range(4), range(4, 8)))
        words = self.intrinsic("x86.sse2.packssdw.128", llvm_type(int16, 8), *halves)
        if dtype == int16:
            return words
        name = "x86.sse2.packsswb.128" if dtype == int8 else "x86.sse2.packuswb.128"
        twice = self.intrinsic(name, llvm_type(dtype, 16), words, words)
        return self._shuffle(twice, llvm_constant(0, dtype, 16), range(8))

    def bitcast(self, x: Typed, dtype: DType, lanes: int) -> Handle:
        return self._builder.bitcast(x.handle, llvm_type(dtype, lanes))

    def vector(self, elements: Sequence[Typed], lanes: int) -> Handle:
        built = llvm_constant(0, elements[0].dtype, lanes)
        for lane, element in enumerate(elements):
            built = self._builder.insert_element(built, element.handle, llvm_constant(lane, int32))
        return built

    def extract(self, x: Typed, lane: int) -> Handle:
        return self._builder.extract_element(x.handle, llvm_constant(lane, int32))

    def shuffle(self, a: Typed, b: Typed, lanes: Sequence[int]) -> Handle:
        return self._shuffle(a.handle, b.handle, lanes)

    def builtin(self, name: str, *operands: Typed) -> Handle:
        x, handles = operands[0], (operand.handle for operand in operands)
        suffix = _suffix(x.dtype, x.lanes)
        if name == "any":
            return self.intrinsic(f"vector.reduce.or.{suffix}", llvm_type(bool_), *handles)
        if name == "round_to_int32":
            name = "x86.avx.cvt.ps2dq.256" if x.lanes == 8 else "aarch64.neon.fcvtns.v4i32.v4f32"
            return self.intrinsic(name, llvm_type(int32, x.lanes), *handles)
        return self.intrinsic(f"{_INTRINSICS.get(name, name)}.{suffix}", x.handle.type, *handles)

    def has_builtin(self, name: str, x: Typed) -> bool:
        features, architecture = self._target.features, self._target.architecture
        if name in ("rint", "floor"):
            is_arm32 = architecture.startswith("arm")  # whose NEON cannot round
            return bool(_ROUNDING_FEATURES & features) and not is_arm32
        if name == "round_to_int32":
            return x.lanes == 8 if "avx" in features else (x.lanes, architecture) == (4, "aarch64")
        return name in ("minimum", "maximum", "fmin", "fmax") and architecture == "aarch64"

    def intrinsic(self, name: str, result_type: Any, *arguments: Handle) -> Handle:
        """Call `llvm.<name>`."""
        name, module = f"llvm.{name}", self._builder.module
        if name not in module.globals:
            ir.Function(module, ir.FunctionType(result_type, [a.type for a in arguments]), name)
        return self._builder.call(module.globals[name], arguments)

    def offset(self, pointer: Handle, dtype: DType, elements: Typed) -> Handle:
        return self._builder.gep(pointer, [elements.handle], source_etype=llvm_type(dtype))

    def load(self, pointer: Handle, dtype: DType, lanes: int) -> Handle:
        return self._builder.load(pointer, typ=llvm_type(dtype, lanes), align=1)

    def store(self, pointer: Handle, x: Typed) -> None:
        self._builder.store(x.handle, pointer, align=1)

    def load_masked(self, pointer: Handle, dtype: DType, mask: Typed) -> Handle:
        name = f"masked.load.{_suffix(dtype, mask.lanes)}.p0"
        zeros = llvm_constant(0, dtype, mask.lanes)
        return self.intrinsic(name, zeros.type, pointer, mask.handle, zeros)

    def store_masked(self, pointer: Handle, x: Typed, mask: Typed) -> None:
        name = f"masked.store.{_suffix(x.dtype, x.lanes)}.p0"
        self.intrinsic(name, ir.VoidType(), x.handle, pointer, mask.handle)

    def declare(self, initial: Typed) -> Handle:
        return SsaVariable(initial.handle, depth=len(self._bodies))

    def read(self, variable: Handle) -> Handle:
        for body in self._bodies[variable.depth :]:
            body.enter(variable)
        return variable.latest

    def assign(self, variable: Handle, x: Typed) -> None:
        self.read(variable)  # so that the open bodies know its old value
        variable.latest = x.handle

    @contextmanager
    def when(self, condition: Typed) -> Iterator[None]:
        builder, body = self._builder, Body(self._builder)
        inside, after = ir.Block(builder.function), ir.Block(builder.function)
        builder.cbranch(condition.handle, inside, after)
        with self._writing(body, inside):
            yield
        last = None if builder.block.is_terminated else builder.block
        if last:
            builder.branch(after)
        self._continue_at(after)
        body.join(last)

    @contextmanager
    def while_loop(self, condition: Callable[[], Typed]) -> Iterator[None]:
        with self._loop_body() as body, self.when(condition()):
            yield
            body.repeat()
            self._builder.branch(body.head)

    @contextmanager
    def do_while(self, condition: Callable[[], Typed]) -> Iterator[None]:
        with self._loop_body() as body:
            yield
            after, goes_on = ir.Block(self._builder.function), condition()
            body.repeat()
            self._builder.cbranch(goes_on.handle, body.head, after)
        self._continue_at(after)

    def ret(self, result: Typed | None) -> None:
        if result is None:
            self._builder.ret_void()
        else:
            self._builder.ret(result.handle)

    def _shuffle(self, a: Handle, b: Handle, lanes: Sequence[int]) -> Handle:
        text = "<" + ", ".join(f"i32 {lane}" for lane in lanes) + ">"
        return self._builder.shuffle_vector(a, b, _VectorText(llvm_type(int32, len(lanes)), text))

    @contextmanager
    def _loop_body(self) -> Iterator[LoopBody]:
        body = LoopBody(self._builder, ir.Block(self._builder.function))
        self._builder.branch(body.head)
        with self._writing(body, body.head):
            yield body

    @contextmanager
    def _writing(self, body: Body, first_block: Any) -> Iterator[None]:
        self._continue_at(first_block)
        self._bodies.append(body)
        yield
        self._bodies.pop().leave()

    def _continue_at(self, block: Any) -> None:
        self._builder.function.blocks.append(block)
        self._builder.position_at_end(block)


def _suffix(dtype: DType, lanes: int) -> str:
    """How the name of an overloaded intrinsic spells a type."""
    element = f"f{8 * dtype.itemsize}" if dtype.kind == "f" else str(llvm_type(dtype))
    return f"v{lanes}{element}" if lanes > 1 else element
