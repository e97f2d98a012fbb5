"""The register tile of a product with packed weights: some rows of activations, by one panel."""

from functools import reduce

from nnweave.compiler.dsl import Index, Pointer, Register, Variable, numeric
from nnweave.compiler.kernels import QUAD, PanelLayout, Run
from nnweave.ir import float32, int8, int32, uint8
from nnweave.lazy import dataclass
from nnweave_cpu.isa import Dot
from nnweave_cpu.kernels.panel_operand import LEVELS, OperandLayout
from nnweave_cpu.kernels.panel_source import PanelSource
from nnweave_cpu.llvm import primitives

_INT16_MAX = 2**15 - 1
_Grid = list[list[Register]]
"""A register for each row and each vector of channels."""


def zero_of_codes(layout: PanelLayout, dot: Dot | None) -> int:
    """The layout's zero point, for the codes as `dot` takes them."""
    return layout.zero - 128 * _takes_signed_codes(layout, dot)


def _takes_signed_codes(layout: PanelLayout, dot: Dot | None) -> bool:
    return layout.bits == 8 and dot is not None and dot.activation == int8


@dataclass(frozen=True)
class PanelTile:
    source: PanelSource
    operand: OperandLayout
    dot: Dot | None
    """The product of bytes, if the activations are rounded."""
    height: int

    def multiply(self, rows: Pointer, results: Pointer) -> None:
        """Write `[height, width]` results."""
        k, lanes, layout = self.source.k, self._lanes, self.source.layout
        zeros = k.constant(0, float32, lanes)
        # A single row of floats would wait for its own sums, so each step of a quad has its own.
        splits = QUAD if self.height == 1 and not self.dot else 1
        totals = [
            [k.variable(zeros) for _ in self.source.channels] for _ in range(self.height * splits)
        ]
        add_run = self._add_in_integers if self.dot else self._add_in_floats
        for run in self.source.runs():
            first = rows + run.number * self.operand.record_bytes
            add_run(run, [first + r * self.operand.row_bytes for r in range(self.height)], totals)
        for r in range(self.height):
            for v, channel in enumerate(self.source.channels):
                parts = (row[v].value for row in totals[r :: self.height])
                (results + r * layout.width + channel).store(reduce(Register.__add__, parts))

    @property
    def _lanes(self) -> int:
        return self.source.reader.lanes

    def _add_in_floats(
        self, run: Run, records: list[Pointer], totals: list[list[Variable]]
    ) -> None:
        scalings = {channel: self.source.scaling(run, channel) for channel in self.source.channels}

        def add_quad(quad: Index) -> None:
            self.source.prefetch(run, quad)
            columns = [run.weights(channel, quad, scalings[channel]) for channel in scalings]
            for step, weights in enumerate(zip(*columns, strict=True)):
                split = totals[step * self.height % len(totals) :]
                for record, row in zip(records, split, strict=False):
                    x = (record.view(float32) + quad * QUAD)[step].splat(self._lanes)
                    for w, total in zip(weights, row, strict=True):
                        total.value = primitives.in_order(numeric.muladd(x, w, total.value))

        quads = self.operand.run // QUAD
        if self.height == 1:
            for index in range(quads):
                add_quad(index)
        else:
            with self.source.k.loop(quads) as quad:
                add_quad(quad)

    def _add_in_integers(
        self, run: Run, records: list[Pointer], totals: list[list[Variable]]
    ) -> None:
        operand, sums = self.operand, self._dots(run, records)
        shared_zero = zero_of_codes(self.source.layout, self.dot) if operand.zero is None else 0
        for v, channel in enumerate(self.source.channels):
            scale, zero, offset = self.source.scaling(run, channel)
            assert scale is not None
            if shared_zero:
                zero = scale.like(shared_zero) if zero is None else zero + shared_zero
            for record, row, row_totals in zip(records, sums, totals, strict=True):
                value = row[v].astype(float32)
                if zero is not None:
                    value = numeric.muladd(-zero, operand.total(record)[0], value)
                value *= scale
                if offset is not None:
                    value = numeric.muladd(offset, operand.total(record)[0], value)
                total = row_totals[v]
                total.value = numeric.muladd(value, operand.scale(record)[0], total.value)

    def _dots(self, run: Run, records: list[Pointer]) -> _Grid:
        """The sums of a run, less the share of a zero point that all codes have."""
        k, dot, lanes = self.source.k, self.dot, self._lanes
        assert dot
        quads = range(self.operand.run // QUAD)
        zeros = k.constant(0, int32, lanes)
        sums = [
            [zeros if self.operand.zero is None else self.operand.total(record)[0].splat(lanes)]
            * len(self.source.channels)
            for record in records
        ]
        if dot.saturates:
            return self._dots_in_words(run, records, sums)
        is_signed = _takes_signed_codes(self.source.layout, dot)
        for quad in quads:
            self.source.prefetch(run, quad)
            codes = [run.codes(channel, quad) for channel in self.source.channels]
            codes = [(w ^ 0x80808080 if is_signed else w).view(dot.activation) for w in codes]
            for record, row in zip(records, sums, strict=True):
                x = self._activations(record, quad)
                for v, w in enumerate(codes):
                    # The codes are x86's unsigned operand, and Arm's whole vector.
                    operands = (x, w) if dot.activation == int8 else (w, x)
                    row[v] = primitives.in_order(primitives.dot(row[v], *operands, False))
        return sums

    def _dots_in_words(self, run: Run, records: list[Pointer], sums: _Grid) -> _Grid:
        """Without a fused dot product, sums stay in 16 bits for as long as those hold them."""
        bits, quads = self.source.layout.bits, self.operand.run // QUAD
        parts = [(0, 4), (4, 4)] if bits == 8 else [(0, bits)]  # whole bytes would saturate
        for place, width in parts:
            together = min(_INT16_MAX // (2 * LEVELS * (2**width - 1)), quads)
            for first in range(0, quads, together):
                words: dict[tuple[int, int], Register] = {}
                for quad in range(first, min(first + together, quads)):
                    if not place:
                        self.source.prefetch(run, quad)
                    codes = [run.codes(channel, quad) for channel in self.source.channels]
                    if width < bits:
                        codes = [w >> place & 0x0F0F0F0F for w in codes]
                    for r, record in enumerate(records):
                        x = self._activations(record, quad)
                        for v, w in enumerate(codes):
                            pairs = primitives.pair_sums(w.view(uint8), x)
                            pairs = pairs + words[r, v] if quad > first else pairs
                            words[r, v] = primitives.in_order(pairs)
                for (r, v), pairs in words.items():
                    sums[r][v] = primitives.dot(sums[r][v], pairs, pairs.like(2**place), False)
        return sums

    def _activations(self, record: Pointer, quad: int) -> Register:
        return record.view(int32)[quad].splat(self._lanes).view(int8)
