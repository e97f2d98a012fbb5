"""The place of a line's extreme."""

from functools import partial

from nnweave.compiler.dsl import Index, Register
from nnweave.compiler.kernels import Fold, Line, LineKernel
from nnweave.ir import index_dtype, int64
from nnweave.lazy import dataclass
from nnweave_cpu.kernels.reduce import LineFold
from nnweave_cpu.kernels.writer import Writer


@dataclass(frozen=True)
class ArgExtreme(LineKernel):
    """One pass finds the extreme, and a second its place."""

    largest: bool
    last: bool

    def emit_line(self, k: Writer, extent: Index, lines: list[Line]) -> None:
        source, target = lines
        lanes = k.isa.lanes
        extremes = LineFold(k, Fold("max" if self.largest else "min", source.dtype), lanes)
        extremes.take(extent, partial(source.vector, lanes))
        extreme = extremes.total()
        dtype = index_dtype(self.space[-1])
        among = Fold("max" if self.last else "min", dtype)  # the places that hold the extreme

        def places_of_extreme(index: Index, count: Index) -> Register:
            values = source.vector(lanes, index, count)
            is_extreme = values.equals(extreme)
            if values.dtype.kind == "f":
                is_extreme |= values.is_nan()  # if there is one, the extreme is NaN
            places = k.lane_numbers(lanes, dtype) + k.as_register(index).astype(dtype)
            return k.select(is_extreme, places, among.identity(k, lanes))

        found = LineFold(k, among, lanes, partials=1)
        found.take(extent, places_of_extreme)
        target[0] = found.total().astype(int64)
