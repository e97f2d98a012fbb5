"""Kernels that give a number of rows which depends on the data. Each is a single item."""

from collections.abc import Sequence
from functools import reduce
from operator import mul
from typing import NamedTuple

from nnweave.compiler import Access
from nnweave.compiler.dsl import Index, Pointer, Register, Variable, numeric
from nnweave.compiler.kernels import Heap, Kernel
from nnweave.ir import Dim, Shape, float32, int32, int64, product
from nnweave.lazy import dataclass
from nnweave_cpu.kernels.writer import Writer
from nnweave_cpu.llvm import primitives


@dataclass(frozen=True)
class Selection(Kernel):
    """Writes positions in `space` to dense `rows`, which have room for all, and their `count`."""

    space: Shape
    inputs: tuple[Access, ...]
    rows: Access
    count: Access

    @property
    def items(self) -> Dim:
        return 1

    @property
    def cycles(self) -> Dim:
        return 2 * product(self.space)

    def _append(self, k: Writer, count: Variable, position: Sequence[Index]) -> None:
        for axis, index in enumerate(position):
            k.start(self.rows, [count.value])[axis] = index
        count.value += 1


@dataclass(frozen=True)
class NonZero(Selection):
    def emit(self, k: Writer) -> None:
        (flags,), count = self.inputs, k.variable(0)
        *outer, extent = k.sizes(self.space) or [1]
        lanes = k.isa.lanes
        scratch = k.stack_array(int32, lanes)
        with k.loop(reduce(mul, outer, 1)) as line:
            leading = k.position(line, outer)
            row, step = k.start(flags, leading), k.size(flags.strides[-1] if self.space else 0)
            for start, used in k.strips(extent, lanes):
                found = (row + start * step).load(lanes, used, step)
                with k.when(numeric.any_lane(found)):
                    scratch.store(primitives.compress(k.lane_numbers(lanes), found))
                    total = numeric.across(found.astype(int32), Register.__add__)
                    with k.loop(total.astype(int64)) as n:
                        position = [*leading, start + scratch[n].astype(int64)]
                        self._append(k, count, position[: len(self.space)])
        k.start(self.count).store(count.value)


@dataclass(frozen=True)
class NonMaxSuppression(Selection):
    """The space is that of the scores. Candidates wait in a heap, since few are ever taken."""

    @property
    def local_bytes(self) -> Dim:
        return self.space[2] * (int64.itemsize + len(_Box._fields) * float32.itemsize)

    def emit(self, k: Writer) -> None:
        batches, classes, size = k.sizes(self.space)
        boxes, scores, *options = self.inputs
        limit, overlap, threshold = (k.start(option).load() for option in options)
        waiting, count = k.local.view(int64), k.variable(0)
        # One array for each field of the boxes that were taken.
        taken = [(waiting + size).view(float32) + size * n for n in range(len(_Box._fields))]
        with k.loop(batches) as batch, k.loop(classes) as label:

            def score(box: Index) -> Register:
                return k.start(scores, [batch, label, box]).load()

            def is_better(a: Register, b: Register) -> Register:
                return (score(a) > score(b)) | (score(a).equals(score(b)) & (a < b))

            left, chosen = k.variable(0), k.variable(0)
            with k.loop(size) as box, k.when(score(box) > threshold):
                waiting[left.value] = box
                left.value += 1
            heap = Heap(k, waiting, is_better)
            heap.build(left.value)
            with k.loop_while(lambda: (left.value > 0) & (chosen.value < limit)):
                best = heap.pop(left.value)
                left.value -= 1
                parts = _measure([k.start(boxes, [batch, best, n]).load() for n in range(4)])
                with k.when(~_is_covered(k, parts, taken, chosen.value, overlap)):
                    for column, part in zip(taken, parts, strict=True):
                        column[chosen.value] = part
                    chosen.value += 1
                    self._append(k, count, [batch, label, best])
        k.start(self.count).store(count.value)


class _Box(NamedTuple):
    top: Register
    left: Register
    bottom: Register
    right: Register
    area: Register


def _measure(corners: Sequence[Register]) -> _Box:
    """A box from any two opposite corners."""
    y1, x1, y2, x2 = corners
    top, left = numeric.lesser(y1, y2), numeric.lesser(x1, x2)
    bottom, right = numeric.greater(y1, y2), numeric.greater(x1, x2)
    return _Box(top, left, bottom, right, area=(bottom - top) * (right - left))


def _common_length(
    start: Register, stop: Register, other_start: Register, other_stop: Register
) -> Register:
    length = numeric.lesser(stop, other_stop) - numeric.greater(start, other_start)
    return numeric.clamp(length, low=0, high=None)


def _is_covered(
    k: Writer, box: _Box, taken: Sequence[Pointer], count: Register, overlap: Register
) -> Register:
    """Whether one of the `count` boxes that were taken overlaps `box` by more than `overlap`."""
    lanes = k.isa.lanes
    start, covered = k.variable(0), k.variable(count < 0)
    with k.loop_while(lambda: ~covered.value & (start.value < count)):
        used = k.minimum(count - start.value, lanes)
        other = _Box(*((column + start.value).load(lanes, used) for column in taken))
        height = _common_length(other.top, other.bottom, box.top, box.bottom)
        width = _common_length(other.left, other.right, box.left, box.right)
        shared = height * width
        too_close = shared / (other.area + box.area - shared) > overlap
        covered.value = numeric.any_lane(too_close & k.first_lanes(used, lanes))
        start.value += lanes
    return covered.value
