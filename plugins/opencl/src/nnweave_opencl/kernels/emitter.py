"""Writes the kernel language as OpenCL C 1.2.

A GPU's threads compute on scalars, so a vector is a tuple of scalars here. Only loads and stores
are vectors in the C, and they must be aligned to their whole size.
"""

from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import NamedTuple, TypeAlias

import numpy as np

from nnweave.compiler.dsl import Emitter, Typed
from nnweave.ir import DType, bool_, float16, float32

PRELUDE = """\
#pragma OPENCL FP_CONTRACT OFF
#ifdef cl_khr_fp64
#pragma OPENCL EXTENSION cl_khr_fp64 : enable
#endif
float from_half(ushort bits) { return vload_half(0, (const half *)&bits); }
ushort to_half(float x) { ushort bits; vstore_half_rte(x, 0, (half *)&bits); return bits; }
"""
"""A float16 is held as its bits, which needs no extension."""

_INTEGERS = {1: "char", 2: "short", 4: "int", 8: "long"}
_FLOATS = {2: "ushort", 4: "float", 8: "double"}

Lanes: TypeAlias = tuple[str, ...]
"""A name or a literal for each."""


class Place(NamedTuple):
    """A pointer in C."""

    space: str
    element: str
    text: str

    def to(self, element: str) -> str:
        return self.text if element == self.element else f"(({self.space} {element} *){self.text})"


def c_type(dtype: DType, lanes: int = 1) -> str:
    if dtype == bool_:
        return "bool"
    if dtype.kind == "f":
        name = _FLOATS[dtype.itemsize]
    else:
        name = "u" * (dtype.kind == "u") + _INTEGERS[dtype.itemsize]
    return name if lanes == 1 else f"{name}{lanes}"


def _literal(number: float, dtype: DType) -> str:
    with np.errstate(all="ignore"):
        value = np.array(number).astype(dtype)
    if dtype == bool_:
        return "true" if value else "false"
    if dtype.kind == "f" and dtype != float16 and np.isfinite(value):
        return f"({float(value).hex()}{'f' * (dtype == float32)})"
    if dtype.kind == "i" and dtype.itemsize == 4 and value >= 0:
        return str(value)
    bits = f"(u{_INTEGERS[dtype.itemsize]}){int(value.view(f'u{dtype.itemsize}'))}UL"
    return f"as_{c_type(dtype)}({bits})"


