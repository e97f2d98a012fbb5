"""LLVM IR as text: types, constants, the instructions of a function, and the module around them."""

import re
from collections.abc import Iterable
from functools import cache
from itertools import count
from typing import TypeAlias

import numpy as np

from nnweave.ir import DType, ElementType

Value: TypeAlias = tuple[str, str]
"""A type, and the name or constant that follows it in an operand."""

POINTER, VOID = "ptr", "void"
_ESCAPED = re.compile(rb"[^\w.]")
_FLOATS = {2: "half", 4: "float", 8: "double"}


@cache
def llvm_type(dtype: DType, lanes: int = 1) -> str:
    if lanes > 1:
        return f"<{lanes} x {llvm_type(dtype)}>"
    assert ElementType.of(dtype).kind in "biuf", f"{dtype} must be widened first"
    if dtype.kind == "f":
        return _FLOATS[dtype.itemsize]
    return "i1" if dtype.kind == "b" else f"i{8 * dtype.itemsize}"


def llvm_constant(number: int | float, dtype: DType, lanes: int = 1) -> Value:
    digits = _float_digits(float(number).hex(), dtype) if dtype.kind == "f" else str(int(number))
    if lanes == 1:
        return llvm_type(dtype), digits
    return llvm_type(dtype, lanes), f"splat ({llvm_type(dtype)} {digits})"


def operands(values: Iterable[Value]) -> str:
    return ", ".join(map(" ".join, values))


def quoted(text: str | bytes) -> str:
    """A string or a name, which may hold any byte."""
    data = text.encode() if isinstance(text, str) else text
    return '"' + _ESCAPED.sub(lambda byte: b"\\%02X" % ord(byte[0]), data).decode() + '"'


@cache
def _float_digits(exact: str, dtype: DType) -> str:
    """LLVM wants the bits of the double that equals the number once it is rounded to its type."""
    with np.errstate(over="ignore"):
        rounded = np.float64(float.fromhex(exact)).astype(dtype)
    return f"0x{int(np.float64(rounded).view(np.uint64)):016X}"


class Instructions:
    """The body of a function, written one basic block after another."""

    def __init__(self) -> None:
        self.lines: list[str] = []
        self.block: str | None = None
        """The label of the block that is being written, or None after its last instruction."""
        self._numbers = count()
        self._computed: dict[str, Value] = {}

    def name(self, prefix: str) -> str:
        """For a block or value that is mentioned before its place in the text."""
        return f"{prefix}{next(self._numbers)}"

    def compute(self, type_: str, instruction: str) -> Value:
        """An instruction that depends on its operands alone, so that a block needs it only once."""
        value = self._computed.get(instruction)
        if value is None:
            value = self._computed[instruction] = type_, f"%{next(self._numbers)}"
            self.lines.append(f"{value[1]} = {instruction}")
        return value

    def perform(self, type_: str, instruction: str) -> Value:
        """An instruction that touches memory or has another effect."""
        if type_ is VOID:
            self.lines.append(instruction)
            return VOID, ""
        name = f"%{next(self._numbers)}"
        self.lines.append(f"{name} = {instruction}")
        return type_, name

    def reserve(self) -> int:
        """The number of an empty line, to be filled in later."""
        self.lines.append("")
        return len(self.lines) - 1

    def start_block(self, label: str) -> None:
        self.lines.append(f"{label}:")
        self.block = label
        self._computed.clear()

    def end_block(self, terminator: str) -> None:
        self.lines.append(terminator)
        self.block = None


class Module:
    """Functions, and the data and declarations that they refer to."""

    def __init__(self, triple: str, attributes: str) -> None:
        self.definitions: dict[str, tuple[str, Instructions]] = {}
        """Each function's first line and its body, by name."""
        self.globals: list[str] = []
        """The lines of data and of declarations."""
        self._symbols: dict[str, str] = {}
        self._head = f'target triple = "{triple}"\nattributes #0 = {{ {attributes} }}'

    def declare(self, name: str, result: str, arguments: Iterable[Value]) -> str:
        """How to refer to a function that is called with these, in this module or outside it."""
        if name not in self._symbols:
            symbol = self._symbols[name] = f"@{quoted(name)}"
            if name not in self.definitions:
                self.globals.append(
                    f"declare {result} {symbol}({', '.join(t for t, _ in arguments)})"
                )
        return self._symbols[name]

    def __str__(self) -> str:
        lines = [self._head, *self.globals]
        for first_line, body in self.definitions.values():
            lines += f"{first_line} #0 {{", *body.lines, "}"
        return "\n".join(lines)
