"""Shows each kernel of a model against what this machine can do on one thread.

A kernel's bound is the longer of its multiply-adds at the measured peak and its bytes at the
bandwidth measured on as much memory as the model touches. Winograd kernels count the products that
they really do. Set NNWEAVE_LARGE_MODELS to include the large models.
"""

import ctypes
import timeit
from functools import cache

import numpy as np

import nnweave
from benchmarks import timing
from nnweave.compiler import aligned_bytes
from nnweave.compiler.dsl import Pointer
from nnweave.ir.types import float32, int64
from nnweave_builtin.observers import Profiler
from nnweave_cpu.isa import Dot
from nnweave_cpu.llvm import primitives
from nnweave_cpu.llvm.function import LlvmFunction
from nnweave_cpu.platform.processor import host_target
from tests.support import corpus
from tests.support.native_kernels import load_library

CHAINS = 12
STEPS = 100_000
RUNS = 20
FLOAT = Dot(float32, float32, float32)


def seconds(write, memory, count):
    """The best time of a generated function of a pointer and a count."""
    k = LlvmFunction("probe", [Pointer, int64], None, host_target())
    write(k, *k.arguments)
    k.ret()
    library = load_library(k.target, {"probe": lambda: k}, None)
    call = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_int64)(library.address("probe"))
    return min(timeit.repeat(lambda: call(memory.ctypes.data, count), number=1, repeat=RUNS))


@cache
def peak(dot):
    """Multiply-adds a second, with weights in registers and activations in the nearest cache."""
    lanes = dot.lanes(host_target().isa)
    width = lanes * dot.group

    def write(k, memory, steps):
        sums = [k.variable(k.constant(0, dot.accumulator, lanes)) for _ in range(CHAINS)]
        weights = memory.view(dot.weight).load(width)
        with k.loop(steps) as step:
            line = memory.view(dot.activation) + (step & 1) * width
            for n, total in enumerate(sums):
                x = (line + n * width).load(width)
                total.value = primitives.in_order(
                    primitives.dot(total.value, x, weights, dot.saturates)
                )
        for n, total in enumerate(sums):
            (memory.view(dot.accumulator) + n * lanes).store(total.value)

    return STEPS * CHAINS * width / seconds(write, aligned_bytes(4096), STEPS)


def bandwidth(size):
    """Bytes a second when reading this much memory again and again."""

    def write(k, memory, count):
        floats, lanes = memory.view(float32), 4 * k.isa.lanes
        total = k.variable(k.constant(0, float32, lanes))
        with k.loop(count, step=lanes) as index:
            total.value += (floats + index).load(lanes)
        floats.store(total.value)

    memory = aligned_bytes(size + 256)
    memory.fill(0)  # untouched pages would all be one page
    return size / seconds(write, memory, size // 4)


def kernel_peak(name):
    """That of the fastest arithmetic that a kernel's name mentions."""
    dots = [dot for dot in host_target().isa.dots if str(dot.activation) in name.split()]
    return max(map(peak, dots or [FLOAT]))


def table(model):
    profiler = Profiler()
    session = nnweave.load(corpus.find(model), threads=1, observers=[profiler])
    inputs, runs = corpus.sample_inputs(model), []
    for _ in range(RUNS):
        profiler.clear()
        session.run(*inputs)
        runs.append(profiler.rows())
    speed = bandwidth(int(sum(row.bytes for row in runs[0])) + 4096)
    rows, spent, least = [], 0, 0
    for repeats in zip(*runs, strict=True):
        row = min(repeats, key=lambda row: row.time_ns)
        compute, memory = row.flops / 2 / kernel_peak(row.name) * 1e9, row.bytes / speed * 1e9
        bound = max(compute, memory)
        spent, least = spent + row.time_ns, least + bound
        operators = " ".join(str(origin.index) for origin in row.origins[:6])
        limit = "compute" if compute >= memory else "memory"
        rows.append([operators, row.name, limit, *cells(row.time_ns, bound)])
    rows.append(["All", "", "", *cells(spent, least)])
    header = ["Operators", "Kernel", "Bound by", "µs", "Bound, µs", "Share of bound"]
    return f"{model}, at {speed / 1e9:.0f} GB/s\n\n{timing.markdown_table(header, rows, 3)}"


def cells(spent, bound):
    return [f"{spent / 1e3:,.1f}", f"{bound / 1e3:,.1f}", f"{bound / max(spent, 1):.0%}"]


def main():
    options = timing.argument_parser(__doc__).parse_args()
    for dot in (FLOAT, *host_target().isa.dots):
        print(f"{np.dtype(dot.activation)} peak: {peak(dot) / 1e9:.0f} G multiply-adds a second")
    print(f"Memory: {bandwidth(512 << 20) / 1e9:.0f} GB/s")
    for model in corpus.model_names():
        if timing.is_selected(model, options.words):
            print(f"\n{table(model)}")


if __name__ == "__main__":
    main()
