import numpy as np
import pytest

from nnweave.testing import Rig
from nnweave_builtin.kernels import evaluate
from nnweave_cpu import isa
from nnweave_cpu.lowering.compiler import compile_graph
from nnweave_cpu.platform import processor
from tests.support.kernel_cases import FLOAT, Case, M, N, chain, conv, repeated


@pytest.fixture(params=["avx512", "avx2", "neon", "portable"])
def target(request, imitate):
    imitate(list(isa.ISAS).index(request.param))
    return processor.host_target()


def columns_of_the_products(sample, target):
    """A widened filter may have enough channels for Winograd."""
    _, kernels = compile_graph(sample.graph.copy(), target, evaluate)
    products = ("gemm", "winograd")
    return [s.kernel.space[-1] for symbol, s in kernels.items() if symbol.startswith(products)]


@pytest.mark.parametrize(
    ("shape", "build"),
    [
        ((1, 1, 203, 1), conv(1, (1, 32))),
        ((2, 3, 192, 1), conv(1, (2, 17), stride=2)),
        ((1, 4, 101, 3), conv(2, (3, 24), stride=3)),
        ((1, N, M, 2), conv(1, (2, 19))),
        ((1, N, M, 1), chain(repeated(1, 1, 7, 1), conv(2, (1, 40), stride=2))),
    ],
)
def test_a_long_filter_with_few_channels_fills_its_vectors(shape, build, target):
    sample = Case("narrow", "", FLOAT, shape, build).sample(evaluate)
    assert np.min(columns_of_the_products(sample, target)) >= target.isa.lanes
    assert Rig("cpu").check(sample) is None


def test_a_filter_of_one_tap_has_nothing_to_share(target):
    sample = Case("pointwise", "", FLOAT, (1, 1, 200, 9), conv(1)).sample(evaluate)
    assert columns_of_the_products(sample, target) == [1]
