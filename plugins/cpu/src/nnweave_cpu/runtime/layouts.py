"""The int64 records that Python fills and generated code reads, as the place of each field."""

from enum import IntEnum

from nnweave.ir import float32, float64, int32, int64

EXECUTE, RUN, FILL = "nnweave_execute", "nnweave_run", "nnweave_fill"
SUCCESS, MISFIT, INTERRUPTED = -1, -2, -3
"""What a run gives in place of the index of a call that failed."""
CHECKPOINT_CYCLES = 300_000_000
"""The work between two chances to stop a run, each of which takes the GIL: about 0.1 s."""
MAX_THREADS = 256
IDLE_PLACES = 256
"""How many arenas or tables a model keeps between runs, if so many have run at once."""
WORKER_WORDS = 64
"""The memory of each worker."""
RAMP_TYPES = (int32, int64, float32, float64)


class Header(IntEnum):
    """The start of a table. Rows follow."""

    END = 0  # the place after the last row
    CYCLES = 1
    THREADS = 2  # the most shares of any row
    WORKERS = 3  # how many of the process's workers a run may ask for help
    ARENA_BYTES = 4  # each thread's local memory follows the arena
    LOCAL_BYTES = 5
    CONSTANTS = 6
    TABLES = 7  # where the size tables start, in bytes from here
    TRIAL_RUNS = 8  # 0 if sharing needs no trial; runs write the next four
    RUNS = 9
    PREFERS_ALONE = 10
    SHARED_NS = 11
    ALONE_NS = 12
    SCRATCH_BYTES = 13
    BYTES = 14  # of the whole table
    RAMPS_END = 15  # they start at `END`
    MARGIN = 16  # negative if the sizes break a guard or a limit


class Row(IntEnum):
    """A call. Its parameters follow."""

    KERNEL = 0
    NEXT = 1  # the place of the next row
    CALL = 2  # its index in `launches(steps)`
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
    FLAG = 5  # the offset in the arena of a boolean that asks for another turn, or -1


class Ramp(IntEnum):
    """An arithmetic progression in the size tables."""

    OFFSET = 0
    TYPE = 1  # its index in `RAMP_TYPES`
    START = 2
    STEP = 3
    COUNT = 4
    REPEATS = 5


class Filler(IntEnum):
    """A `TableProgram`, with its inputs in place."""

    REGISTERS = 0
    REGISTER_BYTES = 1
    CODE = 2
    INSTRUCTIONS = 3
    SYMBOLS = 4  # the int32 register of each dynamic dimension
    SYMBOL_COUNT = 5
    SOURCES = 6
    WORDS = 7
    COMPLETE = 8  # null, or a Python function that writes the size tables which are no ramps


class Closure(IntEnum):
    """What a builtin knows of its model. A `Tensor` for each input and output follows."""

    THREAD_POOL = 0
    INPUTS = 1
    TENSORS = 2
    CHECKPOINT = 3
    # The rest is for `run`.
    STATES = 4
    STATE_BYTES = 5
    FALLBACK = 6
    ARENAS = 7  # a pool of byte arrays
    NEW_ARENA = 8
    ACQUIRE = 9  # the states' lock
    RELEASE = 10
    DICT_TYPE = 11  # null if the inputs have no names
    ARRAY_TYPE = 12
    NEW_ARRAY = 13
    SAME_DTYPE = 14
    RESULTS = 15  # a dict to copy, with the outputs' names in order
    COMPUTED = 16  # how many of those the table computes
    CONSTANTS = 17  # for each of the others, its name and a function that gives its value
    CONSTANT_COUNT = 18
    COPIED = 19  # how many states a run replaces by copying: all or none
    NOTE = 20
    NUMBER = 21
    TABLE = 22  # null if the model has dynamic dimensions, which the rest is for
    TABLES = 23  # a pool of bytearrays
    FILL = 24
    FILLER = 25
    AXES = 26  # for each dynamic dimension, an argument and its axis
    AXIS_COUNT = 27


class Tensor(IntEnum):
    PLACE = 0  # where a table has its bytes, and then its shape
    # The rest is for `run`.
    DTYPE = 1
    RANK = 2
    NAME = 3
    DATA = 4  # an argument's pinned bytes, a state's own, or a new state's offset in the arena
    DATA_BYTES = 5  # of a pinned argument
    ITEM_BYTES = 6
