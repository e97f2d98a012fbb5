"""The kernel calls that a launch list becomes for one set of sizes.

An address is a region of memory and an offset. A run has a list of `bases`: the address of each
region, and the value of each loop counter.
"""

from collections.abc import Callable, Sequence
from dataclasses import field
from typing import NamedTuple

from nnweave.backend import PlacedTensor
from nnweave.ir import Array, Bindings, Dim, Origin, TensorType
from nnweave.lazy import dataclass

ARENA, CONSTANTS, TABLES, FIRST_COUNTER = range(4)
MAX_LOOP_DEPTH = 4
FIRST_TENSOR = FIRST_COUNTER + MAX_LOOP_DEPTH
"""Places in `bases`. The inputs start at `FIRST_TENSOR`, and the outputs follow them."""


class BoundLaunch(NamedTuple):
    """A `Launch` with numbers for its sizes."""

    kernel: str
    """The symbol of its function."""
    parameters: Sequence[int]
    items: int
    cycles: int
    """An estimate for all items, which tells whether sharing them among threads pays."""
    subject: str
    """The operators that it computes, for messages."""
    origins: tuple[Origin, ...] = ()
    flops: Dim = 0
    bytes: Dim = 0
    """The sizes of the buffers that it touches. Only profiles evaluate these two."""
    name: str = ""
    """What kind of kernel it is, for profiles."""


@dataclass(frozen=True)
class BoundLoop:
    """Run `body` `count` times, with `bases[counter]` counting from 0."""

    count: int
    counter: int
    body: Sequence["BoundLaunch | BoundLoop"]
    flag: int | None = None
    """The offset in the arena of a boolean. If given, the body runs again while that is true."""


@dataclass(frozen=True)
class LaunchSchedule:
    steps: Sequence[BoundLaunch | BoundLoop]
    inputs: Sequence[TensorType]
    outputs: Sequence[TensorType]
    constants: Array
    tables: Array
    """Bytes that depend on the sizes, such as a resize's indices."""
    arena_bytes: int
    local_bytes: int
    layout: Callable[[], Sequence[PlacedTensor]] = tuple
    """Where the tensors lie in the arena, for reports."""
    sizes: Bindings = field(default_factory=Bindings)
    weights: Sequence[Array] = ()
    """The constants outside the block, which must live as long as the calls that point to them."""
