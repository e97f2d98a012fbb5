"""The arguments and grids of all launches, as a size program that gives them for any shape."""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np

from nnweave.compiler import (
    Address,
    Launch,
    LaunchList,
    Size,
    SizeProgram,
    SizeProgramBuilder,
    launches,
    round_up,
)
from nnweave.ir import Array
from nnweave.memory import Planner
from nnweave_opencl.runtime.programs import Interface

NO_REGION = -1


class LaunchTable(NamedTuple):
    """Its arrays hold registers of `sizes`, unless they say otherwise."""

    sizes: SizeProgram
    initial: list[int]
    words: Array
    """Each launch's parameters and then its number, counting from 1."""
    regions: Array
    """For each word that is an offset, its region."""
    starts: Array
    """The place of each launch's first word."""
    grids: Array
    """The threads of each launch."""
    arena_offsets: Array
    table_offsets: Array
    totals: Array
    """The bytes of the arena and of the size tables."""

    @property
    def fixed_arena_bytes(self) -> int:
        """0 if it depends on the shape."""
        return int(self.initial[self.totals[0]])

    @staticmethod
    def of(
        program: LaunchList, interfaces: Mapping[str, Interface], planner: Planner
    ) -> "LaunchTable":
        b = SizeProgramBuilder()
        schedule = program.symbolic_schedule(b, planner)
        words: list[Size] = []
        regions, starts, grids = [], [], []
        for launch, (items, _, *row) in zip(launches(program.steps), schedule.rows, strict=True):
            starts.append(len(words))
            words += [*row, len(starts)]
            regions += [*_regions(launch), NO_REGION]
            grids.append(round_up(items, interfaces[launch.kernel].threads))
        offsets = (
            [schedule.offsets[x] for x in xs] for xs in (program.arena_buffers, program.tables)
        )
        totals = schedule.arena_bytes, schedule.table_bytes
        sources, *others = map(b.registers, (words, grids, *offsets, totals))
        sizes = b.finish()
        initial = sizes.registers(dict.fromkeys(program.weights, 0))  # each has its own buffer
        places = np.array(regions, int), np.array(starts, int)
        return LaunchTable(sizes, initial, sources, *places, *others)


def _regions(launch: Launch) -> Iterator[int]:
    for parameter in launch.parameters:
        yield NO_REGION
        if isinstance(parameter, Address):
            yield from (parameter.buffer.region, *[NO_REGION] * len(parameter.steps))
