"""How a team of threads divides one call, in generated code.

The items are cut into chunks, and each member of the team is offered the same contiguous share of
them in every call. One word holds what is left of a share. Its owner takes from the front, and
members that have finished take from the back, so the caller only ever waits for work in progress.

A worker marks that word busy as it takes its first chunks, and reads the call only then. The
caller leaves when no word has chunks or a mark, so a late worker never sees a finished run.
"""

from enum import IntEnum

from nnweave.compiler.dsl import Index, Pointer, Register
from nnweave.ir import int32, int64
from nnweave_cpu.llvm.function import LlvmFunction, function_of
from nnweave_cpu.llvm.system import (
    address,
    call,
    compare_and_swap,
    helper,
    load_acquire,
    store_release,
)
from nnweave_cpu.runtime.layouts import MAX_THREADS, Row
from nnweave_cpu.runtime.workers import Worker, spin_until, wake, write_worker

_BITS = 16  # of the first chunk left; the end of the chunks comes next
_BUSY = 1 << (2 * _BITS)


class Run(IntEnum):
    """What the members of a team know of their run. It is on the caller's stack."""

    SHARE = 0  # the caller's, at the place of `Worker.SHARE`
    FAILED = 16
    BASES = 17
    LOCALS = 18
    LOCAL_BYTES = 19
    MEMBERS = 20
    FIRST_ITEM = 21  # of the current stretch
    TEAM = 22  # the address of each member's `Worker`; the first is this record


RUN_WORDS = Run.TEAM + MAX_THREADS


def member(run: Pointer, rank: Index) -> Pointer:
    return function_of(run).pointer((run + Run.TEAM)[rank], int64)


def run_items(run: Pointer, row: Pointer, rank: Index, begin: Index, end: Index) -> None:
    """Run these of the current stretch's items."""
    k, first = function_of(run), run[Run.FIRST_ITEM]
    local = run[Run.LOCALS] + run[Run.LOCAL_BYTES] * rank
    arguments = row + len(Row), run[Run.BASES], first + begin, first + end, local
    status = call(k, row[Row.KERNEL], *arguments, result=int32)
    with k.when(~status.equals(0)):
        store_release(run + Run.FAILED, 1)


def count_items(run: Pointer, row: Pointer) -> Register:
    return run.k.minimum(row[Row.STRETCH], row[Row.ITEMS] - run[Run.FIRST_ITEM])


def count_shares(run: Pointer, row: Pointer) -> Register:
    return run.k.minimum(row[Row.SHARES], run[Run.MEMBERS])


def run_shared(run: Pointer, row: Pointer) -> None:
    """The caller's side: offer the shares, work, and wait for those who took some."""
    k, shares, chunks = function_of(run), count_shares(run, row), row[Row.CHUNKS]
    with k.loop(shares, start=1) as rank:
        worker = member(run, rank)
        worker[Worker.ROW], worker[Worker.RUN], worker[Worker.RANK] = (
            address(row),
            address(run),
            rank,
        )
        store_release(worker + Worker.SHARE, chunks << _BITS)
        wake(worker)
    first = _half(chunks)
    with k.when(chunks > 1):
        store_release(run + Run.SHARE, chunks << _BITS | first)
    call(k, "work", run, row, 0, first)
    with k.loop(shares, start=1) as rank:
        word = member(run, rank) + Worker.SHARE
        spin_until(k, lambda: load_acquire(word) < _BUSY)


def write_team(module: LlvmFunction) -> None:
    _write_work(module)
    write_worker(module, lambda worker: _left(load_acquire(worker + Worker.SHARE)) > 0, _accept)


def _accept(worker: Pointer) -> None:
    """A worker's side."""
    k, word = function_of(worker), worker + Worker.SHARE
    seen = load_acquire(word)
    first = _half(_left(seen))
    with k.when(first > 0), k.when(compare_and_swap(word, seen, seen + first + _BUSY)):
        call(k, "work", worker[Worker.RUN], worker[Worker.ROW], worker[Worker.RANK], first)
        store_release(word, 0)


def _write_work(module: LlvmFunction) -> None:
    """`work(run, row, rank, first)`: the `first` chunks, already taken, then all that are left."""
    k = helper(module, "work", 4)
    run, row = (k.pointer(argument, int64) for argument in k.arguments[:2])
    rank, first = k.arguments[2:]
    shares, chunks, items = count_shares(run, row), row[Row.CHUNKS], count_items(run, row)

    def run_chunks(owner: Register, start: Index, count: Register) -> None:
        begin = owner * chunks + start
        total = shares * chunks
        run_items(run, row, rank, begin * items // total, (begin + count) * items // total)

    run_chunks(rank, 0, first)
    # Where shares are one chunk, looking at the others' would cost a worker more than it finds.
    with k.when((chunks > 1) | rank.equals(0)), k.loop(shares) as distance:
        owner = (rank + distance) % shares
        word, is_own = member(run, owner) + Worker.SHARE, owner.equals(rank)
        seen = k.variable(load_acquire(word))
        with k.loop_while(lambda: _left(seen.value) > 0):
            left = _left(seen.value)
            count = _half(left)
            rest = seen.value + k.select(is_own, count, -(count << _BITS))
            with k.when(compare_and_swap(word, seen.value, rest)):
                run_chunks(owner, _front(seen.value) + k.select(is_own, 0, left - count), count)
            seen.value = load_acquire(word)
    k.ret(k.constant(0))


def _front(share: Register) -> Register:
    return share & ((1 << _BITS) - 1)


def _left(share: Register) -> Register:
    return _front(share >> _BITS) - _front(share)


def _half(chunks: Register) -> Register:
    return (chunks + 1) >> 1
