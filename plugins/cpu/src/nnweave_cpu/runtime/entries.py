"""Two generated CPython builtins, which serve every model: `execute` and `run`.

Each is bound to a tuple: the address of its `Closure`, then all that it points to.
"""

from nnweave.compiler import ARENA, FIRST_TENSOR
from nnweave.compiler.dsl import Index, Pointer, Register
from nnweave.ir import int32, int64
from nnweave_cpu.isa import Target
from nnweave_cpu.llvm.function import LlvmFunction
from nnweave_cpu.llvm.system import address, call, stack_words
from nnweave_cpu.runtime import cpython, pools
from nnweave_cpu.runtime.admission import (
    is_array,
    is_like,
    read_symbols,
    tensor_of,
    write_admission,
)
from nnweave_cpu.runtime.cpython import NdArray, call_object, release, retain, words_of
from nnweave_cpu.runtime.layouts import (
    EXECUTE,
    INTERRUPTED,
    MISFIT,
    RUN,
    SUCCESS,
    Closure,
    Header,
    Tensor,
)
from nnweave_cpu.runtime.walker import write_walk

_CYCLES_WORTH_THE_GIL = 10_000
"""A shorter run keeps the GIL: winning it back from another thread takes longer."""


def write_entries(target: Target) -> LlvmFunction:
    execute = LlvmFunction(EXECUTE, [int64] * 4, int64, target)
    write_walk(execute)
    write_admission(execute)
    _write_execute(_Entry(execute))
    _write_run(_Entry(LlvmFunction(RUN, [int64] * 4, int64, target, execute.module)))
    return execute


class _Entry:
    """A `METH_FASTCALL | METH_KEYWORDS` function being written."""

    def __init__(self, k: LlvmFunction) -> None:
        self.k = k
        self.bound, vector, self.count, self.keywords = k.arguments
        self.arguments = k.pointer(vector, int64)
        self.closure = cpython.first_address(self.bound)
        self.bases = stack_words(k, self.closure[Closure.TENSORS] + FIRST_TENSOR)
        self.addresses = self.bases + FIRST_TENSOR

    def tensor(self, index: Index) -> Pointer:
        return tensor_of(self.closure, index)

    def walk(self, table: Pointer, times: Index) -> Register:
        k = self.k
        is_long, thread = table[Header.CYCLES] > _CYCLES_WORTH_THE_GIL, k.variable(0)
        with k.when(is_long):
            thread.value = call(k, "PyEval_SaveThread")
        thread_pool, checkpoint = (
            self.closure[Closure.THREAD_POOL],
            self.closure[Closure.CHECKPOINT],
        )
        outcome = call(k, "walk", table, self.bases, thread_pool, times, checkpoint)
        with k.when(is_long):
            call(k, "PyEval_RestoreThread", thread.value)
        return outcome

    def check(self, failed: Register, *owned: Register) -> None:
        """Pass on the exception of a call that `failed`, giving up the `owned` references."""
        with self.k.when(failed):
            for instance in owned:
                release(instance)
            self.k.ret(self.k.constant(0))

    def fall_back_if(self, condition: Register, *owned: Register) -> None:
        with self.k.when(condition):
            for instance in owned:
                release(instance)
            passed = self.arguments, self.count, self.keywords
            self.k.ret(call(self.k, "PyObject_Vectorcall", self.closure[Closure.FALLBACK], *passed))


def _write_execute(entry: _Entry) -> None:
    """`execute(table, *inputs, *outputs, scratch[, times])` on buffers gives what `walk` does, or
    `MISFIT` if a size is wrong.
    """
    k, closure = entry.k, entry.closure
    tensors = closure[Closure.TENSORS]

    def refuse_if(condition: Register) -> None:
        with k.when(condition):
            k.ret(call(k, "PyLong_FromLong", MISFIT))

    refuse_if(entry.count <= tensors + 1)
    table, buffers = words_of(entry.arguments[0]), entry.arguments + 1
    with k.loop(tensors) as index:
        start, length = cpython.buffer_of(k, buffers[index], closure[Closure.INPUTS] <= index)
        refuse_if(~length.equals(table[entry.tensor(index)[Tensor.PLACE]]))
        entry.addresses[index] = start
    writable, times = k.constant(1), k.variable(0)
    entry.bases[ARENA], length = cpython.buffer_of(k, buffers[tensors], writable)
    refuse_if(length < table[Header.SCRATCH_BYTES])
    with k.when(entry.count > tensors + 2):
        times.value, _ = cpython.buffer_of(k, buffers[tensors + 1], writable)
    outcome = entry.walk(table, times.value)
    entry.check(outcome.equals(INTERRUPTED))
    k.ret(call(k, "PyLong_FromLong", outcome))


