"""Microcontrollers under qemu, which run exported objects with no operating system."""

from dataclasses import dataclass, replace

import numpy as np

from tests.support.toolchains import DRIVERS, Machine, call, job_table


@dataclass(frozen=True)
class Board(Machine):
    """`emulated` is qemu's command line, and `flags` are the C compiler's."""

    flags: str = ""
    flash: int = 0
    ram: int = 0
    ram_bytes: int = 4 << 20
    vectors: int = 0

    @property
    def compiler(self):
        return "arm-none-eabi-gcc" if "thumb" in self.triple else "riscv64-unknown-elf-gcc"

    def answer(self, jobs, objects, folder, given, fences):
        (folder / "jobs.h").write_text(job_table(jobs))
        (folder / "in").write_bytes(given)
        places = {"VECTORS": self.vectors, "FLASH": self.flash, "RAM": self.ram}
        symbols = [
            f"-Wl,--defsym={k}={v}" for k, v in (places | {"RAM_BYTES": self.ram_bytes}).items()
        ]
        sources = DRIVERS / "bare.c", *objects, "-lgcc"
        options = (
            "-O1",
            "-w",
            "-ffreestanding",
            "-nostdlib",
            "-I.",
            *symbols,
            "-T",
            DRIVERS / "bare.ld",
        )
        call(self.compiler, *self.flags.split(), *options, *sources, "-o", "program", cwd=folder)
        call(*self.launcher, cwd=folder, timeout=600)
        return (folder / "out").read_bytes()

    @property
    def launcher(self):
        """Runs the program that `run` has linked, in its folder."""
        qemu, *options = self.emulated.split()
        if "system" in qemu:
            options += ["-display", "none", "-nic", "none", "-semihosting", "-kernel"]
        return qemu, *options, "program"


def stack_depths(folder):
    """The bytes that each job of the last `Board.run` used, with the driver's own call."""
    return np.fromfile(folder / "stack", np.uint32).tolist()


def _mps(triple, cpu, board, flags="-mfloat-abi=hard", **memory):
    return Board(triple, cpu, f"qemu-system-arm -M {board}", f"-mcpu={cpu} {flags}", **memory)


_DDR = {"flash": 0x6000_0000, "ram": 0x60C0_0000}
M4 = _mps("thumbv7em-none-eabihf", "cortex-m4", "mps2-an386", flash=0x2100_0000, ram=0x2000_0000)
M7 = _mps("thumbv7em-none-eabihf", "cortex-m7", "mps2-an500", **_DDR)
M55 = _mps("thumbv8.1m.main-none-eabihf", "cortex-m55", "mps3-an547", **_DDR)
# A Cortex-M0, which faults on unaligned words, with more memory than the real board has.
M0 = _mps(
    "thumbv6m-none-eabi",
    "cortex-m0plus",
    f"microbit -global nrf51-soc.flash-size={16 << 20} -global nrf51-soc.sram-size={4 << 20}",
    flags="",
    ram=0x2000_0000,
)
RV32 = Board(
    "riscv32-none-elf",
    "rv32imc",
    "qemu-riscv32 -cpu rv32,f=off,d=off",
    "-march=rv32imac -mabi=ilp32 -Wl,--entry=enter,--no-relax",
    vectors=0x1_0000,
    ram=0x2000_0000,
)
BOARDS = [M4, M7, M55, M0, RV32]
OTHER_ABIS = [
    replace(M4, triple="thumbv7em-none-eabi", flags="-mcpu=cortex-m4"),
    replace(
        M4,
        triple="thumbv7m-none-eabi",
        cpu="cortex-m3",
        flags="-mcpu=cortex-m3",
        emulated="qemu-system-arm -M mps2-an385",
    ),
    replace(
        M55,
        triple="thumbv8m.main-none-eabihf",
        cpu="cortex-m33",
        flags="-mcpu=cortex-m33 -mfloat-abi=hard",
    ),
    replace(
        RV32,
        cpu="rv32imfc",
        emulated="qemu-riscv32 -cpu rv32,d=off",
        flags=RV32.flags.replace("imac -mabi=ilp32", "imafc -mabi=ilp32f"),
    ),
]
