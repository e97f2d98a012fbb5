"""What differs between kinds of device, as data."""

from dataclasses import dataclass
from typing import NamedTuple


class Tile(NamedTuple):
    """How a work-group divides its part of a product among its threads."""

    rows: int
    columns: int
    """The sums in each thread's registers."""
    down: int
    across: int
    slices: int
    """The threads along the rows, the columns and the depth."""
    steps: int
    """The packs that each slice sums from local memory at a time. With 0 it loads its own."""

    @property
    def threads(self) -> int:
        return self.down * self.across * self.slices

    @property
    def height(self) -> int:
        return self.rows * self.down

    @property
    def width(self) -> int:
        return self.columns * self.across

    @property
    def stage(self) -> int:
        return self.slices * self.steps

    @property
    def pitch(self) -> int:
        """Between rows of sums in local memory. The spare numbers spread them over its banks."""
        return self.width + 4

    @property
    def local_numbers(self) -> int:
        staged = self.stage * (self.height + self.width + 2) * 4
        return max(staged, self.slices * self.height * self.pitch)


class Costs(NamedTuple):
    """Nanoseconds of one compute unit, which `lowering.tiling` adds up to choose a tile."""

    product: float
    """For one thread's multiply-adds of two packs. The next three are for one thread too."""
    local_load: float
    load: float
    finish: float
    """For each sum that it hands on."""
    wait: float
    """Until the loads of one turn of the loop have come."""
    resident: int
    """The threads whose waits overlap."""


@dataclass(frozen=True)
class Family:
    name: str
    vendors: tuple[str, ...]
    """Words in the names of its makers."""
    tiles: tuple[Tile, ...]
    costs: Costs
    threads: int
    """The most in a work-group; a power of two."""
    sharers: int
    """The most that fold one line together."""
    row_limits: tuple[int, ...] = (4, 96)
    """A product with a dynamic number of rows has a tile up to each of these, and one beyond."""
    muladd: str = "fma"
    unrolls: bool = True


SMALLEST_TILE = Tile(2, 4, 1, 1, 1, 0)
"""For a device that can run none of its family's."""

_THIN = (Tile(1, 1, 1, 8, 32, 0), Tile(1, 1, 1, 32, 8, 0), Tile(4, 1, 1, 8, 16, 0))
_STAGED = (
    Tile(2, 2, 4, 8, 8, 4),
    Tile(4, 4, 4, 4, 16, 2),
    Tile(4, 4, 4, 8, 8, 4),
    Tile(4, 4, 8, 8, 4, 2),
    Tile(2, 4, 16, 4, 2, 2),
    Tile(4, 4, 16, 8, 1, 4),
    Tile(4, 4, 16, 16, 1, 4),
    Tile(8, 4, 16, 16, 1, 4),
)
_CACHED = (
    Tile(1, 1, 1, 16, 4, 0),
    Tile(1, 4, 4, 4, 4, 0),
    Tile(2, 4, 16, 4, 1, 0),
    Tile(4, 4, 4, 4, 4, 0),
    Tile(4, 4, 8, 8, 1, 0),
)
_DESKTOP_COSTS = Costs(product=0.02, local_load=0.04, load=0.12, finish=0.1, wait=400, resident=768)
_MOBILE_COSTS = Costs(product=0.1, local_load=0.5, load=0.5, finish=1, wait=400, resident=512)

DESKTOP = Family("desktop", (), (*_THIN, *_STAGED), _DESKTOP_COSTS, threads=256, sharers=256)
"""GPUs with fast local memory, and any that is not known. Its costs are estimates."""

MOBILE = Family(
    "mobile", ("arm", "qualcomm", "imagination"), _CACHED, _MOBILE_COSTS, 64, 64, muladd="mad"
)
"""Their local memory is no faster than their cache, and some emulate `fma`. Costs are estimates."""

CPU = Family(
    "cpu",
    (),
    (Tile(1, 8, 1, 1, 1, 0), Tile(4, 4, 1, 1, 1, 0)),
    Costs(product=0.5, local_load=1, load=1, finish=1, wait=0, resident=1),
    threads=16,
    sharers=1,
    row_limits=(1,),
    unrolls=False,
)
"""Drivers for processors compile barriers slowly, so here few kernels have any."""

FAMILIES = {family.name: family for family in (DESKTOP, MOBILE, CPU)}
