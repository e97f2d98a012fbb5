"""Graphs that reach `CrossedGemm`, at the edges of its tiles."""

from dataclasses import replace

from nnweave_cpu.isa import Core
from tests.support.kernel_cases import FLOAT, Case, M, N, conv, dense

CROSSED_CASES = [
    Case("rows of its own", "crossed", FLOAT, (203, 68), dense(101)),
    Case("rows scaled first", "round rows", FLOAT, (29, 300), dense(277)),
    Case("dynamic rows", "crossed", FLOAT, (N, M, 96), dense(200)),
    Case("windows", "crossed", FLOAT, (2, 13, 29, 12), conv(130, (3, 3), stride=3)),
]


def with_adders(target):
    return replace(target, isa=replace(target.isa, core=Core(has_spare_adders=True)))
