"""From IR text to object code, for this machine or another."""

import ctypes
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any

from nnweave_cpu.isa import Target
from nnweave_cpu.llvm.function import LlvmFunction
from nnweave_cpu.platform.forks import in_llvm
from nnweave_cpu.runtime import llvm_library

_LEVEL = 2
"""Level 1 compiles no faster, and level 0 keeps no value in a register."""

_idle_machines: defaultdict[tuple[str, str, str], list[tuple[int, bytes]]] = defaultdict(list)
"""Target machines that no thread is using, each with its data layout."""


def compile_object(target: Target, function: LlvmFunction) -> bytes:
    """A relocatable object with `function` and the rest of its module."""
    return generate(target, str(function.module))


def assembly(target: Target, function: LlvmFunction) -> str:
    return generate(target, str(function.module), as_object=False).decode()


def linked_module(entries: Sequence[LlvmFunction], callees: Iterable[LlvmFunction]) -> str:
    """One module with all these functions, of which only the entries can be seen from outside."""
    texts, names = [str(k.module) for k in (*entries, *callees)], {k.name for k in entries}
    with in_llvm():
        import llvmlite.binding as llvm

        context = llvm.create_context()
        module, *others = (llvm.parse_assembly(text, context) for text in texts)
        with context, module:
            for other in others:
                module.link_in(other)
            for function in module.functions:
                if not function.is_declaration and function.name not in names:
                    function.linkage = "internal"
            return str(module)


def with_unwind_tables(text: str) -> str:
    return text.replace("= { nounwind", "= { nounwind uwtable")


def generate(target: Target, text: str, as_object: bool = True) -> bytes:
    """Kernels are written as they should run, so no optimising pass comes first."""
    features = ",".join(f"+{name}" for name in sorted(target.features))
    if "vnni" in features:  # else LLVM splits some dot products into a multiply and an addition
        features += ",+fast-dpwssd"
    idle, error = _idle_machines[target.triple, target.cpu, features], ctypes.c_char_p()
    with in_llvm():
        try:
            machine, layout = idle.pop()
        except IndexError:
            machine, layout = _new_machine(target, features)
        context = llvm_library.create_context()
        try:
            source = b'target datalayout = "%s"\n%s' % (layout, text.encode())
            module = llvm_library.parse(context, source, error)
            is_broken = not module or llvm_library.is_broken(module, error)
            assert not is_broken, error.value
            llvm_library.dispose_text(error)
            code = llvm_library.emit(machine, module, as_object, error)
            assert code, error.value
            start, size = llvm_library.buffer_start(code), llvm_library.buffer_size(code)
            contents = ctypes.string_at(start, size)
            llvm_library.dispose_buffer(code)
        finally:
            llvm_library.dispose_context(context)  # and the module with it
    idle.append((machine, layout))
    return contents


def link(objects: Iterable[bytes], symbols: Sequence[str]) -> tuple[Any, dict[str, int]]:
    """Load objects of any kind: what keeps their code in memory, and each symbol's address."""
    with in_llvm():
        import llvmlite.binding as llvm

        builder = llvm.JITLibraryBuilder().add_current_process()
        for code in objects:
            builder.add_object_img(code)
        for symbol in symbols:
            builder.export_symbol(symbol)
        # Only JITLink keeps code and its constants within the small code model's reach. A linker
        # never forgets a library, so each has its own.
        linked = builder.link(llvm.create_lljit_compiler(use_jit_link=True), "kernels")
    return linked, {symbol: linked[symbol] for symbol in symbols}


def _new_machine(target: Target, features: str) -> tuple[int, bytes]:
    triple, text = target.triple.encode(), ctypes.c_char_p()
    kind = llvm_library.find_target(triple, text)
    assert kind, text.value
    processor = target.cpu.encode(), features.encode()
    is_placed = target.architecture == "wasm32" or target.is_microcontroller
    relocation = b"static" if is_placed else b"pic"
    machine = llvm_library.create_machine(
        kind, triple, *processor, _LEVEL, relocation, b"small", False, False, b""
    )
    layout = llvm_library.create_layout(machine)
    llvm_library.describe_layout(layout, text)
    description = text.value or b""
    llvm_library.dispose_text(text)
    llvm_library.dispose_layout(layout)
    return machine, description
