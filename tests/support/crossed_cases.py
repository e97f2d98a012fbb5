"""Graphs that reach the kernels for spare adders, at the edges of their tiles."""

from copy import copy
from dataclasses import replace

from nnweave_cpu.isa import Core
from tests.support.kernel_cases import FLOAT, INT8, Case, M, N, attention, conv, dense
from tests.support.toolchains import HOST

CROSSED_CASES = [
    Case("rows of its own", "crossed", FLOAT, (203, 68), dense(101)),
    Case("rows scaled first", "round rows", FLOAT, (29, 300), dense(277)),
    Case("dynamic rows", "crossed", FLOAT, (N, M, 96), dense(200)),
    Case("windows", "crossed", FLOAT, (2, 13, 29, 12), conv(130, (3, 3), stride=3)),
    Case("winograd", "winograd.*crossed", FLOAT, (2, 17, 18, 194), conv(200, (3, 3))),
    Case("attention", "attention crossed", FLOAT, (2, 277, 70), attention),
]
HALF_VECTOR_CASES = [
    Case(f"{element.dtype} {name}", kernel, element, shape, build)
    for element in (FLOAT, INT8)
    for name, kernel, shape, build in (
        ("odd rows", "gemm", (23, 37), dense(HOST.target.isa.lanes + 1)),
        ("dynamic rows", "gemm", (N, M, 37), dense(HOST.target.isa.lanes * 5 // 2)),
        ("3x3", "gemm|winograd", (2, 21, 22, 41), conv(HOST.target.isa.lanes * 3 // 2, (3, 3))),
    )
]


def with_adders(target):
    return replace(target, isa=replace(target.isa, core=Core(has_spare_adders=True)))


def with_spare_adders(machine):
    vars(machine := copy(machine))["target"] = with_adders(machine.target)
    return machine
