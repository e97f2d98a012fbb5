import ctypes
import shutil
import subprocess

import llvmlite.binding as llvm
import numpy as np
import pytest

from nnweave.compiler.dsl import Pointer
from nnweave.ir.types import float32, int64
from nnweave_cpu.isa import ISAS, Target
from nnweave_cpu.llvm.function import LlvmFunction
from nnweave_cpu.llvm.system import call
from nnweave_cpu.platform.code_memory import map_code
from nnweave_cpu.platform.processor import X86_FEATURES, host_processor, host_target
from nnweave_cpu.runtime import elf
from nnweave_cpu.runtime.codegen import compile_object, link


def write_ramp(name, slope, target):
    """Needs an aligned constant and a function of the process."""
    k = LlvmFunction(name, [Pointer, int64], int64, target)
    numbers = k.arguments[0].view(float32)
    numbers.store(numbers.load(4) + k.lane_numbers(4).astype(float32) * slope)
    k.ret(call(k, "labs", k.arguments[1]))
    return k


@pytest.mark.parametrize("loader", ["elf", "llvm"])
def test_both_loaders_give_working_code(loader):
    target, slopes = host_target("portable"), {f"ramp{slope}": slope for slope in (2, 3, 5)}
    if loader == "elf" and target.system == "darwin":
        pytest.skip("only LLVM loads this system's objects")
    objects = [compile_object(target, write_ramp(*item, target)) for item in slopes.items()]
    if loader == "elf":
        image, offsets = elf.link(objects)
        code = map_code(image)
        addresses = {name: code.address + offset for name, offset in offsets.items()}
    else:
        code, addresses = link(objects, list(slopes))
    signature = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_void_p, ctypes.c_int64)
    for name, slope in slopes.items():
        numbers = np.ones(4, np.float32)
        assert signature(addresses[name])(numbers.ctypes.data, -7) == 7
        np.testing.assert_array_equal(numbers, 1 + np.arange(4) * slope)


@pytest.mark.skipif(not shutil.which("ld.lld"), reason="ld.lld is not installed")
def test_arm_objects_are_linked_as_by_lld(tmp_path):
    target = Target("aarch64-unknown-linux-gnu", "generic", ISAS["neon"].features, ISAS["neon"])
    k = LlvmFunction("ramps", [Pointer], int64, target)
    numbers = k.arguments[0].view(float32)
    for step in range(300):  # the constants span pages
        lanes = 4 if step % 3 else 2
        (numbers + 4 * step).store(k.lane_numbers(lanes).astype(float32) * (step + 0.37))
    k.ret(k.constant(0))
    (tmp_path / "k.o").write_bytes(code := compile_object(target, k))
    script = "SECTIONS { .all 0 : { BYTE(0) *(.text .rodata*) } /DISCARD/ : { *(.eh_frame) } }"
    (tmp_path / "script").write_text(script)
    options = "-O0", "--no-relax", "--oformat=binary", "--entry=ramps", "--script=script"
    subprocess.run(["ld.lld", *options, "k.o", "-o", "image"], cwd=tmp_path, check=True)
    expected = (tmp_path / "image").read_bytes()
    assert len(expected) > 4096 and elf.link([code])[0].startswith(expected)


@pytest.mark.parametrize("triple", ["arm64-apple-darwin", "x86_64-apple-darwin"])
def test_other_objects_are_left_to_llvm(triple):
    target = Target(triple, "generic", frozenset(), ISAS["portable"])
    with pytest.raises(elf.NeedsLinker):
        elf.link([compile_object(target, write_ramp("ramp", 2, target))])


@pytest.mark.skipif(host_target().architecture != "x86_64", reason="LLVM misses Arm's features")
@pytest.mark.parametrize("is_listed", [True, False], ids=["as it is", "as on Windows"])
def test_the_processor_is_what_llvm_finds(monkeypatch, is_listed):
    if not is_listed:
        monkeypatch.setattr("nnweave_cpu.platform.processor._listed_flags", list)
    found = {name for name, present in llvm.get_host_cpu_features().items() if present}
    assert host_processor.__wrapped__()[1] & X86_FEATURES == found & X86_FEATURES


def test_every_x86_feature_in_use_can_be_detected():
    assert all(
        isa.features <= X86_FEATURES for isa in ISAS.values() if isa.architecture == "x86_64"
    )
