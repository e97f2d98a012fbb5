"""The int64 records that Python fills and generated code reads, as the place of each field."""

from enum import IntEnum

EXECUTE, RUN = "nnweave_execute", "nnweave_run"
SUCCESS, MISFIT, INTERRUPTED = -1, -2, -3
"""What a run gives in place of the index of a call that failed."""
CHECKPOINT_CYCLES = 300_000_000
"""The work between two chances to stop a run, each of which takes the GIL: about 0.1 s."""
MAX_THREADS = 256
IDLE_ARENAS = 256
"""How many a model keeps between runs, if so many have run at once."""
WORKER_WORDS = 64
"""The memory of each worker."""


class Header(IntEnum):
    """The start of a table. Rows follow."""

    END = 0  # the place after the last row
    CYCLES = 1
    THREADS = 2  # the most shares of any row
    WORKERS = 3  # how many of the process's workers a run may ask for help
    ARENA_BYTES = 4  # each thread's local memory follows the arena
    LOCAL_BYTES = 5
    CONSTANTS = 6
    TABLES = 7
    TRIAL_RUNS = 8  # 0 if sharing needs no trial; runs write the rest
    RUNS = 9
    PREFERS_ALONE = 10
    SHARED_NS = 11
    ALONE_NS = 12


class Row(IntEnum):
    """A call. Its parameters follow."""

    KERNEL = 0
    NEXT = 1  # the place of the next row
    CALL = 2  # its index in `CallTable.calls`
    ITEMS = 3
    STRETCH = 4  # how many items run between two chances to stop
    CYCLES = 5  # of a stretch
    SHARES = 6  # how many threads it can keep busy
    CHUNKS = 7  # how many pieces a share has


class LoopEnd(IntEnum):
    """The end of a loop. It leaves the counter at 0, as a run starts it."""

    KERNEL = 0  # always 0
    NEXT = 1
    BODY = 2  # the place of the loop's first row
    COUNT = 3
    COUNTER = 4


class Closure(IntEnum):
    """What a builtin knows of its model. A `Tensor` for each input and output follows."""

    TABLE = 0
    THREAD_POOL = 1
    INPUTS = 2
    TENSORS = 3
    SCRATCH_BYTES = 4
    CHECKPOINT = 5
    # The rest is for `run`.
    STATES = 6
    FALLBACK = 7
    ARENAS = 8  # `IDLE_ARENAS` places, each null or a reference to a byte array that is free
    NEW_ARENA = 9
    ACQUIRE = 10  # the states' lock
    RELEASE = 11
    DICT_TYPE = 12  # null if the inputs have no names
    ARRAY_TYPE = 13
    NEW_ARRAY = 14
    SAME_DTYPE = 15


class Tensor(IntEnum):
    BYTES = 0
    # The rest is for `run`.
    DTYPE = 1
    RANK = 2
    SHAPE = 3
    NAME = 4
    DATA = 5  # an argument's pinned bytes, a state's own, or a new state's offset in the arena
