"""What this machine's processor can do, in LLVM's names; where possible without importing LLVM."""

import ctypes
import os
import sys
from dataclasses import replace
from functools import cache
from pathlib import Path

import numpy as np

from nnweave.errors import BackendUnavailable
from nnweave.platform import sysctl
from nnweave_cpu.isa import ISAS, Target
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
    ("dotprod", _AT_HWCAP, 20, "hw.optional.arm.FEAT_DotProd"),
    ("i8mm", _AT_HWCAP2, 13, "hw.optional.arm.FEAT_I8MM"),
)
_WINDOWS = "x86_64-pc-windows-elf"
"""Windows's calling convention and stack probes, in the object format that we load ourselves."""


@cache
def host_target(isa_name: str | None = None) -> Target:
    """This machine, with its best instruction set or a lower one."""
    triple, found = host_processor()
    host = Target(triple, "generic", found, ISAS["portable"])
    if host.architecture == "aarch64":
        host = replace(host, features=found | {"neon"})  # part of the base architecture
    usable = {name: isa for name, isa in ISAS.items() if host.supports(isa)}
    isa = usable.get(isa_name or next(iter(usable)))
    if isa is None:
        raise BackendUnavailable(f'this CPU cannot run "{isa_name}"; it runs {", ".join(usable)}')
    return replace(host, features=isa.features, isa=isa)


def host_processor() -> tuple[str, frozenset[str]]:
    """The target triple of this process, and the features that it may use."""
    if sys.maxsize < 2**32:
        raise BackendUnavailable("it needs a 64-bit Python")
    if sys.platform == "linux":
        if os.uname().machine == "aarch64":
            return "aarch64-unknown-linux-gnu", _linux_arm_features()
        if os.uname().machine == "x86_64" and (features := _linux_x86_features()) is not None:
            return "x86_64-unknown-linux-gnu", features
    with in_llvm():
        import llvmlite.binding as llvm

        triple = llvm.get_process_triple()
    if sys.platform == "darwin" and not triple.startswith("x86_64"):
        return triple, frozenset(name for name, _, _, key in _ARM_FEATURES if sysctl(key))
    if sys.platform == "win32":
        if not triple.startswith("x86_64"):
            raise BackendUnavailable("on Windows it needs an x86-64 Python")
        triple = _WINDOWS
    with in_llvm():
        found = llvm.get_host_cpu_features()
    return triple, frozenset(name for name, present in found.items() if present)


def _linux_arm_features() -> frozenset[str]:
    capabilities = ctypes.CDLL(None).getauxval
    capabilities.argtypes, capabilities.restype = [ctypes.c_ulong], ctypes.c_ulong
    return frozenset(name for name, word, bit, _ in _ARM_FEATURES if capabilities(word) >> bit & 1)


def _linux_x86_features() -> frozenset[str] | None:
    """`None` under an emulator, whose processor NumPy sees but Linux does not list."""
    listed = _listed_flags()
    detected = np._core._multiarray_umath.__cpu_features__  # type: ignore[attr-defined]
    if any((flag in listed) != detected.get(name) for _, flag, name in _X86_FEATURES if name):
        return None
    return frozenset(feature for feature, flag, _ in _X86_FEATURES if flag in listed)


def _listed_flags() -> list[str]:
    try:
        with Path("/proc/cpuinfo").open(encoding="utf-8") as lines:
            return next((line for line in lines if line.startswith("flags")), "").split()
    except OSError:
        return []
