"""From a written function to object code, for this machine or another.

llvmlite lets one thread at a time into LLVM, but LLVM itself only asks that each thread has its own
context and target machine. Generating code is most of a first load, so that step leaves the lock.
"""

import _thread
import ctypes
import threading
import time
from collections.abc import Iterable, Sequence
from contextlib import suppress
from functools import cache
from queue import SimpleQueue
from typing import Any

import llvmlite.binding as llvm

from nnweave.platform import register_at_fork
from nnweave_cpu.isa import Target
from nnweave_cpu.llvm.function import LlvmFunction

_GENERATORS = 4
"""More threads would only wait for the one that writes the functions."""

_llvm_lock = llvm.ffi.lib._lock._lock
_generating: set[int] = set()
"""The threads that are in LLVM without its lock."""
_this_thread = threading.local()


def compile_object(target: Target, function: LlvmFunction) -> bytes:
    """A relocatable object with `function` and the rest of its module."""
    return _generate(target, _parsed(target, str(function.module)), as_object=True)


def compile_objects(target: Target, functions: Iterable[LlvmFunction]) -> list[bytes]:
    """The object of each. Other threads compile while this one writes the next function.

    That also keeps Ctrl-C out of llvmlite, where it could leave a lock held or crash the process.
    """
    jobs: SimpleQueue[tuple[int, str] | None] = SimpleQueue()
    finished: SimpleQueue[None] = SimpleQueue()
    objects: dict[int, bytes] = {}
    failures: list[BaseException] = []

    def generate() -> None:
        try:
            while (job := jobs.get()) and not failures:
                index, text = job
                objects[index] = _generate(target, _parsed(target, text), as_object=True)
        except Exception as error:
            failures.append(error)
        finally:
            jobs.put(None)  # for the next thread
            finished.put(None)

    threads = count = 0
    try:
        for count, function in enumerate(functions, 1):
            jobs.put((count - 1, str(function.module)))
            if count <= _GENERATORS:
                # Ctrl-C can break `Thread.start`, and a pool refuses work once `main` has ended.
                with suppress(RuntimeError):  # the system has no more threads
                    _thread.start_new_thread(generate, ())
                    threads += 1
        jobs.put(None)
        for _ in range(threads):
            finished.get()
    except BaseException as error:
        failures.append(error)
        jobs.put(None)
        _wait_for_llvm()  # which must not be at work when the process exits
        _llvm_lock.release()
        raise
    generate()  # what no thread could be started for
    if failures:
        raise failures[0]
    return [objects[index] for index in range(count)]


def compile_linked(
    target: Target, entries: Sequence[LlvmFunction], callees: Iterable[LlvmFunction]
) -> bytes:
    """One object with all these functions, of which only the entries can be seen from outside."""
    context, names = llvm.create_context(), {entry.name for entry in entries}
    module, *others = (_parsed(target, str(k.module), context) for k in (*entries, *callees))
    for other in others:
        module.link_in(other)
    for function in module.functions:
        if not function.is_declaration and function.name not in names:
            function.linkage = "internal"
    return _generate(target, module, as_object=True)


def assembly(target: Target, function: LlvmFunction) -> str:
    return _generate(target, _parsed(target, str(function.module)), as_object=False).decode()


def link(objects: Iterable[bytes], symbols: Sequence[str]) -> tuple[Any, dict[str, int]]:
    """Load objects of any kind: what keeps their code in memory, and each symbol's address."""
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
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()


def _machine(target: Target) -> Any:
    machines = vars(_this_thread)
    key = repr((target.triple, target.cpu, target.features))
    if key not in machines:
        _initialize_llvm()
        machines[key] = llvm.Target.from_triple(target.triple).create_target_machine(
            cpu=target.cpu,
            features=",".join(f"+{name}" for name in sorted(target.features)),
            reloc="static" if target.architecture == "wasm32" else "pic",
            codemodel="small",
        )
    return machines[key]


def _parsed(target: Target, text: str, context: Any = None) -> Any:
    """Kernels are written as they should run, so no optimising pass follows."""
    module = llvm.parse_assembly(text, context or llvm.create_context())
    module._owned = True  # by its context, so that they may be collected in any order
    module.data_layout = str(_machine(target).target_data)
    module.verify()
    return module


def _generate(target: Target, module: Any, as_object: bool) -> bytes:
    lib, machine = llvm.ffi.lib, _machine(target)
    with llvm.ffi.OutputString() as error:
        try:
            with _llvm_lock:
                _generating.add(threading.get_ident())
            code = lib.LLVMPY_TargetMachineEmitToMemory._cfn(machine, module, as_object, error)
        finally:
            _generating.discard(threading.get_ident())
        assert code, str(error)
    contents = ctypes.string_at(lib.LLVMPY_GetBufferStart(code), lib.LLVMPY_GetBufferSize(code))
    lib.LLVMPY_DisposeMemoryBuffer(code)
    return contents


def _wait_for_llvm() -> None:
    """A child forked while another thread is in LLVM would find its locks held for ever."""
    _llvm_lock.acquire()
    while _generating:
        _llvm_lock.release()
        time.sleep(0.001)
        _llvm_lock.acquire()


register_at_fork(
    before=_wait_for_llvm, after_in_parent=_llvm_lock.release, after_in_child=_llvm_lock.release
)
