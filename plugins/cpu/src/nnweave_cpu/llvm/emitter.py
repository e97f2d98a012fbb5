"""Writes the kernel language as LLVM IR. Nothing in it becomes a call to a library."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache, lru_cache

from nnweave.compiler.dsl import Emitter, Typed
from nnweave.ir import DType, bool_, int8, int16, int32, uint8
from nnweave_cpu.isa import Target
from nnweave_cpu.llvm.ssa import Body, LoopBody, SsaVariable
from nnweave_cpu.llvm.text import (
    POINTER,
    VOID,
    Instructions,
    Module,
    Value,
    llvm_constant,
    llvm_type,
    operands,
)

_SIGNLESS = {"+": "add", "-": "sub", "*": "mul", "&": "and", "|": "or", "^": "xor", "<<": "shl"}
_INSTRUCTIONS = {
    "f": {"+": "fadd", "-": "fsub", "*": "fmul", "/": "fdiv"},
    "i": {"/": "sdiv", "%": "srem", ">>": "ashr", **_SIGNLESS},
    "u": {"/": "udiv", "%": "urem", ">>": "lshr", **_SIGNLESS},
    "b": _SIGNLESS,
}
_COMPARISONS = {"f": "fcmp o", "i": "icmp s", "u": "icmp u", "b": "icmp u"}
_RELATIONS = {"<": "lt", "<=": "le", ">": "gt", ">=": "ge", "==": "eq"}
_INTRINSICS = {"muladd": "fmuladd", "rint": "roundeven", "fmin": "minnum", "fmax": "maxnum"}
"""The builtins that LLVM knows by another name."""
_ROUNDING_FEATURES = {"sse4.1", "neon", "simd128"}


class LlvmEmitter(Emitter):
    """A handle is a `Value`, or an `SsaVariable`."""

    def __init__(self, module: Module, code: Instructions, target: Target) -> None:
        self._module, self._code, self._target = module, code, target
        self._compute, self._perform = code.compute, code.perform
        self._bodies: list[Body] = []
        """The loops and branches that are being written, outermost first."""
        # x86's scaled indices do as well as strength reduction, which is 40% of compiling.
        self._hides_counters = target.architecture == "x86_64"
        self._is_aligned = target.is_microcontroller  # where an unaligned word is read by bytes

    def constant(self, number: int | float, dtype: DType, lanes: int) -> Value:
        return llvm_constant(number, dtype, lanes)

    def lane_numbers(self, dtype: DType, lanes: int) -> Value:
        numbers = operands(llvm_constant(lane, dtype) for lane in range(lanes))
        return llvm_type(dtype, lanes), f"<{numbers}>"

    def arithmetic(self, symbol: str, a: Typed, b: Typed) -> Value:
        (type_, x), (_, y) = a.handle, b.handle
        return self._compute(type_, f"{_INSTRUCTIONS[a.dtype.kind][symbol]} {type_} {x}, {y}")

    def negate(self, x: Typed) -> Value:
        type_, name = x.handle
        return self._compute(type_, f"fneg {type_} {name}")

    def compare(self, symbol: str, a: Typed, b: Typed) -> Value:
        if symbol == "==" and a.dtype.kind != "f":
            return self._compare("icmp eq", a, b)
        return self._compare(_COMPARISONS[a.dtype.kind] + _RELATIONS[symbol], a, b)

    def is_nan(self, x: Typed) -> Value:
        return self._compare("fcmp uno", x, x)

    def select(self, condition: Typed, then: Typed, otherwise: Typed) -> Value:
        choice = operands((condition.handle, then.handle, otherwise.handle))
        return self._compute(then.handle[0], f"select {choice}")

    def convert(self, x: Typed, dtype: DType) -> Value:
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
        return self.cast(instruction, x.handle, llvm_type(dtype, x.lanes))

    def narrow(self, x: Typed, dtype: DType) -> Value:
        if x.lanes != 8 or "avx2" not in self._target.features or dtype not in (int8, uint8, int16):
            return self.convert(x, dtype)
        zeros = llvm_constant(0, int32, 8)
        halves = (self._shuffle(x.handle, zeros, lanes, int32) for lanes in (range(4), range(4, 8)))
        words = self.intrinsic("x86.sse2.packssdw.128", llvm_type(int16, 8), *halves)
        if dtype == int16:
            return words
        name = "x86.sse2.packsswb.128" if dtype == int8 else "x86.sse2.packuswb.128"
        twice = self.intrinsic(name, llvm_type(dtype, 16), words, words)
        return self._shuffle(twice, llvm_constant(0, dtype, 16), range(8), dtype)

    def bitcast(self, x: Typed, dtype: DType, lanes: int) -> Value:
        return self.cast("bitcast", x.handle, llvm_type(dtype, lanes))

    def cast(self, instruction: str, x: Value, type_: str) -> Value:
        if x[0] == type_:
            return x
        return self._compute(type_, f"{instruction} {x[0]} {x[1]} to {type_}")

    def vector(self, elements: Sequence[Typed], lanes: int) -> Value:
        type_, built = llvm_type(elements[0].dtype, lanes), "zeroinitializer"
        for lane, element in enumerate(elements):
            scalar = " ".join(element.handle)
            _, built = self._compute(type_, f"insertelement {type_} {built}, {scalar}, i32 {lane}")
        return type_, built

    def extract(self, x: Typed, lane: int) -> Value:
        type_, name = x.handle
        return self._compute(llvm_type(x.dtype), f"extractelement {type_} {name}, i32 {lane}")

    def shuffle(self, a: Typed, b: Typed, lanes: Sequence[int]) -> Value:
        return self._shuffle(a.handle, b.handle, lanes, a.dtype)

    def builtin(self, name: str, *operands: Typed) -> Value:
        x, handles = operands[0], [operand.handle for operand in operands]
        suffix = _suffix(x.dtype, x.lanes)
        if name == "any":
            return self.intrinsic(f"vector.reduce.or.{suffix}", llvm_type(bool_), *handles)
        if name == "round_to_int32" and "mve.fp" in self._target.features:
            signed = llvm_constant(0, int32)
            return self.intrinsic(
                "arm.mve.vcvtn.v4i32.v4f32", llvm_type(int32, 4), signed, *handles
            )
        if name == "round_to_int32":
            name = "x86.avx.cvt.ps2dq.256" if x.lanes == 8 else "aarch64.neon.fcvtns.v4i32.v4f32"
            return self.intrinsic(name, llvm_type(int32, x.lanes), *handles)
        return self.intrinsic(f"{_INTRINSICS.get(name, name)}.{suffix}", x.handle[0], *handles)

    def has_builtin(self, name: str, x: Typed) -> bool:
        features, architecture = self._target.features, self._target.architecture
        if "mve.fp" in features and x.dtype.itemsize == 4 and x.lanes == 4:
            return name in ("rint", "floor", "round_to_int32", "fmin", "fmax")
        if name in ("rint", "floor"):
            is_arm32 = architecture.startswith("arm")  # whose NEON cannot round
            return bool(_ROUNDING_FEATURES & features) and not is_arm32
        if name == "round_to_int32":
            return x.lanes == 8 if "avx" in features else (x.lanes, architecture) == (4, "aarch64")
        return name in ("minimum", "maximum", "fmin", "fmax") and architecture == "aarch64"

    def intrinsic(self, name: str, result: str, *arguments: Value) -> Value:
        """Call `llvm.<name>`."""
        callee = self._module.declare(f"llvm.{name}", result, arguments)
        return self.call(callee, result, arguments)

    def call(self, callee: str, result: str, arguments: Sequence[Value]) -> Value:
        return self._perform(result, f"call {result} {callee}({operands(arguments)})")

    def offset(self, pointer: Value, dtype: DType, elements: Typed) -> Value:
        type_, count = elements.handle
        step = f"getelementptr {llvm_type(dtype)}, ptr {pointer[1]}, {type_} {count}"
        return self._compute(POINTER, step)

    def load(self, pointer: Value, dtype: DType, lanes: int) -> Value:
        type_ = llvm_type(dtype, lanes)
        return self._perform(type_, f"load {type_}, ptr {pointer[1]}, {self._align(dtype)}")

    def store(self, pointer: Value, x: Typed) -> None:
        self._perform(VOID, f"store {operands((x.handle, pointer))}, {self._align(x.dtype)}")

    def load_masked(self, pointer: Value, dtype: DType, mask: Typed) -> Value:
        name = f"masked.load.{_suffix(dtype, mask.lanes)}.p0"
        zeros = llvm_constant(0, dtype, mask.lanes)
        return self.intrinsic(name, zeros[0], pointer, mask.handle, zeros)

    def store_masked(self, pointer: Value, x: Typed, mask: Typed) -> None:
        name = f"masked.store.{_suffix(x.dtype, x.lanes)}.p0"
        self.intrinsic(name, VOID, x.handle, pointer, mask.handle)

    def declare(self, initial: Typed) -> SsaVariable:
        return SsaVariable(initial.handle, depth=len(self._bodies))

    def read(self, variable: SsaVariable) -> Value:
        while variable.depth < len(self._bodies):
            self._bodies[variable.depth].enter(variable)
        return variable.latest

    def assign(self, variable: SsaVariable, x: Typed) -> None:
        self.read(variable)  # so that the open bodies know its old value
        variable.latest = x.handle

    @contextmanager
    def when(self, condition: Typed) -> Iterator[None]:
        code, body = self._code, Body(self._code)
        inside, after = code.name("then"), code.name("after")
        code.end_block(f"br i1 {condition.handle[1]}, label %{inside}, label %{after}")
        code.start_block(inside)
        self._bodies.append(body)
        yield
        self._bodies.pop().leave()
        if last := code.block:
            code.end_block(f"br label %{after}")
        code.start_block(after)
        body.join(last)

    @contextmanager
    def while_loop(self, condition: Callable[[], Typed]) -> Iterator[None]:
        self._bodies.append(body := LoopBody(self._code, self._hides_counters))
        with self.when(condition()):
            yield
            body.repeat()
            self._code.end_block(f"br label %{body.head}")
        self._bodies.pop().leave()

    @contextmanager
    def do_while(self, condition: Callable[[], Typed]) -> Iterator[None]:
        self._bodies.append(body := LoopBody(self._code, self._hides_counters))
        yield
        after, (_, goes_on) = self._code.name("after"), condition().handle
        body.repeat()
        self._bodies.pop().leave()
        self._code.end_block(f"br i1 {goes_on}, label %{body.head}, label %{after}")
        self._code.start_block(after)

    def ret(self, result: Typed | None) -> None:
        self._code.end_block(f"ret {VOID if result is None else ' '.join(result.handle)}")

    def _align(self, dtype: DType) -> str:
        return f"align {min(dtype.itemsize, 4) if self._is_aligned else 1}"

    def _compare(self, instruction: str, a: Typed, b: Typed) -> Value:
        (type_, x), (_, y) = a.handle, b.handle
        return self._compute(llvm_type(bool_, a.lanes), f"{instruction} {type_} {x}, {y}")

    def _shuffle(self, a: Value, b: Value, lanes: Sequence[int], dtype: DType) -> Value:
        both = f"{a[0]} {a[1]}, {b[0]} {b[1]}"
        type_ = llvm_type(dtype, len(lanes))
        return self._compute(type_, f"shufflevector {both}, {_shuffle_mask(*lanes)}")


@lru_cache(1024)
def _shuffle_mask(*lanes: int) -> str:
    picks = f"<{', '.join(f'i32 {lane}' for lane in lanes)}>" if any(lanes) else "zeroinitializer"
    return f"<{len(lanes)} x i32> {picks}"


@cache
def _suffix(dtype: DType, lanes: int) -> str:
    """How the name of an overloaded intrinsic spells a type."""
    element = f"f{8 * dtype.itemsize}" if dtype.kind == "f" else llvm_type(dtype)
    return f"v{lanes}{element}" if lanes > 1 else element