class OpenClEmitter(Emitter):
    def __init__(self, muladd: str, builtins: Collection[str], divides_exactly: bool) -> None:
        self._muladd, self._builtins, self.divides_exactly = muladd, builtins, divides_exactly
        self.lines: list[str] = []
        self._known: list[dict[str, str]] = [{}]
        """For each open block, the names of the expressions that it has computed."""

    def line(self, text: str) -> None:
        self.lines.append("  " * len(self._known) + text)

    def define(self, type_: str, expression: str) -> str:
        name = f"v{len(self.lines)}"
        self.line(f"{type_} {name} = {expression};")
        return name

    def pure(self, type_: str, expression: str) -> str:
        """`define`, but only once, for an expression that reads no memory and no variable."""
        key = f"{type_} {expression}"
        for known in self._known:
            if key in known:
                return known[key]
        return self._known[-1].setdefault(key, self.define(type_, expression))

    @contextmanager
    def block(self, opening: str) -> Iterator[None]:
        self.line(f"{opening} {{")
        self._known.append({})
        yield
        self._known.pop()
        self.line("}")

    def _each(self, dtype: DType, template: str, *operands: Typed) -> Lanes:
        count = max(operand.lanes for operand in operands)
        lanes = zip(*(x.handle * (count // x.lanes) for x in operands), strict=True)
        return tuple(self.pure(c_type(dtype), template.format(*lane)) for lane in lanes)

    def constant(self, number: int | float, dtype: DType, lanes: int) -> Lanes:
        return (_literal(number, dtype),) * lanes

    def lane_numbers(self, dtype: DType, lanes: int) -> Lanes:
        return tuple(_literal(lane, dtype) for lane in range(lanes))

    def arithmetic(self, symbol: str, a: Typed, b: Typed) -> Lanes:
        if a.dtype.kind in "iu" and symbol in ("+", "-", "*", "<<"):
            unsigned = "ulong" if a.dtype.itemsize == 8 else "uint"  # signed overflow is undefined
            return self._each(a.dtype, f"({unsigned}){{}} {symbol} ({unsigned}){{}}", a, b)
        return self._each(a.dtype, f"{{}} {symbol} {{}}", a, b)

    def negate(self, x: Typed) -> Lanes:
        return self._each(x.dtype, "-{}", x)

    def compare(self, symbol: str, a: Typed, b: Typed) -> Lanes:
        return self._each(bool_, f"{{}} {symbol} {{}}", a, b)

    def is_nan(self, x: Typed) -> Lanes:
        return self._each(bool_, "{0} != {0}", x)

    def select(self, condition: Typed, then: Typed, otherwise: Typed) -> Lanes:
        return self._each(then.dtype, "{} ? {} : {}", condition, then, otherwise)

    def convert(self, x: Typed, dtype: DType) -> Lanes:
        source = "from_half({})" if x.dtype == float16 else "{}"
        return self._each(dtype, f"to_half({source})" if dtype == float16 else source, x)

    def bitcast(self, x: Typed, dtype: DType, lanes: int) -> Lanes:
        if bool_ in (x.dtype, dtype):
            return self.convert(x, dtype)
        if lanes == x.lanes:
            return self._each(dtype, f"as_{c_type(dtype)}({{}})", x)
        whole = c_type(dtype, lanes)
        return self._apart(self.pure(whole, f"as_{whole}({self._together(x)})"), lanes)

    def vector(self, elements: Sequence[Typed], lanes: int) -> Lanes:
        zeros = self.constant(0, elements[0].dtype, lanes - len(elements))
        return (*(element.handle[0] for element in elements), *zeros)

    def extract(self, x: Typed, lane: int) -> Lanes:
        return (x.handle[lane],)

    def shuffle(self, a: Typed, b: Typed, lanes: Sequence[int]) -> Lanes:
        return tuple((a.handle + b.handle)[lane] for lane in lanes)

    def builtin(self, name: str, *operands: Typed) -> Lanes:
        if name == "any":
            return (self.pure("bool", " | ".join(operands[0].handle)),)
        call = f"{self._muladd if name == 'muladd' else name}({', '.join(['{}'] * len(operands))})"
        return self._each(operands[0].dtype, call, *operands)

    def has_builtin(self, name: str, x: Typed) -> bool:
        return name in self._builtins

    def offset(self, pointer: Place, dtype: DType, elements: Typed) -> Place:
        space, element = pointer.space, c_type(dtype)
        moved = self.pure(f"{space} {element} *", f"{pointer.to(element)} + {elements.handle[0]}")
        return Place(space, element, moved)

    def load(self, pointer: Place, dtype: DType, lanes: int) -> Lanes:
        whole = c_type(dtype, lanes)
        return self._apart(self.define(whole, f"*{pointer.to(whole)}"), lanes)

    def load_if(self, condition: Typed, pointer: Place, otherwise: Typed) -> Lanes:
        """No memory is touched unless the scalar `condition` holds."""
        whole = c_type(otherwise.dtype, otherwise.lanes)
        choice = f"{condition.handle[0]} ? *{pointer.to(whole)} : {self._together(otherwise)}"
        return self._apart(self.define(whole, choice), otherwise.lanes)

    def store(self, pointer: Place, x: Typed) -> None:
        self.line(f"*{pointer.to(c_type(x.dtype, x.lanes))} = {self._together(x)};")

    def load_masked(self, pointer: Place, dtype: DType, mask: Typed) -> Lanes:
        element = c_type(dtype)
        return tuple(
            self.define(element, f"{flag} ? {pointer.to(element)}[{lane}] : 0")
            for lane, flag in enumerate(mask.handle)
        )

    def store_masked(self, pointer: Place, x: Typed, mask: Typed) -> None:
        for lane, (flag, value) in enumerate(zip(mask.handle, x.handle, strict=True)):
            self.line(f"if ({flag}) {pointer.to(c_type(x.dtype))}[{lane}] = {value};")

    def declare(self, initial: Typed) -> tuple[str, Lanes]:
        type_ = c_type(initial.dtype)
        return type_, tuple(self.define(type_, lane) for lane in initial.handle)

    def read(self, variable: tuple[str, Lanes]) -> Lanes:
        type_, names = variable
        return tuple(self.define(type_, name) for name in names)

    def assign(self, variable: tuple[str, Lanes], x: Typed) -> None:
        for name, lane in zip(variable[1], x.handle, strict=True):
            self.line(f"{name} = {lane};")

    def when(self, condition: Typed) -> AbstractContextManager[None]:
        return self.block(f"if ({condition.handle[0]})")

    @contextmanager
    def while_loop(self, condition: Callable[[], Typed]) -> Iterator[None]:
        with self.block("for (;;)"):
            self.line(f"if (!{condition().handle[0]}) break;")
            yield

    @contextmanager
    def do_while(self, condition: Callable[[], Typed]) -> Iterator[None]:
        with self.block("for (;;)"):
            yield
            self.line(f"if (!{condition().handle[0]}) break;")

    def ret(self, result: Typed | None) -> None:
        self.line("return;")

    def _together(self, x: Typed) -> str:
        return f"({c_type(x.dtype, x.lanes)})({', '.join(x.handle)})"

    def _apart(self, name: str, lanes: int) -> Lanes:
        return (name,) if lanes == 1 else tuple(f"{name}.s{lane:x}" for lane in range(lanes))
