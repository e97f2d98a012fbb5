"""Whether a short run is faster shared or alone, found by trying both, in generated code.

No estimate can tell: the cost of moving activations between two cores changes fourfold with where
the system puts the threads, and over time. So now and then a few runs take the other way.
Concurrent runs may garble these notes, which costs only speed until the next trial.
"""

from collections.abc import Iterator
from contextlib import contextmanager

from nnweave.compiler.dsl import Pointer, Register
from nnweave.ir import int64
from nnweave_cpu.llvm.function import function_of
from nnweave_cpu.llvm.system import load_acquire, store_release
from nnweave_cpu.platform.system_calls import nanoseconds
from nnweave_cpu.runtime.layouts import Header

_PERIOD = 64
"""One stretch of runs in this many is a trial."""


@contextmanager
def chosen_threads(table: Pointer) -> Iterator[Register]:
    """Around a run: how many threads it should use."""
    k, stretch = function_of(table), table[Header.TRIAL_RUNS]
    is_alone, start = k.variable(0), k.variable(0)
    with k.when(stretch > 0):
        count = load_acquire(table + Header.RUNS)
        store_release(table + Header.RUNS, k.select(count + 1 < stretch * _PERIOD, count + 1, 0))
        with k.when(count.equals(stretch * 2)):
            shared = load_acquire(table + Header.SHARED_NS)
            alone = load_acquire(table + Header.ALONE_NS)
            store_release(table + Header.PREFERS_ALONE, (alone < shared).astype(int64))
        is_trial = (count >= stretch) & (count < stretch * 2)
        is_alone.value = load_acquire(table + Header.PREFERS_ALONE) ^ is_trial.astype(int64)
        start.value = nanoseconds(k)
    yield k.select(is_alone.value.equals(1), 1, table[Header.THREADS])
    with k.when(stretch > 0):
        note = table + Header.SHARED_NS + is_alone.value  # or `ALONE_NS`, which follows it
        took, known = nanoseconds(k) - start.value, load_acquire(note)
        # It falls at once and rises slowly, so that one interrupted run decides nothing.
        risen = k.select(known.equals(0), took, known + (known >> 3))
        store_release(note, k.minimum(took, risen))