def _write_run(entry: _Entry) -> None:
    """`Session.run`, for arguments that have the planned types; others go to its fallback."""
    k, closure = entry.k, entry.closure
    inputs, tensors, states = (
        closure[Closure.INPUTS],
        closure[Closure.TENSORS],
        closure[Closure.STATES],
    )
    given = inputs - states
    entry.fall_back_if(~entry.keywords.equals(0))
    with k.when(entry.count.equals(1)):
        _run_by_name(entry, given)
    entry.fall_back_if(~entry.count.equals(given))
    with k.loop(given) as index:
        argument = entry.arguments[index]
        entry.fall_back_if(~is_like(closure, entry.tensor(index), argument))
        entry.addresses[index] = NdArray(argument).data
    table, held = _take_table(entry)
    note = k.pointer(closure[Closure.NOTE], int64)
    note[0] = closure[Closure.NUMBER]
    read_symbols(closure, entry.arguments, note + 1)

    results = _new_outputs(entry, table, held)
    arena = _take_arena(entry, table[Header.SCRATCH_BYTES] + closure[Closure.STATE_BYTES])
    entry.check(arena.equals(0), held, results)
    successors = NdArray(arena).data
    entry.bases[ARENA] = successors + closure[Closure.STATE_BYTES]
    with k.when(states > 0):
        acquired = call_object(closure[Closure.ACQUIRE])
        entry.check(acquired.equals(0), held, results, arena)
        release(acquired)
    with k.loop(states) as state:
        old, new = given + state, tensors - states + state
        entry.addresses[old] = entry.tensor(old)[Tensor.DATA]
        entry.addresses[new] = successors + entry.tensor(new)[Tensor.DATA]
    outcome = entry.walk(table, 0)
    with k.when(outcome.equals(SUCCESS)), k.loop(closure[Closure.COPIED]) as state:
        old, new = given + state, tensors - states + state
        size = table[entry.tensor(old)[Tensor.PLACE]]
        call(k, "memcpy", entry.addresses[old], entry.addresses[new], size)
    pools.put_back(closure[Closure.ARENAS], arena)
    pools.put_back(closure[Closure.TABLES], held)
    with k.when(states > 0), cpython.exception_set_aside(k):
        release(call_object(closure[Closure.RELEASE]))
    entry.check(outcome.equals(INTERRUPTED), results)
    entry.fall_back_if(~outcome.equals(SUCCESS), results)  # which fails too, and says why
    k.ret(results)


def _take_table(entry: _Entry) -> tuple[Pointer, Register]:
    """The table for the arguments' shapes, and a reference to it unless the closure has one."""
    k, closure = entry.k, entry.closure
    table, held = k.variable(closure[Closure.TABLE]), k.variable(0)

    def fits(words: Pointer | Register) -> Register:
        return call(k, "fits", closure, entry.arguments, words).equals(1)

    is_dynamic = table.value.equals(0)
    with k.when(~is_dynamic):
        entry.fall_back_if(~fits(table.value))
    with k.when(is_dynamic):
        held.value = pools.take(closure[Closure.TABLES], lambda idle: fits(words_of(idle)))
        with k.when(held.value.equals(0)):
            held.value = made = call(k, "new_table", closure, entry.arguments)
            entry.check(made.equals(0))
            entry.fall_back_if(call(k, "PyByteArray_Size", made).equals(0), made)
            entry.fall_back_if(~fits(words_of(made)), made)
        table.value = address(words_of(held.value))
    return k.pointer(table.value, int64), held.value


def _run_by_name(entry: _Entry, given: Register) -> None:
    """If the one argument is a dict, return the result of a call with its values in order."""
    k, named = entry.k, entry.arguments[0]
    with k.when(cpython.type_of(named).equals(entry.closure[Closure.DICT_TYPE])):
        entry.fall_back_if(~call(k, "PyDict_Size", named).equals(given))
        values, found = entry.addresses, k.variable(0)
        with k.loop(given) as index:
            # A reference of our own, as another thread may change the dict during the run.
            value = call(k, "PyObject_GetItem", named, entry.tensor(index)[Tensor.NAME])
            values[index] = value
            with k.when(value.equals(0)):
                call(k, "PyErr_Clear")
            with k.when(~value.equals(0)):
                found.value += is_array(entry.closure, value).astype(int64)
        results = k.variable(0)
        with k.when(found.value.equals(given)):
            results.value = call(k, RUN, entry.bound, address(values), given, 0)
        with k.loop(given) as index:
            release(values[index])
        entry.fall_back_if(found.value < given)
        k.ret(results.value)


def _new_outputs(entry: _Entry, table: Pointer, held: Register) -> Register:
    """A dict of fresh arrays, whose addresses go into the bases."""
    k, closure = entry.k, entry.closure
    results = call(k, "PyDict_Copy", closure[Closure.RESULTS])
    entry.check(results.equals(0), held)

    def add(name: Register, array: Register) -> None:
        entry.check(array.equals(0), held, results)
        status = call(k, "PyDict_SetItem", results, name, array, result=int32)
        release(array)
        entry.check(status < 0, held, results)

    constants, start = k.pointer(closure[Closure.CONSTANTS], int64), closure[Closure.INPUTS]
    with k.loop(closure[Closure.CONSTANT_COUNT]) as index:
        add(constants[2 * index], call_object(constants[2 * index + 1]))
    with k.loop(start + closure[Closure.COMPUTED], start=start) as index:
        tensor = entry.tensor(index)
        retain(tensor[Tensor.DTYPE])  # NumPy steals a reference
        layout = tensor[Tensor.DTYPE], tensor[Tensor.RANK], table + tensor[Tensor.PLACE] + 1
        array = call(
            k, closure[Closure.NEW_ARRAY], closure[Closure.ARRAY_TYPE], *layout, 0, 0, 0, 0
        )
        add(tensor[Tensor.NAME], array)
        entry.addresses[index] = NdArray(array).data
    return results


def _take_arena(entry: _Entry, size: Register) -> Register:
    """A reference to an arena that no other run has, or null with an exception set."""
    k, closure = entry.k, entry.closure
    arena = k.variable(pools.take(closure[Closure.ARENAS], lambda x: NdArray(x).shape[0] >= size))
    with k.when(arena.value.equals(0)):
        number = call(k, "PyLong_FromLongLong", size)
        with k.when(~number.equals(0)):
            arena.value = call_object(closure[Closure.NEW_ARENA], number)
            release(number)
    return arena.value
