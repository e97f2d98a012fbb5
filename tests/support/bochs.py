"""Runs AVX-512 and VNNI code in Bochs, since qemu knows neither."""

import os
import re

from nnweave_cpu.runtime.codegen import assembly
from tests.support.toolchains import DRIVERS, call

PROCESSORS = {
    "avx2": "corei7_skylake_x",
    "avx512": "corei7_skylake_x",
    "avx512vnni": "corei7_icelake_u",
    "avxvnni": "corei7_icelake_u",
}
CODE, SCRIPT = 0x400000, 0x1000000
BITS = {"b": 8, "w": 16, "d": 32, "q": 64}
_WIDENING_LOAD = re.compile(r"(vpmov[sz]x)(\w)(\w)\t(.*\)), %([xyz])mm(\d+) (\{%k\d\} \{z\})")
SETTINGS = """\
cpu: model={}
megs: 1024
romimage: file=rom.bin
optramimage1: file=ram.bin, address={:#x}
vgaromimage: file=rom.bin
display_library: term
magic_break: enabled=1
speaker: enabled=0
sound: driver=dummy
log: bochs.log
"""


def _adapted(source):
    """The same code, in forms that Bochs 2.7 executes rightly."""
    # It has only AVX-512's encoding of the VNNI instructions.
    source = source.replace("{vex}", "")
    # It scales the short displacements of single bytes and words by the wrong size.
    source = re.sub(r"\t(?=vp(insr|extr)[bw]\t)", "\t{disp32} ", source)
    # It gives 0 for any 16-bit mask that is shifted by 15.
    source = re.sub(
        r"(kshift[lr]w)\t\$15, (%k\d), (%k\d)", r"\1 $14, \2, \3; \1 $1, \3, \3", source
    )
    return _WIDENING_LOAD.sub(_load_then_widen, source)


def _load_then_widen(load):
    """Bochs lets a widening load fault on lanes that are masked off, which processors do not."""
    name, narrow, wide, address, width, number, mask = load.groups()
    register = f"%{'y' if width == 'z' and BITS[wide] == 2 * BITS[narrow] else 'x'}mm{number}"
    return (
        f"vmovdqu{BITS[narrow]} {address}, {register} {mask}\n"
        f"\t{name}{narrow}{wide} {register}, %{width}mm{number} {mask}"
    )


def follow(machine, functions, folder):
    """Follows `script.bin` in the folder, and leaves the results in it."""
    target = machine.target
    sources = [folder / f"{number}.s" for number in range(len(functions))]
    for path, function in zip(sources, functions, strict=True):
        path.write_text(_adapted(assembly(target, function)))
    bare = "-O1", "-ffreestanding", "-nostdlib", "-static", "-fno-pic", "-fno-stack-protector"
    layout = f"-Wl,-Ttext={CODE:#x},--section-start=.rom=0xf0000,--entry=start,--build-id=none"
    driver = f"-DSCRIPT={SCRIPT}", "-I.", DRIVERS / "boot.s", DRIVERS / "script_on_bochs.c"
    call(machine.compiler, *bare, layout, *driver, *sources, "-o", "program", cwd=folder)
    copy = f"{machine.triple}-objcopy", "-Obinary"
    call(*copy, "-j.rom", "program", "rom.bin", cwd=folder)
    call(*copy, "-R.rom", "-R.note*", "program", "ram.bin", cwd=folder)
    ram, script = folder / "ram.bin", (folder / "script.bin").read_bytes()
    ram.write_bytes(ram.read_bytes().ljust(SCRIPT - CODE) + script)
    (folder / "settings").write_text(SETTINGS.format(PROCESSORS[target.isa.name], CODE))
    commands = f'continue\ncontinue\nwritemem "script.bin" {SCRIPT} {len(script)}\nquit\n'
    environment = os.environ | {"TERM": "dumb"}
    call("bochs", "-q", "-f", "settings", cwd=folder, input=commands.encode(), env=environment)
    ram.unlink()
