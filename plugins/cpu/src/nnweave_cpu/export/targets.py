"""From a triple and a processor's name to the machine that code is made for."""

import re
from dataclasses import replace
from typing import Any, NamedTuple

from nnweave.errors import ConfigError
from nnweave.hints import unknown
from nnweave_cpu.isa import ISAS, WIDENING, Isa, Target
from nnweave_cpu.platform.processor import host_target, tuned


def _level(name: str, *features: str, **changes: Any) -> Isa:
    isa = ISAS[name]
    return replace(isa, features=isa.features.union(features), **changes)


def _small(name: str, *features: str, lanes: int = 1, registers: int = 14) -> Isa:
    return Isa(name, None, frozenset(features), lanes, registers, dots=(WIDENING,))


_RV64GC = ("m", "a", "f", "d", "c", "unaligned-scalar-mem")

# Each instruction set with the names that --cpu takes for it. The first of an architecture is its
# default: what every such machine runs.
_LEVELS = {
    "x86_64": [
        (ISAS["portable"], "x86-64 portable"),
        (_level("portable", "sse4.1"), "x86-64-v2"),
        (ISAS["avx2"], "x86-64-v3 avx2 haswell skylake znver2 znver3"),
        (ISAS["avxvnni"], "avxvnni alderlake"),
        (ISAS["avx512"], "x86-64-v4 avx512 skylake-avx512"),
        (ISAS["avx512vnni"], "avx512vnni cascadelake icelake-server sapphirerapids znver4 znver5"),
    ],
    "aarch64": [
        (ISAS["neon"], "neon cortex-a35 cortex-a53 cortex-a57 cortex-a72 cortex-a73"),
        (ISAS["neon-dot"], "neon-dot cortex-a55 cortex-a75 cortex-a76 cortex-a77 cortex-a78"),
        (ISAS["neon-dot"], "cortex-x1 neoverse-n1 apple-m1"),
        (ISAS["neon-i8mm"], "neon-i8mm cortex-a510 cortex-a710 cortex-x2"),
        (ISAS["neon-i8mm"], "neoverse-n2 neoverse-v1 neoverse-v2 apple-m2"),
    ],
    "armv7": [
        (
            _level("portable", "neon", "vfp3", dots=(WIDENING,)),
            "neon cortex-a7 cortex-a8 cortex-a9 cortex-a15 cortex-a53 cortex-a72",
        )
    ],
    # Without vectors, its 32 registers hold eight groups of four lanes.
    "riscv64": [(_level("portable", *_RV64GC, registers=8, dots=(WIDENING,)), "rv64gc")],
    "wasm32": [(_level("portable", "simd128", "bulk-memory", "nontrapping-fptoint"), "simd128")],
    "thumbv6m": [(_small("armv6-m", "strict-align", registers=8), "cortex-m0 cortex-m0plus")],
    "thumbv7m": [(_small("armv7-m"), "cortex-m3")],
    "thumbv7em": [
        (_small("dsp", "dsp", "vfp4d16sp"), "cortex-m4"),
        (_small("dsp", "dsp", "fp-armv8d16sp"), "cortex-m7"),
    ],
    "thumbv8m.main": [(_small("dsp", "dsp", "fp-armv8d16sp"), "cortex-m33")],
    "thumbv8.1m.main": [
        (_small("helium", "dsp", "mve", "mve.fp", lanes=4, registers=8), "cortex-m55 cortex-m85")
    ],
    "riscv32": [
        (_small("rv32imc", "m", "c", registers=28), "rv32imc rv32imac"),
        (_small("rv32imfc", "m", "f", "c", registers=28), "rv32imfc rv32imafc"),
    ],
}
_FLOAT_FEATURES = frozenset({"vfp4d16sp", "fp-armv8d16sp"})
_SPELLINGS = {
    "amd64": "x86_64",
    "x86-64": "x86_64",
    "arm64": "aarch64",
    **dict.fromkeys(("arm", "armv7a", "armv7l", "armhf"), "armv7"),
}
_BASE_CPUS = {
    "x86_64": "x86-64",
    "riscv64": "generic-rv64",
    "riscv32": "generic-rv32",
    "wasm32": "mvp",
}
_TRIPLE = re.compile(r"(x86-64|[\w.]+)(?:-(?:(unknown|pc|apple|w64)-)?([a-z0-9_.-]+))?", re.ASCII)


