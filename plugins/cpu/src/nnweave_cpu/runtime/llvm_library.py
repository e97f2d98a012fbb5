"""The functions of llvmlite's shared library that turn IR text into object code.

`llvmlite.binding` lets one thread at a time into LLVM, and its import is a twentieth of a first
load. LLVM itself only asks that each thread has its own context and target machine.
"""

import ctypes
from ctypes import POINTER, c_bool, c_char_p, c_int, c_size_t, c_void_p
from pathlib import Path
from typing import Any

import llvmlite
from llvmlite.utils import get_library_name

from nnweave_cpu.platform.forks import in_llvm

_TEXT, _HANDLE, _MESSAGE = c_char_p, c_void_p, POINTER(c_char_p)


def _function(name: str, result: Any, *parameters: Any, is_long: bool = False) -> Any:
    """Only a long call lets go of the GIL: getting it back from a busy thread takes 5 ms."""
    prototype = ctypes.CFUNCTYPE if is_long else ctypes.PYFUNCTYPE
    return prototype(result, *parameters)((f"LLVMPY_{name}", _library))


with in_llvm():
    _library = ctypes.CDLL(str(Path(llvmlite.__file__).parent / "binding" / get_library_name()))
    for _part in ("TargetInfos", "Targets", "TargetMCs", "AsmPrinters"):
        _function(f"InitializeAll{_part}", None)()

find_target = _function("GetTargetFromTriple", _HANDLE, _TEXT, _MESSAGE)
create_machine = _function(
    "CreateTargetMachine", _HANDLE, _HANDLE, *[_TEXT] * 3, c_int, _TEXT, _TEXT, c_int, c_int, _TEXT
)
"""Target, triple, cpu, features, level, relocation model, code model, two flags and the ABI."""
create_layout = _function("CreateTargetMachineData", _HANDLE, _HANDLE)
describe_layout = _function("CopyStringRepOfTargetData", None, _HANDLE, _MESSAGE)
dispose_layout = _function("DisposeTargetData", None, _HANDLE)
create_context = _function("ContextCreate", _HANDLE)
dispose_context = _function("ContextDispose", None, _HANDLE)
parse = _function("ParseAssembly", _HANDLE, _HANDLE, _TEXT, _MESSAGE, is_long=True)
is_broken = _function("VerifyModule", c_bool, _HANDLE, _MESSAGE)
emit = _function(
    "TargetMachineEmitToMemory", _HANDLE, _HANDLE, _HANDLE, c_int, _MESSAGE, is_long=True
)
buffer_start = _function("GetBufferStart", c_void_p, _HANDLE)
buffer_size = _function("GetBufferSize", c_size_t, _HANDLE)
dispose_buffer = _function("DisposeMemoryBuffer", None, _HANDLE)
dispose_text = _function("DisposeString", None, _TEXT)
