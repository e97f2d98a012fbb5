"""From IR text to object code, for this machine or another.

llvmlite lets one thread at a time into LLVM, but LLVM itself only asks that each thread has its own
context and target machine. Generating code is much of a first load, so it goes round that lock.
"""

import ctypes
from collections import defaultdict
from collections.abc import Iterable, Sequence
from functools import cache
from typing import Any

from nnweave_cpu.isa import Target
from nnweave_cpu.llvm.function import LlvmFunction
from nnweave_cpu.platform.forks import in_llvm

with in_llvm():
    import llvmlite.binding as llvm

_LONG_CALLS = ("ParseAssembly", "TargetMachineEmitToMemory")
"""Only these let go of the GIL: getting it back from a busy thread takes 5 ms."""

_idle_machines: defaultdict[tuple[str, str, str], list[tuple[Any, str]]] = defaultdict(list)
"""Target machines that no thread is using, each with its data layout."""


def compile_object(target: Target, function: LlvmFunction) -> bytes:
    """A relocatable object with `function` and the rest of its module."""
    return generate(target, str(function.module))


def assembly(target: Target, function: LlvmFunction) -> str:
    return generate(target, str(function.module), as_object=False).decode()


def compile_linked(
    target: Target, entries: Sequence[LlvmFunction], callees: Iterable[LlvmFunction]
) -> bytes:
    """One object with all these functions, of which only the entries can be seen from outside."""
    texts, names = [str(k.module) for k in (*entries, *callees)], {k.name for k in entries}
    with in_llvm(), llvm.create_context() as context:
        module, *others = (llvm.parse_assembly(text, context) for text in texts)
        with module:
            for other in others:
                module.link_in(other)
            for function in module.functions:
                if not function.is_declaration and function.name not in names:
                    function.linkage = "internal"
            whole = str(module)
    return generate(target, whole)


def generate(target: Target, text: str, as_object: bool = True) -> bytes:
    """Kernels are written as they should run, so no optimising pass comes first."""
    features = ",".join(f"+{name}" for name in sorted(target.features))
    idle, error = _idle_machines[target.triple, target.cpu, features], ctypes.c_char_p()
    with in_llvm():
        try:
            machine, layout = idle.pop()
        except IndexError:
            machine, layout = _new_machine(target, features)
        context = _call("ContextCreate")
        try:
            source = f'target datalayout = "{layout}"\n{text}'.encode()
            module = _call("ParseAssembly", context, source, error)
            assert module and not _call("VerifyModule", module, error), error.value
            _call("DisposeString", error)
            code = _call("TargetMachineEmitToMemory", machine, module, as_object, error)
            assert code, error.value
            contents = ctypes.string_at(_call("GetBufferStart", code), _call("GetBufferSize", code))
            _call("DisposeMemoryBuffer", code)
        finally:
            _call("ContextDispose", context)  # and the module with it
    idle.append((machine, layout))
    return contents


def link(objects: Iterable[bytes], symbols: Sequence[str]) -> tuple[Any, dict[str, int]]:
    """Load objects of any kind: what keeps their code in memory, and each symbol's address."""
    with in_llvm():
        _initialize_llvm()
        builder = llvm.JITLibraryBuilder().add_current_process()
        for code in objects:
            builder.add_object_img(code)
        for symbol in symbols:
            builder.export_symbol(symbol)
        # Only JITLink keeps code and its constants within the small code model's reach. A linker
        # never forgets a library, so each has its own.
        linked = builder.link(llvm.create_lljit_compiler(use_jit_link=True), "kernels")
    return linked, {symbol: linked[symbol] for symbol in symbols}


@cache
def _initialize_llvm() -> None:
    with llvm.ffi.lib._lock:
        llvm.initialize_all_targets()
        llvm.initialize_all_asmprinters()


def _new_machine(target: Target, features: str) -> tuple[Any, str]:
    _initialize_llvm()
    machine = llvm.Target.from_triple(target.triple).create_target_machine(
        cpu=target.cpu,
        features=features,
        reloc="static" if target.architecture == "wasm32" else "pic",
        codemodel="small",
    )
    return machine, str(machine.target_data)


def _call(name: str, *arguments: Any) -> Any:
    return _without_lock(name)(*arguments)


@cache
def _without_lock(name: str) -> Any:
    library, symbol = llvm.ffi.lib, f"LLVMPY_{name}"
    declared = getattr(library, symbol)
    prototype = ctypes.CFUNCTYPE if name in _LONG_CALLS else ctypes.PYFUNCTYPE
    return prototype(declared.restype, *declared.argtypes or ())((symbol, library._lib))
