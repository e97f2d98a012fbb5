"""The generated loop that runs a table."""

from nnweave.compiler import ARENA, CONSTANTS, FIRST_COUNTER, FIRST_TENSOR, TABLES
from nnweave.compiler.dsl import Pointer, Register
from nnweave.ir import bool_, int64
from nnweave_cpu.llvm.function import LlvmFunction, function_of
from nnweave_cpu.llvm.system import address, helper, load_acquire
from nnweave_cpu.platform.system_calls import nanoseconds
from nnweave_cpu.runtime import cpython
from nnweave_cpu.runtime.layouts import (
    CHECKPOINT_CYCLES,
    INTERRUPTED,
    SUCCESS,
    WORKER_WORDS,
    Header,
    LoopEnd,
    Row,
)
from nnweave_cpu.runtime.sharing import (
    RUN_WORDS,
    Run,
    count_items,
    count_shares,
    member,
    run_items,
    run_shared,
    write_team,
)
from nnweave_cpu.runtime.trials import chosen_threads
from nnweave_cpu.runtime.workers import acquire_worker, release_worker


def write_walk(module: LlvmFunction) -> None:
    """`walk(table, bases, thread_pool, times, checkpoint)` gives `SUCCESS` or the call that failed.

    `bases` comes with the arena and the tensors. `times`, unless null, is zeros: two for each call,
    which become its first start and its total duration. `checkpoint` is a Python function that a
    long run calls now and then. If it raises, the exception stays set and the run is `INTERRUPTED`.
    """
    write_team(module)
    k = helper(module, "walk", 5)
    table, bases, thread_pool, times = (k.pointer(argument, int64) for argument in k.arguments[:4])
    bases[CONSTANTS], bases[TABLES] = table[Header.CONSTANTS], address(table) + table[Header.TABLES]
    for counter in range(FIRST_COUNTER, FIRST_TENSOR):
        bases[counter] = 0
    with chosen_threads(table) as threads:
        run = _start_run(table, bases, thread_pool, threads)
        outcome = _Walk(run, k.arguments[4]).over(table, bases, times)
        with k.loop(run[Run.MEMBERS], start=1) as rank:
            release_worker(member(run, rank))
    k.ret(outcome)


class _Walk:
    def __init__(self, run: Pointer, checkpoint: Register) -> None:
        self._k, self._run, self._checkpoint = function_of(run), run, checkpoint
        self._outcome = run.k.variable(SUCCESS)
        self._cycles_to_checkpoint = run.k.variable(CHECKPOINT_CYCLES)

    def over(self, table: Pointer, bases: Pointer, times: Pointer) -> Register:
        k, is_timed = self._k, ~address(times).equals(0)
        place, clock = k.variable(len(Header)), k.variable(0)
        with k.when(is_timed):
            clock.value = nanoseconds(k)
        with k.loop_while(lambda: self._goes_on() & (place.value < table[Header.END])):
            row = table + place.value
            place.value = row[Row.NEXT]
            is_repeat = row[Row.KERNEL].equals(0)
            with k.when(is_repeat):
                following = bases[row[LoopEnd.COUNTER]] + 1
                goes_on = k.variable(following < row[LoopEnd.COUNT])
                with k.when(row[LoopEnd.FLAG] >= 0):
                    goes_on.value |= k.pointer(bases[ARENA], bool_)[row[LoopEnd.FLAG]]
                again = goes_on.value
                bases[row[LoopEnd.COUNTER]] = k.select(again, following, 0)
                place.value = k.select(again, row[LoopEnd.BODY], place.value)
            with k.when(~is_repeat & (row[Row.ITEMS] > 0)):
                self._call(row)
                with k.when(is_timed):
                    clock.value = _record(times + row[Row.CALL] * 2, clock.value)
        return self._outcome.value

    def _goes_on(self) -> Register:
        return self._outcome.value.equals(SUCCESS)

    def _call(self, row: Pointer) -> None:
        k, run, first = self._k, self._run, self._k.variable(0)
        with k.loop_while(lambda: self._goes_on() & (first.value < row[Row.ITEMS])):
            # Any write would take the line out of the workers' caches.
            with k.when(~run[Run.FIRST_ITEM].equals(first.value)):
                run[Run.FIRST_ITEM] = first.value
            is_shared = count_shares(run, row) > 1
            with k.when(is_shared):
                run_shared(run, row)
            with k.when(~is_shared):
                run_items(run, row, 0, 0, count_items(run, row))
            first.value += row[Row.STRETCH]
            with k.when(load_acquire(run + Run.FAILED).equals(1)):
                self._outcome.value = row[Row.CALL]
            self._spend(row[Row.CYCLES])

    def _spend(self, cycles: Register) -> None:
        k, left = self._k, self._cycles_to_checkpoint
        left.value -= cycles
        with k.when(left.value <= 0):
            left.value = CHECKPOINT_CYCLES
            with k.when(cpython.raises(self._checkpoint)):
                self._outcome.value = INTERRUPTED


def _start_run(table: Pointer, bases: Pointer, thread_pool: Pointer, threads: Register) -> Pointer:
    k = function_of(table)
    run = k.stack_array(int64, RUN_WORDS)
    run[Run.SHARE] = run[Run.FAILED] = run[Run.FIRST_ITEM] = 0
    run[Run.BASES] = address(bases)
    run[Run.LOCALS] = bases[ARENA] + table[Header.ARENA_BYTES]
    run[Run.LOCAL_BYTES] = table[Header.LOCAL_BYTES]
    run[Run.TEAM] = address(run)
    members, asked = k.variable(1), k.variable(0)
    with k.loop_while(lambda: (members.value < threads) & (asked.value < table[Header.WORKERS])):
        worker = thread_pool + asked.value * WORKER_WORDS
        asked.value += 1
        with k.when(acquire_worker(worker, table[Header.CYCLES])):
            (run + Run.TEAM)[members.value] = address(worker)
            members.value += 1
    run[Run.MEMBERS] = members.value
    return run


def _record(timing: Pointer, start: Register) -> Register:
    now = nanoseconds(function_of(timing))
    timing[0] = timing.k.select(timing[0].equals(0), start, timing[0])
    timing[1] += now - start
    return now
