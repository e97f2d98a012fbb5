"""Instruction sets as data. Kernels ask for lanes, registers and features, never for a name."""

from functools import partial

from nnweave.ir import Dim, DType, ceil_div, float16, float32, int8, int16, int32, uint8
from nnweave.lazy import dataclass


@dataclass(frozen=True)
class Dot:
    """A multiply-add that sums `group` neighbouring products into each lane."""

    activation: DType
    weight: DType
    accumulator: DType
    group: int = 1
    temporaries: int = 0
    """Registers that it needs beside its operands."""
    cycles: float = 0.5
    saturates: bool = False
    """Whether neighbouring products first meet in an int16, so that weights must be small."""
    rows: int = 1
    """The rows in a register of sums. With 2, it holds half as many columns of each."""
    crosses: bool = False
    """Whether two of every three steps share one multiply, as `kernels.crossed_gemm` explains."""

    @property
    def rounds(self) -> bool:
        """Whether float32 numbers lose digits as its factors."""
        return self.weight.itemsize < float32.itemsize

    def lanes(self, isa: "Isa") -> int:
        return isa.lanes_of(self.accumulator)


_PAIRS = Dot(int16, int16, int32, group=2, temporaries=1, cycles=0.66)
_SATURATING_QUADS = Dot(uint8, int8, int32, group=4, temporaries=2, cycles=1.0, saturates=True)
_FUSED_PAIRS = Dot(int16, int16, int32, group=2)
_UNSIGNED_QUADS = Dot(uint8, int8, int32, group=4)
_SIGNED_QUADS = Dot(int8, int8, int32, group=4)
_SIGNED_MATRICES = Dot(int8, int8, int32, group=8, rows=2)
WIDENING = Dot(int16, int16, int32)
HALVES = Dot(float16, float16, float32, cycles=0.28)
CROSSED_FLOATS = Dot(float32, float32, float32, temporaries=4, cycles=0.36, crosses=True)
CROSSED_PAIRS = Dot(int16, int16, int32, group=2, temporaries=4, cycles=0.36, crosses=True)


@dataclass(frozen=True)
class Core:
    """What cost models know of a processor. Code that is tuned for one is right on any other."""

    cache_bytes: int = 512 << 10
    """The size of the second-level cache. The default is the smallest in common use."""
    bytes_per_cycle: int = 6
    """One core's bandwidth from main memory."""
    has_spare_adders: bool = False
    """Whether vector additions leave the multipliers free."""

    @property
    def far_bytes(self) -> int:
        """The share of the second-level cache that one tensor can count on."""
        return self.cache_bytes * 3 // 8


_ANY_CORE = Core()


@dataclass(frozen=True)
class Isa:
    name: str
    architecture: str | None
    features: frozenset[str]
    """LLVM's names of the features that the code may use."""
    lanes: int
    """How many 32-bit numbers fill a register."""
    registers: int
    dots: tuple[Dot, ...]
    """Integer multiply-adds, fastest first. The last takes any 8-bit tensors."""
    by_lane: bool = False
    """Whether a multiply can take one lane of a register as its factor."""
    roomy: bool = False
    """Whether its machines have cache and memory to spare for keeping integers as floats."""
    core: Core = _ANY_CORE

    @property
    def vector_bytes(self) -> int:
        return 4 * self.lanes

    def lanes_of(self, dtype: DType) -> int:
        """How many sums of this type fill a register. Narrow numbers get no more than others."""
        return max(self.vector_bytes // max(dtype.itemsize, 4), 1)

    def fits(self, dot: Dot, height: int, width: int) -> bool:
        """Whether the registers hold a tile of so many rows and vectors, with its operands."""
        height, width = ceil_div(height, dot.rows), width * dot.rows
        if dot.weight == float16:
            width = ceil_div(width, 2)
        # By lane all operands stay, and cores that run in order need room to load ahead.
        operands = height + width + 2 if self.by_lane else min(height, width) + 1
        if dot.crosses:
            operands = 2 * (width + 1)
        return height * width + operands + dot.temporaries <= self.registers


_AVX2 = frozenset({"avx", "avx2", "fma", "f16c", "bmi", "bmi2", "sse4.1"})
_AVX512 = _AVX2 | {"avx512f", "avx512bw", "avx512dq", "avx512vl"}
_NEON = frozenset({"neon"})
_NEON_DOT = _NEON | {"dotprod", "fullfp16"}

_VNNI_DOTS = (_UNSIGNED_QUADS, _FUSED_PAIRS)
_AVX_DOTS = (_SATURATING_QUADS, _PAIRS)
_NEON_DOTS = (_SIGNED_QUADS, WIDENING)

_avx512 = partial(Isa, architecture="x86_64", lanes=16, registers=32, roomy=True)
_avx2 = partial(Isa, architecture="x86_64", lanes=8, registers=16, roomy=True)
_neon = partial(Isa, architecture="aarch64", lanes=4, registers=32, by_lane=True)

# Best first within each architecture.
ISAS = {
    isa.name: isa
    for isa in (
        _avx512("avx512vnni", features=_AVX512 | {"avx512vnni"}, dots=_VNNI_DOTS),
        _avx512("avx512", features=_AVX512, dots=_AVX_DOTS),
        _avx2("avxvnni", features=_AVX2 | {"avxvnni"}, dots=_VNNI_DOTS),
        _avx2("avx2", features=_AVX2, dots=_AVX_DOTS),
        _neon("neon-i8mm", features=_NEON_DOT | {"i8mm"}, dots=(_SIGNED_MATRICES, *_NEON_DOTS)),
        _neon("neon-dot", features=_NEON_DOT, dots=_NEON_DOTS),
        _neon("neon", features=_NEON, dots=(WIDENING,)),
        Isa("portable", None, frozenset(), lanes=4, registers=16, dots=(_PAIRS,)),
    )
}


@dataclass(frozen=True)
class Target:
    """The machine that code is made for.

    Kernels take their shape from `isa`. Primitives use an instruction only if `features` has it,
    so a kernel shaped for any instruction set can run on any machine.
    """

    triple: str
    cpu: str
    features: frozenset[str]
    isa: Isa

    @property
    def architecture(self) -> str:
        return self.triple.partition("-")[0].replace("arm64", "aarch64")

    @property
    def system(self) -> str:
        """Such as "linux", "darwin" or "windows"."""
        return self.triple.split("-")[2].rstrip("0123456789.")

    @property
    def is_microcontroller(self) -> bool:
        return self.architecture.startswith(("thumb", "riscv32"))

    @property
    def converts_halves(self) -> bool:
        """Whether it has instructions between float16 and float32."""
        return "f16c" in self.features or self.architecture == "aarch64"

    def supports(self, isa: Isa) -> bool:
        return isa.architecture in (None, self.architecture) and isa.features <= self.features


def fitted_lanes(lanes: int, count: Dim) -> int:
    """`lanes`, halved for as long as a vector still holds `count` numbers, if that is known."""
    while isinstance(count, int) and lanes >= 2 * max(count, 1):
        lanes //= 2
    return lanes
