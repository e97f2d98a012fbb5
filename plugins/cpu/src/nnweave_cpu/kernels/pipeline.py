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
"""For a first extent: only whether it is 1 matters to `Writer.position`."""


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
        next_lines = [k.variable(0) for _ in self.links]

        def make(stage: int, line: Index) -> None:
            """Compute one line of a stage, after the lines that it needs of the stage before."""
            kernel = self.stages[stage]
            image, row = k.position(line, [_ANY, heights[stage]])
            if stage > 0:
                first, stop = row, row + 1
                if isinstance(kernel, Window):
                    first, stop = kernel.down.pixels_inside(k, row)
                top, next_line = image * heights[stage - 1], next_lines[stage - 1]
                with k.loop(top + stop, start=k.maximum(next_line.value, top + first)) as needed:
                    make(stage - 1, needed)
                    next_line.value = needed + 1
                k.places[self.links[stage - 1].place] = rooms[stage - 1]
            if stage < len(self.links):
                link = self.links[stage]
                slot = row & (link.lines - 1)
                k.places[link.place] = k.advance(rooms[stage], slot, link.line_bytes)
            k.run_items(kernel, line, line + 1)

        with k.each_item([_ANY]) as (line,):
            make(len(self.links), line)
