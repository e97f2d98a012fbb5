"""Links exported objects with a C toolchain or for Node, and runs them, emulated where need be."""

import json
import shutil
import subprocess
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np
import pytest

from nnweave_cpu.export.targets import find_target
from nnweave_cpu.platform.processor import host_target

STRICT = ("-std=c11", "-Wall", "-Wextra", "-Werror", "-pedantic")
DRIVERS = Path(__file__).with_name("drivers")


@dataclass(frozen=True)
class Job:
    """An object, with the inputs of some runs in a row and arrays shaped like a run's outputs."""

    name: str
    code: bytes
    arena_bytes: int
    has_state: bool
    feeds: list
    outputs: list

    @staticmethod
    def of(exported, feeds):
        it = exported.interface
        outputs = [np.empty(spec.shape, spec.dtype) for spec in it.outputs]
        return Job(it.name, exported.code, it.arena_bytes, it.has_state, feeds, outputs)

    @property
    def sizes(self):
        return [array.nbytes for array in (*self.feeds[0], *self.outputs)]


def call(*command, **options):
    if not shutil.which(str(command[0])):
        pytest.skip(f"{command[0]} is not installed; see .ci/run")
    done = subprocess.run(list(map(str, command)), capture_output=True, **options)
    assert done.returncode == 0, f"{command[0]}: {done.returncode}\n{done.stderr.decode()[-2000:]}"
    return done.stdout


@dataclass(frozen=True)
class Machine:
    """`emulated` is a processor with no more than the target's features, so that others fault."""

    triple: str | None
    cpu: str | None = None
    emulated: str = ""

    def __str__(self):
        return (
            "-".join(filter(None, (self.target.architecture, self.cpu))) if self.triple else "host"
        )

    @cached_property
    def target(self):
        return find_target(self.triple, self.cpu)

    @property
    def compiler(self):
        return f"{self.triple}-gcc" if self.triple else "gcc"

    @property
    def launcher(self):
        qemu = f"qemu-{self.target.architecture.removesuffix('v7')}"
        return (qemu, "-cpu", self.emulated) if self.emulated else ()

    @property
    def needs_bochs(self):
        return not (self.emulated or host_target().supports(self.target.isa))

    def require(self):
        if self.needs_bochs:
            pytest.skip(f"neither this processor nor qemu runs {self.cpu}")

    def run(self, jobs, folder, fences=("start", "end")):
        """For each job, the outputs of each run."""
        objects = [folder / f"{job.name}.o" for job in jobs]
        for job, path in zip(jobs, objects, strict=True):
            path.write_bytes(job.code)
        given = b"".join(x.tobytes() for job in jobs for feed in job.feeds for x in feed)
        stream = memoryview(self.answer(jobs, objects, folder, given, fences))

        def take(like):
            nonlocal stream
            taken, stream = stream[: like.nbytes], stream[like.nbytes :]
            return np.frombuffer(taken, like.dtype).reshape(like.shape)

        return [[list(map(take, job.outputs)) for _ in job.feeds] for job in jobs]

    def answer(self, jobs, objects, folder, given, fences):
        """The bytes of all outputs, for those of all inputs."""
        if self.target.architecture == "wasm32":
            return self._run_in_node(jobs, objects, folder, given)
        (folder / "jobs.h").write_text(job_table(jobs))
        launcher, program = self.launcher, self.link("fenced.c", objects, folder)
        answer, *others = (call(*launcher, program, fence, input=given) for fence in fences)
        assert all(other == answer for other in others), "the result depends on the addresses"
        return answer

    def link(self, driver, objects, folder):
        program = folder / "program"
        call(self.compiler, "-static", f"-I{folder}", DRIVERS / driver, *objects, "-o", program)
        return program

    def _run_in_node(self, jobs, objects, folder, given):
        module = folder / "models.wasm"
        call("wasm-ld", "--no-entry", "--stack-first", "--export-all", *objects, "-o", module)
        table = [[j.name, j.arena_bytes, len(j.feeds), len(j.feeds[0]), j.sizes] for j in jobs]
        return call("node", DRIVERS / "run.mjs", module, json.dumps(table), input=given)


def job_table(jobs):
    functions, rows = [], []
    for job in jobs:
        name, count = job.name, len(job.sizes) + 1
        functions += [
            f"int {name}_run({', '.join(['void *'] * count)}); void {name}_reset(void *);",
            f"static int {name}(void **p) "
            f"{{ return {name}_run({', '.join(f'p[{i}]' for i in range(count))}); }}",
        ]
        reset = f"{name}_reset" if job.has_state else 0
        sizes = ", ".join(map(str, (job.arena_bytes, *job.sizes)))
        counts = f"{len(job.feeds)}, {len(job.feeds[0])}, {count}"
        rows.append(f'{{"{name}", {name}, {reset}, {counts}, (size_t[]){{{sizes}}}}},')
    return "\n".join([*functions, "static struct job jobs[] = {", *rows, "};"])


HOST = Machine(None)
ARM64 = [
    Machine("aarch64-linux-gnu", "neon", "cortex-a53"),
    Machine("aarch64-linux-gnu", "neon-dot", "cortex-a76"),
    Machine("aarch64-linux-gnu", "neon-i8mm", "max,sve=off"),
]
PORTABLE = [
    Machine("arm-linux-gnueabihf", None, "cortex-a8"),
    Machine("riscv64-linux-gnu", None, "rv64"),
    Machine("wasm32", None, "node"),
]
X86 = [
    Machine("x86_64-linux-gnu", "x86-64", "qemu64,-sse3"),
    Machine("x86_64-linux-gnu", "x86-64-v2", "Nehalem"),
    # qemu has no AVX-512 or VNNI, and its masked loads fault on lanes that are masked off.
    *(Machine("x86_64-linux-gnu", c) for c in ("x86-64-v3", "avxvnni", "x86-64-v4", "avx512vnni")),
]
X86_BY_NAME = {machine.cpu: machine for machine in X86}
