"""Small hand-written kernels and schedules for testing the cpu backend's runtime."""

from dataclasses import replace
from functools import partial

import numpy as np

from nnweave.backend import DirectCall
from nnweave.compiler import (
    ARENA,
    FIRST_TENSOR,
    TABLES,
    Address,
    Launch,
    LaunchList,
    SizeFunction,
    aligned_bytes,
)
from nnweave.compiler.dsl import Pointer
from nnweave.compiler.views import Buffer
from nnweave.ir import Bindings, TensorType
from nnweave.ir.types import int32, int64
from nnweave.limits import Limits
from nnweave.memory import interval_colouring
from nnweave_cpu.llvm.function import LlvmFunction
from nnweave_cpu.llvm.system import address
from nnweave_cpu.platform.processor import host_target
from nnweave_cpu.runtime.binding import bind_execute, bind_run
from nnweave_cpu.runtime.executable import Executable
from nnweave_cpu.runtime.filler import write_fill
from nnweave_cpu.runtime.layouts import FILL
from nnweave_cpu.runtime.library import Library, cached_objects
from nnweave_cpu.runtime.records import empty_pool
from nnweave_cpu.runtime.table import compile_table
from nnweave_cpu.runtime.table_maker import TableMaker

X, Y = FIRST_TENSOR, FIRST_TENSOR + 1
HEAVY = 10**7
"""Cycles that make a call worth sharing and a worker worth waking."""


def write_item_kernel(name, item):
    """A kernel over int64 arrays, whose parameters are the places of two bases and a number."""
    k = LlvmFunction(name, [Pointer, Pointer, int64, int64, Pointer], int32, host_target())
    parameters, bases, begin, end, local = k.arguments
    parameters, bases = parameters.view(int64), bases.view(int64)
    source, result = (k.pointer(bases[parameters[place]], int64) for place in (0, 1))
    with k.loop(end, start=begin) as i:
        item(k, source + i, result + i, parameters[2], bases, local.view(int64))
    k.ret(k.constant(0, int32))
    return k


def add(k, source, result, number, bases, local):
    result[0] = source[0] + number


def add_counter(k, source, result, number, bases, local):
    result[0] = source[0] * 3 + bases[number]


def slow_add(k, source, result, number, bases, local):
    """Counts up in the thread's local memory, so that sharing that would give a wrong sum."""
    local[0] = source[0]
    with k.loop(number):
        local[0] += 1
    result[0] = local[0]


def checked_copy(k, source, result, number, bases, local):
    with k.when(source[0] < 0):
        k.ret(k.constant(1, int32))
    result[0] = source[0]


def mark_thread(k, source, result, number, bases, local):
    slow_add(k, source, result, number, bases, local)
    result[0] = address(local)


SOURCES = {
    item.__name__: partial(write_item_kernel, item.__name__, item)
    for item in (add, add_counter, slow_add, checked_copy, mark_thread)
}


def load_library(target, sources, cache_dir):
    """Link the function that each source writes, whose name is its key."""
    return Library(cached_objects(target, sources, cache_dir), sources, cache_dir)


def load_kernels(cache_dir=None):
    return load_library(
        target := host_target(), SOURCES | {FILL: partial(write_fill, target)}, cache_dir
    )


def step(kernel, source, result, number, items, cycles=1):
    origins = (f"{kernel} {number}",)
    return Launch(kernel, kernel, (source, result, number), origins, items, cycles, 0, 8)


def table_maker(library, steps, shape, threads=1, inputs=1, outputs=1):
    """With an arena, constants and a table that each hold one tensor."""
    tensor = TensorType(int64, shape)
    arena, table = Buffer(ARENA, tensor.nbytes), Buffer(TABLES, tensor.nbytes)
    idle = replace(step("add", 0, 0, 0, items=0), parameters=(Address(arena),))
    tables = {table: SizeFunction(lambda *shape: np.full(shape, 200), shape, tensor)}
    constants = np.full(shape if tensor.is_static else 1, 100, int64)
    program = LaunchList(
        [*steps, idle], [tensor] * inputs, [tensor] * outputs, constants, {}, tables
    )
    table = compile_table(program, interval_colouring, Limits(), ())
    return TableMaker(program, table, library, threads, Limits(), {})


def executable(*arguments, **options):
    maker = table_maker(*arguments, **options)
    runnable = Executable(maker, bind_execute(maker), Bindings())
    runnable.maker = maker
    return runnable


def execute(runnable, x):
    y = np.empty_like(x)
    runnable.execute([x], [y], aligned_bytes(runnable.scratch_bytes))
    return y


def fallback(*arguments, **keywords):
    return {"fallback": (arguments, keywords)}


def direct(runnable, **fields):
    defaults = {"output_names": ("y",), "states": (), "lock": None, "fallback": fallback}
    maker = getattr(runnable, "maker", runnable)
    return bind_run(maker, DirectCall(**defaults | fields), empty_pool())
