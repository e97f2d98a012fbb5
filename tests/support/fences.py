"""Runs compiled graphs on any machine, with a forbidden page beside every buffer.

Each input, output and tensor of the arena, the constants and each call's working memory have
their own pages. A small C program follows a script of what to protect and which kernel to call.
"""

import mmap
from contextlib import suppress
from enum import IntEnum
from functools import partial
from itertools import pairwise
from unittest import mock

import numpy as np

from nnweave.compiler import ARENA, CONSTANTS, FIRST_TENSOR, TABLES, BoundLoop, launches, round_up
from nnweave.memory import plan_memory
from nnweave_builtin.kernels import evaluate
from nnweave_cpu.kernels.writer import write_kernel
from nnweave_cpu.lowering.compiler import compile_graph
from nnweave_cpu.runtime.library import cached_objects
from tests.support import bochs
from tests.support.kernel_cases import sizes_of
from tests.support.toolchains import call

PAGE = mmap.PAGESIZE
FORBIDDEN, READ_ONLY, WRITABLE = 0, 1, 3
POISON = b"\xff"
"""NaN, so that reading what nothing wrote shows."""
OVERREAD = 7
"""A dot product of eight bytes may start on the last byte of a tensor in the arena."""
PLACEMENTS = "start", "end", "odd"
"""Buffers touch the page before them or the one after. Or else inputs and outputs have odd
addresses, and each call is cut into pieces as threads would cut it."""
NOT_RUN = -1

Step = IntEnum("Step", "END PROTECT ADDRESS COUNT CALL", start=0)


def run_fenced(samples, machine, folder, placements=PLACEMENTS, precision="full"):
    """For each feed of each sample, the outputs at each placement, all from one process."""
    script = _Script(machine, precision)
    runs = [script.add(sample, placements) for sample in samples]
    words, memory = script.follow(folder)
    return [[[run.results(words, memory) for run in feed] for feed in sample] for sample in runs]


class _Run:
    """Where the script will leave the results of one run."""

    def __init__(self, name):
        self.name, self.outputs, self.calls = name, [], []

    def results(self, words, memory):
        """The outputs, or `None` if a kernel found an index out of range."""
        for place, kernel in self.calls:
            assert words[place] != NOT_RUN, f"{self.name}: {kernel} crashed"
        if any(words[place] for place, _ in self.calls):
            return None
        return [np.ndarray(y.shape, y.dtype, memory, at).copy() for y, at in self.outputs]


class _Script:
    def __init__(self, machine, precision):
        self._machine, self._precision, self._kernels = machine, precision, {}
        self._words, self._memory = [0], bytearray()

    def add(self, sample, placements):
        program, kernels = compile_graph(
            sample.graph.copy(), self._machine.target, evaluate, precision=self._precision
        )
        self._kernels |= kernels
        runs = []
        for feed in sample.feeds:
            sizes, shapes = sizes_of(sample.graph, feed), [x.shape for x in feed]
            runs.append([_Run(f"{sample.name} of {shapes} at {where}") for where in placements])
            for run, placement in zip(runs[-1], placements, strict=True):
                self._placement = placement
                self._add_run(run, program, sizes, feed)
        return runs

    def follow(self, folder):
        """Gives the script's words and its memory, as the machine left them."""
        machine, path = self._machine, folder / "script.bin"
        start = self._words[0] = round_up(8 * len(self._words) + 8, PAGE)
        words = np.array(self._words, np.int64).tobytes()
        path.write_bytes(words.ljust(start, bytes([Step.END])) + self._memory)
        names = ", ".join(self._kernels)
        table = f"kernel {names};\n" * bool(names) + f"static kernel *kernels[] = {{{names}}};\n"
        (folder / "kernels.h").write_text(table)
        sources = {s: partial(write_kernel, k, machine.target) for s, k in self._kernels.items()}
        if machine.needs_bochs:
            bochs.follow(machine, [write() for write in sources.values()], folder)
        else:
            objects = [folder / f"{symbol}.o" for symbol in self._kernels]
            for file, code in zip(
                objects, cached_objects(machine.target, sources, None), strict=True
            ):
                file.write_bytes(code)
            program = machine.link("script_on_linux.c", objects, folder)
            with suppress(AssertionError):  # the words tell which kernel crashed
                call(*machine.launcher, program, path)
        left = path.read_bytes()
        path.unlink()
        return np.frombuffer(left[:start], np.int64), memoryview(left)[start:]

    def _add_run(self, run, program, sizes, feed):
        start = len(self._memory)
        slack = OVERREAD * any("int" in launch.name for launch in launches(program.steps))

        def spread_out(blocks, *_):
            offsets = [self._place(POISON * (block.size + slack)) for block in blocks]
            return plan_memory(blocks)._replace(offsets=offsets)

        with mock.patch("nnweave.compiler.program.plan_memory", spread_out):
            schedule = program.schedule(sizes, None)
        shift = int(self._placement == "odd")
        inputs = [self._place(x.tobytes(), READ_ONLY, shift) for x in feed]
        outputs = [self._place(b"M" * y.nbytes, WRITABLE, shift) for y in schedule.outputs]
        run.outputs = list(zip(schedule.outputs, outputs, strict=True))
        self._step(Step.ADDRESS, ARENA, 0)
        self._step(Step.ADDRESS, CONSTANTS, self._place(schedule.constants.tobytes(), READ_ONLY))
        self._step(Step.ADDRESS, TABLES, self._place(schedule.tables.tobytes(), READ_ONLY))
        for place, offset in enumerate((*inputs, *outputs), FIRST_TENSOR):
            self._step(Step.ADDRESS, place, offset)
        self._add_calls(run, program.steps, schedule.steps, sizes)
        self._step(Step.PROTECT, start, len(self._memory) - start, WRITABLE)

    def _add_calls(self, run, launches, steps, sizes):
        for launch, step in zip(launches, steps, strict=True):
            if isinstance(step, BoundLoop):
                # A script cannot branch, but turns after the flag has fallen do nothing.
                for turn in range(step.count if step.flag is None else 8):
                    self._step(Step.COUNT, step.counter, turn)
                    self._add_calls(run, launch.body, step.body, sizes)
                continue
            pieces = min(max(step.items, 0), 3 if self._placement == "odd" else 1)
            cuts = [step.items * piece // pieces for piece in range(pieces, 0, -1)]
            for end, begin in pairwise([*cuts, 0]):
                local = self._place(POISON * round_up(sizes(launch.local_bytes)))
                run.calls.append((len(self._words) + 2, step.name))
                kernel = list(self._kernels).index(step.kernel)
                self._step(Step.CALL, NOT_RUN, kernel, begin, end, local, *step.parameters)

    def _place(self, contents, access=WRITABLE, shift=0):
        """Append the bytes between two forbidden pages, and give their offset."""
        start, span = len(self._memory) + PAGE, round_up(len(contents) + shift, PAGE)
        before = span - len(contents) if self._placement == "end" else shift
        self._memory += (POISON * (PAGE + before) + contents).ljust(span + 2 * PAGE, POISON)
        self._step(Step.PROTECT, start - PAGE, span + 2 * PAGE, FORBIDDEN)
        self._step(Step.PROTECT, start, span, access)
        return start + before

    def _step(self, kind, *operands):
        self._words += kind, len(operands), *operands
