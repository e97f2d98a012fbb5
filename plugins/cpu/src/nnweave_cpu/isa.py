"""Instruction sets as data. Kernels ask for lanes, registers and features, never for a name."""

from dataclasses import dataclass, replace
from functools import cache

from nnweave.errors import BackendUnavailable
from nnweave.ir import DType
from nnweave.ir.dims import ceil_div
from nnweave.ir.types import int8, int16, int32, uint8
from nnweave_cpu.runtime.host import host_processor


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
    """With two, a register of sums holds a pair of rows of half as many columns."""

    def lanes(self, isa: "Isa") -> int:
        return isa.lanes_of(self.accumulator)


_PAIRS = Dot(int16, int16, int32, group=2, temporaries=1, cycles=0.66)
_SATURATING_QUADS = Dot(uint8, int8, int32, group=4, temporaries=2, cycles=1.0, saturates=True)
_FUSED_PAIRS = Dot(int16, int16, int32, group=2)
_UNSIGNED_QUADS = Dot(uint8, int8, int32, group=4)
_SIGNED_QUADS = Dot(int8, int8, int32, group=4)
_SIGNED_MATRICES = Dot(int8, int8, int32, group=8, rows=2)
WIDENING = Dot(int16, int16, int32)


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

    def lanes_of(self, dtype: DType) -> int:
        """How many sums of this type fill a register. Narrow numbers get no more than others."""
        return self.lanes * 4 // max(dtype.itemsize, 4)

    def fits(self, dot: Dot, height: int, width: int) -> bool:
        """Whether the registers hold a tile of so many rows and vectors, with its operands."""
        height, width = ceil_div(height, dot.rows), width * dot.rows
        # By lane all operands stay, and cores that run in order need room to load ahead.
        operands = height + width + 2 if self.by_lane else min(height, width) + 1
        return height * width + operands + dot.temporaries <= self.registers


_AVX2 = frozenset({"avx", "avx2", "fma", "f16c", "bmi", "bmi2", "sse4.1"})
_AVX512 = _AVX2 | {"avx512f", "avx512bw", "avx512dq", "avx512vl"}
_NEON = frozenset({"neon"})

# Best first within each architecture.
ISAS = {
    isa.name: isa
    for isa in (
        Isa(
            "avx512vnni",
            "x86_64",
            _AVX512 | {"avx512vnni"},
            16,
            32,
            (_UNSIGNED_QUADS, _FUSED_PAIRS),
            roomy=True,
        ),
        Isa("avx512", "x86_64", _AVX512, 16, 32, (_SATURATING_QUADS, _PAIRS), roomy=True),
        Isa(
            "avxvnni",
            "x86_64",
            _AVX2 | {"avxvnni"},
            8,
            16,
            (_UNSIGNED_QUADS, _FUSED_PAIRS),
            roomy=True,
        ),
        Isa("avx2", "x86_64", _AVX2, 8, 16, (_SATURATING_QUADS, _PAIRS), roomy=True),
        Isa(
            "neon-i8mm",
            "aarch64",
            _NEON | {"dotprod", "i8mm"},
            4,
            32,
            (_SIGNED_MATRICES, _SIGNED_QUADS, WIDENING),
            by_lane=True,
        ),
        Isa(
            "neon-dot",
            "aarch64",
            _NEON | {"dotprod"},
            4,
            32,
            (_SIGNED_QUADS, WIDENING),
            by_lane=True,
        ),
        Isa("neon", "aarch64", _NEON, 4, 32, (WIDENING,), by_lane=True),
        Isa("portable", None, frozenset(), 4, 16, (_PAIRS,)),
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
    def converts_halves(self) -> bool:
        """Whether it has instructions between float16 and float32."""
        return "f16c" in self.features or self.architecture == "aarch64"

    def supports(self, isa: Isa) -> bool:
        return isa.architecture in (None, self.architecture) and isa.features <= self.features


@cache
def host_target(isa_name: str | None = None) -> Target:
    """This machine, with its best instruction set or a lower one."""
    triple, found = host_processor()
    host = Target(triple, "generic", found, ISAS["portable"])
    if host.architecture == "aarch64":
        host = replace(host, features=host.features | _NEON)  # part of the base architecture
    usable = {name: isa for name, isa in ISAS.items() if host.supports(isa)}
    isa = usable.get(isa_name or next(iter(usable)))
    if isa is None:
        raise BackendUnavailable(f'this CPU cannot run "{isa_name}"; it runs {", ".join(usable)}')
    return replace(host, features=isa.features, isa=isa)
