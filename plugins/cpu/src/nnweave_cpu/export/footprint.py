"""What an object for a microcontroller takes of flash and of the stack."""

import re
from collections.abc import Collection
from typing import NamedTuple

from nnweave_cpu.isa import Target
from nnweave_cpu.platform.forks import in_llvm
from nnweave_cpu.runtime.codegen import generate, with_unwind_tables

_LOADED = b".text", b".rodata", b".srodata", b".ARM.ex"
_FUNCTION = re.compile(r"^(\w+):$(.*?)^\.Lfunc_end", re.MULTILINE | re.DOTALL)
_CALL = re.compile(r"^\t(?:b|b\.w|bl|call|tail)\t(\w+)", re.MULTILINE)
HELPER_BYTES = 128
"""The stack allowed for a call into libgcc or libc. With GCC 12, none took more than 116."""


class Footprint(NamedTuple):
    flash_bytes: int
    """Without the C compiler's helpers, which a program shares."""
    stack_bytes: int


def measure(target: Target, code: bytes, module: str, entries: Collection[str]) -> Footprint:
    """For `code`, which was compiled from `module`. Entries call kernels, which call no other."""
    with in_llvm():
        import llvmlite.binding as llvm

        with llvm.ObjectFileRef.from_data(code) as file:
            flash = sum(s.size() for s in file.sections() if (s.name() or b"").startswith(_LOADED))
    # Only with tables for unwinding does LLVM say how large a frame is on RISC-V.
    text = generate(target, with_unwind_tables(module), as_object=False).decode()
    bodies = dict(_FUNCTION.findall(text))
    frames = {
        name: _frame(body) + HELPER_BYTES * any(f not in bodies for f in _CALL.findall(body))
        for name, body in bodies.items()
    }
    called = [size for name, size in frames.items() if name not in entries]
    return Footprint(flash, max(frames[name] for name in entries) + max(called, default=0))


def _frame(assembly: str) -> int:
    if ".fnstart" not in assembly:
        return max(map(int, re.findall(r"\.cfi_def_cfa_offset (\d+)", assembly)), default=0)
    saved = re.findall(r"\.(v?)save\t\{(.*)\}", assembly)
    size = sum((8 if is_double else 4) * len(names.split(",")) for is_double, names in saved)
    aligning = 16 if ".setfp" in assembly else 0
    return size + aligning + sum(map(int, re.findall(r"\.pad\t#(\d+)", assembly)))
