"""Graphs that reach the kernels of `precision="fast"`, at the edges of their tiles."""

from tests.support.kernel_cases import (
    FLOAT,
    Case,
    M,
    N,
    attention,
    chain,
    conv,
    dense,
    depthwise,
    repeated,
    residual,
)

_BLOCK = residual(conv(144), depthwise(3), conv(40))

FAST_CASES = [
    Case("odd depth, in one kernel", "int16", FLOAT, (203, 71), dense(61)),
    Case("rows rounded first", "round rows", FLOAT, (19, 301), dense(277)),
    Case("crossed runs", "int16", FLOAT, (1, 14, 9, 36), conv(200, (2, 2), stride=2)),
    Case("one row", "int16", FLOAT, (1, 1001), dense(403)),
    Case("dynamic rows", "int16", FLOAT, (N, M, 96), chain(dense(200), dense(96))),
    Case("odd runs", "int16", FLOAT, (2, 13, 29, 33), conv(130, (3, 3), stride=3)),
    Case("dynamic image", "int16", FLOAT, (1, N, M, 48), conv(96, (2, 2), stride=2)),
    Case("pipeline", "int16 > depthwise", FLOAT, (2, 15, 43, 40), _BLOCK),
    Case("winograd", "winograd", FLOAT, (2, 21, 22, 71), conv(67, (3, 3))),
    Case("winograd on one axis", "winograd", FLOAT, (2, 1, 91, 96), conv(100, (1, 5))),
    Case("attention", "attention int16", FLOAT, (2, 301, 38), attention),
    Case(
        "free attention", "attention int16", FLOAT, (2, M, 64), chain(repeated(1, 7, 1), attention)
    ),
]
