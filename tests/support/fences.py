"""Runs the cpu backend's kernels with a page that cannot be touched beside every buffer."""

import ctypes
import mmap
from dataclasses import replace
from functools import partial
from itertools import accumulate
from unittest.mock import patch

import numpy as np

from nnweave.memory import plan_memory
from nnweave_builtin.kernels import evaluate
from nnweave_cpu import program as programs
from nnweave_cpu.lowering.compiler import compile_graph
from nnweave_cpu.runtime.executable import Executable
from nnweave_cpu.runtime.library import load_library

PAGE = mmap.PAGESIZE
OVERREAD = 7
"""A dot product of eight bytes may start on the last byte of a tensor in the arena."""


def _protect(memory, access):
    extent = ctypes.c_void_p(memory.ctypes.data), ctypes.c_size_t(memory.size)
    assert ctypes.CDLL(None).mprotect(*extent, access) == 0


class Fences:
    """Memory in which each block starts or ends at such a page.

    A block that ends there is aligned only as far as its size is.
    """

    def __init__(self, sizes, at_end):
        spans = [size + -size % PAGE for size in sizes]
        starts = list(accumulate((span + PAGE for span in spans), initial=PAGE))
        self.memory = np.frombuffer(mmap.mmap(-1, starts[-1]), np.uint8)
        self.memory.fill(0xFF)  # NaN, so that reading what nothing wrote shows
        for start in starts:
            _protect(self.memory[start - PAGE : start], 0)
        self.offsets = [
            start + (span - size) * at_end
            for start, span, size in zip(starts, spans, sizes, strict=False)
        ]


def fenced(array, at_end, read_only=True):
    fences = Fences([array.nbytes], at_end)
    copy = np.ndarray(array.shape, array.dtype, fences.memory, fences.offsets[0])
    copy[...] = array
    if read_only:
        _protect(fences.memory[PAGE:-PAGE], mmap.PROT_READ)
    return copy


class FencedProgram:
    def __init__(self, graph, target):
        self._program, signatures = compile_graph(graph.copy(), target, evaluate)
        sources = {symbol: partial(s.write, target) for symbol, s in signatures.items()}
        self._library = load_library(target, sources, None)
        self._launches = list(programs.launches(self._program.steps))
        self.names = [launch.name for launch in self._launches]
        self.kernels = [signature.kernel for signature in signatures.values()]

    def run(self, sizes, feed, at_end):
        """Inputs, outputs, constants, tables, scratch and each tensor of the arena are fenced."""
        arenas = []

        def spread_out(blocks, *_):
            local = max((sizes(launch.local_bytes) for launch in self._launches), default=0)
            slack = OVERREAD * any("int" in name for name in self.names)
            lengths = [*(block.size + slack for block in blocks), local + -local % 64]
            arenas.append(fences := Fences(lengths, at_end))
            *offsets, local_start = fences.offsets
            return plan_memory(blocks)._replace(offsets=offsets, size=local_start - 64)

        with patch.object(programs, "plan_memory", spread_out):
            schedule = self._program.schedule(sizes, None)
        constants, tables = (fenced(x, at_end) for x in (schedule.constants, schedule.tables))
        schedule = replace(schedule, constants=constants, tables=tables)
        outputs = [fenced(np.full(y.shape, 77, y.dtype), at_end, False) for y in schedule.outputs]
        inputs = [fenced(x, at_end) for x in feed]
        Executable(schedule, self._library, 1).execute(inputs, outputs, arenas[0].memory)
        return outputs
