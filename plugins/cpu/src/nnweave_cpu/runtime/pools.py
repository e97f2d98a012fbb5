"""Objects that wait between runs, in generated code.

A pool is `IDLE_PLACES` words, each null or a reference to an object that no run is using.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from nnweave.compiler.dsl import Pointer, Register
from nnweave.ir import int64
from nnweave_cpu.llvm.function import function_of
from nnweave_cpu.llvm.system import compare_and_swap, load_acquire
from nnweave_cpu.runtime.cpython import release
from nnweave_cpu.runtime.layouts import IDLE_PLACES


def take(pool: Register, suits: Callable[[Register], Register]) -> Register:
    """A reference that no other run has, or null. Objects that do not suit are dropped."""
    k = function_of(pool)
    taken = k.variable(0)
    with _places(pool, lambda: taken.value.equals(0)) as place:
        idle = load_acquire(place)
        with k.when(~idle.equals(0)), k.when(compare_and_swap(place, idle, 0)):
            taken.value = k.select(suits(idle), idle, 0)
            with k.when(taken.value.equals(0)):
                release(idle)
    return taken.value


def put_back(pool: Register, instance: Register) -> None:
    """Give the pool a reference, which may be null."""
    k = function_of(pool)
    held = k.variable(instance)
    with (
        _places(pool, lambda: ~held.value.equals(0)) as place,
        k.when(compare_and_swap(place, 0, instance)),
    ):
        held.value = k.constant(0)
    with k.when(~held.value.equals(0)):
        release(instance)


@contextmanager
def _places(pool: Register, goes_on: Callable[[], Register]) -> Iterator[Pointer]:
    k = function_of(pool)
    places, index = k.pointer(pool, int64), k.variable(0)
    with k.loop_while(lambda: goes_on() & (index.value < IDLE_PLACES)):
        yield places + index.value
        index.value += 1
