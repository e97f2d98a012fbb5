"""CPython's and NumPy's objects as generated code sees them: int64 addresses."""

from collections.abc import Iterator
from contextlib import contextmanager

from nnweave.ir.types import int32, int64
from nnweave_cpu.dsl.function import Function
from nnweave_cpu.dsl.memory import Pointer
from nnweave_cpu.dsl.system import call
from nnweave_cpu.dsl.values import Value
from nnweave_cpu.runtime.object_layout import DENSE_AND_ALIGNED, HEADER_WORDS, Field

_BUFFER_WORDS = 10  # Py_buffer, which starts with the address, the owner and the length


def type_of(instance: Value) -> Value:
    return _body(instance)[Field.TYPE]


def retain(instance: Value) -> None:
    call(instance.k, "Py_IncRef", instance)


def release(instance: Value) -> None:
    """Give up a reference, which may be null."""
    call(instance.k, "Py_DecRef", instance)


def first_address(items: Value) -> Pointer:
    """What the int at the start of a tuple points to."""
    k = items.k
    return k.pointer(call(k, "PyLong_AsVoidPtr", call(k, "PyTuple_GetItem", items, 0)), int64)


def buffer_of(k: Function, instance: Value, writable: Value) -> tuple[Value, Value]:
    """The address and length of an object's dense bytes. Returns null from `k` if it has none."""
    view = k.stack_array(int64, _BUFFER_WORDS)
    status = call(k, "PyObject_GetBuffer", instance, view, writable.astype(int32), result=int32)
    with k.when(status < 0):
        k.ret(k.constant(0))
    start, length = view[0], view[2]
    call(k, "PyBuffer_Release", view)
    return start, length


def call_object(function: Value) -> Value:
    """A new reference to the result, or null with an exception set."""
    return call(function.k, "PyObject_CallNoArgs", function)


def raises(function: Value) -> Value:
    """Call it, whether or not this thread holds the GIL. An exception stays set."""
    state = call(function.k, "PyGILState_Ensure", result=int32)
    result = call_object(function)
    release(result)
    call(function.k, "PyGILState_Release", state)
    return result.equals(0)


@contextmanager
def exception_set_aside(k: Function) -> Iterator[None]:
    """Python objects must not be called while an exception is set."""
    parts = k.stack_array(int64, 3)
    call(k, "PyErr_Fetch", parts, parts + 1, parts + 2)
    yield
    call(k, "PyErr_Restore", parts[0], parts[1], parts[2])


class NdArray:
    """The fields of an ndarray."""

    def __init__(self, instance: Value) -> None:
        body = _body(instance)
        self.data = body[Field.DATA]
        self.rank = (body + Field.RANK).view(int32)[0].astype(int64)
        self.shape = instance.k.pointer(body[Field.SHAPE], int64)
        self.dtype = body[Field.DTYPE]
        flags = (body + Field.FLAGS).view(int32)[0]
        self.is_dense = (flags & DENSE_AND_ALIGNED).equals(DENSE_AND_ALIGNED)


def _body(instance: Value) -> Pointer:
    return instance.k.pointer(instance, int64) + HEADER_WORDS
