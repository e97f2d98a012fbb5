"""Where a tile finds a panel's weights: as they are packed, or unpacked once for many tiles."""

from collections.abc import Iterator

from nnweave.compiler import CACHE_LINE
from nnweave.compiler.dsl import Index, Pointer
from nnweave.compiler.kernels import QUAD, SLAB, PanelLayout, PanelReader, Run, Scaling
from nnweave.ir import ceil_div, float32
from nnweave_cpu.kernels.writer import Writer
from nnweave_cpu.llvm import primitives

PREFETCH_BYTES = 8192
"""How far ahead of a run the weights are asked for."""


class PanelSource:
    """The packed panel itself, which a tile unpacks in registers."""

    def __init__(self, k: Writer, layout: PanelLayout, panel: Pointer) -> None:
        self.k, self.layout, self.panel = k, layout, panel
        self.reader = PanelReader(layout, k.isa.lanes, k.target.converts_halves)
        self.channels = range(0, layout.width, k.isa.lanes)
        """The first channel of each vector."""

    @staticmethod
    def local_bytes(layout: PanelLayout) -> int:
        return 0

    def unpack(self) -> None:
        """Fill the thread's own memory, before the first tile."""

    def runs(self) -> Iterator[Run]:
        return self.reader.runs(self.panel)

    def scaling(self, run: Run, channel: int) -> Scaling:
        return run.parameters(channel)

    def prefetch(self, run: Run, quad: Index) -> None:
        """Ask for a quad's share of later weights. All of a run's at once would stall it."""
        layout = self.layout
        run_bytes = ceil_div(layout.panel_bytes * layout.run, layout.depth)
        share = ceil_div(run_bytes * QUAD, layout.run)
        ahead = self.panel + run.number * run_bytes + PREFETCH_BYTES + quad * share
        for line in range(
            -quad * share % CACHE_LINE if isinstance(quad, int) else 0, share, CACHE_LINE
        ):
            primitives.prefetch(ahead + line)


class UnpackedScales(PanelSource):
    """Packed codes, beside scales and offsets in float32. Those of two levels are slow to read."""

    @staticmethod
    def local_bytes(layout: PanelLayout) -> int:
        return 2 * layout.depth // layout.run * layout.width * float32.itemsize

    def unpack(self) -> None:
        for run in self.reader.runs(self.panel):
            for channel in self.channels:
                scale, _, offset = run.parameters(channel)
                for place, value in zip(self._places(run, channel), (scale, offset), strict=True):
                    if value is not None:
                        place.store(value)

    def scaling(self, run: Run, channel: int) -> Scaling:
        scale, offset = (place.load(self.reader.lanes) for place in self._places(run, channel))
        return Scaling(scale, None, offset if self.layout.offsets else None)

    def _places(self, run: Run, channel: int) -> tuple[Pointer, Pointer]:
        scale = self.k.local.view(float32) + run.number * (2 * self.layout.width) + channel
        return scale, scale + self.layout.width


class UnpackedWeights(PanelSource):
    """The whole panel in float32."""

    @staticmethod
    def local_bytes(layout: PanelLayout) -> int:
        return layout.depth * layout.width * float32.itemsize

    def unpack(self) -> None:
        width = self.layout.width
        for run in super().runs():
            rows = self.k.local.view(float32) + run.number * (self.layout.run * width)
            scalings = {channel: run.parameters(channel) for channel in self.channels}
            for quad in range(self.layout.run // QUAD):
                super().prefetch(run, quad)
                for channel, scaling in scalings.items():
                    for step, w in enumerate(run.weights(channel, quad, scaling), quad * QUAD):
                        (rows + step * width + channel).store(w)

    def runs(self) -> Iterator[Run]:
        width, blocks, group = self.layout.width, self.layout.depth // SLAB, self.layout.run
        floats = PanelLayout(width=width, blocks=blocks, group=group, bits=32, floats="float32")
        return self.reader._replace(layout=floats).runs(self.k.local)

    def prefetch(self, run: Run, quad: Index) -> None:
        """Nothing to do: the unpacked floats are in the cache."""
