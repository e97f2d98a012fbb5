"""What this machine's processor can do, in LLVM's names; where possible without importing LLVM."""

import ctypes
import os
import sys
from contextlib import suppress
from dataclasses import replace
from functools import cache
from pathlib import Path

import numpy as np

from nnweave.errors import BackendUnavailable
from nnweave.platform import sysctl
from nnweave_cpu.isa import ISAS, Core, Target
from nnweave_cpu.platform.code_memory import map_code
from nnweave_cpu.platform.forks import in_llvm

# LLVM's name, Linux's, and NumPy's if every version has one. An instruction set's features go here.
_X86_FEATURES = (
    ("sse4.1", "sse4_1", "SSE41"),
    ("avx", "avx", "AVX"),
    ("avx2", "avx2", "AVX2"),
    ("fma", "fma", "FMA3"),
    ("f16c", "f16c", "F16C"),
    ("bmi", "bmi1", None),
    ("bmi2", "bmi2", None),
    ("avxvnni", "avx_vnni", None),
    ("avx512f", "avx512f", "AVX512F"),
    ("avx512bw", "avx512bw", "AVX512BW"),
    ("avx512dq", "avx512dq", "AVX512DQ"),
    ("avx512vl", "avx512vl", "AVX512VL"),
    ("avx512vnni", "avx512_vnni", "AVX512VNNI"),
)
X86_FEATURES = frozenset(name for name, _, _ in _X86_FEATURES)
_AT_HWCAP, _AT_HWCAP2 = 16, 26
# LLVM's name, its place among Linux's capabilities, and macOS's name. LLVM does not report these.
_ARM_FEATURES = (
    ("fullfp16", _AT_HWCAP, 10, "hw.optional.arm.FEAT_FP16"),
    ("dotprod", _AT_HWCAP, 20, "hw.optional.arm.FEAT_DotProd"),
    ("i8mm", _AT_HWCAP2, 13, "hw.optional.arm.FEAT_I8MM"),
)
_WINDOWS = "x86_64-pc-windows-elf"
"""Windows's calling convention and stack probes, in the object format that we load ourselves."""
_EAX, _EBX, _ECX = 0, 3, 1
_LEAF_7_BITS = {"bmi": (0, _EBX, 3), "bmi2": (0, _EBX, 8), "avxvnni": (1, _EAX, 4)}
"""The features that NumPy does not report: subleaf, register and bit."""
_SECOND_CACHE_LEAF = 0x80000006
_AMD = int.from_bytes(b"Auth", "little")


@cache
def host_target(isa_name: str | None = None) -> Target:
    """This machine, with its best instruction set or a lower one."""
    usable = host_isas()
    name = usable[0] if isa_name in (None, "", "native") else isa_name
    if name not in usable:
        raise BackendUnavailable(f'this CPU cannot run "{isa_name}"; it runs {", ".join(usable)}')
    return Target(host_processor()[0], "generic", ISAS[name].features, ISAS[name])


@cache
def tuned(target: Target) -> Target:
    """A target from `host_target`, with what this machine tells of its cores.

    No cache key holds that, so a cache serves every machine with the same instruction set.
    """
    core = Core()
    if "avx2" in target.features:  # else the processor may be no x86, or lack the leaves
        with suppress(OSError):
            found = _cpuid(_SECOND_CACHE_LEAF, 0, _ECX) >> 16 << 10
            core = Core(cache_bytes=max(found, core.cache_bytes))
            # Zen 4 and later. With AVX2's 16 registers, loads would eat what the adders gain.
            if "avx512f" in target.features and _cpuid(0, 0, _EBX) == _AMD:
                core = replace(core, bytes_per_cycle=10, has_spare_adders=True)
    return replace(target, isa=replace(target.isa, core=core))


def host_isas() -> list[str]:
    """The names of the instruction sets that this machine runs, best first."""
    triple, found = host_processor()
    host = Target(triple, "generic", found, ISAS["portable"])
    if host.architecture == "aarch64":
        host = replace(host, features=found | {"neon"})  # part of the base architecture
    return [name for name, isa in ISAS.items() if host.supports(isa)]


@cache
def host_processor() -> tuple[str, frozenset[str]]:
    """The target triple of this process, and the features that it may use."""
    if sys.maxsize < 2**32:
        raise BackendUnavailable("it needs a 64-bit Python")
    if sys.platform == "win32":
        if "AMD64" not in sys.version:  # as `sysconfig` tells
            raise BackendUnavailable("on Windows it needs an x86-64 Python")
        return _WINDOWS, _x86_features()
    match sys.platform, os.uname().machine:
        case "linux", "aarch64":
            return "aarch64-unknown-linux-gnu", _linux_arm_features()
        case "linux", "x86_64":
            return "x86_64-unknown-linux-gnu", _linux_x86_features() or _x86_features()
        case "darwin", "arm64":
            features = (name for name, _, _, key in _ARM_FEATURES if sysctl(key))
            return "arm64-apple-darwin20", frozenset(features)  # the first on this architecture
        case "darwin", "x86_64":
            return "x86_64-apple-darwin20", _x86_features()
    with in_llvm():
        import llvmlite.binding as llvm

        triple, found = llvm.get_process_triple(), llvm.get_host_cpu_features()
    return triple, frozenset(name for name, present in found.items() if present)


def _x86_features() -> frozenset[str]:
    """NumPy has also asked whether the system saves the wide registers."""
    features = {feature for feature, _, name in _X86_FEATURES if name and _numpy_finds(name)}
    if "avx2" in features:  # else the processor may lack the leaf
        with suppress(OSError):  # no code may run here, as the backend will report
            for name, (subleaf, register, bit) in _LEAF_7_BITS.items():
                if _cpuid(7, subleaf, register) >> bit & 1:
                    features.add(name)
    return frozenset(features)


def _cpuid(leaf: int, subleaf: int, register: int) -> int:
    """By a function that takes nothing, and so suits the calling conventions of all systems."""
    code = map_code(
        b"\x53"  # push rbx
        + (b"\xb8" + leaf.to_bytes(4, "little"))  # mov eax, leaf
        + (b"\xb9" + subleaf.to_bytes(4, "little"))  # mov ecx, subleaf
        + b"\x0f\xa2"  # cpuid
        + bytes([0x89, 0xC0 | register << 3])  # mov eax, register
        + b"\x5b\xc3"  # pop rbx; ret
    )
    return int(ctypes.CFUNCTYPE(ctypes.c_uint32)(code.address)())


def _numpy_finds(feature: str) -> bool:
    return bool(np._core._multiarray_umath.__cpu_features__.get(feature))  # type: ignore[attr-defined]


def _linux_arm_features() -> frozenset[str]:
    capabilities = ctypes.CDLL(None).getauxval
    capabilities.argtypes, capabilities.restype = [ctypes.c_ulong], ctypes.c_ulong
    return frozenset(name for name, word, bit, _ in _ARM_FEATURES if capabilities(word) >> bit & 1)


def _linux_x86_features() -> frozenset[str] | None:
    """`None` under an emulator, whose processor NumPy sees but Linux does not list."""
    listed = _listed_flags()
    if any((flag in listed) != _numpy_finds(name) for _, flag, name in _X86_FEATURES if name):
        return None
    return frozenset(feature for feature, flag, _ in _X86_FEATURES if flag in listed)


def _listed_flags() -> list[str]:
    try:
        with Path("/proc/cpuinfo").open(encoding="utf-8") as lines:
            return next((line for line in lines if line.startswith("flags")), "").split()
    except OSError:
        return []