class _Systems(NamedTuple):
    """The operating systems that an architecture is exported for. LLVM aborts on some others."""

    usual: str
    pattern: str
    description: str


_ELF = r"linux(-gnu|-musl|-android\d*)?|(none-)?elf"
_DESKTOP = _Systems(
    "linux-gnu",
    _ELF + r"|(darwin|macosx?|ios)[\d.]*",
    "Linux, Android, macOS, iOS and bare ELF (none-elf)",
)
_WITHOUT_FPU = _Systems("none-eabi", "none-eabi", "none-eabi")
_WITH_FPU = _Systems(
    "none-eabihf", "none-eabi(hf)?", "none-eabihf or, to use no floating-point unit, none-eabi"
)
_SYSTEMS = {
    "x86_64": _Systems(
        "linux-gnu", _DESKTOP.pattern + "|windows-(msvc|gnu)", f"Windows, {_DESKTOP.description}"
    ),
    **dict.fromkeys(("thumbv6m", "thumbv7m"), _WITHOUT_FPU),
    **dict.fromkeys(("thumbv7em", "thumbv8m.main"), _WITH_FPU),
    "thumbv8.1m.main": _Systems("none-eabihf", "none-eabihf", "none-eabihf"),
    "riscv32": _Systems("none-elf", "(none-)?elf", "bare ELF (none-elf)"),
    "aarch64": _DESKTOP,
    "armv7": _Systems(
        "linux-gnueabihf",
        r"linux-(gnu|musl)eabihf|linux-androideabi\d*|none-eabihf",
        "hard-float Linux (linux-gnueabihf), Android and none-eabihf",
    ),
    "riscv64": _Systems("linux-gnu", r"linux(-gnu|-musl)?", "Linux"),
    "wasm32": _Systems("unknown", r"unknown|wasi(p1)?|emscripten", "unknown, wasi and emscripten"),
}


def find_target(triple: str | None = None, cpu: str | None = None) -> Target:
    """With neither, this very machine; with a triple alone, any machine of its architecture."""
    if triple is None and cpu in (None, "native"):
        host = tuned(host_target())
        return replace(host, triple=_host_triple())
    small = (name for name in _LEVELS if name.startswith(("thumb", "riscv32")))
    cores = {core: name for name in small for core in _processors(name)}
    remedy = f"For a microcontroller, give --cpu alone: {', '.join(cores)}"
    if triple == "arm-none-eabi":  # GCC's name for them all
        raise ConfigError(f"the target {triple} names no one architecture. {remedy}")
    architecture, full_triple = _parse(triple or cores.get(cpu or "") or _host_triple())
    processors = _processors(architecture)
    if cpu is not None and cpu not in processors:
        choice = f"{architecture} has no cpu {cpu!r}; it has {', '.join(processors)}"
        if not triple:
            choice += ". For another architecture, give --target"
        raise ConfigError(f"{choice}. {remedy}" if cpu in cores or not triple else choice)
    isa = processors[cpu or next(iter(processors))]
    if full_triple.endswith("none-eabi"):
        isa = replace(isa, features=isa.features - _FLOAT_FEATURES)
    return Target(full_triple, _BASE_CPUS.get(architecture, "generic"), isa.features, isa)


def _host_triple() -> str:
    """A session on Windows loads ELF objects, which no linker there takes."""
    return host_target().triple.replace("windows-elf", "windows-msvc")


def _processors(architecture: str) -> dict[str, Isa]:
    return {name: isa for isa, names in _LEVELS[architecture] for name in names.split()}


def _parse(triple: str) -> tuple[str, str]:
    """The architecture, and the triple with every part in the place where LLVM looks for it."""
    if not (parts := _TRIPLE.fullmatch(triple)):
        raise ConfigError(f"the target must be a triple such as aarch64-linux-gnu, not {triple!r}")
    spelling, vendor, system = parts.groups()
    if (architecture := _SPELLINGS.get(spelling, spelling)) not in _LEVELS:
        raise ConfigError(f"the target {triple}: {unknown('architecture', spelling, _LEVELS)}")
    systems = _SYSTEMS[architecture]
    system = {"mingw32": "windows-gnu", "windows": "windows-msvc"}.get(system, system)
    if not re.fullmatch(systems.pattern, system := system or systems.usual):
        raise ConfigError(f"the target {triple}: {architecture} code is for {systems.description}")
    return architecture, f"{architecture}-{vendor or 'unknown'}-{system}"
