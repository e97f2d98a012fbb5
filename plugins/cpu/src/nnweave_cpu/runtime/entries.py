"""Two generated CPython builtins, which serve every model: `execute` and `run`.

Each is bound to a tuple: the address of its `Closure`, then the closure and all that it points to.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from nnweave.compiler import ARENA, FIRST_TENSOR
from nnweave.compiler.dsl import Index, Pointer, Register
from nnweave.ir import int32, int64, uint8
from nnweave_cpu.isa import Target
from nnweave_cpu.llvm.function import LlvmFunction
from nnweave_cpu.llvm.system import (
    address,
    call,
    compare_and_swap,
    helper,
    load_acquire,
    stack_words,
)
from nnweave_cpu.runtime import cpython
from nnweave_cpu.runtime.cpython import NdArray, call_object, release, retain
from nnweave_cpu.runtime.layouts import (
    EXECUTE,
    IDLE_ARENAS,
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
    _write_fits(execute)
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
        return self.closure + len(Closure) + index * len(Tensor)

    def walk(self, times: Index) -> Register:
        k, table = self.k, self.k.pointer(self.closure[Closure.TABLE], int64)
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
    """`execute(*inputs, *outputs, scratch[, times])` on buffers gives what `walk` does, or
    `MISFIT` if a size is wrong.
    """
    k, closure = entry.k, entry.closure
    tensors = closure[Closure.TENSORS]

    def refuse_if(condition: Register) -> None:
        with k.when(condition):
            k.ret(call(k, "PyLong_FromLong", MISFIT))

    refuse_if(entry.count <= tensors)
    with k.loop(tensors) as index:
        start, length = cpython.buffer_of(
            k, entry.arguments[index], closure[Closure.INPUTS] <= index
        )
        refuse_if(~length.equals(entry.tensor(index)[Tensor.BYTES]))
        entry.addresses[index] = start
    needs_scratch, is_timed = closure[Closure.SCRATCH_BYTES] > 0, entry.count > tensors + 1
    entry.bases[ARENA] = 0
    times = k.variable(0)
    with k.when(needs_scratch):
        entry.bases[ARENA], length = cpython.buffer_of(k, entry.arguments[tensors], needs_scratch)
        refuse_if(length < closure[Closure.SCRATCH_BYTES])
    with k.when(is_timed):
        times.value, _ = cpython.buffer_of(k, entry.arguments[tensors + 1], is_timed)
    outcome = entry.walk(times.value)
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
        entry.fall_back_if(call(k, "fits", closure, entry.tensor(index), argument).equals(0))
        entry.addresses[index] = NdArray(argument).data

    results = _new_outputs(entry, inputs, tensors - states)
    arena = _take_arena(entry)
    entry.check(arena.equals(0), results)
    entry.bases[ARENA] = NdArray(arena).data
    with k.when(states > 0):
        acquired = call_object(closure[Closure.ACQUIRE])
        entry.check(acquired.equals(0), results, arena)
        release(acquired)
    with k.loop(states) as state:
        old, new = given + state, tensors - states + state
        entry.addresses[old] = entry.tensor(old)[Tensor.DATA]
        entry.addresses[new] = entry.bases[ARENA] + entry.tensor(new)[Tensor.DATA]
    outcome = entry.walk(0)
    with k.when(outcome.equals(SUCCESS)), k.loop(states) as state:
        old, new = given + state, tensors - states + state
        size = entry.tensor(old)[Tensor.BYTES]
        call(k, "memcpy", entry.addresses[old], entry.addresses[new], size)
    _put_back(entry, arena)
    with k.when(states > 0), cpython.exception_set_aside(k):
        release(call_object(closure[Closure.RELEASE]))
    entry.check(outcome.equals(INTERRUPTED), results)
    entry.fall_back_if(~outcome.equals(SUCCESS), results)  # which fails too, and says why
    k.ret(results)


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
                found.value += _is_array(entry.closure, value).astype(int64)
        results = k.variable(0)
        with k.when(found.value.equals(given)):
            results.value = call(k, RUN, entry.bound, address(values), given, 0)
        with k.loop(given) as index:
            release(values[index])
        entry.fall_back_if(found.value < given)
        k.ret(results.value)


def _is_array(closure: Pointer, instance: Register) -> Register:
    return cpython.type_of(instance).equals(closure[Closure.ARRAY_TYPE])


def _write_fits(module: LlvmFunction) -> None:
    """`fits(closure, tensor, argument)`: 1 if the argument is exactly the planned array."""
    k = helper(module, "fits", 3)
    closure, tensor = (k.pointer(argument, int64) for argument in k.arguments[:2])

    def require(condition: Register) -> None:
        with k.when(~condition):
            k.ret(k.constant(0))

    require(_is_array(closure, k.arguments[2]))
    array = NdArray(k.arguments[2])
    require(array.is_dense & array.rank.equals(tensor[Tensor.RANK]))
    with k.loop(array.rank) as axis:
        require(array.shape[axis].equals(k.pointer(tensor[Tensor.SHAPE], int64)[axis]))
    with k.when(~array.dtype.equals(tensor[Tensor.DTYPE])):
        require(
            call(k, closure[Closure.SAME_DTYPE], array.dtype, tensor[Tensor.DTYPE], result=uint8)
            > 0
        )
    with k.when(~tensor[Tensor.DATA].equals(0)):
        compared = array.data, tensor[Tensor.DATA], tensor[Tensor.BYTES]
        require(call(k, "memcmp", *compared, result=int32).equals(0))
    k.ret(k.constant(1))


def _new_outputs(entry: _Entry, start: Register, stop: Register) -> Register:
    """A dict of fresh arrays, whose addresses go into the bases."""
    k, closure = entry.k, entry.closure
    results = call(k, "PyDict_New")
    entry.check(results.equals(0))
    with k.loop(stop, start=start) as index:
        tensor = entry.tensor(index)
        retain(tensor[Tensor.DTYPE])  # NumPy steals a reference
        layout = tensor[Tensor.DTYPE], tensor[Tensor.RANK], tensor[Tensor.SHAPE]
        array = call(
            k, closure[Closure.NEW_ARRAY], closure[Closure.ARRAY_TYPE], *layout, 0, 0, 0, 0
        )
        entry.check(array.equals(0), results)
        entry.addresses[index] = NdArray(array).data
        status = call(k, "PyDict_SetItem", results, tensor[Tensor.NAME], array, result=int32)
        release(array)
        entry.check(status < 0, results)
    return results


def _take_arena(entry: _Entry) -> Register:
    """A reference to an arena that no other run has. Those that are too small are dropped."""
    k, closure = entry.k, entry.closure
    taken = k.variable(0)
    with _idle_places(entry, lambda: taken.value.equals(0)) as place:
        arena = load_acquire(place)
        with k.when(~arena.equals(0)), k.when(compare_and_swap(place, arena, 0)):
            is_large = NdArray(arena).shape[0] >= closure[Closure.SCRATCH_BYTES]
            taken.value = k.select(is_large, arena, 0)
            with k.when(~is_large):
                release(arena)
    with k.when(taken.value.equals(0)):
        taken.value = call_object(closure[Closure.NEW_ARENA])
    return taken.value


def _put_back(entry: _Entry, arena: Register) -> None:
    k, held = entry.k, entry.k.variable(arena)
    with (
        _idle_places(entry, lambda: ~held.value.equals(0)) as place,
        k.when(compare_and_swap(place, 0, arena)),
    ):
        held.value = k.constant(0)
    with k.when(~held.value.equals(0)):
        release(arena)


@contextmanager
def _idle_places(entry: _Entry, goes_on: Callable[[], Register]) -> Iterator[Pointer]:
    k = entry.k
    places, index = k.pointer(entry.closure[Closure.ARENAS], int64), k.variable(0)
    with k.loop_while(lambda: goes_on() & (index.value < IDLE_ARENAS)):
        yield places + index.value
        index.value += 1
