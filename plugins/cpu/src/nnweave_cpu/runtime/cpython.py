"""CPython's and NumPy's objects as generated code sees them: int64 addresses."""

from collections.abc import Iterator
from contextlib import contextmanager

from nnweave.compiler.dsl import Pointer, Register
from nnweave.ir import int32, int64
from nnweave_cpu.llvm.function import LlvmFunction, function_of
from nnweave_cpu.llvm.system import call
from nnweave_cpu.runtime.object_layout import DENSE_AND_ALIGNED, HEADER_WORDS, Field

_BUFFER_WORDS = 10  # Py_buffer, which starts with the address, the owner and the length


def type_of(instance: Register) -> Register:
    return _body(instance)[Field.TYPE]


def retain(instance: Register) -> None:
    call(function_of(instance), "Py_IncRef", instance)


def release(instance: Register) -> None:
    """Give up a reference, which may be null."""
    call(function_of(instance), "Py_DecRef", instance)


def first_address(items: Register) -> Pointer:
    """What the int at the start of a tuple points to."""
    k = function_of(items)
    return k.pointer(call(k, "PyLong_AsVoidPtr", call(k, "PyTuple_GetItem", items, 0)), int64)


def buffer_of(k: LlvmFunction, instance: Register, writable: Register) -> tuple[Register, Register]:
    """The address and length of an object's dense bytes. Returns null from `k` if it has none."""
    view = k.stack_array(int64, _BUFFER_WORDS)
    status = call(k, "PyObject_GetBuffer", instance, view, writable.astype(int32), result=int32)
    with k.when(status < 0):
        k.ret(k.constant(0))
    start, length = view[0], view[2]
    call(k, "PyBuffer_Release", view)
    return start, length


def call_object(function: Register, *arguments: Register) -> Register:
    """A new reference to the result, or null with an exception set."""
    k = function_of(function)
    vector = k.stack_array(int64, len(arguments) + 1)
    for place, argument in enumerate(arguments):
        vector[place] = argument
    return call(k, "PyObject_Vectorcall", function, vector, len(arguments), 0)


def words_of(table: Register) -> Pointer:
    """The contents of a bytearray."""
    k = function_of(table)
    return k.pointer(call(k, "PyByteArray_AsString", table), int64)


def raises(function: Register) -> Register:
    """Call it, whether or not this thread holds the GIL. An exception stays set."""
    state = call(function_of(function), "PyGILState_Ensure", result=int32)
    result = call_object(function)
    release(result)
    call(function_of(function), "PyGILState_Release", state)
    return result.equals(0)


@contextmanager
def exception_set_aside(k: LlvmFunction) -> Iterator[None]:
    """Python objects must not be called while an exception is set."""
    parts = k.stack_array(int64, 3)
    call(k, "PyErr_Fetch", parts, parts + 1, parts + 2)
    yield
    call(k, "PyErr_Restore", parts[0], parts[1], parts[2])


class NdArray:
    """The fields of an ndarray."""

    def __init__(self, instance: Register) -> None:
        body = _body(instance)
        self.data = body[Field.DATA]
        self.rank = (body + Field.RANK).view(int32)[0].astype(int64)
        self.shape = function_of(instance).pointer(body[Field.SHAPE], int64)
        self.dtype = body[Field.DTYPE]
        flags = (body + Field.FLAGS).view(int32)[0]
        self.is_dense = (flags & DENSE_AND_ALIGNED).equals(DENSE_AND_ALIGNED)


def _body(instance: Register) -> Pointer:
    return function_of(instance).pointer(instance, int64) + HEADER_WORDS
