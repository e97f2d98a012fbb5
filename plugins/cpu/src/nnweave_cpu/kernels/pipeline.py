"""Kernels that take turns on a few lines at a time, so that what passes between stays in cache."""

from functools import reduce

from nnweave.compiler import Local, round_up
from nnweave.compiler.dsl import Index, Pointer
from nnweave.compiler.kernels import Kernel
from nnweave.ir import Dim, maximum
from nnweave.lazy import dataclass
from nnweave_cpu.kernels.window import Window
from nnweave_cpu.kernels.writer import Writer

_ANY = 2
"""Stands for the first extent in `Writer.position`, which only asks whether that is 1."""


@dataclass(frozen=True)
class Link:
    """Thread-local room for `lines` lines of a tensor that one stage hands to the next."""

    place: Local
    line_bytes: Dim
    lines: int


@dataclass(frozen=True)
class ImagePipeline(Kernel):
    """An item of every stage is one row of its image. Each link is a ring of the latest rows."""

    stages: tuple[Kernel, ...]
    links: tuple[Link, ...]
    heights: tuple[Dim, ...]
    bands: tuple[int, ...]
    """How many rows each stage computes together: powers of two."""

    @property
    def name(self) -> str:
        return " > ".join(stage.name for stage in self.stages)

    @property
    def items(self) -> Dim:
        return self.stages[-1].items

    @property
    def cycles(self) -> Dim:
        return sum(stage.cycles for stage in self.stages)

    @property
    def flops(self) -> Dim:
        return sum(stage.flops for stage in self.stages)

    @property
    def local_bytes(self) -> Dim:
        """The links come first, each on a cache line, then what a stage needs for itself."""
        own = reduce(maximum, (stage.local_bytes for stage in self.stages))
        return sum(round_up(link.line_bytes * link.lines) for link in self.links) + own

    def _rooms(self, k: Writer) -> list[Pointer]:
        rooms = []
        for link in self.links:
            rooms.append(k.local)
            k.local += round_up(k.size(link.line_bytes) * link.lines)
        return rooms

    def emit(self, k: Writer) -> None:
        rooms, heights = self._rooms(k), k.sizes(self.heights)
        begin, end = k.item_range
        next_lines = [*(k.variable(0) for _ in self.links), k.variable(begin)]

        def needs(stage: int, first: Index, stop: Index) -> tuple[Index, Index]:
            """The lines of the stage before that these lines read."""
            kernel = self.stages[stage]
            if not isinstance(kernel, Window):
                return first, stop
            image, row = k.position(stop - 1, [_ANY, k.maximum(heights[stage], 1)])
            top, down = image * heights[stage - 1], kernel.down
            start, _ = down.pixels_inside(k, row + 1 - (stop - first))
            return top + start, top + down.pixels_inside(k, row)[1]

        ends = [end]  # past which this call needs no line of a stage
        for stage in range(len(self.links), 0, -1):
            ends.insert(0, needs(stage, ends[0] - 1, ends[0])[1])

        def make(stage: int, first: Index, stop: Index) -> None:
            """Compute those of these lines that are new, and the rest of the last one's band."""
            band, next_line = self.bands[stage], next_lines[stage]
            next_line.value = k.maximum(next_line.value, first)
            with k.loop_while(lambda: next_line.value < stop):
                line = next_line.value
                count: Index = 1
                _, row = k.position(line, [_ANY, heights[stage]])
                if band > 1:
                    wanted = k.maximum(ends[stage], stop) - line
                    rows_left = k.minimum(heights[stage] - row, wanted)
                    count = k.minimum(band - (row & (band - 1)), rows_left)
                if stage > 0:
                    make(stage - 1, *needs(stage, line, line + count))
                for number in range(max(stage - 1, 0), min(stage + 1, len(self.links))):
                    link = self.links[number]
                    slot = row & (link.lines - 1)
                    if isinstance(self.stages[stage], Window):  # which finds its own rows
                        slot = slot - row if number == stage else 0
                    k.places[link.place] = k.advance(rooms[number], slot, link.line_bytes)
                k.run_items(self.stages[stage], line, line + count)
                next_line.value = line + count

        make(len(self.links), begin, end)
